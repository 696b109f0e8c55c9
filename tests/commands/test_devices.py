"""Commands give equal results on 1, 3 and 8 virtual devices, and on two processes."""

import concurrent.futures
import functools
import json
import re
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

import jaxlin
from jaxlin.commands import cluster
from jaxlin.runs.run_files import read_trials
from tests import oracle

GRID_FLAGS = "--eta=0.01,0.03,0.1,0.2,0.3 --lam=0.01 --loss=softmax"
JOBS = {
    "vanilla": f"sweep --method=vanilla --steps=15 {GRID_FLAGS}",
    "minibatch": f"sweep --steps=50 --batch_size=37 --optimizer=momentum {GRID_FLAGS}",
    "stochastic": "train --method=stochastic --steps=300",
    "softmax": "solve --loss=softmax --lam=0.1,0.01 --tol=1e-6",
    "hinge": "solve --lam=0.01",
    "sparse": "solve --data=sparse.svm --loss=softmax --lam=0.01,0.001 --folds=2 --tol=1e-6",
    "sparse_sweep": f"sweep --data=sparse.svm --steps=20 {GRID_FLAGS}",
}
RUN_JOBS_SCRIPT = """
import json, sys
from jaxlin.commands.main import dispatch_command
jobs, name, *flags = sys.argv[1:]
flags += ["--data=data.npz", "--plots=false"]
jobs = {key: job.split() for key, job in json.loads(jobs).items()}
sys.exit(max(dispatch_command([job[0], *flags, *job[1:], f"--workdir={name}/{key}"]) for key, job in jobs.items()))
"""


@pytest.fixture
def assert_matches_single_device(cli):
    x, y = oracle.make_blobs(5003, 140, 4, class_separation=0.15)  # No device count divides the row count.
    np.savez("data.npz", x=x.astype(np.float32), y=y)
    dump_svmlight_file(x[:301] * (x[:301] > 1.8), y[:301], "sparse.svm")

    def compare_runs(name):
        for key, job in JOBS.items():
            command, *flags = job.split()
            assert cli(command, "--data=data.npz", *flags, "--devices=1", f"--workdir=single/{key}").exit_code == 0
            expected_trials, actual_trials = (read_trials(Path(directory, key)) for directory in ("single", name))
            assert [trial.status for trial in actual_trials] == [trial.status for trial in expected_trials]
            # Two solutions agree only to within their duality gaps.
            np.testing.assert_allclose(
                [trial.objective for trial in actual_trials],
                [trial.objective for trial in expected_trials],
                rtol=1e-4 if key == "hinge" else 1e-5,
            )
            weights = [jaxlin.load_model(Path(directory, key)).weights for directory in ("single", name)]
            assert np.abs(weights[0] - weights[1]).max() < (2e-2 if job.startswith("solve") else 1e-4)

    return compare_runs


@pytest.mark.parametrize("device_count", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_virtual_devices_match_single_device(python, assert_matches_single_device, device_count):
    outcome = python("-c", RUN_JOBS_SCRIPT, json.dumps(JOBS), "sharded", f"--devices={device_count}")
    assert outcome.exit_code == 0, outcome.err
    assert json.loads(Path("sharded/vanilla/config.json").read_text())["flags"]["devices"] == device_count
    assert_matches_single_device("sharded")


def run_on_two_hosts(python, jobs, device_count=4):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        cluster_flags = [
            f"--coordinator=127.0.0.1:{port_socket.getsockname()[1]}",
            "--processes=2",
            f"--devices={device_count}",
        ]

    def run_process(process_id):
        return python(
            "-c",
            RUN_JOBS_SCRIPT,
            json.dumps(jobs),
            f"host{process_id}",
            *cluster_flags,
            f"--process_id={process_id}",
            no_proxy="127.0.0.1",
        )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_process, range(2)))


@pytest.mark.slow
def test_two_processes_match_single_device_and_only_first_writes(python, assert_matches_single_device):
    first, second = run_on_two_hosts(python, JOBS)
    assert (first.exit_code, second.exit_code) == (0, 0), first.err + second.err
    assert not Path("host1").exists()
    assert "saved in" not in second.out
    assert_matches_single_device("host0")
    outcomes = run_on_two_hosts(python, {"other": "solve --lam=5"}, device_count=3)
    assert [(outcome.exit_code, "devices=3" in outcome.err) for outcome in outcomes] == [(2, True)] * 2
    outcomes = run_on_two_hosts(python, {"hinge": "solve --lam=5"})
    assert [(outcome.exit_code, "other flags" in outcome.err) for outcome in outcomes] == [(2, True)] * 2


def test_invalid_or_busy_coordinator_address_is_reported(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        busy_address = f"127.0.0.1:{listener.getsockname()[1]}"
        for address, message in [("127.0.0.1", "HOST:PORT"), ("127.0.0.1:99999", "65535"), (busy_address, "in use")]:
            outcome = cli("solve", f"--coordinator={address}", "--processes=2", "--process_id=0")
            assert (outcome.exit_code, message in outcome.err) == (2, True)


def test_hostname_resolving_to_loopback_binds_all_interfaces(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", ("127.0.1.1", 9911))])
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: socket.socket())
    addresses = [cluster.get_bind_address(f"{host}:9911") for host in ("node0", "localhost", "127.0.1.1")]
    assert addresses == ["[::]:9911", "localhost:9911", "127.0.1.1:9911"]


def test_lapack_calls_are_unbatched_on_cpu():
    """Two concurrent batched LAPACK calls can deadlock on a CPU: see `unbatched_on_cpu`."""
    x, y = oracle.make_blobs(300, 20, 4)
    for loss in ("hinge", "softmax"):
        batched_minimize = jax.jit(jax.vmap(functools.partial(jaxlin.minimize, x, y, loss=loss, classes=4)))
        hlo_text = batched_minimize.trace(np.ones(3)).lower(lowering_platforms=("cpu",)).as_text()
        operand_shapes = re.findall(r"@lapack_\w+\(.*: \(tensor<((?:\d+x)+)", hlo_text)
        assert {shape.count("x") for shape in operand_shapes} == {2}
