"""CIFAR-10 and CIFAR-100, in the official binary and Python layouts."""

import dataclasses
import io
import pickle
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxlin.data.dataset import Dataset, Images, validate_row_values
from jaxlin.data.readers.members import Members
from jaxlin.errors import InputError, wrap_read_errors


class _FileSet(NamedTuple):
    training_names: list[str]
    test_name: str
    metadata_name: str  # The file of class names.
    label_bytes: int  # Before each image in a binary file; 0 for a pickle.


IMAGE_BYTES = 3072
IMAGE_LAYOUT = Images((3, 32, 32), channels_first=True)
CIFAR10_BATCH_NAMES = [f"data_batch_{number}" for number in range(1, 6)]
FILE_SETS = (
    _FileSet([f"{name}.bin" for name in CIFAR10_BATCH_NAMES], "test_batch.bin", "batches.meta.txt", 1),
    _FileSet(CIFAR10_BATCH_NAMES, "test_batch", "batches.meta", 0),
    _FileSet(["train.bin"], "test.bin", "fine_label_names.txt", 2),
    _FileSet(["train"], "test", "meta", 0),
)


class _NumpyStub:
    """Replaces NumPy's array and dtype during unpickling. It only records its arguments and state."""

    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only built-in containers and byte arrays. It never calls a function that the file references."""

    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _NumpyStub
        if (module, name) == ("_codecs", "encode"):  # Python 3 pickles bytes this way in protocols 0 to 2.
            return lambda text, _: text.encode("latin1")
        raise InputError(f"refused to load a pickle that calls {module}.{name}: it is not a CIFAR batch")


def _load_pickle(content: bytes) -> dict[str, Any]:
    entries = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
    return {_decode_text(key): value for key, value in entries.items()}


def _decode_text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _parse_batch(name: PurePosixPath, content: bytes, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    with wrap_read_errors(name, "a CIFAR batch"):
        if label_bytes:
            if not content or len(content) % (label_bytes + IMAGE_BYTES):
                raise InputError(f"{name} is cut: {len(content):,} bytes is not a whole number of images")
            records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
            return records[:, label_bytes:], records[:, label_bytes - 1]
        batch = _load_pickle(content)
        array = batch["data"]
        if array.state:  # From `_reconstruct`.
            dtype, is_fortran_order, buffer = array.state[2:5]
        else:  # From `_frombuffer`.
            buffer, dtype = array.arguments[:2]
            is_fortran_order = array.arguments[3] != "C"
        if _decode_text(dtype.arguments[0]) != "u1" or is_fortran_order:
            raise InputError(f"{name} must hold its pixels as rows of uint8")
        x = np.frombuffer(buffer, np.uint8).reshape(-1, IMAGE_BYTES)
        return x, validate_row_values(batch.get("fine_labels", batch.get("labels")), len(x), "labels")


def _read_batches(members: Members, names: list[PurePosixPath], label_bytes: int) -> Dataset:
    x, y = zip(*(_parse_batch(name, members[name](), label_bytes) for name in names), strict=True)
    return Dataset(np.concatenate(x), np.concatenate(y).astype(int), images=IMAGE_LAYOUT)


def _parse_class_names(name: PurePosixPath, content: bytes) -> tuple[str, ...]:
    with wrap_read_errors(name, "CIFAR's class names"):
        if name.suffix == ".txt":
            return tuple(content.decode().split())
        metadata = _load_pickle(content)
        return tuple(map(_decode_text, metadata.get("fine_label_names") or metadata["label_names"]))


def is_batch(name: str) -> bool:
    """Returns whether `name` identifies a batch. The names `train` and `test` are too generic for that."""
    return any(name in (*file_set.training_names, file_set.test_name) for file_set in FILE_SETS[:3])


def read_dataset(members: Members) -> Dataset | None:
    """Returns the CIFAR dataset in `members`, or None if there is none. A single batch is also a dataset."""
    for training_names, test_name, metadata_name, label_bytes in FILE_SETS:
        batch_paths = [path for path in members if path.name in (*training_names, test_name)]
        if not batch_paths:
            continue
        if len(members) == 1:
            return _read_batches(members, batch_paths, label_bytes)
        directory = batch_paths[0].parent
        if missing := [name for name in training_names if directory / name not in members]:
            raise InputError(f"the CIFAR files are incomplete: {', '.join(missing)} missing beside {batch_paths[0]}")
        test_path = directory / test_name
        metadata_path = directory / metadata_name
        return dataclasses.replace(
            _read_batches(members, [directory / name for name in training_names], label_bytes),
            test=_read_batches(members, [test_path], label_bytes) if test_path in members else None,
            class_names=_parse_class_names(metadata_path, members[metadata_path]())
            if metadata_path in members
            else None,
        )
    return None
