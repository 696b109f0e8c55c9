"""Zero columns that let problems of different widths share compiled programs. The optimum is unchanged."""

import dataclasses

import numpy as np

from jaxlin.data.schema import Column
from jaxlin.tuning.problem import Problem

SMALL_ROW_COUNT = 1024  # Up to this, a pass is mostly call overhead, and a compilation takes far longer than a fit.
SHARED_WIDTHS = (8, 16, 32)


def get_shared_width(problem: Problem) -> int:
    """Returns the padded feature count of a small problem, and the unchanged count of any other problem."""
    row_count, width = problem.data.x.shape
    if row_count > SMALL_ROW_COUNT:
        return width
    return min((shared for shared in SHARED_WIDTHS if shared >= width), default=width)


def pad_features(problem: Problem, width: int) -> Problem:
    """Appends zero columns up to `width`. Sparse rows are not padded, nor are images, whose width is fixed."""
    data = problem.data
    padding = width - data.x.shape[1]
    if padding <= 0 or data.images or problem.is_sparse:
        return problem
    x = data.x.__array_namespace__().pad(data.x, ((0, 0), (0, padding)))
    schema = data.schema and data.schema._replace(columns=(*data.schema.columns, Column("", length=padding)))
    origin = None if problem.origin is None else np.pad(problem.origin, (0, padding))
    return dataclasses.replace(
        problem, data=dataclasses.replace(data, x=x, schema=schema), padding_width=padding, origin=origin
    )
