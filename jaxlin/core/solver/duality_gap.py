"""The duality gap: an upper bound on `objective - optimum` that includes an allowance for its own rounding error.

For feasible duals, gap = fenchel_young_gap + |gradient|^2 / (4 lam). With a free bias, duals are feasible only if their
bias gradient is zero, so a dual correction enforces that first. docs/mathematics.md has the derivation.

References:
  Shalev-Shwartz and Zhang, Stochastic dual coordinate ascent methods for regularized loss minimization, 2013.
"""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core import cholesky, objective
from jaxlin.core.losses.interface import (
    Loss,
    NonsmoothLoss,
    compute_affine_minorant,
    compute_duals,
    compute_score_differences,
    convert_duals_to_gradient,
    make_label_mask,
)
from jaxlin.core.objective import ObjectiveConfig, matmul
from jaxlin.core.problem_batch import (
    Block,
    ProblemView,
    compute_batch_scores,
    compute_batch_scores_vjp,
    fold_rescaling,
    pack_params,
    unpack_theta,
)
from jaxlin.core.solver.lbfgs import compute_inner_product
from jaxlin.core.solver.loss_sums import Smoothing, compute_smoothing_width
from jaxlin.core.sparse_block import SparseBlock

# In units of the machine epsilon of the working dtype.
SUM_ERROR = 2  # The error of a short sum, relative to the magnitude of its terms.
LONG_SUM_ERROR = 1 / 16  # A sum of n terms adds this times sqrt(n).
MAX_INFEASIBILITY = 32  # The largest bias gradient, relative to the sum of the duals, that rounding can explain.
LAPLACIAN_RIDGE = 64  # A constant dual correction has no effect, so its linear system is singular without a ridge.


class PrimalDualPoint(NamedTuple):
    """The primal point to certify, and the inputs that define its duals."""

    theta: Array
    dual_theta: Array  # The point at which the duals are computed. For a smooth loss, it equals `theta`.
    smoothing: Smoothing | None
    dual_correction: Array  # [C]: u, which adds `(u[class] - u[label]) * loss.room(duals)` to the duals.
    is_correction_pass: Array  # Whether the next pass computes `CorrectionSums` and not `GapTerms`.
    view: ProblemView


class GapTerms(NamedTuple):
    """The sums over rows that determine the gap, weighted by the sample weights."""

    loss: Array
    fenchel_young_gap: Array  # The loss minus the affine minorant that the duals define.
    fenchel_young_error: Array
    gradient: Array  # The gradient that the duals imply, without the penalty.
    gradient_norm_error: Array
    dual_sum: Array
    scaled_dual_sum: Array  # Also weighted by the magnitude of each row's scores.


class CorrectionSums(NamedTuple):
    """The sums over rows that determine the dual correction."""

    bias_gradient: Array  # [C]
    feasible_radii: Array  # [C, C]: entry (j, y) sums `loss.room` of class j over the rows with label y.


class GapSums(NamedTuple):
    """The result of a pass. It computes one of the two fields, and fills the other with zeros."""

    terms: GapTerms
    correction: CorrectionSums | None  # None unless the bias is free.


class DualityGap(NamedTuple):
    objective: Array
    gap: Array  # Relative to the objective, or 1 if there is no valid bound.
    rounding_error: Array  # The part of `gap` that more passes cannot reduce.
    is_dual_feasible: Array


def _sum_weighted_squares(z: Array, weights: Array) -> Array:
    """Returns the weighted sum of squares of each row, shape [1, B]."""
    if isinstance(z, SparseBlock):
        return z.sum_weighted_squares(weights)
    return (jnp.square(z) * weights[None, :]).sum(1)[None, :]


def _estimate_summation_errors(z: Array) -> tuple[Array | float, Array | float]:
    """Returns the relative errors of a score and of the gradient, in units of machine epsilon."""
    if not isinstance(z, SparseBlock):
        return SUM_ERROR + LONG_SUM_ERROR * z.shape[1] ** 0.5, SUM_ERROR
    score_error = SUM_ERROR + LONG_SUM_ERROR * jnp.asarray(z.count_max_score_terms(), z.dtype) ** 0.5
    # A sparse block has many rows, and each of its columns is summed sequentially.
    gradient_error = SUM_ERROR + LONG_SUM_ERROR * jnp.asarray(len(z), z.dtype) ** 0.5
    return score_error, gradient_error


def _compute_row_magnitudes(
    config: ObjectiveConfig, point: PrimalDualPoint, scores: Array, z: Array
) -> tuple[Array, Array]:
    """Returns the magnitude of the terms in each row's scores, and the norm of its features, both of shape [K, B]."""
    w, b = fold_rescaling(point.view, unpack_theta(point.theta))
    if point.view.fill is not None:
        z = jnp.where(jnp.isnan(z), jnp.abs(point.view.fill).max(0, keepdims=True), z)
    max_squared_w = jnp.square(w).max((0, 1))
    squared_terms = _sum_weighted_squares(z, max_squared_w)
    squared_norms = _sum_weighted_squares(z, jnp.ones_like(max_squared_w))
    squared_norms += config.bias == "penalized"
    if (rescaling := point.view.rescaling) is not None:  # Its gains are at most 1.
        squared_terms += (jnp.square(w).max(1) * jnp.square(rescaling.shift)).sum(1, keepdims=True)
        squared_norms += jnp.square(rescaling.shift * rescaling.gain).sum(1, keepdims=True)
    score_magnitudes = jnp.sqrt(squared_terms) + jnp.abs(b).max(1, keepdims=True) + jnp.abs(scores.max(1))
    return score_magnitudes, jnp.sqrt(squared_norms)


def _estimate_fenchel_young_error(loss: Loss, scores: Array, labels: Array, duals: Array, error: Array) -> Array:
    """Bounds the increase of each row's Fenchel-Young gap if its score differences change by up to `error` [K, B].

    That gap is convex in the score differences, with gradient `compute_duals(scores) - duals`, so the gradients at the
    ends of the interval bound it. At a non-smooth point this gradient is of order 1 even for very small duals. That is
    why the hinge loss on separable data needs `Smoothing.theta_scale`.
    """
    shift = jnp.where(make_label_mask(scores, labels), 0, error[:, None, :])
    signs = (1,) if loss.smooth else (1, -1)  # For a smooth loss, both ends give about the same result.
    slopes = (jnp.abs(compute_duals(loss, scores + sign * shift, labels) - duals) for sign in signs)
    return error * functools.reduce(jnp.maximum, slopes).sum(1)


def _compute_gap_terms(
    config: ObjectiveConfig, point: PrimalDualPoint, block: Block, scores: Array, duals: Array
) -> GapTerms:
    z, labels, sample_weights = block
    loss = config.loss
    eps = jnp.finfo(z.dtype).eps
    row_losses = loss.value(scores, labels)
    dual_sums = duals.sum(1)

    score_magnitudes, row_norms = _compute_row_magnitudes(config, point, scores, z)
    score_error, gradient_error = _estimate_summation_errors(z)
    difference_errors = 2 * eps * score_error * score_magnitudes
    canceled_magnitudes = row_losses + jnp.abs(loss.conjugate(duals))
    row_errors = _estimate_fenchel_young_error(loss, scores, labels, duals, difference_errors)
    row_errors += SUM_ERROR * eps * canceled_magnitudes
    return GapTerms(
        loss=objective.compute_weighted_loss(loss, scores, labels, sample_weights),
        fenchel_young_gap=(sample_weights * (row_losses - compute_affine_minorant(loss, scores, labels, duals))).sum(1),
        fenchel_young_error=(sample_weights * row_errors).sum(1),
        gradient=compute_batch_scores_vjp(
            config, point.view, sample_weights[:, None, :] * convert_duals_to_gradient(duals, labels), z
        ),
        gradient_norm_error=gradient_error * eps * (sample_weights * dual_sums * row_norms).sum(1),
        dual_sum=(sample_weights * dual_sums).sum(1),
        scaled_dual_sum=(sample_weights * dual_sums * (score_magnitudes + loss.margin)).sum(1),
    )


def compute_block_gap_sums(
    config: ObjectiveConfig, point: PrimalDualPoint, block: Block, multipliers: Array | None
) -> GapSums:
    """Computes one block's contribution to a duality-gap check, for a batch of K problems.

    Args:
      config: The loss and bias mode.
      point: The primal point and the definition of its duals, with a leading axis of size K.
      block: B rows of training data.
      multipliers: The Lagrange multipliers, shape [K, C, B], or None for a smooth loss.
    """
    z, labels, sample_weights = block
    loss = config.loss
    scores = compute_batch_scores(config, point.view, point.theta, z)
    if point.smoothing is None or multipliers is None:
        duals = compute_duals(loss, scores, labels)
    else:
        dual_scores = compute_batch_scores(config, point.view, point.dual_theta, z)
        width = compute_smoothing_width(
            loss, point.smoothing.weight_factor, point.smoothing.width_scale, sample_weights
        )
        duals = cast(NonsmoothLoss, loss).smoothed_duals(dual_scores, labels, multipliers, width)
    if config.bias != "free":
        return GapSums(_compute_gap_terms(config, point, block, scores, duals), None)

    feasible_radii = loss.room(duals)
    corrections = jnp.broadcast_to(point.dual_correction[:, :, None], scores.shape)
    duals += jnp.clip(compute_score_differences(corrections, labels), -1, 1) * feasible_radii
    problem_count, class_count = point.dual_correction.shape
    zeros = jnp.zeros(problem_count, scores.dtype)

    def compute_correction_only() -> GapSums:
        bias_gradient = (sample_weights[:, None, :] * convert_duals_to_gradient(duals, labels)).sum(2)
        label_weights = jax.nn.one_hot(labels, class_count, dtype=sample_weights.dtype) * sample_weights[:, :, None]
        zero_terms = GapTerms(zeros, zeros, zeros, jnp.zeros_like(point.theta), zeros, zeros, zeros)
        return GapSums(zero_terms, CorrectionSums(bias_gradient, matmul(feasible_radii, label_weights)))

    def compute_terms_only() -> GapSums:
        zero_correction = CorrectionSums(
            jnp.zeros_like(point.dual_correction), jnp.zeros((problem_count, class_count, class_count), scores.dtype)
        )
        return GapSums(_compute_gap_terms(config, point, block, scores, duals), zero_correction)

    return lax.cond(point.is_correction_pass.any(), compute_correction_only, compute_terms_only)


def add_penalty(config: ObjectiveConfig, lam: Array, theta: Array, loss: Array, gradient: Array) -> tuple[Array, Array]:
    """Returns the objective and its gradient, given the loss and its gradient at `theta`."""
    penalty, penalty_gradient = jax.value_and_grad(objective.penalty)(unpack_theta(theta), lam, config.bias)
    return loss + penalty, gradient + pack_params(penalty_gradient)


def compute_scaled_gradient_norm(config: ObjectiveConfig, lam: Array, gradient: Array) -> Array:
    """Returns `|gradient| / sqrt(4 lam)` over the penalized parameters. Scaling first keeps the squares in range."""
    scaled = (gradient[:, :-1] if config.bias == "free" else gradient) * lax.rsqrt(4 * lam)
    return jnp.sqrt(compute_inner_product(scaled, scaled))


def compute_duality_gap(config: ObjectiveConfig, lam: Array, theta: Array, terms: GapTerms) -> DualityGap:
    """Computes the relative duality gap of one problem.

    Args:
      config: The loss and bias mode.
      lam: Regularization strength.
      theta: The primal point, shape [C, D + 1].
      terms: The sums over all rows at `theta`.

    Returns:
      The objective at `theta`, and a bound on `(objective - optimum) / objective`.
    """
    finfo = jnp.finfo(theta.dtype)
    value, gradient = add_penalty(config, lam, theta, terms.loss, terms.gradient)
    rounding_error = terms.fenchel_young_error
    is_dual_feasible = jnp.array(True)
    if config.bias == "free":
        infeasibility = jnp.abs(gradient[:, -1]).sum() / jnp.maximum(terms.dual_sum, finfo.tiny)
        is_dual_feasible = infeasibility <= MAX_INFEASIBILITY * finfo.eps
        # The decrease that the residual bias gradient allows, over a bias change as large as the scores.
        rounding_error += jnp.where(is_dual_feasible, finfo.eps + infeasibility, 0) * terms.scaled_dual_sum
    norm_error = terms.gradient_norm_error * lax.rsqrt(4 * lam)
    gap = terms.fenchel_young_gap + rounding_error
    gap += (compute_scaled_gradient_norm(config, lam, gradient) + norm_error) ** 2

    # A negative Fenchel-Young gap means that the minorant exceeds the loss, which invalidates the bound.
    is_valid = is_dual_feasible & (terms.fenchel_young_gap >= -terms.fenchel_young_error)
    is_valid = is_valid & (gap <= value) & jnp.isfinite(value)
    scale = jnp.maximum(value, finfo.tiny)
    relative_rounding_error = (rounding_error + norm_error**2) / scale
    return DualityGap(value, jnp.where(is_valid, gap / scale, 1), relative_rounding_error, is_dual_feasible)


def solve_dual_correction(sums: CorrectionSums) -> Array:
    """Returns the dual correction [C] that cancels the bias gradient, which is linear in it."""
    bias_gradient, feasible_radii = sums
    finfo = jnp.finfo(feasible_radii.dtype)
    adjacency = feasible_radii + feasible_radii.T
    degrees = adjacency.sum(1)
    laplacian = jnp.diag(degrees * (1 + LAPLACIAN_RIDGE * finfo.eps) + (degrees == 0)) - adjacency
    # The bias gradient sums to zero up to rounding. Distribute that residual in proportion to the degrees.
    right_hand_side = degrees * bias_gradient.sum() / (degrees.sum() + finfo.tiny) - bias_gradient
    return cholesky.solve_positive_definite(laplacian, right_hand_side)
