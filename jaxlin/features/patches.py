"""Features from a dictionary of whitened image patches, learned without labels by spherical k-means.

References:
  Coates, Lee and Ng, An analysis of single-layer networks in unsupervised feature learning, 2011.
"""

import dataclasses
import math
from typing import ClassVar

import numpy as np

from jaxlin.features.contrast import normalize_contrast

MAX_PATCH_SIZE = 6  # The side length, in pixels.
TARGET_IMAGE_SIZE = 32  # The approximate length of the shorter side after downsampling, in pixels.
REGIONS_PER_SIDE = 3  # Adjacent pooling regions overlap by half, which gains 1.5 points of accuracy on CIFAR-10.
WHITENING_EPSILON = 0.1  # Added to the eigenvalues of the covariance.
KMEANS_ITERATIONS = 10
MIN_SAMPLED_PATCHES = 50_000
SAMPLED_PATCHES_PER_FILTER = 50


@dataclasses.dataclass(frozen=True, eq=False)
class Patches:
    """A patch feature extractor. In its methods, `image_size` is (height, width, channels).

    Attributes:
      filters: The centroids multiplied by the whitening matrix, shape [filters, patch size, patch size, channels].
      offsets: The bias of each filter, shape [filters].
      shrink: The factor by which images are downsampled first.
      regions: The number of pooling regions per side.
    """

    filters: np.ndarray
    offsets: np.ndarray
    downsampling_factor: int
    regions: int
    name: ClassVar[str] = "patches"

    def serialize_arrays(self) -> dict[str, np.ndarray | int]:
        return {
            "patches_filters": self.filters,
            "patches_offsets": self.offsets,
            "patches_shrink": self.downsampling_factor,
            "patches_regions": self.regions,
        }

    @classmethod
    def deserialize_arrays(cls, stored: dict[str, np.ndarray]) -> "Patches":
        return cls(
            filters=stored["patches_filters"],
            offsets=stored["patches_offsets"],
            downsampling_factor=int(stored["patches_shrink"]),
            regions=int(stored["patches_regions"]),
        )

    def count_features(self, image_size: tuple[int, ...]) -> int:
        return 2 * self.regions**2 * len(self.filters)

    def compute_batch_size(self, image_size: tuple[int, ...]) -> int:
        return max(1, 2**16 // (image_size[0] * image_size[1]))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Maps float32 images [N, height, width, channels], with values from 0 to 255, to features [N, D]."""
        from jaxlin.features.responses import compute_pooled_responses  # Only a model with patches imports JAX.

        downsampled = downsample_images(images, self.downsampling_factor)
        # Padding the last batch to the full size avoids a recompilation.
        padding = max(0, self.compute_batch_size(images.shape[1:]) - len(images))
        padded = np.pad(downsampled, ((0, padding), (0, 0), (0, 0), (0, 0)))
        features = compute_pooled_responses(self.regions, padded, self.filters, self.offsets)
        return np.asarray(features)[: len(images)]


def downsample_images(images: np.ndarray, factor: int) -> np.ndarray:
    """Average-pools images [N, height, width, channels] over `factor` x `factor` pixels, cropping any remainder."""
    if factor <= 1:
        return images
    image_count, height, width, channel_count = images.shape
    cropped = images[:, : height - height % factor, : width - width % factor]
    return cropped.reshape(image_count, height // factor, factor, -1, factor, channel_count).mean((2, 4))


def compute_downsampling_factor(image_size: tuple[int, ...]) -> int:
    return max(1, round(min(image_size[:2]) / TARGET_IMAGE_SIZE))


def _sample_patches(images: np.ndarray, patch_size: int, patch_count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns flattened patches, sampled uniformly with replacement, shape [patch_count, pixels]."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (patch_size, patch_size), (1, 2))
    indices = tuple(rng.integers(length, size=patch_count) for length in windows.shape[:3])
    return np.moveaxis(windows[indices], 1, -1).reshape(patch_count, -1)


def _compute_zca_matrix(centered: np.ndarray) -> np.ndarray:
    """Returns the ZCA whitening matrix, which unlike PCA whitening preserves the spatial structure of patches."""
    covariance = (centered.T @ centered).astype(float) / len(centered)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return (eigenvectors / np.sqrt(eigenvalues + WHITENING_EPSILON) @ eigenvectors.T).astype(np.float32)


def _fit_spherical_kmeans(whitened: np.ndarray, centroid_count: int, rng: np.random.Generator) -> np.ndarray:
    """Fits unit-norm centroids such that each patch is close to a multiple of one of them.

    The update is damped, so the centroid of an empty cluster is unchanged.

    Args:
      whitened: Whitened patches, shape [patches, pixels].
      centroid_count: The number of centroids.
      rng: The generator for the initial centroids.

    Returns:
      The centroids, shape [centroid_count, pixels].
    """
    from scipy import sparse

    patch_count, pixel_count = whitened.shape
    centroids = rng.normal(size=(centroid_count, pixel_count)).astype(np.float32)
    for _ in range(KMEANS_ITERATIONS):
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
        blocks = np.array_split(whitened, math.ceil(patch_count * centroid_count / 2**19))
        assignments = np.concatenate([np.abs(block @ centroids.T).argmax(1) for block in blocks])
        projections = np.einsum("ij,ij->i", whitened, centroids[assignments])
        codes = sparse.coo_array((projections, (assignments, np.arange(patch_count))), (centroid_count, patch_count))
        centroids += codes @ whitened
    return centroids / np.linalg.norm(centroids, axis=1, keepdims=True)


def fit_patches(images: np.ndarray, filter_count: int, downsampling_factor: int, rng: np.random.Generator) -> Patches:
    """Learns a patch dictionary.

    Args:
      images: Training images that are already downsampled, shape [N, height, width, channels].
      filter_count: The dictionary size.
      downsampling_factor: The factor by which `images` were downsampled.
      rng: The generator for patch sampling and initialization.
    """
    shorter_side = min(images.shape[1:3])
    patch_size = min(MAX_PATCH_SIZE, shorter_side, max(2, shorter_side // 3 + 1))
    patch_count = max(MIN_SAMPLED_PATCHES, SAMPLED_PATCHES_PER_FILTER * filter_count)
    patches = normalize_contrast(_sample_patches(images, patch_size, patch_count, rng))
    mean = patches.mean(0)
    centered = patches - mean
    zca_matrix = _compute_zca_matrix(centered)
    filters = _fit_spherical_kmeans(centered @ zca_matrix, filter_count, rng) @ zca_matrix
    return Patches(
        filters=filters.reshape(filter_count, patch_size, patch_size, -1),
        offsets=-filters @ mean,
        downsampling_factor=downsampling_factor,
        regions=REGIONS_PER_SIDE,
    )
