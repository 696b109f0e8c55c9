"""Minimizes a batch of problems at one lam, in a host loop over solver steps and duality-gap checks.

The solver state stays on the devices. After each pass the host reads only a `StepInfo`, which determines the next pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlin.array_types import PyTree
from jaxlin.compilation import programs
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.preconditioners import planning, refresh_schedule
from jaxlin.core.preconditioners.refresh_schedule import RefreshState
from jaxlin.core.preconditioners.sampled_hessian import CholeskyPreconditioner, HessianApproximation
from jaxlin.core.problem_batch import index_batch
from jaxlin.core.solver import iteration, lbfgs
from jaxlin.core.solver.iteration import StepInfo
from jaxlin.core.solver.loss_sums import EvaluationPoint, LossSums, RowState
from jaxlin.core.solver.state import SolverParams, SolverState, Status
from jaxlin.runtime.devices import fetch_to_host, has_float64
from jaxlin.runtime.rows import Allocator, PerRowChunks
from jaxlin.tuning.result import History
from jaxlin.tuning.solver import batch_programs, pilot, sparse_loop
from jaxlin.tuning.solver.batch_programs import ProblemBatch
from jaxlin.tuning.solver.settings import PrecisionStage, SolverSettings

# Outside this range, the squares of the weights or of the gradients would overflow or underflow in float32.
MIN_FLOAT32_LAM = 1e-30
MAX_FLOAT32_LAM = 1e30
# Passes whose decrease is below the rounding error of a float32 objective. After this many, float64 is faster.
MAX_ROUNDING_LIMITED_PASSES = 25
MAX_PILOT_ROUNDING_LIMITED_PASSES = 8  # After this many, a pilot fit ends.
MAX_REDUCED_PRECISION_STALLED_PASSES = 8  # Passes without progress, after which matmuls switch to full precision.
# Bounds the squared relative error of the weights. The bound is loose: at this value, the error of a validation score
# is a small fraction of its sampling noise.
EARLY_STOPPING_TOLERANCE = 0.03

type StepCallback = Callable[[Array, StepInfo], None]


class HessianCache(NamedTuple):
    """The latest Hessian approximation and its refresh state. Both carry over to the next fit."""

    hessian: HessianApproximation | None = None
    refresh_state: RefreshState = refresh_schedule.INITIAL_STATE


class FitSummary(NamedTuple):
    status: str
    objective: float
    gap: float
    passes: int


class BatchSolution(NamedTuple):
    thetas: Array  # Shape [K, C, D + 1].
    summaries: list[FitSummary]
    history: History  # Of the first problem.
    hessian_cache: HessianCache


class _LoopState(NamedTuple):
    solver_params: SolverParams
    states: SolverState
    row_states: PerRowChunks  # The RowState of each chunk.
    hessian_cache: HessianCache
    preconditioner: CholeskyPreconditioner | None = None  # The cached Hessian, factorized at the current lam.


def _create_solver_params(
    settings: SolverSettings, batch: ProblemBatch, lam: float, stage: PrecisionStage
) -> SolverParams:
    def broadcast_to_batch(value: float | list[float], dtype: type[np.number] = stage.dtype) -> PyTree:
        return np.full(len(batch.folds), value, dtype)

    max_passes = min(settings.max_passes, np.iinfo(np.int32).max)
    if stage.precision == "float32":
        max_stalled_passes = iteration.get_max_stalled_passes(stage.dtype)
    else:
        max_stalled_passes = MAX_REDUCED_PRECISION_STALLED_PASSES

    if settings.is_pilot:
        max_rounding_limited_passes = MAX_PILOT_ROUNDING_LIMITED_PASSES
    elif stage == settings.precision_schedule[-1] or not settings.objective_config.loss.smooth:
        # With a non-smooth loss, every outer iteration ends in small steps, so they do not indicate a stall.
        max_rounding_limited_passes = max_passes
    else:
        max_rounding_limited_passes = MAX_ROUNDING_LIMITED_PASSES

    solver_params = SolverParams(
        lam=broadcast_to_batch(lam),
        tol=broadcast_to_batch(settings.tol),
        max_passes=broadcast_to_batch(max_passes, np.int32),
        max_stalled_passes=broadcast_to_batch(max_stalled_passes, np.int32),
        max_rounding_limited_passes=broadcast_to_batch(max_rounding_limited_passes, np.int32),
        mean_squared_norm=broadcast_to_batch([fold.mean_squared_norm for fold in batch.folds]),
        view=batch.view.astype(stage.dtype),
        target_objective=broadcast_to_batch(settings.target_objective),
    )
    return batch.rows.devices.put_arrays(solver_params)


def _init_row_states(settings: SolverSettings, batch: ProblemBatch, dtype: type[np.floating]) -> PerRowChunks:
    multipliers_shape = (len(batch.folds), settings.shape.class_count)
    hessian_weights_shape = planning.get_hessian_weights_shape(settings.plan, settings.shape)

    def create_row_state(allocate_zeros: Allocator) -> RowState:
        multipliers = None if settings.objective_config.loss.smooth else allocate_zeros(multipliers_shape, dtype)
        return RowState(multipliers, allocate_zeros(hessian_weights_shape, np.float32))

    return batch.rows.allocate_values(create_row_state)


def _approximate_hessian(
    settings: SolverSettings, batch: ProblemBatch, loop: _LoopState, sums: LossSums, row_states: PerRowChunks
) -> HessianApproximation:
    config = settings.objective_config
    spec = settings.plan.specs[int(loop.hessian_cache.refresh_state.is_upgraded)]
    if not (settings.is_pilot and settings.has_gram_matrix):
        return batch_programs.approximate_hessian(config, batch, loop.solver_params, spec, sums, row_states)
    # A pilot fit must resolve directions of small variance. Damping, or the jitter that float32 needs, would hide them.
    dtype = np.float64 if has_float64() else np.float32
    solver_params = loop.solver_params._replace(lam=fetch_to_host(loop.solver_params.lam).astype(dtype))
    hessian = batch_programs.approximate_hessian(config, batch, solver_params, spec, sums, row_states)
    return hessian._replace(damping=batch.rows.devices.put_arrays(np.zeros(hessian.damping.shape, dtype)))


def _dispatch_dense_step(
    settings: SolverSettings, batch: ProblemBatch, precision: str, loop: _LoopState
) -> tuple[_LoopState, StepInfo]:
    """Dispatches a pass at the trial points, a preconditioner refresh if one is due, and a solver step."""
    config = settings.objective_config
    solver_params, states, row_states, (hessian, refresh_state), preconditioner = loop
    curvature_flags = refresh_schedule.get_curvature_flags(settings.plan, refresh_state)
    point = EvaluationPoint(states.trial, states.smoothing, solver_params.view, *curvature_flags)
    sums, row_states = batch_programs.run_loss_pass(config._replace(precision=precision), batch, point, row_states)
    if refresh_state.is_due or hessian is None:
        hessian = _approximate_hessian(settings, batch, loop, sums, row_states)
    if refresh_state.is_due or preconditioner is None:
        preconditioner = batch_programs.build_preconditioner(hessian, solver_params.lam)
    states, info = batch_programs.take_batch_step(config, solver_params, states, sums, preconditioner)
    return _LoopState(solver_params, states, row_states, HessianCache(hessian, refresh_state), preconditioner), info


def _dispatch_sparse_steps(
    settings: SolverSettings, batch: ProblemBatch, loop: _LoopState
) -> tuple[_LoopState, StepInfo, Array]:
    """Dispatches one call of the compiled loop. Returns the new state, the info of each step and the step count."""
    (chunk,) = batch.rows.resident_chunks or []
    (targets,) = batch.targets
    (row_state,) = loop.row_states
    data = sparse_loop.ResidentData(chunk, targets, batch.statistics)
    max_steps = np.int32(sparse_loop.choose_steps_per_call(batch.rows.x.size, settings.shape))
    mesh = batch.rows.devices.mesh
    states, row_state, step_infos, step_count = sparse_loop.run_steps(
        settings.objective_config, settings.shape, mesh, data, loop.solver_params, loop.states, row_state, max_steps
    )
    return loop._replace(states=states, row_states=[row_state]), step_infos, step_count


def _precompile_programs(settings: SolverSettings, batch: ProblemBatch, precision: str, loop: _LoopState) -> None:
    """Starts to compile the programs of a step and of a duality-gap check concurrently, before the first is needed."""
    config = settings.objective_config
    solver_params = loop.solver_params

    def call_with_abstract_state() -> None:
        abstract_loop = loop._replace(states=programs.get_shapes(loop.states))
        if settings.is_sparse:
            _dispatch_sparse_steps(settings, batch, abstract_loop)
        else:
            _dispatch_dense_step(settings, batch, precision, abstract_loop)
        gap_sums = batch_programs.run_gap_pass(config, batch, solver_params, abstract_loop.states, loop.row_states)
        batch_programs.check_duality_gaps(config, solver_params, abstract_loop.states, gap_sums)

    # On several devices, a program's input shardings are unknown until the preceding program is compiled.
    if batch.rows.resident_chunks and batch.rows.devices.count == 1:
        is_upgraded = loop.hessian_cache.refresh_state.is_upgraded
        key = (config, settings.shape, is_upgraded, solver_params.lam.dtype, precision)
        programs.precompile_once(key, call_with_abstract_state)


def _take_steps(
    settings: SolverSettings, batch: ProblemBatch, precision: str, loop: _LoopState
) -> tuple[_LoopState, list[StepInfo]]:
    """Takes one step on dense rows, or several on sparse rows. Returns the new state and each step's host info."""
    _precompile_programs(settings, batch, precision, loop)
    if settings.is_sparse:
        loop, step_infos, step_count = _dispatch_sparse_steps(settings, batch, loop)
        step_infos, step_count = fetch_to_host((step_infos, step_count))
        return loop, [index_batch(step_infos, step) for step in range(step_count)]

    loop, info = _dispatch_dense_step(settings, batch, precision, loop)
    info = fetch_to_host(info)
    hessian, refresh_state = loop.hessian_cache
    if settings.is_pilot:
        refresh_state = pilot.update_pilot_refresh_state(settings, refresh_state)
    else:
        with np.errstate(all="ignore"):  # A gap may be infinite.
            refresh_state = refresh_schedule.update_state(
                settings.plan, settings.shape, refresh_state, info, settings.tol
            )
    if refresh_state.is_due:  # Free the stale matrices before their replacements are allocated.
        return loop._replace(hessian_cache=HessianCache(None, refresh_state), preconditioner=None), [info]
    return loop._replace(hessian_cache=HessianCache(hessian, refresh_state)), [info]


def _check_duality_gaps(
    config: ObjectiveConfig, batch: ProblemBatch, loop: _LoopState
) -> tuple[_LoopState, np.ndarray]:
    """Runs full-precision passes until no problem is checking its gap. Returns the new state and the statuses."""
    states = loop.states
    while ((statuses := fetch_to_host(states.status)) == Status.CHECKING_GAP).any():
        gap_sums = batch_programs.run_gap_pass(config, batch, loop.solver_params, states, loop.row_states)
        states = batch_programs.check_duality_gaps(config, loop.solver_params, states, gap_sums)
    return loop._replace(states=states), statuses


def _init_loop(
    settings: SolverSettings, batch: ProblemBatch, lam: float, initial_thetas: Array | None, hessian_cache: HessianCache
) -> _LoopState:
    stage = settings.precision_schedule[0]
    shape = settings.shape
    solver_params = _create_solver_params(settings, batch, lam, stage)
    if initial_thetas is None:
        thetas_shape = (shape.problem_count, shape.class_count, shape.feature_count + 1)
        initial_thetas = batch.rows.devices.allocate_zeros(thetas_shape, stage.dtype)

    hessian, refresh_state = hessian_cache
    is_reusable = hessian is not None and (settings.is_pilot or hessian.gram.dtype == stage.dtype)
    refresh_state = refresh_schedule.carry_over_state(settings.plan, shape, refresh_state, is_reusable)
    hessian_cache = HessianCache(None if refresh_state.is_due else hessian, refresh_state)

    max_history_size = lbfgs.MAX_SPARSE_HISTORY_SIZE if settings.is_sparse else lbfgs.MAX_HISTORY_SIZE
    states = batch_programs.init_states(
        settings.objective_config, max_history_size, solver_params, initial_thetas.astype(stage.dtype)
    )
    row_states = _init_row_states(settings, batch, stage.dtype)
    return _LoopState(solver_params, states, row_states, hessian_cache)


def _promote_precision(
    settings: SolverSettings, batch: ProblemBatch, lam: float, stage: PrecisionStage, loop: _LoopState
) -> _LoopState:
    """Resumes the unconverged problems in the higher precision of `stage`."""
    solver_params = _create_solver_params(settings, batch, lam, stage)
    states = batch_programs.promote_states(settings.objective_config, solver_params, loop.states)
    hessian, refresh_state = loop.hessian_cache
    if hessian is not None and hessian.gram.dtype == stage.dtype:
        return loop._replace(solver_params=solver_params, states=states)
    row_states = [
        row_state._replace(multipliers=jax.tree.map(lambda leaf: leaf.astype(stage.dtype), row_state.multipliers))
        for row_state in loop.row_states
    ]
    return _LoopState(solver_params, states, row_states, HessianCache(None, refresh_state._replace(is_due=np.True_)))


def _summarize_certified_fits(states: SolverState, max_passes: int) -> list[FitSummary]:
    arrays = fetch_to_host((states.status, states.best.objective, states.gap_check.gap, states.progress.passes))
    columns = [array.tolist() for array in arrays]
    summaries = []
    for index, (status, objective, gap, passes) in enumerate(zip(*columns, strict=True)):
        is_converged = status == Status.CONVERGED
        # Stopping early at zero weights means that no step succeeded, so those weights are not a solution.
        has_failed = not is_converged and passes < max_passes and not states.best.theta[index].any()
        if has_failed or not np.isfinite(objective):
            status_name = "diverged"
        else:
            status_name = "converged" if is_converged else "unconverged"
        summaries.append(FitSummary(status_name, objective, gap, passes))
    return summaries


def _summarize_uncertified_fits(info: StepInfo) -> list[FitSummary]:
    columns = [array.tolist() for array in (info.objective, info.gap, info.passes)]
    return [FitSummary("rough", objective, gap, passes) for objective, gap, passes in zip(*columns, strict=True)]


def _can_stop_early(info: StepInfo, tol: float) -> bool:
    """The absolute gap divided by the penalty bounds the weights' squared relative error, even for a weak signal."""
    with np.errstate(all="ignore"):
        max_gap = np.maximum(tol, EARLY_STOPPING_TOLERANCE * info.penalty / info.objective)
        return bool((info.gap <= max_gap).all())


def _build_history(objective_by_pass: dict[int, float]) -> History:
    steps = np.array(list(objective_by_pass), float)
    best_objectives = np.minimum.accumulate(list(objective_by_pass.values()), dtype=float)
    return History(steps, best_objectives)


def minimize_batch(
    settings: SolverSettings,
    batch: ProblemBatch,
    lam: float,
    initial_thetas: Array | None,
    hessian_cache: HessianCache,
    step_callback: StepCallback,
) -> BatchSolution:
    """Minimizes the objective of each problem, and raises the precision whenever rounding error stalls progress.

    Args:
      settings: The objective, stopping criteria, precision schedule and preconditioners.
      batch: K problems with C classes and D features.
      lam: The regularization strength of all problems.
      initial_thetas: The warm start, shape [K, C, D + 1], or None for zeros.
      hessian_cache: From the previous fit on the same rows, or empty.
      step_callback: Receives the best thetas and the latest `StepInfo` whenever control returns to the host.

    Returns:
      The best weights and a summary of each fit. Pilot fits and fits that stop early have the status "rough".
    """
    if not MIN_FLOAT32_LAM < lam < MAX_FLOAT32_LAM:
        settings = settings._replace(precision_schedule=settings.precision_schedule[-1:])
    loop = _init_loop(settings, batch, lam, initial_thetas, hessian_cache)
    objective_by_pass: dict[int, float] = {}
    stage, *later_stages = settings.precision_schedule
    while True:
        loop, step_infos = _take_steps(settings, batch, stage.precision, loop)
        for info in step_infos:
            objective_by_pass.setdefault(int(info.passes[0]) - 1, float(info.objective[0]))
        info = step_infos[-1]
        step_callback(loop.states.best.theta, info)

        is_searching = (info.status == Status.SEARCHING).any()
        is_pilot_done = settings.is_pilot and (
            not is_searching or pilot.can_stop_pilot(settings, [*objective_by_pass.values()])
        )
        if is_pilot_done or (settings.early_stopping and _can_stop_early(info, settings.tol)):
            summaries = _summarize_uncertified_fits(info)
            break
        if is_searching:
            continue

        loop, statuses = _check_duality_gaps(settings.objective_config, batch, loop)
        # A problem that fails the check resumes its search, but not at the reduced precision that misestimated its gap.
        if (statuses == Status.SEARCHING).any() and stage.precision == "float32":
            continue
        is_at_max_passes = fetch_to_host(loop.states.progress.passes) >= settings.max_passes
        is_finished = (statuses == Status.CONVERGED) | ((statuses == Status.STOPPED) & is_at_max_passes)
        if not later_stages or is_finished.all():
            summaries = _summarize_certified_fits(loop.states, settings.max_passes)
            break
        stage, *later_stages = later_stages
        loop = _promote_precision(settings, batch, lam, stage, loop)
    return BatchSolution(loop.states.best.theta, summaries, _build_history(objective_by_pass), loop.hessian_cache)
