from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import jaxlin

STRIPE_MASK = np.zeros((6, 8), np.uint8)
STRIPE_MASK[2] = 1


def round_trip_image(image, suffix="png", **options):
    for label in "ab":
        Path("images", label).mkdir(parents=True, exist_ok=True)
        image.save(f"images/{label}/0.{suffix}", **options)
    data = jaxlin.load_data("images")
    return data.images.unflatten_rows(data.x)[0]


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif", "pgm", "tga", "pcx", "sgi", "jp2", "gif", "dds", "PNG"])
def test_lossless_formats_round_trip(suffix):
    np.testing.assert_array_equal(
        round_trip_image(Image.fromarray(200 * STRIPE_MASK), suffix)[:, :, 0], 200 * STRIPE_MASK
    )


@pytest.mark.parametrize(
    ("foreground", "expected"), [(0, 255 - 255 * STRIPE_MASK), (255, 255 * STRIPE_MASK)], ids=["black", "white"]
)
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_image_drawn_only_in_alpha_channel_is_preserved(foreground, expected, mode):
    image = Image.fromarray(np.dstack([0 * STRIPE_MASK + foreground] * 3 + [255 * STRIPE_MASK])).convert(mode)
    np.testing.assert_array_equal(round_trip_image(image)[:, :, 0], expected)


@pytest.mark.parametrize(("dtype", "suffix", "divisor"), [("u2", "png", 257), ("i4", "tif", 257), ("f4", "tif", 1)])
def test_dark_high_bit_depth_images_keep_their_values(dtype, suffix, divisor):
    values = (100 + 20 * STRIPE_MASK).astype(dtype) / (1000 if dtype == "f4" else 1)
    np.testing.assert_allclose(
        round_trip_image(Image.fromarray(values.astype(dtype)), suffix)[:, :, 0], values / divisor, rtol=1e-6
    )


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_orientation_is_applied(suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {"quality": 100} if suffix == "jpg" else {}
    upright = round_trip_image(Image.fromarray(np.rot90(200 * STRIPE_MASK)), suffix, exif=exif, **options)
    np.testing.assert_allclose(upright[:, :, 0], 200 * STRIPE_MASK, atol=3)


def test_skipped_files_and_frames_are_reported():
    round_trip_image(Image.fromarray(STRIPE_MASK))
    Image.fromarray(STRIPE_MASK).save("images/a/no suffix", "PNG")
    Image.fromarray(STRIPE_MASK).save(
        "images/a/animation.gif", save_all=True, append_images=[Image.fromarray(9 - STRIPE_MASK)]
    )
    Path("images/b/1.heic").write_bytes(b"ftyp")
    Path("images/c").mkdir()
    data = jaxlin.load_data("images")
    assert data.files == ("a/0.png", "a/animation.gif", "a/no suffix", "b/0.png")
    assert all(
        name in " ".join(data.omissions) for name in ("b/1.heic", "c/(an empty folder)", "frame of 'a/animation.gif'")
    )


def test_legacy_model_uses_legacy_image_decoding(cli):
    """Model files of version 0.1.0 have no `whole_pictures` key, and were trained without alpha compositing."""
    round_trip_image(Image.fromarray(np.dstack([200 * STRIPE_MASK] * 3 + [0 * STRIPE_MASK + 9])))
    model = jaxlin.solve(np.random.default_rng(0).normal(size=(8, 6, 8, 3)), np.arange(8) % 2, lam=1).model
    model.save("new.npz")
    with np.load("new.npz") as arrays:
        np.savez("old.npz", **{name: arrays[name] for name in arrays if name != "whole_pictures"})
    jaxlin.load_model("old.npz").save("old.npz")
    old, new = (cli("predict", f"--model={name}.npz", "--data=images").out.split(",")[-1] for name in ("old", "new"))
    assert float(old) == pytest.approx(model.scores(np.dstack([200 * STRIPE_MASK] * 3)[None])[0, 1], rel=1e-4)
    assert new != old
