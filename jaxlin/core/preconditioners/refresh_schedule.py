"""Decides when to refresh or upgrade the preconditioner.

A refresh is due once the passes since the last one have cost as much as a refresh, and about as many are expected to
remain. The state is a few scalars for a whole problem batch.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlin.core.preconditioners.planning import (
    HessianStructure,
    PreconditionerPlan,
    PreconditionerSpec,
    ProblemShape,
    estimate_cost_in_passes,
)
from jaxlin.core.solver.iteration import StepInfo
from jaxlin.core.solver.state import Status

type Scalar = Any  # A Python or NumPy scalar on the host, or a JAX scalar inside a compiled loop.

WARMUP_PASSES = 3  # Passes before the convergence rate of a fit is used.
MIN_REFRESH_INTERVAL = 6  # In passes.
SHARED_INTERVAL_FACTOR = 3  # A matrix that all classes share changes slowly, so its interval is this much longer.
RATE_SMOOTHING = 0.3  # The weight of the latest pass in the moving average of the convergence rate.
SMOOTH_INTERVAL_FRACTION = 0.3  # A smooth loss's curvature converges, so the interval is at least this times `passes`.
# The expected remaining passes that justify a refresh or an upgrade, as a multiple of its cost.
REFRESH_COST_FACTOR = 0.7
UPGRADE_COST_FACTOR = 1
FULL_HESSIAN_DELAY = 5  # The full Hessian is refreshed at every step, so a fit first spends this multiple of its cost.


class RefreshState(NamedTuple):
    is_upgraded: Scalar  # Whether `plan.upgrade` is in use, or will be after the refresh that is due.
    is_due: Scalar  # Whether the next pass refreshes the preconditioner.
    is_initial: Scalar  # Whether the preconditioner is from the first pass of a search, where all classes are alike.
    age: Scalar  # Passes since the last refresh.
    age_in_fit: Scalar  # The same, counting only the current fit.
    log_gap_ratio: Scalar  # The minimum so far of log(estimated gap / tol).
    convergence_rate: Scalar  # The decrease of `log_gap_ratio` per pass.


INITIAL_STATE = RefreshState(
    is_upgraded=np.False_,
    is_due=np.True_,
    is_initial=np.True_,
    age=0,
    age_in_fit=0,
    log_gap_ratio=math.inf,
    convergence_rate=0.0,
)


def cast_state(state: RefreshState) -> RefreshState:
    """Converts the state to JAX scalars of fixed dtypes, as a `while_loop` carry requires."""
    dtypes: tuple[DTypeLike, ...] = (bool, bool, bool, jnp.int32, jnp.int32, jnp.float32, jnp.float32)
    return RefreshState(*map(jnp.asarray, state, dtypes))


def _compute_refresh_interval(spec: PreconditionerSpec, shape: ProblemShape) -> float:
    interval = max(MIN_REFRESH_INTERVAL, estimate_cost_in_passes(spec, shape))
    return interval * (SHARED_INTERVAL_FACTOR if spec.structure == HessianStructure.SHARED else 1)


def get_curvature_flags(plan: PreconditionerPlan, state: RefreshState) -> tuple[Scalar, Scalar]:
    """Returns `should_compute_curvature` and `is_full_hessian` for the `EvaluationPoint` of the next pass.

    While a low-rank upgrade is pending, every pass computes the curvature to detect when it becomes concentrated.
    """
    return state.is_due | (plan.is_low_rank & ~state.is_upgraded), state.is_upgraded


def carry_over_state(
    plan: PreconditionerPlan, shape: ProblemShape, state: RefreshState, is_reusable: bool
) -> RefreshState:
    """Returns the state for the next fit, on the host. A reusable Hessian approximation is kept unless it is stale."""
    spec = plan.specs[int(state.is_upgraded)]
    if spec.structure == HessianStructure.FULL:
        return INITIAL_STATE
    return INITIAL_STATE._replace(
        is_upgraded=state.is_upgraded,
        is_due=np.bool_(not is_reusable or state.age >= _compute_refresh_interval(spec, shape)),
        is_initial=state.is_initial & (state.age == 0),
        age=state.age,
    )


def update_state(
    plan: PreconditionerPlan, shape: ProblemShape, state: RefreshState, info: StepInfo, tol: Scalar
) -> RefreshState:
    """Updates the schedule after a solver step. It accepts NumPy arrays on the host, and JAX arrays under tracing.

    Args:
      plan: The available preconditioners.
      shape: The dimensions of the problem batch.
      state: The schedule before the step.
      info: The result of the step for each problem, with arrays of shape [K].
      tol: The target relative duality gap.
    """
    xp = info.gap.__array_namespace__()
    final_spec = plan.specs[-1]
    is_searching = info.status == Status.SEARCHING.value
    is_searching |= ~is_searching.any()

    def is_true_for_majority(flags: Array) -> Scalar:
        return 2 * (flags & is_searching).sum() > is_searching.sum()

    passes = info.passes.max()
    age = xp.where(state.is_due, 1, state.age + 1)
    age_in_fit = xp.where(state.is_due, 1, state.age_in_fit + 1)
    max_gap_ratio = xp.where(is_searching & (info.gap > tol), info.gap / tol, 1).max()
    log_gap_ratio = xp.minimum(state.log_gap_ratio, xp.log(max_gap_ratio))
    decrease = xp.where(xp.isfinite(state.log_gap_ratio), state.log_gap_ratio - log_gap_ratio, 0)
    rate_error = decrease - state.convergence_rate
    rate = state.convergence_rate + rate_error * xp.maximum(RATE_SMOOTHING, 1 / xp.maximum(age_in_fit - 1, 1))
    min_interval = SMOOTH_INTERVAL_FRACTION * passes if info.active_pair_count is None else 0

    def is_cost_amortized(spec: PreconditionerSpec, cost_factor: float) -> Scalar:
        is_warmed_up = age_in_fit >= WARMUP_PASSES
        return is_warmed_up & (log_gap_ratio > cost_factor * estimate_cost_in_passes(spec, shape) * rate)

    def should_refresh(spec: PreconditionerSpec) -> Scalar:
        is_expired = age >= xp.maximum(_compute_refresh_interval(spec, shape), min_interval)
        is_stale = is_expired | (state.is_initial & (spec.structure != HessianStructure.SHARED))
        return is_stale & is_cost_amortized(spec, REFRESH_COST_FACTOR)

    # A preconditioner from a rejected trial point may be inaccurate, and so may one with which a line search failed.
    is_unreliable = state.is_due & is_true_for_majority(~info.is_accepted)
    is_unreliable = is_unreliable | is_true_for_majority(info.has_line_search_failed)
    if final_spec.structure == HessianStructure.FULL:
        # Take Newton steps while the sample can hold almost all active pairs.
        max_pair_count = final_spec.row_count * xp.where(state.is_upgraded, 2, 1)
        has_few_pairs = is_true_for_majority(info.active_pair_count <= max_pair_count)
        is_upgraded = has_few_pairs & (passes >= FULL_HESSIAN_DELAY * estimate_cost_in_passes(final_spec, shape))
        is_due = is_upgraded | state.is_upgraded | is_unreliable | should_refresh(plan.initial)
    else:
        if plan.is_low_rank:
            can_upgrade = is_true_for_majority(info.is_curvature_concentrated)
        else:
            can_upgrade = plan.upgrade is not None
        is_upgraded = state.is_upgraded | (can_upgrade & is_cost_amortized(final_spec, UPGRADE_COST_FACTOR))
        is_due = (is_upgraded != state.is_upgraded) | is_unreliable
        is_due = is_due | xp.where(is_upgraded, should_refresh(final_spec), should_refresh(plan.initial))
    return RefreshState(is_upgraded, is_due, state.is_initial & ~is_due, age, age_in_fit, log_gap_ratio, rate)
