import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import preprocessing
from sklearn.linear_model import LogisticRegression
from sklearn.utils import compute_sample_weight

import jaxlin
from jaxlin.core.losses import custom_loss
from jaxlin.data.splits import create_fold_masks
from jaxlin.runtime.rows import DeviceRows
from tests import oracle

X, Y = oracle.make_blobs()


def compute_model_objective(result, x, y, loss, bias="free", weights=None, delta=1.0):
    model = result.model
    return oracle.compute_objective(model.weights, model.bias, x, y, result.best.lam, loss, bias, weights, delta)[0]


@pytest.mark.parametrize(
    "bias", ["free", *(pytest.param(bias, marks=pytest.mark.slow) for bias in ("penalized", "none"))]
)
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**16),
    lam=st.sampled_from([1e-4, 1e-2, 1.0, 100.0]),
    tol=st.sampled_from([0.3, 1e-2, 1e-4, 1e-6]),
    class_separation=st.sampled_from([0.3, 3.0]),
    is_float32=st.booleans(),
    max_passes=st.sampled_from([4, 5000, 5000]),
)
def test_gap_bounds_suboptimality(loss, bias, seed, lam, tol, class_separation, is_float32, max_passes):
    rng = np.random.default_rng(seed)
    x, y = oracle.make_blobs(40, 4, 3, seed, class_separation)
    # Imbalanced class weights and a feature offset make the optimal bias nonzero.
    x = x + rng.normal(size=4)
    weights = rng.uniform(0.2, 2, 40) * rng.uniform(0.1, 1, 3)[y]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlin.tuning.solver.settings.FLOAT64_WORK_THRESHOLD", 0 if is_float32 else np.inf)
        options = {"lam": lam, "tol": tol, "max_passes": max_passes, "scale": "none"}
        result = jaxlin.solve(x, y, loss=loss, bias=bias, sample_weight=weights, **options)
    objective = compute_model_objective(result, x, y, loss, bias, weights)
    optimum = oracle.compute_optimum(x, y, lam, loss, bias, weights)
    assert result.best.objective == pytest.approx(objective, rel=2e-5)
    assert (objective - optimum) / objective <= result.best.gap + 1e-9
    assert result.best.status == ("converged" if result.best.gap <= tol else "unconverged")
    assert result.best.status == "converged" or max_passes == 4


@pytest.mark.slow
@pytest.mark.parametrize("lam", [1e-3, 1e3])
@pytest.mark.parametrize("delta", [0.01, 50])
def test_hinge_converges_with_extreme_margins_and_balanced_classes(delta, lam):
    result = jaxlin.solve(X, Y, lam=lam, delta=delta, scale="none")
    assert result.best.status == "converged"
    expected = oracle.compute_optimum(X, Y, lam, "hinge", delta=delta)
    assert compute_model_objective(result, X, Y, "hinge", delta=delta) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("class_count", "factor"), [(2, 1), (4, 2)])
def test_softmax_matches_scikit_learn(class_count, factor):
    x, y = oracle.make_blobs(200, 6, class_count)
    reference = LogisticRegression(alpha=factor * 0.01 * 200, tol=1e-10, solver="newton-cg").fit(x, y)
    model = jaxlin.solve(x, y, loss="softmax", lam=0.01, scale="none", tol=1e-10).model
    np.testing.assert_allclose(model.probabilities(x), reference.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("class_weight", ["none", "balanced"])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_integer_weights_match_repeated_rows(loss, class_weight):
    counts = np.random.default_rng(0).integers(0, 4, len(Y)) * (1 + (Y == 0))
    options = {"loss": loss, "lam": 0.01, "class_weight": class_weight, "tol": 1e-8}
    weighted = jaxlin.solve(X, Y, sample_weight=counts, **options)
    repeated = jaxlin.solve(X.repeat(counts, 0), Y.repeat(counts), **options)
    assert weighted.best.objective == pytest.approx(repeated.best.objective, rel=1e-7)
    np.testing.assert_allclose(weighted.model.weights, repeated.model.weights, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["auto", "none"])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_badly_scaled_columns_converge(loss, scale):
    x, y = oracle.make_blobs(12_000, 10)
    expected_accuracy = LogisticRegression().fit(x, y).score(x, y)
    x = (x * np.r_[1e4, np.ones(9)] + np.r_[0, 1e4, np.zeros(8)]).astype(np.float32)
    result = jaxlin.solve(x, y, loss=loss, lam=1e-3, scale=scale)
    assert result.best.status == "converged"
    assert (result.model.predict(x) == y).mean() == pytest.approx(expected_accuracy, abs=0.005)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(60, 3000, 4), (3000, 20, 300)])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_solver_converges_with_many_features_or_classes(loss, shape):
    x, y = oracle.make_blobs(*shape)
    result = jaxlin.solve(x, y, loss=loss, lam=0.01, memory_gb=0.2)
    assert result.best.status == "converged"
    assert result.best.passes < (60 if loss == "softmax" else 400)


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_zero_weight_class_is_never_predicted(loss):
    result = jaxlin.solve(X, Y, loss=loss, lam=0.01, scale="none", sample_weight=Y != 2)
    assert result.best.status == "converged"
    assert result.best.objective == pytest.approx(oracle.compute_optimum(X[Y != 2], Y[Y != 2], 0.01, loss), rel=1e-4)
    assert set(result.model.predict(X)) == {0, 1}


@pytest.mark.parametrize("factor", [1e2, 1e4, 1e7])
@pytest.mark.parametrize("class_count", [2, 3])
def test_hinge_converges_with_extreme_class_weight(class_count, factor):
    x, y = oracle.make_blobs(100, 2, class_count, class_separation=0.2)
    best = jaxlin.solve(x, y, lam=0.01, scale="none", class_weight={0: factor}).best
    assert best.status == "converged"
    optimum = oracle.compute_optimum(x, y, 0.01, "hinge", weights=np.where(y == 0, factor, 1))
    assert best.objective <= optimum * (1 + 1e-4)


def test_unreachable_tol_returns_best_iterate_as_unconverged():
    result = jaxlin.solve(X, Y, loss="softmax", lam=0.01, scale="none", tol=1e-30)
    assert result.best.status == "unconverged"
    assert "unconverged" in result.warnings[0]
    expected = oracle.compute_optimum(X, Y, 0.01, "softmax")
    assert compute_model_objective(result, X, Y, "softmax") == pytest.approx(expected, rel=1e-9)


def test_balanced_class_weight_matches_scikit_learn():
    y = np.where(np.arange(len(Y)) % 4 == 0, Y, 0)
    best = jaxlin.solve(X, y, loss="softmax", lam=0.01, scale="none", class_weight="balanced").best
    expected = oracle.compute_optimum(X, y, 0.01, "softmax", weights=compute_sample_weight("balanced", y))
    assert best.objective == pytest.approx(expected, rel=1e-4)


def test_nan_line_search_raises_no_result_error(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class NanAtNonzeroScores(jaxlin.Softmax):
        def value(self, scores, labels):
            return jnp.where((scores != 0).any(), jnp.nan, super().value(scores, labels))

    monkeypatch.setattr(custom_loss, "find_solver_violation", lambda *_: None)
    with pytest.raises(jaxlin.NoResultError, match="NaN"):
        jaxlin.solve(X, Y, lam=0.01, loss=NanAtNonzeroScores())


def test_solve_rejects_zero_lam():
    with pytest.raises(jaxlin.InputError, match="optimum may not exist"):
        jaxlin.solve(X, Y, lam=[0, 1])


def test_fold_scores_match_separate_fits_and_best_trial_is_refitted():
    options = {"loss": "softmax", "tol": 1e-9}
    result = jaxlin.solve(X, Y, lam=[0.01, 1], folds=3, select="log_loss", **options)
    for trial in result.trials:
        models = [
            (jaxlin.solve(X[~mask], Y[~mask], lam=trial.lam, **options).model, mask)
            for mask in create_fold_masks(Y, 3, 0)
        ]
        expected = [jaxlin.evaluate(model, X[mask], Y[mask])["log_loss"] for model, mask in models]
        assert trial.validation_log_loss == pytest.approx(np.mean(expected), abs=1e-4)
        assert trial.validation_spread == pytest.approx(np.std(expected), abs=1e-4)
    assert result.warnings == ["the best lam is on the edge of the grid: try smaller values of lam"]
    np.testing.assert_allclose(result.model.weights, jaxlin.solve(X, Y, lam=0.01, **options).model.weights, atol=1e-4)


def test_tied_trials_select_largest_lam():
    x, y = oracle.make_blobs(class_separation=20)
    assert jaxlin.solve(x, y, lam=[1e-6, 1e-4, 1e-5]).best.lam == 1e-4


@pytest.mark.slow
def test_folds_converge_when_class_has_fewer_rows_than_folds():
    y = np.r_[Y[:-3], 7, 8, 8]
    result = jaxlin.solve(X, y, folds=5, lam=[0.1, 0.01], select="balanced_accuracy")
    assert result.model.classes.tolist() == [0, 1, 2, 7, 8]
    assert {trial.status for trial in result.trials} == {"converged"}


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_folds_converge_when_class_is_in_one_group(loss):
    groups = np.where(Y == 2, 0, 1 + (np.arange(len(Y)) < 100))  # Class 2 is held out in the second fold.
    result = jaxlin.solve(X, Y, loss=loss, lam=[0.1, 0.01], folds=3, groups=groups)
    assert {trial.status for trial in (*result.trials, result.best)} == {"converged"}


@pytest.mark.slow
def test_groups_prevent_leakage_between_duplicate_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 60)).repeat(3, 0)
    y = (np.arange(40) % 2).repeat(3)
    groups = np.arange(40).repeat(3)
    ungrouped_accuracy, grouped_accuracy = (
        jaxlin.solve(x, y, lam=0.01, folds=4, groups=group_ids).best.validation_accuracy for group_ids in (None, groups)
    )
    assert ungrouped_accuracy > 0.95
    assert grouped_accuracy < 0.75


@pytest.mark.parametrize("loss", [pytest.param("hinge", marks=pytest.mark.slow), "softmax"])
def test_streamed_rows_match_resident_optimum(loss, monkeypatch):
    x, y = oracle.make_blobs(40_000, 64, class_separation=0.2)
    np.save("x.npy", x.astype(np.float32))
    memory_map = np.load("x.npy", mmap_mode="r")
    chunk_starts = []
    load_chunk = DeviceRows._load_chunk
    monkeypatch.setattr(
        DeviceRows, "_load_chunk", lambda rows, spans: chunk_starts.append(spans[0].start) or load_chunk(rows, spans)
    )
    resident = jaxlin.solve(memory_map, y, loss=loss, lam=0.01).best
    assert chunk_starts.count(0) == 1
    streamed = jaxlin.solve(memory_map, y, loss=loss, lam=0.01, memory_gb=0.015).best
    assert chunk_starts.count(0) > streamed.passes
    assert streamed.status == "converged"
    assert streamed.objective == pytest.approx(resident.objective, rel=1e-4)


@pytest.mark.parametrize("scale", ["standardize", "minmax", "unit"])
@pytest.mark.parametrize(("loss", "bias"), [("hinge", "free"), ("softmax", "penalized")])
def test_each_batched_fold_has_separate_scaling_and_optimum(loss, bias, scale):
    x = np.column_stack([X * [1, 10, 1e-3, 1, 1] + [0, 500, 0, 0, 0], np.arange(len(X)) == 0])
    x[1, 0] = 1e4  # One fold lacks this outlier, and in one the last column is constant.
    options = {"loss": loss, "bias": bias, "scale": scale, "lam": 0.01}
    (trial,) = jaxlin.solve(x, Y, folds=3, **options).trials
    scalers = {
        "standardize": preprocessing.scale,
        "minmax": preprocessing.minmax_scale,
        "unit": preprocessing.normalize,
    }
    optima = [
        oracle.compute_optimum(scalers[scale](x[~mask]), Y[~mask], 0.01, loss, bias)
        for mask in create_fold_masks(Y, 3, 0)
    ]
    assert trial.status == "converged"
    assert trial.objective == pytest.approx(np.mean(optima), rel=1e-4)


@pytest.mark.slow
def test_folds_in_multiple_batches_match_single_batch(monkeypatch):
    options = {"loss": "softmax", "lam": [0.1, 0.01], "folds": 4, "tol": 1e-9}
    single_batch = jaxlin.solve(X, Y, **options)
    for max_scores in (3, 6):
        monkeypatch.setattr("jaxlin.tuning.solver.settings.MAX_CPU_SCORES", max_scores)
        multiple_batches = jaxlin.solve(X, Y, **options)
        for name in ("objective", "validation_log_loss", "train_accuracy"):
            expected = [getattr(trial, name) for trial in single_batch.trials]
            assert [getattr(trial, name) for trial in multiple_batches.trials] == pytest.approx(expected, rel=1e-4)
        np.testing.assert_allclose(multiple_batches.model.scores(X), single_batch.model.scores(X), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("fit", ["train", "solve"])
@pytest.mark.parametrize("weight_options", [{"sample_weight": Y != 1}, {"class_weight": {1: 0}}], ids=["rows", "class"])
@pytest.mark.parametrize("bias", ["penalized", "none"])
def test_zero_weight_class_is_excluded_from_objective(fit, weight_options, bias):
    options = {"lam": 0.01, "bias": bias, "scale": "none", "validation": 0}
    options |= {"method": "vanilla", "eta": 0.1, "steps": 30} if fit == "train" else {}
    masked = getattr(jaxlin, fit)(X, Y, **options, **weight_options)
    dropped = getattr(jaxlin, fit)(X[Y != 1], Y[Y != 1], **options)
    assert masked.best.objective == pytest.approx(dropped.best.objective, rel=1e-4)
    assert masked.model.classes.tolist() == [0, 1, 2]
    assert set(masked.model.predict(X)) == {0, 2}


def test_class_missing_from_fold_is_excluded_from_its_objective():
    groups = np.where(Y == 2, 0, 1 + np.arange(len(Y)) % 2)
    (trial,) = jaxlin.solve(X, Y, lam=0.01, bias="none", scale="none", folds=3, groups=groups).trials
    optima = [
        oracle.compute_optimum(X[~mask], Y[~mask], 0.01, "hinge", "none") for mask in create_fold_masks(Y, 3, 0, groups)
    ]
    assert trial.objective == pytest.approx(np.mean(optima), rel=1e-4)
