"""Multiclass SVM and softmax classifiers in JAX.

Public names are imported lazily, so that `jaxlin --help` and `jaxlin predict` do not import JAX.
"""

import importlib
from typing import Any

# Imported eagerly: the fork hook and the snapshot of the source files must precede the first fit.
from jaxlin import forks, source_files  # noqa: F401

__version__ = "0.5.0"

_EXPORT_MODULES = {
    "train": "tuning.descent.search",
    "sweep": "tuning.descent.search",
    "solve": "tuning.solver.search",
    "probe": "tuning.probe.search",
    "minimize": "tuning.minimize",
    "load_data": "data.loading.load",
    "load_model": "model.file",
    "Model": "model.classifier",
    "evaluate": "model.metrics",
    "Result": "tuning.result",
    "Probes": "tuning.probe.table",
    "InputError": "errors",
    "NoResultError": "errors",
    "Params": "core.objective",
    "scores": "core.objective",
    "penalty": "core.objective",
    "objective": "core.objective",
    "closed_form_gradient": "core.objective",
    "Hinge": "core.losses.hinge",
    "Softmax": "core.losses.softmax",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'jaxlin' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxlin.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
