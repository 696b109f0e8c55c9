"""Fits leave the process's BLAS thread count as they found it."""

import pytest

# In a new process, as threadpoolctl ignores other threads while the test session holds its own limit.
OVERLAPPING_FITS = """
import sys, threadpoolctl, scipy.linalg
from concurrent.futures import ThreadPoolExecutor
from jaxlin.runtime.blas import limit_blas_threads

def print_thread_counts():
    print(*{pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"})

fits = [(ThreadPoolExecutor(1), limit_blas_threads()) for _ in range(2)]
print_thread_counts()
for thread, fit in fits:
    thread.submit(fit.__enter__).result()
print_thread_counts()
for thread, fit in fits[:: int(sys.argv[1])]:
    thread.submit(fit.__exit__, None, None, None).result()
print_thread_counts()
"""


@pytest.mark.parametrize("exit_order", [1, -1])
def test_fits_in_overlapping_threads_restore_the_thread_count(python, exit_order):
    before, during, after = python("-c", OVERLAPPING_FITS, exit_order, OPENBLAS_NUM_THREADS="2").out.splitlines()
    assert (during, after) == ("1", before)
