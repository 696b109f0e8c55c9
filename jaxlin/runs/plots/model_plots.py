"""Plots of a model: its largest weights, its top terms, and its confusion matrix."""

from pathlib import Path

import numpy as np

from jaxlin.model.classifier import Model
from jaxlin.runs.plots.plot_style import (
    ACCENT_COLOR,
    MUTED_COLOR,
    ROTATED_LABEL_STYLE,
    create_plot,
    estimate_label_width,
    truncate_end,
)
from jaxlin.runs.top_terms import WeightedTerms

MAX_WEIGHTS = 20
MAX_LABELED_CLASSES = 25
MAX_ANNOTATED_CLASSES = 15
MAX_TERM_CLASSES = 100
TERMS_PER_CLASS = 6


def plot_largest_weights(path: Path, model: Model, class_names: list[str]) -> None:
    schema = model.layout.schema
    input_indices = range(model.weights.shape[1]) if model.feature_indices is None else model.feature_indices
    feature_names = schema.get_feature_names() if schema else [f"feature {index}" for index in input_indices]
    magnitudes = np.abs(model.weights).ravel()
    top_indices = np.argpartition(-magnitudes, min(MAX_WEIGHTS, len(magnitudes)) - 1)[:MAX_WEIGHTS]
    top_indices = top_indices[np.argsort(-magnitudes[top_indices])]
    class_indices, feature_indices = np.unravel_index(top_indices, model.weights.shape)
    if len(class_names) == 2:  # Each row of weights is the negation of the other.
        feature_indices = np.argsort(-np.abs(model.weights[1]))[:MAX_WEIGHTS]
        class_indices = np.ones_like(feature_indices)
    values = model.weights[class_indices, feature_indices]
    labels = [
        f"{truncate_end(feature_names[feature_index], 30)} → {truncate_end(class_names[class_index])}"
        for class_index, feature_index in zip(class_indices, feature_indices, strict=True)
    ]
    size = (5.5, max(1.5, 0.28 * len(values)))
    margins = (estimate_label_width(labels) + 0.2, 0.75, 0.35)
    with create_plot(path, "The largest weights (feature → class)", size, margins) as axes:
        axes.barh(range(len(values)), values, color=[ACCENT_COLOR if value > 0 else MUTED_COLOR for value in values])
        axes.set_yticks(range(len(values)), labels, size=11)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(xlabel="weight on the scaled feature", ylim=(len(values) - 0.4, -0.6))


def plot_top_terms(path: Path, top_terms: list[WeightedTerms], class_names: list[str]) -> None:
    """Plots one row of terms for each class, shaded by weight."""
    top_terms = [terms[:TERMS_PER_CLASS] for terms in top_terms[:MAX_TERM_CLASSES]]
    labels = [truncate_end(name, 32) for name in class_names]
    weights = np.array([[weight for _, weight in terms] + [0] * (TERMS_PER_CLASS - len(terms)) for terms in top_terms])
    size = (1.5 * TERMS_PER_CLASS, 0.26 * len(weights))
    margins = (estimate_label_width(labels) + 0.2, 0.15, 0.2)
    with create_plot(path, "Each class's strongest words: darker is stronger", size, margins) as axes:
        axes.imshow(weights, "Oranges", vmin=0, vmax=1.6 * weights.max() or 1, aspect="auto", interpolation="nearest")
        for row, terms in enumerate(top_terms):
            for column, (term, _) in enumerate(terms):
                axes.text(column, row, truncate_end(term), ha="center", va="center", size=10)
        axes.set_yticks(range(len(weights)), labels[: len(weights)], size=11)
        axes.set_xticks([])
        axes.spines[:].set_visible(False)


def plot_confusion_matrix(path: Path, counts: np.ndarray, class_names: list[str], split_name: str) -> None:
    """Plots `counts`, shape [true class, predicted class], shaded by the fraction of each true class."""
    class_count = len(class_names)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    has_labels = class_count <= MAX_LABELED_CLASSES
    labels = [truncate_end(name) for name in class_names] if has_labels else ["0000"]
    side = min(8.5, max(3.5, 0.55 * class_count))
    left_margin = estimate_label_width(labels) + 0.7
    is_rotated = has_labels and estimate_label_width(labels) > side / class_count
    margins = (left_margin, 0.75 * left_margin + 0.3 if is_rotated else 0.75, 0.35)
    with create_plot(path, f"Confusion matrix of {counts.sum():,} {split_name} rows", (side, side), margins) as axes:
        axes.imshow(fractions, "Blues", vmin=0, vmax=1, interpolation="nearest" if class_count < 500 else "auto")
        if has_labels:
            axes.set_xticks(range(class_count), labels, **(ROTATED_LABEL_STYLE if is_rotated else {}))
            axes.set_yticks(range(class_count), labels)
        if class_count <= MAX_ANNOTATED_CLASSES:
            for row, column in np.argwhere(counts).tolist():
                color = "white" if fractions[row, column] > 0.55 else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=10, color=color)
        axes.set(xlabel="predicted class", ylabel="true class")
