"""Writes `model.npz`, in the format that docs/model-file.md describes. Stored keys are explicit string literals."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.data.schema import Column, Schema, Vocabulary

if TYPE_CHECKING:
    from jaxlin.model.classifier import Model

FORMAT_VERSION = 3
VERSION_2_TOKENIZER = "scikit-learn"


def _get_format_version(model: Model) -> int:
    """Returns the oldest format version that can represent `model`."""
    schema = model.layout.schema
    if schema and any(column.words and column.words.tokenizer != VERSION_2_TOKENIZER for column in schema.columns):
        return 3
    if model.feature_indices is not None:
        return 3
    return 2 if model.features or (schema and schema.sparse) else 1


def _serialize_vocabulary(vocabulary: Vocabulary) -> JsonObject:
    return {"terms": vocabulary.terms, "idf": vocabulary.idf.tolist(), "tokenizer": vocabulary.tokenizer}


def _serialize_column(column: Column) -> JsonObject:
    return {
        "name": column.name,
        "categories": column.categories,
        "length": column.length,
        "unit": column.unit,
        "words": column.words and _serialize_vocabulary(column.words),
        "sparse": column.sparse,
    }


def _serialize_schema(schema: Schema) -> str:
    columns = list(map(_serialize_column, schema.columns))
    return json.dumps(
        {"columns": columns, "label": schema.label, "header": schema.header, "decimal_comma": schema.decimal_comma}
    )


def write_model(model: Model, file: BinaryIO) -> None:
    images = model.layout.images
    schema = model.layout.schema
    arrays: dict[str, Any] = {
        "format_version": _get_format_version(model),
        "weights": model.weights,
        "bias": model.bias,
        "classes": model.classes,
        "loss": model.loss,
        "has_probabilities": model.has_probabilities,
        "shift": model.scaling.shift,
        "gain": model.scaling.gain,
        "unit": model.scaling.is_unit_norm,
    }
    if images:
        arrays |= {"image_shape": images.shape, "channels_first": images.channels_first}
        arrays["whole_pictures"] = not model.layout.has_8bit_opaque_images
    if schema:
        arrays |= {"table": _serialize_schema(schema), "fill": model.scaling.fill}
    if schema and not schema.sparse:  # A sparse table can have a million names, each padded to the longest.
        arrays["feature_names"] = schema.get_feature_names()
    if model.feature_indices is not None:
        arrays |= {"feature_indices": model.feature_indices, "input_width": model.layout.features}
    if model.layout.first_index is not None:
        arrays["first_index"] = model.layout.first_index
    if model.layout.layer is not None:
        arrays["layer"] = model.layout.layer
    if model.features:
        arrays |= model.features.serialize_arrays()
    np.savez(file, allow_pickle=False, **arrays)
