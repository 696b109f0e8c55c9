"""A compiled loop that takes many solver steps per call, for sparse rows.

Sparse rows and their preconditioner are always resident. Their weights are large, and each call allocates its scratch
memory from the operating system, which takes as long as a step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxlin.compilation.programs import cached_jit
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.preconditioners import diagonal_hessian, planning, refresh_schedule
from jaxlin.core.solver.iteration import StepInfo
from jaxlin.core.solver.loss_sums import EvaluationPoint, RowState
from jaxlin.core.solver.state import SolverParams, SolverState, Status
from jaxlin.core.sparse_block import SparseBlock
from jaxlin.data.scaling import Scaling
from jaxlin.runtime import chunks
from jaxlin.runtime.chunks import Chunk, DataPass
from jaxlin.tuning.solver import batch_programs
from jaxlin.tuning.solver.batch_programs import FeatureStatistics, RowTargets

MIN_STEPS_PER_CALL = 5
MAX_STEPS_PER_CALL = 100
# Stored values that cost as much as one weight. A step accesses a weight about 30 times, and a pass a value twice.
VALUES_PER_WEIGHT = 10
WORK_PER_CALL = 1e8  # In weights. This takes about a second.


class ResidentData(NamedTuple):
    chunk: Chunk
    targets: RowTargets
    statistics: FeatureStatistics


class _LoopState(NamedTuple):
    states: SolverState
    row_state: RowState
    preconditioner: diagonal_hessian.DiagonalPreconditioner
    refresh_state: refresh_schedule.RefreshState
    step_infos: StepInfo  # Leaves have shape [MAX_STEPS_PER_CALL, K].
    step_count: Array


def estimate_work_per_score(nnz: int, feature_count: int) -> float:
    """Returns the cost of one pass and one step, for one class of one problem, in weights."""
    return feature_count + nnz / VALUES_PER_WEIGHT


def choose_steps_per_call(nnz: int, shape: planning.ProblemShape) -> int:
    work_per_step = shape.problem_count * shape.class_count * estimate_work_per_score(nnz, shape.feature_count)
    return int(min(max(WORK_PER_CALL // work_per_step, MIN_STEPS_PER_CALL), MAX_STEPS_PER_CALL))


def _compute_block_moments(
    dtype: jnp.dtype, scaling: Scaling, x: SparseBlock, hessian_weights: Array, _carry: None
) -> tuple[diagonal_hessian.Moments, None]:
    return diagonal_hessian.compute_block_moments(scaling.apply(x, dtype), hessian_weights), None


def _allocate_step_infos(config: ObjectiveConfig, problem_count: int, dtype: jnp.dtype) -> StepInfo:
    shape = (MAX_STEPS_PER_CALL, problem_count)
    integers = jnp.zeros(shape, jnp.int32)
    floats = jnp.zeros(shape, dtype)
    flags = jnp.zeros(shape, bool)
    active_pair_counts = None if config.loss.smooth else floats
    return StepInfo(integers, floats, floats, floats, integers, flags, flags, flags, active_pair_counts)


@functools.partial(cached_jit, static_count=3, donate_argnums=(5, 6), returns_infinity=True)
def run_steps(
    config: ObjectiveConfig,
    shape: planning.ProblemShape,
    mesh: Mesh,
    data: ResidentData,
    solver_params: SolverParams,
    states: SolverState,
    row_state: RowState,
    max_steps: Array,
) -> tuple[SolverState, RowState, StepInfo, Array]:
    """Takes at least one and at most `max_steps` steps, and stops once no problem is searching.

    Args:
      config: The objective.
      shape: The dimensions of the batch of K problems.
      mesh: The devices that hold `data`.
      data: The rows, as a single chunk.
      solver_params: The parameters of each problem.
      states: The solver state of each problem. It is donated.
      row_state: The multipliers and Hessian weights of each row. It is donated.
      max_steps: A scalar, at most `MAX_STEPS_PER_CALL`.

    Returns:
      The new `states` and `row_state`, a `StepInfo` with leaves of shape [MAX_STEPS_PER_CALL, K], and the number of
      steps taken. Later entries of the `StepInfo` are zero.
    """
    dtype = solver_params.lam.dtype
    plan = planning.SPARSE_PLAN
    scaling = data.statistics.scaling
    offset = None if scaling.shift is None else scaling.shift * scaling.gain

    def build_preconditioner(row_state: RowState) -> diagonal_hessian.DiagonalPreconditioner:
        moments_pass = DataPass(_compute_block_moments, dtype)
        moments, _ = chunks.reduce_chunk(moments_pass, mesh, scaling, data.chunk, row_state.curvature, None)
        return diagonal_hessian.build_preconditioner(config, moments, offset, solver_params.lam[-1])

    def take_step(loop: _LoopState) -> _LoopState:
        curvature_flags = refresh_schedule.get_curvature_flags(plan, loop.refresh_state)
        point = EvaluationPoint(loop.states.trial, loop.states.smoothing, solver_params.view, *curvature_flags)
        loss_pass = batch_programs.create_loss_pass(config)
        shared = (point, data.statistics)
        sums, row_state = chunks.reduce_chunk(loss_pass, mesh, shared, data.chunk, data.targets, loop.row_state)
        preconditioner = lax.cond(
            loop.refresh_state.is_due, lambda: build_preconditioner(row_state), lambda: loop.preconditioner
        )
        states, info = batch_programs.step_problems(config, solver_params, loop.states, sums, preconditioner)
        refresh_state = refresh_schedule.update_state(plan, shape, loop.refresh_state, info, solver_params.tol[0])
        refresh_state = refresh_schedule.cast_state(refresh_state)
        step_infos = jax.tree.map(lambda buffer, value: buffer.at[loop.step_count].set(value), loop.step_infos, info)
        return _LoopState(states, row_state, preconditioner, refresh_state, step_infos, loop.step_count + 1)

    def should_continue(loop: _LoopState) -> Array:
        is_first_step = loop.step_count == 0
        return is_first_step | ((loop.step_count < max_steps) & (loop.states.status == Status.SEARCHING).any())

    initial = _LoopState(
        states=states,
        row_state=row_state,
        preconditioner=diagonal_hessian.create_placeholder(shape.class_count, shape.feature_count, dtype),
        refresh_state=refresh_schedule.cast_state(refresh_schedule.INITIAL_STATE),
        step_infos=_allocate_step_infos(config, shape.problem_count, dtype),
        step_count=jnp.int32(0),
    )
    final = lax.while_loop(should_continue, take_step, initial)
    return final.states, final.row_state, final.step_infos, final.step_count
