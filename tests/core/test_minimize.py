"""`jaxlin.minimize`, and the validity of its duality gap in float32."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlin
from tests import oracle

X, Y, _ = oracle.make_hard_problem("plain", 0)
minimize = functools.partial(jaxlin.minimize, classes=3)


def compute_suboptimality(params, x, y, lam, loss, bias, weights):
    """Returns the relative suboptimality against an independent solver, and the float64 objective at `params`."""
    objective = oracle.compute_objective(*params, x, y, lam, loss, bias, weights)[0]
    optimum = oracle.compute_optimum(x, y, lam, loss, bias, weights, objective_scale=objective)
    return 1 - optimum / objective, objective


@pytest.mark.parametrize(
    "bias", ["free", *(pytest.param(bias, marks=pytest.mark.slow) for bias in ("penalized", "none"))]
)
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
@settings(max_examples=30)
@given(
    kind=st.sampled_from(["plain", "rare", "heavy", "separable", "outliers"]),
    seed=st.integers(0, 2**16),
    lam=st.sampled_from([1e-6, 1e-4, 1e-2, 1.0]),
    tol=st.sampled_from([1e-2, 1e-4, 1e-4, 1e-7]),
)
def test_float32_gap_bounds_suboptimality(loss, bias, kind, seed, lam, tol):
    x, y, weights = oracle.make_hard_problem(kind, seed)
    solution = minimize(x, y, lam, loss, bias=bias, weights=weights, tol=tol)
    assert solution.params.w.dtype == np.float32
    suboptimality, _ = compute_suboptimality(solution.params, x, y, lam, loss, bias, weights)
    assert suboptimality <= solution.gap
    # A gap of 1 is always valid. Float32 must give a useful one, except for the hinge at small lam.
    assert solution.gap <= max(tol, 1e-3) or (loss == "hinge" and lam < 1)
    assert suboptimality <= max(tol, 1e-3) or (loss == "hinge" and lam < 1e-2)
    assert solution.converged == (solution.gap <= np.float32(tol))
    assert solution.converged or tol < 1e-4 or (loss == "hinge" and kind in ("heavy", "outliers"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rare", "heavy", "separable", "outliers", "wide"])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**16), lam=st.sampled_from([1e-6, 1e-4, 1e-2]))
def test_solve_converges_from_float32_with_valid_gap(loss, kind, seed, lam):
    x, y, weights = oracle.make_hard_problem(kind, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlin.tuning.solver.settings.FLOAT64_WORK_THRESHOLD", 0)
        result = jaxlin.solve(x, y, loss=loss, lam=lam, scale="none", sample_weight=weights)
    suboptimality, objective = compute_suboptimality(result.model.raw_params, x, y, lam, loss, "free", weights)
    assert suboptimality <= result.best.gap <= 1e-4
    assert result.best.status == "converged"
    assert result.best.objective == pytest.approx(objective, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_vmap_solves_each_problem_independently(loss):
    problems = [oracle.make_hard_problem(kind, 3) for kind in ("plain", "rare", "separable")]
    x, y, weights = map(np.stack, zip(*problems, strict=True))
    lams = np.array([1e-3, 0.1, 1e-2])
    init = jaxlin.Params(np.random.default_rng(0).normal(size=(3, 3, 4)), np.ones((3, 3)))

    def solve_problem(x, y, lam, weights, init):
        return minimize(x, y, lam, loss, weights=weights, init=init)

    solutions = jax.jit(jax.vmap(solve_problem))(x, y, lams, weights, init)
    assert solutions.converged.all()
    assert len(set(solutions.passes.tolist())) > 1
    for index, (x, y, weights) in enumerate(problems):
        solution = jax.tree.map(lambda leaf: leaf[index], solutions)  # noqa: B023
        suboptimality, objective = compute_suboptimality(solution.params, x, y, lams[index], loss, "free", weights)
        assert suboptimality <= solution.gap
        assert solution.objective == pytest.approx(objective, rel=1e-5)


def test_vmap_over_lam_with_shared_rows():
    lams = jnp.array([1.0, 1e-2, 1e-4])
    solutions = jax.vmap(lambda lam: minimize(X, Y, lam, jaxlin.Softmax(), bias="none"))(lams)
    expected = [oracle.compute_optimum(X, Y, lam, "softmax", "none") for lam in lams.tolist()]
    np.testing.assert_allclose(solutions.objective, expected, rtol=1e-4)
    assert not solutions.params.b.any()


def test_warm_start_saves_passes_and_max_passes_stops_solver():
    cold_solution = minimize(X, Y, 1e-3, "softmax")
    assert minimize(X, Y, 1e-3, "softmax", init=cold_solution.params).passes <= 3 < cold_solution.passes
    truncated_solution = minimize(X, Y, 1e-3, "softmax", max_passes=2)
    assert not truncated_solution.converged
    assert truncated_solution.passes <= 5


def test_float64_reaches_tol_that_float32_cannot():
    assert not minimize(X, Y, 1e-2, "hinge", tol=1e-9).converged
    with jax.enable_x64(True):
        assert minimize(X.astype(float), Y, 1e-2, "hinge", tol=1e-9).converged


def test_gap_stays_valid_when_squared_gradient_underflows():
    solution = minimize(X * np.float32(1e-19), Y, 1e-37, "softmax", bias="none")
    rescaled_params = jaxlin.Params(solution.params.w * 1e-19, solution.params.b)
    assert compute_suboptimality(rescaled_params, X, Y, 10.0, "softmax", "none", None)[0] <= solution.gap


def test_wide_bfloat16_data_converges():
    x, y = oracle.make_blobs(700, 900, 4, class_separation=0.1)
    solution = minimize(jnp.asarray(x, jnp.bfloat16), y, 1e-4, "softmax", classes=4)
    assert solution.converged
    assert solution.passes < 50


def test_empty_class_is_excluded_with_free_bias():
    weights = (Y != 2).astype("f4")
    solution = minimize(X, Y, 0.01, "hinge", weights=weights)
    assert solution.objective == pytest.approx(oracle.compute_optimum(X[Y != 2], Y[Y != 2], 0.01, "hinge"), rel=1e-4)
    objective = jaxlin.objective(solution.params, X, Y, 0.01, jaxlin.Hinge(), weights=weights)
    assert objective == pytest.approx(float(solution.objective), rel=1e-5)
    assert minimize(X, Y, 0.01, "hinge", init=solution.params).converged


@pytest.mark.parametrize("bias", ["free", "none"])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_minimize_lowers_for_cuda_and_tpu_without_host_callback(loss, bias):
    function = jax.jit(jax.vmap(lambda x, y, lam: minimize(x, y, lam, loss, bias=bias), (None, None, 0)))
    shapes = [
        jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in (((4000, 300), "f4"), ((4000,), "i4"), ((2,), "f4"))
    ]
    module_text = jax.export.export(function, platforms=["cuda", "tpu"])(*shapes).mlir_module()
    assert "stablehlo.while" in module_text
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)|[<x]f64>", module_text)


def test_invalid_device_values_give_nan_objective():
    ones = np.ones(len(Y), "f4")
    for x, y, lam, weights in [
        (X * np.nan, Y, 0.1, ones),
        (X, jnp.asarray(Y + 1), 0.1, ones),
        (X, Y, jnp.asarray(-0.1), ones),
        (X, Y, 0.1, np.where(Y == 0, -0.1, ones)),
    ]:
        solution = minimize(x, y, lam, "softmax", weights=weights)
        assert np.isnan(solution.objective)
        assert not solution.converged


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": Y[:, None]}, "y must have the shape"),
        ({"x": X[0]}, "rows, features"),
        ({"lam": 0}, "above 0"),
        ({"lam": np.ones(2)}, "lam must have the shape"),
        ({"weights": np.ones(3)}, "weights must have the shape"),
        ({"init": (np.zeros((3, 2)), np.zeros(3))}, "init's weights"),
        ({"bias": "penalised"}, "one of free"),
        ({"loss": "svm"}, "one of hinge"),
        ({"classes": 2}, "indices from 0 to 1"),
        ({"classes": 1}, "at least 2"),
    ],
)
def test_minimize_rejects_invalid_arguments(overrides, message):
    with pytest.raises(jaxlin.InputError, match=message):
        minimize(**{"x": X, "y": Y, "lam": 0.1, "loss": "hinge"} | overrides)
