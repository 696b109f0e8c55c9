"""The trained classifier, which maps raw features to the original labels. Only patch features require JAX."""

import dataclasses
import functools
import os
from collections.abc import Iterator

import numpy as np

from jaxlin.array_types import SparseMatrix
from jaxlin.data import layers, sparse
from jaxlin.data.dataset import Dataset, Layout, check_layout, create_dataset
from jaxlin.data.loading.input_conversion import conform_table, convert_input
from jaxlin.data.scaling import Scaling, get_compute_dtype, impute_missing, iter_row_slices
from jaxlin.data.schema import Schema
from jaxlin.data.tensors import to_numpy
from jaxlin.data.values import check_feature_values
from jaxlin.errors import InputError
from jaxlin.features import maps
from jaxlin.files import atomic
from jaxlin.model.serialization import write_model


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A linear classifier with its preprocessing.

    The methods that take `x` accept an array, a sparse matrix, texts, a data frame or a dataset, as in training.

    Attributes:
      weights: The weights of the scaled features, shape [C, D].
      bias: The bias of each class, shape [C].
      classes: The original labels, shape [C].
      loss: The name of the training loss.
      has_probabilities: Whether the softmax of the scores gives class probabilities.
      scaling: The feature scaling.
      layout: The input specification.
      features: The image feature extractor, if any. `scaling` and `weights` then apply to its output.
      dataset_schema: The schema of the dataset that the model was fitted on, including the terms and categories of
        held-out rows. It is not saved.
      feature_indices: For very wide sparse input, the ascending indices of the input columns that `weights` and
        `scaling` cover. The other columns have weight 0.
    """

    weights: np.ndarray
    bias: np.ndarray
    classes: np.ndarray
    loss: str
    has_probabilities: bool
    scaling: Scaling
    layout: Layout
    features: maps.FeatureMap | None = None
    dataset_schema: Schema | None = None
    feature_indices: np.ndarray | None = None

    @functools.cached_property
    def raw_params(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights and bias that apply to unscaled features."""
        weights = self.weights * self.scaling.gain
        return weights, self.bias - weights @ self.scaling.shift

    def expand_columns(self, values: np.ndarray) -> np.ndarray:
        """Returns a copy of `values` [..., D], with zeros inserted for the input columns outside `feature_indices`."""
        if self.feature_indices is None:
            return values.copy()
        expanded = np.zeros((*values.shape[:-1], self.layout.features), values.dtype)
        expanded[..., self.feature_indices] = values
        return expanded

    def expand_features(self) -> "Model":
        """Returns the equivalent model that has a weight for every input feature."""
        gain = np.ones(self.layout.features)
        gain[self.feature_indices] = self.scaling.gain
        scaling = dataclasses.replace(self.scaling, shift=self.expand_columns(self.scaling.shift), gain=gain)
        return dataclasses.replace(
            self, weights=self.expand_columns(self.weights), scaling=scaling, feature_indices=None
        )

    def _require_linear(self) -> None:
        if self.layout.schema and any(column.words for column in self.layout.schema.columns):
            raise InputError("the scores are not linear in raw text. model.weights apply to its TF-IDF features")
        if self.features:
            name = self.features.kind.name
            raise InputError(f"the scores are not linear in pixels, as features={name}. See model.transform")
        if self.scaling.is_unit_norm:
            raise InputError(
                "the scores are not linear in the raw features, as scale=unit divides each row by its length. "
                "Normalize the rows yourself, and apply model.weights and model.bias to those"
            )

    @property
    def coef(self) -> np.ndarray:
        """The weights [classes, input features], such that `x @ coef.T + intercept` are the scores of unscaled `x`."""
        self._require_linear()
        return self.expand_columns(self.raw_params[0])

    @property
    def intercept(self) -> np.ndarray:
        """The bias that corresponds to `coef`, shape [classes]."""
        self._require_linear()
        return self.raw_params[1].copy()

    def prepare_input(self, x: object) -> Dataset:
        """Converts `x` to a dataset and validates it against `layout`. Table columns are matched by name."""
        convert_array = create_dataset if self.layout.layer is None else layers.create_layered_dataset
        data = layers.select_model_layer(convert_input(x, self.layout, convert_array), self.layout)
        feature_count = data.x.shape[1]
        schema = self.dataset_schema
        if schema and not data.schema and feature_count == schema.width != self.layout.features:
            data = conform_table(dataclasses.replace(data, schema=schema), self.layout)
        check_layout(data, self.layout)
        return data

    @functools.cached_property
    def _transposed_raw_weights(self) -> np.ndarray:
        return np.ascontiguousarray(self.raw_params[0].T)

    def _iter_sparse_score_blocks(self, x: SparseMatrix) -> Iterator[tuple[slice, np.ndarray]]:
        """Scores in float64, because preserving sparsity requires folding the scaling into the weights."""
        step = max(1, min(sparse.compute_block_row_count(x), 2**20 // len(self.bias)))
        for start in range(0, x.shape[0], step):
            block = sparse.impute_missing(sparse.slice_rows(x, start, start + step), self.scaling.fill)
            check_feature_values(block, start)
            if self.scaling.is_unit_norm:
                block = sparse.normalize_rows(block.astype(float))
            if self.feature_indices is not None:
                block = sparse.select_columns(block, self.feature_indices)
            yield slice(start, start + step), block @ self._transposed_raw_weights + self.raw_params[1]

    def _iter_feature_blocks(self, data: Dataset) -> Iterator[tuple[slice, np.ndarray]]:
        images = self.layout.images
        if self.features and images:
            yield from self.features.iter_feature_blocks(data.x, data.images or images)
            return
        feature_count = data.x.shape[1]
        block_elements = 2**19 * feature_count // (feature_count + len(self.bias))
        min_block_elements = min(256 * feature_count, 2**24)
        for rows in iter_row_slices(data.x, max(block_elements, min_block_elements)):
            block = to_numpy(data.x[rows])
            if images and data.images and data.images != images:
                block = images.flatten_images(data.images.unflatten_rows(block))
            yield rows, block

    def transform(self, x: object) -> np.ndarray | SparseMatrix:
        """Returns the features [N, D] of raw images, texts or a frame, to which `scaling` and `weights` apply."""
        data = self.prepare_input(x)
        if sparse.is_sparse(data.x) and not self.features:
            return sparse.impute_missing(data.x, self.scaling.fill)
        blocks = self._iter_feature_blocks(data)
        return np.concatenate([impute_missing(block, self.scaling.fill) for _, block in blocks])

    def iter_score_blocks(self, x: object) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields the row slice and the scores [B, C] of each block of rows, in bounded memory."""
        data = self.prepare_input(x)
        scaling = self.scaling
        if sparse.is_sparse(data.x) and not self.features:
            yield from self._iter_sparse_score_blocks(data.x)
            return
        if self.feature_indices is not None:
            yield from self._iter_sparse_score_blocks(sparse.to_canonical_csr(to_numpy(data.x)))
            return
        dtype = get_compute_dtype(maps.STORAGE_DTYPE if self.features else data.x.dtype)
        # Folding the scaling into the weights saves a pass over each block, but causes catastrophic cancellation if a
        # feature's mean is much larger than its standard deviation.
        is_scaling_folded = (
            not scaling.is_unit_norm
            and np.abs(self.raw_params[0] * scaling.shift).sum(1).max() * np.finfo(dtype).eps < 1e-5
        )
        weights, bias = self.raw_params if is_scaling_folded else (self.weights, self.bias)
        weights = np.ascontiguousarray(weights.astype(dtype).T)
        bias = bias.astype(dtype)
        for rows, block in self._iter_feature_blocks(data):
            with np.errstate(all="ignore"):
                block = impute_missing(block.astype(dtype, copy=False), scaling.fill)
                z = block if is_scaling_folded else scaling.apply(block, dtype)
                scores = z @ weights
                scores += bias
            # A non-finite feature propagates to every score of its row, even with a zero weight.
            if not np.isfinite(scores[:, 0]).all():
                check_feature_values(block, rows.start)
            yield rows, scores

    def scores(self, x: object) -> np.ndarray:
        """Returns the scores [N, C], with columns in the order of `classes`."""
        return np.concatenate([scores for _, scores in self.iter_score_blocks(x)])

    def predict(self, x: object) -> np.ndarray:
        """Returns the label with the highest score for each row, shape [N]."""
        return self.classes[np.concatenate([scores.argmax(1) for _, scores in self.iter_score_blocks(x)])]

    def select_features(self, is_used: np.ndarray) -> "Model":
        """Returns the model without the weights, terms and categories that `is_used` does not mark.

        `is_used` must be false for padding features, which follow the input features.
        """
        if is_used.all():
            return self
        if not is_used.any():
            raise InputError("the training rows have no words, so there is no feature to learn from")
        scaling = Scaling(
            shift=self.scaling.shift[is_used],
            gain=self.scaling.gain[is_used],
            is_unit_norm=self.scaling.is_unit_norm,
            fill=None if self.scaling.fill is None else self.scaling.fill[is_used],
        )
        layout = self.layout
        if layout.schema:
            schema = layout.schema.select_features(is_used)
            layout = dataclasses.replace(layout, features=schema.width, schema=schema)
        weights = np.compress(is_used, self.weights, axis=1)
        return dataclasses.replace(self, weights=weights, scaling=scaling, layout=layout)

    def require_probabilities(self) -> None:
        if not self.has_probabilities:
            raise InputError(f"a {self.loss} model has scores but no probabilities; train with loss=softmax")

    def probabilities(self, x: object) -> np.ndarray:
        """Returns the class probabilities [N, C]. Raises InputError if the loss does not define them."""
        self.require_probabilities()
        return np.concatenate([np.exp(log_softmax(scores)) for _, scores in self.iter_score_blocks(x)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model atomically, in the format that docs/model-file.md describes."""
        with atomic(path) as file:
            write_model(self, file)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
