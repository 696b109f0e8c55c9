"""The experiment scripts, and the side effects of the library. `make lint` checks the layers of imports."""

import ast
import re
from pathlib import Path

import pytest

import jaxlin
from jaxlin import experiment

ROOT = Path(__file__).parents[1]


def iter_imported_subpackages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxlin"):
            yield from (f"{node.module}.{name.name}".split(".")[1] for name in node.names)


def test_experiments_use_only_the_public_api():
    scripts = list((ROOT / "experiments").rglob("*.py"))
    assert len(scripts) > 10
    for path in scripts:
        used = re.findall(r"(?:from|import) jaxlin\.(\w+)", path.read_text()) + list(iter_imported_subpackages(path))
        assert set(used) <= {"estimator", "experiment", *jaxlin.__all__}, path


def test_library_changes_no_setting_and_imports_no_optional_package(python):
    script = """
import sys, jax, numpy, jaxlin
from absl import flags
settings, defined = dict(jax.config.values), set(flags.FLAGS)
for fit in (jaxlin.train, jaxlin.solve):
    fit(numpy.eye(6), [0, 1] * 3, lam=1)
assert (dict(jax.config.values), jax.numpy.ones(1).dtype) == (settings, "float32")
assert not {"sklearn", "matplotlib", "tensorflow_datasets", "pyarrow"} & set(sys.modules)
assert not {"eta", "lam", "data"} & set(flags.FLAGS)
"""
    outcome = python("-c", script)
    assert outcome.exit_code == 0, outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "plot_name"),
    [
        ("sweep_eta_lam", "heatmap.png"),
        ("compare_descents", "by_time.png"),
        ("svm_vs_softmax", "svm_vs_softmax.png"),
        ("overfitting", "overfitting.png"),
    ],
)
def test_experiment_writes_its_plot(python, blobs_file, script, plot_name):
    outcome = python(ROOT / "experiments" / f"{script}.py", f"--data={blobs_file}", "--workdir=run")
    assert outcome.exit_code == 0, outcome.err
    assert Path("run", plot_name).stat().st_size > 10_000


@pytest.mark.slow
def test_better_features_writes_a_run_for_each_feature_map(python):
    flags = "--data=digits --filters=4 --lam=0.01 --validation=0.2 --plots=false --workdir=run"
    outcome = python(ROOT / "experiments/better_features.py", *flags.split())
    assert outcome.exit_code == 0, outcome.err
    assert sorted(path.stem for path in Path("run").glob("[!.]*")) == [
        "better_features",
        "hog",
        "patches-1",
        "patches-4",
        "pixels",
    ]


def test_read_texts_uses_the_table_reader():
    Path("rows.csv").write_text("Survey;\nText;Mood\nall is well;good\nnot so, well;bad\nno label;\n")
    texts, labels = experiment.read_texts("rows.csv", "text")
    assert (texts.tolist(), labels.tolist()) == (["all is well", "not so, well"], ["good", "bad"])


def test_classic_recipe_refuses_other_data(python):
    outcome = python(ROOT / "experiments/reproduce_cifar10.py", "--data=digits")
    assert (outcome.exit_code, "50,000 x 3072" in outcome.err) == (2, True)
