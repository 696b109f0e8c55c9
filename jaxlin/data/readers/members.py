"""A uniform mapping of the files in a directory or an archive. Nothing is extracted to disk."""

import functools
import io
import os
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from jaxlin.errors import InputError, wrap_read_errors
from jaxlin.host import require_memory

Members = dict[PurePosixPath, Callable[[], bytes]]  # For each relative path, a function that reads the file.
MAX_FILES = 5_000_000


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _drop_hidden_members(members: Members) -> Members:
    return {name: members[name] for name in sorted(members) if not any(map(_is_hidden, name.parts))}


def list_directory(directory: Path) -> Members:
    """Lists the files under `directory` recursively, in sorted order, without hidden files."""
    members: Members = {}
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True):
        # A symbolic link to an ancestor would cause infinite recursion.
        resolved_parent = Path(parent).resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if not _is_hidden(name) and not resolved_parent.is_relative_to((resolved_parent / name).resolve())
        ]
        # An empty directory may be a class, so it gets a placeholder that readers can report.
        if not subdirectories and all(map(_is_hidden, filenames)):
            members[PurePosixPath(Path(parent).relative_to(directory).as_posix(), "(an empty folder)")] = bytes
        for path in (Path(parent, name) for name in filenames):
            members[PurePosixPath(path.relative_to(directory).as_posix())] = path.read_bytes
        if len(members) > MAX_FILES:
            raise InputError(f"{directory} holds more than the limit of {MAX_FILES:,} files")
    return _drop_hidden_members(members)


def read_archive(path: Path, budget: float) -> Members:
    """Reads a ZIP or tar archive into memory, if its uncompressed size is at most `budget` bytes."""
    with wrap_read_errors(path, "an archive"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as listing:
                require_memory(f"unpacking {path}", sum(entry.file_size for entry in listing.infolist()), budget)
            zip_file = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
            names = [entry.filename for entry in zip_file.infolist() if not entry.is_dir()]
            return _drop_hidden_members({PurePosixPath(name): functools.partial(zip_file.read, name) for name in names})
        members: Members = {}
        size_bytes = 0
        with tarfile.open(path) as archive:
            for entry in archive:
                if entry.isfile() and (file := archive.extractfile(entry)):
                    size_bytes += entry.size
                    require_memory(f"unpacking {path}", size_bytes, budget)
                    members[PurePosixPath(entry.name)] = functools.partial(bytes, file.read())
        return _drop_hidden_members(members)
