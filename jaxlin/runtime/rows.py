"""Passes over all rows, whether they are resident, sharded over devices or streamed from disk.

The rows are split into chunks, a chunk into one shard per device, and a shard into blocks that fit the cache. Shards
have a fixed capacity and a traced block count, so that one compiled program serves many row counts. The padding at the
end of a shard has sample weight zero.
"""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlin.array_types import DenseArray, Matrix, PyTree
from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.compilation.programs import has_abstract_arrays
from jaxlin.core.sparse_block import SparseBlock
from jaxlin.data.allocation import ALIGNMENT, allocate_aligned_zeros
from jaxlin.host import get_thread_pool, map_with_prefetch
from jaxlin.runtime import chunks
from jaxlin.runtime.chunk_sizes import ChunkSizes, plan_chunk_sizes
from jaxlin.runtime.chunks import Chunk, DataPass
from jaxlin.runtime.devices import SHARDED, Devices, has_float64

MIN_OPTIMIZED_SCORES = 1e6  # From this many scores per pass, optimized code pays off even for an infrequent pass.

type PerRowChunks = list[PyTree]  # One pytree per chunk, with leaves of shape [blocks, ..., block_size].
type Allocator = Callable[[tuple[int, ...], DTypeLike], Array]


class DeviceRows:
    """A dense feature matrix, partitioned into chunks for passes on the devices.

    Args:
      x: A NumPy or JAX array, shape [rows, features].
      devices: The devices and their memory budget.
      scores_per_row: The number of scores that a pass computes for each row.
      reserved_bytes: Memory that the caller needs. The remaining budget determines whether the rows stay resident.
      subset: Indices of the rows to use, or None for all rows.
      is_single_pass: Whether to stream rows that would fit in memory, because the caller makes few passes.

    Attributes:
      resident_chunks: The chunks on the devices, or None if they are streamed.
    """

    def __init__(
        self,
        x: Matrix,
        devices: Devices,
        scores_per_row: int,
        reserved_bytes: float = 0,
        subset: np.ndarray | None = None,
        is_single_pass: bool = False,
    ) -> None:
        self.x = x
        self.devices = devices
        self._subset = subset
        self._row_count = x.shape[0] if subset is None else len(subset)
        self._dtype = x.dtype if x.dtype.itemsize < 8 or has_float64() else np.dtype(np.float32)
        self._is_large = self._row_count * scores_per_row >= MIN_OPTIMIZED_SCORES

        sizes = self._plan_sizes(scores_per_row, reserved_bytes, is_single_pass)
        self.worker_count = sizes.worker_count
        self._block_size = sizes.block_size
        self._shard_capacity = sizes.shard_capacity
        self._chunk_spans = self._partition_rows()

        self.resident_chunks: list[Chunk] | None = None
        if sizes.is_resident:
            map_chunks = get_thread_pool().map if len(self._chunk_spans) > 1 else map
            self.resident_chunks = list(map_chunks(self._load_chunk, self._chunk_spans))

    def _plan_sizes(self, scores_per_row: int, reserved_bytes: float, is_single_pass: bool) -> ChunkSizes:
        feature_count = self.x.shape[1]
        itemsize = self._dtype.itemsize
        return plan_chunk_sizes(
            self._row_count, feature_count, itemsize, scores_per_row, self.devices, reserved_bytes, is_single_pass
        )

    def _partition_rows(self) -> list[list[range]]:
        """Returns the row range of each shard of each chunk. The remainder after the full chunks is split evenly."""
        all_rows = range(self._row_count)
        device_count = self.devices.count
        concurrent_shards = device_count * self.worker_count
        spans = []
        for start in range(0, self._row_count, self._shard_capacity * concurrent_shards):
            even_size = math.ceil((self._row_count - start) / concurrent_shards / ALIGNMENT) * ALIGNMENT
            size = min(self._shard_capacity, even_size)
            spans += [all_rows[start + shard * size : start + (shard + 1) * size] for shard in range(concurrent_shards)]
        return [spans[first : first + device_count] for first in range(0, len(spans), device_count)]

    def _get_source_index(self, span: range) -> slice | np.ndarray:
        """Converts a range of the subset to an index into the rows of `x`."""
        index = slice(span.start, span.stop)
        return index if self._subset is None else self._subset[index]

    def _load_shard(self, span: range, device: jax.Device) -> DenseArray:
        if self.devices.is_cpu and not isinstance(self.x, Array):
            view = self.x[span.start : span.start + self._shard_capacity]
            has_layout = view.flags.c_contiguous and view.dtype == self._dtype and len(view) == self._shard_capacity
            if has_layout and view.ctypes.data % ALIGNMENT == 0 and self._subset is None:
                return view
            shard = allocate_aligned_zeros((self._shard_capacity, self.x.shape[1]), self._dtype)
            shard[: len(span)] = self.x[self._get_source_index(span)]
            return shard
        # Pad on the device, so that the padding is not transferred.
        return chunks.pad_rows(self._shard_capacity, jax.device_put(self.x[self._get_source_index(span)], device))

    def _load_features(self, spans: list[range]) -> Array | SparseBlock:
        return self.devices.assemble_shards(lambda index, device: self._load_shard(spans[index], device))

    def _load_chunk(self, spans: list[range]) -> Chunk:
        with jax.enable_x64(has_float64()):  # The setting is thread-local, and this may run in a worker thread.
            x = self._load_features(spans)
        block_counts = np.array([math.ceil(len(span) / self._block_size) for span in spans], np.int32)
        return Chunk(x, self.devices.put_arrays(block_counts, SHARDED))

    def shard_values(self, tree: PyTree) -> PerRowChunks:
        """Transfers host arrays of shape [..., rows] to the devices, partitioned like the features and zero-padded."""

        def split_into_blocks(spans: list[range], values: np.ndarray) -> np.ndarray:
            shards = np.zeros((*values.shape[:-1], len(spans), self._shard_capacity), values.dtype)
            for shard, span in enumerate(spans):
                shards[..., shard, : len(span)] = values[..., self._get_source_index(span)]
            blocks = shards.reshape(*values.shape[:-1], -1, self._block_size)
            return np.ascontiguousarray(np.moveaxis(blocks, -2, 0))

        return [
            self.devices.put_arrays(jax.tree.map(functools.partial(split_into_blocks, spans), tree), SHARDED)
            for spans in self._chunk_spans
        ]

    def allocate_values(self, build_tree: Callable[[Allocator], PyTree]) -> PerRowChunks:
        """Creates zeros in the layout of `shard_values`, without a transfer from the host.

        Args:
          build_tree: Builds the pytree of one chunk. It receives a function that allocates a leaf from the shape of
            one row's values and a dtype.
        """
        block_count = self.devices.count * self._shard_capacity // self._block_size

        def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            return self.devices.allocate_zeros((block_count, *shape, self._block_size), dtype, SHARDED)

        return [build_tree(allocate_zeros) for _ in self._chunk_spans]

    def gather_slots(self, slots: Array) -> Array | jax.ShapeDtypeStruct:
        """Returns the features at `slots`, which index the padded rows as in `chunks.concatenate_blocks`."""
        if self.resident_chunks and not self.devices.is_cpu:
            return chunks.gather_resident_rows(self.devices.mesh, [chunk.x for chunk in self.resident_chunks], slots)
        if has_abstract_arrays(slots):
            return jax.ShapeDtypeStruct((*slots.shape, self.x.shape[1]), self._dtype)
        # Read from `x`: on a CPU it is in the same memory as the chunks, and when streaming it is the only copy.
        shard_starts = np.array([span.start for spans in self._chunk_spans for span in spans])
        shard_indices, offsets = np.divmod(np.asarray(slots), self._shard_capacity)
        row_indices = np.minimum(shard_starts[shard_indices] + offsets, self._row_count - 1)
        if self._subset is not None:
            row_indices = self._subset[row_indices]
        return self.devices.put_arrays(gather_rows(self.x, row_indices))

    def run_pass(
        self, data_pass: DataPass, shared: PyTree, per_row: PerRowChunks, carry: PerRowChunks | None = None
    ) -> tuple[PyTree, PerRowChunks]:
        """Applies a kernel to all rows.

        Args:
          data_pass: The kernel and its reduction.
          shared: Inputs that are the same for all blocks.
          per_row: Read-only values of each row, from `shard_values`.
          carry: State of each row that the kernel updates. Its buffers are donated.

        Returns:
          The kernel's sums, reduced over all rows, and the updated carry.
        """
        if self._is_large and data_pass.call_frequency == CallFrequency.LOW:
            data_pass = data_pass._replace(call_frequency=CallFrequency.MEDIUM)
        chunk_count = len(self._chunk_spans)
        if (chunk_count > self.worker_count or jax.process_count() > 1) and not has_abstract_arrays(shared):
            shared = jax.tree.map(
                lambda leaf: leaf if isinstance(leaf, Array) else self.devices.put_arrays(leaf), shared
            )

        def dispatch_chunk(index: int, chunk: Chunk) -> tuple[PyTree, PyTree]:
            chunk_carry = carry and carry[index]
            return chunks.dispatch_chunk(data_pass, self.devices.mesh, shared, chunk, per_row[index], chunk_carry)

        def process_in_worker(index: int) -> tuple[PyTree, PyTree]:
            chunk = self.resident_chunks[index] if self.resident_chunks else self._load_chunk(self._chunk_spans[index])
            with jax.enable_x64(True):
                return jax.block_until_ready(dispatch_chunk(index, chunk))

        results: Iterator[tuple[PyTree, PyTree]]
        if self.worker_count > 1:  # While one worker loads its chunk, the others compute.
            results = map_with_prefetch(process_in_worker, range(chunk_count), self.worker_count)
        else:  # When streaming, the next chunk is read and transferred during the computation on the current one.
            loaded_chunks = self.resident_chunks or map_with_prefetch(self._load_chunk, self._chunk_spans, 1)
            results = map(dispatch_chunk, range(chunk_count), loaded_chunks)

        sums = None
        new_carry = []
        for chunk_sums, chunk_carry in results:
            if self.devices.is_cpu or not self.resident_chunks:
                jax.block_until_ready(sums)  # Otherwise the queued chunks and their sums would exceed the budget.
            sums = chunk_sums if sums is None else chunks.combine_sums(data_pass.reduction, sums, chunk_sums)
            new_carry.append(chunk_carry)
        return sums, new_carry


def gather_rows(x: Matrix, row_indices: np.ndarray, padded_length: int | None = None) -> DenseArray:
    """Returns `x[row_indices]` for a dense `x`, in memory that a device can use without another copy.

    If `x` is a NumPy array, the first axis of the result is zero-padded to `padded_length`.
    """
    if isinstance(x, Array):
        return jnp.take(x, row_indices, axis=0)
    length = len(row_indices)
    rows = allocate_aligned_zeros((padded_length or length, *row_indices.shape[1:], *x.shape[1:]), x.dtype)
    if x.flags.c_contiguous:
        np.take(x, row_indices, axis=0, out=rows[:length], mode="clip")  # This mode does not buffer the output.
    else:
        rows[:length] = x[row_indices]  # `np.take` would first copy the whole array.
    return rows
