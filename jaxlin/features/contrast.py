"""Contrast normalization of image patches."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jax import Array

CONTRAST_EPSILON = 10  # Added to a patch's variance, for pixel values from 0 to 255.


def normalize_contrast[ArrayT: (np.ndarray, Array)](patches: ArrayT) -> ArrayT:
    """Standardizes each patch of a NumPy or JAX array [..., pixels]."""
    centered = patches - patches.mean(-1, keepdims=True)
    variance = (centered * centered).mean(-1, keepdims=True)
    return centered / (variance + CONTRAST_EPSILON) ** 0.5
