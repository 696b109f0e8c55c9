"""A program's cache key: a digest of all that its executable depends on.

The key of jaxlin's own code follows from the source files, so a cache hit needs no tracing. Any other code may read
state that has changed, so its key is a digest of the traced program.
"""

import dataclasses
import enum
import functools
import hashlib
import importlib.util
import os
import secrets
import sys
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxlib import version, xla_client

import jaxlin
from jaxlin import source_files

# Their versions are in every key, so their functions are identified by name.
VERSIONED_PACKAGES = ("jaxlin", "jax", "numpy")
CORE_DEPENDENCIES = {*VERSIONED_PACKAGES, "jaxlib", *sys.stdlib_module_names}
COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# An executable refers to these without containing them: Python callbacks, and constants that are passed as arguments.
EXTERNAL_STATE_MARKERS = ("callback", "jax.const", "is_host_transfer = true")


class _OpaqueValueError(Exception):
    """A static argument is not identified by its name and fields."""


def _get_package_name(code: object) -> str:
    """A wrapper may copy another function's `__module__`, but not its globals."""
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)
    return str(module).partition(".")[0]


def _is_versioned(code: object) -> bool:
    return _get_package_name(code) in VERSIONED_PACKAGES


def _describe_value(value: object) -> object:
    """Returns plain values whose `repr` is the same in every process."""
    if value is None or isinstance(value, str | int | float | np.generic | np.dtype | enum.Enum):
        return value
    if isinstance(value, tuple):
        return tuple(map(_describe_value, value))
    if isinstance(value, Mesh):
        return value.device_ids.tolist()
    if dataclasses.is_dataclass(value) and _is_versioned(type(value)):
        return _describe_value((type(value), *vars(value).values()))
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "<unnamed>")
    if callable(value) and _is_versioned(value) and "<" not in name:  # A lambda or a closure may capture anything.
        return value.__module__, name
    raise _OpaqueValueError


def _is_core_patched() -> bool:
    """Whether a function or method of the core was replaced in memory, as a notebook or a test may do."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jaxlin.core.")]
    members = [member for module in modules for member in vars(module).values()]
    classes = [member for member in members if isinstance(member, type) and _is_versioned(member)]
    members += [method for own in classes for name, method in vars(own).items() if not name.startswith("_")]
    return any(_get_package_name(member) not in CORE_DEPENDENCIES for member in members if callable(member))


@functools.cache
def _describe_platform(devices: tuple[jax.Device, ...]) -> str | None:
    """Returns the library versions and the hardware, or None if the devices do not report theirs."""
    try:
        topology = xla_client.get_topology_for_devices(list(devices)).fingerprint()
    except jax.errors.JaxRuntimeError:
        return None
    versions = [sys.version, devices[0].client.platform_version]
    versions += [package.__version__ for package in (jaxlin, np, jax, version)]
    variables = [os.environ.get(name) for name in COMPILER_VARIABLES]
    return repr((topology, [device.id for device in devices], versions, variables))


@functools.cache
def _describe_source() -> str:
    """optax is slow to import, so the modification time of its file substitutes for its version."""
    optax = importlib.util.find_spec("optax")
    optax_time = os.stat(optax.origin).st_mtime_ns if optax and optax.origin else None
    return repr((source_files.VERSIONS_AT_IMPORT, optax_time))


def _compute_key(name: str, code: str, arguments: tuple, devices: list[jax.Device], options: object) -> str | None:
    if (platform := _describe_platform(tuple(devices))) is None:
        return None
    text = repr((code, jax.tree.flatten(arguments), options, platform))
    return f"{name.strip('_')}-{hashlib.sha256(text.encode()).hexdigest()}"


def compute_source_key(
    function: Callable[..., object],
    static_arguments: tuple[Hashable, ...],
    arguments: tuple,
    devices: list[jax.Device],
    options: object,
) -> str | None:
    """Identifies a program without tracing it.

    Args:
      function: The function to compile.
      static_arguments: The values that are compiled in.
      arguments: The shapes and types of the other arguments.
      devices: The devices that run it.
      options: Plain values that affect compilation.

    Returns:
      The key, or None if the source files as they were imported do not determine the program.
    """
    if _is_core_patched() or not source_files.is_source_unchanged():
        return None
    try:
        call = _describe_value((function, static_arguments))
    except _OpaqueValueError:
        return None
    return _compute_key(function.__name__, repr(call) + _describe_source(), arguments, devices, options)


def compute_traced_key(
    name: str, lowered: jax.stages.Lowered, arguments: tuple, devices: list[jax.Device], options: object
) -> str | None:
    """Identifies a traced program, or returns None if its result also depends on state outside its code."""
    code = lowered.as_text()
    if any(marker in code for marker in EXTERNAL_STATE_MARKERS):
        return None
    return _compute_key(name, code + repr(lowered.out_tree), arguments, devices, options)


def hash_traced_function(function: Callable[..., object], *shapes: object) -> str:
    """Returns a digest of what `function` computes now. One that calls back into Python never gets the same twice."""
    lowered: Any = jax.jit(function).lower(*shapes)
    code = lowered.as_text()
    digest = hashlib.sha256(code.encode() + secrets.token_bytes(16 * ("callback" in code)))
    for constant in lowered._lowering.const_args:  # Large constants are not in the text, and have no public accessor.
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()[:16]
