"""Priority sampling: selects a fixed number of rows by curvature, with weights that make their sum unbiased.

References:
  Duffield, Lund and Thorup, Priority sampling for estimation of arbitrary subset sums, 2007.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlin.core.preconditioners.planning import HessianStructure, PreconditionerSpec

FIBONACCI_HASH_MULTIPLIER = np.uint32(2654435769)  # 2**32 divided by the golden ratio.


class RowSample(NamedTuple):
    """S sampled rows for each of M matrices."""

    rows: Array  # [M, S]: row indices.
    weights: Array  # [M, S]. Their expected sum is the total curvature of all rows.
    extrapolated_weight: Array  # [M]: the part of that sum that represents rows outside the sample.
    pair_signs: Array | None = None  # [M, S, C], for the full Hessian: 1 at the incorrect class and -1 at the label.


def _hash_to_uniform(indices: Array) -> Array:
    """Maps indices to a low-discrepancy sequence in (0, 1]. Its irrational step avoids aliasing with periodic data."""
    return ((indices.astype(jnp.uint32) + 1) * FIBONACCI_HASH_MULTIPLIER).astype(jnp.float32) / 2.0**32


def _sample_by_priority(sample_size: int, curvature: Array, scale: float) -> RowSample:
    """Samples from each row of `curvature` [M, N], and multiplies the weights by `scale`."""
    priorities = curvature / _hash_to_uniform(lax.broadcasted_iota(jnp.int32, curvature.shape, 1))
    priorities = jnp.pad(priorities, ((0, 0), (0, max(0, sample_size - curvature.shape[1]))))
    priorities, indices = lax.top_k(priorities, sample_size)
    # The last element only sets the threshold. It is masked, because slicing it off makes XLA sort all rows.
    is_sampled = lax.broadcasted_iota(jnp.int32, indices.shape, 1) < sample_size - 1
    exact_weights = jnp.where(is_sampled, scale * priorities * _hash_to_uniform(indices), 0)
    threshold = scale * priorities.min(1, keepdims=True)
    weights = jnp.where(is_sampled, jnp.maximum(exact_weights, threshold), 0)
    return RowSample(jnp.minimum(indices, curvature.shape[1] - 1), weights, (weights - exact_weights).sum(1))


def sample_rows(spec: PreconditionerSpec, class_count: int, curvature: Array, labels: Array) -> RowSample:
    """Samples the rows of each matrix of a preconditioner or, for the full Hessian, the (row, class) pairs.

    Args:
      spec: The structure of the Hessian approximation, and the sample size.
      class_count: The number of classes, C.
      curvature: The Hessian weights of all rows, shape [K, C, N], [C, N] or [1, N].
      labels: Class indices, shape [N]. Only the full Hessian needs them.
    """
    if spec.structure != HessianStructure.FULL:
        if curvature.ndim == 3:
            curvature = curvature.mean(0)
        if spec.structure != HessianStructure.BLOCK_DIAGONAL:
            curvature = curvature.sum(0, keepdims=True)
        # Search directions sum to zero over classes. In that subspace, the curvature is C / (C - 1) times the diagonal.
        return _sample_by_priority(spec.row_count, curvature, len(curvature) / (class_count - 1))
    sample = _sample_by_priority(spec.row_count, curvature.reshape(len(curvature), -1), 1)
    class_indices = lax.div(sample.rows, jnp.int32(len(labels)))
    row_indices = lax.rem(sample.rows, jnp.int32(len(labels)))
    class_iota = lax.broadcasted_iota(jnp.int32, (*row_indices.shape, class_count), 2)
    class_one_hot = (class_iota == class_indices[:, :, None]).astype(jnp.float32)
    pair_signs = class_one_hot - (class_iota == labels[row_indices][:, :, None])
    return sample._replace(rows=row_indices, pair_signs=pair_signs)
