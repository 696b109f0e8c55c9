"""Dataset downloads, tested against a mock HTTP server on the loopback interface."""

import contextlib
import hashlib
import http.server
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from jaxlin import InputError, load_data
from jaxlin.data.readers import download
from jaxlin.data.readers.remote_files import REMOTE_FILES, RemoteFile
from tests.data import samples

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture
def tfds():
    return pytest.importorskip("tensorflow_datasets")


class FaultInjectingHandler(http.server.BaseHTTPRequestHandler):
    """Serves files, and injects the next entry of `server.faults` into each response."""

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.range_starts.append(start)
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "no ranges":
            start = 0
        content = (self.server.directory / self.path[1:]).read_bytes()[start:]
        time.sleep(1.8 * (fault == "slow"))
        with contextlib.suppress(ConnectionError):
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[:100] if fault in ("truncate", "stall") else content)
        return time.sleep(5 * (fault == "stall"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1.5)
    monkeypatch.setattr(download, "RETRY_DELAY_SECONDS", 0.01)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as http_server:
        http_server.faults = []
        http_server.range_starts = []
        http_server.directory = tmp_path
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.fixture
def serve_dataset(server, monkeypatch):
    """Returns a function that redirects an entry of REMOTE_FILES to sample files with the same file names."""

    def redirect_dataset(name):
        if name.startswith("cifar"):
            directory = getattr(samples, f"write_{name}")("batches")
            shutil.make_archive(f"cifar-{name[5:]}-binary", "gztar", base_dir=directory)
        else:
            shutil.copytree(samples.write_mnist("idx"), ".", dirs_exist_ok=True)
        files = []
        for filename in (Path(file.url).name for file in REMOTE_FILES[name]):
            content = Path(filename).read_bytes()
            url = f"http://127.0.0.1:{server.server_port}/{filename}"
            files.append(RemoteFile(url, len(content), hashlib.sha256(content).hexdigest()))
        monkeypatch.setitem(REMOTE_FILES, name, files)

    return redirect_dataset


def stop_server(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "mnist", "fashion_mnist"])
def test_named_dataset_is_downloaded_once(name, serve_dataset, server, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    serve_dataset(name)
    downloaded = load_data(name)
    stop_server(server)
    for data in (downloaded, load_data(name)):
        samples.assert_matches_sample(data, samples.PIXELS if name.startswith("cifar") else samples.GRAY_IMAGES)
        assert data.images.channels_first == name.startswith("cifar")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", REMOTE_FILES)
def test_remote_files_match_tfds_catalog(name, tfds):
    expected = [(url, int(info.size), info.checksum) for url, info in tfds.builder_cls(name).url_infos.items()]
    assert sorted(REMOTE_FILES[name]) == sorted(expected)


@pytest.mark.parametrize("name", ["tfds:iris", "tfds:mnist"])
def test_tfds_source_without_package_exits_with_install_hint(cli, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    outcome = cli("solve", f"--data={name}")
    assert outcome.exit_code == 2
    assert "needs the package tensorflow-datasets" in outcome.err
    assert "Install jaxlin on Python 3.14" in outcome.err


def test_offline_error_suggests_local_path(serve_dataset, server):
    serve_dataset("mnist")
    stop_server(server)
    with pytest.raises(InputError, match="--data=PATH"):
        load_data("mnist")


def test_checksum_mismatch_is_rejected_and_not_cached(serve_dataset):
    serve_dataset("cifar10")
    archive = Path("cifar-10-binary.tar.gz")
    for content, message in ((archive.read_bytes()[::-1], "checksum"), (b"something else", "offers 14 bytes")):
        archive.write_bytes(content)
        with pytest.raises(InputError, match=f"download of cifar10 failed.*{message}"):
            load_data("cifar10")
        assert not any(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("faults", "expected_range_starts"),
    [
        (["slow", "slow"], [0, 0]),
        ([503, 429], [0, 0, 0]),
        (["stall"], [0, 100]),
        (["truncate"] * 8, list(range(0, 900, 100))),
        (["truncate", "no ranges"], [0, 100]),
    ],
)
def test_download_retries_after_server_faults(serve_dataset, server, faults, expected_range_starts):
    serve_dataset("cifar10")
    server.faults += faults
    samples.assert_matches_sample(load_data("cifar10"), samples.PIXELS)
    assert server.range_starts == expected_range_starts


def test_failed_download_resumes_on_next_call(serve_dataset, server):
    serve_dataset("cifar10")
    server.faults += ["truncate", *[503] * download.MAX_ATTEMPTS, 404]
    for message in ("HTTP 503; another run will carry on", "HTTP 404"):
        with pytest.raises(InputError, match=message):
            load_data("cifar10")
    samples.assert_matches_sample(load_data("cifar10"), samples.PIXELS)
    assert server.range_starts[-1] == 100


def test_sigint_stops_stalled_download_and_keeps_partial_file(serve_dataset, server):
    serve_dataset("cifar10")
    server.faults.append("stall")
    script = f"""
import signal
from jaxlin.commands.main import main
from jaxlin.data.readers.remote_files import REMOTE_FILES, RemoteFile
signal.signal(signal.SIGINT, signal.default_int_handler)
REMOTE_FILES["cifar10"] = {REMOTE_FILES["cifar10"]!r}
main()
"""
    partial_path = Path("cache/downloads/cifar10/cifar-10-binary.tar.gz.partial")
    with subprocess.Popen([sys.executable, "-c", script, "sweep", "--data=cifar10"]) as process:
        while process.poll() is None and not (partial_path.exists() and partial_path.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(4) == 130
    load_data("cifar10")
    assert server.range_starts == [0, 100]


@pytest.fixture
def register_dataset(tfds, tmp_path, monkeypatch):
    """Returns a function that registers a TFDS dataset. Importing array_record fails during the test."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setitem(sys.modules, "array_record", None)
    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda _: None)

    def register_builder(name, x=None, y=None, on_download=lambda: None):
        features = {
            "x": tfds.features.Tensor(shape=(2,), dtype=np.float32) if x is None else x,
            "y": tfds.features.ClassLabel(names=["no", "yes"]) if y is None else y,
        }

        class SampleBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")
            url_infos = None

            def _info(self):
                feature_spec = tfds.features.FeaturesDict(features)
                return tfds.core.DatasetInfo(builder=self, features=feature_spec, supervised_keys=("x", "y"))

            def _split_generators(self, _):
                on_download()
                return {"train": self._generate_examples(10), "test": self._generate_examples(4)}

            def _generate_examples(self, count):
                return ((i, {"x": np.array([i, -i], np.float32), "y": i % 2}) for i in range(count))

        type(SampleBuilder)(f"Jaxlin{name.title()}", (SampleBuilder,), {"__module__": __name__})
        return f"tfds:jaxlin_{name}"

    return register_builder


def test_tfds_classification_dataset_is_loaded(register_dataset):
    data = load_data(register_dataset("valid"))
    assert (sorted(data.x[:, 0]), len(data.test.x), data.class_names) == (list(range(10)), 4, ("no", "yes"))
    np.testing.assert_array_equal(data.x[:, 0] % 2, data.y)


def test_tfds_missing_dependency_is_reported(register_dataset, tfds, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydub", None)
    with pytest.raises(InputError, match="needs pydub: install pydub"):
        load_data(register_dataset("audio", on_download=lambda: tfds.core.lazy_imports.pydub))


def test_unsupported_tfds_dataset_is_rejected_before_download(register_dataset, tfds):
    for name, features, message in [
        ("text", {"x": tfds.features.Text()}, "not numbers"),
        ("photos", {"x": tfds.features.Image()}, "differ in shape"),
        ("prices", {"y": np.float32}, "no classification set"),
        ("masks", {"y": tfds.features.Image(shape=(4, 4, 1))}, "no classification set"),
    ]:
        with pytest.raises(InputError, match=message):
            load_data(register_dataset(name, **features, on_download=lambda: pytest.fail("the download started")))
