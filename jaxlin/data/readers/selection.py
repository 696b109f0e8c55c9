"""Resolution of a dataset name or path to a source, and selection of the split that a model scores."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxlin.data import layers
from jaxlin.data.dataset import Dataset, Layout, check_layout
from jaxlin.data.labels import match_labels
from jaxlin.data.readers import catalog, files
from jaxlin.data.readers.label_files import attach_labels
from jaxlin.data.readers.source import Source, SplitReader
from jaxlin.data.split_names import TEST, VALIDATION, find_splits
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

HIDDEN_LABELS = {"-1", "-1.0"}  # Placeholders for the withheld test labels of public datasets.


def open_source(name: str, options: ReadOptions, layout: Layout | None) -> Source:
    """Opens a named dataset, a file or a directory. `layout` is the model's, or None for training."""
    if catalog.is_catalog_dataset(name):
        return catalog.open_source(name, options)
    path = Path(name)
    if not name or not path.exists():
        raise InputError(
            f"{name!r} is no file or directory, and not one of {', '.join(catalog.DATASET_NAMES)}, tfds:NAME"
        )
    if not path.is_dir():
        return files.open_file(path, options, layout)
    from jaxlin.data.readers import directory  # Imported lazily, as it imports Arrow.

    return directory.open_directory(path, options, layout)


def has_labels(labels: np.ndarray | None, classes: np.ndarray) -> bool:
    """Returns whether any of `labels` is neither NaN nor a placeholder in HIDDEN_LABELS."""
    if labels is not None and labels.dtype.kind == "f":
        labels = labels[~np.isnan(labels)]
    if labels is None or not len(labels):
        return False
    indices, unknown = match_labels(labels, classes)
    return bool((indices >= 0).any()) or not set(map(str, unknown)) <= HIDDEN_LABELS


def iter_checked_chunks(
    split: SplitReader, layout: Layout, classes: np.ndarray, options: ReadOptions
) -> Iterator[Dataset]:
    """Yields the chunks of `split` with the labels of --labels, validated against the model's `layout`."""
    for chunk in attach_labels(split, options.labels).iter_chunks(layout, classes, options):
        chunk = layers.select_model_layer(chunk, layout)
        if not chunk.layers:  # A layer is validated when it is selected.
            check_layout(chunk, layout)
        yield chunk


def _select_split(name: str, available: Sequence[str], requested: str | None, defaults: Iterable[str]) -> str:
    if requested in available:
        return str(requested)
    if len(available) == 1 and (requested is None or requested in find_splits(Path(name).name)):
        return available[0]
    if requested:
        hint = "Omit --split to use all rows" if len(available) == 1 else "Choose one of those with --split"
        raise InputError(f"{name} has no {requested} split; it has {format_items(available)}. {hint}")
    if default := next(iter(defaults), None):
        return default
    raise InputError(
        f"{name} has the splits {format_items(available)}, and none is the labelled held-out split that is needed. "
        "Name a file of that split or, for evaluate, give --split"
    )


def read_for_model(
    name: str,
    layout: Layout,
    classes: np.ndarray,
    options: ReadOptions,
    split: str | None = None,
    default_splits: Sequence[str] = (TEST, VALIDATION),
    needs_labels: bool = True,
) -> Iterator[Dataset]:
    """Yields the rows of one split in chunks, encoded for a model.

    Args:
      name: A dataset's name or a path.
      layout: The model's layout.
      classes: The model's classes.
      options: The reading flags.
      split: The requested split, which must exist. None selects the only split, or else one of `default_splits`.
      default_splits: In order of preference.
      needs_labels: Whether a default split without labels counts as absent.
    """
    source = open_source(name, options, layout)

    def iter_chunks(split: str) -> Iterator[Dataset]:
        return iter_checked_chunks(source.splits[split], layout, classes, options)

    def is_usable(split: str) -> bool:
        if split not in source.splits:
            return False
        return not needs_labels or any(has_labels(chunk.present_labels, classes) for chunk in iter_chunks(split))

    available = list(source.splits)
    split = _select_split(name, available, split, filter(is_usable, default_splits))
    notes = source.notes
    if len(available) > 1:
        notes += (f"using the {split} rows of {name}, which has {format_items(available)}",)
    row_count = 0
    for chunk in iter_chunks(split):
        row_count += chunk.rows
        yield dataclasses.replace(chunk, notes=notes + chunk.notes)
    if not row_count:
        raise InputError(f"{name} has no rows to score")
