"""Image datasets with one file per example and one directory per class."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np

from jaxlin.data import image_decoding
from jaxlin.data.dataset import Dataset, Images, Layout, format_omission
from jaxlin.data.image_decoding import ImageMetadata
from jaxlin.data.readers import class_directories
from jaxlin.data.readers.class_directories import FileLabels
from jaxlin.data.readers.members import Members
from jaxlin.data.readers.source import RawInputs, Source, SplitReader
from jaxlin.errors import InputError, format_items
from jaxlin.host import WORKER_COUNT, get_host_memory_budget, map_with_prefetch, require_memory
from jaxlin.options import ReadOptions

MAX_SIDE_PIXELS = 128
CHUNK_PIXELS = 2**25
SCRATCH_BYTES_PER_PIXEL = 16  # Temporary memory to decode, rotate and convert an image.

type MetadataByFile = dict[PurePosixPath, ImageMetadata]


def _read_all_metadata(members: Members, labels: FileLabels) -> MetadataByFile:
    return {name: image_decoding.read_metadata(name, members[name]()) for name in labels}


def _infer_image_layout(metadata: MetadataByFile, side_pixels: int | None) -> Images:
    """Returns a square of `side_pixels` or, if that is None, the most common size, limited to MAX_SIDE_PIXELS."""
    channel_count = 3 if any(image.has_color for image in metadata.values()) else 1
    if side_pixels:
        return Images((side_pixels, side_pixels, channel_count), channels_first=False)
    width, height = collections.Counter(image.size for image in metadata.values()).most_common(1)[0][0]
    scale = min(1, MAX_SIDE_PIXELS / max(width, height))
    return Images((max(1, round(height * scale)), max(1, round(width * scale)), channel_count), channels_first=False)


def _decode_images(
    members: Members, labels: FileLabels, metadata: MetadataByFile, layout: Layout, budget: float
) -> Dataset:
    """Decodes the files in `labels` to rows of `layout`, with as many threads as `budget` bytes allow."""
    image_layout = layout.images
    assert image_layout
    use_alpha_and_depth = not layout.has_8bit_opaque_images
    needs_float = use_alpha_and_depth and any(image.has_high_bit_depth for image in metadata.values())
    dtype = np.dtype(np.float32 if needs_float else np.uint8)
    output_bytes = len(labels) * layout.features * dtype.itemsize
    require_memory(f"loading {len(labels):,} images", output_bytes, budget)
    largest_name = max(metadata, key=lambda name: math.prod(metadata[name].size))
    width, height = metadata[largest_name].size
    scratch_bytes = SCRATCH_BYTES_PER_PIXEL * width * height
    require_memory(f"decoding {largest_name}, of {width} x {height} pixels,", output_bytes + scratch_bytes, budget)

    def decode_row(name: PurePosixPath) -> np.ndarray:
        pixels = image_decoding.decode_pixels(name, members[name](), image_layout.size, use_alpha_and_depth)
        return image_layout.flatten_images(pixels[None])[0]

    x = np.empty((len(labels), layout.features), dtype)
    max_worker_count = int((budget - output_bytes) // scratch_bytes)
    prefetch_count = max_worker_count - 1 if max_worker_count < WORKER_COUNT else 8 * WORKER_COUNT
    for index, row in enumerate(map_with_prefetch(decode_row, labels, prefetch_count)):
        x[index] = row
    notes: tuple[str, ...] = ()
    if animated_names := [str(name) for name, image in metadata.items() if image.is_animated]:
        omitted_frames = f"all but the first frame of {format_items(animated_names, 3)}"
        notes = (format_omission(omitted_frames, "a row is one picture"),)
    y = class_directories.get_labels(labels)
    return Dataset(x, y, images=image_layout, files=tuple(map(str, labels)), notes=notes)


def _decode_original(members: Members, name: PurePosixPath) -> np.ndarray:
    content = members[name]()
    width, height = image_decoding.read_metadata(name, content).size
    return image_decoding.decode_pixels(name, content, (height, width, 3), use_alpha_and_depth=True)


@dataclasses.dataclass(frozen=True)
class ImageSplit(SplitReader):
    members: Members
    labels: FileLabels

    def read_dataset(self, options: ReadOptions) -> Dataset:
        if not options.labels:
            class_directories.require_classes(self.labels)
        metadata = _read_all_metadata(self.members, self.labels)
        image_layout = _infer_image_layout(metadata, options.image_size)
        layout = Layout(math.prod(image_layout.shape), image_layout)
        data = _decode_images(self.members, self.labels, metadata, layout, get_host_memory_budget(options.memory_gb))
        note = "images are read as {} x {} x {}, and resized where they differ".format(*image_layout.size)
        return dataclasses.replace(data, notes=(note, *data.notes))

    def iter_chunks(self, layout: Layout, classes: np.ndarray, options: ReadOptions) -> Iterator[Dataset]:
        if not layout.images:
            raise InputError("these are images, but the model was trained on flat features")
        for files in itertools.batched(self.labels.items(), max(1, CHUNK_PIXELS // layout.features)):
            labels = dict(files)
            metadata = _read_all_metadata(self.members, labels)
            yield _decode_images(self.members, labels, metadata, layout, get_host_memory_budget(options.memory_gb))

    def read_inputs(self, options: ReadOptions) -> RawInputs:
        decoders = [functools.partial(_decode_original, self.members, name) for name in self.labels]
        return RawInputs(decoders, class_directories.get_labels(self.labels))


def find_images(members: Members) -> list[PurePosixPath]:
    """Returns the image files, identified by suffix or, for a name without one, by content."""
    return [
        name
        for name, content in members.items()
        if name.suffix.lower() in image_decoding.get_supported_suffixes()
        or (not name.suffix[1:].isalpha() and image_decoding.is_image(content()))
    ]


def open_images(members: Members, names: list[PurePosixPath], is_archive: bool) -> Source:
    splits, notes = class_directories.assign_files(names, is_archive)
    if unused_names := sorted(map(str, members.keys() - set(names))):
        notes += (format_omission(format_items(unused_names, 3), "not a picture that Pillow decodes"),)
    return Source({split: ImageSplit(members, labels) for split, labels in splits.items()}, notes)
