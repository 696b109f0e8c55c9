"""Conversion of a table to a training Dataset: label selection, and type inference for the feature columns."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from jaxlin.data.dataset import Dataset, format_omission, validate_row_values
from jaxlin.data.labels import LabelStrictness, find_classes, to_sortable_array
from jaxlin.data.preprocessing import tfidf
from jaxlin.data.schema import Column, Schema
from jaxlin.data.tables import assembly, columns, label_column, numbers, split_column, targets
from jaxlin.data.tables.columns import EncodedColumn
from jaxlin.data.tables.table_chunk import TableChunk, factorize_column, is_text
from jaxlin.errors import InputError, format_items
from jaxlin.host import get_host_memory_budget, get_thread_pool
from jaxlin.options import ReadOptions

RECODING_REASON = "it only recodes the label (see --keep_columns)"
TOTAL_ROW_NAME = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
LABEL_LIKE_NAME = re.compile(r"y|.*(label|class|target).*", re.IGNORECASE)


class Targets(NamedTuple):
    chunk: TableChunk  # The rows that have a label.
    label: str  # The label column's name, or "" if there is none.
    y: np.ndarray | None
    groups: np.ndarray | None
    feature_names: list[str]  # The remaining columns.


def _drop_total_row(chunk: TableChunk) -> TableChunk:
    """Drops the final row of totals that many spreadsheets have."""
    cells = chunk.table.column(0)
    if not is_text(cells) or not TOTAL_ROW_NAME.fullmatch(str(cells[-1])):
        return chunk
    if pc.sum(pc.equal(cells, cells[-1])).as_py() > 1:
        return chunk
    return chunk.select_rows(slice(len(cells) - 1)).add_note(format_omission("the last row", "it is a total"))


def _select_labeled_rows(chunk: TableChunk, name: str, is_inferred: bool) -> tuple[TableChunk, np.ndarray]:
    """Returns the rows that have a label in column `name`, and their labels. `is_inferred` is False with --label."""
    y, is_present, respelled_count = targets.read_labels(chunk, name)
    is_uncertain = is_inferred and not LABEL_LIKE_NAME.fullmatch(name)
    strictness = LabelStrictness.STRICT if is_uncertain else LabelStrictness.DEFAULT
    try:
        classes = find_classes(y[is_present], strictness).tolist()
    except InputError as error:
        raise InputError(f"{chunk.source}, label column {name!r}: {error}. Name the label with --label") from None
    label_note = f"the label is {name!r}, with {len(classes)} classes: {format_items(classes)}"
    chunk = chunk._replace(notes=(label_note, *chunk.notes))
    if respelled_count:
        chunk = chunk.add_note(
            f"{respelled_count} labels differ from their class only in case or spacing, and take its spelling"
        )
    if is_present.all():
        return chunk, y
    omission = format_omission(f"{np.sum(~is_present)} rows", "they have no label")
    return chunk.select_rows(is_present).add_note(omission), y[is_present]


def _describe_encoding(encoded_columns: list[EncodedColumn]) -> list[str]:
    notes = []
    if categorical_names := [column.name for column, _ in encoded_columns if column.categories]:
        notes.append(f"one-hot encoded {format_items(categorical_names)}")
    for column, _ in encoded_columns:
        if column.words:
            notes.append(f"read {column.name!r} as free text, with {column.width:,} words and word pairs")
    imputed_names = [column.name for column, values in encoded_columns if column.is_numeric and np.isnan(values.max())]
    if imputed_names:
        notes.append(f"missing cells take the training mean in {format_items(imputed_names)}")
    return notes


def _encode_features(
    chunk: TableChunk, names: list[str], required_names: set[str], text_names: set[str], budget: float
) -> tuple[list[EncodedColumn], list[str]]:
    """Infers the types of the feature columns, and encodes them.

    Args:
      chunk: The training rows.
      names: The candidate columns.
      required_names: The columns that the heuristics must not omit.
      text_names: The columns of free text. If no column is usable, free text is detected instead.
      budget: Memory budget, in bytes.

    Returns:
      The usable columns, and notes on omissions and encodings.
    """

    def encode_feature(name: str) -> EncodedColumn | str:
        if name in text_names:
            vocabulary, x = tfidf.fit_texts(name, columns.get_texts(chunk, name), budget)
            return Column(name, words=vocabulary, sparse=True), x
        if name in chunk.index_columns - required_names:
            return "it is the index"
        return columns.infer_column(chunk, name, is_required=name in required_names)

    is_parallel = len(chunk.table) > 5000
    results = dict(zip(names, (get_thread_pool().map if is_parallel else map)(encode_feature, names), strict=True))
    encoded_columns = [result for result in results.values() if not isinstance(result, str)]
    reasons = dict.fromkeys(result for result in results.values() if isinstance(result, str))
    omissions = [
        format_omission(format_items(name for name in names if results[name] == reason), reason) for reason in reasons
    ]
    if encoded_columns:
        return encoded_columns, omissions + _describe_encoding(encoded_columns)
    if detected_names := {name for name in set(names) - chunk.index_columns if columns.is_free_text(chunk.table[name])}:
        return _encode_features(chunk, names, required_names, detected_names, budget)
    causes = [note for note in chunk.notes if RECODING_REASON in note] + omissions
    raise InputError(f"{chunk.source} has no column to learn from: {'; '.join(causes) or 'all are ignored'}")


def _find_flagged_columns(chunk: TableChunk, options: ReadOptions, flag: str) -> set[str]:
    return {chunk.require_column(name, flag) for name in getattr(options, flag)}


def _find_group_column(chunk: TableChunk, options: ReadOptions) -> str | None:
    """Returns the column that --groups names, or None if it names a file or is not given."""
    if not options.groups or re.search(r"\.(npy|txt|csv)$", options.groups):
        return None
    return chunk.require_column(options.groups, "groups")


def _require_single_role(text_names: Collection[str], other_names: Collection[str | None]) -> None:
    if conflicts := sorted(name for name in text_names if name in other_names):
        raise InputError(f"--text names {format_items(conflicts)}, which has another role as well")


def read_targets(
    chunk: TableChunk, options: ReadOptions, input_names: Collection[str], has_label: bool = True
) -> Targets:
    """Reads the labels and the groups.

    Args:
      chunk: The whole table.
      options: The reading flags.
      input_names: The columns of texts or images, which cannot be the label.
      has_label: False if the caller supplies the labels.
    """
    group_column = _find_group_column(chunk, options)
    excluded = {*_find_flagged_columns(chunk, options, "ignore_columns"), group_column, chunk.split_column}
    names = [name for name in chunk.column_names if name not in excluded]
    label = ""
    y = None
    if has_label and not options.labels:
        candidates = [name for name in names if name not in chunk.index_columns]
        label = label_column.select_label(chunk, candidates, options, input_names)
        chunk, y = _select_labeled_rows(chunk, label, is_inferred=options.label is None)
    _require_single_role(input_names, {label, *excluded})
    groups = targets.read_groups(chunk, group_column) if group_column else None
    return Targets(chunk, label, y, groups, [name for name in names if name != label])


def _exclude_split_column(chunk: TableChunk, options: ReadOptions) -> TableChunk:
    """Excludes a split column by which no rows were selected, or raises an InputError if it names several splits.

    This applies to a table with separate labels, which cannot be split together with its rows.
    """
    name = None if chunk.split_column else split_column.find_candidate(chunk, options, None)
    if not name or not (splits := split_column.parse_values(name, factorize_column(chunk.table[name])[0])):
        return chunk
    if len(set(splits.values())) > 1:
        raise InputError(
            f"column {name!r} of {chunk.source} marks rows of several splits, {format_items(splits)}. "
            "Select the training rows, or give the table with its label column to load_data"
        )
    return chunk._replace(split_column=name).add_note(format_omission(repr(name), "it names the split"))


def read_dataset(chunks: Iterable[TableChunk], options: ReadOptions, y: object = None) -> Dataset:
    """Reads a table as training rows, and infers its schema.

    Args:
      chunks: Consecutive chunks of the table.
      options: The reading flags.
      y: The labels, shape [rows], if the table is a caller's data frame of features.
    """
    budget = get_host_memory_budget(options.memory_gb)
    chunk = assembly.concatenate_table_chunks(chunks, budget)
    if y is None:
        chunk = _drop_total_row(chunk)
    chunk = _exclude_split_column(chunk, options)

    required_names = _find_flagged_columns(chunk, options, "keep_columns")
    categorical_names = _find_flagged_columns(chunk, options, "categories")
    text_names = _find_flagged_columns(chunk, options, "text") | chunk.text_columns
    _require_single_role(text_names, categorical_names)
    ignored_names = _find_flagged_columns(chunk, options, "ignore_columns")
    unparsed_names = {*categorical_names, *text_names, *ignored_names, _find_group_column(chunk, options)}
    chunk = chunk._replace(categorical_columns=chunk.categorical_columns | categorical_names)
    chunk = numbers.parse_list_columns(chunk, [name for name in chunk.column_names if name not in unparsed_names])

    chunk, label, labels, groups, names = read_targets(chunk, options, text_names, has_label=y is None)
    if y is not None:
        labels = to_sortable_array(validate_row_values(y, len(chunk.table), "labels"))
    recodings = []
    if labels is not None:
        unflagged_names = [name for name in names if name not in required_names | categorical_names | text_names]
        recodings = label_column.find_recodings(chunk, unflagged_names, label, labels)
    if recodings:
        chunk = chunk.add_note(format_omission(format_items(recodings), RECODING_REASON))

    if y is not None:  # The caller has already selected the numeric columns.
        required_names |= {name for name in chunk.column_names if not is_text(chunk.table[name])}
    feature_names = [name for name in names if name not in recodings]
    encoded_columns, notes = _encode_features(chunk, feature_names, required_names, text_names, budget)
    feature_columns = tuple(column for column, _ in encoded_columns)
    schema = Schema(feature_columns, label, tuple(chunk.column_names), bool(chunk.has_decimal_comma))
    cells = {column.name: columns.get_texts(chunk, column.name) for column in schema.columns if column.words}
    all_notes = (*chunk.notes, *notes)
    del chunk  # Free the table before the feature matrix is allocated.
    x = assembly.build_feature_matrix(encoded_columns, budget)
    return Dataset(x, labels, schema=schema, groups=groups, notes=all_notes, cells=cells, is_mostly_zeros=schema.sparse)
