"""Minibatch order. It is a pure function of (seed, step), so a run can resume at any step."""

import dataclasses
import functools
import math

import numpy as np

from jaxlin.options import DescentOptions


@functools.lru_cache(maxsize=1)
def _get_epoch_permutation(row_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(row_count)


@dataclasses.dataclass(frozen=True, eq=False)
class BatchPlan:
    """The batches of a run: consecutive slices of shuffled epochs. A batch may span two epochs."""

    row_indices: np.ndarray  # The training rows.
    batch_size: int
    step_count: int
    seed: int

    @property
    def is_full_batch(self) -> bool:
        return self.batch_size == len(self.row_indices)

    def get_batch_indices(self, first_step: int, step_count: int) -> np.ndarray:
        """Returns the row indices of `step_count` steps from `first_step`, shape [step_count, batch_size]."""
        if self.is_full_batch:
            return np.broadcast_to(self.row_indices, (step_count, self.batch_size))
        row_count = len(self.row_indices)
        start = first_step * self.batch_size
        stop = (first_step + step_count) * self.batch_size
        epoch_slices = []
        for epoch in range(start // row_count, math.ceil(stop / row_count)):
            epoch_start = epoch * row_count
            permutation = _get_epoch_permutation(row_count, self.seed, epoch)
            epoch_slices.append(permutation[max(start - epoch_start, 0) : stop - epoch_start])
        return self.row_indices[np.concatenate(epoch_slices)].reshape(step_count, self.batch_size)


def create_batch_plan(sample_weights: np.ndarray, weight_count: int, options: DescentOptions) -> BatchPlan:
    """Plans batches over the rows of nonzero `sample_weights`, for a model with `weight_count` weights.

    By default a small model takes more steps: they are cheap, and a few epochs would not converge.
    """
    row_indices = np.flatnonzero(sample_weights)
    row_count = len(row_indices)
    batch_sizes = {"vanilla": row_count, "stochastic": 1, "minibatch": options.batch_size}
    batch_size = min(row_count, batch_sizes[options.method])
    default_step_counts = {
        "vanilla": 1000,
        "stochastic": max(30_000, 5 * row_count),
        "minibatch": max(1000, min(4000, 10**6 // weight_count), math.ceil(20 * row_count / batch_size)),
    }
    return BatchPlan(row_indices, batch_size, options.steps or default_step_counts[options.method], options.seed)
