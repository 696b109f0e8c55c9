"""Compares five-fold tuning of lam, and the refit, with `LogisticRegressionCV` and a grid search over `LinearSVC`."""

from pathlib import Path

import harness
import numpy as np
from harness import Job
from problems import LabeledArrays, SyntheticDataset
from tables import COMPARISON_HEADER, Row, format_comparison, print_table

import jaxlin

FOLD_COUNT = 5
BASELINE_ALPHAS = np.logspace(4, -4, 10)  # The default `alphas` of `LogisticRegressionCV`.
HINGE_CS = np.logspace(-4, -2, 3)
DEFAULT_GRID = "each tool's own grid, standardised"
BASELINE_GRID = "the peer's grid, raw"
HINGE_GRID = "the hinge at 3 lams, standardised"

type DataSource = Path | SyntheticDataset


def _load_splits(source: DataSource) -> tuple[LabeledArrays, LabeledArrays]:
    """Returns the training and test splits."""
    if isinstance(source, SyntheticDataset):
        return source.load_arrays(), source._replace(row_count=2000).load_arrays(seed=1)
    data = jaxlin.load_data(source)
    return (data.x.astype(np.float32), data.y), (data.test.x.astype(np.float32), data.test.y)


def _create_baseline_job(source: DataSource, grid_name: str) -> Job:
    training, test = _load_splits(source)

    def fit_baseline() -> object:
        import joblib
        from sklearn import linear_model, model_selection, pipeline, preprocessing, svm

        search = linear_model.LogisticRegressionCV(solver="newton-cg")
        if grid_name == HINGE_GRID:
            classifier = svm.LinearSVC(multi_class="crammer_singer")
            search = model_selection.GridSearchCV(classifier, {"C": HINGE_CS}, n_jobs=-1)
        scaler = "passthrough" if grid_name == BASELINE_GRID else preprocessing.StandardScaler()
        with joblib.parallel_config("threading"):  # LIBLINEAR is single-threaded and releases the GIL.
            return pipeline.make_pipeline(scaler, search).fit(*training)

    return Job(fit_baseline, lambda model: model.score(*test), ("sklearn.linear_model", "sklearn.pipeline"))


def _create_jaxlin_job(source: DataSource, grid_name: str) -> Job:
    (x, y), test = _load_splits(source)
    lam_per_alpha = 1 / (2 * len(x) * (FOLD_COUNT - 1) / FOLD_COUNT)  # alpha = 1 / C.
    options_by_grid: dict[str, dict[str, object]] = {
        DEFAULT_GRID: {"loss": "softmax"},
        BASELINE_GRID: {"loss": "softmax", "scale": "none", "lam": lam_per_alpha * BASELINE_ALPHAS},
        HINGE_GRID: {"loss": "hinge", "lam": lam_per_alpha / HINGE_CS},
    }
    return Job(
        lambda: jaxlin.solve(x, y, folds=FOLD_COUNT, **options_by_grid[grid_name]),
        lambda result: (len(result.trials), jaxlin.evaluate(result.model, *test)["accuracy"]),
    )


def _measure_case(source: DataSource, grid_name: str) -> Row:
    baseline = harness.measure_baseline(_create_baseline_job, source, grid_name)
    timing = harness.measure_jaxlin(_create_jaxlin_job, source, grid_name)
    lam_count, accuracy = timing.metrics
    dataset_name = source.stem if isinstance(source, Path) else source
    baseline_name = "Crammer-Singer" if grid_name == HINGE_GRID else "newton-cg"
    cells = format_comparison(baseline_name, baseline, timing)
    return [dataset_name, grid_name, *cells, lam_count, f"{baseline.metrics:.4f}", f"{accuracy:.4f}"]


def run_benchmarks(data_directory: Path) -> None:
    dino_path = data_directory / "cifar10-dinov2.npz"
    resnet_path = data_directory / "cifar10-resnet50.npz"
    cases: list[tuple[DataSource, str]] = [
        (dino_path, DEFAULT_GRID),
        (resnet_path, DEFAULT_GRID),
        (SyntheticDataset(150, 4, 3), DEFAULT_GRID),
        (dino_path, BASELINE_GRID),
        (resnet_path, BASELINE_GRID),
        (dino_path, HINGE_GRID),
    ]
    header = f"data | grid | {COMPARISON_HEADER} | lams | peer's test accuracy | jaxlin's"
    print_table("Five-fold tuning", header, (_measure_case(*case) for case in cases))
