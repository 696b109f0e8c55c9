"""Encoding of a table for an existing model, whose schema determines the type of each column."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from jaxlin.data.dataset import Dataset, Layout
from jaxlin.data.schema import Column, Schema
from jaxlin.data.tables import assembly, columns, label_column, numbers, targets
from jaxlin.data.tables.table_chunk import DEFAULT_COLUMN_NAME, TableChunk, find_column, normalize_column_name
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

# In the feature matrix of one chunk. One-hot encoding can produce far more values than the file has cells.
MAX_CHUNK_VALUES = 2**23


def _create_numeric_schema(chunk: TableChunk, feature_count: int, options: ReadOptions) -> Schema:
    """Returns a schema for a model that was trained on arrays: the table's columns in order, and an optional label."""
    ignored = {chunk.require_column(name, "ignore_columns") for name in options.ignore_columns}
    names = [name for name in chunk.data_columns if name not in ignored]
    lengths = {name: columns.get_list_length(chunk.table[name]) or 1 for name in names}
    has_label = options.label or sum(lengths.values()) > feature_count
    label = label_column.select_label(chunk, list(lengths), options) if has_label else ""
    feature_columns = tuple(Column(name, length=length) for name, length in lengths.items() if name != label)
    return Schema(feature_columns, label, tuple(chunk.column_names))


def _match_columns_by_name(chunk: TableChunk, schema: Schema) -> list[str]:
    """Returns each column's name in `schema`, or its current name if it has no match."""
    names = chunk.column_names
    schema_names = set(schema.header)
    unmatched = {normalize_column_name(name): name for name in schema_names - set(names)}
    new_names = [name if name in schema_names else unmatched.pop(normalize_column_name(name), name) for name in names]
    if missing := sorted({column.name for column in schema.columns} - set(new_names)):
        raise InputError(f"{chunk.source} lacks columns that the model needs: {format_items(missing)}")
    return new_names


def _match_columns_by_index(chunk: TableChunk, schema: Schema) -> list[str]:
    """Returns the list of names that has the table's width: all, all except the label, or only the features."""
    column_count = len(chunk.column_names)
    candidates = [
        list(schema.header),
        [name for name in schema.header if name != schema.label],
        [column.name for column in schema.columns],
    ]
    if new_names := next((names for names in candidates if len(names) == column_count), []):
        return new_names
    raise InputError(
        f"wrong width: {chunk.source} has {column_count} columns, and with no header to match by, it needs "
        f"the training file's {len(schema.header)}, with or without the label"
    )


def _rename_columns(chunk: TableChunk, schema: Schema, options: ReadOptions) -> TableChunk:
    """Renames the columns that match those of the training file to their names in `schema`."""
    names = chunk.column_names
    if chunk.text_columns or (chunk.has_header and not all(map(DEFAULT_COLUMN_NAME.fullmatch, schema.header))):
        new_names = _match_columns_by_name(chunk, schema)
    else:
        new_names = _match_columns_by_index(chunk, schema)
    has_schema_label = options.label is None and schema.label in new_names
    matched_names = [name for name, new_name in zip(names, new_names, strict=True) if new_name in schema.header]
    if not has_schema_label and (label := label_column.find_scoring_label(chunk, matched_names, options)):
        new_names = [f"{name} " if name == schema.label else name for name in new_names]  # Avoid a name collision.
        new_names[names.index(label)] = schema.label
    class_names = {
        new_name: chunk.class_names[name]
        for name, new_name in zip(names, new_names, strict=True)
        if name in chunk.class_names
    }
    return chunk._replace(table=chunk.table.rename_columns(new_names), class_names=class_names)


def _encode_chunk(chunk: TableChunk, schema: Schema, classes: np.ndarray | None, options: ReadOptions) -> Dataset:
    encoded_columns = []
    notes = chunk.notes
    for column in schema.columns:
        values, unknown = columns.encode_column(chunk, column)
        encoded_columns.append((column, values))
        if unknown:
            notes += (f"in {column.name!r}, values that training never saw count as missing: {format_items(unknown)}",)
    x = assembly.build_feature_matrix(encoded_columns, np.inf)
    has_labels = classes is not None and schema.label in chunk.column_names
    y, label_mask, _ = targets.read_labels(chunk, schema.label, classes) if has_labels else (None, None, 0)
    cells = {
        column.name: chunk.table[column.name].cast(pa.string()) for column in schema.columns if not column.is_numeric
    }
    group_column = find_column(chunk.column_names, options.groups) if options.groups else None
    groups = targets.read_groups(chunk, group_column) if group_column else None
    return Dataset(x, y, schema=schema, label_mask=label_mask, notes=notes, cells=cells, groups=groups)


def iter_datasets(
    chunks: Iterable[TableChunk], layout: Layout, options: ReadOptions, classes: np.ndarray | None
) -> Iterator[Dataset]:
    """Yields all rows of a table, encoded for a model. `label_mask` marks the rows that have a label.

    Args:
      chunks: Consecutive chunks of the table.
      layout: The model's layout.
      options: The reading flags.
      classes: The model's classes, or None to read no labels.
    """
    for chunk in chunks:
        if not len(chunk.table):
            continue
        if schema := layout.schema:
            chunk = assembly.drop_padding_columns(chunk, len(schema.header))
            chunk = _rename_columns(chunk, schema, options)
            chunk = numbers.parse_list_columns(chunk, [column.name for column in schema.columns if column.is_numeric])
        else:
            list_candidates = chunk.column_names[: layout.features + 1]
            chunk = assembly.drop_padding_columns(chunk, layout.features)
            chunk = numbers.parse_list_columns(chunk, list_candidates)
            schema = _create_numeric_schema(chunk, layout.features, options)
        max_row_count = len(chunk.table) if schema.sparse else max(1000, MAX_CHUNK_VALUES // layout.features)
        for start in range(0, len(chunk.table), max_row_count):
            yield _encode_chunk(chunk.select_rows(slice(start, start + max_row_count)), schema, classes, options)
