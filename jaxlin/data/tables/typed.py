"""Conversion of Arrow tables and data frames, with their metadata: categories, pandas index, Hugging Face classes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jaxlin.data.dataset import Layout
from jaxlin.data.tables.table_chunk import TableChunk, make_unique_names
from jaxlin.errors import InputError
from jaxlin.options import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

FRAME_SOURCE = "the data frame"
STRING_CAST_PREDICATES = (pa.types.is_temporal, pa.types.is_large_string, pa.types.is_string_view, pa.types.is_null)


def _normalize_type(cells: pa.Array) -> pa.Array:
    """Converts `cells` to numbers, booleans, lists or strings. Dates become strings, as in a CSV file."""
    if isinstance(cells, pa.ExtensionArray):  # A tensor is stored as a list.
        return _normalize_type(cells.storage)
    if isinstance(cells, pa.DictionaryArray):
        values = _normalize_type(cells.dictionary)
        if pa.types.is_nested(values.type):  # Such as pandas intervals.
            values = pa.array(map(str, values.to_pylist()))
        return values.take(cells.indices)
    if pa.types.is_decimal(cells.type):
        return cells.cast(pa.float64())
    return cells.cast(pa.string()) if any(predicate(cells.type) for predicate in STRING_CAST_PREDICATES) else cells


def _convert_table(table: pa.Table, source: str, row_offset: int = 0) -> TableChunk:
    metadata = table.schema.metadata or {}
    pandas_metadata = json.loads(metadata.get(b"pandas", "{}"))
    huggingface_metadata = json.loads(metadata.get(b"huggingface", "{}"))
    features = huggingface_metadata.get("info", {}).get("features", {})
    class_names = {name: feature["names"] for name, feature in features.items() if "names" in feature}
    categorical_names = {
        *(
            column["field_name"]
            for column in pandas_metadata.get("columns", ())
            if column["pandas_type"] == "categorical"
        ),
        *(field.name for field in table.schema if pa.types.is_dictionary(field.type)),
        *class_names,
    }
    index_names = pandas_metadata.get("index_columns", ())
    original_names = dict(zip(make_unique_names(table.column_names), table.column_names, strict=True))
    columns = [pa.chunked_array(map(_normalize_type, column.chunks or [pa.array([])])) for column in table.columns]
    return TableChunk(
        pa.table(columns, list(original_names)),
        source,
        row_offset,
        categorical_columns=frozenset(name for name in original_names if original_names[name] in categorical_names),
        index_columns=frozenset(name for name in original_names if original_names[name] in index_names),
        class_names=class_names,
    )


def convert_tables(tables: Iterable[pa.Table], source: str, options: ReadOptions) -> Iterator[TableChunk]:
    """Yields consecutive tables of one file as chunks."""
    row_count = 0
    for table in tables:
        yield _convert_table(table, source, row_count)._replace(has_decimal_comma=options.decimal == "comma")
        row_count += len(table)


def convert_values(values: Sequence[object] | np.ndarray) -> pa.Array:
    """Returns Python values as a column. Mixed types are converted to strings, as in a CSV file."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def get_text_name(options: ReadOptions, layout: Layout | None) -> str:
    """Returns the name of the text column for a format that has no column names."""
    schema_name = layout.schema.single_text_column if layout and layout.schema else None
    return schema_name or next(iter(options.text), "text")


def create_text_chunk(
    texts: list[str], source: str, options: ReadOptions, layout: Layout | None, labels: pa.Array | None = None
) -> TableChunk:
    name = get_text_name(options, layout)
    table = pa.table({name: pa.array(texts, pa.string())})
    if labels is not None:
        table = table.append_column("label", labels)
    return TableChunk(table, source, text_columns=frozenset([name]))


def _convert_pandas_frame(frame: pd.DataFrame) -> pa.Table:
    frame = frame.set_axis(make_unique_names(map(str, frame.columns)), axis=1).reset_index(drop=True)
    object_names = frame.columns[frame.dtypes == np.dtype(object)]
    table = pa.table(frame.assign(**dict.fromkeys(object_names, False)))
    for name in object_names:
        cells = convert_values(frame[name].where(frame[name].notna(), None).tolist())
        table = table.set_column(frame.columns.get_loc(name), name, cells)
    return table


def convert_frame(frame: object) -> TableChunk:
    """Converts a pandas, Polars or Arrow table."""
    try:
        table = _convert_pandas_frame(frame) if hasattr(frame, "iloc") else pa.table(frame)
        return _convert_table(table, FRAME_SOURCE)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"the data frame has a column of an unknown type ({' '.join(map(str, error.args))})") from None
