"""Plots of probe accuracy by layer and by shot count."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from jaxlin.array_types import JsonObject
from jaxlin.runs.plots.plot_style import (
    ROTATED_LABEL_STYLE,
    create_plot,
    estimate_label_width,
    get_sequential_colors,
    select_evenly_spaced,
    set_log_scale,
    truncate_middle,
)

MAX_CURVES = 8
MAX_TICKS = 16
MAX_LEGEND_LAYERS = 100
LEGEND_ROWS = 17
LEGEND_INCHES = 2.3
AXES_SIZE = (6.4, 4.0)
CONTROL_COLOR = "#64748b"


def _draw_curve(
    axes: Axes,
    x: np.ndarray | Sequence[int],
    rows: list[JsonObject],
    color: ColorType,
    label: str,
    style: str = "o-",
    has_band: bool = True,
) -> None:
    mean, low, high = (np.array([row[name] for row in rows]) for name in ("mean", "low", "high"))
    axes.plot(x, mean, style, color=color, label=label, markersize=4, linewidth=1.6)
    if not has_band:
        return
    if len(rows) > 1:
        axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
    else:
        axes.vlines(x, low, high, color=color)


def _filter_rows(rows: list[JsonObject], is_control: bool = False, **expected: object) -> list[JsonObject]:
    expected["control"] = is_control
    return [row for row in rows if all(row[name] == value for name, value in expected.items())]


def _get_unique_values(rows: list[JsonObject], name: str) -> list:
    """Returns the distinct values of the column `name`, in order of first occurrence."""
    return list(dict.fromkeys(row[name] for row in rows))


def _format_axes(axes: Axes, chance: float, legend_column_count: int = 1) -> None:
    axes.axhline(chance, color="black", linestyle=":", linewidth=1, label="chance")
    axes.set_ylim(0, min(1.01, axes.get_ylim()[1]))
    axes.set_ylabel("test accuracy, with 95% intervals")
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)
    # By default, Matplotlib skips a label that begins with an underscore.
    axes.legend(handles=axes.lines, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=11, ncols=legend_column_count)


def _format_shots(shots: int | None) -> str:
    return "all rows" if shots is None else f"{shots} shot{'s' * (shots > 1)}"


def plot_accuracy_by_layer(path: Path, summary: list[JsonObject], chance: float) -> None:
    layers = _get_unique_values(summary, "layer")
    shot_counts = select_evenly_spaced(_get_unique_values(summary, "shots"), MAX_CURVES)
    colors = get_sequential_colors(len(shot_counts))
    layer_indices = np.arange(len(layers))
    ticks = layer_indices[:: (len(layers) - 1) // MAX_TICKS + 1]
    labels = [truncate_middle(str(layers[tick]), 32) for tick in ticks]
    is_rotated = estimate_label_width(labels) > AXES_SIZE[0] / len(ticks)
    rotated_width = estimate_label_width(labels) * is_rotated
    margins = (max(1.1, 0.65 * rotated_width), 0.75 + 0.65 * rotated_width, LEGEND_INCHES)
    with create_plot(path, "Accuracy by layer", AXES_SIZE, margins, dpi=200) as axes:
        for shots, color in reversed(list(zip(shot_counts, colors, strict=True))):
            _draw_curve(axes, layer_indices, _filter_rows(summary, shots=shots), color, _format_shots(shots))
        if control_rows := _filter_rows(summary, is_control=True, shots=shot_counts[-1]):
            _draw_curve(axes, layer_indices, control_rows, CONTROL_COLOR, "shuffled labels", "s--")
        axes.set_xticks(ticks, labels, **(ROTATED_LABEL_STYLE if is_rotated else {}))
        axes.set_xlabel("layer")
        _format_axes(axes, chance)


def plot_accuracy_by_shots(path: Path, summary: list[JsonObject], chance: float) -> None:
    """With more than MAX_LEGEND_LAYERS layers, plots only the best layer and an evenly spaced subset."""
    few_shot_rows = [row for row in summary if row["shots"]]
    shot_counts = _get_unique_values(few_shot_rows, "shots")
    best_layer = max(_filter_rows(few_shot_rows, shots=shot_counts[-1]), key=lambda row: row["mean"])["layer"]
    layers = select_evenly_spaced(_get_unique_values(few_shot_rows, "layer"), MAX_LEGEND_LAYERS, best_layer)
    names = [f"layer {layer}" if isinstance(layer, int) else truncate_middle(str(layer), 48) for layer in layers]
    legend_column_count = math.ceil((len(layers) + 4) / LEGEND_ROWS)
    legend_inches = max(LEGEND_INCHES, legend_column_count * (estimate_label_width(names) + 0.8))
    with create_plot(path, "Accuracy by shots", AXES_SIZE, (1.1, 0.75, legend_inches), dpi=200) as axes:
        for layer, name, color in zip(layers, names, get_sequential_colors(len(layers)), strict=True):
            has_band = len(layers) <= MAX_CURVES or layer == best_layer  # More bands would hide the curves.
            label = name if len(layers) > 1 else "probe"
            _draw_curve(axes, shot_counts, _filter_rows(few_shot_rows, layer=layer), color, label, "o-", has_band)
            if layer == best_layer:
                label = f"all rows,\n{name}" if len(layers) > 1 else "all rows"
                for row in _filter_rows(summary, layer=layer, shots=None):
                    axes.axhline(row["mean"], color=color, linestyle="--", linewidth=1.2, label=label)
        if control_rows := _filter_rows(few_shot_rows, is_control=True, layer=best_layer):
            _draw_curve(axes, shot_counts, control_rows, CONTROL_COLOR, "shuffled labels", "s--")
        set_log_scale(axes, "x")
        axes.set_xticks(select_evenly_spaced(shot_counts, 10))
        axes.set_xlabel("training rows of each class")
        _format_axes(axes, chance, legend_column_count)
