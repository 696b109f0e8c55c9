"""Training and validation metrics for a batch of models, computed in one pass over the data.

In shapes, K is the model count, C the class count, B a block's row count and M the number of `MetricWeights` fields.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlin.array_types import DenseArray
from jaxlin.core.losses.softmax import Softmax
from jaxlin.core.objective import ObjectiveConfig, compute_weighted_loss
from jaxlin.core.problem_batch import ProblemView, compute_batch_scores
from jaxlin.data.scaling import Scaling
from jaxlin.data.weights import normalize_weights
from jaxlin.runtime.chunks import DataPass
from jaxlin.runtime.devices import fetch_to_host
from jaxlin.runtime.rows import DeviceRows, PerRowChunks
from jaxlin.tuning.problem import Fold, Problem

ACCURACY_DECIMALS = 6  # An accuracy is a ratio of float32 sums.


class Evaluation(NamedTuple):
    """The metrics of one model. The validation metrics are None if its fold has no validation rows."""

    loss: float  # The objective without the penalty.
    train_accuracy: float
    validation_accuracy: float | None = None
    validation_balanced_accuracy: float | None = None
    validation_log_loss: float | None = None
    validation_loss: float | None = None


class MetricWeights[T](NamedTuple):
    """One value for each weighting of the rows. Every metric is a mean under one of these weightings."""

    objective: T
    training: T
    validation: T
    balanced_validation: T
    validation_objective: T


class MetricSums(NamedTuple):
    """Weighted sums over rows, which add up across blocks."""

    loss: Array  # [K]
    validation_loss: Array  # [K]
    log_loss: Array | None  # [K], or None if the loss gives no probabilities.
    correct_weight: Array  # [K, M]
    incorrect_weight: Array  # [K, M]


def compute_metric_sums(objective_config: ObjectiveConfig, scores: Array, labels: Array, weights: Array) -> MetricSums:
    """Sums the losses and the weights of correct and incorrect predictions over a block of rows.

    Args:
      objective_config: Provides the loss.
      scores: Class scores, shape [K, C, B].
      labels: Class indices, broadcastable to [K, B].
      weights: The stacked `MetricWeights`, shape [K, M, B].
    """
    labels = jnp.broadcast_to(labels, scores[:, 0].shape)
    metric_weights = MetricWeights(*weights.swapaxes(0, 1))
    is_correct = (scores.argmax(1) == labels)[:, None, :]
    loss = objective_config.loss
    log_loss = None
    if loss.has_probabilities:
        log_loss = compute_weighted_loss(Softmax(), scores, labels, metric_weights.validation)
    return MetricSums(
        loss=compute_weighted_loss(loss, scores, labels, metric_weights.objective),
        validation_loss=compute_weighted_loss(loss, scores, labels, metric_weights.validation_objective),
        log_loss=log_loss,
        correct_weight=(is_correct * weights).sum(2),
        incorrect_weight=(~is_correct * weights).sum(2),
    )


def _evaluate_block(
    objective_config: ObjectiveConfig,
    shared: tuple[Array, ProblemView, Scaling],
    x: Array,
    per_row: tuple[Array, Array],
    _: None,
) -> tuple[MetricSums, None]:
    theta, view, scaling = shared
    scores = compute_batch_scores(objective_config, view.astype(theta.dtype), theta, scaling.apply(x, theta.dtype))
    return compute_metric_sums(objective_config, scores, *per_row), None


def compute_metric_weights(problem: Problem, fold: Fold) -> MetricWeights[np.ndarray]:
    """Returns the normalized row weights of each metric, each of shape [rows]."""
    labels = problem.labels
    validation_weights = problem.weights * fold.validation_mask
    return MetricWeights(
        objective=fold.sample_weights,
        training=normalize_weights(fold.raw_weights, labels),
        validation=normalize_weights(validation_weights, labels),
        balanced_validation=normalize_weights(validation_weights, labels, is_balanced=True),
        validation_objective=problem.compute_sample_weights(validation_weights),
    )


def finalize_metrics(sums: MetricSums) -> list[Evaluation]:
    """Converts sums over all rows, fetched to the host, to one evaluation per model."""
    # Dividing by this sum, and not by 1, makes a perfect accuracy exactly 1.
    total_weight = sums.correct_weight.astype(float) + sums.incorrect_weight
    accuracies = np.round(sums.correct_weight / np.where(total_weight > 0, total_weight, np.nan), ACCURACY_DECIMALS)

    def create_evaluation(index: int) -> Evaluation:
        loss = float(sums.loss[index])
        accuracy = MetricWeights(*accuracies[index].tolist())
        if not MetricWeights(*total_weight[index]).validation:
            return Evaluation(loss, accuracy.training)
        return Evaluation(
            loss=loss,
            train_accuracy=accuracy.training,
            validation_accuracy=accuracy.validation,
            validation_balanced_accuracy=accuracy.balanced_validation,
            validation_log_loss=None if sums.log_loss is None else float(sums.log_loss[index]),
            validation_loss=float(sums.validation_loss[index]),
        )

    return [create_evaluation(index) for index in range(len(total_weight))]


class Evaluator(NamedTuple):
    """Evaluates a batch of models on rows that are sharded over devices."""

    rows: DeviceRows
    data_pass: DataPass
    per_row: PerRowChunks
    scaling: Scaling

    def __call__(self, theta: DenseArray, view: ProblemView) -> list[Evaluation]:
        sums, _ = self.rows.run_pass(self.data_pass, (theta, view, self.scaling), self.per_row)
        return finalize_metrics(fetch_to_host(sums))


def create_evaluator(problem: Problem, rows: DeviceRows, folds: list[Fold], scaling: Scaling) -> Evaluator:
    """Returns an evaluator for batches with one model per fold or, with a single fold, any number of models."""
    weights = np.array([compute_metric_weights(problem, fold) for fold in folds], np.float32)
    per_row = rows.shard_values((problem.labels[None], weights))
    return Evaluator(rows, DataPass(_evaluate_block, problem.objective_config), per_row, scaling)
