"""The synthetic and real datasets of the benchmarks."""

import concurrent.futures
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxlin

DISPLAY_NAMES = {"cifar-10-batches-bin": "CIFAR-10", "fashion-mnist": "Fashion-MNIST"}

type LabeledArrays = tuple[np.ndarray, np.ndarray]


class SyntheticDataset(NamedTuple):
    """Overlapping classes in correlated features with a decaying spectrum, like those of embeddings."""

    row_count: int
    feature_count: int
    class_count: int
    has_mixed_units: bool = False

    def __str__(self) -> str:
        suffix = ", mixed units" if self.has_mixed_units else ""
        return f"{self.row_count:,} x {self.feature_count:,}, {self.class_count} classes{suffix}"

    def load_arrays(self, seed: int = 0) -> LabeledArrays:
        """Samples (x, y). `seed` changes the rows, but not their distribution."""
        distribution_rng = np.random.default_rng(0)
        row_rng = np.random.default_rng(seed + 1)
        rank = min(self.feature_count, 256)
        class_separation = (4 if self.class_count > 50 else 2.5) / rank**0.5
        centers = distribution_rng.standard_normal((self.class_count, rank), np.float32) * class_separation
        mixing_matrix = distribution_rng.standard_normal((rank, self.feature_count), np.float32)
        mixing_matrix /= np.sqrt(np.arange(1, rank + 1, dtype=np.float32))[:, None]
        mixing_matrix /= np.linalg.norm(mixing_matrix, axis=0)
        y = row_rng.permutation(np.arange(self.row_count) % self.class_count)
        x = (row_rng.standard_normal((self.row_count, rank), np.float32) + centers[y]) @ mixing_matrix
        x += 0.1 * row_rng.standard_normal(x.shape, np.float32)
        if self.has_mixed_units:
            x += distribution_rng.normal(size=self.feature_count).astype(np.float32)
            x *= 10 ** distribution_rng.uniform(-2, 2, self.feature_count).astype(np.float32)
        return x, y

    def save_arrays(self, directory: Path, chunk_count: int = 1, dtype: type = np.float32) -> None:
        """Writes x.npy and y.npy, with `chunk_count` independent samples of `row_count` rows."""
        shape = (chunk_count * self.row_count, self.feature_count)
        x = np.lib.format.open_memmap(directory / "x.npy", "w+", dtype, shape)
        y = np.empty(len(x), int)

        def write_chunk(index: int) -> None:
            rows = slice(index * self.row_count, (index + 1) * self.row_count)
            x[rows], y[rows] = self.load_arrays(seed=index)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(write_chunk, range(chunk_count)))
        x.flush()
        np.save(directory / "y.npy", y)


class RealDataset(NamedTuple):
    """The training rows at `path` as centered float32, with pixels divided by 255."""

    path: Path
    max_rows: int | None = None

    def __str__(self) -> str:
        suffix = f", {self.max_rows:,} rows" if self.max_rows else ""
        return DISPLAY_NAMES.get(self.path.name, self.path.stem) + suffix

    def load_arrays(self) -> LabeledArrays:
        data = jaxlin.load_data(self.path)
        x = data.x[: self.max_rows].astype(np.float32) / (255 if data.images else 1)
        return x - x.mean(0, dtype=float).astype(np.float32), data.y[: self.max_rows]


type BenchmarkDataset = SyntheticDataset | RealDataset


def load_pixels(path: Path) -> LabeledArrays:
    """Returns 40,000 uint8 images and their labels. A smaller dataset is repeated to that size."""
    data = jaxlin.load_data(path)
    row_indices = np.arange(40_000) % len(data.x)
    return data.x[row_indices], data.y[row_indices]
