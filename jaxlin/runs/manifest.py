"""The checksum manifest of a run directory. jaxlin replaces or removes only files whose checksum it lists."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxlin.errors import InputError, wrap_read_errors
from jaxlin.files import atomic, compute_sha256

MANIFEST_NAME = ".jaxlin-files.json"
PLOT_STEMS = (
    *("loss", "heatmap", "path", "layers", "shots"),
    *("templates", "weights", "words", "patches", "samples", "misclassified", "confusion"),
)
PLOT_NAMES = tuple(f"{stem}.png" for stem in PLOT_STEMS)
RESULT_NAMES = ("model.npz", "trials.csv", "history.csv", "examples.npz")
# summary.json is removed first, so that an interrupted removal leaves a run that is marked as unfinished.
OUTPUT_NAMES = ("summary.json", "checkpoint.npz", *RESULT_NAMES, "probes.csv", *PLOT_NAMES)
LAYER_MODEL_GLOB = "model-layer-*.npz"

type Manifest = dict[str, list[str]]  # Maps a file name to its accepted SHA-256 checksums.


def list_output_names(directory: Path) -> list[str]:
    """Returns the names of the files that a run may write in `directory`."""
    return [*OUTPUT_NAMES, *(path.name for path in directory.glob(LAYER_MODEL_GLOB)), "config.json"]


def has_run(directory: Path) -> bool:
    try:
        return "jaxlin" in json.loads((directory / "config.json").read_bytes())["versions"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _infer_manifest(directory: Path) -> Manifest:
    """Runs of version 0.1.0 and copies without hidden files have no manifest. Only their plots name their writer."""
    plot_paths = [directory / name for name in PLOT_NAMES] if has_run(directory) else []
    return {
        path.name: [compute_sha256(path)]
        for path in plot_paths
        if path.is_file() and b"Matplotlib" in path.read_bytes()
    }


def _read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    if not path.exists():
        return _infer_manifest(directory)
    with wrap_read_errors(path, "a checksum manifest"):
        return dict(json.loads(path.read_bytes()))


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    with atomic(directory / MANIFEST_NAME) as file:
        file.write(json.dumps(manifest).encode())


def is_untracked(path: Path) -> bool:
    """Whether `path` exists, and either jaxlin did not write it or it has been modified since."""
    if not (path.is_symlink() or path.exists()):
        return False
    if path.is_symlink() or not path.is_file():
        return True
    return compute_sha256(path) not in _read_manifest(path.parent).get(path.name, ())


def has_missing_plots(directory: Path) -> bool:
    """Whether the manifest lists no plots, or a listed plot no longer exists."""
    plot_names = {name for name in _read_manifest(directory) if name.endswith(".png")}
    return not plot_names or not all((directory / name).exists() for name in plot_names)


@contextlib.contextmanager
def open_tracked(path: Path) -> Iterator[BinaryIO]:
    """Like `atomic`, but records the checksum in the manifest and refuses to replace an untracked file."""
    if is_untracked(path):
        raise InputError(f"{path} is not as jaxlin wrote it, and so is not replaced; move it away")

    def record_checksums(temp_path: Path) -> None:
        # A crash may leave either the old or the new file, so both checksums are accepted.
        checksums = [compute_sha256(version) for version in (path, temp_path) if version.exists()]
        _write_manifest(path.parent, _read_manifest(path.parent) | {path.name: checksums})

    with atomic(path, record_checksums) as file:
        yield file


def remove_tracked_files(directory: Path, *names: str) -> None:
    """Removes the named files and their manifest entries. Untracked files are kept."""
    manifest = _read_manifest(directory)
    tracked_paths = [directory / name for name in names if not is_untracked(directory / name)]
    for path in tracked_paths:
        path.unlink(missing_ok=True)
    if (directory / MANIFEST_NAME).exists() and set(names) & set(manifest):
        _write_manifest(directory, {name: checksums for name, checksums in manifest.items() if name not in names})
