"""Feature scaling: z = (x - shift) * gain after imputation, fitted on the training rows and applied per block."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlin.array_types import DenseArray, Matrix, SparseMatrix
from jaxlin.data import sparse
from jaxlin.data.dataset import Dataset, Images
from jaxlin.data.schema import Schema
from jaxlin.data.values import check_feature_values

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from scipy.sparse.linalg import LinearOperator

BLOCK_ELEMENTS = 2**17  # A float32 block of this size fits in the L2 cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """A fitted feature scaling. Its arrays are NumPy arrays in a model, and JAX arrays in a compiled function.

    Attributes:
      shift: Subtracted from each row, shape [D].
      gain: Multiplies each shifted row, shape [D].
      is_unit_norm: Whether each row is then divided by its L2 norm.
      fill: The values imputed for a table's missing values before scaling, shape [D], or None.
    """

    shift: Any
    gain: Any
    is_unit_norm: bool = dataclasses.field(default=False, metadata={"static": True})
    fill: Any = None

    def apply(self, x: Any, dtype: DTypeLike) -> Any:
        """Scales a block of rows. It subtracts before it multiplies or rounds, so a large mean loses no precision.

        Args:
          x: A NumPy array, a JAX array or a sparse block, shape [..., D].
          dtype: The dtype of the result.

        Returns:
          The scaled block, of the same kind and shape as `x`.
        """
        if hasattr(x, "apply_scaling"):  # A sparse block applies the scaling inside its matrix products.
            return x.apply_scaling(self.shift, self.gain, self.is_unit_norm, dtype)
        xp = x.__array_namespace__()
        compute_dtype = np.promote_types(get_compute_dtype(x.dtype), dtype)
        leading_axes = (None,) * (x.ndim - 1)
        shift = self.shift.astype(compute_dtype)[leading_axes]
        gain = self.gain.astype(compute_dtype)[leading_axes]
        z = (impute_missing(x.astype(compute_dtype), self.fill) - shift) * gain
        if self.is_unit_norm:
            norms = xp.sqrt((z * z).sum(-1, keepdims=True))
            z = z / xp.where(norms > 0, norms, 1)
        return z.astype(dtype, copy=False)

    def move_origin(self, origin: np.ndarray) -> Scaling:
        """Returns the equivalent scaling of `x - origin`."""
        fill = None if self.fill is None else self.fill - origin
        return dataclasses.replace(self, shift=self.shift - origin, fill=fill)

    def to_linear_operator(self, x: SparseMatrix) -> LinearOperator:
        """Returns the scaled rows of a small CSR matrix as a linear operator, without densifying them."""
        from scipy.sparse.linalg import aslinearoperator

        scaled = sparse.replace_values(x, x.data * self.gain[x.indices])
        if self.is_unit_norm:
            scaled = sparse.normalize_rows(scaled)
        offset = aslinearoperator(np.ones((x.shape[0], 1))) @ aslinearoperator((self.shift * self.gain)[None])
        return aslinearoperator(scaled) - offset


class Moments(NamedTuple):
    """Per-feature statistics of a set of training rows, each of shape [D]."""

    mean: np.ndarray
    variance: np.ndarray
    center: np.ndarray  # A robust location: the mean, unless outliers dominate it.
    low: np.ndarray | None = None  # The minimum and the maximum are computed only for scale=minmax.
    high: np.ndarray | None = None


def get_compute_dtype(storage_dtype: DTypeLike) -> np.dtype:
    """Returns float32 if it represents every value of `storage_dtype` exactly, and otherwise float64."""
    dtype = np.dtype(storage_dtype)
    return np.dtype(np.float32 if dtype.itemsize <= 2 or dtype == np.float32 else np.float64)


def impute_missing[ArrayT: DenseArray](x: ArrayT, fill: DenseArray | None) -> ArrayT:
    """Replaces each NaN in a float block [..., D] by its column's value in `fill` [D], unless that is None."""
    if fill is None:
        return x
    xp = x.__array_namespace__()
    return xp.where(xp.isnan(x), fill.astype(x.dtype)[(None,) * (x.ndim - 1)], x)


def iter_row_slices(x: Matrix, block_elements: int = BLOCK_ELEMENTS) -> Iterator[slice]:
    """Returns consecutive row slices of about `block_elements` stored values each, and of at least 16 rows."""
    step = max(16, block_elements * x.shape[0] // max(x.size, 1))  # A sparse matrix's `size` is its nnz.
    return (slice(start, start + step) for start in range(0, x.shape[0], step))


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


def fit_fills(x: np.ndarray, schema: Schema, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Computes the imputation values of a dense table.

    A numeric feature gets its weighted mean. A missing category gets 0 in all one-hot features of its column, which is
    also how a fold encodes a category that its training rows lack.

    Args:
      x: The table's features with NaN for missing values, shape [N, D].
      schema: The table's columns.
      weights: K sample weight vectors, shape [K, N].

    Returns:
      The imputation values, shape [K, D], and whether each feature has a missing value, shape [D].
    """
    weighted_sums, present_weights = np.zeros((2, len(weights), x.shape[1]))
    has_missing = np.zeros(x.shape[1], bool)
    for rows in iter_row_slices(x):
        block = x[rows].astype(float)
        block_weights = weights[:, rows]
        is_missing = np.isnan(block)
        block[is_missing] = 0
        has_missing |= is_missing.any(0)
        present_weights += block_weights @ ~is_missing if is_missing.any() else block_weights.sum(1, keepdims=True)
        with np.errstate(all="ignore"):
            weighted_sums += block_weights @ block
    means = _divide_or_zero(weighted_sums, present_weights)
    if not np.isfinite(means).all():
        check_feature_values(x, allow_missing=True)
    if has_missing.any():  # Without clipping, rounding error in the mean would give a constant column a variance.
        means = np.fmin(np.fmax(means, np.fmin.reduce(x)), np.fmax.reduce(x))
    return round_to_compute_dtype(means * schema.get_numeric_mask(), x.dtype), has_missing


def find_used_features(x: Matrix, schema: Schema, weights: np.ndarray) -> np.ndarray:
    """Marks the numeric features, and the terms and categories that occur in a row of positive weight.

    Args:
      x: A table's dense or sparse features, shape [N, D].
      schema: The table's columns.
      weights: K sample weight vectors, shape [K, N].

    Returns:
      A mask for each weight vector, shape [K, D].
    """
    is_numeric = schema.get_numeric_mask()
    is_training = (weights > 0).astype(np.float32)
    if sparse.is_sparse(x):
        occurrence_counts = sparse.replace_values(x, x.data > 0).T @ is_training.T
        return is_numeric | (occurrence_counts > 0).T
    is_used = np.tile(is_numeric, (len(weights), 1))
    if not is_numeric.all():
        for rows in iter_row_slices(x):
            is_used[:, ~is_numeric] |= is_training[:, rows] @ (x[rows][:, ~is_numeric] > 0) > 0
    return is_used


def fit_sparse_fill(x: SparseMatrix, schema: Schema, weights: np.ndarray) -> np.ndarray:
    """Like `fit_fills`, for a sparse table and one weight vector [N]. Returns only the imputation values [D]."""
    is_missing = np.isnan(x.data)
    weighted_sums = sparse.replace_values(x, np.where(is_missing, 0, x.data)).T @ weights
    present_weights = weights.sum() - sparse.replace_values(x, is_missing).T @ weights
    means = _divide_or_zero(weighted_sums, present_weights)
    return round_to_compute_dtype(means * schema.get_numeric_mask(), x.dtype)


def _compute_channel_means(values: np.ndarray, images: Images) -> np.ndarray:
    """Replaces each of `values` [D] by the mean over its image channel."""
    spatial_axes = (1, 2) if images.channels_first else (0, 1)
    means = values.reshape(images.shape).mean(spatial_axes, keepdims=True)
    return np.broadcast_to(means, images.shape).ravel()


def fit_scaling(
    moments: Moments, mode: str, data: Dataset, fill: np.ndarray | None, origin: np.ndarray | float = 0
) -> Scaling:
    """Computes a scaling from feature statistics.

    Args:
      moments: The statistics of the training rows of `data`.
      mode: The resolved value of the `scale` option.
      data: The dataset, for its schema, image shape and dtype.
      fill: The imputation values, shape [D], or None.
      origin: An offset that was subtracted from `data.x`. It is added back if `mode` does not center the features.

    Returns:
      The scaling. A feature whose divisor is 0 gets the gain 0.
    """
    mean, variance, _, low, high = moments
    shift = np.zeros_like(mean) - origin
    divisor = np.ones_like(mean)
    if mode == "center":
        shift = mean
    elif mode == "standardize":
        shift = mean
        divisor = np.sqrt(variance)
    elif mode == "numbers" and data.schema:
        is_numeric = data.schema.get_numeric_mask()
        shift = mean * is_numeric
        divisor = np.where(is_numeric, np.sqrt(variance), 1)
    elif mode == "minmax" and low is not None and high is not None:
        shift = low
        divisor = high - low
    elif mode == "channel" and (images := data.images):
        shift = _compute_channel_means(mean + origin, images) - origin
        divisor = np.sqrt(_compute_channel_means(variance + (mean - shift) ** 2, images))
    gain = np.divide(1, divisor, out=np.zeros_like(divisor), where=divisor > 0)
    return Scaling(round_to_compute_dtype(shift, data.x.dtype), gain, is_unit_norm=mode == "unit", fill=fill)


def round_to_compute_dtype(values: np.ndarray, storage_dtype: DTypeLike) -> np.ndarray:
    """Rounds float64 `values` as training will round them, so that the saved model equals the trained one."""
    return values.astype(get_compute_dtype(storage_dtype)).astype(float)


def compute_mean_squares(moments: Moments, scaling: Scaling) -> np.ndarray:
    """Returns the second moment of each scaled feature, shape [D]."""
    mean_squares = scaling.gain**2 * (moments.variance + (moments.mean - scaling.shift) ** 2)
    return mean_squares / (mean_squares.sum() or 1) if scaling.is_unit_norm else mean_squares
