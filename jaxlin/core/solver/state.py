"""The solver's parameters, its state between passes, and the initialization of that state, for one problem."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlin.core.objective import ObjectiveConfig, matmul
from jaxlin.core.problem_batch import ABSENT_BIAS, ProblemView
from jaxlin.core.solver import lbfgs, line_search
from jaxlin.core.solver.loss_sums import Smoothing

# A row's smoothing width exceeds `loss.margin` once sample_weight * mean_squared_norm / lam is above this many margins.
WIDENING_THRESHOLD = 20


class Status(enum.IntEnum):
    SEARCHING = 0  # The solver needs `LossSums` at `trial`.
    CHECKING_GAP = 1  # The solver needs `GapSums` at `best`.
    CONVERGED = 2
    STOPPED = 3  # It reached `max_passes` or the limit of floating-point precision.


class SolverParams(NamedTuple):
    """The traced inputs of the solver."""

    lam: Array
    tol: Array
    max_passes: Array
    max_stalled_passes: Array  # After this many passes without progress, rounding error is assumed to be the cause.
    max_rounding_limited_passes: Array  # Small if a higher precision is available, because that soon becomes faster.
    mean_squared_norm: Array  # Of the rows.
    view: ProblemView
    target_objective: Array  # Above 0 for a pilot fit, which stops once its objective is below this.

    @property
    def is_pilot(self) -> Array:
        """If true, a non-smooth loss is smoothed with a width of one margin, and the multipliers stay 0."""
        return self.target_objective > 0


class Iterate(NamedTuple):
    """A point, with the value and gradient of the function that L-BFGS minimizes: the smoothed objective."""

    theta: Array
    value: Array
    gradient: Array
    # Both are None for a smooth loss.
    dual_ascent: Array | None  # The increase of the lower bound that a multiplier update would give.
    mean_depth: Array | None  # The dual-weighted mean of `width * dual`: the depth in the quadratic region, in scores.


class Candidate(NamedTuple):
    """A candidate solution, with its unsmoothed objective."""

    theta: Array
    objective: Array


class Progress(NamedTuple):
    passes: Array
    rounding_limited_passes: Array  # Passes whose step changed the objective by less than its rounding error.
    best_values: Array  # [2]: the objective and the estimated absolute gap, each at its last significant decrease.
    last_improvement_pass: Array  # The pass of the later of those decreases.
    inner_step_count: Array  # Steps since the last multiplier update, or -1 if `accepted` is not yet evaluated.


class GapCheckState(NamedTuple):
    estimated_gap: Array  # At the start of the last check.
    failure_count: Array
    last_failure_pass: Array
    dual_correction: Array  # [C]. See `duality_gap.PrimalDualPoint`.
    passes: Array  # Of the current check. With a free bias, they alternately compute a correction and the gap.
    is_final: Array  # Whether the solver stops after this check, regardless of its result.
    gap: Array  # The relative duality gap that the last check certified.


class SolverState(NamedTuple):
    status: Array
    accepted: Iterate
    trial: Array  # The theta that the next pass evaluates.
    best: Candidate  # The solution that is returned.
    line_search_state: line_search.LineSearchState
    history: lbfgs.LbfgsHistory
    smoothing: Smoothing | None
    progress: Progress
    gap_check: GapCheckState


def project_theta(config: ObjectiveConfig, view: ProblemView, theta: Array) -> Array:
    """Projects `theta` [C, D + 1] onto the subspace that contains the optimum.

    In that subspace, each column sums to 0 over the classes. Excluded classes, features with a gain of 0 and an unused
    bias are 0.
    """
    column_mask = jnp.arange(theta.shape[1]) < theta.shape[1] - (config.bias == "none")
    if view.rescaling is not None:
        column_mask &= jnp.pad(view.rescaling.gain != 0, (0, 1), constant_values=True)
    class_mask = view.class_mask.astype(theta.dtype)
    mean = matmul(class_mask / class_mask.sum(), theta)  # On a CPU, a reduction over axis 0 is many times slower.
    return (theta - mean[None, :]) * column_mask.astype(theta.dtype)[None, :] * class_mask[:, None]


def _create_state(
    config: ObjectiveConfig, solver_params: SolverParams, theta: Array, width_scale: Array, max_history_size: int
) -> SolverState:
    dtype = theta.dtype
    zero = jnp.zeros((), dtype)
    infinity = jnp.full((), jnp.inf, dtype)
    zero_count = jnp.int32(0)
    weight_factor = jnp.where(
        solver_params.is_pilot, 0, solver_params.mean_squared_norm / (WIDENING_THRESHOLD * solver_params.lam)
    )
    theta_scale = 1 + solver_params.tol / 4  # It increases the objective by a fraction of at most tol / 2.
    smoothing = None
    if not config.loss.smooth:
        smoothing = Smoothing(weight_factor, width_scale, width_scale, jnp.array(False), theta_scale)
    zero_if_smoothed = None if config.loss.smooth else zero
    return SolverState(
        status=jnp.int32(Status.SEARCHING),
        accepted=Iterate(theta, infinity, jnp.zeros_like(theta), zero_if_smoothed, zero_if_smoothed),
        trial=theta,
        best=Candidate(theta, infinity),
        line_search_state=line_search.init_state(dtype),
        history=lbfgs.init_history(theta, max_history_size),
        smoothing=smoothing,
        progress=Progress(
            passes=zero_count,
            rounding_limited_passes=zero_count,
            best_values=jnp.stack([infinity, infinity]),
            last_improvement_pass=zero_count,
            inner_step_count=zero_count - 1,
        ),
        gap_check=GapCheckState(
            estimated_gap=infinity,
            failure_count=zero_count,
            last_failure_pass=zero_count,
            dual_correction=jnp.zeros(len(theta), dtype),
            passes=zero_count,
            is_final=jnp.array(False),
            gap=zero + 1,
        ),
    )


def init_state(
    config: ObjectiveConfig, solver_params: SolverParams, theta: Array, max_history_size: int = lbfgs.MAX_HISTORY_SIZE
) -> SolverState:
    """Returns the state for a search from `theta` [C, D + 1]. For a non-smooth loss, multipliers must start at 0."""
    # Reset any class that was excluded from the fit that produced this warm start.
    theta = jnp.where(theta[:, -1:] < ABSENT_BIAS * config.loss.margin / 2, 0, theta)
    theta = project_theta(config, solver_params.view, theta)
    return _create_state(config, solver_params, theta, jnp.ones_like(solver_params.lam), max_history_size)


def promote_state(config: ObjectiveConfig, solver_params: SolverParams, state: SolverState) -> SolverState:
    """Restarts an unconverged search in the higher precision of `solver_params`. The multipliers remain valid."""
    dtype = solver_params.lam.dtype
    state = jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, state)
    width_scale = state.smoothing.width_scale if state.smoothing else solver_params.lam  # A smooth loss ignores it.
    restarted = _create_state(config, solver_params, state.accepted.theta, width_scale, len(state.history.steps))
    passes = state.progress.passes
    restarted = restarted._replace(progress=restarted.progress._replace(passes=passes, last_improvement_pass=passes))
    is_converged = state.status == Status.CONVERGED
    is_finished = is_converged | ((state.status == Status.STOPPED) & (passes >= solver_params.max_passes))
    return jax.tree.map(lambda old, new: jnp.where(is_finished, old, new), state, restarted)
