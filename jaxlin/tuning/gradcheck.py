"""Runs the gradient check at random parameters and sample weights, in float64 on the CPU."""

from collections.abc import Callable

import jax
import numpy as np

from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.compilation.programs import cached_jit
from jaxlin.core import gradcheck
from jaxlin.core.gradcheck import GradientErrors, Samples
from jaxlin.core.objective import ObjectiveConfig, Params, closed_form_gradient

DIRECTION_COUNT = 12

_compare_gradients = cached_jit(gradcheck.compare_gradients, static_count=2, call_frequency=CallFrequency.LOW)


def check_gradient(
    objective_config: ObjectiveConfig,
    x: np.ndarray,
    y: np.ndarray,
    class_count: int,
    lam: float | None = None,
    seed: int = 0,
    gradient: Callable[..., Params] = closed_form_gradient,
) -> GradientErrors:
    """Compares `gradient` with automatic differentiation and finite differences.

    Args:
      objective_config: The loss and the bias mode.
      x: Features, shape [rows, features].
      y: Class indices, shape [rows].
      class_count: The number of classes.
      lam: The regularization strength. By default, the penalty has the magnitude of the loss.
      seed: Seeds the parameters, the sample weights and the finite-difference directions.
      gradient: A function with the signature of `closed_form_gradient`.

    Returns:
      The pairwise relative errors of the three gradients.
    """
    rng = np.random.default_rng(seed)
    x = x.astype(float)
    row_count, feature_count = x.shape
    rms_norm = float(np.sqrt(np.square(x).sum(1).mean())) or 1.0
    # With scores of about 1 and a penalty as large as the loss, neither term can mask an error in the other.
    parameter_scales = np.append(np.full(feature_count, 1 / rms_norm), 1)
    if lam is None:
        lam = rms_norm**2 / (class_count * feature_count)
    thetas = rng.normal(size=(1 + DIRECTION_COUNT, class_count, feature_count + 1)) * parameter_scales
    samples = Samples(x, y, rng.uniform(0.5, 2, row_count))
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        errors = _compare_gradients(objective_config, gradient, samples, np.float64(lam), thetas[0], thetas[1:])
        return GradientErrors(*map(float, errors))
