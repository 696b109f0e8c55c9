"""Selection of a table's label column, and detection of columns that leak the label by recoding it."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from jaxlin.data.labels import normalize_text
from jaxlin.data.tables import columns, numbers
from jaxlin.data.tables.table_chunk import TableChunk, factorize_column, is_text, normalize_column_name
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

LABEL_NAMES = ("label", "labels", "target", "class")
SAMPLE_ROW_COUNT = 128
# Rows, beyond one per class, that must match the labels. An independent binary column does so with probability 1/1024.
MIN_EXTRA_ROW_COUNT = 10


def is_label_name(name: str) -> bool:
    return normalize_column_name(name) in LABEL_NAMES


def _encode_cells(cells: pa.ChunkedArray) -> np.ndarray:
    """Returns a code for each cell: equal cells have equal codes, and missing cells have NaN."""
    if not is_text(cells):
        return cells.cast(pa.float64(), safe=False).to_numpy()
    texts, indices = factorize_column(cells)
    keys = texts if max(map(len, texts)) <= 2 else list(map(normalize_text, texts))
    codes = {key: np.nan if key.lower() in numbers.MISSING_MARKERS else code for code, key in enumerate(keys)}
    return np.array([codes[key] for key in keys], float)[indices]


def _count_paired_classes(values: np.ndarray, y: np.ndarray) -> int:
    """Returns the number of classes if they correspond one to one with the distinct `values`, and otherwise 0."""
    labels = np.unique(y, return_inverse=True)[1]
    value_by_class = np.full(labels.max(initial=0) + 1, np.nan)
    value_by_class[labels] = values
    if not np.array_equal(value_by_class[labels], values):
        return 0
    class_values = value_by_class[~np.isnan(value_by_class)]
    return len(class_values) if len(np.unique(class_values)) == len(class_values) else 0


def is_recoding(cells: pa.ChunkedArray, y: np.ndarray, min_extra_row_count: int = MIN_EXTRA_ROW_COUNT) -> bool:
    """Returns whether a column's values correspond one to one with the labels `y`.

    Missing cells either correspond to one class or, if most cells are present, are ignored.
    """
    if not (is_text(cells) or columns.is_numeric(cells.type)):
        return False
    sample = _encode_cells(cells[:SAMPLE_ROW_COUNT])
    is_present = ~np.isnan(sample)
    if is_present.any() and not _count_paired_classes(sample[is_present], y[:SAMPLE_ROW_COUNT][is_present]):
        return False
    values = _encode_cells(cells)
    is_present = ~np.isnan(values)
    for row_mask in (np.ones(len(values), bool), is_present):
        class_count = _count_paired_classes(np.where(is_present, values, np.inf)[row_mask], y[row_mask])
        if class_count > 1 and row_mask.sum() >= max(class_count + min_extra_row_count, len(row_mask) / 2):
            return True
    return False


def find_recodings(chunk: TableChunk, names: list[str], label: str, y: np.ndarray) -> list[str]:
    """Returns those of the columns `names` that only recode the labels `y`, which are in the column `label`."""
    label_words = {*LABEL_NAMES, *normalize_column_name(label).split()}

    def get_min_extra_row_count(name: str) -> int:
        return 1 if label_words.intersection(normalize_column_name(name).split()) else MIN_EXTRA_ROW_COUNT

    return [name for name in names if is_recoding(chunk.table[name], y, get_min_extra_row_count(name))]


def _find_named_labels(chunk: TableChunk, names: list[str]) -> list[str]:
    """Returns the columns that are both named and declared as labels or, if none is, those that are either."""
    named = sorted(filter(is_label_name, names), key=lambda name: LABEL_NAMES.index(normalize_column_name(name)))
    declared = [name for name in names if name in chunk.class_names]
    return [name for name in named if name in declared] or named + declared


def _select_named_label(chunk: TableChunk, names: list[str]) -> str:
    """Returns the first of the columns that are named or declared as the label, if the others only recode it."""
    scalar_names = [name for name in names if not pa.types.is_nested(chunk.table[name].type)]
    label, *other_names = scalar_names or names[:1]
    if other_names:
        labels = factorize_column(chunk.table[label])[1]
        if not all(is_recoding(chunk.table[name], labels, 0) for name in other_names):
            raise InputError(
                f"{chunk.source}: each of {format_items(scalar_names)} could be the label; name one with --label"
            )
    return label


def find_scoring_label(chunk: TableChunk, feature_names: Collection[str], options: ReadOptions) -> str | None:
    """Returns the label column of rows to score when the schema does not identify it, or None if it is ambiguous."""
    if options.label is not None:
        return chunk.require_column(options.label, "label")
    names = [name for name in chunk.data_columns if name not in feature_names]
    preferred = _find_named_labels(chunk, [name for name in names if not pa.types.is_nested(chunk.table[name].type)])
    return preferred[0] if len(preferred) == 1 else None


def select_label(
    chunk: TableChunk, candidates: list[str], options: ReadOptions, text_names: Collection[str] = ()
) -> str:
    """Returns the label column: that of --label, else one that is named or declared as the label, else the last.

    Args:
      chunk: The table.
      candidates: The columns that may be the label or a feature.
      options: The reading flags.
      text_names: The candidates that contain free text.
    """
    if options.label is not None:
        return chunk.require_column(options.label, "label")
    eligible = [name for name in candidates if name not in text_names]
    scalar_names = [name for name in eligible if not pa.types.is_nested(chunk.table[name].type)]
    if len(candidates) < 2 or not scalar_names:
        raise InputError(f"{chunk.source} needs a label and a feature, but its columns are {format_items(candidates)}")
    if preferred := _find_named_labels(chunk, eligible):
        return _select_named_label(chunk, preferred)
    if len(scalar_names) == 2 and columns.is_free_text(chunk.table[scalar_names[1]]):
        return scalar_names[0]
    return scalar_names[-1]
