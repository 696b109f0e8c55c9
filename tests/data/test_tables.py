import csv
import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import jaxlin
from jaxlin.data.tables import delimited

HEADER = ["size", "colour", "mass", "fruit"]
ROWS = [
    [f"{i * 7 % 11}.25", ["red", "blue"][i % 2], f"{1000 + 37 * i % 500}", ["pêche", "plum", "fig"][i % 3]]
    for i in range(24)
]
FEATURES = np.array([[float(size), color == "blue", color == "red", float(mass)] for size, color, mass, _ in ROWS])
LABELS = [row[-1] for row in ROWS]


def format_table(rows=ROWS, header=HEADER, separator=",", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n", **dialect).writerows(
        ([header] if header else []) + rows
    )
    return buffer.getvalue()


def load_table(content, name="table.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jaxlin.load_data(name, **options)


def replace_cell(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return rows


def map_column(column, transform):
    return [[transform(cell) if index == column else cell for index, cell in enumerate(row)] for row in ROWS]


TABLE_VARIANTS = {
    "clean": format_table(),
    "no header": format_table(header=None),
    "quoted": format_table(quoting=csv.QUOTE_ALL),
    "tabs": format_table(separator="\t"),
    "pipes": format_table(separator="|"),
    "aligned": "".join("".join(cell.rjust(9) for cell in row) + " \n" for row in [HEADER, *ROWS]),
    "spaces after commas": format_table().replace(",", ", "),
    "decimal commas": format_table(separator=";").replace(".", ","),
    "quoted decimal commas": format_table(map_column(0, lambda cell: cell.replace(".", ","))),
    "thousands": format_table(map_column(2, lambda cell: f"{int(cell):,}")),
    "european thousands": format_table(map_column(2, lambda cell: f"{int(cell):_}"), separator=";")
    .replace(".", ",")
    .replace("_", "."),
    "currency": format_table(map_column(0, lambda cell: f"${cell}")),
    "units": format_table(map_column(2, lambda cell: f"{cell} kg")),
    "bom": format_table().encode("utf-8-sig"),
    "windows": format_table().replace("\n", "\r\n"),
    "old mac": format_table().replace("\n", "\r"),
    "title": "Fruit, as weighed\n\n" + format_table(),
    "padded title": "Fruit survey,,,\n,,,\n" + format_table(),
    "unnamed label": format_table(header=HEADER[:-1]),
    "sep line": "sep=;\n" + format_table(separator=";"),
    "comments": "# made by hand\n" + format_table() + "# end\n",
    "blank rows": format_table().replace("plum\n", "plum\n\n,,,\n  \n"),
    "trailing separator": format_table().replace("\n", ",\n"),
    "total": format_table() + "Total,,29000,\n",
    "letter case": format_table(replace_cell(1, 1, " BLUE")).replace("plum", "Plum", 1),
    "row numbers": format_table([[index, *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
    "shuffled row numbers": format_table([[index * 7 % 24, *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
    "two files joined": format_table(ROWS[:20]) + format_table(ROWS[20:]),
    "a count": format_table([[index + 5, *row] for index, row in enumerate(ROWS)], ["n", *HEADER]),
    "title and no header": "Fruit survey,,,\n" + format_table(header=None),
    "separator after the header": format_table(header=[*HEADER, ""]),
    "separator after each row": format_table([[*row, ""] for row in ROWS]),
    "doubled tab": format_table(separator="\t").replace("\tfig", "\t\tfig", 1),
    "a title with commas": "Fruit, as weighed\n" + format_table(separator=";").replace(".", ","),
    "row names from R": format_table([[index + 1, *row] for index, row in enumerate(ROWS)], separator=" "),
    "text ids": format_table([[f"s{index}x", *row] for index, row in enumerate(ROWS)], ["sample", *HEADER]),
    "numeric ids": format_table([[index * 977 % 1009, *row] for index, row in enumerate(ROWS)], ["fruit_id", *HEADER]),
    "rows with no label": format_table(
        [*ROWS, ["1", "green", "2", ""], ["1", "red", "2", "?"], ["1", "red", "2", "NA"]]
    ),
}


@pytest.mark.parametrize("chunk_size", [2**20, 50], ids=["single chunk", "multiple chunks"])
@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_match_clean_table(variant, chunk_size, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_SIZE", chunk_size)
    data = load_table(TABLE_VARIANTS[variant])
    np.testing.assert_array_equal(data.x, FEATURES)
    assert data.y.tolist() == LABELS


@settings(max_examples=100)
@given(
    st.integers(0, 999),
    st.integers(1, 5),
    st.sampled_from(",;\t| "),
    st.booleans(),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(
        [["a", "b"], [1, 2], ["x, y", 'say "z"'], ["007", "7a"], ["NA", "EU", "None"], ["+1", "-1"], ["a", "A"]]
    ),
    st.booleans(),
)
def test_csv_module_output_round_trips(seed, width, separator, has_header, line_terminator, classes, is_gzipped):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(14, width)) * 10.0 ** rng.integers(-6, 6)
    y = [classes[i % len(classes)] for i in range(14)]
    names = [*(f"f{index}" for index in range(width)), "y"] if has_header else None
    content = format_table([[*row, label] for row, label in zip(x.tolist(), y, strict=True)], names, separator).replace(
        "\n", line_terminator
    )
    with tempfile.TemporaryDirectory() as directory:
        data = (
            load_table(gzip.compress(content.encode()), f"{directory}/t.CSV.GZ")
            if is_gzipped
            else load_table(content, f"{directory}/t.txt")
        )
    np.testing.assert_array_equal(data.x, x)
    assert data.y.tolist() == y


@settings(max_examples=200)
@given(st.text('01.,;"\n\t a?-e', max_size=60))
def test_arbitrary_text_loads_or_raises_input_error(content):
    with tempfile.TemporaryDirectory() as directory:
        try:
            data = load_table(content, f"{directory}/t.csv")
        except jaxlin.InputError:
            return
    assert len(data.x) == len(data.y) >= 2


@pytest.mark.parametrize("names", [[0, 1, 2], [400, 410.5, 420]])
@pytest.mark.parametrize("classes", [["a", "b"], [0, 1]])
def test_numeric_header_is_detected(names, classes):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=names).assign(label=classes * 10)
    np.testing.assert_array_equal(load_table(frame.to_csv(index=False)).x, frame[names])


def test_categorical_table_loads_with_and_without_header():
    rows = [[["red", "blue"][i % 2], ["big", "small"][i % 3 == 0], "yn"[i % 4 == 0]] for i in range(12)]
    for header in (["colour", "size", "ripe"], None):
        assert len(load_table(format_table(rows, header)).x) == 12


def test_missing_values_are_mean_imputed_and_reported():
    data = load_table(format_table([["?", "NA", *ROWS[0][2:]], *ROWS[1:]]))
    assert data.notes == (
        "the label is 'fruit', with 3 classes: 'fig', 'plum', 'pêche'",
        "one-hot encoded 'colour'",
        "missing cells take the training mean in 'size'",
    )
    model = jaxlin.train(data, held_out=np.arange(24) >= 18, steps=5).model
    assert data.schema.get_feature_names()[1:4] == ["colour=NA", "colour=blue", "colour=red"]
    np.testing.assert_allclose(model.scaling.fill[:4], [FEATURES[1:18, 0].mean(), 0, 0, 0])


def test_large_cell_in_first_row_drops_no_rows():
    assert load_table(format_table(replace_cell(0, 1, "red " * 50_000))).y.tolist() == LABELS


def test_columns_are_selected_by_name_or_index():
    data = load_table(format_table(), label="COLOUR", ignore_columns=[0, "fruit"])
    assert (data.schema.label, data.schema.get_feature_names()) == ("colour", ["mass"])
    assert load_table(format_table(), groups="colour").groups.tolist() == [row[1] for row in ROWS]
    feature_names = load_table(
        format_table(replace_cell(0, 0, "5more")), keep_columns="size"
    ).schema.get_feature_names()
    assert "size=5more" in feature_names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_table(replace_cell(4, 2, "heavy")), r"row 5 \(line 6\), column 'mass': 'heavy' is not a number"),
        (
            "\n" + format_table(replace_cell(0, 0, "x"), None),
            r"row 1 \(line 2\), column 'column 0': 'x' is not a number",
        ),
        (format_table(replace_cell(4, 0, "-inf")), r"row 5 .* 'size'.* infinite"),
        (
            format_table(map_column(2, lambda cell: f"{cell} {'g' if cell == '1037' else 'kg'}")),
            "'1037 g' is not a number",
        ),
        (format_table()[:-12], "line 25 has 2 cells where the table has 4"),
        (format_table(map_column(3, lambda _: "fig")), "only one class"),
        (format_table([[row[1], f"{index}.5"] for index, row in enumerate(ROWS)], None), "continuous"),
        (format_table([[f"{int(row[2]):,}", row[3]] for row in ROWS], HEADER[2:]), "--decimal"),
        (format_table().replace(",plum", ',"plum', 1), "row 2 .* swallows the rows after it.* --quotes=no"),
        (format_table().replace(",plum", ',"plum', 2), "row 2 .* swallows"),
        (format_table([]), "no rows of data"),
        ("", "empty"),
        ("\n \n", "empty"),
        (gzip.compress(format_table().encode()), "not UTF-8 text"),
        (format_table().encode("cp1252"), "--encoding"),
        (format_table().encode("utf-16"), "--encoding"),
        (format_table().encode("utf-16-le"), "--encoding"),
        (format_table(replace_cell(1, 0, "€7.25")).replace("0.25", "$0.25"), "mixes '\\$', '€'"),
        (format_table([[f"w{index}", f"v{index}"] for index in range(9)], None), "--header"),
        ("0,1,2\n" + "3,1,0\n4,0,1\n" * 5, "--header"),
        (
            format_table([[row[1], row[0], *row[2:]][: 3 + bool(index)] for index, row in enumerate(ROWS)], None),
            "line 1 has 3",
        ),
        ("a;b|c\nd;e|f\na;b|f\n", "--separator"),
        (format_table([["[0.1 ... 0.9]", label] for label in LABELS], ["e", "y"]), "shortened"),
        (format_table([["[1, 2]" if label == "fig" else "[1]", label] for label in LABELS], ["e", "y"]), "wrong width"),
        (format_table(replace_cell(4, 3, "x" * 1001)), "limit of 1,000 characters"),
    ],
    ids=lambda value: "" if len(value) > 70 else None,
)
def test_malformed_table_error_states_cause(content, message):
    with pytest.raises(jaxlin.InputError, match=message):
        load_table(content)


def test_truncated_gzip_is_rejected():
    with pytest.raises(jaxlin.InputError, match="cut or damaged"):
        load_table(gzip.compress(format_table().encode())[:-20], "table.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_non_utf8_file_with_glob_characters_in_name_is_read(encoding):
    content = format_table(map_column(3, {"pêche": "персик", "plum": "слива", "fig": "инжир"}.get)).encode(encoding)
    assert load_table(content, "w[1].csv", encoding=encoding).y[0] == "персик"


@pytest.mark.parametrize(
    "content",
    [
        format_table([row[::-1] for row in ROWS], [name.upper() for name in HEADER[::-1]]),
        format_table([[*row, "extra"] for row in ROWS], [*HEADER, "remark"], ";").replace(".", ","),
        format_table(header=None),
    ],
    ids=["reordered", "extra column", "no header"],
)
def test_test_data_uses_training_schema(content):
    Path("test.csv").write_text(content, encoding="utf-8")
    test = load_table(format_table(), test_data="test.csv").test
    np.testing.assert_array_equal(test.x, FEATURES)
    assert test.y.tolist() == LABELS


@pytest.mark.parametrize(
    "list_type", [pa.list_(pa.float16()), pa.list_(pa.float16(), 3), pa.large_list(pa.float32())], ids=str
)
def test_parquet_embedding_column_keeps_dtype(list_type):
    x = np.random.default_rng(0).normal(size=(24, 3)).astype(list_type.value_type.to_pandas_dtype())
    parquet.write_table(
        pa.table({"id": range(24), "label": LABELS, "embedding": pa.array(list(x), list_type)}), "e.parquet"
    )
    data = jaxlin.load_data("e.parquet")
    assert (data.x.dtype, data.y.tolist()) == (x.dtype, LABELS)
    np.testing.assert_array_equal(data.x, x)


def test_pandas_parquet_with_index_categories_and_missing_values_is_read():
    frame = pd.read_csv(io.StringIO(format_table(replace_cell(3, 3, "")))).astype({"colour": "category"})
    frame.set_axis(np.arange(24) ** 2).to_parquet("t.parquet")
    data = jaxlin.load_data("t.parquet")
    np.testing.assert_array_equal(data.x, np.delete(FEATURES, 3, 0))
    Path("cut.parquet").write_bytes(Path("t.parquet").read_bytes()[:-9])
    with pytest.raises(jaxlin.InputError, match="cut or damaged"):
        jaxlin.load_data("cut.parquet")
