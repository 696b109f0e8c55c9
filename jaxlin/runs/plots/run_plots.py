"""Draws a run's plots from the files in its directory."""

from pathlib import Path

import numpy as np

from jaxlin.array_types import JsonObject
from jaxlin.errors import wrap_read_errors
from jaxlin.features.patches import Patches
from jaxlin.model.file import load_model
from jaxlin.runs import run_files
from jaxlin.runs.plots import image_grids, model_plots, path_plot, probe_plots, sweep_plots
from jaxlin.runs.top_terms import find_top_terms


def _plot_probes(directory: Path, summary: JsonObject) -> None:
    probes = summary["probes"]
    probe_plots.plot_accuracy_by_layer(directory / "layers.png", probes, summary["chance"])
    if any(row["shots"] for row in probes):
        probe_plots.plot_accuracy_by_shots(directory / "shots.png", probes, summary["chance"])


def plot_run(directory: Path, summary: JsonObject) -> None:
    """Writes every plot that applies to the run in `directory`."""
    if "probes" in summary:
        _plot_probes(directory, summary)
        return
    model = load_model(directory)
    trials = run_files.read_trials(directory)
    best_index = summary["trial"]
    criterion = summary["select"]
    with wrap_read_errors(path := directory / "examples.npz", "a run's examples"), path.open("rb") as file:
        examples = dict(np.lib.npyio.NpzFile(file))
    class_names = examples["names"].tolist()
    split_name = str(examples["part"])

    sweep_plots.plot_loss_curves(directory / "loss.png", trials, run_files.read_histories(directory), best_index)
    if len(trials) > 1 and trials[0].eta is None:
        path_plot.plot_regularization_path(directory / "path.png", trials, best_index, criterion)
    elif len(trials) > 1:
        sweep_plots.plot_heatmaps(directory / "heatmap.png", trials, best_index, criterion)
    if "confusion" in examples:
        model_plots.plot_confusion_matrix(directory / "confusion.png", examples["confusion"], class_names, split_name)
    if top_terms := find_top_terms(model):
        model_plots.plot_top_terms(directory / "words.png", top_terms, class_names)
    if "samples" not in examples:
        model_plots.plot_largest_weights(directory / "weights.png", model, class_names)
        return
    if model.features and isinstance(model.features.kind, Patches):
        image_grids.plot_patches(directory / "patches.png", model.features.kind)
    else:
        image_grids.plot_templates(directory / "templates.png", model, class_names)
    image_grids.plot_samples(directory / "samples.png", examples["samples"], examples["sample_classes"], class_names)
    if len(examples["mistakes"]):
        image_grids.plot_misclassified(
            directory / "misclassified.png", examples["mistakes"], examples["mistake_classes"], class_names, split_name
        )
