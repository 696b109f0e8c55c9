"""The data-parallel and the trial-parallel engine. Each runs a group of trials in chunks of about one second."""

import math

import jax
import numpy as np

from jaxlin.array_types import DenseArray
from jaxlin.core.descent import DescentConfig, DescentState
from jaxlin.data.sparse import count_bytes, is_sparse
from jaxlin.data.tensors import is_jax_array
from jaxlin.runtime import sparse_rows
from jaxlin.runtime.devices import REPLICATED, SHARDED, Devices
from jaxlin.runtime.rows import gather_rows
from jaxlin.tuning.descent import steps
from jaxlin.tuning.descent.batch_order import BatchPlan
from jaxlin.tuning.problem import Fold, Problem

MAX_CPU_RESIDENT_BYTES = 2**22  # A CPU gathers batches from the caller's array as fast as from a copy of it.
SPARSE_COST = 50  # Per stored value or weight, in multiply-adds of a dense product.
CPU_MULTIPLY_ADDS_PER_SECOND = 5e10
ACCELERATOR_MULTIPLY_ADDS_PER_SECOND = 2e12


def _estimate_steps_per_second(problem: Problem, plan: BatchPlan, trial_count: int, devices: Devices) -> int:
    """Counts multiply-adds and does not measure time, so that all hosts of a run choose the same chunk size."""
    x = problem.data.x
    scores_per_row = trial_count * len(problem.classes)
    batch_elements = plan.batch_size * x.size / x.shape[0]
    if problem.is_sparse:
        step_cost = SPARSE_COST * (batch_elements + x.shape[1]) * scores_per_row
    else:
        step_cost = batch_elements * max(scores_per_row, 32)
    throughput = CPU_MULTIPLY_ADDS_PER_SECOND if devices.is_cpu else ACCELERATOR_MULTIPLY_ADDS_PER_SECOND
    return max(1, int(throughput * devices.count // step_cost))


class DataParallelEngine:
    """Full-batch descent: the rows are sharded over devices, and each step is one pass over them."""

    state_spec = REPLICATED

    def __init__(
        self, problem: Problem, fold: Fold, plan: BatchPlan, devices: Devices, trial_count: int, reserved_bytes: float
    ) -> None:
        x = problem.data.x
        scores_per_row = trial_count * len(problem.classes)
        subset = None if len(plan.row_indices) == x.shape[0] else plan.row_indices
        self.devices = devices
        self._rows = sparse_rows.shard_rows(x, devices, scores_per_row, reserved_bytes, subset=subset)
        self._per_row = self._rows.shard_values((problem.labels, fold.sample_weights.astype(np.float32)))
        self.steps_per_chunk = min(250, _estimate_steps_per_second(problem, plan, trial_count, devices))

    def run_steps(
        self, config: DescentConfig, inputs: steps.SharedInputs, states: DescentState, first_step: int, step_count: int
    ) -> tuple[DescentState, DenseArray]:
        """Returns the updated states, and the objectives, shape [trials, at least step_count]."""
        if self._rows.resident_chunks and self._rows.worker_count == 1:
            rows = (self._rows.resident_chunks, self._per_row)
            mesh = self.devices.mesh
            return steps.run_full_batch_steps(
                config, mesh, self.steps_per_chunk, inputs, states, rows, np.int32(step_count)
            )
        # Streamed chunks and CPU worker threads need the host between steps.
        objectives = []
        for _ in range(step_count):
            sums, _ = self._rows.run_pass(steps.create_gradient_pass(config), (states.params, inputs), self._per_row)
            states, objective = steps.apply_gradients(config, inputs.shared_params, states, *sums)
            # Asynchronous dispatch gains nothing on a CPU, and queued steps can starve its collectives.
            objectives.append(objective.block_until_ready() if self.devices.is_cpu else objective)
        return states, np.stack(jax.device_get(objectives), axis=1)


class TrialParallelEngine:
    """Minibatch descent: the trials are sharded over devices, and all train on the same batches."""

    state_spec = SHARDED

    def __init__(
        self, problem: Problem, fold: Fold, plan: BatchPlan, devices: Devices, trial_count: int, reserved_bytes: float
    ) -> None:
        x = problem.data.x
        batch_size = plan.batch_size
        self.devices = devices
        self._plan = plan
        self._x = x
        self._labels = problem.labels
        # Normalize by the expected weight of a batch. Its actual weight would bias the gradient.
        self._sample_weights = (fold.sample_weights * (len(plan.row_indices) / batch_size)).astype(np.float32)
        self._stride = 20 if batch_size < 8 and plan.step_count > 1000 and not problem.is_sparse else 1
        self._sparse_capacity = 0

        step_bytes = batch_size * (count_bytes(x) * (8 if problem.is_sparse else 1) // x.shape[0] + 16)
        scratch_bytes = 8 * batch_size * x.size // x.shape[0]
        available_bytes = (devices.budget - reserved_bytes) / devices.count
        min_device_bytes = scratch_bytes + 3 * self._stride * step_bytes
        devices.require_memory("this run", reserved_bytes + devices.count * min_device_bytes)
        max_resident_bytes = min(available_bytes / 2, MAX_CPU_RESIDENT_BYTES if devices.is_cpu else np.inf)
        is_resident = is_jax_array(x) or (not problem.is_sparse and x.nbytes <= max_resident_bytes)
        self._resident_x = devices.put_arrays(x) if is_resident else None

        chunk_bytes = min(2**24, (available_bytes - scratch_bytes) / 3)
        max_steps = min(
            _estimate_steps_per_second(problem, plan, trial_count, devices),
            chunk_bytes // (16 * batch_size if is_resident else step_bytes),
            2**21 // trial_count,
            2**17 // batch_size + 16,
        )
        self.steps_per_chunk = self._stride * max(1, math.floor(max_steps / self._stride))

    def _load_batches(self, first_step: int, step_count: int) -> steps.Batches:
        """Transfers the batches of `step_count` steps to the devices, padded to `steps_per_chunk`."""
        indices = self._plan.get_batch_indices(first_step, step_count)
        labels = gather_rows(self._labels, indices, self.steps_per_chunk)
        sample_weights = gather_rows(self._sample_weights, indices, self.steps_per_chunk)
        row_indices = None
        if is_sparse(self._x):
            # The capacity never shrinks, as each new value triggers a compilation.
            self._sparse_capacity = max(self._sparse_capacity, sparse_rows.compute_batch_capacity(self._x, indices))
            blocks = sparse_rows.build_batch_blocks(self._x, indices, self.steps_per_chunk, self._sparse_capacity)
            x = self.devices.put_arrays(blocks)
        elif self._resident_x is None:
            x = self.devices.put_arrays(gather_rows(self._x, indices, self.steps_per_chunk))
        else:
            x = self._resident_x
            row_indices = np.pad(indices.astype(np.int32), ((0, self.steps_per_chunk - step_count), (0, 0)))
        return steps.Batches(x, *self.devices.put_arrays((row_indices, labels, sample_weights)))

    def run_steps(
        self, config: DescentConfig, inputs: steps.SharedInputs, states: DescentState, first_step: int, step_count: int
    ) -> tuple[DescentState, DenseArray]:
        """Returns the updated states, and the batch objectives, shape [trials, steps_per_chunk]."""
        batches = self._load_batches(first_step, step_count)
        return steps.run_minibatch_steps(
            config, self.devices.mesh, self._stride, inputs, states, batches, np.int32(step_count)
        )
