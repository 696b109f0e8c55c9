"""Preprocessing does not leak: a model depends only on its training rows, for every feature type and split."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

import jaxlin
from jaxlin.model.serialization import write_model

ROW_COUNT = 48
LABELS = np.arange(ROW_COUNT) % 2
VALIDATION_MASK = np.arange(ROW_COUNT) >= 36
SOLVE_OPTIONS = {"loss": "softmax", "lam": 0.01, "tol": 1e-10}
DESCENT_OPTIONS = {"loss": "softmax", "steps": 20}


def generate_texts(rng, prefix):
    words = [f"{prefix}{index}" for index in range(25)] + ["shared"] * 5
    return [" ".join([*rng.choice(words, 4), f"class{label}" * (rng.random() < 0.7)]) for label in LABELS]


def generate_table(rng, prefix):
    sizes = np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.normal(size=ROW_COUNT) + LABELS + len(prefix))
    return pd.DataFrame({"size": sizes, "colour": rng.choice(["red", f"{prefix}1", f"{prefix}2"], ROW_COUNT)})


def generate_mixed_table(rng, prefix):
    return generate_table(rng, prefix).assign(title=generate_texts(rng, prefix), body=generate_texts(rng, prefix))


def generate_images(rng, prefix):
    return rng.random((ROW_COUNT, 8, 8)) * len(prefix)  # The range of the pixels is learned too.


FEATURE_TYPES = {
    "text": (lambda rng, prefix: np.array(generate_texts(rng, prefix), object), {}),
    "table": (generate_table, {}),
    "table_unit": (generate_table, {"scale": "unit"}),
    "mixed": (generate_mixed_table, {"text": ["title", "body"]}),
    "hog": (generate_images, {"features": "hog"}),
    "patches": (generate_images, {"features": "patches", "filters": 2}),
}


def create_fit_function(fit, **options):
    def fit_model(x, feature_options):
        result = fit(x, LABELS, **options, **feature_options)
        return result.model, result.held_out

    return fit_model


def fit_with_validation_pair(x, feature_options):
    validation = x[VALIDATION_MASK], LABELS[VALIDATION_MASK]
    result = jaxlin.solve(
        x[~VALIDATION_MASK],
        LABELS[~VALIDATION_MASK],
        validation=validation,
        refit=False,
        **SOLVE_OPTIONS,
        **feature_options,
    )
    return result.model, VALIDATION_MASK


def fit_probe(x, feature_options):
    result = jaxlin.probe(x, LABELS, **SOLVE_OPTIONS, **feature_options)
    return result.models[0], np.isin(np.arange(ROW_COUNT), result.test_rows)


SPLITS = {
    "holdout": create_fit_function(jaxlin.solve, validation=0.25, refit=False, **SOLVE_OPTIONS),
    "mask": create_fit_function(jaxlin.solve, held_out=VALIDATION_MASK, refit=False, **SOLVE_OPTIONS),
    "groups": create_fit_function(
        jaxlin.solve, validation=0.25, groups=np.arange(ROW_COUNT) // 4, refit=False, **SOLVE_OPTIONS
    ),
    "indices": create_fit_function(
        jaxlin.solve, folds=[(np.arange(30), np.arange(36, 48))], refit=False, **SOLVE_OPTIONS
    ),
    "pair": fit_with_validation_pair,
    "descent": create_fit_function(jaxlin.train, **DESCENT_OPTIONS),
    "probe": fit_probe,
}


def generate_rows(feature_type, seed):
    """Returns rows, and a function that replaces some by rows with other terms, categories and ranges."""
    generate, _ = FEATURE_TYPES[feature_type]
    x = generate(np.random.default_rng(seed), "a")
    replacement = generate(np.random.default_rng(seed + 100), "other")

    def replace_rows(is_replaced):
        changed = x.copy()
        changed[is_replaced] = replacement[is_replaced]
        return changed

    return x, replace_rows


def assert_same_model(actual, expected, x):
    """Compares every stored array, except for the solver's error in the weights."""
    stored = []
    for model in (actual, expected):
        write_model(model, file := io.BytesIO())
        stored.append(dict(np.load(io.BytesIO(file.getvalue()))))
    assert stored[0].keys() == stored[1].keys()
    for name, array in stored[1].items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(stored[0][name], array, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(stored[0][name], array, err_msg=name)
    np.testing.assert_allclose(actual.scores(x), expected.scores(x), atol=1e-3)


@pytest.mark.parametrize(
    ("feature_type", "split"),
    [
        pytest.param(feature_type, split, marks=[pytest.mark.slow] * (split not in ("mask", "descent")))
        for feature_type, (_, options) in FEATURE_TYPES.items()
        for split in SPLITS
        if not (split == "probe" and "features" in options)
    ],
)
def test_held_out_rows_do_not_affect_model(feature_type, split):
    x, replace_rows = generate_rows(feature_type, seed=list(SPLITS).index(split) % 2)
    options = FEATURE_TYPES[feature_type][1]
    expected, held_out = SPLITS[split](x, options)
    actual, changed_held_out = SPLITS[split](replace_rows(held_out), options)
    assert held_out.any()
    assert (changed_held_out == held_out).all()
    assert_same_model(actual, expected, x)


@pytest.mark.slow
@pytest.mark.parametrize("feature_type", FEATURE_TYPES)
@pytest.mark.parametrize("fit", [jaxlin.solve, jaxlin.train])
def test_fold_matches_fit_on_training_rows(feature_type, fit):
    x, replace_rows = generate_rows(feature_type, seed=0)
    x = replace_rows(VALIDATION_MASK)
    fit_options = SOLVE_OPTIONS if fit is jaxlin.solve else DESCENT_OPTIONS | {"eta": 0.01, "lam": 0.01}
    options = FEATURE_TYPES[feature_type][1] | fit_options
    masks = [VALIDATION_MASK, VALIDATION_MASK[::-1]]
    (trial,) = fit(x, LABELS, folds=[(~held_out, held_out) for held_out in masks], **options).trials
    split_options = {} if fit is jaxlin.solve else {"validation": 0}
    fold_results = [fit(x[~held_out], LABELS[~held_out], **split_options, **options) for held_out in masks]
    losses = [
        log_loss(LABELS[mask], result.model.probabilities(x[mask]))
        for result, mask in zip(fold_results, masks, strict=True)
    ]
    tolerance = 0.02 if trial.status == "rough" else 1e-4  # Validation fits on patches stop early.
    assert trial.objective == pytest.approx(np.mean([result.best.objective for result in fold_results]), rel=tolerance)
    assert trial.validation_log_loss == pytest.approx(np.mean(losses), rel=10 * tolerance)


def test_text_fold_matches_scikit_learn_pipeline():
    texts = np.array(generate_texts(np.random.default_rng(0), "a"))
    result = jaxlin.solve(texts, LABELS, held_out=VALIDATION_MASK, refit=False, **SOLVE_OPTIONS)
    classifier = LogisticRegression(alpha=0.01 * 36, solver="newton-cg", tol=1e-10)
    reference = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), classifier)
    expected = reference.fit(texts[~VALIDATION_MASK], LABELS[~VALIDATION_MASK]).predict_proba(texts)
    np.testing.assert_allclose(result.model.probabilities(texts), expected, atol=1e-4)
    assert result.best.validation_log_loss == pytest.approx(
        log_loss(LABELS[VALIDATION_MASK], expected[VALIDATION_MASK]), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("feature_type", ["text", "table", "mixed"])
@pytest.mark.parametrize("is_batched", [True, False])
def test_few_shot_probe_depends_only_on_sampled_rows(feature_type, is_batched, monkeypatch):
    monkeypatch.setattr("jaxlin.tuning.probe.layer_probes.MAX_BATCHED_ROWS", 2048 * is_batched)
    x, replace_rows = generate_rows(feature_type, seed=0)
    options = {"test": (x, LABELS), "shots": 4, "seeds": 1, "tol": 1e-8} | FEATURE_TYPES[feature_type][1]
    expected = jaxlin.probe(x, LABELS, **options)
    actual = jaxlin.probe(replace_rows(~np.isin(np.arange(ROW_COUNT), expected.draws[4, 0])), LABELS, **options)
    for name in ("lam", "objective", "test_accuracy"):
        assert actual.table[0][name] == pytest.approx(expected.table[0][name], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("feature_type", ["text", "table", "mixed"])
def test_refit_includes_separate_validation_rows(feature_type):
    x = generate_rows(feature_type, seed=0)[1](VALIDATION_MASK)
    options = SOLVE_OPTIONS | FEATURE_TYPES[feature_type][1]
    actual = jaxlin.solve(
        x[~VALIDATION_MASK],
        LABELS[~VALIDATION_MASK],
        validation=(x[VALIDATION_MASK], LABELS[VALIDATION_MASK]),
        **options,
    )
    assert_same_model(actual.model, jaxlin.solve(x, LABELS, **options).model, x)


@pytest.mark.parametrize("feature_type", ["table", "mixed"])
def test_model_scores_and_warm_starts_on_its_training_dataset(feature_type):
    frame = generate_rows(feature_type, seed=0)[1](VALIDATION_MASK)
    data = jaxlin.load_data(frame.assign(label=LABELS), **FEATURE_TYPES[feature_type][1])
    options = DESCENT_OPTIONS | {"held_out": VALIDATION_MASK, "method": "vanilla"}
    first = jaxlin.train(data, **options)
    model = first.model
    assert model.weights.shape[1] < data.x.shape[1]
    for rows in (data, data.x):
        np.testing.assert_allclose(model.scores(rows), model.scores(frame), atol=1e-5)
    second = jaxlin.train(data, init=(model.weights, model.bias), **options)
    assert second.histories[0].objectives[0] == pytest.approx(first.best.objective, rel=1e-5)
