"""Per-split preprocessing: learned features are fitted on each split's training rows, to prevent data leakage."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlin.data import allocation, sparse
from jaxlin.data.dataset import MAX_FEATURES
from jaxlin.data.scaling import get_compute_dtype, iter_row_slices
from jaxlin.data.values import check_feature_values
from jaxlin.errors import InputError
from jaxlin.features import maps
from jaxlin.host import get_host_memory_budget
from jaxlin.runtime.devices import has_float64
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.memory import estimate_host_bytes
from jaxlin.tuning.problem import FeatureMapping, FeatureSelection, Problem, SplitMasks

if TYPE_CHECKING:
    from jaxlin.data.preprocessing.sparse_table import TableState

BLOCKS_PER_PROGRESS_REPORT = 8
MIN_WIDTH_FOR_SELECTION = 2**16  # Below this, empty columns cost less than another compiled shape.
ORIGIN_SAMPLE_ROWS = 101


class SplitGroup(NamedTuple):
    """Consecutive splits that have the same feature matrix."""

    problem: Problem
    split_masks: list[SplitMasks]


class Preprocessor[StateT](NamedTuple):
    """A transformation of the feature matrix, with a state that is fitted on training rows.

    Attributes:
      matches_problem: Returns whether the preprocessor applies to a problem.
      fit_state: Fits the state, given each row's multiplicity in the training set.
      transform_rows: Returns the problem with transformed features. Its last argument is a memory budget in bytes.
      reuses_subset_state: Whether a split reuses the previous split's state if it has all of its training rows.
    """

    matches_problem: Callable[[Problem], bool]
    fit_state: Callable[[Problem, np.ndarray], StateT]
    transform_rows: Callable[[Problem, StateT, Callbacks, float], Problem]
    reuses_subset_state: bool


def _fit_feature_map(problem: Problem, row_counts: np.ndarray) -> maps.FeatureMap:
    data = problem.data
    options = problem.options
    assert data.images
    check_feature_values(data.x)
    row_indices = np.flatnonzero(row_counts)
    return maps.fit_feature_map(options.features, data.x, data.images, row_indices, options.filter_count, options.seed)


def _transform_images(problem: Problem, feature_map: maps.FeatureMap, callbacks: Callbacks, budget: float) -> Problem:
    """The features are too large for a checkpoint, so a resumed run recomputes them deterministically."""
    data = problem.data
    assert data.images
    if (feature_count := feature_map.count_features(data.images)) > MAX_FEATURES:
        raise InputError(f"{feature_count:,} features is past the limit of {MAX_FEATURES:,}")
    x = allocation.allocate_zeros((data.rows, feature_count), np.dtype(maps.STORAGE_DTYPE), budget)
    for block_index, (rows, features) in enumerate(feature_map.iter_feature_blocks(data.x, data.images)):
        x[rows] = features
        if block_index % BLOCKS_PER_PROGRESS_REPORT == 0:
            callbacks.checkpoint_if_due("features", lambda: None)
            callbacks.report_progress(problem.options.features, rows.start, data.rows)
    flat_data = dataclasses.replace(data, x=x, images=None, layers=None)
    return dataclasses.replace(problem, data=flat_data, feature_mapping=FeatureMapping(feature_map, data.layout))


def _fit_table_state(problem: Problem, row_counts: np.ndarray) -> TableState:
    from jaxlin.data.preprocessing import sparse_table  # Import Arrow only for tables.

    assert problem.data.schema
    return sparse_table.fit_state(problem.data.x, problem.data.schema, row_counts, problem.weights * row_counts)


def _transform_table(problem: Problem, state: TableState, callbacks: Callbacks, budget: float) -> Problem:
    from jaxlin.data.preprocessing import sparse_table

    data = problem.data
    assert data.schema
    x = sparse_table.transform_rows(data.x, data.schema, state)
    data = dataclasses.replace(data, x=x, schema=state.schema)
    return dataclasses.replace(problem, data=data, sparse_fill=state.fill)


def _has_mostly_empty_columns(problem: Problem) -> bool:
    x = problem.data.x
    if not problem.is_sparse or problem.data.images or x.shape[1] < MIN_WIDTH_FOR_SELECTION:
        return False
    return 0 < len(sparse.find_stored_columns(x)) <= x.shape[1] / 2


def _remove_empty_columns(problem: Problem, state: None, callbacks: Callbacks, budget: float) -> Problem:
    """The optimal weights of empty columns are zero, so finding them on all rows leaks no validation data."""
    x = problem.data.x
    selection = FeatureSelection(sparse.find_stored_columns(x), x.shape[1])
    data = dataclasses.replace(problem.data, x=sparse.select_columns(x, selection.indices))
    return dataclasses.replace(problem, data=data, selection=selection)


def _loses_precision_on_device(problem: Problem) -> bool:
    x = problem.data.x
    needs_float64 = isinstance(x, np.ndarray) and get_compute_dtype(x.dtype) == np.float64
    return needs_float64 and not has_float64() and not problem.data.is_mostly_zeros and problem.scale != "magnitude"


def _center_in_float32(problem: Problem, state: None, callbacks: Callbacks, budget: float) -> Problem:
    """Subtracts the median row before the cast, as a large mean would use up the precision. The model undoes it."""
    data = problem.data
    sample = data.x[:: data.rows // ORIGIN_SAMPLE_ROWS + 1].astype(float)
    origin = np.ma.median(np.ma.masked_invalid(sample), axis=0).filled(0)
    if data.schema:
        origin = origin * data.schema.get_numeric_mask()
    x = allocation.allocate_zeros(data.x.shape, np.dtype(np.float32), budget)
    for rows in iter_row_slices(data.x):
        with np.errstate(over="ignore"):
            x[rows] = data.x[rows] - origin
    return dataclasses.replace(problem, data=dataclasses.replace(data, x=x), origin=origin)


# A dense table needs no copy: `Problem.prepare_folds` includes its imputation and categories in the scaling.
PREPROCESSORS: tuple[Preprocessor[Any], ...] = (
    Preprocessor(
        matches_problem=lambda problem: problem.options.features != "pixels",
        fit_state=_fit_feature_map,
        transform_rows=_transform_images,
        reuses_subset_state=True,  # The transform takes as long as the fit, and the map is fitted on a sample.
    ),
    Preprocessor(
        matches_problem=lambda problem: problem.is_sparse and problem.data.schema is not None,
        fit_state=_fit_table_state,
        transform_rows=_transform_table,
        reuses_subset_state=False,
    ),
    Preprocessor(
        matches_problem=_has_mostly_empty_columns,
        fit_state=lambda problem, row_counts: None,
        transform_rows=_remove_empty_columns,
        reuses_subset_state=True,
    ),
    Preprocessor(
        matches_problem=_loses_precision_on_device,
        fit_state=lambda problem, row_counts: None,
        transform_rows=_center_in_float32,
        reuses_subset_state=True,
    ),
)


def _fit_states[StateT](
    preprocessor: Preprocessor[StateT], problem: Problem, split_masks: list[SplitMasks]
) -> list[StateT]:
    states: list[StateT] = []
    previous_counts = None
    for split in split_masks:
        row_counts = problem.count_training_rows(split)
        if preprocessor.reuses_subset_state and previous_counts is not None and row_counts[previous_counts > 0].all():
            states.append(states[-1])
        else:
            states.append(preprocessor.fit_state(problem, row_counts))
        previous_counts = row_counts
    return states


def _transform_splits[StateT](
    preprocessor: Preprocessor[StateT], problem: Problem, split_masks: list[SplitMasks], callbacks: Callbacks
) -> list[SplitGroup]:
    pairs = zip(_fit_states(preprocessor, problem, split_masks), split_masks, strict=True)
    splits_by_state = [
        (state, [split for _, split in group]) for state, group in itertools.groupby(pairs, lambda pair: pair[0])
    ]
    budget = (get_host_memory_budget(problem.options.memory_gb) - problem.data.loaded_bytes) / len(splits_by_state)
    return [
        SplitGroup(preprocessor.transform_rows(problem, state, callbacks, budget), splits)
        for state, splits in splits_by_state
    ]


def preprocess_splits(problem: Problem, split_masks: list[SplitMasks], callbacks: Callbacks) -> list[SplitGroup]:
    """Applies the first matching preprocessor, fitted on the training rows of each split.

    Args:
      problem: The problem, with raw features.
      split_masks: The cross-validation splits, followed by that of the final model.
      callbacks: Receives the progress of slow transforms.

    Returns:
      The splits in their original order, grouped by feature matrix.

    Raises:
      InputError: If the fit would exceed the host memory budget.
    """
    preprocessor = next((candidate for candidate in PREPROCESSORS if candidate.matches_problem(problem)), None)
    split_count = len(split_masks)
    if problem.is_sparse and problem.data.schema:  # Check the budget before each split copies the matrix.
        estimate_host_bytes(problem, split_count, [problem.data.x] * split_count)
    if preprocessor:
        groups = _transform_splits(preprocessor, problem, split_masks, callbacks)
        new_matrices = [group.problem.data.x for group in groups]
    else:
        groups = [SplitGroup(problem, split_masks)]
        new_matrices = []
    host_bytes = estimate_host_bytes(groups[0].problem, split_count, new_matrices)
    return [group._replace(problem=dataclasses.replace(group.problem, host_bytes=host_bytes)) for group in groups]
