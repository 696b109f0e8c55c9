"""Compares `probe` with a loop over scikit-learn: all layers with lam tuned, and many few-shot samples at one lam."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import harness
import numpy as np
from harness import Job, JobFactory
from problems import LabeledArrays
from tables import COMPARISON_HEADER, Row, format_comparison, print_table

import jaxlin

if TYPE_CHECKING:
    from jaxlin import Probes

SHOTS = [1, 2, 4, 8, 16]
SEED_COUNT = 20
MAX_TEST_ROWS = 2000
# File stem, class count and maximum row count.
LAYER_CASES = [("banking77-distilgpt2", 12, 2000), ("banking77-distilgpt2", 40, 3000), ("cifar10-resnet50", 10, 2000)]
# File stem, layer index and class count.
FEW_SHOT_CASES = [("cifar10-dinov2", 0, 10), ("banking77-distilgpt2", 3, 10)]
BASELINE_IMPORTS = ("sklearn.linear_model", "sklearn.pipeline")

type LayeredSplit = tuple[dict[int | str, np.ndarray], np.ndarray]
type LayerSource = tuple[Path, int, int]  # The arguments of `_load_layer`.


def _load_splits(path: Path, class_count: int, max_rows: int | None = None) -> list[LayeredSplit]:
    """Returns (layers, labels) of the training and test splits, restricted to the first `class_count` classes."""
    data = jaxlin.load_data(path)
    classes = np.unique(data.y)[:class_count]
    splits = []
    for split, row_limit in ((data, max_rows), (data.test, MAX_TEST_ROWS)):
        rows = np.flatnonzero(np.isin(split.y, classes))[:row_limit]
        layers = split.layers or {0: split.x}
        splits.append(({name: x[rows].astype(np.float32) for name, x in layers.items()}, split.y[rows]))
    return splits


def _load_layer(path: Path, layer_index: int, class_count: int) -> list[LabeledArrays]:
    return [(layers[layer_index], labels) for layers, labels in _load_splits(path, class_count)]


def _score_baseline(
    alpha: float | None, training: LabeledArrays, test: LabeledArrays, scale: str = "standardize"
) -> float:
    """Returns scikit-learn's test accuracy. If `alpha` is None, cross-validation selects it."""
    from sklearn import linear_model, pipeline, preprocessing

    classifier = linear_model.LogisticRegressionCV() if alpha is None else linear_model.LogisticRegression(alpha=alpha)
    classifier.set_params(solver="newton-cg")
    if scale != "none":
        classifier = pipeline.make_pipeline(preprocessing.StandardScaler(), classifier)
    return classifier.fit(*training).score(*test)


def _summarize_probes(probes: Probes) -> tuple[float, list[np.ndarray]]:
    """Returns the mean test accuracy, and the training row indices of each sample."""
    return float(np.mean([row["test_accuracy"] for row in probes.table])), list(probes.draws.values())


def _create_jaxlin_layers_job(path: Path, class_count: int, max_rows: int) -> Job:
    (layers, y), test = _load_splits(path, class_count, max_rows)
    return Job(lambda: jaxlin.probe(layers, y, test=test), _summarize_probes)


def _create_baseline_layers_job(_: list[np.ndarray], path: Path, class_count: int, max_rows: int) -> Job:
    (layers, y), (test_layers, y_test) = _load_splits(path, class_count, max_rows)

    def score_layers() -> list[float]:
        return [_score_baseline(None, (x, y), (test_layers[name], y_test)) for name, x in layers.items()]

    return Job(score_layers, np.mean, BASELINE_IMPORTS)


def _create_jaxlin_few_shot_job(source: LayerSource, lam: float, scale: str) -> Job:
    (x, y), test = _load_layer(*source)
    return Job(
        lambda: jaxlin.probe(x, y, test=test, shots=SHOTS, seeds=SEED_COUNT, lam=lam, scale=scale), _summarize_probes
    )


def _create_baseline_few_shot_job(samples: list[np.ndarray], source: LayerSource, lam: float, scale: str) -> Job:
    (x, y), test = _load_layer(*source)

    def score_samples() -> list[float]:
        return [_score_baseline(2 * lam * len(rows), (x[rows], y[rows]), test, scale) for rows in samples]

    return Job(score_samples, np.mean, BASELINE_IMPORTS)


def _compare_jobs(create_jaxlin_job: JobFactory, create_baseline_job: JobFactory, *arguments: object) -> Row:
    """Measures jaxlin first, so that the baseline can train on the same samples."""
    timing = harness.measure_jaxlin(create_jaxlin_job, *arguments)
    accuracy, samples = timing.metrics
    baseline = harness.measure_baseline(create_baseline_job, samples, *arguments)
    return [*format_comparison("newton-cg", baseline, timing), f"{baseline.metrics:.4f}", f"{accuracy:.4f}"]


def _generate_rows(data_directory: Path) -> Iterator[Row]:
    for stem, class_count, max_rows in LAYER_CASES:
        path = data_directory / f"{stem}.npz"
        (layers, y), _ = _load_splits(path, class_count, max_rows)
        cells = _compare_jobs(_create_jaxlin_layers_job, _create_baseline_layers_job, path, class_count, max_rows)
        yield [f"{stem}: {len(layers)} layers, {len(y):,} rows, {class_count} classes", *cells]
    for stem, layer_index, class_count in FEW_SHOT_CASES:
        source = (data_directory / f"{stem}.npz", layer_index, class_count)
        for lam, scale, scale_label in ((0.1, "standardize", "standardised"), (0.01, "none", "raw")):
            cells = _compare_jobs(_create_jaxlin_few_shot_job, _create_baseline_few_shot_job, source, lam, scale)
            yield [f"{stem}: 100 few-shot draws, {scale_label}", *cells]


def run_benchmarks(data_directory: Path) -> None:
    header = f"job | {COMPARISON_HEADER} | peer's mean test accuracy | jaxlin's"
    print_table("Probes", header, _generate_rows(data_directory))
