"""Split detection in every source type: held-out rows are never training rows, and split names are never data."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import jaxlin
from jaxlin import experiment
from jaxlin.data.split_names import parse_split

ROW_COUNTS = {"train": 24, "validation": 12, "test": 8}
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "tsv.gz": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path, index=False),
}


def create_table(row_count):
    heights = np.random.default_rng(row_count).normal(size=row_count).round(3)
    return pd.DataFrame({"height": heights, "animal": np.resize(["cat", "dog"], row_count)})


def write_table(path, table):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.partition(".")[2]](table, path)


def encode_image(value):
    Image.new("RGB", (4, 4), (value, 0, 0)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_examples(pattern, row_count, suffix="png"):
    """`pattern` is a path with the fields `label` and `index`."""
    for index in range(row_count):
        label = ("cat", "dog")[index % 2]
        path = Path(pattern.format(label=label, index=index) + f".{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_image(index) if suffix == "png" else f"a {label}\n\nnumber {index}".encode())


def count_rows(data):
    return tuple(rows and len(rows.y) for rows in (data, data.validation, data.test))


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("train", "train training Train2017 reviews_train train-00000-of-00002 trainset myTrainData"),
        ("validation", "validation valid VAL dev val2017 x.dev"),
        ("test", "test testing eval evaluation PublicTest seg_test testset"),
        (None, "contest latest strain interval developer trainee devé"),
    ],
)
def test_split_keywords_match_delimited_words(expected, names):
    assert {parse_split(name) for name in names.split()} == {expected}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "pattern", ["{}", "pets_{}", "{}/0000", "en/{}-00000-of-00001", "split={}/part0"], ids=lambda pattern: pattern
)
def test_table_shards_are_assigned_to_splits(pattern, suffix):
    for name, row_count in zip(("Training", "dev", "eval"), ROW_COUNTS.values(), strict=True):
        write_table(f"data/{pattern.format(name)}.{suffix}", create_table(row_count))
    data = jaxlin.load_data("data")
    assert count_rows(data) == (24, 12, 8)
    np.testing.assert_array_equal(data.x[:, 0], create_table(24).height)
    assert data.x.shape[1] == 1


def test_files_outside_splits_are_reported_and_skipped():
    for name in ("train.csv", "train.parquet", "sample_submission.csv", "unsupervised.csv"):
        write_table(f"data/{name}", create_table(24))
    write_table("data/test.csv", create_table(8).drop(columns="animal"))
    data = jaxlin.load_data("data")
    assert count_rows(data) == (24, None, None)
    omissions = " ".join(data.omissions)
    assert all(name in omissions for name in ("train.csv", "sample_submission.csv", "unsupervised.csv", "test split"))


def test_readme_files_and_compressed_copies_add_no_rows():
    write_table("data/pets.tsv.gz", create_table(24))
    create_table(24).to_csv("data/pets.tsv", sep="\t", index=False)
    for name in ("README.txt", "LICENSE.txt", "CREDITS.txt"):
        Path("data", name).write_text("About these pets.")
    assert count_rows(jaxlin.load_data("data")) == (24, None, None)


@pytest.mark.parametrize(
    ("names", "message"), [(["train_test.csv", "more.csv"], "several splits"), (["dev.csv", "test.csv"], "no train")]
)
def test_ambiguous_directory_is_rejected(names, message):
    for name in names:
        write_table(f"data/{name}", create_table(24))
    with pytest.raises(jaxlin.InputError, match=message):
        jaxlin.load_data("data")


def test_array_files_are_paired_with_label_files():
    Path("data").mkdir()
    for split, row_count in ROW_COUNTS.items():
        np.save(f"data/x_{split}.npy", np.ones((row_count, 2)))
        np.save(f"data/y_{split}.npy", np.arange(row_count) % 2)
    assert count_rows(jaxlin.load_data("data")) == (24, 12, 8)


@pytest.mark.parametrize("suffix", ["png", "txt"])
@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        "SPLIT/{label}/{index}",
        "seg_SPLIT/{label}/{index}",
        "{label}/SPLIT/{index}",
        "all/SPLIT/{label}/{index}",
        "{label}/SPLIT_{index}",
    ],
)
def test_example_directories_are_assigned_to_splits(pattern, is_archive, suffix):
    for name, row_count in zip(("Training", "val", "Testing"), ROW_COUNTS.values(), strict=True):
        write_examples("test_data/" + pattern.replace("SPLIT", name), row_count, suffix)
    data = jaxlin.load_data(shutil.make_archive("data", "zip", base_dir="test_data") if is_archive else "test_data")
    assert count_rows(data) == (24, 12, 8)
    assert set(data.y) == set(data.test.y) == {"cat", "dog"}


def test_class_names_containing_split_keyword_remain_classes():
    classes = ["bullet_train", "bus", "test_tube", "train"]
    for label in classes:
        write_examples(f"flat/{label}/{{index}}", 2)
        write_examples(f"nested/train/{label}/{{index}}", 2)
    assert sorted(set(jaxlin.load_data("flat").y)) == sorted(set(jaxlin.load_data("nested").y)) == classes


def test_images_may_have_captions_in_any_encoding():
    write_examples("data/{label}/{index}", 4)
    for path in list(Path("data").rglob("*.png")):
        path.with_suffix(".txt").write_text("légende", encoding="cp1252")
    assert jaxlin.load_data("data").x.shape == (4, 48)


def test_unlabeled_directories_are_not_classes():
    write_examples("beside/{label}/{index}", 6)
    write_examples("beside/test/{index}", 3)
    data = jaxlin.load_data("beside")
    assert (set(data.y), data.omissions) == ({"cat", "dog"}, ["left out the test split: it has no labels"])
    write_examples("alone/train/{index}", 3)
    write_examples("alone/test/{index}", 3)
    with pytest.raises(jaxlin.InputError, match="named for its class"):
        jaxlin.load_data("alone")


@pytest.mark.parametrize("pattern", ["{array}_{split}", "{split}.{array}", "{array}{split}"])
def test_array_names_are_assigned_to_splits(pattern):
    row_counts = dict(zip(("training", "dev", "eval"), ROW_COUNTS.values(), strict=True))
    arrays = {}
    for split, row_count in row_counts.items():
        arrays[pattern.format(array="x", split=split)] = np.ones((row_count, 2))
        arrays[pattern.format(array="y", split=split)] = np.arange(row_count) % 2
    np.savez("data.npz", **arrays)
    assert count_rows(jaxlin.load_data("data.npz")) == (24, 12, 8)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("column", "values"), [("split", ["train", "val", "test"]), ("Usage", ["Training", "Dev", "PublicTest"])]
)
def test_split_column_assigns_rows_to_splits(column, values, suffix):
    splits = np.random.default_rng(0).permutation(np.repeat(values, list(ROW_COUNTS.values())))
    table = create_table(44).assign(**{column: splits})
    write_table(f"data.{suffix}", table)
    for data in (jaxlin.load_data(f"data.{suffix}"), jaxlin.load_data(table)):
        assert count_rows(data) == (24, 12, 8)
        np.testing.assert_array_equal(data.x, table[splits == values[0]][["height"]])
        assert data.test.y.tolist() == table.animal[splits == values[2]].tolist()
    with pytest.raises(jaxlin.InputError, match="several splits"):
        jaxlin.solve(table.drop(columns="animal"), table.animal)


def test_rows_with_unknown_split_value_are_dropped():
    data = jaxlin.load_data(create_table(24).assign(part=["extra", "train", "\uff54rain", "test"] * 6))
    assert (count_rows(data), data.x.shape[1]) == ((12, None, 6), 1)
    assert data.omissions == ["left out 'extra': not in the train, validation or test split"]


@pytest.mark.parametrize("values", [["train", "bus", "car"], ["blood test", "urine test", "eye test"]])
def test_categories_containing_split_keyword_remain_features(values):
    data = jaxlin.load_data(create_table(24).assign(kind=values * 8), label="animal")
    assert data.x.shape == (24, 4)


def write_hub_directory(label_by_split):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    Path("data").mkdir()
    for split, labels in label_by_split.items():
        images = [{"bytes": encode_image(200 * (index % 2)), "path": None} for index in range(ROW_COUNTS[split])]
        table = pa.table({"image": images, "label": np.resize(labels, len(images))}, metadata=metadata)
        parquet.write_table(table, f"data/{split}-00000-of-00001.parquet")


def test_hidden_test_labels_are_treated_as_missing_except_by_predict(cli):
    write_hub_directory({"train": [0, 1], "validation": [0, 1], "test": [-1]})
    summary = cli("train", "--data=data", "--steps=20", "--workdir=run").summary
    assert (summary["rows"], summary["test_metrics"]["rows"], summary["test_accuracy"]) == (24, 12, 1)
    assert json.loads(cli("evaluate", "--model=run", "--data=data", "--json").out)["rows"] == 12
    assert cli("evaluate", "--model=run", "--data=data", "--split=test").exit_code == 2
    predictions = cli("predict", "--model=run", "--data=data", "--values=none").out.replace('"', "").split()
    assert predictions == ["prediction", *["cat", "dog"] * 4]
    inputs = experiment.read_inputs("data")
    assert {split: len(raw_split.labels) for split, raw_split in inputs.items()} == {"train": 24, "test": 12}
    assert inputs["train"].inputs[1]()[0, 0].tolist() == [200, 0, 0]


@pytest.mark.parametrize("source", ["shards", "images", "data.npz", "column.csv"])
@pytest.mark.parametrize("missing_split", ["validation", "test"])
def test_evaluate_scores_requested_split_or_fails(cli, source, missing_split):
    row_counts = {split: row_count for split, row_count in ROW_COUNTS.items() if split != missing_split}
    arrays = {}
    for split, row_count in row_counts.items():
        write_table(f"shards/{split}.csv", table := create_table(row_count))
        write_examples(f"images/{split}/{{label}}/{{index}}", row_count)
        arrays |= {f"x_{split}": table[["height"]], f"y_{split}": table.animal.to_numpy(str)}
    np.savez("data.npz", **arrays)
    write_table("column.csv", pd.concat(create_table(count).assign(split=split) for split, count in row_counts.items()))
    assert cli("train", f"--data={source}", "--steps=5", "--workdir=run").summary["rows"] == 24

    def run_evaluate(*flags):
        return cli("evaluate", "--model=run", f"--data={source}", "--json", *flags)

    assert {split: json.loads(run_evaluate(f"--split={split}").out)["rows"] for split in row_counts} == row_counts
    assert json.loads(run_evaluate().out)["rows"] == min(row_counts.values())
    outcome = run_evaluate(f"--split={missing_split}")
    assert (outcome.exit_code, f"no {missing_split} split" in outcome.err) == (2, True)


def test_held_out_options_never_select_training_rows():
    write_table("data/train.csv", create_table(24))
    write_table("data/test.csv", create_table(8))
    with pytest.raises(jaxlin.InputError, match="none is the labelled held-out split"):
        jaxlin.load_data("data/train.csv", validation_data="data")
    assert count_rows(jaxlin.load_data("data/train.csv", test_data="data")) == (24, None, 8)


def test_validation_split_is_not_promoted_when_test_data_is_given():
    write_table("data/train.csv", create_table(24))
    write_table("data/dev.csv", create_table(12))
    write_table("new.csv", create_table(8))
    assert count_rows(jaxlin.load_data("data")) == (24, None, 12)
    assert count_rows(jaxlin.load_data("data", test_data="new.csv")) == (24, 12, 8)
