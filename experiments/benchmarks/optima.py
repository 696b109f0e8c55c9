"""Compares a solve at one lam on dense data with scikit-learn and Cyanure, at an equal or lower objective."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import harness
import numpy as np
from harness import Job
from matching import CRAMMER_SINGER, MATCHED_HEADER, compare_at_equal_objective
from problems import BenchmarkDataset, RealDataset, SyntheticDataset
from tables import Row, print_table

import jaxlin

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

LOGISTIC_SOLVERS = ("newton-cg", "lbfgs")
HEADER = f"data | lam | {MATCHED_HEADER}"

type FitOutput = tuple[np.ndarray, np.ndarray, int]  # Weights, bias and pass count.


class BenchmarkCase(NamedTuple):
    dataset: BenchmarkDataset
    lam: float
    loss: str = "softmax"
    scale: str = "none"
    interface: str = "solve"

    def __str__(self) -> str:
        scale_suffix = "" if self.scale == "none" else ", standardised"
        interface_suffix = "" if self.interface == "solve" else f"; `{self.interface}`"
        return f"{self.dataset}{scale_suffix}{interface_suffix}"

    @property
    def bias(self) -> str:
        """LIBLINEAR has no unpenalized bias: it appends a constant feature."""
        return "free" if self.loss == "softmax" else "penalized"


def _compute_objective(case: BenchmarkCase, x: np.ndarray, y: np.ndarray, w: np.ndarray, b: np.ndarray) -> float:
    """Computes the objective in float64, identically for every implementation. `w` applies to the scaled features."""
    from scipy import special

    if len(w) == 1:  # A binary model's row is the difference of jaxlin's two rows.
        w = np.r_[-w, w] / 2
        b = np.r_[-b, b] / 2
    w = np.asarray(w, float)
    mean = 0 if case.scale == "none" else x.mean(0, dtype=float)
    std = 1 if case.scale == "none" else x.std(0, dtype=float)
    divisor = np.where(std, std, 1)
    loss_sum = 0.0
    for rows in np.array_split(np.arange(len(x)), len(x) // 2000 + 1):
        scores = (x[rows] - mean) / divisor @ w.T + np.asarray(b, float)
        score_differences = scores - scores[np.arange(len(rows)), y[rows], None]
        if case.loss == "softmax":
            losses = special.logsumexp(score_differences, 1)
        else:
            losses = np.maximum(score_differences + 1, 0).sum(1) - 1
        loss_sum += losses.sum()
    squared_norm = np.square(w).sum() + np.square(b).sum() * (case.bias == "penalized")
    return float(loss_sum / len(x) + case.lam * squared_norm)


def _create_classifier(baseline_name: str, case: BenchmarkCase, y: np.ndarray) -> BaseEstimator:
    """Uses the baseline's default tolerance, and a `max_iter` that suffices to reach it."""
    from sklearn import linear_model, svm

    alpha = (1 if y.max() == 1 else 2) * case.lam * len(y)
    if baseline_name == "Cyanure":
        from cyanure.estimators import Classifier

        return Classifier("multiclass-logistic", "l2", lambda_1=2 * case.lam, verbose=False, fit_intercept=True)
    if baseline_name in LOGISTIC_SOLVERS:
        return linear_model.LogisticRegression(alpha=alpha, solver=baseline_name, max_iter=5000)
    multi_class = "crammer_singer" if baseline_name == CRAMMER_SINGER else "ovr"
    return svm.LinearSVC(C=1 / alpha, loss="hinge", multi_class=multi_class, max_iter=100_000, random_state=0)


def _create_baseline_job(baseline_name: str, case: BenchmarkCase) -> Job:
    x, y = case.dataset.load_arrays()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Cyanure's C++ code writes to stdout, which holds the table.

    def fit_baseline() -> BaseEstimator:
        from sklearn.preprocessing import StandardScaler

        with contextlib.redirect_stderr(io.StringIO()):
            classifier = _create_classifier(baseline_name, case, y)
            return classifier.fit(x if case.scale == "none" else StandardScaler().fit_transform(x), y)

    def compute_baseline_objective(classifier: BaseEstimator) -> float:
        w = classifier.coef_ if classifier.coef_.shape[1] == x.shape[1] else classifier.coef_.T
        return _compute_objective(case, x, y, w, np.ravel(classifier.intercept_))

    extra_imports = ["cyanure.estimators"] if baseline_name == "Cyanure" else []
    return Job(fit_baseline, compute_baseline_objective, ("sklearn.linear_model", *extra_imports))


def _create_jaxlin_job(case: BenchmarkCase, tol: float) -> Job:
    """The job's metrics are the objective and the pass count."""
    x, y = case.dataset.load_arrays()
    options = {"loss": case.loss, "lam": case.lam, "bias": case.bias, "tol": tol}

    def run_solve() -> FitOutput:
        result = jaxlin.solve(x, y, scale=case.scale, **options)
        return result.model.weights, result.model.bias, result.best.passes

    def run_estimator() -> FitOutput:
        from jaxlin.estimator import LinearClassifier

        classifier = LinearClassifier(scale=case.scale, **options).fit(x, y)  # type: ignore[arg-type]
        return classifier.model_.weights, classifier.model_.bias, classifier.n_iter_

    def run_minimize() -> FitOutput:
        solution = jaxlin.minimize(x, y, classes=int(y.max()) + 1, **options)
        return np.asarray(solution.params.w), np.asarray(solution.params.b), int(solution.passes)

    def compute_metrics(output: FitOutput) -> tuple[float, int]:
        w, b, pass_count = output
        return _compute_objective(case, x, y, w, b), pass_count

    workloads = {"solve": run_solve, "LinearClassifier": run_estimator, "minimize": run_minimize}
    return Job(workloads[case.interface], compute_metrics)


def _measure_case(case: BenchmarkCase, baseline_names: tuple[str, ...]) -> Row:
    baseline_name, baseline = harness.measure_fastest_baseline(_create_baseline_job, baseline_names, case)
    return [case, f"{case.lam:.3g}", *compare_at_equal_objective(baseline_name, baseline, _create_jaxlin_job, case)]


def _list_real_datasets(data_directory: Path) -> list[RealDataset]:
    return [
        RealDataset(data_directory / "cifar-10-batches-bin", 40_000),
        RealDataset(data_directory / "fashion-mnist"),
        RealDataset(data_directory / "cifar10-dinov2.npz"),
        RealDataset(data_directory / "cifar10-resnet50.npz"),
    ]


def benchmark_softmax(data_directory: Path) -> None:
    cifar, fashion, dino, resnet = _list_real_datasets(data_directory)
    cases = [
        BenchmarkCase(cifar, 1.25e-3),
        BenchmarkCase(cifar, 1.25e-5),
        BenchmarkCase(fashion, 1e-4),
        BenchmarkCase(dino, 1e-2),
        BenchmarkCase(dino, 1e-4),
        BenchmarkCase(resnet, 1e-3),
        BenchmarkCase(resnet, 1e-2, scale="standardize"),
        BenchmarkCase(fashion, 1e-3, scale="standardize"),
        BenchmarkCase(fashion, 1e-4, interface="minimize"),
        BenchmarkCase(dino, 1e-4, interface="minimize"),
    ]
    baseline_names = (*LOGISTIC_SOLVERS, "Cyanure") if importlib.util.find_spec("cyanure") else LOGISTIC_SOLVERS
    print_table("Softmax on real data", HEADER, (_measure_case(case, baseline_names) for case in cases))


def benchmark_shapes(_: Path) -> None:
    datasets_by_scale = {
        "none": [
            SyntheticDataset(150, 4, 3),
            SyntheticDataset(2000, 60, 8),
            SyntheticDataset(100_000, 256, 2),
            SyntheticDataset(30_000, 256, 1000),
            SyntheticDataset(500, 20_000, 5),
            SyntheticDataset(20_000, 50, 5, has_mixed_units=True),
        ],
        "standardize": [SyntheticDataset(30_000, 384, 100), SyntheticDataset(1_000_000, 32, 5, has_mixed_units=True)],
    }
    cases = [
        BenchmarkCase(dataset, dataset.feature_count / dataset.row_count / 30, "softmax", scale, "LinearClassifier")
        for scale, datasets in datasets_by_scale.items()
        for dataset in datasets
    ]
    print_table("Softmax on other shapes", HEADER, (_measure_case(case, LOGISTIC_SOLVERS) for case in cases))


def benchmark_hinge(data_directory: Path) -> None:
    cifar, fashion, dino, _ = _list_real_datasets(data_directory)
    mixed_units = SyntheticDataset(3000, 40, 2, has_mixed_units=True)
    cases_by_baseline = {
        "LinearSVC": [
            BenchmarkCase(SyntheticDataset(100_000, 256, 2), 1e-3, "hinge"),
            BenchmarkCase(mixed_units, 1e-3, "hinge", "standardize", "LinearClassifier"),
        ],
        CRAMMER_SINGER: [
            BenchmarkCase(cifar._replace(max_rows=3000), 1e-2, "hinge"),
            BenchmarkCase(fashion, 1e-3, "hinge"),
            BenchmarkCase(dino, 1e-2, "hinge", "standardize"),
            BenchmarkCase(SyntheticDataset(10_000, 128, 50), 1e-2, "hinge", "standardize", "LinearClassifier"),
            BenchmarkCase(SyntheticDataset(150, 4, 3), 1e-2, "hinge"),
        ],
    }
    rows = (_measure_case(case, (name,)) for name, cases in cases_by_baseline.items() for case in cases)
    print_table("The hinge", HEADER, rows)
