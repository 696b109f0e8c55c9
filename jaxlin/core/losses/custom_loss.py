"""Adapts a user-defined loss to the `Loss` protocol, and checks the assumptions that the solver makes about it."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlin.core.losses.interface import (
    Loss,
    NonsmoothLoss,
    compute_affine_minorant,
    compute_duals,
    compute_score_differences,
    compute_score_gradient,
    make_label_mask,
)
from jaxlin.core.losses.registry import is_builtin_loss

CHECK_ROW_COUNT = 512
TOLERANCE = 1e-3  # Relative. An incorrect formula has a much larger error, and float32 rounding a much smaller one.


def _require_valid_margin(margin: float) -> None:
    if not 0 < margin < math.inf:
        raise ValueError(f"a loss's margin must be finite and above 0, not {margin}")


class CustomLoss:
    """Wraps a user-defined loss, adding default attributes and support for an axis after the class axis.

    Each fit creates a new instance, which compares by identity, so the fit traces the current state of the object.
    """

    def __init__(self, wrapped: Any) -> None:
        if isinstance(wrapped, type) or not hasattr(wrapped, "value"):
            raise ValueError("a loss must be an object, not a class or a function, with a method value(scores, labels)")
        self.wrapped = wrapped
        self.name = str(getattr(wrapped, "name", type(wrapped).__name__))
        self.has_probabilities = bool(getattr(wrapped, "has_probabilities", False))
        self.margin = float(getattr(wrapped, "margin", 1))
        _require_valid_margin(self.margin)
        self.lam_factor = float(getattr(wrapped, "lam_factor", 1 / (3 * self.margin)))
        self.smooth = bool(getattr(wrapped, "smooth", True))

    def steepness(self, classes: int) -> float:
        conservative_default = 2 * math.sqrt(classes) / self.margin
        return self.wrapped.steepness(classes) if hasattr(self.wrapped, "steepness") else conservative_default

    def __getattr__(self, name: str) -> Callable[..., Array]:
        """Returns the wrapped object's method, extended from scores [N, C] to the scores [K, C, B] of a batch."""
        method = getattr(self.__dict__.get("wrapped"), name)

        def call_method(scores: Array, *args: Array) -> Array:
            if scores.ndim == 2:  # A fit enables float64, so a constant in the method may promote the result.
                return method(scores, *args).astype(scores.dtype)
            args = tuple(jnp.broadcast_to(arg, (*arg.shape[:-1], scores.shape[2])) for arg in args)
            return jax.vmap(call_method, -1, -1)(scores, *args)

        return call_method


def wrap_loss(loss: Any) -> Loss:
    """Returns a built-in loss unchanged, and any other object, including a subclass of one, as a `CustomLoss`."""
    if not is_builtin_loss(loss):
        return CustomLoss(loss)
    _require_valid_margin(loss.margin)
    return loss


def find_descent_violation(loss: Loss, class_count: int) -> str | None:
    """Returns a message if `loss` violates a requirement of gradient descent, and otherwise None."""
    if not isinstance(loss, CustomLoss):
        return None
    row_count = class_count + 1
    scores = np.zeros((row_count, class_count), np.float32)
    labels = np.zeros(row_count, np.int32)
    shape = jax.eval_shape(loss.value, scores, labels).shape
    if shape == (row_count,):
        return None
    return f"its value must give one number a row, not shape {list(shape)} for {row_count} rows"


def _check_assumptions(
    loss: Loss, scores: Array, perturbed_scores: Array, labels: Array, dual_steps: Array
) -> dict[str, Array]:
    """Evaluates the assumptions of the duality gap at `scores`.

    Args:
      loss: The loss to check.
      scores: Random scores, shape [N, C].
      perturbed_scores: `scores` plus noise, shape [N, C].
      labels: Class indices, shape [N].
      dual_steps: Perturbations of the duals in [-1, 1], in units of `loss.room`, shape [N, C].

    Returns:
      For each assumption, its error message and a boolean array that is true where it holds.
    """
    value = loss.value(scores, labels)
    gradient = compute_score_gradient(loss, scores, labels)
    duals = compute_duals(loss, scores, labels)
    magnitude = jnp.abs(value) + jnp.abs(gradient * compute_score_differences(scores, labels)).sum(1)
    max_error = TOLERANCE * (magnitude + TOLERANCE * loss.margin)

    feasible_duals = duals
    if not loss.smooth:
        width = jnp.full_like(scores[:, :1], loss.margin)
        for point in (scores, perturbed_scores):
            feasible_duals = cast(NonsmoothLoss, loss).smoothed_duals(point, labels, feasible_duals, width)
    perturbed_duals = feasible_duals + dual_steps * loss.room(feasible_duals)
    minorant_excesses = [
        compute_affine_minorant(loss, point, labels, perturbed_duals)
        - loss.value(point, labels) * (1 + TOLERANCE)
        - max_error
        for point in (scores, perturbed_scores, 30 * scores, -30 * scores)
    ]

    is_shift_invariant = jnp.abs(gradient.sum(1)) <= TOLERANCE * (1 + duals.sum(1))
    fenchel_young_residual = jnp.abs(value - compute_affine_minorant(loss, scores, labels, duals))
    return {
        "its value must be finite and not negative": jnp.isfinite(value) & (value >= -max_error),
        "it must depend on differences of scores alone": is_shift_invariant,
        "it must never fall as a wrong class's score rises": duals >= 0,
        "its conjugate does not belong to its value": fenchel_young_residual <= max_error,
        "its room must be 0 at each row's label": ~make_label_mask(scores, labels) | (perturbed_duals == 0),
        "it must be convex, and its room must keep duals valid": jnp.stack(minorant_excesses) <= 0,
    }


@functools.lru_cache(maxsize=1)
def find_solver_violation(loss: Loss, class_count: int) -> str | None:
    """Returns a message if `loss` violates an assumption of the solver at random scores of several magnitudes."""
    if not isinstance(loss, CustomLoss):
        return None
    curvature_methods = ("curvature",) if loss.smooth else ("smoothed_duals", "smoothed_curvature")
    required_methods = ("conjugate", "room", *curvature_methods)
    if missing_methods := [name for name in required_methods if not hasattr(loss.wrapped, name)]:
        return f"it has no method {', '.join(missing_methods)}"

    rng = np.random.default_rng(0)
    shape = (CHECK_ROW_COUNT, class_count)
    scores = (rng.normal(size=shape) * loss.margin * 10 ** rng.uniform(-1.5, 1, (CHECK_ROW_COUNT, 1))).astype("f4")
    perturbed_scores = scores + (rng.normal(size=shape) * loss.margin).astype("f4")
    labels = rng.integers(class_count, size=CHECK_ROW_COUNT, dtype="i4")
    dual_steps = rng.uniform(-1, 1, shape).astype("f4")
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        results = _check_assumptions(loss, *map(jnp.asarray, (scores, perturbed_scores, labels, dual_steps)))
        return next((message for message, is_satisfied in results.items() if not is_satisfied.all()), None)
