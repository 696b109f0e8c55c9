"""Custom validation sets, splitters and refits, and coefficients in raw feature units."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_val_score

import jaxlin
from jaxlin.data import allocation
from jaxlin.estimator import LinearClassifier
from tests import oracle

X, Y = oracle.make_blobs(150, class_separation=0.7)
X = X * [1, 10, 0.1, 3, 1] + 5
VALIDATION_MASK = np.arange(150) >= 110
X_TRAIN = X[~VALIDATION_MASK]
Y_TRAIN = Y[~VALIDATION_MASK]
X_VAL = X[VALIDATION_MASK]
Y_VAL = Y[VALIDATION_MASK]
SOLVE_OPTIONS = {"loss": "softmax", "scale": "none", "tol": 1e-9, "lam": 0.01}
DESCENT_OPTIONS = {"method": "vanilla", "steps": 30, "eta": 0.1, "lam": 0.01}


def create_reference(row_count):
    return LogisticRegression(alpha=2 * 0.01 * row_count, solver="newton-cholesky", tol=1e-12)


@pytest.mark.parametrize("refit", [None, False])
@pytest.mark.parametrize("split_format", ["pair", "mask", "file", "indices"])
def test_solve_validates_on_given_rows(split_format, refit):
    np.savez("data.npz", x_train=X_TRAIN, y_train=Y_TRAIN, X_val=X_VAL, y_val=Y_VAL)
    data, keywords = {
        "pair": ((X_TRAIN, Y_TRAIN), {"validation": (X_VAL, Y_VAL)}),
        "mask": ((X, Y), {"held_out": VALIDATION_MASK}),
        "file": ((jaxlin.load_data("data.npz"),), {}),
        "indices": ((X, Y), {"folds": [(np.arange(110), np.arange(110, 150))]}),
    }[split_format]
    result = jaxlin.solve(*data, refit=refit, **keywords, **SOLVE_OPTIONS)
    holdout_reference = create_reference(110).fit(X_TRAIN, Y_TRAIN)
    assert result.best.validation_accuracy == pytest.approx(holdout_reference.score(X_VAL, Y_VAL))
    final_reference = holdout_reference if refit is False else create_reference(150).fit(X, Y)
    np.testing.assert_allclose(result.model.probabilities(X), final_reference.predict_proba(X), atol=1e-3)
    assert (result.held_out == (VALIDATION_MASK & (refit is False))).all()
    assert result.warnings == []


def test_splitter_can_omit_rows_and_use_groups():
    for splitter, groups in ((TimeSeriesSplit(3), None), (GroupKFold(3), np.arange(150) % 7)):
        pairs = list(splitter.split(X, Y, groups))
        accuracies = []
        for train_indices, validation_indices in pairs:
            reference = create_reference(len(train_indices)).fit(X[train_indices], Y[train_indices])
            accuracies.append(reference.score(X[validation_indices], Y[validation_indices]))
        expected = np.mean(accuracies)
        for folds in (splitter, pairs, iter(pairs)):
            result = jaxlin.solve(X, Y, folds=folds, groups=groups, **SOLVE_OPTIONS)
            assert result.best.validation_accuracy == pytest.approx(expected)
            assert result.resolved["folds"] == 3
    assert cross_val_score(LinearClassifier(folds=TimeSeriesSplit(3), **SOLVE_OPTIONS), X, Y, cv=2).min() > 0.5


@pytest.mark.parametrize("fit", [jaxlin.solve, jaxlin.train])
def test_integer_validation_sets_row_count(fit):
    assert fit(X, Y, validation=37, lam=0.01, refit=False).held_out.sum() == 37


def test_descent_accepts_same_splits_and_refits_on_request():
    mask_result = jaxlin.train(X, Y, held_out=VALIDATION_MASK, **DESCENT_OPTIONS)
    full_result = jaxlin.train(X, Y, validation=0, **DESCENT_OPTIONS)
    pair_result = jaxlin.train(X_TRAIN, Y_TRAIN, validation=(X_VAL, Y_VAL), **DESCENT_OPTIONS)
    refit_result = jaxlin.train(X, Y, held_out=VALIDATION_MASK, refit=True, **DESCENT_OPTIONS)
    np.testing.assert_array_equal(pair_result.model.coef, mask_result.model.coef)
    np.testing.assert_allclose(refit_result.model.coef, full_result.model.coef, rtol=1e-5)
    assert refit_result.best.validation_accuracy == mask_result.best.validation_accuracy
    assert not refit_result.held_out.any()


def test_sweep_averages_fold_scores_and_refits():
    masks = [np.arange(150) % 3 == fold for fold in range(3)]
    grid = DESCENT_OPTIONS | {"eta": [1e-3, 0.1]}
    result = jaxlin.sweep(X, Y, folds=[(~mask, mask) for mask in masks], **grid)
    fold_losses = [
        [trial.validation_loss for trial in jaxlin.sweep(X, Y, held_out=mask, **grid).trials] for mask in masks
    ]
    np.testing.assert_allclose([trial.validation_loss for trial in result.trials], np.mean(fold_losses, 0), rtol=1e-5)
    full_result = jaxlin.train(X, Y, validation=0, **DESCENT_OPTIONS | {"eta": result.best.eta})
    np.testing.assert_allclose(result.model.coef, full_result.model.coef, rtol=1e-5)


def test_validation_frame_is_matched_by_column_name_and_normalized_label():
    frame = pd.DataFrame(X, columns=list("abcde"))
    labels = np.array(["cat", "dog", "emu"])[Y]
    shuffled = (frame[VALIDATION_MASK][list("edcba")], np.char.upper(labels[VALIDATION_MASK]))
    result = jaxlin.solve(frame[~VALIDATION_MASK], labels[~VALIDATION_MASK], validation=shuffled, **SOLVE_OPTIONS)
    assert result.model.classes.tolist() == ["cat", "dog", "emu"]
    expected = create_reference(150).fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(result.model.probabilities(frame), expected, atol=1e-3)


def test_validation_only_class_is_never_predicted_without_refit():
    y = np.where(VALIDATION_MASK & (Y == 0), 3, Y)
    result = jaxlin.solve(X, y, held_out=VALIDATION_MASK, refit=False, **SOLVE_OPTIONS)
    assert result.model.probabilities(X)[:, 3].max() == 0


def test_large_concatenation_is_backed_by_file(monkeypatch):
    monkeypatch.setattr(allocation, "MAX_BUDGET_FRACTION", 0)
    result = jaxlin.solve(X_TRAIN, Y_TRAIN, validation=(X_VAL, Y_VAL), **SOLVE_OPTIONS)
    expected = create_reference(150).fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(result.model.probabilities(X), expected, atol=1e-3)


def test_warnings_name_unused_inputs():
    np.savez("data.npz", x=X, y=Y, x_val=X[:9], y_val=Y[:9], ids=np.arange(150), logits=X[:, :3], x_val_hard=X[:9])
    warnings = " ".join(jaxlin.solve(jaxlin.load_data("data.npz"), folds=3, delta=2, **SOLVE_OPTIONS).warnings)
    assert [name for name in ("'ids'", "'logits'", "(x_val)", "x_val_hard", "delta") if name not in warnings] == []
    assert "groups is not used" in jaxlin.solve(X, Y, groups=np.arange(150), **SOLVE_OPTIONS).warnings[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"validation": 150}, "only 150 in all"),
        ({"validation": 1}, "fraction below 1 or a whole number"),
        ({"validation": 2.5}, "fraction below 1 or a whole number"),
        ({"validation": (X[:, :2], Y)}, "in the validation rows, wrong width"),
        ({"validation": (X * np.nan, Y)}, "in the validation rows, the value in row 0"),
        ({"validation": (X, Y + 9)}, "not among the training labels"),
        ({"validation": (X, Y[:3])}, "3 validation labels"),
        ({"validation": (X, Y), "folds": 3}, "either folds or validation"),
        ({"folds": 3, "refit": False}, "refit=false needs one set"),
        ({"folds": [(np.arange(100), np.arange(90, 150))]}, "also trains on"),
        ({"folds": [(np.arange(100), np.arange(100, 151))]}, "indices from 0 to 149"),
        ({"folds": GroupKFold(3)}, "groups"),
        ({"folds": [(np.arange(100), np.arange(100, 150))], "groups": np.arange(150) // 8}, "'12' are in both"),
        ({"folds": []}, "1 to 1000 splits"),
        ({"y_val": Y}, "'y_val' is no option"),
    ],
    ids=range(15),
)
def test_fit_rejects_invalid_split(keywords, message):
    for fit in (jaxlin.solve, jaxlin.sweep):
        with pytest.raises(jaxlin.InputError, match=message):
            fit(X, Y, **keywords)


@pytest.mark.parametrize("scale", ["standardize", "center", "minmax", "none"])
def test_coef_and_intercept_reproduce_scores_of_raw_features(scale):
    model = jaxlin.solve(X, Y, loss="softmax", lam=0.01, scale=scale).model
    expected = ((X - model.scaling.shift) * model.scaling.gain) @ model.weights.T + model.bias
    np.testing.assert_allclose(X @ model.coef.T + model.intercept, expected, atol=1e-10)
    np.testing.assert_allclose(model.scores(X), expected, atol=1e-10)


def test_coef_raises_for_nonlinear_scaling():
    model = jaxlin.solve(X, Y, loss="softmax", lam=0.01, scale="unit").model
    for name in ("coef", "intercept"):
        with pytest.raises(jaxlin.InputError, match=r"not linear.*length"):
            getattr(model, name)


def test_warnings_name_splits_overridden_by_keywords():
    x, y = oracle.make_blobs(150)
    np.savez(
        "parts.npz", x_train=x[:90], y_train=y[:90], x_val=x[90:110], y_val=y[90:110], x_test=x[110:], y_test=y[110:]
    )
    data = jaxlin.load_data("parts.npz")
    pair = (x[120:], y[120:])

    def collect_override_warnings(**splits):
        warnings = jaxlin.probe(data, lam=0.1, **splits).warnings
        return [warning.partition(":")[0] for warning in warnings if "left out" in warning]

    assert collect_override_warnings(test=pair, validation=pair) == [
        "left out the data's own 20 validation rows",
        "left out the data's own 40 test rows",
    ]
    assert collect_override_warnings(test=data.test) == []
