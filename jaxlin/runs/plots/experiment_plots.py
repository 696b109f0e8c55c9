"""The plots of `Experiment.draw_curves` and `Experiment.draw_points`."""

from collections.abc import Iterable
from pathlib import Path

from jaxlin.runs.plots.plot_style import create_plot, set_log_scale


def plot_curves(
    path: Path, title: str, curves: dict[str, tuple], xlabel: str, ylabel: str, log_axes: str = "", style: str = "-"
) -> None:
    with create_plot(path, title) as axes:
        for name, (x, y) in curves.items():
            axes.plot(x, y, style, label=name, linewidth=1.6)
        for axis_name in log_axes:
            getattr(axes, f"set_{axis_name}scale")("log")
            set_log_scale(axes, axis_name)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.legend(handles=axes.lines)  # By default, Matplotlib skips a label that begins with an underscore.


def plot_named_points(
    path: Path, title: str, series: Iterable[dict[str, tuple[float, float]]], xlabel: str, ylabel: str
) -> None:
    """Plots a line for each series on a logarithmic x axis, and annotates each point with its name and y value."""
    with create_plot(path, title) as axes:
        for points in series:
            axes.plot(*zip(*points.values(), strict=True), "o-")
            for name, point in points.items():
                axes.annotate(f"{name}\n{point[1]:.3f}", point, (6, -4), textcoords="offset points", va="top", size=10)
        axes.set_xscale("log")
        axes.margins(0.16, 0.14)
        set_log_scale(axes, "x")
        axes.set(xlabel=xlabel, ylabel=ylabel)
