"""The host memory usage of features. A memory-mapped file counts as 0, because the OS can evict its pages."""

import mmap
from collections.abc import Iterator

import numpy as np

from jaxlin.array_types import Matrix
from jaxlin.data import sparse
from jaxlin.data.dataset import Dataset


def _is_memory_mapped(array: object) -> bool:
    return isinstance(array, mmap.mmap) or (isinstance(array, np.ndarray) and _is_memory_mapped(array.base))


def count_resident_bytes(x: Matrix) -> int:
    is_resident = sparse.is_sparse(x) or (isinstance(x, np.ndarray) and not _is_memory_mapped(x))
    return sparse.count_bytes(x) if is_resident else 0


def _iter_matrices(data: Dataset) -> Iterator[Matrix]:
    for split in filter(None, (data, data.validation, data.test, *data.extra_tests)):
        yield from split.layers.values() if split.layers else [split.x]


def count_dataset_bytes(data: Dataset) -> int:
    """Returns the host memory usage of the features of all splits, and of `data.cells`."""
    feature_bytes = sum(map(count_resident_bytes, _iter_matrices(data)))
    return feature_bytes + sum(cells.nbytes for cells in data.cells.values())
