"""`memory_gb` bounds the resident memory of the process, and features that are zero in every row cost nothing."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.sparse

import jaxlin

OVERHEAD_GB = 0.5  # For Python, JAX and its compiler.


def write_dense(row_count, feature_count, class_count):
    np.save("x.npy", np.random.default_rng(0).standard_normal((row_count, feature_count), np.float32))
    np.save("y.npy", np.arange(row_count) % class_count)
    return ["--data=x.npy", "--labels=y.npy"]


def write_sparse(row_count, feature_count, value_count):
    x = scipy.sparse.random_array((row_count, feature_count), density=value_count / feature_count, rng=0, dtype="f4")
    scipy.sparse.save_npz("x.npz", x.tocsr(), compressed=False)
    np.save("y.npy", np.arange(row_count) % 2)
    return ["--data=x.npz", "--labels=y.npy"]


def write_large_index(class_count, index):
    lines = [f"{row % class_count} {1 + row % class_count}:1 60:{row / 500}" for row in range(500)]
    Path("x.svm").write_text("\n".join([*lines, f"1 {index}:1"]))
    return ["--data=x.svm"]


def write_distinct_words(row_count):
    words = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (row_count, 20, 5)).view("U5")[..., 0]
    lines = [f"{' '.join(row)},{index % 2}" for index, row in enumerate(words.tolist())]
    Path("x.csv").write_text("\n".join(["text,label", *lines]))
    return ["--data=x.csv", "--text=text"]


def measure_command(*arguments):
    """Returns the exit code, stderr, and the peak of private resident memory in GB."""
    command = [sys.executable, "-m", "jaxlin", *arguments, "--plots=false"]
    peak_gb = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak_gb = max(peak_gb, (memory.rss - memory.shared) / 1e9)
            time.sleep(0.01)
        return process.returncode, process.stderr.read(), peak_gb


SOLVE_COMMAND = ("solve", "--loss=softmax", "--lam=1", "--max_passes=4")
CASES = {
    "rows": (lambda: write_dense(2_000_000, 30, 10), SOLVE_COMMAND, 0.3, 0),
    "features": (lambda: write_dense(1000, 50_000, 10), SOLVE_COMMAND, 0.3, 0),
    "classes": (lambda: write_dense(21_000, 4, 10_500), ("train", "--steps=2"), 0.2, 0),
    "large index": (lambda: write_large_index(2, 16_000_000), SOLVE_COMMAND, 0.05, 0),
    "large index and many classes": (lambda: write_large_index(50, 1_000_000), SOLVE_COMMAND, 0.05, 0),
    "sparse features": (lambda: write_sparse(4000, 1_000_000, 500), SOLVE_COMMAND, 0.6, 0),
    "too many sparse features": (lambda: write_sparse(4000, 2_000_000, 1000), SOLVE_COMMAND, 0.2, 2),
    "vocabulary": (lambda: write_distinct_words(20_000), SOLVE_COMMAND, 0.6, 0),
    "too large a vocabulary": (lambda: write_distinct_words(200_000), SOLVE_COMMAND, 0.5, 2),
}


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports shared memory")
@pytest.mark.parametrize("name", CASES)
def test_command_stays_within_memory_budget_or_is_rejected(name):
    write_data, command, budget_gb, expected_code = CASES[name]
    exit_code, stderr, peak_gb = measure_command(*command, *write_data(), f"--memory_gb={budget_gb}")
    assert exit_code == expected_code, stderr
    assert peak_gb < budget_gb + OVERHEAD_GB
    assert ("--memory_gb" in stderr) == (expected_code == 2)


def widen_rows(x, width):
    """Spreads the columns of `x` over `width` columns."""
    x = scipy.sparse.csr_array(x)
    return scipy.sparse.csr_array((x.data, x.indices * (width // x.shape[1]), x.indptr), (x.shape[0], width))


@pytest.mark.parametrize("scale", ["none", "unit"])
@pytest.mark.parametrize("width", [2**17, 2**23])
def test_empty_columns_do_not_change_scores(width, scale):
    rng = np.random.default_rng(0)
    x = rng.random((200, 64)) * (rng.random((200, 64)) < 0.08)
    y = np.arange(200) % 3
    x[:100, :4] = 0  # Only the scored rows have these features.
    options = {"loss": "softmax", "lam": 0.01, "scale": scale, "tol": 1e-10}
    expected = jaxlin.solve(scipy.sparse.csr_array(x[:100]), y[:100], **options).model
    jaxlin.solve(widen_rows(x[:100], width), y[:100], **options).model.save("model.npz")
    model = jaxlin.load_model("model.npz")
    np.testing.assert_allclose(model.scores(widen_rows(x, width)), expected.scores(x), atol=1e-4)
    np.testing.assert_allclose(model.scores(widen_rows(x[-1:], width).toarray()), expected.scores(x[-1:]), atol=1e-4)
    assert (model.weights.shape[1] == width) == (width == 2**17)
    if scale == "none":
        np.testing.assert_allclose(model.coef[:, :: width // 64], expected.coef, atol=1e-4)
