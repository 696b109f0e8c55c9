"""Histograms of oriented gradients (HOG), as scikit-image computes them, followed by a color histogram.

References:
  Dalal and Triggs, Histograms of oriented gradients for human detection, 2005.
"""

import dataclasses
from typing import ClassVar

import numpy as np

ORIENTATIONS = 9
CELLS_PER_SHORTER_SIDE = 8
L2_HYS_CLIP = 0.2
L2_HYS_EPSILON = 1e-5
COLOR_BINS = {1: 16, 2: 8, 3: 4, 4: 3}  # Bins per channel, by channel count.


@dataclasses.dataclass(frozen=True)
class Hog:
    """A HOG feature extractor. In its methods, `image_size` is (height, width, channels)."""

    cell: int  # The side length of a cell, in pixels.
    name: ClassVar[str] = "hog"

    def serialize_arrays(self) -> dict[str, np.ndarray | int]:
        return {"hog_cell": self.cell}

    @classmethod
    def deserialize_arrays(cls, stored: dict[str, np.ndarray]) -> "Hog":
        return cls(cell=int(stored["hog_cell"]))

    def compute_grid_shapes(self, image_size: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the (rows, columns) of cells in an image, and in a normalization block."""
        cell_rows = image_size[0] // self.cell
        cell_columns = image_size[1] // self.cell
        return (cell_rows, cell_columns), (min(2, cell_rows), min(2, cell_columns))

    def count_features(self, image_size: tuple[int, ...]) -> int:
        (cell_rows, cell_columns), (block_height, block_width) = self.compute_grid_shapes(image_size)
        block_count = (cell_rows - block_height + 1) * (cell_columns - block_width + 1)
        channel_count = image_size[2]
        return block_count * block_height * block_width * ORIENTATIONS + COLOR_BINS[channel_count] ** channel_count

    def compute_batch_size(self, image_size: tuple[int, ...]) -> int:
        return max(1, 2**16 // (image_size[0] * image_size[1]))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Maps float32 images [N, height, width, channels], with values from 0 to 255, to features [N, D]."""
        planes = np.ascontiguousarray(np.moveaxis(images, 3, 0))
        grid_shape, block_shape = self.compute_grid_shapes(images.shape[1:])
        magnitudes, orientation_bins = _compute_gradients(planes)
        histograms = _compute_cell_histograms(magnitudes, orientation_bins, self.cell, grid_shape)
        return np.concatenate([_normalize_blocks(histograms, block_shape), _compute_color_histograms(planes)], axis=1)


def create_hog(image_size: tuple[int, ...]) -> Hog:
    shorter_side = min(image_size[:2])
    return Hog(cell=min(shorter_side, max(2, round(shorter_side / CELLS_PER_SHORTER_SIDE))))


def _compute_gradients(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Computes each pixel's gradient by central differences, in the channel where its magnitude is largest.

    Args:
      planes: Images, shape [channels, N, height, width].

    Returns:
      The magnitudes and the orientation bin indices, each of shape [N, height, width].
    """
    dy, dx = np.zeros((2, *planes.shape), np.float32)
    dy[:, :, 1:-1] = planes[:, :, 2:] - planes[:, :, :-2]
    dx[..., 1:-1] = planes[..., 2:] - planes[..., :-2]
    squared_magnitudes = dy * dy + dx * dx
    for channel in range(1, len(planes)):
        is_larger = squared_magnitudes[channel] > squared_magnitudes[0]
        for values in (dy, dx, squared_magnitudes):
            values[0] = np.where(is_larger, values[channel], values[0])
    # Orientations are unsigned: opposite gradients have the same angle, in [0, pi).
    angles = np.arctan2(np.abs(dy[0]), np.where(dy[0] == 0, 1, np.sign(dy[0]) * dx[0]))
    orientation_bins = np.minimum((angles * (ORIENTATIONS / np.pi)).astype(np.int32), ORIENTATIONS - 1)
    return np.sqrt(squared_magnitudes[0]), orientation_bins


def _compute_cell_histograms(
    magnitudes: np.ndarray, orientation_bins: np.ndarray, cell_size: int, grid_shape: tuple[int, int]
) -> np.ndarray:
    """Returns histograms [N, *grid_shape, ORIENTATIONS]. Pixels beyond the last complete cell are ignored."""
    cell_rows, cell_columns = grid_shape
    image, row, column = np.ogrid[: len(magnitudes), : cell_rows * cell_size, : cell_columns * cell_size]
    crop = np.s_[:, : row.size, : column.size]
    cell_indices = (image * cell_rows + row // cell_size) * cell_columns + column // cell_size
    bin_indices = cell_indices * ORIENTATIONS + orientation_bins[crop]
    shape = (len(magnitudes), *grid_shape, ORIENTATIONS)
    sums = np.bincount(bin_indices.ravel(), magnitudes[crop].ravel(), np.prod(shape))
    return sums.reshape(shape) / cell_size**2


def _normalize_l2(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(np.einsum("...i,...i", values, values) + L2_HYS_EPSILON**2)[..., None]


def _normalize_blocks(histograms: np.ndarray, block_shape: tuple[int, int]) -> np.ndarray:
    """Applies L2-Hys normalization to each overlapping block of cells, and flattens the blocks of each image."""
    windows = np.lib.stride_tricks.sliding_window_view(histograms.astype(np.float32), block_shape, (1, 2))
    blocks = np.moveaxis(windows, 3, -1).reshape(*windows.shape[:3], -1)
    clipped = np.minimum(_normalize_l2(blocks), L2_HYS_CLIP)
    return _normalize_l2(clipped).reshape(len(blocks), -1)


def _compute_color_histograms(planes: np.ndarray) -> np.ndarray:
    """Returns the square root of each image's normalized joint color histogram, shape [N, bins ** channels]."""
    channel_count, image_count = planes.shape[:2]
    bin_count = COLOR_BINS[channel_count]
    bin_indices = np.arange(image_count, dtype=np.int32)[:, None, None]
    for channel_bins in np.clip(planes * (bin_count / 256), 0, bin_count - 1).astype(np.int32):
        bin_indices = bin_indices * bin_count + channel_bins
    counts = np.bincount(bin_indices.ravel(), minlength=image_count * bin_count**channel_count)
    return np.sqrt(counts.reshape(image_count, -1) / planes[0, 0].size, dtype=np.float32)
