"""Conversion of a caller's arrays, texts, data frames and datasets to the features that a model expects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlin.data.dataset import Dataset, Layout, concatenate_chunks
from jaxlin.errors import InputError
from jaxlin.options import ReadOptions

if TYPE_CHECKING:
    import pyarrow as pa


def is_text_sequence(x: Any) -> bool:
    """Returns whether `x` is a list, tuple, 1-D array or series whose first non-missing value is a string."""
    if not (isinstance(x, list | tuple) or len(getattr(x, "shape", ())) == 1):
        return False
    present_values = (value for value in x if value is not None and value == value)  # NaN differs from itself.
    return isinstance(next(present_values, None), str)


def create_text_table(texts: object, column_name: str) -> pa.Table:
    import pyarrow as pa  # PyArrow is imported only for tables.

    try:
        return pa.table({column_name: pa.array(texts, from_pandas=True)})
    except pa.ArrowException as error:
        raise InputError(f"texts must all be strings ({error})") from None


def create_table(cells: np.ndarray, column_names: Sequence[str]) -> pa.Table:
    """Returns an Arrow table of the columns of `cells`, which may be of mixed types."""
    import pyarrow as pa

    from jaxlin.data.tables.typed import convert_values

    return pa.table([convert_values(np.ascontiguousarray(column)) for column in cells.T], list(column_names))


def conform_table(data: Dataset, layout: Layout) -> Dataset:
    """Re-encodes a loaded table with `layout.schema`, if it has all of those columns. Other data is unchanged."""
    source = data.schema
    target = layout.schema
    if not (source and target) or source.columns == target.columns:
        return data
    if not {column.name for column in target.columns} <= {column.name for column in source.columns}:
        return data
    from jaxlin.data.tables import schema_conversion

    return schema_conversion.convert_rows(data, target)


def convert_input(x: object, layout: Layout, convert_array: Callable[[object, None, None], Dataset]) -> Dataset:
    """Converts new rows in the same way as the training rows.

    Args:
      x: An array-like, a sequence of texts, a data frame or a dataset. Table columns are matched by name.
      layout: The input specification of the training rows.
      convert_array: Converts input that is not a table. It has the signature of `create_dataset`.
    """
    if isinstance(x, Dataset):
        return conform_table(x, layout)
    if layout.schema and layout.schema.single_text_column and is_text_sequence(x):
        x = create_text_table(x, layout.schema.single_text_column)
    if not (layout.schema and hasattr(x, "columns")):
        return convert_array(x, None, None)
    from jaxlin.data.tables import scoring, typed

    chunks = list(scoring.iter_datasets([typed.convert_frame(x)], layout, ReadOptions(), None))
    if not chunks:
        raise InputError("the data is empty: the frame has no rows")
    return concatenate_chunks(chunks)
