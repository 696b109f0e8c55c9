"""Validation and normalization of sample weights and class weights."""

from collections.abc import Mapping

import numpy as np

from jaxlin.data.dataset import validate_row_values
from jaxlin.errors import InputError, format_items


def _require_nonnegative(weights: np.ndarray, description: str) -> None:
    requirement = f"{description} must be finite numbers, and not negative"
    if weights.dtype.kind not in "biuf":
        raise InputError(f"{requirement}; got dtype {weights.dtype}")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        raise InputError(f"{requirement}; got {weights[~is_valid][0]}")


def validate_sample_weights(sample_weight: object, row_count: int) -> np.ndarray:
    """Returns `sample_weight` as a float64 array of shape [row_count], or ones if it is None."""
    if sample_weight is None:
        return np.ones(row_count)
    weights = validate_row_values(sample_weight, row_count, "sample weights")
    _require_nonnegative(weights, "sample weights")
    if not weights.any():
        raise InputError("all sample weights are zero")
    return weights.astype(float)


def resolve_class_weights(class_weight: object, classes: np.ndarray) -> np.ndarray:
    """Returns the weight of each of `classes`: its value if `class_weight` is a mapping that has it, otherwise 1."""
    weight_by_label = class_weight if isinstance(class_weight, Mapping) else {}
    if unknown_labels := set(weight_by_label) - set(classes.tolist()):
        raise InputError(f"class_weight names labels that the data lacks: {format_items(unknown_labels)}")
    weights = np.array([weight_by_label.get(label, 1) for label in classes.tolist()])
    _require_nonnegative(weights, "class weights")
    return weights.astype(float)


def normalize_weights(weights: np.ndarray, labels: np.ndarray, is_balanced: bool = False) -> np.ndarray:
    """Scales sample weights to sum to 1, unless all are 0.

    Args:
      weights: Nonnegative sample weights, shape [N].
      labels: Class indices, shape [N].
      is_balanced: Whether to give each class the same total weight.

    Returns:
      The normalized weights, shape [N].
    """
    if is_balanced:
        class_totals = np.bincount(labels, weights)
        weights = weights / np.where(class_totals > 0, class_totals, 1)[labels]
    return weights / (weights.sum() or 1)
