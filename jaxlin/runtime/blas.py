"""Limits BLAS to one thread during a fit. The limit is process-wide, and fits may overlap in any order."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl

_limit_lock = threading.Lock()


@functools.cache
def _get_thread_pools() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  threadpoolctl finds only loaded libraries.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Of overlapping fits, only the first sets the limit, and it restores the thread count when it ends.

    The last fit could not do so, because threadpoolctl ignores every thread but the one that set the limit.
    """
    if not _limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_thread_pools().limit(limits=1):
            yield
    finally:
        _limit_lock.release()
