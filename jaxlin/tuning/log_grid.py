"""The logarithmic hyperparameter grid ..., 0.1, 0.3, 1, 3, 10, ...

Consecutive grid indices are half a decade apart, and index 0 has the value 1.
"""

import math


def get_grid_index(value: float) -> int:
    """Returns the index of the grid point nearest to `value`."""
    return round(2 * math.log10(value))


def get_grid_value(index: int) -> float:
    exponent, is_odd = divmod(index, 2)
    return float(f"{3 if is_odd else 1}e{exponent}")  # Multiplication would give 0.30000000000000004.


def round_to_grid(value: float, offset: int = 0) -> float:
    """Returns the grid value that is `offset` indices above the grid point nearest to `value`."""
    return get_grid_value(get_grid_index(value) + offset)
