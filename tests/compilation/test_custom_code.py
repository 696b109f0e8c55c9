"""A fit runs a custom loss or optimizer in its current state, and works in JAX's debugging modes."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxlin
from jaxlin.estimator import LinearClassifier
from tests import oracle

X, Y = oracle.make_blobs()
ONE_STEP = {"method": "vanilla", "steps": 1, "eta": 0.1, "lam": 0.01, "validation": 0}


def create_scaled_softmax(get_scale):
    """Returns a frozen dataclass whose instances are all equal, whatever `get_scale` returns."""
    softmax = jaxlin.Softmax()

    @dataclasses.dataclass(frozen=True)
    class ScaledSoftmax:
        def value(self, scores, labels):
            return get_scale() * softmax.value(scores, labels)

        def gradient(self, scores, labels):
            return get_scale() * softmax.gradient(scores, labels)

        def conjugate(self, duals):
            return get_scale() * softmax.conjugate(duals / get_scale())

        def room(self, duals):
            return get_scale() * softmax.room(duals / get_scale())

        def curvature(self, scores, labels):
            return get_scale() * softmax.curvature(scores, labels)

    return ScaledSoftmax()


def compute_initial_objective(loss):
    return jaxlin.train(X, Y, loss=loss, **ONE_STEP).histories[0].objectives[0]


SCALE_READERS = {
    "attribute": lambda state: state.scale,
    "small array": lambda state: state.array[0],
    "large array": lambda state: jnp.sort(jnp.asarray(state.array))[0],
    "callback": lambda state: jax.pure_callback(
        lambda scale=state.scale: np.float32(scale), jax.ShapeDtypeStruct((), np.float32), vmap_method="sequential"
    ),
}


@pytest.mark.parametrize("reader", SCALE_READERS)
def test_train_uses_the_current_state_of_a_loss(reader):
    state = types.SimpleNamespace(array=np.empty(5000, np.float32))
    loss = create_scaled_softmax(lambda: SCALE_READERS[reader](state))
    for scale in (1.0, 5.0, 1.0):
        state.scale = state.array[:] = scale
        assert compute_initial_objective(loss) == pytest.approx(scale * np.log(3), rel=1e-5)


OBJECTIVE_FUNCTIONS = {
    "solve": lambda loss: jaxlin.solve(X, Y, loss=loss, lam=0.1, scale="none").best.objective,
    "minimize": lambda loss: jaxlin.minimize(X, Y, 0.1, loss, 3).objective,
    "estimator": lambda loss: LinearClassifier(loss, 0.1, scale="none").fit(X, Y).trials_[0].objective,
}


@pytest.mark.parametrize(
    "interface", ["solve", *(pytest.param(name, marks=pytest.mark.slow) for name in ("minimize", "estimator"))]
)
def test_solver_uses_the_current_state_of_a_loss(interface):
    loss = create_scaled_softmax(lambda: scale)
    for scale in (1.0, 4.0):
        expected = scale * oracle.compute_optimum(X, Y, 0.1 / scale, "softmax")
        assert OBJECTIVE_FUNCTIONS[interface](loss) == pytest.approx(expected, rel=2e-4)


def test_objective_and_gradient_use_the_current_state_of_a_loss():
    loss = create_scaled_softmax(lambda: scale)
    params = jaxlin.Params(jnp.zeros((3, X.shape[1])), jnp.zeros(3))
    gradient = (1 / 3 - np.eye(3)[Y]).T @ X / len(X)
    for scale in (1.0, 5.0):
        assert jaxlin.objective(params, X, Y, 0.1, loss) == pytest.approx(scale * np.log(3), rel=1e-5)
        actual = jaxlin.closed_form_gradient(params, X, Y, 0.1, loss=loss).w
        np.testing.assert_allclose(actual, scale * gradient, atol=1e-5)


@pytest.mark.parametrize("is_factory", [True, False])
def test_train_uses_the_current_state_of_an_optimizer(is_factory):
    optimizer = (lambda rate: optax.sgd(multiplier * rate)) if is_factory else optax.sgd(lambda _: multiplier)
    unit_step = jaxlin.train(X, Y, **ONE_STEP).model.coef
    for multiplier in (1.0, 3.0):
        actual = jaxlin.train(X, Y, optimizer=optimizer, **ONE_STEP).model.coef
        np.testing.assert_allclose(actual, multiplier * unit_step, rtol=1e-4, atol=1e-7)


def test_unchanged_custom_code_is_not_compiled_again(monkeypatch):
    options = {"loss": create_scaled_softmax(lambda: 2.0), "optimizer": optax.adamw, **ONE_STEP}
    expected = jaxlin.train(X, Y, **options).best.objective
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compiled again"))
    assert jaxlin.train(X, Y, **options).best.objective == expected


FITS = {
    "hinge": lambda: jaxlin.solve(X, Y, lam=[0.1, 1]).best.objective,
    "sparse": lambda: jaxlin.solve(scipy.sparse.eye_array(60), np.arange(60) % 3, loss="softmax", lam=1).best.objective,
    "train": lambda: jaxlin.train(X, Y, steps=5).best.objective,
    "minimize": lambda: jax.device_get(jaxlin.minimize(X, Y, 0.1, "softmax", 3).objective),
    "probe": lambda: jaxlin.probe(X, Y, shots=2, seeds=1).table[0]["objective"],
}


@pytest.mark.parametrize(
    "name", [name if name == "train" else pytest.param(name, marks=pytest.mark.slow) for name in FITS]
)
def test_fit_has_the_same_result_in_debugging_modes(name):
    expected = FITS[name]()
    with jax.debug_nans(True), jax.debug_infs(True), jax.transfer_guard("disallow"):
        assert FITS[name]() == pytest.approx(expected, rel=2e-4)


def test_debug_nans_reports_a_nan_from_a_custom_loss():
    class NegativeLog:
        def value(self, scores, labels):
            return jnp.log(scores[:, 0] - 1)

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"invalid value \(nan\)"):
        jaxlin.train(X, Y, loss=NegativeLog(), **ONE_STEP)
