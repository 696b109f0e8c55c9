import functools

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlin
from jaxlin.tuning.descent import grid
from jaxlin.tuning.descent.batch_order import BatchPlan
from tests import oracle

X, Y = oracle.make_blobs()
BASE_OPTIONS = {"scale": "none", "validation": 0, "eta": 0.05, "lam": 0.01}


@pytest.fixture(params=["one batch", "blocks"])
def descent_engine(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr("jaxlin.tuning.descent.trial_batching.MAX_SINGLE_BATCH_ELEMENTS", 0)


@pytest.mark.parametrize("bias", ["free", "penalized", "none"])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_full_batch_descent_matches_oracle(descent_engine, loss, bias):
    weights = np.random.default_rng(0).random(len(Y))
    w = np.zeros((3, 5))
    b = np.zeros(3)
    expected = []
    for step in range(21):
        value, dw, db = oracle.compute_objective(w, b, X, Y, 0.01, loss, bias, weights)
        expected.append(value)
        w, b = (w - 0.05 * dw, b - 0.05 * db) if step < 20 else (w, b)
    result = jaxlin.train(X, Y, method="vanilla", steps=20, loss=loss, bias=bias, sample_weight=weights, **BASE_OPTIONS)
    assert result.histories[0].steps.tolist() == list(range(21))
    np.testing.assert_allclose(result.histories[0].objectives, expected, rtol=1e-5)
    np.testing.assert_allclose(result.model.scores(X), X @ w.T + b, atol=1e-5)


@pytest.mark.parametrize(("method", "batch_size", "steps"), [("minibatch", 32, 30), ("stochastic", 1, 1120)])
@pytest.mark.parametrize(("optimizer", "schedule"), [("sgd", "constant"), ("momentum", "cosine"), ("adam", "constant")])
def test_minibatch_descent_matches_oracle(method, batch_size, steps, optimizer, schedule):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(Y))
    theta, velocity, second_moment = np.zeros((3, 3, 6))
    for step, rows in enumerate(BatchPlan(np.arange(len(Y)), batch_size, steps, 3).get_batch_indices(0, steps)):
        _, *gradients = oracle.compute_objective(
            theta[:, :5], theta[:, 5], X[rows], Y[rows], 0, "softmax", weights=weights[rows]
        )
        # Sample weights are normalized by their mean over all rows, not over the batch.
        loss_gradient = np.column_stack(gradients) * weights[rows].mean() / weights.mean()
        gradient = loss_gradient + 0.02 * theta * (np.arange(6) < 5)
        eta = 0.01 * ((1 + np.cos(np.pi * step / steps)) / 2 if schedule == "cosine" else 1)
        velocity = 0.9 * velocity + gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        corrected_first_moment = 0.1 * velocity / (1 - 0.9 ** (step + 1))
        corrected_second_moment = second_moment / (1 - 0.999 ** (step + 1))
        adam_update = corrected_first_moment / (np.sqrt(corrected_second_moment) + 1e-8)
        theta = theta - eta * {"sgd": gradient, "momentum": velocity, "adam": adam_update}[optimizer]
    options = {"method": method, "batch_size": 32, "steps": steps, "optimizer": optimizer, "schedule": schedule}
    options |= BASE_OPTIONS | {"eta": 0.01}
    model = jaxlin.train(X, Y, loss="softmax", seed=3, sample_weight=weights, **options).model
    np.testing.assert_allclose(np.column_stack([model.weights, model.bias]), theta, atol=2e-4)


@given(st.integers(2, 40), st.integers(1, 39), st.integers(0, 50), st.integers(0, 9))
def test_batches_are_deterministic_and_cover_each_epoch(row_count, batch_size, first_step, seed):
    plan = BatchPlan(np.arange(row_count) * 2, min(batch_size, row_count - 1), 100, seed)
    all_batches = plan.get_batch_indices(0, 60)
    np.testing.assert_array_equal(plan.get_batch_indices(first_step, 5), all_batches[first_step : first_step + 5])
    assert sorted(all_batches.ravel()[:row_count]) == plan.row_indices.tolist()


def test_batch_order_differs_between_epochs():
    first_epoch, second_epoch = BatchPlan(np.arange(50), 25, 4, 0).get_batch_indices(0, 4).reshape(2, 50)
    assert sorted(first_epoch) == sorted(second_epoch)
    assert (first_epoch != second_epoch).mean() > 0.8


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("optimizer", "eta"),
    [
        (optax.adamw, 0.03),
        (optax.adagrad(0.5), None),
        (optax.lbfgs(), None),
        (functools.partial(optax.polyak_sgd, f_min=0.1), 0.5),
        (optax.MultiSteps(optax.sgd(0.5), 2), None),
        (lambda eta: optax.MultiSteps(optax.adam(eta), 2), 0.03),
        (functools.partial(optax.noisy_sgd, eta=1e-6, key=0), 0.5),
    ],
)
def test_optax_optimizer_reaches_optimum(descent_engine, optimizer, eta):
    options = {"loss": "softmax", "method": "vanilla", "steps": 600, "lam": 0.05, "validation": 0}
    result = jaxlin.train(X, Y, optimizer=optimizer, eta=eta, **options)
    z = (X - X.mean(0)) / X.std(0)
    assert result.best.objective == pytest.approx(oracle.compute_optimum(z, Y, 0.05, "softmax"), rel=1e-4)


@pytest.mark.parametrize("optimizer", [optax.adamw, optax.polyak_sgd, functools.partial(optax.noisy_sgd, key=0)])
def test_default_eta_converges_with_optimizer_factory(optimizer):
    options = {"loss": "softmax", "method": "vanilla", "steps": 300, "lam": 0.05, "validation": 0}
    result = jaxlin.train(X, Y, optimizer=optimizer, **options)
    z = (X - X.mean(0)) / X.std(0)
    assert result.best.objective == pytest.approx(oracle.compute_optimum(z, Y, 0.05, "softmax"), rel=0.02)


@pytest.mark.parametrize("method", ["vanilla", "minibatch", "stochastic"])
def test_sweep_trial_matches_separate_run(descent_engine, method):
    options = {"method": method, "steps": 40, "batch_size": 16, "loss": "softmax"}
    sweep_result = jaxlin.sweep(X, Y, eta=[0.01, 0.1], lam=[0, 0.1], **options)
    for trial, history in zip(sweep_result.trials, sweep_result.histories, strict=True):
        train_result = jaxlin.train(X, Y, eta=trial.eta, lam=trial.lam, **options)
        np.testing.assert_allclose(history.objectives, train_result.histories[0].objectives, rtol=1e-4)
        assert trial.validation_accuracy == train_result.best.validation_accuracy


def test_repeated_sweep_does_not_recompile(compiled_program_names):
    jaxlin.sweep(X, Y, eta=[0.01, 0.1], lam=[0.01, 0.1], steps=30, schedule="cosine")
    compiled_program_names.clear()
    jaxlin.sweep(X + 1, Y, eta=[0.02, 0.3], lam=[0.5, 0.2], steps=45, schedule="cosine", seed=1)
    assert compiled_program_names == []
    jaxlin.sweep(X, Y, eta=[0.02, 0.3, 0.4], lam=[0.5, 0.2, 0.1], steps=45, schedule="cosine")
    assert compiled_program_names.count("run_minibatch_steps") == 1


@pytest.mark.parametrize("steps", [3, 500])
def test_diverged_trial_is_never_selected(steps):
    y = (np.arange(len(X)) % 10 == 0).astype(int)
    result = jaxlin.sweep(X, y, eta=[0.01, 1.01], lam=[1, 30], steps=steps, bias="none")
    assert [trial.status for trial in result.trials] == ["finished", "finished", "diverged", "diverged"]
    assert result.best.eta == 0.01
    assert result.best.validation_accuracy < 0.9
    with pytest.raises(jaxlin.NoResultError, match="diverged"):
        jaxlin.train(X, y, eta=10, lam=10)


def test_default_grid_expands_and_custom_grid_warns_at_edge(monkeypatch):
    options = {"loss": "softmax", "select": "log_loss", "steps": 50, "lam": 0}
    monkeypatch.setattr(grid, "compute_default_eta", lambda *_: 1e-3)  # The initial grid then ends at 0.01.
    default_result = jaxlin.sweep(X, Y, **options)
    assert 0.01 < default_result.best.eta < max(default_result.resolved["eta"])
    assert default_result.warnings == []
    custom_result = jaxlin.sweep(X, Y, eta=[0.001, 0.01], **options)
    assert len(custom_result.trials) == 2
    assert custom_result.warnings[0] == "the best eta is on the edge of the grid: try larger values of eta"


@pytest.mark.parametrize("feature_scale", [1e-3, 1, 255])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_default_hyperparameters_adapt_to_feature_scale(loss, feature_scale):
    x, y = oracle.make_blobs(1000, 8, 2, class_separation=0.6)
    row_mask = (y == 0) | (np.arange(1000) % 5 == 0)
    x = x[row_mask] * feature_scale
    y = y[row_mask]
    best_trial = jaxlin.train(x, y, loss=loss, scale="center", validation=0).best
    optimum = oracle.compute_optimum((x - x.mean(0)) / feature_scale, y, best_trial.lam / feature_scale**2, loss)
    assert best_trial.objective < 1.05 * optimum


def test_validation_rows_do_not_affect_scaling_or_weights():
    validation_mask = np.arange(len(Y)) < 30
    perturbed_x = np.where(validation_mask[:, None], 1000 * X, X)
    expected, actual = (
        jaxlin.train(x, Y, held_out=validation_mask, eta=0.05, lam=0.01, steps=50).model for x in (X, perturbed_x)
    )
    np.testing.assert_allclose(expected.scaling.shift, X[~validation_mask].mean(0))
    np.testing.assert_array_equal(expected.weights, actual.weights)


def test_small_memory_budget_batches_trials_with_same_result():
    x, y = oracle.make_blobs(400, 64, 100, class_separation=2)
    options = {"eta": [0.01, 0.03, 0.1], "lam": [0.001, 0.01, 0.1], "steps": 10, "loss": "softmax"}
    expected = jaxlin.sweep(x, y, **options)
    actual = jaxlin.sweep(x, y, memory_gb=0.003, **options)
    np.testing.assert_allclose(
        [trial.objective for trial in actual.trials], [trial.objective for trial in expected.trials], rtol=1e-5
    )
    np.testing.assert_allclose(actual.model.weights, expected.model.weights, atol=1e-6)
    with pytest.raises(jaxlin.InputError, match=r"needs 0\.00\d+ GB"):
        jaxlin.sweep(x, y, memory_gb=0.0005, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eta": [0.1, 0.2]}, "use sweep"),
        ({"eta": float("nan")}, "finite"),
        ({"steps": 2.5}, "whole number"),
        ({"loss": "svm"}, "one of hinge, softmax"),
        ({"scale": "channel"}, "needs images"),
        ({"sample_weight": -np.ones(120)}, "not negative"),
        ({"class_weight": {7: 2}}, "lacks: 7"),
        ({"init": (np.zeros((2, 2)), np.zeros(2))}, "init must be"),
        ({"devices": 99}, "JAX has"),
    ],
)
def test_train_rejects_invalid_options(options, message):
    with pytest.raises(jaxlin.InputError, match=message):
        jaxlin.train(X, Y, **options)
