"""The `jaxlin predict` command."""

from __future__ import annotations

import contextlib
import csv
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxlin.commands import report, scoring
from jaxlin.commands.flags import Flags
from jaxlin.data.labels import to_json_values
from jaxlin.errors import InputError
from jaxlin.files import atomic, escape_csv_cell
from jaxlin.model.classifier import Model, log_softmax
from jaxlin.model.file import load_model

if TYPE_CHECKING:
    import pyarrow as pa

OUTPUT_COLUMN_PATTERN = re.compile("file$|score_|probability_")
# Limits on how much of an existing output file's header is inspected.
MAX_HEADER_LENGTH = 100_000
MAX_HEADER_COLUMNS = 1000


def define_flags(flags: Flags) -> None:
    scoring.define_flags(flags)
    flags.add_flag("output", None, str, "The CSV file to write; by default, standard output.")
    flags.add_flag(
        "overwrite", False, bool, "Replace earlier predictions in --output, even if columns were added to them."
    )
    flags.add_flag(
        "values",
        "auto",
        ("auto", "scores", "probabilities", "none"),
        "The per-class columns after each prediction. auto is probabilities for softmax and scores for hinge.",
    )


def _check_output_path(flags: Flags) -> None:
    """Raises an InputError unless --output is a new file or contains earlier predictions."""
    output_path = Path(flags.output)
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise InputError(f"--output must name a file in a directory that exists, not {output_path}")
    if not output_path.is_file():
        return
    data_path = Path(flags.data)
    is_in_data_directory = data_path.is_dir() and output_path.resolve().is_relative_to(data_path.resolve())
    is_input_file = any(map(output_path.samefile, flags.list_input_files()))
    if is_input_file or (is_in_data_directory and output_path.suffix.lower() != ".csv"):
        raise InputError(f"--output would replace the input {output_path}")
    with output_path.open(encoding="utf-8", errors="replace") as file:
        lines = io.StringIO(file.read(MAX_HEADER_LENGTH) or "prediction")
    first_name, *other_names = next(csv.reader(lines))[:MAX_HEADER_COLUMNS] or [""]
    is_output_column = [bool(OUTPUT_COLUMN_PATTERN.match(name)) for name in other_names]
    # The first two column names identify a file that jaxlin wrote. Any unrecognized later column was added by the user.
    if first_name != "prediction" or (is_output_column and not is_output_column[0]):
        raise InputError(f"{output_path} exists and holds no predictions, so it is not replaced, even with --overwrite")
    if not (all(is_output_column) or flags.overwrite):
        raise InputError(f"{output_path} holds predictions with other columns added; give --overwrite to replace it")


def _iter_prediction_tables(flags: Flags, model: Model, value_kind: str) -> Iterator[pa.Table]:
    import pyarrow as pa

    labels = to_json_values(model.classes)
    escaped_labels = [escape_csv_cell(label) for label in labels]
    label_cells = pa.array(labels if model.classes.dtype.kind in "iu" else escaped_labels)
    prefix = "probability" if value_kind == "probabilities" else "score"
    for chunk in scoring.iter_data_chunks(flags, model, needs_labels=False):
        for rows, scores in model.iter_score_blocks(chunk):
            columns = {"prediction": label_cells.take(scores.argmax(1))}
            if chunk.files:
                columns["file"] = [escape_csv_cell(name) for name in chunk.files[rows]]
            if value_kind != "none":
                values = np.exp(log_softmax(scores)) if value_kind == "probabilities" else scores
                names = (f"{prefix}_{label}" for label in labels)
                columns |= zip(names, np.ascontiguousarray(values.T, np.float32), strict=True)
            yield pa.table(columns)


def _quote_column_name(name: str) -> str:
    return name if re.fullmatch(r"[\w .+-]*", name) else '"{}"'.format(name.replace('"', '""'))


def _encode_csv(table: pa.Table, has_header: bool) -> bytes:
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    sink = pa.BufferOutputStream()
    arrow_csv.write_csv(table, sink, arrow_csv.WriteOptions(include_header=False, batch_size=8192))
    header = ",".join(map(_quote_column_name, table.column_names)).encode() + b"\n" if has_header else b""
    return header + sink.getvalue().to_pybytes()


def run_command(flags: Flags) -> None:
    model = load_model(flags.get_required("model"))
    value_kind = flags.get_required("values")
    if value_kind == "auto":
        value_kind = "probabilities" if model.has_probabilities else "scores"
    if value_kind == "probabilities":
        model.require_probabilities()
    if flags.output:
        _check_output_path(flags)
    row_count = 0
    with atomic(flags.output) if flags.output else contextlib.nullcontext(sys.stdout.buffer) as file:
        for table in _iter_prediction_tables(flags, model, value_kind):
            file.write(_encode_csv(table, has_header=row_count == 0))
            row_count += len(table)
    if flags.output:
        report.log_messages("predict", [f"wrote {row_count:,} rows to {flags.output}"])
