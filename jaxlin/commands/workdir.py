"""Executes a job in its run directory: locks the directory, resumes from a checkpoint, and writes the result."""

import contextlib
import importlib.metadata
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

import jaxlin
from jaxlin.array_types import JsonObject
from jaxlin.commands import report, watchdog
from jaxlin.commands.flags import Flags
from jaxlin.data.dataset import Dataset
from jaxlin.errors import InputError, NoResultError, StoppedError
from jaxlin.runs import manifest, result_writer, run_files
from jaxlin.runs.checkpoints import Checkpoints
from jaxlin.runs.directory_lock import LockRequest, generate_run_path, lock_run_directory
from jaxlin.runs.identity import compute_fingerprint
from jaxlin.runtime.devices import broadcast_from_leader, reduce_max_over_processes
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.problem import Problem


class Job[ResultType](NamedTuple):
    command: str
    settings: JsonObject  # Everything that the result depends on, except the data.
    data: Dataset
    problem: Problem
    notes: list[str]
    compute_result: Callable[[Callbacks], ResultType]
    write_result: Callable[[Path, ResultType], tuple[JsonObject, JsonObject]]  # Returns resolved flags and summary.
    print_summary: Callable[[Path, JsonObject], None]


def _write_config(directory: Path, flags: Flags, identity: JsonObject, resolved: JsonObject) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
    settings = {name: value for name, value in identity.items() if name != "data"}
    config = {
        "format_version": run_files.FORMAT_VERSION,
        "flags": flags.serialize_values() | settings | resolved,
        "versions": {"jaxlin": jaxlin.__version__, **versions},
        "devices": [device.device_kind for device in jax.devices()],
        "processes": jax.process_count(),
        "fingerprint": identity["data"],
        "identity": identity,
    }
    run_files.write_json(directory / "config.json", config)


def _acquire_lock(exit_stack: contextlib.ExitStack, directory: Path | None, request: LockRequest) -> bool:
    """Locks `directory` on process 0. Every process returns whether the run is finished, or raises the same error."""
    error_message = ""
    is_finished = False
    if directory:
        try:
            is_finished = exit_stack.enter_context(lock_run_directory(directory, request))
        except InputError as error:
            error_message = str(error)
    fingerprint = request.identity["data"]
    leader_fingerprint = broadcast_from_leader(fingerprint.encode()).decode()
    if reduce_max_over_processes(fingerprint != leader_fingerprint):
        raise InputError("the processes of this run read different data")
    if error_message := broadcast_from_leader(error_message.encode()).decode():
        raise InputError(error_message)
    return bool(reduce_max_over_processes(is_finished))


def _format_resume_hint(flags: Flags, directory: Path | None) -> str:
    changes = ["without --overwrite"] if flags.overwrite else []
    if directory and not flags["workdir"].present:
        changes.append(f"with --workdir={flags.workdir or directory}")
    return f"to carry on, run the same command {' and '.join(changes) or 'again'}"


def _plot_if_enabled(flags: Flags, directory: Path, summary: JsonObject) -> None:
    if flags.plots:
        from jaxlin.runs.plots import run_plots

        run_plots.plot_run(directory, summary)


def _compute_with_checkpoints[ResultType](
    flags: Flags, job: Job[ResultType], directory: Path | None, identity: JsonObject
) -> ResultType:
    def initialize_directory() -> None:
        """Deferred until the first step, so that invalid input neither replaces nor creates files."""
        if directory:
            stale_names = manifest.list_output_names(directory) if flags.overwrite else ["summary.json"]
            manifest.remove_tracked_files(directory, *stale_names)
            _write_config(directory, flags, identity, {})
            watchdog.status.stop_message = f"stopped; {_format_resume_hint(flags, directory)}"
            report.log_messages("data", job.notes)
            report.log_messages("run", [f"{'carrying on' if checkpoints.is_resumed else 'working'} in {directory}"])

    checkpoint_path = directory / "checkpoint.npz" if directory else None
    checkpoints = Checkpoints(checkpoint_path, not flags.overwrite, initialize_directory, report.set_progress)
    report.set_progress("preparing the first fit")
    try:
        with checkpoints.handle_stop_signals():
            result = job.compute_result(checkpoints)
    except NoResultError as error:
        checkpoints.ensure_started()
        if directory:
            result_writer.write_failure(directory, job.problem, list(error.trials), str(error))
        raise
    except StoppedError as error:
        error.add_note(_format_resume_hint(flags, directory))
        raise
    checkpoints.ensure_started()
    return result


def run_job[ResultType](flags: Flags, job: Job[ResultType], directory: Path | None = None) -> Path | None:
    """Runs or resumes `job`, unless it is already finished, and prints its summary.

    Args:
      flags: The parsed flags.
      job: The computation, with the functions that write and print its result.
      directory: The run directory. By default it is --workdir, or else a new directory under runs/.

    Returns:
      The run directory on process 0, and None on the other processes, which write no files.
    """
    start_time = time.monotonic()
    is_leader = jax.process_index() == 0
    identity = {"command": job.command, "data": compute_fingerprint(job.data), **job.settings}
    identity = json.loads(json.dumps(identity))  # Converts tuples to lists, to compare equal to a stored identity.
    directory = Path(directory or flags.workdir or generate_run_path(job.command)) if is_leader else None
    request = LockRequest(identity, flags.overwrite, flags.plots, flags.list_input_files())
    with contextlib.ExitStack() as exit_stack:
        is_finished = _acquire_lock(exit_stack, directory, request)
        result = None if is_finished else _compute_with_checkpoints(flags, job, directory, identity)
        if directory is None:
            return None
        if result is None:
            report.log_messages("run", [f"{directory} is finished already; --overwrite runs it again"])
        else:
            report.set_progress("writing the result")
            resolved, summary = job.write_result(directory, result)
            _write_config(directory, flags, identity, resolved)
            summary["seconds"] = round(time.monotonic() - start_time, 3)
            _plot_if_enabled(flags, directory, summary)
            run_files.write_json(directory / "summary.json", summary)
            manifest.remove_tracked_files(directory, "checkpoint.npz")
        summary = run_files.read_json(directory / "summary.json")
        if summary["status"] == "diverged":
            raise NoResultError(summary["warnings"][0])
        if manifest.has_missing_plots(directory):
            _plot_if_enabled(flags, directory, summary)
        job.print_summary(directory, summary)
    return directory
