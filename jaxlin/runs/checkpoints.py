"""The commands' callbacks: a progress bar, and checkpoints from which a run resumes."""

import contextlib
import io
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import tqdm

import jaxlin
from jaxlin.errors import StoppedError, wrap_read_errors
from jaxlin.runs.manifest import open_tracked
from jaxlin.runtime.devices import broadcast_from_leader, reduce_max_over_processes
from jaxlin.tuning.callbacks import Callbacks, CheckpointEntry

MIN_INTERVAL_S = 2.0  # Minimum seconds between checkpoints, except at milestones.
MIN_COMPUTE_TO_WRITE_RATIO = (
    100  # Minimum ratio of compute time to write time, so that checkpoints take about 1% of a run.
)


def _load_entries(path: Path | None, should_resume: bool) -> dict[str, CheckpointEntry]:
    """Returns the entries of process 0's checkpoint on every process, or {} if there is no usable checkpoint."""
    entries: dict[str, CheckpointEntry] = {}
    if content := broadcast_from_leader(path.read_bytes() if path and should_resume and path.exists() else b""):
        with (
            wrap_read_errors(path, "a checkpoint (--overwrite restarts the run)"),
            np.lib.npyio.NpzFile(io.BytesIO(content)) as archive,
        ):
            for name in archive:
                key, _, field = name.rpartition("|")
                entries.setdefault(key, {})[field] = archive[name]
    version = str(entries.pop("", {}).get("version"))
    return entries if version == jaxlin.__version__ else {}  # The state's layout may differ between versions.


# tqdm's default lock is a semaphore, which Python reports as leaked when a signal ends the process.
tqdm.tqdm.set_lock(threading.RLock())


class Checkpoints(Callbacks):
    """Writes checkpoints periodically and on a stop signal, and draws a progress bar.

    Args:
      path: The checkpoint file on process 0, and None on every other process.
      should_resume: Whether to load the checkpoint at `path`, if it exists.
      on_start: Called once, when the fit first reaches a point where it can write a checkpoint.
      set_progress: Receives a line of text for each progress report.
    """

    def __init__(
        self, path: Path | None, should_resume: bool, on_start: Callable[[], None], set_progress: Callable[[str], None]
    ) -> None:
        self._path = path
        self._on_start = on_start
        self._set_progress = set_progress
        self._entries = _load_entries(path, should_resume)
        self.is_resumed = bool(self._entries)
        self._has_started = False
        self._last_write_time = time.monotonic()
        self._write_duration_s = 0.002
        self._signal_number = 0
        self._progress_bar: tqdm.tqdm | None = None

    def restore_entry(self, key: str) -> CheckpointEntry | None:
        return self._entries.get(key)

    def store_entry(self, key: str, entry: CheckpointEntry | None) -> None:
        self._entries.pop(key, None)
        if entry is not None:
            self._entries[key] = entry

    def ensure_started(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._on_start()

    def checkpoint_if_due(
        self, key: str, snapshot: Callable[[], CheckpointEntry | None], is_milestone: bool = False
    ) -> None:
        self.ensure_started()
        min_interval_s = max(MIN_COMPUTE_TO_WRITE_RATIO * self._write_duration_s, 0 if is_milestone else MIN_INTERVAL_S)
        is_due = time.monotonic() - self._last_write_time >= min_interval_s
        # All processes take the same action: 0 continues, 1 writes, and a signal number writes and stops.
        action = reduce_max_over_processes(self._signal_number or is_due)
        if not action:
            return
        self.store_entry(key, snapshot())
        start_time = time.monotonic()
        if self._path:
            self._write_entries(self._path)
        self._last_write_time = time.monotonic()
        self._write_duration_s = self._last_write_time - start_time
        if action > 1:
            raise StoppedError(action)

    def _write_entries(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            f"{key}|{field}": array for key, entry in self._entries.items() for field, array in entry.items()
        }
        arrays["|version"] = jaxlin.__version__
        with open_tracked(path) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def report_progress(self, text: str, done: int, total: int | None = None) -> None:
        self._set_progress(f"{text}: {done:,} of {total:,}" if total else f"{text}: {done:,} passes")
        if self._progress_bar is not None and self._progress_bar.total != total:
            self._progress_bar.close()
        if self._progress_bar is None or self._progress_bar.total != total:
            unit = "" if total else " passes"
            self._progress_bar = tqdm.tqdm(
                total=total, initial=done, unit=unit, leave=False, disable=None if self._path else True
            )
        if done < self._progress_bar.n:
            self._progress_bar.reset()
        self._progress_bar.set_description(text, refresh=False)
        self._progress_bar.update(done - self._progress_bar.n)

    @contextlib.contextmanager
    def handle_stop_signals(self) -> Iterator[None]:
        """Defers SIGINT and SIGTERM until `checkpoint_if_due` has written. A second signal stops immediately."""

        def record_signal(signal_number: int, frame: FrameType | None) -> None:
            if self._signal_number:
                previous_handler = previous_handlers[signal_number]
                handler = previous_handler if callable(previous_handler) else signal.default_int_handler
                handler(signal_number, frame)
            self._signal_number = signal_number

        signal_numbers: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
        previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
        try:
            yield
            if reduce_max_over_processes(self._signal_number):  # The signal arrived after the last check.
                self.checkpoint_if_due("", lambda: None)
        finally:
            for number, previous_handler in previous_handlers.items():
                signal.signal(number, previous_handler or signal.SIG_DFL)
            if self._progress_bar is not None:
                self._progress_bar.close()
