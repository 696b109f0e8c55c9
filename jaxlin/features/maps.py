"""The common interface of the image feature extractors: pixel rescaling, fitting, batching and serialization."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxlin.array_types import Matrix
from jaxlin.data.dataset import Images
from jaxlin.data.scaling import get_compute_dtype
from jaxlin.data.sparse import to_dense
from jaxlin.data.tensors import to_numpy
from jaxlin.data.values import check_feature_values
from jaxlin.features import hog, patches
from jaxlin.host import WORKER_COUNT, map_with_prefetch

STORAGE_DTYPE = np.float16  # Halves the memory, with a rounding error of a thousandth of a feature's spread.
MAX_SAMPLED_IMAGES = 10_000
MAX_SAMPLED_PIXELS = 2**25
EXTRACTOR_TYPES: dict[str, type[hog.Hog | patches.Patches]] = {
    hog.Hog.name: hog.Hog,
    patches.Patches.name: patches.Patches,
}


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    """A fitted image feature extractor, with the range of its input.

    Attributes:
      kind: The extractor.
      low: The pixel value that is rescaled to 0.
      high: The pixel value that is rescaled to 255.
    """

    kind: hog.Hog | patches.Patches
    low: float
    high: float

    def count_features(self, images: Images) -> int:
        return self.kind.count_features(images.size)

    def iter_feature_blocks(self, x: Matrix, images: Images) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields the row slice and the features of each batch of the flattened images `x`, computed in parallel."""
        batch_size = self.kind.compute_batch_size(images.size)

        def extract_batch(start: int) -> tuple[slice, np.ndarray]:
            rows = slice(start, start + batch_size)
            block = to_numpy(to_dense(x[rows]))
            check_feature_values(block, start)
            batch = _rescale_pixels(images.unflatten_rows(block), self.low, self.high)
            return rows, self.kind(batch).astype(STORAGE_DTYPE)

        return map_with_prefetch(extract_batch, range(0, x.shape[0], batch_size), WORKER_COUNT)

    def serialize_arrays(self) -> dict[str, np.ndarray | int | str | list[float]]:
        """Returns the feature map's entries of `model.npz`."""
        return {"features": self.kind.name, "pixel_range": [self.low, self.high], **self.kind.serialize_arrays()}


def deserialize_feature_map(stored: dict[str, np.ndarray]) -> FeatureMap:
    """Restores a feature map from the entries of `model.npz`. Raises ValueError if a value is out of range."""
    extractor = EXTRACTOR_TYPES[str(stored["features"])].deserialize_arrays(stored)
    for key, value in extractor.serialize_arrays().items():
        if not np.isfinite(value).all():
            raise ValueError(f"its feature map is out of range: {key} must be finite")
        if np.ndim(value) == 0 and value <= 0:
            raise ValueError(f"its feature map is out of range: {key} must be positive, not {value}")
    low, high = stored["pixel_range"].tolist()
    if not low < high:
        raise ValueError(f"its feature map is out of range: pixel_range must be increasing, not {[low, high]}")
    return FeatureMap(extractor, low, high)


def _rescale_pixels(images: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps the range [low, high] linearly to [0, 255], in float32."""
    shifted = images.astype(get_compute_dtype(images.dtype)) - low
    return shifted.astype(np.float32) * (255 / (high - low))


def _infer_pixel_range(sample: np.ndarray) -> tuple[float, float]:
    """Returns (0, 255) if the values are typical of 8-bit images, and otherwise their nonempty range."""
    low = float(sample.min())
    high = float(sample.max())
    if 0 <= low < 128 <= high <= 255:
        return 0, 255
    return low, high if low < high else low + 1


def fit_feature_map(
    name: str, x: Matrix, images: Images, row_indices: np.ndarray, filter_count: int, seed: int
) -> FeatureMap:
    """Fits a feature map to a random sample of the training images, without labels.

    Args:
      name: "hog" or "patches".
      x: Flattened images, shape [N, D].
      images: Their shape and axis order.
      row_indices: The indices of the training rows in `x`.
      filter_count: The dictionary size, for "patches".
      seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    sample_size = min(MAX_SAMPLED_IMAGES, max(1, MAX_SAMPLED_PIXELS // x.shape[1]))
    sample_indices = np.sort(rng.permutation(row_indices)[:sample_size])
    sample = images.unflatten_rows(to_numpy(x[sample_indices]))
    low, high = _infer_pixel_range(sample)
    if name == hog.Hog.name:
        return FeatureMap(hog.create_hog(images.size), low, high)
    downsampling_factor = patches.compute_downsampling_factor(images.size)
    downsampled = patches.downsample_images(_rescale_pixels(sample, low, high), downsampling_factor)
    return FeatureMap(patches.fit_patches(downsampled, filter_count, downsampling_factor, rng), low, high)
