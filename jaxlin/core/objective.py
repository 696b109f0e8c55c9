"""The linear model and its objective: mean_i loss(W x_i + b, y_i) + lam * sum(W**2).

Gradient descent, the solver and `gradcheck` all evaluate it through `scores`, `compute_weighted_loss` and `penalty`.
`bias` is "free" (b is not penalized), "penalized" (b is the weight of a constant feature) or "none" (b is ignored).
Every function is pure, and supports `jit`, `grad` and `vmap`.

Shapes use N for the row count, D for the feature count and C for the class count.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlin.core.losses.interface import Loss
from jaxlin.core.losses.registry import is_builtin_loss
from jaxlin.core.sparse_block import SparseBlock

BIASES = ("free", "penalized", "none")
# "bfloat16" needs an algorithm preset: as a `lax.Precision`, it would select TensorFloat-32 on a GPU.
PRECISIONS: dict[str, lax.Precision | lax.DotAlgorithmPreset] = {
    "float32": lax.Precision.HIGHEST,
    "tensorfloat32": lax.Precision.HIGH,
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
}


class Params(NamedTuple):
    """The weights and bias of a linear model, as JAX or NumPy arrays."""

    w: Any  # [C, D]
    b: Any  # [C]


class ObjectiveConfig(NamedTuple):
    """The options of an objective that are static under `jit`."""

    loss: Loss
    bias: str
    precision: str = "float32"  # Of the forward and backward matrix products with the features.


def matmul(left: Array, right: Array, precision: str = "float32") -> Array:
    """Multiplies matrices. Unlike `@`, it defaults to full precision on every device."""
    if precision != "bfloat16":
        return jnp.matmul(left, right, precision=PRECISIONS[precision])
    # An explicit cast halves the bytes that the producer of each operand writes.
    left = left.astype(jnp.bfloat16)
    right = right.astype(jnp.bfloat16)
    return jnp.matmul(left, right, precision=PRECISIONS[precision], preferred_element_type=jnp.float32)


@functools.partial(jax.jit, static_argnames=("bias", "precision"))
def scores(params: Params, x: Array, bias: str = "free", precision: str = "float32") -> Array:
    """Computes the class scores `x @ w.T + b`.

    >>> scores(Params(jnp.eye(2), jnp.array([0.5, 0.0])), jnp.array([[1, 2]])).tolist()
    [[1.5, 2.0]]

    Args:
      params: Weights [C, D] and bias [C].
      x: Features, shape [N, D].
      bias: "free", "penalized" or "none". With "none", `params.b` is ignored.
      precision: "float32", "tensorfloat32" or "bfloat16".

    Returns:
      The scores, shape [N, C].
    """
    if isinstance(x, SparseBlock):
        products = x.scores(params.w).T
    elif len(x) == 1:
        # A CPU always multiplies in full float32, and an explicit precision would disable its matrix-vector kernel.
        matmul_with_precision = functools.partial(matmul, precision=precision)
        products = lax.platform_dependent(params.w, x[0], cpu=jnp.matmul, default=matmul_with_precision)[None, :]
    else:
        products = matmul(x, params.w.T, precision)
    return products if bias == "none" else products + params.b[None, :]


@functools.partial(jax.jit, static_argnames=("bias", "precision"))
def compute_scores_vjp(score_gradient: Array, x: Array, bias: str = "free", precision: str = "float32") -> Params:
    """Computes the vector-Jacobian product of `scores`: maps a gradient in the scores [N, C] to one in w and b."""
    if isinstance(x, SparseBlock):
        w = x.compute_scores_vjp(score_gradient.T)
    elif len(x) == 1:  # The product is elementwise, so XLA fuses it into the parameter update.
        w = score_gradient.T * x
    else:
        w = matmul(score_gradient.T, x, precision)
    return Params(w, score_gradient.T.sum(1) * (bias != "none"))


def compute_weighted_loss(loss: Loss, scores: Array, labels: Array, sample_weights: Array) -> Array:
    """Returns the contribution of these rows to the mean loss. `sample_weights` sum to 1 over all rows."""
    return jnp.sum(sample_weights * loss.value(scores, labels), axis=-1)


@functools.partial(jax.jit, static_argnames="bias")
def penalty(params: Params, lam: Array | float, bias: str = "free") -> Array:
    """Computes the L2 penalty `lam * sum(w**2)`, with no factor of 1/2. It includes b if `bias` is "penalized"."""
    return lam * (jnp.sum(params.w**2) + (jnp.sum(params.b**2) if bias == "penalized" else 0))


def normalize_sample_weights(
    y: Array, class_count: int, weights: Array | None, class_weights: Array | None = None
) -> Array:
    """Returns sample weights [N] that sum to 1, with NaN for a negative weight or a label that is not a class index."""
    weights = jnp.ones(len(y)) if weights is None else weights
    if y.ndim != 1 or weights.shape != y.shape:
        raise ValueError(f"labels and weights must be one value a row, not shapes {y.shape} and {weights.shape}")
    if class_weights is not None:
        if class_weights.shape != (class_count,):
            raise ValueError(
                f"class_weights must be one value a class, shape ({class_count},), not shape {class_weights.shape}"
            )
        weights = weights * class_weights[y.astype(jnp.int32)]
    class_indices = y.astype(jnp.int32)
    is_valid = (class_indices == y) & (class_indices >= 0) & (class_indices < class_count) & (weights >= 0)
    return jnp.where(is_valid, weights / weights.sum(), jnp.nan)


def _jit_for_builtin_losses[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Applies `jax.jit` only for built-in losses. A custom loss is mutable, so its cached trace could be stale."""
    jitted = jax.jit(function, static_argnames=("loss", "bias"))
    loss_index = list(inspect.signature(function).parameters).index("loss")

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        loss = args[loss_index] if len(args) > loss_index else kwargs.get("loss")
        return (jitted if is_builtin_loss(loss) else function)(*args, **kwargs)

    return call_function


@_jit_for_builtin_losses
def objective(
    params: Params,
    x: Array,
    y: Array,
    lam: ArrayLike,
    loss: Loss,
    bias: str = "free",
    weights: Array | None = None,
    class_weights: Array | None = None,
) -> Array:
    """Computes the weighted mean loss plus the L2 penalty.

    Args:
      params: Weights [C, D] and bias [C].
      x: Features, shape [N, D].
      y: Class indices, shape [N].
      lam: Regularization strength.
      loss: A loss object, such as `Hinge()` or `Softmax()`.
      bias: "free", "penalized" or "none".
      weights: Non-negative sample weights, shape [N]. The default is uniform.
      class_weights: A factor on the sample weights of each class, shape [C].

    Returns:
      The objective, a scalar. It is NaN if a class index is out of range or a weight is negative.
    """
    normalized_weights = normalize_sample_weights(y, len(params.w), weights, class_weights)
    return compute_weighted_loss(loss, scores(params, x, bias), y, normalized_weights) + penalty(params, lam, bias)


@_jit_for_builtin_losses
def closed_form_gradient(
    params: Params,
    x: Array,
    y: Array,
    lam: ArrayLike,
    loss: Loss,
    bias: str = "free",
    weights: Array | None = None,
    class_weights: Array | None = None,
) -> Params:
    """Computes the gradient of `objective` in `params` without autodiff. It takes the same arguments."""
    normalized_weights = normalize_sample_weights(y, len(params.w), weights, class_weights)
    score_gradient = normalized_weights[:, None] * loss.gradient(scores(params, x, bias), y)
    w, b = compute_scores_vjp(score_gradient, x, bias)
    return Params(w + 2 * lam * params.w, b + 2 * lam * params.b * (bias == "penalized"))
