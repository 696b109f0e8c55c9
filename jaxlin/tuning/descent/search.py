"""`train` and `sweep`: a grid search over eta and lam, with model selection. `train` is a search of one trial."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.core.descent import wrap_optimizer
from jaxlin.core.objective import Params
from jaxlin.data.tensors import to_numpy
from jaxlin.errors import InputError, NoResultError
from jaxlin.options import DescentOptions
from jaxlin.runtime.devices import enter_fit_context
from jaxlin.tuning import cross_validation, diagnostics
from jaxlin.tuning.callbacks import Callbacks, ScopedCallbacks
from jaxlin.tuning.descent import grid
from jaxlin.tuning.descent.batch_order import create_batch_plan
from jaxlin.tuning.descent.cross_validation_runner import CrossValidationRunner
from jaxlin.tuning.descent.trials import Hyperparameters, TrialRunner
from jaxlin.tuning.log_grid import round_to_grid
from jaxlin.tuning.model_selection import find_grid_edges, select_best_trial
from jaxlin.tuning.preprocessing import preprocess_splits
from jaxlin.tuning.problem import Fold, Problem
from jaxlin.tuning.problem_setup import build_problem, parse_fit_arguments
from jaxlin.tuning.result import Result, copy_validation_metrics

MAX_GRID_EXPANSIONS = 4

type ParamGrid = dict[str, list[float]]  # The values of "eta" and of "lam".
type Runner = TrialRunner | CrossValidationRunner


def _create_initial_params(problem: Problem, final_fold: Fold, init: Iterable[object] | None) -> Params:
    """Converts `init`, whose weights cover either the used features of `final_fold` or all features of the dataset."""
    initial_w = np.zeros(problem.shape, np.float32)
    initial_b = np.zeros(problem.shape[0], np.float32)
    if init is None:
        return Params(initial_w, initial_b)
    w, b = map(to_numpy, init)
    if problem.selection and w.shape[1:] == (problem.selection.input_width,):
        w = w[:, problem.selection.indices]
    if w.shape[1:] == final_fold.is_used.shape:
        w = w[:, final_fold.is_used]
    expected_shape = len(problem.all_classes), final_fold.feature_count
    if w.shape != expected_shape or b.shape != expected_shape[:1]:
        raise InputError(f"init must be weights {list(expected_shape)} and a bias, not {w.shape} and {b.shape}")
    initial_w[:, final_fold.is_used] = w[problem.is_active_class]
    initial_b[:] = b[problem.is_active_class] * (problem.options.bias != "none")
    return Params(initial_w, initial_b)


def _list_settings(param_grid: ParamGrid) -> list[Hyperparameters]:
    return list(itertools.product(param_grid["eta"], param_grid["lam"]))


def _create_initial_grid(problem: Problem, fold: Fold, options: DescentOptions, auto_axes: list[str]) -> ParamGrid:
    """Returns the user's or the default values, with a range around the default for each of `auto_axes`."""
    batch_plan = create_batch_plan(fold.sample_weights, len(problem.classes) * fold.feature_count, options)
    lams = options.lam or [problem.compute_default_lam(fold)]
    etas = options.eta or [grid.compute_default_eta(problem, fold, batch_plan, options, min(lams))]
    param_grid = {"eta": list(etas), "lam": list(lams)}
    for axis in auto_axes:
        default_value = param_grid[axis][0]
        param_grid[axis] = [round_to_grid(default_value, offset) for offset in grid.GRID_OFFSETS[axis]]
    return param_grid


def _expand_grid(runner: Runner, param_grid: ParamGrid, auto_axes: list[str]) -> None:
    """Runs two more values beyond each edge of `auto_axes` that has the best trial, and adds them to `param_grid`."""
    for _, axis in itertools.product(range(MAX_GRID_EXPANSIONS), auto_axes):
        if axis == "eta" and all(trial.status == "diverged" for trial in runner.trials):
            directions = ["smaller"]
        else:
            directions = find_grid_edges(runner.trials, axis, runner.rule)
        spacing = 2 if axis == "lam" else 1
        for direction in directions:
            edge = max(param_grid[axis]) if direction == "larger" else min(param_grid[axis])
            offset = spacing if direction == "larger" else -spacing
            new_values = [round_to_grid(edge, offset), round_to_grid(edge, 2 * offset)]
            runner.run_trials(_list_settings(param_grid | {axis: new_values}))
            param_grid[axis] = sorted(param_grid[axis] + new_values)


def _require_best_trial(runner: Runner) -> int:
    if (index := select_best_trial(runner.trials, runner.rule)) is None:
        subject = "every trial" if len(runner.trials) > 1 else "the trial"
        raise NoResultError(f"{subject} diverged: lower eta, and keep eta x lam well below 1", runner.trials)
    return index


def run_descent(
    problem: Problem,
    options: DescentOptions,
    callbacks: Callbacks,
    is_sweep: bool,
    init: Iterable[object] | None = None,
) -> Result:
    """Runs the grid search, selects the best trial, and refits it on all rows if `options` imply that.

    Args:
      problem: The problem to train on.
      options: The options of the fit.
      callbacks: Receives progress and checkpoints.
      is_sweep: Whether to search over an unset eta or lam. Otherwise they take their default values.
      init: The initial weights and bias. Zeros by default.

    Returns:
      The final model and all trials.

    Raises:
      InputError: If the options do not suit `is_sweep`.
      NoResultError: If every trial diverged.
    """
    if not is_sweep and max(len(options.eta or ()), len(options.lam or ())) > 1:
        raise InputError("train takes one eta and one lam; use sweep for several")
    options = dataclasses.replace(options, optimizer=wrap_optimizer(options.optimizer))
    split_masks = cross_validation.create_requested_splits(problem)
    if not split_masks:
        split_masks = [cross_validation.create_holdout_split(problem, options.holdout_size, options.seed)]
    validation_mask = cross_validation.merge_validation_masks(problem, split_masks)
    if is_sweep and not problem.weights[validation_mask].any():
        raise InputError("sweep selects a model on validation rows, and there are none: raise validation")
    should_refit = False
    final_split = split_masks[0]
    if validation_mask.any():
        should_refit = len(split_masks) > 1 if options.refit is None else options.refit
        final_split = cross_validation.get_final_split(problem, split_masks, should_refit)
    auto_axes = [axis for axis in grid.GRID_OFFSETS if is_sweep and getattr(options, axis) is None]
    groups = preprocess_splits(problem, [*split_masks, final_split] if should_refit else split_masks, callbacks)
    rule = problem.create_selection_rule(validation_mask)

    with enter_fit_context():
        folds = [(group.problem, fold) for group in groups for fold in group.problem.prepare_folds(group.split_masks)]
        final_problem, final_fold = folds[-1]
        create_runner = functools.partial(TrialRunner, options, _create_initial_params(final_problem, final_fold, init))
        param_grid = _create_initial_grid(*folds[0], options, auto_axes)
        settings = _list_settings(param_grid)
        runner: Runner
        if should_refit:
            runner = CrossValidationRunner(create_runner, folds[:-1], rule, callbacks)
        else:
            runner = create_runner(*folds[0], callbacks, len(settings))
        runner.run_trials(settings)
        _expand_grid(runner, param_grid, auto_axes)
        trials = runner.trials
        histories = runner.histories
        best_index = _require_best_trial(runner)
        best_trial = trials[best_index]
        if isinstance(runner, CrossValidationRunner):
            assert best_trial.eta is not None
            runner = create_runner(final_problem, final_fold, ScopedCallbacks(callbacks, "refit"), 1)
            runner.run_trials([(best_trial.eta, best_trial.lam)])
        final_index = _require_best_trial(runner)
        rescaled_objective = runner.find_min_rescaled_objective(final_index)

    final_trial = copy_validation_metrics(runner.trials[final_index], best_trial)
    warnings = [
        *problem.data.omissions,
        *diagnostics.check_unused_options(problem, split_masks),
        *diagnostics.check_grid_edges(trials, rule),
        *diagnostics.check_descent_convergence(runner.histories[final_index], rescaled_objective),
        *diagnostics.check_majority_baseline(problem, final_trial, rule, validation_mask),
    ]
    resolved: JsonObject = {
        **param_grid,
        "steps": runner.batch_plan.step_count,
        "batch_size": runner.batch_plan.batch_size,
        "devices": runner.engine.devices.count,
        **cross_validation.describe_splits(problem, split_masks),
    }
    model = final_problem.create_model(final_fold, *runner.params_by_trial[final_index])
    return Result(model, final_trial, trials, histories, best_index, warnings, resolved, final_split.training == 0)


def _run_from_arguments(
    x: object,
    y: object,
    is_sweep: bool,
    sample_weight: object = None,
    init: Iterable[object] | None = None,
    held_out: object = None,
    **keywords: object,
) -> Result:
    data, options = parse_fit_arguments(DescentOptions, x, y, keywords)
    problem = build_problem(data, options, sample_weight, held_out)
    return run_descent(problem, options, Callbacks(), is_sweep, init)


def train(x: object, y: object = None, **options: Any) -> Result:
    """Fits one model by gradient descent.

    Args:
      x: Features, shape [rows, features], or a `Dataset`.
      y: Labels, shape [rows]. Optional if `x` is a labeled `Dataset`.
      **options: The fields of `DescentOptions`, which have the names of the flags, and:
        sample_weight, groups: One value per row.
        init: Initial weights [classes, features] and bias, on the scaled features. Zeros by default.
        held_out, validation, folds: A custom split, as for `solve`.
        optimizer: A name, a function from a learning rate to an optax optimizer, such as `optax.adamw`,
          or an `optax.GradientTransformation`, whose updates are multiplied by eta.

    Returns:
      The model, with its metrics, training curve and warnings.

    Raises:
      InputError: If an argument is invalid.
      NoResultError: If the training diverged.
    """
    return _run_from_arguments(x, y, False, **options)


def sweep(x: object, y: object = None, **options: Any) -> Result:
    """Runs a grid search over eta and lam, and selects the best model on the validation rows.

    All trials train on the same batches. The arguments are those of `train`, but `eta` and `lam` may be sequences.
    """
    return _run_from_arguments(x, y, True, **options)
