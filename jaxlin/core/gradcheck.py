"""Compares three independent computations of the gradient: `jax.grad`, the closed form and central differences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlin.core import objective
from jaxlin.core.objective import ObjectiveConfig, Params
from jaxlin.core.problem_batch import pack_params, unpack_theta

TOLERANCE = 1e-6
STEP_SIZE = 1e-6
MIN_DISCONTINUITY = 0.5  # A derivative that changes by this much within one step is considered discontinuous.


class Samples(NamedTuple):
    """JAX or NumPy arrays."""

    x: Any  # [N, D]
    y: Any  # [N]
    weights: Any  # [N]


class GradientErrors(NamedTuple):
    """The relative error between each pair of gradients."""

    autodiff_vs_closed_form: Array | float
    autodiff_vs_differences: Array | float
    closed_form_vs_differences: Array | float

    @property
    def is_within_tolerance(self) -> bool:
        return all(error <= TOLERANCE for error in self)


def _compute_relative_error(left: Array, right: Array) -> Array:
    norm = jnp.maximum(jnp.linalg.norm(left), jnp.linalg.norm(right))
    return jnp.linalg.norm(left - right) / jnp.where(norm > 0, norm, 1)


def compare_gradients(
    config: ObjectiveConfig,
    gradient_fn: Callable[..., Params],
    samples: Samples,
    lam: Array,
    theta: Array,
    directions: Array,
) -> GradientErrors:
    """Checks `gradient_fn` against autodiff and central differences. All floating-point arrays must be float64.

    Args:
      config: The loss and bias mode.
      gradient_fn: A function with the signature of `objective.closed_form_gradient`.
      samples: The data on which the objective is evaluated.
      lam: Regularization strength.
      theta: The point at which to differentiate, shape [C, D + 1].
      directions: The directions of the finite differences, shape [M, C, D + 1].
    """
    forward_thetas = theta[None] + STEP_SIZE * directions
    backward_thetas = theta[None] - STEP_SIZE * directions

    @jax.vmap
    def compute_score_gradients(point: Array) -> Array:
        return config.loss.gradient(objective.scores(unpack_theta(point), samples.x, config.bias), samples.y)

    # A finite difference across a non-smooth point matches neither one-sided derivative, so such rows get weight 0.
    gradient_changes = compute_score_gradients(forward_thetas) - compute_score_gradients(backward_thetas)
    is_smooth = jnp.abs(gradient_changes).max((0, 2)) < MIN_DISCONTINUITY
    args = (samples.x, samples.y, lam, config.loss, config.bias, samples.weights * is_smooth)
    compute_objectives = jax.vmap(lambda point: objective.objective(unpack_theta(point), *args))

    autodiff = pack_params(jax.grad(objective.objective)(unpack_theta(theta), *args))
    closed_form = pack_params(gradient_fn(unpack_theta(theta), *args))
    differences = (compute_objectives(forward_thetas) - compute_objectives(backward_thetas)) / (2 * STEP_SIZE)
    return GradientErrors(
        _compute_relative_error(autodiff, closed_form),
        _compute_relative_error(jnp.tensordot(directions, autodiff), differences),
        _compute_relative_error(jnp.tensordot(directions, closed_form), differences),
    )
