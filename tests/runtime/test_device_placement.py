"""Accelerator code paths and host transfers, tested on any available device."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlin
from jaxlin.compilation.compiler_options import CallFrequency, get_compiler_options
from jaxlin.core import objective
from jaxlin.estimator import LinearClassifier
from jaxlin.runtime import chunks
from jaxlin.runtime.devices import Devices
from jaxlin.tuning.descent import steps
from jaxlin.tuning.solver import batch_programs, fitter
from tests import oracle

X, Y = oracle.make_blobs(3000, 200, 6, class_separation=0.15)
X = X.astype(np.float32)


@pytest.fixture
def simulate_accelerator(monkeypatch):
    monkeypatch.setattr(Devices, "is_cpu", False)


@pytest.fixture
def transfer_sizes(monkeypatch):
    """Records the size of each JAX array that is transferred to the host."""
    sizes = []
    array_type = type(jnp.zeros(1))

    def record_transfers(function):
        def read_array(array, *arguments, **options):
            if isinstance(array, array_type):
                sizes.append(array.size)
            return function(array, *arguments, **options)

        return read_array

    for name in ("asarray", "array"):
        monkeypatch.setattr(np, name, record_transfers(getattr(np, name)))
    monkeypatch.setattr(array_type, "_value", property(record_transfers(array_type._value.fget)))
    return sizes


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_solver_transfers_only_scalars_per_problem_to_host(simulate_accelerator, transfer_sizes, monkeypatch, loss):
    iteration_sizes = []
    validate_lam = fitter.Fitter.validate_lam

    def validate_and_record(self, lam):
        start_index = len(transfer_sizes)
        result = validate_lam(self, lam)
        iteration_sizes.extend(transfer_sizes[start_index:])
        return result

    monkeypatch.setattr(fitter.Fitter, "validate_lam", validate_and_record)
    result = jaxlin.solve(jnp.asarray(X), Y, loss=loss, lam=[0.1, 0.01], folds=3)
    assert result.best.status == "converged"
    assert len(iteration_sizes) > 50
    assert max(iteration_sizes) <= 4 * 5  # Four problems, each scored under five weightings of the rows.
    # Outside the iterations: the statistics, a few rows to center them, and the final weights.
    assert max(transfer_sizes) < X.size / 100


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "lam"), [("softmax", 1e-3), ("hinge", 1.0)])
def test_accelerator_batching_matches_cpu_with_similar_pass_count(batch_shapes, monkeypatch, loss, lam):
    x, y = oracle.make_blobs(2048, 300, 8, class_separation=0.2)
    # With this limit a CPU solves one 8-class problem at a time, while an accelerator batches all four.
    monkeypatch.setattr("jaxlin.tuning.solver.settings.MAX_CPU_SCORES", 8)

    def solve_folds(is_cpu):
        monkeypatch.setattr(Devices, "is_cpu", is_cpu)
        batch_shapes.clear()
        (trial,) = jaxlin.solve(x.astype("f4"), y, loss=loss, lam=lam, folds=3).trials
        return trial, {shape.problem_count for shape in batch_shapes}

    cpu_trial, cpu_batch_sizes = solve_folds(is_cpu=True)
    accelerator_trial, accelerator_batch_sizes = solve_folds(is_cpu=False)
    assert cpu_batch_sizes == {1}
    assert accelerator_batch_sizes == {4}
    assert accelerator_trial.status == "converged"
    assert accelerator_trial.objective == pytest.approx(cpu_trial.objective, rel=1e-4)
    assert accelerator_trial.passes <= 1.25 * cpu_trial.passes  # The measured ratio is up to 1.1.


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_reduced_precision_fit_ends_with_float32_certificate(simulate_accelerator, monkeypatch, loss):
    precisions = []
    run_loss_pass = batch_programs.run_loss_pass

    def record_precision(config, *arguments):
        precisions.append(config.precision)
        return run_loss_pass(config, *arguments)

    monkeypatch.setattr(batch_programs, "run_loss_pass", record_precision)
    monkeypatch.setattr("jaxlin.tuning.solver.settings.FLOAT64_WORK_THRESHOLD", 0)
    x = X[:150, :20] + 1
    y = Y[:150]
    result = jaxlin.solve(x, y, loss=loss, lam=1e-3, scale="none", bias="penalized", precision="bfloat16")
    actual_objective = oracle.compute_objective(*result.model.raw_params, x, y, 1e-3, loss, "penalized")[0]
    assert precisions[0] == "bfloat16"
    assert precisions[-1] == "float32"
    assert result.best.status == "converged"
    assert result.best.objective == pytest.approx(actual_objective, rel=1e-6)
    assert 1 - oracle.compute_optimum(x, y, 1e-3, loss, "penalized") / actual_objective <= result.best.gap


def test_bfloat16_precision_lowers_to_bfloat16_matmul():
    scores = jax.jit(lambda x: objective.scores(jaxlin.Params(x, None), x, "none", "bfloat16"))
    assert "lhs_precision_type = bf16" in jax.export.export(scores, platforms=["cuda"])(X[:8]).mlir_module()
    assert 1e-3 < np.abs(scores(X[:8]) - X[:8] @ X[:8].T).max() < 1


def test_gpu_compiler_options_disable_triton_gemm():
    options = get_compiler_options("gpu", CallFrequency.HIGH, 1)
    assert options == {"xla_gpu_enable_triton_gemm": False}
    assert jax.jit(lambda a: a + 1, compiler_options=options)(1) == 2  # XLA rejects unknown option names.


def test_full_batch_descent_runs_as_one_compiled_loop(simulate_accelerator, monkeypatch):
    calls = []
    run_full_batches = steps.run_full_batch_steps
    monkeypatch.setattr(
        steps, "run_full_batch_steps", lambda *arguments: calls.append(1) or run_full_batches(*arguments)
    )
    options = {"method": "vanilla", "steps": 60, "eta": 0.01, "lam": 0.01}
    monkeypatch.setattr("jaxlin.tuning.descent.trial_batching.MAX_SINGLE_BATCH_ELEMENTS", 0)
    loop_result = jaxlin.train(X, Y, **options)
    assert calls == [1]
    monkeypatch.setattr("jaxlin.tuning.descent.trial_batching.MAX_SINGLE_BATCH_ELEMENTS", np.inf)
    expected = jaxlin.train(X, Y, **options).histories[0].objectives
    np.testing.assert_allclose(loop_result.histories[0].objectives, expected, 1e-4)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_sampled_rows_are_gathered_across_chunks(dtype):
    x = (X[:192] > 0).astype(dtype)
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Auto,))
    row_indices = np.array([191, 0, 64, 63, 130], np.int32)
    np.testing.assert_array_equal(chunks.gather_resident_rows(mesh, np.split(x, 3), row_indices), x[row_indices])


@pytest.mark.parametrize("method", ["minibatch", "vanilla"])
def test_descent_keeps_jax_array_on_device(transfer_sizes, method):
    options = {"method": method, "steps": 20, "eta": 0.01, "lam": 0.01, "scale": "minmax"}
    model = jaxlin.train(jnp.asarray(X), jnp.asarray(Y), **options).model
    assert max(transfer_sizes) < X.size / 100
    np.testing.assert_allclose(model.scores(jnp.asarray(X)), jaxlin.train(X, Y, **options).model.scores(X), atol=1e-4)


def test_error_locates_nan_in_device_array():
    with pytest.raises(jaxlin.InputError, match=r"row 7, feature 3 .* NaN"):
        jaxlin.solve(jnp.asarray(X).at[7, 3].set(np.nan), Y)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fit_accepts_torch_tensors_that_require_grad(dtype):
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.tensor(X[:200, :9], device=device).to(getattr(torch, dtype)).requires_grad_()
    y = torch.tensor(Y[:200], device=device)
    weights = torch.ones(200, requires_grad=True)
    numpy_x = x.detach().float().cpu().numpy()
    expected = pytest.approx(oracle.compute_optimum(numpy_x, Y[:200], 0.1, "softmax"), rel=1e-4)
    result = jaxlin.solve(x, y, lam=0.1, loss="softmax", scale="none", sample_weight=weights)
    assert result.best.objective == expected
    assert jaxlin.minimize(x, y, 0.1, "softmax", classes=6, weights=weights).objective == expected
    np.testing.assert_allclose(result.model.scores(x), result.model.scores(numpy_x), atol=1e-5)
    assert jaxlin.evaluate(jaxlin.train(x, y, steps=5).model, x, y)["rows"] == 200
    estimator = LinearClassifier("softmax", 0.1, scale="none").fit(x, y)
    assert estimator.predict(x).tolist() == result.model.predict(numpy_x).tolist()


@pytest.mark.parametrize(("fit", "scale"), [("solve", "standardize"), ("solve", "none"), ("train", "standardize")])
def test_device_without_float64_keeps_precision_of_features_with_large_mean(monkeypatch, fit, scale):
    x, y = oracle.make_blobs()
    options = {"loss": "softmax", "lam": 0.1, "scale": scale}
    expected = getattr(jaxlin, fit)(x, y, **options).model.scores(x)
    for module in [module for name, module in sys.modules.items() if name.startswith("jaxlin.")]:
        if hasattr(module, "has_float64"):
            monkeypatch.setattr(module, "has_float64", lambda: False)
    model = getattr(jaxlin, fit)(x + 1e9, y, **options).model
    np.testing.assert_allclose(model.scores(x + 1e9), expected, atol=0.03)
