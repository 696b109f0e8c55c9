"""Writes the result files of `probe`."""

import urllib.parse
from pathlib import Path

from jaxlin.array_types import JsonObject
from jaxlin.data.labels import to_json_values
from jaxlin.errors import InputError, format_items
from jaxlin.files import escape_csv_cell
from jaxlin.model.classifier import Model
from jaxlin.model.serialization import write_model
from jaxlin.runs import manifest, run_files
from jaxlin.tuning.probe.probe_planning import ProbePlan
from jaxlin.tuning.probe.table import Probes

MAX_LAYER_NAME_LENGTH = 150  # Most file systems limit a file name to 255 bytes.


def create_model_file_names[Layer](layers: list[Layer]) -> dict[Layer, str]:
    """Maps each layer to a file name. The layer's name is percent-encoded, because it may contain any character."""
    encoded_names = {layer: urllib.parse.quote(str(layer), safe="")[:MAX_LAYER_NAME_LENGTH] for layer in layers}
    if len({name.lower() for name in encoded_names.values()}) < len(layers):  # Some file systems ignore case.
        raise InputError(f"the layers' names are too alike to name their models' files: {format_items(layers)}")
    return {layer: manifest.LAYER_MODEL_GLOB.replace("*", name) for layer, name in encoded_names.items()}


def write_probes(directory: Path, plan: ProbePlan, result: Probes, models: dict[str, Model]) -> JsonObject:
    """Writes probes.csv and `models`, which are keyed by file name. Returns the content for summary.json."""
    for name, model in models.items():
        with manifest.open_tracked(directory / name) as file:
            write_model(model, file)
    rows = ((row | {"layer": escape_csv_cell(row["layer"])}).values() for row in result.table)
    run_files.write_csv(directory / "probes.csv", result.table[0], rows)
    problem = plan.first_problem
    statuses = {row["status"] for row in result.table}
    return {
        "format_version": run_files.FORMAT_VERSION,
        "status": "converged" if statuses == {"converged"} else "unconverged",
        "probes": result.summary,
        "chance": result.chance,
        "models": {str(model.layout.layer or 0): name for name, model in models.items()},
        "test_sets": [test.name for test in problem.data.tests],
        "loss": problem.loss.name,
        "rows": plan.data.rows,
        "classes": to_json_values(problem.classes),
        "notes": problem.data.notes,
        "warnings": [warning for warning in result.warnings if warning not in problem.data.notes],
    }
