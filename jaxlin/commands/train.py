"""The `jaxlin train` command."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlin.commands import fitting
from jaxlin.commands.flags import Flags
from jaxlin.options import DescentOptions

if TYPE_CHECKING:
    import numpy as np

    from jaxlin.data.dataset import Dataset


def define_flags(flags: Flags) -> None:
    fitting.define_flags(flags, DescentOptions)


def run_descent(
    flags: Flags,
    command: str,
    options: DescentOptions,
    data: Dataset,
    directory: Path | None = None,
    init: tuple[np.ndarray, np.ndarray] | None = None,
    held_out: np.ndarray | None = None,
) -> Path | None:
    """Calls `fitting.run_fit` with gradient descent. `command` is train or sweep."""
    from jaxlin.tuning.descent import search

    run_search = functools.partial(search.run_descent, is_sweep=command == "sweep", init=init)
    return fitting.run_fit(flags, command, options, data, run_search, directory, held_out, init)


def run_command(flags: Flags) -> None:
    run_descent(flags, "train", flags.create_options(DescentOptions), fitting.read_data(flags))
