"""The search over lam: a warm-started regularization path with a data-dependent stopping rule.

The penalty suppresses a direction of the features until lam is below the loss's curvature along it. So neither a
plateau nor a decline of the validation score shows that smaller lams are useless. Once the certified path stops
improving, cheap pilot fits continue down until the training loss can fall no further. If one of them has a clearly
better validation score, the certified path resumes.

References:
  Friedman, Hastie and Tibshirani, Regularization paths for generalized linear models via coordinate descent, 2010.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxlin.tuning import log_grid
from jaxlin.tuning.model_selection import (
    SCORE_TOLERANCE,
    SelectionRule,
    find_grid_edges,
    find_tied_trials,
    select_best_trial,
)
from jaxlin.tuning.result import Trial
from jaxlin.tuning.solver.pilot import Pilot

DECADE = 2  # In indices of the log grid.
START_OFFSET = 1 * DECADE  # Above the natural lam.
MAX_OFFSET = 6 * DECADE
PILOT_LAM_RATIO = 100  # Between consecutive pilot fits. A peak of the validation score is wider than this.
UNEXPLORED_FRACTION = 1 / 3  # Pilot fits stop once at most this fraction of the possible loss decrease remains.
LOSS_TOLERANCE = 0.05  # Relative. Closer losses count as equal.
PILOT_TARGET_RATIO = 0.1  # Of the last certified objective.
FITTED_OBJECTIVE_RATIO = 0.2  # Of the objective at the largest lam.
FITTED_ERROR_RATE = 1e-3  # Allows for duplicate rows with different labels.


class LamRequest(NamedTuple):
    lam: float
    pilot: Pilot | None = None  # None for a certified fit.


@dataclasses.dataclass
class LamSearch:
    """Proposes one lam at a time, and records the validation result of each.

    Attributes:
      rule: The selection rule.
      natural_lam: The scale of the default grid.
      min_lam: A lam that suppresses no direction of the features.
      custom_lams: The custom grid, which replaces the default search.
      trials: The certified fits, in the order of their requests.
      pilots: The pilot fits. Their objective is the training loss, without the penalty.
    """

    rule: SelectionRule
    natural_lam: float
    min_lam: float
    custom_lams: Sequence[float] | None = None
    trials: list[Trial] = dataclasses.field(default_factory=list)
    pilots: list[Trial] = dataclasses.field(default_factory=list)

    def propose_lam(self) -> LamRequest | None:
        """Returns None at the end of the search."""
        if self.custom_lams:
            remaining_lams = sorted(self.custom_lams, reverse=True)[len(self.trials) :]
            return LamRequest(remaining_lams[0]) if remaining_lams else None
        center_index = DECADE * round(log_grid.get_grid_index(self.natural_lam) / DECADE)
        if not self.trials:
            return LamRequest(log_grid.get_grid_value(center_index + START_OFFSET))
        if select_best_trial(self.trials, self.rule) is None:
            return None
        trials_by_index = {log_grid.get_grid_index(trial.lam): trial for trial in self.trials}
        decades = [trials_by_index[index] for index in sorted(trials_by_index, reverse=True) if index % DECADE == 0]
        if self._should_descend(decades):
            return LamRequest(log_grid.get_grid_value(min(trials_by_index) - DECADE))
        if "larger" in find_grid_edges(decades, "lam", self.rule) and max(trials_by_index) < center_index + MAX_OFFSET:
            return LamRequest(log_grid.get_grid_value(max(trials_by_index) + DECADE))
        best_index = log_grid.get_grid_index(decades[select_best_trial(decades, self.rule) or 0].lam)
        for index in (best_index + 1, best_index - 1):
            if min(trials_by_index) < index < max(trials_by_index) and index not in trials_by_index:
                return LamRequest(log_grid.get_grid_value(index))
        return self._propose_pilot(decades)

    def record_trial(self, request: LamRequest, trial: Trial) -> None:
        (self.pilots if request.pilot else self.trials).append(trial)

    def _should_descend(self, decades: list[Trial]) -> bool:
        """Whether the next smaller decade gets a certified fit. `decades` is in descending order of lam."""
        *earlier, last = decades
        if last.status == "diverged" or last.lam <= self.min_lam:
            return False
        if not earlier or _is_last_best(decades, self.rule):
            return True
        if _is_interpolating(last, decades[0]):
            return False
        if _get_validation_loss(last) < min(map(_get_validation_loss, earlier)) - self.rule.loss_tolerance:
            return True
        return any(
            pilot.lam < last.lam and _has_lower_objective(pilot, last) and _is_clearly_better(pilot, decades, self.rule)
            for pilot in self.pilots
        )

    def _propose_pilot(self, decades: list[Trial]) -> LamRequest | None:
        """The first pilot fit, at `min_lam`, bounds the training loss. Later ones descend toward `min_lam`."""
        if not decades[-1].objective or _is_interpolating(decades[-1], decades[0]):
            return None
        target_objective = PILOT_TARGET_RATIO * _get_objective(decades[-1])
        if not self.pilots:
            return LamRequest(self.min_lam, Pilot(target_objective, is_bound=True))
        bound_trial, *pilots = self.pilots
        last = min(decades + pilots, key=lambda trial: trial.lam)
        remaining_decrease = _get_objective(last) - _get_objective(bound_trial)
        possible_decrease = _get_objective(decades[-1]) - _get_objective(bound_trial)
        should_continue = (
            last.status != "diverged"
            and not _is_interpolating(last, decades[0])
            and last.lam > PILOT_LAM_RATIO * self.min_lam
            and _has_lower_objective(bound_trial, last, LOSS_TOLERANCE)
            and remaining_decrease > UNEXPLORED_FRACTION * possible_decrease
        )
        if not should_continue:
            return None
        return LamRequest(last.lam / PILOT_LAM_RATIO, Pilot(target_objective, is_bound=False))


def _get_objective(trial: Trial) -> float:
    return trial.objective or 0


def _get_validation_loss(trial: Trial) -> float:
    return trial.validation_loss or 0


def _has_lower_objective(trial: Trial, other: Trial, tolerance: float = 0) -> bool:
    return _get_objective(trial) < (1 - tolerance) * _get_objective(other)


def _is_last_best(trials: list[Trial], rule: SelectionRule) -> bool:
    *earlier, last = trials
    best_score = max(trial.get_validation_score(rule.criterion) for trial in earlier)
    return (
        find_tied_trials(trials, rule) == [len(earlier)]
        or last.get_validation_score(rule.criterion) > best_score + SCORE_TOLERANCE
    )


def _is_interpolating(trial: Trial, first: Trial) -> bool:
    """Whether the training loss is near zero, so that a smaller lam only rescales the weights."""
    is_small = _get_objective(trial) < FITTED_OBJECTIVE_RATIO * _get_objective(first)
    return is_small and (trial.train_accuracy or 0) >= 1 - FITTED_ERROR_RATE


def _is_clearly_better(pilot: Trial, trials: list[Trial], rule: SelectionRule) -> bool:
    """Whether `pilot` exceeds the best score of `trials` by one standard error, or has a lower validation loss."""
    if pilot.status == "diverged":
        return False
    if _get_validation_loss(pilot) < (1 - LOSS_TOLERANCE) * min(map(_get_validation_loss, trials)):
        return True
    best_score = max(trial.get_validation_score(rule.criterion) for trial in trials)
    noise = rule.loss_tolerance if rule.criterion == "log_loss" else rule.compute_standard_error(best_score)
    return pilot.get_validation_score(rule.criterion) > best_score + noise + SCORE_TOLERANCE
