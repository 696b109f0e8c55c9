"""The multiclass SVM loss."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxlin.core.losses.interface import compute_score_differences, convert_duals_to_gradient, make_label_mask

CURVATURE_DECAY_RATE = 10  # Of `smoothed_curvature`, per `delta` of distance from the quadratic region.


@dataclasses.dataclass(frozen=True)
class Hinge:
    """The multiclass hinge loss: the sum over j != y of max(0, s_j - s_y + delta).

    The subgradient at the non-smooth point is 0.

    >>> Hinge().value(jnp.array([[13.0, 14.0, 12.5]]), jnp.array([0])).tolist()
    [2.5]

    Attributes:
      delta: The margin by which the label's score must exceed every other score for the loss to be 0.

    References:
      Weston and Watkins, Support vector machines for multi-class pattern recognition, 1999.
    """

    delta: float = 1.0
    name: ClassVar[str] = "hinge"
    has_probabilities: ClassVar[bool] = False
    smooth: ClassVar[bool] = False

    @property
    def margin(self) -> float:
        return self.delta

    @property
    def lam_factor(self) -> float:
        return 1 / (3 * self.delta)

    def steepness(self, classes: int) -> float:
        return math.sqrt(classes) / self.delta  # The loss is a sum over classes.

    def compute_margins(self, scores: Array, labels: Array) -> Array:
        """Returns `s_j - s_y + delta`, with 0 at the label, shape [N, C]."""
        return jnp.where(make_label_mask(scores, labels), 0, compute_score_differences(scores, labels) + self.delta)

    def per_class(self, scores: Array, labels: Array) -> Array:
        """Returns the term of each class in `value`, shape [N, C]."""
        return jax.nn.relu(self.compute_margins(scores, labels))

    def value(self, scores: Array, labels: Array) -> Array:
        return self.per_class(scores, labels).sum(1)

    def gradient(self, scores: Array, labels: Array) -> Array:
        duals = (self.compute_margins(scores, labels) > 0).astype(scores.dtype)
        return convert_duals_to_gradient(duals, labels)

    def conjugate(self, duals: Array) -> Array:
        return -self.delta * duals.sum(1)

    def room(self, duals: Array) -> Array:
        return jnp.minimum(duals, 1 - duals)

    def curvature(self, scores: Array, labels: Array) -> Array:
        return jnp.zeros_like(scores)

    def smoothed_duals(self, scores: Array, labels: Array, multipliers: Array, width: Array) -> Array:
        return jnp.clip(multipliers + self.compute_margins(scores, labels) / width, 0, 1)

    def smoothed_curvature(self, scores: Array, labels: Array, multipliers: Array, width: Array) -> Array:
        # The curvature is 1 / width in the quadratic region. Margins just outside it get up to half of that, because
        # the next steps may move them inside.
        margins = self.compute_margins(scores, labels)
        distance = jnp.maximum(-multipliers * width - margins, margins - (1 - multipliers) * width) / self.delta
        proximity = jnp.where(distance < 0, 1, jnp.exp(-CURVATURE_DECAY_RATE * jnp.abs(distance)) / 2)
        proximity = jnp.where(make_label_mask(scores, labels), 0, proximity)
        return jnp.abs(convert_duals_to_gradient(proximity, labels)) / width
