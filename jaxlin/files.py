"""File utilities: atomic writes, CSV escaping, checksums and the cache directory."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

TEMP_SUFFIX = ".partial"
FORMULA_PATTERN = re.compile(r"[\t\r]|\s*(=|@|[-+](?!\d*\.?\d*$))")
_temp_paths: set[Path] = set()


@contextlib.contextmanager
def atomic(path: str | os.PathLike[str], before_replace: Callable[[Path], None] | None = None) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` once it is complete and synced to disk.

    A crash or a full disk therefore never leaves a partly written file at `path`.

    Args:
      path: The destination. If it exists, the new file gets its owner and permissions.
      before_replace: Called with the complete temporary file's path, just before the rename.

    Yields:
      The binary file to write.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe must not be replaced.
        with open(path, "wb") as device:
            yield device
        return
    target = Path(path).resolve()
    temp_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}{TEMP_SUFFIX}")
    _temp_paths.add(temp_path)
    try:
        # The replacement of a private file must not be readable by others before its permissions are copied.
        mode = 0o600 if target.exists() else 0o666
        with open(temp_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            _copy_permissions(target, temp_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if before_replace:
            before_replace(temp_path)
        temp_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temp_path.unlink()
        _temp_paths.discard(temp_path)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copies the group, owner and mode, where the user's privileges and the file system allow it."""
    with contextlib.suppress(OSError, AttributeError):
        os.chown(destination, -1, source.stat().st_gid)
        os.chown(destination, source.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        destination.chmod(stat.S_IMODE(source.stat().st_mode))


def remove_temp_files() -> None:
    """Removes the files of unfinished `atomic` writes, before the process exits without unwinding the stack."""
    for temp_path in list(_temp_paths):
        with contextlib.suppress(OSError):
            temp_path.unlink()


def escape_csv_cell(cell: object) -> str:
    """Prepends an apostrophe to a cell such as =1+1, which a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if FORMULA_PATTERN.match(str(cell)) else str(cell)


def compute_sha256(path: Path) -> str:
    import hashlib  # Imported lazily, because --help loads this module.

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory(name: str) -> Path:
    """Returns the subdirectory `name` of JAXLIN_CACHE, or else of the user's cache, and creates it if needed."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlin"
    directory = Path(os.environ.get("JAXLIN_CACHE") or default_root) / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
