"""The host's resources: core count, shared thread pool and memory budget."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import psutil

from jaxlin import quotas
from jaxlin.errors import InputError

_VISIBLE_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ALLOWED_CORE_COUNT = int(min(_VISIBLE_CORE_COUNT, quotas.get_core_limit()))
WORKER_COUNT = min(16, ALLOWED_CORE_COUNT)  # More than 16 threads or CPU devices add overhead and no speed.


@functools.cache
def get_thread_pool() -> concurrent.futures.Executor:
    """Returns the shared pool for NumPy, Arrow and XLA calls that release the GIL."""
    return concurrent.futures.ThreadPoolExecutor(WORKER_COUNT)


if hasattr(os, "register_at_fork"):  # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)


def map_with_prefetch[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], prefetch_count: int
) -> Iterator[Output]:
    """Like `map`, but the thread pool computes the next `prefetch_count` results while the caller uses one."""
    futures: collections.deque[concurrent.futures.Future[Output]] = collections.deque()
    for item in items:
        futures.append(get_thread_pool().submit(function, item))
        if len(futures) > prefetch_count:
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()


def _format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:.3g} GB"


@functools.cache
def _get_allowed_memory() -> float:
    return min(psutil.virtual_memory().total, quotas.get_memory_limit())


def get_host_memory_budget(memory_gb: float | None) -> float:
    """Returns the budget in bytes: `memory_gb`, or else half of the physical memory or of a lower quota."""
    return memory_gb * 1e9 if memory_gb else _get_allowed_memory() / 2


def require_memory(description: str, needed_bytes: float, budget_bytes: float) -> None:
    """Raises an InputError that starts with `description` if `needed_bytes` exceeds `budget_bytes`."""
    if needed_bytes > budget_bytes:
        raise InputError(
            f"{description} needs {_format_gigabytes(needed_bytes)}, "
            f"and the memory budget is {_format_gigabytes(budget_bytes)} (raise --memory_gb)"
        )
