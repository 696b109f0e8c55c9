"""Reads and writes the JSON and CSV files of a run directory."""

import csv
import io
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.errors import InputError, wrap_read_errors
from jaxlin.runs import manifest
from jaxlin.tuning.result import History, Trial

FORMAT_VERSION = 1
# The columns of trials.csv, and keys of summary.json. Each names a field of `Trial`.
TRIAL_COLUMNS = (
    "eta",
    "lam",
    "status",
    "objective",
    "gap",
    "passes",
    "train_accuracy",
    "validation_accuracy",
    "validation_balanced_accuracy",
    "validation_log_loss",
    "validation_loss",
    "validation_spread",
)


def serialize_trial(trial: Trial) -> dict[str, str | float | None]:
    return {name: getattr(trial, name) for name in TRIAL_COLUMNS}


def write_json(path: Path, content: JsonObject) -> None:
    with manifest.open_tracked(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> JsonObject:
    with wrap_read_errors(path, "a run's record"):
        content = json.loads(path.read_bytes())
        if content.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer jaxlin; upgrade to read it")
        return content


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(itertools.chain([header], rows))
    with manifest.open_tracked(path) as file:
        file.write(text.getvalue().encode())


def write_trials(directory: Path, trials: Iterable[Trial]) -> None:
    rows = ((*serialize_trial(trial).values(), index) for index, trial in enumerate(trials))
    write_csv(directory / "trials.csv", (*TRIAL_COLUMNS, "trial"), rows)


def write_histories(directory: Path, histories: list[History]) -> None:
    rows = (
        (trial_index, step, f"{value:.9g}")
        for trial_index, (steps, objectives) in enumerate(histories)
        for step, value in zip(steps.astype(int).tolist(), objectives.tolist(), strict=True)
    )
    write_csv(directory / "history.csv", ("trial", "step", "objective"), rows)


def read_trials(directory: Path) -> list[Trial]:
    def parse_cell(name: str, text: str) -> Any:
        if name == "status":
            return text
        return float(text) if text else None

    with wrap_read_errors(path := directory / "trials.csv", "a run's trials"), path.open(newline="") as file:
        rows = csv.DictReader(file)
        return [Trial(**{name: parse_cell(name, row.get(name, "")) for name in TRIAL_COLUMNS}) for row in rows]


def read_histories(directory: Path) -> list[History]:
    with wrap_read_errors(path := directory / "history.csv", "a run's history"):
        table = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)
        trial_count = int(table[-1, 0]) + 1
        return [History(*table[table[:, 0] == trial_index, 1:].T) for trial_index in range(trial_count)]
