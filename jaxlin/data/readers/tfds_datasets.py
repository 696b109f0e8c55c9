"""`tfds:NAME`: any classification dataset in TensorFlow Datasets (TFDS) whose examples have a fixed shape."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import requests
import tensorflow_datasets as tfds

from jaxlin.data.dataset import Dataset, concatenate_chunks, create_dataset
from jaxlin.data.readers.source import LoadedSplit, Source
from jaxlin.data.split_names import group_by_split, parse_split
from jaxlin.errors import InputError, format_items
from jaxlin.host import get_host_memory_budget, require_memory

FILE_FORMATS = ("parquet", "array_record")  # New datasets use Parquet, as the array-record package is Linux-only.
PACKAGE_BY_MODULE = {"cv2": "opencv-python", "skimage": "scikit-image", "tensorflow": "jaxlin's tensorflow extra"}


def _find_missing_module(error: BaseException | None) -> str | None:
    """Returns the module of an ImportError in the exception chain, as TFDS wraps the original error."""
    while error is not None:
        if isinstance(error, ImportError) and error.name:
            return error.name.partition(".")[0]
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def _wrap_tfds_errors(name: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (InputError, MemoryError):
        raise
    except tfds.core.registered.DatasetNotFoundError:
        raise InputError(f"TensorFlow Datasets has no dataset named {name!r}") from None
    except Exception as error:
        if module := _find_missing_module(error):
            raise InputError(f"{name} needs {module}: install {PACKAGE_BY_MODULE.get(module, module)}") from None
        raise InputError(f"TensorFlow Datasets could not prepare {name}: {str(error).strip()[:300]}") from error


def _find_supervised_keys(name: str, info: tfds.core.DatasetInfo, is_prepared: bool) -> tuple[str, str]:
    """Returns the keys of the features and the label, or raises an InputError if `info` does not suit a classifier."""
    keys = (info.supervised_keys or ("image", "label"))[:2]
    if not all(isinstance(key, str) and key in info.features for key in keys):
        raise InputError(f"{name} is no classification set: it has the features {format_items(info.features)}")
    inputs, label = (info.features[key].get_tensor_info() for key in keys)
    if isinstance(label, dict) or label.shape or np.dtype(label.np_dtype).kind == "f":
        raise InputError(f"{name} is no classification set: its target {keys[1]!r} is not one class for each example")
    for tensor_info in inputs.values() if isinstance(inputs, dict) else [inputs]:
        if isinstance(tensor_info, dict) or np.dtype(tensor_info.np_dtype).kind not in "biuf":
            raise InputError(f"the examples of {name} are not numbers: {keys[0]!r} holds text or nested values")
        if None in tensor_info.shape and not is_prepared:
            raise InputError(f"the examples of {name} differ in shape: {keys[0]!r} is described as {tensor_info.shape}")
    return keys


def _require_reachable(name: str, builder: tfds.core.DatasetBuilder) -> None:
    """Fails fast when offline, where TFDS would retry for minutes. A slow server is not an error."""
    for url in [url for url in builder.url_infos or () if url.startswith("http")][:1]:
        try:
            with contextlib.suppress(requests.ReadTimeout):
                requests.head(url, timeout=(15, 1))
        except requests.RequestException as error:
            raise InputError(f"cannot download {name} from {url} ({type(error).__name__})") from None


def _load_examples(name: str, source: Sequence[Mapping[str, object]], keys: tuple[str, str], budget: float) -> Dataset:
    x = None
    y = []
    for row in range(len(source)):
        features, label = map(source[row].get, keys)
        features = np.hstack(list(features.values())) if isinstance(features, dict) else np.asarray(features)
        if x is None:
            require_memory(f"loading {name}", len(source) * features.nbytes, budget)
            x = np.empty((len(source), *features.shape), features.dtype)
        if features.shape != x.shape[1:]:
            raise InputError(f"the examples of {name} differ in shape: {x.shape[1:]} and {features.shape}")
        x[row] = features
        y.append(label)
    return create_dataset(x, y)


def open_source(name: str, memory_gb: float | None) -> Source:
    with _wrap_tfds_errors(name):
        builder = tfds.builder(name, try_gcs=False, data_dir=os.environ.get("TFDS_DATA_DIR"))
        keys = _find_supervised_keys(name, builder.info, builder.is_prepared())
        if not builder.is_prepared():
            _require_reachable(name, builder)
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(file_format=FILE_FORMATS[0], download_config=config)
        info = builder.info
        if info.file_format.value not in FILE_FORMATS:
            raise InputError(f"{name} was prepared as {info.file_format.value}; set TFDS_DATA_DIR to a new directory")

        class_names = tuple(getattr(info.features[keys[1]], "names", ())) or None

        def load_split(split_names: list[str]) -> LoadedSplit:
            datasets = [
                _load_examples(name, builder.as_data_source(split=split_name), keys, get_host_memory_budget(memory_gb))
                for split_name in split_names
            ]
            return LoadedSplit(dataclasses.replace(concatenate_chunks(datasets), class_names=class_names))

        groups, notes = group_by_split({split_name: parse_split(split_name) for split_name in info.splits})
        return Source({split: load_split(split_names) for split, split_names in groups.items()}, notes)
