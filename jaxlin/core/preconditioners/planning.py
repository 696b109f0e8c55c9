"""Chooses the Hessian approximations that cost at most a few passes, from the shape of a problem alone.

Costs come from a static model, in floating-point operations of a large matrix product, and are never timed. A run is
therefore reproducible.
"""

import enum
import functools
from typing import NamedTuple

# The cost of other work, in those operations.
DISPATCH_COST = 1e8
READ_COST_PER_FEATURE = 50
LOSS_COST_PER_SCORE = 700
TOP_K_COST_PER_ROW = 3000
SAMPLING_COST_PER_ROW = 4e4
GATHER_COST_PER_FEATURE = 1000
FACTORIZATION_COST = 7  # Times the matrix size cubed.
PAGING_THRESHOLD_BYTES = 4e8
PAGING_SLOWDOWN = 1.7  # For matrices that need more than PAGING_THRESHOLD_BYTES.
MAX_UPFRONT_COST = 1e10  # Up to this, starting with a cheaper preconditioner does not amortize a second compilation.

# In passes.
MAX_UPFRONT_PASSES = 4  # For a block-diagonal preconditioner that is used from the first step.
MAX_COST_PASSES = 40
MAX_TALL_COST_PASSES = 120  # If classes have more rows than features, where a low-rank approximation is inaccurate.
OVERSAMPLING_PASSES = 1  # The budget for sampling more than the minimum number of rows.

# Sampled rows per matrix. A Gram matrix needs a few per column, and improves little beyond 12.
SHARED_ROWS_PER_COLUMN = 1.4
NONSMOOTH_SHARED_ROWS_PER_COLUMN = 5  # A fit with a non-smooth loss is long enough to amortize more rows.
BLOCK_DIAGONAL_ROWS_PER_COLUMN = 2
FULL_ROWS_PER_COLUMN = 4
SUFFICIENT_ROWS_PER_COLUMN = 12
MIN_BLOCK_DIAGONAL_ROWS = 1200
SUFFICIENT_ROWS = 4000
MAX_RANK = 400  # About the number of rows near the decision boundary of one class of an accurate model.
MIN_RANK = 64  # Between the two, the rank is the mean row count of a class.
MAX_GRAM_COLUMNS = 4096
WIDE_SAMPLE_ROWS = 3000  # Above MAX_GRAM_COLUMNS, this many rows are factorized in the Woodbury form.
MAX_OVERSAMPLED_FULL_COLUMNS = 256

MAX_BYTES = 1e9


class HessianStructure(enum.Enum):
    SHARED = "one matrix for all classes"
    BLOCK_DIAGONAL = "one matrix per class, from the rows with curvature in that class"
    FULL = "one matrix per problem over all its parameters, from the active (row, class) pairs of a non-smooth loss"
    DIAGONAL = "a diagonal plus a rank-one term per class, from all rows"


class PreconditionerSpec(NamedTuple):
    structure: HessianStructure
    row_count: int  # Per matrix. Priority sampling gives the last row a weight of 0.


class ProblemShape(NamedTuple):
    row_count: int
    feature_count: int
    class_count: int
    problem_count: int = 1


class PreconditionerPlan(NamedTuple):
    initial: PreconditionerSpec
    upgrade: PreconditionerSpec | None = None  # More expensive, so it is used only once a fit converges slowly.
    is_low_rank: bool = False  # Whether `upgrade` requires curvature that is concentrated in few rows.

    @property
    def specs(self) -> tuple[PreconditionerSpec, ...]:
        return (self.initial, self.upgrade) if self.upgrade else (self.initial,)


SPARSE_PLAN = PreconditionerPlan(PreconditionerSpec(HessianStructure.DIAGONAL, 0))


def uses_woodbury_form(row_count: int, column_count: int) -> bool:
    """Whether to factorize `A @ A.T` and not `A.T @ A`, for sampled rows A of this shape."""
    return row_count < 0.8 * column_count


def _get_gram_size(row_count: int, column_count: int) -> int:
    return row_count if uses_woodbury_form(row_count, column_count) else column_count


def _get_matrix_dimensions(structure: HessianStructure, shape: ProblemShape) -> tuple[int, int]:
    """Returns the number of matrices, and the column count of each."""
    column_count = shape.feature_count + 1
    return {
        HessianStructure.SHARED: (1, column_count),
        HessianStructure.BLOCK_DIAGONAL: (shape.class_count, column_count),
        HessianStructure.FULL: (shape.problem_count, shape.class_count * column_count),
        HessianStructure.DIAGONAL: (shape.class_count, column_count),
    }[structure]


def get_hessian_weights_shape(plan: PreconditionerPlan, shape: ProblemShape) -> tuple[int, ...]:
    """Returns the shape of `RowState.curvature` without its row axis."""
    structure = plan.specs[-1].structure
    if structure == HessianStructure.SHARED:
        return (1,)
    if structure == HessianStructure.FULL:
        return (shape.problem_count, shape.class_count)
    return (shape.class_count,)


def _estimate_pass_cost(shape: ProblemShape) -> float:
    score_count = shape.problem_count * shape.class_count
    row_cost = shape.feature_count * (READ_COST_PER_FEATURE + 4 * score_count) + LOSS_COST_PER_SCORE * score_count
    return DISPATCH_COST + shape.row_count * row_cost


def _estimate_sampled_row_cost(column_count: int, gram_size: int) -> float:
    return SAMPLING_COST_PER_ROW + column_count * (GATHER_COST_PER_FEATURE + 2 * gram_size)


@functools.lru_cache(maxsize=64)
def estimate_cost_in_passes(spec: PreconditionerSpec, shape: ProblemShape) -> float:
    """Returns the cost of building the preconditioner, relative to one pass over the rows."""
    if spec.structure == HessianStructure.DIAGONAL:
        return 1 / shape.problem_count
    matrix_count, column_count = _get_matrix_dimensions(spec.structure, shape)
    gram_size = _get_gram_size(spec.row_count, column_count)
    matrix_cost: float = TOP_K_COST_PER_ROW * shape.row_count
    matrix_cost += spec.row_count * _estimate_sampled_row_cost(column_count, gram_size)
    matrix_cost += FACTORIZATION_COST * gram_size**3
    if matrix_count > 1 and estimate_memory_bytes(spec, shape) > PAGING_THRESHOLD_BYTES:
        matrix_cost *= PAGING_SLOWDOWN
    return (2 * DISPATCH_COST + matrix_count * matrix_cost) / _estimate_pass_cost(shape)


def estimate_memory_bytes(spec: PreconditionerSpec, shape: ProblemShape) -> float:
    matrix_count, column_count = _get_matrix_dimensions(spec.structure, shape)
    if spec.structure == HessianStructure.DIAGONAL:
        return 4 * matrix_count * (4 * column_count + shape.row_count)
    gram_size = _get_gram_size(spec.row_count, column_count)
    priority_count = shape.row_count * (shape.class_count if spec.structure == HessianStructure.FULL else 1)
    return 4 * matrix_count * (3 * spec.row_count * column_count + 5 * gram_size**2 + 3 * priority_count)


def _plan_oversampled(structure: HessianStructure, min_row_count: int, shape: ProblemShape) -> PreconditionerSpec:
    """Samples more than `min_row_count` rows while they are cheap and still improve the approximation."""
    matrix_count, column_count = _get_matrix_dimensions(structure, shape)
    row_cost = matrix_count * _estimate_sampled_row_cost(column_count, column_count)
    affordable_row_count = OVERSAMPLING_PASSES * _estimate_pass_cost(shape) / row_cost
    sufficient_row_count = max(SUFFICIENT_ROWS, SUFFICIENT_ROWS_PER_COLUMN * column_count)
    row_count = max(min_row_count, min(affordable_row_count, sufficient_row_count))
    return PreconditionerSpec(structure, int(min(shape.row_count + 1, row_count)))


def plan_shared_preconditioner(shape: ProblemShape, smooth: bool, max_bytes: float) -> PreconditionerSpec:
    column_count = shape.feature_count + 1
    rows_per_column = SHARED_ROWS_PER_COLUMN if smooth else NONSMOOTH_SHARED_ROWS_PER_COLUMN
    min_row_count = int(rows_per_column * column_count) if column_count <= MAX_GRAM_COLUMNS else WIDE_SAMPLE_ROWS
    spec = _plan_oversampled(HessianStructure.SHARED, min_row_count, shape)
    while estimate_memory_bytes(spec, shape) > max_bytes and spec.row_count > 3:
        spec = spec._replace(row_count=spec.row_count // 2)
    return spec


def _plan_full_hessian(shape: ProblemShape) -> PreconditionerSpec:
    """With few parameters, additional pairs are cheap. With many, the pairs are factorized in the Woodbury form."""
    parameter_count = shape.class_count * (shape.feature_count + 1)
    pair_count = MAX_RANK
    if parameter_count <= MAX_OVERSAMPLED_FULL_COLUMNS:
        pair_count = max(MAX_RANK, FULL_ROWS_PER_COLUMN * parameter_count)
    return PreconditionerSpec(HessianStructure.FULL, min(pair_count, shape.row_count * (shape.class_count - 1) + 1))


def plan_preconditioners(shape: ProblemShape, smooth: bool, max_bytes: float = MAX_BYTES) -> PreconditionerPlan:
    """Chooses the initial preconditioner for dense rows, and an optional upgrade.

    Args:
      shape: The dimensions of the problem batch.
      smooth: Whether the loss is smooth.
      max_bytes: The memory budget for one preconditioner. It is capped at MAX_BYTES.
    """
    max_bytes = min(max_bytes, MAX_BYTES)

    def is_usable(spec: PreconditionerSpec, max_passes: float = MAX_COST_PASSES) -> bool:
        if spec.structure == HessianStructure.BLOCK_DIAGONAL and shape.class_count == 2:
            return False  # Two classes have identical curvature, so their blocks would be equal.
        return estimate_memory_bytes(spec, shape) <= max_bytes and estimate_cost_in_passes(spec, shape) <= max_passes

    shared = plan_shared_preconditioner(shape, smooth, max_bytes)
    full = _plan_full_hessian(shape)
    min_block_row_count = max(MIN_BLOCK_DIAGONAL_ROWS, BLOCK_DIAGONAL_ROWS_PER_COLUMN * (shape.feature_count + 1))
    block_diagonal = _plan_oversampled(HessianStructure.BLOCK_DIAGONAL, min_block_row_count, shape)
    rank = min(MAX_RANK, max(MIN_RANK, shape.row_count // shape.class_count), shape.row_count + 1)
    low_rank = PreconditionerSpec(HessianStructure.BLOCK_DIAGONAL, rank)
    is_tall = shape.row_count >= shape.class_count * shape.feature_count
    is_block_diagonal_usable = is_usable(block_diagonal, MAX_TALL_COST_PASSES if is_tall else MAX_COST_PASSES)

    if not smooth and is_usable(full):
        return PreconditionerPlan(block_diagonal if is_block_diagonal_usable else shared, full)
    if is_usable(block_diagonal, min(MAX_UPFRONT_PASSES, MAX_UPFRONT_COST / _estimate_pass_cost(shape))):
        return PreconditionerPlan(block_diagonal)
    if is_block_diagonal_usable:
        return PreconditionerPlan(shared, block_diagonal)
    if is_usable(low_rank):
        return PreconditionerPlan(shared, low_rank, is_low_rank=True)
    return PreconditionerPlan(shared)


def plan_vmapped_preconditioners(shape: ProblemShape, smooth: bool) -> PreconditionerPlan:
    """Plans for each of many small problems under `vmap`.

    They share the dispatch cost, so the cost of a more accurate preconditioner is never negligible.
    """
    if smooth:
        return PreconditionerPlan(PreconditionerSpec(HessianStructure.SHARED, shape.row_count + 1))
    return plan_preconditioners(shape._replace(problem_count=1), smooth)
