"""Device selection, memory budgets, and transfers between hosts and devices."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxlin.array_types import DenseArray, PyTree
from jaxlin.compilation.programs import cached_jit
from jaxlin.data.scaling import Scaling
from jaxlin.errors import InputError
from jaxlin.host import get_host_memory_budget, require_memory
from jaxlin.options import Options
from jaxlin.runtime.blas import limit_blas_threads

DEVICE_AXIS = "devices"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(DEVICE_AXIS)
MIN_WORK_PER_DEVICE = 1e7  # Multiply-adds per call. Below this, dispatching to another device costs more than it saves.

jax.tree_util.register_dataclass(Scaling)  # Registered here because the data layer must be importable without JAX.


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of a run and their memory budget.

    Attributes:
      mesh: A one-dimensional mesh, with the axis `DEVICE_AXIS`.
      budget: Available bytes, summed over the mesh.
      host_bytes: On a CPU, the size of the host arrays, which is already subtracted from `budget`. Otherwise 0.
    """

    mesh: Mesh
    budget: float
    host_bytes: float = 0

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def is_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    def resolve_precision(self, requested: str | None) -> str:
        """Returns the matmul precision to use. Reduced precision is no faster on a CPU."""
        return "float32" if self.is_cpu or requested is None else requested

    def require_memory(self, description: str, needed_bytes: float) -> None:
        require_memory(description, needed_bytes + self.host_bytes, self.budget + self.host_bytes)

    def allocate_zeros(self, shape: tuple[int, ...], dtype: DTypeLike, spec: PartitionSpec = REPLICATED) -> jax.Array:
        return _allocate_zeros(self.mesh, spec == SHARDED, shape, np.dtype(dtype))

    def assemble_shards(self, load_shard: Callable[[int, jax.Device], DenseArray]) -> jax.Array:
        """Builds an array sharded on its first axis, calling `load_shard(index, device)` for each local device."""
        sharding = NamedSharding(self.mesh, SHARDED)
        shards = [
            jax.device_put(load_shard(index, device), device)
            for index, device in enumerate(self.mesh.devices.flat)
            if device in sharding.addressable_devices
        ]
        shape = (self.count * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def put_arrays(self, tree: PyTree, spec: PartitionSpec = REPLICATED) -> PyTree:
        """Transfers host arrays to the devices. Every process must pass the same values."""
        sharding = NamedSharding(self.mesh, spec)
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__),
            tree,
        )


@functools.partial(cached_jit, static_count=4)
def _allocate_zeros(mesh: Mesh, is_sharded: bool, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    sharding = NamedSharding(mesh, SHARDED if is_sharded else REPLICATED)
    return jax.lax.with_sharding_constraint(jax.lax.full(shape, 0, dtype), sharding)


def _fetch_array(array: ArrayLike) -> np.ndarray:
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def fetch_to_host(tree: PyTree) -> PyTree:
    """Converts device arrays to NumPy arrays. Every process receives all shards."""
    if jax.default_backend() != "cpu" and jax.process_count() == 1:
        return jax.device_get(tree)  # Overlaps the transfers of all leaves.
    return jax.tree.map(_fetch_array, tree)


def broadcast_from_leader(content: bytes) -> bytes:
    """Returns the `content` of process 0 on every process."""
    if jax.process_count() == 1:
        return content
    size_parts = np.array(divmod(len(content), 2**30), np.int32)  # The size may exceed int32.
    high, low = multihost_utils.broadcast_one_to_all(size_parts).tolist()
    padded_size = high * 2**30 + low + 1
    buffer = np.frombuffer(content.ljust(padded_size)[:padded_size], np.uint8)
    return multihost_utils.broadcast_one_to_all(buffer).astype(np.uint8).tobytes()[:-1]


def reduce_max_over_processes(value: int) -> int:
    """Returns the maximum of `value` over all processes, so that all react to an event that one has observed."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


@functools.cache
def _get_mesh(device_count: int) -> Mesh:
    return Mesh(np.array(jax.devices()[:device_count]), (DEVICE_AXIS,), axis_types=(AxisType.Auto,))


def choose_devices(
    options: Options, work: float, max_devices: float = np.inf, max_cpu_devices: float = np.inf, host_bytes: float = 0
) -> Devices:
    """Selects `options.devices` devices or, by default, as many as `work` can keep busy.

    A multi-host run always uses all devices.

    Args:
      options: Provides `devices` and `memory_gb`.
      work: Multiply-adds per call.
      max_devices: Limits the count, even if `options.devices` is set.
      max_cpu_devices: Limits the default count on a CPU.
      host_bytes: The size of the host arrays, which counts against a CPU's budget.

    Raises:
      InputError: If `options.devices` exceeds the available count, or differs from it in a multi-host run.
    """
    available_count = jax.device_count()
    if options.devices and options.devices > available_count:
        raise InputError(
            f"devices={options.devices}, but JAX has {available_count}. On a CPU, set the environment "
            "variable JAX_NUM_CPU_DEVICES before JAX starts"
        )
    if jax.process_count() > 1 and options.devices not in (None, available_count):
        raise InputError(
            f"devices={options.devices}, but a run on {jax.process_count()} hosts uses all of their {available_count} "
            "devices. Omit devices, or limit the devices that each process sees"
        )
    is_cpu = jax.default_backend() == "cpu"
    default_count = min(work // MIN_WORK_PER_DEVICE, max_cpu_devices if is_cpu else np.inf)
    device_count = int(max(1, min(available_count, max_devices, options.devices or default_count)))
    mesh = _get_mesh(available_count if jax.process_count() > 1 else device_count)

    bytes_limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if bytes_limit and not options.memory_gb:
        budget = 0.8 * bytes_limit * mesh.size
    else:
        budget = get_host_memory_budget(options.memory_gb)
    host_bytes = host_bytes if is_cpu else 0
    leader_budget = float(broadcast_from_leader(repr(budget - host_bytes).encode()))
    return Devices(mesh, leader_budget, host_bytes)


def has_float64() -> bool:
    return jax.default_backend() != "tpu"


@contextlib.contextmanager
def enter_fit_context() -> Iterator[None]:
    """Configures JAX and BLAS for the duration of one fit.

    float64 is enabled, so that float64 features keep their precision until they are centered. BLAS is limited to one
    thread, because its idle threads spin on the cores that XLA needs. The transfer guard is lifted, because calling a
    fit is an explicit request to transfer its data and its result.
    """
    with jax.enable_x64(has_float64()), jax.transfer_guard("allow"), limit_blas_threads():
        yield
