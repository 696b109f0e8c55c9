"""Float64 reference implementations that are independent of jaxlin."""

import clarabel
import numpy as np
from scipy import optimize, sparse


def make_blobs(row_count=120, feature_count=5, classes=3, seed=0, class_separation=1.0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(row_count) % classes)
    noise = rng.normal(size=(row_count, feature_count))
    centers = class_separation * rng.normal(size=(classes, feature_count))
    return noise + centers[y], y


def compute_row_losses(scores, labels, loss, delta):
    """Returns each row's loss, and its derivative in each score."""
    is_label = np.eye(scores.shape[1], dtype=bool)[labels]
    differences = np.where(is_label, -np.inf, scores - scores[is_label][:, None])
    if loss == "softmax":
        values = np.logaddexp(0, np.logaddexp.reduce(differences, axis=1))
        score_gradients = np.exp(differences - values[:, None])
    else:
        values = np.maximum(differences + delta, 0).sum(1)
        score_gradients = (differences + delta > 0).astype(float)
    score_gradients[is_label] = -score_gradients.sum(1)
    return values, score_gradients


def compute_objective(w, b, x, y, lam, loss, bias="free", weights=None, delta=1.0):
    """Returns the objective and its gradients with respect to `w` and `b`."""
    x = np.asarray(x, float)
    w = np.asarray(w, float)
    b = np.asarray(b, float) * (bias != "none")
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    normalized_weights = weights / weights.sum()
    penalized_bias = b * (bias == "penalized")
    values, score_gradients = compute_row_losses(x @ w.T + b, np.asarray(y), loss, delta)
    value = normalized_weights @ values + lam * (np.sum(w**2) + np.sum(penalized_bias**2))
    dw = (normalized_weights[:, None] * score_gradients).T @ x + 2 * lam * w
    db = normalized_weights @ score_gradients + 2 * lam * penalized_bias
    return value, dw, db * (bias != "none")


def _solve_hinge(x, y, class_count, lam, bias, normalized_weights, delta, objective_scale):
    """Solves the quadratic program, with a slack variable per row and incorrect class, by an interior-point method."""
    x = x if bias == "none" else np.column_stack([x, np.ones(len(x))])
    pairs = [(i, j) for i in range(len(x)) for j in range(class_count) if j != y[i]]
    margins = np.array([np.outer(np.eye(class_count)[j] - np.eye(class_count)[y[i]], x[i]).ravel() for i, j in pairs])
    ridge = np.full((class_count, x.shape[1]), 2.0 * lam)
    ridge[:, -1] *= bias != "free"
    slack = -sparse.eye(len(pairs))
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = 1e-13
    settings.tol_gap_rel = 1e-11
    settings.tol_feas = 1e-11
    solution = clarabel.DefaultSolver(
        sparse.diags(np.append(ridge, np.zeros(len(pairs))) / objective_scale).tocsc(),
        np.append(np.zeros(ridge.size), [normalized_weights[i] for i, _ in pairs]) / objective_scale,
        sparse.bmat([[sparse.csc_matrix(margins), slack], [None, slack]]).tocsc(),
        np.repeat([-delta, 0.0], len(pairs)),
        [clarabel.NonnegativeConeT(2 * len(pairs))],
        settings,
    ).solve()
    theta = np.array(solution.x[: ridge.size]).reshape(ridge.shape)
    return (theta, np.zeros(class_count)) if bias == "none" else (theta[:, :-1], theta[:, -1])


def _solve_softmax(x, y, class_count, lam, bias, normalized_weights, objective_scale):
    def compute_value_and_gradient(flat_theta):
        theta = flat_theta.reshape(class_count, -1)
        value, dw, db = compute_objective(theta[:, :-1], theta[:, -1], x, y, lam, "softmax", bias, normalized_weights)
        return value / objective_scale, np.column_stack([dw, db]).ravel() / objective_scale

    initial_theta = np.zeros(class_count * (x.shape[1] + 1))
    solution = optimize.minimize(compute_value_and_gradient, initial_theta, jac=True, method="BFGS", tol=1e-10)
    theta = solution.x.reshape(class_count, -1)
    return theta[:, :-1], theta[:, -1]


def compute_optimum(x, y, lam, loss, bias="free", weights=None, delta=1.0, objective_scale=1.0):
    """Returns the objective at an independent solver's solution, which is an upper bound on the optimum.

    `objective_scale` approximates the optimum. The solvers' tolerances are absolute, so the objective is divided by it.
    """
    x = np.asarray(x, float)
    x = np.linalg.qr(x.T).R.T if x.shape[1] > len(x) else x  # The optimal weights lie in the rows' span.
    normalized_weights = np.full(len(y), 1 / len(y)) if weights is None else weights / np.sum(weights, dtype=float)
    problem = (x, y, max(y) + 1, lam, bias, normalized_weights)
    if loss == "hinge":
        w, b = _solve_hinge(*problem, delta, objective_scale)
    else:
        w, b = _solve_softmax(*problem, objective_scale)
    # An interior-point solution violates its margins slightly, which matters on separable data. Scaling up fixes that.
    return min(
        compute_objective(factor * w, factor * b, x, y, lam, loss, bias, weights, delta)[0]
        for factor in (1, 1 + 1e-10, 1 + 1e-8)
    )


def make_hard_problem(kind, seed):
    """Returns float32 features, labels and weights for which rounding error can invalidate a duality gap."""
    rng = np.random.default_rng(seed)
    row_count, feature_count = (24, 300) if kind == "wide" else (60, 4)
    class_separation = {"separable": 6, "heavy": 3, "wide": 0.3}.get(kind, 1)
    x, y = make_blobs(row_count, feature_count, 3, seed, class_separation)
    weights = np.ones(row_count)
    if kind == "rare":  # Class 2 has a single row. Odd seeds balance the class weights.
        y = np.r_[2, y[1:] % 2]
        x[0] += 4
        weights = 1 / np.bincount(y)[y] if seed % 2 else weights
    elif kind == "heavy":
        weights[[np.flatnonzero(y == label)[0] for label in range(3)]] = 10.0 ** rng.integers(3, 10)
    elif kind == "outliers":
        x[:2] *= 300
    return (x + rng.normal(size=feature_count)).astype(np.float32), y, weights
