"""Evaluates the selected model on the test sets, and writes the result files of `train`, `sweep` and `solve`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.data.dataset import Dataset
from jaxlin.data.labels import create_unknown_labels_error, match_labels, to_json_values
from jaxlin.data.loading.held_out_sets import check_rows
from jaxlin.errors import InputError
from jaxlin.model.classifier import Model
from jaxlin.model.metrics import MetricAccumulator
from jaxlin.model.serialization import write_model
from jaxlin.runs import manifest, run_files
from jaxlin.runs.top_terms import find_top_terms
from jaxlin.tuning.problem import Problem
from jaxlin.tuning.result import Result, Trial

MAX_SAMPLE_CLASSES = 20
SAMPLES_PER_CLASS = 6
MAX_EXAMPLE_ROWS = 20_000


class _TestEvaluation(NamedTuple):
    data: Dataset
    accumulator: MetricAccumulator
    metrics: JsonObject


def check_test_rows(problem: Problem, requires_known_label: bool) -> None:
    """Raises before training the errors that evaluating the test sets would raise after it.

    Args:
      problem: The problem whose test sets are checked.
      requires_known_label: Whether to reject a test set that has no label in common with the training set.
    """
    for test in problem.data.tests:
        assert test.y is not None
        check_rows(test, "test", problem.data.layout)
        indices, unknown_labels = match_labels(test.y, problem.classes)
        if requires_known_label and (indices < 0).all():
            raise create_unknown_labels_error(unknown_labels, problem.classes)


def _sample_example_rows(problem: Problem, validation_mask: np.ndarray) -> tuple[Dataset, str]:
    """Returns evenly spaced validation rows, or else training rows, and their split's name. Used without a test set."""
    row_count = len(validation_mask)
    indices = np.flatnonzero(validation_mask) if validation_mask.any() else np.arange(row_count)
    max_row_count = min(MAX_EXAMPLE_ROWS, max(100, 2**24 * row_count // (problem.data.x.size + 1)))
    indices = indices[:: len(indices) // max_row_count + 1]
    data = Dataset(
        problem.data.x[indices],
        problem.classes[problem.labels[indices]],
        images=problem.data.images,
        schema=problem.data.schema,
    )
    return data, "validation" if validation_mask.any() else "training"


def _write_examples(
    path: Path, problem: Problem, examples: Dataset, split_name: str, accumulator: MetricAccumulator
) -> None:
    """Writes the confusion matrix and the example images, so that `jaxlin plot` does not need the dataset."""
    data = problem.data
    class_names = list(map(str, to_json_values(problem.classes)))
    if data.class_names and set(problem.classes.tolist()) <= set(range(len(data.class_names))):
        class_names = [data.class_names[int(label)] for label in problem.classes]
    arrays: dict[str, Any] = {"names": class_names, "part": split_name}
    if accumulator.confusion is not None:
        arrays["confusion"] = accumulator.confusion
    if data.images and data.images.size[2] in (1, 3):
        sampled_labels = range(min(len(class_names), MAX_SAMPLE_CLASSES))
        sample_indices = np.concatenate(
            [np.flatnonzero(problem.labels == label)[:SAMPLES_PER_CLASS] for label in sampled_labels]
        )
        misclassified = np.array(accumulator.misclassified, int).reshape(-1, 3)  # Row index, true and predicted class.
        example_format = examples.images or data.images
        dtype = np.uint8 if data.x.dtype == np.uint8 else np.float32
        arrays |= {
            "samples": data.images.unflatten_rows(data.x[sample_indices]).astype(dtype),
            "sample_classes": problem.labels[sample_indices],
            "mistakes": example_format.unflatten_rows(examples.x[misclassified[:, 0]]).astype(dtype),
            "mistake_classes": misclassified[:, 1:],
        }
    with manifest.open_tracked(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def _create_summary(problem: Problem, best_trial: JsonObject, warnings: list[str]) -> JsonObject:
    return {
        "format_version": run_files.FORMAT_VERSION,
        **best_trial,
        "test_accuracy": None,
        "loss": problem.loss.name,
        "select": problem.options.criterion,
        "rows": len(problem.labels),
        "features": problem.shape[1],
        "classes": to_json_values(problem.classes),
        "notes": problem.data.notes,
        "warnings": warnings,
    }


def write_failure(directory: Path, problem: Problem, trials: list[Trial], message: str) -> None:
    """Writes trials.csv and summary.json for a run that diverged, and removes its checkpoint."""
    run_files.write_trials(directory, trials)
    best_trial = dict.fromkeys(run_files.TRIAL_COLUMNS) | {"status": "diverged"}
    run_files.write_json(directory / "summary.json", _create_summary(problem, best_trial, [message]))
    manifest.remove_tracked_files(directory, "checkpoint.npz")


def _evaluate_test_sets(tests: list[Dataset], model: Model, warnings: list[str]) -> list[_TestEvaluation]:
    """Appends to `warnings`, and skips a test set that cannot be evaluated."""
    evaluations = []
    for test in tests:
        try:
            accumulator = MetricAccumulator(model).add_rows(test)
            metrics = accumulator.compute_metrics()
        except InputError as error:  # Public datasets often replace their test labels with -1.
            warnings.append(f"the test rows are not scored: {error}")
            continue
        prefix = f"{test.name}: " if len(tests) > 1 else ""
        warnings += [prefix + warning for warning in metrics.pop("warnings")]
        evaluations.append(_TestEvaluation(test, accumulator, metrics))
    return evaluations


def write_result(directory: Path, problem: Problem, result: Result) -> JsonObject:
    """Writes model.npz, trials.csv, history.csv and examples.npz. Returns the content for summary.json."""
    with manifest.open_tracked(directory / "model.npz") as file:
        write_model(result.model, file)
    run_files.write_trials(directory, result.trials)
    run_files.write_histories(directory, result.histories)
    warnings = [warning for warning in result.warnings if warning not in problem.data.notes]
    summary = _create_summary(problem, run_files.serialize_trial(result.best) | {"trial": result.chosen}, warnings)

    if top_terms := find_top_terms(result.model):
        class_names = map(str, to_json_values(result.model.classes))
        summary["strongest_words"] = {
            name: [term for term, _ in class_terms] for name, class_terms in zip(class_names, top_terms, strict=True)
        }
    evaluations = _evaluate_test_sets(problem.data.tests, result.model, summary["warnings"])
    summary["test_sets"] = [{"name": evaluation.data.name} | evaluation.metrics for evaluation in evaluations]
    if evaluations:
        examples, accumulator, metrics = evaluations[0]
        split_name = "test"
        summary |= {"test_accuracy": metrics["accuracy"], "test_metrics": metrics}
    else:
        examples, split_name = _sample_example_rows(problem, result.held_out)
        accumulator = MetricAccumulator(result.model).add_rows(examples)
    _write_examples(directory / "examples.npz", problem, examples, split_name, accumulator)
    return summary
