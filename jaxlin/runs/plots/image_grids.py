"""Grids of small images: class templates, learned patches and example images."""

import math
from pathlib import Path

import matplotlib
import numpy as np

from jaxlin.features.hog import ORIENTATIONS, Hog
from jaxlin.features.patches import Patches
from jaxlin.model.classifier import Model
from jaxlin.runs.plots.plot_style import create_plot, truncate_end

MAX_TEMPLATES = 100
MAX_PATCHES = 512


def _scale_to_unit_range(images: np.ndarray) -> np.ndarray:
    low = float(images.min())
    high = float(images.max())
    return (images - np.float32(low)) / ((high - low) or 1)


def _plot_grid(
    path: Path,
    title: str,
    tiles: dict[int, np.ndarray],
    captions: dict[int, str],
    column_count: int,
    is_signed: bool = False,
) -> None:
    """Plots the tiles as one composite image, which renders faster than a subplot for each.

    Args:
      path: The PNG file to write.
      title: The plot's title.
      tiles: Images of shape [height, width, channels] with values in [0, 1], keyed by row-major cell index.
      captions: The text above a cell, keyed like `tiles`.
      column_count: The number of grid columns.
      is_signed: Whether 0.5 represents zero. Single-channel tiles then get a diverging colormap.
    """
    height, width, channel_count = next(iter(tiles.values())).shape
    zoom = max(1, 120 // max(height, width))
    height *= zoom
    width *= zoom
    cell_width = max(width, height) * 1.1
    caption_line_count = max(caption.count("\n") + 1 for caption in captions.values())
    caption_height = math.ceil(cell_width * 0.17 * caption_line_count)
    has_captions_on_every_row = max(captions) >= column_count
    cell_height = height + math.ceil(cell_width * 0.07) + (caption_height if has_captions_on_every_row else 0)
    row_count = max(tiles) // column_count + 1
    grid_height = row_count * cell_height + (0 if has_captions_on_every_row else caption_height)
    grid_width = math.ceil(column_count * cell_width)
    grid = np.full((grid_height, grid_width, 3), 255, np.uint8)

    def locate_tile(index: int) -> tuple[int, int]:
        """Returns the top and left pixel coordinates."""
        row, column = divmod(index, column_count)
        return row * cell_height + caption_height, round(column * cell_width + (cell_width - width) / 2)

    for index, tile in tiles.items():
        if is_signed and channel_count == 1:
            tile = matplotlib.colormaps["RdBu_r"](tile[..., 0])[..., :3]
        top, left = locate_tile(index)
        grid[top : top + height, left : left + width] = (255 * tile).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
    inches_per_pixel = (1.5 if column_count <= 6 else 1.15) / cell_width
    font_size = 12 if column_count <= 6 else 10.5
    size = (grid_width * inches_per_pixel, grid_height * inches_per_pixel)
    with create_plot(path, title, size, (0.2, 0.1, 0.2)) as axes:
        axes.imshow(grid, interpolation="nearest")
        axes.set_axis_off()
        for index, caption in captions.items():
            top, left = locate_tile(index)
            axes.text(left + width / 2, top - cell_width * 0.03, caption, ha="center", va="bottom", size=font_size)


def _render_hog_weights(hog: Hog, image_size: tuple[int, ...], weights: np.ndarray) -> np.ndarray:
    """Renders one class's HOG weights as lines perpendicular to each gradient orientation, brighter if larger."""
    (cell_rows, cell_columns), (block_height, block_width) = hog.compute_grid_shapes(image_size)
    block_rows = cell_rows - block_height + 1
    block_columns = cell_columns - block_width + 1
    shape = (block_rows, block_columns, block_height, block_width, ORIENTATIONS)
    block_weights = weights[: math.prod(shape)].reshape(shape)
    cell_weights = np.zeros((cell_rows, cell_columns, ORIENTATIONS))
    for row, column in np.ndindex(block_height, block_width):
        cell_weights[row : row + block_rows, column : column + block_columns] += block_weights[:, :, row, column]
    angles = (np.arange(ORIENTATIONS) + 0.5) * np.pi / ORIENTATIONS
    y, x = np.ogrid[-7:8, -7:8]
    lines = np.array([np.clip(1 - np.abs(y * np.sin(angle) + x * np.cos(angle)), 0, 1) for angle in angles])
    glyphs = lines * (x**2 + y**2 < 56)
    intensities = (cell_weights - cell_weights.mean(2, keepdims=True)).clip(min=0)
    cell_images = (intensities[..., None, None] * glyphs).max(2)
    return _scale_to_unit_range(cell_images.swapaxes(1, 2).reshape(15 * cell_rows, 15 * cell_columns, 1))


def plot_templates(path: Path, model: Model, class_names: list[str]) -> None:
    """Plots each class's weights as an image."""
    images = model.layout.images
    assert images
    weights = model.weights[:MAX_TEMPLATES]
    extractor = model.features and model.features.kind
    if isinstance(extractor, Hog):
        tiles = [_render_hog_weights(extractor, images.size, w) for w in weights]
        description = "the edges that count for each class"
    else:
        tiles = [0.5 + w / (2 * np.abs(w).max() or 1) for w in images.unflatten_rows(weights)]
        description = "red counts for the class, blue against" if images.size[2] == 1 else "each class's weights"
    captions = {index: truncate_end(name, 13) for index, name in enumerate(class_names[: len(tiles)])}
    column_count = min(len(tiles), 5 if len(tiles) <= 20 else 10)
    title = f"Class templates: {description}"
    _plot_grid(path, title, dict(enumerate(tiles)), captions, column_count, is_signed=not extractor)


def plot_patches(path: Path, patches: Patches) -> None:
    filters = patches.filters[:MAX_PATCHES]
    max_magnitudes = np.abs(filters).max((1, 2, 3), keepdims=True)
    tiles = 0.5 + filters / np.where(max_magnitudes > 0, 2 * max_magnitudes, 1)
    column_count = math.ceil(math.sqrt(2 * len(filters)))
    padded_tiles = np.pad(tiles, ((0, -len(tiles) % column_count), (0, 1), (0, 1), (0, 0)), constant_values=1)
    grid = padded_tiles.reshape(-1, column_count, *padded_tiles.shape[1:]).swapaxes(1, 2)
    grid = grid.reshape(-1, column_count * padded_tiles.shape[2], padded_tiles.shape[3])
    title = f"{len(patches.filters)} learned patches"
    if len(filters) < len(patches.filters):
        title = f"{len(filters)} of the {title}"
    width = min(10, 0.45 * column_count)
    with create_plot(path, title, (width, width * len(grid) / grid.shape[1]), (0.2, 0.1, 0.2)) as axes:
        axes.imshow(grid, "gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()


def plot_samples(path: Path, images: np.ndarray, class_indices: np.ndarray, class_names: list[str]) -> None:
    """Plots one column of images for each class. `class_indices` must be sorted."""
    column_count = int(class_indices.max()) + 1
    row_indices = np.arange(len(class_indices)) - np.searchsorted(class_indices, class_indices)
    cell_indices = (row_indices * column_count + class_indices).tolist()
    tiles = dict(zip(cell_indices, _scale_to_unit_range(images), strict=True))
    captions = {index: truncate_end(class_names[index], 13) for index in range(column_count)}
    _plot_grid(path, "Examples of each class", tiles, captions, column_count)


def plot_misclassified(
    path: Path, images: np.ndarray, class_pairs: np.ndarray, class_names: list[str], split_name: str
) -> None:
    """`class_pairs` contains each image's true and predicted class index, shape [images, 2]."""
    captions = {
        index: f"{truncate_end(class_names[true_class], 13)}\nas {truncate_end(class_names[predicted_class], 10)}"
        for index, (true_class, predicted_class) in enumerate(class_pairs)
    }
    tiles = dict(enumerate(_scale_to_unit_range(images)))
    _plot_grid(path, f"Misclassified {split_name} images", tiles, captions, min(8, len(images)))
