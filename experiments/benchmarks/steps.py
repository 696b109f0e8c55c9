"""Compares the cost of one descent step on CIFAR-10, with the hinge loss, with NumPy, PyTorch and plain JAX.

Every implementation runs the same configuration in float32. The step time is the difference between a long and a
short run, divided by the difference of their step counts, which cancels setup and compilation.
"""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import measure_peak_throughput, run_in_subprocess, time_call
from problems import load_pixels
from tables import Row, format_speedup, print_table

import jaxlin


class DescentConfig(NamedTuple):
    name: str
    method: str
    batch_size: int
    etas: list[float]
    lams: list[float]
    step_count: int

    @property
    def trial_grid(self) -> np.ndarray:
        """The (eta, lam) of each trial, shape [trials, 2]."""
        return np.array([(eta, lam) for eta in self.etas for lam in self.lams], np.float32)

    def iterate_batch_indices(self, step_count: int) -> Iterator[slice | np.ndarray]:
        if self.method == "vanilla":
            return iter([slice(None)] * step_count)
        return iter(np.random.default_rng(0).integers(0, 40_000, (step_count, self.batch_size)))


VANILLA_CONFIG = DescentConfig("vanilla", "vanilla", 40_000, [1e-7], [2.5e4], 40)
SWEEP_CONFIG = DescentConfig(
    "64 trials, batch 200", "minibatch", 200, list(np.logspace(-8, -6, 8)), list(np.logspace(2, 5, 8)), 200
)
STOCHASTIC_CONFIG = DescentConfig("single rows", "stochastic", 1, [1e-9], [2.5e4], 200_000)
# A jaxlin run ends with a few data passes, whose number depends on how far the weights have moved. With eta scaled by
# this factor they barely move, so the long and short runs end with the same passes. The cost of a step is unchanged.
TIMING_ETA_FACTOR = 1e-10

type Runner = Callable[[int], np.ndarray]  # Maps a step count to the final weights of one trial.
type RunnerFactory = Callable[[np.ndarray, np.ndarray, DescentConfig], Runner]


def _center_features(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0).astype(np.float32)


def create_jaxlin_runner(x: np.ndarray, y: np.ndarray, config: DescentConfig) -> Runner:
    is_sweep = len(config.trial_grid) > 1
    fit_model = jaxlin.sweep if is_sweep else jaxlin.train
    validation = 0.01 if is_sweep else 0
    options = {"eta": config.etas, "lam": config.lams, "method": config.method, "scale": "center", "bias": "none"}
    return lambda step_count: fit_model(x, y, steps=step_count, validation=validation, **options).model.weights


def create_numpy_runner(x: np.ndarray, y: np.ndarray, config: DescentConfig) -> Runner:
    z = _center_features(x)

    def run_single_row_steps(step_count: int) -> np.ndarray:
        w = np.zeros((10, z.shape[1]), np.float32)
        eta, lam = config.trial_grid[0]
        for row in np.random.default_rng(0).integers(0, len(z), step_count).tolist():
            scores = w @ z[row]
            score_gradient = (scores - scores[y[row]] + 1 > 0).astype(np.float32)
            score_gradient[y[row]] -= score_gradient.sum()
            w -= eta * (np.outer(score_gradient, z[row]) + 2 * lam * w)
        return w

    def run_batch_steps(step_count: int) -> np.ndarray:
        weights = np.zeros((len(config.trial_grid), 10, z.shape[1]), np.float32)
        for rows in config.iterate_batch_indices(step_count):
            batch = z[rows]
            label_indices = (np.arange(config.batch_size), y[rows])
            for w, (eta, lam) in zip(weights, config.trial_grid, strict=True):
                scores = batch @ w.T
                score_gradient = (scores - scores[label_indices][:, None] + 1 > 0).astype(np.float32)
                score_gradient[label_indices] -= score_gradient.sum(1)
                w -= eta * (score_gradient.T @ batch / config.batch_size + 2 * lam * w)
        return weights[0]

    return run_single_row_steps if config.batch_size == 1 else run_batch_steps


def create_torch_runner(x: np.ndarray, y: np.ndarray, config: DescentConfig) -> Runner:
    """The runner concatenates the weights of all trials into one matrix."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    z = torch.from_numpy(_center_features(x)).to(device)
    labels = torch.from_numpy(y).to(device)
    eta, lam = torch.from_numpy(config.trial_grid).to(device).repeat_interleave(10, 0).T[:, :, None]
    is_full_batch = config.method == "vanilla"

    def run_steps(step_count: int) -> np.ndarray:
        w = torch.zeros((len(eta), z.shape[1]), device=device, requires_grad=True)
        for _ in range(step_count):
            rows: slice | torch.Tensor = (
                slice(None) if is_full_batch else torch.randint(len(z), (config.batch_size,), device=device)
            )
            scores = (z[rows] @ w.T).view(config.batch_size, -1, 10)
            label_scores = scores.gather(2, labels[rows].view(-1, 1, 1).expand(-1, len(config.trial_grid), 1))
            (gradient,) = torch.autograd.grad(torch.relu(scores - label_scores + 1).sum() / config.batch_size, w)
            with torch.no_grad():
                w.mul_(1 - 2 * eta * lam).addcmul_(gradient, eta, value=-1)
        return w[:10].detach().cpu().numpy()

    return run_steps


def create_plain_jax_runner(x: np.ndarray, y: np.ndarray, config: DescentConfig) -> Runner:
    import jax
    import jax.numpy as jnp

    z = jnp.asarray(_center_features(x))
    labels = jnp.asarray(y)
    eta, lam = config.trial_grid[0].tolist()

    def compute_objective(w: jax.Array, z: jax.Array, labels: jax.Array) -> jax.Array:
        scores = jnp.matmul(z, w.T, precision="float32")
        label_scores = jnp.take_along_axis(scores, labels[:, None], 1)
        return jax.nn.relu(scores - label_scores + 1).sum(1).mean() + lam * (w**2).sum()

    update_weights = jax.jit(lambda w, z, labels: w - eta * jax.grad(compute_objective)(w, z, labels))

    def run_steps(step_count: int) -> np.ndarray:
        w = jnp.zeros((10, z.shape[1]))
        for _ in range(step_count):
            w = update_weights(w, z, labels)
        return np.asarray(w)

    return run_steps


BASELINES = {"plain jit(grad)": create_plain_jax_runner, "NumPy": create_numpy_runner, "PyTorch": create_torch_runner}


def _measure_step(
    create_runner: RunnerFactory, path: Path, config: DescentConfig, is_command: bool = False
) -> tuple[float, np.ndarray]:
    """Returns the seconds per step, and the weights after a short run. `is_command` uses a command's CPU devices."""
    if is_command:
        os.environ["JAX_NUM_CPU_DEVICES"] = str(os.cpu_count())
    x, y = load_pixels(path)
    short_step_count = max(5, config.step_count // 20)
    weights = create_runner(x, y, config)(short_step_count)
    run_steps = create_runner(x, y, config._replace(etas=[eta * TIMING_ETA_FACTOR for eta in config.etas]))
    extra_step_count = config.step_count
    if create_runner is not create_jaxlin_runner:
        # A slow baseline takes fewer steps, so that all are timed for a similar duration.
        step_count_estimate = 1.5 * short_step_count / time_call(lambda: run_steps(short_step_count))
        extra_step_count = int(np.clip(step_count_estimate, short_step_count, config.step_count))
    short_s, long_s = (
        min(time_call(functools.partial(run_steps, step_count)) for _ in range(4))
        for step_count in (short_step_count, short_step_count + extra_step_count)
    )
    return (long_s - short_s) / extra_step_count, weights


def _generate_rows(
    path: Path, config: DescentConfig, baseline_names: list[str], interfaces: list[str], flops: float
) -> Iterator[Row]:
    measurements = [
        run_in_subprocess(_measure_step, create_jaxlin_runner, path, config, interface == "command")
        for interface in interfaces
    ]
    jaxlin_times = [step_s for step_s, _ in measurements]
    _, weights = measurements[0]
    lower_bound_s = 4 * config.batch_size * weights.size * len(config.trial_grid) / flops
    for name in baseline_names:
        baseline_s, baseline_weights = run_in_subprocess(_measure_step, BASELINES[name], path, config)
        difference_cell = ""
        if config.method == "vanilla":  # The other methods sample different rows in each implementation.
            difference_cell = f"{np.abs(weights - baseline_weights).max() / np.abs(baseline_weights).max():.0e}"
        times_ms = (1e3 * step_s for step_s in (baseline_s, *jaxlin_times, lower_bound_s))
        speedups = (format_speedup(baseline_s, step_s) for step_s in jaxlin_times)
        yield [config.name, name, *times_ms, *speedups, difference_cell]


def print_step_times(
    path: Path, comparisons: list[tuple[DescentConfig, list[str]]], include_command: bool = True
) -> None:
    """Prints a row for each configuration and baseline name. A command differs from its function only on a CPU."""
    flops, _ = run_in_subprocess(measure_peak_throughput)
    interfaces = ["function", "command"] if include_command else ["function"]
    columns = " | ".join(interfaces)
    header = f"step | peer | its time | {columns} | floor | speed-up, {columns} | weights differ by"
    rows = (row for config, names in comparisons for row in _generate_rows(path, config, names, interfaces, flops))
    print_table("One descent step on CIFAR-10, in milliseconds", header, rows)


def run_benchmarks(data_directory: Path) -> None:
    comparisons = [
        (VANILLA_CONFIG, list(BASELINES)),
        (SWEEP_CONFIG, ["NumPy", "PyTorch"]),
        (STOCHASTIC_CONFIG, ["NumPy"]),
    ]
    print_step_times(data_directory / "cifar-10-batches-bin", comparisons)
