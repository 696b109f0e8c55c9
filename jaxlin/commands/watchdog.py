"""Keeps a command responsive while its main thread reads, compiles or waits for a device.

Python runs signal handlers only in the main thread, between bytecode instructions. `signal.set_wakeup_fd` also writes
the signal number to a socket immediately, and the watchdog thread reads that socket.
"""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

from jaxlin.files import remove_temp_files

PROGRESS_INTERVAL_S = 10
STOP_TIMEOUT_S = 3.5  # The time that a fit gets to reach the end of a step and write a checkpoint.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclasses.dataclass
class Status:
    progress: str = "reading the data"
    stop_message: str = "stopped"


status = Status()


def _write_line(text: str) -> None:
    """Bypasses `sys.stderr`, whose lock another thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def _exit_on_signal(signal_number: int, frame: object = None) -> NoReturn:
    remove_temp_files()
    _write_line(f"jaxlin: {status.stop_message}")
    os._exit(128 + signal_number)


def _monitor_process(reader: socket.socket, writer: socket.socket) -> None:
    """`writer` is passed only to keep a reference, so that it is not closed."""
    start_time = time.monotonic()
    reader.settimeout(PROGRESS_INTERVAL_S)
    while True:
        try:
            (signal_number,) = reader.recv(1)
        except TimeoutError:
            if not sys.stderr.isatty():  # A terminal has a progress bar.
                _write_line(f"progress: {status.progress} ({time.monotonic() - start_time:.0f} s)")
            continue
        if signal_number in STOP_SIGNALS:
            time.sleep(STOP_TIMEOUT_S)
            _exit_on_signal(signal_number)


def start_watchdog() -> None:
    """Makes Ctrl-C and SIGTERM end the process, and reports progress to a redirected stderr.

    No KeyboardInterrupt is raised, as one inside a library's import can crash the process or be swallowed. Every file
    is written atomically, and a fit installs its own handler to write a checkpoint first.
    """
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # A shell sets SIG_IGN for a background job.
            signal.signal(signal_number, _exit_on_signal)
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=_monitor_process, args=(reader, writer), daemon=True).start()


def exit_process(exit_code: int) -> NoReturn:
    """After a signal, exits without joining the threads that are still computing."""
    if exit_code > 128:
        sys.stderr.flush()
        os._exit(exit_code)
    sys.exit(exit_code)
