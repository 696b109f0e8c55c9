"""The `jaxlin solve` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from jaxlin.commands import fitting
from jaxlin.commands.flags import Flags
from jaxlin.options import SolveOptions

if TYPE_CHECKING:
    import numpy as np

    from jaxlin.data.dataset import Dataset


def define_flags(flags: Flags) -> None:
    fitting.define_flags(flags, SolveOptions)


def run_solver(
    flags: Flags,
    options: SolveOptions,
    data: Dataset,
    directory: Path | None = None,
    held_out: np.ndarray | None = None,
) -> Path | None:
    """Calls `fitting.run_fit` with the solver's search over lam."""
    from jaxlin.tuning.solver import search

    return fitting.run_fit(flags, "solve", options, data, search.solve_problem, directory, held_out)


def run_command(flags: Flags) -> None:
    run_solver(flags, flags.create_options(SolveOptions), fitting.read_data(flags))
