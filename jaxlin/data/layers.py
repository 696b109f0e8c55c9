"""A network's layer activations as features: several arrays that share their rows and labels."""

import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from jaxlin.data.dataset import Dataset, LayerSlices, Layout, create_dataset
from jaxlin.data.tensors import to_array, to_numpy
from jaxlin.errors import InputError, format_items

ONLY_FOR_PROBE = "only probe reads several layers"
MAX_LAYERS = 10_000

# Thresholds that distinguish grayscale images [N, height, width] from activations [N, layers, width].
MAX_SIGNED_ASPECT_RATIO = 2  # Above it, data with negative values is tested for correlation.
MAX_UNSIGNED_ASPECT_RATIO = 8  # From it on, all float data is tested.
MIN_PIXEL_CORRELATION = 0.3  # Between adjacent pixels of an image.
MAX_SAMPLED_ROWS = 100


def create_layered_dataset(x: object, y: object, memory_gb: float | None = None) -> Dataset:
    """Like `create_dataset`, for `x` of shape [N, D] or [N, layers, D], or a mapping from layer names to arrays."""
    if not isinstance(x, Mapping):
        if not hasattr(x, "shape"):
            x = create_dataset(x).layers or x
        if len(getattr(x, "shape", ())) == 3:
            x = LayerSlices(to_array(x))
    if not isinstance(x, Mapping):
        return create_dataset(x, y, memory_gb)
    if not 0 < len(x) <= MAX_LAYERS:
        raise InputError(f"there must be 1 to {MAX_LAYERS:,} layers, not {len(x):,}")
    if len(set(map(str, x))) < len(x):
        raise InputError(f"layers must have different names, not {format_items(x)}")
    first_layer = create_dataset(next(iter(x.values())), y, memory_gb)
    return dataclasses.replace(first_layer, layers=x, has_only_layers=True)


def get_layer_names(data: Dataset) -> list[Hashable]:
    return [0] if data.layers is None else list(data.layers)


def select_layer(data: Dataset, name: object) -> Dataset:
    """Returns `data` with the layer `name` as its features, in its validation and test sets too."""
    if data.layers is None:
        return data
    if len(data.layers) > 1 and any(split and split.layers is None for split in (data.validation, *data.tests)):
        raise InputError(
            f"the validation and test rows must have the layers {format_items(data.layers)} too, not one array"
        )
    matching_keys = [key for key in data.layers if str(key) == str(name)]
    if not matching_keys:
        raise InputError(f"there is no layer {name!r} among {format_items(data.layers)}")
    layer = create_dataset(data.layers[matching_keys[0]])
    if layer.layers:
        raise InputError(f"layer {name!r} has three axes: pool it over its tokens, to [rows, features]")
    if layer.rows != data.rows:
        raise InputError(f"layer {name!r} has {layer.rows:,} rows, where the first has {data.rows:,}")
    return dataclasses.replace(
        data,
        x=layer.x,
        images=layer.images,
        is_mostly_zeros=layer.is_mostly_zeros,
        layers=None,
        has_only_layers=False,
        layer=str(name),
        notes=tuple(note for note in data.notes if not note.endswith(ONLY_FOR_PROBE)),
        validation=data.validation and select_layer(data.validation, name),
        test=data.test and select_layer(data.test, name),
        extra_tests=tuple(select_layer(test, name) for test in data.extra_tests),
    )


def select_model_layer(data: Dataset, layout: Layout) -> Dataset:
    """Selects the layer that a probe was trained on, if `layout` names one and `data` has layers."""
    if layout.layer is None or data.layers is None or (len(data.layers) == 1 and not data.has_only_layers):
        return data
    return select_layer(dataclasses.replace(data, validation=None, test=None, extra_tests=()), layout.layer)


def _has_correlated_neighbors(images: np.ndarray) -> bool:
    """Returns whether the lag-1 autocorrelation along the last axis reaches MIN_PIXEL_CORRELATION."""
    centered = images - images.mean(0)
    autocovariance = (centered[..., 1:] * centered[..., :-1]).sum()
    return bool(autocovariance >= MIN_PIXEL_CORRELATION * np.square(centered).sum())


def _is_layer_stack(data: Dataset) -> bool:
    """Returns whether a float array of three axes has the aspect ratio and low autocorrelation of activations."""
    if not (data.images and isinstance(data.layers, LayerSlices)) or data.x.dtype.kind in "biu":
        return False
    height, width, _ = data.images.shape
    aspect_ratio = max(height / width, width / height)
    if aspect_ratio <= MAX_SIGNED_ASPECT_RATIO:
        return False
    stride = data.rows // MAX_SAMPLED_ROWS + 1
    sample = to_numpy(data.x[::stride]).astype(float)
    sample = np.nan_to_num(sample, posinf=0, neginf=0).reshape(-1, height, width)
    if aspect_ratio < MAX_UNSIGNED_ASPECT_RATIO and sample.min() >= 0:
        return False
    return not _has_correlated_neighbors(sample if width > height else sample.mT)


def require_single_layer(data: Dataset) -> None:
    """Raises InputError if `data` holds several layers, which a single model cannot be fitted to."""
    hint = "Use probe, which fits each layer, or give one as [rows, features]"
    if data.has_only_layers and len(names := get_layer_names(data)) > 1:
        raise InputError(f"the data has the layers {format_items(names)}, and no array named x. {hint}")
    if data.images and _is_layer_stack(data):
        shape = [data.rows, *data.images.shape[:2]]
        raise InputError(f"features of shape {shape} look like [rows, layers, width], not like images. {hint}")
