"""The commands' console output: results on stdout, notes and warnings on stderr."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jaxlin.array_types import JsonObject
from jaxlin.commands import watchdog
from jaxlin.tuning.result import Trial

MAX_TRIAL_ROWS = 8
MAX_CLASS_ROWS = 50
MAX_TERM_CLASSES = 100
TERMS_PER_CLASS = 5
FLOAT_FORMATS = {"eta": "g", "lam": "g", "passes": ".0f", "gap": ".1e", "objective": ".6g"}


def _escape_unprintable(text: str) -> str:
    """Prevents a terminal from interpreting control characters in a user's labels."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def log_messages(prefix: str, messages: Iterable[str]) -> None:
    for message in messages:
        print(f"{prefix}: {_escape_unprintable(message)}", file=sys.stderr)


def set_progress(text: str) -> None:
    watchdog.status.progress = _escape_unprintable(text)


def _format_cell(name: str, value: object) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float) or name == "class":
        return _escape_unprintable(str(value))
    return format(value, FLOAT_FORMATS.get(name, ".4f"))


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns right-aligned columns. A column whose values are all None is omitted."""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    columns = [[name.replace("_", " "), *(_format_cell(name, row[name]) for row in rows)] for name in names]
    padded_columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line) for line in zip(*padded_columns, strict=True))


def _format_fields(fields: Mapping[str, object]) -> str:
    """Returns a line for each field whose value is not None."""
    return "\n".join(
        f"{name.replace('_', ' '):30}{_format_cell(name, value)}" for name, value in fields.items() if value is not None
    )


def _format_accuracy(metrics: JsonObject) -> str:
    low, high = metrics["accuracy_interval"]
    return f"{metrics['accuracy']:.4f}  (95% interval {low:.4f} to {high:.4f})"


def _print_top_terms(top_terms: dict[str, list[str]]) -> None:
    rows = list(top_terms.items())[:MAX_TERM_CLASSES]
    name_width = max(len(name) for name, _ in rows)
    suffix = f" of the first {len(rows)} classes" if len(rows) < len(top_terms) else ""
    print(f"The strongest words{suffix}:")
    for name, terms in rows:
        print(_escape_unprintable(f"{name:{name_width}}  {', '.join(terms[:TERMS_PER_CLASS])}"))
    print()


def _print_best_trials(trials: list[Trial], best_index: int, criterion: str, names: Sequence[str]) -> None:
    def get_sort_key(trial: Trial) -> tuple[bool, float, float]:
        return trial is not trials[best_index], -trial.get_validation_score(criterion), -trial.lam

    best_trials = sorted(trials, key=get_sort_key)[:MAX_TRIAL_ROWS]
    diverged_count = sum(trial.status == "diverged" for trial in trials)
    suffix = f" ({diverged_count} diverged)" if diverged_count else ""
    print(f"The best {len(best_trials)} of {len(trials)} trials{suffix}:")
    print(format_table([{name: getattr(trial, name) for name in names} for trial in best_trials]), end="\n\n")


def print_run(directory: Path, summary: JsonObject, trials: list[Trial]) -> None:
    """Prints the result of `train`, `sweep` or `solve`."""
    log_messages("warning", summary["warnings"])
    metric_name = f"validation_{summary['select']}"
    names = ("eta", "lam", "status", "objective", "gap", "passes", "train_accuracy", metric_name, "validation_loss")
    if top_terms := summary.get("strongest_words"):
        _print_top_terms(top_terms)
    if len(trials) > 1:
        _print_best_trials(trials, summary["trial"], summary["select"], names)
    fields = {name: summary.get(name) for name in names}
    test_sets = summary.get("test_sets", [])
    if "test_metrics" in summary and len(test_sets) < 2:
        fields["test_accuracy"] = _format_accuracy(summary["test_metrics"])
    print(_format_fields(fields))
    if len(test_sets) > 1:
        for test_set in test_sets:
            line = _format_fields({"test_accuracy": _format_accuracy(test_set)})
            print(f"{line}  {_escape_unprintable(test_set['name'])}")
    print(_format_fields({"saved_in": directory}))


def _format_mean_and_std(row: JsonObject) -> str:
    return f"{row['mean']:.3f}" + ("" if row["spread"] is None else f" +- {row['spread']:.3f}")


def print_probes(directory: Path, summary: JsonObject) -> None:
    """Prints a row for each layer or, if there is a single layer, for each shot count.

    A layer's control column shows the control with the most training rows.
    """
    log_messages("warning", summary["warnings"])
    probes = summary["probes"]
    is_single_layer = len({probe["layer"] for probe in probes}) == 1
    rows: dict[str, JsonObject] = {}
    for probe in sorted(probes, key=lambda probe: probe["control"]):
        shots = f"{probe['shots']}-shot" if probe["shots"] else "all rows"
        row_label = {"rows": shots} if is_single_layer else {"layer": probe["layer"]}
        row = rows.setdefault(repr(row_label), row_label)
        column_name = "probe" if is_single_layer else shots
        row["control" if probe["control"] else column_name] = _format_mean_and_std(probe)
    has_std = any(probe["spread"] is not None for probe in probes)
    suffix = ", as mean +- standard deviation over seeds" if has_std else ""
    print(f"Test accuracy{suffix}:\n{format_table(list(rows.values()))}\n")
    print(_format_fields({"chance": summary["chance"], "status": summary["status"], "saved_in": directory}))


def print_metrics(metrics: JsonObject) -> None:
    scalar_metrics = {name: value for name, value in metrics.items() if not isinstance(value, list)}
    print(_format_fields(scalar_metrics | {"accuracy": _format_accuracy(metrics)}), end="\n\n")
    class_rows = metrics["per_class"]
    if len(class_rows) > MAX_CLASS_ROWS:
        print(f"The {MAX_CLASS_ROWS} classes of lowest recall (--json gives all):")
        class_rows = sorted((row for row in class_rows if row["rows"]), key=lambda row: row["recall"])[:MAX_CLASS_ROWS]
    print(format_table(class_rows))
