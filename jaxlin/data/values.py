"""Validation of feature values: finding the first one that is NaN, infinite or too large."""

import numpy as np

from jaxlin.array_types import Matrix
from jaxlin.data import sparse
from jaxlin.data.tensors import to_numpy
from jaxlin.errors import InputError

MAX_ABS_VALUE = 1e18  # Its square does not overflow float32.


def _passes_fast_check(block: np.ndarray) -> bool:
    """Returns True only if all values are valid. False is inconclusive.

    Without the sign bit, the bit patterns of floats are ordered by magnitude, with NaN last. For 16-bit floats, an
    integer comparison is faster than a float comparison.
    """
    if block.dtype.kind in "biu":
        return block.dtype.itemsize < 8
    unsigned_dtype = np.dtype(f"u{block.dtype.itemsize}")
    magnitude_mask = np.iinfo(unsigned_dtype).max >> 1
    limit = np.array(np.finfo(np.float16).max if block.dtype == np.float16 else MAX_ABS_VALUE / 2, block.dtype)
    return bool((block.view(unsigned_dtype) & magnitude_mask).max() <= limit.view(unsigned_dtype))


def _find_invalid_value(block: np.ndarray, allow_missing: bool) -> tuple[int, int, str] | None:
    """Returns the row index, column index and description of the first invalid value, or None."""
    if not block.size or _passes_fast_check(block):
        return None
    block = block.astype(float)
    is_invalid = (np.abs(block) > MAX_ABS_VALUE) | (np.isnan(block) & (not allow_missing))
    if not is_invalid.any():
        return None
    row, column = np.argwhere(is_invalid)[0].tolist()
    value = block[row, column]
    if np.isnan(value):
        return row, column, "NaN"
    return row, column, "infinite" if np.isinf(value) else f"too large ({value:g})"


def check_feature_values(x: Matrix, first_row: int = 0, allow_missing: bool = False) -> None:
    """Raises InputError for the first value that is NaN, infinite, or larger in magnitude than MAX_ABS_VALUE.

    Args:
      x: Dense or sparse features, shape [N, D].
      first_row: The index of `x[0]` in the whole dataset, for the error message.
      allow_missing: Whether NaN is valid.
    """
    values = x.data[:, None] if sparse.is_sparse(x) else x
    step = max(1, 2**18 // values.shape[1])
    for start in range(0, len(values), step):
        if invalid := _find_invalid_value(to_numpy(values[start : start + step]), allow_missing):
            row, column, description = invalid
            row += start
            if sparse.is_sparse(x):  # `row` is an index into the stored values.
                column = x.indices[row]
                row = int(np.searchsorted(x.indptr, row, "right")) - 1
            raise InputError(f"the value in row {first_row + row}, feature {column} (from 0) is {description}")
