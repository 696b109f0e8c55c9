"""Times `solve`, `probe` and descent on a GPU or TPU, and compares them with PyTorch on the same device.

The script runs from a checkout, without installation, TFDS or network access. --data is any subset of CIFAR-10, such
as data_batch_1.bin, and is repeated to 40,000 rows. --features is cifar10-dinov2.npz.
"""

import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app, flags

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(REPOSITORY_ROOT))

import harness  # noqa: E402
import steps  # noqa: E402
import torch_lbfgs  # noqa: E402
from harness import Job  # noqa: E402
from problems import LabeledArrays, SyntheticDataset, load_pixels  # noqa: E402
from tables import Row, format_speedup, print_table  # noqa: E402

import jaxlin  # noqa: E402

BASELINE_RTOL = 1e-4  # The baseline stops within this relative distance of jaxlin's objective.
IMAGENET_CHUNK = SyntheticDataset(64_000, 1024, 1000)
IMAGENET_CHUNK_COUNT = 20
ACCELERATOR_STEP_FACTOR = 25  # An accelerator needs this multiple of the CPU's step count for steps to dominate setup.

DATA_FLAG = flags.DEFINE_string("data", None, "Some or all of CIFAR-10.", required=True)
FEATURES_FLAG = flags.DEFINE_string("features", None, "cifar10-dinov2.npz.", required=True)
SHRINK_FLAG = flags.DEFINE_integer("shrink", 1, "Divides the synthetic rows and the steps, to try the script on a CPU.")


class BenchmarkCase(NamedTuple):
    name: str
    directory: Path  # Contains x.npy and y.npy.
    lam: float
    scale: str

    def load_arrays(self) -> LabeledArrays:
        return np.load(self.directory / "x.npy"), np.load(self.directory / "y.npy")


def _save_arrays(directory: Path, x: np.ndarray, y: np.ndarray) -> Path:
    directory.mkdir()
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", y.astype(int))
    return directory


def _prepare_cases(temp_directory: Path, cifar_path: Path, features_path: Path, shrink: int) -> list[BenchmarkCase]:
    images, labels = load_pixels(cifar_path)
    pixels_directory = _save_arrays(temp_directory / "pixels", images / np.float32(255), labels)

    features = jaxlin.load_data(features_path)
    features_directory = _save_arrays(temp_directory / "features", features.x, features.y)

    synthetic = SyntheticDataset(50_000 // shrink, 768, 100)
    synthetic_directory = _save_arrays(temp_directory / "synthetic", *synthetic.load_arrays())

    chunk = IMAGENET_CHUNK._replace(row_count=IMAGENET_CHUNK.row_count // shrink)
    imagenet = chunk._replace(row_count=IMAGENET_CHUNK_COUNT * chunk.row_count)
    imagenet_directory = temp_directory / "imagenet"
    imagenet_directory.mkdir()
    chunk.save_arrays(imagenet_directory, IMAGENET_CHUNK_COUNT, np.float16)

    return [
        BenchmarkCase("40,000 x 3072 pixels", pixels_directory, 1.25e-3, "center"),
        BenchmarkCase(features_path.stem, features_directory, 1e-4, "standardize"),
        BenchmarkCase(str(synthetic), synthetic_directory, 1e-4, "standardize"),
        BenchmarkCase(f"{imagenet}, float16", imagenet_directory, 1e-5, "standardize"),
    ]


def _create_solve_job(case: BenchmarkCase, options: Mapping[str, object]) -> Job:
    x, y = case.load_arrays()
    return Job(lambda: jaxlin.solve(x, y, loss="softmax", scale=case.scale, **options), lambda result: result.trials)


def _create_torch_job(case: BenchmarkCase, target_objective: float) -> Job:
    x, y = case.load_arrays()
    standardize = case.scale == "standardize"
    return Job(lambda: torch_lbfgs.count_passes_to_target(target_objective, x, y, case.lam, standardize), int)


def _compare_solvers(case: BenchmarkCase) -> Row:
    timing = harness.measure_jaxlin_warm(_create_solve_job, case, {"lam": case.lam})
    (trial,) = timing.metrics
    target_objective = trial.objective * (1 + BASELINE_RTOL)
    baseline = harness.measure_baseline(_create_torch_job, case, target_objective, has_warmup=True)
    baseline_cells = [baseline.first_s, baseline.warm_s, baseline.metrics]
    jaxlin_cells = [timing.first_s, timing.warm_s, trial.passes, trial.status]
    speedups = [format_speedup(baseline.first_s, timing.first_s), format_speedup(baseline.warm_s, timing.warm_s)]
    return [case.name, f"{case.lam:g}", *baseline_cells, *jaxlin_cells, *speedups]


def _create_probe_job(layer_count: int, row_count: int, feature_count: int) -> Job:
    x, y = SyntheticDataset(row_count, feature_count, 10).load_arrays()
    x = x.astype(np.float16)
    rng = np.random.default_rng(0)
    layers = np.stack([np.take(x, rng.permutation(feature_count), axis=1) for _ in range(layer_count)], axis=1)
    return Job(lambda: jaxlin.probe(layers, y))


def _create_descent_job(create_runner: steps.RunnerFactory, cifar_path: Path, step_count: int) -> Job:
    x, y = load_pixels(cifar_path)
    return Job(lambda: create_runner(x, y, steps.VANILLA_CONFIG)(step_count), len)


def _generate_workload_rows(cifar_path: Path, cases: list[BenchmarkCase], shrink: int) -> Iterator[Row]:
    for case, options in ((cases[1], {"lam": np.logspace(0, -4, 7), "folds": 5}), (cases[-1], {})):
        timing = harness.measure_jaxlin_warm(_create_solve_job, case, options)
        validation = f"{options['folds']} folds" if options else "a holdout"
        name = f"`solve` on {case.name}: {len(timing.metrics)} lams on {validation}, and the refit"
        yield [name, timing.first_s, timing.warm_s]

    layer_count, row_count, feature_count = (max(2, size // shrink) for size in (32, 10_000, 4096))
    timing = harness.measure_jaxlin_warm(_create_probe_job, layer_count, row_count, feature_count)
    name = f"`probe` on {layer_count} layers of {row_count:,} x {feature_count}, with lam chosen"
    yield [name, timing.first_s, timing.warm_s]

    step_count = 1000 // shrink
    for library, create_runner in (("jaxlin", steps.create_jaxlin_runner), ("PyTorch", steps.create_torch_runner)):
        timing = harness.measure_jaxlin_warm(_create_descent_job, create_runner, cifar_path, step_count)
        name = f"the classic recipe's {step_count} steps with their set-up, in {library}"
        yield [name, timing.first_s, timing.warm_s]


def _generate_command_rows(cifar_path: Path) -> Iterator[Row]:
    for command in ("sweep", "solve"):
        arguments = ["-m", "jaxlin", command, f"--data={cifar_path}", "--plots=false"]
        cold_s, cached_s, _ = harness.measure_cold_and_cached_process(*arguments)
        yield [f"`{command}`", cold_s, cached_s]


def _get_device_kind() -> str:
    import jax

    return jax.devices()[0].device_kind


def main(_: list[str]) -> None:
    cifar_path = Path(DATA_FLAG.value).resolve()
    features_path = Path(FEATURES_FLAG.value).resolve()
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    device_kind = harness.run_in_subprocess(_get_device_kind)
    print(f"{device_kind}, with {os.cpu_count()} host cores; {versions}.")

    with tempfile.TemporaryDirectory() as temp_directory, harness.use_empty_cache():
        cases = _prepare_cases(Path(temp_directory), cifar_path, features_path, SHRINK_FLAG.value)
        header = (
            "data | lam | PyTorch's first run | warm | passes | jaxlin's first run | warm | passes"
            " | status | speed-up, first | warm"
        )
        print_table("Softmax at one lam", header, map(_compare_solvers, cases))
        rows = _generate_workload_rows(cifar_path, cases, SHRINK_FLAG.value)
        print_table("Tuning, probing and descent", "job | first run | warm", rows)

        step_factor = 1 if device_kind == "cpu" else ACCELERATOR_STEP_FACTOR
        comparisons = [
            (config._replace(step_count=config.step_count * step_factor), ["PyTorch"])
            for config in (steps.VANILLA_CONFIG, steps.SWEEP_CONFIG)
        ]
        steps.print_step_times(cifar_path, comparisons, include_command=False)

    rows = _generate_command_rows(cifar_path)
    print_table("Whole commands on --data, without pictures", "command | first run | second", rows)


if __name__ == "__main__":
    app.run(main)
