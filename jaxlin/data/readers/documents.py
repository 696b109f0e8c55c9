"""Text datasets with one .txt file per example and one directory per class."""

import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from jaxlin.data import text
from jaxlin.data.dataset import Dataset, Layout, format_omission
from jaxlin.data.readers import class_directories
from jaxlin.data.readers.class_directories import FileLabels
from jaxlin.data.readers.members import Members
from jaxlin.data.readers.source import RawInputs, Source, SplitReader
from jaxlin.data.readers.tables import TableSplit
from jaxlin.data.tables import typed
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

FILES_PER_CHUNK = 2000


def _decode_file(members: Members, name: PurePosixPath, encoding: str | None) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(members[name]()), encoding or "utf-8-sig").read()
    except UnicodeError:
        raise text.create_encoding_error(name, encoding) from None


def _read_table_chunks(
    members: Members, labels: FileLabels, options: ReadOptions, layout: Layout | None
) -> Iterator[TableChunk]:
    for names in itertools.batched(labels, FILES_PER_CHUNK):
        texts = [_decode_file(members, name, options.encoding) for name in names]
        classes = pa.array([labels[name] for name in names], pa.string())
        yield typed.create_text_chunk(texts, "the directory", options, layout, classes)


@dataclasses.dataclass(frozen=True)
class DocumentSplit(SplitReader):
    members: Members
    labels: FileLabels

    @property
    def _table(self) -> TableSplit:
        return TableSplit(functools.partial(_read_table_chunks, self.members, self.labels))

    def read_dataset(self, options: ReadOptions) -> Dataset:
        if not options.labels:
            class_directories.require_classes(self.labels)
        return self._table.read_dataset(options)

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        if not (layout.schema and layout.schema.single_text_column):
            raise InputError("these are text files, but the model was not trained on one column of text")
        names = map(str, self.labels)
        for chunk in self._table.iter_chunks(layout, classes, options):
            yield dataclasses.replace(chunk, files=tuple(itertools.islice(names, chunk.rows)))

    def read_inputs(self, options: ReadOptions) -> RawInputs:
        return self._table.read_inputs(options)


def open_documents(members: Members, names: list[PurePosixPath], is_archive: bool) -> Source:
    """Opens the text files `names`. Those outside the class directories, such as a README, are omitted."""
    splits, notes = class_directories.assign_files(names, is_archive)
    unused_names = members.keys() - set(names)
    for labels in splits.values():
        if any(labels.values()):
            unused_names |= {name for name, label in labels.items() if label is None}
    if unused_names:
        notes += (
            format_omission(format_items(sorted(map(str, unused_names)), 3), "not a .txt file in a class directory"),
        )
    readers = {
        split: DocumentSplit(members, {name: label for name, label in labels.items() if name not in unused_names})
        for split, labels in splits.items()
    }
    return Source(readers, notes, is_table=True)
