"""Parsing of CSV, TSV and whitespace-delimited tables. Arrow splits the cells, with its type inference disabled."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaxlin.data import text
from jaxlin.data.dataset import Layout
from jaxlin.data.schema import Schema
from jaxlin.data.split_names import find_splits
from jaxlin.data.tables import numbers
from jaxlin.data.tables.dialect import Dialect, detect_dialect
from jaxlin.data.tables.label_column import is_label_name
from jaxlin.data.tables.table_chunk import TableChunk, find_column, is_text, make_unique_names, mark_blank_cells
from jaxlin.errors import InputError, format_items
from jaxlin.host import WORKER_COUNT, map_with_prefetch
from jaxlin.options import ReadOptions

# A chunk has CHUNK_SIZE * sqrt(column count) characters, because each column has a fixed cost per chunk.
CHUNK_SIZE = 150_000
PLAIN_NUMBER = re.compile(r"-?(\d{0,9}|\d*\.\d*(e[-+]?\d+)?|\de-\d+)")
SAMPLE_CELL_COUNT = 20_000
QUOTES_HELP = "If the file's quotes are plain text, give --quotes=no"

type ColumnTypes = dict[str, pa.DataType]


class _ParsedBlock(NamedTuple):
    table: pa.Table
    invalid_rows: list[csv.InvalidRow]  # Rows with the wrong number of cells, which `table` omits.
    has_multiline_cells: bool


def _detect_decimal_comma(dialect: Dialect, options: ReadOptions, schema: Schema | None) -> bool | None:
    """Returns whether the decimal separator is a comma, or None if the sample is ambiguous."""
    if options.decimal != "auto":
        return options.decimal == "comma"
    candidates = (cell for row in dialect.data_rows for cell in row if "," in cell or "." in cell)
    cells = list(itertools.islice(candidates, 500))
    point_count = sum(numbers.parse_number(cell, has_decimal_comma=False) is not None for cell in cells)
    comma_count = sum(numbers.parse_number(cell, has_decimal_comma=True) is not None for cell in cells)
    if comma_count != point_count:
        return comma_count > point_count
    if schema:
        return schema.decimal_comma
    # Spreadsheets delimit with semicolons only in locales that use a decimal comma.
    return (dialect.separator == ";" and "," in "".join(cells)) or None


def _infer_numeric_types(
    dialect: Dialect, names: list[str], options: ReadOptions, schema: Schema | None
) -> ColumnTypes:
    """Returns the columns that Arrow may convert while parsing, which is twice as fast. The others remain strings."""
    rows = dialect.data_rows[: 5 + SAMPLE_CELL_COUNT // len(names)]
    samples = {name: cells for name, *cells in zip(names, *rows, strict=False) if any(cells)}
    if schema:
        candidates = {column.name for column in schema.columns if column.is_numeric and dialect.header}
    else:  # Labels and categories must remain strings. The label may be the last column that is not ignored.
        flagged = (options.label, options.groups, *options.keep_columns, *options.categories, *options.text)
        ends_with_split_column = any(find_splits(cells[0]) for cells in list(samples.values())[-1:])
        candidates = set(list(samples)[: -1 - len(options.ignore_columns) - ends_with_split_column])
        candidates -= {find_column(names, name) for name in flagged if name}
        candidates -= {name for name in names if is_label_name(name)}
    numeric_names = (name for name in candidates & set(samples) if all(map(PLAIN_NUMBER.fullmatch, samples[name])))
    return {name: pa.float64() if "." in "".join(samples[name]) else pa.int32() for name in numeric_names}


def _has_leading_zeros(content: bytes, separator: str) -> bool:
    codes = np.frombuffer(b"\n" + content, np.uint8)
    precedes_cell = (codes[:-2] == ord(separator)) | (codes[:-2] <= ord('"'))
    return bool((precedes_cell & (codes[1:-1] == ord("0")) & (codes[2:] - ord("0") < 10)).any())


def _strip_around_quotes(block: str, separator: str) -> str:
    """Removes the spaces around quoted cells, as in `1, "a, b"`. Arrow treats a quote after a space as a literal."""
    escaped = re.escape(separator)
    if separator == " " or '"' not in block or ' "' not in block:  # The searches are in order of increasing cost.
        return block
    if not re.search(rf'[{escaped}\n] +"(?!")', f"\n{block}"):
        return block
    return re.sub(rf'(?<![^{escaped}\n]) *+("(?:[^"]++|"")*+") *+(?![^{escaped}\n])', r"\1", block)


def _parse_block(
    separator: str, names: list[str], numeric_types: ColumnTypes, use_quotes: bool, ignore_empty_lines: bool, block: str
) -> _ParsedBlock:
    """Parses a block of complete rows. If a conversion to `numeric_types` fails, all columns are parsed as strings."""
    collapsed = text.collapse_whitespace(block) if separator == " " else block
    content = (_strip_around_quotes(collapsed, separator) if use_quotes else collapsed).encode()
    if pa.int32() in numeric_types.values() and _has_leading_zeros(content, separator):
        numeric_types = {name: data_type for name, data_type in numeric_types.items() if data_type != pa.int32()}
    column_types = dict.fromkeys(names, pa.string()) | numeric_types
    has_quotes = use_quotes and '"' in block
    invalid_rows: list[csv.InvalidRow] = []

    def record_invalid_row(row: csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "skip"

    try:
        table = csv.read_csv(
            pa.py_buffer(content),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=separator,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=ignore_empty_lines,
                invalid_row_handler=record_invalid_row,
            ),
            csv.ConvertOptions(column_types=column_types, null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid:
        if not numeric_types:
            raise
        return _parse_block(separator, names, {}, use_quotes, ignore_empty_lines, block)
    has_multiline_cells = has_quotes and len(table) + len(invalid_rows) <= block.count("\n", 0, -1)
    return _ParsedBlock(table, invalid_rows, has_multiline_cells)


def _reject_merged_rows(chunk: TableChunk, separator: str) -> None:
    """Raises an InputError if the lines of a multiline cell resemble rows.

    Two literal quotes merge all rows between them into one cell.
    """
    columns = [column.cast(pa.string()).fill_null("") for column in chunk.table.columns]

    @functools.cache
    def get_distinct_values(column_index: int) -> set[str]:
        return set(columns[column_index].to_pylist())

    def is_plausible_row(cells: list[str], quoted_index: int) -> bool:
        matches = (
            numbers.is_number(cell) or cell in get_distinct_values(index)
            for index, cell in enumerate(cells)
            if index != quoted_index
        )
        return len(cells) == len(columns) and 2 * sum(matches) >= len(cells) - 1

    for column_index, name in enumerate(chunk.column_names):
        for row in pc.indices_nonzero(pc.match_substring(columns[column_index], "\n")).to_pylist():
            lines = separator.join(cells[row].as_py() for cells in columns).split("\n")[:20]
            plausible_count = sum(is_plausible_row(line.split(separator), column_index) for line in lines)
            if plausible_count > max(1, len(lines) / 2):
                problem = f"begins with a quote, which swallows the rows after it. {QUOTES_HELP}; if not, --quotes=yes"
                raise chunk.create_cell_error(name, np.arange(row + 1) == row, problem)


def _drop_matching_rows(
    chunk: TableChunk, note: str, mark_cells: Callable[[pa.ChunkedArray, str], np.ndarray]
) -> TableChunk:
    """Drops the rows that `mark_cells(column, name)` marks in every column, and adds `note` if there are any."""
    is_match = np.ones(len(chunk.table), bool)
    for field, column in zip(chunk.table.schema, chunk.table.itercolumns(), strict=True):
        is_match = is_match & mark_cells(column, field.name)
        if not is_match.any():
            return chunk
    return chunk.select_rows(~is_match).add_note(note)


def _mark_header_cells(column: pa.ChunkedArray, name: str) -> np.ndarray:
    return pc.equal(column, name).fill_null(False).to_numpy() if is_text(column) else np.zeros(1, bool)


def _handle_invalid_rows(
    chunk: TableChunk, invalid_rows: list[csv.InvalidRow], separator: str, first_line_number: int
) -> TableChunk:
    """Returns `chunk` with its line numbers, or raises an InputError unless `invalid_rows` are blank or comments."""
    nonblank_rows = [row for row in invalid_rows if row.text.strip(f" \t\x1a{separator}")]
    for row in nonblank_rows:
        if not row.text.lstrip().startswith(("#", "```")):
            hint = QUOTES_HELP if '"' in row.text else "For columns aligned with whitespace, give --separator=space"
            raise InputError(
                f"{chunk.source}, line {first_line_number + row.number - 1} has {row.actual_columns} cells where the "
                f"table has {row.expected_columns}: the row may be truncated, or contain an unquoted separator. "
                f"It is {format_items([row.text])}. {hint}"
            )
    if nonblank_rows:
        chunk = chunk.add_note("skipped comments")
    line_indices = np.arange(len(chunk.table) + len(invalid_rows))
    line_numbers = np.delete(line_indices, [row.number - 1 for row in invalid_rows]) + first_line_number
    return chunk._replace(line_numbers=line_numbers)


def _is_unlabeled(column_count: int, layout: Layout) -> bool:
    """Returns whether a table has too few columns to contain both the model's features and a label."""
    schema = layout.schema
    return column_count <= (len(schema.header) - bool(schema.label) if schema else layout.features)


def _describe_dialect(dialect: Dialect, has_decimal_comma: bool | None) -> tuple[str, ...]:
    notes = []
    if dialect.title:
        notes.append(f"skipped the title above the table, {format_items([dialect.title])}")
    if not dialect.header:
        notes.append("there is no header, so columns go by position")
    if has_decimal_comma:
        notes.append("read decimal commas")
    return tuple(notes)


def read_table_chunks(path: Path, options: ReadOptions, layout: Layout | None = None) -> Iterator[TableChunk]:
    """Yields the rows of a delimited file in order. Blocks are parsed in parallel.

    Args:
      path: The file, which may be compressed.
      options: The reading flags.
      layout: The model's layout, or None for training.
    """
    schema = layout.schema if layout else None
    dialect = detect_dialect(path, options, schema)
    use_quotes = options.quotes != "no"
    names = make_unique_names(dialect.header or [""] * dialect.width)
    has_decimal_comma = _detect_decimal_comma(dialect, options, schema)
    notes = _describe_dialect(dialect, has_decimal_comma)
    numeric_types = {} if has_decimal_comma else _infer_numeric_types(dialect, names, options, schema)
    # In unlabeled input, a row of empty cells is a row of missing values: predictions must stay aligned with rows.
    keeps_empty_rows = layout is not None and _is_unlabeled(len(names), layout)
    parse_block = functools.partial(_parse_block, dialect.separator, names, numeric_types, use_quotes, keeps_empty_rows)
    line_number = dialect.skip_line_count + 1
    row_offset = 0
    with text.open_text(path, options.encoding, dialect.skip_line_count) as file:
        blocks = text.iter_blocks(file, int(CHUNK_SIZE * len(names) ** 0.5), use_quotes)
        for table, invalid_rows, has_multiline_cells in map_with_prefetch(parse_block, blocks, WORKER_COUNT):
            chunk = TableChunk(
                table,
                str(path),
                row_offset,
                has_header=bool(dialect.header),
                has_decimal_comma=has_decimal_comma,
                notes=notes,
            )
            chunk = _handle_invalid_rows(chunk, invalid_rows, dialect.separator, line_number)
            chunk = _drop_matching_rows(chunk, "skipped repeated headers", _mark_header_cells)
            if not keeps_empty_rows:
                chunk = _drop_matching_rows(chunk, "skipped empty rows", lambda column, _: mark_blank_cells(column))
            if has_multiline_cells and options.quotes == "auto" and len(names) > 1:
                _reject_merged_rows(chunk, dialect.separator)
            line_number += len(table) + len(invalid_rows)
            row_offset += len(chunk.table)
            yield chunk
