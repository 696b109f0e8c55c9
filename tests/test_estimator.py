import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlin
from jaxlin.estimator import LinearClassifier
from tests import oracle

X, Y = oracle.make_blobs(class_separation=2)


WEIGHT_EQUIVALENCE_CHECKS = {f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")}


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("estimator", "excluded_checks"),
    [
        # The excluded checks require weighted and repeated rows to agree to 1e-7, far below tol, and the folds differ.
        pytest.param(LinearClassifier(), WEIGHT_EQUIVALENCE_CHECKS, marks=pytest.mark.slow),
        pytest.param(LinearClassifier("softmax"), WEIGHT_EQUIVALENCE_CHECKS, marks=pytest.mark.slow),
        (LinearClassifier("softmax", lam=0.01, tol=1e-13), set()),
    ],
    ids=["hinge", "softmax", "tight"],
)
def test_estimator_passes_scikit_learn_checks(estimator, excluded_checks):
    results = [
        result for result in check_estimator(estimator, on_fail=None) if result["check_name"] not in excluded_checks
    ]
    assert [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"] == []
    # The array API check runs only where SciPy was imported with SCIPY_ARRAY_API set.
    assert {result["check_name"] for result in results if result["status"] != "passed"} <= {"check_array_api_input"}


def test_estimator_works_in_pipeline_and_grid_search():
    frame = pd.DataFrame(X, columns=list("abcde"))
    labels = np.array(["cat", "dog", "owl"])[Y]
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LinearClassifier()), {"linearclassifier__lam": [0.01, 0.1]}, cv=3
    )
    assert search.fit(frame, labels).score(frame, labels) > 0.9


@pytest.mark.parametrize("class_count", [2, 3])
def test_coefficients_are_in_raw_units(class_count):
    x = X * [1, 10, 100, 0.1, 1] + 50
    y = Y % class_count
    estimator = LinearClassifier(lam=0.01).fit(x, y)
    np.testing.assert_allclose(
        (x @ estimator.coef_.T + estimator.intercept_).squeeze(), estimator.decision_function(x), atol=1e-9
    )
    assert 0 <= estimator.gap_ <= 1e-4


def test_hinge_estimator_has_no_predict_proba():
    assert not hasattr(LinearClassifier(lam=1).fit(X, Y), "predict_proba")


def test_unconverged_fit_warns():
    with pytest.warns(ConvergenceWarning, match="the gap is"):
        LinearClassifier(lam=1e-3, max_passes=3).fit(X, Y)


def test_different_row_count_does_not_recompile(compiled_program_names):
    x, y = oracle.make_blobs(900)
    LinearClassifier(lam=0.01).fit(x, y)
    initial_names = list(compiled_program_names)
    for row_count in (50, 333, 899):
        LinearClassifier(lam=0.02).fit(x[:row_count], y[:row_count])
    assert compiled_program_names == initial_names != []


def create_mixed_frame():
    frame = pd.DataFrame(X, columns=list("abcde"))
    frame.loc[::10, "a"] = np.nan
    frame["color"] = np.array(["red", "green", "blue", None])[(Y + np.arange(len(Y)) % 2) % 4]
    frame["code"] = np.arange(len(Y)) % 4
    return frame


def test_estimator_matches_solve_on_missing_values_and_categories():
    frame = create_mixed_frame()
    options = {"loss": "softmax", "lam": 0.1, "categories": ["code"]}
    expected = jaxlin.solve(frame, Y, **options).model.probabilities(frame)
    estimator = LinearClassifier(**options).fit(frame, Y)
    np.testing.assert_allclose(estimator.predict_proba(frame), expected)
    np.testing.assert_allclose(estimator.predict_proba(frame[frame.columns[::-1]].assign(extra=1)), expected)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_allclose(estimator.predict_proba(frame.to_numpy()), expected)
    with pytest.raises(ValueError, match=r"lacks columns.*'b'"):
        estimator.predict(frame.drop(columns="b"))


def test_estimator_accepts_texts():
    texts = ["my card is lost", "someone stole my card", "what is the rate", "the exchange rate is wrong"]
    estimator = LinearClassifier(lam=1e-3).fit(texts, ["card", "card", "rate", "rate"])
    assert estimator.predict(["a stolen card", "today's rate"]).tolist() == ["card", "rate"]


def test_estimator_matches_integer_column_names():
    frame = pd.DataFrame(X)
    estimator = LinearClassifier(lam=0.1).fit(frame, Y)
    np.testing.assert_array_equal(estimator.decision_function(frame[[4, 3, 2, 1, 0]]), estimator.decision_function(X))


def test_coefficients_match_columns_of_numeric_frame():
    frame = pd.DataFrame(np.column_stack([np.ones(len(X)), 10 * Y, X]), columns=["constant", "recoded", *"abcde"])
    estimator = LinearClassifier(lam=0.1).fit(frame, Y)
    actual = frame.to_numpy() @ estimator.coef_.T + estimator.intercept_
    np.testing.assert_allclose(actual, estimator.decision_function(frame), atol=1e-9)
