"""`probe`: fits and evaluates every sample on every layer, one group at a time."""

import dataclasses
import functools
import io
import itertools
import json
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxlin.data import layers
from jaxlin.data.dataset import Dataset
from jaxlin.data.loading import held_out_sets
from jaxlin.errors import InputError
from jaxlin.host import map_with_prefetch
from jaxlin.model.classifier import Model
from jaxlin.model.file import read_model
from jaxlin.model.serialization import write_model
from jaxlin.options import ProbeOptions
from jaxlin.runtime.devices import enter_fit_context
from jaxlin.tuning.callbacks import Callbacks, CheckpointEntry, ScopedCallbacks
from jaxlin.tuning.diagnostics import UNUSED_GROUPS_WARNING
from jaxlin.tuning.probe import batched_solver, layer_probes, scoring
from jaxlin.tuning.probe.few_shots import MIN_SHOTS_FOR_VALIDATION
from jaxlin.tuning.probe.layer_probes import ProbeGroup
from jaxlin.tuning.probe.probe_planning import ProbePlan, create_probe_plan
from jaxlin.tuning.probe.sampling import ALL_ROWS_SETTING, ProbeSample, Setting
from jaxlin.tuning.probe.table import LazyModels, ProbeRecord, Probes
from jaxlin.tuning.problem import Problem
from jaxlin.tuning.problem_setup import create_held_out_dataset, parse_fit_arguments
from jaxlin.tuning.result import Trial


class _GroupTask(NamedTuple):
    """A group of probes to fit on one layer."""

    layer: Hashable
    problem: Problem
    group: ProbeGroup

    @property
    def checkpoint_key(self) -> str:
        return f"layer {self.layer} {self.group.samples[0].setting} {self.group.samples[-1].setting}"


class _GroupResult(NamedTuple):
    records: list[ProbeRecord]  # Without the layer name, which may not be JSON-serializable.
    warnings: list[str]
    model: Model | None  # Only for `ALL_ROWS_SETTING`.


def _serialize_result(result: _GroupResult) -> CheckpointEntry:
    buffer = io.BytesIO()
    if result.model:
        write_model(result.model, buffer)
    return {
        "figures": np.array(json.dumps([result.records, result.warnings])),
        "model": np.frombuffer(buffer.getvalue(), np.uint8),
    }


def _deserialize_result(entry: CheckpointEntry) -> _GroupResult:
    records, warnings = json.loads(str(entry["figures"]))
    model_bytes = entry["model"].tobytes()
    model = read_model(io.BytesIO(model_bytes), "the checkpoint") if model_bytes else None
    return _GroupResult(records, warnings, model)


def _create_record(setting: Setting, trial: Trial, test_metrics: dict[str, float]) -> ProbeRecord:
    return {
        "shots": setting.shots,
        "seed": setting.seed,
        "control": setting.control,
        "lam": trial.lam,
        "status": trial.status,
        "gap": trial.gap,
        "validation_accuracy": trial.validation_accuracy,
        **test_metrics,
        "train_accuracy": trial.train_accuracy,
        "objective": trial.objective,
        "passes": trial.passes,
    }


def _run_task(plan: ProbePlan, callbacks: Callbacks, task: _GroupTask) -> _GroupResult:
    """Fits and evaluates a group, or restores its result if an interrupted run completed it."""
    if entry := callbacks.restore_entry(task.checkpoint_key):
        return _deserialize_result(entry)
    padded_widths = layer_probes.compute_padded_widths(list(plan.layer_widths.values()), plan.first_problem)
    padded_width = padded_widths[plan.layer_widths[task.layer]]
    task_callbacks = ScopedCallbacks(callbacks, task.checkpoint_key, f"layer {task.layer}")
    probes, warnings = layer_probes.fit_group(task.problem, task.group, padded_width, task_callbacks)
    task_callbacks.delete_entries()
    models = [probe.model for probe in probes]
    trials = [probe.trial for probe in probes]
    settings = [sample.setting for sample in task.group.samples]
    test_metrics = scoring.compute_test_metrics(models, settings, plan.get_test_sets(task.problem), plan.options)
    records = list(map(_create_record, settings, trials, test_metrics))
    return _GroupResult(records, warnings, models[0] if settings == [ALL_ROWS_SETTING] else None)


def _fit_layer(
    plan: ProbePlan, callbacks: Callbacks, layer: Hashable, groups: list[ProbeGroup]
) -> Iterator[_GroupResult]:
    """Batched groups run concurrently. An unbatched probe has exclusive use of all cores and of `callbacks`."""
    problem = plan.build_layer_problem(layer)
    run_task = functools.partial(_run_task, plan, callbacks)
    for is_batched, consecutive_groups in itertools.groupby(groups, lambda group: group.batch_config is not None):
        tasks = [_GroupTask(layer, problem, group) for group in consecutive_groups]
        worker_count = batched_solver.get_worker_count()
        results = map_with_prefetch(run_task, tasks, worker_count) if is_batched else map(run_task, tasks)
        for task, result in zip(tasks, results, strict=True):
            entry = _serialize_result(result)
            callbacks.store_entry(task.checkpoint_key, entry)
            callbacks.checkpoint_if_due(task.checkpoint_key, entry.copy, is_milestone=True)
            yield result


def _fit_layer_model(plan: ProbePlan, callbacks: Callbacks, layer: Hashable) -> Model:
    """Fits the model of `layer` on all training rows."""
    group = ProbeGroup([ProbeSample(ALL_ROWS_SETTING, None, plan.first_problem.labels)], None)
    with enter_fit_context():
        (result,) = _fit_layer(plan, callbacks, layer, [group])
    assert result.model
    return result.model


def _collect_run_warnings(plan: ProbePlan, table: list[ProbeRecord], test_labels: np.ndarray) -> list[str]:
    options = plan.options
    problem = plan.first_problem
    has_custom_split = (
        problem.custom_validation_mask is not None or options.validation or not isinstance(options.folds, int | None)
    )
    min_shots = options.shot_counts[0]
    unconverged_count = sum(record["status"] != "converged" for record in table)
    unknown_label_count = (test_labels >= len(problem.all_classes)).sum()
    conditions = {
        "validation is not used in the table: a few-shot probe sees only its shots": (
            has_custom_split and None not in options.shot_counts
        ),
        f"folds is not used under {MIN_SHOTS_FOR_VALIDATION} shots, where a rule gives lam": (
            isinstance(options.folds, int) and min_shots and min_shots < MIN_SHOTS_FOR_VALIDATION
        ),
        "seeds is not used: without shots or a control, nothing is drawn": (
            options.seeds not in (1, ProbeOptions.seeds) and len(plan.samples) == 1
        ),
        f"{unconverged_count} probes did not reach tol; the table has their status and gap": unconverged_count,
        f"{unknown_label_count} test rows count as wrong, as training never saw their label": unknown_label_count,
    }
    return [warning for warning, is_applicable in conditions.items() if is_applicable]


def _format_layer_warnings(layers_by_warning: dict[str, list[Hashable]], layer_count: int) -> list[str]:
    """Prefixes each warning with the names of its layers, unless it applies to all layers."""
    return [
        warning if len(names) == layer_count else f"layer {', '.join(map(str, names))}: {warning}"
        for warning, names in layers_by_warning.items()
    ]


def run_probes(plan: ProbePlan, callbacks: Callbacks) -> Probes:
    """Fits and evaluates all probes of `plan`, with a checkpoint entry per group."""
    first_problem = plan.first_problem
    layer_names = list(plan.layer_widths)
    max_width = max(plan.layer_widths.values())
    groups = list(layer_probes.group_samples(first_problem, plan.options, plan.samples, max_width))
    probe_count = len(layer_names) * len(plan.samples)
    table: list[ProbeRecord] = []
    models: dict[Hashable, Model] = {}
    omissions = first_problem.data.omissions
    layers_by_warning = dict.fromkeys(omissions, layer_names)
    with enter_fit_context():
        for group in groups:
            if group.batch_config:
                batched_solver.precompile_solver(group.batch_config)
        callbacks.report_progress("probes", 0, probe_count)
        if groups[0].batch_config:
            # Worker threads cannot write checkpoints, and the run must be recorded as started before they finish.
            callbacks.checkpoint_if_due("probes", lambda: None)
        for layer in layer_names:
            for result in _fit_layer(plan, callbacks, layer, groups):
                table += [{"layer": layer} | record for record in result.records]
                callbacks.report_progress("probes", len(table), probe_count)
                if result.model:
                    models[layer] = result.model
                for warning in dict.fromkeys(result.warnings):
                    if warning not in omissions:
                        layers_by_warning.setdefault(warning, []).append(layer)
    if len(plan.test_rows):  # The test split has used the groups.
        layers_by_warning.pop(UNUSED_GROUPS_WARNING, None)

    fit_model = None if len(models) == len(layer_names) else functools.partial(_fit_layer_model, plan, callbacks)
    draws = {
        (setting.shots, setting.seed): row_indices
        for setting, row_indices, _ in plan.samples
        if setting.shots and row_indices is not None
    }
    test_labels = scoring.encode_test_labels(plan.get_test_sets(first_problem)[0], first_problem.all_classes)
    chance = float(np.bincount(test_labels).max() / len(test_labels))
    warnings = _format_layer_warnings(layers_by_warning, len(layer_names))
    warnings += _collect_run_warnings(plan, table, test_labels)
    return Probes(table, LazyModels(layer_names, models, fit_model), draws, plan.test_rows, chance, warnings)


def _replace_test_sets(data: Dataset, test: object) -> Dataset:
    values_by_name = test if isinstance(test, Mapping) else {"test": test}
    if not values_by_name:
        raise InputError("test must be a pair (x, y), or a mapping from names to such pairs, not an empty mapping")
    test_sets = []
    for name, value in values_by_name.items():
        test_set = create_held_out_dataset(value, data.layout, "test", layers.create_layered_dataset)
        test_sets.append(dataclasses.replace(test_set, name=str(name)))
    return held_out_sets.replace_held_out_sets(data, "test", test_sets, "test")


def probe(
    x: object,
    y: object = None,
    *,
    test: object = None,
    sample_weight: object = None,
    held_out: object = None,
    **keywords: object,
) -> Probes:
    """Fits a certified linear probe for every layer, shot count, seed and control, and selects lam for each.

    Args:
      x: Features of shape [rows, features] or [rows, layers, features], a mapping from names to layers, or a `Dataset`.
      y: Labels, shape [rows]. Optional if `x` is a labeled `Dataset`.
      test: A pair (x, y), or a mapping from names to such pairs. Without a test set, 20% of the rows are held out.
      sample_weight: Row weights, shape [rows].
      held_out: A boolean mask of validation rows, shape [rows].
      **keywords: `shots`, `seeds`, `control`, and the options of `solve`.

    Returns:
      The metrics of every probe, and the model of each layer.

    References:
      Alain and Bengio, Understanding intermediate layers using linear classifier probes, 2016.
    """
    data, options = parse_fit_arguments(ProbeOptions, x, y, keywords, layers.create_layered_dataset)
    if test is not None:
        data = _replace_test_sets(data, test)
    return run_probes(create_probe_plan(data, options, sample_weight, held_out), Callbacks())
