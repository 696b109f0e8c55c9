"""One iteration of a line search on a convex function: accept the trial point, extrapolate, or backtrack.

Near the optimum, function values differ by less than their rounding error, but directional derivatives remain
accurate. The approximate Wolfe test uses those: if a convex function has a negative slope at the trial point, it has
decreased over the whole step.

References:
  Hager and Zhang, A new conjugate gradient method with guaranteed descent and an efficient line search, 2005.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

MAX_ITERATIONS = 25
ARMIJO_COEFFICIENT = 1e-4  # The required fraction of the decrease that the initial slope predicts.
# A slope above this fraction of its initial magnitude indicates a linear region, as between the breakpoints of a hinge.
CURVATURE_COEFFICIENT = 0.99

# The length of the next step, relative to the previous one.
MAX_EXTRAPOLATION_FACTOR = 7
MIN_BACKTRACK_FACTOR = 0.02
MAX_BACKTRACK_FACTOR = 0.8
NONFINITE_BACKTRACK_FACTOR = 0.1  # After a trial point where the function is not finite.


class LineSearchState(NamedTuple):
    upper_bound: Array  # The distance to a point that is known to overshoot, relative to the trial step.
    iteration_count: Array


class LineSearchResult(NamedTuple):
    is_accepted: Array  # Whether the trial point becomes the accepted point.
    should_continue: Array  # Whether the next trial point is on the same line.
    step_factor: Array  # If so, its distance from the accepted point, relative to the previous step.
    state: LineSearchState
    is_rounding_limited: Array  # Whether the two function values are equal within rounding error.


def init_state(dtype: jnp.dtype) -> LineSearchState:
    return LineSearchState(jnp.full((), jnp.inf, dtype), jnp.int32(0))


def _minimize_cubic_interpolant(value_change: Array, initial_slope: Array, trial_slope: Array) -> Array:
    """Returns the minimizer of the cubic that matches both values and both slopes, as a fraction of the step."""
    # Normalize the initial slope to -1, so that the squares stay in the range of float32.
    value_change = value_change / -initial_slope
    trial_slope = trial_slope / -initial_slope
    d1 = trial_slope - 1 - 3 * value_change
    d2 = jnp.sqrt(d1**2 + trial_slope)
    return 1 - (trial_slope + d2 - d1) / (trial_slope + 1 + 2 * d2)


def evaluate_trial(
    state: LineSearchState, value: Array, value_change: Array, initial_slope: Array, trial_slope: Array
) -> LineSearchResult:
    """Applies the Armijo and approximate Wolfe tests to a trial point, and chooses the next step length.

    Args:
      state: The state of the current line search.
      value: The function value at the accepted point.
      value_change: The value at the trial point minus `value`.
      initial_slope: The inner product of the step and the gradient at the accepted point.
      trial_slope: The inner product of the step and the gradient at the trial point.
    """
    rounding_error = 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    is_descent_direction = initial_slope < 0
    is_armijo_met = value_change <= ARMIJO_COEFFICIENT * initial_slope - rounding_error
    is_approximate_wolfe_met = (value_change <= rounding_error) & (trial_slope < -initial_slope / 2)
    has_sufficient_decrease = is_armijo_met | is_approximate_wolfe_met
    is_eligible = is_descent_direction & jnp.isfinite(trial_slope + value_change)
    is_accepted = is_eligible & ((trial_slope <= 0) | has_sufficient_decrease)
    can_continue = is_descent_direction & (state.iteration_count < MAX_ITERATIONS)
    should_continue = can_continue & (~is_accepted | (trial_slope < CURVATURE_COEFFICIENT * initial_slope))

    minimizer = _minimize_cubic_interpolant(value_change, initial_slope, trial_slope)
    backtrack_factor = jnp.where(
        jnp.isfinite(minimizer),
        jnp.clip(minimizer, MIN_BACKTRACK_FACTOR, MAX_BACKTRACK_FACTOR),
        NONFINITE_BACKTRACK_FACTOR,
    )
    upper_bound = jnp.where(is_accepted, state.upper_bound - 1, 1)
    step_factor = jnp.where(is_accepted, jnp.minimum(MAX_EXTRAPOLATION_FACTOR, upper_bound / 2), backtrack_factor)
    return LineSearchResult(
        is_accepted=is_accepted,
        should_continue=should_continue,
        step_factor=step_factor,
        state=LineSearchState(upper_bound / step_factor, state.iteration_count + 1),
        is_rounding_limited=jnp.abs(value_change) <= rounding_error,
    )
