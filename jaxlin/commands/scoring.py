"""Flags and data loading that `predict` and `evaluate` share."""

from collections.abc import Iterator

from jaxlin.commands import report
from jaxlin.commands.flags import DATA_HELP, Flags
from jaxlin.data.dataset import Dataset
from jaxlin.data.readers.selection import read_for_model
from jaxlin.model.classifier import Model
from jaxlin.options import ReadOptions


def define_flags(flags: Flags) -> None:
    flags.add_flag("model", None, str, "A model.npz, or its run directory.")
    flags.add_flag("data", "digits", str, DATA_HELP)
    flags.add_flag(
        "split",
        None,
        ("test", "validation", "train"),
        "The split to use. By default the only one, or else test, or else validation.",
    )
    flags.add_options(
        ReadOptions,
        ("label", "labels", "ignore_columns", "header", "separator", "quotes", "decimal", "encoding", "memory_gb"),
    )


def iter_data_chunks(flags: Flags, model: Model, needs_labels: bool) -> Iterator[Dataset]:
    """Yields --data in chunks, encoded like the model's training data. Reports the progress, and each note once."""
    options = flags.create_options(ReadOptions)
    logged_notes: set[str] = set()
    row_count = 0
    chunks = read_for_model(flags.data, model.layout, model.classes, options, flags.split, needs_labels=needs_labels)
    for chunk in chunks:
        yield chunk
        row_count += chunk.rows
        report.set_progress(f"{row_count:,} rows scored")
        report.log_messages("data", (note for note in chunk.notes if note not in logged_notes))
        logged_notes.update(chunk.notes)
