"""The softmax cross-entropy loss."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlin.core.losses.interface import compute_score_differences, make_label_mask


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The cross-entropy loss of multinomial logistic regression: -log softmax(s)[y].

    >>> round(Softmax().value(jnp.array([[1000.0, 1000.0]]), jnp.array([0])).item(), 4)
    0.6931
    """

    name: ClassVar[str] = "softmax"
    has_probabilities: ClassVar[bool] = True
    smooth: ClassVar[bool] = True
    margin: ClassVar[float] = 1.0
    lam_factor: ClassVar[float] = 1 / 30

    def steepness(self, classes: int) -> float:
        return 0.4

    def probabilities(self, scores: Array) -> Array:
        """Maps scores [N, C] to class probabilities [N, C]."""
        return jax.nn.softmax(scores)

    def value(self, scores: Array, labels: Array) -> Array:
        # log(1 + sum over j != y of exp(s_j - s_y)), in a form that keeps relative precision when the loss is near 0.
        differences = compute_score_differences(scores, labels)
        shift = lax.stop_gradient(differences.max(1))
        incorrect_sum = jnp.where(make_label_mask(scores, labels), 0, jnp.exp(differences - shift[:, None])).sum(1)
        return shift + jnp.log1p(incorrect_sum + jnp.expm1(-shift))

    def gradient(self, scores: Array, labels: Array) -> Array:
        return jax.nn.softmax(scores, 1) - make_label_mask(scores, labels).astype(scores.dtype)

    def conjugate(self, duals: Array) -> Array:
        # The negative entropy, sum(p log p), where the label's probability is 1 - sum(duals).
        dual_sum = duals.sum(1)
        incorrect_terms = jnp.where(duals > 0, duals * jnp.log(duals), 0).sum(1)
        return incorrect_terms + jnp.where(dual_sum < 1, (1 - dual_sum) * jnp.log1p(-dual_sum), 0)

    def room(self, duals: Array) -> Array:
        return duals * jnp.maximum(1 - duals.sum(1, keepdims=True), 0)

    def curvature(self, scores: Array, labels: Array) -> Array:
        probabilities = jax.nn.softmax(scores, 1)
        return probabilities * (1 - probabilities)
