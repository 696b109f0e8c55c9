"""The table readers never drop or merge values silently."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import jaxlin
from jaxlin.data.tables import delimited
from jaxlin.estimator import LinearClassifier

RNG = np.random.default_rng(0)
Y = np.arange(60) % 2
X = RNG.normal(size=60).round(3)
WORDS = [
    "red",
    'a 12" pipe',
    "x, y",
    "p;q",
    "two\nlines",
    "a|b",
    "tab\tbed",
    "#4",
    "né",
    "✓ ok",
    "NA",
    "",
    "None",
    '"q"',
]
CODE_SETS = [["042", "0042", "486"], ["01002", "10001", "60614"], ["12345678901234567", "12345678901234568", "5"]]
LABEL_SETS = [
    ["no", "yes"],
    [0, 1, 2],
    ["042", "42"],
    ["a, b", 'c "d"', "e\nf"],
    ["1.1", "1.10"],
    ["+1", "-1"],
    ["5%", "10%"],
    [0.5, 1.5],
]


def load_table(columns, name="t.csv", **options):
    pd.DataFrame(columns).to_csv(name, index=False)
    return jaxlin.load_data(name, **options)


def decode_columns(data):
    """Yields each column's original values: text, or numbers with NaN for a missing value."""
    end_offsets = np.cumsum([column.width for column in data.schema.columns])
    for column, x in zip(data.schema.columns, np.split(data.x, end_offsets[:-1], axis=1), strict=True):
        assert not column.categories or (x.sum(1) == 1).all()
        yield np.array(column.categories)[x.argmax(1)] if column.categories else x[:, 0]


def generate_column(rng, row_count):
    kind = rng.choice(["real", "integer", "words", "codes"])
    if kind in ("words", "codes"):
        values = rng.choice(WORDS, 4, replace=False) if kind == "words" else CODE_SETS[rng.integers(len(CODE_SETS))]
        return rng.permutation(np.resize(values, row_count))
    values = (
        rng.normal(size=row_count) * 10.0 ** rng.integers(-8, 8) if kind == "real" else rng.integers(-99, 99, row_count)
    )
    return np.where(rng.random(row_count) < rng.choice([0, 0.2]), np.nan, values) if rng.random() < 0.5 else values


def test_random_tables_round_trip_or_are_rejected(monkeypatch):
    error_messages = []
    table_count = 600
    for seed in range(table_count):
        rng = np.random.default_rng(seed)
        row_count = rng.integers(12, 50)
        separator = str(rng.choice(list(",;\t|")))
        columns = [generate_column(rng, row_count) for _ in range(rng.integers(1, 6))]
        labels = rng.permutation(np.resize(LABEL_SETS[rng.integers(len(LABEL_SETS))], row_count))
        frame = pd.DataFrame({f"f{index}": column for index, column in enumerate(columns)} | {"target": labels})
        path = rng.choice(["t.txt", {",": "t.csv", ";": "t.csv", "\t": "t.tsv"}.get(separator, "t.dat")])
        has_header = rng.random() < 0.8
        line_terminator = str(rng.choice(["\n", "\r\n"]))
        quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]))
        if seed % 2:
            frame.to_csv(
                path, sep=separator, index=False, header=has_header, quoting=quoting, lineterminator=line_terminator
            )
        else:
            with open(path, "w", newline="", encoding="utf-8-sig") as file:
                writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=line_terminator)
                writer.writerows([frame.columns] * has_header + frame.astype(object).fillna("").to_numpy().tolist())
        monkeypatch.setattr(delimited, "CHUNK_SIZE", int(rng.choice([50, 2**20])))
        try:
            data = jaxlin.load_data(path)
        except jaxlin.InputError as error:
            error_messages.append(f"{seed}: {error}")
            continue
        assert data.y.tolist() == labels.tolist(), seed
        for actual, expected in zip(decode_columns(data), columns, strict=True):
            np.testing.assert_array_equal(actual, expected, err_msg=str(seed))
    assert all("--" in message for message in error_messages), error_messages
    assert len(error_messages) <= 0.01 * table_count, error_messages


def test_unbalanced_quotes_require_quotes_option():
    notes = ['"so it begins', *["red van"] * 28, 'a pipe of 12"'] * 2
    Path("t.tsv").write_text("note\tx\ty\n" + "".join(f"{n}\t{x}\t{y}\n" for n, x, y in zip(notes, X, Y, strict=True)))
    with pytest.raises(jaxlin.InputError, match="--quotes=no"):
        jaxlin.load_data("t.tsv")
    assert next(decode_columns(jaxlin.load_data("t.tsv", quotes="no"))).tolist() == notes
    with pytest.raises(jaxlin.InputError, match="only one class"):
        jaxlin.load_data("t.tsv", quotes="yes")


def test_separator_and_categories_options_override_inference():
    Path("t.txt").write_text("".join(f"{x}:{7 + y}:{y}\n" for x, y in zip(X, Y, strict=True)))
    data = jaxlin.load_data("t.txt", separator=":", categories=1)
    assert data.schema.get_feature_names() == ["column 0", "column 1=7", "column 1=8"]
    for options in ({"separator": "::"}, {"encoding": "klingon"}):
        with pytest.raises(jaxlin.InputError, match=f"{next(iter(options))} must"):
            jaxlin.load_data("t.txt", **options)


def test_leading_zeros_in_later_chunk_are_preserved(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_SIZE", 2000)
    codes = ["42", "7"] * 1000 + ["042"]
    assert next(decode_columns(load_table({"code": codes, "y": np.arange(2001) % 2}))).tolist() == codes


def test_identifier_columns_are_detected_by_name_or_sequence():
    ages = RNG.permutation(60) + 20
    row_numbers = np.arange(60)
    data = load_table(
        {
            "n": row_numbers,
            "age": ages,
            "user_id": ages,
            "shop_id": row_numbers % 3,
            "month": row_numbers % 12,
            "sorted": row_numbers**2,
            "y": Y,
        }
    )
    assert data.schema.get_feature_names() == ["age", "shop_id", "month", "sorted"]
    assert jaxlin.solve(data, lam=1e-3, class_weight="balanced").warnings == [
        "left out 'n', 'user_id': it numbers the rows"
    ]


@pytest.mark.parametrize("to_cell", [list, np.array, lambda row: list(np.array(row))], ids=["list", "array", "scalars"])
def test_embedding_cells_are_parsed(to_cell):
    x = RNG.normal(size=(60, 30)).round(4)
    columns = {"y": Y, "embedding": [to_cell(row) for row in x.tolist()]}
    pd.DataFrame(columns).to_csv("test.csv", index=False)
    data = load_table(columns, test_data="test.csv")
    np.testing.assert_array_equal([data.x, data.test.x], [x, x])


def test_declared_types_override_inference():
    frame = pd.DataFrame({"kind": pd.Categorical((X > 0) + 5), "size": (X > 1).astype(int).astype(str), "y": Y})
    frame.assign(site=X).set_index("site").to_parquet("t.parquet")
    data = jaxlin.load_data("t.parquet")
    assert [(column.name, column.width) for column in data.schema.columns] == [("kind", 2), ("size", 1)]
    assert (data.y.tolist(), data.omissions) == (Y.tolist(), ["left out 'site': it is the index"])
    bands = pd.DataFrame({"band": pd.cut(X, 3)})
    assert jaxlin.solve(bands, bands["band"].cat.codes == 1, lam=1e-3).best.train_accuracy == 1


def test_arrow_tensor_column_is_flattened():
    x = RNG.normal(size=(60, 2, 3)).astype(np.float32)
    parquet.write_table(pa.table({"y": Y, "e": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}), "t.parquet")
    np.testing.assert_array_equal(jaxlin.load_data("t.parquet").x, x.reshape(60, 6))


def test_hugging_face_shards_splits_and_class_names_are_read():
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})}
    Path("hub/data").mkdir(parents=True)
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        table = pa.table({"label": np.r_[Y[:50], [-1] * 10], "x": X}).replace_schema_metadata(metadata)
        parquet.write_table(table, f"hub/data/{name}.parquet")
    data = jaxlin.load_data("hub")
    assert (data.y.tolist(), data.omissions) == (["no", "yes"] * 50, ["left out 20 rows: they have no label"])
    assert (len(data.test.x), data.test.label_mask.sum()) == (60, 50)
    parquet.write_table(pa.table({"label": Y, "other": X}), "hub/data/train-9.parquet")
    with pytest.raises(jaxlin.InputError, match=r"only some parts .* 'other', 'x'"):
        jaxlin.load_data("hub")


def test_partition_column_is_read_from_directory_names():
    pd.DataFrame({"x": X, "kind": np.array(["a b", "c"])[Y]}).to_parquet("parts", partition_cols=["kind"], index=False)
    data = jaxlin.load_data("parts")
    assert sorted(zip(data.x[:, 0], data.y, strict=True)) == sorted(zip(X, ["a b", "c"] * 30, strict=True))


def test_jsonl_records_may_omit_keys():
    rows = [{"e": [x, -x], "label": int(y)} | ({"tag": "late"} if x > 0.5 else {}) for x, y in zip(X, Y, strict=True)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n\n")
    data = jaxlin.load_data("t.jsonl", label="label")
    np.testing.assert_array_equal(data.x, np.c_[X, -X, X <= 0.5, X > 0.5])
    Path("t.jsonl").write_text('{"a": 1}\n["b"]')
    with pytest.raises(jaxlin.InputError, match="an object on each line"):
        jaxlin.load_data("t.jsonl")


def test_polars_and_pandas_frames_give_equal_models():
    columns = {"x": X, "kind": ["a", None, "b"] * 20, "e": [[x, 1.0] for x in X**2], "flag": X > 0}
    frames = pd.DataFrame(columns), pl.DataFrame(columns).with_columns(pl.col("kind").cast(pl.Categorical))
    pandas_model, polars_model = (jaxlin.solve(frame, pl.Series(Y), lam=0.1, loss="softmax").model for frame in frames)
    assert pandas_model.layout.schema.get_feature_names() == ["x", "kind=", "kind=a", "kind=b", "e[0]", "e[1]", "flag"]
    np.testing.assert_allclose(pandas_model.scores(frames[1]), polars_model.scores(frames[0]), atol=1e-9)


def test_estimator_model_matches_columns_by_name():
    frame = pd.DataFrame({"a": X, "b": X[::-1]})
    classifier = LinearClassifier(lam=0.01).fit(frame, X > 0)
    classifier.model_.save("model.npz")
    assert (jaxlin.load_model("model.npz").predict(frame[["b", "a"]]) == classifier.predict(frame)).all()
    expected = classifier.decision_function(frame.assign(a=X.mean()))
    np.testing.assert_allclose(classifier.decision_function(frame.assign(a=np.nan)), expected, atol=1e-6)


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(
    "content", ["red,big\nblue,small\nblue,small\n", "red,\nblue,small\nblue,small\n", "pink,big\n"]
)
def test_predict_outputs_every_row_of_headerless_file(cli, has_header, content):
    table = pd.DataFrame(
        {"colour": ["red", "blue"] * 30, "size": ["big", "small", "big"] * 20, "y": ["u", "v", "v", "u"] * 15}
    )
    table.to_csv("t.csv", index=False, header=has_header)
    Path("new.csv").write_text(content)
    assert cli("solve", "--data=t.csv", "--lam=0.1", "--workdir=run").exit_code == 0
    assert cli("predict", "--model=run", "--data=new.csv").out.count("\n") == content.count("\n") + 1


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_predict_keeps_rows_with_only_missing_values(cli, names, has_header):
    frame = pd.DataFrame(dict.fromkeys(names, X))
    frame.assign(y=X > 0).to_csv("t.csv", index=False)
    frame.iloc[[0, 7, -1]] = np.nan
    Path("new.csv").write_text(frame.to_csv(index=False, header=has_header) + "\n")
    assert cli("solve", "--data=t.csv", "--lam=0.1", "--workdir=run").exit_code == 0
    predicted = cli("predict", "--model=run", "--data=new.csv", "--values=none").out.replace('"', "").split()
    assert predicted[1:] == jaxlin.load_model("run").predict(frame).astype(str).tolist()


def test_one_row_per_class_is_accepted():
    x = 3 * RNG.normal(size=(25, 32))
    names = [f"bird {index}" for index in range(25)]
    for y in (np.arange(25), 37 * np.arange(25), names):
        result = jaxlin.solve(x, y, loss="softmax")
        assert result.model.predict(x).tolist() == list(y)
        assert "by rule" in result.warnings[0]
    with pytest.raises(jaxlin.InputError, match=r"identifier.* --label"):
        load_table({"x": x[:, 0], "name": names})
    assert load_table({"x": x[:, 0], "name": names}, label="name").y.tolist() == names
