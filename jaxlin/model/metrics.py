"""Classification metrics. They are accumulated per block, so the rows need not fit in memory."""

import collections
import dataclasses
import math
from collections.abc import Hashable
from typing import Self

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.data.dataset import Dataset, validate_row_values
from jaxlin.data.groups import normalize_groups
from jaxlin.data.labels import create_unknown_labels_error, match_labels, to_json_values, validate_groups
from jaxlin.errors import InputError, format_items
from jaxlin.model.classifier import Model, log_softmax

MAX_CONFUSION_CLASSES = 1000
MAX_MISCLASSIFIED_EXAMPLES = 24


def compute_wilson_interval(accuracy: float, sample_size: float) -> list[float]:
    """Returns the 95% Wilson score interval. Unlike the normal approximation, it is accurate near 0 and 1.

    References:
      Wilson, Probable inference, the law of succession, and statistical inference, 1927.
    """
    z = 1.959964
    center = accuracy * sample_size + z**2 / 2
    radius = z * math.sqrt(sample_size * accuracy * (1 - accuracy) + z**2 / 4)
    return [min(1, max(0, (center + sign * radius) / (sample_size + z**2))) for sign in (-1, 1)]


def count_groups(data: Dataset) -> collections.Counter[str]:
    """Returns the number of labeled rows in each group, or no entries if `data` has no groups."""
    if data.groups is None:
        return collections.Counter()
    groups = data.groups if data.label_mask is None else data.groups[data.label_mask]
    return collections.Counter(normalize_groups(groups))


def compute_sample_size(row_count: int, group_sizes: collections.Counter[str]) -> float:
    """Returns the effective sample size: `row_count`, or the number of equal-sized groups with the same variance.

    References:
      Kish, Survey Sampling, 1965, section 11.7.
    """
    return row_count**2 / sum(size**2 for size in group_sizes.values()) if group_sizes else row_count


def compute_auroc(margins: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Computes the area under the ROC curve as the normalized Mann-Whitney U statistic, counting ties as 1/2.

    Args:
      margins: The score of the positive class minus that of the negative class, shape [N].
      is_positive: Whether each row belongs to the positive class, shape [N].

    Returns:
      The probability that a positive row has a larger margin than a negative row, or None if a class is absent.
    """
    negatives = np.sort(margins[~is_positive])
    positives = np.sort(margins[is_positive])
    if not len(negatives) or not len(positives):
        return None
    doubled_u = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return doubled_u / (2 * len(negatives) * len(positives))


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


class MetricAccumulator:
    """Accumulates a model's classification metrics over chunks of rows.

    Attributes:
      model: The model to evaluate.
      confusion: Counts by [true class, predicted class], or None above MAX_CONFUSION_CLASSES classes.
      misclassified: The (row index, true class, predicted class) of the first MAX_MISCLASSIFIED_EXAMPLES errors.
      group_sizes: The number of labeled rows in each group.
    """

    def __init__(self, model: Model) -> None:
        class_count = len(model.classes)
        self.model = model
        self.confusion = np.zeros((class_count, class_count), int) if class_count <= MAX_CONFUSION_CLASSES else None
        self.misclassified: list[tuple[int, int, int]] = []
        self.group_sizes: collections.Counter[str] = collections.Counter()
        self._labeled_count = 0
        self._unlabeled_count = 0
        self._support = np.zeros(class_count, int)
        self._predicted_counts = np.zeros(class_count, int)
        self._true_positives = np.zeros(class_count, int)
        self._unknown_labels: dict[Hashable, None] = {}  # An ordered set.
        self._top5_count = 0
        self._log_loss_sum = 0.0
        self._binary_blocks: list[tuple[np.ndarray, np.ndarray]] = []  # The arguments of `compute_auroc`, per block.

    def add_rows(self, data: Dataset) -> Self:
        """Scores `data` and adds it to the counts. Unlabeled rows are skipped, and unknown labels count as errors."""
        if data.y is None:
            raise InputError("scoring needs labels, and the data has none (see --label and --labels)")
        label_mask = np.ones(len(data.y), bool) if data.label_mask is None else data.label_mask
        y_true = np.full(len(data.y), -1)
        y_true[label_mask], unknown_labels = match_labels(data.y[label_mask], self.model.classes)
        self._unknown_labels |= dict.fromkeys(unknown_labels[:100])
        self._labeled_count += int(label_mask.sum())
        self._unlabeled_count += int((~label_mask).sum())
        self.group_sizes.update(count_groups(data))
        for rows, scores in self.model.iter_score_blocks(data):
            y_pred = scores.argmax(1)
            self._predicted_counts += np.bincount(y_pred[label_mask[rows]], minlength=len(self.model.classes))
            known_rows = np.flatnonzero(y_true[rows] >= 0)
            self._add_block(scores[known_rows], y_true[rows][known_rows], y_pred[known_rows], rows.start + known_rows)
        return self

    def _add_block(self, scores: np.ndarray, y_true: np.ndarray, y_pred: np.ndarray, row_indices: np.ndarray) -> None:
        """Adds rows whose labels are all classes of the model."""
        class_count = len(self.model.classes)
        true_class_index = (np.arange(len(y_true)), y_true)
        is_correct = y_true == y_pred
        self._support += np.bincount(y_true, minlength=class_count)
        self._true_positives += np.bincount(y_true[is_correct], minlength=class_count)
        if self.confusion is not None:
            np.add.at(self.confusion, (y_true, y_pred), 1)
        if class_count > 5:
            # Ties rank the true class last, so constant scores do not inflate the top-5 accuracy.
            true_class_ranks = (scores >= scores[true_class_index][:, None]).sum(1)
            self._top5_count += int(((true_class_ranks <= 5) | is_correct).sum())
        if self.model.has_probabilities:
            self._log_loss_sum -= float(log_softmax(scores)[true_class_index].sum(dtype=float))
        if class_count == 2:
            self._binary_blocks.append((scores[:, 1] - scores[:, 0], y_true == 1))
        errors = np.flatnonzero(~is_correct)[: MAX_MISCLASSIFIED_EXAMPLES - len(self.misclassified)]
        self.misclassified += zip(
            row_indices[errors].tolist(), y_true[errors].tolist(), y_pred[errors].tolist(), strict=True
        )

    def _compute_balanced_accuracy(self) -> float:
        """Returns the mean recall over the labels that occur. An unknown label has recall 0."""
        is_present = self._support > 0
        recalls = self._true_positives[is_present] / self._support[is_present]
        return float(recalls.sum() / (is_present.sum() + len(self._unknown_labels)))

    def _compute_per_class_metrics(self) -> list[JsonObject]:
        labels = to_json_values(self.model.classes)
        return [
            {
                "class": label,
                "rows": int(support),
                "precision": _divide_or_none(true_positives, predicted_count),
                "recall": _divide_or_none(true_positives, support),
                "f1": _divide_or_none(2 * true_positives, support + predicted_count),
            }
            for label, support, predicted_count, true_positives in zip(
                labels, self._support, self._predicted_counts, self._true_positives, strict=True
            )
        ]

    def compute_metrics(self) -> JsonObject:
        """Returns the metrics of all rows added so far, omitting those that do not apply."""
        row_count = self._labeled_count
        known_count = int(self._support.sum())
        if not known_count:
            raise create_unknown_labels_error(self._unknown_labels, self.model.classes)
        warnings = []
        if self._unlabeled_count:
            warnings.append(f"{self._unlabeled_count} rows have no label, and are not scored")
        if self._unknown_labels:
            names = format_items(self._unknown_labels)
            warnings.append(
                f"{row_count - known_count} rows count as wrong, as training never saw their label: {names}"
            )
        accuracy = int(self._true_positives.sum()) / row_count
        auroc = None
        if self._binary_blocks:
            margins, is_positive = map(np.concatenate, zip(*self._binary_blocks, strict=True))
            auroc = compute_auroc(margins, is_positive)
        metrics = {
            "rows": row_count,
            "accuracy": accuracy,
            "accuracy_interval": compute_wilson_interval(accuracy, compute_sample_size(row_count, self.group_sizes)),
            "balanced_accuracy": self._compute_balanced_accuracy(),
            "top5_accuracy": self._top5_count / row_count if len(self.model.classes) > 5 else None,
            "log_loss": self._log_loss_sum / known_count if self.model.has_probabilities else None,
            "auroc": auroc,
            "per_class": self._compute_per_class_metrics(),
            "warnings": warnings,
        }
        return {name: value for name, value in metrics.items() if value is not None}


def evaluate(model: Model, x: object, y: object = None, groups: object = None) -> JsonObject:
    """Computes the metrics that `jaxlin evaluate` prints.

    Args:
      model: The model to evaluate.
      x: Any input of `Model.predict`, with N rows.
      y: The labels, shape [N]. They default to those of `x`, if that is a dataset.
      groups: Group identifiers, shape [N]. `accuracy_interval` then treats groups, not rows, as independent.

    Returns:
      The metrics by name, omitting those that do not apply.
    """
    data = model.prepare_input(x)
    if groups is not None:
        data = dataclasses.replace(data, groups=validate_groups(groups, data.rows))
    if y is not None:
        data = dataclasses.replace(data, y=validate_row_values(y, data.rows, "labels"))
    return MetricAccumulator(model).add_rows(data).compute_metrics()
