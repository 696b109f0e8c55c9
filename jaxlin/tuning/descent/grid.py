"""The default learning rate and search grid. Both adapt to the feature scale, so pixels and embeddings need no flag."""

import math

import numpy as np

from jaxlin.core import descent
from jaxlin.data.tensors import to_numpy
from jaxlin.options import DescentOptions
from jaxlin.tuning.descent.batch_order import BatchPlan
from jaxlin.tuning.log_grid import round_to_grid
from jaxlin.tuning.problem import Fold, Problem

# In half decades from the default value.
GRID_OFFSETS = {"eta": (-3, -2, -1, 0, 1, 2), "lam": (-4, -2, 0, 2, 4)}
POWER_ITERATION_COUNT = 8


def compute_bias_unit(fold: Fold, options: DescentOptions) -> float:
    """Returns the unit in which the optimizer sees the bias.

    If the features are far from unit scale, a free bias uses their scale. Otherwise no eta would suit both w and b.
    """
    feature_scale = math.sqrt(fold.mean_squared_norm / fold.feature_count)
    if options.bias != "free" or 1 / 8 <= feature_scale <= 8:
        return 1.0
    return 2.0 ** round(math.log2(feature_scale))


def _estimate_max_eigenvalue(problem: Problem, fold: Fold, plan: BatchPlan) -> float:
    """Estimates the largest eigenvalue of the scaled features' second-moment matrix by power iteration on a sample."""
    x = problem.data.x
    sample_size = min(len(plan.row_indices), 512, max(16, 2**22 * x.shape[0] // (x.size + 1)))
    sample = x[np.random.default_rng(0).choice(plan.row_indices, sample_size, replace=False)]
    z = fold.scaling.to_linear_operator(sample) if problem.is_sparse else fold.scaling.apply(to_numpy(sample), float)
    vector = z.T @ np.random.default_rng(0).normal(size=sample_size)
    for _ in range(POWER_ITERATION_COUNT):
        unit_vector = vector / (np.linalg.norm(vector) or 1)
        vector = z.T @ (z @ unit_vector) / sample_size
    return float(np.linalg.norm(vector))


def compute_default_eta(problem: Problem, fold: Fold, plan: BatchPlan, options: DescentOptions, lam: float) -> float:
    """Returns a learning rate from the objective's curvature and the gradient noise, rounded to the log grid."""
    if descent.is_gradient_transformation(options.optimizer):
        return 1.0  # An optax `GradientTransformation` has its own learning rate, which eta multiplies.
    bias_curvature = 0.0 if options.bias == "none" else compute_bias_unit(fold, options) ** 2
    min_curvature = 1e-3 * fold.mean_squared_norm / fold.feature_count
    curvature = max(_estimate_max_eigenvalue(problem, fold, plan), bias_curvature, min_curvature)
    if options.optimizer not in ("sgd", "momentum"):
        return round_to_grid(0.1 * problem.loss.margin / math.sqrt(curvature * fold.feature_count))
    gradient_noise = 0 if plan.is_full_batch else 10 * (fold.mean_squared_norm + bias_curvature) / plan.batch_size
    eta = 1 / ((curvature + gradient_noise) * problem.loss.steepness(len(problem.classes)) + 8 * lam)
    return round_to_grid(eta * (0.2 if options.optimizer == "momentum" else 1))
