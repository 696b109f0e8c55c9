"""The interface of readers: a source has named splits, and each is read for training or for an existing model."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxlin.data.dataset import Dataset, Layout
from jaxlin.data.split_names import TEST, TRAIN, VALIDATION
from jaxlin.errors import InputError
from jaxlin.options import ReadOptions

if TYPE_CHECKING:
    from jaxlin.data.tables.table_chunk import TableChunk

type ReadTableChunks = Callable[[ReadOptions, Layout | None], Iterator[TableChunk]]


class RawInputs(NamedTuple):
    """The rows of a split before any feature is computed."""

    inputs: Sequence[str] | Sequence[Callable[[], np.ndarray]]  # Texts, or functions that return [height, width, 3].
    labels: np.ndarray | None
    label_column: str | None = None


class SplitReader(abc.ABC):
    """Reads one split of a source."""

    @abc.abstractmethod
    def read_dataset(self, options: ReadOptions) -> Dataset:
        """Reads all rows as training rows, and infers their layout."""

    @abc.abstractmethod
    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        """Yields consecutive rows, encoded for a model that has this layout and these classes."""

    def read_inputs(self, options: ReadOptions) -> RawInputs:
        """Reads the original texts or images."""
        data = self.read_dataset(options)
        if not data.images:
            raise InputError("the data holds neither images nor a table of texts")
        images = np.broadcast_to(data.images.unflatten_rows(data.x)[..., :3], (data.rows, *data.images.size[:2], 3))
        return RawInputs([image.copy for image in images], data.y)


@dataclasses.dataclass(frozen=True)
class LoadedSplit(SplitReader):
    """A split of arrays, which need no encoding."""

    data: Dataset

    def read_dataset(self, options: ReadOptions) -> Dataset:
        return self.data

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        yield self.data


class Source(NamedTuple):
    splits: Mapping[str, SplitReader]  # Data without named splits has only TRAIN.
    notes: tuple[str, ...] = ()
    is_table: bool = False
    promotes_validation: bool = True  # Whether a validation split serves as the test set if there is none.


class Reader(NamedTuple):
    """A file format. The layout is a model's, or None for training."""

    matches_source: Callable[[Path, ReadOptions, Layout | None], bool]
    open_source: Callable[[Path, ReadOptions, Layout | None], Source]
    # Only for tabular formats.
    read_table_chunks: "Callable[[Path, ReadOptions, Layout | None], Iterator[TableChunk]] | None" = None


def wrap_dataset(data: Dataset) -> Source:
    """Returns the source of a loaded dataset and its held-out rows."""
    training = dataclasses.replace(data, validation=None, test=None)
    splits = {TRAIN: training, VALIDATION: data.validation, TEST: data.test}
    return Source({split: LoadedSplit(rows) for split, rows in splits.items() if rows})
