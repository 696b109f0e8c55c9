"""`objective.scores` for a block of rows, in the operand order that is fastest for the CPU's matrix kernels."""

import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core import objective
from jaxlin.core.objective import ObjectiveConfig, Params
from jaxlin.core.sparse_block import SparseBlock

SIMD_WIDTH = 16  # Float32 values in the widest vector register.


def _multiply_transposed(left: Array, right: Array, precision: str) -> Array:
    """Computes `left @ right.T` through `objective.scores`."""
    return objective.scores(Params(right, None), left, "none", precision)


def _compute_row_major_scores(w: Array, z: Array, precision: str) -> Array:
    """Computes `z @ w.T`, shape [rows, classes]."""
    class_count = len(w)
    if len(z) == 1 or not SIMD_WIDTH / 2 < class_count < SIMD_WIDTH:
        return _multiply_transposed(z, w, precision)
    # A full register is faster than a masked one. The barrier prevents XLA from removing the padding.
    padded_w = jnp.pad(w, ((0, SIMD_WIDTH - class_count), (0, 0)))
    return lax.optimization_barrier(_multiply_transposed(z, padded_w, precision))[:, :class_count]


def compute_class_major_scores(w: Array, z: Array, precision: str) -> Array:
    """Computes `w @ z.T`, shape [classes, rows]."""
    if isinstance(z, SparseBlock):
        return _multiply_transposed(z, w, precision).T
    if len(w) <= SIMD_WIDTH:  # A kernel repacks its right operand on every call, which few weights do not amortize.
        return lax.optimization_barrier(_compute_row_major_scores(w, z, precision)).T
    return _multiply_transposed(w, z, precision)


def compute_block_scores(config: ObjectiveConfig, params: Params, z: Array, model_count: int) -> Array:
    """Returns scores [rows, classes]. `model_count` is the number of models that `vmap` batches into the product."""
    if isinstance(z, SparseBlock):
        return objective.scores(params, z, config.bias, config.precision)
    if 1 < len(z) < model_count * len(params.w):
        products = _multiply_transposed(params.w, z, config.precision).T
    elif model_count == 1:
        products = _compute_row_major_scores(params.w, z, config.precision)
    else:
        products = objective.scores(params, z, "none", config.precision)
    return products if config.bias == "none" else products + params.b[None, :]
