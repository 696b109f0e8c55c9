"""Formats benchmark results as Markdown tables."""

from collections.abc import Iterable

import numpy as np
from harness import Timing

type Row = list[object]
COMPARISON_HEADER = "peer | its first run | warm | jaxlin's first run | second | warm | speed-up, first | second | warm"


def _format_cell(value: object) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-") if isinstance(value, float) else str(value)


def print_table(title: str, header: str, rows: Iterable[Row]) -> None:
    """Prints each row as soon as `rows` yields it."""
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)


def format_speedup(baseline_s: float, jaxlin_s: float) -> str:
    speedup = baseline_s / jaxlin_s
    return f"**{speedup:.1f}x**" if speedup >= 0.95 else f"{speedup:.2f}x"


def format_comparison(baseline_name: str, baseline: Timing, timing: Timing) -> Row:
    """Returns the cells for COMPARISON_HEADER. `timing` is jaxlin's."""
    baseline_times = [baseline.first_s, baseline.second_s, baseline.warm_s]
    jaxlin_times = [timing.first_s, timing.second_s, timing.warm_s]
    speedups = map(format_speedup, baseline_times, jaxlin_times)
    return [baseline_name, baseline.first_s, baseline.warm_s, *jaxlin_times, *speedups]
