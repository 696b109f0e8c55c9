"""A .txt file with one text per line: input for a text model, or training data with a separate label file."""

import re
from collections.abc import Iterator
from pathlib import Path

from jaxlin.data import text
from jaxlin.data.dataset import Layout
from jaxlin.data.preprocessing.tokenizers import has_several_words
from jaxlin.data.readers import tables
from jaxlin.data.readers.label_files import read_column
from jaxlin.data.tables import numbers, typed
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.options import ReadOptions

SEPARATORS = re.compile("[\t,;|]")


def _is_prose(lines: list[str]) -> bool:
    """Returns whether most lines have a run of several words, and most words are not numbers."""
    words = [word for line in lines for word in SEPARATORS.sub(" ", line[:1000]).split()]
    prose_count = sum(any(map(has_several_words, SEPARATORS.split(line[:1000]))) for line in lines)
    return prose_count > len(lines) / 2 and sum(map(numbers.is_number, words)) < len(words) / 2


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    """A file is a table, and does not match, if every line has a tab or a header names the text column."""
    if text.get_format_suffix(path) != ".txt" or options.separator:
        return False
    lines = [line for line in text.read_first_lines(path, options.encoding) if line.strip()] or [""]
    cells = [cell.strip(' "\n').casefold() for cell in SEPARATORS.split(lines[0])]
    has_header = len(cells) > 1 and typed.get_text_name(options, layout).casefold() in cells
    if has_header or all("\t" in line for line in lines):
        return False
    if layout:
        return bool(layout.schema and layout.schema.single_text_column)
    return bool(options.labels) and (bool(options.text) or _is_prose(lines))


def _iter_blocks(path: Path, options: ReadOptions, layout: Layout | None) -> Iterator[list[str]]:
    """Yields lists of lines, without a header that is `text` or the name of the text column."""
    first_lines = text.read_first_lines(path, options.encoding)[:1]
    names = {typed.get_text_name(options, layout).casefold(), "text"}
    has_header = options.header != "no" and any(line.strip(' "\n').casefold() in names for line in first_lines)
    with text.open_text(path, options.encoding, skip_line_count=int(has_header or options.header == "yes")) as file:
        yield from (block.removesuffix("\n").split("\n") for block in text.iter_blocks(file))


def _should_skip_empty_lines(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    """Returns whether there are fewer labels than lines. Otherwise empty lines are kept, to align predictions."""
    if not options.labels:
        return False
    line_count = sum(map(len, _iter_blocks(path, options, layout)))
    return line_count > len(read_column(options.labels, None, "labels", options))


def read_table_chunks(path: Path, options: ReadOptions, layout: Layout | None) -> Iterator[TableChunk]:
    skips_empty_lines = _should_skip_empty_lines(path, options, layout)
    for lines in _iter_blocks(path, options, layout):
        texts = list(filter(str.strip, lines)) if skips_empty_lines else lines
        yield typed.create_text_chunk(texts, str(path), options, layout)


READER = tables.create_reader(matches_source, read_table_chunks)
