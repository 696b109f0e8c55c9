"""Plans and validates a probe run before any fit: its layers, its test rows and its training samples."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxlin.data import layers
from jaxlin.data.dataset import Dataset
from jaxlin.data.loading import held_out_sets
from jaxlin.data.weights import validate_sample_weights
from jaxlin.errors import InputError, prefix_input_errors
from jaxlin.options import ProbeOptions
from jaxlin.tuning import cross_validation, loss_resolution
from jaxlin.tuning.probe import sampling, scoring
from jaxlin.tuning.problem import Problem
from jaxlin.tuning.problem_setup import build_problem

TEST_FRACTION = 0.2


class ProbePlan(NamedTuple):
    """The inputs that the probes of all layers share.

    Attributes:
      data: The dataset with all layers.
      options: The options of the run.
      weights: Row weights, with zeros for `test_rows`.
      held_out: The user's validation mask, or None.
      test_rows: The indices of the rows that are held out for testing. Empty if `data` has a test set.
      first_problem: The problem of the first layer.
      layer_widths: The feature count of each layer, by name.
      samples: The training set of each probe.
    """

    data: Dataset
    options: ProbeOptions
    weights: np.ndarray
    held_out: object
    test_rows: np.ndarray
    first_problem: Problem
    layer_widths: dict[Hashable, int]
    samples: list[sampling.ProbeSample]

    def build_layer_problem(self, layer: Hashable) -> Problem:
        if layer == next(iter(self.layer_widths)):
            return self.first_problem
        problem = build_problem(layers.select_layer(self.data, layer), self.options, self.weights, self.held_out)
        # With a shared loss object, a custom loss is traced once for all layers.
        return dataclasses.replace(problem, loss=self.first_problem.loss)

    def get_test_sets(self, problem: Problem) -> list[Dataset]:
        """Returns the test sets with the features of the layer of `problem`."""
        data = problem.data
        assert data.y is not None
        if data.tests:
            return data.tests
        indices = self.test_rows
        groups = None if data.groups is None else data.groups[indices]
        return [Dataset(data.x[indices], data.y[indices], images=data.images, schema=data.schema, groups=groups)]


def _validate_layer(data: Dataset, layer: Hashable) -> int:
    """Checks the training, validation and test rows of `layer`, and returns its feature count."""
    with prefix_input_errors(f"in layer {layer!r}"):
        layer_data = layers.select_layer(data, layer)
        named_sets = [("training", layer_data), ("validation", layer_data.validation)]
        named_sets += [("test", test_set) for test_set in layer_data.tests]
        for split_name, dataset in named_sets:
            if dataset:
                held_out_sets.check_rows(dataset, split_name, layer_data.layout)
    return layer_data.x.shape[1]


def _sample_test_rows(problem: Problem) -> np.ndarray:
    # With the seed of the validation split, the two samples would be correlated.
    split = cross_validation.create_holdout_split(problem, TEST_FRACTION, problem.options.seed + 1)
    indices = np.flatnonzero(split.validation_mask)
    if not len(indices):
        raise InputError(
            "probe needs test rows, and every class is too small to hold one out: give test=(x, y) or --test_data"
        )
    return indices


def create_probe_plan(
    data: Dataset, options: ProbeOptions, sample_weight: object = None, held_out: object = None
) -> ProbePlan:
    """Validates all layers and test sets, and draws the samples. The arguments are those of `build_problem`."""
    layer_widths = {layer: _validate_layer(data, layer) for layer in layers.get_layer_names(data)}
    first_layer_data = layers.select_layer(data, next(iter(layer_widths)))
    weights = validate_sample_weights(sample_weight, data.rows)
    problem = build_problem(first_layer_data, options, weights, held_out)
    test_rows = np.zeros(0, int)
    if not data.tests:
        test_rows = _sample_test_rows(problem)
        weights[test_rows] = 0
        problem = build_problem(first_layer_data, options, weights, held_out)
    loss_resolution.require_solver_support(problem.loss, len(problem.classes))
    samples = sampling.draw_samples(problem, options)
    plan = ProbePlan(data, options, weights, held_out, test_rows, problem, layer_widths, samples)
    for test_set in plan.get_test_sets(problem):
        scoring.encode_test_labels(test_set, problem.all_classes)  # Raises if all labels are unknown.
    return plan
