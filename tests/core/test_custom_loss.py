"""Custom loss objects that are defined outside the package."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxlin
from jaxlin.estimator import LinearClassifier
from tests import oracle

X, Y = oracle.make_blobs()


def compute_margin_violations(scores, labels):
    score_differences = scores - jnp.take_along_axis(scores, labels[:, None], 1)
    return jnp.maximum(score_differences + 1, 0) * (1 - jax.nn.one_hot(labels, scores.shape[1], dtype=scores.dtype))


class ValueOnly:
    factor = 1

    def value(self, scores, labels):
        return self.factor * (compute_margin_violations(scores, labels) ** 2).sum(1)


@dataclasses.dataclass(frozen=True)
class SquaredHinge(ValueOnly):
    def conjugate(self, duals):
        return (duals**2 / 4 - duals).sum(1)

    def room(self, duals):
        return duals

    def curvature(self, scores, labels):
        active = 2.0 * (compute_margin_violations(scores, labels) > 0)
        return active + jax.nn.one_hot(labels, scores.shape[1]) * active.sum(1, keepdims=True)


def compute_squared_hinge_optimum(lam):
    def compute_objective(flat_theta):
        w = flat_theta[:-3].reshape(3, -1)
        b = flat_theta[-3:]
        scores = X @ w.T + b
        violations = np.maximum(scores - scores[np.arange(len(Y)), Y][:, None] + 1, 0)
        return (violations**2).sum(1).mean() - 1 + lam * (w**2).sum()

    return optimize.minimize(compute_objective, np.zeros(18), method="BFGS", tol=1e-9).fun


def test_every_interface_reaches_squared_hinge_optimum():
    options = {"lam": 0.01, "scale": "none"}
    expected = pytest.approx(compute_squared_hinge_optimum(0.01), rel=1e-4)
    best_trial = jaxlin.solve(X, Y, loss=SquaredHinge(), folds=3, **options).best
    assert best_trial.status == "converged"
    assert best_trial.objective == expected
    solution = jax.jit(lambda x: jaxlin.minimize(x, Y, 0.01, SquaredHinge(), classes=3))(X)
    assert solution.converged
    assert solution.objective == expected
    descent_options = {"method": "vanilla", "steps": 4000, "validation": 0}
    assert jaxlin.train(X, Y, loss=ValueOnly(), **descent_options, **options).best.objective == expected
    estimator = LinearClassifier(SquaredHinge(), **options).fit(X, Y)
    assert estimator.trials_[0].objective == expected
    assert not hasattr(estimator, "predict_proba")


@pytest.mark.parametrize("fit", ["train", "solve"])
@pytest.mark.parametrize(("name", "loss"), [("hinge", jaxlin.Hinge(2.0)), ("softmax", jaxlin.Softmax())])
def test_loss_object_matches_loss_name(fit, name, loss):
    expected = getattr(jaxlin, fit)(X, Y, lam=0.1, loss=name, delta=2.0).model
    np.testing.assert_array_equal(getattr(jaxlin, fit)(X, Y, lam=0.1, loss=loss).model.scores(X), expected.scores(X))


def test_hinge_subclass_is_solved_as_custom_loss():
    class Renamed(jaxlin.Hinge):
        name = "mine"

    result = jaxlin.solve(X, Y, loss=Renamed(), lam=0.01, scale="none")
    assert result.model.loss == "mine"
    assert result.best.objective == pytest.approx(oracle.compute_optimum(X, Y, 0.01, "hinge"), 1e-4)


def test_prediction_columns_follow_has_probabilities_not_name(cli):
    class Likelihood(jaxlin.Softmax):
        name = "hinge"

    class Misnamed(ValueOnly):
        name = "softmax"

    np.savez("data.npz", x=X, y=Y)
    for loss, column in ((Likelihood(), "probability_0"), (Misnamed(), "score_0")):
        model = jaxlin.sweep(X, Y, loss=loss, eta=[0.01, 0.03], lam=0.01, steps=50).model
        model.save("model.npz")
        np.testing.assert_array_equal(jaxlin.load_model("model.npz").scores(X), model.scores(X))
        assert cli("predict", "--model=model.npz", "--data=data.npz").out.startswith(f"prediction,{column}")


def test_mutated_loss_object_is_retraced():
    loss = ValueOnly()
    initial_objectives = []
    for factor in (1, 3):
        loss.factor = factor
        initial_objectives.append(jaxlin.train(X, Y, loss=loss, steps=2, eta=1e-3).histories[0].objectives[0])
    assert initial_objectives == pytest.approx([2, 6])


def test_subclass_attributes_distinguish_loss_instances():
    class Scaled(jaxlin.Softmax):
        def __init__(self, factor):
            self.factor = factor

        def value(self, scores, labels):
            return np.float64(self.factor) * super().value(scores, labels)

    initial_objectives = [
        jaxlin.train(X, Y, loss=Scaled(factor), steps=2).histories[0].objectives[0] for factor in (1, 3)
    ]
    assert initial_objectives == pytest.approx([np.log(3), 3 * np.log(3)])


class WrongConjugate(SquaredHinge):
    def conjugate(self, duals):
        return (duals**2 / 2 - duals).sum(1)


class InfeasibleDualStep(SquaredHinge):
    def room(self, duals):
        return 3 * duals


class LabelSmoothing(jaxlin.Softmax):
    def value(self, scores, labels):
        return 0.9 * super().value(scores, labels) - 0.1 * jax.nn.log_softmax(scores).mean(1)


class Regression(SquaredHinge):
    def value(self, scores, labels):
        return ((scores - jax.nn.one_hot(labels, 3)) ** 2).sum(1)


class Ramp(jaxlin.Hinge):
    def value(self, scores, labels):
        return jnp.minimum(self.per_class(scores, labels), 2).sum(1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (ValueOnly(), "no method conjugate, room, curvature"),
        (WrongConjugate(), "conjugate does not belong"),
        (InfeasibleDualStep(), "keep duals valid"),
        (LabelSmoothing(), "never fall"),
        (Regression(), "differences of scores"),
        (Ramp(), "conjugate does not belong"),
    ],
)
def test_solver_rejects_loss_that_violates_contract(loss, message):
    with pytest.raises(jaxlin.InputError, match=f"cannot certify.*{message}"):
        jaxlin.solve(X, Y, loss=loss, lam=0.1)
    with pytest.raises(jaxlin.InputError, match=message):
        jax.jit(lambda x: jaxlin.minimize(x, Y, 0.1, loss, classes=3))(X)


class ScalarLoss:
    def value(self, scores, labels):
        return compute_margin_violations(scores, labels).mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": jaxlin.Softmax}, "not a class"),
        ({"loss": jaxlin.Hinge}, "not a class"),
        ({"loss": compute_margin_violations}, "method value"),
        ({"loss": ScalarLoss()}, "one number a row"),
        ({"loss": jaxlin.Hinge(), "delta": 2}, "its own margin"),
        ({"loss": jaxlin.Hinge(0.0)}, "margin must be"),
        ({"loss": ValueOnly(), "select": "log_loss"}, "needs probabilities"),
    ],
)
def test_train_rejects_invalid_loss(options, message):
    with pytest.raises(jaxlin.InputError, match=message):
        jaxlin.train(X, Y, **options)
