"""Compares solves on sparse TF-IDF features with scikit-learn and LIBLINEAR, and scales them to a million features."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import harness
import numpy as np
from harness import Job
from matching import CRAMMER_SINGER, MATCHED_HEADER, compare_at_equal_objective
from tables import Row, print_table

import jaxlin

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from sklearn.base import BaseEstimator


class SyntheticCorpus(NamedTuple):
    row_count: int
    vocabulary_size: int
    document_length: int
    class_count: int


C_BY_LOSS = {"softmax": 100, "hinge": 1}
BASELINES_BY_LOSS = {"softmax": ("newton-cg", "saga", "lbfgs"), "hinge": (CRAMMER_SINGER,)}
TOPICAL_FRACTION = 0.25
STOP_WORD_COUNT = 50
COMPARISON_CORPORA = [SyntheticCorpus(6000, 3_000_000, 75, 4), SyntheticCorpus(50_000, 400_000, 60, 4)]
SCALING_CORPORA = [SyntheticCorpus(20_000, 100_000, 108, 4), SyntheticCorpus(200_000, 1_000_000, 108, 4)]


def _generate_documents(corpus: SyntheticCorpus) -> tuple[csr_array, np.ndarray]:
    """Returns TF-IDF features of Zipf-distributed terms, and labels.

    A TOPICAL_FRACTION of the terms is replaced by a nearby term whose index modulo `class_count` is the label.
    """
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfTransformer

    row_count, vocabulary_size, document_length, class_count = corpus
    rng = np.random.default_rng(0)
    cumulative_weights = np.cumsum(1 / np.arange(10, vocabulary_size + 10))
    y = rng.integers(class_count, size=row_count)
    term_indices = np.empty((row_count, document_length), np.int32)
    for rows in np.array_split(np.arange(row_count), row_count // 5000 + 1):
        terms = np.searchsorted(cumulative_weights, cumulative_weights[-1] * rng.random((len(rows), document_length)))
        is_topical = (rng.random(terms.shape) < TOPICAL_FRACTION) & (terms > STOP_WORD_COUNT)
        topical_terms = terms - terms % class_count + y[rows, None]
        term_indices[rows] = np.where(is_topical, topical_terms, terms).clip(max=vocabulary_size - 1)
    indptr = np.arange(0, term_indices.size + 1, document_length, dtype=np.int32)
    ones = np.ones(term_indices.size, np.float32)
    counts = sparse.csr_array((ones, term_indices.ravel(), indptr), (row_count, vocabulary_size))
    counts.sum_duplicates()
    return TfidfTransformer(sublinear_tf=True).fit(counts).transform(counts, copy=False), y


def _save_features(source: Path | SyntheticCorpus, directory: Path, keep_unused_terms: bool = False) -> str:
    """Writes x.npz and y.npy, and returns the dataset's display name.

    Each job loads these files, so that its process has not imported the other implementation's library.
    """
    from scipy import sparse

    if isinstance(source, Path):
        data = jaxlin.load_data(source)
        x = data.x
        y = np.unique(data.y, return_inverse=True)[1]
    else:
        x, y = _generate_documents(source)
        if not keep_unused_terms:
            x = x[:, np.unique(x.indices)]  # A fitted vocabulary has only the terms that occur.
    sparse.save_npz(directory / "x.npz", x, compressed=False)
    np.save(directory / "y.npy", y)
    prefix = "Banking77, " if isinstance(source, Path) else ""
    return f"{prefix}{x.shape[0]:,} x {x.shape[1]:,}, {y.max() + 1} classes"


def _load_features(directory: Path) -> tuple[csr_array, np.ndarray]:
    from scipy import sparse

    return sparse.load_npz(directory / "x.npz"), np.load(directory / "y.npy")


def _compute_softmax_objective(w: np.ndarray, b: np.ndarray, x: csr_array, y: np.ndarray) -> float:
    from scipy import special

    losses = -special.log_softmax(x @ w.T.astype(float) + b, axis=1)[np.arange(len(y)), y]
    return float(losses.mean() + np.square(w, dtype=float).sum() / (2 * C_BY_LOSS["softmax"] * len(y)))


def _create_baseline_job(baseline_name: str, directory: Path) -> Job:
    x, y = _load_features(directory)

    def fit_baseline() -> BaseEstimator:
        from sklearn import linear_model, svm

        if baseline_name == CRAMMER_SINGER:
            return svm.LinearSVC(C=C_BY_LOSS["hinge"], multi_class="crammer_singer").fit(x, y)
        return linear_model.LogisticRegression(alpha=1 / C_BY_LOSS["softmax"], solver=baseline_name).fit(x, y)

    def compute_baseline_objective(classifier: BaseEstimator) -> float:
        return _compute_softmax_objective(classifier.coef_, classifier.intercept_, x, y)

    return Job(fit_baseline, compute_baseline_objective, ("sklearn.linear_model",))


def _create_jaxlin_job(directory: Path, loss: str, lam: float | None, tol: float) -> Job:
    """If `lam` is None, the job uses the equivalent of the baseline's C."""
    x, y = _load_features(directory)
    lam = lam or 1 / (2 * len(y) * C_BY_LOSS[loss])
    return Job(
        lambda: jaxlin.solve(x, y, loss=loss, lam=lam, tol=tol),
        lambda result: (
            _compute_softmax_objective(result.model.coef, result.model.intercept, x, y),
            result.best.passes,
        ),
    )


def _generate_comparison_rows(data_directory: Path, temp_directory: Path) -> Iterator[Row]:
    for source in (data_directory / "banking77-train.csv", *COMPARISON_CORPORA):
        dataset_name = harness.run_in_subprocess(_save_features, source, temp_directory)
        for loss, baseline_names in BASELINES_BY_LOSS.items():
            name, baseline = harness.measure_fastest_baseline(_create_baseline_job, baseline_names, temp_directory)
            cells = compare_at_equal_objective(name, baseline, _create_jaxlin_job, temp_directory, loss, None)
            yield [dataset_name, loss, *cells]


def _generate_scaling_rows(temp_directory: Path) -> Iterator[Row]:
    for corpus in SCALING_CORPORA:
        row: Row = [harness.run_in_subprocess(_save_features, corpus, temp_directory, True)]
        for loss in BASELINES_BY_LOSS:
            timing = harness.measure_jaxlin_warm(_create_jaxlin_job, temp_directory, loss, 1e-5, 1e-4)
            _, pass_count = timing.metrics
            row += [timing.warm_s, pass_count, timing.peak_gb]
        yield row


def run_benchmarks(data_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        header = f"data | loss | {MATCHED_HEADER}"
        print_table("Sparse text", header, _generate_comparison_rows(data_directory, Path(temp_directory)))
        header = "data | softmax, warm | passes | GB | hinge, warm | passes | GB"
        print_table("Sparse growth, at lam 1e-5", header, _generate_scaling_rows(Path(temp_directory)))
