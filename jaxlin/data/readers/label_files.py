"""Labels or groups in a separate file."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxlin.data import text
from jaxlin.data.dataset import Dataset, Layout, validate_row_values
from jaxlin.data.readers import arrays
from jaxlin.data.readers.source import RawInputs, SplitReader
from jaxlin.errors import InputError, format_items
from jaxlin.host import get_host_memory_budget, require_memory
from jaxlin.options import ReadOptions

BYTES_PER_LINE = 100  # Memory overhead, in addition to the line's text.


def _read_lines(path: Path, options: ReadOptions) -> list[str]:
    lines: list[str] = []
    with text.open_text(path, options.encoding) as file:
        for block_count, block in enumerate(text.iter_blocks(file)):
            size_bytes = block_count * text.BLOCK_CHARACTERS + (len(lines) + block.count("\n")) * BYTES_PER_LINE
            require_memory(f"the start of {path}", size_bytes, get_host_memory_budget(options.memory_gb))
            lines += filter(None, (line.strip().strip('"') for line in block.split("\n")))
    return lines


def _require_one_column(lines: list[str], path: Path) -> None:
    """Rejects lines such as `17,cat`, each of which would become a distinct class."""
    for separator in ",;\t":
        if len(lines) > 2 and all(separator in line for line in lines) and len(set(lines)) == len(lines):
            raise InputError(
                f"{path} must have one value on each line, but has several columns: {format_items(lines, 2)}"
            )


def read_column(source: str, row_count: int | None, role: str, options: ReadOptions) -> np.ndarray:
    """Reads one value for each row: from a .npy file, or from text with a value on each line and an optional header.

    Args:
      source: The file's path.
      row_count: The expected number of values, or None if it is unknown.
      role: "labels" or "groups", for messages.
      options: Specifies the encoding and the memory budget.
    """
    path = Path(source)
    if not path.is_file():
        raise InputError(f"{source!r} is no file of {role}")
    if path.suffix.lower() == ".npy":
        values = np.array(arrays.load_npy(path))
    else:
        from jaxlin.data.tables import label_column, targets  # Arrow is imported only for text files.

        lines = _read_lines(path, options)
        _require_one_column(lines, path)
        if row_count is None:
            may_have_header = bool(lines) and lines[0].casefold() in (*label_column.LABEL_NAMES, "y")
        else:
            may_have_header = len(lines) == row_count + 1
        has_header = may_have_header and lines[0] not in lines[1:]
        values = targets.parse_label_lines(lines[1:] if has_header else lines, source)
    return validate_row_values(values, len(values) if row_count is None else row_count, f"{role} in {source}")


@dataclasses.dataclass(frozen=True)
class LabelFileSplit(SplitReader):
    """A split whose labels come from another file."""

    features: SplitReader
    labels_path: str

    def _add_labels_option(self, options: ReadOptions) -> ReadOptions:
        return dataclasses.replace(options, labels=self.labels_path)

    def read_dataset(self, options: ReadOptions) -> Dataset:
        data = self.features.read_dataset(self._add_labels_option(options))
        return dataclasses.replace(data, y=read_column(self.labels_path, data.rows, "labels", options))

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        chunks = self.features.iter_chunks(layout, classes, self._add_labels_option(options))
        chunk = next(chunks, None)
        start = 0
        labels = None
        while chunk:
            next_chunk = next(chunks, None)
            if labels is None:  # The row count, which reveals a header, is known only if there is one chunk.
                labels = read_column(self.labels_path, None if next_chunk else chunk.rows, "labels", options)
            stop = start + chunk.rows
            if len(labels) < stop or not next_chunk:
                validate_row_values(labels, stop, f"labels in {self.labels_path}")
            yield dataclasses.replace(chunk, y=labels[start:stop], label_mask=None)
            chunk = next_chunk
            start = stop

    def read_inputs(self, options: ReadOptions) -> RawInputs:
        inputs = self.features.read_inputs(self._add_labels_option(options)).inputs
        return RawInputs(inputs, read_column(self.labels_path, len(inputs), "labels", options))


def attach_labels(split: SplitReader, labels_path: str | None) -> SplitReader:
    return LabelFileSplit(split, labels_path) if labels_path else split
