"""Decoding of one image file, with EXIF orientation, alpha compositing and high bit depths."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxlin.errors import InputError, wrap_read_errors

# EPS would run Ghostscript. Pillow identifies the others, but does not decode them.
EXCLUDED_FORMATS = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height.
NEAR_WHITE_THRESHOLD = 230


class ImageMetadata(NamedTuple):
    size: tuple[int, int]  # Width and height, after EXIF orientation.
    has_color: bool
    has_high_bit_depth: bool  # More than 8 bits per channel.
    is_animated: bool


@functools.cache
def get_supported_suffixes() -> set[str]:
    """Returns the suffixes of the formats that Pillow decodes. It opens MPO with its JPEG decoder."""
    formats = {*_get_supported_formats(), "MPO"}
    return {suffix for suffix, name in Image.registered_extensions().items() if name in formats}


@functools.cache
def _get_supported_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in EXCLUDED_FORMATS]


@contextlib.contextmanager
def _open_image(name: PurePosixPath, content: bytes) -> Iterator[Image.Image]:
    with wrap_read_errors(name, "an image"):
        try:
            yield Image.open(io.BytesIO(content), formats=_get_supported_formats())
        except Image.DecompressionBombError as error:
            raise InputError(f"{name} is too large: {error}") from None


def is_image(content: bytes) -> bool:
    try:
        return bool(read_metadata(PurePosixPath(), content))
    except InputError:
        return False


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def read_metadata(name: PurePosixPath, content: bytes) -> ImageMetadata:
    """Reads the image's header, without decoding its pixels."""
    with warnings.catch_warnings(action="ignore"), _open_image(name, content) as image:
        # PNG overrides `getexif` with a method that decodes the image. A TIFF's size is already oriented.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        is_transposed = orientation in TRANSPOSED_ORIENTATIONS and image.format != "TIFF"
        has_color = Image.getmodebase(image.mode) != "L" or image.mode == "PA"
        size = (image.height, image.width) if is_transposed else image.size
        return ImageMetadata(size, has_color, _has_high_bit_depth(image), getattr(image, "is_animated", False))


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composites over white, as image viewers do, or over black if all content is nearly white."""
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    is_invisible = np.asarray(on_white).min() >= NEAR_WHITE_THRESHOLD
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image) if is_invisible else on_white


def decode_pixels(name: PurePosixPath, content: bytes, size: tuple[int, ...], use_alpha_and_depth: bool) -> np.ndarray:
    """Decodes and resizes an image.

    Args:
      name: The file's name, for error messages.
      content: The encoded file.
      size: The output's height, width and channel count.
      use_alpha_and_depth: If False, the alpha channel and all but the top 8 bits are discarded.

    Returns:
      The pixels, shape [height, width, channels]: float32 for a high bit depth that is used, and otherwise uint8.
    """
    height, width, channels = size
    with _open_image(name, content) as image:
        image = ImageOps.exif_transpose(image)
        if _has_high_bit_depth(image) and use_alpha_and_depth:
            # Scale 16-bit integers to the range [0, 255] of other images. The low bits become the fractional part.
            values = np.asarray(image, np.float32) / np.float32(1 if image.mode == "F" else 257)
            return np.broadcast_to(np.asarray(Image.fromarray(values).resize((width, height)))[:, :, None], size)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data and use_alpha_and_depth:
            image = _composite_on_background(image)
        image = image.convert("RGB") if image.mode == "LAB" else image
        return np.asarray(image.convert("L" if channels == 1 else "RGB").resize((width, height))).reshape(size)
