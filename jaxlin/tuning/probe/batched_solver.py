"""Solves batches of small problems, each with separate rows, by `minimize` under `vmap`."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxlin.array_types import DenseArray
from jaxlin.compilation.programs import cached_jit, get_shapes, precompile_once
from jaxlin.core.device_loop import Solution, minimize
from jaxlin.core.objective import ObjectiveConfig, Params, matmul
from jaxlin.core.preconditioners import planning
from jaxlin.core.solver import lbfgs
from jaxlin.host import WORKER_COUNT
from jaxlin.runtime.devices import fetch_to_host, has_float64
from jaxlin.tuning.evaluation import MetricSums, MetricWeights, compute_metric_sums, finalize_metrics
from jaxlin.tuning.solver.fitter import EvaluatedFit
from jaxlin.tuning.solver.host_loop import FitSummary
from jaxlin.tuning.solver.pilot import PILOT_TOL, Pilot
from jaxlin.tuning.solver.settings import plan_precision_schedule

MAX_CPU_BATCH_BYTES = 4e6  # A batch should fit in the CPU cache.
MAX_ACCELERATOR_BATCH_BYTES = 2e9
# Row counts are padded to a few bucket sizes, as each size is compiled separately.
BUCKET_SIZE_RATIO = 4
MIN_BUCKET_ROWS = 32


class ProblemArrays[ArrayT: DenseArray](NamedTuple):
    """The data of one problem or, padded and with a leading axis, of a batch."""

    x: ArrayT  # [rows, features]
    labels: ArrayT  # [rows]
    metric_weights: ArrayT  # The stacked fields of `MetricWeights`, shape [fields, rows].


class FitRequest(NamedTuple):
    arrays: ProblemArrays[np.ndarray]
    lam: float
    initial_params: Params | None
    pilot: Pilot | None = None  # None for a fit to full tolerance.


class FitResult(NamedTuple):
    evaluated_fit: EvaluatedFit
    params: Params


class StoppingCriteria[ArrayT: DenseArray](NamedTuple):
    """Each field has one value per problem."""

    tol: ArrayT
    max_passes: ArrayT
    target_objective: ArrayT


class BatchConfig(NamedTuple):
    objective_config: ObjectiveConfig
    shape: planning.ProblemShape  # The padded shape of each problem, and the problem count of a batch.
    tol: float
    max_passes: int


# The data, the lams, the initial parameters and the stopping criteria of a batch.
type _BatchInputs = tuple[ProblemArrays[np.ndarray], np.ndarray, Params, StoppingCriteria[np.ndarray]]


def get_bucket_size(row_count: int, max_row_count: int) -> int:
    """Returns the padded row count of a problem, among problems of up to `max_row_count` rows."""
    smaller_size = math.ceil(max_row_count / BUCKET_SIZE_RATIO)
    if smaller_size >= max(row_count, MIN_BUCKET_ROWS):
        return get_bucket_size(row_count, smaller_size)
    return max_row_count


def estimate_problem_bytes(shape: planning.ProblemShape) -> float:
    """Estimates the device memory of one problem in a batch."""
    weight_count = shape.class_count * (shape.feature_count + 1)
    row_elements = shape.row_count * (4 * shape.feature_count + 6 * shape.class_count)
    preconditioner_elements = 5 * shape.feature_count**2
    solver_elements = weight_count * (2 * lbfgs.choose_history_size(weight_count) + 12)
    return 4 * (row_elements + preconditioner_elements + solver_elements)


def get_worker_count() -> int:
    """Returns the number of batches that run concurrently. On a small batch, one CPU core is as fast as several."""
    return WORKER_COUNT if jax.default_backend() == "cpu" else 1


def get_speed_factor() -> float:
    """Returns the work that the default device does in the time of one CPU batch, relative to that batch."""
    return 1 if jax.default_backend() == "cpu" else MAX_ACCELERATOR_BATCH_BYTES / MAX_CPU_BATCH_BYTES


def choose_batch_size(shape: planning.ProblemShape, problem_count: int, budget: float) -> int:
    """Divides `problem_count` problems into batches of equal size, which share one executable."""
    device_limit = MAX_CPU_BATCH_BYTES if jax.default_backend() == "cpu" else MAX_ACCELERATOR_BATCH_BYTES
    max_batch_bytes = min(device_limit, budget / 4 / get_worker_count())
    max_batch_size = max(1, max_batch_bytes // estimate_problem_bytes(shape))
    batch_count = math.ceil(problem_count / max_batch_size)
    return math.ceil(problem_count / batch_count)


@functools.partial(cached_jit, static_count=2)
def _minimize_batch(
    objective_config: ObjectiveConfig,
    plan: planning.PreconditionerPlan,
    batch: ProblemArrays[Array],
    lams: Array,
    initial_params: Params,
    criteria: StoppingCriteria[Array],
) -> tuple[Solution, MetricSums]:
    def minimize_problem(
        arrays: ProblemArrays[Array], lam: Array, params: Params, criteria: StoppingCriteria[Array]
    ) -> Solution:
        class_count = len(params.b)
        weights = MetricWeights(*arrays.metric_weights).objective
        tol, max_passes, target = criteria
        x, labels, _ = arrays
        return minimize(objective_config, class_count, x, labels, lam, weights, params, tol, max_passes, plan, target)

    solutions = jax.vmap(minimize_problem)(batch, lams, initial_params, criteria)
    scores = matmul(solutions.params.w, batch.x.mT) + solutions.params.b[:, :, None]
    return solutions, compute_metric_sums(objective_config, scores, batch.labels, batch.metric_weights)


def _stack_requests(config: BatchConfig, requests: list[FitRequest], dtype: DTypeLike) -> _BatchInputs:
    """Pads each problem with zeros to `config.shape`, and pads the batch with copies of the last request."""
    row_count, feature_count, class_count, batch_size = config.shape
    batch = ProblemArrays[np.ndarray](
        x=np.zeros((batch_size, row_count, feature_count), dtype),
        labels=np.zeros((batch_size, row_count), np.int32),
        metric_weights=np.zeros((batch_size, len(MetricWeights._fields), row_count), dtype),
    )
    initial_w = np.zeros((batch_size, class_count, feature_count), dtype)
    initial_b = np.zeros((batch_size, class_count), dtype)
    lams = np.zeros(batch_size, dtype)
    max_passes = min(config.max_passes, np.iinfo(np.int32).max)
    criteria = StoppingCriteria[np.ndarray](
        tol=np.full(batch_size, config.tol, dtype),
        max_passes=np.full(batch_size, max_passes, np.int32),
        target_objective=np.zeros(batch_size, dtype),
    )
    padded_requests = requests + requests[-1:] * (batch_size - len(requests))
    for index, request in enumerate(padded_requests):
        lams[index] = request.lam
        if request.pilot:
            criteria.tol[index] = PILOT_TOL
            criteria.max_passes[index] = min(request.pilot.get_max_passes(has_gram_matrix=False), max_passes)
            criteria.target_objective[index] = request.pilot.target_objective
        x, labels, metric_weights = request.arrays
        batch.x[index, : len(x), : x.shape[1]] = x
        batch.labels[index, : len(x)] = labels
        batch.metric_weights[index, :, : len(x)] = metric_weights
        if request.initial_params is not None:
            initial_w[index], initial_b[index] = request.initial_params
    return batch, lams, Params(initial_w, initial_b), criteria


def _run_solver(config: BatchConfig, inputs: _BatchInputs) -> tuple[Solution, MetricSums]:
    with jax.enable_x64(has_float64()):  # The setting is thread-local.
        plan = planning.plan_vmapped_preconditioners(config.shape, config.objective_config.loss.smooth)
        return _minimize_batch(config.objective_config, plan, *inputs)


def precompile_solver(config: BatchConfig) -> None:
    """Starts the ahead-of-time compilation of the solver for `config`."""
    dtype = plan_precision_schedule(config.tol)[0].dtype
    precompile_once(config, lambda: _run_solver(config, get_shapes(_stack_requests(config, [], dtype))))


def _solve_batch(config: BatchConfig, dtype: DTypeLike, requests: list[FitRequest]) -> list[FitResult]:
    with np.errstate(over="ignore"):
        solutions, metric_sums = fetch_to_host(_run_solver(config, _stack_requests(config, requests, dtype)))
    statuses = np.where(solutions.converged, "converged", "unconverged")
    statuses = np.where(np.isfinite(solutions.objective), statuses, "diverged")
    columns = (statuses, solutions.objective, solutions.gap, solutions.passes)
    summaries = map(FitSummary, *(column.tolist() for column in columns))
    evaluated_fits = map(EvaluatedFit, summaries, finalize_metrics(metric_sums))
    results = list(map(FitResult, evaluated_fits, map(Params, *solutions.params)))
    return results[: len(requests)]


def _solve_batches(config: BatchConfig, dtype: DTypeLike, requests: list[FitRequest]) -> list[FitResult]:
    batch_size = config.shape.problem_count
    results = []
    for start in range(0, len(requests), batch_size):
        results += _solve_batch(config, dtype, requests[start : start + batch_size])
    return results


def _needs_higher_precision(config: BatchConfig, request: FitRequest, result: FitResult) -> bool:
    fit = result.evaluated_fit.fit
    return not request.pilot and fit.status != "converged" and fit.passes < config.max_passes


def solve_requests(config: BatchConfig, requests: list[FitRequest]) -> list[FitResult]:
    """Returns one result per request. A fit that rounding error stopped continues in higher precision."""
    initial_precision, *higher_precisions = plan_precision_schedule(config.tol)
    results = _solve_batches(config, initial_precision.dtype, requests)
    for precision in higher_precisions:
        retries = {}
        for index, (request, result) in enumerate(zip(requests, results, strict=True)):
            if _needs_higher_precision(config, request, result):
                has_diverged = result.evaluated_fit.fit.status == "diverged"
                retries[index] = request if has_diverged else request._replace(initial_params=result.params)
        retry_results = _solve_batches(config, precision.dtype, list(retries.values()))
        for index, (evaluated_fit, params) in zip(retries, retry_results, strict=True):
            total_passes = evaluated_fit.fit.passes + results[index].evaluated_fit.fit.passes
            fit = evaluated_fit.fit._replace(passes=total_passes)
            results[index] = FitResult(evaluated_fit._replace(fit=fit), params)
    return results
