"""The loss protocols, and the functions that all losses share.

A loss maps scores [N, C] and labels [N] to one value per row. The built-in losses also accept trailing axes, as in
scores [problems, C, rows], because a CPU is fastest when rows are the innermost axis.

The duals [N, C] (dual variables) of a row are the derivatives of its loss with respect to the scores of the incorrect
classes, with 0 at its label. docs/mathematics.md derives the duality gap from them.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

MAX_CLASSES_FOR_MASKED_SUM = 32  # Up to this count, a masked sum selects the label's score faster than a gather.


class Loss(Protocol):
    """A classification loss. It must be hashable, because it is a static argument of `jit`."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """The display name. It is stored and printed, and no behavior depends on it."""

    @property
    def has_probabilities(self) -> bool:
        """Whether the softmax of a fitted model's scores estimates the class probabilities."""

    @property
    def margin(self) -> float:
        """The typical scale of a score difference."""

    @property
    def lam_factor(self) -> float:
        """The default lam of gradient descent, relative to the lam that the scale of the data implies."""

    @property
    def smooth(self) -> bool:
        """Whether the loss is differentiable. If not, the solver requires the `NonsmoothLoss` protocol."""

    def steepness(self, classes: int) -> float:
        """Estimates the Lipschitz constant of the gradient. The default eta of gradient descent is divided by it."""

    def value(self, scores: Array, labels: Array) -> Array:
        """Returns the loss of each row, shape [N]."""

    def gradient(self, scores: Array, labels: Array) -> Array:
        """Returns the closed-form gradient of `value`. Autodiff never uses it, so each can verify the other."""

    def conjugate(self, duals: Array) -> Array:
        """Returns the Fenchel conjugate, shape [N]: the supremum of `(duals * score_differences).sum(1) - value`."""

    def room(self, duals: Array) -> Array:
        """Returns the feasible radius of each dual: `duals + t * room` is feasible for every t in [-1, 1]."""

    def curvature(self, scores: Array, labels: Array) -> Array:
        """Approximates the diagonal of the Hessian in the scores, shape [N, C]. It affects only convergence speed."""


class NonsmoothLoss(Loss, Protocol):
    """A non-differentiable loss, with a smoothed form whose curvature replaces `curvature`.

    The smoothed loss is the maximum over feasible duals a of

        sum(a * score_differences) - conjugate(a) - width * sum((a - multipliers)**2) / 2.

    References:
      Nesterov, Smooth minimization of non-smooth functions, 2005.
    """

    def smoothed_duals(self, scores: Array, labels: Array, multipliers: Array, width: Array) -> Array:
        """Returns the duals that attain the maximum."""

    def smoothed_curvature(self, scores: Array, labels: Array, multipliers: Array, width: Array) -> Array:
        """Returns `curvature` for the smoothed loss."""


def make_label_mask(scores: Array, labels: Array) -> Array:
    """Returns a boolean array with the shape of `scores` that is true at each row's label."""
    if labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError(f"labels must be one class index a row, not shape {labels.shape} for scores {scores.shape}")
    return labels[:, None] == lax.broadcasted_iota(jnp.int32, scores.shape, 1)


def compute_score_differences(scores: Array, labels: Array) -> Array:
    """Returns `s_j - s_y` for each class j, where y is the row's label."""
    is_label = make_label_mask(scores, labels)
    if scores.shape[1] > MAX_CLASSES_FOR_MASKED_SUM:
        return scores - jnp.take_along_axis(scores, labels[:, None].astype(jnp.int32), 1, mode="clip")
    return scores - jnp.where(is_label, scores, 0).sum(1, keepdims=True)


def convert_duals_to_gradient(duals: Array, labels: Array) -> Array:
    """Returns the gradient in all scores. For a function of score differences, it sums to zero over the classes."""
    return jnp.where(make_label_mask(duals, labels), -duals.sum(1, keepdims=True), duals)


def compute_score_gradient(loss: Loss, scores: Array, labels: Array) -> Array:
    """Differentiates each row's loss with respect to its scores, by autodiff."""
    return jax.grad(lambda scores: loss.value(scores, labels).sum())(scores)


def compute_duals(loss: Loss, scores: Array, labels: Array) -> Array:
    return jnp.where(make_label_mask(scores, labels), 0, compute_score_gradient(loss, scores, labels))


def compute_affine_minorant(loss: Loss, scores: Array, labels: Array, duals: Array) -> Array:
    """Evaluates the affine lower bound on the loss that `duals` define (Fenchel-Young inequality), shape [N]."""
    return (duals * compute_score_differences(scores, labels)).sum(1) - loss.conjugate(duals)
