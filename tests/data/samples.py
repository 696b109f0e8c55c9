"""Writes small datasets in the official CIFAR and IDX layouts."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 3072), np.uint8)
LABELS = np.arange(24) % 3
GRAY_IMAGES = PIXELS[:, :20].reshape(24, 4, 5)
BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def write_cifar10(directory, pickle_protocol=None):
    """Writes 20 training and 4 test images, as pickles if `pickle_protocol` is set and otherwise as binary files."""
    directory = Path(directory)
    directory.mkdir()
    for name, x, y in zip(BATCH_NAMES, np.split(PIXELS, 6), np.split(LABELS, 6), strict=True):
        if pickle_protocol:
            (directory / name).write_bytes(pickle.dumps({b"data": x, b"labels": y.tolist()}, pickle_protocol))
        else:
            (directory / f"{name}.bin").write_bytes(np.column_stack([y, x]).astype(np.uint8).tobytes())
    (directory / "batches.meta.txt").write_text("ant\nbee\ncat\n\n")
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": ["ant", "bee", "cat"]}))
    return directory


def write_cifar100(directory):
    directory = Path(directory)
    directory.mkdir()
    records = np.column_stack([np.full(24, 19), LABELS, PIXELS]).astype(np.uint8)
    (directory / "train.bin").write_bytes(records[:20].tobytes())
    (directory / "test.bin").write_bytes(records[20:].tobytes())
    return directory


def write_mnist(directory):
    directory = Path(directory)
    directory.mkdir()
    for split, rows in (("train", slice(20)), ("t10k", slice(20, None))):
        for name, array in (("images-idx3", GRAY_IMAGES[rows]), ("labels-idx1", LABELS[rows])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (directory / f"{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.astype(np.uint8).tobytes())
            )
    return directory


def assert_matches_sample(data, x):
    np.testing.assert_array_equal(np.concatenate([data.x, data.test.x]), x.reshape(24, -1))
    assert (len(data.x), data.x.dtype, [*data.y, *data.test.y]) == (20, np.uint8, LABELS.tolist())
