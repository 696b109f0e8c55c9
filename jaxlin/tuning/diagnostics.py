"""Diagnostics of a completed fit. Each check returns a list of warnings, with remedies."""

import numpy as np

from jaxlin.tuning.model_selection import SCORE_TOLERANCE, SelectionRule, find_grid_edges
from jaxlin.tuning.problem import Problem, SplitMasks
from jaxlin.tuning.result import History, Trial

# Required improvement over the baseline. Selection among several trials inflates the best score by about 1.
MIN_STANDARD_ERRORS = 2
# Tolerated remaining decrease of the objective, relative to its final value or, if larger, to its initial value.
# The second applies to separable data, whose final objective is near zero.
FINAL_OBJECTIVE_TOLERANCE = 0.2
INITIAL_OBJECTIVE_TOLERANCE = 0.02
MAX_DECAY_RATIO = 0.9  # Per quarter of the steps. Bounds the extrapolation of a linearly decreasing curve.
MIN_EXTRAPOLATION_POINTS = 8
UNUSED_GROUPS_WARNING = "groups is not used: no split is drawn"


def check_unused_options(problem: Problem, split_masks: list[SplitMasks]) -> list[str]:
    """Warns of each option that was set but has no effect on this fit."""
    options = problem.options
    has_custom_mask = problem.custom_validation_mask is not None
    has_generated_splits = bool(split_masks) and not has_custom_mask
    conditions = {
        UNUSED_GROUPS_WARNING: problem.data.groups is not None and not has_generated_splits,
        "validation is not used: held_out gives the rows": has_custom_mask and bool(options.validation),
        f"delta is not used: {problem.loss.name} has no such margin": options.delta not in (1, problem.loss.margin),
    }
    return [warning for warning, is_applicable in conditions.items() if is_applicable]


def check_grid_edges(trials: list[Trial], rule: SelectionRule) -> list[str]:
    return [
        f"the best {axis} is on the edge of the grid: try {direction} values of {axis}"
        for axis in ("eta", "lam")
        if getattr(trials[0], axis) is not None
        for direction in find_grid_edges(trials, axis, rule)
    ]


def check_majority_baseline(
    problem: Problem, best: Trial, rule: SelectionRule, validation_mask: np.ndarray
) -> list[str]:
    """Warns if `best` is not significantly more accurate than always predicting the majority class.

    `validation_mask` marks the validation rows of all folds. Without any, the training accuracy is compared.
    """
    has_validation = best.validation_accuracy is not None
    weights = problem.weights * validation_mask if has_validation else problem.weights
    class_totals = np.bincount(problem.labels, weights)
    is_balanced = problem.options.class_weight == "balanced" or rule.criterion == "balanced_accuracy"
    if is_balanced and has_validation:
        metric_name = "validation balanced accuracy"
        score = best.validation_balanced_accuracy
        baseline = 1 / (class_totals > 0).sum()
    elif problem.options.class_weight == "none":
        metric_name = "validation accuracy" if has_validation else "training accuracy"
        score = best.validation_accuracy if has_validation else best.train_accuracy
        baseline = class_totals.max() / class_totals.sum()
    else:
        return []  # Class weights reduce the unweighted accuracy by design.
    if score is None:
        return []
    standard_error = rule.compute_standard_error(score) if has_validation else 0
    if score - MIN_STANDARD_ERRORS * standard_error > baseline + SCORE_TOLERANCE:
        return []
    conditions = {
        "class_weight=balanced, if the rarer classes matter": baseline > 1.5 / len(class_totals),
        "loss=softmax, for probabilities": not problem.loss.has_probabilities,
        "a smaller lam": bool(problem.options.lam),
        "solve": best.eta is not None,
        "more rows or other features": True,
    }
    remedies = "; ".join(remedy for remedy, is_applicable in conditions.items() if is_applicable)
    return [
        f"the model is no better than naming the commonest class: its {metric_name} is {score:.3f}, "
        f"against {baseline:.3f} for that. Try {remedies}"
    ]


def check_solver_convergence(best: Trial, trials: list[Trial], tol: float) -> list[str]:
    warnings = []
    if unconverged_lams := [f"{trial.lam:g}" for trial in trials if trial.status not in ("converged", "rough")]:
        warnings.append(f"validation fits did not reach tol at lam {', '.join(unconverged_lams)}")
    if best.status != "converged":
        warnings.append(
            f"unconverged: the gap is {best.gap:.2g} after {best.passes} passes, above tol {tol:g}. "
            "The best weights found are kept; a larger lam, tol or max_passes may help"
        )
    return warnings


def _estimate_remaining_decrease(history: History) -> float:
    """Extrapolates the decrease of the objective between quarters of the run as a geometric series."""
    if len(history.objectives) < MIN_EXTRAPOLATION_POINTS:
        return float(history.objectives[0] - history.objectives[-1])
    _, second, third, fourth = (quarter.mean() for quarter in np.array_split(history.objectives[1:-1], 4))
    previous_decrease = second - third
    last_decrease = third - fourth
    is_decreasing = previous_decrease > 0 and last_decrease > 0
    decay_ratio = min(last_decrease / previous_decrease, MAX_DECAY_RATIO) if is_decreasing else 0
    return float(last_decrease * decay_ratio / (1 - decay_ratio))


def check_descent_convergence(history: History, rescaled_objective: float) -> list[str]:
    """Warns if gradient descent ended far from the optimum.

    Args:
      history: The training curve of the final model.
      rescaled_objective: The lowest objective at multiples of the final weights: an upper bound on the optimum.
    """
    initial, final = history.objectives[[0, -1]]
    if final > initial:
        return ["the objective ended above its starting value: lower eta"]
    remaining_decrease = max(_estimate_remaining_decrease(history), final - rescaled_objective)
    if remaining_decrease <= max(FINAL_OBJECTIVE_TOLERANCE * final, INITIAL_OBJECTIVE_TOLERANCE * initial):
        return []
    return [
        f"the descent ended far from its optimum, at an objective of {final:.3g} that can still fall much further. "
        "Use solve, which needs no eta, or give more steps or another eta"
    ]
