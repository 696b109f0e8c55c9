"""Progress and checkpoint callbacks, which keep the training code independent of terminals and files."""

from collections.abc import Callable
from typing import Any

# The values are NumPy arrays, or JAX arrays that stay on their device until the checkpoint is written.
CheckpointEntry = dict[str, Any]


class Callbacks:
    """The no-op base class. The commands pass a subclass that draws a progress bar and writes checkpoints."""

    def restore_entry(self, key: str) -> CheckpointEntry | None:
        """Returns the entry that an interrupted run stored under `key`, if any."""
        return None

    def store_entry(self, key: str, entry: CheckpointEntry | None) -> None:
        """Stores completed work for the next checkpoint. An `entry` of None deletes `key`."""

    def checkpoint_if_due(
        self, key: str, snapshot: Callable[[], CheckpointEntry | None], is_milestone: bool = False
    ) -> None:
        """If a checkpoint is due, stores `snapshot()` under `key` and writes it. Called between chunks of work."""

    def report_progress(self, text: str, completed_count: int, total_count: int | None = None) -> None:
        """Reports the progress of the stage that `text` describes."""


class ScopedCallbacks(Callbacks):
    """Forwards to `parent`, with `name` as the prefix of checkpoint keys and `title` as that of progress texts."""

    def __init__(self, parent: Callbacks, name: str, title: str | None = None) -> None:
        self._parent = parent
        self._name = name
        self._title = title or name
        self._scoped_keys: set[str] = set()

    def _register_key(self, key: str) -> str:
        scoped_key = f"{self._name}: {key}"
        self._scoped_keys.add(scoped_key)
        return scoped_key

    def restore_entry(self, key: str) -> CheckpointEntry | None:
        return self._parent.restore_entry(self._register_key(key))

    def store_entry(self, key: str, entry: CheckpointEntry | None) -> None:
        self._parent.store_entry(self._register_key(key), entry)

    def checkpoint_if_due(
        self, key: str, snapshot: Callable[[], CheckpointEntry | None], is_milestone: bool = False
    ) -> None:
        self._parent.checkpoint_if_due(self._register_key(key), snapshot, is_milestone)

    def report_progress(self, text: str, completed_count: int, total_count: int | None = None) -> None:
        self._parent.report_progress(f"{self._title}, {text}", completed_count, total_count)

    def delete_entries(self) -> None:
        """Deletes all checkpoint entries of this scope."""
        for key in self._scoped_keys:
            self._parent.store_entry(key, None)
