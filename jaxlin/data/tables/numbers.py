"""Parsing of numeric strings: decimal and thousands separators, currency symbols, units, and lists in one cell."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlin.data.labels import BOOLEANS
from jaxlin.data.tables.table_chunk import TableChunk, factorize_column, is_text

MISSING_MARKERS = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
# The additional markers are valid values in a categorical column.
NUMERIC_MISSING_MARKERS = {*MISSING_MARKERS, "none", "nil", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014"}
UNIT_SYMBOL = re.compile(r"\s*([$€£¥%])\s*")
NUMBER_WITH_UNIT = re.compile(r"[-+]?[\d.,]*\d\s*((?:[^\W\d]|°)[\w/°]{0,7})")
NUMBER = re.compile(r"[-+]? ?(((\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII)
REPR_SYNTAX = r"np\.\w+\(|array|tensor|[()]"  # From the `repr` of arrays and their elements.
NUMBER_LIST = re.compile(rf"({REPR_SYNTAX}|\s)*\[({REPR_SYNTAX}|[\s-])*[\d.].*\]\)?\s*", re.DOTALL)
# The Unicode minus sign, typographic thousands separators, and full-width forms.
TO_ASCII = str.maketrans("\u2212\xa0\u202f\u2019", "-  '") | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
SWAP_POINT_AND_COMMA = str.maketrans(".,", ",.")


def parse_number(cell: str, has_decimal_comma: bool) -> float | None:
    """Returns the value of `cell`, or None if it is not a number with this decimal separator."""
    normalized = UNIT_SYMBOL.sub("", cell.lower().translate(TO_ASCII))
    if has_decimal_comma:
        normalized = normalized.translate(SWAP_POINT_AND_COMMA)
    if not NUMBER.fullmatch(normalized) or cell.endswith(","):
        return None
    return float(re.sub("[, ']", "", normalized))


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a number with either decimal separator."""
    return parse_number(cell, False) is not None or parse_number(cell, True) is not None


def is_word(cell: str) -> bool:
    """Returns whether `cell` is neither a number nor a missing value."""
    return not is_number(cell) and cell.lower() not in NUMERIC_MISSING_MARKERS


def are_booleans(texts: list[str]) -> bool:
    """Returns whether each of a column's distinct `texts` is true, false or missing, and not all are missing."""
    values = {text.lower() for text in texts[:100]}.difference(MISSING_MARKERS)
    return len(texts) < 100 and bool(values) and values <= BOOLEANS.keys()


def try_cast_column(column: pa.ChunkedArray, has_decimal_comma: bool | None) -> np.ndarray | None:
    """Returns the values of a column of plain numbers and common missing markers, or None. This is the fast path."""
    if not is_text(column):
        return (column.cast(pa.uint8()) if pa.types.is_boolean(column.type) else column).to_numpy()
    with contextlib.suppress(pa.ArrowInvalid):
        for cells in (column[:50], column):  # A failing cast scans the whole column, so a sample is cast first.
            cells = pc.if_else(pc.is_in(cells, pa.array(["NA", "?"])), None, cells)
            if has_decimal_comma:
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "x"), ",", ".")
            values = cells.cast(pa.float64())
        return values.to_numpy()
    return None


def parse_column(chunk: TableChunk, name: str, unit: str = "") -> tuple[np.ndarray, np.ndarray]:
    """Parses a column as numbers.

    Args:
      chunk: The rows.
      name: The column's name.
      unit: A suffix to remove from each cell.

    Returns:
      The values, shape [rows], with NaN for missing and unparsable cells; and a mask of the unparsable cells, which
      broadcasts to that shape.
    """
    if (values := try_cast_column(chunk.table[name], chunk.has_decimal_comma)) is not None:
        return values, np.zeros(1, bool)
    texts, indices = factorize_column(chunk.table[name])
    if are_booleans(texts):
        return np.array([BOOLEANS.get(text.lower(), np.nan) for text in texts], float)[indices], np.zeros(1, bool)
    texts = [text.removesuffix(unit).strip() if text.lower() not in NUMERIC_MISSING_MARKERS else "" for text in texts]
    point_values = np.array([parse_number(text, has_decimal_comma=False) for text in texts], float)
    comma_values = np.array([parse_number(text, has_decimal_comma=True) for text in texts], float)
    # Use the decimal separator that parses more values. On a tie, use the file's.
    comma_surplus = np.isnan(point_values).sum() - np.isnan(comma_values).sum()
    if not comma_surplus and chunk.has_decimal_comma is None:
        is_ambiguous = np.abs(point_values) > np.abs(comma_values)
        if is_ambiguous.any():
            problem = "may have a decimal comma or a comma between thousands. Give --decimal=comma or --decimal=point"
            raise chunk.create_cell_error(name, is_ambiguous[indices], problem)
    has_decimal_comma = comma_surplus > 0 if comma_surplus else chunk.has_decimal_comma
    values = comma_values if has_decimal_comma else point_values
    is_unparsable = np.isnan(values) & np.array(list(map(bool, texts)))
    return values[indices], is_unparsable[indices]


def _find_first_value(column: pa.ChunkedArray) -> str:
    """Returns the first string that is not a missing marker, or "" if there is none."""
    first_value = pc.first(column).as_py() or ""
    if first_value.lower() not in MISSING_MARKERS:
        return first_value
    return next((text for text in column.unique().to_pylist() if text and text.lower() not in MISSING_MARKERS), "")


def parse_list_columns(chunk: TableChunk, names: list[str]) -> TableChunk:
    """Converts to numeric lists those of the columns `names` with cells such as `[0.1, 0.2]` or `[0.1 0.2]`."""
    for name in names:
        column = chunk.table[name]
        if not is_text(column) or not NUMBER_LIST.fullmatch(first_value := _find_first_value(column)):
            continue
        column = pc.if_else(pc.is_in(pc.utf8_lower(column), pa.array(MISSING_MARKERS)), None, column)
        is_truncated = pc.match_substring(column, "...").fill_null(False).to_numpy()
        if is_truncated.any():
            problem = "was shortened as it was printed. Write arrays with .tolist(), or as Parquet"
            raise chunk.create_cell_error(name, is_truncated, problem)
        if "(" in first_value:
            column = pc.replace_substring_regex(column, REPR_SYNTAX, "")
        tokens = pc.ascii_split_whitespace(pc.ascii_trim(pc.replace_substring(column, ",", " "), "[] \n"))
        with contextlib.suppress(pa.ArrowInvalid):
            table = chunk.table.set_column(chunk.column_names.index(name), name, tokens.cast(pa.list_(pa.float64())))
            chunk = chunk._replace(table=table)
    return chunk
