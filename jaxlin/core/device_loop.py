"""The solver as one pure function: a `while_loop` over `take_step` and `check_duality_gap`, with all rows in one block.

Under `vmap`, a `cond` executes both branches. The expensive operations, which are the preconditioner refresh and the
duality-gap check, are therefore outer loops around the step, and run only when at least one problem needs them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core.objective import ObjectiveConfig, Params, matmul, normalize_sample_weights
from jaxlin.core.preconditioners import planning, priority_sampling, refresh_schedule, sampled_hessian
from jaxlin.core.preconditioners.refresh_schedule import RefreshState
from jaxlin.core.problem_batch import (
    Block,
    ProblemView,
    add_batch_axis,
    compute_absent_bias,
    index_batch,
    pack_params,
    unpack_theta,
)
from jaxlin.core.solver import duality_gap, iteration, loss_sums
from jaxlin.core.solver.loss_sums import EvaluationPoint, LossSums, RowState
from jaxlin.core.solver.state import SolverParams, SolverState, Status, init_state


class Solution(NamedTuple):
    """The result of `minimize`."""

    params: Params
    objective: Array
    gap: Array  # The relative duality gap: a bound on (objective - optimum) / objective.
    passes: Array
    converged: Array


class _Problem(NamedTuple):
    """The loop invariants."""

    config: ObjectiveConfig
    solver_params: SolverParams
    block: Block  # For a batch of size 1.
    mean_squares: Array  # [D]: of each feature.
    shape: planning.ProblemShape
    plan: planning.PreconditionerPlan


class _Carry(NamedTuple):
    state: SolverState
    row_state: RowState
    sums: LossSums  # At `state.trial`.
    refresh: RefreshState


def _is_searching(carry: _Carry) -> Array:
    return carry.state.status == Status.SEARCHING


def _run_pass(problem: _Problem, state: SolverState, row_state: RowState, refresh: RefreshState) -> _Carry:
    # If a gap check fails, the search resumes with a new preconditioner.
    refresh = refresh._replace(is_due=refresh.is_due | (state.status != Status.SEARCHING))
    theta, smoothing, view = add_batch_axis((state.trial, state.smoothing, problem.solver_params.view))
    point = EvaluationPoint(theta, smoothing, view, *refresh_schedule.get_curvature_flags(problem.plan, refresh))
    sums, row_state = loss_sums.compute_block_sums(problem.config, point, problem.block, row_state)
    return _Carry(state, row_state, index_batch(sums), refresh)


def _run_until_refresh(problem: _Problem, spec: planning.PreconditionerSpec, carry: _Carry) -> _Carry:
    """Builds a preconditioner, then takes steps until the next refresh is due or the search ends."""
    config, solver_params, block, mean_squares, shape, plan = problem
    sample = priority_sampling.sample_rows(spec, shape.class_count, carry.row_state.curvature, block.labels[0])
    sampled_z = block.z[sample.rows]
    hessian = sampled_hessian.approximate_hessian(
        config, sample, sampled_z, mean_squares, carry.sums, solver_params.lam
    )
    preconditioner = sampled_hessian.build_preconditioner(hessian, solver_params.lam)

    def run_step(carry_and_flag: tuple[_Carry, Array]) -> tuple[_Carry, Array]:
        state, row_state, sums, refresh = carry_and_flag[0]
        state, info = iteration.take_step(config, solver_params, state, sums, preconditioner)
        refresh = refresh_schedule.update_state(plan, shape, refresh, add_batch_axis(info), solver_params.tol)
        carry = _run_pass(problem, state, row_state, refresh_schedule.cast_state(refresh))
        return carry, ~carry.refresh.is_due

    return lax.while_loop(lambda carry_and_flag: carry_and_flag[1], run_step, (carry, _is_searching(carry)))[0]


def _run_gap_pass(problem: _Problem, multipliers: Array | None, state: SolverState) -> SolverState:
    point = add_batch_axis(iteration.get_primal_dual_point(problem.solver_params, state))
    sums = duality_gap.compute_block_gap_sums(problem.config, point, problem.block, multipliers)
    return iteration.check_duality_gap(problem.config, problem.solver_params, state, index_batch(sums))


def _search_and_check_gap(problem: _Problem, carry: _Carry) -> _Carry:
    for spec_index, spec in enumerate(problem.plan.specs):

        def is_spec_active(carry: _Carry, is_upgrade: bool = spec_index > 0) -> Array:
            return _is_searching(carry) & (carry.refresh.is_upgraded == is_upgrade)

        carry = lax.while_loop(is_spec_active, functools.partial(_run_until_refresh, problem, spec), carry)
    run_gap_pass = functools.partial(_run_gap_pass, problem, carry.row_state.multipliers)
    state = lax.while_loop(lambda state: state.status == Status.CHECKING_GAP, run_gap_pass, carry.state)
    return carry._replace(state=state)


@functools.partial(jax.jit, static_argnames=("config", "class_count", "plan"))
def minimize(
    config: ObjectiveConfig,
    class_count: int,
    x: Array,
    y: Array,
    lam: Array,
    weights: Array,
    initial_params: Params,
    tol: Array,
    max_passes: Array,
    plan: planning.PreconditionerPlan | None = None,
    target_objective: Array | float = 0,
) -> Solution:
    """Minimizes `objective.objective`, in float64 if `x` is float64, and otherwise in float32.

    Args:
      config: The loss and bias mode.
      class_count: The number of classes, C.
      x: Features, shape [N, D].
      y: Class indices, shape [N].
      lam: Regularization strength, above 0.
      weights: Non-negative sample weights, shape [N].
      initial_params: The starting point.
      tol: The relative duality gap at which to stop.
      max_passes: The number of passes over the rows after which the search stops.
      plan: The preconditioners to use. The default depends on the shape of the problem.
      target_objective: If above 0, this is a pilot fit, which stops once its objective is below this value.

    Returns:
      The best parameters found, with their objective and duality gap.
    """
    z = x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
    row_count, feature_count = z.shape
    dtype = z.dtype
    normalized_weights = normalize_sample_weights(y, class_count, weights.astype(dtype))
    labels = y.astype(jnp.int32)
    if config.bias == "free":  # The unpenalized bias of a class with no rows has no finite optimum.
        class_mask = jnp.zeros(class_count, dtype).at[labels].add(normalized_weights) != 0
    else:
        class_mask = jnp.ones(class_count, bool)
    mean_squares = matmul(normalized_weights, jnp.square(z))
    solver_params = SolverParams(
        lam=jnp.where(lam > 0, lam, jnp.nan).astype(dtype),
        tol=jnp.asarray(tol, dtype),
        max_passes=jnp.asarray(max_passes, jnp.int32),
        max_stalled_passes=jnp.int32(iteration.get_max_stalled_passes(dtype)),
        max_rounding_limited_passes=jnp.asarray(max_passes, jnp.int32),
        mean_squared_norm=mean_squares.sum(),
        view=ProblemView(class_mask),
        target_objective=jnp.asarray(target_objective, dtype),
    )
    shape = planning.ProblemShape(row_count, feature_count, class_count)
    plan = plan or planning.plan_preconditioners(shape, config.loss.smooth)
    block = Block(z, labels[None], normalized_weights[None])
    problem = _Problem(config, solver_params, block, mean_squares, shape, plan)

    theta = pack_params(initial_params).astype(dtype)
    row_state = RowState(
        multipliers=None if config.loss.smooth else jnp.zeros((1, class_count, row_count), dtype),
        curvature=jnp.zeros((*planning.get_hessian_weights_shape(plan, shape), row_count), jnp.float32),
    )
    state = init_state(config, solver_params, theta)
    carry = _run_pass(problem, state, row_state, refresh_schedule.cast_state(refresh_schedule.INITIAL_STATE))
    state = lax.while_loop(_is_searching, functools.partial(_search_and_check_gap, problem), carry).state

    w, b = unpack_theta(state.best.theta)
    params = Params(w, b + compute_absent_bias(config, solver_params.view, dtype))
    is_converged = state.status == Status.CONVERGED
    return Solution(params, state.best.objective, state.gap_check.gap, state.progress.passes, is_converged)
