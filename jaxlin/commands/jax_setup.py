"""The global JAX configuration of a command. The library functions never change it."""

import contextlib
import os

from jaxlin.commands import cluster
from jaxlin.commands.flags import Flags
from jaxlin.errors import InputError
from jaxlin.host import ALLOWED_CORE_COUNT, WORKER_COUNT

MAX_CPU_DEVICES = 256


def define_flags(flags: Flags) -> None:
    flags.add_flag("coordinator", None, str, "For several hosts: process 0's HOST:PORT, or auto on a TPU pod or Slurm.")
    flags.add_flag("processes", None, int, "For several hosts: the number of processes.")
    flags.add_flag("process_id", None, int, "For several hosts: this process's index, from 0.")


def configure_jax(
    is_descent: bool = False,
    device_count: int | None = None,
    coordinator: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
) -> None:
    """Sets JAX's thread and CPU device counts, and joins the cluster. It has no effect after the first computation."""
    is_given = [value is not None for value in (coordinator, process_count, process_id)]
    is_valid_cluster = all(is_given) and 0 <= (process_id or 0) < (process_count or 0)
    if coordinator != "auto" and any(is_given) and not is_valid_cluster:
        raise InputError("several hosts need --coordinator=HOST:PORT, --processes=N and --process_id from 0 to N-1")
    if (device_count or 0) > MAX_CPU_DEVICES * (process_count or 1):
        raise InputError(f"devices may be at most {MAX_CPU_DEVICES} for each process, not {device_count} in total")
    # XLA sizes its thread pools by this variable, and does not detect quotas.
    os.environ.setdefault("PJRT_NPROC", str(ALLOWED_CORE_COUNT))
    import jax

    is_preset = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if device_count or (is_descent and not is_preset):
        # For descent, one device per core is faster than one multithreaded device, because each core has its own cache.
        local_device_count = -(-device_count // (process_count or 1)) if device_count else WORKER_COUNT
        with contextlib.suppress(RuntimeError):  # Raised if JAX is already initialized.
            jax.config.update("jax_num_cpu_devices", local_device_count)
    if coordinator:
        cluster.join_cluster(coordinator, process_count, process_id)
