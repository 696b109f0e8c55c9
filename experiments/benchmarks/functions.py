"""Compares `train`, `sweep`, `load_data` and `predict` with scikit-learn and pandas."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
from harness import Job, JobFactory
from problems import BenchmarkDataset, RealDataset, SyntheticDataset
from tables import COMPARISON_HEADER, Row, format_comparison, print_table

import jaxlin

EPOCH_COUNT = 20
ETAS = [1e-3, 3e-3, 1e-2, 3e-2]
LAMS = [1e-4, 1e-3, 1e-2, 1e-1]
BASELINE_READERS = {"csv": "read_csv", "parquet": "read_parquet", "svm": "load_svmlight_file"}


def _create_jaxlin_descent_job(function_name: str, dataset: BenchmarkDataset) -> Job:
    x, y = dataset.load_arrays()
    grid = {"eta": ETAS, "lam": LAMS} if function_name == "sweep" else {}
    step_count = EPOCH_COUNT * len(x) * 4 // 5 // 200 + 1  # Batches of 200, on the 80% of rows that train.
    return Job(lambda: getattr(jaxlin, function_name)(x, y, steps=step_count, scale="none", **grid))


def _create_baseline_descent_job(function_name: str, dataset: BenchmarkDataset) -> Job:
    x, y = dataset.load_arrays()
    grid = {"eta0": ETAS, "alpha": LAMS} if function_name == "sweep" else {"eta0": ETAS[:1]}

    def fit_baseline() -> object:
        from sklearn import linear_model, model_selection

        sgd = linear_model.SGDClassifier(max_iter=EPOCH_COUNT, tol=None, learning_rate="constant", n_jobs=-1)
        splitter = model_selection.ShuffleSplit(1, test_size=0.2, random_state=0)
        return model_selection.GridSearchCV(sgd, grid, cv=splitter, refit=False).fit(x, y)

    return Job(fit_baseline, imports=("sklearn.linear_model",))


def _create_jaxlin_read_job(path: Path) -> Job:
    return Job(lambda: jaxlin.load_data(path))


def _create_baseline_read_job(path: Path) -> Job:
    """Like `load_data`, the job produces a feature matrix and labels."""
    reader_name = BASELINE_READERS[path.suffix[1:]]

    def read_file() -> object:
        if path.suffix == ".svm":
            from sklearn import datasets

            return datasets.load_svmlight_file(path)
        import pandas as pd

        frame = getattr(pd, reader_name)(path)
        return frame.pop("label").to_numpy(), frame.to_numpy()

    return Job(read_file)


def _create_jaxlin_predict_job(directory: Path) -> Job:
    x = np.load(directory / "x.npy", mmap_mode="r")
    return Job(lambda: jaxlin.load_model(directory / "model.npz").predict(x), len)


def _create_baseline_predict_job(directory: Path) -> Job:
    x = np.load(directory / "x.npy", mmap_mode="r")

    def predict_labels() -> np.ndarray:
        from sklearn.linear_model import LogisticRegression

        arrays = np.load(directory / "model.npz")
        classifier = LogisticRegression()
        classifier.coef_ = arrays["weights"].astype(np.float32)
        classifier.intercept_ = arrays["bias"].astype(np.float32)
        classifier.classes_ = arrays["classes"]
        return classifier.predict(x)

    return Job(predict_labels, len)


def save_prediction_inputs(directory: Path) -> None:
    """Writes model.npz, and a million input rows to x.npy."""
    SyntheticDataset(100_000, 128, 10).save_arrays(directory, chunk_count=10)
    x, y = (np.load(directory / name, mmap_mode="r")[:20_000] for name in ("x.npy", "y.npy"))
    jaxlin.solve(x, y, lam=1e-3, loss="softmax", scale="none").model.save(directory / "model.npz")


def _save_tables(directory: Path) -> None:
    import pandas as pd
    from sklearn.datasets import dump_svmlight_file

    x, y = SyntheticDataset(420_000, 50, 10).load_arrays()
    frame = pd.DataFrame(x.astype(float).round(6)).add_prefix("f").assign(label=y)
    frame.to_csv(directory / "table.csv", index=False)
    frame.to_parquet(directory / "table.parquet")
    dump_svmlight_file(frame.iloc[:50_000, :-1], y[:50_000], str(directory / "table.svm"))


def _compare_jobs(
    baseline_name: str, create_baseline_job: JobFactory, create_jaxlin_job: JobFactory, *arguments: object
) -> Row:
    baseline = harness.measure_baseline(create_baseline_job, *arguments)
    timing = harness.measure_jaxlin(create_jaxlin_job, *arguments)
    return format_comparison(baseline_name, baseline, timing)


def _generate_rows(data_directory: Path, temp_directory: Path) -> Iterator[Row]:
    datasets = (
        SyntheticDataset(150, 4, 3),
        RealDataset(data_directory / "cifar10-dinov2.npz"),
        RealDataset(data_directory / "fashion-mnist", 20_000),
    )
    for dataset in datasets:
        for function_name in ("train", "sweep"):
            cells = _compare_jobs(
                "SGDClassifier", _create_baseline_descent_job, _create_jaxlin_descent_job, function_name, dataset
            )
            yield [f"`{function_name}`: {dataset}", *cells]

    harness.run_in_subprocess(_save_tables, temp_directory)
    for suffix, reader_name in BASELINE_READERS.items():
        path = temp_directory / f"table.{suffix}"
        cells = _compare_jobs(reader_name, _create_baseline_read_job, _create_jaxlin_read_job, path)
        yield [f"`load_data`: a {path.stat().st_size / 1e6:.0f} MB .{suffix}", *cells]

    harness.run_in_subprocess(save_prediction_inputs, temp_directory)
    cells = _compare_jobs(
        "LogisticRegression", _create_baseline_predict_job, _create_jaxlin_predict_job, temp_directory
    )
    yield ["`predict`: 1M x 128 from .npy", *cells]


def run_benchmarks(data_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        rows = _generate_rows(data_directory, Path(temp_directory))
        print_table("Descent, reading and predicting", f"job | {COMPARISON_HEADER}", rows)
