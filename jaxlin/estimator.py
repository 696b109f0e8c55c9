"""`solve` as a scikit-learn classifier."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jaxlin.data.loading.input_conversion import create_table, is_text_sequence
from jaxlin.data.sparse import to_dense
from jaxlin.data.tensors import is_jax_or_torch_array, to_numpy
from jaxlin.model.classifier import Model, log_softmax
from jaxlin.options import SolveOptions
from jaxlin.tuning import loss_resolution
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.problem_setup import build_problem, parse_fit_arguments
from jaxlin.tuning.solver import search

# An array, tensor, sparse matrix, data frame or sequence of strings. These have no common base class.
type Features = Any
type ColumnNames = str | int | Sequence[str | int]


def _has_probabilities(estimator: "LinearClassifier") -> bool:
    if not (loss := loss_resolution.resolve_loss(estimator.loss)).has_probabilities:
        raise AttributeError(f"a {loss.name} model has scores but no probabilities; use loss='softmax'")
    return True


def _is_table(X: Features) -> bool:
    """A pandas frame of sparse columns counts as a sparse matrix."""
    return (hasattr(X, "columns") and not hasattr(getattr(X, "sparse", None), "to_coo")) or is_text_sequence(X)


def _expand_to_input_columns(model: Model, weights: np.ndarray) -> np.ndarray:
    """Inserts a zero weight for each input column that the model excludes, unless a column maps to several features."""
    schema = model.layout.schema
    if schema is None or not all(column.is_numeric and column.length == 1 for column in schema.columns):
        return model.expand_columns(weights)
    column_indices = {name: index for index, name in enumerate(schema.header)}
    expanded = np.zeros((len(weights), len(column_indices)))
    expanded[:, [column_indices[column.name] for column in schema.columns]] = weights
    return expanded


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A multiclass SVM or softmax classifier, solved to a certified optimum.

    The parameters are those of `jaxlin.solve`. With `lam=None` or a list, lam is selected by validation.

    Attributes
    ----------
    coef_, intercept_ : in the units of raw features; one row for two classes, as in scikit-learn.
    lam_ : the lam that was used.
    gap_ : the relative duality gap: the objective is within this fraction of the optimum.
    n_iter_ : passes over the data in the final fit.
    model_, trials_, warnings_ : the `jaxlin.Model`, which can be saved; the trials of the lam path; the warnings.
    """

    def __init__(
        self,
        loss: Any = "hinge",
        lam: float | Sequence[float] | None = None,
        bias: str = "free",
        scale: str = "auto",
        tol: float = 1e-4,
        class_weight: str | Mapping | None = None,
        delta: float = 1.0,
        folds: object = None,
        validation: float | None = None,
        select: str | None = None,
        max_passes: int = 5000,
        seed: int = 0,
        memory_gb: float | None = None,
        refit: bool = True,
        text: ColumnNames | None = None,
        categories: ColumnNames | None = None,
        keep_columns: ColumnNames | None = None,
    ) -> None:
        self.loss = loss
        self.lam = lam
        self.bias = bias
        self.scale = scale
        self.tol = tol
        self.class_weight = class_weight
        self.delta = delta
        self.folds = folds
        self.validation = validation
        self.select = select
        self.max_passes = max_passes
        self.seed = seed
        self.memory_gb = memory_gb
        self.refit = refit
        self.text = text
        self.categories = categories
        self.keep_columns = keep_columns

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_arrays(self, X: Features, *y: object, reset: bool = True) -> Any:
        """Returns X, or the pair (X, y) if `y` is given."""
        if is_jax_or_torch_array(X):  # scikit-learn would copy it to the host, or reject it.
            return validate_data(self, X, *y, skip_check_array=True, reset=reset)
        # Non-finite values are detected in the first pass over the rows.
        return validate_data(self, X, *y, accept_sparse=True, ensure_all_finite=False, reset=reset)

    def _validate_training_data(self, X: Features, y: ArrayLike) -> tuple[Features, np.ndarray]:
        """Data frames and strings are validated later by jaxlin's table reader, as in `solve`."""
        y = to_numpy(y) if is_jax_or_torch_array(y) else y
        if not _is_table(X):
            return self._validate_arrays(X, y)
        self.__dict__.pop("n_features_in_", None)
        validate_data(self, np.empty((0, 1)) if is_text_sequence(X) else X, y, skip_check_array=True)
        return X, column_or_1d(y, warn=True)

    def fit(
        self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fits the model, and issues a ConvergenceWarning if the duality gap does not reach `tol`.

        Args:
          X: An array, tensor, sparse matrix or data frame of shape [rows, features], or a sequence of strings.
          y: Class labels, shape [rows].
          sample_weight: Non-negative weights, shape [rows].
          groups: Group IDs, shape [rows]. A validation split never divides a group.
        """
        keywords = {name: getattr(self, name) for name in self._get_param_names()} | {"groups": groups}
        X, y = self._validate_training_data(X, y)
        check_classification_targets(y)
        data, options = parse_fit_arguments(SolveOptions, X, y, keywords)
        problem = build_problem(data, options, sample_weight, has_validated_labels=True)
        result = search.solve_problem(problem, options, Callbacks())
        self.classes_ = result.model.classes
        if result.best.status != "converged":
            warnings.warn(result.warnings[-1], ConvergenceWarning, stacklevel=2)
        self.model_ = result.model
        self.trials_ = result.trials
        self.warnings_ = result.warnings
        self.lam_ = result.best.lam
        self.gap_ = result.best.gap
        self.n_iter_ = int(result.best.passes)
        weights, bias = result.model.raw_params
        if len(self.classes_) == 2:
            weights = np.diff(weights, axis=0)
            bias = np.diff(bias)
        self.coef_ = _expand_to_input_columns(result.model, weights)
        self.intercept_ = bias
        return self

    def _validate_prediction_data(self, X: Features) -> Features:
        check_is_fitted(self)
        schema = self.model_.layout.schema
        if schema is None:
            return self._validate_arrays(X, reset=False)
        if _is_table(X):
            return X
        # An array is assumed to have the training frame's columns, in the same order.
        X = validate_data(self, X, dtype=None, accept_sparse=True, ensure_all_finite=False, reset=False)
        return create_table(to_dense(X), schema.header)

    def decision_function(self, X: Features) -> np.ndarray:
        x = self._validate_prediction_data(X)
        scores = self.model_.scores(x)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Features) -> np.ndarray:
        x = self._validate_prediction_data(X)
        return self.model_.predict(x)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Features) -> np.ndarray:
        x = self._validate_prediction_data(X)
        return self.model_.probabilities(x)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Features) -> np.ndarray:
        x = self._validate_prediction_data(X)
        return log_softmax(self.model_.scores(x))
