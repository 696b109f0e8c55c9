"""A table with a column of encoded images, as Hugging Face stores them in Parquet."""

import dataclasses
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlin.data.dataset import Dataset, Layout, format_omission
from jaxlin.data.readers.images import ImageSplit
from jaxlin.data.readers.source import RawInputs, ReadTableChunks, SplitReader
from jaxlin.data.tables import assembly, columns, label_column, targets, training
from jaxlin.data.tables.raw_labels import read_raw_labels
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError, format_items
from jaxlin.host import get_host_memory_budget
from jaxlin.options import ReadOptions


def _select_image_column(chunk: TableChunk, options: ReadOptions) -> str:
    names = columns.find_image_columns(chunk, options)
    if len(names) != 1:
        raise InputError(
            f"{chunk.source} must have one column of images, not {format_items(names)}; see --ignore_columns"
        )
    return names[0]


def _open_images(chunk: TableChunk, name: str) -> ImageSplit:
    cells = chunk.table[name]
    contents = pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells
    if contents.null_count:
        raise chunk.create_cell_error(name, contents.is_null().to_numpy(), "holds no image bytes")
    members = {PurePosixPath(f"row {chunk.row_offset + row + 1}"): cell.as_py for row, cell in enumerate(contents)}
    return ImageSplit(members, dict.fromkeys(members, ""))


@dataclasses.dataclass(frozen=True)
class ImageTableSplit(SplitReader):
    read_table_chunks: ReadTableChunks

    def read_dataset(self, options: ReadOptions) -> Dataset:
        budget = get_host_memory_budget(options.memory_gb)
        chunk = assembly.concatenate_table_chunks(self.read_table_chunks(options, None), budget)
        name = _select_image_column(chunk, options)
        labeled = training.read_targets(chunk, options, {name})
        data = _open_images(labeled.chunk, name).read_dataset(options)
        notes = labeled.chunk.notes + data.notes
        if unused_names := [feature_name for feature_name in labeled.feature_names if feature_name != name]:
            notes += (format_omission(format_items(unused_names), f"the images in {name!r} are the features"),)
        return dataclasses.replace(data, y=labeled.y, groups=labeled.groups, files=None, notes=notes)

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        for chunk in self.read_table_chunks(options, layout):
            name = _select_image_column(chunk, options)
            has_label = options.label is not None or len(chunk.data_columns) > 1
            label = label_column.select_label(chunk, chunk.data_columns, options, {name}) if has_label else None
            start = 0
            for data in _open_images(chunk, name).iter_chunks(layout, classes, options):
                rows = chunk.select_rows(slice(start, start + data.rows))
                y, label_mask, _ = targets.read_labels(rows, label, classes) if label else (None, None, 0)
                yield dataclasses.replace(data, y=y, label_mask=label_mask, files=None)
                start += data.rows

    def read_inputs(self, options: ReadOptions) -> RawInputs:
        budget = get_host_memory_budget(options.memory_gb)
        chunk = assembly.concatenate_table_chunks(self.read_table_chunks(options, None), budget)
        name = _select_image_column(chunk, options)
        chunk, labels, label = read_raw_labels(chunk, name, options)
        return RawInputs(_open_images(chunk, name).read_inputs(options).inputs, labels, label)
