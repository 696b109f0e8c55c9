"""Stratified holdout and k-fold splits. Each split is a validation mask, so no features are copied."""

import numpy as np

from jaxlin.errors import InputError


def _shuffle_within_classes(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns the row indices, sorted by class and shuffled within each class."""
    permutation = np.random.default_rng(seed).permutation(len(labels))
    return permutation[np.argsort(labels[permutation], kind="stable")]


def _assign_groups_to_splits(labels: np.ndarray, groups: np.ndarray, split_sizes: np.ndarray, seed: int) -> np.ndarray:
    """Greedily assigns whole groups, largest first, to the split in which their classes are most underrepresented.

    Args:
      labels: Class indices, shape [N].
      groups: Group identifiers, shape [N].
      split_sizes: The relative target size of each split.
      seed: Breaks ties between groups of equal size.

    Returns:
      Each row's split index, shape [N].
    """
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(unique_groups)
    split_count = len(split_sizes)
    if group_count < split_count:
        raise InputError(f"{split_count} parts need at least as many groups, but there are {group_count}")
    group_ends = np.cumsum(np.bincount(group_indices))
    rows_by_group = np.split(np.argsort(group_indices, kind="stable"), group_ends[:-1])
    permutation = np.random.default_rng(seed).permutation(group_count)
    class_counts = np.bincount(labels)
    class_fractions = np.zeros((split_count, len(class_counts)))
    split_indices = np.empty(len(labels), int)
    for rank, group in enumerate(sorted(permutation, key=lambda group: -len(rows_by_group[group]))):
        group_labels = labels[rows_by_group[group]]
        # Each split gets one of the first groups, so that none is empty.
        split = rank if rank < split_count else np.argmin(class_fractions[:, group_labels].sum(1) / split_sizes)
        np.add.at(class_fractions[split], group_labels, 1 / class_counts[group_labels])
        split_indices[rows_by_group[group]] = split
    return split_indices


def create_holdout_mask(labels: np.ndarray, fraction: float, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Creates a stratified holdout split. Without `groups`, each class keeps at least one training row.

    Args:
      labels: Class indices, shape [N].
      fraction: The fraction of each class to hold out.
      seed: The random seed.
      groups: Identifiers of the groups that must not be split, shape [N], or None.

    Returns:
      The validation mask, shape [N].
    """
    if fraction == 0:
        return np.zeros(len(labels), bool)
    if groups is not None:
        return _assign_groups_to_splits(labels, groups, np.array([1 - fraction, fraction]), seed) == 1
    order = _shuffle_within_classes(labels, seed)
    class_counts = np.bincount(labels)
    class_ends = np.cumsum(class_counts)
    # Rounding the cumulative count keeps the overall fraction accurate when classes are small.
    validation_counts = np.diff(np.round(class_ends * fraction), prepend=0)
    validation_counts = np.minimum(validation_counts, class_counts - 1)
    rank_in_class = np.arange(len(labels)) - np.repeat(class_ends - class_counts, class_counts)
    validation_mask = np.empty(len(labels), bool)
    validation_mask[order] = rank_in_class < np.repeat(validation_counts, class_counts)
    return validation_mask


def create_fold_masks(
    labels: np.ndarray, fold_count: int, seed: int, groups: np.ndarray | None = None
) -> list[np.ndarray]:
    """Creates stratified k-fold splits. Without `groups`, a class of one row is in the training rows of every fold.

    Args:
      labels: Class indices, shape [N].
      fold_count: The number of folds.
      seed: The random seed.
      groups: Identifiers of the groups that must not be split, shape [N], or None.

    Returns:
      The validation mask of each nonempty fold, shape [N].
    """
    if groups is not None:
        fold_indices = _assign_groups_to_splits(labels, groups, np.ones(fold_count), seed)
    else:
        order = _shuffle_within_classes(labels, seed)
        order = order[np.bincount(labels)[labels[order]] > 1]
        fold_indices = np.full(len(labels), -1)
        fold_indices[order] = np.arange(len(order)) % fold_count
    masks = (fold_indices == fold for fold in range(fold_count))
    return [mask for mask in masks if mask.any()]
