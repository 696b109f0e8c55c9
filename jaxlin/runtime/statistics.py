"""The mean, variance and range of each feature under several sample weightings. The same passes validate the values."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxlin.array_types import DenseArray, Matrix, PyTree
from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.core.objective import matmul
from jaxlin.data import sparse
from jaxlin.data.scaling import BLOCK_ELEMENTS, Moments, get_compute_dtype, impute_missing
from jaxlin.data.tensors import is_jax_array
from jaxlin.data.values import check_feature_values
from jaxlin.runtime.chunks import MAXIMUM, SUM, DataPass
from jaxlin.runtime.devices import fetch_to_host, has_float64
from jaxlin.runtime.rows import DeviceRows

PIVOT_SAMPLE_SIZE = 15  # Rows.
VARIANCE_EPSILONS = 64  # A variance below this many machine epsilons, relative to the second moment, counts as zero.
# Sparse sums have no pivot, so a constant feature can get this standard deviation, relative to its mean.
SPARSE_STD_TOLERANCE = 1e-5
RANGE_EPSILONS = 8  # The rounding error, in machine epsilons, that computing a feature may leave between equal values.


def _compute_block_moments(
    _static: None, shared: PyTree, x: DenseArray, sample_weights: PyTree, _carry: None
) -> tuple[tuple[DenseArray, DenseArray], None]:
    """Returns the first and second moments about the pivot, each of shape [K, D]."""
    pivot, fill = shared
    centered = impute_missing(x.astype(pivot.dtype), fill) - pivot[None, :]
    weights = sample_weights.astype(pivot.dtype)
    multiply = np.matmul if isinstance(x, np.ndarray) else matmul
    return (multiply(weights, centered), multiply(weights, centered * centered)), None


def _compute_block_extrema(
    _static: None, shared: PyTree, x: DenseArray, sample_weights: DenseArray, _carry: None
) -> tuple[tuple[DenseArray, DenseArray], None]:
    """Returns the negated minimum and the maximum over rows of positive weight, each of shape [K, D]."""
    pivot, fill = shared
    xp = x.__array_namespace__()
    is_training = sample_weights[:, :, None] > 0
    imputed = impute_missing(x.astype(pivot.dtype), fill)[None]
    negated_low = xp.where(is_training, -imputed, -np.inf).max(1)
    high = xp.where(is_training, imputed, -np.inf).max(1)
    return (negated_low, high), None


_MOMENTS_PASS = DataPass(_compute_block_moments, None, SUM, CallFrequency.MEDIUM)
_EXTREMA_PASS = DataPass(_compute_block_extrema, None, MAXIMUM)


def _reduce_rows(
    rows: DeviceRows | Matrix, data_pass: DataPass, shared: PyTree, sample_weights: np.ndarray
) -> list[np.ndarray]:
    """Runs a pass over dense rows, on the devices or, for a NumPy array, on the host."""
    if isinstance(rows, DeviceRows):
        sums = fetch_to_host(rows.run_pass(data_pass, shared, rows.shard_values(sample_weights))[0])
    else:
        with np.errstate(all="ignore"):
            sums, _ = data_pass.kernel(None, shared, rows, sample_weights, None)
    return [array.astype(float) for array in sums]


def _get_range_tolerance(stored_dtype: np.dtype) -> float:
    """Returns the range, relative to the mean, that rounding alone can cause in values of this dtype."""
    if not jnp.issubdtype(stored_dtype, jnp.floating):
        return 0
    compute_epsilon = float(np.finfo(get_compute_dtype(stored_dtype)).eps)
    return max(RANGE_EPSILONS * compute_epsilon, float(jnp.finfo(stored_dtype).eps))


def _estimate_pivot(
    x: Matrix, sample_weights: np.ndarray, fill: np.ndarray | None, dtype: DTypeLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each feature's minimum, median and maximum in a small sample of the first weighting's training rows."""
    training_indices = np.flatnonzero(sample_weights[0])
    stride = len(training_indices) // PIVOT_SAMPLE_SIZE + 1
    sample = np.asarray(x[training_indices[::stride]]).astype(dtype)
    sample = np.sort(impute_missing(sample, fill), axis=0)
    return sample[:1], sample[len(sample) // 2], sample[-1:]


def compute_moments(
    rows: DeviceRows | Matrix, sample_weights: np.ndarray, fill: np.ndarray | None, needs_ranges: bool
) -> list[Moments]:
    """Computes the weighted statistics of each feature.

    Args:
      rows: Rows on the devices, or a host matrix of shape [N, D].
      sample_weights: K weightings, shape [K, N]. Each sums to 1 and is 0 outside its training rows.
      fill: The values that replace NaN, shape [D], or None if NaN is invalid.
      needs_ranges: Whether the result must include each feature's minimum and maximum.

    Returns:
      The statistics under each of the K weightings.

    Raises:
      InputError: If a value is infinite, too large, or NaN without a `fill`.
    """
    x = rows.x if isinstance(rows, DeviceRows) else rows
    if x.size <= BLOCK_ELEMENTS and not is_jax_array(x):
        rows = x  # For one small block, NumPy is faster than a compilation.
    is_sparse = sparse.is_sparse(x)
    dtype: type[np.floating] = np.float64 if has_float64() or is_sparse else np.float32

    # Summing about a typical value avoids cancellation, and gives exact zeros for a constant feature.
    low, pivot, high = (-np.inf, 0, np.inf) if is_sparse else _estimate_pivot(x, sample_weights, fill, dtype)
    with np.errstate(all="ignore"):
        if is_sparse:
            first_moments, second_moments = sparse.compute_power_sums(x, sample_weights)
        else:
            first_moments, second_moments = _reduce_rows(rows, _MOMENTS_PASS, (pivot, fill), sample_weights)
    if not (second_moments < np.finfo(get_compute_dtype(x.dtype)).max / x.shape[0]).all():
        check_feature_values(x, allow_missing=fill is not None)
    means = pivot + first_moments
    variances = second_moments - first_moments**2
    variances[variances <= VARIANCE_EPSILONS * np.finfo(dtype).eps * second_moments] = 0
    centers = np.clip(means, low, high)

    # A small variance is either rounding error or a rare outlier. Only the range distinguishes the two.
    range_tolerance = _get_range_tolerance(x.dtype) * np.abs(means)
    std_tolerance = np.maximum(range_tolerance / 2, is_sparse * SPARSE_STD_TOLERANCE * np.abs(means))
    is_ambiguous = (variances > 0) & (np.sqrt(variances) <= std_tolerance)
    if not needs_ranges and not is_ambiguous.any():
        return [Moments(*fields) for fields in zip(means, variances, centers, strict=True)]

    if is_sparse:
        negated_lows, highs = sparse.compute_extrema(x, sample_weights)
    else:
        negated_lows, highs = _reduce_rows(rows, _EXTREMA_PASS, (pivot, fill), sample_weights)
    is_varying = highs + negated_lows > range_tolerance
    lows = -negated_lows
    highs = np.where(is_varying, highs, lows)
    return [Moments(*fields) for fields in zip(means, variances * is_varying, centers, lows, highs, strict=True)]
