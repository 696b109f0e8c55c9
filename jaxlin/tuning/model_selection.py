"""Model selection: the best validation score, then the lowest validation loss, then the largest lam."""

import math
from typing import NamedTuple

import numpy as np

from jaxlin.tuning.result import Trial

SCORE_TOLERANCE = 2e-6  # Validation scores are float32 sums, so equal scores may differ by this much.
LOSS_TOLERANCE = 1e-3  # Mean loss per row, in units of the margin. Far below the resolution of any validation set.


class SelectionRule(NamedTuple):
    """The criterion and the tie tolerances of model selection.

    Attributes:
      criterion: "accuracy", "balanced_accuracy" or "log_loss".
      sample_size: The validation row count or, for weighted rows, the effective sample size.
      margin: The margin of the loss, which scales `LOSS_TOLERANCE`.
      is_one_standard_error_rule: Whether accuracies within one standard error of the best are tied with it.

    References:
      Breiman, Friedman, Olshen and Stone, Classification and Regression Trees, 1984.
    """

    criterion: str
    sample_size: float
    margin: float = 1.0
    is_one_standard_error_rule: bool = False

    def compute_standard_error(self, accuracy: float) -> float:
        return math.sqrt(max(accuracy * (1 - accuracy), 0) / self.sample_size)

    @property
    def loss_tolerance(self) -> float:
        return LOSS_TOLERANCE * self.margin


def _get_validation_loss(trial: Trial) -> float:
    return trial.validation_loss or 0


def _get_tiebreak_key(trial: Trial) -> tuple[float, float]:
    return trial.lam, -(trial.objective or 0)


def _find_top_scoring_trials(trials: list[Trial], rule: SelectionRule) -> list[int]:
    scores = {
        index: trial.get_validation_score(rule.criterion)
        for index, trial in enumerate(trials)
        if trial.status != "diverged"
    }
    best_score = max(scores.values(), default=-np.inf)
    has_error_margin = rule.is_one_standard_error_rule and np.isfinite(best_score)
    standard_error = rule.compute_standard_error(best_score) if has_error_margin else 0
    return [index for index, score in scores.items() if score >= best_score - standard_error - SCORE_TOLERANCE]


def find_tied_trials(trials: list[Trial], rule: SelectionRule) -> list[int]:
    """Returns the indices of the trials that tie for the best validation score and loss, without diverged trials."""
    losses = {index: _get_validation_loss(trials[index]) for index in _find_top_scoring_trials(trials, rule)}
    min_loss = min(losses.values(), default=0)
    return [index for index, loss in losses.items() if loss <= min_loss + rule.loss_tolerance]


def select_best_trial(trials: list[Trial], rule: SelectionRule) -> int | None:
    """Selects, among the tied trials, the one with the largest lam and then the lowest objective.

    Args:
      trials: One trial per hyperparameter setting, aggregated over folds.
      rule: The criterion and the tie tolerances.

    Returns:
      An index into `trials`, or None if every trial diverged.
    """
    return max(find_tied_trials(trials, rule), key=lambda index: _get_tiebreak_key(trials[index]), default=None)


def find_non_dominated_trials(trials: list[Trial], rule: SelectionRule) -> list[int]:
    """Returns the indices of the trials that `select_best_trial` can still select after more trials are appended."""

    def is_dominated_by(index: int, other_index: int) -> bool:
        trial = trials[index]
        other = trials[other_index]
        loss = _get_validation_loss(trial)
        other_loss = _get_validation_loss(other)
        loses_tiebreak = (_get_tiebreak_key(other), -other_index) > (_get_tiebreak_key(trial), -index)
        has_higher_loss = other_loss + rule.loss_tolerance < loss
        has_no_better_score = other.get_validation_score(rule.criterion) >= trial.get_validation_score(rule.criterion)
        return has_no_better_score and ((other_loss <= loss and loses_tiebreak) or has_higher_loss)

    candidates = _find_top_scoring_trials(trials, rule)
    return [index for index in candidates if not any(is_dominated_by(index, other) for other in candidates)]


def find_grid_edges(trials: list[Trial], axis: str, rule: SelectionRule) -> list[str]:
    """Finds the edges of the grid beyond which a better value may lie.

    Args:
      trials: The trials of the grid.
      axis: "eta" or "lam".
      rule: The criterion and the tie tolerances.

    Returns:
      "smaller" or "larger" if all tied trials have that extreme value of `axis`, and otherwise nothing.
    """
    values = [getattr(trial, axis) for trial in trials]
    best_values = {values[index] for index in find_tied_trials(trials, rule)}
    edges = {"smaller": min(values), "larger": max(values)}
    has_several_values = len(set(values)) > 1
    return [direction for direction, edge in edges.items() if best_values == {edge} and has_several_values and edge > 0]
