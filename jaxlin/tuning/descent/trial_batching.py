"""Plans the execution of a grid search: its devices, its engine, and the number of trials that run in parallel."""

import math
from typing import NamedTuple

from jaxlin.core import descent
from jaxlin.options import DescentOptions
from jaxlin.runtime.devices import Devices
from jaxlin.tuning.descent.batch_order import BatchPlan
from jaxlin.tuning.problem import Problem

MAX_SINGLE_BATCH_ELEMENTS = 2**19  # Up to this size, full-batch descent processes the data as a single block.
STEPS_PER_DISPATCH = 100  # About this many steps amortize the dispatch overhead of a device.
# Copies of the weights per trial: for the gradient, the update, a checkpoint and any optimizer state.
SGD_WEIGHT_COPIES = 5
STATEFUL_WEIGHT_COPIES = 12
SCORE_COPIES = 6
MIN_BLOCK_ROWS = 64  # The fewest rows that a blockwise pass scores at once.
TRIAL_BUDGET_FRACTION = 0.6
MAX_CPU_SCORES = 640  # Per row. A wider matrix product is no faster per trial.
BYTES_PER_ROW = 40  # The label, the sample weight and the metric weights.


class ExecutionPlan(NamedTuple):
    """How trials are grouped under `vmap` and assigned to devices.

    Attributes:
      config: The static configuration of the optimizer step.
      is_blockwise: Whether a step is a pass over blocks of rows, and not a single batch.
      devices: The devices for the optimizer steps.
      evaluation_devices: The devices for the pass that evaluates the trained models.
      group_size_multiple: A divisor of every group size, so that all devices get equally many trials.
      max_group_size: The maximum number of trials that run in parallel.
      bytes_per_trial: The device memory of one trial.
    """

    config: descent.DescentConfig
    is_blockwise: bool
    devices: Devices
    evaluation_devices: Devices
    group_size_multiple: int
    max_group_size: int
    bytes_per_trial: float

    def compute_group_size(self, trial_count: int) -> int:
        """Divides `trial_count` trials into groups of equal size, which share one executable."""
        group_count = math.ceil(trial_count / self.max_group_size)
        return self.group_size_multiple * math.ceil(trial_count / group_count / self.group_size_multiple)

    def compute_reserved_bytes(self, trial_count: int, row_count: int) -> float:
        """Returns the device memory of everything except the feature matrix."""
        return self.compute_group_size(trial_count) * self.bytes_per_trial + BYTES_PER_ROW * row_count


def plan_execution(problem: Problem, options: DescentOptions, batch_plan: BatchPlan, trial_count: int) -> ExecutionPlan:
    class_count, feature_count = problem.shape
    x = problem.data.x
    batch_size = batch_plan.batch_size
    full_pass_devices = problem.choose_devices(x.size * class_count * trial_count)
    objective_config = problem.objective_config._replace(
        precision=full_pass_devices.resolve_precision(options.precision)
    )
    config = descent.DescentConfig(objective_config, options.optimizer, options.schedule)
    is_large_batch = batch_size * max(x.size / x.shape[0], class_count) > MAX_SINGLE_BATCH_ELEMENTS
    is_blockwise = batch_plan.is_full_batch and is_large_batch and not descent.uses_line_search(config)

    weight_copies = SGD_WEIGHT_COPIES if options.optimizer == "sgd" else STATEFUL_WEIGHT_COPIES
    scored_row_count = MIN_BLOCK_ROWS if is_blockwise else batch_size
    bytes_per_trial = 4 * class_count * (weight_copies * feature_count + SCORE_COPIES * scored_row_count)
    if is_blockwise:  # Every trial is replicated on every device.
        devices = full_pass_devices
        size_multiple = 1
        bytes_per_trial *= devices.count
    else:
        work_per_dispatch = STEPS_PER_DISPATCH * batch_size * feature_count * class_count * trial_count
        devices = problem.choose_devices(work_per_dispatch, trial_count)
        size_multiple = devices.count
    devices.require_memory("one trial on each device", size_multiple * bytes_per_trial / TRIAL_BUDGET_FRACTION)
    max_trials_per_device = TRIAL_BUDGET_FRACTION * devices.budget / bytes_per_trial / size_multiple
    if devices.is_cpu:
        max_trials_per_device = min(max_trials_per_device, MAX_CPU_SCORES / class_count)
    return ExecutionPlan(
        config=config,
        is_blockwise=is_blockwise,
        devices=devices,
        evaluation_devices=full_pass_devices,
        group_size_multiple=size_multiple,
        max_group_size=size_multiple * max(1, int(max_trials_per_device)),
        bytes_per_trial=bytes_per_trial,
    )
