"""The compiled training loops: one call runs many optimizer steps for a group of trials."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxlin.array_types import PyTree
from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.compilation.programs import cached_jit
from jaxlin.core import descent, objective
from jaxlin.core.descent import DescentConfig, DescentState, SharedParams
from jaxlin.core.objective import ObjectiveConfig, Params
from jaxlin.data.scaling import Scaling
from jaxlin.runtime import chunks
from jaxlin.runtime.chunks import Chunk, DataPass
from jaxlin.runtime.devices import REPLICATED, SHARDED
from jaxlin.runtime.rows import PerRowChunks


class SharedInputs(NamedTuple):
    """The arrays that all trials share."""

    shared_params: SharedParams
    scaling: Scaling


class Batches(NamedTuple):
    """The minibatches of a chunk of steps.

    Attributes:
      x: All rows if `row_indices` is set. Otherwise a dense array or a sparse block with a leading step axis.
      row_indices: Indices into `x`, shape [steps, batch_size].
      labels: Class indices, shape [steps, batch_size].
      sample_weights: Shape [steps, batch_size]. The weights of a batch have an expected sum of 1.
    """

    x: PyTree
    row_indices: Array | None
    labels: Array
    sample_weights: Array


@functools.partial(cached_jit, static_count=1, call_frequency=CallFrequency.LOW)
def init_states(
    config: DescentConfig, shared_params: SharedParams, params: Params, etas: Array, lams: Array
) -> DescentState:
    return jax.vmap(functools.partial(descent.init_state, config, shared_params, params))(etas, lams)


compute_penalties = cached_jit(descent.compute_penalties, static_count=1, call_frequency=CallFrequency.LOW)


@functools.partial(cached_jit, static_count=1, call_frequency=CallFrequency.LOW)
def compute_loss_at_zero(objective_config: ObjectiveConfig, class_totals: Array) -> Array:
    """Computes the mean loss at zero parameters from the total sample weight of each class, shape [C].

    All scores are zero, so one row per class suffices. The loop over classes avoids a [C, C] array of scores.
    """
    class_count = len(class_totals)

    def compute_class_loss(label: Array) -> Array:
        scores = jnp.zeros((1, class_count), class_totals.dtype)
        return objective.compute_weighted_loss(objective_config.loss, scores, label[None], class_totals[label][None])

    return lax.map(compute_class_loss, jnp.arange(class_count, dtype=jnp.int32)).sum()


def _compute_block_gradients(
    config: DescentConfig, shared: tuple[Params, SharedInputs], x: Array, per_row: tuple[Array, Array], _: None
) -> tuple[tuple[Array, Params], None]:
    """Computes the contribution of one block of rows to the loss and the gradient of every trial."""
    params, inputs = shared
    trial_count = len(params.w)
    z = inputs.scaling.apply(x, jnp.float32)

    def compute_trial_gradient(trial_params: Params) -> tuple[Array, Params]:
        return descent.compute_loss_and_gradient(
            config.objective_config, trial_count, inputs.shared_params, trial_params, z, *per_row
        )

    return jax.vmap(compute_trial_gradient)(params), None


def create_gradient_pass(config: DescentConfig) -> DataPass:
    return DataPass(_compute_block_gradients, config, call_frequency=CallFrequency.HIGH)


def _apply_gradients(
    config: DescentConfig, shared_params: SharedParams, states: DescentState, losses: Array, gradients: Params
) -> tuple[DescentState, Array]:
    """Returns the updated states, and the objective of each trial before the update."""
    new_states = jax.vmap(functools.partial(descent.take_step, config, shared_params))(states, losses, gradients)
    return new_states, losses + descent.compute_penalties(config.objective_config, states)


apply_gradients = cached_jit(_apply_gradients, static_count=1)


@functools.partial(cached_jit, call_frequency=CallFrequency.HIGH, static_count=3, donate_argnums=(4,))
def run_full_batch_steps(
    config: DescentConfig,
    mesh: Mesh,
    max_steps: int,
    inputs: SharedInputs,
    states: DescentState,
    rows: tuple[list[Chunk], PerRowChunks],
    step_count: Array,
) -> tuple[DescentState, Array]:
    """Runs full-batch gradient descent on device-resident rows.

    Args:
      config: The objective, the optimizer and the schedule.
      mesh: The devices over which the rows are sharded.
      max_steps: The static upper bound on `step_count`.
      inputs: The arrays that all trials share.
      states: The states, with a leading trial axis. Donated.
      rows: The feature chunks, and the labels and sample weights of each.
      step_count: The number of steps to run.

    Returns:
      The updated states, and the objective before each step, shape [trials, max_steps].
    """

    def run_step(index: Array, carry: tuple[DescentState, Array]) -> tuple[DescentState, Array]:
        states, objectives = carry
        reduce = functools.partial(chunks.reduce_chunk, create_gradient_pass(config), mesh, (states.params, inputs))
        chunk_sums = [reduce(chunk, per_row, None)[0] for chunk, per_row in zip(*rows, strict=True)]
        losses, gradients = jax.tree.map(lambda *leaves: functools.reduce(jnp.add, leaves), *chunk_sums)
        states, step_objectives = _apply_gradients(config, inputs.shared_params, states, losses, gradients)
        return states, lax.dynamic_update_index_in_dim(objectives, step_objectives, index, 1)

    objectives = jnp.zeros((len(states.eta), max_steps), jnp.float32)
    return lax.fori_loop(0, step_count, run_step, (states, objectives))


def _take_batch_step(
    config: DescentConfig, trial_count: int, shared_params: SharedParams, batch: PyTree, state: DescentState
) -> tuple[DescentState, Array]:
    """Updates one trial. `batch` holds the scaled features, the labels and the sample weights."""

    def compute_loss_and_gradient(params: Params) -> tuple[Array, Params]:
        return descent.compute_loss_and_gradient(config.objective_config, trial_count, shared_params, params, *batch)

    def compute_loss(params: Params) -> Array:
        return compute_loss_and_gradient(params)[0]

    loss, gradient = compute_loss_and_gradient(state.params)
    return descent.take_step(config, shared_params, state, loss, gradient, compute_loss), loss


def _run_stride(
    config: DescentConfig,
    stride: int,
    inputs: SharedInputs,
    batches: Batches,
    first_step: Array,
    step_count: Array,
    states: DescentState,
) -> tuple[DescentState, Array]:
    """Runs up to `stride` steps, whose rows are scaled together. Returns the states and the losses [stride, trials]."""
    batch_size = batches.labels.shape[1]
    trial_count = len(states.eta)

    def slice_stride(per_step: Array) -> Array:
        return lax.dynamic_slice_in_dim(per_step, first_step, stride).reshape(-1, *per_step.shape[2:])

    if batches.row_indices is None:
        x = jax.tree.map(slice_stride, batches.x)
    else:
        x = batches.x[slice_stride(batches.row_indices)]
    rows = (inputs.scaling.apply(x, jnp.float32), slice_stride(batches.labels), slice_stride(batches.sample_weights))

    def run_step(offset: Array | int, carry: tuple[DescentState, Array]) -> tuple[DescentState, Array]:
        states, losses = carry
        batch = rows
        if stride > 1:
            batch = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, offset * batch_size, batch_size), rows)
        take_step = functools.partial(_take_batch_step, config, trial_count, inputs.shared_params, batch)
        states, step_losses = jax.vmap(take_step)(states)
        return states, lax.dynamic_update_index_in_dim(losses, step_losses, offset, 0)

    carry = (states, jnp.zeros((stride, trial_count), jnp.float32))
    if stride == 1:
        return run_step(0, carry)
    return lax.fori_loop(0, jnp.minimum(stride, step_count - first_step), run_step, carry)


def _run_shard_batches(
    config: DescentConfig, stride: int, inputs: SharedInputs, states: DescentState, batches: Batches, step_count: Array
) -> tuple[DescentState, Array]:
    """The per-device body of `run_batches`."""

    def run_iteration(index: Array, carry: tuple[DescentState, Array, Array]) -> tuple[DescentState, Array, Array]:
        states, penalties, objectives = carry
        states, losses = _run_stride(config, stride, inputs, batches, index * stride, step_count, states)
        objectives = lax.dynamic_update_slice_in_dim(objectives, losses + penalties[None, :], index * stride, 0)
        # These penalties are for the next iteration. Computing them before the update would make XLA copy the weights.
        return states, descent.compute_penalties(config.objective_config, states), objectives

    objectives = jnp.zeros((len(batches.labels), len(states.eta)), jnp.float32)
    penalties = descent.compute_penalties(config.objective_config, states)
    iteration_count = -(-step_count // stride)
    states, _, objectives = lax.fori_loop(0, iteration_count, run_iteration, (states, penalties, objectives))
    return states, objectives.T


@functools.partial(cached_jit, call_frequency=CallFrequency.HIGH, static_count=3, donate_argnums=(4,))
def run_minibatch_steps(
    config: DescentConfig,
    mesh: Mesh,
    stride: int,
    inputs: SharedInputs,
    states: DescentState,
    batches: Batches,
    step_count: Array,
) -> tuple[DescentState, Array]:
    """Runs minibatch gradient descent, with the trials sharded over devices.

    Args:
      config: The objective, the optimizer and the schedule.
      mesh: The devices over which the trials are sharded.
      stride: The step interval at which the reported penalty is updated. On single rows it costs as much as a step.
      inputs: The arrays that all trials share.
      states: The states, with a leading trial axis. Donated.
      batches: The minibatches, padded to a static number of steps.
      step_count: The number of steps to run.

    Returns:
      The updated states, and the objective on each batch, shape [trials, steps].
    """
    run_sharded = jax.shard_map(
        functools.partial(_run_shard_batches, config, stride),
        mesh=mesh,
        in_specs=(REPLICATED, SHARDED, REPLICATED, REPLICATED),
        out_specs=SHARDED,
        check_vma=False,
    )
    return run_sharded(inputs, states, batches, step_count)
