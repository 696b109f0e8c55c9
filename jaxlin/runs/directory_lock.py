"""Locks a run directory, and checks that the run overwrites neither a different run nor the user's files."""

import contextlib
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from jaxlin.array_types import JsonObject
from jaxlin.errors import InputError, format_items
from jaxlin.files import TEMP_SUFFIX
from jaxlin.runs import manifest
from jaxlin.runs.run_files import read_json


class LockRequest(NamedTuple):
    identity: JsonObject  # The data fingerprint and every option that the result depends on.
    should_overwrite: bool
    should_plot: bool
    input_paths: list[Path]


def generate_run_path(name: str) -> Path:
    """Returns a new path under runs/. The random suffix separates runs that start in the same second."""
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def _require_same_run(directory: Path, identity: JsonObject) -> None:
    hint = "Choose another --workdir, or give --overwrite to replace it"
    if not (directory / "config.json").exists():
        orphaned_names = [
            name
            for name in manifest.list_output_names(directory)
            if (directory / name).exists() and not name.endswith(".png")
        ]
        if orphaned_names:
            names = format_items(orphaned_names)
            raise InputError(f"{directory} holds {names} of a run whose config.json is missing. {hint}")
        return
    stored_identity = read_json(directory / "config.json")["identity"]
    if stored_identity.get("data") != identity["data"]:
        raise InputError(f"{directory} holds a run on other data. {hint}")
    differences = [
        f"{key} was {stored_identity.get(key)}" for key, value in identity.items() if stored_identity.get(key) != value
    ]
    if differences:
        raise InputError(f"{directory} holds a run with other flags ({'; '.join(differences)}). {hint}")


def _require_no_user_files_replaced(directory: Path, request: LockRequest) -> None:
    output_paths = [directory / name for name in manifest.list_output_names(directory)]
    existing_paths = [path for path in output_paths if path.exists() or path.is_symlink()]
    input_names = [
        path.name for path in existing_paths if path.exists() and any(map(path.samefile, request.input_paths))
    ]
    if input_names:
        raise InputError(
            f"the run would replace its own input {format_items(input_names)} in {directory}; choose another --workdir"
        )
    replaced_paths = [path for path in existing_paths if request.should_plot or path.suffix != ".png"]
    if untracked_names := [path.name for path in replaced_paths if manifest.is_untracked(path)]:
        raise InputError(
            f"{directory} holds {format_items(untracked_names)}, which may be your work: "
            f"no matching checksum is in {manifest.MANIFEST_NAME}. Move them away, or choose another --workdir"
        )


def _is_finished(directory: Path) -> bool:
    """Whether all result files exist. For a diverged run, these are only summary.json and trials.csv."""
    if not (directory / "summary.json").exists():
        return False
    summary = read_json(directory / "summary.json")
    required_names = ("probes.csv", *summary["models"].values()) if "probes" in summary else manifest.RESULT_NAMES
    if summary["status"] == "diverged":
        required_names = ("trials.csv",)
    return all((directory / name).exists() for name in required_names)


@contextlib.contextmanager
def lock_run_directory(directory: Path, request: LockRequest) -> Iterator[bool]:
    """Creates and locks `directory`. The operating system releases the lock even if the process is killed.

    Yields:
      Whether the directory already contains the finished result of this run.

    Raises:
      InputError: The directory is locked or unusable, contains a different run, or has a user's file that the run
        would replace.
    """
    is_new = not directory.exists()
    lock_path = directory / ".lock"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if lock_path.exists() and lock_path.stat().st_size:  # Locking would truncate it.
            raise InputError(f"{lock_path} is another program's; choose another --workdir")
        lock = filelock.FileLock(lock_path, blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(f"another run is using {directory}") from None
    except OSError as error:
        raise InputError(f"cannot use {directory} as the workdir: {error.strerror}") from None
    with lock:
        is_finished = manifest.has_run(directory) and not request.should_overwrite and _is_finished(directory)
        if not is_finished:
            _require_no_user_files_replaced(directory, request)
        if not request.should_overwrite:
            _require_same_run(directory, request.identity)
        for name in (*manifest.list_output_names(directory), manifest.LAYER_MODEL_GLOB, manifest.MANIFEST_NAME):
            for temp_path in directory.glob(f".{name}.*{TEMP_SUFFIX}"):
                temp_path.unlink()
        try:
            yield is_finished
        finally:
            if is_new and {path.name for path in directory.iterdir()} <= {".lock"}:
                shutil.rmtree(directory, ignore_errors=True)
