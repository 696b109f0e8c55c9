"""`jaxlin.probe`: agreement with an independent solver, absence of leakage, and compilation counts."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import jaxlin
from jaxlin.tuning.probe import layer_probes, qr_reduction
from tests import oracle


def make_activations(row_count=240, width=20, class_separations=(0, 0.4, 2)):
    layers = [oracle.make_blobs(row_count, width, 3, 0, separation)[0] for separation in class_separations]
    x = np.stack(layers, 1)
    return x.astype(np.float32), oracle.make_blobs(row_count, width, 3, seed=0)[1]


X, Y = make_activations()
TRAIN = (X[:150], Y[:150])
TEST = (X[150:], Y[150:])


def to_frame(result):
    return pd.DataFrame(result.table)


@pytest.fixture(scope="module")
def probe_result():
    return jaxlin.probe(*TRAIN, test=TEST, shots=[1, 2, 6, "all"], seeds=3, control=True)


def test_table_has_one_row_per_probe(probe_result):
    table = to_frame(probe_result)
    assert list(table)[:9] == [
        "layer",
        "shots",
        "seed",
        "control",
        "lam",
        "status",
        "gap",
        "validation_accuracy",
        "test_accuracy",
    ]
    assert len(table) == 3 * (3 * 3 * 2 + 1 + 3)
    assert not table.duplicated(["layer", "shots", "seed", "control"]).any()
    assert (table.status == "converged").all()
    assert (table.gap <= 1e-4).all()
    assert (table.validation_accuracy.isna() == (table.shots < 5)).all()


def test_each_probe_matches_scikit_learn_optimum(probe_result):
    for row in (row for row in probe_result.table if not row["control"]):
        rows = probe_result.draws[row["shots"], row["seed"]] if row["shots"] else np.arange(150)
        assert row["shots"] is None or np.bincount(Y[rows]).tolist() == [row["shots"]] * 3
        x = X[rows, row["layer"]].astype(float)
        scaler = StandardScaler().fit(x)
        z = scaler.transform(x)
        reference = LogisticRegression(alpha=2 * row["lam"] * len(rows), solver="newton-cholesky", tol=1e-9)
        reference.fit(z, Y[rows])
        optimum = oracle.compute_objective(reference.coef_, reference.intercept_, z, Y[rows], row["lam"], "softmax")[0]
        assert -1e-6 <= row["objective"] / optimum - 1 <= row["gap"] + 1e-6
        if row["lam"] < 1:  # At larger lam the scores are nearly tied, so the gap does not determine predictions.
            score = reference.score(scaler.transform(TEST[0][:, row["layer"]].astype(float)), TEST[1])
            assert row["test_accuracy"] == pytest.approx(score, abs=2.1 / 90)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "hinge"},
        {"scale": "none", "bias": "penalized", "tol": 1e-6},
        {"scale": "unit", "bias": "none"},
        {"scale": "minmax", "class_weight": {0: 3}},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_few_shot_probe_matches_separate_solve(options):
    x = X[:, 1] + 30
    options = {"loss": "softmax", "lam": 0.01} | options
    result = jaxlin.probe(x[:150], Y[:150], test=(x[150:], Y[150:]), shots=3, seeds=2, **options)
    for row in result.table:
        rows = result.draws[3, row["seed"]]
        separate = jaxlin.solve(x[rows], Y[rows], **options)
        assert row["status"] == "converged"
        assert row["objective"] == pytest.approx(separate.best.objective, rel=1e-4)
        assert row["test_accuracy"] == pytest.approx((separate.model.predict(x[150:]) == Y[150:]).mean(), abs=2.1 / 90)


def test_unbatched_probes_match_batched_probes(probe_result, monkeypatch):
    monkeypatch.setattr(layer_probes, "MAX_BATCHED_ROWS", 0)
    separate = to_frame(jaxlin.probe(X[:150, 1], Y[:150], test=(X[150:, 1], Y[150:]), shots=[2, 6], seeds=2))
    batched = to_frame(probe_result).query("layer == 1 and shots in (2, 6) and seed < 2 and not control")
    assert separate.lam.tolist() == batched.lam.tolist()
    np.testing.assert_allclose(separate.objective, batched.objective, rtol=1e-4)


def test_early_stopped_folds_select_same_lam_and_final_fit_converges(monkeypatch):
    monkeypatch.setattr(layer_probes, "MIN_EARLY_STOPPING_ELEMENTS", 0)
    # The signal is weak: the optimum is within 1% of the null model's objective.
    x, y = oracle.make_blobs(3000, 20, 3, class_separation=0.04)
    (row,) = jaxlin.probe(x[:2000], y[:2000], test=(x[2000:], y[2000:])).table
    expected = jaxlin.solve(x[:2000], y[:2000], loss="softmax")
    assert row["status"] == "converged"
    assert row["lam"] == expected.best.lam
    assert row["gap"] <= 1e-4
    assert row["validation_accuracy"] == pytest.approx(expected.best.validation_accuracy, abs=0.005)


def test_control_probe_scores_at_chance(probe_result):
    last_layer = to_frame(probe_result).query("layer == 2")
    assert last_layer.query("not control and shots != 1").test_accuracy.min() > 0.95
    assert last_layer.query("control").test_accuracy.mean() == pytest.approx(1 / 3, abs=0.04)
    assert last_layer.query("control and shots.isna()").validation_accuracy.max() < 0.5  # Its labels are shuffled too.
    assert probe_result.chance == np.bincount(TEST[1]).max() / 90


def test_few_shot_probe_ignores_unsampled_rows(probe_result):
    perturbed = np.full_like(TRAIN[0], 1e6)
    sampled_rows = np.concatenate([probe_result.draws[6, seed] for seed in range(3)])
    perturbed[sampled_rows] = X[sampled_rows]
    actual = jaxlin.probe(perturbed, TRAIN[1], test=TEST, shots=[1, 2, 6], seeds=3, control=True)
    assert actual.table == [row for row in probe_result.table if row["shots"]]


def test_samples_are_nested_and_differ_by_seed(probe_result):
    samples = {key: set(rows) for key, rows in probe_result.draws.items()}
    assert samples[1, 0] < samples[2, 0] < samples[6, 0]
    assert samples[6, 0] != samples[6, 1]


def test_default_test_split_holds_out_whole_groups():
    groups = np.arange(240) // 8
    result = jaxlin.probe(X[:, 1], Y, groups=groups)
    test_mask = np.isin(np.arange(240), result.test_rows)
    assert test_mask.sum() == 48
    assert not set(groups[test_mask]) & set(groups[~test_mask])
    assert result.warnings == []
    assert result.table[0]["test_accuracy"] == (result.models[0].predict(X[test_mask, 1]) == Y[test_mask]).mean()
    perturbed = jaxlin.probe(np.where(test_mask[:, None], 9, X[:, 1]), Y, groups=groups)
    assert perturbed.table[0]["lam"] == result.table[0]["lam"]
    np.testing.assert_allclose(perturbed.models[0].coef, result.models[0].coef, atol=1e-6)


def test_probe_accepts_named_layers_and_multiple_test_sets():
    def split_layers(x):
        return {"wide": x[:, 2], "narrow": jax.numpy.asarray(x[:, 1, :5])}

    test_sets = {"same": (split_layers(TEST[0]), TEST[1]), "wrong": (split_layers(TEST[0]), (TEST[1] + 1) % 3)}
    result = jaxlin.probe(split_layers(TRAIN[0]), TRAIN[1], test=test_sets, lam=0.1)
    assert [(row["layer"], row["test_accuracy wrong"] < 0.3) for row in result.table] == [("wide", 1), ("narrow", 1)]
    separate = jaxlin.solve(X[:150, 1, :5], TRAIN[1], loss="softmax", lam=0.1)
    assert result.table[1]["objective"] == pytest.approx(separate.best.objective, rel=1e-4)
    model = result.models["narrow"]
    np.testing.assert_allclose(model.coef, separate.model.coef, atol=0.02)
    np.testing.assert_array_equal(model.predict(split_layers(TEST[0])), model.predict(TEST[0][:, 1, :5]))


def test_full_data_model_is_fitted_on_demand():
    models = jaxlin.probe(*TRAIN, test=TEST, shots=1, seeds=3, lam=0.1).models
    separate = jaxlin.solve(X[:150, 1], TRAIN[1], loss="softmax", lam=0.1).model
    assert list(models) == [0, 1, 2]
    np.testing.assert_allclose(models[1].scores(TEST[0]), separate.scores(TEST[0][:, 1]), atol=1e-4)


def test_validation_rows_select_lam_only_for_full_data_probe():
    options = {"validation": (X[100:150, 1], Y[100:150]), "test": (X[150:, 1], Y[150:]), "lam": [0.01, 1]}
    (row,) = jaxlin.probe(X[:100, 1], Y[:100], refit=False, **options).table
    model = jaxlin.solve(X[:100, 1], Y[:100], loss="softmax", lam=row["lam"]).model
    assert row["validation_accuracy"] == pytest.approx((model.predict(X[100:150, 1]) == Y[100:150]).mean())
    few_shot_result = jaxlin.probe(X[:100, 1], Y[:100], shots=6, seeds=2, **options)
    assert max(map(max, few_shot_result.draws.values())) < 100
    assert "validation is not used" in few_shot_result.warnings[0]


@pytest.mark.slow
def test_more_layers_and_shot_counts_reuse_compiled_programs(compiled_program_names):
    def count_compilations(layer_count, shots):
        compiled_program_names.clear()
        x, y = make_activations(200, 23, np.linspace(0.5, 1, layer_count))
        jaxlin.probe(x, y, shots=[*shots, "all"], seeds=2)
        return len(compiled_program_names)

    assert count_compilations(1, [10]) > 0
    assert count_compilations(4, [1, 2, 3, 5, 8, 10]) <= 2  # Only the batch size differs.


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"shots": 70}, "shots=70 needs that many training rows of each class"),
        (X, {"shots": [0]}, "shots must be whole numbers above 0"),
        (X, {"shots": 1.5}, "shots must be a whole number"),
        (X, {"x_val": X}, "'x_val' is no option"),
        (X, {"test": (X[:, :2], Y)}, "in layer 2, there is no layer 2"),
        (X, {"test": (X[..., :3], Y)}, "in layer 0, in the test rows, wrong width"),
        (X, {"test": (X, Y + 7)}, "none of the labels"),
        (X, {"test": (X[:, 0], Y)}, "must have the layers 0, 1, 2 too"),
        (X, {"test": X}, "test must be a pair"),
        ({"a": X[:, 0], "b": X[:5, 0]}, {}, "layer 'b' has 5 rows"),
        ({"a": X}, {}, "three axes"),
        ({}, {}, "1 to 10,000 layers"),
        (np.where(np.arange(3)[:, None] == 2, np.nan, X), {"shots": 1}, "in layer 2.*row 0, feature 0.*NaN"),
    ],
    ids=range(13),
)
def test_probe_rejects_invalid_input(x, options, message):
    with pytest.raises(jaxlin.InputError, match=message):
        jaxlin.probe(x, Y, **options)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_qr_reduction_preserves_scores_and_penalty(row_count, feature_count, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(row_count, feature_count)) * 10.0 ** rng.integers(-3, 4, feature_count)
    z[-1] = z[0]
    coordinates, rotation = qr_reduction.reduce_features(z.copy())
    reduced_weights = rng.normal(size=(3, min(row_count, feature_count)))
    w = qr_reduction.expand_weights(rotation, reduced_weights, feature_count)
    np.testing.assert_allclose(z @ w.T, coordinates @ reduced_weights.T, atol=1e-9)
    assert np.square(w).sum() == pytest.approx(np.square(reduced_weights).sum())


@pytest.mark.parametrize("fit", [jaxlin.solve, jaxlin.train])
def test_single_model_fit_rejects_layers_and_accepts_wide_images(fit):
    with pytest.raises(jaxlin.InputError, match=r"\[240, 3, 20\] look like \[rows, layers, width\].*probe"):
        fit(X, Y, lam=1)
    assert fit(np.cumsum(X, 2), Y, lam=1).model.layout.images.shape == (3, 20, 1)
