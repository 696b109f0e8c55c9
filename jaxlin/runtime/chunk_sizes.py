"""Plans the block size and shard capacity of dense rows, and whether they stay resident on the devices."""

import math
from typing import NamedTuple

import numpy as np

from jaxlin.data.allocation import ALIGNMENT
from jaxlin.host import WORKER_COUNT
from jaxlin.runtime.devices import MIN_WORK_PER_DEVICE, Devices

MAX_RESIDENT_FRACTION = 0.7  # Of the unreserved budget. Larger feature matrices are streamed.
CORE_CACHE_ELEMENTS = 2**18  # A float32 block of this size fits in a CPU core's private cache.
SHARED_CACHE_ELEMENTS = 2**20  # A float32 block of this size fits in the cache that the cores share.


class ChunkSizes(NamedTuple):
    worker_count: int  # Chunks that are processed concurrently on one CPU device.
    block_size: int  # Rows per block.
    shard_capacity: int  # Rows per shard, including padding.
    is_resident: bool


def _round_up_to_bucket(row_count: float) -> int:
    """Rounds up to 1024, 4096, 16384, ... Row counts in the same bucket share compiled programs."""
    return 1024 * 4 ** max(0, math.ceil(math.log(row_count / 1024, 4)))


def _round_down_to_power_of_two(value: float, minimum: int) -> int:
    return max(1 << max(0, int(value).bit_length() - 1), minimum)


def plan_chunk_sizes(
    row_count: int,
    feature_count: int,
    itemsize: int,
    scores_per_row: int,
    devices: Devices,
    reserved_bytes: float,
    is_single_pass: bool,
) -> ChunkSizes:
    """Returns sizes that fit the memory budget. `DeviceRows` describes the arguments.

    Raises:
      InputError: If even the smallest blocks exceed the budget.
    """
    row_bytes = feature_count * itemsize
    scratch_bytes = 4 * (2 * feature_count + 6 * scores_per_row)  # One scaled row, and temporaries for its scores.
    min_bytes = devices.count * ALIGNMENT * (scratch_bytes + 3 * row_bytes)
    devices.require_memory("this run", reserved_bytes + min_bytes)
    free_bytes = devices.budget - reserved_bytes
    is_resident = not is_single_pass and row_count * row_bytes <= MAX_RESIDENT_FRACTION * free_bytes

    # On a single CPU device, one chunk per core gives the same parallelism as one device per core.
    max_workers = min(WORKER_COUNT, free_bytes // min_bytes) if devices.is_cpu and devices.count == 1 else 1
    work = row_count * (feature_count + 20) * scores_per_row
    worker_count = int(np.clip(work // MIN_WORK_PER_DEVICE, 1, max_workers))
    rows_per_worker = math.ceil(row_count / devices.count / worker_count)
    bytes_per_worker = free_bytes / devices.count / worker_count

    if devices.is_cpu:  # A block should fit in the cache, but have enough rows to amortize packing the weights.
        min_block_size = min(256, SHARED_CACHE_ELEMENTS // feature_count) if scores_per_row <= 32 else 1024
        cached_block_size = max(CORE_CACHE_ELEMENTS // (feature_count + 8 * scores_per_row), min_block_size)
        target_block_size = min(cached_block_size, max(256, rows_per_worker / 4), 2048)
        max_chunk_bytes = 2**27 if is_resident else 2**26
    else:  # Use few blocks, because each costs about a dozen kernel launches.
        target_block_size = min(2**17, max(256, rows_per_worker / 2), 2**30 / scratch_bytes)
        max_chunk_bytes = 2**31
    block_size = _round_down_to_power_of_two(min(target_block_size, bytes_per_worker / 4 / scratch_bytes), ALIGNMENT)

    # Streaming keeps three chunks in memory: one in use, one being loaded and one being freed.
    chunk_bytes = min(max_chunk_bytes, bytes_per_worker / 8)
    max_capacity = _round_down_to_power_of_two(chunk_bytes / max(row_bytes, 4 * scores_per_row), block_size)
    shard_capacity = max(block_size, min(max_capacity, _round_up_to_bucket(rows_per_worker)))
    return ChunkSizes(worker_count, block_size, shard_capacity, is_resident)
