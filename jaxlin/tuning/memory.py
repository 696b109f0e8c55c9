"""An estimate of the host memory that a fit needs in addition to its device arrays.

The constants are peaks of the process's resident memory, measured at ten times the usual size along each axis.
"""

import math

from jaxlin.array_types import Matrix
from jaxlin.data.sizes import count_resident_bytes
from jaxlin.host import get_host_memory_budget, require_memory
from jaxlin.tuning.problem import Problem

BYTES_PER_FEATURE_AND_SPLIT = 110  # Moments and scaling in float64, and their temporaries.
BYTES_PER_TERM = 300  # A vocabulary's strings, index and JSON.
BYTES_PER_STORED_VALUE = 24  # Temporaries that rescale, merge and transpose sparse rows.
BYTES_PER_WEIGHT = 16  # The model in float64, on scaled and on raw features.
UNBUDGETED_BYTES = 5e7  # Part of the fixed allowance for Python and JAX.


def estimate_host_bytes(problem: Problem, split_count: int, matrices: list[Matrix]) -> float:
    """Estimates the memory of a fit before its large arrays exist.

    Args:
      problem: The problem, with the features that the fit uses.
      split_count: The number of splits, including that of the final model.
      matrices: The feature matrices that preprocessing created.

    Returns:
      The bytes that count against the budget.

    Raises:
      InputError: If the estimate exceeds the budget.
    """
    data = problem.data
    class_count, feature_count = problem.shape
    term_count = sum(column.width for column in data.schema.columns if column.words) if data.schema else 0
    total_bytes = (
        data.loaded_bytes
        + sum(map(count_resident_bytes, matrices))
        + BYTES_PER_FEATURE_AND_SPLIT * feature_count * (split_count + 1)
        + BYTES_PER_TERM * term_count
        + BYTES_PER_STORED_VALUE * (data.x.nnz if problem.is_sparse else 0)
        + BYTES_PER_WEIGHT * math.prod(problem.shape)
    )
    budgeted_bytes = max(0, total_bytes - UNBUDGETED_BYTES)
    description = f"a fit of {data.rows:,} rows, {feature_count:,} features and {class_count:,} classes"
    require_memory(description, budgeted_bytes, get_host_memory_budget(problem.options.memory_gb))
    return budgeted_bytes
