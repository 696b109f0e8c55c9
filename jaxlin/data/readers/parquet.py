"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from jaxlin.data.dataset import Layout
from jaxlin.data.readers import tables
from jaxlin.data.tables import typed
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import wrap_read_errors
from jaxlin.options import ReadOptions

CHUNK_VALUES = 2**22
CHUNK_BYTES = 2**26


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _iter_tables(path: Path) -> Iterator[pa.Table]:
    from pyarrow import parquet  # Imported lazily, as other table formats do not need it.

    with wrap_read_errors(path, "Parquet"), path.open("rb") as file:
        source = parquet.ParquetFile(file, buffer_size=2**20)
        row_groups = list(map(source.metadata.row_group, range(source.num_row_groups)))
        value_count = sum(group.column(index).num_values for group in row_groups for index in range(group.num_columns))
        size_bytes = sum(group.total_byte_size for group in row_groups)
        chunk_count = max(value_count / CHUNK_VALUES, size_bytes / CHUNK_BYTES, 1)
        for batch in source.iter_batches(max(64, int(source.metadata.num_rows / chunk_count))):
            yield pa.Table.from_batches([batch]).replace_schema_metadata(source.metadata.metadata)


def read_table_chunks(path: Path, options: ReadOptions, layout: Layout | None) -> Iterator[TableChunk]:
    return typed.convert_tables(_iter_tables(path), str(path), options)


READER = tables.create_reader(matches_source, read_table_chunks)
