"""Sparse rows on devices. They are always resident, as a single chunk.

Every block produces a gradient as large as the weights, so blocks have as many rows as the memory for their scores
allows.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from jaxlin.array_types import Matrix, SparseMatrix
from jaxlin.core.sparse_block import CsrMatrix, SparseBlock, TiledMatrix
from jaxlin.data import sparse
from jaxlin.data.allocation import ALIGNMENT, allocate_aligned_zeros
from jaxlin.data.scaling import get_compute_dtype
from jaxlin.runtime.chunk_sizes import ChunkSizes
from jaxlin.runtime.devices import SHARDED, Devices, has_float64
from jaxlin.runtime.rows import DeviceRows

CACHED_SCORES = 2**20  # Scores of a block that fit in a CPU's cache.
BLOCK_ROWS_PER_FEATURE = 4  # At this ratio, a block's gradient is small compared with its scores.
TILE_SIZE = 8  # Stored values per tile.
MAX_TILED_SCORES = 20  # Per row. Above this, blocks use the CSR format.
MAX_BLOCK_VALUES = 2**29  # Bounds the mean number of stored values per block, whose indices are int32.


def _get_value_dtype(x: SparseMatrix) -> np.dtype:
    return get_compute_dtype(x.dtype) if has_float64() else np.dtype(np.float32)


def _round_up_to_bucket(size: float, buckets_per_doubling: int = 8) -> int:
    """Rounds `size` up, so that similar sizes share compiled programs."""
    step = max(ALIGNMENT, 2 ** int(max(size, 1)).bit_length() // (2 * buckets_per_doubling))
    return step * max(1, math.ceil(size / step))


def _pack_compressed(matrices: list[SparseMatrix], row_count: int, dtype: DTypeLike) -> CsrMatrix:
    """Pads CSR matrices of at most `row_count` rows to a common size, and stacks them along a leading axis."""
    import jax.experimental.sparse  # noqa: F401  Registers the kernel that a cached executable calls.

    capacity = _round_up_to_bucket(max(matrix.nnz for matrix in matrices))
    values = allocate_aligned_zeros((len(matrices), capacity), np.dtype(dtype))
    indices = allocate_aligned_zeros((len(matrices), capacity), np.dtype(np.int32))
    indptr = allocate_aligned_zeros((len(matrices), row_count + 1), np.dtype(np.int32))
    for index, matrix in enumerate(matrices):
        values[index, : matrix.nnz] = matrix.data
        indices[index, : matrix.nnz] = matrix.indices
        indptr[index] = np.pad(matrix.indptr, (0, row_count + 1 - len(matrix.indptr)), "edge")
    return CsrMatrix(values, indices, indptr)


def _pack_tiled(matrices: list[SparseMatrix], row_count: int, dtype: DTypeLike) -> TiledMatrix:
    """Like `_pack_compressed`, but splits each row into zero-padded tiles of `TILE_SIZE` values."""
    tile_counts = [-(-np.diff(matrix.indptr) // TILE_SIZE) for matrix in matrices]
    capacity = _round_up_to_bucket(max(tiles_per_row.sum() for tiles_per_row in tile_counts))
    values = allocate_aligned_zeros((len(matrices), capacity, TILE_SIZE), np.dtype(dtype))
    indices = allocate_aligned_zeros((len(matrices), capacity, TILE_SIZE), np.dtype(np.int32))
    row_indices = allocate_aligned_zeros((len(matrices), capacity), np.dtype(np.int32))
    for index, (matrix, tiles_per_row) in enumerate(zip(matrices, tile_counts, strict=True)):
        tile_count = tiles_per_row.sum()
        has_values = tiles_per_row > 0
        last_tiles = np.cumsum(tiles_per_row)[has_values] - 1
        tile_lengths = np.full(tile_count, TILE_SIZE, np.int8)
        tile_lengths[last_tiles] = (np.diff(matrix.indptr)[has_values] - 1) % TILE_SIZE + 1
        is_stored = np.arange(TILE_SIZE, dtype=np.int8) < tile_lengths[:, None]
        values[index, :tile_count][is_stored] = matrix.data
        indices[index, :tile_count][is_stored] = matrix.indices
        row_indices[index, :tile_count] = np.repeat(np.arange(len(tiles_per_row), dtype=np.int32), tiles_per_row)
    return TiledMatrix(values, indices, row_indices)


class SparseRows(DeviceRows):
    """`DeviceRows` for a SciPy CSR array."""

    x: SparseMatrix

    def _plan_sizes(self, scores_per_row: int, reserved_bytes: float, is_single_pass: bool) -> ChunkSizes:
        x = self.x
        devices = self.devices
        feature_count = x.shape[1]
        row_bytes = 4 * 8 * scores_per_row
        matrix_bytes = 2 * x.nnz * (_get_value_dtype(x).itemsize + 4)  # Stored both by row and by column.
        fixed_bytes = matrix_bytes + 8 * scores_per_row * feature_count * devices.count
        devices.require_memory("this run", reserved_bytes + fixed_bytes + devices.count * ALIGNMENT * row_bytes)

        # Three upper bounds on the rows of a block.
        memory_limit = (devices.budget - reserved_bytes - fixed_bytes) / devices.count / row_bytes / 2
        cache_limit = np.inf
        if devices.is_cpu:
            cache_limit = max(BLOCK_ROWS_PER_FEATURE * feature_count, CACHED_SCORES / scores_per_row)
        index_limit = MAX_BLOCK_VALUES * x.shape[0] / (x.nnz + 1)

        max_block_size = max(ALIGNMENT, min(memory_limit, cache_limit, index_limit))
        block_count = math.ceil(self._row_count / devices.count / max_block_size)
        block_size = _round_up_to_bucket(self._row_count / devices.count / block_count)
        self._is_tiled = scores_per_row <= MAX_TILED_SCORES
        return ChunkSizes(1, block_size, block_count * block_size, is_resident=True)

    def _slice_rows(self, span: range) -> SparseMatrix:
        if self._subset is not None:
            return self.x[self._get_source_index(span)]
        return sparse.slice_rows(self.x, min(span.start, span.stop), span.stop)

    def _load_features(self, spans: list[range]) -> SparseBlock:
        block_size = self._block_size
        feature_count = self.x.shape[1]
        starts = range(0, self._shard_capacity, block_size)
        blocks = [self._slice_rows(span[start : start + block_size]) for span in spans for start in starts]
        pack_blocks = _pack_tiled if self._is_tiled else _pack_compressed
        dtype = _get_value_dtype(self.x)
        by_column = pack_blocks([block.tocsc() for block in blocks], feature_count, dtype)
        max_row_nnz = np.array([np.diff(block.indptr).max(initial=0) for block in blocks], np.int32)
        by_row = pack_blocks(blocks, block_size, dtype)
        features = SparseBlock(by_row, by_column, (block_size, feature_count), max_row_nnz)
        return self.devices.put_arrays(features, SHARDED)


def shard_rows(
    x: Matrix,
    devices: Devices,
    scores_per_row: int,
    reserved_bytes: float = 0,
    subset: np.ndarray | None = None,
    is_single_pass: bool = False,
) -> DeviceRows:
    """Creates `SparseRows` or `DeviceRows`, depending on the type of `x`."""
    rows_class = SparseRows if sparse.is_sparse(x) else DeviceRows
    return rows_class(x, devices, scores_per_row, reserved_bytes, subset, is_single_pass)


def compute_batch_capacity(x: SparseMatrix, row_indices: np.ndarray) -> int:
    """Returns an upper bound on the stored values of each minibatch of `row_indices`, shape [batches, batch_size]."""
    row_nnz = x.indptr[row_indices + 1] - x.indptr[row_indices]
    return _round_up_to_bucket(row_nnz.sum(1).max(), buckets_per_doubling=1)


def build_batch_blocks(x: SparseMatrix, row_indices: np.ndarray, step_count: int, capacity: int) -> SparseBlock:
    """Builds one zero-padded sparse block per minibatch, on the host.

    Args:
      x: All rows.
      row_indices: The rows of each minibatch, shape [batches, batch_size].
      step_count: The length of the result's leading axis, at least `batches`.
      capacity: Stored values per block, from `compute_batch_capacity`.
    """
    batch_count, batch_size = row_indices.shape
    entries = x[row_indices.ravel()].tocoo()
    batch_indices, batch_rows = np.divmod(entries.row, batch_size)
    batch_starts = np.searchsorted(batch_indices, np.arange(batch_count))
    offsets = np.arange(entries.nnz) - batch_starts[batch_indices]

    values = np.zeros((step_count, capacity), _get_value_dtype(x))
    columns = np.zeros((step_count, capacity), np.int32)
    rows = np.zeros((step_count, capacity), np.int32)
    values[batch_indices, offsets] = entries.data
    columns[batch_indices, offsets] = entries.col
    rows[batch_indices, offsets] = batch_rows

    by_row = TiledMatrix(values[..., None], columns[..., None], rows)
    by_column = TiledMatrix(values[..., None], rows[..., None], columns)
    return SparseBlock(by_row, by_column, (batch_size, x.shape[1]))
