"""Convolution of images with a patch dictionary, soft-threshold activation and average pooling, in JAX."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.compilation.programs import cached_jit
from jaxlin.core.objective import matmul
from jaxlin.features.contrast import normalize_contrast

ACTIVATION_THRESHOLD = 0.5

# A CPU processes microbatches of images whose filter responses fit in its cache.
CPU_CACHE_RESPONSES = 2**16
MIN_MICROBATCH_LIMIT = 4
MAX_MICROBATCH_LIMIT = 8


def _extract_patches(images: Array, patch_size: int, cells_per_side: int) -> Array:
    """Extracts every patch, grouped by its position within a cell of a square grid.

    The images are edge-padded, so that all cells have the same size.

    Returns:
      The patches, shape [positions per cell, images * cells, pixels].
    """
    image_count, height, width, _ = images.shape
    cell_height = math.ceil((height - patch_size + 1) / cells_per_side)
    cell_width = math.ceil((width - patch_size + 1) / cells_per_side)
    grid_height = cells_per_side * cell_height
    grid_width = cells_per_side * cell_width
    bottom_padding = grid_height + patch_size - 1 - height
    right_padding = grid_width + patch_size - 1 - width
    images = jnp.pad(images, ((0, 0), (0, bottom_padding), (0, right_padding), (0, 0)), "edge")
    shifted_images = [
        images[:, row : row + grid_height, column : column + grid_width]
        for row in range(patch_size)
        for column in range(patch_size)
    ]
    patches = jnp.concatenate(shifted_images, axis=3)
    patches = patches.reshape(image_count, cells_per_side, cell_height, cells_per_side, cell_width, -1)
    return patches.transpose(2, 4, 0, 1, 3, 5).reshape(cell_height * cell_width, image_count * cells_per_side**2, -1)


def _pool_microbatch(images: Array, filters: Array, offsets: Array, regions_per_side: int) -> Array:
    """Sums the activations in each cell, and then in each overlapping region of 2 x 2 cells."""
    cells_per_side = regions_per_side + 1
    patches = normalize_contrast(_extract_patches(images, filters.shape[1], cells_per_side))
    weights = filters.reshape(len(filters), -1).T

    def accumulate_activations(sums: tuple[Array, Array], position_patches: Array) -> tuple[tuple[Array, Array], None]:
        positive_sums, negative_sums = sums
        responses = matmul(position_patches, weights) + offsets[None, :]
        positive_sums = positive_sums + jax.nn.relu(responses - ACTIVATION_THRESHOLD)
        negative_sums = negative_sums + jax.nn.relu(-responses - ACTIVATION_THRESHOLD)
        return (positive_sums, negative_sums), None

    zeros = jnp.zeros((patches.shape[1], len(filters)), patches.dtype)
    sums, _ = lax.scan(accumulate_activations, (zeros, zeros), patches)
    cell_sums = jnp.concatenate(sums, axis=1).reshape(len(images), cells_per_side, cells_per_side, -1)
    region_sums = cell_sums[:, :-1, :-1] + cell_sums[:, :-1, 1:] + cell_sums[:, 1:, :-1] + cell_sums[:, 1:, 1:]
    return jnp.sqrt(region_sums / (4 * len(patches))).reshape(len(images), -1)


@functools.partial(cached_jit, static_count=1, call_frequency=CallFrequency.HIGH)
def compute_pooled_responses(regions_per_side: int, images: Array, filters: Array, offsets: Array) -> Array:
    """Computes patch features.

    Args:
      regions_per_side: The number of pooling regions per side, R.
      images: Downsampled images, shape [N, height, width, channels].
      filters: The dictionary, shape [F, patch size, patch size, channels].
      offsets: The bias of each filter, shape [F].

    Returns:
      For each region, the square root of the mean of `relu(response - ACTIVATION_THRESHOLD)` for each filter, and then
      the same for the negated responses, shape [N, R * R * 2 * F].
    """
    if jax.default_backend() != "cpu":
        return _pool_microbatch(images, filters, offsets, regions_per_side)
    image_count = len(images)
    images_in_cache = CPU_CACHE_RESPONSES // ((regions_per_side + 1) ** 2 * len(filters))
    size_limit = min(max(images_in_cache, MIN_MICROBATCH_LIMIT), MAX_MICROBATCH_LIMIT)
    microbatch_size = max(size for size in range(1, size_limit + 1) if image_count % size == 0)
    microbatches = images.reshape(-1, microbatch_size, *images.shape[1:])
    features = lax.map(lambda batch: _pool_microbatch(batch, filters, offsets, regions_per_side), microbatches)
    return features.reshape(image_count, -1)
