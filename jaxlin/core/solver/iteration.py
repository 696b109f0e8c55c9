"""The solver's two state transitions, for one problem. Both take sums over rows, and neither reads the rows.

`take_step` maps the sums at the trial point to the next trial point. It combines L-BFGS, the line search and, for a
non-smooth loss, the augmented Lagrangian updates. A rejected trial point is an ordinary state, so every problem in a
batch takes exactly one pass per step. Once the estimated gap is small, `check_duality_gap` stops or resumes the search.
"""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlin.core.objective import ObjectiveConfig, penalty
from jaxlin.core.problem_batch import unpack_theta
from jaxlin.core.solver import augmented_lagrangian, duality_gap, lbfgs, line_search
from jaxlin.core.solver.duality_gap import GapSums, PrimalDualPoint
from jaxlin.core.solver.loss_sums import LossSums
from jaxlin.core.solver.state import (
    Candidate,
    GapCheckState,
    Iterate,
    Progress,
    SolverParams,
    SolverState,
    Status,
    project_theta,
)

MAX_STALLED_PASSES = 150  # Passes without progress, in float32.
MIN_OBJECTIVE_DECREASE = 100  # The relative decrease that counts as progress, in units of machine epsilon.
GAP_DECREASE_FACTOR = 0.9  # An estimated gap below this fraction of its last recorded value counts as progress.
# The approximate squared norm of the mean of the rows that the dual correction affects, relative to that of one row.
CORRECTION_NORM_RATIO = 0.05
GAP_CHECK_THRESHOLD = 0.9  # In units of tol. The remainder is reserved for the rounding allowance.
# A failed gap check is retried once the estimated gap has decreased by this factor, or after this many passes.
RETRY_GAP_FACTOR = 3
RETRY_INTERVAL = 10
MAX_DUAL_CORRECTIONS = 2  # The second removes the rounding error of the first.
MAX_ROUNDING_ERROR = 0.7  # In units of tol. Above this, more passes in the same precision cannot converge.
# For a non-smooth loss, the rounding allowance is large until the margins converge, so this many checks may exceed it.
MAX_TRANSIENT_FAILURES = 3


class Preconditioner(Protocol):
    """An approximation of the inverse Hessian."""

    @property
    def is_full_hessian(self) -> bool:
        """Whether it inverts the Hessian over all classes, so that it gives a Newton step."""

    def apply(self, vector: Array, other: Array) -> tuple[Array, Array]:
        """Returns `H @ vector` and `other . H @ other`, for this inverse H and two arrays of shape [C, D + 1]."""


class StepInfo(NamedTuple):
    """The scalars that the calling loop reads after each step."""

    status: Array
    objective: Array
    penalty: Array  # The penalty term of `objective`.
    gap: Array  # An estimate, not a bound.
    passes: Array
    is_accepted: Array  # Whether the trial point was accepted.
    has_line_search_failed: Array  # Only failures with a non-empty L-BFGS history count.
    is_curvature_concentrated: Array  # Whether most classes have fewer effective rows with curvature than features.
    active_pair_count: Array | None  # The (row, class) pairs in the quadratic region. None for a smooth loss.


class _StepFlags(NamedTuple):
    """The outcome of a trial point. All flags are false for a problem that is not searching."""

    is_accepted: Array
    is_same_line: Array  # The line search continues.
    has_succeeded: Array  # The line search ended at a lower point.
    has_failed: Array  # The line search ended without a lower point.
    has_failed_with_history: Array  # It failed, and the L-BFGS history may be the cause.


def get_max_stalled_passes(dtype: DTypeLike) -> int:
    return MAX_STALLED_PASSES * (4 if dtype == jnp.float64 else 1)


def _select_tree[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), on_true, on_false)


def _evaluate_trial(
    config: ObjectiveConfig, solver_params: SolverParams, state: SolverState, sums: LossSums
) -> tuple[Iterate, Candidate]:
    """Returns the trial point as an L-BFGS iterate and as a candidate solution."""
    value, gradient = duality_gap.add_penalty(config, solver_params.lam, state.trial, sums.loss, sums.gradient)
    if state.smoothing is None or sums.smoothing is None:
        return Iterate(state.trial, value, gradient, None, None), Candidate(state.trial, value)
    unsmoothed_loss, dual_ascent, dual_sum, depth_sum, _ = sums.smoothing
    dual_ascent = jnp.where(solver_params.is_pilot, 0, dual_ascent)
    mean_depth = jnp.where(dual_sum > 0, depth_sum / dual_sum, jnp.inf)
    iterate = Iterate(state.trial, value, gradient, dual_ascent, mean_depth)
    scaled_theta = state.trial * state.smoothing.theta_scale
    scaled_objective = unsmoothed_loss + penalty(unpack_theta(scaled_theta), solver_params.lam, config.bias)
    candidate = Candidate(scaled_theta, scaled_objective)
    return iterate, _select_tree(solver_params.is_pilot, Candidate(state.trial, value), candidate)


def _estimate_gap(config: ObjectiveConfig, solver_params: SolverParams, accepted: Iterate, best: Candidate) -> Array:
    """Estimates the relative duality gap without rounding error, with a heuristic term for the dual correction."""
    gap = duality_gap.compute_scaled_gradient_norm(config, solver_params.lam, accepted.gradient) ** 2
    if config.bias == "free":
        correction_factor = CORRECTION_NORM_RATIO * solver_params.mean_squared_norm / (4 * solver_params.lam)
        gap += correction_factor * jnp.square(accepted.gradient[:, -1]).sum()
    gap += augmented_lagrangian.compute_smoothing_gap(accepted, best)
    return gap / jnp.maximum(best.objective, jnp.finfo(gap.dtype).tiny)


def _classify_step(state: SolverState, result: line_search.LineSearchResult) -> _StepFlags:
    is_searching = state.status == Status.SEARCHING
    is_first_evaluation = state.progress.inner_step_count < 0
    is_accepted = is_searching & (is_first_evaluation | result.is_accepted)
    is_same_line = is_searching & ~is_first_evaluation & result.should_continue
    has_failed = is_searching & ~is_accepted & ~is_same_line
    return _StepFlags(
        is_accepted=is_accepted,
        is_same_line=is_same_line,
        has_succeeded=is_accepted & ~is_first_evaluation & ~is_same_line,
        has_failed=has_failed,
        has_failed_with_history=has_failed & (state.history.curvatures > 0).any(),
    )


def _update_progress(
    progress: Progress, tol: Array, is_searching: Array, is_rounding_limited: Array, best: Candidate, gap: Array
) -> Progress:
    """Counts a pass, and records any significant decrease of the objective or of the estimated absolute gap."""
    passes = progress.passes + is_searching
    values = jnp.stack([best.objective, gap * best.objective])
    min_decrease = jnp.maximum(tol, MIN_OBJECTIVE_DECREASE * jnp.finfo(values.dtype).eps)
    decrease_factors = jnp.stack([1 - min_decrease, GAP_DECREASE_FACTOR])
    is_improved = is_searching & (values < decrease_factors * progress.best_values)
    return progress._replace(
        passes=passes,
        best_values=jnp.where(is_improved, values, progress.best_values),
        last_improvement_pass=jnp.where(is_improved.any(), passes, progress.last_improvement_pass),
        rounding_limited_passes=progress.rounding_limited_passes + (is_searching & is_rounding_limited),
    )


def _should_stop(
    solver_params: SolverParams, progress: Progress, accepted: Iterate, best: Candidate, is_stalled: Array
) -> Array:
    """Whether a stopping criterion other than the duality gap is met."""
    stalled_passes = progress.passes - progress.last_improvement_pass
    should_stop = is_stalled | (stalled_passes > solver_params.max_stalled_passes)
    should_stop |= progress.rounding_limited_passes > solver_params.max_rounding_limited_passes
    should_stop |= solver_params.is_pilot & (best.objective < solver_params.target_objective)
    return should_stop | ~jnp.isfinite(accepted.value) | (progress.passes >= solver_params.max_passes)


def _can_retry_gap_check(gap_check: GapCheckState, passes: Array, estimated_gap: Array) -> Array:
    """Whether the search has advanced enough since the last failed gap check, if there was one."""
    has_gap_decreased = RETRY_GAP_FACTOR * estimated_gap <= gap_check.estimated_gap
    return has_gap_decreased | (passes >= gap_check.last_failure_pass + RETRY_INTERVAL)


def _is_curvature_concentrated(sums: LossSums, column_count: int) -> Array:
    """Whether the effective sample size of most classes, sum(h)**2 / sum(h**2), is below `column_count`."""
    is_concentrated = jnp.square(sums.class_curvature) < column_count * sums.squared_class_curvature
    return 2 * is_concentrated.sum() > len(is_concentrated)


def take_step(
    config: ObjectiveConfig,
    solver_params: SolverParams,
    state: SolverState,
    sums: LossSums,
    preconditioner: Preconditioner,
) -> tuple[SolverState, StepInfo]:
    """Advances the search by one pass. A problem that is not searching keeps its solution.

    The direction is that of preconditioned L-BFGS or, if the preconditioner is the full Hessian, of semismooth Newton.

    Args:
      config: The loss and bias mode.
      solver_params: The regularization strength and the stopping criteria.
      state: The current state.
      sums: The sums over all rows at `state.trial`.
      preconditioner: The preconditioner.

    Returns:
      The next state, and its summary for the calling loop.

    References:
      Qi and Sun, A nonsmooth version of Newton's method, 1993.
    """
    previous = state.accepted
    tol = solver_params.tol
    is_searching = state.status == Status.SEARCHING
    trial, candidate = _evaluate_trial(config, solver_params, state, sums)

    # Accept or reject the trial point.
    step = trial.theta - previous.theta
    initial_slope = lbfgs.compute_inner_product(previous.gradient, step)
    trial_slope = lbfgs.compute_inner_product(trial.gradient, step)
    result = line_search.evaluate_trial(
        state.line_search_state, previous.value, trial.value - previous.value, initial_slope, trial_slope
    )
    flags = _classify_step(state, result)
    accepted = _select_tree(flags.is_accepted, trial, previous)
    is_best = flags.is_accepted if config.loss.smooth else is_searching & (candidate.objective <= state.best.objective)
    best = _select_tree(is_best, candidate, state.best)
    inner_step_count = jnp.maximum(state.progress.inner_step_count, 0) + flags.has_succeeded

    # Compute the search direction. L-BFGS pairs could only make the full Hessian less accurate.
    history = lbfgs.reset_history(state.history, flags.has_failed | preconditioner.is_full_hessian)
    if preconditioner.is_full_hessian:
        direction = -preconditioner.apply(accepted.gradient, accepted.gradient)[0]
    else:
        history = lbfgs.update_history(history, step, trial.gradient - previous.gradient, flags.has_succeeded)
        direction = lbfgs.compute_direction(history, accepted.gradient, preconditioner.apply)
    # Gradients and earlier steps are already in this subspace.
    direction = project_theta(config, solver_params.view, direction)

    # For a non-smooth loss, decide whether to update the multipliers.
    estimated_gap = _estimate_gap(config, solver_params, accepted, best)
    is_gap_small = estimated_gap <= GAP_CHECK_THRESHOLD * tol
    inner = augmented_lagrangian.InnerStatus(
        accepted=accepted,
        best=best,
        step_count=inner_step_count,
        is_line_search_done=~flags.is_same_line,
        is_stalled=flags.has_failed & ~flags.has_failed_with_history,
        is_gap_small=is_gap_small,
    )
    is_multiplier_update = augmented_lagrangian.should_update_multipliers(inner, direction, tol)

    # Decide whether to check the duality gap.
    is_rounding_limited = result.is_rounding_limited & flags.is_accepted
    progress = _update_progress(state.progress, tol, is_searching, is_rounding_limited, best, estimated_gap)
    is_stalled = inner.is_stalled & ~is_multiplier_update
    is_final = is_searching & _should_stop(solver_params, progress, accepted, best, is_stalled)
    is_likely_converged = is_searching & ~flags.is_same_line & is_gap_small
    is_likely_converged &= _can_retry_gap_check(state.gap_check, progress.passes, estimated_gap)
    should_check_gap = is_final | is_likely_converged
    is_multiplier_update &= is_searching & ~should_check_gap
    started_check = state.gap_check._replace(estimated_gap=estimated_gap, is_final=is_final)

    next_step = jnp.where(flags.is_same_line, result.step_factor * step, jnp.where(is_multiplier_update, 0, direction))
    state = SolverState(
        status=jnp.where(should_check_gap, Status.CHECKING_GAP.value, state.status),
        accepted=accepted,
        trial=accepted.theta + next_step,
        best=best,
        line_search_state=_select_tree(flags.is_same_line, result.state, line_search.init_state(step.dtype)),
        history=history,
        smoothing=augmented_lagrangian.update_smoothing(config, state.smoothing, inner, is_multiplier_update, tol),
        progress=progress._replace(inner_step_count=jnp.where(is_multiplier_update, -1, inner_step_count)),
        gap_check=_select_tree(should_check_gap, started_check, state.gap_check),
    )
    is_curvature_concentrated = _is_curvature_concentrated(sums, previous.theta.shape[1])
    info = StepInfo(
        status=state.status,
        objective=best.objective,
        penalty=penalty(unpack_theta(best.theta), solver_params.lam, config.bias),
        gap=estimated_gap,
        passes=progress.passes,
        is_accepted=flags.is_accepted,
        has_line_search_failed=flags.has_failed_with_history,
        is_curvature_concentrated=is_curvature_concentrated,
        active_pair_count=None if sums.smoothing is None else sums.smoothing.active_pair_count,
    )
    return state, info


def _is_correction_pass(state: SolverState) -> Array:
    return (state.status == Status.CHECKING_GAP) & (state.gap_check.passes % 2 == 0)


def get_primal_dual_point(solver_params: SolverParams, state: SolverState) -> PrimalDualPoint:
    """Returns the point at which `check_duality_gap` needs `GapSums`.

    It also accepts a batch, whose problems must start their gap checks in the same pass.
    """
    return PrimalDualPoint(
        theta=state.best.theta,
        dual_theta=state.accepted.theta,
        smoothing=state.smoothing,
        dual_correction=state.gap_check.dual_correction,
        is_correction_pass=_is_correction_pass(state),
        view=solver_params.view,
    )


def check_duality_gap(
    config: ObjectiveConfig, solver_params: SolverParams, state: SolverState, sums: GapSums
) -> SolverState:
    """Advances the duality-gap check by one pass. A problem whose status is not CHECKING_GAP is unchanged.

    Args:
      config: The loss and bias mode.
      solver_params: The regularization strength and the stopping criteria.
      state: The current state.
      sums: The sums over all rows at `get_primal_dual_point(solver_params, state)`.

    Returns:
      The next state. Its status is CONVERGED if the gap is at most tol, CHECKING_GAP if the dual correction needs
      another pass, STOPPED if more steps cannot help, and otherwise SEARCHING.
    """
    gap_check = state.gap_check
    progress = state.progress._replace(passes=state.progress.passes + 1)
    result = duality_gap.compute_duality_gap(config, solver_params.lam, state.best.theta, sums.terms)
    is_error_persistent = config.loss.smooth | (gap_check.failure_count >= MAX_TRANSIENT_FAILURES)
    is_precision_exhausted = is_error_persistent & (result.rounding_error > MAX_ROUNDING_ERROR * solver_params.tol)
    status = jnp.where(gap_check.is_final | is_precision_exhausted, Status.STOPPED.value, Status.SEARCHING.value)
    status = jnp.where(result.gap <= solver_params.tol, Status.CONVERGED.value, status).astype(jnp.int32)
    # For a non-smooth loss, an infinite objective lets the next candidate replace the one that failed the check.
    objective = jnp.where((status == Status.SEARCHING) & (not config.loss.smooth), jnp.inf, result.objective)
    finished_check = gap_check._replace(
        dual_correction=jnp.zeros_like(gap_check.dual_correction),
        passes=jnp.zeros_like(gap_check.passes),
        gap=result.gap,
        failure_count=gap_check.failure_count + 1,
        last_failure_pass=progress.passes,
    )
    updated = (status, objective, finished_check)

    if sums.correction is not None:
        needs_another_pass = _is_correction_pass(state) | (
            ~result.is_dual_feasible & (gap_check.passes + 1 < 2 * MAX_DUAL_CORRECTIONS)
        )
        continued_check = gap_check._replace(
            dual_correction=gap_check.dual_correction + duality_gap.solve_dual_correction(sums.correction),
            passes=gap_check.passes + 1,
        )
        updated = _select_tree(needs_another_pass, (state.status, state.best.objective, continued_check), updated)

    unchanged = (state.status, state.best.objective, gap_check, state.progress)
    is_checking = state.status == Status.CHECKING_GAP
    status, objective, gap_check, progress = _select_tree(is_checking, (*updated, progress), unchanged)
    best = Candidate(state.best.theta, objective)
    return state._replace(status=status, best=best, gap_check=gap_check, progress=progress)
