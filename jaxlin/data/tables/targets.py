"""Parsing of a table's label and group columns. Labels keep their original text, and missing labels are masked."""

import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlin.data.labels import BOOLEANS, merge_spellings, to_sortable_array
from jaxlin.data.tables import numbers
from jaxlin.data.tables.table_chunk import TableChunk, factorize_column, is_text
from jaxlin.errors import InputError


def _is_na_class(texts: list[str], counts: np.ndarray, other_columns: pa.Table) -> bool:
    """Returns whether the label "NA" is a class, and not a missing value.

    It is a class among abbreviations such as EU and AS. Otherwise it is missing if it is rare, or if it also occurs in
    `other_columns`.
    """
    class_indices = [index for index, text in enumerate(texts) if text.lower() not in numbers.MISSING_MARKERS]
    if len(class_indices) < 2 or any(re.fullmatch(r"[A-Z]{2,4}|None", texts[index]) for index in class_indices):
        return True
    is_marker = any(pc.any(pc.equal(column, "NA")).as_py() for column in other_columns.columns if is_text(column))
    return not is_marker and counts[texts.index("NA")] >= counts[class_indices].min() / 2


def _to_string_array(texts: list[str]) -> np.ndarray:
    return to_sortable_array(np.array(texts, object))


def _convert_numeric_labels(texts: list[str], values: np.ndarray, decimal_separator: str) -> np.ndarray:
    """Returns numbers, or strings if conversion would merge two labels or alter one such as 007, +1 or 5%."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in texts):
        return np.array(list(map(int, texts)))
    may_collide = len(set(texts)) > len(np.unique(values)) or np.abs(values).max() >= 2**53
    plain_number = rf"-?(0|[1-9]\d*)?([{decimal_separator}]\d*)?([eE][-+]?\d+)?"
    are_plain_numbers = all(re.fullmatch(plain_number, text) for text in texts)
    return values if are_plain_numbers and not may_collide else _to_string_array(texts)


def _parse_scoring_labels(chunk: TableChunk, texts: list[str], classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct `texts` as strings to match against `classes`, and a mask of those that are not missing."""
    class_texts = set(classes.astype(str).tolist())
    has_string_classes = classes.dtype.kind == "U"
    missing_markers = numbers.MISSING_MARKERS if has_string_classes else numbers.NUMERIC_MISSING_MARKERS
    is_present = np.array([text in class_texts or text.lower() not in missing_markers for text in texts])
    if chunk.has_decimal_comma and not has_string_classes:
        texts = [text.replace(",", ".") for text in texts]
    return _to_string_array(texts), is_present


def _parse_training_labels(
    chunk: TableChunk, name: str, texts: list[str], indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the label for each of the distinct `texts`, and a mask of those that are not missing."""
    if numbers.are_booleans(texts):
        booleans = [BOOLEANS.get(text.lower()) for text in texts]
        return np.array(booleans, bool), np.array([boolean is not None for boolean in booleans])
    counts = np.bincount(indices)
    distinct_chunk = chunk._replace(table=pa.table({name: texts}), has_decimal_comma=bool(chunk.has_decimal_comma))
    values, is_word = numbers.parse_column(distinct_chunk, name)
    is_number = np.isfinite(values)
    if is_number.any() and not is_word.any():
        decimal_separator = "," if chunk.has_decimal_comma else "."
        number_texts = list(itertools.compress(texts, is_number))
        labels = _convert_numeric_labels(number_texts, values[is_number], decimal_separator)
        return labels[np.cumsum(is_number) - 1], is_number
    if is_number.sum() > 1 and counts[is_word].max() == 1 and counts[is_number].sum() > 10 * is_word.sum():
        raise chunk.create_cell_error(name, is_word[indices], "is a word among labels that are numbers")
    is_present = np.array([text.lower() not in numbers.MISSING_MARKERS for text in texts])
    labels = np.array(texts, object)
    if "NA" in texts and _is_na_class(texts, counts, chunk.table.drop_columns(name)):
        is_present |= labels == "NA"
    labels[is_present] = merge_spellings(labels[is_present].tolist(), counts[is_present])
    return to_sortable_array(labels), is_present


def read_labels(chunk: TableChunk, name: str, classes: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, int]:
    """Reads a label column.

    Args:
      chunk: The rows.
      name: The column's name.
      classes: The model's classes, or None for training.

    Returns:
      The labels, shape [rows]; a mask of the rows that have a label, shape [rows]; and the number of labels whose
      spelling was changed to that of their class.
    """
    column = chunk.table[name]
    if pa.types.is_nested(column.type):
        raise InputError(f"{chunk.source}: the label column {name!r} holds lists; name another with --label")
    if is_text(column):
        texts, indices = factorize_column(column)
        if classes is None:
            labels, is_present = _parse_training_labels(chunk, name, texts, indices)
        else:
            labels, is_present = _parse_scoring_labels(chunk, texts, classes)
        is_respelled = is_present & (labels != np.array(texts, object))
        respelled_count = int(np.bincount(indices) @ is_respelled) if labels.dtype.kind in "OU" else 0
        return labels[indices], is_present[indices], respelled_count
    is_present = ~column.is_null(nan_is_null=True).to_numpy()
    present_labels = column.filter(is_present).to_numpy()
    labels = np.zeros(len(column), present_labels.dtype)
    labels[is_present] = present_labels
    if class_names := chunk.class_names.get(name):
        is_present &= labels >= 0  # Hugging Face encodes a missing label as -1.
        if (labels < len(class_names)).all() and (classes is None or classes.dtype.kind == "U"):
            labels = np.array(class_names)[np.maximum(labels, 0)]
    return labels, is_present, 0


def parse_label_lines(lines: list[str], source: str) -> np.ndarray:
    """Parses the lines of a file of labels or groups. A missing value raises an InputError."""
    table = pa.table({"label": pa.array(lines, pa.string())})
    chunk = TableChunk(table, source, line_numbers=np.arange(len(lines)) + 1)
    labels, is_present, _ = read_labels(chunk, "label")
    if not is_present.all():
        raise chunk.create_cell_error("label", ~is_present, "is a missing value")
    return labels


def read_groups(chunk: TableChunk, name: str) -> np.ndarray:
    texts, indices = factorize_column(chunk.table[name])
    return _to_string_array(texts)[indices]
