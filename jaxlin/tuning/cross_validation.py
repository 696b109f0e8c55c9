"""Cross-validation splits: a stratified holdout, stratified k-fold, or the user's custom splits."""

import numpy as np

from jaxlin.data import splits
from jaxlin.data.groups import require_disjoint_groups
from jaxlin.errors import InputError
from jaxlin.tuning.problem import Problem, SplitMasks

MAX_CUSTOM_FOLDS = 1000


def _create_split(validation_mask: np.ndarray) -> SplitMasks:
    return SplitMasks(~validation_mask, validation_mask)


def create_full_split(problem: Problem) -> SplitMasks:
    """Returns the split that trains on all rows."""
    return _create_split(np.zeros(len(problem.labels), bool))


def _get_candidate_rows(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Returns the indices, labels and groups of the rows that may be held out: those of nonzero training weight."""
    indices = np.flatnonzero(problem.training_weights)
    groups = problem.data.groups
    return indices, problem.labels[indices], None if groups is None else groups[indices]


def _count_occurrences(problem: Problem, row_indices: np.ndarray) -> np.ndarray:
    """Returns how often each row of `problem` occurs in `row_indices`."""
    return np.bincount(row_indices, minlength=len(problem.labels))


def create_holdout_split(problem: Problem, size: float, seed: int) -> SplitMasks:
    """Returns a stratified holdout split. `size` is a fraction if below 1, and otherwise a row count."""
    indices, labels, groups = _get_candidate_rows(problem)
    if size >= len(indices):
        raise InputError(f"validation={size:.0f} must be below the row count: there are only {len(indices):,} in all")
    fraction = size if size < 1 else size / len(indices)
    mask = splits.create_holdout_mask(labels, fraction, seed, groups)
    return _create_split(_count_occurrences(problem, indices[mask]) > 0)


def create_kfold_splits(problem: Problem, fold_count: int) -> list[SplitMasks]:
    """Returns the splits of stratified k-fold cross-validation."""
    indices, labels, groups = _get_candidate_rows(problem)
    masks = splits.create_fold_masks(labels, fold_count, problem.options.seed, groups)
    return [_create_split(_count_occurrences(problem, indices[mask]) > 0) for mask in masks]


def _to_row_indices(mask_or_indices: object, row_count: int) -> np.ndarray:
    rows = np.asarray(mask_or_indices)
    if rows.dtype == bool and rows.shape == (row_count,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not len(rows) or rows.min() < 0 or rows.max() >= row_count:
        raise InputError(f"each of folds must be training and validation rows, as indices from 0 to {row_count - 1}")
    return rows


def _get_custom_index_pairs(problem: Problem) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the training and validation indices of each split of the `folds` option."""
    pairs = problem.options.folds
    row_count = len(problem.labels)
    try:
        if hasattr(pairs, "split"):
            # A splitter gets all rows, including those of weight zero, as it may depend on the row count.
            pairs = pairs.split(np.empty((row_count, 0)), problem.labels, problem.data.groups)
        return [
            (_to_row_indices(training, row_count), _to_row_indices(validation, row_count))
            for training, validation in pairs
        ]
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"folds must be a number, a splitter or pairs of indices ({error})") from None


def _check_group_leakage(problem: Problem, split: SplitMasks) -> None:
    if (groups := problem.data.groups) is None:
        return
    has_weight = problem.weights > 0
    require_disjoint_groups(
        groups[has_weight & (split.training > 0)],
        groups[has_weight & split.validation_mask],
        "the validation rows of one of folds",
        "use a splitter that respects groups, such as GroupKFold, or a number of folds",
    )


def _create_custom_splits(problem: Problem) -> list[SplitMasks]:
    """A custom split may omit rows, as in a time series, and may repeat training rows, as in a bootstrap."""
    pairs = _get_custom_index_pairs(problem)
    if not 0 < len(pairs) <= MAX_CUSTOM_FOLDS:
        raise InputError(f"folds must give 1 to {MAX_CUSTOM_FOLDS} splits, not {len(pairs)}")
    split_masks = [
        SplitMasks(_count_occurrences(problem, training), _count_occurrences(problem, validation) > 0)
        for training, validation in pairs
    ]
    for index, split in enumerate(split_masks):
        if split.training[split.validation_mask].any():
            raise InputError(f"split {index} of folds validates on a row that it also trains on")
    for split in split_masks:
        _check_group_leakage(problem, split)
    return [split for split in split_masks if problem.weights[split.validation_mask].any()]


def create_requested_splits(problem: Problem) -> list[SplitMasks] | None:
    """Returns the splits that `held_out`, `folds` or `validation` specify, or None if none of them is set."""
    options = problem.options
    if problem.custom_validation_mask is not None:
        return [_create_split(problem.custom_validation_mask)]
    if isinstance(options.folds, int):
        return create_kfold_splits(problem, options.folds)
    if options.folds is not None:
        return _create_custom_splits(problem)
    if options.validation is not None:
        return [create_holdout_split(problem, options.validation, options.seed)]
    return None


def get_final_split(problem: Problem, split_masks: list[SplitMasks], refit: bool) -> SplitMasks:
    """Returns the split of the final model: all rows if `refit`, and otherwise the single validation split."""
    if refit or not split_masks:
        return create_full_split(problem)
    if len(split_masks) > 1:
        raise InputError(f"refit=false needs one set of validation rows, and folds has {len(split_masks)}")
    return split_masks[0]


def merge_validation_masks(problem: Problem, split_masks: list[SplitMasks]) -> np.ndarray:
    """Returns the union of the validation masks, shape [rows]."""
    return np.any([split.validation_mask for split in (*split_masks, create_full_split(problem))], axis=0)


def describe_splits(problem: Problem, split_masks: list[SplitMasks]) -> dict[str, float | None]:
    """Returns the `folds` and `validation` entries of `Result.resolved`."""
    if len(split_masks) != 1:
        return {"folds": len(split_masks) or None, "validation": None}
    is_custom = problem.custom_validation_mask is not None or problem.options.folds is not None
    size = float(split_masks[0].validation_mask.mean()) if is_custom else problem.options.holdout_size
    return {"folds": None, "validation": size}
