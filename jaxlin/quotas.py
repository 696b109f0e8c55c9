"""Memory and CPU limits set by cgroups or Slurm, which are often far below the machine's totals."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and of its ancestors, whose limits all apply."""
    with contextlib.suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # cgroup v2 lists no controller.
                cgroup = PurePosixPath(path.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / directory for directory in (cgroup, *cgroup.parents))


def _read_limits(*paths: Path) -> list[int]:
    """Returns the files' integers, or [] if a file is missing or contains "max" or -1, which mean no limit."""
    try:
        limits = [int(token) for path in paths for token in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return limits if min(limits, default=0) > 0 else []


def _get_slurm_limit(name: str) -> float:
    """Returns SLURM_`name`, or infinity if it is unset or 0, which means no limit."""
    text = os.environ.get(f"SLURM_{name}", "")
    return (int(text) if text.isdecimal() else 0) or math.inf


def get_memory_limit() -> float:
    """Returns the lowest limit in bytes, or infinity."""
    paths = [
        directory / name
        for directory in _iter_cgroup_directories("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    cgroup_limits = [limit for path in paths for limit in _read_limits(path)]
    slurm_megabytes = min(
        _get_slurm_limit("MEM_PER_NODE"), _get_slurm_limit("MEM_PER_CPU") * _get_slurm_limit("CPUS_ON_NODE")
    )
    return min([slurm_megabytes * 2**20, *cgroup_limits])


def get_core_limit() -> float:
    """Returns the lowest limit in cores, rounded up, or infinity."""
    quotas_and_periods = [
        _read_limits(directory / "cpu.max")
        or _read_limits(directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us")
        for directory in _iter_cgroup_directories("cpu")
    ]
    cgroup_limits = [math.ceil(quota / period) for quota, period in filter(None, quotas_and_periods)]
    return min([_get_slurm_limit("CPUS_PER_TASK"), _get_slurm_limit("CPUS_ON_NODE"), *cgroup_limits])
