"""Published and independently computed results, on the files in JAXLIN_TEST_DATA."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import compose, datasets, impute, linear_model, model_selection, pipeline, preprocessing, svm

import jaxlin
from jaxlin.data import splits
from jaxlin.runs.run_files import read_histories

pytestmark = pytest.mark.real_data
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def cifar(real_data):
    return jaxlin.load_data(real_data / "cifar-10-batches-bin")


def test_cifar10_pickle_and_binary_formats_match(real_data, cifar):
    pickled = jaxlin.load_data(real_data / "cifar-10-batches-py")
    for expected, actual in ((cifar, pickled), (cifar.test, pickled.test)):
        assert (expected.x == actual.x).all()
        assert (expected.y == actual.y).all()
    assert pickled.class_names == cifar.class_names


def test_first_cifar10_image_matches_reference_scores(cifar):
    theta = np.random.RandomState(1).randn(10, 3073)
    mean_image = cifar.x[np.arange(50_000) // 10_000 != 2].mean(0)
    scores = jaxlin.scores(jaxlin.Params(theta[:, :-1], theta[:, -1]), cifar.x[:1] - mean_image)
    expected = [-4953.17018765, 2342.99701817, -1089.8713787, -2563.4406432, -10008.10726685]
    expected += [-1805.66511407, 3983.61933401, 93.40001031, 966.25345641, 7364.63880978]
    np.testing.assert_allclose(scores[0], expected, atol=0.02)
    np.testing.assert_allclose(jaxlin.Hinge().per_class(scores, cifar.y[:1])[0], [0] * 9 + [3382.01947577], atol=0.02)


def test_cifar10_reproduction_matches_reference_history(python, real_data):
    outcome = python(
        ROOT / "experiments/reproduce_cifar10.py", f"--data={real_data}/cifar-10-batches-py", "--workdir=run"
    )
    assert outcome.summary["test_accuracy"] == pytest.approx(0.369, abs=5e-4)
    expected = [791.347841, 782.834717, 711.081607, 287.448244, 10.202127, 5.298063]
    np.testing.assert_allclose(
        read_histories(Path("run"))[0].objectives[[0, 1, 10, 100, 500, 999]], expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("command", "loss", "data", "accuracy"),
    [
        ("sweep", "hinge", "cifar-10-batches-bin", 0.385),
        ("sweep", "softmax", "cifar-10-batches-bin", 0.385),
        ("solve", "softmax", "cifar-10-batches-bin", 0.40),
        ("solve", "softmax", "fashion-mnist", 0.84),
    ],
)
def test_default_flags_reach_known_accuracy(cli, real_data, command, loss, data, accuracy):
    assert cli(command, f"--loss={loss}", f"--data={real_data / data}").summary["test_accuracy"] >= accuracy


@pytest.mark.parametrize(
    ("name", "c", "optimum", "percent"),
    [
        # Optima from Clarabel; accuracies from Table 5 of Wang and Scott (ICML 2021).
        ("dna", 2**-6, 0.2214460, 94.77),
        ("dna", 2**-4, 0.1217954, 95.11),
        ("dna", 2**-2, 0.0629001, 93.76),
        ("dna", 1, 0.0256432, 92.41),
        ("satimage", 2**-6, 0.6394702, 82.35),
        ("satimage", 2**-4, 0.5222016, 83.20),
        ("satimage", 2**-2, 0.4509795, 83.80),
        ("satimage", 1, 0.4055347, 84.20),
    ],
)
def test_hinge_matches_weston_watkins_optima(cli, real_data, name, c, optimum, percent):
    data = real_data / f"{name}.scale"
    lam = 1 / (2 * c * {"dna": 2000, "satimage": 4435}[name])
    flags = [f"--data={data}", f"--test_data={data}.t", f"--lam={lam}", "--scale=none", "--bias=none"]
    summary = cli("solve", *flags).summary
    assert summary["status"] == "converged"
    assert summary["objective"] == pytest.approx(optimum, rel=1e-4)
    assert 100 * summary["test_accuracy"] == pytest.approx(percent, abs=0.3)


@pytest.mark.parametrize(("lam", "optimum", "max_passes"), [(1e-2, 4.0871, 60), (1e-4, 3.2188, 150)])
def test_hinge_on_cifar10_converges_within_pass_limit(cifar, lam, optimum, max_passes):
    x = cifar.x[:40_000]
    y = cifar.y[:40_000]
    best = jaxlin.solve(x / np.float32(255), y, lam=lam, scale="center", bias="penalized").best
    assert best.status == "converged"
    assert best.objective == pytest.approx(optimum, rel=1.2e-4)
    assert best.passes <= max_passes


def test_softmax_on_dinov2_matches_scikit_learn(real_data):
    data = jaxlin.load_data(real_data / "cifar10-dinov2.npz")
    best = jaxlin.solve(data, loss="softmax", lam=1e-4, scale="none").best
    assert best.objective == pytest.approx(0.1233396, rel=1e-4)  # scikit-learn's newton-cg at alpha = 2.4 and tol 1e-6.


def load_reference_data(path):
    if path.suffix == ".npz":
        with np.load(path) as stored:
            return pd.DataFrame(stored["x_train"].astype(np.float32)), stored["y_train"]
    if ".scale" in path.name:
        x, y = datasets.load_svmlight_file(path)
        return pd.DataFrame(x.toarray()), y
    table = pd.read_csv(
        path, sep=";" if "wine" in path.name else ",", na_values="?", header=None if "glass" in path.name else 0
    )
    y = table.pop("species" if "penguins" in path.name else table.columns[-1]).to_numpy()
    return table.iloc[:, 1:] if "glass" in path.name else table, y


def compute_reference_accuracy(x, y, test_mask, loss):
    reference = linear_model.LogisticRegression(solver="newton-cg") if loss == "softmax" else svm.LinearSVC(dual=False)
    categorical_encoder = (
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        [index for index, dtype in enumerate(x.dtypes) if dtype.kind == "O"],
    )
    transformer = compose.make_column_transformer(
        categorical_encoder, remainder=pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    )
    steps = pipeline.Pipeline([("prepare", transformer), ("classifier", reference)])
    if loss == "softmax":
        grid = {"classifier__alpha": np.logspace(3, -1, 5)}
    else:
        grid = {"classifier__C": np.logspace(-3, 1, 5)}
    search = model_selection.GridSearchCV(steps, grid, cv=3)
    return search.fit(x[~test_mask], y[~test_mask]).score(x[test_mask], y[test_mask])


# Results of `compute_reference_accuracy` with scikit-learn 1.10, where its search takes minutes.
RECORDED_REFERENCE_ACCURACIES = {("cifar10-dinov2.npz", "hinge"): 0.87542, ("mnist1000.scale", "hinge"): 0.815}
FILES = """
dna.scale dna.scale.t satimage.scale satimage.scale.t mnist1000.scale winequality-white.csv
penguins.csv dermatology.data glass.data cifar10-dinov2.npz
"""


@pytest.mark.filterwarnings("ignore:The least populated class", "ignore:Liblinear failed to converge")
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
@pytest.mark.parametrize("name", FILES.split())
def test_every_dataset_matches_tuned_pipeline_and_predicts_from_file(cli, real_data, name, loss):
    x, y = load_reference_data(real_data / name)
    data = jaxlin.load_data(real_data / name, label="species" if name == "penguins.csv" else None)
    scores = []
    # In the smallest files one row changes accuracy by two percentage points, so average over ten splits.
    for seed in range(10 if len(y) < 500 else 1):
        test_mask = splits.create_holdout_mask(np.unique(y, return_inverse=True)[1], 0.2, seed)
        fits = [fit(data, loss=loss, seed=seed) for fit in (jaxlin.train, jaxlin.sweep)]
        # `solve` refits on all rows, so the test rows get zero weight.
        fits.append(jaxlin.solve(data, loss=loss, sample_weight=~test_mask))
        reference = RECORDED_REFERENCE_ACCURACIES.get((name, loss)) or compute_reference_accuracy(x, y, test_mask, loss)
        scores.append([reference, *((fit.model.predict(data) == data.y)[test_mask].mean() for fit in fits)])
    reference, *accuracies = np.mean(scores, 0)
    print(name, loss, "reference, train, sweep, solve:", np.mean(scores, 0).round(3))
    assert min(accuracies) >= reference - 0.02
    assert name != "glass.data" or max(accuracies) < 0.85  # Its row ID column would leak the label.
    fits[0].model.save("model.npz")
    outcome = cli("predict", "--model=model.npz", f"--data={real_data / name}", "--split=train", "--output=out.csv")
    assert outcome.exit_code == 0
    with open("out.csv") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == list(map(str, fits[0].model.predict(data)))


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_banking77_trains_with_default_flags(cli, real_data, loss):
    files = f"--data={real_data / 'banking77-train.csv'}", f"--test_data={real_data / 'banking77-test.csv'}"
    summary = cli("solve", *files, f"--loss={loss}").summary
    assert summary["status"] == "converged"
    assert summary["features"] == 24_022
    assert summary["warnings"] == []
    assert summary["test_accuracy"] >= 0.885
    assert summary["strongest_words"]["passcode_forgotten"][0] == "passcode"


def test_banking77_softmax_matches_scikit_learn_optimum(real_data):
    best = jaxlin.solve(jaxlin.load_data(real_data / "banking77-train.csv"), loss="softmax", lam=1 / 200 / 10_003).best
    assert best.objective == pytest.approx(0.0972505, rel=1e-4)  # scikit-learn's newton-cg at alpha 0.01 and tol 1e-7.


@pytest.mark.parametrize(("features", "accuracy"), [("hog", 0.52), ("patches", 0.78)])
def test_image_features_reach_known_cifar10_accuracy(cifar, features, accuracy):
    model = jaxlin.solve(cifar, loss="softmax", features=features, lam=3e-3).model
    assert jaxlin.evaluate(model, cifar.test)["accuracy"] >= accuracy


def test_few_shot_dinov2_probes_match_scikit_learn(real_data):
    data = jaxlin.load_data(real_data / "cifar10-dinov2.npz")
    result = jaxlin.probe(data, shots=[1, 16], seeds=2, scale="none", lam=0.01)
    for row in result.table:
        rows = result.draws[row["shots"], row["seed"]]
        reference = linear_model.LogisticRegression(alpha=2 * 0.01 * len(rows), solver="newton-cg", tol=1e-8)
        expected = reference.fit(data.x[rows].astype(float), data.y[rows]).score(data.test.x, data.test.y)
        assert row["test_accuracy"] == pytest.approx(expected, abs=0.003)


def test_barely_separable_features_converge_at_small_lam(real_data):
    data = jaxlin.load_data(real_data / "cifar10-dinov2.npz")
    best = jaxlin.solve(data.x[:9600], data.y[:9600], loss="softmax", lam=4e-8, scale="none").best
    assert best.status == "converged"
    assert best.passes < 600  # About 380; 850 without Hessian shrinkage.
