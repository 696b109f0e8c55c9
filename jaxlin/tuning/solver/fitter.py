"""Fits batches of folds at successive lams, with warm starts and checkpoints."""

import dataclasses
import json
import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxlin.compilation.programs import cached_jit
from jaxlin.core.objective import Params
from jaxlin.core.problem_batch import unpack_theta
from jaxlin.core.solver.iteration import StepInfo
from jaxlin.data.scaling import round_to_compute_dtype
from jaxlin.options import SolveOptions
from jaxlin.runtime.rows import DeviceRows
from jaxlin.runtime.sparse_rows import shard_rows
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.evaluation import Evaluation, Evaluator, create_evaluator
from jaxlin.tuning.preprocessing import SplitGroup
from jaxlin.tuning.problem import FeatureMapping, Fold, Problem
from jaxlin.tuning.result import History, Trial
from jaxlin.tuning.solver import host_loop
from jaxlin.tuning.solver.batch_programs import ProblemBatch, create_problem_batch
from jaxlin.tuning.solver.feature_merging import merge_features
from jaxlin.tuning.solver.host_loop import FitSummary, HessianCache
from jaxlin.tuning.solver.pilot import Pilot, create_pilot_settings
from jaxlin.tuning.solver.settings import SolverSettings, estimate_solver_bytes, plan_solver_settings


class EvaluatedFit(NamedTuple):
    fit: FitSummary
    evaluation: Evaluation

    def create_trial(self, lam: float) -> Trial:
        return Trial(None, lam, *self.fit, *self.evaluation[1:])

    def create_pilot_trial(self, lam: float) -> Trial:
        """Reports the training loss as the objective, because a pilot fit may minimize a smoothed loss."""
        status = "rough" if math.isfinite(self.evaluation.loss) else "diverged"
        return self.create_trial(lam)._replace(status=status, objective=self.evaluation.loss)


class _BatchResult(NamedTuple):
    fits: list[EvaluatedFit]
    history: History  # Of the first problem.


class _FitKey(NamedTuple):
    lam: float
    batch_index: int


def center_fold(problem: Problem, fold: Fold) -> Fold:
    """Centers the features if the bias is free. The bias absorbs the shift, and centering reduces rounding error."""
    if problem.options.bias != "free" or fold.scaling.is_unit_norm:
        return fold
    center = round_to_compute_dtype(fold.moments.center, problem.data.x.dtype)
    return fold._replace(scaling=dataclasses.replace(fold.scaling, shift=center))


def uncenter_params(params: Params, fold: Fold, centered_fold: Fold) -> Params:
    """Converts `params`, fitted on the result of `center_fold`, to the scaling of the original `fold`."""
    offset = (fold.scaling.shift - centered_fold.scaling.shift) * fold.scaling.gain
    return Params(params.w, params.b + params.w @ offset)


@cached_jit
def _interpolate_thetas(start: Array, end: Array, fraction: Array) -> Array:
    return start + fraction * (end - start)


class Fitter:
    """Fits and evaluates all folds at the lams that a search requests.

    Args:
      groups: The splits, grouped by their feature matrix. The last split is that of the final model.
      options: The solver's options.
      callbacks: Receives progress, and stores and restores checkpoints.
      early_stopping: Whether only the final model is fitted to `options.tol` and certified.

    Attributes:
      devices: The devices that hold the rows.
      folds: The preprocessed splits of all groups, in order.
    """

    def __init__(
        self, groups: list[SplitGroup], options: SolveOptions, callbacks: Callbacks, early_stopping: bool
    ) -> None:
        first_problem = groups[0].problem
        class_count = len(first_problem.classes)
        fold_count = sum(len(group.split_masks) for group in groups)
        work = (first_problem.data.x.size + 20 * len(first_problem.labels)) * class_count
        # Every device repeats the solver step, so a CPU is faster as a single device.
        self.devices = first_problem.choose_devices(work, max_cpu_devices=1)

        # Sparse features get their statistics on the host, before merging. Dense ones get them on the devices, below.
        sparse_folds = [problem.prepare_folds(masks) if problem.is_sparse else [] for problem, masks in groups]
        merged_problems = merge_features([group.problem for group in groups], sparse_folds)
        self._final_merged_problem = merged_problems[-1]

        batchable_fold_count = fold_count if len(groups) == 1 else 1  # A batch shares one feature matrix.
        self._settings = plan_solver_settings(merged_problems[0].problem, options, batchable_fold_count, self.devices)
        self._validation_settings = self._settings._replace(early_stopping=early_stopping)
        self._batch_size = self._settings.shape.problem_count
        reserved_bytes = estimate_solver_bytes(merged_problems[0].problem, self._settings, fold_count, self.devices)
        reserved_bytes += max(0, self.devices.budget - reserved_bytes) * (1 - 1 / len(groups))  # Other groups' rows.

        self.folds: list[Fold] = []
        self._batches: list[ProblemBatch] = []
        self._evaluators: list[Evaluator] = []
        self._feature_mappings: list[FeatureMapping | None] = []  # Warm starts are valid only within one mapping.
        for group, folds, (problem, merged_folds, _) in zip(groups, sparse_folds, merged_problems, strict=True):
            rows = shard_rows(problem.data.x, self.devices, self._batch_size * class_count, reserved_bytes)
            folds = folds or problem.prepare_folds(group.split_masks, rows)
            self.folds += folds
            self._add_batches(problem, rows, merged_folds or [center_fold(problem, fold) for fold in folds])

        self._callbacks = callbacks
        self._pass_count = 0
        self._hessian_cache = HessianCache()
        self._hessian_cache_key = (self._batches[0].rows, False)  # Its rows, and whether a pilot fit computed it.
        self._results: dict[_FitKey, _BatchResult] = {}
        self._thetas: dict[_FitKey, Array] = {}
        self._pilot_thetas: dict[int, Array] = {}  # The warm start of each batch's next pilot fit.

    def _add_batches(self, problem: Problem, rows: DeviceRows, folds: list[Fold]) -> None:
        padded_folds = folds + folds[-1:] * (-len(folds) % self._batch_size)
        for start in range(0, len(padded_folds), self._batch_size):
            batch = create_problem_batch(problem, rows, padded_folds[start : start + self._batch_size])
            self._batches.append(batch)
            self._evaluators.append(create_evaluator(problem, rows, batch.folds, batch.statistics.scaling))
            self._feature_mappings.append(problem.feature_mapping)

    def _compute_warm_start(self, lam: float, batch_index: int) -> Array | None:
        """Interpolates this batch's optima at the two nearest lams.

        If it has fewer than two, returns its only optimum, or else the nearest one of another batch, or else None.
        """
        mapping = self._feature_mappings[batch_index]
        keys = [key for key in self._thetas if self._feature_mappings[key.batch_index] is mapping]
        keys.sort(key=lambda key: (key.batch_index != batch_index, abs(math.log(key.lam / lam))))
        if len(keys) < 2 or keys[1].batch_index != batch_index:
            return self._thetas[keys[0]] if keys else None
        nearest, second_nearest = keys[:2]
        # The optimum is approximately linear in log(lam).
        fraction = max(math.log(lam / nearest.lam) / math.log(second_nearest.lam / nearest.lam), -1)
        start = self._thetas[nearest]
        end = self._thetas[second_nearest].astype(start.dtype)
        return _interpolate_thetas(start, end, start.dtype.type(fraction))

    def _format_checkpoint_name(self, lam: float, batch_index: int) -> str:
        """Includes the batch size, so that batches are refitted if another memory budget changes their composition."""
        return f"{lam!r} {batch_index} of size {self._batch_size}"

    def _restore_result(self, checkpoint_name: str) -> _BatchResult | None:
        entry = self._callbacks.restore_entry(f"fit {checkpoint_name}")
        if not entry:
            return None
        records = json.loads(str(entry["figures"]))
        fits = [EvaluatedFit(FitSummary(*summary), Evaluation(*evaluation)) for summary, evaluation in records]
        return _BatchResult(fits, History(*entry["history"]))

    def _solve_batch(
        self, settings: SolverSettings, lam: float, batch_index: int, checkpoint_name: str, initial_thetas: Array | None
    ) -> tuple[_BatchResult, Array]:
        """Minimizes, evaluates and checkpoints one batch. Returns its result and its thetas."""
        weights_entry_name = f"weights {checkpoint_name}"

        def report_step(thetas: Array, info: StepInfo) -> None:
            pass_count = self._pass_count + int(info.passes.sum())
            self._callbacks.report_progress(f"lam {lam:g}, gap {min(info.gap.max(), 1):.0e}", pass_count)
            self._callbacks.checkpoint_if_due(weights_entry_name, lambda: {"thetas": np.array(thetas)})

        batch = self._batches[batch_index]
        cache_key = (batch.rows, settings.is_pilot)
        hessian_cache = self._hessian_cache if cache_key == self._hessian_cache_key else HessianCache()
        self._hessian_cache = HessianCache()
        self._hessian_cache_key = cache_key
        thetas, summaries, history, self._hessian_cache = host_loop.minimize_batch(
            settings, batch, lam, initial_thetas, hessian_cache, report_step
        )
        evaluations = self._evaluators[batch_index](thetas, batch.view)
        fits = list(map(EvaluatedFit, summaries, evaluations))

        entry = {"figures": np.array(json.dumps(fits)), "history": np.array(history)}
        self._callbacks.store_entry(f"fit {checkpoint_name}", entry)
        self._callbacks.store_entry(weights_entry_name, {"thetas": thetas})
        self._callbacks.checkpoint_if_due(weights_entry_name, lambda: {"thetas": thetas}, is_milestone=True)
        return _BatchResult(fits, history), thetas

    def _fit_batch(self, lam: float, batch_index: int, needs_weights: bool) -> _BatchResult:
        """Returns a batch's result from memory or from a checkpoint, and otherwise solves it."""
        key = _FitKey(lam, batch_index)
        if key in self._results and (key in self._thetas or not needs_weights):
            return self._results[key]
        checkpoint_name = self._format_checkpoint_name(lam, batch_index)
        weights_entry = self._callbacks.restore_entry(f"weights {checkpoint_name}")
        thetas = self.devices.put_arrays(weights_entry["thetas"]) if weights_entry else None
        result = self._restore_result(checkpoint_name)
        if result is None or (needs_weights and thetas is None):
            warm_start = self._compute_warm_start(lam, batch_index) if thetas is None else thetas
            result, thetas = self._solve_batch(self._validation_settings, lam, batch_index, checkpoint_name, warm_start)
        self._pass_count += sum(evaluated.fit.passes for evaluated in result.fits)
        has_diverged = any(evaluated.fit.status == "diverged" for evaluated in result.fits)
        if thetas is not None and (needs_weights or not has_diverged):
            self._thetas[key] = thetas
            self._pilot_thetas.pop(batch_index, None)
        self._results[key] = result
        return result

    def validate_lam(self, lam: float) -> tuple[list[EvaluatedFit], History]:
        """Returns the fit of each validation fold at `lam`, and the history of the first."""
        fold_count = len(self.folds) - 1
        batch_count = math.ceil(fold_count / self._batch_size)
        results = [self._fit_batch(lam, index, needs_weights=False) for index in range(batch_count)]
        fits = [fit for result in results for fit in result.fits]
        return fits[:fold_count], results[0].history

    def _fit_pilot(self, lam: float, pilot: Pilot, batch_index: int) -> _BatchResult:
        checkpoint_name = f"pilot {self._format_checkpoint_name(lam, batch_index)}"
        result = self._restore_result(checkpoint_name)
        if result is None:
            settings = create_pilot_settings(self._settings, pilot, self.devices.budget / 3 / self.devices.count)
            # Any fit at a larger lam is a better warm start than the unconverged fit at the smallest lam.
            keys = [key for key in self._thetas if key.batch_index == batch_index]
            warm_start = self._pilot_thetas.get(batch_index, self._thetas[min(keys)] if keys else None)
            result, thetas = self._solve_batch(settings, lam, batch_index, checkpoint_name, warm_start)
            self._callbacks.store_entry(f"weights {checkpoint_name}", None)
            if not pilot.is_bound:
                self._pilot_thetas[batch_index] = thetas
        self._pass_count += sum(evaluated.fit.passes for evaluated in result.fits)
        return result

    def validate_pilot(self, lam: float, pilot: Pilot) -> list[EvaluatedFit]:
        """Returns a pilot fit of each validation fold at `lam`."""
        fold_count = len(self.folds) - 1
        batch_count = math.ceil(fold_count / self._batch_size)
        results = [self._fit_pilot(lam, pilot, index) for index in range(batch_count)]
        fits = [fit for result in results for fit in result.fits]
        return fits[:fold_count]

    def fit_final_model(self, lam: float) -> tuple[EvaluatedFit, History, Params]:
        """Returns the final model's fit, a history, and its parameters in the scaling of `folds[-1]`.

        If the final model shares a batch with validation folds, its existing fit at `lam` is reused.
        """
        batch_index = len(self._batches) - 1
        key = _FitKey(lam, batch_index)
        result = self._fit_batch(lam, batch_index, needs_weights=True)
        if self._validation_settings.early_stopping:
            checkpoint_name = self._format_checkpoint_name(lam, batch_index)
            result, self._thetas[key] = self._solve_batch(
                self._settings, lam, batch_index, checkpoint_name, self._thetas[key]
            )
        params = unpack_theta(np.asarray(self._thetas[key])[-1].astype(float))
        if self._final_merged_problem.folds:
            params = params._replace(w=self._final_merged_problem.expand_weights(params.w))
        else:
            params = uncenter_params(params, self.folds[-1], self._batches[batch_index].folds[-1])
        return result.fits[-1], result.history, params

    def discard_weights(self, kept_lams: set[float]) -> None:
        """Removes the weights at all lams except `kept_lams` from memory and from the checkpoint."""
        for key in [key for key in self._thetas if key.lam not in kept_lams]:
            del self._thetas[key]
            self._callbacks.store_entry(f"weights {self._format_checkpoint_name(*key)}", None)
