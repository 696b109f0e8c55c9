"""A line search over scalar multiples of the final weights. It detects weights that a poor eta left badly scaled."""

import math
from collections.abc import Callable, Sequence

SCALE_BASE = 2.5
MAX_EXPONENT = 9
EXPONENTS = sorted(range(-MAX_EXPONENT, MAX_EXPONENT + 1), key=abs)


def _find_candidate_exponents(objectives: dict[int, float]) -> list[int]:
    """Returns the unevaluated exponents in the bracket around the best one. By convexity, no other can be lower."""
    best = min(objectives, key=objectives.__getitem__, default=0)
    lower_bound = max((exponent for exponent in objectives if exponent < best), default=-math.inf)
    upper_bound = min((exponent for exponent in objectives if exponent > best), default=math.inf)
    return [exponent for exponent in EXPONENTS if lower_bound < exponent < upper_bound and exponent not in objectives]


def find_min_objective(
    objective: float, compute_losses: Callable[[list[float]], Sequence[float]], batch_size: int
) -> float:
    """Minimizes the objective over the scale factors `SCALE_BASE**exponent`.

    Args:
      objective: The objective at the unscaled weights.
      compute_losses: Returns the loss at each of `batch_size` scale factors, in one pass over the data.
      batch_size: The number of scale factors per call of `compute_losses`.

    Returns:
      The lowest objective found.
    """
    objectives: dict[int, float] = {}
    penalty = 0.0
    while exponents := _find_candidate_exponents(objectives)[:batch_size]:
        factors = [SCALE_BASE**exponent for exponent in exponents]
        losses = compute_losses(factors + factors[-1:] * (batch_size - len(factors)))
        if not objectives:
            penalty = objective - losses[0]  # The first factor is 1.
        for exponent, factor, loss in zip(exponents, factors, losses, strict=False):
            objectives[exponent] = math.inf if math.isnan(loss) else loss + penalty * factor**2
    return min(objective, *objectives.values())
