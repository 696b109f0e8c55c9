import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlin
from jaxlin import Hinge, Params, Softmax
from jaxlin.core import cholesky, gradcheck
from jaxlin.core.losses import custom_loss
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.core.preconditioners import planning, priority_sampling
from jaxlin.core.solver import duality_gap, lbfgs
from jaxlin.tuning import loss_resolution
from jaxlin.tuning.gradcheck import check_gradient
from tests import oracle

BIASES = ["free", "penalized", "none"]
SCORES = jnp.array([[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1]])
LABELS = jnp.arange(3)
SEEDS = st.integers(0, 2**16)
LOSS_NAMES = st.sampled_from(["hinge", "softmax"])
BIAS_MODES = st.sampled_from(BIASES)


def test_hinge_matches_known_values():
    np.testing.assert_allclose(Hinge().per_class(SCORES, LABELS), [[0, 2.9, 0], [0, 0, 0], [6.3, 6.6, 0]], atol=1e-6)
    np.testing.assert_allclose(Hinge(delta=3).value(SCORES, LABELS), [4.9, 0.1, 16.9], atol=1e-5)


def test_hinge_gradient_is_zero_at_non_smooth_point():
    scores = jnp.array([[1.0, 0.0]])
    labels = jnp.array([0])
    assert not jax.grad(lambda s: Hinge().value(s, labels).sum())(scores).any()
    assert not Hinge().gradient(scores, labels).any()


def test_softmax_is_stable_for_extreme_scores():
    scores = jnp.array([[1e4, 0.0, -1e4], [30.0, 0.0, 0.0]])
    np.testing.assert_allclose(Softmax().value(scores, jnp.array([2, 0])), [2e4, 2 * np.exp(-30)], rtol=1e-5)
    np.testing.assert_allclose(Softmax().probabilities(scores)[0], [1, 0, 0])


@pytest.mark.parametrize("loss", [Hinge(), Softmax()])
def test_nan_scores_and_out_of_range_labels_give_nan(loss):
    assert np.isnan(loss.value(jnp.array([[0.0, jnp.nan]]), jnp.array([0]))).all()
    params = Params(jnp.ones((2, 1)), jnp.zeros(2))
    assert np.isnan(jaxlin.objective(params, jnp.ones((1, 1)), jnp.array([2]), 0.1, loss))


def test_uint8_features_do_not_overflow():
    params = Params(jnp.full((2, 3), 200.0), jnp.zeros(2))
    assert jaxlin.scores(params, np.full((1, 3), 255, np.uint8)).tolist() == [[153_000, 153_000]]


@given(SEEDS, LOSS_NAMES, BIAS_MODES, st.sampled_from([1.0, 2.5]))
def test_objective_and_gradients_match_oracle(seed, loss_name, bias, delta):
    rng = np.random.default_rng(seed)
    x, y = oracle.make_blobs(12, 4, 3, seed)
    params = Params(rng.normal(size=(3, 4)), rng.normal(size=3))
    row_weights = rng.random(12)
    class_weights = rng.random(3)
    weights = row_weights * class_weights[y]
    value, *gradient = oracle.compute_objective(*params, x, y, 0.3, loss_name, bias, weights, delta)
    arguments = (params, x, y, 0.3, loss_resolution.resolve_loss(loss_name, delta), bias, row_weights, class_weights)
    assert jaxlin.objective(*arguments) == pytest.approx(value, rel=1e-5)
    for actual in (jax.grad(jaxlin.objective)(*arguments), jaxlin.closed_form_gradient(*arguments)):
        np.testing.assert_allclose(np.column_stack(actual), np.column_stack(gradient), atol=2e-5)


@given(SEEDS, LOSS_NAMES, st.floats(0, 1))
def test_objective_is_convex(seed, loss_name, fraction):
    x, y = oracle.make_blobs(12, 4, 3, seed)
    theta_a, theta_b = np.random.default_rng(seed).normal(size=(2, 3, 5)) * 3
    thetas = jnp.array([theta_a, theta_b, fraction * theta_a + (1 - fraction) * theta_b])
    loss = loss_resolution.resolve_loss(loss_name)

    def compute_objective(theta):
        return jaxlin.objective(Params(theta[:, :4], theta[:, 4]), x, y, 0.0, loss)

    value_a, value_b, interpolated_value = jax.vmap(compute_objective)(thetas)
    assert interpolated_value <= fraction * value_a + (1 - fraction) * value_b + 1e-4


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.parametrize("loss", [Hinge(), Softmax()])
def test_gradient_check_passes_and_detects_missing_penalty(loss, bias):
    x, y = oracle.make_blobs(40)

    def compute_unpenalized_gradient(params, x, y, lam, *rest):
        return jaxlin.closed_form_gradient(params, x, y, 0.0, *rest)

    assert check_gradient(ObjectiveConfig(loss, bias), 255 * x, y, 3).is_within_tolerance
    errors = check_gradient(ObjectiveConfig(loss, bias), 255 * x, y, 3, gradient=compute_unpenalized_gradient)
    assert not errors.is_within_tolerance
    assert errors.autodiff_vs_differences < gradcheck.TOLERANCE


@pytest.mark.parametrize("loss", [Hinge(), Softmax()])
def test_objective_rejects_misshaped_labels_and_weights(loss):
    params = Params(jnp.eye(3), jnp.zeros(3))
    x = jnp.eye(3)
    for function in (jaxlin.objective, jaxlin.closed_form_gradient):
        for labels, weights in [(LABELS[:, None], None), (LABELS[:1], None), (x, None), (LABELS, jnp.ones((3, 1)))]:
            with pytest.raises(ValueError, match="a row"):
                function(params, x, labels, 0.0, loss, weights=weights)
    with pytest.raises(ValueError, match="a row"):
        loss.value(x, LABELS[:, None])


@pytest.mark.parametrize("loss", [Hinge(), Hinge(3.0), Softmax()])
@pytest.mark.parametrize("class_count", [2, 7])
def test_builtin_losses_satisfy_solver_contract(loss, class_count):
    assert custom_loss.find_solver_violation(custom_loss.CustomLoss(loss), class_count) is None


@given(SEEDS, st.integers(0, 30))
def test_lbfgs_direction_matches_dense_update(seed, step_count):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(2, 6, 6))
    hessian, initial_inverse = factors @ factors.mT / 6 + np.eye(6)
    history = lbfgs.init_history(jnp.zeros((2, 3)))
    pairs = []
    for step, is_accepted in zip(rng.normal(size=(step_count, 6)), rng.random(step_count) < 0.9, strict=True):
        history = jax.jit(lbfgs.update_history)(history, step.astype("f4"), (hessian @ step).astype("f4"), is_accepted)
        pairs += [(step, hessian @ step)] * int(is_accepted)
    inverse = initial_inverse
    if pairs:
        step, gradient_change = pairs[-1]
        inverse = inverse * (step @ gradient_change / (gradient_change @ inverse @ gradient_change))
    for step, gradient_change in pairs[1 - lbfgs.MAX_HISTORY_SIZE :]:
        projection = np.eye(6) - np.outer(step, gradient_change) / (step @ gradient_change)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ gradient_change)
    gradient = rng.normal(size=(2, 3)).astype("f4")
    preconditioner = initial_inverse.astype("f4")
    actual = lbfgs.compute_direction(
        history,
        gradient,
        lambda theta, vector: (theta.ravel() @ preconditioner, vector.ravel() @ preconditioner @ vector.ravel()),
    )
    np.testing.assert_allclose(actual.ravel(), -inverse @ gradient.ravel(), atol=1e-3)


@pytest.mark.parametrize("size", [5, 11, 23])
def test_inverse_cholesky_matches_numpy_with_and_without_recursion(size, monkeypatch):
    monkeypatch.setattr(cholesky, "MAX_DIRECT_COST", 0)
    monkeypatch.setattr(cholesky, "MIN_RECURSIVE_SIZE", 7)
    rows = np.random.default_rng(size).normal(size=(2, 3 * size, size))
    inverse_factor = np.asarray(cholesky.compute_inverse_cholesky(jnp.asarray(rows.mT @ rows)))
    np.testing.assert_allclose(inverse_factor.mT @ inverse_factor, np.linalg.inv(rows.mT @ rows), atol=1e-5)


@given(SEEDS)
def test_priority_sample_keeps_heaviest_rows_and_total_weight(seed):
    curvature = np.random.default_rng(seed).lognormal(0, 2, (1, 5000)).astype("f4")
    spec = planning.PreconditionerSpec(planning.HessianStructure.SHARED, 500)
    sample = priority_sampling.sample_rows(spec, 2, curvature, None)
    weights = dict(zip(sample.rows[0].tolist(), sample.weights[0].tolist(), strict=True))
    heaviest_rows = curvature[0].argsort()[-20:]
    assert [weights[row] for row in heaviest_rows] == pytest.approx(curvature[0, heaviest_rows], rel=1e-5)
    assert sample.weights.sum() == pytest.approx(curvature.sum(), rel=0.1)


def test_negative_fenchel_young_gap_invalidates_certificate():
    theta = jnp.zeros((2, 2))
    zero = jnp.float32(0)
    terms = duality_gap.GapTerms(zero + 1, zero + 1e-5, zero, theta, zero, zero + 1, zero + 1)
    config = ObjectiveConfig(Hinge(), "none")
    assert duality_gap.compute_duality_gap(config, zero + 1, theta, terms).gap == pytest.approx(1e-5)
    negative_terms = terms._replace(fenchel_young_gap=zero - 1e-5)
    assert duality_gap.compute_duality_gap(config, zero + 1, theta, negative_terms).gap == 1


PATCH_AND_FIT_SCRIPT = """
import json, sys
import numpy as np
from jaxlin.core import objective
if name := sys.argv[1]:
    original = getattr(objective, name)
    setattr(objective, name, lambda *arguments, **options: 3 * original(*arguments, **options))
import jaxlin
x = np.random.default_rng(0).normal(size=(30, 2))
y = np.arange(30) % 3
options = {"lam": 0.1, "loss": "softmax", "bias": "none"}
descended = jaxlin.train(x, y, eta=0.1, steps=20, **options).model.weights
solved = jaxlin.solve(x, y, max_passes=9, **options).model.weights
minimized = jaxlin.minimize(x, y, classes=3, max_passes=9, **options).params.w
value = jaxlin.objective(jaxlin.Params(np.eye(3, 2), np.zeros(3)), x, y, 0.1, jaxlin.Softmax())
print(json.dumps([float(np.abs(array).sum()) for array in (descended, solved, minimized, value)]))
"""


@pytest.mark.slow
def test_scaling_an_objective_term_changes_every_fit(python):
    baseline = np.array(json.loads(python("-c", PATCH_AND_FIT_SCRIPT, "").out))
    for name in ("scores", "compute_weighted_loss", "penalty"):
        patched = np.array(json.loads(python("-c", PATCH_AND_FIT_SCRIPT, name).out))
        assert (np.abs(patched / baseline - 1) > 0.05).all(), name
