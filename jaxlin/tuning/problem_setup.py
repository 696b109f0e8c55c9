"""Validates the arguments of a fit and builds its `Problem`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlin import forks
from jaxlin.data import layers
from jaxlin.data.dataset import Dataset, Layout, create_dataset, format_omission, validate_row_values
from jaxlin.data.groups import require_disjoint_groups
from jaxlin.data.labels import LabelStrictness, encode_labels, validate_groups
from jaxlin.data.loading import held_out_sets
from jaxlin.data.loading.input_conversion import convert_input, create_text_table, is_text_sequence
from jaxlin.data.weights import resolve_class_weights, validate_sample_weights
from jaxlin.errors import InputError
from jaxlin.host import get_host_memory_budget
from jaxlin.options import Options, ReadOptions
from jaxlin.tuning import loss_resolution
from jaxlin.tuning.problem import Problem

FRAME_OPTIONS = ("text", "categories", "keep_columns")
type DatasetFactory = Callable[[object, object, float | None], Dataset]  # The arguments are x, y and memory_gb.


def _create_training_dataset(x: object, y: object, options: ReadOptions, factory: DatasetFactory) -> Dataset:
    if is_text_sequence(x):
        x = create_text_table(x, "text")
        options = dataclasses.replace(options, text="text")
    if hasattr(x, "columns"):
        from jaxlin.data.tables import training, typed  # Import Arrow only for tables.

        if y is None:
            raise InputError("training needs labels: give y, or read a frame with its label column by load_data(frame)")
        return training.read_dataset([typed.convert_frame(x)], options, y)
    if names := [name for name in FRAME_OPTIONS if getattr(options, name)]:
        raise InputError(f"{names[0]} names the columns of a data frame; for a file, give it to load_data")
    if not isinstance(x, Dataset):
        return factory(x, y, options.memory_gb)
    return x if y is None else dataclasses.replace(x, y=validate_row_values(y, x.rows, "labels"))


def create_held_out_dataset(
    value: object, layout: Layout, name: str, factory: DatasetFactory = create_dataset
) -> Dataset:
    """Converts the argument `name`, a `Dataset` or a pair (x, y), to the `layout` of the training data."""
    if isinstance(value, Dataset):
        x = value
        y = value.y
    elif isinstance(value, tuple | list) and len(value) == 2:
        x, y = value
    else:
        raise InputError(f"{name} must be a pair (x, y), or a dataset")
    if y is None:
        raise InputError(f"the {name} rows have no labels")
    data = convert_input(x, layout, factory)
    return dataclasses.replace(data, y=validate_row_values(y, data.rows, f"{name} labels"))


def parse_fit_arguments[OptionsT: Options](
    options_class: type[OptionsT],
    x: object,
    y: object,
    keywords: dict[str, Any],
    factory: DatasetFactory = create_dataset,
) -> tuple[Dataset, OptionsT]:
    """Separates the arguments of a public fit function into data and options.

    Args:
      options_class: The options class of that function.
      x: An array, a data frame, a sequence of texts or a `Dataset`.
      y: Labels, or None if `x` is a labeled `Dataset`.
      keywords: `groups`, `FRAME_OPTIONS` and a `validation` set apply to the data. The rest are options.
      factory: Creates a dataset from arrays.

    Returns:
      The dataset and the options.
    """
    keywords = dict(keywords)
    groups = keywords.pop("groups", None)
    has_validation_set = isinstance(keywords.get("validation"), tuple | list | Dataset)
    validation = keywords.pop("validation") if has_validation_set else None
    frame_options = {name: keywords.pop(name, None) for name in FRAME_OPTIONS}
    options = options_class.from_keywords(keywords)
    data = _create_training_dataset(x, y, ReadOptions(options.memory_gb, **frame_options), factory)
    if groups is not None:
        data = dataclasses.replace(data, groups=validate_groups(groups, data.rows))
    if validation is None:
        return data, options
    if options.folds is not None:
        raise InputError("give either folds or validation, not both")
    validation_set = create_held_out_dataset(validation, data.layout, "validation", factory)
    return held_out_sets.replace_held_out_sets(data, "validation", [validation_set], "validation"), options


def _resolve_validation_rows(data: Dataset, options: Options, held_out: object) -> tuple[Dataset, np.ndarray | None]:
    """Appends the dataset's validation set to its rows, unless an argument specifies another split.

    Returns:
      The dataset, and the mask of the user's validation rows, if there are any.
    """
    split_arguments = [name for name in ("folds", "validation") if getattr(options, name) is not None]
    validation_mask = None
    if held_out is not None:
        if options.folds is not None:
            raise InputError("give either folds or held_out, not both")
        split_arguments = ["held_out"]
        validation_mask = validate_row_values(held_out, data.rows, "held_out flags")
        if validation_mask.dtype != bool:
            raise InputError(f"held_out must be True or False for each row, not of type {validation_mask.dtype}")
    if data.validation is None:
        return data, validation_mask
    if split_arguments:
        description = f"the data's {data.validation.rows:,} validation rows (x_val)"
        note = format_omission(description, f"{split_arguments[0]} was given")
        return dataclasses.replace(data, validation=None, notes=(*data.notes, note)), validation_mask
    combined_data = held_out_sets.append_validation_rows(data, get_host_memory_budget(options.memory_gb))
    return combined_data, np.arange(combined_data.rows) >= data.rows


def _check_group_leakage(data: Dataset, weights: np.ndarray, held_out: np.ndarray | None) -> None:
    """Raises an `InputError` if a group occurs both in training and in one of the user's held-out sets."""
    if data.groups is None:
        return
    remedy = "move each group to one side, or omit groups"
    groups = data.groups[weights > 0]
    if held_out is not None:
        is_held_out = held_out[weights > 0]
        require_disjoint_groups(groups[~is_held_out], groups[is_held_out], "held_out", remedy)
    named_sets = [("the validation rows", data.validation), *(("the test rows", test) for test in data.tests)]
    for description, dataset in named_sets:
        if dataset and dataset.groups is not None:
            require_disjoint_groups(groups, dataset.groups, description, remedy)


def build_problem(
    data: Dataset,
    options: Options,
    sample_weight: object = None,
    held_out: object = None,
    has_validated_labels: bool = False,
) -> Problem:
    """Encodes the labels, and resolves the weights, the loss and the user's validation rows.

    Args:
      data: A labeled dataset with a single layer.
      options: The options of the fit.
      sample_weight: Optional row weights, shape [rows].
      held_out: An optional boolean mask of validation rows, shape [rows].
      has_validated_labels: Whether the caller has checked that the labels are classes.

    Returns:
      The problem. Classes of total weight zero are excluded from training.

    Raises:
      InputError: If the arguments are invalid or inconsistent.
    """
    forks.check_fork_safety()
    if data.y is None:
        raise InputError("training needs labels, and the data has none (a .npy file takes --labels=FILE)")
    layers.require_single_layer(data)
    weights = validate_sample_weights(sample_weight, len(data.y))
    combined_data, validation_mask = _resolve_validation_rows(data, options, held_out)
    _check_group_leakage(data, weights, None if held_out is None else validation_mask)
    assert combined_data.y is not None
    appended_count = len(combined_data.y) - len(weights)
    weights = np.pad(weights, (0, appended_count), constant_values=weights[weights > 0].mean())

    strictness = LabelStrictness.NONE if has_validated_labels else LabelStrictness.DEFAULT
    classes, labels = encode_labels(combined_data.y, strictness=strictness)
    class_weights = resolve_class_weights(options.class_weight, classes)
    is_active_class = np.bincount(labels, weights, len(classes)) * class_weights > 0
    active_class_count = int(is_active_class.sum())
    if active_class_count < 2:
        raise InputError("fewer than two classes have any weight; a classifier needs two")
    if not is_active_class.all():
        weights = weights * is_active_class[labels]
        active_class_indices = np.maximum(np.cumsum(is_active_class, dtype=np.int32) - 1, 0)
        labels = active_class_indices[labels]

    loss = loss_resolution.resolve_loss(options.loss, options.delta)
    loss_resolution.require_descent_support(loss, active_class_count)
    return Problem(
        data=combined_data,
        options=options,
        loss=loss,
        all_classes=classes,
        is_active_class=is_active_class,
        labels=labels,
        weights=weights,
        class_weights=class_weights[is_active_class],
        custom_validation_mask=validation_mask,
        dataset_schema=data.schema,
    )
