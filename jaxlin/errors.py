"""The exceptions that end a run early, and helpers for their messages."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class InputError(ValueError):
    """Invalid data or options. The commands exit with code 2."""


class NoResultError(RuntimeError):
    """The input was valid, but no fit produced a usable model. The commands exit with code 1."""

    def __init__(self, message: str, trials: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.trials = trials


class StoppedError(Exception):
    """A signal stopped the run after a checkpoint. The argument is the signal number."""


@contextlib.contextmanager
def wrap_read_errors(source: object, format_name: str) -> Iterator[None]:
    """Converts any exception that a parser raises on a corrupt file into an InputError that names `source`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{source} cannot be read as {format_name}; is it cut or damaged? ({reason})") from error


@contextlib.contextmanager
def prefix_input_errors(location: str) -> Iterator[None]:
    """Prepends `location` to the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}, {error}") from None


def format_items(items: Iterable[object], max_count: int = 8) -> str:
    """Returns the `repr` of the first `max_count` items and the number of omitted ones, for a message."""
    names = [text if len(text) <= 80 else f"{text[:77]}..." for text in map(repr, items)]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
