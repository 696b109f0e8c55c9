"""Measures time and peak memory. Each implementation runs in a separate process, and jaxlin with a temporary cache."""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil

REPEAT_BUDGET_S = 3.0  # A baseline that takes longer runs once, because it has no compilation to exclude.
MAX_REPEATS = 10
MEMORY_SAMPLE_INTERVAL_S = 0.02


class Job(NamedTuple):
    """A workload whose data is already loaded.

    Attributes:
      run_workload: The timed function.
      compute_metrics: Maps the output of `run_workload` to `Timing.metrics`. It is not timed.
      imports: The modules whose import time counts toward a baseline's first run. jaxlin imports in its first call.
    """

    run_workload: Callable[[], object]
    compute_metrics: Callable[[Any], Any] = bool
    imports: tuple[str, ...] = ()


class Timing(NamedTuple):
    """The measurements of a job.

    Attributes:
      first_s: The first call, including imports, with an empty compilation cache.
      second_s: The same in a second process, with the cache that the first process wrote.
      warm_s: The fastest call within one process.
      metrics: The output of `Job.compute_metrics`.
      peak_gb: The peak memory of the whole process.
    """

    first_s: float
    second_s: float
    warm_s: float
    metrics: Any
    peak_gb: float


type JobFactory = Callable[..., Job]


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_fastest_call(function: Callable[[], object]) -> float:
    durations = [time_call(function)]
    while len(durations) < MAX_REPEATS and sum(durations) < REPEAT_BUDGET_S:
        durations.append(time_call(function))
    return min(durations)


@contextlib.contextmanager
def sample_memory(pid: int) -> Iterator[list[float]]:
    """Yields a growing list of samples of the resident memory of `pid`, in GB, excluding memory-mapped files."""
    process = psutil.Process(pid)
    samples_gb = [0.0]
    stop_event = threading.Event()

    def append_samples() -> None:
        with contextlib.suppress(psutil.Error):
            while not stop_event.wait(MEMORY_SAMPLE_INTERVAL_S):
                memory = process.memory_info()
                samples_gb.append((memory.rss - getattr(memory, "shared", 0)) / 1e9)

    threading.Thread(target=append_samples, daemon=True).start()
    try:
        yield samples_gb
    finally:
        stop_event.set()


def run_in_subprocess[T](function: Callable[..., T], *arguments: object, timeout_s: float | None = None) -> T:
    """Calls `function` in a new process, which has no compiled programs and no busy-waiting threads.

    Raises:
      multiprocessing.TimeoutError: If the call takes longer than `timeout_s`.
    """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(timeout_s)


@contextlib.contextmanager
def use_empty_cache() -> Iterator[None]:
    """Sets JAXLIN_CACHE to an empty temporary directory, for the processes that start inside the context."""
    with tempfile.TemporaryDirectory() as cache_directory:
        previous_directory = os.environ.get("JAXLIN_CACHE", "")
        os.environ["JAXLIN_CACHE"] = cache_directory
        try:
            yield
        finally:
            os.environ["JAXLIN_CACHE"] = previous_directory


def _measure_job(create_job: JobFactory, arguments: tuple[object, ...], repeat_threshold_s: float) -> Timing:
    """Times the job, and repeats it if its first call takes less than `repeat_threshold_s`."""
    job = create_job(*arguments)
    outputs = []
    with warnings.catch_warnings(action="ignore"), sample_memory(os.getpid()) as samples_gb:
        import_s = time_call(lambda: list(map(importlib.import_module, job.imports)))
        call_s = time_call(lambda: outputs.append(job.run_workload()))
        peak_gb = max(samples_gb)
        warm_s = min(call_s, time_fastest_call(job.run_workload)) if call_s < repeat_threshold_s else call_s
        return Timing(import_s + call_s, import_s + call_s, warm_s, job.compute_metrics(outputs[0]), peak_gb)


def measure_baseline(
    create_job: JobFactory, *arguments: object, timeout_s: float | None = None, has_warmup: bool = False
) -> Timing:
    """Measures another library. With `has_warmup`, even a slow job is repeated to get its warm time."""
    repeat_threshold_s = float("inf") if has_warmup else REPEAT_BUDGET_S
    return run_in_subprocess(_measure_job, create_job, arguments, repeat_threshold_s, timeout_s=timeout_s)


def measure_jaxlin_warm(create_job: JobFactory, *arguments: object) -> Timing:
    """Measures jaxlin in a single process, so `second_s` only repeats `first_s`."""
    with use_empty_cache():
        return run_in_subprocess(_measure_job, create_job, arguments, float("inf"))


def measure_jaxlin(create_job: JobFactory, *arguments: object) -> Timing:
    """Measures jaxlin in two consecutive processes that share an initially empty cache."""
    with use_empty_cache():
        first_timing = run_in_subprocess(_measure_job, create_job, arguments, 0)
        second_timing = run_in_subprocess(_measure_job, create_job, arguments, float("inf"))
        return second_timing._replace(first_s=first_timing.first_s)


def measure_fastest_baseline(create_job: JobFactory, names: tuple[str, ...], *arguments: object) -> tuple[str, Timing]:
    """Returns the name and timing of the fastest baseline. The duration of the first sets the others' timeout."""
    start_time = time.perf_counter()
    timings = {names[0]: measure_baseline(create_job, names[0], *arguments)}
    timeout_s = time.perf_counter() - start_time + 2 * REPEAT_BUDGET_S
    for name in names[1:]:
        with contextlib.suppress(multiprocessing.TimeoutError):
            timings[name] = measure_baseline(create_job, name, *arguments, timeout_s=timeout_s)
    return min(timings.items(), key=lambda item: item[1].warm_s)


def measure_process(*arguments: object) -> tuple[float, float]:
    """Returns the seconds and peak GB of `python *arguments`, run in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as stderr_file:
        command = [sys.executable, *map(str, arguments)]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=stderr_file)
        with sample_memory(process.pid) as samples_gb:
            if process.wait():
                stderr_file.seek(0)
                raise RuntimeError(f"{command} failed: {stderr_file.read().decode()}")
        return time.perf_counter() - start_time, max(samples_gb)


def measure_cold_and_cached_process(*arguments: object, repeat_count: int = 1) -> tuple[float, float, float]:
    """Returns the seconds with an empty cache, the minimum seconds with a filled cache, and the first run's peak GB."""
    with use_empty_cache():
        cold_s, peak_gb = measure_process(*arguments)
        cached_s = min(measure_process(*arguments)[0] for _ in range(repeat_count))
        return cold_s, cached_s, peak_gb


def measure_peak_throughput() -> tuple[float, float]:
    """Returns the highest float32 FLOP/s and memory read bandwidth, in bytes per second, that JAX reaches."""
    import jax
    import jax.numpy as jnp

    square_matrix = jnp.ones((2048, 2048))
    large_matrix = jnp.ones((2**14, 2**13))
    multiply_matrix = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, precision="float32"))
    sum_rows = jax.jit(lambda matrix: matrix.sum(1))
    jax.block_until_ready((multiply_matrix(square_matrix), sum_rows(large_matrix)))
    multiply_s = time_fastest_call(lambda: multiply_matrix(square_matrix).block_until_ready())
    read_s = time_fastest_call(lambda: sum_rows(large_matrix).block_until_ready())
    return 2 * 2048**3 / multiply_s, large_matrix.nbytes / read_s
