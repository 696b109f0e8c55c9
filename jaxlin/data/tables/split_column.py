"""Detection of the column that assigns each row to the train, validation or test split."""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlin.data.dataset import Layout
from jaxlin.data.split_names import find_splits, is_split_name, parse_split
from jaxlin.data.tables.label_column import is_label_name
from jaxlin.data.tables.table_chunk import TableChunk, factorize_column, find_column, is_text, normalize_column_name
from jaxlin.options import ReadOptions

COLUMN_NAME = "split"
# A column with more distinct values, or with longer ones, is not a split column.
MAX_VALUE_COUNT = 20
MAX_VALUE_LENGTH = 100
SAMPLE_ROW_COUNT = 200


def parse_values(name: str, values: Collection[str]) -> dict[str, str | None]:
    """Returns the split that each distinct value of column `name` denotes, or {} if it is not a split column.

    In a column named `split`, one split name suffices. Any other column needs the exact names of two splits, or of one
    if all its values denote splits. So `train` with `bus`, and `blood test`, remain categories.
    """
    if len(values) > MAX_VALUE_COUNT:
        return {}
    if normalize_column_name(name) == COLUMN_NAME:
        is_split_column = any(map(find_splits, values))
    else:
        split_count = len({parse_split(value) for value in values if is_split_name(value)})
        is_split_column = split_count > 1 or (split_count == 1 and all(map(find_splits, filter(None, values))))
    return {value: parse_split(value) for value in values} if is_split_column else {}


def _get_reserved_columns(chunk: TableChunk, options: ReadOptions, layout: Layout | None) -> set[str]:
    """Returns the normalized names of the columns to which a flag or the model assigns another role."""
    flagged = (options.label, options.groups, *options.ignore_columns, *options.keep_columns)
    names = [find_column(chunk.column_names, name) for name in (*flagged, *options.categories, *options.text) if name]
    if layout and layout.schema:
        names += [layout.schema.label, *(column.name for column in layout.schema.columns)]
    return {normalize_column_name(name) for name in (*names, *chunk.text_columns) if name}


def _has_split_values(name: str, cells: pa.ChunkedArray) -> bool:
    sample = cells[:SAMPLE_ROW_COUNT].unique()  # This excludes most columns without hashing all their cells.
    if len(sample) > MAX_VALUE_COUNT or (pc.max(pc.binary_length(sample)).as_py() or 0) > MAX_VALUE_LENGTH:
        return False
    values = cells.unique()
    if len(values) > MAX_VALUE_COUNT:
        return False
    texts, _ = factorize_column(pa.chunked_array([values]))
    return bool(parse_values(name, texts))


def find_candidate(chunk: TableChunk, options: ReadOptions, layout: Layout | None) -> str | None:
    """Returns the column that may be the split column, based on a table's first chunk."""
    text_names = [name for name in chunk.column_names if is_text(chunk.table[name]) and not is_label_name(name)]
    reserved_names = _get_reserved_columns(chunk, options, layout)
    for name in sorted(text_names, key=lambda name: normalize_column_name(name) != COLUMN_NAME):
        normalized_name = normalize_column_name(name)
        if normalized_name in reserved_names:
            continue
        if normalized_name == COLUMN_NAME or _has_split_values(name, chunk.table[name]):
            return name
    return None


def collect_values(chunks: Iterable[TableChunk], name: str) -> list[str]:
    """Returns the distinct values of a column. Reading stops once their count exceeds MAX_VALUE_COUNT."""
    values: set[str] = set()
    for chunk in chunks:
        values.update(factorize_column(chunk.table[chunk.require_column(name, "data")])[0])
        if len(values) > MAX_VALUE_COUNT:
            break
    return sorted(values)


def select_rows(chunk: TableChunk, name: str, values: list[str]) -> TableChunk:
    """Returns the rows whose cell in the split column `name` is one of `values`."""
    texts, indices = factorize_column(chunk.table[name])
    return chunk.select_rows(np.isin(texts, values)[indices])._replace(split_column=name)
