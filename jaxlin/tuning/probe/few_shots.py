"""Few-shot probes. Each cross-validates lam on only its sample, and all searches run in lockstep for batching."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxlin.core.objective import Params
from jaxlin.data.sparse import to_dense
from jaxlin.data.tensors import to_numpy
from jaxlin.errors import NoResultError
from jaxlin.model.classifier import Model
from jaxlin.options import Options
from jaxlin.tuning import cross_validation
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.evaluation import compute_metric_weights
from jaxlin.tuning.model_selection import select_best_trial
from jaxlin.tuning.preprocessing import preprocess_splits
from jaxlin.tuning.probe import qr_reduction
from jaxlin.tuning.probe.batched_solver import BatchConfig, FitRequest, FitResult, ProblemArrays, solve_requests
from jaxlin.tuning.probe.sampling import ProbeSample
from jaxlin.tuning.problem import Fold, Problem, SplitMasks
from jaxlin.tuning.result import Trial, aggregate_fold_trials, copy_validation_metrics
from jaxlin.tuning.solver.fitter import EvaluatedFit, center_fold, uncenter_params
from jaxlin.tuning.solver.lam_search import LamRequest, LamSearch
from jaxlin.tuning.solver.search import DEFAULT_FOLD_COUNT

MIN_SHOTS_FOR_VALIDATION = 5  # With fewer, cross-validation is less reliable than the default lam.


class FittedProbe(NamedTuple):
    trial: Trial
    model: Model


def create_sample_problem(problem: Problem, sample: ProbeSample) -> Problem:
    """Restricts `problem` to a few-shot `sample`. The result's `folds` option is None if lam is not cross-validated."""
    assert sample.row_indices is not None and sample.setting.shots
    data = problem.data
    options = problem.options
    shots = sample.setting.shots
    groups = None if data.groups is None else data.groups[sample.row_indices]
    requested_fold_count = options.folds if isinstance(options.folds, int) else DEFAULT_FOLD_COUNT
    fold_count = min(requested_fold_count, shots, np.inf if groups is None else len(np.unique(groups)))
    needs_validation = isinstance(options.folds, int) or len(options.lam or ()) != 1
    can_validate = shots >= MIN_SHOTS_FOR_VALIDATION and fold_count > 1
    x = data.x[sample.row_indices]
    return dataclasses.replace(
        problem,
        data=dataclasses.replace(data, x=x if problem.is_sparse else to_numpy(x), y=None, groups=groups),
        options=_replace_fold_count(options, int(fold_count) if needs_validation and can_validate else None),
        labels=sample.labels,
        weights=problem.weights[sample.row_indices],
        custom_validation_mask=None,
    )


def _replace_fold_count(options: Options, fold_count: int | None) -> Options:
    if (options.folds, options.validation, options.refit) == (fold_count, None, None):
        return options
    return dataclasses.replace(options, folds=fold_count, validation=None, refit=None)


def choose_heuristic_lam(problem: Problem, fold: Fold) -> float:
    """Returns the default lam of `train` or, if the user specified lams, the nearest of those on a log scale."""
    default_lam = problem.compute_default_lam(fold)
    return min(problem.options.lam or [default_lam], key=lambda lam: abs(math.log(lam / default_lam)))


class _PreparedProbe(NamedTuple):
    problem: Problem  # With the features of the final model.
    split_masks: list[SplitMasks]  # The cross-validation splits, if any.
    folds: list[Fold]  # One per split, followed by that of the final model.
    arrays: list[ProblemArrays[np.ndarray]]  # One per fold, after QR reduction.
    final_basis: qr_reduction.OrthogonalFactor | None


def _prepare_probe(problem: Problem) -> _PreparedProbe:
    split_masks = cross_validation.create_requested_splits(problem) or []
    groups = preprocess_splits(problem, [*split_masks, cross_validation.create_full_split(problem)], Callbacks())
    folds = []
    arrays = []
    basis = None
    for group in groups:
        x = group.problem.data.x
        for fold in group.problem.prepare_folds(group.split_masks, x):
            scaling = center_fold(group.problem, fold).scaling
            z, basis = qr_reduction.reduce_features(scaling.apply(to_dense(x), np.float64))
            folds.append(fold)
            arrays.append(ProblemArrays(z, problem.labels, np.array(compute_metric_weights(problem, fold))))
    return _PreparedProbe(groups[-1].problem, split_masks, folds, arrays, basis)


def _create_lam_search(probe: _PreparedProbe) -> LamSearch:
    validation_mask = cross_validation.merge_validation_masks(probe.problem, probe.split_masks)
    rule = probe.problem.create_selection_rule(validation_mask)
    return LamSearch(rule, probe.folds[0].natural_lam, probe.folds[0].min_lam, probe.problem.options.lam)


def _cross_validate_probes(config: BatchConfig, probes: list[_PreparedProbe]) -> list[Trial | None]:
    """Returns the best trial of each probe, or None for a probe without cross-validation splits."""
    searches = {index: _create_lam_search(probe) for index, probe in enumerate(probes) if probe.split_masks}
    # Warm starts by (probe index, fold index): a full fit starts from the previous one, a pilot fit from the fit at
    # the smallest lam.
    previous_params: dict[tuple[int, int], Params] = {}
    smallest_lam_params: dict[tuple[int, int], Params] = {}

    def create_fit_requests(index: int, request: LamRequest) -> list[FitRequest]:
        warm_starts = smallest_lam_params if request.pilot else previous_params
        return [
            FitRequest(arrays, request.lam, warm_starts.get((index, fold_index)), request.pilot)
            for fold_index, arrays in enumerate(probes[index].arrays[:-1])
        ]

    def record_results(index: int, request: LamRequest, results: list[FitResult]) -> None:
        search = searches[index]
        smallest_lam = min((trial.lam for trial in search.trials), default=math.inf)
        params = {
            (index, fold_index): result.params
            for fold_index, result in enumerate(results)
            if result.evaluated_fit.fit.status != "diverged"
        }
        if search.min_lam < request.lam < smallest_lam:
            smallest_lam_params.update(params)
        if not request.pilot:
            previous_params.update(params)
        create_trial = EvaluatedFit.create_pilot_trial if request.pilot else EvaluatedFit.create_trial
        trials = [create_trial(result.evaluated_fit, request.lam) for result in results]
        search.record_trial(request, aggregate_fold_trials(trials, search.rule.criterion))

    while lam_requests := {index: request for index, search in searches.items() if (request := search.propose_lam())}:
        fit_requests = []
        for index, request in lam_requests.items():
            fit_requests += create_fit_requests(index, request)
        results = iter(solve_requests(config, fit_requests))
        for index, request in lam_requests.items():
            record_results(index, request, list(itertools.islice(results, len(probes[index].split_masks))))
    best_trials = {
        index: search.trials[select_best_trial(search.trials, search.rule) or 0] for index, search in searches.items()
    }
    return [best_trials.get(index) for index in range(len(probes))]


def _create_model(probe: _PreparedProbe, params: Params) -> Model:
    problem = probe.problem
    fold = probe.folds[-1]
    w = qr_reduction.expand_weights(probe.final_basis, params.w.astype(float), problem.shape[1])
    centered_params = Params(w, params.b.astype(float))
    return problem.create_model(fold, *uncenter_params(centered_params, fold, center_fold(problem, fold)))


def fit_probes(config: BatchConfig, problems: list[Problem]) -> list[FittedProbe]:
    """Selects lam for each of `problems`, which come from `create_sample_problem`, and refits it on all its rows."""
    probes = [_prepare_probe(problem) for problem in problems]
    best_trials = _cross_validate_probes(config, probes)
    requests = []
    for probe, best_trial in zip(probes, best_trials, strict=True):
        lam = best_trial.lam if best_trial else choose_heuristic_lam(probe.problem, probe.folds[-1])
        requests.append(FitRequest(probe.arrays[-1], lam, initial_params=None))
    results = solve_requests(config, requests)
    fitted_probes = []
    for probe, best_trial, request, result in zip(probes, best_trials, requests, results, strict=True):
        if result.evaluated_fit.fit.status == "diverged":
            raise NoResultError("a probe met NaN or infinite values; scale the features (scale=standardize)")
        trial = result.evaluated_fit.create_trial(request.lam)
        if best_trial:
            trial = copy_validation_metrics(trial, best_trial)
        fitted_probes.append(FittedProbe(trial, _create_model(probe, result.params)))
    return fitted_probes
