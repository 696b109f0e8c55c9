"""Compares HOG with scikit-image and patch features with a reference loop, and tests models with a feature map."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from skimage import feature

import jaxlin
from jaxlin.features import hog, patches
from tests import oracle


def generate_stripes(row_count=60, size=(12, 14, 3), seed=0):
    """Returns horizontal or vertical stripes with random phase, which are not linearly separable in pixel space."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    row_indices, column_indices = np.mgrid[: size[0], : size[1]]
    waves = np.sin(
        1.3 * np.where(y[:, None, None], row_indices, column_indices) + rng.uniform(0, 2 * np.pi, (row_count, 1, 1))
    )
    return (128 + 90 * waves[..., None] + rng.normal(0, 8, (row_count, *size))).clip(0, 255).astype(np.uint8), y


X, Y = generate_stripes()
X_TEST, Y_TEST = generate_stripes(seed=1)
FEATURE_OPTIONS = {"hog": {"features": "hog"}, "patches": {"features": "patches", "filters": 8}}
parametrize_feature_maps = pytest.mark.parametrize("kind", FEATURE_OPTIONS)


def solve_with_features(x, kind, **options):
    return jaxlin.solve(x, Y, loss="softmax", lam=0.1, **FEATURE_OPTIONS[kind], **options)


@given(st.integers(4, 45), st.integers(4, 45), st.sampled_from([1, 3]), st.sampled_from([2, 256]), st.integers(0, 99))
def test_hog_matches_skimage_and_color_histogram(height, width, channel_count, level_count, seed):
    images = np.random.default_rng(seed).integers(level_count, size=(2, height, width, channel_count)) * (
        255 // (level_count - 1)
    )
    hog_map = hog.create_hog(images.shape[1:])
    for image, actual in zip(images, hog_map(images.astype(np.float32)), strict=True):
        expected = feature.hog(image.astype(float), 9, (hog_map.cell, hog_map.cell), (2, 2), "L2-Hys", channel_axis=2)
        counts = np.histogramdd(
            image.reshape(-1, channel_count), 16 if channel_count == 1 else 4, [(0, 256)] * channel_count
        )[0]
        np.testing.assert_allclose(actual, np.append(expected, np.sqrt(counts / counts.sum())), atol=1e-5)
        assert len(actual) == hog_map.count_features(image.shape)


def compute_reference_patch_features(image, patch_map):
    patch_size = patch_map.filters.shape[1]
    factor = patch_map.downsampling_factor
    downsampled = np.array(
        [
            [image[i : i + factor, j : j + factor].mean((0, 1)) for j in range(0, image.shape[1] - factor + 1, factor)]
            for i in range(0, image.shape[0] - factor + 1, factor)
        ]
    )
    cell_height, cell_width = (-(-(length - patch_size + 1) // 4) for length in downsampled.shape[:2])
    downsampled = np.pad(downsampled, ((0, 3), (0, 3), (0, 0)), "edge")
    responses = {}
    for i, j in np.ndindex(4 * cell_height, 4 * cell_width):
        patch = downsampled[i : i + patch_size, j : j + patch_size]
        score = (patch_map.filters * (patch - patch.mean()) / np.sqrt(patch.var() + 10)).sum(
            (1, 2, 3)
        ) + patch_map.offsets
        responses[i, j] = np.maximum(np.append(score, -score) - 0.5, 0)
    regions = [
        [
            responses[row * cell_height + i, column * cell_width + j]
            for i, j in np.ndindex(2 * cell_height, 2 * cell_width)
        ]
        for row, column in np.ndindex(3, 3)
    ]
    return np.sqrt(np.mean(regions, 1)).ravel()


@pytest.mark.parametrize("size", [(32, 32, 3), (9, 20, 1), (67, 50, 4), (2, 2, 1)], ids=str)
def test_patch_features_match_reference_loop(size):
    images = np.random.default_rng(0).integers(256, size=(3, *size)).astype(np.float32)
    shrink = patches.compute_downsampling_factor(size)
    patch_map = patches.fit_patches(patches.downsample_images(images, shrink), 5, shrink, np.random.default_rng(0))
    expected = [compute_reference_patch_features(image.astype(float), patch_map) for image in images]
    np.testing.assert_allclose(patch_map(images) ** 2, np.square(expected), atol=1e-4)
    assert patch_map.count_features(size) == len(expected[0])


def test_k_means_recovers_patch_directions():
    rng = np.random.default_rng(0)
    true_directions = np.linalg.qr(rng.normal(size=(20, 3))).Q.T
    whitened_patches = rng.normal(size=(3000, 1)) * true_directions[np.arange(3000) % 3] + rng.normal(
        0, 0.02, (3000, 20)
    )
    worst_alignment = (
        np.abs(patches._fit_spherical_kmeans(whitened_patches.astype(np.float32), 12, rng) @ true_directions.T)
        .max(0)
        .min()
    )
    assert worst_alignment > 0.99


@parametrize_feature_maps
def test_saved_model_accepts_raw_images_in_any_layout(kind):
    result = solve_with_features(X, kind)
    result.model.save("model.npz")
    model = jaxlin.load_model("model.npz")
    assert (model.predict(X_TEST) == Y_TEST).all() and np.load("model.npz")["format_version"] == 2
    for equivalent_images in (np.moveaxis(X_TEST, 3, 1), X_TEST.reshape(60, -1), X_TEST.astype(float)):
        np.testing.assert_allclose(model.scores(equivalent_images), result.model.scores(X_TEST), atol=1e-4)
    z = (model.transform(X) - model.scaling.shift) * model.scaling.gain
    assert oracle.compute_objective(model.weights, model.bias, z, Y, 0.1, "softmax")[0] == pytest.approx(
        result.best.objective
    )
    with pytest.raises(jaxlin.InputError, match=f"not linear in pixels, as features={kind}"):
        model.coef  # noqa: B018
    with pytest.raises(jaxlin.InputError, match=r"row 0, feature 0.*NaN"):
        model.predict(X_TEST * np.nan)


@parametrize_feature_maps
def test_unit_range_and_grayscale_images_are_classified(kind):
    assert (solve_with_features(X / 255, kind).model.predict(X_TEST / 255) == Y_TEST).all()
    assert (solve_with_features(X[..., 0], kind).model.predict(X_TEST[..., 0]) == Y_TEST).all()


def test_patch_learning_ignores_labels_and_validation_rows():
    filters = solve_with_features(X, "patches").model.features.kind.filters
    result = jaxlin.train(
        X, np.arange(60) % 3, validation=(255 - X_TEST, Y_TEST), steps=1, **FEATURE_OPTIONS["patches"]
    )
    np.testing.assert_array_equal(result.model.features.kind.filters, filters)
    assert not np.allclose(solve_with_features(X, "patches", seed=1).model.features.kind.filters, filters)


def test_features_over_budget_spill_to_disk_or_are_rejected(monkeypatch):
    in_memory_objective = solve_with_features(X, "hog").best.objective
    monkeypatch.setattr("jaxlin.data.allocation.MAX_BUDGET_FRACTION", 0)
    assert solve_with_features(X, "hog").best.objective == pytest.approx(in_memory_objective)
    full_disk_usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full_disk_usage)
    with pytest.raises(jaxlin.InputError, match="neither the memory budget"):
        solve_with_features(X, "hog")


@pytest.mark.parametrize(
    ("command", "kind", "plot_name"), [("solve", "patches", "patches"), ("sweep", "hog", "templates")]
)
def test_run_on_image_directory_keeps_class_names_and_plots(cli, command, kind, plot_name):
    for split, (x, y) in {"train": (X, Y), "test": (X_TEST, np.r_[1, Y_TEST[1:]])}.items():
        for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
            directory = Path("images", split, ["vertical", "horizontal"][label])
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / f"{index}.png")
    flags = [
        "--data=images",
        "--loss=softmax",
        "--workdir=run",
        *(f"--{k}={v}" for k, v in FEATURE_OPTIONS[kind].items()),
    ]
    summary = cli(command, "--plots", *flags).summary
    assert (summary["test_accuracy"], summary["classes"]) == (59 / 60, ["horizontal", "vertical"])
    assert all(Path("run", f"{name}.png").exists() for name in (plot_name, "samples", "misclassified", "loss"))
    assert "0.9833" in cli("evaluate", "--model=run", "--data=images").out
    assert "other flags" in cli(command, *flags[:3]).err


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.reshape(60, -1), {"features": "hog"}, "needs images"),
        (X, {"features": "hog", "filters": 8}, "filters goes with features=patches"),
        (X, {"features": "patches", "filters": 10**6}, "at most 16,384"),
        (X, {"features": "hog", "scale": "channel"}, "goes with features=pixels"),
        (X + np.inf, {"features": "patches"}, "infinite"),
    ],
    ids=range(5),
)
def test_invalid_feature_options_are_reported(x, options, message):
    with pytest.raises(jaxlin.InputError, match=message):
        jaxlin.solve(x, Y, **options)


@pytest.mark.parametrize(
    "overrides", [{"hog_cell": 0}, {"hog_cell": 3}, {"pixel_range": [1, 1]}, {"features": "sift"}], ids=str
)
def test_corrupt_feature_map_is_rejected(overrides):
    solve_with_features(X, "hog").model.save("model.npz")
    with np.load("model.npz") as arrays:
        np.savez("damaged.npz", **dict(arrays) | overrides)
    with pytest.raises(jaxlin.InputError, match="damaged"):
        jaxlin.load_model("damaged.npz")


def test_heatmap_colors_separate_both_low_and_high_scores():
    from jaxlin.runs.plots.sweep_plots import _create_color_norm

    scores = np.array([0.1, 0.305, 0.364, 0.39, 0.393, 0.395])
    assert np.diff(_create_color_norm(scores)(scores)).min() > 0.1


def test_patches_are_whitened_before_k_means():
    images = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(200, 16, 16, 1)), (0, 1.5, 1.5, 0))
    images = (128 + 200 * images).astype(np.float32)
    filters = patches.fit_patches(images, 8, 1, np.random.default_rng(0)).filters.reshape(8, -1)
    windows = np.lib.stride_tricks.sliding_window_view(images[..., 0], (6, 6), (1, 2)).reshape(-1, 36)
    windows = (windows - windows.mean(1, keepdims=True)) / np.sqrt(windows.var(1, keepdims=True) + 10)
    # A unit direction among ZCA-whitened patches has length 1 under the covariance plus ZCA's floor.
    np.testing.assert_allclose(np.diag(filters @ (np.cov(windows.T) + 0.1 * np.eye(36)) @ filters.T), 1, rtol=0.05)
