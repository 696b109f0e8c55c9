"""Concatenation of table chunks, and of encoded columns into a feature matrix, within the memory budget."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from jaxlin.array_types import SparseMatrix
from jaxlin.data.scaling import get_compute_dtype
from jaxlin.data.schema import Column
from jaxlin.data.sparse import to_canonical_csr
from jaxlin.data.tables.columns import ColumnValues, EncodedColumn
from jaxlin.data.tables.table_chunk import DEFAULT_COLUMN_NAME, TableChunk, mark_blank_cells
from jaxlin.errors import InputError, format_items, wrap_read_errors
from jaxlin.host import get_thread_pool, require_memory


def drop_padding_columns(chunk: TableChunk, min_column_count: int = 1) -> TableChunk:
    """Drops the empty, unnamed columns that result from trailing separators."""
    names = chunk.column_names
    while (
        len(names) > min_column_count
        and DEFAULT_COLUMN_NAME.fullmatch(names[-1])
        and mark_blank_cells(chunk.table[names[-1]]).all()
    ):
        names.pop()
    return chunk._replace(table=chunk.table.select(range(len(names))))


def _cast_to_text(table: pa.Table, names: set[str]) -> pa.Table:
    fields = (field.with_type(pa.string()) if field.name in names else field for field in table.schema)
    return table.cast(pa.schema(fields))


def concatenate_tables(tables: list[pa.Table], source: str) -> pa.Table:
    """Concatenates rows. A column that is text in any of `tables` is cast to text in all."""
    with wrap_read_errors(source, "one table"):
        if any(table.schema != tables[0].schema for table in tables):
            text_names = {field.name for table in tables for field in table.schema if field.type == pa.string()}
            tables = [_cast_to_text(table, text_names) for table in tables]
        return pa.concat_tables(tables, promote_options="permissive")


def concatenate_table_chunks(chunks: Iterable[TableChunk], budget: float) -> TableChunk:
    """Returns all `chunks` as one, or raises an InputError as soon as their size exceeds `budget` bytes."""
    loaded = []
    size_bytes = 0
    for chunk in chunks:
        loaded.append(chunk)
        size_bytes += chunk.table.get_total_buffer_size() + 16 * len(chunk.table)
        require_memory(f"the start of {chunk.source} (a .npy file would stream)", size_bytes, budget)
        if mismatched := set(chunk.column_names) ^ set(loaded[0].column_names):
            raise InputError(f"only some parts of {chunk.source} have the columns {format_items(sorted(mismatched))}")
    if not sum(len(chunk.table) for chunk in loaded):
        raise InputError("the table is empty: it has no rows of data")
    table = concatenate_tables([chunk.table for chunk in loaded], loaded[0].source)
    chunk_line_numbers = [chunk.line_numbers for chunk in loaded if chunk.line_numbers is not None]
    line_numbers = np.concatenate(chunk_line_numbers) if len(chunk_line_numbers) == len(loaded) else None
    notes = tuple(dict.fromkeys(note for chunk in loaded for note in chunk.notes))
    return drop_padding_columns(loaded[0]._replace(table=table, line_numbers=line_numbers, notes=notes))


def _build_dense_features(column: Column, values: np.ndarray) -> np.ndarray:
    """Returns shape [rows, column.width]. The one-hot features of an unknown category are NaN."""
    if column.categories is None:
        return values.reshape(len(values), -1)
    one_hot = values[:, None] == np.arange(len(column.categories))
    return np.where(values[:, None] < 0, np.float16(np.nan), one_hot) if values.min() < 0 else one_hot


def _build_sparse_features(column: Column, values: ColumnValues) -> SparseMatrix:
    """Returns shape [rows, column.width]. The one-hot features of an unknown category are zero."""
    from scipy import sparse

    if column.categories is not None:
        known_rows = np.flatnonzero(values >= 0)
        ones = np.ones(len(known_rows), np.float32)
        return sparse.csr_array((ones, (known_rows, values[known_rows])), (len(values), column.width))
    if column.words:
        return values
    return sparse.csr_array(_build_dense_features(column, values).astype(get_compute_dtype(values.dtype)))


def build_feature_matrix(columns: list[EncodedColumn], budget: float) -> np.ndarray | SparseMatrix:
    """Concatenates the features of `columns` horizontally.

    Args:
      columns: Each column with its encoded values.
      budget: Memory budget for a dense result, in bytes.

    Returns:
      Shape [rows, features], in the narrowest dtype that represents all columns. It is sparse if any column is.
    """
    if any(column.sparse for column, _ in columns):
        from scipy import sparse

        blocks = (_build_sparse_features(column, values) for column, values in columns)
        return to_canonical_csr(sparse.hstack(list(blocks), "csr"))
    first_column, first_values = columns[0]
    if len(columns) == 1 and first_column.categories is None:
        return _build_dense_features(first_column, first_values)
    row_count = len(first_values)
    width = sum(column.width for column, _ in columns)
    dtype = np.result_type(*{values.dtype if column.categories is None else np.float16 for column, values in columns})
    require_memory(f"{row_count:,} x {width:,} features", row_count * width * dtype.itemsize, budget)
    x = np.empty((row_count, width), dtype)
    block_row_count = max(2048, 2**16 // width)  # A block stays in the CPU cache while its columns are written.

    def fill_block(start: int) -> None:
        rows = slice(start, start + block_row_count)
        np.concatenate([_build_dense_features(column, values[rows]) for column, values in columns], axis=1, out=x[rows])

    list(get_thread_pool().map(fill_block, range(0, row_count, block_row_count)))
    return x
