"""A chunk of table rows with its file's metadata, and column lookup by name."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlin.data.labels import normalize_text
from jaxlin.errors import InputError, format_items

DEFAULT_COLUMN_NAME = re.compile(r"column \d+")


class TableChunk(NamedTuple):
    """Rows of a table, and the metadata that its file declares."""

    table: pa.Table
    source: str  # The file's name in messages.
    row_offset: int = 0  # Number of data rows before this chunk.
    line_numbers: np.ndarray | None = None  # Of each row in a delimited file, for error messages.
    has_header: bool = True
    has_decimal_comma: bool | None = False  # None if the file is ambiguous.
    notes: tuple[str, ...] = ()
    categorical_columns: frozenset[str] = frozenset()
    index_columns: frozenset[str] = frozenset()  # The pandas index.
    class_names: Mapping[str, list[str]] = {}  # For each column of class indices, the names of the classes.
    text_columns: frozenset[str] = frozenset()  # Columns that the format declares as free text.
    split_column: str | None = None  # The column by which these rows were selected.

    @property
    def column_names(self) -> list[str]:
        return self.table.column_names

    @property
    def data_columns(self) -> list[str]:
        """The columns that may be the label or a feature."""
        return [name for name in self.column_names if name not in self.index_columns and name != self.split_column]

    def select_rows(self, rows: slice | np.ndarray) -> "TableChunk":
        """Returns the rows that a slice or a boolean mask selects."""
        row_offset = self.row_offset
        if isinstance(rows, slice):
            table = self.table[rows]
            row_offset += rows.start or 0
        else:
            table = self.table.filter(rows)
        line_numbers = None if self.line_numbers is None else self.line_numbers[rows]
        return self._replace(table=table, row_offset=row_offset, line_numbers=line_numbers)

    def add_note(self, note: str) -> "TableChunk":
        return self._replace(notes=(*self.notes, note))

    def create_cell_error(self, name: str, is_invalid: np.ndarray, problem: str) -> InputError:
        """Returns an error with the location and value of the first cell of column `name` that `is_invalid` marks."""
        row = int(np.argmax(is_invalid))
        line = "" if self.line_numbers is None else f" (line {self.line_numbers[row]})"
        cell = format_items([self.table[name][row].as_py()])
        return InputError(f"{self.source}, row {self.row_offset + row + 1}{line}, column {name!r}: {cell} {problem}")

    def require_column(self, query: str, flag: str) -> str:
        """Returns the column that `query` identifies, or raises an InputError that names the flag `flag`."""
        if name := find_column(self.column_names, query):
            return name
        available = format_items(self.column_names, 20)
        raise InputError(f"--{flag}: there is no column {query!r}; the columns are {available}")


def find_column(names: list[str], query: str) -> str | None:
    """Returns the element of `names` that `query` identifies: by exact name, normalized name, or index."""
    if query in names:
        return query
    matches = [name for name in names if normalize_column_name(name) == normalize_column_name(query)]
    if len(matches) == 1:
        return matches[0]
    is_valid_index = re.fullmatch(r"-?\d+", query) and -len(names) <= int(query) < len(names)
    return names[int(query)] if is_valid_index else None


def normalize_column_name(name: str) -> str:
    return normalize_text(name.replace("_", " "))


def make_unique_names(header: Iterable[str]) -> list[str]:
    """Returns the column names, with a default for each empty name and a numeric suffix on each duplicate."""
    counts: collections.Counter[str] = collections.Counter()
    names = []
    for index, cell in enumerate(header):
        name = " ".join(cell.split()) or f"column {index}"
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return names


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type)


def mark_blank_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Returns a mask of the cells that are null or contain only whitespace."""
    if not is_text(column):
        return column.is_null().to_numpy()
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()


def factorize_column(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Returns the distinct values as trimmed strings, and each row's index into them. Null becomes an empty string."""
    encoded = pc.dictionary_encode(column, null_encoding="encode").combine_chunks()
    texts = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.string()).fill_null(""))
    return texts.to_numpy(zero_copy_only=False).tolist(), encoded.indices.to_numpy()
