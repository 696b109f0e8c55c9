"""`solve`: fits each lam on each split, selects the best lam, and refits on all training rows."""

from typing import Any

import numpy as np

from jaxlin.errors import InputError, NoResultError
from jaxlin.options import SolveOptions
from jaxlin.runtime.devices import enter_fit_context
from jaxlin.tuning import cross_validation, diagnostics, loss_resolution
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.model_selection import SelectionRule, select_best_trial
from jaxlin.tuning.preprocessing import preprocess_splits
from jaxlin.tuning.problem import Problem, SplitMasks
from jaxlin.tuning.problem_setup import build_problem, parse_fit_arguments
from jaxlin.tuning.result import History, Result, Trial, aggregate_fold_trials, copy_validation_metrics
from jaxlin.tuning.solver import padding
from jaxlin.tuning.solver.fitter import Fitter
from jaxlin.tuning.solver.lam_search import LamSearch

DEFAULT_FOLD_COUNT = 5
# Smaller datasets use cross-validation: a holdout of under 1000 rows cannot resolve accuracy to 1 or 2 points.
MIN_ROWS_FOR_HOLDOUT = 5000


def _create_default_splits(problem: Problem, options: SolveOptions) -> list[SplitMasks]:
    if options.lam and len(options.lam) == 1:
        return []
    if options.refit is False or np.count_nonzero(problem.weights) >= MIN_ROWS_FOR_HOLDOUT:
        return [cross_validation.create_holdout_split(problem, options.holdout_size, options.seed)]
    fold_count = DEFAULT_FOLD_COUNT
    if problem.data.groups is not None:
        group_count = len(np.unique(problem.data.groups))
        fold_count = int(np.clip(group_count, 2, DEFAULT_FOLD_COUNT))
    return cross_validation.create_kfold_splits(problem, fold_count)


def _create_validation_splits(problem: Problem, options: SolveOptions) -> list[SplitMasks]:
    splits = cross_validation.create_requested_splits(problem) or _create_default_splits(problem, options)
    splits = [split for split in splits if problem.weights[split.validation_mask].any()]
    needs_validation = len(options.lam) > 1 if options.lam else options.validation == 0
    if needs_validation and not splits:
        raise InputError("choosing lam needs validation rows, and there are none: give one lam, or more rows")
    return splits


def _fit_regularization_path(
    problem: Problem, fitter: Fitter, rule: SelectionRule
) -> tuple[list[Trial], list[History]]:
    """Runs the lam search. Returns its trials and their histories, in descending order of lam."""
    search = LamSearch(rule, fitter.folds[0].natural_lam, fitter.folds[0].min_lam, problem.options.lam)
    trials = search.trials
    histories: list[History] = []
    while request := search.propose_lam():
        if request.pilot:
            fits = fitter.validate_pilot(request.lam, request.pilot)
            fold_trials = [fit.create_pilot_trial(request.lam) for fit in fits]
            search.record_trial(request, aggregate_fold_trials(fold_trials, rule.criterion))
            continue
        fits, history = fitter.validate_lam(request.lam)
        fold_trials = [fit.create_trial(request.lam) for fit in fits]
        search.record_trial(request, aggregate_fold_trials(fold_trials, rule.criterion))
        histories.append(history)

        lams = [trial.lam for trial in trials]
        best_lam = lams[select_best_trial(trials, rule) or 0]
        fitter.discard_weights(kept_lams={best_lam, min(lams), *lams[-3:]})
    order = sorted(range(len(trials)), key=lambda index: -trials[index].lam)
    return [trials[index] for index in order], [histories[index] for index in order]


def solve_problem(
    problem: Problem,
    options: SolveOptions,
    callbacks: Callbacks,
    early_stopping: bool = False,
    min_feature_count: int = 0,
) -> Result:
    """Selects lam on validation splits, if there are any, and fits the final model.

    Args:
      problem: The data and the objective.
      options: The options of the solver and of validation.
      callbacks: Receives progress, and stores and restores checkpoints.
      early_stopping: Whether to certify only the final fit. Always on with `features="patches"`, which are very wide.
      min_feature_count: Pads the features to this count, so that a caller's problems share compiled programs.

    Raises:
      InputError: If lam must be selected and there are no validation rows.
      NoResultError: If all validation fits diverge, or the final fit does.
    """
    loss_resolution.require_solver_support(problem.loss, len(problem.classes))
    splits = _create_validation_splits(problem, options)
    final_split = cross_validation.get_final_split(problem, splits, refit=options.refit is not False)
    validation_mask = cross_validation.merge_validation_masks(problem, splits)
    rule = problem.create_selection_rule(validation_mask)
    early_stopping = bool(splits) and (early_stopping or options.features == "patches")

    groups = preprocess_splits(problem, [*splits, final_split], callbacks)
    feature_count = max(min_feature_count, padding.get_shared_width(groups[0].problem))
    groups = [group._replace(problem=padding.pad_features(group.problem, feature_count)) for group in groups]
    final_problem = groups[-1].problem

    with enter_fit_context():
        fitter = Fitter(groups, options, callbacks, early_stopping)
        trials: list[Trial] = []
        if splits:
            trials, histories = _fit_regularization_path(final_problem, fitter, rule)
            best_index = select_best_trial(trials, rule)
            if best_index is None:
                raise NoResultError("every fit produced NaN or infinite values; scale the features (scale=standardize)")
            lam = trials[best_index].lam
        else:
            best_index = 0
            lam = options.lam[0] if options.lam else problem.compute_default_lam(fitter.folds[-1])
        final_fit, final_history, params = fitter.fit_final_model(lam)

    best = final_fit.create_trial(lam)
    if splits:
        best = copy_validation_metrics(best, trials[best_index])
    if best.status == "diverged":
        raise NoResultError(
            f"the fit at lam={lam:g} diverged: every step produced NaN or infinite values; scale the features"
        )

    warnings = problem.data.omissions + diagnostics.check_unused_options(problem, splits)
    if splits:
        warnings += diagnostics.check_grid_edges(trials, rule)
    elif not options.lam:
        warnings.append(f"no class has a row to spare for validation, so lam is {lam:g} by rule")
    warnings += diagnostics.check_majority_baseline(problem, best, rule, validation_mask)
    warnings += diagnostics.check_solver_convergence(best, trials, options.tol)

    if not splits:
        trials = [best]
        histories = [final_history]
    resolved = {
        "lam": [trial.lam for trial in trials],
        **cross_validation.describe_splits(problem, splits),
        "devices": fitter.devices.count,
    }
    model = final_problem.create_model(fitter.folds[-1], *params)
    return Result(model, best, trials, histories, best_index, warnings, resolved, final_split.training == 0)


def solve(
    x: object, y: object = None, *, sample_weight: object = None, held_out: object = None, **keywords: Any
) -> Result:
    """Fits a linear classifier to its optimum, certified by the duality gap. Selects lam unless given exactly one.

    Args:
      x: The features, shape [rows, features], or a `Dataset`.
      y: The labels, shape [rows]. Omit them if `x` is a `Dataset`.
      sample_weight: One weight per row.
      held_out: The validation rows, as a mask or as a pair (x, y), instead of a random split.
      **keywords: The fields of `SolveOptions`, named like the command-line flags. In addition, `groups` takes one value
        per row, `validation` also accepts what `held_out` does, and `folds` also accepts a scikit-learn splitter or
        pairs of training and validation indices.

    Returns:
      The final model, the trial of each lam, and any warnings.

    Raises:
      InputError: If the data or an option is invalid.
      NoResultError: If the fits diverge.
    """
    data, options = parse_fit_arguments(SolveOptions, x, y, keywords)
    return solve_problem(build_problem(data, options, sample_weight, held_out), options, Callbacks())
