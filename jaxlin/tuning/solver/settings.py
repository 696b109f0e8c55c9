"""Plans a lam search: the number of problems per batch, the precision schedule and the preconditioners."""

import math
from typing import NamedTuple

import numpy as np

from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.preconditioners import planning
from jaxlin.core.solver import lbfgs
from jaxlin.options import SolveOptions
from jaxlin.runtime.devices import Devices, has_float64
from jaxlin.tuning.problem import Problem

FLOAT64_WORK_THRESHOLD = 3e5  # Multiply-adds. Below this a pass is mostly overhead, so float64 costs nothing extra.
MIN_FLOAT32_TOL = 5e-6  # A smaller tol is below the duality gap's allowance for float32 rounding error.
# Multiply-adds per matmul. Below this, memory bandwidth or launch overhead limits an accelerator at any precision.
MIN_REDUCED_PRECISION_WORK = 2e10

# Scores per row of a batch. A wider matmul is no faster per problem.
MAX_CPU_SCORES = 256
MAX_ACCELERATOR_SCORES = 8192
MAX_BATCHED_SPARSE_WEIGHTS = 2**15  # Above this, updating the weights costs more than the matmul that a batch shares.

# Problems with fewer than NARROW_FEATURE_COUNT features are planned for at least MIN_NARROW_ROW_COUNT rows.
NARROW_FEATURE_COUNT = 64
MIN_NARROW_ROW_COUNT = 1024

STATE_THETA_COPIES = 20  # Excluding the L-BFGS history: the state, a step's temporaries, the sums and the warm starts.
WARM_START_THETA_COPIES = 6  # For each fold outside the current batch.
FOLD_BYTES_PER_ROW = 60  # A fold's training and evaluation weights, on the host and on the devices.


class PrecisionStage(NamedTuple):
    dtype: type[np.floating]
    precision: str = "float32"  # Of matmuls. "float32" stands for the full precision of `dtype`.


class SolverSettings(NamedTuple):
    """The settings that all fits of a lam search share.

    Attributes:
      objective_config: The objective.
      tol: The relative duality gap at which a fit has converged.
      max_passes: The maximum number of passes per fit.
      precision_schedule: A fit moves to the next stage when rounding error stalls its progress.
      shape: The dimensions of a batch, with the row count rounded up.
      plan: The preconditioners.
      early_stopping: Whether a fit ends without a duality-gap check once its weights are accurate enough to validate.
      target_objective: Positive for a pilot fit, which has no duality-gap check.
      pilot_decision_pass: The pass after which a large pilot fit may end early.
    """

    objective_config: ObjectiveConfig
    tol: float
    max_passes: int
    precision_schedule: tuple[PrecisionStage, ...]
    shape: planning.ProblemShape
    plan: planning.PreconditionerPlan
    early_stopping: bool = False
    target_objective: float = 0
    pilot_decision_pass: int | None = None

    @property
    def is_pilot(self) -> bool:
        return self.target_objective > 0

    @property
    def has_gram_matrix(self) -> bool:
        """Whether the initial preconditioner has an entry for each pair of features."""
        if self.is_sparse:
            return False
        return not planning.uses_woodbury_form(self.plan.initial.row_count, self.shape.feature_count + 1)

    @property
    def is_sparse(self) -> bool:
        return self.plan == planning.SPARSE_PLAN


def plan_precision_schedule(
    tol: float, work: float = math.inf, precision: str = "float32"
) -> tuple[PrecisionStage, ...]:
    """Returns the stages of a fit in order of increasing precision.

    Args:
      tol: The relative duality gap to reach.
      work: Multiply-adds per pass.
      precision: The matmul precision of the first stage, unless the fit starts in float64.
    """
    float64_stages = (PrecisionStage(np.float64),) if has_float64() else ()
    if float64_stages and (work < FLOAT64_WORK_THRESHOLD or tol < MIN_FLOAT32_TOL):
        return float64_stages
    reduced_stages = (PrecisionStage(np.float32, precision),) if precision != "float32" else ()
    return (*reduced_stages, PrecisionStage(np.float32), *float64_stages)


def _estimate_bytes_per_problem(problem: Problem) -> float:
    class_count, feature_count = problem.shape
    weight_count = class_count * (feature_count + 1)
    theta_copies = 2 * lbfgs.choose_history_size(weight_count) + STATE_THETA_COPIES
    multiplier_bytes = 0 if problem.loss.smooth else 8 * class_count * len(problem.labels)
    return 4 * weight_count * theta_copies + 24 * class_count**2 + multiplier_bytes


def _choose_batch_size(problem: Problem, fold_count: int, devices: Devices) -> int:
    """Returns one size for all batches, so that they share compiled programs. `fold_count` includes the final fit."""
    if fold_count <= 2:  # Batching the final fit with a single holdout would double the work at every lam.
        return 1
    if problem.is_sparse and devices.is_cpu and math.prod(problem.shape) > MAX_BATCHED_SPARSE_WEIGHTS:
        return 1
    if problem.options.scale == "unit" and problem.data.schema:  # A row's norm depends on each fold's imputed values.
        return 1
    memory_limit = devices.budget / 3 / devices.count // _estimate_bytes_per_problem(problem)
    score_limit = (MAX_CPU_SCORES if devices.is_cpu else MAX_ACCELERATOR_SCORES) // problem.shape[0]
    max_batch_size = max(1, min(memory_limit, score_limit))
    batch_count = math.ceil(fold_count / max_batch_size)
    return math.ceil(fold_count / batch_count)


def plan_solver_settings(problem: Problem, options: SolveOptions, fold_count: int, devices: Devices) -> SolverSettings:
    """Returns the settings for `fold_count` folds that share their rows, including the final fit."""
    batch_size = _choose_batch_size(problem, fold_count, devices)
    class_count, feature_count = problem.shape
    # Similar row counts share a plan, and therefore compiled programs. With few features, padding rows is cheap.
    min_row_count = MIN_NARROW_ROW_COUNT if feature_count < NARROW_FEATURE_COUNT else 0
    padded_row_count = 2 ** math.ceil(math.log2(max(len(problem.labels), min_row_count)))
    shape = planning.ProblemShape(padded_row_count, feature_count, class_count, batch_size)

    # The duality-gap check always uses full precision. Reduced precision takes more steps, and is too coarse for a
    # non-smooth loss.
    work = max(problem.data.x.size, feature_count) * class_count
    is_large = work * batch_size >= MIN_REDUCED_PRECISION_WORK
    default_precision = "tensorfloat32" if problem.loss.smooth and not problem.is_sparse and is_large else None
    precision = devices.resolve_precision(options.precision or default_precision)
    precision_schedule = plan_precision_schedule(options.tol, work, precision)

    if problem.is_sparse:
        plan = planning.SPARSE_PLAN
    else:
        plan = planning.plan_preconditioners(shape, problem.loss.smooth, devices.budget / 3 / devices.count)
    return SolverSettings(problem.objective_config, options.tol, options.max_passes, precision_schedule, shape, plan)


def estimate_solver_bytes(problem: Problem, settings: SolverSettings, fold_count: int, devices: Devices) -> float:
    """Returns the memory that a search needs in addition to the features, summed over all devices."""
    batch_size = settings.shape.problem_count
    preconditioner_bytes = max(planning.estimate_memory_bytes(spec, settings.shape) for spec in settings.plan.specs)
    state_bytes = batch_size * _estimate_bytes_per_problem(problem)
    warm_start_bytes = 4 * WARM_START_THETA_COPIES * math.prod(problem.shape) * max(0, fold_count - batch_size)
    fold_bytes = FOLD_BYTES_PER_ROW * len(problem.labels) * fold_count
    return devices.count * (preconditioner_bytes + state_bytes + warm_start_bytes) + fold_bytes
