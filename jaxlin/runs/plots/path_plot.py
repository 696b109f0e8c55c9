"""The plot of the validation metric along the regularization path."""

from pathlib import Path

import numpy as np

from jaxlin.runs.plots.plot_style import ACCENT_COLOR, MUTED_COLOR, create_plot, set_log_scale
from jaxlin.tuning.result import Trial


def _get_validation_metric(trial: Trial, criterion: str) -> float:
    value = getattr(trial, f"validation_{criterion}")
    return np.nan if value is None else value


def plot_regularization_path(path: Path, trials: list[Trial], best_index: int, criterion: str) -> None:
    best_trial = trials[best_index]
    lams = [trial.lam for trial in trials]
    scores = np.array([_get_validation_metric(trial, criterion) for trial in trials])
    metric_name = criterion.replace("_", " ")
    with create_plot(path, f"{metric_name.capitalize()} along the path") as axes:
        axes.plot(lams, scores, "o-", color=ACCENT_COLOR, label="validation")
        if best_trial.validation_spread is not None:
            std = np.array([trial.validation_spread or 0 for trial in trials])
            label = "± 1 standard deviation over folds"
            axes.fill_between(
                lams, scores - std, scores + std, color=ACCENT_COLOR, alpha=0.15, linewidth=0, label=label
            )
        if criterion == "accuracy":
            train_accuracies = [trial.train_accuracy or np.nan for trial in trials]
            axes.plot(lams, train_accuracies, "o--", color=MUTED_COLOR, label="training")
        max_score = max(trial.get_validation_score(criterion) for trial in trials)
        has_max_score = best_trial.get_validation_score(criterion) == max_score
        label = f"chosen: lam {best_trial.lam:g}" + ("" if has_max_score else ", by loss among near ties")
        axes.axvline(best_trial.lam, color="black", linestyle=":", label=label)
        set_log_scale(axes, "x")
        axes.set(xlabel="lam (L2 strength)", ylabel=metric_name)
        axes.legend(frameon=True, edgecolor="white")
