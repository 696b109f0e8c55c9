"""A command stops and reports progress while its main thread is blocked."""

import signal
import subprocess
import sys

import pytest

# The fit never reaches a checkpoint. pbkdf2 releases the GIL and ignores signals, as XLA does.
BLOCKED_COMMAND_SCRIPT = """
import hashlib, signal
from unittest import mock
from jaxlin.commands import main, solve, watchdog
signal.signal(signal.SIGINT, signal.default_int_handler)
mock.patch.multiple(watchdog, PROGRESS_INTERVAL_S=0.2, STOP_TIMEOUT_S=0.2).start()
mock.patch.object(solve, "run_command", lambda _: hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)).start()
main.main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_blocked_command_reports_progress_and_stops(signal_number):
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKED_COMMAND_SCRIPT, "solve"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert [process.stderr.readline().startswith("progress: ") for _ in range(2)] == [True, True]
            process.send_signal(signal_number)
            assert process.wait(60) == 128 + signal_number
            assert process.stderr.read().endswith("jaxlin: stopped\n")
        finally:
            process.kill()
