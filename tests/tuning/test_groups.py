"""Custom splits must keep groups intact, and confidence intervals use the group count as the sample size."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxlin
from tests import oracle

X, Y = oracle.make_blobs(300, class_separation=0.7)
GROUPS = np.repeat(np.arange(300), 3)  # Each group has three copies of one row.


def compute_interval(accuracy, sample_size):
    return list(scipy.stats.binomtest(round(accuracy * sample_size), sample_size).proportion_ci(method="wilson"))


def write_table(test_groups):
    frame = pd.DataFrame(X[GROUPS]).add_prefix("x").assign(patient=[f"p{group}" for group in GROUPS], label=Y[GROUPS])
    frame[:600].to_csv("train.csv", index=False)
    frame[600:].assign(patient=test_groups).to_csv("test.csv", index=False)


def test_probe_interval_counts_groups():
    result = jaxlin.probe(X[GROUPS], Y[GROUPS], groups=GROUPS, lam=0.1)
    (row,) = result.table
    expected = compute_interval(row["test_accuracy"], len(np.unique(GROUPS[result.test_rows])))
    assert [row["test_low"], row["test_high"]] == pytest.approx(expected, abs=1e-6)


def test_solve_and_evaluate_intervals_count_groups(cli):
    write_table([f"p{group}" for group in GROUPS[600:]])
    flags = ["--data=train.csv", "--test_data=test.csv", "--groups=patient", "--lam=0.1", "--workdir=run"]
    metrics = cli("solve", *flags).summary["test_metrics"]
    expected = compute_interval(metrics["accuracy"], 100)
    assert metrics["accuracy_interval"] == pytest.approx(expected, abs=1e-6)
    assert f"{expected[0]:.4f} to" in cli("evaluate", "--model=run", "--data=test.csv", "--groups=patient").out
    assert cli("evaluate", "--model=run", "--data=test.csv", "--groups=absent").exit_code == 2
    metrics = jaxlin.evaluate(jaxlin.load_model("run"), X[GROUPS[600:]], Y[GROUPS[600:]], groups=GROUPS[600:])
    assert metrics["accuracy_interval"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("flag", ["test_data", "validation_data"])
def test_solve_rejects_held_out_file_with_training_group(cli, flag):
    write_table("P7 ")
    outcome = cli("solve", "--data=train.csv", f"--{flag}=test.csv", "--groups=patient")
    assert outcome.exit_code == 2
    assert "groups 'p7'" in outcome.err


def test_solve_rejects_held_out_mask_that_splits_group():
    with pytest.raises(jaxlin.InputError, match=r"groups '33'.*held_out"):
        jaxlin.solve(X[GROUPS], Y[GROUPS], groups=GROUPS, held_out=np.arange(900) < 100)
