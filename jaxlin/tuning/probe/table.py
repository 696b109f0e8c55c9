"""The result of `probe`: a table with one record per probe, and a model per layer."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxlin.model.classifier import Model

type ProbeRecord = dict[str, Any]  # A table row, by column name.


class LazyModels(Mapping[Hashable, Model]):
    """Maps each layer to its model on all training rows. A model that the table did not need is fitted on access."""

    def __init__(
        self, layers: list[Hashable], models: dict[Hashable, Model], fit_model: Callable[[Hashable], Model] | None
    ) -> None:
        self._layers = layers
        self._models = models
        self._fit_model = fit_model

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._layers)

    def __contains__(self, layer: object) -> bool:
        return layer in self._layers

    def __getitem__(self, layer: Hashable) -> Model:
        if self._fit_model and layer in self._layers and layer not in self._models:
            self._models[layer] = self._fit_model(layer)
        return self._models[layer]


@dataclasses.dataclass(frozen=True, eq=False)
class Probes:
    """The result of `probe`.

    Attributes:
      table: One record per layer, shot count, seed and control.
      models: The model of each layer, trained on all training rows.
      draws: For each (shots, seed), the indices of the rows that every layer trained on.
      test_rows: The indices of the rows that were held out for testing, if no test set was given.
      chance: The frequency of the majority class in the test set.
      warnings: The diagnostics of the run.
    """

    table: list[ProbeRecord]
    models: Mapping[Hashable, Model]
    draws: dict[tuple[int, int], np.ndarray]
    test_rows: np.ndarray
    chance: float
    warnings: list[str]

    @property
    def summary(self) -> list[ProbeRecord]:
        """The test accuracy per layer, shot count and control: its mean, standard deviation and 95% interval."""
        return _summarize_table(self.table)


def _summarize_table(table: list[ProbeRecord]) -> list[ProbeRecord]:
    """Aggregates over seeds, with Student's t interval of the mean. A single probe keeps its Wilson interval."""
    from scipy import special

    groups = collections.defaultdict(list)
    for record in table:
        groups[record["layer"], record["shots"], record["control"]].append(record)
    summary = []
    for (layer, shots, control), records in groups.items():
        accuracies = [record["test_accuracy"] for record in records]
        probe_count = len(records)
        mean = statistics.fmean(accuracies)
        if probe_count > 1:
            standard_deviation = statistics.stdev(accuracies)
            half_width = float(special.stdtrit(probe_count - 1, 0.975)) * standard_deviation / probe_count**0.5
            low = max(0, mean - half_width)
            high = min(1, mean + half_width)
        else:
            standard_deviation = None
            low = records[0]["test_low"]
            high = records[0]["test_high"]
        metrics = {"probes": probe_count, "mean": mean, "spread": standard_deviation, "low": low, "high": high}
        summary.append({"layer": layer, "shots": shots, "control": control} | metrics)
    return summary
