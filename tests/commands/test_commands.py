import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxlin
from jaxlin.commands.main import COMMANDS
from jaxlin.core import gradcheck
from tests import oracle

SUMMARY_KEYS = """
status eta lam objective gap passes train_accuracy validation_accuracy test_accuracy rows features
classes warnings
"""


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def list_plot_names(directory):
    return {path.stem for path in Path(directory).glob("*.png")}


def test_help_does_not_import_jax(python):
    script = (
        "import sys; from jaxlin.commands import main\n"
        "assert not any(main.dispatch_command([*name, '--help']) for name in [[], *zip(main.COMMANDS)])\n"
        "assert not {'jax', 'sklearn', 'matplotlib', 'pyarrow'} & set(sys.modules)"
    )
    outcome = python("-c", script)
    assert outcome.exit_code == 0, outcome.err
    assert all(f"usage: jaxlin {name}" in outcome.out for name in COMMANDS)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("command", "status", "extra_plots"),
    [("train", "finished", set()), ("sweep", "finished", {"heatmap"}), ("solve", "converged", {"path"})],
)
def test_fit_commands_run_with_defaults_and_can_be_replotted(cli, command, status, extra_plots):
    summary = cli(command, "--plots").summary
    assert set(summary) >= set(SUMMARY_KEYS.split())
    assert (summary["status"], summary["rows"], summary["classes"]) == (status, 1797, list(range(10)))
    assert summary["validation_accuracy"] > 0.95
    (directory,) = Path("runs").iterdir()
    assert list_plot_names(directory) == {"loss", "templates", "samples", "misclassified", "confusion"} | extra_plots
    assert read_csv_rows(directory / "trials.csv")[summary["trial"]]["lam"] == str(summary["lam"])
    assert read_csv_rows(directory / "history.csv")[0]["step"] == "0"
    assert json.loads((directory / "config.json").read_text())["flags"]["scale"] == "center"
    original_pixels = np.asarray(Image.open(directory / "templates.png"))
    (directory / "templates.png").unlink()
    assert cli("plot", f"--workdir={directory}").exit_code == 0
    np.testing.assert_array_equal(np.asarray(Image.open(directory / "templates.png")), original_pixels)
    assert cli("evaluate", f"--model={directory}").out.startswith("rows                          1797")


def test_format_v1_run_directory_can_be_plotted(cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", "run")
    assert cli("plot", "--workdir=run").exit_code == 0
    assert list_plot_names("run") == {"loss", "path", "weights", "confusion"}


def test_gradcheck_exits_1_on_mismatch(cli, monkeypatch):
    assert cli("gradcheck", "--loss=softmax", "--bias=free").exit_code == 0
    monkeypatch.setattr("jaxlin.tuning.gradcheck.check_gradient", lambda *_: gradcheck.GradientErrors(0.5, 0, 0.5))
    outcome = cli("gradcheck")
    assert (outcome.exit_code, outcome.out.count("MISMATCH")) == (1, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "no command 'fit'"),
        ("train --etaa=1", "etaa"),
        ("train --eta=nan", "finite"),
        ("train --eta=0.1,0.2", "use sweep"),
        ("train --plots false", "stray argument 'false'"),
        ("train --loss=logistic", "hinge|softmax"),
        ("train --steps=0", "above 0"),
        ("train --validation=1", "below 1"),
        ("train --data=missing.csv", "no file"),
        ("train --label=3", "no table"),
        ("train --flagfile=missing.txt", "flagfile"),
        ("sweep --lam=1,x", "must be a number"),
        ("sweep --validation=0", "validation rows"),
        ("sweep --memory_gb=0.00001", "needs"),
        ("sweep --processes=2", "--coordinator"),
        ("solve --lam=0", "lam above 0"),
        ("solve --select=log_loss", "softmax"),
        ("solve --folds=3 --validation=0.1", "not both"),
        ("predict", "--model is needed"),
        ("evaluate --model=nowhere", "no model"),
        ("plot --workdir=.", "no finished run"),
    ],
)
def test_invalid_input_exits_2_with_one_message_and_no_files(cli, arguments, message):
    outcome = cli(*arguments.split())
    assert (outcome.exit_code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert not list(Path().glob("runs/*"))


def test_flagfile_may_have_byte_order_mark(cli, blobs_file):
    Path("flags.txt").write_text(f"--lam=0.5,0.25\n--data={blobs_file}\n--loss=Softmax\n", encoding="utf-8-sig")
    summary = cli("solve", "--flagfile=flags.txt", "--lam=0.125").summary
    assert (summary["lam"], summary["loss"], summary["rows"]) == (0.125, "softmax", 120)


def test_no_model_is_saved_when_all_trials_diverge(cli, blobs_file):
    for _ in range(2):
        outcome = cli("sweep", f"--data={blobs_file}", "--eta=10,20", "--lam=1", "--workdir=run")
        assert (outcome.exit_code, "every trial diverged" in outcome.err) == (1, True)
    assert [row["status"] for row in read_csv_rows("run/trials.csv")] == ["diverged"] * 2
    assert not Path("run/model.npz").exists()


@pytest.mark.optimized
@pytest.mark.parametrize("command", ["sweep", "solve"])
def test_test_labels_do_not_affect_selection_or_weights(cli, blobs_file, command):
    with np.load(blobs_file) as arrays:
        np.savez("shuffled.npz", **dict(arrays) | {"y_test": np.roll(arrays["y_test"], 1)})
    original, shuffled = (
        cli(command, f"--data={name}.npz", f"--workdir={name}").summary for name in ("blobs", "shuffled")
    )
    assert original["test_accuracy"] > shuffled["test_accuracy"]
    assert "top5_accuracy" not in original["test_metrics"]
    np.testing.assert_array_equal(jaxlin.load_model("blobs").weights, jaxlin.load_model("shuffled").weights)


def test_hidden_test_labels_are_not_scored(cli, blobs_file):
    x, y = oracle.make_blobs()
    np.savez("hidden.npz", x_train=x, y_train=y, x_test=x, y_test=np.full(120, -1))
    summary = cli("train", "--data=hidden.npz", "--workdir=run").summary
    assert summary["test_accuracy"] is None
    assert summary["notes"] == ["left out the test split: it has no labels"]
    assert cli("evaluate", "--model=run", "--data=hidden.npz").exit_code == 2
    assert cli("train", f"--data={blobs_file}", "--test_data=hidden.npz").exit_code == 2


def test_predict_in_new_process_matches_run(cli, python, blobs_file):
    summary = cli("solve", f"--data={blobs_file}", "--loss=softmax", "--lam=0.01", "--workdir=run").summary
    outcome = python("-m", "jaxlin", "predict", "--model=run/model.npz", f"--data={blobs_file}", "--output=out.csv")
    assert outcome.exit_code == 0
    data = jaxlin.load_data(blobs_file)
    table = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    assert (table[:, 0] == data.test.y).mean() == summary["test_accuracy"]
    np.testing.assert_allclose(
        table[:, 1:], jaxlin.solve(data, loss="softmax", lam=0.01).model.probabilities(data.test.x), rtol=1e-6
    )


@pytest.fixture
def special_character_model_flag(cli):
    labels = ["=1+1", "$x^$", 'a, "b"']
    with open("table.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["$\\size$", "noise", "kind"], *([i % 3 + i / 1000, i * 7 % 5, labels[i % 3]] for i in range(30))]
        )
    assert cli("solve", "--data=table.csv", "--lam=0.001", "--plots", "--workdir=run").exit_code == 0
    assert list_plot_names("run") == {"loss", "weights", "confusion"}
    return "--model=run"


def test_predict_outputs_every_row_and_escapes_labels(cli, special_character_model_flag):
    Path("new.csv").write_text("noise,kind,$\\size$\n1,,0\n?,unknown,1\n\n2,$x^$,2\n")
    assert cli("predict", special_character_model_flag, "--data=new.csv", "--output=out.csv").exit_code == 0
    rows = read_csv_rows("out.csv")
    assert [row["prediction"] for row in rows] == ["'=1+1", "$x^$", 'a, "b"']
    assert list(rows[0]) == ["prediction", "score_$x^$", "score_=1+1", 'score_a, "b"']
    metrics = json.loads(cli("evaluate", special_character_model_flag, "--data=new.csv", "--json").out)
    assert (metrics["rows"], metrics["accuracy"], len(metrics["warnings"])) == (2, 0, 2)


def test_failed_predict_leaves_files_unchanged(cli, special_character_model_flag):
    Path("notes.csv").write_text("user content")
    Path("narrow.csv").write_text("noise,kind\n1,x\n")
    Path("malformed.csv").write_text("noise,$\\size$\n1,2\n3,4\n1,many\n")
    assert cli("predict", special_character_model_flag, "--data=table.csv", "--output=out.csv").exit_code == 0
    original_contents = {path: path.read_bytes() for path in Path().glob("*.csv")}
    for arguments, message in [
        ("--data=table.csv --values=probabilities", "no probabilities"),
        ("--data=table.csv --output=table.csv --overwrite", "replace the input"),
        ("--data=table.csv --output=notes.csv", "--overwrite"),
        ("--data=narrow.csv --output=out.csv", "lacks columns"),
        ("--data=malformed.csv --output=out.csv", "'many' is not a number"),
        ("--data=digits --output=out.csv", "wrong width"),
    ]:
        outcome = cli("predict", special_character_model_flag, *arguments.split())
        assert (outcome.exit_code, message in outcome.err) == (2, True), outcome.err
    assert {path: path.read_bytes() for path in Path().glob("*.csv")} == original_contents
    assert not [name for name in os.listdir() if name.endswith("partial")]


def test_array_model_evaluates_table_and_npy_with_labels(cli, blobs_file):
    expected = cli("train", f"--data={blobs_file}", "--workdir=run").summary["test_accuracy"]
    test = jaxlin.load_data(blobs_file).test
    np.savetxt("test.txt", np.column_stack([test.x, test.y]))
    np.save("x.npy", test.x)
    np.savetxt("y.txt", test.y, "%d")
    for data in (["--data=test.txt"], ["--data=x.npy", "--labels=y.txt"]):
        assert json.loads(cli("evaluate", "--model=run", "--json", *data).out)["accuracy"] == expected
