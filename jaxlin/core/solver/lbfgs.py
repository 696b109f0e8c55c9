"""The preconditioned L-BFGS update and search direction. `optax.lbfgs` does not accept a preconditioner.

The history holds pairs of a step s and a gradient change y. The loops of the two-loop recursion are triangular solves
with R, where R[i, j] = s_i . y_j if pair i is not newer than pair j. Storing the inverse of R turns each loop into two
matrix products, for any storage order of the pairs.

References:
  Nocedal, Updating quasi-Newton matrices with limited storage, 1980.
  Byrd, Nocedal and Schnabel, Representations of quasi-Newton matrices and their use in limited memory methods, 1994.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core.objective import matmul

# In slots of the history. One slot is always empty.
MIN_HISTORY_SIZE = 6
MAX_HISTORY_SIZE = 21
MAX_SPARSE_HISTORY_SIZE = 8  # A sparse pass is so cheap that more pairs cost more time than they save.
MAX_HISTORY_ELEMENTS = 4e6  # Of all steps together. Above this, reading the history costs as much as a pass.


class LbfgsHistory(NamedTuple):
    """A circular buffer of the most recent (s, y) pairs."""

    steps: Array  # [size, theta.size]: s.
    gradient_changes: Array  # [size, theta.size]: y.
    curvatures: Array  # [size]: s . y, or 0 for an empty slot.
    inverse_r: Array  # [size, size], with zeros for the empty slots.
    write_index: Array  # The empty slot that receives the next pair.


def choose_history_size(parameter_count: int) -> int:
    return int(min(max(MAX_HISTORY_ELEMENTS // parameter_count, MIN_HISTORY_SIZE), MAX_HISTORY_SIZE))


def compute_inner_product(left: Array, right: Array) -> Array:
    return matmul(left.ravel(), right.ravel())


def init_history(theta: Array, max_size: int = MAX_HISTORY_SIZE) -> LbfgsHistory:
    size = min(max_size, choose_history_size(theta.size))
    zeros = jnp.zeros((size, theta.size), theta.dtype)
    return LbfgsHistory(
        steps=zeros,
        gradient_changes=zeros,
        curvatures=jnp.zeros(size, theta.dtype),
        inverse_r=jnp.zeros((size, size), theta.dtype),
        write_index=jnp.int32(0),
    )


def reset_history(history: LbfgsHistory, condition: Array) -> LbfgsHistory:
    """Marks all slots as empty if `condition` is true."""
    return history._replace(curvatures=history.curvatures * ~condition, inverse_r=history.inverse_r * ~condition)


def update_history(history: LbfgsHistory, step: Array, gradient_change: Array, condition: Array) -> LbfgsHistory:
    """Performs the L-BFGS update: appends the pair (s, y) if `condition` and the curvature condition s . y > 0 hold.

    The empty slot is written in either case, so that XLA updates the buffers in place.

    Args:
      history: The current history.
      step: s, the change of theta, shape [C, D + 1].
      gradient_change: y, the change of the gradient, shape [C, D + 1].
      condition: A boolean scalar.

    Returns:
      The updated history.
    """
    curvature = compute_inner_product(step, gradient_change)
    is_appended = condition & (curvature > 0) & jnp.isfinite(1 / curvature)
    write_slot = functools.partial(
        lax.dynamic_update_index_in_dim, index=history.write_index, axis=0, allow_negative_indices=False
    )
    steps = write_slot(history.steps, jnp.where(is_appended, step, 0).ravel())
    gradient_changes = write_slot(history.gradient_changes, jnp.where(is_appended, gradient_change, 0).ravel())

    slot_indices = jnp.arange(len(steps), dtype=jnp.int32)
    is_new_slot = slot_indices == history.write_index
    new_column = (is_new_slot - matmul(history.inverse_r, matmul(steps, gradient_change.ravel()))) / curvature
    inverse_r = jnp.where(is_appended & is_new_slot[None, :], new_column[:, None], history.inverse_r)
    curvatures = jnp.where(is_appended & is_new_slot, curvature, history.curvatures)

    # Evict the oldest pair. Zeroing its row and column leaves the inverse of the remaining submatrix of R.
    write_index = lax.rem(history.write_index + is_appended, jnp.int32(len(steps)))
    is_retained = slot_indices != write_index
    return LbfgsHistory(
        steps=steps,
        gradient_changes=gradient_changes,
        curvatures=curvatures * is_retained,
        inverse_r=inverse_r * (is_retained[:, None] & is_retained[None, :]),
        write_index=write_index,
    )


def compute_direction(
    history: LbfgsHistory, gradient: Array, precondition_fn: Callable[[Array, Array], tuple[Array, Array]]
) -> Array:
    """Computes the search direction `-H @ gradient`, where H is the L-BFGS approximation of the inverse Hessian.

    Args:
      history: The (s, y) pairs.
      gradient: The gradient at the current point, shape [C, D + 1].
      precondition_fn: Maps (u, v) to `H0 @ u` and `v . H0 @ v`, where H0 is the initial inverse Hessian.

    Returns:
      The direction, with the shape of `gradient`.
    """
    alphas = matmul(history.inverse_r, matmul(history.steps, gradient.ravel()))
    residual = gradient.ravel() - matmul(alphas, history.gradient_changes)

    # Scale H0 by (s . y) / (y . H0 @ y) of the newest pair.
    newest_index = jnp.where(history.write_index > 0, history.write_index, len(alphas)) - 1
    read_newest = functools.partial(
        lax.dynamic_index_in_dim, index=newest_index, keepdims=False, allow_negative_indices=False
    )
    gradient_change = read_newest(history.gradient_changes)
    curvature = read_newest(history.curvatures)
    preconditioned, quadratic_form = precondition_fn(
        residual.reshape(gradient.shape), gradient_change.reshape(gradient.shape)
    )
    preconditioned = preconditioned.ravel() * jnp.where(curvature > 0, curvature / quadratic_form, 1)

    right_hand_side = history.curvatures * alphas - matmul(history.gradient_changes, preconditioned)
    corrections = matmul(right_hand_side, history.inverse_r)
    return -(preconditioned + matmul(corrections, history.steps)).reshape(gradient.shape)
