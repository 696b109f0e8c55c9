"""A dataset's validation and test sets: checking them, replacing them, and appending validation rows to training."""

import dataclasses

import numpy as np

from jaxlin.array_types import Matrix
from jaxlin.data import allocation, sparse
from jaxlin.data.dataset import Dataset, Layout, check_layout, format_omission
from jaxlin.data.labels import match_labels, to_sortable_array
from jaxlin.data.loading.input_conversion import conform_table
from jaxlin.data.scaling import iter_row_slices
from jaxlin.data.sizes import count_resident_bytes
from jaxlin.data.tensors import is_jax_array, to_numpy
from jaxlin.data.values import check_feature_values
from jaxlin.errors import InputError, format_items, prefix_input_errors


def check_rows(data: Dataset, split: str, layout: Layout) -> None:
    """Raises InputError before training if a model with `layout` could not score the held-out set `data`."""
    with prefix_input_errors(f"in the {split} rows"):
        check_layout(conform_table(data, layout), layout)
        check_feature_values(data.x, allow_missing=layout.schema is not None)


def replace_held_out_sets(data: Dataset, split: str, datasets: list[Dataset], option_name: str) -> Dataset:
    """Replaces the test sets or the validation set of `data`.

    Args:
      data: The training set.
      split: "test" or "validation".
      datasets: The new test sets, or the one new validation set.
      option_name: The option that supplied `datasets`, for the note on a discarded set.
    """
    previous = getattr(data, split)
    notes = data.notes
    if previous and not any(previous.x is dataset.x for dataset in datasets):
        notes += (
            format_omission(f"the data's own {previous.rows:,} {split} rows", f"{option_name} takes their place"),
        )
    if split == "test":
        return dataclasses.replace(data, test=datasets[0], extra_tests=tuple(datasets[1:]), notes=notes)
    return dataclasses.replace(data, validation=datasets[0], notes=notes)


def _concatenate_features(data: Dataset, validation_x: Matrix, budget: float) -> Matrix:
    """Appends `validation_x` to `data.x`. The result is a sparse, JAX or NumPy array, as `data.x` is."""
    x = data.x
    if sparse.is_sparse(x):
        return sparse.concatenate_rows([x, validation_x if sparse.is_sparse(validation_x) else to_numpy(validation_x)])
    validation_x = sparse.to_dense(validation_x)
    if is_jax_array(x):
        return x.__array_namespace__().concatenate([x, validation_x])
    validation_x = to_numpy(validation_x)
    shape = (data.rows + len(validation_x), x.shape[1])
    dtype = x.dtype if x.dtype == validation_x.dtype else np.result_type(x.dtype, validation_x.dtype, np.float32)
    combined = allocation.allocate_zeros(shape, dtype, budget)
    for rows in iter_row_slices(x, 2**22):
        combined[: data.rows][rows] = x[rows]
    combined[data.rows :] = validation_x
    return combined


def _concatenate_labels(training_labels: np.ndarray, validation_labels: np.ndarray) -> np.ndarray:
    """Appends `validation_labels`, replacing each by the training class that it matches, if any."""
    training_labels = to_sortable_array(training_labels)
    validation_labels = to_sortable_array(validation_labels)
    classes = np.unique(training_labels)
    indices, unknown_labels = match_labels(validation_labels, classes)
    has_mixed_types = (training_labels.dtype.kind in "OUS") != (validation_labels.dtype.kind in "OUS")
    if (indices < 0).all() or (unknown_labels and has_mixed_types):
        raise InputError(
            f"the validation labels {format_items(unknown_labels)} are not among the training labels, "
            f"{format_items(classes.tolist())}"
        )
    matched_labels = classes[indices]
    if unknown_labels:
        matched_labels = np.where(indices < 0, validation_labels, matched_labels)
    return np.concatenate([training_labels, matched_labels])


def _extend_schema_with_validation(data: Dataset) -> Dataset:
    """Adds the terms and categories of the validation rows to a table's features, because a refit trains on them."""
    if not (data.schema and data.validation and data.validation.cells):
        return data
    from jaxlin.data.tables import schema_conversion  # PyArrow is imported only for tables.

    schema = schema_conversion.extend_schema(data.schema, data.validation)
    if schema.width == data.schema.width:
        return data
    return dataclasses.replace(
        schema_conversion.convert_rows(dataclasses.replace(data, cells={}), schema),
        validation=schema_conversion.convert_rows(data.validation, schema),
    )


def append_validation_rows(data: Dataset, budget: float) -> Dataset:
    """Moves the labeled rows of `data.validation` to the end of `data`. `budget` is the host memory limit in bytes."""
    data = _extend_schema_with_validation(data)
    validation = data.validation
    assert validation and data.y is not None
    if validation.y is None:
        raise InputError("the validation rows have no labels (y_val, or --validation_labels for a .npy file)")
    check_rows(validation, "validation", data.layout)
    validation_x = validation.x
    validation_y = validation.y
    if validation.label_mask is not None:
        validation_x = validation_x[validation.label_mask]
        validation_y = validation_y[validation.label_mask]
    if data.images and validation.images and data.images != validation.images:
        validation_x = data.images.flatten_images(validation.images.unflatten_rows(to_numpy(validation_x)))
    x = _concatenate_features(data, validation_x, budget - data.loaded_bytes)
    y = _concatenate_labels(data.y, validation_y)
    loaded_bytes = data.loaded_bytes + count_resident_bytes(x)
    return dataclasses.replace(data, x=x, y=y, validation=None, cells={}, loaded_bytes=loaded_bytes)
