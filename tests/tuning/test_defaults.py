"""Default options select a good model, estimate its accuracy reliably, and warn when that is not possible."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxlin
from jaxlin.data.splits import create_fold_masks
from jaxlin.tuning.model_selection import SelectionRule, find_non_dominated_trials, select_best_trial
from jaxlin.tuning.result import Trial
from tests import oracle

# All problems have one shape, so that they share compiled programs.
ROW_COUNT = 1500
TEST_ROW_COUNT = 10_000
FEATURE_COUNT = 12


def inject_correlated_columns(rng, x):
    x[:, 0] = rng.lognormal(9, 1.5, len(x))
    amounts = rng.exponential(200, len(x))
    x[:, -1] = x[:, 0] - amounts
    return amounts > 400


def inject_low_variance_signal(rng, x):
    signal = rng.normal(size=len(x))
    x[:, 2] = x[:, 1] + 1e-4 * signal
    return x[:, 0] + 2 * signal > 1


def inject_outlier_rows(rng, x):
    y = x[:, 0] + x[:, 1] > 1.2
    x[np.flatnonzero(np.abs(x[:ROW_COUNT, 0] + x[:ROW_COUNT, 1]) > 2.5)[:15]] *= 1e4
    return y


def inject_outlier_values(rng, x):
    y = x[:, 0] > 0.8
    x[np.flatnonzero(y[:ROW_COUNT])[:10], 0] = 99_999
    return y


def generate_imbalanced_labels(rng, x):
    return x[:, 0] + 0.3 * rng.normal(size=len(x)) > 2


def generate_random_labels(rng, x):
    return rng.random(len(x)) < 0.3


def inject_missing_values(rng, x):
    y = x[:, 0] - x[:, 1] + 0.5 * rng.normal(size=len(x)) > 0.5
    x[rng.random(x.shape) < 0.2] = np.nan
    return y


@pytest.mark.parametrize(
    "generate_labels",
    [
        inject_correlated_columns,
        inject_low_variance_signal,
        inject_outlier_rows,
        inject_outlier_values,
        generate_imbalanced_labels,
        generate_random_labels,
        inject_missing_values,
    ],
)
@pytest.mark.parametrize("loss", [pytest.param("hinge", marks=pytest.mark.slow), "softmax"])
@pytest.mark.optimized
def test_default_lam_matches_grid_and_validation_predicts_test_accuracy(generate_labels, loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT + TEST_ROW_COUNT, FEATURE_COUNT))
    y = generate_labels(rng, x)
    x = pd.DataFrame(x) if generate_labels is inject_missing_values else x

    def compute_test_accuracy(result):
        return (result.model.predict(x[ROW_COUNT:]) == y[ROW_COUNT:]).mean()

    default_result = jaxlin.solve(x[:ROW_COUNT], y[:ROW_COUNT], loss=loss)
    best_accuracy = max(
        compute_test_accuracy(jaxlin.solve(x[:ROW_COUNT], y[:ROW_COUNT], loss=loss, lam=lam))
        for lam in np.logspace(2, -14, 17)
    )
    standard_error = np.sqrt(max(best_accuracy * (1 - best_accuracy), 0.01) / ROW_COUNT)
    test_accuracy = compute_test_accuracy(default_result)
    assert test_accuracy >= best_accuracy - 2 * standard_error
    assert default_result.best.validation_accuracy == pytest.approx(test_accuracy, abs=3 * standard_error)
    has_baseline_warning = any("commonest class" in warning for warning in default_result.warnings)
    assert has_baseline_warning == (generate_labels is generate_random_labels)


@pytest.mark.slow
@pytest.mark.optimized
def test_default_lam_finds_low_variance_signal_in_wide_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 800)).astype(np.float32)
    signal = rng.normal(size=4000)
    x[:, -1] = x[:, 0] + 1e-3 * signal
    assert jaxlin.solve(x, signal > 0, loss="softmax").best.validation_accuracy > 0.75


@pytest.mark.parametrize("scale", ["standardize", "minmax", "none", "unit"])
def test_fold_metrics_match_fit_on_training_rows(scale):
    x, y = oracle.make_blobs(150, 2)
    frame = pd.DataFrame(np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x + 5))
    frame["kind"] = [*["a", None, "b"] * 49, *(["a"] * 3 if scale == "unit" else ["rare", "rarer", "rarest"])]
    options = {"loss": "softmax", "lam": 0.01, "tol": 1e-9, "scale": scale}
    (trial,) = jaxlin.solve(frame, y, folds=3, **options).trials
    fold_results = [
        (jaxlin.solve(frame[~validation_mask], y[~validation_mask], **options), validation_mask)
        for validation_mask in create_fold_masks(y, 3, 0)
    ]
    losses = [
        log_loss(y[validation_mask], result.model.probabilities(frame[validation_mask]))
        for result, validation_mask in fold_results
    ]
    assert trial.objective == pytest.approx(np.mean([result.best.objective for result, _ in fold_results]), rel=1e-6)
    assert trial.validation_log_loss == pytest.approx(np.mean(losses), rel=1e-3)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("fit", [jaxlin.solve, jaxlin.sweep])
@pytest.mark.parametrize("seed", range(3))
def test_near_tied_accuracies_do_not_degrade_log_loss(fit, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(22_000, 1))
    y = rng.random(len(x)) < 1 / (1 + np.exp(3.5 - x[:, 0]))
    model = fit(x[:2000], y[:2000], loss="softmax").model
    reference = LogisticRegression().fit(x[:2000], y[:2000])
    reference_loss = log_loss(y[2000:], reference.predict_proba(x[2000:]))
    assert log_loss(y[2000:], model.probabilities(x[2000:])) < 1.03 * reference_loss


def create_trial(lam, accuracy, loss):
    return Trial(None, lam, "converged", 1, 0, 1, validation_accuracy=accuracy, validation_loss=loss)


def test_selection_orders_by_accuracy_then_loss_then_lam():
    trials = [
        create_trial(1, 0.9, 0.5),
        create_trial(0.1, 0.9, 0.3004),
        create_trial(0.01, 0.9, 0.3),
        create_trial(0.001, 0.895, 0.2),
    ]
    assert select_best_trial(trials, SelectionRule("accuracy", 1000)) == 1
    for row_count, expected_index in ((1000, 3), (10_000, 1)):
        rule = SelectionRule("accuracy", row_count, is_one_standard_error_rule=True)
        assert select_best_trial(trials, rule) == expected_index


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(85, 90), st.integers(0, 5)), min_size=2), st.booleans())
def test_best_trial_is_non_dominated_in_every_prefix(trial_values, is_one_standard_error_rule):
    trials = [create_trial(lam, percent / 100, 0.3 + 6e-4 * loss) for lam, percent, loss in trial_values]
    rule = SelectionRule("accuracy", 200, 1, is_one_standard_error_rule)
    best_index = select_best_trial(trials, rule)
    assert all(
        best_index in find_non_dominated_trials(trials[:count], rule)
        for count in range(best_index + 1, len(trials) + 1)
    )


@pytest.mark.parametrize("scale", ["standardize", "minmax"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaling_drops_rounding_noise_and_keeps_small_variance(dtype, scale):
    components = np.random.default_rng(0).random((300, 30)).astype(dtype)
    sums = (components / components.sum(1, keepdims=True)).sum(1)
    x = np.column_stack([sums, components[:, 0] * dtype(1e-25), 1e6 + 3 * (np.arange(300) == 7)]).astype(dtype)
    assert len(set(sums)) > 1
    gain = jaxlin.solve(x, np.arange(300) % 2, lam=1, scale=scale).model.scaling.gain
    assert (gain > 0).tolist() == [False, True, True]


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_descent_warns_only_when_far_from_optimum(loss):
    x, y = oracle.make_blobs(300, 8, 4, class_separation=0.8)
    options = {"loss": loss, "lam": 1e-3, "validation": 0, "scale": "none"}
    optimum = oracle.compute_optimum(x, y, 1e-3, loss)
    warning_outcomes = set()
    for eta in (1e-6, 1e-5, 1e-4, 0.03, 0.1):
        result = jaxlin.train(x, y, eta=eta, **options)
        has_warning = any("far from its optimum" in warning for warning in result.warnings)
        warning_outcomes.add(has_warning)
        assert has_warning == (result.best.objective > 1.3 * optimum)
    assert warning_outcomes == {False, True}
