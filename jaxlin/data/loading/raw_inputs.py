"""The original texts or images of a source, for a caller that computes its own features."""

import os

import numpy as np

from jaxlin.data.loading.load import select_training_split
from jaxlin.data.readers import selection
from jaxlin.data.readers.source import RawInputs
from jaxlin.data.split_names import TEST, TRAIN, VALIDATION
from jaxlin.errors import InputError
from jaxlin.options import ReadOptions


def read_inputs(
    data: str | os.PathLike[str], text: str | None = None, label: str | None = None
) -> dict[str, RawInputs]:
    """Reads each labeled split of a source.

    Args:
      data: A dataset's name or a path.
      text: The column of texts, or None for images.
      label: The label column, or None to infer it.

    Returns:
      For "train" and any of "validation" and "test": the texts, or functions that return the images as
      [height, width, 3] at their original size; and the labels.
    """
    name = os.fspath(data)
    options = ReadOptions(label=label, text=text)
    source = selection.open_source(name, options, None)
    training_split, held_out_source = select_training_split(source, name)
    splits = {TRAIN: source.splits[training_split].read_inputs(options)}
    if (labels := splits[TRAIN].labels) is None:
        raise InputError(f"{name} has no column {label!r}" if label else f"{name} has no labels")
    options = ReadOptions(label=splits[TRAIN].label_column, text=text)
    for split, reader in held_out_source.splits.items():
        inputs = reader.read_inputs(options)
        if selection.has_labels(inputs.labels, np.unique(labels)):
            splits[split] = inputs
    if source.promotes_validation and splits.keys() == {TRAIN, VALIDATION}:
        splits[TEST] = splits.pop(VALIDATION)
    return splits


def read_texts(path: str | os.PathLike[str], column: str, label: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the original texts in a column of a table's train split, and their labels."""
    texts, labels, _ = read_inputs(path, column, label)[TRAIN]
    return np.array(texts, object), np.asarray(labels)
