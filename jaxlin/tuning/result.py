"""The results of `train`, `sweep` and `solve`, and the aggregation of trials over cross-validation folds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.model.classifier import Model

STATUSES_BY_SEVERITY = ("converged", "finished", "rough", "unconverged", "diverged")


class Trial(NamedTuple):
    """The metrics of one hyperparameter setting: a row of trials.csv. A field that does not apply is None."""

    eta: float | None
    lam: float
    status: str
    objective: float | None
    gap: float | None
    passes: float
    train_accuracy: float | None = None
    validation_accuracy: float | None = None
    validation_balanced_accuracy: float | None = None
    validation_log_loss: float | None = None
    validation_loss: float | None = None  # The training loss function on the validation rows, without the penalty.
    validation_spread: float | None = None  # The standard deviation of the criterion over folds.

    def get_validation_score(self, criterion: str) -> float:
        """Returns the validation metric `criterion`, signed so that higher is better."""
        value = getattr(self, f"validation_{criterion}")
        if self.status == "diverged" or value is None:
            return -np.inf
        return -value if criterion == "log_loss" else value


def aggregate_fold_trials(trials: Sequence[Trial], criterion: str) -> Trial:
    """Combines the cross-validation results of one hyperparameter setting.

    Args:
      trials: One trial per fold.
      criterion: The metric whose standard deviation becomes `validation_spread`.

    Returns:
      A trial with the mean metrics and objective, the worst status and gap, and the total pass count.
    """
    first = trials[0]
    pass_count = sum(trial.passes for trial in trials)
    status = max((trial.status for trial in trials), key=STATUSES_BY_SEVERITY.index)
    if status == "diverged":
        return Trial(first.eta, first.lam, status, None, None, pass_count)
    columns = dict(zip(Trial._fields, zip(*trials, strict=True), strict=True))
    metrics: dict[str, float | None] = {
        name: round(sum(values) / len(trials), 7)
        for name, values in columns.items()
        if name.startswith(("train", "validation")) and None not in values
    }
    metrics["validation_spread"] = float(np.std(columns[f"validation_{criterion}"])) if len(trials) > 1 else None
    mean_objective = sum(columns["objective"]) / len(trials)
    max_gap = None if first.gap is None else max(columns["gap"])
    return Trial(first.eta, first.lam, status, mean_objective, max_gap, pass_count, **metrics)


def copy_validation_metrics(destination: Trial, source: Trial) -> Trial:
    """Returns `destination` with the validation metrics of `source`."""
    return destination._replace(**{name: value for name, value in source._asdict().items() if "validation" in name})


class History(NamedTuple):
    """The training curve of one trial."""

    steps: np.ndarray  # For `solve`, pass counts.
    objectives: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """The result of `train`, `sweep` or `solve`.

    Attributes:
      model: The final model.
      best: The metrics of `model`.
      trials: One trial per hyperparameter setting.
      histories: One training curve per trial.
      chosen: The index of the selected trial in `trials`.
      warnings: The diagnostics of the fit.
      resolved: The option values that were derived from the data.
      held_out: True for the rows that `model` did not train on, shape [rows].
    """

    model: Model
    best: Trial
    trials: list[Trial]
    histories: list[History]
    chosen: int
    warnings: list[str]
    resolved: JsonObject
    held_out: np.ndarray
