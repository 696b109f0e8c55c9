"""Compares HOG with scikit-image's, and times `jaxlin solve` on CIFAR-10 with each feature map."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
from harness import Job
from problems import LabeledArrays
from tables import Row, format_speedup, print_table

import jaxlin

IMAGE_COUNT = 10_000
CELL_SHAPE = (4, 4)


def _load_images(path: Path) -> LabeledArrays:
    data = jaxlin.load_data(path)
    return data.images.unflatten_rows(data.x[:IMAGE_COUNT]).copy(), data.y[:IMAGE_COUNT]


def _create_jaxlin_hog_job(path: Path) -> Job:
    images, labels = _load_images(path)
    model = jaxlin.train(images[:100], labels[:100], features="hog", steps=1).model
    return Job(lambda: model.transform(images), len)


def _create_baseline_hog_job(path: Path) -> Job:
    from skimage import feature

    images, _ = _load_images(path)
    return Job(lambda: [feature.hog(image, 9, CELL_SHAPE, (2, 2), channel_axis=2) for image in images])


def _generate_command_rows(path: Path) -> Iterator[Row]:
    for features, loss in (("pixels", "softmax"), ("hog", "softmax"), ("hog", "hinge"), ("patches", "softmax")):
        with tempfile.TemporaryDirectory() as temp_directory, harness.use_empty_cache():
            flags = [f"--data={path}", f"--loss={loss}", f"--features={features}", f"--workdir={temp_directory}/run"]
            duration_s, peak_gb = harness.measure_process("-m", "jaxlin", "solve", *flags)
            summary = json.loads(Path(temp_directory, "run/summary.json").read_text())
        accuracies = (f"{summary[key]:.4f}" for key in ("validation_accuracy", "test_accuracy"))
        yield [features, f"{summary['features']:,}", loss, *accuracies, duration_s, peak_gb]


def run_benchmarks(data_directory: Path) -> None:
    path = data_directory / "cifar-10-batches-bin"
    title = "Image features: `jaxlin solve` on CIFAR-10, with lam chosen and pictures"
    header = "features | count | loss | validation accuracy | test accuracy | first run | GB"
    print_table(title, header, _generate_command_rows(path))

    baseline_s = harness.measure_baseline(_create_baseline_hog_job, path).warm_s
    jaxlin_s = harness.measure_jaxlin_warm(_create_jaxlin_hog_job, path).warm_s
    header = "scikit-image | jaxlin, with the colour histogram | speed-up"
    row: Row = [baseline_s, jaxlin_s, format_speedup(baseline_s, jaxlin_s)]
    print_table(f"HOG of {IMAGE_COUNT:,} images, warm", header, [row])
