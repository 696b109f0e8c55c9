"""The host-side training loop. Trials run in groups that fit the memory budget, and each group in chunks of steps."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxlin.array_types import DenseArray
from jaxlin.core import descent
from jaxlin.core.objective import Params
from jaxlin.core.problem_batch import ProblemView, pack_params
from jaxlin.options import DescentOptions
from jaxlin.runtime.devices import fetch_to_host
from jaxlin.runtime.sparse_rows import shard_rows
from jaxlin.tuning.callbacks import Callbacks, CheckpointEntry
from jaxlin.tuning.descent import rescaling, steps
from jaxlin.tuning.descent.batch_order import create_batch_plan
from jaxlin.tuning.descent.engines import DataParallelEngine, TrialParallelEngine
from jaxlin.tuning.descent.grid import compute_bias_unit
from jaxlin.tuning.descent.trial_batching import plan_execution
from jaxlin.tuning.evaluation import Evaluation, create_evaluator
from jaxlin.tuning.model_selection import find_non_dominated_trials
from jaxlin.tuning.problem import Fold, Problem
from jaxlin.tuning.result import History, Trial

MAX_HISTORY_WINDOWS = 1000
DIVERGENCE_FACTOR = 10  # An objective this many times its initial value has diverged, even if it is finite.

type Hyperparameters = tuple[float, float]  # eta and lam.


class _GroupResult(NamedTuple):
    """The training results of a group. Every field has a leading trial axis."""

    params: Params
    window_sums: np.ndarray  # The sum of the objectives in each window of steps, shape [trials, windows].
    initial_penalties: list[float]
    final_penalties: list[float]


class TrialRunner:
    """Trains one model per (eta, lam) setting on a single fold.

    Attributes:
      batch_plan: The batches that all trials train on.
      engine: Runs the optimizer steps.
      rule: The model selection rule of the fold.
      trials: The metrics of every trial.
      params_by_trial: The parameters of only those trials that model selection can still select, by trial index.
    """

    def __init__(
        self,
        options: DescentOptions,
        initial_params: Params,
        problem: Problem,
        fold: Fold,
        callbacks: Callbacks,
        trial_count: int,
    ) -> None:
        """Plans devices and memory for `trial_count`, the number of settings in the first call of `run_trials`."""
        x = problem.data.x
        class_count = len(problem.classes)
        self._options = options
        self._callbacks = callbacks
        self._initial_params = initial_params
        self.batch_plan = create_batch_plan(fold.sample_weights, class_count * fold.feature_count, options)
        self._execution_plan = plan_execution(problem, options, self.batch_plan, trial_count)
        self._config = self._execution_plan.config
        self._group_size = self._execution_plan.compute_group_size(trial_count)

        devices = self._execution_plan.devices
        reserved_bytes = self._execution_plan.compute_reserved_bytes(trial_count, x.shape[0])
        engine_class = DataParallelEngine if self._execution_plan.is_blockwise else TrialParallelEngine
        self.engine = engine_class(problem, fold, self.batch_plan, devices, self._group_size, reserved_bytes)
        if not devices.is_cpu:
            reserved_bytes += devices.budget / 4  # The engine may hold another copy of the rows.
        evaluation_devices = self._execution_plan.evaluation_devices
        rows = shard_rows(x, evaluation_devices, self._group_size * class_count, reserved_bytes, is_single_pass=True)
        self._evaluator = create_evaluator(problem, rows, [fold], fold.scaling)

        self._bias_unit = np.float32(compute_bias_unit(fold, options))
        shared_params = descent.SharedParams(self._bias_unit, np.float32(self.batch_plan.step_count))
        self._inputs = steps.SharedInputs(shared_params, fold.scaling)
        self._initial_loss = self._compute_initial_loss(problem, fold)
        self._window_size = math.ceil(self.batch_plan.step_count / MAX_HISTORY_WINDOWS)
        self.rule = problem.create_selection_rule(fold.validation_mask)
        self.trials: list[Trial] = []
        self.params_by_trial: dict[int, Params] = {}
        self._completed_trials: list[Trial] = []  # Includes restored trials that are not yet requested again.
        self._curves: list[np.ndarray] = []
        if entry := callbacks.restore_entry("finished"):
            self._restore_completed_trials(entry)

    @property
    def histories(self) -> list[History]:
        return [History(np.append(self._window_ends, self.batch_plan.step_count), curve) for curve in self._curves]

    @property
    def _window_ends(self) -> np.ndarray:
        """The last step of each window. The first window contains only step 0."""
        last_step = self.batch_plan.step_count - 1
        return np.minimum(np.arange(0, last_step + self._window_size, self._window_size), last_step)

    def _evaluate_params(self, params: Params) -> list[Evaluation]:
        return self._evaluator(pack_params(params), ProblemView(np.ones(params.b.shape, bool)))

    def _compute_initial_loss(self, problem: Problem, fold: Fold) -> float:
        if self._initial_params.w.any() or self._initial_params.b.any():
            return self._evaluate_params(jax.tree.map(lambda leaf: leaf[None], self._initial_params))[0].loss
        class_totals = np.bincount(problem.labels, fold.sample_weights, len(problem.classes))
        return float(steps.compute_loss_at_zero(problem.objective_config, class_totals))

    def _compute_penalties(self, states: descent.DescentState) -> list[float]:
        penalties = steps.compute_penalties(self._config.objective_config, states._replace(optimizer=None))
        return fetch_to_host(penalties).tolist()

    def _train_group(self, checkpoint_key: str, settings: list[Hyperparameters], description: str) -> _GroupResult:
        """Runs all steps of one group, or resumes them from the entry `checkpoint_key`."""
        total_steps = self.batch_plan.step_count
        etas, lams = np.array(settings, np.float32).T
        params = Params(self._initial_params.w, self._initial_params.b / self._bias_unit)
        states = fetch_to_host(steps.init_states(self._config, self._inputs.shared_params, params, etas, lams))
        initial_penalties = self._compute_penalties(states)
        completed_steps = 0
        window_sums = np.zeros((len(settings), len(self._window_ends)))
        if entry := self._callbacks.restore_entry(checkpoint_key):
            leaves, structure = jax.tree.flatten(states)
            states = jax.tree.unflatten(structure, [entry[f"leaf{index}"] for index in range(len(leaves))])
            completed_steps = int(entry["done"])
            window_sums = entry["sums"].copy()
        engine = self.engine
        states = engine.devices.put_arrays(states, engine.state_spec)
        inputs = engine.devices.put_arrays(self._inputs)
        # The first step, the step count and the objectives of each chunk that is not yet in `window_sums`.
        pending_chunks: list[tuple[int, int, DenseArray]] = []

        def accumulate_objectives(max_pending: int) -> None:
            while len(pending_chunks) > max_pending:
                first_step, step_count, objectives = pending_chunks.pop(0)
                windows = -(-np.arange(first_step, first_step + step_count) // self._window_size)
                starts = np.flatnonzero(np.diff(windows, prepend=-1))
                host_objectives = fetch_to_host(objectives)[:, :step_count]
                with np.errstate(invalid="ignore"):
                    window_sums[:, windows[starts]] += np.add.reduceat(host_objectives, starts, 1, float)

        def create_snapshot() -> CheckpointEntry:
            accumulate_objectives(max_pending=0)
            leaves = jax.tree.leaves(fetch_to_host(states))
            state_arrays = {f"leaf{index}": np.array(leaf) for index, leaf in enumerate(leaves)}
            return {"done": np.array(completed_steps), "sums": window_sums.copy(), **state_arrays}

        while completed_steps < total_steps:
            step_count = min(engine.steps_per_chunk, total_steps - completed_steps)
            states, objectives = engine.run_steps(self._config, inputs, states, completed_steps, step_count)
            pending_chunks.append((completed_steps, step_count, objectives))
            completed_steps += step_count
            accumulate_objectives(max_pending=1)  # The host gathers the next chunk's rows while this chunk runs.
            self._callbacks.report_progress(description, completed_steps, total_steps)
            self._callbacks.checkpoint_if_due(checkpoint_key, create_snapshot)
        accumulate_objectives(max_pending=0)
        states = fetch_to_host(states._replace(optimizer=None))
        with np.errstate(over="ignore"):
            final_params = Params(states.params.w, states.params.b * self._bias_unit)
        return _GroupResult(final_params, window_sums, initial_penalties, self._compute_penalties(states))

    def _evaluate_group(
        self, settings: list[Hyperparameters], result: _GroupResult
    ) -> Iterator[tuple[Trial, np.ndarray]]:
        """Yields the trial and the training curve of each of `settings`, and skips the padding of `result`."""
        plan = self.batch_plan
        pass_count = plan.step_count * plan.batch_size / len(plan.row_indices)
        window_lengths = np.diff(self._window_ends, prepend=-1)
        is_constant_sgd = self._options.optimizer == "sgd" and self._options.schedule == "constant"
        evaluations = self._evaluate_params(result.params)
        for index, (eta, lam) in enumerate(settings):
            loss, *metrics = evaluations[index]
            initial_objective = self._initial_loss + result.initial_penalties[index]
            final_objective = loss + result.final_penalties[index]
            max_objective = initial_objective + (DIVERGENCE_FACTOR - 1) * abs(initial_objective)
            # If eta * lam > 1, the penalty alone multiplies the weights by less than -1 per step.
            is_unstable = is_constant_sgd and eta * lam > 1
            if is_unstable or not -np.inf < final_objective <= max_objective:
                trial = Trial(eta, lam, "diverged", None, None, pass_count)
            else:
                trial = Trial(eta, lam, "finished", final_objective, None, pass_count, *metrics)
            window_means = result.window_sums[index] / window_lengths
            yield trial, np.concatenate([[initial_objective], window_means[1:], [final_objective]])

    def _run_group(self, settings: list[Hyperparameters], group_size: int, description: str) -> None:
        first_index = len(self._completed_trials)
        checkpoint_key = f"trials {first_index} to {first_index + group_size}"
        padded_settings = settings + settings[-1:] * (group_size - len(settings))
        result = self._train_group(checkpoint_key, padded_settings, description)
        trials, curves = zip(*self._evaluate_group(settings, result), strict=True)
        self._completed_trials += trials
        self._curves += curves
        candidates = self.params_by_trial | dict(enumerate(map(Params, *result.params), first_index))
        self.params_by_trial = {
            index: jax.tree.map(np.copy, candidates[index])
            for index in find_non_dominated_trials(self._completed_trials, self.rule)
        }
        self._callbacks.store_entry(checkpoint_key, None)
        self._callbacks.store_entry("finished", self._serialize_completed_trials())

    def _serialize_completed_trials(self) -> CheckpointEntry:
        return {
            "figures": np.array(json.dumps([self._completed_trials, list(self.params_by_trial)])),
            "curves": np.array(self._curves),
            "w": np.array([params.w for params in self.params_by_trial.values()]),
            "b": np.array([params.b for params in self.params_by_trial.values()]),
        }

    def _restore_completed_trials(self, entry: CheckpointEntry) -> None:
        records, trial_indices = json.loads(str(entry["figures"]))
        self._completed_trials = [Trial(*record) for record in records]
        self._curves = list(entry["curves"])
        self.params_by_trial = dict(zip(trial_indices, map(Params, entry["w"], entry["b"]), strict=True))

    def find_min_rescaled_objective(self, trial_index: int) -> float:
        """Returns the lowest objective at scalar multiples of a trial's parameters."""

        def compute_losses(factors: list[float]) -> list[float]:
            with np.errstate(over="ignore"):
                scales = np.array(factors, np.float32)
                scaled_params = Params(*(np.multiply.outer(scales, leaf) for leaf in self.params_by_trial[trial_index]))
                return [evaluation.loss for evaluation in self._evaluate_params(scaled_params)]

        # The evaluation is already compiled for batches of the group size.
        return rescaling.find_min_objective(self.trials[trial_index].objective or 0, compute_losses, self._group_size)

    def run_trials(self, settings: list[Hyperparameters]) -> None:
        """Appends one trial per setting to `trials`. Trials that an interrupted run completed are not run again."""
        group_size = self._execution_plan.compute_group_size(len(settings))
        total_count = len(self.trials) + len(settings)
        while (completed_count := len(self._completed_trials)) < total_count:
            start = completed_count - len(self.trials)
            group = settings[start : start + group_size]
            description = f"trials {completed_count + 1}-{completed_count + len(group)} of {total_count}"
            self._run_group(group, group_size, description if total_count > 1 else "steps")
        self.trials = self._completed_trials[:total_count]
