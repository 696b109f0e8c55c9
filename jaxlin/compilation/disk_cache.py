"""The directory of compiled programs. Unlike JAX's own cache, it changes no setting, and a hit needs no tracing.

An entry is machine code, so only a directory that nobody else can write to is used.
"""

import contextlib
import itertools
import os
import pickle
import stat
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jaxlib import lapack

from jaxlin.array_types import PyTree
from jaxlin.files import TEMP_SUFFIX, atomic, get_cache_directory

MAX_BYTES = 5e8
SUFFIX = "-cache"
PRUNE_INTERVAL = 100
_write_counter = itertools.count()


class Entry(NamedTuple):
    result_shapes: PyTree
    executable: bytes


def _is_private(directory: Path) -> bool:
    status = directory.stat()
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def get_entry_path(key: str) -> Path | None:
    """Returns None if the user has configured or disabled JAX's cache, or has no private directory."""
    settings: Any = jax.config  # Its attributes are created at run time.
    if settings.jax_compilation_cache_dir or not settings.jax_enable_compilation_cache or jax.process_count() > 1:
        return None
    try:
        directory = get_cache_directory("compiled")
        return directory / f"{key}{SUFFIX}" if _is_private(directory) else None
    except (OSError, RuntimeError):  # The second is for a user without a home.
        return None


def read_entry(path: Path) -> Entry | None:
    """Returns None for an entry that is absent, fails zlib's checksum, or names a class that no longer exists."""
    try:
        entry = Entry(*pickle.loads(zlib.decompress(path.read_bytes())))
    except Exception:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # So that it is pruned last.
    return entry


def load_executable(entry: Entry, arguments: tuple, devices: list[jax.Device]) -> jax.stages.Compiled | None:
    """Returns None on any failure, such as a call to a kernel that only tracing registers."""
    try:
        lapack.prepare_lapack_call("potrf_ffi", np.float32)  # Lowering does this. Without it, a CPU's solves crash.
        trees = jax.tree.structure((arguments, {})), jax.tree.structure(entry.result_shapes)
        return serialize_executable.deserialize_and_load(entry.executable, *trees, devices[0].client, devices)
    except Exception:
        return None


def write_entry(path: Path, result_shapes: PyTree, program: jax.stages.Compiled) -> None:
    """After any failure, such as a full disk or a result type that cannot be pickled, the next run compiles again."""
    with contextlib.suppress(Exception):
        entry = Entry(result_shapes, serialize_executable.serialize(program)[0])
        with atomic(path) as file:
            file.write(zlib.compress(pickle.dumps(entry), level=1))
        if next(_write_counter) % PRUNE_INTERVAL == 0:
            prune_directory(path.parent)


def prune_directory(directory: Path) -> None:
    """Removes the least recently used entries beyond MAX_BYTES."""
    entries = []
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Other threads and processes rename and remove files meanwhile.
            if path.name.endswith((SUFFIX, TEMP_SUFFIX)):
                entries.append((path.stat(), path))
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total_bytes += status.st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)
