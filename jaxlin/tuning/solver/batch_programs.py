"""Batches of folds that share their rows, and the core solver's functions compiled for such a batch.

In shapes, K is the number of problems, C of classes and D of features.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxlin.array_types import PyTree
from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.compilation.programs import cached_jit
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.preconditioners import priority_sampling, sampled_hessian
from jaxlin.core.preconditioners.planning import PreconditionerSpec
from jaxlin.core.preconditioners.priority_sampling import RowSample
from jaxlin.core.preconditioners.sampled_hessian import CholeskyPreconditioner, HessianApproximation
from jaxlin.core.problem_batch import Block, ProblemView, Rescaling, add_batch_axis, index_batch
from jaxlin.core.solver import duality_gap, iteration, loss_sums, state
from jaxlin.core.solver.duality_gap import GapSums
from jaxlin.core.solver.loss_sums import EvaluationPoint, LossSums, RowState
from jaxlin.core.solver.state import SolverParams, SolverState
from jaxlin.data.scaling import Scaling
from jaxlin.runtime import chunks
from jaxlin.runtime.chunks import DataPass
from jaxlin.runtime.devices import REPLICATED
from jaxlin.runtime.rows import DeviceRows, PerRowChunks
from jaxlin.tuning.problem import Fold, Problem

type RowTargets = tuple[Array, Array]  # Labels, shape [..., 1, rows], and sample weights, shape [..., K, rows].


class FeatureStatistics(NamedTuple):
    scaling: Scaling  # Produces the features that all problems of the batch share.
    mean_squares: Array  # Of each problem's own scaled features, shape [K, D].


class ProblemBatch(NamedTuple):
    """One optimization problem per fold. All are evaluated in the same pass over the rows."""

    rows: DeviceRows
    folds: list[Fold]
    targets: PerRowChunks  # The RowTargets of each chunk.
    view: ProblemView  # On the host, in float64.
    statistics: FeatureStatistics  # On the devices.


def _is_same_scaling(first: Scaling, second: Scaling) -> bool:
    return first.fill is None and np.array_equal(first.shift, second.shift) and np.array_equal(first.gain, second.gain)


def _compute_shared_scaling(scalings: list[Scaling]) -> tuple[Scaling, Rescaling | None]:
    """Returns one scaling for all folds, and the rescaling from it to each fold's own, or None if all are equal.

    Each feature takes the scaling of the fold with the largest gain, so that no fold loses precision to the outliers
    of another.
    """
    if all(_is_same_scaling(scalings[0], other) for other in scalings[1:]):
        return scalings[0], None
    shifts = np.array([scaling.shift for scaling in scalings])
    gains = np.array([scaling.gain for scaling in scalings])
    fills = np.array([scaling.fill for scaling in scalings])
    max_gain_index = (gains.argmax(0), np.arange(gains.shape[1]))
    shared = dataclasses.replace(scalings[0], shift=shifts[max_gain_index], gain=gains[max_gain_index])
    gain_ratios = np.divide(gains, shared.gain, out=np.zeros_like(gains), where=shared.gain > 0)
    rescaling = Rescaling((shifts - shared.shift) * shared.gain, gain_ratios)
    if (fills == fills[0]).all():
        return shared, rescaling
    return dataclasses.replace(shared, fill=None), rescaling._replace(fill=(fills - shared.shift) * shared.gain)


def create_problem_batch(problem: Problem, rows: DeviceRows, folds: list[Fold]) -> ProblemBatch:
    """Transfers the labels, and the sample weights and scaling of `folds`, to the devices of `rows`."""
    scaling, rescaling = _compute_shared_scaling([fold.scaling for fold in folds])
    if problem.is_sparse and not scaling.shift.any() and (scaling.gain == 1).all():
        # Applying the identity would cost as much as a sparse matrix product.
        scaling = dataclasses.replace(scaling, shift=None, gain=None)
    sample_weights = np.array([fold.sample_weights for fold in folds])
    class_count = len(problem.classes)
    class_mask = np.array([np.bincount(problem.labels, weights, class_count) > 0 for weights in sample_weights])
    mean_squares = np.array([fold.mean_squares for fold in folds])
    statistics = FeatureStatistics(*rows.devices.put_arrays((scaling, mean_squares)))
    targets = rows.shard_values((problem.labels[None], sample_weights))
    return ProblemBatch(rows, folds, targets, ProblemView(class_mask, rescaling), statistics)


def _create_block(statistics: FeatureStatistics, x: Array, targets: RowTargets, dtype: jnp.dtype) -> Block:
    labels, sample_weights = targets
    z = statistics.scaling.apply(x, dtype)
    return Block(z, jnp.broadcast_to(labels, sample_weights.shape), sample_weights.astype(dtype))


def _compute_loss_sums(
    config: ObjectiveConfig,
    shared: tuple[EvaluationPoint, FeatureStatistics],
    x: Array,
    targets: RowTargets,
    row_state: RowState,
) -> tuple[LossSums, RowState]:
    point, statistics = shared
    block = _create_block(statistics, x, targets, point.theta.dtype)
    return loss_sums.compute_block_sums(config, point, block, row_state)


def _compute_gap_sums(
    config: ObjectiveConfig,
    shared: tuple[SolverParams, SolverState, FeatureStatistics],
    x: Array,
    per_row: tuple[RowTargets, Array | None],
    _carry: None,
) -> tuple[GapSums, None]:
    solver_params, states, statistics = shared
    targets, multipliers = per_row
    point = iteration.get_primal_dual_point(solver_params, states)
    block = _create_block(statistics, x, targets, point.theta.dtype)
    return duality_gap.compute_block_gap_sums(config, point, block, multipliers), None


def create_loss_pass(config: ObjectiveConfig) -> DataPass:
    return DataPass(_compute_loss_sums, config, call_frequency=CallFrequency.MEDIUM)


def run_loss_pass(
    config: ObjectiveConfig, batch: ProblemBatch, point: EvaluationPoint, row_states: PerRowChunks
) -> tuple[LossSums, PerRowChunks]:
    """Returns the loss and gradient of each problem at `point`, and the successor of the donated `row_states`."""
    return batch.rows.run_pass(create_loss_pass(config), (point, batch.statistics), batch.targets, row_states)


def run_gap_pass(
    config: ObjectiveConfig,
    batch: ProblemBatch,
    solver_params: SolverParams,
    states: SolverState,
    row_states: PerRowChunks,
) -> GapSums:
    """Returns the terms of each problem's duality gap, summed over all rows."""
    per_row = [(targets, row_state.multipliers) for targets, row_state in zip(batch.targets, row_states, strict=True)]
    shared = (solver_params, states, batch.statistics)
    gap_sums, _ = batch.rows.run_pass(DataPass(_compute_gap_sums, config), shared, per_row)
    return gap_sums


@functools.partial(cached_jit, static_count=3, call_frequency=CallFrequency.LOW)
def _sample_rows(
    mesh: Mesh, spec: PreconditionerSpec, class_count: int, hessian_weights: list[Array], labels: list[Array]
) -> RowSample:
    all_weights = chunks.concatenate_blocks(hessian_weights)
    all_labels = chunks.concatenate_blocks(labels)[0]
    sample = priority_sampling.sample_rows(spec, class_count, all_weights, all_labels)
    return jax.lax.with_sharding_constraint(sample, NamedSharding(mesh, REPLICATED))


@functools.partial(cached_jit, static_count=1)
def _approximate_hessian_from_sample(
    config: ObjectiveConfig,
    sample: RowSample,
    x: Array,
    statistics: FeatureStatistics,
    solver_params: SolverParams,
    sums: LossSums,
) -> HessianApproximation:
    def approximate_for_problem(
        params: SolverParams, sample: RowSample, x: Array, mean_squares: Array, sums: LossSums
    ) -> HessianApproximation:
        z = statistics.scaling.apply(x, params.lam.dtype)
        if params.view.rescaling is not None:
            z = Scaling(**params.view.rescaling._asdict()).apply(z, z.dtype)
        return sampled_hessian.approximate_hessian(config, sample, z, mean_squares.astype(z.dtype), sums, params.lam)

    if sample.pair_signs is None:  # All problems share one approximation, in the scaling of the last problem.
        last_params = jax.tree.map(lambda leaf: leaf[-1], solver_params)
        mean_sums = jax.tree.map(lambda leaf: leaf.mean(0), sums)
        return approximate_for_problem(last_params, sample, x, statistics.mean_squares[-1], mean_sums)
    sample, x = jax.tree.map(lambda leaf: leaf[:, None], (sample, x))
    return jax.vmap(approximate_for_problem)(solver_params, sample, x, statistics.mean_squares, sums)


def approximate_hessian(
    config: ObjectiveConfig,
    batch: ProblemBatch,
    solver_params: SolverParams,
    spec: PreconditionerSpec,
    sums: LossSums,
    row_states: PerRowChunks,
) -> HessianApproximation:
    """Builds a subsampled Hessian from the Hessian weights that the last pass stored in `row_states`."""
    hessian_weights = [row_state.curvature for row_state in row_states]
    labels = [chunk_labels for chunk_labels, _ in batch.targets]
    class_count = batch.view.class_mask.shape[1]
    sample = _sample_rows(batch.rows.devices.mesh, spec, class_count, hessian_weights, labels)
    x = batch.rows.gather_slots(sample.rows)
    return _approximate_hessian_from_sample(config, sample, x, batch.statistics, solver_params, sums)


@cached_jit
def _factorize_hessian(hessian: HessianApproximation, lams: Array) -> CholeskyPreconditioner:
    has_problem_axis = hessian.gram.ndim == 4
    if has_problem_axis:
        preconditioner = jax.vmap(sampled_hessian.build_preconditioner)(hessian, lams)
    else:
        preconditioner = sampled_hessian.build_preconditioner(hessian, lams[-1])
    preconditioner = preconditioner._replace(rows=None)  # Returning the sampled rows would copy them.
    return jax.tree.map(lambda leaf: leaf.astype(lams.dtype), preconditioner)


def build_preconditioner(hessian: HessianApproximation, lams: Array) -> CholeskyPreconditioner:
    """Factorizes `hessian`, regularized by `lams` of shape [K]."""
    return _factorize_hessian(hessian, lams)._replace(rows=hessian.rows)


def _map_problems[Output](function: Callable[..., Output], solver_params: SolverParams, *arguments: PyTree) -> Output:
    """Applies `function` to each problem. A single problem skips `vmap`, whose scatters would copy the state."""
    if len(solver_params.lam) > 1:
        return jax.vmap(function)(solver_params, *arguments)
    return add_batch_axis(function(*index_batch((solver_params, *arguments))))


def _reshape_history(states: SolverState, *batch_shape: int) -> SolverState:
    """Reshapes the circular buffers of L-BFGS to [*batch_shape, -1, weights].

    Between calls they are plain matrices, because a leading axis of size 1 would make XLA copy them in each step.
    """
    history = states.history
    steps = history.steps.reshape(*batch_shape, -1, history.steps.shape[-1])
    gradient_changes = history.gradient_changes.reshape(*batch_shape, -1, history.gradient_changes.shape[-1])
    return states._replace(history=history._replace(steps=steps, gradient_changes=gradient_changes))


@functools.partial(cached_jit, static_count=2, call_frequency=CallFrequency.LOW, returns_infinity=True)
def init_states(
    config: ObjectiveConfig, max_history_size: int, solver_params: SolverParams, thetas: Array
) -> SolverState:
    """Creates the solver state of each problem from `thetas`, shape [K, C, D + 1]."""
    init_state = functools.partial(state.init_state, config, max_history_size=max_history_size)
    return _reshape_history(_map_problems(init_state, solver_params, thetas))


@functools.partial(cached_jit, static_count=1, call_frequency=CallFrequency.LOW, returns_infinity=True)
def promote_states(config: ObjectiveConfig, solver_params: SolverParams, states: SolverState) -> SolverState:
    """Resumes the unconverged problems in the dtype of `solver_params`."""
    states = _reshape_history(states, len(solver_params.lam))
    return _reshape_history(_map_problems(functools.partial(state.promote_state, config), solver_params, states))


def step_problems(
    config: ObjectiveConfig,
    solver_params: SolverParams,
    states: SolverState,
    sums: LossSums,
    preconditioner: iteration.Preconditioner,
) -> tuple[SolverState, iteration.StepInfo]:
    """Takes one solver step for each problem, inside a traced function. The host calls `take_batch_step`."""

    def take_step_with_shared_preconditioner(
        params: SolverParams, problem_state: SolverState, problem_sums: LossSums
    ) -> tuple[SolverState, iteration.StepInfo]:
        return iteration.take_step(config, params, problem_state, problem_sums, preconditioner)

    states = _reshape_history(states, len(solver_params.lam))
    if preconditioner.is_full_hessian:  # Each problem has its own.
        take_step = functools.partial(iteration.take_step, config)
        states, info = _map_problems(take_step, solver_params, states, sums, preconditioner)
    else:
        states, info = _map_problems(take_step_with_shared_preconditioner, solver_params, states, sums)
    return _reshape_history(states), info


take_batch_step = cached_jit(step_problems, static_count=1, donate_argnums=(2,), returns_infinity=True)


@functools.partial(
    cached_jit, static_count=1, donate_argnums=(2,), call_frequency=CallFrequency.LOW, returns_infinity=True
)
def check_duality_gaps(
    config: ObjectiveConfig, solver_params: SolverParams, states: SolverState, gap_sums: GapSums
) -> SolverState:
    """Checks the duality gap of each problem and updates its status. `states` is donated."""
    check_gap = functools.partial(iteration.check_duality_gap, config)
    batched_states = _reshape_history(states, len(solver_params.lam))
    checked_states = _map_problems(check_gap, solver_params, batched_states, gap_sums)
    return checked_states._replace(history=states.history)
