"""The registry of built-in losses. It imports them lazily, so the command-line flags load without JAX."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxlin.core.losses.interface import Loss

# Maps the name of a loss, which is also the name of its module in this package, to the name of its class.
LOSSES = {
    "hinge": "Hinge",
    "softmax": "Softmax",
}


@functools.cache
def _import_loss_class(name: str) -> type[Loss]:
    return getattr(importlib.import_module(f"jaxlin.core.losses.{name}"), LOSSES[name])


def create_loss(name: str, **options: float) -> Loss:
    """Returns the built-in loss `name`, built with the `options` that its constructor accepts."""
    loss_class = _import_loss_class(name)
    parameters = inspect.signature(loss_class).parameters
    return loss_class(**{option: value for option, value in options.items() if option in parameters})


def is_builtin_loss(loss: object) -> bool:
    """Compares exact types, because a subclass of a built-in loss may override any method."""
    return any(type(loss) is _import_loss_class(name) for name in LOSSES)
