"""The style and the figure layout that all plots share."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.ticker
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from jaxlin.runs.manifest import open_tracked

ACCENT_COLOR = "#c2410c"
MUTED_COLOR = "#94a3b8"
ROTATED_LABEL_STYLE: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
RC_PARAMS: dict[Any, object] = {
    "font.size": 12,
    "axes.titlesize": 14,
    "axes.titlepad": 12,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # Labels are user input, so $x^$ must not be parsed as mathtext.
    "text.usetex": False,
}


def truncate_end(text: str, max_length: int = 18) -> str:
    text = " ".join(text.split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def truncate_middle(text: str, max_length: int) -> str:
    """Keeps the suffix, because names such as encoder.layers.11.output differ near their end."""
    text = " ".join(text.split())
    suffix_length = 2 * max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - suffix_length - 1]}…{text[-suffix_length:]}"


def estimate_label_width(labels: list[str]) -> float:
    """Returns the approximate width of the longest label, in inches."""
    return 0.105 * max(map(len, labels))


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Makes the axis "x" or "y" logarithmic. Ticks are plain numbers, because the default labels need mathtext."""
    axis = getattr(axes, f"{axis_name}axis")
    getattr(axes, f"set_{axis_name}scale")("log")
    low, high = getattr(axes, f"get_{axis_name}lim")()
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    if high < 4 * low:
        axis.set_major_locator(matplotlib.ticker.AutoLocator())
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(matplotlib.ticker.NullLocator())


def get_sequential_colors(count: int) -> list[ColorType]:
    """Returns `count` colors, from light to dark."""
    return [ACCENT_COLOR] if count == 1 else list(matplotlib.colormaps["viridis"](np.linspace(0.88, 0, count)))


def select_evenly_spaced[Item: Hashable](
    items: list[Item], max_count: int, required_item: Item | None = None
) -> list[Item]:
    """Returns up to `max_count` evenly spaced items, from the first to the last, plus `required_item`."""
    positions = np.linspace(0, len(items) - 1, min(max_count, len(items)))
    selected = {items[round(position)] for position in positions}
    return [item for item in items if item in selected or item == required_item]


@contextlib.contextmanager
def create_subplots(
    path: Path, titles: list[str], size: tuple[float, float], margins: tuple[float, float, float], dpi: int = 120
) -> Iterator[list[Axes]]:
    """Yields one row of axes, and saves the figure on exit.

    Args:
      path: The PNG file to write.
      titles: One title for each subplot.
      size: Each subplot's width and height, in inches.
      margins: Each subplot's left, bottom and right margins, in inches. They are explicit, because a layout engine
        would render the figure twice.
      dpi: Pixels per inch.
    """
    axes_width, axes_height = size
    left, bottom, right = margins
    title_overhang = max(0, 0.115 * max(map(len, titles)) - axes_width) / 2
    left = max(left, title_overhang)
    right = max(right, title_overhang)
    subplot_width = left + axes_width + right
    width = subplot_width * len(titles)
    height = bottom + axes_height + 0.6
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), dpi=dpi)
        bottom_and_size = (bottom / height, axes_width / width, axes_height / height)
        yield [
            figure.add_axes(((left + index * subplot_width) / width, *bottom_and_size), title=title)
            for index, title in enumerate(titles)
        ]
        with open_tracked(path) as file:
            figure.savefig(file, format="png", pil_kwargs={"compress_level": 2})


@contextlib.contextmanager
def create_plot(
    path: Path,
    title: str,
    size: tuple[float, float] = (7.0, 4.2),
    margins: tuple[float, float, float] = (1.1, 0.75, 0.35),
    dpi: int = 120,
) -> Iterator[Axes]:
    """`create_subplots` with a single subplot."""
    with create_subplots(path, [title], size, margins, dpi) as (axes,):
        yield axes
