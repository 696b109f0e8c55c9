"""Tokenization across languages, and the file formats of text datasets."""

import itertools
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxlin
from jaxlin.data.preprocessing import tfidf
from jaxlin.data.preprocessing.tokenizers import tokenize_unicode
from jaxlin.data.schema import Vocabulary

LABELS = ["refund", "status"] * 12
TEXTS = [f"{'refund' if label == 'refund' else 'where, is'} my order {row:02}" for row, label in enumerate(LABELS)]


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I use C, or R.", ["i", "use", "c", "or", "r"]),
        ("Don't 'say' don\u2019t", ["don't", "say", "don't"]),
        ("दिल और दाल", ["दिल", "और", "दाल"]),
        ("தமிழ் மொழி", ["தமிழ்", "மொழி"]),
        ("很好ok 食べる", ["很", "好", "ok", "食", "べ", "る"]),
        ("ดีมาก", ["ดี", "ม", "า", "ก"]),
        ("좋은 영화", ["좋은", "영화"]),
        ("love😍😍 ❤\ufe0f 🇫🇷 €5", ["love", "😍", "😍", "❤", "🇫🇷", "€", "5"]),
        ("Straße \uff21\uff22 ﬁn co\u00adop", ["strasse", "ab", "fin", "coop"]),
    ],
)
def test_tokenizer_returns_expected_tokens(text, expected):
    assert tokenize_unicode(text) == expected


@given(st.text())
def test_equivalent_unicode_forms_have_the_same_tokens(text):
    assert tokenize_unicode(unicodedata.normalize("NFD", text)) == tokenize_unicode(unicodedata.normalize("NFC", text))


def list_terms(text):
    tokens = tokenize_unicode(text)
    bigram_tokens = [token for token in tokens if len(token) > 1 or not token.isascii()]
    return tokens + list(map(" ".join, itertools.pairwise(bigram_tokens)))


@given(st.lists(st.text("ab é很😍,\n", max_size=12), min_size=1, max_size=8), st.text("abc é很", max_size=12))
def test_tfidf_matches_sklearn_on_same_tokens(texts, new_text):
    texts = [*texts, "ab ab"]
    vectorizer = TfidfVectorizer(analyzer=list_terms, sublinear_tf=True)
    vocabulary, x = tfidf.fit_texts("text", pa.chunked_array([texts]), np.inf)
    np.testing.assert_allclose(x.toarray(), vectorizer.fit_transform(texts).toarray(), atol=1e-6)
    assert list(vocabulary.terms) == vectorizer.get_feature_names_out().tolist()
    x = tfidf.transform_texts(pa.chunked_array([[new_text]]), vocabulary)
    np.testing.assert_allclose(x.toarray(), vectorizer.transform([new_text]).toarray(), atol=1e-6)


@given(st.lists(st.text("aB é\u0301दि_1,", max_size=12), max_size=8))
def test_format_v2_tokenizer_matches_sklearn_default(texts):
    texts = [*texts, "aa bb"]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(texts)
    vocabulary = Vocabulary(tuple(vectorizer.get_feature_names_out()), vectorizer.idf_, "scikit-learn")
    x = tfidf.transform_texts(pa.chunked_array([texts]), vocabulary)
    np.testing.assert_allclose(x.toarray(), vectorizer.transform(texts).toarray(), atol=1e-6)


def test_chinese_text_column_is_detected():
    sentiments = {"非常满意": "positive", "十分失望": "negative"}
    combinations = itertools.product(["我", "朋友", "客人", "同事"], ["房间", "早餐", "服务", "位置"], sentiments)
    rows = [f"{person}对{subject}{phrase},{sentiments[phrase]}" for person, subject, phrase in combinations]
    model = jaxlin.train(jaxlin.load_data(write_lines("data.csv", ["review,mood", *rows])), steps=50).model
    assert model.predict(["老板对价格非常满意", "老板对价格十分失望"]).tolist() == ["positive", "negative"]


def write_documents():
    for row, (label, text) in enumerate(zip(LABELS, TEXTS, strict=True)):
        write_lines(f"data/{label}/{row:02}.txt", text.split(" ", 1))
    write_lines("data/README.txt", ["Orders and their intents."])
    return "data", {}


def write_paired_directory():
    write_lines("data/train_text.txt", TEXTS)
    write_lines("data/train_labels.txt", LABELS)
    write_lines("data/mapping.txt", ["0 refund", "1 status"])
    return "data", {}


def write_indexed_table():
    pd.DataFrame({"sentence": TEXTS, "label": LABELS, "idx": range(24)}).to_parquet("data.parquet")
    return "data.parquet", {}


FORMAT_WRITERS = {
    "fasttext": lambda: (write_lines("a.train", map("__label__{} {}".format, LABELS, TEXTS)), {}),
    "fasttext_label_last": lambda: (write_lines("a.txt", map("{1}\t__label__{0}\n".format, LABELS, TEXTS)), {}),
    "fasttext_directory": lambda: (
        Path(write_lines("a/orders.train", map("__label__{} {}".format, LABELS, TEXTS))).parent,
        {},
    ),
    "label_file": lambda: (write_lines("a.txt", TEXTS), {"labels": write_lines("b.txt", LABELS)}),
    "label_file_with_headers": lambda: (
        write_lines("a.txt", ["Text", *TEXTS, ""]),
        {"labels": write_lines("b.txt", ["label", *LABELS])},
    ),
    "documents": write_documents,
    "paired_directory": write_paired_directory,
    "indexed_table": write_indexed_table,
}


@pytest.mark.parametrize("format_name", FORMAT_WRITERS)
def test_each_format_gives_expected_tfidf_features(cli, format_name):
    path, options = FORMAT_WRITERS[format_name]()
    data = jaxlin.load_data(path, **options)
    order = np.argsort(LABELS, kind="stable") if format_name == "documents" else np.arange(24)
    expected = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(TEXTS).toarray()
    np.testing.assert_allclose(data.x.toarray(), expected[order], atol=1e-6)
    assert data.y.tolist() == np.array(LABELS)[order].tolist()
    frame = pd.DataFrame({"message": TEXTS})
    jaxlin.train(frame, LABELS, text="message", steps=50, validation=0).model.save("model.npz")
    if format_name != "indexed_table":
        flags = [f"--data={path}", *(f"--{name}={value}" for name, value in options.items())]
        assert "accuracy                      1" in cli("evaluate", "--model=model.npz", *flags).out


def test_numeric_file_with_label_file_is_read_as_table():
    data = jaxlin.load_data(write_lines("x.txt", ["0.5 1.5", "2.5 3.0"]), labels=write_lines("y.txt", "ab"))
    assert data.x.tolist() == [[0.5, 1.5], [2.5, 3]]


def test_fasttext_line_with_multiple_labels_is_rejected():
    with pytest.raises(jaxlin.InputError, match="labels 'a', 'b'"):
        jaxlin.load_data(write_lines("a.txt", ["__label__a one", "__label__a __label__b two"]))


def test_label_file_with_identifier_column_is_rejected():
    labels = write_lines("b.csv", ["id,label", *map("{},{}".format, range(24), LABELS)])
    with pytest.raises(jaxlin.InputError, match="several columns"):
        jaxlin.load_data(write_lines("a.txt", TEXTS), labels=labels)
