"""The `Dataset` that every reader returns, and the validation of feature types and shapes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlin.array_types import DenseArray, SparseMatrix
from jaxlin.data import sparse
from jaxlin.data.schema import Schema
from jaxlin.data.tensors import to_array, to_numpy
from jaxlin.errors import InputError, format_items
from jaxlin.host import get_host_memory_budget

if TYPE_CHECKING:
    import pyarrow as pa

OMISSION_PREFIX = "left out"
MAX_FEATURES = 2**24


class Images(NamedTuple):
    """The shape and axis order of images that are stored as flat rows."""

    shape: tuple[int, int, int]
    channels_first: bool

    def unflatten_rows(self, rows: np.ndarray) -> np.ndarray:
        """Reshapes rows [N, D] to images [N, height, width, channels]."""
        images = rows.reshape(-1, *self.shape)
        return np.moveaxis(images, 1, -1) if self.channels_first else images

    def flatten_images(self, images: np.ndarray) -> np.ndarray:
        """Reshapes images [N, height, width, channels] to rows [N, D]; the inverse of `unflatten_rows`."""
        if self.channels_first:
            images = np.moveaxis(images, -1, 1)
        return images.reshape(len(images), -1)

    @property
    def size(self) -> tuple[int, ...]:
        """(height, width, channels), for either axis order."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's input specification: how the training rows were read, so that new rows are read identically.

    Attributes:
      features: The number of input features.
      images: The image shape, for image data.
      schema: The columns, for a table.
      first_index: The index base of a LIBSVM file, 0 or 1.
      has_8bit_opaque_images: Whether the training images were such files. Not in the run fingerprint.
      layer: The name of the layer that a probe was trained on.
    """

    features: int
    images: Images | None = None
    schema: Schema | None = None
    first_index: int | None = None
    has_8bit_opaque_images: bool = dataclasses.field(default=False, repr=False)
    layer: str | None = dataclasses.field(default=None, repr=False)


class LayerSlices(Mapping):
    """Maps the indices 0, 1, 2, ... to the layers of an array [rows, layers, features], which it slices lazily."""

    def __init__(self, array: DenseArray) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[1]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __getitem__(self, layer: int) -> DenseArray:
        if layer not in range(len(self)):
            raise KeyError(layer)
        return self._array[:, layer]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Features and labels, with their metadata and any held-out sets.

    Attributes:
      x: A NumPy, JAX or SciPy CSR array in its stored dtype, shape [N, D]. In a table, NaN is a missing value.
      y: The original labels, shape [N].
      test: The first test set.
      images: The image shape, for image data.
      schema: The columns, for a table.
      first_index: The index base of a LIBSVM file, 0 or 1.
      groups: Group identifiers, shape [N].
      files: Each row's file name, for a directory of images.
      label_mask: True for the rows that have a label, shape [N]. Set where rows to score may lack one.
      class_names: Display names of the labels 0, 1, 2, ..., for plots.
      notes: The reader's decisions, for the user to check.
      validation: The validation set.
      extra_tests: The test sets after the first.
      name: The name of a test set.
      layers: The feature arrays by layer name, which `probe` uses instead of `x`.
      has_only_layers: Whether `x` is only a placeholder for `layers`.
      layer: The name of the layer that `x` holds.
      is_mostly_zeros: Whether the input was a sparse matrix of low density, even if `x` is dense.
      cells: A table's original values, for the columns whose encoding may be lossy: text, and unknown categories.
      loaded_bytes: The host memory that `load_data` allocated. Unlike a caller's arrays, it counts in the budget.
    """

    x: Any
    y: np.ndarray | None = None
    test: "Dataset | None" = None
    images: Images | None = None
    schema: Schema | None = None
    first_index: int | None = None
    groups: np.ndarray | None = None
    files: tuple[str, ...] | None = None
    label_mask: np.ndarray | None = None
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    validation: "Dataset | None" = None
    extra_tests: tuple["Dataset", ...] = ()
    name: str = "test"
    layers: Mapping | None = None
    has_only_layers: bool = False
    layer: str | None = None
    is_mostly_zeros: bool = False
    cells: Mapping[str, "pa.ChunkedArray"] = dataclasses.field(default_factory=dict)
    loaded_bytes: int = 0

    @property
    def rows(self) -> int:
        """The row count."""
        return self.x.shape[0]

    @property
    def layout(self) -> Layout:
        return Layout(self.x.shape[1], self.images, self.schema, self.first_index, layer=self.layer)

    @property
    def tests(self) -> list["Dataset"]:
        """The test sets that have labels."""
        return [test for test in (self.test, *self.extra_tests) if test and test.y is not None]

    @property
    def present_labels(self) -> np.ndarray | None:
        """The labels of the rows that have one."""
        return self.y if self.y is None or self.label_mask is None else self.y[self.label_mask]

    @property
    def omissions(self) -> list[str]:
        """The notes that `format_omission` created."""
        return [note for note in self.notes if note.startswith(OMISSION_PREFIX)]


def format_omission(subject: str, reason: str) -> str:
    """Returns a note on rows, columns or files that are not used."""
    return f"{OMISSION_PREFIX} {subject}: {reason}"


def concatenate_chunks(chunks: list[Dataset]) -> Dataset:
    """Concatenates consecutive chunks of rows to score into one dataset."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    arrays: dict[str, Any] = {
        field: sparse.concatenate_rows([getattr(chunk, field) for chunk in chunks])
        for field in ("x", "y", "label_mask", "groups")
        if getattr(first, field) is not None
    }
    cells = {}
    if first.cells:
        import pyarrow as pa  # Imported only for tables.

        for name in first.cells:
            cells[name] = pa.chunked_array(array for chunk in chunks for array in chunk.cells[name].chunks)
    files = first.files and tuple(name for chunk in chunks for name in chunk.files or ())
    notes = tuple(dict.fromkeys(note for chunk in chunks for note in chunk.notes))
    return dataclasses.replace(first, files=files, notes=notes, cells=cells, **arrays)


def _infer_image_shape(example_shape: tuple[int, ...]) -> Images | None:
    """Interprets an example as a grayscale image, or as one with up to 4 channels on its first or last axis."""
    if len(example_shape) == 2 and min(example_shape) > 1:
        return Images((*example_shape, 1), channels_first=False)
    if len(example_shape) == 3 and min(example_shape[0], example_shape[2]) <= 4:
        return Images(example_shape, channels_first=example_shape[2] > 4)
    return None


def _create_sparse_dataset(matrix: SparseMatrix, y: object, memory_gb: float | None) -> Dataset:
    """Densifies `matrix` if that is faster and fits in memory. The default scaling depends only on its density."""
    x = sparse.to_canonical_csr(matrix)
    labels = None if y is None else validate_row_values(y, x.shape[0], "labels")
    density = sparse.compute_density(x)
    is_within_budget = 4 * math.prod(x.shape) * x.dtype.itemsize <= get_host_memory_budget(memory_gb)
    if density >= sparse.MIN_DENSITY_TO_DENSIFY and is_within_budget:
        x = x.toarray()
    return Dataset(x, labels, is_mostly_zeros=density < sparse.MOSTLY_ZEROS_DENSITY)


def create_dataset(x: object, y: object = None, memory_gb: float | None = None) -> Dataset:
    """Validates the dtype and shape of features and flattens images, using views instead of copies where possible.

    Args:
      x: An array-like or a SciPy sparse matrix, shape [N, ...] with at least two axes.
      y: Labels, shape [N] or [N, 1], or None.
      memory_gb: The host memory budget, which limits the densification of a sparse matrix.

    Returns:
      A dataset with features of shape [N, D].
    """
    try:
        array = x if sparse.is_sparse(x) else to_array(x)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"features must be numbers, the same count in each row ({error})") from None
    if (array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16") or array.dtype.itemsize > 8:
        raise InputError(f"features must be real numbers of up to 64 bits, not of type {array.dtype}")
    if array.ndim < 2:
        raise InputError(f"features must have the shape [rows, features], not {list(array.shape)}")
    if 0 in array.shape:
        raise InputError(f"the data is empty: its shape is {list(array.shape)}")
    if (feature_count := math.prod(array.shape[1:])) > MAX_FEATURES:
        raise InputError(f"{feature_count:,} features is past the limit of {MAX_FEATURES:,}")
    row_count = array.shape[0]
    if sparse.is_sparse(array):
        return _create_sparse_dataset(array if array.ndim == 2 else array.reshape(row_count, -1), y, memory_gb)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    labels = None if y is None else validate_row_values(y, row_count, "labels")
    layers = LayerSlices(array) if array.ndim == 3 and array.dtype != np.uint8 else None
    matrix = array if array.ndim == 2 else array.reshape(row_count, -1)
    return Dataset(matrix, labels, images=_infer_image_shape(array.shape[1:]), layers=layers)


def check_layout(data: Dataset, layout: Layout) -> None:
    """Raises InputError if the layers, image size or feature count of `data` do not match `layout`."""
    if data.has_only_layers and len(data.layers or ()) > 1:
        raise InputError(f"the data has the layers {format_items(data.layers or ())}, and the model takes one array, x")
    if data.images and layout.images and data.images.size != layout.images.size:
        raise InputError(
            f"wrong size: the model takes images of height, width and channels {layout.images.size}, "
            f"but these are {data.images.size}"
        )
    if data.x.shape[1] != layout.features:
        hint = ". Give it a dataset or a frame, whose columns it matches by name" if layout.schema else ""
        raise InputError(
            f"wrong width: the model takes {layout.features} features, but the data has {data.x.shape[1]}{hint}"
        )


def validate_row_values(values: object, row_count: int, description: str) -> np.ndarray:
    """Converts one value per row to a NumPy array.

    Args:
      values: An array-like, shape [N] or [N, 1].
      row_count: The expected N.
      description: The name of `values` in error messages, such as "labels".

    Returns:
      An array of shape [N].
    """
    is_text = isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
    # A fixed-width string dtype would pad every value to the longest.
    array = np.array(values, object) if is_text else to_numpy(values)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{description} must be one value a row (not one-hot), but have shape {list(array.shape)}")
    if len(array) != row_count:
        raise InputError(f"there are {row_count:,} rows of features but {len(array):,} {description}")
    return array
