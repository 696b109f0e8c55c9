"""Cholesky solves and explicit inverse Cholesky factors.

Applying an explicit inverse factor is a matrix product, which is faster than a triangular solve on every device.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxlin.core.objective import matmul

MAX_DIRECT_COST = 5e8  # Matrix count times size**3. Above this, the recursive block algorithm is faster than LAPACK.
MIN_RECURSIVE_SIZE = 300


def _run_sequentially_on_cpu(function: Callable[..., Array]) -> Callable[..., Array]:
    """Makes `vmap` of `function` a loop over the batch on a CPU, to avoid a deadlock.

    jaxlib distributes a batched LAPACK call over XLA's thread pool, and blocks one thread of the pool until it ends.
    If several devices or fits make as many concurrent calls as there are threads, none of them can finish.
    """
    return functools.partial(lax.platform_dependent, cpu=sequential_vmap(function), default=function)


@_run_sequentially_on_cpu
def _compute_inverse_cholesky_directly(matrix: Array) -> Array:
    # LAPACK is column-major, so each of the two transposes avoids a copy.
    lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True).T


@_run_sequentially_on_cpu
def solve_positive_definite(matrix: Array, vector: Array) -> Array:
    return jax.scipy.linalg.cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), vector)


def compute_inverse_cholesky(matrices: Array) -> Array:
    """Computes the inverse of the lower Cholesky factor of each matrix.

    Args:
      matrices: Symmetric matrices, shape [M, size, size].

    Returns:
      R with `R.mT @ R == inv(matrices)`, of the same shape. It contains NaN if a matrix is not positive definite.
    """
    size = matrices.shape[-1]
    if size < MIN_RECURSIVE_SIZE or len(matrices) * size**3 <= MAX_DIRECT_COST:
        if len(matrices) == 1:
            return _compute_inverse_cholesky_directly(matrices[0])[None]
        return jax.vmap(_compute_inverse_cholesky_directly)(matrices)
    half = size // 2
    top_left = compute_inverse_cholesky(matrices[:, :half, :half])
    off_diagonal_factor = matmul(matrices[:, half:, :half], top_left.mT)
    schur_complement = matrices[:, half:, half:] - matmul(off_diagonal_factor, off_diagonal_factor.mT)
    bottom_right = compute_inverse_cholesky(schur_complement)
    bottom_left = -matmul(bottom_right, matmul(off_diagonal_factor, top_left))
    return jnp.block([[top_left, jnp.zeros_like(bottom_left.mT)], [bottom_left, bottom_right]])
