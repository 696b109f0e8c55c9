"""Compares text and high-cardinality categorical columns with scikit-learn's features and classifier."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import jaxlin

RNG = np.random.default_rng(0)
TOPICS = {"pets": "cat", "=food": "crêpe", "cars": "motor"}
FILLER_WORDS = [
    "the",
    "so much",
    "of, well,",
    '"so"',
    "new\nline",
    "very",
    "old",
    "one; two",
    *(f"w{n}" for n in range(60)),
]
LABELS = RNG.choice(list(TOPICS), 160)
TEXTS = [" ".join(RNG.permutation([*RNG.choice(FILLER_WORDS, 5), TOPICS[label]])) for label in LABELS]
FRAME = pd.DataFrame({"text": TEXTS, "topic": LABELS})
SOLVE_OPTIONS = {"loss": "softmax", "lam": 1e-3, "tol": 1e-8}
FLAGS = ["--loss=softmax", "--lam=1e-3", "--tol=1e-8", "--workdir=run"]


def fit_reference_vectorizer():
    return TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(TEXTS[:120])


def compute_reference_probabilities(x):
    classifier = LogisticRegression(alpha=2e-3 * 120, solver="newton-cg", tol=1e-10)
    return classifier.fit(x[:120], LABELS[:120]).predict_proba(x[120:])


@pytest.mark.parametrize("columns", [["text", "topic"], ["topic", "text"]])
def test_text_only_table_is_detected_and_model_accepts_raw_text(cli, columns):
    FRAME[columns][:120].to_csv("train.csv", index=False)
    FRAME[columns][120:].to_csv("test.csv", index=False)
    outcome = cli("solve", "--data=train.csv", "--test_data=test.csv", "--plots", *FLAGS)
    assert {name: terms[0] for name, terms in outcome.summary["strongest_words"].items()} == TOPICS
    assert (outcome.summary["test_accuracy"], "crêpe" in outcome.out, Path("run/words.png").exists()) == (1, 1, 1)
    model = jaxlin.load_model("run")
    expected = compute_reference_probabilities(fit_reference_vectorizer().transform(TEXTS))
    for rows in (TEXTS[120:], np.array(TEXTS[120:]), FRAME.text[120:], FRAME[120:]):
        np.testing.assert_allclose(model.probabilities(rows), expected, atol=1e-3)
    with np.load("run/model.npz", allow_pickle=False) as arrays:
        terms = json.loads(str(arrays["table"]))["columns"][0]["words"]["terms"]
        assert (arrays["format_version"], terms) == (3, fit_reference_vectorizer().get_feature_names_out().tolist())
    with pytest.raises(jaxlin.InputError, match="not linear in raw text"):
        model.coef  # noqa: B018


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.csv", 'text\nmy cat\n"a motor,\nor\ntwo"\nthe crêpe; old\n'),
        ("new.csv", 'id,Text\n1,my cat\n2,"a motor, or two"\n3,the crêpe; old\n'),
        ("new.csv", "text;id\nmy cat;1\na motor, or two;2\nthe crêpe;3\n"),
        ("new.tsv", "text\tnote\nmy cat\t\na motor, or two\t\nthe crêpe; old\tx\n"),
        ("new.txt", 'my "cat\na motor, or two\nthe crêpe; old\n'),
        ("new.jsonl", '{"text": "my cat"}\n{"text": "a motor"}\n{"text": "crêpe"}\n'),
    ],
    ids=range(6),
)
def test_predict_reads_texts_from_each_format(cli, name, content):
    jaxlin.solve(TEXTS[:120], LABELS[:120], **SOLVE_OPTIONS).model.save("model.npz")
    Path(name).write_text(content, encoding="utf-8")
    outcome = cli("predict", "--model=model.npz", f"--data={name}", "--values=none")
    assert outcome.out.replace('"', "").split() == ["prediction", "pets", "cars", "'=food"], outcome.err


def test_headerless_texts_are_not_split_into_columns(cli):
    jaxlin.solve(TEXTS[:120], LABELS[:120], **SOLVE_OPTIONS).model.save("model.npz")
    Path("new.csv").write_text("my cat\nold motor\n")
    assert "--header=no" in cli("predict", "--model=model.npz", "--data=new.csv").err
    outcome = cli("predict", "--model=model.npz", "--data=new.csv", "--header=no", "--values=none")
    assert outcome.out.replace('"', "").split() == ["prediction", "pets", "cars"]


def test_text_combines_with_missing_values_and_categories(cli):
    year = np.where(np.arange(160) % 9, 1990 + 5 * (LABELS == "cars") + RNG.integers(20, size=160), np.nan)
    frame = FRAME.assign(year=year, shop=RNG.choice(["north", "south"], 160))[["text", "year", "shop", "topic"]]
    frame[:120].to_csv("train.csv", index=False)
    assert "left out 'text'" in cli("solve", "--data=train.csv", "--lam=1").err
    assert cli("solve", "--data=train.csv", "--text=text", *FLAGS).exit_code == 0
    year = np.nan_to_num(year, nan=np.nanmean(year[:120]))
    other_features = np.column_stack([(year - year[:120].mean()) / year[:120].std(), pd.get_dummies(frame.shop)])
    expected = compute_reference_probabilities(
        sparse.hstack([fit_reference_vectorizer().transform(TEXTS), other_features], "csr")
    )
    api_model = jaxlin.solve(frame[:120].drop(columns="topic"), LABELS[:120], text="text", **SOLVE_OPTIONS).model
    for model in (jaxlin.load_model("run"), api_model):
        np.testing.assert_allclose(model.probabilities(frame[120:]), expected, atol=1e-3)


def test_high_cardinality_categories_remain_sparse(cli):
    codes = np.arange(6000) % 3000
    pd.DataFrame({"shop": [f"S-{code}" for code in codes], "sold": codes % 2}).to_csv("shops.csv", index=False)
    assert jaxlin.load_data("shops.csv", categories="shop").x.nnz == 6000
    assert cli("solve", "--data=shops.csv", "--categories=shop", *FLAGS).summary["train_accuracy"] == 1
    model = jaxlin.load_model("run")
    scores = model.scores(pd.DataFrame({"shop": ["S-7", "S-8", "unseen"]}))
    assert (scores[:2].argmax(1).tolist(), scores[2].tolist()) == ([1, 0], model.bias.tolist())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text=txet", "no column 'txet'"),
        ("--text=text --label=text", "another role"),
        ("--text=mark", "has no words"),
        ("--text=text --data=digits", "text names a table's columns"),
    ],
)
def test_invalid_text_flags_are_reported(cli, flags, message):
    FRAME.assign(mark="?!")[["mark", "text", "topic"]].to_csv("train.csv", index=False)
    outcome = cli("solve", "--data=train.csv", *flags.split())
    assert (outcome.exit_code, message in outcome.err) == (2, True), outcome.err
