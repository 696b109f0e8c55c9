"""Reduces the number of sparse features without changing the optimum.

Most words and bigrams of a corpus are singletons: features that occur in exactly one row. By the representer theorem,
the optimal weights of a row's singletons are proportional to their values, so one feature equal to their L2 norm
replaces them all. Features that occur in no row have zero weight, and are dropped.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jaxlin.array_types import SparseMatrix
from jaxlin.data.scaling import Moments, get_compute_dtype
from jaxlin.tuning.problem import Fold, Problem
from jaxlin.tuning.solver.sparse_loop import estimate_work_per_score

MIN_SAVED_WORK_FRACTION = 0.06  # Of a step. A smaller saving does not amortize copying the rows.


class MergedProblem(NamedTuple):
    problem: Problem
    folds: list[Fold]
    basis: SparseMatrix | None = None  # Orthonormal columns, shape [features, merged features]. None if not merged.

    def expand_weights(self, w: np.ndarray) -> np.ndarray:
        """Maps weights of shape [classes, merged features] to the original features."""
        return w if self.basis is None else np.ascontiguousarray((self.basis @ w.T).T)


def _merge_columns(
    x: SparseMatrix, kept_columns: np.ndarray, is_singleton: np.ndarray
) -> tuple[SparseMatrix, SparseMatrix]:
    """Returns the merged matrix and its basis: the kept columns, then one column per row that has singletons.

    Explicit zeros are preserved, so matrices with the same sparsity pattern get the same shape.
    """
    from scipy import sparse

    index_dtype = x.indices.dtype
    entry_indices = np.flatnonzero(is_singleton[x.indices])
    values = x.data[entry_indices].astype(float)
    rows, group_indices = np.unique(np.searchsorted(x.indptr, entry_indices, "right") - 1, return_inverse=True)
    squared_norms = np.bincount(group_indices, values**2, minlength=1)
    norms = np.sqrt(squared_norms).astype(get_compute_dtype(x.dtype))
    # The stored norms are rounded. Compensating for that in the basis keeps every score exact.
    inverse_norms = np.divide(norms, squared_norms, out=np.zeros(len(norms)), where=squared_norms > 0)

    kept_count = len(kept_columns)
    basis_values = np.concatenate([np.ones(kept_count), values * inverse_norms[group_indices]])
    basis_rows = np.concatenate([kept_columns, x.indices[entry_indices]]).astype(index_dtype)
    basis_columns = np.concatenate([np.arange(kept_count), kept_count + group_indices]).astype(index_dtype)
    basis = sparse.csr_array((basis_values, (basis_rows, basis_columns)), (x.shape[1], kept_count + len(norms)))

    norm_coordinates = (rows.astype(index_dtype), np.arange(len(rows), dtype=index_dtype))
    norm_columns = sparse.csr_array((norms[: len(rows)], norm_coordinates), (x.shape[0], len(norms)))
    return sparse.hstack([x[:, kept_columns], norm_columns], "csr", norms.dtype), basis


def _project_fold(fold: Fold, basis: SparseMatrix, kept_columns: np.ndarray) -> Fold:
    pad_width = (0, basis.shape[1] - len(kept_columns))
    shift = np.pad(fold.scaling.shift[kept_columns], pad_width)
    gain = np.pad(fold.scaling.gain[kept_columns], pad_width, constant_values=1)
    mean, variance, center, *_ = fold.moments
    moments = Moments(mean @ basis, variance @ basis.power(2), center @ basis)
    return fold._replace(scaling=dataclasses.replace(fold.scaling, shift=shift, gain=gain), moments=moments)


def _merge_problem(
    problem: Problem, folds: list[Fold], kept_columns: np.ndarray, is_singleton: np.ndarray
) -> MergedProblem:
    x, basis = _merge_columns(problem.data.x, kept_columns, is_singleton)
    merged_folds = [_project_fold(fold, basis, kept_columns) for fold in folds]
    merged_data = dataclasses.replace(problem.data, x=x)
    return MergedProblem(dataclasses.replace(problem, data=merged_data), merged_folds, basis)


def merge_features(problems: list[Problem], folds_by_problem: list[list[Fold]]) -> list[MergedProblem]:
    """Merges the same singleton features in each problem. A feature that any fold shifts or scales is kept.

    Args:
      problems: Problems whose feature matrices have the same sparsity pattern.
      folds_by_problem: The folds of each problem.

    Returns:
      One result per problem. They are unchanged if the features are dense, or if merging would save too little work.
    """
    unmerged = list(map(MergedProblem, problems, folds_by_problem))
    if not problems[0].is_sparse:
        return unmerged
    x: SparseMatrix = problems[0].data.x
    feature_count = x.shape[1]
    column_nnz = np.zeros(feature_count, np.int64)
    np.add.at(column_nnz, x.indices, 1)  # `np.bincount` would copy the indices to int64.
    is_singleton = column_nnz == 1
    for fold in itertools.chain.from_iterable(folds_by_problem):
        is_singleton &= (fold.scaling.shift == 0) & (fold.scaling.gain == 1)
    kept_columns = np.flatnonzero((column_nnz > 0) & ~is_singleton)

    merged_row_count = len(np.unique(np.searchsorted(x.indptr, np.flatnonzero(is_singleton[x.indices]), "right")))
    removed_count = feature_count - len(kept_columns) - merged_row_count
    if removed_count < MIN_SAVED_WORK_FRACTION * estimate_work_per_score(x.nnz, feature_count):
        return unmerged
    return [
        _merge_problem(problem, folds, kept_columns, is_singleton)
        for problem, folds in zip(problems, folds_by_problem, strict=True)
    ]
