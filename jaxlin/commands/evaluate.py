"""The `jaxlin evaluate` command."""

import json

from jaxlin.commands import report, scoring
from jaxlin.commands.flags import Flags
from jaxlin.errors import InputError
from jaxlin.model.file import load_model
from jaxlin.model.metrics import MetricAccumulator


def define_flags(flags: Flags) -> None:
    scoring.define_flags(flags)
    flags.add_flag("groups", None, str, "A table's column of group IDs, used for the accuracy's confidence interval.")
    flags.add_flag("json", False, bool, "Print the metrics as JSON.")


def run_command(flags: Flags) -> None:
    accumulator = MetricAccumulator(load_model(flags.get_required("model")))
    for chunk in scoring.iter_data_chunks(flags, accumulator.model, needs_labels=True):
        accumulator.add_rows(chunk)
    if flags.groups and not accumulator.group_sizes:
        raise InputError(f"--groups: {flags.data} has no column {flags.groups!r}")
    metrics = accumulator.compute_metrics()
    report.log_messages("warning", metrics["warnings"])
    if flags.json:
        print(json.dumps(metrics, indent=2, allow_nan=False))
    else:
        report.print_metrics(metrics)
