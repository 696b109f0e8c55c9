"""JSON Lines: one object per line, whose keys are the columns."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from jaxlin.data import text
from jaxlin.data.dataset import Layout
from jaxlin.data.readers import tables
from jaxlin.data.tables import assembly, typed
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError, format_items
from jaxlin.host import WORKER_COUNT, get_host_memory_budget, map_with_prefetch, require_memory
from jaxlin.options import ReadOptions


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    return text.get_format_suffix(path) in (".jsonl", ".ndjson")


def _parse_records(block: str, path: Path) -> list[dict[str, object]]:
    records = []
    for line in filter(str.strip, block.split("\n")):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} must have an object on each line, not {format_items([line])} ({error})") from None
        if not isinstance(record, dict):
            raise InputError(f"{path} must have an object on each line, not {format_items([line])}")
        records.append(record)
    return records


def _parse_block(block: str, path: Path) -> pa.Table:
    """Parses with Arrow, which is faster, or else with `json`: Arrow rejects mixed types and alters date strings."""
    content = block.encode()
    with contextlib.suppress(pa.ArrowInvalid):
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content))
        table = pyarrow.json.read_json(pa.py_buffer(content), read_options)
        if not any(pa.types.is_timestamp(field.type) for field in table.schema):
            return table
    records = _parse_records(block, path)
    keys = dict.fromkeys(key for record in records for key in record)
    return pa.table({key: typed.convert_values([record.get(key) for record in records]) for key in keys})


def _extend_key_order(order: list[str], table: pa.Table, block: str, path: Path) -> list[str]:
    """Adds the table's new keys to `order`, each after the key that precedes it in the first record that has it."""
    new_keys = set(table.column_names) - set(order)
    if not new_keys:
        return order
    lines = list(filter(str.strip, block.split("\n")))
    first_rows = {max(0, pc.index(table[key].is_valid(), True).as_py()) for key in new_keys}
    records = _parse_records("\n".join(lines[row] for row in sorted(first_rows) if row < len(lines)), path)
    order = list(order)
    for keys in (*records, table.column_names):
        insertion_index = 0
        for key in keys:
            if key in new_keys:
                new_keys.remove(key)
                order.insert(insertion_index, key)
                insertion_index += 1
            else:
                insertion_index = order.index(key) + 1
    return order


def read_table_chunks(path: Path, options: ReadOptions, layout: Layout | None) -> Iterator[TableChunk]:
    """Yields one chunk, since any row may be the first to have some key."""
    block_tables = [pa.table({})]
    size_bytes = 0
    order: list[str] = []
    with text.open_text(path, options.encoding) as file:
        blocks = (block for block in text.iter_blocks(file) if not block.isspace())
        for block, table in map_with_prefetch(lambda block: (block, _parse_block(block, path)), blocks, WORKER_COUNT):
            block_tables.append(table)
            order = _extend_key_order(order, table, block, path)
            size_bytes += table.nbytes
            require_memory(f"the start of {path}", size_bytes, get_host_memory_budget(options.memory_gb))
    return typed.convert_tables(
        [assembly.concatenate_tables(block_tables, str(path)).select(order)], str(path), options
    )


READER = tables.create_reader(matches_source, read_table_chunks)
