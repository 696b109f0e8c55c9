"""A subsampled Hessian preconditioner for dense rows: `approximate_hessian`, `build_preconditioner`, then `apply`.

It is `inv(A.T @ A + ridge * I)` for each of M matrices A of S weighted rows. If A has fewer rows than columns, the
smaller matrix `A @ A.T` is factorized and the Woodbury identity gives the inverse. `approximate_hessian` is the
expensive step, and its result can be reused for any lam.

References:
  Byrd, Chin, Neveitt and Nocedal, On the use of stochastic Hessian information in optimization methods for machine
    learning, 2011.
  Xu et al., Sub-sampled Newton methods with non-uniform sampling, 2016.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core.cholesky import compute_inverse_cholesky
from jaxlin.core.objective import ObjectiveConfig, matmul
from jaxlin.core.preconditioners.planning import uses_woodbury_form
from jaxlin.core.preconditioners.priority_sampling import RowSample
from jaxlin.core.solver.lbfgs import compute_inner_product
from jaxlin.core.solver.loss_sums import LossSums

DIAGONAL_FLOOR_FRACTION = 0.1  # The lower bound on a feature's sampled curvature, relative to its expected curvature.
SHRINKAGE_FACTOR = 3  # Times the relative gradient norm of the loss.
MAX_SHRINKAGE = 0.03  # As a fraction of the mean matrix over classes.
LOSS_TO_BIAS_RIDGE_RATIO = 100  # The effective ridge of a free bias is this much smaller than the loss.
MIN_LOSS = 1e-20  # Its reciprocal is well within the range of float32.
OUTLIER_FACTOR = 4  # Times the geometric mean of the squared row norms.
OUTLIER_SAMPLE_ROWS = 32  # The rows per matrix from which that mean is estimated.
MIN_RELATIVE_CURVATURE = 1 / 64  # Of a class, relative to the mean.

# In units of machine epsilon.
JITTER = 16  # Relative to the diagonal.
JITTER_PER_SQRT_SIZE = 8
MIN_WOODBURY_RIDGE = 100  # The identity subtracts nearly equal terms, so cancellation error dominates a smaller ridge.


class HessianApproximation(NamedTuple):
    gram: Array  # [M, size, size]: `A.T @ A`, or `A @ A.T` in the Woodbury form.
    rows: Array | None  # [M, S, columns]: A in the Woodbury form, and otherwise None.
    damping: Array  # [M]
    column_scales: Array  # [D + 1]: 1 for each feature, then the value of the constant bias feature.
    relative_curvatures: Array | None  # [C]: of each class relative to the mean, if all classes share one matrix.
    expected_diagonal: Array  # [M, D + 1]: approximates the diagonal of `A.T @ A`.


class CholeskyPreconditioner(NamedTuple):
    """Implements `iteration.Preconditioner`."""

    inverse_factor: Array  # [M, size, size]: R such that `R.T @ R` is the inverse of `gram + ridge * I`.
    rows: Array | None  # As in `HessianApproximation`.
    ridge: Array  # [M]
    scale: Array  # [C or 1, D + 1]: a diagonal scaling on both sides of the inverse.

    @property
    def column_count(self) -> int:
        return (self.inverse_factor if self.rows is None else self.rows).shape[-1]

    @property
    def is_full_hessian(self) -> bool:
        return self.column_count > self.scale.shape[-1]

    def apply(self, vector: Array, other: Array) -> tuple[Array, Array]:
        inverse_factor, rows, ridge, scale = self
        inputs = jnp.stack([vector, other])  # Stacked, so that the matrices are read only once.
        # A matrix applies to one class (block-diagonal), to each class separately (shared), or to all classes (full).
        vectors = (inputs * scale[None]).reshape(-1, len(inverse_factor), self.column_count).swapaxes(0, 1)
        # The fast CPU kernels accept no transposed operand. So only the small operands are transposed, and the barrier
        # prevents XLA from folding that transpose into the product.
        projected = vectors.mT if rows is None else matmul(rows, vectors.mT)
        result = matmul(lax.optimization_barrier(matmul(inverse_factor, projected).mT), inverse_factor)
        if rows is not None:
            result = (vectors - matmul(result, rows)) / ridge[:, None, None]
        result = result.swapaxes(0, 1).reshape(inputs.shape) * scale[None]
        return result[0], compute_inner_product(result[1], other)


def _clip_mean_squares(mean_squares: Array, z: Array, weights: Array) -> Array:
    """Scales `mean_squares` down if outliers make their sum much larger than the typical squared norm in `z`."""
    squared_norms = jnp.square(z).sum(2)
    is_counted = (weights > 0) & (squared_norms > 0)
    log_sum = jnp.where(is_counted, jnp.log(squared_norms), 0).sum()
    geometric_mean = jnp.exp(log_sum / is_counted.sum().astype(z.dtype))
    has_outliers = OUTLIER_FACTOR * geometric_mean < mean_squares.sum()
    return jnp.where(has_outliers, mean_squares * (OUTLIER_FACTOR * geometric_mean / mean_squares.sum()), mean_squares)


def _compute_free_bias_scale(
    config: ObjectiveConfig, sums: LossSums, mean_squares: Array, lam: Array, is_woodbury: bool
) -> Array:
    """Returns the value of a constant feature so large that the ridge on its weight, a free bias, is negligible.

    That ridge must be small relative to the loss, however small the loss is, or the bias converges slowly in flat
    regions. The Woodbury form ignores the loss, because such a large feature would dominate `A @ A.T`.
    """
    loss_scale = 1 if is_woodbury else jnp.clip(sums.loss / config.loss.margin**2, MIN_LOSS, 1)
    return jnp.sqrt(jnp.maximum(mean_squares.sum(), LOSS_TO_BIAS_RIDGE_RATIO * 2 * lam / loss_scale))


def _compute_shrinkage(config: ObjectiveConfig, sums: LossSums, mean_squares: Array) -> Array:
    """Returns the fraction of the mean matrix over classes that is added to the matrix of each class.

    A well-separated class has almost no curvature until a long step moves its rows back to the decision boundary.
    Near the optimum, steps are short and the local curvature is accurate. So the fraction decreases with the gradient.
    """
    gradient_norm = jnp.linalg.norm(sums.gradient[:, :-1]) * lax.rsqrt(mean_squares.sum())
    return jnp.fmin(SHRINKAGE_FACTOR * gradient_norm * config.loss.margin / jnp.abs(sums.loss), MAX_SHRINKAGE)


def approximate_hessian(
    config: ObjectiveConfig, sample: RowSample, z: Array, mean_squares: Array, sums: LossSums, lam: Array
) -> HessianApproximation:
    """Computes the Gram matrices of the weighted sampled rows.

    Args:
      config: The loss and bias mode.
      sample: The weights of the sampled rows.
      z: The features of the sampled rows, shape [M, S, D].
      mean_squares: The mean square of each feature over all rows, shape [D].
      sums: One problem's sums from the pass that computed the Hessian weights.
      lam: Regularization strength. It affects only the scale of a free bias.
    """
    matrix_count, row_count, feature_count = z.shape
    dtype = z.dtype
    class_count = len(sums.class_curvature)
    column_count = (feature_count + 1) * (1 if sample.pair_signs is None else class_count)
    is_woodbury = uses_woodbury_form(row_count, column_count)
    stride = row_count // OUTLIER_SAMPLE_ROWS + 1
    mean_squares = _clip_mean_squares(mean_squares, z[:, ::stride], sample.weights[:, ::stride])

    free_bias_scale = _compute_free_bias_scale(config, sums, mean_squares, lam, is_woodbury)
    bias_scale = jnp.asarray({"free": free_bias_scale, "penalized": 1, "none": 0}[config.bias], dtype)
    column_scales = lax.pad(jnp.ones(feature_count, dtype), bias_scale, [(0, 1, 0)])
    sqrt_weights = jnp.sqrt(sample.weights).astype(dtype)[:, :, None]
    rows = lax.pad(z, bias_scale, [(0, 0, 0), (0, 0, 0), (0, 1, 0)]) * sqrt_weights

    # A sample misses rare features, and whole directions if it has barely more rows than columns.
    floor_weights = DIAGONAL_FLOOR_FRACTION * sample.extrapolated_weight.astype(dtype)[:, None]
    diagonal_floor = floor_weights * jnp.pad(mean_squares, (0, 1))[None, :]
    total_weights = sample.weights.sum(1, keepdims=True).astype(dtype)
    expected_diagonal = total_weights * jnp.append(mean_squares, bias_scale**2)[None, :]
    relative_curvatures = None
    if sample.pair_signs is not None:
        rows = sample.pair_signs.astype(dtype)[:, :, :, None] * rows[:, :, None, :]
        diagonal_floor = jnp.tile(diagonal_floor * (2 / class_count), (1, class_count))
    elif matrix_count == 1:
        relative_curvatures = sums.class_curvature / sums.class_curvature.mean()

    rows = rows.reshape(matrix_count, row_count, column_count)
    damping = diagonal_floor.mean(1) * min(1, column_count / row_count) ** 3
    if is_woodbury:
        gram = matmul(rows, rows.mT)
        return HessianApproximation(gram, rows, damping, column_scales, relative_curvatures, expected_diagonal)
    gram = matmul(rows.mT, rows)
    if matrix_count > 1 and config.loss.smooth:
        gram += _compute_shrinkage(config, sums, mean_squares) * gram.mean(0, keepdims=True)
    is_diagonal = jnp.eye(column_count, dtype=bool)[None]
    gram = jnp.where(is_diagonal, jnp.maximum(gram, diagonal_floor[:, None, :]), gram)
    return HessianApproximation(gram, None, damping, column_scales, relative_curvatures, expected_diagonal)


def build_preconditioner(hessian: HessianApproximation, lam: Array) -> CholeskyPreconditioner:
    """Adds the ridge for `lam` to each Gram matrix, and computes its inverse Cholesky factor."""
    gram, rows, damping, column_scales, relative_curvatures, expected_diagonal = hessian
    size = gram.shape[1]
    eps = jnp.finfo(gram.dtype).eps
    ridge = 2 * lam + damping
    diagonal = jnp.diagonal(gram, 0, 1, 2)
    if rows is not None:
        ridge = jnp.maximum(ridge, MIN_WOODBURY_RIDGE * eps * jnp.abs(gram).sum(2).max(1))
    scale = column_scales[None, :]
    if relative_curvatures is not None:
        # Rare classes have less curvature than frequent ones, so rescale the shared matrix to each class's diagonal.
        clipped = jnp.where(relative_curvatures > MIN_RELATIVE_CURVATURE, relative_curvatures, MIN_RELATIVE_CURVATURE)
        class_diagonals = clipped[:, None] * expected_diagonal
        scale = scale * jnp.sqrt((expected_diagonal + ridge[0]) / (class_diagonals + ridge[0]))

    # Rounding can make a Gram matrix indefinite. A jitter relative to the diagonal is invariant to feature scaling.
    diagonal = diagonal * (1 + eps * (JITTER + JITTER_PER_SQRT_SIZE * size**0.5)) + ridge[:, None]
    is_diagonal = jnp.eye(size, dtype=bool)[None]
    inverse_factor = compute_inverse_cholesky(jnp.where(is_diagonal, diagonal[:, None, :], gram))
    # If the factorization still fails, use the diagonal times `size`, which is an upper bound on the matrix.
    fallback = jnp.where(is_diagonal, lax.rsqrt(size * diagonal)[:, None, :], 0)
    has_failed = jnp.isnan(inverse_factor[:, -1:, -1:])
    return CholeskyPreconditioner(jnp.where(has_failed, fallback, inverse_factor), rows, ridge, scale)
