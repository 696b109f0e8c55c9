"""Flags, data loading and run setup that the fitting commands and the experiments share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import jaxlin
from jaxlin.commands import jax_setup
from jaxlin.commands.flags import DATA_HELP, Flags
from jaxlin.errors import InputError
from jaxlin.options import Options, ReadOptions

if TYPE_CHECKING:
    import numpy as np

    from jaxlin.array_types import JsonObject
    from jaxlin.data.dataset import Dataset
    from jaxlin.tuning.callbacks import Callbacks
    from jaxlin.tuning.problem import Problem
    from jaxlin.tuning.result import Result


def define_flags(flags: Flags, options_class: type[Options]) -> None:
    flags.add_flag("data", "digits", str, DATA_HELP)
    flags.add_repeated_flag(
        "test_data", "A test set, evaluated once after model selection; by default the data's test split."
    )
    flags.add_repeated_flag("test_labels", "A file of labels for each --test_data, if those have none.")
    flags.add_flag(
        "validation_data", None, str, "The validation set for model selection; by default the data's own, if any."
    )
    flags.add_flag("validation_labels", None, str, "A file of labels for --validation_data, if it has none.")
    flags.add_flag("workdir", None, str, "The run directory; by default a new one under runs/.")
    flags.add_flag("overwrite", False, bool, "Replace the run in --workdir instead of resuming it.")
    flags.add_flag("plots", True, bool, "Write the plots.")
    flags.add_options(options_class)
    flags.add_options(ReadOptions)
    jax_setup.define_flags(flags)


def start_jax(flags: Flags) -> None:
    is_descent = "method" in flags
    jax_setup.configure_jax(is_descent, flags.devices, flags.coordinator, flags.processes, flags.process_id)


def read_data(flags: Flags) -> Dataset:
    """Loads the data that the flags name, and then starts JAX."""
    if flags.validation_data and (flags.folds or flags.validation is not None):
        raise InputError("give only one of --validation_data, --validation and --folds")
    held_out_sources = (flags.test_data, flags.test_labels, flags.validation_data, flags.validation_labels)
    data = jaxlin.load_data(flags.data, *held_out_sources, **flags.get_option_values(ReadOptions))
    start_jax(flags)
    return data


def run_fit[FitOptions: Options](
    flags: Flags,
    command: str,
    options: FitOptions,
    data: Dataset,
    search: Callable[[Problem, FitOptions, Callbacks], Result],
    directory: Path | None = None,
    held_out: np.ndarray | None = None,
    init: tuple[np.ndarray, np.ndarray] | None = None,
) -> Path | None:
    """Runs or resumes a hyperparameter search in a run directory, and prints its result.

    Args:
      flags: The parsed flags.
      command: train, sweep or solve.
      options: The validated options of `command`.
      data: The dataset.
      search: Fits the trials and selects the best.
      directory: The run directory, which overrides --workdir.
      held_out: Boolean mask of the validation rows, shape [rows].
      init: The initial weights and bias that `search` uses. Here they are only hashed into the run's identity.

    Returns:
      The run directory on process 0, and None on the other processes.
    """
    from jaxlin.commands import report, workdir
    from jaxlin.runs import result_writer, run_files
    from jaxlin.runs.identity import describe_options, hash_arrays
    from jaxlin.tuning.problem_setup import build_problem

    problem = build_problem(data, options, held_out=held_out)
    result_writer.check_test_rows(problem, requires_known_label=bool(flags.test_data))

    def compute_result(callbacks: Callbacks) -> Result:
        return search(problem, options, callbacks)

    def write_result(directory: Path, result: Result) -> tuple[JsonObject, JsonObject]:
        resolved = result.resolved | {"scale": problem.scale, "select": options.criterion, "features": options.features}
        model = result.model
        sizes = {"rows": data.rows, "features": model.weights.shape[1] if model.features else model.layout.features}
        return resolved, result_writer.write_result(directory, problem, result) | sizes

    def print_summary(directory: Path, summary: JsonObject) -> None:
        report.print_run(directory, summary, run_files.read_trials(directory))

    class_count, feature_count = problem.shape
    notes = [f"{data.rows:,} rows, {feature_count:,} features, {class_count} classes", *problem.data.notes]
    if validation_row_count := len(problem.labels) - data.rows:
        notes.append(f"{validation_row_count:,} validation rows choose the winner")
    settings = describe_options(problem) | {
        "held_out": None if held_out is None else hash_arrays([held_out]),
        "init": None if init is None else hash_arrays(init),
    }
    job_data = dataclasses.replace(data, layers=None)
    job = workdir.Job(command, settings, job_data, problem, notes, compute_result, write_result, print_summary)
    return workdir.run_job(flags, job, directory)
