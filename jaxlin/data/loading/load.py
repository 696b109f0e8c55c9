"""`load_data`: reads the training set with its labels and groups, and the validation and test sets."""

import dataclasses
import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxlin.data import sparse
from jaxlin.data.dataset import Dataset, concatenate_chunks, format_omission
from jaxlin.data.labels import to_sortable_array, validate_groups
from jaxlin.data.loading import held_out_sets
from jaxlin.data.readers import catalog, selection
from jaxlin.data.readers.label_files import attach_labels, read_column
from jaxlin.data.readers.source import Source
from jaxlin.data.sizes import count_dataset_bytes
from jaxlin.data.split_names import TEST, TRAIN, VALIDATION
from jaxlin.errors import InputError, format_items, prefix_input_errors
from jaxlin.host import get_host_memory_budget, require_memory
from jaxlin.options import ReadOptions

COLUMN_OPTIONS = ("label", "ignore_columns", "keep_columns", "categories", "text")

type PathArgument = str | os.PathLike[str]


def _load_chunks(chunks: Iterable[Dataset], name: str, options: ReadOptions) -> Dataset | None:
    """Concatenates `chunks` within the memory budget. Returns None if there are none."""
    loaded_chunks = []
    byte_count = 0
    for chunk in chunks:
        loaded_chunks.append(chunk)
        if len(loaded_chunks) > 1:
            byte_count += 2 * sparse.count_bytes(chunk.x)  # Concatenation copies the chunks.
        budget = get_host_memory_budget(options.memory_gb)
        require_memory(f"the start of {name} (evaluate would stream it)", byte_count, budget)
    return concatenate_chunks(loaded_chunks) if loaded_chunks else None


def _add_notes(data: Dataset, *notes: str) -> Dataset:
    return dataclasses.replace(data, notes=(*data.notes, *notes))


def _attach_held_out_sets(data: Dataset, split: str, datasets: list[Dataset]) -> Dataset:
    notes = [f"in the {split} rows: {note}" for dataset in datasets for note in dataset.notes if note not in data.notes]
    return held_out_sets.replace_held_out_sets(_add_notes(data, *notes), split, datasets, f"{split}_data")


def _attach_source_splits(data: Dataset, source: Source, options: ReadOptions, has_test_data: bool) -> Dataset:
    """Adds the source's held-out splits that have labels."""
    if not source.splits:
        return data
    classes = np.unique(to_sortable_array(data.y)) if data.y is not None else np.empty(0)
    options = dataclasses.replace(options, labels=None, label=None if data.schema else options.label)
    held_out = {}
    for split in (split for split in (VALIDATION, TEST) if split in source.splits):
        with prefix_input_errors(f"in the {split} rows"):
            chunks = selection.iter_checked_chunks(source.splits[split], data.layout, classes, options)
            dataset = _load_chunks(chunks, f"the {split} split", options)
        if dataset and selection.has_labels(dataset.present_labels, classes):
            held_out[split] = dataset
        else:
            data = _add_notes(data, format_omission(f"the {split} split", "it has no labels"))
    if source.promotes_validation and held_out.keys() == {VALIDATION} and not has_test_data:
        data = _add_notes(data, "the validation split is the test set, as there is no labelled test split")
        held_out[TEST] = held_out.pop(VALIDATION)
    for split, dataset in held_out.items():
        data = _attach_held_out_sets(data, split, [dataset])
    return data


def _list_paths(paths: PathArgument | Iterable[PathArgument] | None) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [str(paths)]
    return [str(path) for path in paths or ()]


def _attach_files(data: Dataset, split: str, paths: list[str], label_paths: list[str], options: ReadOptions) -> Dataset:
    """Reads `paths` as the test sets or the validation set, replacing any that `data` has."""
    if label_paths and len(label_paths) != len(paths):
        raise InputError(f"{split}_labels needs a file for each {split}_data: {len(label_paths)} for {len(paths)}")
    if split == VALIDATION and len(paths) > 1:
        raise InputError(f"validation_data takes one file, not {len(paths)}")
    if not paths or data.y is None:
        return data
    classes = np.unique(to_sortable_array(data.y))
    datasets = []
    for path, label_path in dict.fromkeys(itertools.zip_longest(paths, label_paths)):
        file_options = dataclasses.replace(options, labels=label_path, label=None)
        default_splits = (TEST, VALIDATION) if split == TEST else (VALIDATION,)
        chunks = selection.read_for_model(path, data.layout, classes, file_options, None, default_splits)
        dataset = _load_chunks(chunks, path, options)
        if dataset is None or dataset.y is None:
            raise InputError(f"{path} has no labels for its {split} rows (a .npy file takes --{split}_labels=FILE)")
        datasets.append(dataclasses.replace(dataset, name=path))
    return _attach_held_out_sets(data, split, datasets)


def select_training_split(source: Source, name: str) -> tuple[str, Source]:
    """Returns the name of the training split ("train", or the only split), and `source` without that split."""
    if TRAIN not in source.splits and len(source.splits) > 1:
        raise InputError(f"{name} has the splits {format_items(source.splits)}, and no train split")
    split = TRAIN if TRAIN in source.splits else next(iter(source.splits))
    other_splits = {other: reader for other, reader in source.splits.items() if other != split}
    return split, source._replace(splits=other_splits)


def _open_training_source(data: Any, options: ReadOptions) -> tuple[Source, str]:
    if hasattr(data, "columns"):
        from jaxlin.data.readers import tables  # PyArrow is imported only for tables.
        from jaxlin.data.tables import typed

        source = tables.open_table({TRAIN: lambda *_: iter([typed.convert_frame(data)])}, options, None)
        return source, typed.FRAME_SOURCE
    name = os.fspath(data)
    source = selection.open_source(name, options, None)
    if name in catalog.DATASET_NAMES and not catalog.is_catalog_dataset(name):
        source = source._replace(notes=(f"read ./{name}, not the dataset of that name", *source.notes))
    return source, name


def load_data(
    data: object = "digits",
    test_data: PathArgument | Iterable[PathArgument] | None = None,
    test_labels: PathArgument | Iterable[PathArgument] | None = None,
    validation_data: PathArgument | None = None,
    validation_labels: PathArgument | None = None,
    **options: Any,
) -> Dataset:
    """Loads a dataset. Each argument has the meaning of the command-line flag of the same name.

    Args:
      data: A dataset's name, a path, or a data frame that includes its label column.
      test_data: A path, or several.
      test_labels: A file of labels for each of `test_data`.
      validation_data: A path.
      validation_labels: A file of labels for `validation_data`.
      **options: The fields of `ReadOptions`.

    Returns:
      The training rows, with any held-out rows as `validation` and `test`.
    """
    read_options = ReadOptions.from_keywords(options)
    source, name = _open_training_source(data, read_options)
    column_options = [option for option in COLUMN_OPTIONS if getattr(read_options, option)]
    if column_options and not source.is_table:
        raise InputError(f"{column_options[0]} names a table's columns, and {name} is no table")
    split, held_out_source = select_training_split(source, name)
    dataset = attach_labels(source.splits[split], read_options.labels).read_dataset(read_options)
    dataset = _add_notes(dataset, *source.notes)
    if split != TRAIN:
        dataset = _add_notes(dataset, f"training on the {split} split, the only one that {name} has")
    groups = dataset.groups
    if read_options.groups and (not source.is_table or groups is None):
        groups = read_column(read_options.groups, dataset.rows, "groups", read_options)
    dataset = dataclasses.replace(dataset, groups=validate_groups(groups, dataset.rows))
    dataset = _attach_source_splits(dataset, held_out_source, read_options, bool(test_data))
    dataset = _attach_files(
        dataset, VALIDATION, _list_paths(validation_data), _list_paths(validation_labels), read_options
    )
    dataset = _attach_files(dataset, TEST, _list_paths(test_data), _list_paths(test_labels), read_options)
    return dataclasses.replace(dataset, loaded_bytes=count_dataset_bytes(dataset))
