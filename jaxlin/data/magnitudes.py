"""A sparsity-preserving scaling, for sparse features that have different units."""

from collections.abc import Iterator

import numpy as np

from jaxlin.array_types import Matrix, SparseMatrix
from jaxlin.data import sparse
from jaxlin.data.scaling import iter_row_slices
from jaxlin.data.tensors import to_numpy

# Ratios to the median feature magnitude. Term counts and TF-IDF features of one corpus rarely reach OUTLIER_FACTOR.
OUTLIER_FACTOR = 20
CLIP_FACTOR = 3
MIN_VALUE_COUNT = 10  # With fewer nonzero values, a feature may be an outlier by chance.


def _iter_csr_blocks(x: Matrix) -> Iterator[tuple[slice, SparseMatrix]]:
    from scipy.sparse import csr_array

    for rows in iter_row_slices(x, sparse.BLOCK_VALUES):
        if sparse.is_sparse(x):
            yield rows, sparse.slice_rows(x, rows.start, rows.stop)
        else:
            yield rows, csr_array(to_numpy(x[rows]).astype(float))


def _compute_magnitude_ratios(x: Matrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Computes the relative magnitudes of the features that are nonzero in a row of positive weight.

    Args:
      x: Dense or sparse features, shape [N, D].
      weights: Sample weights, shape [N].

    Returns:
      For each such feature: its index, the root mean square of its nonzero values divided by the median of that over
      the features, and its number of nonzero values.
    """
    if is_wide := sparse.is_sparse(x) and x.shape[1] > x.nnz > 0:  # Removing empty columns saves memory.
        stored_columns = sparse.find_stored_columns(x)
        x = sparse.select_columns(x, stored_columns)
    counts, weight_sums, square_sums = np.zeros((3, x.shape[1]))
    for rows, block in _iter_csr_blocks(x):
        value_weights = np.repeat(weights[rows], np.diff(block.indptr))
        is_counted = (value_weights > 0) & (block.data != 0) & np.isfinite(block.data)
        columns = block.indices[is_counted]
        value_weights = value_weights[is_counted]
        np.add.at(counts, columns, 1.0)
        np.add.at(weight_sums, columns, value_weights)
        with np.errstate(over="ignore"):
            np.add.at(square_sums, columns, value_weights * block.data[is_counted].astype(float) ** 2)
    indices = np.flatnonzero((square_sums > 0) & np.isfinite(square_sums))
    magnitudes = np.sqrt(square_sums[indices] / weight_sums[indices])
    ratios = magnitudes / np.median(magnitudes) if len(indices) else magnitudes
    return stored_columns[indices] if is_wide else indices, ratios, counts[indices]


def has_mixed_magnitudes(x: Matrix, weights: np.ndarray) -> bool:
    _, ratios, counts = _compute_magnitude_ratios(x, weights)
    is_outlier = (ratios > OUTLIER_FACTOR) | (ratios < 1 / OUTLIER_FACTOR)
    return bool((is_outlier & (counts >= MIN_VALUE_COUNT)).any())


def fit_gains(x: Matrix, weights: np.ndarray) -> np.ndarray:
    """Returns the factors that bring each feature's magnitude within CLIP_FACTOR of the median, shape [D]."""
    indices, ratios, _ = _compute_magnitude_ratios(x, weights)
    gains = np.ones(x.shape[1])
    gains[indices] = np.clip(ratios, 1 / CLIP_FACTOR, CLIP_FACTOR) / ratios
    return gains
