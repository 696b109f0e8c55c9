"""Measures how time and memory scale with the problem size, and under a memory budget."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import harness
import numpy as np
from harness import Job
from problems import SyntheticDataset
from tables import Row, print_table

import jaxlin

BASE_DATASET = SyntheticDataset(20_000, 200, 10)
TRIAL_COUNT = 8
FOLD_COUNT = 3
SEED_COUNT = 20


def _create_job(directory: Path, function_name: str, options: Mapping[str, object]) -> Job:
    x = np.load(directory / "x.npy", mmap_mode="r")
    y = np.load(directory / "y.npy")
    return Job(lambda: getattr(jaxlin, function_name)(x, y, **options), lambda result: getattr(result, "best", None))


def _measure_functions(directory: Path, dataset: SyntheticDataset, problem_factor: int = 1) -> Row:
    """Returns each function's warm time and peak GB. `problem_factor` multiplies the trial, fold and seed counts."""
    harness.run_in_subprocess(dataset.save_arrays, directory)
    rows = np.arange(dataset.row_count)
    fold_count = FOLD_COUNT * problem_factor
    folds = [(rows[rows % fold_count != fold], rows[fold::fold_count]) for fold in range(fold_count)]
    etas = np.logspace(-3, -1, TRIAL_COUNT // 2 * problem_factor)
    calls = [
        ("sweep", {"eta": etas, "lam": [1e-3, 1e-2], "steps": dataset.row_count // 20}),
        ("solve", {"loss": "softmax", "lam": 1e-2, "folds": folds}),
        ("solve", {"loss": "hinge", "lam": 1e-2, "folds": folds}),
        ("probe", {"lam": 1e-2, "shots": 4, "seeds": SEED_COUNT * problem_factor}),
    ]
    cells: Row = []
    for function_name, options in calls:
        timing = harness.measure_jaxlin_warm(_create_job, directory, function_name, options)
        cells += [timing.warm_s, timing.peak_gb]
    return cells


def _generate_scaling_rows(directory: Path) -> Iterator[Row]:
    yield [BASE_DATASET, *_measure_functions(directory, BASE_DATASET)]
    scaled_datasets = {
        "10x rows": BASE_DATASET._replace(row_count=10 * BASE_DATASET.row_count),
        "10x features": BASE_DATASET._replace(feature_count=10 * BASE_DATASET.feature_count),
        "10x classes": BASE_DATASET._replace(class_count=10 * BASE_DATASET.class_count),
    }
    for name, dataset in scaled_datasets.items():
        yield [name, *_measure_functions(directory, dataset)]
    yield ["10x problems", *_measure_functions(directory, BASE_DATASET, problem_factor=10)]


def _generate_budget_rows(directory: Path) -> Iterator[Row]:
    harness.run_in_subprocess(SyntheticDataset(50_000, 1024, 10).save_arrays, directory, 15)
    for budget_gb in (8, 1):
        options = {"loss": "softmax", "lam": 1e-3, "memory_gb": budget_gb}
        timing = harness.measure_jaxlin_warm(_create_job, directory, "solve", options)
        outcome = f"{timing.metrics.status} in {timing.metrics.passes} passes"
        yield ["`solve`, a 3.07 GB .npy (750,000 x 1024)", budget_gb, timing.warm_s, timing.peak_gb, outcome]

    harness.run_in_subprocess(SyntheticDataset(20_000, 1024, 1000).save_arrays, directory)
    grid = {"eta": np.logspace(-3, -1, 9), "lam": np.logspace(-5, -1, 5)}
    options = {"steps": 20, "optimizer": "momentum", "loss": "softmax", "memory_gb": 1, **grid}
    timing = harness.measure_jaxlin_warm(_create_job, directory, "sweep", options)
    yield ["`sweep`, 45 trials, 1000 classes, 20,000 x 1024", 1, timing.warm_s, timing.peak_gb, timing.metrics.status]


def run_benchmarks(_: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        header = (
            f"shape | `sweep`, {TRIAL_COUNT} trials | GB | softmax `solve`, {FOLD_COUNT} folds | GB | hinge | GB"
            f" | `probe`, {SEED_COUNT} draws of 4 shots | GB"
        )
        print_table("Growth, warm", header, _generate_scaling_rows(Path(temp_directory)))
        header = "job | budget, GB | warm | GB | outcome"
        print_table("Under a memory budget", header, _generate_budget_rows(Path(temp_directory)))
