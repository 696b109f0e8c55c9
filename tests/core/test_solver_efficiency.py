"""Optimizations that reduce work without changing the solution. Each is compared with a fit that lacks it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse

import jaxlin
from jaxlin.core.preconditioners import planning
from jaxlin.tuning.descent import rescaling
from tests import oracle


def make_embeddings(row_count, feature_count, class_count, class_separation):
    """Returns correlated features, whose variances span four orders of magnitude, and labels."""
    x, y = oracle.make_blobs(row_count, feature_count, class_count, class_separation=class_separation)
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(feature_count, feature_count)))[0]
    return (x * np.logspace(0, -2, feature_count) @ rotation).astype(np.float32), y


def test_preconditioning_needs_a_fifth_of_plain_lbfgs_passes():
    x, y = make_embeddings(300, 12, 3, 0.5)
    best = jaxlin.solve(x, y, loss="softmax", lam=1e-6, scale="none", bias="none").best
    values = []

    def compute_value_and_gradient(w):
        value, gradient, _ = oracle.compute_objective(w.reshape(3, 12), np.zeros(3), x, y, 1e-6, "softmax", "none")
        values.append(value)
        return value, gradient.ravel()

    optimize.minimize(
        compute_value_and_gradient, np.zeros(36), jac=True, method="L-BFGS-B", options={"ftol": 1e-12, "gtol": 1e-9}
    )
    assert best.passes < np.flatnonzero(np.array(values) <= best.objective * (1 + 1e-4))[0] / 5


@pytest.mark.slow
@pytest.mark.optimized
def test_upgrade_to_block_diagonal_preconditioner_saves_passes(monkeypatch):
    x, y = make_embeddings(6000, 200, 10, 0.25)
    plan = planning.plan_preconditioners(planning.ProblemShape(8192, 200, 10), smooth=True)
    passes = []
    assert plan.upgrade
    for forced_plan in (plan, planning.PreconditionerPlan(plan.initial)):
        monkeypatch.setattr(planning, "plan_preconditioners", lambda *_, forced_plan=forced_plan: forced_plan)
        passes.append(jaxlin.solve(x, y, loss="softmax", lam=1e-8, scale="none").best.passes)
    assert passes[0] < 0.8 * passes[1]


@pytest.mark.parametrize("is_smooth", [True, False])
def test_plan_uses_full_rank_class_blocks_only_for_tall_data(is_smooth):
    tall_specs, wide_specs = (
        planning.plan_preconditioners(planning.ProblemShape(row_count, 784, 10), is_smooth).specs
        for row_count in (16384, 2048)
    )
    is_full_rank = [
        [spec.structure == planning.HessianStructure.BLOCK_DIAGONAL and spec.row_count > 784 for spec in specs]
        for specs in (tall_specs, wide_specs)
    ]
    assert list(map(any, is_full_rank)) == [True, False]


def test_shared_preconditioner_samples_more_rows_for_hinge():
    shape = planning.ProblemShape(65536, 1828, 10)
    hinge_plan = planning.plan_preconditioners(shape, smooth=False)
    softmax_plan = planning.plan_preconditioners(shape, smooth=True)
    assert hinge_plan.initial.row_count > 3 * softmax_plan.initial.row_count


def test_multiplier_updates_pause_while_gradient_dominates_gap():
    best = jaxlin.solve(*make_embeddings(4000, 60, 10, 0.15), lam=1e-6, scale="none").best
    assert best.status == "converged"
    assert best.passes < 90  # About 55; 135 if the updates never pause.


@pytest.mark.slow
@pytest.mark.optimized
def test_smoothing_width_shrinks_for_small_tol():
    best = jaxlin.solve(*make_embeddings(20_000, 30, 2, 0.3), lam=1e-3, tol=1e-7).best
    assert best.status == "converged"
    assert best.passes < 65  # About 45; 85 if the width scale stops at 0.04.


@pytest.mark.slow
@pytest.mark.optimized
def test_hessian_shrinkage_decays_for_well_separated_classes():
    x, y = oracle.make_blobs(1500, 60, 8, class_separation=0.5)
    y = np.where((y < 2) & (np.arange(1500) % 2 == 0), y + 8, y)
    best = jaxlin.solve(x.astype(np.float32), y, loss="softmax", lam=1e-8, scale="none").best
    assert best.status == "converged"
    assert best.passes < 600  # Up to 350; 900 if the shrinkage never decays.


def test_warm_start_along_lam_path_saves_passes():
    x, y = make_embeddings(300, 12, 3, 0.5)
    lams = [1e-3, 9e-4, 8e-4]
    options = {"loss": "softmax", "validation": 0.2}
    warm_passes, cold_passes = (jaxlin.solve(x, y, lam=lam, **options).trials[-1].passes for lam in (lams, lams[-1]))
    assert warm_passes < 0.6 * cold_passes


def test_folds_are_solved_in_one_batch(batch_shapes):
    jaxlin.solve(*oracle.make_blobs(), loss="softmax", lam=[0.1, 0.01], folds=3)
    assert [shape.problem_count for shape in batch_shapes] == [4, 4]


def test_single_row_features_are_merged(batch_shapes):
    x, y = oracle.make_blobs(40, 2)
    x = sparse.hstack([x, sparse.kron(sparse.eye_array(40), np.ones((1, 50)))], "csr")
    best = jaxlin.solve(x, y, loss="softmax", lam=0.1).best
    assert [shape.feature_count for shape in batch_shapes] == [2 + 40]
    reduced = np.hstack([x[:, :2].toarray(), np.sqrt(50) * np.eye(40)])
    assert best.objective == pytest.approx(oracle.compute_optimum(reduced, y, 0.1, "softmax"), rel=1e-4)


def test_dual_feasibility_correction_bounds_gap_early_with_free_bias():
    x, y, weights = oracle.make_hard_problem("rare", 0)
    best = jaxlin.solve(x, y, loss="softmax", lam=0.01, scale="none", sample_weight=weights, max_passes=6).best
    assert 0 < 1 - oracle.compute_optimum(x, y, 0.01, "softmax", weights=weights) / best.objective <= best.gap < 0.5


@given(st.floats(-8, 8), st.sampled_from([1, 2, 5, 30]))
def test_weight_multiples_are_evaluated_in_batches(log_target, batch_size):
    batch_sizes = []
    multiples = 2.5 ** np.arange(-9, 10)

    def compute_losses(factors):
        batch_sizes.append(len(factors))
        return np.abs(np.array(factors) - np.exp(log_target))

    objectives = np.abs(multiples - np.exp(log_target)) + 1e-4 * multiples**2
    assert rescaling.find_min_objective(objectives[9], compute_losses, batch_size) == pytest.approx(objectives.min())
    assert batch_sizes == [batch_size] * len(batch_sizes)
    assert len(batch_sizes) <= -(-19 // batch_size)
