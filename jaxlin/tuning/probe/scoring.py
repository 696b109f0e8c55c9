"""Test metrics for many probes of one layer, computed in one pass over the test rows."""

import dataclasses

import numpy as np

from jaxlin.data.dataset import Dataset
from jaxlin.data.labels import create_unknown_labels_error, match_labels, to_sortable_array
from jaxlin.data.scaling import Scaling
from jaxlin.model.classifier import Model
from jaxlin.model.metrics import compute_sample_size, compute_wilson_interval, count_groups
from jaxlin.options import ProbeOptions
from jaxlin.tuning.probe.sampling import Setting, shuffle_labels


def _concatenate_models(models: list[Model]) -> Model:
    """Concatenates the class axes. Each scaling is absorbed into the weights, relative to the first model's shift."""
    first_model = models[0]
    shift = first_model.scaling.shift
    weights = [model.raw_params[0] for model in models]
    biases = [model.bias + w @ (shift - model.scaling.shift) for model, w in zip(models, weights, strict=True)]
    scaling = Scaling(shift, np.ones_like(shift), first_model.scaling.is_unit_norm)
    return dataclasses.replace(
        first_model, weights=np.concatenate(weights), bias=np.concatenate(biases), scaling=scaling
    )


def _predict_class_indices(models: list[Model], test_set: Dataset) -> np.ndarray:
    """Returns the predictions, shape [models, rows]."""
    class_count = len(models[0].classes)
    # Models of a table differ in their imputation, and sparse models may differ in their features.
    has_distinct_inputs = any(model.layout.schema or model.feature_indices is not None for model in models)
    if len(models) > 1 and not has_distinct_inputs:
        models = [_concatenate_models(models)]
    predictions = []
    for model in models:
        score_blocks = model.iter_score_blocks(test_set)
        blocks = [scores.reshape(len(scores), -1, class_count).argmax(2) for _, scores in score_blocks]
        predictions.append(np.concatenate(blocks))
    return np.concatenate(predictions, axis=1).T


def encode_test_labels(test_set: Dataset, classes: np.ndarray) -> np.ndarray:
    """Returns the class indices of the labeled rows. Each unknown label gets a distinct index from `len(classes)`."""
    assert test_set.y is not None
    labels = to_sortable_array(test_set.y if test_set.label_mask is None else test_set.y[test_set.label_mask])
    class_indices, unknown_labels = match_labels(labels, classes)
    is_unknown = class_indices < 0
    if is_unknown.all():
        raise create_unknown_labels_error(unknown_labels, classes)
    return np.where(is_unknown, len(classes) + np.unique(labels, return_inverse=True)[1], class_indices)


def _compute_metrics(predictions: np.ndarray, labels: np.ndarray, sample_size: float) -> dict[str, float]:
    is_correct = predictions == labels
    accuracy = float(is_correct.mean())
    low, high = compute_wilson_interval(accuracy, sample_size)
    support = np.bincount(labels)
    recalls = np.bincount(labels, is_correct)[support > 0] / support[support > 0]
    return {
        "test_accuracy": accuracy,
        "test_low": low,
        "test_high": high,
        "test_balanced_accuracy": float(recalls.mean()),
    }


def compute_test_metrics(
    models: list[Model], settings: list[Setting], test_sets: list[Dataset], options: ProbeOptions
) -> list[dict[str, float]]:
    """Returns, for each model, all metrics on the first test set and the accuracy on each further one.

    The test labels of a control are shuffled too. Otherwise its accuracy would depend on the arbitrary class that it
    assigns to each cluster.
    """
    records: list[dict[str, float]] = [{} for _ in models]
    for test_set in test_sets:
        true_labels = encode_test_labels(test_set, models[0].classes)
        predictions = _predict_class_indices(models, test_set)
        if test_set.label_mask is not None:
            predictions = predictions[:, test_set.label_mask]
        sample_size = compute_sample_size(len(true_labels), count_groups(test_set))
        for record, setting, model_predictions in zip(records, settings, predictions, strict=True):
            labels = shuffle_labels(options, setting.seed, true_labels) if setting.control else true_labels
            metrics = _compute_metrics(model_predictions, labels, sample_size)
            if test_set is test_sets[0]:
                record.update(metrics)
            else:
                record[f"test_accuracy {test_set.name}"] = metrics["test_accuracy"]
    return records
