"""A diagonal-plus-rank-one preconditioner for sparse rows, whose features are many and rarely co-occur.

For each class, the diagonal holds the feature variances and the rank-one term is the mean row, both weighted by that
class's curvature. The mean row captures the correlation of frequent features with each other and with the bias.
The Sherman-Morrison formula gives the inverse.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.sparse_block import SparseBlock

VARIANCE_ERROR = 16  # The cancellation error of a variance, in units of machine epsilon times the second moment.
MIN_RELATIVE_CURVATURE = 1e-4  # Of a class, relative to the mean. With a non-smooth loss, a class may have none.


class Moments(NamedTuple):
    """The moments of the features without their offset, as sums over rows weighted by each class's curvature."""

    total_weight: Array  # [C]
    first: Array  # [C, D]
    second: Array  # [C, D]


class DiagonalPreconditioner(NamedTuple):
    """Implements `iteration.Preconditioner`."""

    inverse_diagonal: Array  # [C, D + 1], with 0 for the bias.
    scaled_mean: Array  # [C, D + 1]: the mean row times `inverse_diagonal`.
    denominator: Array  # [C]: 1 / total_weight + mean . scaled_mean, the Sherman-Morrison denominator.
    bias_ridge: Array  # 0 for a free bias, 2 lam for a penalized one, and infinite for none.

    @property
    def is_full_hessian(self) -> bool:
        return False

    def _solve_rank_one(self, vector: Array) -> tuple[Array, Array, Array]:
        """Returns the solution's bias, its coefficient of `-scaled_mean`, and `vector . scaled_mean`, each [C]."""
        projection = (vector * self.scaled_mean).sum(1)
        shrinkage = 1 / (1 + self.bias_ridge * self.denominator)
        bias = (self.denominator * vector[:, -1] - projection) * shrinkage
        coefficient = vector[:, -1] * shrinkage + projection / self.denominator * (1 - shrinkage)
        return bias, coefficient, projection

    def apply(self, vector: Array, other: Array) -> tuple[Array, Array]:
        bias, coefficient, projection = self._solve_rank_one(other)
        quadratic_form = (other * other * self.inverse_diagonal).sum()
        quadratic_form += (bias * other[:, -1] - coefficient * projection).sum()

        bias, coefficient, _ = self._solve_rank_one(vector)
        is_bias = jnp.arange(vector.shape[1]) == vector.shape[1] - 1
        solution = jnp.where(
            is_bias[None, :], bias[:, None], vector * self.inverse_diagonal - self.scaled_mean * coefficient[:, None]
        )
        return solution, quadratic_form


def create_placeholder(class_count: int, feature_count: int, dtype: jnp.dtype) -> DiagonalPreconditioner:
    """Returns zeros of the right shapes, to initialize a loop carry before the first refresh."""
    zeros = jnp.zeros((class_count, feature_count + 1), dtype)
    return DiagonalPreconditioner(zeros, zeros, zeros[:, 0], zeros[0, 0])


def compute_block_moments(z: SparseBlock, curvature: Array) -> Moments:
    """Computes the moments of one block, given its Hessian weights `curvature` [C, B]."""
    curvature = curvature.astype(z.dtype)
    # The barrier serializes the two products. Otherwise XLA shares their gathers, and stores one per non-zero value.
    first, curvature = lax.optimization_barrier((z.drop_offset().compute_scores_vjp(curvature), curvature))
    return Moments(curvature.sum(1), first, z.square_values().compute_scores_vjp(curvature))


def build_preconditioner(
    config: ObjectiveConfig, moments: Moments, offset: Array | None, lam: Array
) -> DiagonalPreconditioner:
    """Builds the preconditioner from the moments of all rows, and the `offset` [D] that is subtracted from each row."""
    total_weight, first, second = moments
    eps = jnp.finfo(first.dtype).eps
    min_weight = MIN_RELATIVE_CURVATURE * total_weight.mean() + MIN_RELATIVE_CURVATURE * lam
    total_weight = jnp.maximum(total_weight, min_weight)
    mean = first / total_weight[:, None]
    variance = jnp.maximum(second - first * mean, VARIANCE_ERROR * eps * second)
    inverse_diagonal = 1 / (variance + 2 * lam)
    if offset is not None:
        mean = mean - offset.astype(mean.dtype)[None, :]
    denominator = 1 / total_weight + (mean * mean * inverse_diagonal).sum(1)
    bias_ridge = jnp.asarray({"free": 0, "penalized": 2 * lam, "none": jnp.inf}[config.bias], mean.dtype)
    bias_padding = ((0, 0), (0, 1))
    return DiagonalPreconditioner(
        inverse_diagonal=jnp.pad(inverse_diagonal, bias_padding),
        scaled_mean=jnp.pad(mean * inverse_diagonal, bias_padding),
        denominator=denominator,
        bias_ridge=bias_ridge,
    )
