"""The public `minimize`: input validation for the on-device solver loop."""

import numbers
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlin import forks
from jaxlin.compilation.programs import cached_jit
from jaxlin.core import device_loop
from jaxlin.core.objective import BIASES, ObjectiveConfig, Params
from jaxlin.data.sparse import is_sparse
from jaxlin.data.tensors import to_array
from jaxlin.errors import InputError
from jaxlin.tuning import loss_resolution

_cached_minimize = cached_jit(device_loop.minimize, static_count=2)


def _require_shape(name: str, array: ArrayLike, expected_shape: tuple[int, ...]) -> None:
    if jnp.shape(array) != expected_shape:
        raise InputError(f"{name} must have the shape {list(expected_shape)}, not {list(jnp.shape(array))}")


def minimize(
    x: object,
    y: object,
    lam: ArrayLike,
    loss: object,
    classes: int = 10,
    bias: str = "free",
    weights: object = None,
    init: Iterable[object] | None = None,
    tol: ArrayLike = 1e-4,
    max_passes: ArrayLike = 5000,
) -> device_loop.Solution:
    """Minimizes `objective` on the device that holds the arrays, and certifies the result by its duality gap.

    It is safe under `jit`, and under `vmap` over any of `x`, `y`, `lam`, `weights` and `init`.

    Args:
      x: Dense features, shape [rows, features]. They are not scaled.
      y: Class indices, shape [rows].
      lam: The regularization strength, a positive scalar.
      loss: A loss name or object. Static.
      classes: The number of classes. Static.
      bias: The bias mode, as for `solve`. Static.
      weights: Sample weights, shape [rows]. Uniform by default.
      init: Initial weights, shape [classes, features], and bias, shape [classes]. Zeros by default.
      tol: The relative duality gap at which the solver stops.
      max_passes: The limit on passes over the data.

    Returns:
      The solution. An invalid value that cannot be checked on the host, such as a label out of range in a device
      array, gives a NaN objective and `converged=False`.

    Raises:
      InputError: If an argument has an invalid shape or value.
    """
    forks.check_fork_safety()
    if is_sparse(x):
        raise InputError("minimize takes dense arrays, but x is sparse; use solve")
    features = to_array(x)
    labels = to_array(y)
    if bias not in BIASES:
        raise InputError(f"bias must be one of {', '.join(BIASES)}, not {bias!r}")
    if not isinstance(classes, numbers.Integral) or classes < 2:
        raise InputError(f"classes must be a whole number of at least 2, known before tracing, not {classes!r}")
    if features.ndim != 2 or not features.size:
        raise InputError(f"x must have the shape [rows, features] and not be empty, not {list(features.shape)}")
    row_count, feature_count = features.shape
    for name, value in {"lam": lam, "tol": tol, "max_passes": max_passes}.items():
        _require_shape(name, value, ())
        if isinstance(value, numbers.Real) and not 0 < float(value) < float("inf"):
            raise InputError(f"{name} must be finite and above 0, not {value}")
    _require_shape("y", labels, (row_count,))
    if isinstance(labels, np.ndarray) and not np.isin(labels, np.arange(classes)).all():
        raise InputError(f"y must hold class indices from 0 to {classes - 1}, as classes={classes}")
    # The defaults are arrays, so that calls with and without `weights` or `init` share an executable.
    sample_weights = np.ones(row_count, np.float32) if weights is None else to_array(weights)
    if init is None:
        init = np.zeros((classes, feature_count), np.float32), np.zeros(classes, np.float32)
    initial_params = Params(*map(to_array, init))
    _require_shape("weights", sample_weights, (row_count,))
    _require_shape("init's weights", initial_params.w, (classes, feature_count))
    _require_shape("init's bias", initial_params.b, (classes,))
    objective_config = ObjectiveConfig(loss_resolution.resolve_loss(loss), bias)
    loss_resolution.require_solver_support(objective_config.loss, classes)
    arrays = features, labels, lam, sample_weights, initial_params, tol, max_passes
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))
    run_solver = device_loop.minimize if is_traced else _cached_minimize
    return run_solver(objective_config, int(classes), *arrays)
