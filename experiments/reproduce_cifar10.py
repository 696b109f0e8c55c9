"""Reproduces the classic CIFAR-10 baseline: a multiclass SVM with accuracy 0.369 after 1000 full-batch steps."""

import numpy as np

from jaxlin import InputError
from jaxlin.experiment import Experiment, main

PRESETS = {"method": "vanilla", "eta": "1e-7", "lam": "2.5e4", "steps": 1000, "scale": "center", "bias": "penalized"}


def reproduce_baseline(experiment: Experiment) -> None:
    if (shape := experiment.data.x.shape) != (50_000, 3072):
        raise InputError(f"the recipe needs CIFAR-10's 50,000 x 3072 training rows, not {shape}")
    validation_mask = np.arange(50_000) // 10_000 == 2  # The third batch file.
    initial_weights = np.random.RandomState(1).randn(10, 3073) * 1e-3  # The bias is the last column.
    experiment.run(init=(initial_weights[:, :-1], initial_weights[:, -1]), held_out=validation_mask)


if __name__ == "__main__":
    main(reproduce_baseline, "train", data="cifar10", **PRESETS)
