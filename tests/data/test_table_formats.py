"""A table loads identically from CSV, JSON Lines, Parquet and data frames."""

import csv
import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxlin
from jaxlin.data import text
from jaxlin.data.readers.selection import read_for_model
from jaxlin.options import ReadOptions

ROW_COUNT = 40
COLUMN_VALUES = {
    "real": lambda rng: rng.normal(size=30).round(4).tolist(),
    "integer": lambda rng: rng.integers(-50, 50, 8).tolist(),
    "digits": lambda rng: ["3", "10", "25"],
    "codes": lambda rng: ["007", "042", "486"],
    "long_codes": lambda rng: [2**60, 2**60 + 1, 5],
    "boolean": lambda rng: [True, False],
    "category": lambda rng: ["red", "dark, blue", 'a "b"', "né"],
    "date": lambda rng: [datetime.date(2024, 1, day) for day in (1, 2, 30)],
    "missing_markers": lambda rng: [1.5, 2.25, -3.0, "N/A"],
    "embedding": lambda rng: rng.normal(size=(30, 3)).round(3).tolist(),
}
LABEL_VALUES = [["cat", "dog"], [0, 1, 2], ["1", "2"], [True, False], ["042", "42"], [0.5, 1.5]]


def generate_columns(seed):
    rng = np.random.default_rng(seed)

    def sample_cells(values, missing_fraction):
        cells = [values[index % len(values)] for index in rng.permutation(ROW_COUNT)]
        return [None if rng.random() < missing_fraction else cell for cell in cells]

    columns = {}
    for kind in rng.choice(list(COLUMN_VALUES), rng.integers(1, 5), replace=False).tolist():
        columns[kind] = sample_cells(COLUMN_VALUES[kind](rng), 0 if kind == "long_codes" else rng.choice([0, 0.15]))
    return columns | {"label": sample_cells(LABEL_VALUES[seed % len(LABEL_VALUES)], rng.choice([0, 0.1]))}


def write_formats(columns):
    """Returns the table as files and frames. Typed formats hold a column of mixed types as text."""
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with open("data.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(records)
    with open("data.csv", newline="", encoding="utf-8") as file:
        Path("strings.jsonl").write_text("\n".join(map(json.dumps, csv.DictReader(file))))
    Path("data.jsonl").write_text("\n".join(json.dumps(record, default=str) for record in records))
    typed_columns = dict(columns)
    if "missing_markers" in typed_columns:
        typed_columns["missing_markers"] = [cell and str(cell) for cell in typed_columns["missing_markers"]]
    pl.DataFrame(typed_columns).write_parquet("data.parquet")
    frame = pd.DataFrame(columns)
    if "date" in frame:
        frame["date"] = pd.to_datetime(frame["date"])
    return ["data.csv", "strings.jsonl", "data.jsonl", "data.parquet", frame, pl.DataFrame(typed_columns)]


@pytest.mark.parametrize("seed", range(60))
def test_all_formats_give_equal_features_and_labels(seed, monkeypatch):
    monkeypatch.setattr(text.iter_blocks, "__defaults__", (300 if seed % 2 else 2**20, False))
    columns = generate_columns(seed)
    sources = write_formats(columns)
    expected, *others = datasets = [jaxlin.load_data(source) for source in sources]
    has_label = np.array([label is not None for label in columns["label"]])
    assert [column.name for column in expected.schema.columns] == list(columns)[:-1]
    assert len(expected.y) == has_label.sum()
    for data in others:
        np.testing.assert_array_equal(data.x, expected.x)
        assert data.y.tolist() == expected.y.tolist()
    for data in datasets:
        for path in sources[:4]:
            chunks = read_for_model(path, data.layout, np.unique(data.y), ReadOptions())
            np.testing.assert_array_equal(np.concatenate([chunk.x[chunk.label_mask] for chunk in chunks]), expected.x)


def test_model_trained_on_parquet_predicts_from_csv(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"member": rng.random(40) > 0.5, "spend": rng.normal(size=40).round(3)})
    table["label"] = np.where(2 * table.member + table.spend > 1, "stays", "leaves")
    table.to_parquet("data.parquet")
    table.to_csv("data.csv", index=False)
    assert cli("train", "--data=data.parquet", "--workdir=run").exit_code == 0
    assert cli("predict", "--model=run", "--data=data.csv", "--output=out.csv").exit_code == 0
    assert pd.read_csv("out.csv").prediction.tolist() == jaxlin.load_model("run").predict(table).tolist()


def test_json_keys_missing_from_first_record_keep_their_order():
    records = [{"age": 20 + row % 7, "height": row / 4, "animal": ("cat", "dog")[row % 2]} for row in range(20)]
    records[0] = {"height": 0}
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    schema = jaxlin.load_data("data.jsonl").schema
    assert (schema.get_feature_names(), schema.label) == (["age", "height"], "animal")


def test_spaces_around_quoted_cells_are_skipped():
    cities = ["Lyon, FR", 'Bari, "IT"', "Oslo, NO"]
    rows = [f'{row / 4}, "{cities[row % 3].replace('"', '""')}" ,  "{"ab"[row % 2]}"' for row in range(24)]
    Path("data.csv").write_text("\n".join(["size, city, kind", *rows]))
    data = jaxlin.load_data("data.csv")
    assert (data.schema.columns[1].categories, data.y.tolist()) == (tuple(sorted(cities)), ["a", "b"] * 12)
