"""Detection of a delimited file's separator, title and header from its first lines."""

import collections
import contextlib
import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from jaxlin.data import text
from jaxlin.data.schema import Schema
from jaxlin.data.tables.numbers import is_number, is_word
from jaxlin.data.tables.table_chunk import DEFAULT_COLUMN_NAME, normalize_column_name
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

SEPARATORS = ("\t", ";", "|", ",", " ")  # A space denotes any run of whitespace.
SEPARATOR_BY_SUFFIX = {".tsv": "\t", ".tab": "\t", ".csv": ","}
NO_SEPARATOR = "\x1f"
MAX_COLUMNS = 200_000
SAMPLE_SIZE = 20  # Number of rows that the heuristics inspect, and of columns at each end of a wide row.


class Dialect(NamedTuple):
    """The format of a delimited file, with the sample from which it was detected."""

    separator: str
    sample_rows: dict[int, list[str]]  # The first nonblank rows, by zero-based line index.
    width: int  # The most common number of cells in a row.
    header: list[str] | None = None
    skip_line_count: int = 0  # Number of lines before the first data row.
    title: str = ""

    @property
    def data_rows(self) -> list[list[str]]:
        """The sample rows that follow the skipped lines and have `width` cells."""
        return [
            cells
            for line_index, cells in self.sample_rows.items()
            if line_index >= self.skip_line_count and len(cells) == self.width
        ]


def _sample_cells(cells: list[str]) -> list[str]:
    return cells if len(cells) <= 2 * SAMPLE_SIZE else cells[:SAMPLE_SIZE] + cells[-SAMPLE_SIZE:]


def _parse_sample(lines: list[str], separator: str, use_quotes: bool) -> Dialect:
    lines = list(map(text.collapse_whitespace, lines)) if separator == " " else lines
    if max(line.count(separator) for line in lines) >= MAX_COLUMNS:
        raise InputError(f"a line has more cells than the limit of {MAX_COLUMNS:,} columns; use .npy")
    reader = csv.reader(
        lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if use_quotes else csv.QUOTE_NONE, skipinitialspace=True
    )
    rows = {}
    line_index = 0
    with contextlib.suppress(csv.Error):  # A cell that exceeds the field size limit ends the sample.
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[line_index] = [cell.strip(" \t") for cell in cells]
            line_index = reader.line_num
    width_counts = collections.Counter(len(cells) for cells in reversed(rows.values()) if not cells[0].startswith("#"))
    return Dialect(separator, rows, max(width_counts, key=width_counts.__getitem__, default=1))


def _score_dialect(dialect: Dialect) -> tuple[float, float]:
    """Returns the fraction of rows that have the most common width, and the fraction of their text that is numeric."""
    cells = [cell for row in dialect.data_rows[-SAMPLE_SIZE:] for cell in _sample_cells(row)]
    numeric_fraction = sum(map(len, filter(is_number, cells))) / sum(map(len, cells), 1)
    return len(dialect.data_rows) / len(dialect.sample_rows), round(numeric_fraction, 1)


def _detect_separator(path: Path, lines: list[str], options: ReadOptions, schema: Schema | None) -> Dialect:
    """Returns `lines` parsed with the specified or best separator. The title and header are not yet detected."""
    use_quotes = options.quotes != "no"
    directive = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    if specified_separator := options.delimiter or (directive and directive[1]):
        return _parse_sample(lines, specified_separator, use_quotes)
    text_column = schema.single_text_column if schema else None
    if text_column and normalize_column_name(lines[0].strip().strip('"')) == normalize_column_name(text_column):
        return _parse_sample(lines, NO_SEPARATOR, use_quotes)

    has_free_text = options.text or (schema and any(column.words for column in schema.columns))
    candidates = SEPARATORS[:-1] if has_free_text else SEPARATORS
    dialects = {separator: _parse_sample(lines, separator, use_quotes) for separator in candidates}
    scores = {separator: _score_dialect(dialect) for separator, dialect in dialects.items() if dialect.width > 1}
    if not scores:
        return _parse_sample(lines, NO_SEPARATOR, use_quotes)
    best_score = max(scores.values())
    best_separators = [separator for separator, score in scores.items() if score == best_score]
    suffix_separator = SEPARATOR_BY_SUFFIX.get(text.get_format_suffix(path))
    if "\t" in scores and (suffix_separator == "\t" or scores["\t"][0] == best_score[0]):  # Cells rarely contain tabs.
        return dialects["\t"]
    if suffix_separator in best_separators:
        return dialects[suffix_separator]
    if len(set(best_separators) - {" "}) > 1:
        raise InputError(f"{path} can be split on each of {format_items(best_separators)}; give --separator")
    return dialects[best_separators[0]]


def _is_numeric_header(
    row: list[str], number_cells: list[str], data_rows: list[list[str]], has_name_cell: bool
) -> bool | None:
    """Returns whether a row that contains numbers is a header, or None if that is ambiguous.

    Numbers can be column names if they increase: pandas' default 0, 1, 2, or years, or wavelengths.
    """
    values = [float(cell) for cell in number_cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    is_increasing = values == [0] or (len(values) > 1 and values == sorted(set(values)))
    if len(values) != len(number_cells) or not is_increasing:
        return False
    if has_name_cell:
        return True
    if row[:3] not in (["0", "1", "2"], ["", "0", "1"]):
        return False
    return True if len(number_cells) > 5 or "." in "".join(data_rows[0]) else None


def _is_header(row: list[str], data_rows: list[list[str]], schema: Schema | None) -> bool | None:
    """Returns whether `row` is a header, or None if that is ambiguous. `schema` takes precedence over the sample."""
    if 10 * data_rows.count(row) < len(data_rows):  # Concatenated files repeat the header.
        data_rows = [other_row for other_row in data_rows if other_row != row]
    row_cells = _sample_cells(row)
    columns = list(zip(*map(_sample_cells, data_rows), strict=True))
    if schema:
        words = {normalize_column_name(cell) for cell in row_cells if is_word(cell)}
        categories = {normalize_column_name(value) for column in schema.columns for value in column.categories or ()}
        candidate_names = words - categories
        if {normalize_column_name(column.name) for column in schema.columns} <= candidate_names:
            return True
        matching_names = candidate_names & set(map(normalize_column_name, schema.header))
        if len(matching_names) > min(len(schema.header), len(row_cells)) / 2:
            return True
        if words & categories:
            return False
        if not schema.get_numeric_mask().any():
            return False if all(map(DEFAULT_COLUMN_NAME.fullmatch, schema.header)) else None
    if not data_rows:
        return not any(map(is_number, row_cells))
    numeric_mask = [
        sum(map(is_number, cells[:SAMPLE_SIZE])) > sum(map(is_word, cells[:SAMPLE_SIZE])) for cells in columns
    ]
    number_cells = [cell for cell in itertools.compress(row_cells, numeric_mask) if is_number(cell)]
    if sum(map(is_word, itertools.compress(row_cells, numeric_mask))) > len(number_cells):
        return True
    # Unlike a category, a column name does not recur in its column.
    is_unique = [
        cell.lower() not in map(str.lower, cells)
        for cell, cells, is_numeric in zip(row_cells, columns, numeric_mask, strict=True)
        if is_word(cell) and (is_numeric or len(set(cells)) <= max(2, len(cells) / 2))
    ]
    if not number_cells:
        return sum(is_unique) > len(is_unique) / 2 if is_unique or any(numeric_mask) else None
    return _is_numeric_header(row, number_cells, data_rows, has_name_cell=any(is_unique))


def _is_title(row: list[str], data_rows: list[list[str]], schema: Schema | None) -> bool:
    """Returns whether `row` is a title. Its width is not sufficient, as spreadsheets pad titles with separators."""
    nonempty_cells = list(filter(None, row))
    if len(row) != len(data_rows[0]) or not is_word(nonempty_cells[0]):
        return is_word(nonempty_cells[0])
    middle = len(data_rows) // 2
    median_nonempty_count = sorted(sum(map(bool, cells)) for cells in data_rows)[middle]
    is_mostly_empty = len(nonempty_cells) <= median_nonempty_count / 2 and not all(row[1:])
    return is_mostly_empty and _is_header(row, data_rows[middle:], schema) is not False


def _align_header(header: list[str], data_rows: list[list[str]]) -> list[str]:
    """Aligns a header whose width is off by one. R writes no header cell for its column of row names."""
    row_names = {row[0] for row in data_rows if not re.search(r"\d[.,]\d", row[0])}
    has_row_names = (
        len(header) < len(data_rows[0]) and len(row_names) == len(data_rows) and any(row[-1] for row in data_rows)
    )
    return ["", *header] if has_row_names else header


def _contains_flagged_name(row: list[str], options: ReadOptions) -> bool:
    """Returns whether a cell of `row` is a column name that a flag specifies."""
    names = filter(is_word, (options.label or "", *options.text, *options.categories, *options.ignore_columns))
    return not set(map(normalize_column_name, names)).isdisjoint(map(normalize_column_name, row))


def detect_dialect(path: Path, options: ReadOptions, schema: Schema | None) -> Dialect:
    """Detects the dialect of a delimited file, or raises an InputError if it is ambiguous.

    Args:
      path: The file, which may be compressed.
      options: The reading flags, which override detection.
      schema: The model's schema, or None if there is none.
    """
    lines = text.read_first_lines(path, options.encoding)
    if not lines:
        raise InputError(f"{path} is empty")
    dialect = _detect_separator(path, lines, options, schema)
    data_rows = dialect.data_rows
    if not data_rows:
        raise InputError(f"{path} is empty")
    rows = list(dialect.sample_rows.values())
    line_indices = list(dialect.sample_rows)
    width = dialect.width

    first_index = next((index for index, row in enumerate(rows) if not _is_title(row, data_rows, schema)), 0)
    first_row = rows[first_index]
    previous_row = rows[first_index - 1] if first_index else []
    following_rows = dialect._replace(skip_line_count=line_indices[first_index] + 1).data_rows
    has_header = len(first_row) == width and _is_header(first_row, following_rows, schema)
    if not has_header and 1 < len(previous_row) == width + (-1 if previous_row[-1] else 1):
        # A row whose width is off by one is a header or a truncated row, not a title.
        first_index -= 1
        first_row = _align_header(previous_row, data_rows)
        has_header = not any(map(is_number, previous_row))
    if has_header is None and _contains_flagged_name(first_row, options):
        has_header = True
    if has_header is None and options.header == "auto":
        raise InputError(
            f"{path} begins {format_items(first_row)}, which may be a header or data. Give --header=yes or --header=no"
        )

    if first_index:
        dialect = dialect._replace(title=" ".join(rows[0]).strip(), skip_line_count=line_indices[first_index])
    if options.header == "yes" or (options.header == "auto" and has_header):
        skip_line_count = line_indices[first_index] + 1 + "".join(first_row).count("\n")
        return dialect._replace(header=(first_row + [""] * width)[:width], skip_line_count=skip_line_count)
    return dialect
