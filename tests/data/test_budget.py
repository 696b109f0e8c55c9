"""Readers reject data that exceeds the memory budget before allocating it, and the default budget respects quotas."""

import gzip
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxlin
from jaxlin import quotas

BUDGET_BYTES = 30e6
OVERHEAD_BYTES = 70e6  # Twice the maximum line length.
# Prints the growth of the peak resident memory during load_data, and the error. Unlike tracemalloc, this includes the
# allocations of Arrow and Pillow. It reads VmHWM, because ru_maxrss starts at the parent process's peak.
PEAK_MEMORY_SCRIPT = r"""
import re, sys
from pathlib import Path
import pandas, PIL.Image, pyarrow.compute, sklearn.datasets  # Lazy imports would count as the reader's memory.
from jaxlin import InputError, load_data

def read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])

baseline_bytes = read_status_bytes("VmRSS")
try:
    load_data(sys.argv[1], memory_gb=float(sys.argv[2]))
except InputError as error:
    print(read_status_bytes("VmHWM") - baseline_bytes, error)
else:
    sys.exit("load_data raised no InputError")
"""


def write_gzip(name, line, repeat_count):
    Path(name).write_bytes(gzip.compress(line * (repeat_count // 20)) * 20)
    return name


def write_high_cardinality_table():
    rows = np.random.default_rng(0).integers(250, size=(40_000, 8)).tolist()
    Path("t.csv").write_text("".join(",".join(f"c{cell}" for cell in row) + f",{row[0] % 2}\n" for row in rows))
    return "t.csv"


def write_large_images():
    for label in "ab":
        Path("images", label).mkdir(parents=True)
        Image.new("1", (8000, 8000)).save(f"images/{label}/0.png")
    return "images"


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc/self/status")
@pytest.mark.parametrize(
    "write_source",
    [
        lambda: write_gzip("t.csv.gz", b"1.5,a\n2.5,b\n", 20_000_000),
        lambda: write_gzip("t.svm.gz", b"1 1:1 2:1\n2 1:2 3:1\n", 20_000_000),
        lambda: write_gzip("t.jsonl.gz", b'{"x": 1.5, "y": "a"}\n', 20_000_000),
        lambda: write_gzip("line.csv.gz", b"1.5,", 100_000_000),
        write_high_cardinality_table,
        write_large_images,
    ],
    ids=["csv", "libsvm", "jsonl", "one line", "one-hot", "images"],
)
def test_oversized_data_is_rejected_before_allocation(python, write_source):
    # Each worker thread prefetches a block, and Arrow's default allocator retains about 30 MB of freed memory.
    environment = {"SLURM_CPUS_PER_TASK": "2", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    outcome = python("-c", PEAK_MEMORY_SCRIPT, write_source(), BUDGET_BYTES / 1e9, **environment)
    assert outcome.exit_code == 0, outcome.err
    peak_growth_bytes, message = outcome.out.split(maxsplit=1)
    assert re.search("memory budget|past the limit", message)
    assert int(peak_growth_bytes) < BUDGET_BYTES + OVERHEAD_BYTES


def test_one_long_label_does_not_widen_label_array():
    labels = ["x" * 900, *"ab" * 10_000]
    Path("t.csv").write_text("".join(f"{index % 7}.5,{label}\n" for index, label in enumerate(labels)))
    data = jaxlin.load_data("t.csv", header="no")
    assert (data.y.tolist(), data.y.nbytes) == (labels, 8 * len(labels))
    assert jaxlin.solve(data, lam=1, loss="softmax").model.classes.tolist() == ["a", "b", labels[0]]


@pytest.fixture
def write_cgroup_files(monkeypatch, tmp_path):
    """Returns a function that writes files into a fake Linux cgroup hierarchy."""
    monkeypatch.setattr(quotas, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(quotas, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(quotas.os, "environ", {})

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")

    return write_files


def test_cgroup_v2_uses_lowest_ancestor_limit(write_cgroup_files):
    write_cgroup_files(
        {"membership": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": "4000", "memory.max": "9000"}
    )
    write_cgroup_files({"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"})
    assert (quotas.get_memory_limit(), quotas.get_core_limit()) == (4000, 3)


def test_cgroup_v1_container_reads_limits_at_mount_root(write_cgroup_files):
    write_cgroup_files(
        {"membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc", "memory/memory.limit_in_bytes": "5000"}
    )
    write_cgroup_files({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"})
    assert (quotas.get_memory_limit(), quotas.get_core_limit()) == (5000, np.inf)
    write_cgroup_files({"cpu,cpuacct/cpu.cfs_quota_us": "50000"})
    assert quotas.get_core_limit() == 1


def test_slurm_sets_default_budget_and_worker_count(python):
    script = "from jaxlin import host; print(host.get_host_memory_budget(None), host.WORKER_COUNT)"
    outcome = python("-c", script, SLURM_MEM_PER_CPU="100", SLURM_CPUS_ON_NODE="4", SLURM_CPUS_PER_TASK="1")
    assert outcome.out.split() == [str(200.0 * 2**20), "1"]
