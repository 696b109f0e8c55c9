"""Times commands and scripts end to end: interpreter startup, reading, fitting, plotting and exit."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
from functions import save_prediction_inputs
from tables import Row, format_speedup, print_table

EXPERIMENTS_DIRECTORY = Path(__file__).parents[1]
SHORT_JOB_REPEATS = 5  # Where the two times are close, each is the minimum of this many runs.
JAXLIN_PROBE_SCRIPT = """
import sys, numpy as np, jaxlin
jaxlin.solve(np.load(sys.argv[1]), np.load(sys.argv[2]), loss="softmax", lam=1e-3)
"""
BASELINE_PROBE_SCRIPT = """
import sys, numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
x = StandardScaler().fit_transform(np.load(sys.argv[1]))
y = np.load(sys.argv[2])
LogisticRegression(alpha=2e-3 * len(x), solver="newton-cg").fit(x, y)
"""
BASELINE_TUNING_SCRIPT = """
import sys, numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import StandardScaler
data = np.load(sys.argv[1])
x = StandardScaler().fit_transform(data["x_train"].astype(np.float32))
LogisticRegressionCV(solver="newton-cg").fit(x, data["y_train"])
"""
BASELINE_PREDICT_SCRIPT = """
import sys, numpy as np, pandas as pd
from sklearn.linear_model import LogisticRegression
arrays = np.load(sys.argv[1])
classifier = LogisticRegression()
classifier.coef_ = arrays["weights"]
classifier.intercept_ = arrays["bias"]
classifier.classes_ = arrays["classes"]
pd.DataFrame({"prediction": classifier.predict(np.load(sys.argv[2], mmap_mode="r"))}).to_csv("out.csv", index=False)
"""


def _compare_processes(
    name: str, jaxlin_arguments: list[object], baseline_arguments: list[object], repeat_count: int = 1
) -> Row:
    cold_s, cached_s, _ = harness.measure_cold_and_cached_process(*jaxlin_arguments, repeat_count=repeat_count)
    baseline_s = min(harness.measure_process(*baseline_arguments)[0] for _ in range(repeat_count))
    return [
        name,
        baseline_s,
        cold_s,
        cached_s,
        format_speedup(baseline_s, cold_s),
        format_speedup(baseline_s, cached_s),
    ]


def _generate_comparison_rows(data_directory: Path, temp_directory: Path) -> Iterator[Row]:
    features_path = temp_directory / "features.npy"
    labels_path = temp_directory / "labels.npy"
    with np.load(data_directory / "cifar10-resnet50.npz") as resnet:
        np.save(features_path, resnet["layer3_train"][:5000].astype(np.float32))
        np.save(labels_path, resnet["y_train"][:5000])
    yield _compare_processes(
        "a script that fits 5000 x 1024 ResNet-50 features at one lam",
        ["-c", JAXLIN_PROBE_SCRIPT, features_path, labels_path],
        ["-c", BASELINE_PROBE_SCRIPT, features_path, labels_path],
        SHORT_JOB_REPEATS,
    )

    dino_path = data_directory / "cifar10-dinov2.npz"
    yield _compare_processes(
        "`jaxlin solve --folds=5` on cifar10-dinov2 with pictures, against `LogisticRegressionCV` without",
        ["-m", "jaxlin", "solve", f"--data={dino_path}", "--loss=softmax", "--folds=5"],
        ["-c", BASELINE_TUNING_SCRIPT, dino_path],
    )

    harness.run_in_subprocess(save_prediction_inputs, temp_directory)
    model_path = temp_directory / "model.npz"
    x_path = temp_directory / "x.npy"
    yield _compare_processes(
        "`jaxlin predict --values=none` on 1M x 128",
        ["-m", "jaxlin", "predict", f"--model={model_path}", f"--data={x_path}", "--values=none", "--output=out.csv"],
        ["-c", BASELINE_PREDICT_SCRIPT, model_path, x_path],
    )


def _generate_command_rows(data_directory: Path, temp_directory: Path) -> Iterator[Row]:
    run_directory = temp_directory / "run"
    cifar_flag = f"--data={data_directory / 'cifar-10-batches-bin'}"
    banking_flags = [
        f"--data={data_directory / 'banking77-train.csv'}",
        f"--test_data={data_directory / 'banking77-test.csv'}",
    ]
    harness.measure_process("-m", "jaxlin", "sweep", "--plots=false", f"--workdir={run_directory}")
    commands = {f"`{name}`": [name] for name in ("--help", "train", "sweep", "solve", "probe", "gradcheck")}
    commands |= {
        "`evaluate`": ["evaluate", f"--model={run_directory}"],
        "`plot`": ["plot", f"--workdir={run_directory}"],
        "`solve`, penguins.csv": ["solve", f"--data={data_directory}/penguins.csv", "--label=species"],
        "`solve --loss=softmax`, Banking77's texts": ["solve", "--loss=softmax", *banking_flags],
        "`solve`, Banking77's texts": ["solve", *banking_flags],
        "`sweep`, CIFAR-10": ["sweep", cifar_flag],
    }
    for name, arguments in commands.items():
        yield [name, *harness.measure_cold_and_cached_process("-m", "jaxlin", *arguments)]
    script_path = EXPERIMENTS_DIRECTORY / "reproduce_cifar10.py"
    yield ["`reproduce_cifar10.py`", *harness.measure_cold_and_cached_process(script_path, cifar_flag)]


def run_benchmarks(data_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        header = "job | scikit-learn | first run | second | speed-up, first | second"
        rows = _generate_comparison_rows(data_directory, Path(temp_directory))
        print_table("Whole processes beside scikit-learn's", header, rows)
        header = "command, on the digits unless it says | first run | second | GB"
        rows = _generate_command_rows(data_directory, Path(temp_directory))
        print_table("Whole commands, with their pictures", header, rows)
