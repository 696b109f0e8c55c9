import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import KFold

import jaxlin
from jaxlin.commands import fitting
from jaxlin.commands.flags import Flags
from jaxlin.data.dataset import create_dataset
from jaxlin.experiment import Experiment
from jaxlin.options import DescentOptions
from jaxlin.runs import checkpoints
from jaxlin.runs.identity import compute_fingerprint
from jaxlin.tuning.solver import host_loop

# Runs a command with a checkpoint at every opportunity. patch.multiple raises if one of the constants does not exist.
FREQUENT_CHECKPOINT_SCRIPT = """
from unittest import mock
from jaxlin.commands.main import main
with mock.patch.multiple("jaxlin.runs.checkpoints", MIN_INTERVAL_S=0, MIN_COMPUTE_TO_WRITE_RATIO=0):
    main()
"""


@pytest.fixture
def schedule_signal(monkeypatch):
    """Returns a function that schedules a signal to this process at a run's nth checkpoint opportunity."""

    def patch_checkpoints(call_number, signal_number=signal.SIGINT):
        pause = checkpoints.Checkpoints.checkpoint_if_due
        call_counter = iter(range(1, 10**9))

        def signal_and_checkpoint(self, *arguments, **options):
            if next(call_counter) == call_number:
                signal.raise_signal(signal_number)
            pause(self, *arguments, **options)

        monkeypatch.setattr(checkpoints.Checkpoints, "checkpoint_if_due", signal_and_checkpoint)

    return patch_checkpoints


def assert_same_run(expected_run, actual_run):
    for name in ("trials.csv", "history.csv"):
        assert Path(expected_run, name).read_bytes() == Path(actual_run, name).read_bytes()
    assert jaxlin.load_model(expected_run).weights.tobytes() == jaxlin.load_model(actual_run).weights.tobytes()


@pytest.mark.optimized
def test_randomly_killed_sweep_matches_uninterrupted_run(python):
    flags = [
        "sweep",
        "--eta=0.001,0.003",
        "--lam=0.1,1",
        "--steps=40000",
        "--optimizer=adam",
        "--schedule=cosine",
        "--plots=false",
    ]
    assert python("-m", "jaxlin", *flags, "--workdir=uninterrupted").exit_code == 0
    rng = random.Random(0)
    checkpoint = Path("resumed/checkpoint.npz")
    for signal_number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        previous_mtime = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        with subprocess.Popen(
            [sys.executable, "-c", FREQUENT_CHECKPOINT_SCRIPT, *flags, "--workdir=resumed"], stderr=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == previous_mtime:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
            process.send_signal(signal_number)
        assert process.returncode == (-9 if signal_number == signal.SIGKILL else 143)
    assert "carrying on" in python("-m", "jaxlin", *flags, "--workdir=resumed").err
    assert_same_run("uninterrupted", "resumed")
    assert {path.name for path in Path("resumed").iterdir()} == {path.name for path in Path("uninterrupted").iterdir()}


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("flags", "call_number"),
    [
        ("train --method=stochastic --steps=300000 --optimizer=momentum", 2),
        ("train --method=vanilla --steps=600 --data=large.npz", 1),
        ("sweep --steps=50 --memory_gb=0.002 --eta=1e-4,3e-4,5e-4,1e-3,3e-3,5e-3,1e-2 --lam=0,0.01,0.1,1,3,10", 2),
        ("sweep --seed=1", 2),
    ],
)
def test_descent_resumes_bitwise_identically_after_sigint(cli, schedule_signal, flags, call_number):
    np.savez("large.npz", x=np.random.default_rng(0).random((3000, 200)), y=np.arange(3000) % 3)
    assert cli(*flags.split(), "--workdir=uninterrupted").exit_code == 0
    schedule_signal(call_number)
    assert cli(*flags.split(), "--workdir=resumed").exit_code == 130
    assert not Path("resumed/summary.json").exists()
    assert "carrying on" in cli(*flags.split(), "--workdir=resumed").err
    assert_same_run("uninterrupted", "resumed")


@pytest.mark.optimized
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_resumed_solve_skips_finished_fits(cli, schedule_signal, monkeypatch, loss):
    solved_lams = []
    minimise = host_loop.minimize_batch

    def record_solve(*arguments):
        solution = minimise(*arguments)
        solved_lams.append(arguments[2])
        return solution

    monkeypatch.setattr(host_loop, "minimize_batch", record_solve)
    flags = ["solve", f"--loss={loss}", "--lam=10,1,0.1,0.01", "--folds=2"]
    expected = cli(*flags).summary
    solved_lams.clear()
    schedule_signal(55 if loss == "hinge" else 22, signal.SIGTERM)
    assert cli(*flags, "--workdir=run").exit_code == 143
    assert 1 <= len(solved_lams) < 4
    resumed = cli(*flags, "--workdir=run").summary
    assert solved_lams == [10, 1, 0.1, 0.01]
    assert (resumed["status"], resumed["lam"]) == ("converged", expected["lam"])
    assert resumed["objective"] == pytest.approx(expected["objective"], rel=1e-4)


def test_finished_run_is_replaced_only_with_overwrite(cli, blobs_file):
    flags = ["train", f"--data={blobs_file}", "--steps=20", "--workdir=run"]
    first_outcome = cli(*flags)
    modification_times = {path: path.stat().st_mtime_ns for path in Path("run").glob("[!.]*")}
    second_outcome = cli(*flags)
    assert (second_outcome.exit_code, second_outcome.out, "finished already" in second_outcome.err) == (
        0,
        first_outcome.out,
        True,
    )
    for extra_flags, message in [
        ("--seed=1", "seed was 0"),
        ("--data=digits", "other data"),
        ("--eta=1,2 --overwrite", "use sweep"),
    ]:
        outcome = cli(*flags, *extra_flags.split())
        assert (outcome.exit_code, message in outcome.err) == (2, True)
    with filelock.FileLock("run/.lock"):
        assert "another run is using" in cli(*flags, "--overwrite").err
    assert {path: path.stat().st_mtime_ns for path in Path("run").glob("[!.]*")} == modification_times
    Path("run/notes.txt").write_text("user content")
    assert cli(*flags, "--lam=0.5", "--overwrite").summary["lam"] == 0.5
    assert Path("run/notes.txt").exists()


def test_foreign_config_file_is_not_replaced(cli):
    Path("config.json").write_text(json.dumps({"theme": "dark"}))
    outcome = cli("train", "--workdir=.")
    assert (outcome.exit_code, "'config.json'" in outcome.err) == (2, True)


def test_full_disk_preserves_last_checkpoint(cli, schedule_signal, monkeypatch):
    flags = ["train", "--steps=3000"]
    assert cli(*flags, "--workdir=uninterrupted").exit_code == 0
    schedule_signal(1)
    assert cli(*flags, "--workdir=run").exit_code == 130
    checkpoint = Path("run/checkpoint.npz").read_bytes()

    def write_until_disk_full(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", write_until_disk_full)
        patch.setattr(checkpoints, "MIN_INTERVAL_S", 0)
        patch.setattr(checkpoints, "MIN_COMPUTE_TO_WRITE_RATIO", 0)
        outcome = cli(*flags, "--workdir=run")
    assert (outcome.exit_code, "checkpoint.npz: No space left on device" in outcome.err) == (1, True)
    assert Path("run/checkpoint.npz").read_bytes() == checkpoint
    assert cli(*flags, "--workdir=run").exit_code == 0
    assert_same_run("uninterrupted", "run")


def test_fingerprint_covers_vocabulary_and_default_scaling():
    def load_texts(word):
        return jaxlin.load_data(pd.DataFrame({"text": [f"please {word}", "please send"], "label": [0, 1]}), text="text")

    misspelled = load_texts("recieve")
    corrected = load_texts("receive")
    np.testing.assert_array_equal(misspelled.x.toarray(), corrected.x.toarray())
    assert compute_fingerprint(misspelled) != compute_fingerprint(corrected)
    dense = create_dataset(np.eye(4), np.arange(4))
    densified = create_dataset(sparse.csr_array(np.eye(4)), np.arange(4))
    np.testing.assert_array_equal(dense.x, densified.x)
    assert compute_fingerprint(dense) != compute_fingerprint(densified)


def create_scaled_hinge(costs):
    class ScaledHinge:
        def value(self, scores, labels):
            return jaxlin.Hinge().value(scores, labels) * jnp.asarray(costs)[labels]

    return ScaledHinge()


OPTION_VARIANTS = {
    "held_out": lambda variant: np.arange(120) % 4 == variant,
    "init": lambda variant: (np.full((3, 5), float(variant)), np.zeros(3)),
    "optimizer": lambda variant: lambda rate: optax.sgd(rate, momentum=0.5 + 0.1 * variant),
    "loss": lambda variant: create_scaled_hinge(np.full(1000, 1.0 + variant, np.float32)),
    "folds": lambda variant: KFold(2, shuffle=True, random_state=variant),
    "class_weight": lambda variant: {np.int64(0): 2 + variant},
}


@pytest.mark.parametrize("keyword", OPTION_VARIANTS)
def test_experiment_run_is_reused_only_for_equivalent_options(blobs_file, keyword):
    flags = Flags()
    fitting.define_flags(flags, DescentOptions)
    flags.parse([f"--data={blobs_file}", "--steps=5", "--plots=false"])
    experiment = Experiment("train", flags, Path("run"))
    create_value = OPTION_VARIANTS[keyword]
    assert experiment.run(**{keyword: create_value(0)}) == experiment.run(**{keyword: create_value(0)})
    for changed in (create_value(1), None):
        with pytest.raises(jaxlin.InputError, match=f"{keyword} was"):
            experiment.run(**{keyword: changed})


def test_fingerprint_covers_label_dtype_and_validation_terms():
    x = np.eye(4)
    y = np.arange(4) % 2
    assert compute_fingerprint(create_dataset(x, y.astype("u1"))) != compute_fingerprint(
        create_dataset(x, y.astype(bool))
    )
    Path("train.csv").write_text("text,label\nmy card is lost,card\nwhat is the rate,rate\n")
    fingerprints = set()
    for word in ("stolen", "broken"):
        Path("validation.csv").write_text(f"text,label\nmy card is {word},card\n")
        data = jaxlin.load_data("train.csv", validation_data="validation.csv", text="text")
        fingerprints.add(compute_fingerprint(data))
    assert len(fingerprints) == 2
