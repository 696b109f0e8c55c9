"""Plots training and validation accuracy against lam, on cubic features of a small sample's principal components."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import PolynomialFeatures

from jaxlin.experiment import Experiment, main

MAX_ROWS = 600
MAX_COMPONENTS = 6
POLYNOMIAL_DEGREE = 3


def plot_overfitting(experiment: Experiment) -> None:
    data = experiment.data
    seed = experiment.options["seed"]
    row_indices = np.random.default_rng(seed).permutation(data.x.shape[0])[:MAX_ROWS]
    x = data.x[row_indices].toarray() if hasattr(data.x, "toarray") else data.x[row_indices]
    pca = PCA(min(MAX_COMPONENTS, *x.shape), whiten=True, random_state=seed)
    components = pca.fit_transform(np.nan_to_num(x.astype(float)))
    polynomial_features = PolynomialFeatures(POLYNOMIAL_DEGREE, include_bias=False).fit_transform(components)
    trials = experiment.run(rows=(polynomial_features, None if data.y is None else data.y[row_indices])).trials

    lams = [trial.lam for trial in trials]
    curves = {
        "train": (lams, [trial.train_accuracy for trial in trials]),
        "validation": (lams, [trial.validation_accuracy for trial in trials]),
    }
    title = f"Over-fitting with {polynomial_features.shape[1]} polynomial features"
    experiment.draw_curves("overfitting.png", title, curves, ("lam (L2 strength)", "accuracy"), "x", "o-")


if __name__ == "__main__":
    main(plot_overfitting, "solve", loss="softmax", lam="1,0.1,0.01,1e-3,1e-4,1e-5,1e-6,1e-7")
