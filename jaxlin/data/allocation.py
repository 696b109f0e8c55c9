"""Allocation of the feature matrices that jaxlin creates, in host memory or in a memory-mapped temporary file."""

import math
import shutil
import tempfile

import numpy as np

from jaxlin.errors import InputError
from jaxlin.files import get_cache_directory

ALIGNMENT = 64  # In bytes. XLA's CPU client uses a host buffer without a copy if it has this alignment.
MAX_BUDGET_FRACTION = 0.5  # The fraction of the memory budget above which a matrix is memory-mapped.


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(byte_count + ALIGNMENT, np.uint8)  # Pages that are never accessed use no physical memory.
    offset = -buffer.ctypes.data % ALIGNMENT
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def allocate_zeros(shape: tuple[int, int], dtype: np.dtype, budget: float) -> np.ndarray:
    """Allocates in host memory if `budget` (in bytes) allows it, and otherwise memory-maps an unlinked file."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count <= MAX_BUDGET_FRACTION * budget:
        return allocate_aligned_zeros(shape, dtype)
    directory = get_cache_directory("scratch")
    if byte_count > shutil.disk_usage(directory).free:  # Writing to a mapping on a full disk kills the process.
        raise InputError(
            f"{shape[0]:,} x {shape[1]:,} features need {byte_count / 1e9:.3g} GB, which neither the memory budget "
            f"(see memory_gb) nor the disk of {directory} has (see JAXLIN_CACHE)"
        )
    with tempfile.TemporaryFile(dir=directory) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
