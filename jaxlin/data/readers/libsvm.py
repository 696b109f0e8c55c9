"""LIBSVM files: `label index:value ...`, with zeros omitted."""

import dataclasses
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxlin.array_types import SparseMatrix
from jaxlin.data import text
from jaxlin.data.dataset import Dataset, Layout, create_dataset
from jaxlin.data.readers.source import Reader, Source, SplitReader
from jaxlin.data.split_names import TRAIN
from jaxlin.errors import InputError, wrap_read_errors
from jaxlin.host import get_host_memory_budget, require_memory
from jaxlin.options import ReadOptions

FEATURES_PATTERN = r"(\s+(qid|\d+):[^\s:,;]+)+\s*(#.*)?"
SINGLE_LABEL_LINE = re.compile(rf"\s*[-+.\deE]+{FEATURES_PATTERN}")
MULTI_LABEL_LINE = re.compile(rf"\s*\d+(,\d+)+{FEATURES_PATTERN}")
# Memory to parse, concatenate and slice the matrix.
BYTES_PER_VALUE = 36
BYTES_PER_ROW = 40


def _reject_multi_label(path: Path, lines: Iterable[str]) -> None:
    if any(MULTI_LABEL_LINE.fullmatch(line.rstrip("\n")) for line in lines if "," in line):
        raise InputError(
            f"{path} is multi-label LIBSVM, which jaxlin does not read: it supports one label per row. Load it with "
            "scikit-learn's load_svmlight_file(multilabel=True), and fit each label by itself"
        )


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    lines = text.read_first_lines(path, options.encoding)
    _reject_multi_label(path, lines if text.get_format_suffix(path) != ".csv" else ())
    return any(SINGLE_LABEL_LINE.fullmatch(line.rstrip("\n")) for line in lines)


def _iter_blocks(path: Path, options: ReadOptions) -> Iterator[tuple[SparseMatrix, np.ndarray]]:
    from sklearn.datasets import load_svmlight_file

    with text.open_text(path, options.encoding) as file:
        for block in text.iter_blocks(file):
            _reject_multi_label(path, block.split("\n") if "," in block else ())
            with wrap_read_errors(path, "LIBSVM"):
                x, y = load_svmlight_file(io.BytesIO(block.encode()), dtype=np.float64, zero_based=True)
            if len(y):
                yield x, y


def _create_chunk(
    x: SparseMatrix, y: np.ndarray, first_index: int, feature_count: int, options: ReadOptions
) -> Dataset:
    """Returns the dataset with the `feature_count` columns of `x` that start at `first_index`."""
    ignored_count = np.count_nonzero((x.indices >= first_index + feature_count) | (x.indices < first_index))
    # These files usually have six significant digits, for which float32 suffices at small magnitudes.
    x = x.astype(np.float32) if np.abs(x.data).max(initial=0) < 1e4 else x
    x.resize(len(y), first_index + feature_count)
    has_integer_labels = np.isfinite(y).all() and (y % 1 == 0).all()
    data = create_dataset(x[:, first_index:], y.astype(int) if has_integer_labels else y, options.memory_gb)
    notes = ("ignored features that the training file did not have",) if ignored_count else ()
    return dataclasses.replace(data, first_index=first_index, notes=notes)


@dataclasses.dataclass(frozen=True)
class LibsvmSplit(SplitReader):
    path: Path

    def read_dataset(self, options: ReadOptions) -> Dataset:
        from scipy import sparse

        matrices = []
        labels = []
        size_bytes = 0
        for x, y in _iter_blocks(self.path, options):
            size_bytes += BYTES_PER_VALUE * x.nnz + BYTES_PER_ROW * len(y)
            require_memory(f"the start of {self.path}", size_bytes, get_host_memory_budget(options.memory_gb))
            matrices.append(x)
            labels.append(y)
        if not matrices:
            raise InputError(f"{self.path} is empty")
        width = max(x.shape[1] for x in matrices)
        for x in matrices:
            x.resize(x.shape[0], width)
        x = sparse.vstack(matrices, "csr")
        first_index = int(x.indices.min(initial=1) > 0)
        return _create_chunk(x, np.concatenate(labels), first_index, width - first_index, options)

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        """Yields chunks of a file that may have fewer or more features than the training file."""
        first_index = layout.first_index
        for x, y in _iter_blocks(self.path, options):
            first_index = int(x.indices.min(initial=1) > 0) if first_index is None else first_index
            yield _create_chunk(x, y, first_index, layout.features, options)


READER = Reader(matches_source, lambda path, *_: Source({TRAIN: LibsvmSplit(path)}))
