"""The state of jaxlin's source files when the package was imported, before any module that defines a program."""

import os
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent

type FileVersions = dict[str, tuple[int, int]]


def _get_version(path: str) -> tuple[int, int]:
    """Returns the modification time and the size, by which Python also detects an edited module."""
    status = os.stat(path)
    return status.st_mtime_ns, status.st_size


VERSIONS_AT_IMPORT: FileVersions = {
    path: _get_version(path) for path in sorted(map(str, PACKAGE_DIRECTORY.rglob("[!.]*.py")))
}


def is_source_unchanged() -> bool:
    """If not, this process may have imported or reloaded a mix of old and new modules."""
    try:
        return all(_get_version(path) == version for path, version in VERSIONS_AT_IMPORT.items())
    except OSError:
        return False
