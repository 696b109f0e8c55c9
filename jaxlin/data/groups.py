"""Group identifiers. All rows of a group must be in the same split."""

import numpy as np

from jaxlin.data.labels import normalize_text
from jaxlin.errors import InputError, format_items


def normalize_groups(groups: np.ndarray) -> list[str]:
    """Returns identifiers that are comparable across files, regardless of dtype, letter case and whitespace."""
    values, indices = np.unique(groups, return_inverse=True)
    return np.array([normalize_text(str(value)) for value in values.tolist()], object)[indices].tolist()


def require_disjoint_groups(
    training_groups: np.ndarray, held_out_groups: np.ndarray, description: str, hint: str
) -> None:
    """Raises InputError if a group is in both arrays. The message calls the held-out rows `description`."""
    overlap = set(normalize_groups(np.unique(training_groups))) & set(normalize_groups(np.unique(held_out_groups)))
    if overlap:
        raise InputError(
            f"the groups {format_items(sorted(overlap), 3)} are in both the training rows and {description}; {hint}"
        )
