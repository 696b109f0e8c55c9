"""A batch of problems on the same rows. They share one matrix product, and differ in sample weights, lam and scaling.

The solver stores a model as one matrix, `theta` [C, D + 1], with the bias in the last column. For a batch of K
problems, `theta` is [K, C, D + 1], and the scores of a block of B rows are [K, C, B].
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlin.core import block_products, objective
from jaxlin.core.objective import ObjectiveConfig, Params

ABSENT_BIAS = -1e4  # In units of `loss.margin`. It approximates -inf, the optimal bias of a class with no training row.


class Rescaling(NamedTuple):
    """Maps the shared features z of a batch to one problem's features, `(z - shift) * gain`."""

    shift: Array
    gain: Array
    fill: Array | None = None  # The values that this problem imputes, if z has NaN for missing values.


class ProblemView(NamedTuple):
    """The class mask and feature scaling of one problem or, with a leading axis, of each problem in a batch."""

    class_mask: Any  # [C], in NumPy or JAX: false for a class that is excluded from the problem.
    rescaling: Rescaling | None = None

    @property
    def fill(self) -> Array | None:
        return None if self.rescaling is None else self.rescaling.fill

    def astype(self, dtype: DTypeLike) -> Self:
        return self._replace(rescaling=jax.tree.map(lambda leaf: leaf.astype(dtype), self.rescaling))


class Block(NamedTuple):
    """B rows of training data for K problems."""

    z: Array  # [B, D]
    labels: Array  # [K, B]
    sample_weights: Array  # [K, B]. For each problem, they sum to 1 over all blocks.


def add_batch_axis[Tree](tree: Tree) -> Tree:
    """Converts the arrays of one problem to a batch of size 1."""
    return jax.tree.map(lambda leaf: leaf[None], tree)


def index_batch[Tree](tree: Tree, index: int = 0) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def unpack_theta(theta: Any) -> Params:
    """Splits a NumPy or JAX array [..., C, D + 1] into weights and bias."""
    return Params(theta[..., :-1], theta[..., -1])


def pack_params(params: Params) -> Any:
    """Inverts `unpack_theta`, in the array library of `params.w`."""
    return params.w.__array_namespace__().concatenate([params.w, params.b[..., None]], axis=-1)


def compute_absent_bias(config: ObjectiveConfig, view: ProblemView, dtype: DTypeLike) -> Array:
    """Returns the offset to each class's bias that prevents an excluded class from having the highest score."""
    return (~view.class_mask).astype(dtype) * (ABSENT_BIAS * config.loss.margin)


def fold_rescaling(view: ProblemView, params: Params) -> Params:
    """Folds each problem's rescaling into its parameters, so that they apply to the shared features."""
    if view.rescaling is None:
        return params
    w = params.w * view.rescaling.gain[:, None, :]
    return Params(w, params.b - objective.matmul(w, view.rescaling.shift[:, :, None])[:, :, 0])


def _append_missing_indicators(z: Array) -> Array:
    """Returns [B, 2D]: `z` with 0 for NaN, then the NaN mask. Each problem's imputed features are linear in these."""
    return jnp.concatenate([jnp.where(jnp.isnan(z), 0, z), jnp.isnan(z).astype(z.dtype)], axis=1)


def compute_batch_scores(config: ObjectiveConfig, view: ProblemView, theta: Array, z: Array) -> Array:
    """Maps `theta` [K, C, D + 1] and shared features `z` [B, D] to scores [K, C, B], with one matrix product."""
    w, b = fold_rescaling(view, unpack_theta(theta))
    if view.fill is not None:
        w = jnp.concatenate([w, w * view.fill[:, None, :]], axis=2)
        z = _append_missing_indicators(z)
    products = block_products.compute_class_major_scores(w.reshape(-1, z.shape[1]), z, config.precision)
    return products.reshape(*b.shape, len(z)) + (b + compute_absent_bias(config, view, b.dtype))[:, :, None]


def compute_batch_scores_vjp(config: ObjectiveConfig, view: ProblemView, score_gradient: Array, z: Array) -> Array:
    """Maps a gradient in the result of `compute_batch_scores` [K, C, B] to a gradient in `theta` [K, C, D + 1]."""
    if view.fill is not None:
        z = _append_missing_indicators(z)
    w, b = objective.compute_scores_vjp(score_gradient.reshape(-1, len(z)).T, z, "free", config.precision)
    w = w.reshape(*score_gradient.shape[:2], -1)
    b = b.reshape(score_gradient.shape[:2])
    if view.fill is not None:
        observed, missing = jnp.split(w, 2, axis=2)
        w = observed + missing * view.fill[:, None, :]
    if view.rescaling is not None:
        w = (w - b[:, :, None] * view.rescaling.shift[:, None, :]) * view.rescaling.gain[:, None, :]
    return pack_params(Params(w, b * (config.bias != "none")))
