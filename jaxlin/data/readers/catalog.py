"""Named datasets: digits from scikit-learn's package, four direct downloads, and TensorFlow Datasets."""

import importlib.util
import os
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jaxlin.data.dataset import Dataset, Images
from jaxlin.data.readers import arrays, cifar, idx, members
from jaxlin.data.readers.remote_files import REMOTE_FILES
from jaxlin.data.readers.source import Source, wrap_dataset
from jaxlin.errors import InputError
from jaxlin.files import atomic, get_cache_directory
from jaxlin.host import get_host_memory_budget
from jaxlin.options import ReadOptions

DATASET_NAMES = ("digits", *REMOTE_FILES)
FASHION_MNIST_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
LOCAL_COPY_HELP = "If you have a copy, specify its directory or archive with --data=PATH"


def _load_digits() -> Dataset:
    # This is the file that `sklearn.datasets.load_digits` reads. Importing scikit-learn takes longer than a fit.
    spec = importlib.util.find_spec("sklearn")
    assert spec and spec.origin
    table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    return Dataset(table[:, :-1].copy(), table[:, -1].astype(int), images=Images((8, 8, 1), False))


def _download_files(name: str, download_directory: Path) -> dict[str, Path]:
    from jaxlin.data.readers import download

    paths = {}
    for url, size_bytes, checksum in REMOTE_FILES[name]:
        filename = PurePosixPath(url).name
        paths[filename] = download_directory / filename
        try:
            download.fetch_file(url, paths[filename], size_bytes, checksum)
        except InputError as error:
            raise InputError(f"the download of {name} failed at {url} ({error}). {LOCAL_COPY_HELP}") from None
    return paths


def _convert_to_npz(name: str, downloads: dict[str, Path], output_path: Path, budget: float) -> None:
    if name.startswith("cifar"):
        data = cifar.read_dataset(members.read_archive(Path(*downloads.values()), budget))
    else:
        files: members.Members = {PurePosixPath(filename): path.read_bytes for filename, path in downloads.items()}
        data = idx.read_dataset(files, budget)
    assert data and data.test and data.images
    class_names = FASHION_MNIST_CLASSES if name == "fashion_mnist" else data.class_names
    entries: dict[str, Any] = {"class_names": class_names} if class_names else {}
    for split, rows in (("train", data), ("test", data.test)):
        entries[f"x_{split}"] = rows.x.reshape(-1, *data.images.shape)
        entries[f"y_{split}"] = rows.y
    with atomic(output_path) as file:
        np.savez(file, **entries)


def _open_cached_dataset(name: str, memory_gb: float | None) -> Source:
    path = get_cache_directory("data") / f"{name}.npz"
    if not path.exists():
        import filelock

        download_directory = get_cache_directory(f"downloads/{name}")
        with filelock.FileLock(download_directory / ".lock"):  # Concurrent processes wait for a single download.
            if not path.exists():
                downloads = _download_files(name, download_directory)
                _convert_to_npz(name, downloads, path, get_host_memory_budget(memory_gb))
                for download_path in downloads.values():
                    download_path.unlink()
    return arrays.open_npz(path, memory_gb)


def is_catalog_dataset(name: str) -> bool:
    """Returns whether `name` is a named dataset. An existing path takes precedence, unless it is a run directory."""
    is_local_data = os.path.exists(name) and not os.path.exists(os.path.join(name, "config.json"))
    return (name in DATASET_NAMES or name.startswith("tfds:")) and not is_local_data


def _require_tfds(name: str) -> None:
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise InputError(
            f"{name} needs the package tensorflow-datasets, which is not installed; it cannot be on Python 3.15. "
            f"Install jaxlin on Python 3.14, or give --data a path or one of {', '.join(DATASET_NAMES)}"
        )


def open_source(name: str, options: ReadOptions) -> Source:
    if name == "digits":
        return wrap_dataset(_load_digits())
    if name.startswith("tfds:"):
        _require_tfds(name)
    name = name.removeprefix("tfds:")
    if name in REMOTE_FILES:
        return _open_cached_dataset(name, options.memory_gb)
    from jaxlin.data.readers import tfds_datasets

    return tfds_datasets.open_source(name, options.memory_gb)
