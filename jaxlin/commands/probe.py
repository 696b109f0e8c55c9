"""The `jaxlin probe` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from jaxlin.commands import fitting, report
from jaxlin.commands.flags import Flags
from jaxlin.options import ProbeOptions

if TYPE_CHECKING:
    from jaxlin.array_types import JsonObject
    from jaxlin.model.classifier import Model
    from jaxlin.tuning.callbacks import Callbacks
    from jaxlin.tuning.probe.probe_planning import ProbePlan
    from jaxlin.tuning.probe.table import Probes

type ProbesAndModels = tuple[Probes, dict[str, Model]]  # The models are keyed by file name.


def define_flags(flags: Flags) -> None:
    fitting.define_flags(flags, ProbeOptions)
    flags.add_flag(
        "models", True, bool, "Save each layer's model fitted on all training rows, even if --shots omits all."
    )


def _describe_data(plan: ProbePlan, row_count: int) -> list[str]:
    widths = sorted(set(plan.layer_widths.values()))
    shape = f"{widths[0]:,} to {widths[-1]:,}" if len(widths) > 1 else f"{widths[0]:,}"
    if len(plan.layer_widths) > 1:
        shape = f"{len(plan.layer_widths)} layers of {shape}"
    problem = plan.first_problem
    notes = [f"{row_count:,} rows, {shape} features, {len(problem.classes)} classes", *problem.data.notes]
    if len(plan.test_rows):
        notes.append(f"there is no test set, so {len(plan.test_rows):,} rows are held out")
    return notes


def run_command(flags: Flags) -> None:
    options = flags.create_options(ProbeOptions)
    data = fitting.read_data(flags)
    from jaxlin.commands import workdir
    from jaxlin.runs import probe_writer
    from jaxlin.runs.identity import describe_options
    from jaxlin.tuning.probe import search
    from jaxlin.tuning.probe.probe_planning import create_probe_plan

    plan = create_probe_plan(data, options)
    problem = plan.first_problem
    file_names = probe_writer.create_model_file_names(list(plan.layer_widths)) if flags.models else {}

    def compute_result(callbacks: Callbacks) -> ProbesAndModels:
        probes = search.run_probes(plan, callbacks)
        return probes, {name: probes.models[layer] for layer, name in file_names.items()}

    def write_result(directory: Path, result: ProbesAndModels) -> tuple[JsonObject, JsonObject]:
        resolved = {"scale": problem.scale, "select": options.criterion}
        return resolved, probe_writer.write_probes(directory, plan, *result)

    notes = _describe_data(plan, data.rows)
    settings = describe_options(problem) | {"models": flags.models}
    job = workdir.Job("probe", settings, data, problem, notes, compute_result, write_result, report.print_probes)
    workdir.run_job(flags, job)
