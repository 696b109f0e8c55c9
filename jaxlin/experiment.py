"""The API for experiment scripts: a command's flags, runs in separate directories, and plots."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.commands import fitting, solve, train, watchdog
from jaxlin.commands.flags import Flags
from jaxlin.commands.main import execute_command, run_until_pipe_closes
from jaxlin.data.dataset import Dataset, create_dataset
from jaxlin.data.loading.raw_inputs import read_inputs, read_texts
from jaxlin.errors import InputError
from jaxlin.files import atomic
from jaxlin.options import DescentOptions, Options, SolveOptions
from jaxlin.runs import run_files
from jaxlin.runs.directory_lock import generate_run_path
from jaxlin.tuning.result import Trial

__all__ = ["Experiment", "Run", "atomic", "main", "read_inputs", "read_texts"]

OPTION_CLASSES: dict[str, type[Options]] = {"train": DescentOptions, "sweep": DescentOptions, "solve": SolveOptions}


class Run(NamedTuple):
    """The contents of a run's summary.json and trials.csv."""

    summary: JsonObject
    trials: list[Trial]


@dataclasses.dataclass(frozen=True)
class Experiment:
    _command: str
    _flags: Flags
    workdir: Path

    @property
    def options(self) -> dict[str, Any]:
        """The values of the flags that are also keywords of the command's function."""
        return self._flags.get_option_values(OPTION_CLASSES[self._command])

    @functools.cached_property
    def data(self) -> Dataset:
        return fitting.read_data(self._flags)

    def run(
        self,
        name: str = "",
        rows: tuple | None = None,
        init: tuple[np.ndarray, np.ndarray] | None = None,
        held_out: np.ndarray | None = None,
        **changes: object,
    ) -> Run:
        """Runs or resumes the command in `workdir / name`.

        Args:
          name: The run's subdirectory.
          rows: A pair (x, y) that replaces --data.
          init: Initial weights [classes, features] and bias [classes], for train and sweep.
          held_out: Boolean mask of the validation rows, shape [rows].
          **changes: Options that override the flags.

        Returns:
          The run's summary and trials. With several hosts, both are empty except on process 0.
        """
        options = OPTION_CLASSES[self._command].from_keywords(self.options | changes)
        directory = self.workdir / name
        data = self.data if rows is None else create_dataset(*rows)
        fitting.start_jax(self._flags)
        if isinstance(options, DescentOptions):
            output_directory = train.run_descent(self._flags, self._command, options, data, directory, init, held_out)
        elif init is None:
            assert isinstance(options, SolveOptions)
            output_directory = solve.run_solver(self._flags, options, data, directory, held_out)
        else:
            raise InputError("init is for train and sweep, not solve")
        if output_directory is None:
            return Run({}, [])
        return Run(run_files.read_json(directory / "summary.json"), run_files.read_trials(directory))

    def draw_curves(
        self,
        file: str,
        title: str,
        curves: Mapping[str, tuple],
        labels: tuple[str, str],
        log: str = "",
        style: str = "-",
    ) -> None:
        """Plots named curves on one pair of axes.

        Args:
          file: The PNG file's name in `workdir`.
          title: The plot's title.
          curves: Maps each legend label to a pair (x, y).
          labels: The labels of the x and y axes.
          log: The logarithmic axes: "", "x", "y" or "xy".
          style: A Matplotlib format string.
        """
        from jaxlin.runs.plots import experiment_plots

        experiment_plots.plot_curves(self.workdir / file, title, dict(curves), *labels, log, style)

    def draw_points(
        self, file: str, title: str, series: Iterable[dict[str, tuple[float, float]]], labels: tuple[str, str]
    ) -> None:
        """Plots a line through each series of named points (x, y), on a logarithmic x axis."""
        from jaxlin.runs.plots import experiment_plots

        experiment_plots.plot_named_points(self.workdir / file, title, series, *labels)


def main(body: Callable[[Experiment], object], command: str, **presets: object) -> NoReturn:
    """Parses the command line, calls `body`, and exits the process.

    Args:
      body: The experiment. Its module's docstring is the usage text.
      command: train, sweep or solve, whose flags the script accepts.
      **presets: Values that replace the flags' defaults.
    """
    watchdog.start_watchdog()
    script = Path(sys.argv[0])
    options_class = OPTION_CLASSES[command]

    def define_flags(flags: Flags) -> None:
        fitting.define_flags(flags, options_class)
        for name, value in presets.items():
            flags.set_default(name, value)

    def run_experiment(flags: Flags) -> None:
        flags.create_options(options_class)  # Rejects invalid flags before any data is read.
        flags["workdir"].value = flags.workdir or str(generate_run_path(script.stem))
        body(Experiment(command, flags, Path(flags.workdir)))

    usage = f"usage: python {script} [flags]\n\n{sys.modules[body.__module__].__doc__ or ''}"
    exit_code = run_until_pipe_closes(lambda: execute_command(usage, define_flags, run_experiment, sys.argv[1:]))
    watchdog.exit_process(exit_code)
