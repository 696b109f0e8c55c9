"""Pilot fits: short, uncertified fits that show whether a smaller lam would improve the model.

They must resolve directions of very small variance within a few passes. A Gram matrix in float64, without damping,
whitens those directions. Without such a matrix, L-BFGS needs more passes to resolve them.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxlin.core.preconditioners import planning
from jaxlin.core.preconditioners.refresh_schedule import INITIAL_STATE, RefreshState
from jaxlin.tuning.solver.settings import SolverSettings

PILOT_TOL = 0.05
# The fit at the smallest lam takes twice as many passes as these three say.
MAX_PASSES_WITHOUT_GRAM_MATRIX = 25
MAX_PASSES_WITH_GRAM_MATRIX = 125  # Most converge within a tenth of this, unless outlying rows dominate the Hessian.
DECISION_PASS = 4
MIN_RELATIVE_DECREASE = 0.01  # Over the second half of the passes before the decision.
MAX_CHEAP_PASS_WORK = 1e8  # In multiply-adds.
MAX_GRAM_COST = 4  # In passes. A more expensive preconditioner is replaced by one matrix for all classes.
REFRESH_INTERVAL = 4  # In multiples of the preconditioner's cost, or in passes if that is less than one.


class Pilot(NamedTuple):
    target_objective: float  # The fit ends once its objective is below this.
    is_bound: bool  # Whether it is the fit at the smallest lam, which bounds the training loss.

    def get_max_passes(self, has_gram_matrix: bool) -> int:
        passes = MAX_PASSES_WITH_GRAM_MATRIX if has_gram_matrix else MAX_PASSES_WITHOUT_GRAM_MATRIX
        return 2 * passes if self.is_bound else passes


def create_pilot_settings(settings: SolverSettings, pilot: Pilot, memory_budget: float) -> SolverSettings:
    """Returns the settings of a pilot fit, whose preconditioner uses at most `memory_budget` bytes."""
    plan = settings.plan
    if planning.estimate_cost_in_passes(plan.initial, settings.shape) > MAX_GRAM_COST:
        plan = plan._replace(initial=planning.plan_shared_preconditioner(settings.shape, True, memory_budget / 2))
    settings = settings._replace(plan=plan, tol=PILOT_TOL, target_objective=pilot.target_objective)
    settings = settings._replace(max_passes=min(settings.max_passes, pilot.get_max_passes(settings.has_gram_matrix)))
    if not settings.has_gram_matrix or math.prod(settings.shape) <= MAX_CHEAP_PASS_WORK:
        return settings
    return settings._replace(pilot_decision_pass=2 * DECISION_PASS if pilot.is_bound else DECISION_PASS)


def can_stop_pilot(settings: SolverSettings, objectives: list[float]) -> bool:
    """Whether a large pilot fit ends early, given its objective after each pass.

    One whose objective decreases has resolved the directions that the Gram matrix whitens. One that stalls continues,
    because outlying rows may dominate that matrix until they are fitted.
    """
    if len(objectives) != settings.pilot_decision_pass:
        return False
    return objectives[-1] < (1 - MIN_RELATIVE_DECREASE) * objectives[len(objectives) // 2 - 1]


def update_pilot_refresh_state(settings: SolverSettings, state: RefreshState) -> RefreshState:
    """A pilot fit refreshes its first preconditioner at fixed intervals, and is too short for an upgraded one."""
    age = 1 if state.is_due else state.age + 1
    interval = REFRESH_INTERVAL * max(1, planning.estimate_cost_in_passes(settings.plan.initial, settings.shape))
    return INITIAL_STATE._replace(is_due=np.bool_(age >= interval), age=age)
