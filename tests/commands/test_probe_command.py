"""`jaxlin probe`, and the flags for custom splits."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.axes import Axes
from PIL import Image
from safetensors.numpy import save_file

import jaxlin
from jaxlin.errors import StoppedError
from jaxlin.runs import checkpoints
from jaxlin.tuning.probe import layer_probes
from tests.tuning.test_probe import X, Y

FEW_SHOT_FLAGS = ["--shots=1,2", "--seeds=2", "--lam=0.1"]


def read_probe_table(directory="run"):
    return pd.read_csv(Path(directory, "probes.csv"), keep_default_na=False, na_values=[""])


def test_probe_writes_table_summary_plots_and_models(cli):
    np.savez("activations.npz", x_train=X[:150], y_train=Y[:150], x_test=X[150:], y_test=Y[150:])
    outcome = cli("probe", "--data=activations.npz", "--workdir=run", "--control", "--plots", *FEW_SHOT_FLAGS)
    options = {"shots": [1, 2], "seeds": 2, "lam": 0.1, "control": True}
    expected = pd.DataFrame(jaxlin.probe(X[:150], Y[:150], test=(X[150:], Y[150:]), **options).table)
    pd.testing.assert_frame_equal(read_probe_table().dropna(axis=1), expected.dropna(axis=1))
    last_layer_accuracies = expected.query("layer == 2 and shots == 2 and not control").test_accuracy
    assert f"{last_layer_accuracies.mean():.3f} +- {last_layer_accuracies.std():.3f}" in outcome.out
    assert min(Path("run", name).stat().st_size for name in ("layers.png", "shots.png")) > 10_000
    np.save("last.npy", X[150:, 2])
    model = f"--model=run/{outcome.summary['models']['2']}"
    predictions = [
        cli("predict", model, f"--data={data}", "--values=none").out for data in ("activations.npz", "last.npy")
    ]
    assert predictions[0] == predictions[1] == "\n".join(["prediction", *map(str, Y[150:]), ""])
    Path("run/shots.png").unlink()
    outcome = cli("probe", "--data=activations.npz", "--workdir=run", "--control", "--plots", *FEW_SHOT_FLAGS)
    assert "finished already" in outcome.err
    assert Path("run/shots.png").exists()


@pytest.mark.parametrize("source", ["npy", "npz", "safetensors"])
def test_layers_load_from_each_file_format(cli, source):
    layers_by_name = {name: np.ascontiguousarray(X[:, index]) for index, name in enumerate(["h.2", "h.10", "i"])}
    np.save("activations.npy", X)
    np.save("y.npy", Y)
    np.savez("activations.npz", **layers_by_name, labels=Y, texts=Y.astype(object))
    save_file(layers_by_name | {"labels": Y}, "activations.safetensors")
    outcome = cli(
        "probe",
        f"--data=activations.{source}",
        "--workdir=run",
        *FEW_SHOT_FLAGS,
        *["--labels=y.npy"] * (source == "npy"),
    )
    assert read_probe_table().layer.unique().tolist() == ([0, 1, 2] if source == "npy" else list(layers_by_name))
    np.testing.assert_allclose(
        read_probe_table().objective,
        [row["objective"] for row in jaxlin.probe(X, Y, shots=[1, 2], seeds=2, lam=0.1).table],
    )
    assert "48 rows are held out" in outcome.err and ("'texts'" in outcome.err) == (source == "npz")
    solve_outcome = cli("solve", f"--data=activations.{source}", *["--labels=y.npy"] * (source == "npy"))
    assert (solve_outcome.exit_code, "Use probe" in solve_outcome.err) == (2, True)


def test_layer_names_are_escaped_in_csv_and_file_names(cli):
    np.savez("activations.npz", **{"=1+1": X[:, 0], "../$a^$": X[:, 1]}, y=Y)
    assert cli("probe", "--data=activations.npz", "--workdir=run", "--plots", *FEW_SHOT_FLAGS).exit_code == 0
    assert read_probe_table().layer.unique().tolist() == ["'=1+1", "../$a^$"]
    assert len(list(Path("run").glob("model-layer-*.npz"))) == 2
    outcome = cli("probe", "--data=activations.npz", "--workdir=run", "--overwrite", "--models=false", *FEW_SHOT_FLAGS)
    assert outcome.exit_code == 0
    assert list(Path("run").glob("model*")) == []


def test_resumed_probe_fits_only_remaining_groups(cli, monkeypatch):
    np.savez("activations.npz", x=X, y=Y)
    flags = ["--data=activations.npz", "--shots=2,all", "--seeds=1", "--lam=0.1"]
    fitted_layers = []
    fit_group = layer_probes.fit_group
    assert cli("probe", *flags, "--workdir=uninterrupted").exit_code == 0

    def fit_until_interrupted(problem, *arguments):
        if len(fitted_layers) == 4 and not interruptions:
            interruptions.append(True)
            raise StoppedError(2)
        fitted_layers.append(problem.data.layer)
        return fit_group(problem, *arguments)

    interruptions = []
    monkeypatch.setattr(layer_probes, "fit_group", fit_until_interrupted)
    monkeypatch.setattr(checkpoints, "MIN_COMPUTE_TO_WRITE_RATIO", 0)
    assert cli("probe", *flags, "--workdir=run").exit_code == 130
    assert "carrying on" in cli("probe", *flags, "--workdir=run").err
    assert fitted_layers == ["0", "0", "1", "1", "2", "2"]
    pd.testing.assert_frame_equal(read_probe_table(), read_probe_table("uninterrupted"))
    np.testing.assert_array_equal(
        *(jaxlin.load_model(f"{run}/model-layer-0.npz").coef for run in ("run", "uninterrupted"))
    )


@pytest.mark.parametrize("command", ["train", "solve", "probe"])
def test_validation_data_and_all_test_sets_are_used(cli, command):
    frame = pd.DataFrame(X[:, 2, :4], columns=list("abcd")).assign(label=Y)
    frames = {"train": frame[:100], "val": frame[100:150], "a": frame[150:], "b": frame[150:].assign(label=0)}
    for name, rows in frames.items():
        rows.to_csv(f"{name}.csv", index=False)
    flags = "--data=train.csv --validation_data=val.csv --test_data=a.csv --test_data=b.csv --refit=false --lam=0.1"
    outcome = cli(command, *flags.split(), "--workdir=run")
    model = jaxlin.load_model("run/model-layer-0.npz" if command == "probe" else "run")
    accuracies = {name: (model.predict(rows) == rows.label).mean() for name, rows in frames.items()}
    if command == "probe":
        actual = read_probe_table().loc[0, ["validation_accuracy", "test_accuracy", "test_accuracy b.csv"]].tolist()
    else:
        summary = outcome.summary
        test_sets = outcome.summary["test_sets"]
        actual = [summary["validation_accuracy"], summary["test_accuracy"], test_sets[1]["accuracy"]]
        assert ([test_set["name"] for test_set in test_sets], summary["rows"], "b.csv" in outcome.out) == (
            ["a.csv", "b.csv"],
            100,
            1,
        )
    assert actual == pytest.approx([accuracies["val"], accuracies["a"], accuracies["b"]])
    np.testing.assert_allclose(model.scaling.shift, frame[:100].mean()[:4], atol=1e-5)
    assert json.loads(Path("run/config.json").read_text())["flags"]["test_data"] == ["a.csv", "b.csv"]


def test_directory_provides_validation_and_test_splits():
    for split, count in (("train", 4), ("val", 2), ("test", 1)):
        Path("shards").mkdir(exist_ok=True)
        pd.DataFrame({"a": np.arange(2 * count) / 7, "y": [0, 1] * count}).to_parquet(f"shards/{split}-0.parquet")
        for label, index in np.ndindex(2, count):
            Path(f"images/{split}/{label}").mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), 200 * label).save(f"images/{split}/{label}/{index}.png")
    for data in map(jaxlin.load_data, ("shards", "images")):
        assert [len(split.x) for split in (data, data.validation, data.test)] == [8, 4, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--validation_data=blobs.npz --folds=3", "only one of"),
        ("--test_labels=y.npy", "test_labels needs a file for each test_data"),
        ("--shots=few", "shots must be a number"),
    ],
)
def test_invalid_flags_are_reported(cli, blobs_file, flags, message):
    outcome = cli("probe", f"--data={blobs_file}", *flags.split())
    assert (outcome.exit_code, message in outcome.err) == (2, True)


def test_shots_plot_legend_lists_every_layer(cli, monkeypatch):
    labels = []
    add_legend = Axes.legend

    def record_legend(axes, **options):
        labels.extend(text.get_text() for text in add_legend(axes, **options).get_texts())

    monkeypatch.setattr(Axes, "legend", record_legend)
    names = [f"_model.encoder.layers.{index}.output" for index in range(12)]
    rng = np.random.default_rng(0)
    np.savez("layers.npz", y=np.arange(60) % 2, **{name: rng.normal(size=(60, 3)) for name in names})
    flags = ["--data=layers.npz", "--shots=1,2", "--seeds=2", "--models=false", "--plots", "--workdir=run"]
    assert cli("probe", *flags).exit_code == 0
    assert set(names) <= set(labels)
