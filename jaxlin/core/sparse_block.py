"""A block of sparse rows, with its forward and backward matrix products.

Feature scaling is applied inside the products, so centering never makes the matrix dense.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

type Buffer = Any  # A NumPy array while a matrix is assembled on the host, and a JAX array in the products.


class CsrMatrix(NamedTuple):
    """A compressed sparse row matrix, for products with many vectors. Entries from `indptr[-1]` on are padding."""

    values: Buffer
    indices: Buffer
    indptr: Buffer

    def multiply_vectors(self, vectors: Array, row_count: int) -> Array:
        """Multiplies this matrix by each of `vectors` [M, columns], and returns shape [M, row_count]."""
        return _multiply_csr(self, vectors)


@custom_vmap
def _multiply_csr(matrix: CsrMatrix, vectors: Array) -> Array:
    from jax.experimental import sparse  # The import is slow, and only sparse data needs it.

    shape = (len(matrix.indptr) - 1, vectors.shape[1])
    return sparse.bcsr_dot_general(
        sparse.BCSR(matrix, shape=shape), vectors.T, dimension_numbers=(([1], [0]), ([], []))
    ).T


@_multiply_csr.def_vmap
def _multiply_csr_batched(
    axis_size: int, in_batched: Sequence[CsrMatrix], matrix: CsrMatrix, vectors: Array
) -> tuple[Array, bool]:
    """Flattens the batch axis into the vectors, because only the unbatched product has a fast kernel."""
    assert not any(in_batched[0])
    products = _multiply_csr(matrix, vectors.reshape(-1, vectors.shape[2]))
    return products.reshape(*vectors.shape[:2], -1), True


class TiledMatrix(NamedTuple):
    """A sparse matrix whose rows are split into zero-padded tiles of a few entries.

    The sum over a tile is one fused loop. With few vectors, a CPU runs it several times faster than the CSR kernel.
    """

    values: Buffer  # [tile_count, tile_width]
    indices: Buffer  # [tile_count, tile_width]: the column of each value.
    row_indices: Buffer  # [tile_count]

    def multiply_vectors(self, vectors: Array, row_count: int) -> Array:
        """Multiplies this matrix by each of `vectors` [M, columns], and returns shape [M, row_count]."""
        tile_width = self.values.shape[1]
        # A mini-batch has tiles of width 1, and reads too few weights to amortize a materialized transpose.
        transposed = jax.lax.optimization_barrier(vectors.T) if tile_width > 1 else vectors.T
        terms = (_gather_rows(transposed, self.indices[:, i]) * self.values[:, i, None] for i in range(tile_width))
        tile_sums = functools.reduce(jnp.add, terms)
        return jax.ops.segment_sum(tile_sums, self.row_indices, row_count, mode="promise_in_bounds").T


def _gather_rows(matrix: Array, indices: Array) -> Array:
    return matrix.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scale_columns(matrix: Array, factors: Array | None) -> Array:
    return matrix if factors is None else matrix * factors[None, :]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("matrix", "transpose", "max_row_nnz", "gain", "offset", "row_gain"),
    meta_fields=("shape",),
)
@dataclasses.dataclass(frozen=True)
class SparseBlock:
    """The features z = (matrix * gain - offset) * row_gain, shape [B, D]. None is a gain of 1 or an offset of 0."""

    matrix: CsrMatrix | TiledMatrix
    transpose: CsrMatrix | TiledMatrix
    shape: tuple[int, int]
    max_row_nnz: Buffer = None  # The largest count of stored values in a row. Only the duality gap needs it.
    gain: Array | None = None  # [D]
    offset: Array | None = None  # [D]
    row_gain: Array | None = None  # [B]. It requires a gain of 1 and no offset.

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> jnp.dtype:
        return self.matrix.values.dtype

    def _map_values(self, function: Callable[[Array], Array]) -> Self:
        matrix = self.matrix._replace(values=function(self.matrix.values))
        transpose = self.transpose._replace(values=function(self.transpose.values))
        return dataclasses.replace(self, matrix=matrix, transpose=transpose)

    def apply_scaling(self, shift: Buffer, gain: Buffer, is_unit_norm: bool, dtype: DTypeLike) -> Self:
        """Returns `(matrix - shift) * gain` in `dtype`, with each row normalized if `is_unit_norm`.

        `shift` and `gain` have shape [D], or are None for no feature scaling.
        """
        block = self._map_values(lambda values: values.astype(dtype))
        if shift is not None and gain is not None:
            block = dataclasses.replace(block, gain=gain.astype(dtype), offset=(shift * gain).astype(dtype))
        if not is_unit_norm:
            return block
        squared_norms = block.square_values().scores(jnp.ones((1, self.shape[1]), dtype))[0]
        return dataclasses.replace(block, row_gain=jax.lax.rsqrt(jnp.where(squared_norms > 0, squared_norms, 1)))

    def drop_offset(self) -> Self:
        return dataclasses.replace(self, offset=None)

    def square_values(self) -> Self:
        """Returns the elementwise square of the features without their offset."""
        gain, row_gain = jax.tree.map(jnp.square, (self.gain, self.row_gain))
        return dataclasses.replace(self._map_values(jnp.square), gain=gain, offset=None, row_gain=row_gain)

    def scores(self, w: Array) -> Array:
        """Computes `w @ z.T`, shape [M, B], for weights [M, D]."""
        scores = self.matrix.multiply_vectors(_scale_columns(w, self.gain), len(self))
        if self.offset is not None:
            scores -= jnp.matmul(w, self.offset, precision="highest")[:, None]
        return _scale_columns(scores, self.row_gain)

    def compute_scores_vjp(self, score_gradient: Array) -> Array:
        """Maps a gradient in the scores [M, B] to a gradient in the weights [M, D]."""
        score_gradient = _scale_columns(score_gradient, self.row_gain)
        gradient = _scale_columns(self.transpose.multiply_vectors(score_gradient, self.shape[1]), self.gain)
        if self.offset is None:
            return gradient
        return gradient - score_gradient.sum(1, keepdims=True) * self.offset[None, :]

    def sum_weighted_squares(self, weights: Array) -> Array:
        """Sums the squared terms of each row, weighted by `weights` [D], and returns shape [1, B].

        `scores` sums the stored values and the offset separately, so each contributes its own terms.
        """
        sums = self.square_values().scores(weights[None, :])
        return sums if self.offset is None else sums + (jnp.square(self.offset) * weights).sum()

    def count_max_score_terms(self) -> Array:
        """Returns the largest number of terms in the sum for one score."""
        return self.max_row_nnz + (0 if self.offset is None else jnp.count_nonzero(self.offset))
