"""The labels of a table whose texts or images are read without encoding."""

import numpy as np

from jaxlin.data.tables import label_column, targets
from jaxlin.data.tables.table_chunk import TableChunk, find_column
from jaxlin.options import ReadOptions


def read_raw_labels(
    chunk: TableChunk, input_name: str, options: ReadOptions
) -> tuple[TableChunk, np.ndarray | None, str | None]:
    """Returns the rows that have a label, their labels, and the label column; or all rows if that column is absent."""
    if options.labels or (options.label and not find_column(chunk.column_names, options.label)):
        return chunk, None, None
    label = label_column.select_label(chunk, chunk.data_columns, options, {input_name})
    labels, is_present, _ = targets.read_labels(chunk, label)
    return chunk.select_rows(is_present), labels[is_present], label
