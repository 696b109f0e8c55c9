"""Plots the objective of full-batch (vanilla), mini-batch and stochastic descent against steps and time."""

import time

import numpy as np

import jaxlin
from jaxlin.experiment import Experiment, main


def average_over_log_bins(steps: np.ndarray, objectives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Averages both arrays over bins of equal width in log(steps), because a single batch's objective is noisy."""
    bin_indices = np.unique(np.floor(8 * np.log10(steps)), return_inverse=True)[1]
    bin_sizes = np.bincount(bin_indices)
    return np.bincount(bin_indices, steps) / bin_sizes, np.bincount(bin_indices, objectives) / bin_sizes


def compare_descents(experiment: Experiment) -> None:
    curves_by_step = {}
    curves_by_time = {}
    for method in ("vanilla", "minibatch", "stochastic"):
        experiment.run(method, method=method)
        start_time = time.perf_counter()  # The second run is timed, to exclude compilation.
        steps, objectives = jaxlin.train(experiment.data, **experiment.options | {"method": method}).histories[0]
        seconds_per_step = (time.perf_counter() - start_time) / steps[-1]
        mean_steps, mean_objectives = average_over_log_bins(steps + 1, objectives)
        curves_by_step[method] = (mean_steps, mean_objectives)
        curves_by_time[method] = (mean_steps * seconds_per_step, mean_objectives)
    experiment.draw_curves(
        "by_step.png", "Three descents, by step", curves_by_step, ("step + 1", "objective"), log="xy"
    )
    experiment.draw_curves("by_time.png", "Three descents, by time", curves_by_time, ("seconds", "objective"), log="xy")


if __name__ == "__main__":
    main(compare_descents, "train")
