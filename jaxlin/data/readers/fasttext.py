"""fastText files: one text per line, with its label in a token that has the prefix `__label__`."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from jaxlin.data import text
from jaxlin.data.dataset import Layout
from jaxlin.data.readers import tables
from jaxlin.data.tables import typed
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

LABEL_TOKEN = re.compile(r"(?<!\S)__label__(\S+)")


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    """Matches if most lines have a label token. A table, with a header or commas, may also contain such tokens."""
    lines = [line for line in text.read_first_lines(path, options.encoding) if line.strip()]
    is_table = text.get_format_suffix(path) == ".csv" or options.separator or options.header == "yes"
    if is_table or not lines or (text.get_format_suffix(path) == ".tsv" and not LABEL_TOKEN.search(lines[0])):
        return False
    return sum(bool(LABEL_TOKEN.search(line)) for line in lines) > len(lines) / 2


def _parse_line(line: str, path: Path) -> tuple[str, str | None]:
    labels = set(LABEL_TOKEN.findall(line))
    if len(labels) > 1:
        raise InputError(
            f"{path} has a line with the labels {format_items(sorted(labels))}; jaxlin supports one label per row"
        )
    return LABEL_TOKEN.sub("", line).strip(), min(labels, default=None)


def read_table_chunks(path: Path, options: ReadOptions, layout: Layout | None) -> Iterator[TableChunk]:
    with text.open_text(path, options.encoding) as file:
        for block in text.iter_blocks(file):
            rows = [_parse_line(line, path) for line in block.split("\n") if line.strip()]
            labels = pa.array([label for _, label in rows], pa.string())
            yield typed.create_text_chunk([line for line, _ in rows], str(path), options, layout, labels)


READER = tables.create_reader(matches_source, read_table_chunks)
