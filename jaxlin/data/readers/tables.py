"""Sources for all tabular formats, with one reader for each split that file names or a split column define."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxlin.data.dataset import Dataset, Layout
from jaxlin.data.readers.source import RawInputs, Reader, ReadTableChunks, Source, SplitReader
from jaxlin.data.split_names import TRAIN, group_by_split
from jaxlin.data.tables import assembly, columns, scoring, split_column, training
from jaxlin.data.tables.raw_labels import read_raw_labels
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError
from jaxlin.host import get_host_memory_budget
from jaxlin.options import ReadOptions


@dataclasses.dataclass(frozen=True)
class TableSplit(SplitReader):
    read_table_chunks: ReadTableChunks

    def read_dataset(self, options: ReadOptions) -> Dataset:
        return training.read_dataset(self.read_table_chunks(options, None), options)

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        return scoring.iter_datasets(self.read_table_chunks(options, layout), layout, options, classes)

    def read_inputs(self, options: ReadOptions) -> RawInputs:
        budget = get_host_memory_budget(options.memory_gb)
        chunk = assembly.concatenate_table_chunks(self.read_table_chunks(options, None), budget)
        if len(options.text) != 1:
            raise InputError(f"{chunk.source} is a table; name one column of texts with --text")
        name = chunk.require_column(options.text[0], "text")
        chunk, labels, label = read_raw_labels(chunk, name, options)
        return RawInputs(columns.get_texts(chunk, name).to_pylist(), labels, label)


def _peek_first_chunk(
    read_table_chunks: ReadTableChunks, options: ReadOptions, layout: Layout | None
) -> tuple[TableChunk | None, ReadTableChunks]:
    """Returns the first chunk, and a reader whose next call reuses the open iterator instead of parsing it again."""
    chunks = read_table_chunks(options, layout)
    first_chunk = next(chunks, None)
    open_iterators = [itertools.chain([first_chunk] if first_chunk else [], chunks)]
    return first_chunk, lambda *arguments: open_iterators.pop() if open_iterators else read_table_chunks(*arguments)


def _select_rows(
    read_table_chunks: ReadTableChunks, name: str, values: list[str], options: ReadOptions, layout: Layout | None
) -> Iterator[TableChunk]:
    return (split_column.select_rows(chunk, name, values) for chunk in read_table_chunks(options, layout))


def _split_by_column(
    read_table_chunks: ReadTableChunks, name: str, options: ReadOptions, layout: Layout | None
) -> tuple[dict[str, ReadTableChunks], tuple[str, ...]]:
    """Returns a reader for each split that the column `name` marks, and notes."""
    values = split_column.collect_values(read_table_chunks(options, layout), name)
    if not (splits := split_column.parse_values(name, values)):
        return {TRAIN: read_table_chunks}, ()
    groups, notes = group_by_split(splits)
    readers = {
        split: functools.partial(_select_rows, read_table_chunks, name, group) for split, group in groups.items()
    }
    return dict(readers), (f"column {name!r} gives each row's split", *notes)


def concatenate_readers(readers: list[ReadTableChunks]) -> ReadTableChunks:
    return lambda options, layout: (
        chunk for read_table_chunks in readers for chunk in read_table_chunks(options, layout)
    )


def _choose_split_type(
    first_chunk: TableChunk, options: ReadOptions, layout: Layout | None
) -> Callable[..., SplitReader]:
    if options.text or (layout and not layout.images) or not columns.find_image_columns(first_chunk, options):
        return TableSplit
    from jaxlin.data.readers.image_tables import ImageTableSplit  # Pillow is imported only for images.

    return ImageTableSplit


def open_table(file_splits: Mapping[str, ReadTableChunks], options: ReadOptions, layout: Layout | None) -> Source:
    """Opens a table.

    Args:
      file_splits: The reader of each split that the names of files denote. A split column subdivides the first.
      options: The reading flags.
      layout: A model's layout, or None for training.
    """
    readers = dict(file_splits)
    first_split = next(iter(readers))
    first_chunk, readers[first_split] = _peek_first_chunk(readers[first_split], options, layout)
    if first_chunk is None:
        return Source({split: TableSplit(reader) for split, reader in readers.items()}, is_table=True)
    notes: tuple[str, ...] = ()
    if first_split == TRAIN and (name := split_column.find_candidate(first_chunk, options, layout)):
        column_splits, notes = _split_by_column(readers.pop(TRAIN), name, options, layout)
        for split, reader in column_splits.items():
            readers[split] = concatenate_readers([readers[split], reader]) if split in readers else reader
    create_split = _choose_split_type(first_chunk, options, layout)
    return Source({split: create_split(reader) for split, reader in readers.items()}, notes, is_table=True)


def create_reader(
    matches_source: Callable[[Path, ReadOptions, Layout | None], bool],
    read_table_chunks: Callable[[Path, ReadOptions, Layout | None], Iterator[TableChunk]],
) -> Reader:
    """Returns the reader of a table format, given the function that yields a file's chunks."""

    def open_source(path: Path, options: ReadOptions, layout: Layout | None) -> Source:
        return open_table({TRAIN: functools.partial(read_table_chunks, path)}, options, layout)

    return Reader(matches_source, open_source, read_table_chunks)
