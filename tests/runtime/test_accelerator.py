"""Accuracy on a GPU or TPU, whose matrix products can silently use less than float32 precision."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxlin
from tests import oracle

pytestmark = [pytest.mark.accelerator, pytest.mark.skipif("jax.default_backend() == 'cpu'", reason="no accelerator")]


def test_scores_keep_float32_accuracy_under_bfloat16_default():
    x, w = np.random.default_rng(0).normal(size=(2, 512, 2048)).astype(np.float32)
    with jax.default_matmul_precision("bfloat16"):
        scores = jaxlin.scores(jaxlin.Params(w, np.zeros(512, np.float32)), x)
    np.testing.assert_allclose(scores, x.astype(float) @ w.T, atol=5e-4)


@pytest.mark.parametrize("precision", ["float32", "tensorfloat32", "bfloat16"])
def test_duality_gap_holds_at_every_precision(precision):
    x, y = oracle.make_blobs(4000, 256, 8, class_separation=0.1)
    result = jaxlin.solve(
        x.astype(np.float32), y, loss="softmax", lam=1e-3, scale="none", bias="penalized", precision=precision
    )
    value, dw, db = oracle.compute_objective(
        result.model.weights, result.model.bias, x, y, 1e-3, "softmax", "penalized"
    )
    assert result.best.objective == pytest.approx(value, rel=1e-5)
    assert (np.sum(dw**2) + np.sum(db**2)) / 4e-3 / value <= 1e-4


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_device_arrays_reach_optimum(loss):
    x, y, weights = oracle.make_hard_problem("rare", 1)
    expected = pytest.approx(oracle.compute_optimum(x, y, 0.01, loss, weights=weights), rel=1e-4)
    device_x = jax.device_put(x)
    solution = jaxlin.minimize(device_x, y, 0.01, loss, classes=3, weights=weights)
    assert solution.objective == expected
    assert solution.params.w.devices() == device_x.devices()
    result = jaxlin.solve(device_x, y, loss=loss, lam=0.01, scale="none", sample_weight=weights)
    assert result.best.objective == expected


@pytest.mark.parametrize("class_count", [3, 30])
def test_sparse_fit_matches_dense_objective(class_count):
    x, y = oracle.make_blobs(600, 300, class_count)
    x = (x * (x > 2.2)).astype(np.float32)
    actual, expected = (
        jaxlin.solve(features, y, loss="softmax", lam=0.01, scale="none") for features in (sparse.csr_array(x), x)
    )
    assert actual.best.objective == pytest.approx(expected.best.objective, rel=1e-4)


def test_few_shot_probes_reach_optimum():
    x, y = oracle.make_blobs(200, 30)
    result = jaxlin.probe(x.astype(np.float32), y, shots=4, seeds=3, lam=0.01, scale="none")
    optima = [oracle.compute_optimum(x[rows], y[rows], 0.01, "softmax") for rows in result.draws.values()]
    np.testing.assert_allclose([row["objective"] for row in result.table], optima, rtol=1e-4)
