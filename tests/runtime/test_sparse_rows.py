"""Sparse features give the same fits as their dense copies, and are never densified."""

import concurrent.futures
import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import preprocessing
from sklearn.datasets import dump_svmlight_file

import jaxlin
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.preconditioners import diagonal_hessian
from jaxlin.core.sparse_block import SparseBlock
from jaxlin.estimator import LinearClassifier
from jaxlin.runtime import sparse_rows
from tests import oracle


def make_word_counts(row_count=90, feature_count=260, class_count=3, seed=0):
    """Returns counts and labels. Many columns have at most one nonzero, row 3 is empty and column 0 has mean 8."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(row_count) % class_count)
    rates = 0.9 / np.arange(2, feature_count + 2) * (1 + 2 * (np.arange(feature_count) % class_count == y[:, None]))
    x = rng.poisson(rates).astype(np.float32)
    x[:, 0] = rng.normal(8, 2, row_count)
    x[3] = 0
    return sparse.csr_array(x), y


X, Y = make_word_counts()
DENSE = X.toarray()
SCALERS = {
    "none": np.asarray,
    "center": functools.partial(preprocessing.scale, with_std=False),
    "standardize": preprocessing.scale,
    "minmax": preprocessing.minmax_scale,
    "unit": preprocessing.normalize,
}


def compute_model_objective(model, x, y, lam, loss, bias):
    z = (x - model.scaling.shift) * model.scaling.gain
    z = z / np.maximum(np.linalg.norm(z, axis=1, keepdims=True), 1e-300) if model.scaling.is_unit_norm else z
    return oracle.compute_objective(model.weights, model.bias, z, y, lam, loss, bias)[0], z


@pytest.mark.parametrize(
    "bias", ["free", *(pytest.param(bias, marks=pytest.mark.slow) for bias in ("penalized", "none"))]
)
@pytest.mark.parametrize("loss", [pytest.param("hinge", marks=pytest.mark.slow), "softmax"])
def test_sparse_fit_reaches_dense_optimum_under_every_scaling(loss, bias):
    for scale in SCALERS:
        options = {"loss": loss, "bias": bias, "scale": scale, "lam": 0.01}
        actual = jaxlin.solve(X, Y, **options)
        value, z = compute_model_objective(actual.model, DENSE, Y, 0.01, loss, bias)
        optimum = oracle.compute_optimum(z, Y, 0.01, loss, bias, objective_scale=value)
        assert actual.best.status == "converged"
        assert actual.best.objective == pytest.approx(optimum, rel=1e-4)
        assert value == pytest.approx(actual.best.objective, rel=1e-6)
        np.testing.assert_allclose(actual.model.scores(X), z @ actual.model.weights.T + actual.model.bias, atol=1e-9)
        np.testing.assert_allclose(z, SCALERS[scale](DENSE.astype(float)), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
@pytest.mark.parametrize("layout", ["tiles", "csr", "blocks"])
def test_float32_certificate_holds_in_each_layout(loss, layout, monkeypatch):
    monkeypatch.setattr("jaxlin.tuning.solver.settings.FLOAT64_WORK_THRESHOLD", 0)
    monkeypatch.setattr(sparse_rows, "MAX_TILED_SCORES", 0 if layout == "csr" else 20)
    if layout == "blocks":
        monkeypatch.setattr(sparse_rows, "MAX_BLOCK_VALUES", 1)
    result = jaxlin.solve(X, Y, loss=loss, lam=1e-3)
    value, _ = compute_model_objective(result.model, DENSE, Y, 1e-3, loss, "free")
    optimum = oracle.compute_optimum(DENSE, Y, 1e-3, loss, objective_scale=value)
    assert result.best.status == "converged"
    assert (value - optimum) / value <= result.best.gap <= 1e-4


@pytest.mark.slow
def test_sparse_fit_matches_dense_with_many_classes():
    x, y = make_word_counts(200, 400, 40)
    options = {"loss": "softmax", "lam": 0.01, "scale": "none"}
    actual, _ = compute_model_objective(jaxlin.solve(x, y, **options).model, x.toarray(), y, 0.01, "softmax", "free")
    assert actual == pytest.approx(jaxlin.solve(x.toarray(), y, **options).best.objective, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["none", "standardize"])
def test_sparse_validation_losses_match_dense(scale):
    options = {"loss": "softmax", "scale": scale, "lam": [0.1, 0.01], "tol": 1e-8}
    for split in ({"folds": 3, "sample_weight": np.arange(90) % 4}, {"validation": (DENSE[:20], Y[:20])}):
        actual, expected = (jaxlin.solve(x, Y, **split, **options) for x in (X, DENSE))
        losses = [[trial.validation_loss for trial in result.trials] for result in (actual, expected)]
        np.testing.assert_allclose(*losses, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vanilla", "minibatch", "stochastic"])
def test_sparse_descent_matches_dense(method, monkeypatch):
    monkeypatch.setattr("jaxlin.tuning.descent.trial_batching.MAX_SINGLE_BATCH_ELEMENTS", 0)
    for scale in ("standardize", "unit"):
        options = {
            "loss": "softmax",
            "method": method,
            "batch_size": 16,
            "steps": 30,
            "scale": scale,
            "lam": [0.1, 0.01],
        }
        actual, expected = (jaxlin.sweep(x, Y, eta=[0.003, 0.01], **options) for x in (X, DENSE))
        np.testing.assert_allclose(
            *([trial.objective for trial in result.trials] for result in (actual, expected)), rtol=1e-5
        )
        np.testing.assert_allclose(actual.model.weights, expected.model.weights, atol=1e-5)
        assert len({jaxlin.train(x, Y, **options | {"lam": 0.1}).best.eta for x in (X, DENSE)}) == 1


def test_default_scaling_is_skipped_only_for_mostly_zero_data():
    def get_gains(x):
        return set(jaxlin.solve(sparse.coo_matrix(x), Y, loss="softmax", lam=0.1).model.scaling.gain)

    assert get_gains(DENSE) == get_gains(DENSE[:, :30]) == {1} != get_gains(DENSE[:, :2])


def measure_peak_memory(function):
    """Calls `function`, and returns its result, the peak of traced bytes and the peak growth of resident bytes.

    Both are needed: tracemalloc misses XLA's buffers, and resident memory misses pages that are never written.
    """
    process = psutil.Process()
    initial_bytes = process.memory_info().rss
    peak_bytes = initial_bytes
    tracemalloc.start()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            future = executor.submit(function)
            while concurrent.futures.wait([future], timeout=0.005).not_done:
                peak_bytes = max(peak_bytes, process.memory_info().rss)
        return future.result(), tracemalloc.get_traced_memory()[1], peak_bytes - initial_bytes
    finally:
        tracemalloc.stop()


def test_fit_and_predict_do_not_densify():
    x = sparse.hstack([sparse.vstack([X] * 30), sparse.csr_array((2700, 100_000))], "csr")  # 1 GB as dense float32.
    y = np.tile(Y, 30)

    def fit_and_predict():
        classifier = LinearClassifier("softmax", 0.01, scale="standardize", folds=2).fit(x, y)
        return classifier.score(x, y), jaxlin.train(x, y, steps=5).model.predict(x)

    (accuracy, predictions), traced_bytes, resident_bytes = measure_peak_memory(fit_and_predict)
    assert traced_bytes < 1e8
    assert resident_bytes < 5e8  # About 7e7, including the compiler's memory.
    assert accuracy == 1
    assert predictions.shape == (2700,)


def test_duplicate_entries_are_summed_without_mutating_input():
    duplicated = sparse.csr_matrix((np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr), X.shape)
    actual, expected = (
        jaxlin.solve(x, Y, loss="softmax", lam=0.01, scale="unit").best.objective for x in (duplicated, X)
    )
    assert actual == pytest.approx(expected)
    assert duplicated.nnz == 2 * X.nnz


def test_sparse_probe_matches_dense():
    actual, expected = (jaxlin.probe(x, Y, shots=[2, "all"], seeds=1, lam=0.1, scale="none").table for x in (X, DENSE))
    np.testing.assert_allclose(*([row["objective"] for row in table] for table in (actual, expected)), rtol=1e-4)


@pytest.mark.parametrize("name", ["x.npz", "x.svm"])
def test_commands_accept_sparse_files(cli, name):
    sparse.save_npz("x.npz", X.tocsc())
    np.save("y.npy", Y)
    dump_svmlight_file(X, Y, "x.svm")
    labels = ["--labels=y.npy"] * (name == "x.npz")
    assert sparse.issparse(jaxlin.load_data(name).x)
    flags = [f"--data={name}", *labels, "--loss=softmax", "--lam=0.01", "--workdir=run", "--plots"]
    summary = cli("solve", *flags).summary
    assert summary["objective"] == pytest.approx(oracle.compute_optimum(DENSE, Y, 0.01, "softmax"), rel=1e-4)
    predicted = cli("predict", "--model=run", f"--data={name}", "--values=none").out.split()[1:]
    assert (np.array(predicted, int) == Y).mean() == pytest.approx(summary["train_accuracy"])


def test_errors_report_invalid_values_and_indices():
    invalid_x = X.copy()
    invalid_x.data[X.indptr[7]] = np.inf
    model = jaxlin.solve(X, Y, loss="softmax", lam=0.01).model
    for function in (lambda x: jaxlin.solve(x, Y), lambda x: jaxlin.train(x, Y), model.predict):
        with pytest.raises(jaxlin.InputError, match=r"row 7, feature 0 .* infinite"):
            function(invalid_x)
    np.savez("bad.npz", format="csr", shape=X.shape, data=X.data, indptr=X.indptr, indices=X.indices + 1000)
    with pytest.raises(jaxlin.InputError, match="damaged"):
        jaxlin.load_data("bad.npz")


def create_block(x, pack):
    packed = [
        jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), pack([matrix], matrix.shape[0], np.float32))
        for matrix in (x, x.T.tocsr())
    ]
    return SparseBlock(*packed, x.shape)


@given(st.integers(0, 999), st.sampled_from([sparse_rows._pack_tiled, sparse_rows._pack_compressed]))
def test_sparse_block_products_match_scaled_dense_products(seed, pack):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(19, 21)) * (rng.random((19, 21)) < rng.random((19, 1)) ** 2)
    shift, gain = rng.normal(size=(2, 21))
    w = rng.normal(size=(3, 21))
    score_gradients = rng.normal(size=(3, 19))
    block = create_block(sparse.csr_array(x), pack)
    block = block.apply_scaling(jnp.asarray(shift), jnp.asarray(gain), False, np.float32)
    z = (x - shift) * gain
    np.testing.assert_allclose(block.scores(jnp.asarray(w)), w @ z.T, atol=1e-4)
    np.testing.assert_allclose(block.compute_scores_vjp(jnp.asarray(score_gradients)), score_gradients @ z, atol=1e-4)


@pytest.mark.parametrize(("bias", "ridge"), [("free", 0), ("penalized", 0.2), ("none", 1e12)])
def test_diagonal_preconditioner_inverts_diagonal_plus_rank_one(bias, ridge):
    rng = np.random.default_rng(0)
    x = DENSE[:, 1:6]
    curvature = rng.random((3, 90)) / 90
    theta, vector = rng.normal(size=(2, 3, 6))
    block = create_block(sparse.csr_array(x), sparse_rows._pack_tiled)
    moments = diagonal_hessian.compute_block_moments(block, jnp.asarray(curvature))
    preconditioner = diagonal_hessian.build_preconditioner(ObjectiveConfig(jaxlin.Softmax(), bias), moments, None, 0.1)
    actual, quadratic_form = preconditioner.apply(*jnp.asarray([theta, vector]))
    inverses = []
    for weights in curvature:
        mean = np.append(np.average(x, 0, weights), 1)
        variances = np.append(weights @ (x - mean[:-1]) ** 2 + 0.2, ridge)
        inverses.append(np.linalg.inv(np.diag(variances) + weights.sum() * np.outer(mean, mean)))
    np.testing.assert_allclose(actual, np.einsum("cij,cj->ci", inverses, theta), atol=1e-4)
    assert quadratic_form == pytest.approx(np.einsum("ci,cij,cj", vector, inverses, vector), rel=1e-4)
