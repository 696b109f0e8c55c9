"""Type inference and encoding for a table's columns: numeric, numeric list, categorical, or free text."""

import collections
import dataclasses
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlin.array_types import SparseMatrix
from jaxlin.data.labels import merge_spellings, normalize_text, normalize_value
from jaxlin.data.preprocessing import tfidf
from jaxlin.data.preprocessing.tokenizers import has_several_words
from jaxlin.data.schema import Column
from jaxlin.data.tables import numbers
from jaxlin.data.tables.table_chunk import TableChunk, factorize_column, find_column, is_text
from jaxlin.data.values import MAX_ABS_VALUE
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

MAX_CATEGORIES = 256
ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|uuid)|id[\W_].*|index|row|no\.?|nr\.?|#|unnamed: \d+)|.*[a-z]I[dD]")
UNPARSABLE_MESSAGE = (
    "is not a number, but the column is numeric. Correct it, or name the column in --ignore_columns or --categories"
)

# Numbers, TF-IDF features, or category indices with -1 for an unknown category.
type ColumnValues = np.ndarray | SparseMatrix
type EncodedColumn = tuple[Column, ColumnValues]


def is_numeric(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type)


def get_list_length(column: pa.ChunkedArray) -> int:
    """Returns the length of the first list in a column of numeric lists, and 0 for any other column."""
    is_list = hasattr(column.type, "value_type") and is_numeric(column.type.value_type)
    return (pc.first(pc.list_value_length(column)).as_py() or 0) if is_list else 0


def _validate_magnitudes(chunk: TableChunk, name: str, values: np.ndarray) -> np.ndarray:
    """Returns `values`, or raises an InputError if one is infinite or exceeds MAX_ABS_VALUE. NaN is allowed."""
    if values.dtype.kind != "f":
        return values
    limit = min(MAX_ABS_VALUE, float(np.finfo(values.dtype).max))
    if -limit <= values.min() <= values.max() <= limit:
        return values
    exceeds_limit = np.abs(values) > limit
    if exceeds_limit.any():
        problem = "is infinite" if np.isinf(values[exceeds_limit][0]) else "is too large"
        raise chunk.create_cell_error(name, exceeds_limit.reshape(len(values), -1).any(1), problem)
    return values


def _stack_lists(chunk: TableChunk, name: str, length: int) -> np.ndarray:
    """Returns a column of lists with shape [rows, length]. A null list becomes a row of NaN."""
    column = chunk.table[name]
    has_wrong_length = pc.list_value_length(column).fill_null(length).to_numpy() != length
    if has_wrong_length.any():
        problem = f"has the wrong width: the column's lists have {length} numbers"
        raise chunk.create_cell_error(name, has_wrong_length, problem)
    valid_rows = pc.list_flatten(column).to_numpy().reshape(-1, length)
    if not column.null_count:
        return valid_rows
    values = np.full((len(column), length), np.nan, np.result_type(valid_rows, np.float16))
    values[column.is_valid().to_numpy()] = valid_rows
    return values


def _find_category_codes(texts: list[str], categories: tuple[str, ...]) -> np.ndarray:
    """Returns the index in `categories` of each of `texts`, or -1.

    Files use different markers for a missing value, so any marker matches a category that is one.
    """
    exact_codes = {category: code for code, category in enumerate(categories)}
    missing_codes = (code for category, code in exact_codes.items() if category.lower() in numbers.MISSING_MARKERS)
    normalized_codes = dict.fromkeys(numbers.MISSING_MARKERS, next(missing_codes, -1))
    normalized_codes |= {normalize_text(category): code for category, code in exact_codes.items()}
    codes = np.array(
        [exact_codes.get(text, normalized_codes.get(normalize_text(text), -1)) for text in texts], np.int32
    )
    if len(unmatched := np.flatnonzero(codes < 0)):  # Formats serialize the same number, boolean or date differently.
        codes_by_value = {normalize_value(category): code for category, code in exact_codes.items()}
        codes[unmatched] = [codes_by_value.get(normalize_value(texts[index]), -1) for index in unmatched]
    return codes


def extend_categories(column: Column, cells: pa.ChunkedArray) -> Column:
    """Returns a categorical `column` with the new categories in `cells` added."""
    texts, indices = factorize_column(cells)
    known = column.categories or ()
    added = itertools.compress(merge_spellings(texts, np.bincount(indices)), _find_category_codes(texts, known) < 0)
    return dataclasses.replace(column, categories=tuple(sorted({*known, *added})))


def get_texts(chunk: TableChunk, name: str) -> pa.ChunkedArray:
    """Returns column `name` as strings. Null becomes an empty string."""
    cells = chunk.table[name]
    if pa.types.is_nested(cells.type):
        raise InputError(f"{chunk.source}: column {name!r} must contain text, but has the type {cells.type}")
    return cells.cast(pa.string()).fill_null("")


def _get_max_category_count(row_count: int) -> float:
    return min(0.9 * row_count, max(20, row_count / 2), MAX_CATEGORIES)


def is_free_text(cells: pa.ChunkedArray) -> bool:
    """Returns whether most cells have several words, and the cardinality is too high for a categorical column."""
    sample = cells[:1000].drop_null().to_pylist() if is_text(cells) else []
    if not sample or sum(map(has_several_words, sample)) < len(sample) / 2:
        return False
    return len(cells.unique()) > _get_max_category_count(len(cells))


def _is_file_type(data_type: pa.DataType) -> bool:
    """Returns whether cells contain encoded files: as binary, or in a struct as Hugging Face stores images."""
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return data_type in (pa.binary(), pa.large_binary())


def find_image_columns(chunk: TableChunk, options: ReadOptions) -> list[str]:
    """Returns the columns of encoded images that --ignore_columns does not exclude."""
    ignored = {find_column(chunk.column_names, name) for name in options.ignore_columns}
    names = [field.name for field in chunk.table.schema if _is_file_type(field.type) and field.name not in ignored]
    if not names:
        return []
    from jaxlin.data import image_decoding  # Pillow is imported only for images.

    first_cells = {name: chunk.table[name].drop_null()[:1].to_pylist() or [b""] for name in names}
    contents = {name: cell["bytes"] if isinstance(cell, dict) else cell for name, (cell,) in first_cells.items()}
    return [name for name, content in contents.items() if content is None or image_decoding.is_image(content)]


def encode_column(chunk: TableChunk, column: Column) -> tuple[ColumnValues, list[str]]:
    """Encodes a column whose type is known.

    Args:
      chunk: Rows that have a column named `column.name`.
      column: The column's entry in the schema.

    Returns:
      The values, with shape [rows] or [rows, column.width], and the categories that `column` does not contain.
    """
    name = column.name
    cells = chunk.table[name]
    if column.words:
        return tfidf.transform_texts(get_texts(chunk, name), column.words), []
    if column.categories is None and get_list_length(cells):
        return _validate_magnitudes(chunk, name, _stack_lists(chunk, name, column.length)), []
    if column.categories is None and cells.null_count == len(cells):
        return np.full((len(cells), column.length), np.nan, np.float32), []
    if column.length > 1 or not (is_text(cells) or is_numeric(cells.type)):
        raise InputError(
            f"{chunk.source}: column {name!r} has the type {cells.type}, which differs from its type in training"
        )
    if column.categories is None:
        values, is_unparsable = numbers.parse_column(chunk, name, column.unit)
        if is_unparsable.any():
            raise chunk.create_cell_error(name, is_unparsable, UNPARSABLE_MESSAGE)
        return _validate_magnitudes(chunk, name, values), []
    texts, indices = factorize_column(cells)
    codes = _find_category_codes(texts, column.categories)
    unknown = [text for text in itertools.compress(texts, codes < 0) if text.lower() not in numbers.MISSING_MARKERS]
    return codes[indices], unknown


def _infer_categories(name: str, texts: list[str], indices: np.ndarray, is_declared: bool) -> EncodedColumn | str:
    """Returns a categorical column, or the reason to omit it. A declared column has no cardinality limit."""
    max_count = np.inf if is_declared else _get_max_category_count(len(indices))
    merged_texts = merge_spellings(texts, np.bincount(indices)) if len(texts) < 10 * max_count else texts
    if len(set(merged_texts)) > max_count:
        return "it has too many different values to be categories (see --text and --categories)"
    categories = tuple(sorted(set(merged_texts)))
    column = Column(name, categories, sparse=len(categories) > MAX_CATEGORIES)
    return column, _find_category_codes(merged_texts, categories)[indices]


def _is_row_identifier(chunk: TableChunk, name: str, values: np.ndarray) -> bool:
    """Returns whether integers increment in file order, or are mostly unique in an ID or unnamed first column."""
    if len(values) < 4 or not (np.round(values[:200]) == values[:200]).all():
        return False
    if ID_NAME.fullmatch(name) or (name == "column 0" and chunk.has_header):
        return len(np.unique(values)) > len(values) / 2
    # The thresholds tolerate deleted rows and two concatenated files. A cyclic counter is a feature.
    is_counter = all((np.diff(sample.astype(float)) == 1).mean() > 0.9 for sample in (values[:200], values))
    return is_counter and len(np.unique(values)) >= len(values) / 2


def _has_integer_codes(cells: pa.ChunkedArray) -> bool:
    """Returns whether integers are categorical: some have leading zeros, or more digits than float64 represents."""
    if pa.types.is_integer(cells.type):
        return cells.type.bit_width == 64 and pc.max(cells).as_py() >= 10**15
    if not is_text(cells) or pc.any(pc.match_substring_regex(cells[:200], r"[.,]\d")).as_py():
        return False
    return bool(pc.any(pc.match_substring_regex(cells, r"^\s*(0\d+|\d{16,})\s*$")).as_py())


def _infer_string_column(chunk: TableChunk, name: str, is_required: bool) -> EncodedColumn | str:
    """Implements `infer_column` for strings that Arrow cannot cast to numbers."""
    texts, indices = factorize_column(chunk.table[name])
    sample = [text for text in texts[:1000] if text.lower() not in numbers.NUMERIC_MISSING_MARKERS]
    number_count = sum(map(numbers.is_number, sample))
    units = collections.Counter(match[1] for text in sample if (match := numbers.NUMBER_WITH_UNIT.fullmatch(text)))
    if not is_required and len(sample) > 12 and units.total() > 0.8 * len(sample) and len(units) <= 3:
        column = Column(name, unit=units.most_common()[0][0])  # Any other unit is unparsable: 5 cm is not 5 mm.
    elif number_count == len(sample) or numbers.are_booleans(texts):
        column = Column(name)
    else:
        numeric_row_count = np.bincount(indices)[:1000][[numbers.is_number(text) for text in texts[:1000]]].sum()
        is_mostly_numeric = 2 * numeric_row_count > len(indices) or number_count > max(4, len(sample) / 2)
        if is_required or ID_NAME.fullmatch(name) or not is_mostly_numeric:
            return _infer_categories(name, texts, indices, is_declared=is_required)
        column = Column(name)
    symbols = set(numbers.UNIT_SYMBOL.findall("".join(texts)))
    if len(symbols) > 1:
        raise InputError(
            f"{chunk.source}: column {name!r} mixes {format_items(sorted(symbols))}; use one unit, or see --categories"
        )
    return column, encode_column(chunk, column)[0]


def infer_column(chunk: TableChunk, name: str, is_required: bool) -> EncodedColumn | str:
    """Infers a column's type, and encodes it.

    Args:
      chunk: The whole training table.
      name: The column's name.
      is_required: Whether to keep the column even if it has a high cardinality or identifies the rows.

    Returns:
      The schema entry with the encoded values, or the reason to omit the column.
    """
    cells = chunk.table[name]
    if length := get_list_length(cells):
        column = Column(name, length=length)
        return column, encode_column(chunk, column)[0]
    if not (is_text(cells) or is_numeric(cells.type)):
        return f"its type is {cells.type}"
    if name in chunk.categorical_columns:
        return _infer_categories(name, *factorize_column(cells), is_declared=True)
    cast_values = numbers.try_cast_column(cells, chunk.has_decimal_comma)
    inferred = _infer_string_column(chunk, name, is_required) if cast_values is None else (Column(name), cast_values)
    if isinstance(inferred, str):
        return inferred
    column, values = inferred
    if column.categories:
        return inferred
    if np.isnan(values[0]) and np.isnan(values).all():
        return "it is empty"
    if not is_required and _is_row_identifier(chunk, name, values):
        return "it numbers the rows"
    if not column.unit and _has_integer_codes(cells):
        return _infer_categories(name, *factorize_column(cells), is_declared=is_required)
    return column, _validate_magnitudes(chunk, name, values)
