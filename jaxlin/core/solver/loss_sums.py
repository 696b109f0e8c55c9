"""The loss, gradient and curvature that a solver step needs, as sums over one block of rows.

A pass adds these sums over all blocks. A non-smooth loss is replaced by a smoothed loss: the augmented Lagrangian, with
one Lagrange multiplier per row and class. Setting the multipliers to the current duals removes the smoothing error.
A (row, class) pair is active if its margin is in the quadratic region of the smoothed loss.

Shapes use K for the problem count, C for the class count and B for the block's row count.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlin.core import objective
from jaxlin.core.losses.interface import Loss, NonsmoothLoss, compute_affine_minorant
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.problem_batch import Block, ProblemView, compute_batch_scores, compute_batch_scores_vjp


class Smoothing(NamedTuple):
    """The parameters of the smoothed loss. See `compute_smoothing_width`."""

    weight_factor: Array
    width_scale: Array
    next_width_scale: Array  # Takes effect in the next pass, after the multiplier update.
    should_update_multipliers: Array  # Whether the next pass starts with a multiplier update.
    theta_scale: Array  # Scaling theta by this satisfies strictly the margins that the optimum satisfies with equality.


class EvaluationPoint(NamedTuple):
    """The point at which a pass evaluates the loss. The two flags apply to the whole batch."""

    theta: Array
    smoothing: Smoothing | None  # None for a smooth loss.
    view: ProblemView
    should_compute_curvature: ArrayLike
    is_full_hessian: ArrayLike  # Whether the curvature is for `HessianStructure.FULL`.


class RowState(NamedTuple):
    """The per-row arrays that persist between passes. Rows are the last axis."""

    multipliers: Array | None  # [K, C, B]
    curvature: Array  # The latest Hessian weights: [K, C, B], their mean over problems [C, B], or its sum [1, B].


class SmoothingSums(NamedTuple):
    """The additional sums for a non-smooth loss, each of shape [K]."""

    unsmoothed_loss: Array  # At `theta * theta_scale`.
    dual_ascent: Array  # The increase of the lower bound that a multiplier update would give.
    dual_sum: Array
    depth_sum: Array  # Divided by `dual_sum`, this is `Iterate.mean_depth`.
    active_pair_count: Array  # Not weighted.


class LossSums(NamedTuple):
    """Sums over rows, weighted by the sample weights. They exclude the penalty."""

    loss: Array  # [K]: the smoothed loss, if the loss is non-smooth.
    gradient: Array  # [K, C, D + 1]
    smoothing: SmoothingSums | None
    class_curvature: Array  # [K, C]: the sum of the Hessian weights, or 0 if the pass did not compute them.
    squared_class_curvature: Array  # [K, C]: the sum of their squares.


class _SmoothedLoss(NamedTuple):
    """The smoothed loss at fixed duals. They are a maximizer, so by Danskin's theorem they need no derivative."""

    loss: Loss
    duals: Array
    proximal_term: Array

    def value(self, scores: Array, labels: Array) -> Array:
        return compute_affine_minorant(self.loss, scores, labels, self.duals) - self.proximal_term


def compute_smoothing_width(loss: Loss, weight_factor: Array, scale: Array, sample_weights: Array) -> Array:
    """Computes the width of the quadratic region, `scale * max(loss.margin, weight_factor * sample_weights)`.

    A row whose weight dominates the penalty has a very small dual, so a narrow region would act as a hard constraint.

    Args:
      loss: A non-smooth loss.
      weight_factor: Width per unit of sample weight, shape [K].
      scale: Factor that outer iterations reduce, shape [K].
      sample_weights: Normalized weights, shape [K, B].

    Returns:
      The width in score units, shape [K, 1, B].

    References:
      Nesterov, Smooth minimization of non-smooth functions, 2005.
    """
    return (scale[:, None] * jnp.maximum(loss.margin, weight_factor[:, None] * sample_weights))[:, None, :]


def _smooth_loss(
    loss: NonsmoothLoss, smoothing: Smoothing, scores: Array, block: Block, multipliers: Array
) -> tuple[_SmoothedLoss, SmoothingSums, Array]:
    """Applies any pending multiplier update. Returns the smoothed loss at `scores`, its sums and the multipliers."""
    _, labels, sample_weights = block
    previous_width = compute_smoothing_width(loss, smoothing.weight_factor, smoothing.width_scale, sample_weights)
    updated_multipliers = loss.smoothed_duals(scores, labels, multipliers, previous_width)
    multipliers = jnp.where(smoothing.should_update_multipliers[:, None, None], updated_multipliers, multipliers)

    width = compute_smoothing_width(loss, smoothing.weight_factor, smoothing.next_width_scale, sample_weights)
    duals = loss.smoothed_duals(scores, labels, multipliers, width)
    # The barrier prevents XLA from recomputing both arrays inside each reduction.
    multipliers, duals = lax.optimization_barrier((multipliers, duals))
    proximal_term = width[:, 0] * jnp.square(duals - multipliers).sum(1) / 2
    scaled_scores = scores * smoothing.theta_scale[:, None, None]
    sums = SmoothingSums(
        unsmoothed_loss=objective.compute_weighted_loss(loss, scaled_scores, labels, sample_weights),
        dual_ascent=(sample_weights * proximal_term).sum(1),
        dual_sum=(sample_weights * duals.sum(1)).sum(1),
        depth_sum=(sample_weights * width[:, 0] * jnp.square(duals).sum(1)).sum(1),
        active_pair_count=((sample_weights > 0) * (loss.room(duals) > 0).sum(1, scores.dtype)).sum(1),
    )
    return _SmoothedLoss(loss, duals, proximal_term), sums, multipliers


def _compute_curvature(loss: Loss, point: EvaluationPoint, scores: Array, block: Block, row_state: RowState) -> Array:
    """Returns the curvature in each score, shape [K, C, B]. For the full Hessian, it is 0 except at active pairs."""
    _, labels, sample_weights = block
    smoothing = point.smoothing
    if smoothing is None or row_state.multipliers is None:
        return loss.curvature(scores, labels)
    loss = cast(NonsmoothLoss, loss)
    width = compute_smoothing_width(loss, smoothing.weight_factor, smoothing.next_width_scale, sample_weights)
    curvature = loss.smoothed_curvature(scores, labels, row_state.multipliers, width)
    if row_state.curvature.ndim < curvature.ndim:
        return curvature
    is_active = loss.room(loss.smoothed_duals(scores, labels, row_state.multipliers, width)) > 0
    return jnp.where(point.is_full_hessian & ~is_active, 0, curvature)


def compute_block_sums(
    config: ObjectiveConfig, point: EvaluationPoint, block: Block, row_state: RowState
) -> tuple[LossSums, RowState]:
    """Computes one block's contribution to a pass, for a batch of problems.

    Returns:
      The sums, and `row_state` with the multipliers and Hessian weights updated where `point` requests it.
    """
    z, labels, sample_weights = block
    scores = compute_batch_scores(config, point.view, point.theta, z)
    loss = config.loss
    smoothing_sums = None
    if point.smoothing is not None and row_state.multipliers is not None:
        smoothed_loss, smoothing_sums, multipliers = _smooth_loss(
            cast(NonsmoothLoss, loss), point.smoothing, scores, block, row_state.multipliers
        )
        loss = cast(Loss, smoothed_loss)  # Only `value` is called.
        row_state = row_state._replace(multipliers=multipliers)
    value, vjp_fn = jax.vjp(lambda s: objective.compute_weighted_loss(loss, s, labels, sample_weights), scores)
    (score_gradient,) = vjp_fn(jnp.ones_like(value))
    gradient = compute_batch_scores_vjp(config, point.view, score_gradient, z)

    def compute_hessian_weights() -> tuple[Array, Array, Array]:
        weights = sample_weights[:, None, :] * _compute_curvature(config.loss, point, scores, block, row_state)
        stored = weights if row_state.curvature.ndim == weights.ndim else weights.mean(0)
        if stored.shape != row_state.curvature.shape:
            stored = stored.sum(0, keepdims=True)
        return stored.astype(row_state.curvature.dtype), weights.sum(2), jnp.square(weights).sum(2)

    zeros = jnp.zeros(scores.shape[:2], scores.dtype)
    curvature, class_curvature, squared_class_curvature = lax.cond(
        point.should_compute_curvature, compute_hessian_weights, lambda: (row_state.curvature, zeros, zeros)
    )
    sums = LossSums(value, gradient, smoothing_sums, class_curvature, squared_class_curvature)
    return sums, row_state._replace(curvature=curvature)
