"""Fits the probes of one layer: small samples with the batched solver, and large ones with `solve`."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from jaxlin.core.preconditioners.planning import ProblemShape
from jaxlin.host import get_host_memory_budget
from jaxlin.options import ProbeOptions
from jaxlin.tuning import cross_validation
from jaxlin.tuning.callbacks import Callbacks
from jaxlin.tuning.preprocessing import preprocess_splits
from jaxlin.tuning.probe import batched_solver, few_shots
from jaxlin.tuning.probe.few_shots import FittedProbe
from jaxlin.tuning.probe.sampling import ProbeSample
from jaxlin.tuning.problem import Problem
from jaxlin.tuning.solver import search

MAX_BATCHED_ROWS = 2048  # Above this, `solve` is faster, as its folds share their rows and their preconditioner.
MAX_GROUP_SIZE = 100  # The number of probes between two checkpoints.
MAX_GROUP_WORK = 3e7  # Multiply-adds per pass over all probes of a group. Bounds the work that an interrupt discards.
MIN_EARLY_STOPPING_ELEMENTS = 2**18  # Below this size, fitting the folds to full tolerance takes negligible time.
MAX_PADDED_WORK = 1.5e7  # Multiply-adds per pass. Up to this, a lam search costs far less than another compilation.


class ProbeGroup(NamedTuple):
    """Samples that are fitted together."""

    samples: list[ProbeSample]
    batch_config: batched_solver.BatchConfig | None  # None for a single sample that `solve` fits.


def group_samples(
    problem: Problem, options: ProbeOptions, samples: list[ProbeSample], max_width: int
) -> Iterator[ProbeGroup]:
    """Groups consecutive samples that have the same padded row count.

    The groups are planned for `max_width` features and are the same for every layer, so that all layers share their
    executables.
    """
    budget = get_host_memory_budget(options.memory_gb)
    class_count = len(problem.classes)

    def get_shape(row_count: int) -> ProblemShape:
        return ProblemShape(row_count, min(row_count, max_width), class_count)

    def estimate_host_bytes(row_count: int) -> float:
        bytes_per_row = 24 * max_width + 8 * (search.DEFAULT_FOLD_COUNT + 1) * min(row_count, max_width)
        return row_count * bytes_per_row + 8 * class_count * max_width

    def is_batchable(row_count: int) -> bool:
        if row_count > MAX_BATCHED_ROWS:
            return False
        device_bytes = batched_solver.estimate_problem_bytes(get_shape(row_count))
        return 4 * max(device_bytes, estimate_host_bytes(row_count)) <= budget

    row_counts = {len(sample.row_indices) for sample in samples if sample.row_indices is not None}
    batchable_row_counts = set(filter(is_batchable, row_counts))

    def get_padded_row_count(sample: ProbeSample) -> int | None:
        if sample.row_indices is None or len(sample.row_indices) not in batchable_row_counts:
            return None
        return batched_solver.get_bucket_size(len(sample.row_indices), max(batchable_row_counts))

    worker_count = batched_solver.get_worker_count()
    for row_count, bucket in itertools.groupby(samples, get_padded_row_count):
        bucket_samples = list(bucket)
        if row_count is None:
            yield from (ProbeGroup([sample], None) for sample in bucket_samples)
            continue
        shape = get_shape(row_count)
        sample_count = len(bucket_samples)
        max_group_size = min(
            MAX_GROUP_SIZE,
            budget / 4 / (worker_count + 1) // estimate_host_bytes(row_count),
            math.ceil(sample_count / worker_count),
            MAX_GROUP_WORK * batched_solver.get_speed_factor() // (math.prod(shape) or 1),
        )
        group_count = math.ceil(sample_count / max(1, max_group_size))
        group_size = math.ceil(sample_count / group_count)
        batch_shape = shape._replace(problem_count=batched_solver.choose_batch_size(shape, group_size, budget))
        config = batched_solver.BatchConfig(problem.objective_config, batch_shape, options.tol, options.max_passes)
        for start in range(0, sample_count, group_size):
            yield ProbeGroup(bucket_samples[start : start + group_size], config)


def compute_padded_widths(widths: list[int], problem: Problem) -> dict[int, int]:
    """Maps each layer width to that of a wider layer if the padding costs less than a compilation, else to itself."""
    padded_widths = {}
    padded_width = 0
    for width in sorted(set(widths), reverse=True):
        padded_work = padded_width * len(problem.labels) * len(problem.classes)
        is_padding_cheap = padded_work <= MAX_PADDED_WORK or padded_width <= 1.25 * width
        if not (padded_width and is_padding_cheap):
            padded_width = width
        padded_widths[width] = padded_width
    return padded_widths


def _create_unbatched_problem(problem: Problem, sample: ProbeSample) -> Problem:
    """Returns the problem of `sample` for `solve`, with a fixed lam if the sample is not cross-validated."""
    if sample.row_indices is None:
        return dataclasses.replace(problem, labels=sample.labels)
    problem = few_shots.create_sample_problem(problem, sample)
    if problem.options.folds:
        return problem
    (group,) = preprocess_splits(problem, [cross_validation.create_full_split(problem)], Callbacks())
    (fold,) = group.problem.prepare_folds(group.split_masks)
    lam = few_shots.choose_heuristic_lam(problem, fold)
    return dataclasses.replace(problem, options=dataclasses.replace(problem.options, lam=lam))


def fit_group(
    problem: Problem, group: ProbeGroup, padded_width: int, callbacks: Callbacks
) -> tuple[list[FittedProbe], list[str]]:
    """Fits the probes of `group` on one layer.

    Args:
      problem: The problem of the layer, with all rows.
      group: The samples to fit.
      padded_width: The feature count to which `solve` pads an unbatched problem.
      callbacks: Receives the progress and the checkpoints of `solve`.

    Returns:
      One probe per sample, and warnings. Only the probe on all rows with true labels reports warnings.
    """
    if group.batch_config:
        problems = [few_shots.create_sample_problem(problem, sample) for sample in group.samples]
        return few_shots.fit_probes(group.batch_config, problems), []
    (sample,) = group.samples
    problem = _create_unbatched_problem(problem, sample)
    options = cast(ProbeOptions, problem.options)
    should_stop_early = problem.data.x.size >= MIN_EARLY_STOPPING_ELEMENTS
    result = search.solve_problem(problem, options, callbacks, should_stop_early, padded_width)
    is_main_probe = sample.row_indices is None and not sample.setting.control
    return [FittedProbe(result.best, result.model)], result.warnings if is_main_probe else []
