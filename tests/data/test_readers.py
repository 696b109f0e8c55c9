import gzip
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse
from sklearn import datasets

import jaxlin
from jaxlin import InputError, load_data
from tests import oracle
from tests.data import samples

X, Y = oracle.make_blobs(30)


def test_digits_matches_sklearn():
    x, y = datasets.load_digits(return_X_y=True)
    np.testing.assert_array_equal(np.column_stack([load_data().x, load_data().y]), np.column_stack([x, y]))


@pytest.mark.parametrize("archive", [None, "gztar", "zip"])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_cifar10_loads_from_directory_or_archive(protocol, archive):
    directory = samples.write_cifar10("batches", protocol)
    data = load_data(shutil.make_archive("cifar", archive, base_dir=directory) if archive else directory)
    samples.assert_matches_sample(data, samples.PIXELS)
    assert (data.class_names, data.images.size) == (("ant", "bee", "cat"), (32, 32, 3))


def test_cifar100_uses_fine_labels():
    samples.assert_matches_sample(load_data(samples.write_cifar100("hundred")), samples.PIXELS)


def test_pickle_cannot_execute_code():
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (samples.write_cifar10("batches", 2) / "data_batch_3").write_bytes(pickle.dumps({b"data": PicklePayload()}))
    np.save("x.npy", np.array([PicklePayload()]))
    np.savez("x.npz", x=np.array([PicklePayload()]))
    for source in ("batches", "x.npy", "x.npz"):
        with pytest.raises(InputError, match=r"(?i)pickle|objects"):
            load_data(source)
    assert not Path("ran").exists()


def test_truncated_or_incomplete_cifar_is_rejected():
    batch = samples.write_cifar10("batches") / "data_batch_2.bin"
    batch.write_bytes(batch.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"data_batch_2\.bin is cut"):
        load_data("batches")
    batch.unlink()
    with pytest.raises(InputError, match=r"data_batch_2\.bin missing"):
        load_data("batches")


def test_idx_loads_from_directory_archive_or_file():
    directory = samples.write_mnist("mnist")
    for source in (directory, shutil.make_archive("mnist", "tar", directory)):
        samples.assert_matches_sample(load_data(source), samples.GRAY_IMAGES)
    assert load_data("mnist").notes == ("read ./mnist, not the dataset of that name",)
    images = directory / "t10k-images-idx3-ubyte.gz"
    assert load_data(images).y.tolist() == samples.LABELS[20:].tolist()
    images.write_bytes(gzip.decompress(images.read_bytes())[:-3])
    with pytest.raises(InputError, match="is cut"):
        load_data(directory)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_array_files_keep_dtype(dtype):
    x = X.astype(dtype)
    np.save("x.npy", x)
    np.save("y.npy", Y)
    np.savez("keras.npz", X_Train=x, Y_TRAIN=Y[:, None], x_test=x[:4], y_test=Y[:4])
    safetensors.numpy.save_file({"x": x, "y": Y}, "x.safetensors")
    for data in (load_data("x.npy", labels="y.npy"), load_data("keras.npz"), load_data("x.safetensors")):
        assert (data.x.dtype, data.x.tobytes(), data.y.tolist()) == (x.dtype, x.tobytes(), Y.tolist())
    assert not load_data("x.npy").x.flags.owndata
    assert len(load_data("keras.npz").test.x) == 4


def test_labels_load_from_text_file():
    np.save("x.npy", X[:4])
    for content in ("big cat\ndog\nbig cat\ndog\n", "\ufefflabel\r\nbig cat\r\ndog\r\n\r\nbig cat\r\ndog"):
        Path("y.txt").write_text(content, encoding="utf-8")
        assert load_data("x.npy", labels="y.txt").y.tolist() == ["big cat", "dog"] * 2
    Path("y.txt").write_text("1\n2\n")
    with pytest.raises(InputError, match="4 rows of features but 2 labels"):
        load_data("x.npy", labels="y.txt")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_truncated_array_file_is_rejected(name):
    np.save("x.npy", X)
    np.savez("x.npz", x=X, y=Y)
    safetensors.numpy.save_file({"x": X, "y": Y}, "x.safetensors")
    Path(name).write_bytes(Path(name).read_bytes()[:-40])
    with pytest.raises(InputError, match="cut or damaged"):
        load_data(name)


def test_invalid_sources_are_rejected():
    np.savez("other.npz", a=X, b=Y)
    Path("book.xlsx").write_bytes(b"PK")
    Path("empty").mkdir()
    for source, message in [
        ("other.npz", "holds 'a', 'b'"),
        ("book.xlsx", "save it as CSV"),
        ("empty", "holds no"),
        ("cifar", "no file"),
    ]:
        with pytest.raises(InputError, match=message):
            load_data(source)
    with pytest.raises(InputError, match=r"row 3, feature 1 .* NaN"):
        jaxlin.train(np.where(X[3, 1] == X, np.nan, X), Y)


@given(st.integers(0, 999), st.booleans(), st.integers(2, 9))
def test_libsvm_test_file_may_differ_in_feature_count(seed, zero_based, width):
    rng = np.random.default_rng(seed)
    x, test = (rng.integers(0, 3, (8, columns)) / 4 for columns in (5, width))
    x[0] = 1
    test[:, 0] = 0
    test[0, 1] = 1
    with tempfile.TemporaryDirectory() as directory:
        for name, rows in (("train", x), ("test", test)):
            datasets.dump_svmlight_file(
                rows, np.arange(8) % 2 * 2 - 1, f"{directory}/{name}.svm", zero_based=zero_based
            )
        data = load_data(f"{directory}/train.svm", f"{directory}/test.svm")
    np.testing.assert_array_equal(data.x, x)
    test_features = sparse.csr_array(data.test.x).toarray()  # A file with under 10% nonzeros loads as sparse.
    np.testing.assert_array_equal(test_features, np.pad(test, ((0, 0), (0, 5)))[:, :5])
    assert data.y.tolist() == [-1, 1] * 4


def test_large_libsvm_file_remains_sparse():
    Path("news.svm").write_text("1 1:1 5000000:1\n2 3:1\n" * 500)
    x = load_data("news.svm", memory_gb=1).x
    assert (x.shape, x.format) == ((1000, 5_000_000), "csr")


def test_image_directory_supports_train_and_predict(cli):
    for split, image_count in (("train", 6), ("test", 2)):
        for label, color in (("red", (200, 0, 0)), ("=blue", (0, 0, 200))):
            Path("photos", split, label).mkdir(parents=True)
            for index in range(image_count):
                Image.new("RGB", (8, 6) if index else (16, 12), color).save(f"photos/{split}/{label}/{index}.PNG")
    Path("photos/train/red/.DS_Store").write_bytes(b"junk")
    data = load_data("photos")
    assert (data.x.shape, data.test.y.tolist(), data.x[-1, :3].tolist()) == (
        (12, 144),
        ["=blue"] * 2 + ["red"] * 2,
        [200, 0, 0],
    )
    assert cli("train", "--data=photos", "--workdir=run").summary["test_accuracy"] == 1
    predicted = cli("predict", "--model=run", "--data=photos/test/red", "--values=none").out
    assert predicted == 'prediction,file\n"red","0.PNG"\n"red","1.PNG"\n'
    Path("photos/train/red/1.PNG").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"red/1\.PNG cannot be read"):
        load_data("photos")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.arff", "@relation t\n@attribute a numeric\n@data\n1\n", "ARFF.*CSV"),
        ("t.txt", "% weka\n@RELATION t\n@ATTRIBUTE a numeric\n@DATA\n1\n", "ARFF.*CSV"),
        ("t.mat", "MATLAB 5.0 MAT-file", r"MATLAB.*\.npz"),
        ("t.svm", "1 1:0.5\n1,3 2:1\n", "multi-label.*each label"),
        ("late.svm", "1 1:0.5\n" * 300 + "1,3 2:1\n", "multi-label.*each label"),
        ("t.npy", None, "pickled.*astype"),
        ("t.npz", None, "pickled.*astype"),
    ],
    ids=lambda value: str(value)[:8],
)
def test_unsupported_format_error_suggests_conversion(name, content, message):
    np.save("t.npy", X.astype(object))
    np.savez("t.npz", x=X, y=Y.astype(object))
    if content:
        Path(name).write_text(content)
    with pytest.raises(InputError, match=f"^(?!.*damaged).*{message}"):
        load_data(name)


def test_unused_array_is_reported():
    np.savez("t.npz", x=X, y=Y, weights=Y)
    assert load_data("t.npz").omissions == ["left out 'weights': jaxlin reads no array of that name"]
