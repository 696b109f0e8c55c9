"""Compares at equal accuracy: jaxlin's `tol` is reduced until its objective is at most the baseline's."""

import harness
from harness import JobFactory, Timing
from tables import COMPARISON_HEADER, Row, format_comparison

DEFAULT_TOL = 1e-4
TIGHTER_TOLS = [10.0**-exponent for exponent in range(5, 10)]
CRAMMER_SINGER = "Crammer-Singer"  # This baseline minimizes a different objective, so objectives are not compared.
MATCHED_HEADER = f"{COMPARISON_HEADER} | passes | tol | objective, relative to the peer's"


def _find_sufficient_tol(target_objective: float, create_job: JobFactory, arguments: tuple[object, ...]) -> float:
    """Returns the largest of TIGHTER_TOLS that reaches `target_objective`, or the smallest if none does."""
    for tol in TIGHTER_TOLS:
        job = create_job(*arguments, tol)
        objective, _ = job.compute_metrics(job.run_workload())
        if objective <= target_objective:
            return tol
    return TIGHTER_TOLS[-1]


def compare_at_equal_objective(baseline_name: str, baseline: Timing, create_job: JobFactory, *arguments: object) -> Row:
    """Measures jaxlin and returns the cells for MATCHED_HEADER.

    Args:
      baseline_name: The name of the baseline's solver.
      baseline: The baseline's timing, whose `metrics` is its objective.
      create_job: Creates jaxlin's job from `(*arguments, tol)`. The job's metrics are (objective, pass count).
      *arguments: The leading arguments of `create_job`.
    """
    timing = harness.measure_jaxlin(create_job, *arguments, DEFAULT_TOL)
    tol_cell = f"{DEFAULT_TOL:.0e}"
    is_comparable = baseline_name != CRAMMER_SINGER
    if is_comparable and timing.metrics[0] > baseline.metrics:
        tol = harness.run_in_subprocess(_find_sufficient_tol, baseline.metrics, create_job, arguments)
        tol_cell = f"{tol:.0e} ({timing.warm_s:.2g} s at {tol_cell})"
        timing = harness.measure_jaxlin(create_job, *arguments, tol)
    objective, pass_count = timing.metrics
    objective_cell = f"{objective / baseline.metrics - 1:.0e}" if is_comparable else "another problem"
    return [*format_comparison(baseline_name, baseline, timing), pass_count, tol_cell, objective_cell]
