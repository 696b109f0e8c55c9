"""The outer iteration of the augmented Lagrangian method (method of multipliers), for a non-smooth loss.

L-BFGS solves the inner problem, which minimizes the smoothed objective at fixed multipliers. This module decides when
to update the multipliers, which ends an outer iteration, and when to reduce the smoothing width. The next pass applies
both changes, in `loss_sums`.

References:
  Rockafellar, Augmented Lagrangians and applications of the proximal point algorithm in convex programming, 1976.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.solver import lbfgs
from jaxlin.core.solver.loss_sums import Smoothing
from jaxlin.core.solver.state import Candidate, Iterate

INNER_TOLERANCE = 0.06  # Update the multipliers once a step predicts less than this fraction of the dual ascent.
MAX_STEPS_TO_REDUCE_WIDTH = 10  # After an inner solve this short, a smaller width accelerates the outer iteration.
MIN_MEAN_DEPTH = 1e-3  # In units of `loss.margin`. Below this, the rounding error of the scores dominates the duals.

# In units of tol. Once the smoothing gap is below these, the width and then the multipliers are frozen. Either change
# would increase the gradient norm again, which by then dominates the duality gap.
FREEZE_WIDTH_GAP = 5
FREEZE_MULTIPLIERS_GAP = 0.5


class InnerStatus(NamedTuple):
    """The progress of the inner problem."""

    accepted: Iterate
    best: Candidate
    step_count: Array
    is_line_search_done: Array
    is_stalled: Array  # Whether the line search failed with an empty L-BFGS history, so that a reset cannot help.
    is_gap_small: Array  # Whether the estimated duality gap is within tol.


def compute_smoothing_gap(accepted: Iterate, best: Candidate) -> Array | float:
    """Returns the part of the absolute duality gap that only multiplier updates reduce."""
    return 0 if accepted.dual_ascent is None else best.objective - accepted.value - accepted.dual_ascent


def _is_smoothing_gap_below(inner: InnerStatus, relative_gap: Array) -> Array:
    return compute_smoothing_gap(inner.accepted, inner.best) < relative_gap * inner.best.objective


def should_update_multipliers(inner: InnerStatus, direction: Array, tol: Array) -> Array:
    """Whether a multiplier update is expected to reduce the gap much more than a step along `direction`."""
    dual_ascent = inner.accepted.dual_ascent
    if dual_ascent is None:
        return jnp.array(False)
    predicted_decrease = -lbfgs.compute_inner_product(direction, inner.accepted.gradient) / 2
    has_stepped = inner.is_line_search_done & (inner.step_count > 0)
    is_inner_solved = has_stepped & (predicted_decrease < INNER_TOLERANCE * dual_ascent)
    is_frozen = _is_smoothing_gap_below(inner, FREEZE_MULTIPLIERS_GAP * tol) & ~inner.is_gap_small
    return (is_inner_solved & ~is_frozen) | (inner.is_stalled & (predicted_decrease < dual_ascent))


def update_smoothing(
    config: ObjectiveConfig, smoothing: Smoothing | None, inner: InnerStatus, is_multiplier_update: Array, tol: Array
) -> Smoothing | None:
    """Returns the smoothing for the next pass. A multiplier update after a short inner solve may halve the width."""
    if smoothing is None or inner.accepted.mean_depth is None:
        return None
    is_above_min_depth = inner.accepted.mean_depth > MIN_MEAN_DEPTH * config.loss.margin
    is_too_wide = is_above_min_depth & ~_is_smoothing_gap_below(inner, FREEZE_WIDTH_GAP * tol)
    should_reduce_width = is_multiplier_update & is_too_wide & (inner.step_count <= MAX_STEPS_TO_REDUCE_WIDTH)
    width_scale = smoothing.next_width_scale
    return smoothing._replace(
        width_scale=width_scale,
        next_width_scale=jnp.where(should_reduce_width, width_scale / 2, width_scale),
        should_update_multipliers=is_multiplier_update,
    )
