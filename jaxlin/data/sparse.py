"""Operations on SciPy CSR feature matrices. SciPy is imported only if a caller or a reader has created one."""

import sys
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from jaxlin.array_types import Matrix, SparseMatrix
from jaxlin.errors import InputError

MIN_DENSITY_TO_DENSIFY = 0.1  # From this density on, dense products and their better preconditioner justify the memory.
MOSTLY_ZEROS_DENSITY = 0.5  # From this density on, a sparse matrix gets the default scaling of dense data.
BLOCK_VALUES = 2**21  # Stored values per block of rows.


def is_sparse(x: object) -> TypeGuard[SparseMatrix]:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def compute_density(x: SparseMatrix) -> float:
    return x.nnz / (x.shape[0] * x.shape[1])


def count_bytes(x: Matrix) -> int:
    return x.data.nbytes + x.indices.nbytes + x.indptr.nbytes if is_sparse(x) else x.nbytes


def to_canonical_csr(matrix: Any) -> SparseMatrix:
    """Converts a dense matrix or any sparse format to CSR, with sorted indices and no duplicate entries.

    `matrix` is never modified, and its buffers are shared where possible.
    """
    from scipy import sparse

    try:
        # SciPy's compiled routines do not check bounds. `check_format` may recast the indices, so it gets a new object.
        if hasattr(matrix, "check_format"):
            matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
            matrix.check_format(full_check=True)
        csr = sparse.csr_array(matrix)
    except ValueError as error:
        raise InputError(f"the sparse matrix is damaged: {error}") from None
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def replace_values(x: SparseMatrix, values: np.ndarray) -> SparseMatrix:
    """Returns a matrix that has the sparsity pattern of `x` and the stored `values`."""
    return type(x)((values, x.indices, x.indptr), shape=x.shape)


def slice_rows(x: SparseMatrix, start: int, stop: int) -> SparseMatrix:
    """Returns `x[start:stop]`, without the scan of each row's column indices that SciPy's slicing performs."""
    indptr = x.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return type(x)((x.data[entries], x.indices[entries], indptr - indptr[0]), shape=(len(indptr) - 1, x.shape[1]))


def find_stored_columns(x: SparseMatrix) -> np.ndarray:
    """Returns the ascending indices of the columns that store a value."""
    is_stored = np.zeros(x.shape[1], bool)
    is_stored[x.indices] = True
    return np.flatnonzero(is_stored)


def select_columns(x: SparseMatrix, indices: np.ndarray) -> SparseMatrix:
    """Returns `x[:, indices]` for ascending `indices`, in time and memory that are independent of `x.shape[1]`."""
    shape = (x.shape[0], len(indices))
    new_indices = np.minimum(np.searchsorted(indices, x.indices), len(indices) - 1).astype(x.indices.dtype)
    is_selected = indices[new_indices] == x.indices
    if is_selected.all():
        return type(x)((x.data, new_indices, x.indptr), shape=shape)
    indptr = np.append(0, np.cumsum(is_selected))[x.indptr].astype(x.indptr.dtype)
    return type(x)((x.data[is_selected], new_indices[is_selected], indptr), shape=shape)


def compute_block_row_count(x: SparseMatrix) -> int:
    """Returns the number of rows that store BLOCK_VALUES values on average."""
    return max(1, BLOCK_VALUES * x.shape[0] // (x.nnz + 1))


def concatenate_rows(matrices: Sequence[Matrix]) -> np.ndarray | SparseMatrix:
    """Concatenates along the first axis. The result is CSR if any of `matrices` is sparse."""
    if not any(map(is_sparse, matrices)):
        return np.concatenate(matrices)
    from scipy import sparse

    return sparse.vstack([sparse.csr_array(matrix) for matrix in matrices], "csr")


def to_dense(x: Any) -> Any:
    """Densifies a sparse matrix without checking the memory budget, and returns any other array unchanged."""
    return x.toarray() if is_sparse(x) else x


def impute_missing(x: SparseMatrix, fill: np.ndarray | None) -> SparseMatrix:
    """Replaces each stored NaN by its column's value in `fill` [D], unless that is None."""
    if fill is None or not np.isnan(x.data).any():
        return x
    return replace_values(x, np.where(np.isnan(x.data), fill[x.indices], x.data).astype(x.dtype))


def normalize_rows(x: SparseMatrix) -> SparseMatrix:
    """Divides each nonzero row by its L2 norm."""
    norms = np.sqrt(replace_values(x, np.square(x.data)).sum(1))
    divisors = np.where(norms > 0, norms, 1)
    return replace_values(x, x.data / np.repeat(divisors, np.diff(x.indptr)))


def compute_power_sums(x: SparseMatrix, sample_weights: np.ndarray) -> list[np.ndarray]:
    """Returns the weighted sums of the features and of their squares, each [K, D], for `sample_weights` [K, N]."""
    sums, square_sums = np.zeros((2, x.shape[1], len(sample_weights)))
    step = compute_block_row_count(x)
    for start in range(0, x.shape[0], step):
        block = slice_rows(x, start, start + step)
        block_weights = np.ascontiguousarray(sample_weights[:, start : start + step].T)
        values = block.data.astype(float)
        sums += replace_values(block, values).T @ block_weights
        square_sums += replace_values(block, np.square(values, out=values)).T @ block_weights
    return [sums.T, square_sums.T]


def compute_extrema(x: SparseMatrix, sample_weights: np.ndarray) -> list[np.ndarray]:
    """Returns the negated minima and the maxima, each [K, D], of the rows with positive `sample_weights` [K, N]."""
    subsets = (x[weights > 0].tocsc().astype(float) for weights in sample_weights)
    extrema = np.array([(-subset.min(0).toarray(), subset.max(0).toarray()) for subset in subsets])
    return list(extrema.swapaxes(0, 1))
