"""Protection of user files, signal handling and fork safety."""

import concurrent.futures
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jaxlin
from jaxlin.runs import checkpoints
from tests import oracle

TRAIN_ARGUMENTS = ("train", "--steps=5", "--workdir=run")


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


@pytest.mark.parametrize("has_previous_run", [False, True])
@pytest.mark.parametrize("name", ["trials.csv", "model.npz", "config.json", "checkpoint.npz", "loss.png", ".lock"])
def test_user_file_is_never_replaced(cli, name, has_previous_run):
    os.mkdir("run")
    if has_previous_run:
        assert cli(*TRAIN_ARGUMENTS).exit_code == 0
    Path("run", name).write_text("user content")
    original_contents = read_files("run")
    outcome = cli(*TRAIN_ARGUMENTS, "--overwrite", "--plots")
    assert (outcome.exit_code, name in outcome.err) == (2, True)
    assert (read_files("run"), Path("run", name).read_text()) == (original_contents, "user content")


def test_user_plot_survives_overwrite_and_plot(cli):
    assert cli(*TRAIN_ARGUMENTS).exit_code == 0
    Path("run/loss.png").write_text("user content")
    assert cli(*TRAIN_ARGUMENTS, "--overwrite").exit_code == 0
    assert cli("plot", "--workdir=run").exit_code == 2
    assert Path("run/loss.png").read_text() == "user content"


def test_symlink_target_is_not_overwritten(cli):
    assert cli(*TRAIN_ARGUMENTS).exit_code == 0
    os.replace("run/model.npz", "kept.npz")
    os.symlink("../kept.npz", "run/model.npz")
    original_contents = Path("kept.npz").read_bytes()
    assert cli(*TRAIN_ARGUMENTS, "--overwrite", "--lam=3").exit_code == 2
    assert Path("kept.npz").read_bytes() == original_contents


def test_input_file_is_never_replaced(cli, blobs_file):
    outcome = cli("sweep", f"--data={blobs_file}", "--steps=5", "--eta=0.1,0.2", "--lam=0,1", "--workdir=run")
    assert outcome.exit_code == 0
    original_contents = read_files("run")
    outcome = cli(*TRAIN_ARGUMENTS, "--data=run/history.csv", "--label=trial", "--overwrite")
    assert (outcome.exit_code, "its own input 'history.csv'" in outcome.err) == (2, True)
    np.save("x.npy", jaxlin.load_data(blobs_file).x)
    np.savetxt("y.txt", jaxlin.load_data(blobs_file).y, "%d")
    for output in ("run/model.npz", "y.txt"):
        outcome = cli("predict", "--model=run", "--data=x.npy", "--labels=y.txt", f"--output={output}", "--overwrite")
        assert (outcome.exit_code, "replace the input" in outcome.err) == (2, True)
    assert read_files("run") == original_contents


def test_run_without_checksums_is_plotted_twice_but_never_overwritten(cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", "run")
    Path("run/samples.png").write_text("user content")
    assert cli("plot", "--workdir=run").exit_code == 0
    os.remove("run/.jaxlin-files.json")
    assert cli("plot", "--workdir=run").exit_code == 0
    with Path("run/trials.csv").open("a") as file:
        file.write("my notes\n")
    original_contents = read_files("run")
    outcome = cli(*TRAIN_ARGUMENTS, "--overwrite")
    assert (outcome.exit_code, "trials.csv" in outcome.err) == (2, True)
    assert read_files("run") == original_contents


@pytest.mark.parametrize("name", ["model.npz", "history.csv"])
def test_run_with_missing_output_is_regenerated(cli, name):
    assert cli(*TRAIN_ARGUMENTS).exit_code == 0
    os.remove(f"run/{name}")
    assert cli(*TRAIN_ARGUMENTS).exit_code == 0
    assert Path("run", name).exists()


def test_concurrent_saves_are_atomic_and_keep_permissions():
    model = jaxlin.train(*oracle.make_blobs(), steps=5).model
    model.save("model.npz")
    os.chmod("model.npz", 0o640)

    def save_and_load(_):
        model.save("model.npz")
        return jaxlin.load_model("model.npz").weights

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for weights in pool.map(save_and_load, range(60)):
            np.testing.assert_array_equal(weights, model.weights)
    assert (os.listdir(), os.stat("model.npz").st_mode & 0o777) == (["model.npz"], 0o640)


@pytest.mark.parametrize(
    ("flags", "resume_hint"),
    [
        ("--workdir=run", "same command again"),
        ("--workdir=run --overwrite", "same command without --overwrite"),
        ("", "same command with --workdir=runs/train-"),
    ],
)
def test_resume_hint_matches_flags(cli, monkeypatch, flags, resume_hint):
    monkeypatch.setattr(checkpoints.Checkpoints, "report_progress", lambda *_: signal.raise_signal(signal.SIGINT))
    outcome = cli("train", "--steps=5", *flags.split())
    assert (outcome.exit_code, resume_hint in outcome.err) == (130, True)


# A shell's background job inherits an ignored SIGINT, so the script restores the default handler.
INTERRUPTIBLE_SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
from jaxlin.commands.main import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_sigint_during_jax_import_exits_cleanly():
    for attempt in range(8):
        command = [sys.executable, "-c", INTERRUPTIBLE_SCRIPT, "sweep", "--steps=1000000", f"--workdir=run{attempt}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and "jaxlib" not in Path(f"/proc/{process.pid}/maps").read_text():
                time.sleep(0.002)
            time.sleep(attempt * 0.02)
            process.send_signal(signal.SIGINT)
            try:
                stderr = process.communicate(timeout=60)[1]
            finally:
                process.kill()
        assert (process.returncode, "Traceback" in stderr) == (130, False)


FORK_SCRIPT = """
import multiprocessing, numpy as np, jaxlin
def fit_model(_=None):
    try:
        return jaxlin.train(np.eye(6), [0, 1] * 3, steps=2).best.status
    except RuntimeError as error:
        return str(error)
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(fit_model).get(60))
    import jax
    jax.numpy.ones(1)
"""


def test_fit_in_forked_child_fails_only_after_jax_initialization(python):
    early_fork_output, late_fork_output = python("-c", FORK_SCRIPT).out.splitlines()
    assert (early_fork_output, "'spawn'" in late_fork_output) == ("finished", True)


def test_predict_replaces_only_prediction_files(cli, blobs_file):
    assert cli("solve", f"--data={blobs_file}", "--lam=1", "--workdir=run").exit_code == 0
    for content, exit_codes in [
        ("notes\n", (2, 2)),
        ("\nnotes\n", (2, 2)),
        ("prediction,truth\n1,1\n", (2, 2)),
        ("prediction,score_0,remark\n1,1,odd\n", (2, 0)),
        ("prediction,probability_a\n1,1\n", (0, 0)),
    ]:
        for flags, exit_code in zip(([], ["--overwrite"]), exit_codes, strict=True):
            Path("out.csv").write_text(content)
            outcome = cli("predict", "--model=run", f"--data={blobs_file}", "--output=out.csv", *flags)
            assert outcome.exit_code == exit_code
            assert (Path("out.csv").read_text() == content) == bool(exit_code)


def test_finished_run_regenerates_missing_plots(cli, blobs_file):
    command = ("solve", f"--data={blobs_file}", "--lam=1", "--workdir=run")
    assert cli(*command).exit_code == 0
    for _ in range(2):
        assert "finished already" in cli(*command, "--plots").err
        Path("run/weights.png").unlink()


def test_output_is_escaped_on_ascii_console(cli, python):
    np.savez("t.npz", x=np.eye(2)[np.arange(8) % 2], y=["персик", "✓"] * 4)
    assert cli("solve", "--data=t.npz", "--lam=0.1", "--workdir=run").exit_code == 0
    outcome = python("-m", "jaxlin", "evaluate", "--model=run", "--data=t.npz", PYTHONIOENCODING="ascii")
    assert (outcome.exit_code, "\\u2713" in outcome.out) == (0, True)


@pytest.mark.parametrize("arguments", [["--help"], ["solve", "--help"]], ids=" ".join)
def test_help_to_closed_pipe_is_silent(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "jaxlin", *arguments]
    process = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE, text=True)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (1, "")
