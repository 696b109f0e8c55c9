"""The training problem, and its cross-validation folds with their scaling and sample weights."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxlin.core.losses.interface import Loss
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.problem_batch import ABSENT_BIAS
from jaxlin.data import magnitudes, sparse
from jaxlin.data.dataset import Dataset, Layout
from jaxlin.data.scaling import Moments, Scaling, compute_mean_squares, find_used_features, fit_fills, fit_scaling
from jaxlin.data.schema import Schema
from jaxlin.data.weights import normalize_weights
from jaxlin.errors import InputError
from jaxlin.features.maps import FeatureMap
from jaxlin.model.classifier import Model
from jaxlin.options import Options
from jaxlin.runtime import statistics
from jaxlin.runtime.devices import Devices, choose_devices
from jaxlin.runtime.rows import DeviceRows
from jaxlin.tuning.log_grid import round_to_grid
from jaxlin.tuning.model_selection import SelectionRule

MIN_VARIANCE_RATIO = 1e-14  # The square of float32's resolution: the smallest relative variance of a direction.
MAX_EXPANDED_WEIGHTS = 2**22  # Up to this weight count, a model has a weight for every input feature.
MOMENT_COST = 16  # Accumulating the moments of a row costs about as much as this many class scores.


class SplitMasks(NamedTuple):
    """A split into training and validation rows. Both arrays have shape [rows]."""

    training: np.ndarray  # The multiplicity of each row in the training set.
    validation_mask: np.ndarray


class FeatureMapping(NamedTuple):
    """The feature map that produced a problem's features, and the layout of its raw input."""

    feature_map: FeatureMap
    layout: Layout


class FeatureSelection(NamedTuple):
    """The columns that remain of `input_width` input features."""

    indices: np.ndarray  # Ascending.
    input_width: int


class Fold(NamedTuple):
    """A split, with the preprocessing that is fitted on its training rows.

    Attributes:
      validation_mask: True for validation rows, shape [rows].
      raw_weights: Unnormalized training weights without class weights, shape [rows].
      sample_weights: Training weights with class weights, shape [rows]. They sum to 1 over the training rows.
      scaling: The feature scaling.
      moments: The moments of the unscaled features.
      is_used: False for padding, and for terms and categories absent from the training rows, shape [features].
    """

    validation_mask: np.ndarray
    raw_weights: np.ndarray
    sample_weights: np.ndarray
    scaling: Scaling
    moments: Moments
    is_used: np.ndarray

    @property
    def feature_count(self) -> int:
        return max(1, int(self.is_used.sum()))

    @property
    def mean_squares(self) -> np.ndarray:
        """The mean square of each scaled feature."""
        return compute_mean_squares(self.moments, self.scaling)

    @property
    def mean_squared_norm(self) -> float:
        """The mean squared norm of the scaled rows, or 1 if that is zero."""
        return float(self.mean_squares.sum()) or 1.0

    @property
    def natural_lam(self) -> float:
        """The lam at which the loss gradient of one row has about the magnitude of the penalty's gradient."""
        return self.mean_squared_norm * float(self.sample_weights @ self.sample_weights)

    @property
    def min_lam(self) -> float:
        """A lam too small to shrink any direction, even the difference of two almost equal features."""
        variances = self.scaling.gain**2 * self.moments.variance
        if self.scaling.is_unit_norm:
            variances /= (self.moments.variance + self.moments.mean**2).sum() or 1
        min_variance = variances.min(where=variances > 0, initial=self.mean_squared_norm)
        return MIN_VARIANCE_RATIO * float(min_variance * (self.sample_weights @ self.sample_weights))


@dataclasses.dataclass(frozen=True)
class Problem:
    """The validated inputs of a fit, before cross-validation splits them.

    Attributes:
      data: The dataset, including the user's validation rows.
      options: The options of the fit.
      loss: The resolved loss.
      all_classes: The distinct labels of the data.
      is_active_class: False for each of `all_classes` whose total weight is zero.
      labels: Indices into `classes`, shape [rows]. Arbitrary for a row of weight zero.
      weights: Unnormalized row weights, shape [rows].
      class_weights: The weight of each of `classes` if `class_weight` is a mapping, and otherwise ones.
      custom_validation_mask: True for the validation rows that the user specified, shape [rows].
      sparse_fill: The values that were imputed for the missing values of a sparse table.
      feature_mapping: The feature map that was applied to the images.
      dataset_schema: The schema of the caller's dataset, before preprocessing.
      padding_width: The number of trailing zero columns.
      selection: The remaining columns, if all-zero columns were removed.
      origin: The row that was subtracted from the input before its cast to float32.
      host_bytes: The host memory that the fit needs in addition to its device arrays.
    """

    data: Dataset
    options: Options
    loss: Loss
    all_classes: np.ndarray
    is_active_class: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    class_weights: np.ndarray
    custom_validation_mask: np.ndarray | None = None
    sparse_fill: np.ndarray | None = None
    feature_mapping: FeatureMapping | None = None
    dataset_schema: Schema | None = None
    padding_width: int = 0
    selection: FeatureSelection | None = None
    origin: np.ndarray | None = None
    host_bytes: float = 0

    def __post_init__(self) -> None:
        if self.options.scale == "channel" and not self.data.images:
            raise InputError("scale=channel needs images, but these features are flat")
        if self.options.features != "pixels" and not (self.data.images or self.feature_mapping):
            raise InputError(f"features={self.options.features} needs images, but these features are flat")
        if self.options.select == "log_loss" and not self.loss.has_probabilities:
            raise InputError(f"select=log_loss needs probabilities, which softmax gives and {self.loss.name} does not")

    @property
    def classes(self) -> np.ndarray:
        """The classes that are trained."""
        return self.all_classes[self.is_active_class]

    @functools.cached_property
    def scale(self) -> str:
        """The scaling mode, with "auto" resolved."""
        if self.options.scale != "auto":
            return self.options.scale
        if self.data.is_mostly_zeros and self.data.schema:
            # Standardization would give the rarest terms the largest values.
            return "numbers" if self.data.schema.get_numeric_mask().any() else "none"
        if self.data.is_mostly_zeros:
            return "magnitude" if magnitudes.has_mixed_magnitudes(self.data.x, self.training_weights) else "none"
        return "center" if self.data.images and self.options.features == "pixels" else "standardize"

    @property
    def is_sparse(self) -> bool:
        return sparse.is_sparse(self.data.x)

    @property
    def objective_config(self) -> ObjectiveConfig:
        return ObjectiveConfig(self.loss, self.options.bias)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weight matrix: [classes, features]."""
        return len(self.classes), self.data.x.shape[1]

    @property
    def layout(self) -> Layout:
        """The layout of the model's raw input."""
        if self.feature_mapping:
            return self.feature_mapping.layout
        if self.selection:
            return dataclasses.replace(self.data.layout, features=self.selection.input_width)
        schema = self.data.schema
        if schema and self.padding_width:
            schema = schema._replace(columns=schema.columns[:-1])
        return dataclasses.replace(self.data.layout, features=self.shape[1] - self.padding_width, schema=schema)

    @property
    def training_weights(self) -> np.ndarray:
        """`weights`, with zeros for the validation rows that the user specified."""
        if self.custom_validation_mask is None:
            return self.weights
        return self.weights * ~self.custom_validation_mask

    def choose_devices(self, work: float, max_devices: float = np.inf, max_cpu_devices: float = np.inf) -> Devices:
        return choose_devices(self.options, work, max_devices, max_cpu_devices, self.host_bytes)

    def count_training_rows(self, split: SplitMasks) -> np.ndarray:
        """Returns each row's multiplicity in the training set of `split`, with 0 for a row of weight zero."""
        row_counts = split.training * (self.weights > 0)
        if not row_counts.any():
            raise InputError("a split has no training row with a weight above zero")
        return row_counts

    def compute_sample_weights(self, raw_weights: np.ndarray) -> np.ndarray:
        """Applies the class weights to `raw_weights`, and normalizes the result to a sum of 1."""
        is_balanced = self.options.class_weight == "balanced"
        return normalize_weights(raw_weights * self.class_weights[self.labels], self.labels, is_balanced)

    def compute_default_lam(self, fold: Fold) -> float:
        return round_to_grid(fold.natural_lam * self.loss.lam_factor)

    def create_selection_rule(self, validation_mask: np.ndarray) -> SelectionRule:
        """Returns the model selection rule for the rows of `validation_mask`."""
        criterion = self.options.criterion
        weights = normalize_weights(self.weights * validation_mask, self.labels, criterion == "balanced_accuracy")
        sample_size = 1 / (weights @ weights or 1)
        # Accuracy does not detect underconfident probabilities, so the loss decides among statistically tied trials.
        # An explicit `select` is applied strictly.
        is_one_standard_error_rule = self.loss.has_probabilities and self.options.select is None
        return SelectionRule(criterion, sample_size, self.loss.margin, is_one_standard_error_rule)

    def _compute_moments(
        self, rows: DeviceRows | np.ndarray, sample_weights: np.ndarray
    ) -> tuple[list[Moments], list[np.ndarray | None]]:
        """Returns each split's feature moments and imputation values. `sample_weights` has shape [splits, rows]."""
        compute_moments = functools.partial(statistics.compute_moments, rows, needs_ranges=self.scale == "minmax")
        if self.data.schema is None or self.is_sparse:
            return compute_moments(sample_weights, None), [None] * len(sample_weights)
        fills, has_missing_values = fit_fills(self.data.x, self.data.schema, sample_weights)
        # In a complete column, only the final model (the last split) can encounter a missing value.
        fills = np.where(has_missing_values, fills, fills[-1])
        if (fills == fills[-1]).all():
            return compute_moments(sample_weights, fills[-1]), list(fills)
        moments = [compute_moments(weights[None], fill)[0] for weights, fill in zip(sample_weights, fills, strict=True)]
        return moments, list(fills)

    def _find_used_features(self, weights: np.ndarray) -> np.ndarray:
        """Returns a mask of shape [splits, features] for `weights` of shape [splits, rows]."""
        x = self.data.x
        schema = self.data.schema
        is_input = np.arange(x.shape[1]) < x.shape[1] - self.padding_width
        is_used = find_used_features(x, schema, weights) if schema else np.ones((len(weights), 1), bool)
        return is_input & is_used

    def _fit_scaling(
        self, moments: Moments, fill: np.ndarray | None, is_used: np.ndarray, weights: np.ndarray
    ) -> Scaling:
        scaling = fit_scaling(moments, self.scale, self.data, fill, 0 if self.origin is None else self.origin)
        if self.scale == "magnitude":
            scaling = dataclasses.replace(scaling, gain=magnitudes.fit_gains(self.data.x, weights))
        if self.data.schema is None or self.is_sparse:  # The unused features are zero in every row.
            return scaling
        return dataclasses.replace(scaling, gain=scaling.gain * is_used)

    def prepare_folds(self, split_masks: list[SplitMasks], rows: DeviceRows | np.ndarray | None = None) -> list[Fold]:
        """Fits the imputation, the categories, the scaling and the class weights on each split's training rows.

        Args:
          split_masks: The splits. That of the final model comes last.
          rows: The dense features to compute the moments from. By default they are transferred for one pass.

        Returns:
          One fold per split.
        """
        x = self.data.x
        if self.is_sparse:
            rows = x
        elif rows is None:
            rows = DeviceRows(x, self.choose_devices(x.size * MOMENT_COST), MOMENT_COST, is_single_pass=True)
        raw_weights = np.stack([self.weights * self.count_training_rows(split) for split in split_masks])
        moments, fills = self._compute_moments(rows, raw_weights / raw_weights.sum(1)[:, None])
        is_used = self._find_used_features(raw_weights)
        return [
            Fold(
                validation_mask=split.validation_mask,
                raw_weights=raw_weights[index],
                sample_weights=self.compute_sample_weights(raw_weights[index]),
                scaling=self._fit_scaling(moments[index], fills[index], is_used[index], raw_weights[index]),
                moments=moments[index],
                is_used=is_used[index],
            )
            for index, split in enumerate(split_masks)
        ]

    def create_model(self, fold: Fold, w: np.ndarray, b: np.ndarray) -> Model:
        """Creates a model of the raw input from parameters that were trained on `fold`.

        Args:
          fold: Provides the scaling and the used features.
          w: Weights on the scaled features, shape [classes, features].
          b: Bias, shape [classes].

        Returns:
          A model over `all_classes`. A class without training rows gets a bias so low that it is never predicted.
        """
        has_training_rows = np.bincount(self.labels, fold.sample_weights, len(b)) > 0
        is_trained = self.is_active_class.copy()
        is_trained[self.is_active_class] = has_training_rows
        weights = np.zeros((len(is_trained), w.shape[1]), w.dtype)
        weights[is_trained] = w[has_training_rows]
        bias = np.full(len(is_trained), ABSENT_BIAS * self.loss.margin, b.dtype)
        bias[is_trained] = b[has_training_rows]
        scaling = dataclasses.replace(fold.scaling, fill=self.sparse_fill) if self.is_sparse else fold.scaling
        if self.origin is not None:
            scaling = scaling.move_origin(-self.origin)
        model = Model(
            weights,
            bias,
            self.all_classes,
            self.loss.name,
            self.loss.has_probabilities,
            scaling,
            self.layout,
            self.feature_mapping.feature_map if self.feature_mapping else None,
            self.dataset_schema,
            self.selection.indices if self.selection else None,
        )
        if self.selection and len(bias) * self.selection.input_width <= MAX_EXPANDED_WEIGHTS:
            return model.expand_features()
        return model.select_features(fold.is_used)
