"""Runs that release 0.4.0 stored still open, and predict the scores that it wrote beside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxlin

FIXTURES = Path(__file__).parents[1] / "fixtures/release-0.4.0"
RUNS = {
    "text": ("model.npz", "texts.csv"),
    "table": ("model.npz", "table.csv"),
    "plain": ("model.npz", "plain.csv"),
    "hog": ("model.npz", "images.npz"),
    "patches": ("model.npz", "images.npz"),
    "probe": ("model-layer-1.npz", "layers.npz"),
}


def read_scores(path):
    return pd.read_csv(path).drop(columns="prediction").to_numpy()


@pytest.mark.parametrize("run", RUNS)
def test_stored_model_predicts_its_stored_scores(cli, run):
    model_name, data_name = RUNS[run]
    jaxlin.load_model(FIXTURES / run / model_name).save("saved_again.npz")
    for model_path in (FIXTURES / run / model_name, "saved_again.npz"):
        flags = [f"--model={model_path}", f"--data={FIXTURES / data_name}", "--values=scores", "--output=scores.csv"]
        assert cli("predict", *flags).exit_code == 0
        np.testing.assert_allclose(read_scores("scores.csv"), read_scores(FIXTURES / f"{run}-scores.csv"), atol=1e-5)


@pytest.mark.parametrize("run", ["text", "plain", "hog"])
def test_stored_model_scores_a_dataset_that_this_release_loads(run):
    scores = jaxlin.load_model(FIXTURES / run).scores(jaxlin.load_data(FIXTURES / RUNS[run][1]))
    np.testing.assert_allclose(scores, read_scores(FIXTURES / f"{run}-scores.csv"), atol=1e-5)


@pytest.mark.parametrize(("run", "picture"), [("text", "words"), ("patches", "patches"), ("probe", "layers")])
def test_stored_run_is_plotted(cli, run, picture):
    shutil.copytree(FIXTURES / run, "run")
    assert cli("plot", "--workdir=run").exit_code == 0
    assert Path("run", f"{picture}.png").stat().st_size > 1000


def test_stored_run_is_recognized_by_its_command(cli):
    shutil.copytree(FIXTURES / "plain", "run")
    outcome = cli("solve", f"--data={FIXTURES / 'plain.csv'}", "--loss=softmax", "--lam=0.01", "--workdir=run")
    assert "finished already" in outcome.err
    assert outcome.summary == json.loads((FIXTURES / "plain/summary.json").read_text())


def test_stored_run_without_checksums_is_recognized_by_its_command(cli):
    shutil.copytree(FIXTURES / "plain", "run", ignore=shutil.ignore_patterns(".*"))
    outcome = cli("solve", f"--data={FIXTURES / 'plain.csv'}", "--loss=softmax", "--lam=0.01", "--workdir=run")
    assert "finished already" in outcome.err


def read_stored_keys(directory):
    """Returns the keys, the columns and the fingerprint of a run's files."""
    directory = Path(directory)
    config, summary = (json.loads((directory / name).read_text()) for name in ("config.json", "summary.json"))
    keys = {"config": sorted(config), "identity": sorted(config["identity"]), "summary": sorted(summary)}
    keys |= {path.name: path.read_text().splitlines()[0] for path in directory.glob("*.csv")}
    for path in directory.glob("*.npz"):
        with np.load(path) as arrays:
            keys[path.name] = sorted(arrays)
    return keys


# The run "table" is absent, as 0.4.0 read its split column as a feature.
@pytest.mark.parametrize(
    "run", ["plain", *(pytest.param(run, marks=pytest.mark.slow) for run in ("text", "hog", "patches", "probe"))]
)
def test_new_run_has_the_keys_and_the_fingerprint_of_the_stored_one(cli, run):
    config = json.loads((FIXTURES / run / "config.json").read_text())
    names = ("loss", "lam", "features", "filters", "text", "shots", "seeds")
    values = {name: config["flags"][name] for name in names if config["flags"].get(name)}
    flags = [f"--{name}={','.join(map(str, np.atleast_1d(value)))}" for name, value in values.items()]
    outcome = cli(config["identity"]["command"], f"--data={FIXTURES / RUNS[run][1]}", *flags, "--workdir=run")
    assert outcome.exit_code == 0, outcome.err
    actual = read_stored_keys("run")
    actual["identity"] = [name for name in actual["identity"] if name not in ("held_out", "init")]
    assert actual == read_stored_keys(FIXTURES / run)
    is_same_data = json.loads(Path("run/config.json").read_text())["fingerprint"] == config["fingerprint"]
    assert is_same_data == (run != "text")  # Text has another tokenizer now.
