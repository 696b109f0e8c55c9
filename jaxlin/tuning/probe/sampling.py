"""Samples the training rows and labels of each probe. A sample depends on the labels and the seed, not on the layer."""

from typing import NamedTuple

import numpy as np

from jaxlin.errors import InputError, format_items
from jaxlin.options import ProbeOptions
from jaxlin.tuning.problem import Problem


class Setting(NamedTuple):
    """Identifies a probe within a layer. Its `repr` is part of checkpoint keys."""

    shots: int | None  # Training rows per class, or None for all rows.
    seed: int
    control: bool  # Whether the labels are shuffled.


ALL_ROWS_SETTING = Setting(None, 0, False)


class ProbeSample(NamedTuple):
    """The training set of one probe."""

    setting: Setting
    row_indices: np.ndarray | None  # None for all rows.
    labels: np.ndarray  # The class indices of those rows.


def _create_rng(options: ProbeOptions, seed: int, stream_name: str) -> np.random.Generator:
    return np.random.default_rng([options.seed, seed, *stream_name.encode()])


def shuffle_labels(options: ProbeOptions, seed: int, labels: np.ndarray) -> np.ndarray:
    return _create_rng(options, seed, "labels").permutation(labels)


def _rank_rows_within_classes(problem: Problem, options: ProbeOptions, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the training rows, and a random rank for each within its class.

    A k-shot sample takes the ranks below k, so the samples of one seed are nested.
    """
    indices = _create_rng(options, seed, "rows").permutation(np.flatnonzero(problem.training_weights))
    indices = indices[np.argsort(problem.labels[indices].astype(np.int16), kind="stable")]  # int16 uses radix sort.
    class_sizes = np.bincount(problem.labels[indices])
    class_starts = np.cumsum(class_sizes) - class_sizes
    return indices, np.arange(len(indices)) - np.repeat(class_starts, class_sizes)


def _require_enough_rows(problem: Problem, shots: int) -> None:
    class_sizes = np.bincount(problem.labels, problem.training_weights > 0, len(problem.classes))
    if class_sizes.min() < shots:
        small_classes = format_items(problem.classes[class_sizes < shots].tolist())
        raise InputError(
            f"shots={shots} needs that many training rows of each class, "
            f"and {small_classes} has {class_sizes.min():.0f}"
        )


def _create_control_labels(problem: Problem, options: ProbeOptions, seed: int) -> np.ndarray:
    """Shuffles the labels within the training rows and, separately, within the validation rows."""
    labels = problem.labels.copy()
    training_mask = problem.training_weights > 0
    validation_mask = (problem.weights > 0) & ~training_mask
    for mask in (training_mask, validation_mask):
        labels[mask] = shuffle_labels(options, seed, labels[mask])
    return labels


def _draw_few_shot_samples(problem: Problem, options: ProbeOptions) -> list[ProbeSample]:
    shot_counts = [shots for shots in options.shot_counts if shots]
    if not shot_counts:
        return []
    _require_enough_rows(problem, max(shot_counts))
    samples = []
    for seed in range(options.seeds):
        indices, ranks = _rank_rows_within_classes(problem, options, seed)
        for shots in shot_counts:
            row_indices = np.sort(indices[ranks < shots])
            labels = problem.labels[row_indices]
            samples.append(ProbeSample(Setting(shots, seed, False), row_indices, labels))
            if options.control:
                control_labels = shuffle_labels(options, seed, labels)
                samples.append(ProbeSample(Setting(shots, seed, True), row_indices, control_labels))
    return sorted(samples, key=lambda sample: sample.setting)


def draw_samples(problem: Problem, options: ProbeOptions) -> list[ProbeSample]:
    """Returns the samples in the order of the result table. With all rows, only the control depends on the seed."""
    samples = _draw_few_shot_samples(problem, options)
    if None in options.shot_counts:
        samples.append(ProbeSample(ALL_ROWS_SETTING, None, problem.labels))
        if options.control:
            for seed in range(options.seeds):
                control_labels = _create_control_labels(problem, options, seed)
                samples.append(ProbeSample(Setting(None, seed, True), None, control_labels))
    return samples
