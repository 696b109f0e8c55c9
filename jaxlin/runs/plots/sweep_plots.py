"""Plots of the effect of eta and lam: loss curves and heatmaps."""

from pathlib import Path

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from jaxlin.runs.plots.plot_style import (
    ACCENT_COLOR,
    create_subplots,
    get_sequential_colors,
    select_evenly_spaced,
    set_log_scale,
)
from jaxlin.tuning.result import History, Trial

MAX_CURVES = 9
MAX_POINTS = 40
MAX_ANNOTATED_GRID_SIZE = 16


def _smooth_history(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Averages over windows of increasing length, because mini-batch noise would hide the other curves."""
    points = np.column_stack(history)
    starts = np.unique((np.linspace(0, 1, MAX_POINTS) ** 2 * (len(points) - 1)).astype(int))
    starts = np.union1d(starts, range(min(2, len(points))))  # The first point is not averaged, like the last.
    steps, objectives = np.add.reduceat(points, starts).T / np.diff(starts, append=len(points))
    return steps, objectives


def _draw_curves(axes: Axes, trials: list[Trial], histories: list[History], best_index: int, varied_name: str) -> None:
    """Draws the trials that differ from the best trial only in `varied_name`, which is "eta" or "lam"."""
    best_trial = trials[best_index]
    fixed_name = "lam" if varied_name == "eta" else "eta"
    fixed_value = getattr(best_trial, fixed_name)
    indices = [index for index, trial in enumerate(trials) if getattr(trial, fixed_name) == fixed_value]
    indices.sort(key=lambda index: getattr(trials[index], varied_name))
    indices = select_evenly_spaced(indices, MAX_CURVES, required_item=best_index)
    for index, color in zip(indices, get_sequential_colors(len(indices)), strict=True):
        has_diverged = trials[index].status == "diverged"
        suffix = ": chosen" if index == best_index else ": diverged" * has_diverged
        label = f"{varied_name} {getattr(trials[index], varied_name):g}{suffix}"
        style: dict = (
            {"color": ACCENT_COLOR, "linewidth": 2.2, "zorder": 3} if index == best_index else {"color": color}
        )
        with np.errstate(all="ignore"):
            axes.plot(*_smooth_history(histories[index]), ":" if has_diverged else "-", label=label, **style)
    objectives = np.concatenate(
        [_smooth_history(histories[index])[1] for index in indices if trials[index].status != "diverged"]
    )
    objectives = objectives[np.isfinite(objectives) & (objectives > 0)]
    if len(objectives):
        max_objective = min(objectives.max(), 10 * histories[best_index].objectives.max())
        axes.set_ylim(objectives.min() / 1.1, max_objective * 1.2)
        set_log_scale(axes, "y")
    axes.set(xlabel="passes over the data" if best_trial.eta is None else "step", ylabel="objective")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=11, handlelength=1.2)


def plot_loss_curves(path: Path, trials: list[Trial], histories: list[History], best_index: int) -> None:
    """Plots the objective during training, with a subplot for each hyperparameter that varies."""
    best_trial = trials[best_index]
    varied_names = [name for name in ("eta", "lam") if len({getattr(trial, name) for trial in trials}) > 1]
    all_titles = {
        "eta": f"eta sets how fast it falls (lam {best_trial.lam:g})",
        "lam": "lam sets where it ends" + ("" if best_trial.eta is None else f" (eta {best_trial.eta:g})"),
    }
    titles = {name: all_titles[name] for name in varied_names} or {"lam": "The objective during training"}
    with create_subplots(path, list(titles.values()), (4.8, 4.0), (1.1, 0.75, 2.3)) as subplots:
        for axes, varied_name in zip(subplots, titles, strict=True):
            _draw_curves(axes, trials, histories, best_index, varied_name)


def _create_color_norm(values: np.ndarray) -> colors.Normalize:
    """Averages a linear and a rank normalization, so that both close top scores and low scores differ in color."""
    levels = np.unique(values[np.isfinite(values)])
    if len(levels) < 2:
        return colors.Normalize(levels[0] - 0.01, levels[0] + 0.01)
    normalized = (np.linspace(0, 1, len(levels)) + (levels - levels[0]) / np.ptp(levels)) / 2
    forward_and_inverse = (
        lambda value: np.interp(value, levels, normalized),
        lambda value: np.interp(value, normalized, levels),
    )
    return colors.FuncNorm(forward_and_inverse, levels[0], levels[-1])


def _draw_heatmap(axes: Axes, grid: np.ndarray, norm: colors.Normalize, is_higher_better: bool) -> None:
    axes.set_facecolor("#e5e7eb")
    mesh = axes.pcolormesh(np.ma.masked_invalid(grid), cmap="viridis" if is_higher_better else "viridis_r", norm=norm)
    if max(grid.shape) <= MAX_ANNOTATED_GRID_SIZE:
        for (row, column), value in np.ndenumerate(grid):
            is_dark = np.isfinite(value) and (norm(value) < 0.55 if is_higher_better else norm(value) > 0.45)
            text = "diverged" if np.isnan(value) else f"{value:.3f}"
            font_size = 9 if np.isnan(value) else 10
            color = "white" if is_dark else "black"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=font_size, color=color)
    fraction_per_inch = 1 / (axes.bbox.width / axes.figure.dpi)
    colorbar_axes = axes.inset_axes((1 + 0.12 * fraction_per_inch, 0, 0.16 * fraction_per_inch, 1))
    colorbar = axes.figure.colorbar(mesh, colorbar_axes, format="{x:.3f}")
    colorbar.set_ticks(np.asarray(norm.inverse(np.linspace(0, 1, 5))).tolist())
    colorbar.ax.tick_params(labelsize=10)
    colorbar.minorticks_off()


def plot_heatmaps(path: Path, trials: list[Trial], best_index: int, criterion: str) -> None:
    """Plots the validation metric and the training accuracy over the grid of eta and lam.

    If both are accuracies, they share a color scale, so that overfitting is visible.
    """
    etas = sorted({trial.eta or 0 for trial in trials})
    lams = sorted({trial.lam for trial in trials})
    cell_indices = [(etas.index(trial.eta or 0), lams.index(trial.lam)) for trial in trials]
    best_row, best_column = cell_indices[best_index]
    grids = np.full((2, len(etas), len(lams)), np.nan)
    for grid, field in zip(grids, (f"validation_{criterion}", "train_accuracy"), strict=True):
        grid[tuple(np.transpose(cell_indices))] = np.array([getattr(trial, field) for trial in trials], float)
    titles = [f"Validation {criterion.replace('_', ' ')}", "Training accuracy"]
    size = (min(11, max(3, 0.72 * len(lams))), min(9, max(1.5, 0.55 * len(etas))))
    with create_subplots(path, titles, size, (1.2, 0.75, 1.0)) as subplots:
        for axes, grid, title in zip(subplots, grids, titles, strict=True):
            norm = _create_color_norm(grids if criterion == "accuracy" else grid)
            _draw_heatmap(axes, grid, norm, is_higher_better="loss" not in title)
            axes.add_patch(
                Rectangle((best_column, best_row), 1, 1, fill=False, color=ACCENT_COLOR, linewidth=3, clip_on=False)
            )
            for axis, values in ((axes.xaxis, lams), (axes.yaxis, etas)):
                ticks = np.arange(0, len(values), len(values) // (MAX_ANNOTATED_GRID_SIZE + 1) + 1)
                axis.set_ticks(ticks + 0.5, [f"{float(f'{values[tick]:.3g}'):g}" for tick in ticks], size=10)
            axes.set(xlabel="lam (L2 strength)", ylabel="eta (step size)")
