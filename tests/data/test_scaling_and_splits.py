import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import preprocessing

import jaxlin
from jaxlin.data import labels, splits

CLASS_SIZE_STRATEGY = st.lists(st.integers(1, 30), min_size=2, max_size=6)


def scale_features(x, mode):
    model = jaxlin.train(x, np.arange(len(x)) % 2, scale=mode, validation=0, steps=1, eta=1e-9, lam=0).model
    return model.scaling.apply(x.reshape(len(x), -1), np.float64)


@pytest.mark.parametrize(
    ("mode", "reference_scaler"),
    [
        ("standardize", preprocessing.scale),
        ("center", lambda x: x - x.mean(0)),
        ("minmax", preprocessing.minmax_scale),
        ("unit", preprocessing.normalize),
        ("none", np.asarray),
    ],
)
@given(seed=st.integers(0, 999))
def test_scaling_modes_match_sklearn(mode, reference_scaler, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(30, 4)) * 10.0 ** rng.integers(-3, 4, 4) + rng.normal(size=4)
    x[0] = 0
    np.testing.assert_allclose(scale_features(x, mode), reference_scaler(x), atol=1e-9)


@pytest.mark.parametrize("channels_first", [False, True])
def test_channel_scaling_standardizes_each_channel(channels_first):
    x = np.random.default_rng(0).normal(size=(20, 6, 5, 3)) * [1, 5, 9] + [0, 10, 20]
    expected = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))
    axis_order = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    np.testing.assert_allclose(
        scale_features(x.transpose(axis_order), "channel"), expected.transpose(axis_order).reshape(20, -1)
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_statistics_accumulate_in_high_precision_and_constants_scale_to_zero(dtype):
    x = np.column_stack([np.full(100_000, 10.0), np.full(100_000, 14.62), 100 + np.arange(100_000) % 2]).astype(dtype)
    z = scale_features(x, "standardize")
    assert not z[:, :2].any()
    np.testing.assert_allclose(np.abs(z[:, 2]), 1, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, ml_dtypes.bfloat16, ">f4"])
@pytest.mark.parametrize("scale", ["standardize", "minmax", "unit"])
def test_input_dtypes_train_like_float64(dtype, scale):
    x = np.random.default_rng(0).integers(0, 2, (60, 4))
    y = np.arange(60) % 3
    models = [
        jaxlin.solve(x.astype(input_dtype), y, lam=0.1, scale=scale, loss="softmax").model
        for input_dtype in (dtype, float)
    ]
    np.testing.assert_allclose(models[0].scores(x.astype(dtype)), models[1].scores(x), atol=1e-5)


@given(CLASS_SIZE_STRATEGY, st.floats(0.05, 0.95), st.integers(0, 9))
def test_holdout_is_stratified_and_keeps_training_row_per_class(class_sizes, fraction, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(range(len(class_sizes)), class_sizes))
    validation_counts = np.bincount(y, splits.create_holdout_mask(y, fraction, seed))
    assert (validation_counts < class_sizes).all()
    assert (np.abs(validation_counts - np.multiply(class_sizes, fraction)) <= 1).all()


@given(CLASS_SIZE_STRATEGY, st.integers(2, 6), st.integers(0, 9))
def test_folds_are_stratified_and_validate_each_row_once(class_sizes, fold_count, seed):
    y = np.repeat(range(len(class_sizes)), class_sizes)
    masks = np.reshape(splits.create_fold_masks(y, fold_count, seed), (-1, len(y)))
    np.testing.assert_array_equal(masks.sum(0), np.array(class_sizes)[y] > 1)
    for label in range(len(class_sizes)) if len(masks) else ():
        assert np.ptp(masks[:, y == label].sum(1)) <= 1


@given(st.integers(0, 999))
def test_splits_keep_groups_intact(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, 200)
    groups = rng.integers(0, 25, 200)
    for validation_mask in (
        *splits.create_fold_masks(y, 4, seed, groups),
        splits.create_holdout_mask(y, 0.25, seed, groups),
    ):
        assert not set(groups[validation_mask]) & set(groups[~validation_mask])
        assert 0.15 < validation_mask.mean() < 0.35


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones(50), "only one class"),
        (np.linspace(0, 1, 50), "continuous"),
        (np.arange(50) ** 2 * 100, "continuous target or an identifier"),
        (np.array([0, 1, np.nan]), "row 2"),
        (np.array(["a", None, "b"], object), "none missing"),
    ],
)
def test_invalid_class_labels_are_rejected(y, message):
    with pytest.raises(jaxlin.InputError, match=message):
        labels.encode_labels(y)
