import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import jaxlin
from jaxlin.model.metrics import compute_auroc, compute_wilson_interval
from tests import oracle

X, Y = oracle.make_blobs(class_separation=2)
FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def model():
    return jaxlin.solve(X, Y, lam=0.01).model


@pytest.mark.parametrize(
    "labels",
    [[10, 50, 20], [-1, 1], ["cat", "dog"], [True, False], [0.5, 1.5], [b"a", b"b"], [2**62, 2**62 + 1]],
    ids=str,
)
def test_labels_round_trip_with_dtype(labels):
    x, label_indices = oracle.make_blobs(classes=len(labels), class_separation=9)
    y = np.array(labels)[label_indices]
    jaxlin.solve(x, y, lam=0.01).model.save("model.npz")
    predicted = jaxlin.load_model("model.npz").predict(x)
    assert (predicted.dtype, predicted.tolist()) == (y.dtype, y.tolist())


def test_format_v1_file_loads():
    model = jaxlin.load_model(FIXTURES_DIRECTORY / "model-v1.npz")
    rows = pd.DataFrame({"colour": ["red", "blue", None], "size": [1.0, np.nan, 4.0]})
    with np.load(FIXTURES_DIRECTORY / "model-v1.npz") as arrays:
        x = np.array([[1, 0, 1], [np.nan, 1, 0], [4, np.nan, np.nan]])
        z = (np.where(np.isnan(x), arrays["fill"], x) - arrays["shift"]) * arrays["gain"]
        np.testing.assert_allclose(model.scores(rows), z @ arrays["weights"].T + arrays["bias"])
    assert model.layout.schema.get_feature_names() == ["size", "colour=blue", "colour=red"]
    assert model.predict(rows)[[0, 2]].tolist() == ["cherry", "plum"]


def test_newer_foreign_and_inconsistent_files_are_rejected(model):
    model.save("model.npz")
    with np.load("model.npz") as archive:
        arrays = dict(archive)
    for invalid_arrays, message in [
        (arrays | {"format_version": 4}, "newer"),
        ({"x": X}, "not a jaxlin model"),
        (arrays | {"bias": np.zeros(7)}, "shapes"),
        (arrays | {"weights": arrays["weights"] * np.nan}, "not finite"),
        (arrays | {"classes": np.array([{}, {}, {}])}, "pickle"),
    ]:
        np.savez("bad.npz", **invalid_arrays)
        with pytest.raises(jaxlin.InputError, match=message):
            jaxlin.load_model("bad.npz")


def test_truncated_or_corrupt_file_is_rejected(model):
    model.save("model.npz")
    content = Path("model.npz").read_bytes()
    offset = content.index(np.ascontiguousarray(model.weights).tobytes())
    for corrupt_content in (content[:0], content[:-30], content[:offset] + b"\xff\xff" + content[offset + 2 :]):
        Path("bad.npz").write_bytes(corrupt_content)
        with pytest.raises(jaxlin.InputError, match="damaged"):
            jaxlin.load_model("bad.npz")


def test_invalid_features_are_rejected(model):
    with pytest.raises(jaxlin.InputError, match="takes 5 features, but the data has 4"):
        model.predict(X[:, :4])
    with pytest.raises(jaxlin.InputError, match=r"row 3, feature 2 .* is infinite"):
        model.predict(np.where(X[3, 2] == X, np.inf, X))
    with pytest.raises(jaxlin.InputError, match="no probabilities"):
        model.probabilities(X)


def test_large_feature_mean_preserves_precision():
    x = X + 1e9
    centered_model, shifted_model = (
        jaxlin.solve(features, Y, lam=0.01, loss="softmax", tol=1e-9).model for features in (X, x)
    )
    np.testing.assert_allclose(shifted_model.scores(x), centered_model.scores(X), atol=1e-4)


def test_data_frame_columns_are_matched_by_name():
    frame = pd.read_csv(
        io.StringIO("a,b,c\n" + "".join(f"{u},{v},{'xyz'[k]}\n" for (u, v), k in zip(X[:, :2], Y, strict=True)))
    )
    model = jaxlin.solve(frame, Y, lam=0.01, keep_columns="c").model
    assert model.predict(frame[["c", "b", "a"]]).tolist() == Y.tolist()


def test_images_are_matched_across_channel_orders():
    images = np.random.default_rng(0).integers(0, 255, (30, 6, 5, 3), np.uint8)
    model = jaxlin.solve(images, np.arange(30) % 2, lam=100).model
    np.testing.assert_array_equal(model.scores(images.transpose(0, 3, 1, 2)), model.scores(images))
    with pytest.raises(jaxlin.InputError, match="wrong size"):
        model.scores(images.transpose(0, 2, 1, 3))


@pytest.mark.parametrize("class_count", [2, 3, 8])
def test_metrics_match_sklearn(class_count):
    x, y = oracle.make_blobs(400, 5, class_count, class_separation=0.5)
    y[:40] = 0
    model = jaxlin.solve(x, y, lam=0.01, loss="softmax").model
    actual = jaxlin.evaluate(model, x, y)
    predictions = model.predict(x)
    probabilities = model.probabilities(x)
    expected = {
        "accuracy": metrics.accuracy_score(y, predictions),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predictions),
        "log_loss": metrics.log_loss(y, probabilities),
        "auroc": metrics.roc_auc_score(y, probabilities[:, 1]) if class_count == 2 else None,
        "top5_accuracy": metrics.top_k_accuracy_score(y, probabilities, k=5) if class_count > 5 else None,
    }
    assert {name: actual.get(name) for name in expected} == pytest.approx(expected)
    table = [[row[name] for row in actual["per_class"]] for name in ("precision", "recall", "f1", "rows")]
    np.testing.assert_allclose(table, metrics.precision_recall_fscore_support(y, predictions, average=None))


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=30))
def test_auroc_matches_sklearn_with_ties(pairs):
    margins, is_positive = map(np.array, zip(*pairs, (1, True), (2, False), strict=True))
    assert compute_auroc(margins, is_positive) == pytest.approx(metrics.roc_auc_score(is_positive, margins))


@given(st.integers(0, 50), st.integers(0, 50))
def test_wilson_interval_matches_scipy(correct_count, incorrect_count):
    expected = stats.binomtest(correct_count, correct_count + incorrect_count + 1).proportion_ci(method="wilson")
    assert compute_wilson_interval(
        correct_count / (correct_count + incorrect_count + 1), correct_count + incorrect_count + 1
    ) == pytest.approx(list(expected), abs=1e-6)


def test_unseen_labels_count_as_errors_and_all_unseen_is_rejected(model):
    y = model.predict(X)
    actual = jaxlin.evaluate(model, X, np.where(np.arange(120) < 12, 9, y))
    assert actual["accuracy"] == 0.9
    assert actual["warnings"] == ["12 rows count as wrong, as training never saw their label: 9"]
    with pytest.raises(jaxlin.InputError, match="none of the labels"):
        jaxlin.evaluate(model, X, np.full(120, -1))
