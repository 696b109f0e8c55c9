"""The default search over lam finds the peak of the validation score, also below a plateau or a decline."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import jaxlin
from jaxlin.tuning.model_selection import SelectionRule, select_best_trial
from jaxlin.tuning.result import Trial
from jaxlin.tuning.solver.lam_search import LamSearch

TEST_ROW_COUNT = 4000


def run_search(get_accuracy, get_objective):
    """Both functions take log10(lam)."""
    search = LamSearch(SelectionRule("accuracy", 10_000), natural_lam=1.0, min_lam=1e-20)
    while request := search.propose_lam():
        exponent = np.log10(request.lam)
        trial = Trial(None, request.lam, "converged", get_objective(exponent), 0, 1, 0.9, get_accuracy(exponent))
        search.record_trial(request, trial)
    return search


@pytest.mark.parametrize("peak", [-5.4, -1, 3.5])
def test_search_expands_to_single_peak_and_stops_after_one_pilot_fit(peak):
    search = run_search(lambda exponent: max(0.1, 0.9 - 0.01 * (exponent - peak) ** 2), lambda _: 1)
    exponents = np.log10([trial.lam for trial in search.trials])
    assert np.abs(exponents - peak).min() < 0.26
    assert exponents.min() >= min(peak, 1) - 2
    assert len(search.pilots) == 1


@given(st.floats(-15, -4))
def test_search_finds_second_peak_between_declines(peak):
    def get_accuracy(exponent):
        return 0.5 + 0.1 * np.exp(-(exponent**2)) + 0.4 * np.exp(-(((exponent - peak) / 1.5) ** 2))

    def get_objective(exponent):
        return 0.2 + 0.3 / (1 + 10**-exponent) + 0.5 / (1 + 10 ** (peak - exponent))

    search = run_search(get_accuracy, get_objective)
    assert np.log10(search.trials[select_best_trial(search.trials, search.rule)].lam) == pytest.approx(peak, abs=0.3)


def generate_correlated_pair(rng, x, y, difference):
    """Column 1 is a weak predictor, and the difference of the first and last columns is a strong one."""
    x[:, 0] = rng.normal(size=len(x))
    x[:, 1] += 0.5 * (2 * y - 1) * (x[:, 1] != 0)
    x[:, -1] = x[:, 0] + difference * (2 * y - 1 + 0.5 * rng.normal(size=len(x)))


def generate_problem(kind, seed):
    """Returns the features, the labels and the number of training rows."""
    rng = np.random.default_rng(seed)
    row_count, feature_count = {"wide": (200, 400), "wide correlated": (1500, 300)}.get(kind, (1000, 40))
    y = rng.integers(2, size=row_count + TEST_ROW_COUNT)
    x = rng.normal(size=(len(y), feature_count))
    if "sparse" in kind:
        x *= rng.random(x.shape) < 0.03
    if "correlated" in kind:
        generate_correlated_pair(rng, x, y, 10 ** rng.uniform(-3, -1.5))
    else:
        x[:, 1:11] += (2 * y[:, None] - 1) * (x[:, 1:11] != 0) * (2 if "sparse" in kind else 0.35)
    if "mixed" in kind:
        x[:, 0] = rng.lognormal(rng.uniform(5, 15) + 0.2 * y, 0.5)
    return x, y, row_count


def compute_best_accuracy(x, y, x_test, y_test):
    """Returns the best test accuracy of scikit-learn over an exhaustive grid."""
    scaler = StandardScaler().fit(x)
    models = [LogisticRegression(alpha=alpha, solver="newton-cholesky", tol=1e-8) for alpha in np.logspace(4, -8, 13)]
    return max(model.fit(scaler.transform(x), y).score(scaler.transform(x_test), y_test) for model in models)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(
    "kind", ["dense", "wide", "mixed", "correlated", "wide correlated", "sparse", "sparse mixed", "sparse correlated"]
)
@settings(max_examples=2)
@given(seed=st.integers(0, 1000))
def test_default_lam_is_within_noise_of_exhaustive_grid(kind, seed):
    x, y, row_count = generate_problem(kind, seed)
    expected = compute_best_accuracy(x[:row_count], y[:row_count], x[row_count:], y[row_count:])
    x_train = scipy.sparse.csr_array(x[:row_count]) if "sparse" in kind else x[:row_count]
    model = jaxlin.solve(x_train, y[:row_count], loss="softmax", scale="none" if kind == "mixed" else "auto").model
    standard_error = np.sqrt(max(expected * (1 - expected), 0.01) / row_count)
    assert (model.predict(x[row_count:]) == y[row_count:]).mean() >= expected - 2 * standard_error


@pytest.mark.optimized
@pytest.mark.parametrize("loss", [pytest.param("hinge", marks=pytest.mark.slow), "softmax"])
def test_few_shot_probes_find_difference_of_correlated_columns(loss):
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 2
    x = rng.normal(size=(2000, 16))
    generate_correlated_pair(rng, x, y, 0.01)
    result = jaxlin.probe(x[:1000], y[:1000], test=(x[1000:], y[1000:]), shots=100, seeds=4, loss=loss)
    draws = [result.draws[100, row["seed"]] for row in result.table]
    expected = [LinearDiscriminantAnalysis().fit(x[rows], y[rows]).score(x[1000:], y[1000:]) for rows in draws]
    assert [row["test_accuracy"] for row in result.table] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("factor", [1e-3, 1e4])
def test_default_sparse_scaling_rescales_only_outlier_column(factor):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.05, (400, 30)).astype(float)
    y = np.arange(400) % 2
    assert (jaxlin.solve(scipy.sparse.csr_array(counts), y, loss="softmax", lam=1).model.scaling.gain == 1).all()
    counts[:, 3] *= factor
    scaling = jaxlin.solve(scipy.sparse.csr_array(counts), y, loss="softmax", lam=1).model.scaling
    magnitudes = np.sqrt((counts**2).sum(0) / (counts > 0).sum(0))
    expected = np.median(magnitudes) * (3 if factor > 1 else 1 / 3) / magnitudes[3]
    np.testing.assert_allclose(scaling.gain, np.where(np.arange(30) == 3, expected, 1))
    assert not scaling.shift.any()


@pytest.mark.slow
@pytest.mark.optimized
def test_large_problem_finds_a_signal_whose_column_has_outliers():
    x = np.random.default_rng(0).normal(size=(70_000, 400)).astype(np.float32)
    y = x[:, 0] > 0.8
    x[np.flatnonzero(y)[:10], 0] = 99_999
    assert jaxlin.solve(x, y, loss="softmax", tol=0.01).best.validation_accuracy > 0.95
