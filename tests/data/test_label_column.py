"""Label column detection, and exclusion of the features that duplicate the label."""

import numpy as np
import pandas as pd
import pytest

import jaxlin

RNG = np.random.default_rng(0)
LABELS = np.arange(30) % 3
SIZES = RNG.normal(size=30).round(3)
NAMES = np.array(["refund", "status", "other"])[LABELS]
COLORS = RNG.choice(["red", "blue"], 30)


def load_table(columns, **options):
    pd.DataFrame(columns).to_csv("data.csv", index=False)
    return jaxlin.load_data("data.csv", **options)


def get_feature_columns(schema):
    return [column.name for column in schema.columns]


@pytest.mark.parametrize("name", ["label", "Labels", "TARGET", "class"])
def test_named_label_column_overrides_last_column(name):
    data = load_table({name: LABELS, "size": SIZES, "colour": COLORS})
    assert (data.y.tolist(), get_feature_columns(data.schema)) == (LABELS.tolist(), ["size", "colour"])


def test_two_label_columns_are_rejected_unless_equivalent():
    with pytest.raises(jaxlin.InputError, match=r"'label', 'class' could be the label.*--label"):
        load_table({"class": COLORS, "size": SIZES, "label": LABELS})
    data = load_table({"class": NAMES, "size": SIZES, "label": LABELS})
    assert (data.schema.label, get_feature_columns(data.schema)) == ("label", ["size"])


@pytest.mark.parametrize(
    "recoded_labels",
    [
        NAMES,
        10.5 - LABELS,
        np.where(np.arange(30) == 4, np.char.upper(NAMES), NAMES),
        np.where(np.arange(30) % 7 == 0, None, NAMES),
        np.where(LABELS == 0, None, NAMES),
    ],
    ids=["names", "numbers", "letter_case", "missing_cells", "empty_class"],
)
def test_recoded_label_is_dropped_unless_in_keep_columns(recoded_labels):
    columns = {"size": SIZES, "label": LABELS, "intent": recoded_labels}
    data = load_table(columns)
    assert get_feature_columns(data.schema) == ["size"]
    assert data.omissions == ["left out 'intent': it only recodes the label (see --keep_columns)"]
    assert get_feature_columns(load_table(columns, keep_columns="intent").schema) == ["size", "intent"]
    frame = pd.DataFrame(columns).drop(columns="label")
    assert get_feature_columns(jaxlin.train(frame, LABELS, steps=1).model.layout.schema) == ["size"]


def test_finer_and_coarser_columns_remain_features():
    data = load_table({"finer": np.char.add(NAMES, COLORS), "coarser": LABELS > 0, "label": LABELS})
    assert get_feature_columns(data.schema) == ["finer", "coarser"]


def test_table_with_only_recoded_label_suggests_keep_columns():
    with pytest.raises(jaxlin.InputError, match=r"no column to learn from.*--keep_columns"):
        load_table({"intent": NAMES, "label": LABELS})


@pytest.mark.parametrize("source", ["column", "keyword", "file"])
def test_group_identifiers_are_compared_as_categories(source):
    patients = np.arange(30) // 3
    groups = [("pat-{}", "PAT-{}", " Pat-{} ")[row % 3].format(patient) for row, patient in enumerate(patients)]
    np.save("groups.npy", groups)
    columns = {"size": SIZES, "label": LABELS}
    data, options = {
        "column": lambda: (load_table(columns | {"patient": groups}, groups="patient"), {}),
        "keyword": lambda: (load_table(columns), {"groups": groups}),
        "file": lambda: (load_table(columns, groups="groups.npy"), {}),
    }[source]()
    validation_mask = jaxlin.train(data, steps=1, validation=0.3, **options).held_out
    assert validation_mask.any()
    assert set(patients[validation_mask]).isdisjoint(patients[~validation_mask])


def test_group_identifiers_resembling_lists_remain_text():
    groups = [f"[{row % 5}, 1]" for row in range(40)]
    pd.DataFrame({"site": groups, "x": np.sin(np.arange(40)), "label": [0, 1] * 20}).to_csv("t.csv", index=False)
    assert jaxlin.load_data("t.csv", groups="site").groups.tolist() == groups
