"""Dimensionality reduction by QR decomposition, for problems with fewer rows than features.

By the representer theorem, the optimal weights lie in the span of the rows. An orthogonal transformation changes
neither the scores nor the penalty, so a problem with n rows has the same objective and duality gap on n features.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

LAPACK_BLOCK_SIZE = 32  # The number of columns that LAPACK factors at a time.


class OrthogonalFactor(NamedTuple):
    """The Q of a QR decomposition, in the compact WY representation of LAPACK's `dgeqrt`."""

    reflectors: np.ndarray  # Householder vectors, shape [features, rows].
    triangular_factors: np.ndarray


def reduce_features(z: np.ndarray) -> tuple[np.ndarray, OrthogonalFactor | None]:
    """Expresses the rows of `z` in an orthonormal basis of their span.

    Args:
      z: Scaled features, shape [rows, features]. May be overwritten.

    Returns:
      The coordinates, shape [rows, min(rows, features)], and the basis, or None if `z` is returned unchanged.
    """
    row_count, feature_count = z.shape
    if row_count >= feature_count:
        return z, None
    reflectors, triangular_factors, _ = lapack.dgeqrt(min(LAPACK_BLOCK_SIZE, row_count), z.T, overwrite_a=True)
    return np.tril(reflectors[:row_count].T), OrthogonalFactor(reflectors, triangular_factors)


def expand_weights(basis: OrthogonalFactor | None, w: np.ndarray, feature_count: int) -> np.ndarray:
    """Maps weights on the coordinates of `reduce_features` back to the original features.

    Args:
      basis: The basis from `reduce_features`.
      w: Weights, shape [classes, coordinates]. Additional columns are padding and are ignored.
      feature_count: The original number of features.

    Returns:
      Weights, shape [classes, feature_count].
    """
    if basis is None:
        return w[:, :feature_count]
    coordinate_count = basis.reflectors.shape[1]
    padded_w = np.zeros((len(w), feature_count))
    padded_w[:, :coordinate_count] = w[:, :coordinate_count]
    return lapack.dgemqrt(*basis, padded_w.T, overwrite_c=True)[0].T
