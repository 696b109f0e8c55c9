"""Array files: .npy, .npz and safetensors."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jaxlin.data.dataset import Dataset, Layout, create_dataset, format_omission, validate_row_values
from jaxlin.data.layers import ONLY_FOR_PROBE, create_layered_dataset
from jaxlin.data.readers.source import LoadedSplit, Reader, Source, wrap_dataset
from jaxlin.data.split_names import TEST, TRAIN, VALIDATION, is_split_name, parse_split
from jaxlin.data.tensors import get_bfloat16_dtype
from jaxlin.errors import InputError, format_items, wrap_read_errors
from jaxlin.host import get_host_memory_budget, require_memory
from jaxlin.options import ReadOptions

FEATURE_NAMES = ("x", "features", "embeddings", "images", "data")
LABEL_NAMES = ("y", "labels", "label", "targets", "target")
METADATA_NAMES = ("groups", "class_names")
NO_SPLIT = ""

type ArrayLoader = Callable[[str], np.ndarray]  # Loads an array by its key.
type KeysByName = dict[str, str]  # A name is a key without its split, such as `x` for `x_train`.


def _restore_bfloat16(array: np.ndarray) -> np.ndarray:
    """Restores the dtype bfloat16, which NumPy saves as two raw bytes."""
    return array.view(get_bfloat16_dtype()) if array.dtype == np.dtype("V2") else array


@contextlib.contextmanager
def _wrap_pickle_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not re.search("Python objects|Object arrays", str(error)):  # NumPy has no specific exception type.
            raise
        raise InputError(
            f"{path} holds pickled Python objects, which jaxlin does not read, as they could run code. "
            "Save numbers after .astype(float), and text after .astype(str)"
        ) from None


def load_npy(path: Path) -> np.ndarray:
    """Returns a read-only, memory-mapped array."""
    with wrap_read_errors(path, "a NumPy array"), _wrap_pickle_errors(path):
        return _restore_bfloat16(np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)))


def _parse_key(key: str) -> tuple[str, str]:
    """Returns a key's split, or NO_SPLIT, and its name without the split's word. The last word is tested first."""
    words = re.split(r"([_./ -]|(?<=[a-zX])(?=[A-Z])|(?<=^[xyXY])(?=[a-z]))", key)
    for index in (len(words) - 1, *range(0, len(words) - 1, 2)):
        if is_split_name(words[index]) and (split := parse_split(words[index])) in (TRAIN, VALIDATION, TEST):
            name = words[: index - 1] + words[index + 1 :] if index else words[2:]
            return str(split), "".join(name) or "x"
    return NO_SPLIT, key


def _get_training_name(key: str) -> str | None:
    split, name = _parse_key(key)
    return name.casefold() if split in (NO_SPLIT, TRAIN) else None


def _group_keys_by_split(keys: list[str]) -> tuple[dict[str, KeysByName], list[str]]:
    """Returns the keys of each split, and the keys that are duplicates or have no counterpart in the training split."""
    split_keys: dict[str, KeysByName] = {split: {} for split in (NO_SPLIT, TRAIN, VALIDATION, TEST)}
    unused_keys = []  # Such as x_val with x_dev, or x_test_hard without x_train_hard.
    for key in sorted(keys, key=lambda key: "eval" in key.casefold()):  # x_test takes precedence over x_eval.
        split, name = _parse_key(key)
        if split_keys[split].setdefault(name, key) != key:
            unused_keys.append(key)
    if training_names := [*split_keys[NO_SPLIT], *split_keys[TRAIN]]:
        known_names = {name.casefold() for name in (*training_names, *FEATURE_NAMES, *LABEL_NAMES)}
        for held_out_keys in (split_keys[TEST], split_keys[VALIDATION]):
            unknown_names = [name for name in held_out_keys if name.casefold() not in known_names]
            unused_keys += [held_out_keys.pop(name) for name in unknown_names]
    return split_keys, unused_keys


def _load_layers(keys: KeysByName, load_array: ArrayLoader, row_count: int | None) -> dict[str, np.ndarray]:
    """Returns the real-valued arrays of shape [row_count, features]. The first defines `row_count` if it is None."""
    layers = {}
    for name, key in keys.items():
        with contextlib.suppress(ValueError):  # A pickled array is not a layer.
            array = load_array(key)
            if array.ndim == 2 and array.dtype.kind not in "USc":
                row_count = row_count or len(array)
                if len(array) == row_count:
                    layers[name] = array
    return layers


def _find_name(keys: KeysByName, candidates: tuple[str, ...]) -> str | None:
    """Returns the name in `keys` that matches the earliest of `candidates`, ignoring case."""
    names = {name.casefold(): name for name in keys}
    return next((names[candidate] for candidate in candidates if candidate in names), None)


def _load_split(keys: KeysByName, load_array: ArrayLoader) -> Dataset | None:
    """Loads the features, labels and layers of one split, and removes the entries that it uses from `keys`."""
    ordered_names = list(keys)
    x_name = _find_name(keys, FEATURE_NAMES)
    y_name = _find_name(keys, LABEL_NAMES)
    y = load_array(keys.pop(y_name)) if y_name else None
    data = create_dataset(load_array(keys.pop(x_name)), y) if x_name else None
    if data and (data.layers or data.images):
        return data
    if data:
        layers = _load_layers(keys, load_array, data.rows)
    else:
        layers = _load_layers(keys, load_array, None if y is None else len(y))
    layer_keys = [keys.pop(name) for name in layers]
    if not layers:
        return data
    if not data:
        return create_layered_dataset(layers, y)
    layers = {name: layers.get(name, data.x) for name in ordered_names if name in layers or name == x_name}
    return dataclasses.replace(data, layers=layers, notes=(format_omission(format_items(layer_keys), ONLY_FOR_PROBE),))


def _open_named_arrays(path: Path, keys: list[str], load_raw_array: ArrayLoader) -> Source:
    """Opens a file of named arrays, whose `keys` determine the split and role of each array."""

    def load_array(key: str) -> np.ndarray:
        return _restore_bfloat16(load_raw_array(key))

    if len(keys) == 1:
        return wrap_dataset(create_dataset(load_array(keys[0])))
    metadata_keys = {name: key for key in keys if (name := _get_training_name(key)) in METADATA_NAMES}
    split_keys, unused_keys = _group_keys_by_split([key for key in keys if key not in metadata_keys.values()])
    held_out = {split: _load_split(split_keys[split], load_array) for split in (TEST, VALIDATION)}
    has_training_labels = any(name.casefold() in LABEL_NAMES for name in split_keys[TRAIN])
    data = _load_split(split_keys[TRAIN], load_array) if has_training_labels or not split_keys[NO_SPLIT] else None
    if data is None and not has_training_labels:  # Keys without a split may be combined with x_train.
        split_keys[NO_SPLIT] |= split_keys.pop(TRAIN)
    data = data or _load_split(split_keys[NO_SPLIT], load_array)
    unused_keys += [key for remaining_keys in split_keys.values() for key in remaining_keys.values()]
    if not data and any(held_out.values()):
        return Source({split: LoadedSplit(rows) for split, rows in held_out.items() if rows})
    if not data or (data.has_only_layers and data.y is None and unused_keys):  # No key was recognized.
        raise InputError(f"{path} must hold x and y, or x_train and y_train; it holds {format_items(keys)}")

    groups, class_names = (
        load_array(metadata_keys[name]) if name in metadata_keys else None for name in METADATA_NAMES
    )
    notes = data.notes
    if unused_keys:
        notes += (format_omission(format_items(unused_keys), "jaxlin reads no array of that name"),)
    data = dataclasses.replace(
        data,
        test=held_out[TEST],
        validation=held_out[VALIDATION],
        notes=notes,
        groups=None if groups is None else validate_row_values(groups, data.rows, "groups"),
        class_names=None if class_names is None else tuple(map(str, class_names.tolist())),
    )
    # Arrays named for validation are used for validation, even if the file has no test arrays.
    return wrap_dataset(data)._replace(promotes_validation=False)


def _get_natural_sort_key(name: str) -> list[str]:
    """Returns a key that sorts layer2 before layer10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _load_sparse_npz(path: Path, archive: np.lib.npyio.NpzFile, memory_gb: float | None) -> Dataset:
    """Loads the format of `scipy.sparse.save_npz`, which cannot store labels."""
    from scipy import sparse

    require_memory(f"the rows of {path}", 8 * int(archive["shape"][0]), get_host_memory_budget(memory_gb))
    return create_dataset(sparse.load_npz(path), None, memory_gb)


def open_npz(path: Path, memory_gb: float | None) -> Source:
    with wrap_read_errors(path, "a NumPy archive"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip
        size_bytes = sum(member.file_size for member in archive.zip.infolist())
        require_memory(f"loading {path} (a .npy file would stream)", size_bytes, get_host_memory_budget(memory_gb))
        with _wrap_pickle_errors(path):
            if {"format", "shape", "data"} <= set(archive.files):
                return wrap_dataset(_load_sparse_npz(path, archive, memory_gb))
            return _open_named_arrays(path, archive.files, archive.__getitem__)


def _open_safetensors(path: Path, memory_gb: float | None) -> Source:
    import safetensors

    get_bfloat16_dtype()  # Registers the dtype, which safetensors looks up in NumPy by name.
    require_memory(f"loading {path} (a .npy file would stream)", path.stat().st_size, get_host_memory_budget(memory_gb))
    with wrap_read_errors(path, "safetensors"), safetensors.safe_open(path, framework="numpy") as tensors:
        return _open_named_arrays(path, sorted(tensors.keys(), key=_get_natural_sort_key), tensors.get_tensor)


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    return path.suffix.lower() in (".npy", ".npz", ".safetensors")


def open_source(path: Path, options: ReadOptions, layout: Layout | None) -> Source:
    if path.suffix.lower() == ".npy":
        return wrap_dataset(create_dataset(load_npy(path)))
    return (open_npz if path.suffix.lower() == ".npz" else _open_safetensors)(path, options.memory_gb)


READER = Reader(matches_source, open_source)
