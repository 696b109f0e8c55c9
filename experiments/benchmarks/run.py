"""Runs the benchmarks and prints their tables as Markdown. The machine must be otherwise idle.

It needs `pip install ".[benchmark]"`, and a directory of real data: see docs/benchmarks.md.
"""

import importlib.metadata
import os
import platform
from pathlib import Path

import functions
import growth
import harness
import images
import optima
import probes
import processes
import steps
import text
import tuning
from absl import app, flags

import jaxlin

SECTIONS = {
    "softmax": optima.benchmark_softmax,
    "shapes": optima.benchmark_shapes,
    "hinge": optima.benchmark_hinge,
    "tuning": tuning.run_benchmarks,
    "probes": probes.run_benchmarks,
    "text": text.run_benchmarks,
    "steps": steps.run_benchmarks,
    "functions": functions.run_benchmarks,
    "processes": processes.run_benchmarks,
    "images": images.run_benchmarks,
    "growth": growth.run_benchmarks,
}
PACKAGES = ("jax", "numpy", "torch", "scikit-learn", "cyanure", "pandas")

DATA_FLAG = flags.DEFINE_string("data", None, "The directory of real data.", required=True)
ONLY_FLAG = flags.DEFINE_list("only", list(SECTIONS), "The sections to run.")
flags.register_validator(ONLY_FLAG, lambda names: set(names) <= set(SECTIONS), f"choose from {', '.join(SECTIONS)}")


def main(_: list[str]) -> None:
    flops, bandwidth = harness.run_in_subprocess(harness.measure_peak_throughput)
    installed_versions = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed_versions[name]}" for name in PACKAGES if name in installed_versions)
    print(f"{os.cpu_count()} cores, measured at {flops / 1e9:.0f} GFLOP/s in float32 and {bandwidth / 1e9:.0f} GB/s.")
    print(f"Python {platform.python_version()}, jaxlin {jaxlin.__version__}, {versions}.")
    with harness.use_empty_cache():  # The user's cache is neither read nor written.
        for name in ONLY_FLAG.value:
            SECTIONS[name](Path(DATA_FLAG.value).resolve())


if __name__ == "__main__":
    app.run(main)
