"""Conversion between NumPy, JAX and PyTorch arrays. JAX and PyTorch are used only if they are already imported."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from jaxlin.array_types import DenseArray

if TYPE_CHECKING:
    import torch


def is_jax_array(array: object) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def _is_torch_tensor(array: object) -> TypeGuard[torch.Tensor]:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def is_jax_or_torch_array(array: object) -> bool:
    return is_jax_array(array) or _is_torch_tensor(array)


def get_bfloat16_dtype() -> type:
    import ml_dtypes  # Importing it takes longer than predicting a million rows.

    return ml_dtypes.bfloat16


def to_numpy(array: object) -> np.ndarray:
    """Converts an array-like to a NumPy array, without a copy where possible."""
    if not _is_torch_tensor(array):
        return np.asarray(array)
    torch_module = sys.modules["torch"]
    tensor = array.detach().cpu()
    if tensor.dtype == torch_module.bfloat16:
        return tensor.view(torch_module.int16).numpy().view(get_bfloat16_dtype())
    return tensor.numpy()


def to_array(array: object) -> DenseArray:
    """Returns a JAX array for a JAX array, or for a CUDA tensor if JAX uses a GPU, and otherwise a NumPy array."""
    if jax := sys.modules.get("jax"):
        if isinstance(array, jax.Array):
            return array
        if _is_torch_tensor(array) and array.is_cuda and jax.default_backend() == "gpu":
            return jax.numpy.from_dlpack(array.detach().contiguous())
    return to_numpy(array)
