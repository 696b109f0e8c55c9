import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import hypothesis
import jax
import numpy as np
import pytest
import threadpoolctl

from jaxlin.commands import main
from jaxlin.compilation import programs
from jaxlin.tuning.solver import host_loop
from tests import oracle

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Two workers occupy both cores, so asynchronous dispatch only adds latency. Subprocesses and accelerators keep it.
jax.config.update("jax_cpu_enable_async_dispatch", False)
jax.devices()  # Initialize the backend now, so that the device count does not depend on test order.


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Points JAXLIN_CACHE at a temporary directory that all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXLIN_CACHE", str(base_directory / "cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def limit_interpreter_overhead():
    """Frequent garbage collection, and idle BLAS threads of the other worker, slow every test."""
    gc.set_threshold(100_000)
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True)
def set_optimization_level(request, monkeypatch):
    """Most tests spend their time compiling, so XLA optimizes only for long-running tests and on accelerators."""
    is_long = any(map(request.node.get_closest_marker, ("optimized", "real_data")))
    is_disabled = not is_long and jax.default_backend() == "cpu"
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_disabled))
    jax.config.update("jax_disable_most_optimizations", is_disabled)


@pytest.fixture(autouse=True, scope="module")
def limit_memory_mappings():
    """Frees compiled executables before the process reaches Linux's limit on memory mappings."""
    maps_path = Path("/proc/self/maps")
    if maps_path.exists() and maps_path.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def restrict_to_loopback(monkeypatch):
    """Fails any test that resolves a non-loopback host, before it connects."""
    resolve = socket.getaddrinfo

    def resolve_loopback_host(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"a test tried to reach {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_host)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if "JAXLIN_TEST_DATA" not in os.environ:
        pytest.skip("JAXLIN_TEST_DATA is not set")
    return Path(os.environ["JAXLIN_TEST_DATA"])


class CommandResult(NamedTuple):
    exit_code: int
    out: str
    err: str

    @property
    def summary(self):
        assert self.exit_code == 0, self.err
        return json.loads(Path(self.out.split()[-1], "summary.json").read_text())


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, with plots disabled by default."""

    def run_command(command, *arguments):
        plot_flags = ["--plots=false"] * (command in ("train", "sweep", "solve", "probe"))
        return CommandResult(main.dispatch_command([command, *plot_flags, *map(str, arguments)]), *capfd.readouterr())

    return run_command


@pytest.fixture
def python():
    """Runs Python in a new process."""

    def run_python(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)
        return CommandResult(process.returncode, process.stdout, process.stderr)

    return run_python


@pytest.fixture
def compiled_program_names(monkeypatch):
    """Clears the in-memory executable cache, then records the name of each program that is compiled or loaded."""
    names = []
    start_compilation = programs._start_compilation

    def record_compilation(jit_spec, *arguments):
        names.append(jit_spec.function.__name__)
        return start_compilation(jit_spec, *arguments)

    programs.clear_programs()
    monkeypatch.setattr(programs, "_start_compilation", record_compilation)
    return names


@pytest.fixture
def batch_shapes(monkeypatch):
    """Records the `ProblemShape` of each batch that the solver minimizes."""
    shapes = []
    minimize_batch = host_loop.minimize_batch

    def record_shape(settings, *arguments):
        shapes.append(settings.shape)
        return minimize_batch(settings, *arguments)

    monkeypatch.setattr(host_loop, "minimize_batch", record_shape)
    return shapes


@pytest.fixture
def blobs_file():
    x, y = oracle.make_blobs(150)
    np.savez("blobs.npz", x_train=x[:120], y_train=y[:120], x_test=x[120:], y_test=y[120:])
    return "blobs.npz"
