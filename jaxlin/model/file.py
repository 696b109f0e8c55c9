"""Reads `model.npz`, in the format that docs/model-file.md describes."""

import json
import math
import os
from typing import BinaryIO

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.data.dataset import Images, Layout
from jaxlin.data.scaling import Scaling
from jaxlin.data.schema import Column, Schema, Vocabulary
from jaxlin.errors import InputError, wrap_read_errors
from jaxlin.features import maps
from jaxlin.model.classifier import Model
from jaxlin.model.serialization import FORMAT_VERSION, VERSION_2_TOKENIZER


def _parse_vocabulary(stored: JsonObject) -> Vocabulary:
    from jaxlin.data.preprocessing.tokenizers import TOKENIZERS  # A slow import that only text models need.

    terms = tuple(stored["terms"])
    idf = np.array(stored["idf"], float)
    if not (len(set(terms)) == len(terms) == np.isfinite(idf).sum() == len(idf)):
        raise ValueError("its vocabulary does not have one finite idf for each term")
    if (tokenizer := stored.get("tokenizer", VERSION_2_TOKENIZER)) not in TOKENIZERS:
        raise ValueError(f"its tokenizer {tokenizer!r} is unknown; expected one of {list(TOKENIZERS)}")
    return Vocabulary(terms, idf, tokenizer)


def _parse_column(stored: JsonObject) -> Column:
    categories = stored["categories"]
    vocabulary = stored.get("words")
    return Column(
        name=stored["name"],
        categories=None if categories is None else tuple(categories),
        length=stored["length"],
        unit=stored["unit"],
        words=_parse_vocabulary(vocabulary) if vocabulary else None,
        sparse=stored.get("sparse", False),
    )


def _parse_schema(json_text: str) -> Schema:
    table = json.loads(json_text)
    columns = tuple(map(_parse_column, table["columns"]))
    return Schema(columns, table["label"], tuple(table["header"]), table["decimal_comma"])


def _deserialize_layout(stored: dict[str, np.ndarray]) -> Layout:
    images = None
    if "image_shape" in stored:
        images = Images(tuple(stored["image_shape"].tolist()), bool(stored["channels_first"]))
    feature_count = math.prod(images.shape) if images and "features" in stored else stored["weights"].shape[1]
    return Layout(
        features=int(stored.get("input_width", feature_count)),
        images=images,
        schema=_parse_schema(str(stored["table"])) if "table" in stored else None,
        first_index=int(stored["first_index"]) if "first_index" in stored else None,
        has_8bit_opaque_images=not stored.get("whole_pictures", images is None),
        layer=str(stored["layer"]) if "layer" in stored else None,
    )


def _deserialize_model(stored: dict[str, np.ndarray]) -> Model:
    loss = str(stored["loss"])
    return Model(
        weights=stored["weights"],
        bias=stored["bias"],
        classes=stored["classes"],
        loss=loss,
        has_probabilities=bool(stored.get("has_probabilities", loss == "softmax")),  # Absent in files from 0.1.0.
        scaling=Scaling(stored["shift"], stored["gain"], bool(stored["unit"]), stored.get("fill")),
        layout=_deserialize_layout(stored),
        features=maps.deserialize_feature_map(stored) if "features" in stored else None,
        feature_indices=stored.get("feature_indices"),
    )


def _validate_model(model: Model) -> None:
    """Raises ValueError if the arrays of `model` have inconsistent shapes or non-finite values."""
    images = model.layout.images
    schema = model.layout.schema
    feature_count = model.features.count_features(images) if model.features and images else model.layout.features
    if (indices := model.feature_indices) is not None:
        if indices.dtype.kind != "i" or (np.diff(indices, prepend=-1, append=feature_count) <= 0).any():
            raise ValueError(f"its feature_indices are not ascending indices below {feature_count}")
        feature_count = len(indices)
    scaling_arrays = {"shift": model.scaling.shift, "gain": model.scaling.gain}
    if schema:
        scaling_arrays["fill"] = model.scaling.fill
    arrays = {"weights": model.weights, "bias": model.bias, **scaling_arrays}
    has_consistent_shapes = (
        model.weights.shape == (len(model.classes), feature_count)
        and model.bias.shape == model.classes.shape
        and all(np.shape(array) == (feature_count,) for array in scaling_arrays.values())
        and (np.prod(images.shape) == model.layout.features if images else not model.features)
        and (not schema or schema.width == feature_count)
    )
    if not has_consistent_shapes:
        shapes = ", ".join(f"{key} {list(np.shape(array))}" for key, array in arrays.items())
        raise ValueError(
            f"the shapes of its arrays disagree: {shapes}, "
            f"for {len(model.classes)} classes and {feature_count} features"
        )
    for key, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"its array {key!r} holds numbers that are not finite")


def load_model(path: str | os.PathLike[str]) -> Model:
    """Loads a model file, or the `model.npz` of a run directory. Raises InputError if it is missing or invalid."""
    path = os.path.join(path, "model.npz") if os.path.isdir(path) else path
    if not os.path.isfile(path):
        raise InputError(f"there is no model at {path}")
    with wrap_read_errors(path, "a jaxlin model"), open(path, "rb") as file:
        return read_model(file, path)


def read_model(file: BinaryIO, path: object) -> Model:
    """Reads and validates a model from an open file. `path` is used only in error messages."""
    with np.lib.npyio.NpzFile(file) as stored:
        if "format_version" not in stored:
            raise InputError(f"{path} is not a jaxlin model: it has no format_version")
        if (version := int(stored["format_version"])) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this jaxlin "
                "reads; upgrade jaxlin"
            )
        model = _deserialize_model({name: stored[name] for name in stored})
        _validate_model(model)
    return model
