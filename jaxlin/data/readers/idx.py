"""IDX files, the format of MNIST and Fashion-MNIST."""

import dataclasses
import gzip
import io
import math
import re
from pathlib import PurePosixPath

import numpy as np

from jaxlin.data.dataset import Dataset, create_dataset
from jaxlin.data.readers.members import Members
from jaxlin.data.split_names import TEST, VALIDATION, parse_split
from jaxlin.errors import InputError, wrap_read_errors
from jaxlin.host import require_memory

DTYPE_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
IMAGE_FILE_NAME = re.compile(r"(.*)images([-.])idx3(-ubyte)?(\.gz)?", re.IGNORECASE)


def _parse_array(name: PurePosixPath, content: bytes, budget: float) -> np.ndarray:
    with wrap_read_errors(name, "IDX"):
        # Browsers often decompress a download and keep its name, so gzip is detected by its magic number.
        file = gzip.open(io.BytesIO(content)) if content[:2] == b"\x1f\x8b" else io.BytesIO(content)  # noqa: SIM115
        magic = file.read(4)
        if magic[:2] != b"\0\0" or magic[2] not in DTYPE_BY_CODE:
            raise InputError(f"{name} is not an IDX file")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        dtype = np.dtype(DTYPE_BY_CODE[magic[2]])
        size_bytes = math.prod(shape) * dtype.itemsize
        require_memory(f"loading {name}", size_bytes, budget)
        buffer = file.read(size_bytes)
        if len(buffer) < size_bytes:
            raise InputError(f"{name} is cut: it has {len(buffer):,} of its {size_bytes:,} bytes")
        return np.frombuffer(buffer, dtype).reshape(shape)


def get_label_paths(image_path: PurePosixPath) -> list[PurePosixPath]:
    """Returns the candidate paths of the label file, or [] if `image_path` is not named as an IDX image file."""
    if not (match := IMAGE_FILE_NAME.fullmatch(image_path.name)):
        return []
    name = f"{match[1]}labels{match[2]}idx1{match[3] or ''}"
    return [image_path.with_name(name), image_path.with_name(f"{name}.gz")]


def read_dataset(members: Members, budget: float) -> Dataset | None:
    """Returns the IDX dataset in `members`, or None if there is none. `budget` is in bytes."""

    def read_split(image_path: PurePosixPath) -> Dataset:
        label_path = next((path for path in get_label_paths(image_path) if path in members), None)
        y = _parse_array(label_path, members[label_path](), budget).astype(int) if label_path else None
        return create_dataset(_parse_array(image_path, members[image_path](), budget), y)

    # A directory may contain both a compressed and an uncompressed copy of a file.
    paths = list({str(path).removesuffix(".gz"): path for path in members if get_label_paths(path)}.values())
    test_paths = [path for path in paths if parse_split(path.name.lower().replace("t10k", TEST)) in (VALIDATION, TEST)]
    training_paths = [path for path in paths if path not in test_paths]
    if len(training_paths) > 1 or len(test_paths) > 1:
        raise InputError(
            f"there are several IDX datasets here; name one directory or file: {', '.join(map(str, paths))}"
        )
    if training_paths and test_paths:
        return dataclasses.replace(read_split(training_paths[0]), test=read_split(test_paths[0]))
    return read_split(paths[0]) if paths else None
