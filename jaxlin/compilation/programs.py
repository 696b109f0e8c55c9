"""`cached_jit`: `jax.jit` for the functions that the host calls, with executables that are kept between processes.

One such function cannot be called from inside another. A call with a `jax.ShapeDtypeStruct` among its arguments runs
nothing: it returns the shapes of the results at once, while another thread compiles. So a caller can precompile several
programs in parallel.
"""

import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax import ShapeDtypeStruct
from jax.extend.backend import get_default_device, register_backend_cache
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding

from jaxlin import source_files
from jaxlin.array_types import PyTree
from jaxlin.compilation import cache_key, disk_cache
from jaxlin.compilation.compiler_options import CallFrequency, get_compiler_options
from jaxlin.host import WORKER_COUNT

# On a CPU a program takes about 80 memory mappings, and Linux aborts a process that needs more than 65,530.
MAX_PROGRAMS = 300
CONFIG: Any = jax.config  # Its attributes are created at run time.

type TreeFunction = Callable[..., PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class JitSpec:
    """The arguments of `cached_jit`."""

    function: TreeFunction
    static_count: int
    donate_argnums: tuple[int, ...]
    call_frequency: CallFrequency
    returns_infinity: bool


class _Program(NamedTuple):
    result_shapes: PyTree
    executable: concurrent.futures.Future[jax.stages.Compiled]


class _MemoryCache(NamedTuple):
    by_shapes: dict[Hashable, _Program]
    by_call: dict[Hashable, TreeFunction]  # The same programs, under keys that are faster to compute.
    by_cache_key: dict[str, _Program]  # A later fit with the same traced code finds them here.
    precompiled_keys: set[Hashable]


@functools.cache
def _get_memory_cache() -> _MemoryCache:
    return _MemoryCache({}, {}, {}, set())


clear_programs = _get_memory_cache.cache_clear  # Frees every program that is not running.
register_backend_cache(_get_memory_cache, "jaxlin's programs")  # So does `jax.clear_caches`.
_lock = threading.RLock()


@functools.cache
def _get_compiler_pool() -> concurrent.futures.Executor:
    """It is separate from the host's pool, whose threads wait for these."""
    return concurrent.futures.ThreadPoolExecutor(WORKER_COUNT)


def _is_committed(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.committed


def _find_devices(static_arguments: tuple, leaves: list[jax.Array]) -> list[jax.Device]:
    """Returns the devices of a mesh in the call, or else those that its arrays are committed to."""
    shardings = [leaf.sharding for leaf in leaves if _is_committed(leaf)]
    meshes = [argument for argument in static_arguments if isinstance(argument, Mesh)]
    meshes += [each.mesh for each in shardings if isinstance(each, NamedSharding) and isinstance(each.mesh, Mesh)]
    if meshes:
        return list(meshes[0].devices.flat)
    return sorted(shardings[0].device_set, key=lambda device: device.id) if shardings else [get_default_device()]


def _get_sharded_shape(leaf: jax.Array, devices: list[jax.Device]) -> ShapeDtypeStruct:
    sharding = leaf.sharding if _is_committed(leaf) else None
    if len(devices) == 1:  # All shardings are then equivalent, so they share a program.
        sharding = make_single_device_sharding(devices[0])
    array_type = jax.typeof(leaf)
    return ShapeDtypeStruct(array_type.shape, array_type.dtype, sharding=sharding, weak_type=array_type.weak_type)


def _create_jit(spec: JitSpec, static_arguments: tuple) -> jax.stages.Wrapped:
    # JAX caches a trace for as long as its function lives, so each program gets a new function.
    def call_function(*arguments: PyTree) -> PyTree:
        return spec.function(*static_arguments, *arguments)

    call_function.__name__ = spec.function.__name__
    return jax.jit(call_function, donate_argnums=[index - spec.static_count for index in spec.donate_argnums])


def _start_compilation(spec: JitSpec, static_arguments: tuple, shapes: tuple, devices: list[jax.Device]) -> _Program:
    """Starts to load the program from the disk cache, or else to compile it."""
    element_count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    is_x64 = CONFIG.jax_enable_x64
    options = get_compiler_options(devices[0].platform, spec.call_frequency, element_count)
    settings = spec.donate_argnums, options, is_x64, CONFIG.jax_default_matmul_precision

    @functools.cache
    def lower_program() -> jax.stages.Lowered:
        with jax.enable_x64(is_x64):  # The setting is per thread.
            return _create_jit(spec, static_arguments).lower(*shapes)

    source_key = cache_key.compute_source_key(spec.function, static_arguments, shapes, devices, settings)
    key = source_key or cache_key.compute_traced_key(spec.function.__name__, lower_program(), shapes, devices, settings)
    programs = _get_memory_cache().by_cache_key
    if key in programs:
        return programs[key]
    path = disk_cache.get_entry_path(key) if key else None

    def compile_program() -> jax.stages.Compiled:
        executable = lower_program().compile(options)
        if path and (not source_key or source_files.is_source_unchanged()):  # Tracing may have imported modules.
            disk_cache.write_entry(path, get_shapes(lower_program().out_info), executable)
        return executable

    pool = _get_compiler_pool()
    if path and (entry := disk_cache.read_entry(path)):
        future = pool.submit(lambda: disk_cache.load_executable(entry, shapes, devices) or compile_program())
        program = _Program(entry.result_shapes, future)
    else:
        program = _Program(get_shapes(lower_program().out_info), pool.submit(compile_program))
    if key:
        programs[key] = program
    return program


def _get_program(spec: JitSpec, static_arguments: tuple, arguments: tuple) -> _Program:
    leaves, structure = jax.tree.flatten(arguments)
    devices = _find_devices(static_arguments, leaves)
    shapes = [_get_sharded_shape(leaf, devices) for leaf in leaves]
    key = (spec, static_arguments, structure, CONFIG.jax_enable_x64, *shapes, *devices)
    with _lock:
        if (program := _get_memory_cache().by_shapes.get(key)) is None:
            if len(_get_memory_cache().by_shapes) >= MAX_PROGRAMS:
                clear_programs()
            program = _start_compilation(spec, static_arguments, jax.tree.unflatten(structure, shapes), devices)
            _get_memory_cache().by_shapes[key] = program
        return program


def _get_leaf_key(leaf: PyTree) -> object:
    if hasattr(leaf, "aval"):
        return leaf.aval, leaf.sharding
    return (type(leaf), leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else type(leaf)


def get_shapes(tree: PyTree) -> PyTree:
    def get_shape(leaf: jax.Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))

    return jax.tree.map(get_shape, tree)


def has_abstract_arrays(tree: PyTree) -> bool:
    return any(isinstance(leaf, ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def _is_debugging() -> bool:
    return CONFIG.jax_debug_nans or CONFIG.jax_debug_infs


def _get_executable(spec: JitSpec, static_arguments: tuple, arguments: tuple) -> TreeFunction:
    leaves, structure = jax.tree.flatten(arguments)
    settings = CONFIG.jax_enable_x64, CONFIG.jax_default_device, _is_debugging()
    key = (spec, static_arguments, structure, settings, *map(_get_leaf_key, leaves))
    if (executable := _get_memory_cache().by_call.get(key)) is not None:
        return executable
    if _is_debugging():  # Only `jax.jit` reruns a call to find the operation that produced a value.
        executable = _create_jit(dataclasses.replace(spec, donate_argnums=()), static_arguments)
    else:
        program = _get_program(spec, static_arguments, arguments)
        if has_abstract_arrays(leaves):
            return lambda *_: program.result_shapes
        if program.executable.exception():  # It may have lacked memory, so a later call compiles again.
            clear_programs()
        executable = program.executable.result()
    _get_memory_cache().by_call[key] = executable
    return executable


def _call_program(spec: JitSpec, *all_arguments: PyTree) -> PyTree:
    if CONFIG.jax_debug_infs and spec.returns_infinity:
        with jax.debug_infs(False):
            return _call_program(spec, *all_arguments)
    static_arguments = all_arguments[: spec.static_count]
    arguments = all_arguments[spec.static_count :]
    # The caller's host arrays are meant to be uploaded, so that transfer is explicit.
    with jax.transfer_guard_host_to_device("allow"):
        if CONFIG.jax_disable_jit or _is_debugging():  # The function may run eagerly, and then needs JAX's arrays.
            arguments = jax.tree.map(jax.numpy.asarray, arguments)
        if CONFIG.jax_disable_jit:
            return spec.function(*static_arguments, *arguments)
        return _get_executable(spec, static_arguments, arguments)(*arguments)


def cached_jit(
    function: TreeFunction,
    static_count: int = 0,
    donate_argnums: tuple[int, ...] = (),
    call_frequency: CallFrequency = CallFrequency.MEDIUM,
    returns_infinity: bool = False,
) -> TreeFunction:
    """Compiles `function` for each combination of static arguments and array shapes, as `jax.jit` does.

    Args:
      function: A pure function of positional arguments.
      static_count: The number of leading arguments that are hashable and compiled in.
      donate_argnums: The indices of the arguments whose buffers a call may reuse.
      call_frequency: How often it runs, which sets the compiler's optimization level.
      returns_infinity: Whether its results hold infinity as a sentinel, which `jax.debug_infs` must not report.

    Returns:
      The compiled function.
    """
    spec = JitSpec(function, static_count, donate_argnums, call_frequency, returns_infinity)
    return functools.wraps(function)(functools.partial(_call_program, spec))


def precompile_once(key: Hashable, call_with_shapes: Callable[[], object]) -> None:
    """Runs `call_with_shapes`, which calls programs on abstract arrays, unless it has run for this `key`."""
    keys = _get_memory_cache().precompiled_keys
    if key not in keys and not (CONFIG.jax_disable_jit or _is_debugging()):
        keys.add(key)
        call_with_shapes()
