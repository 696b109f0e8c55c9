"""Converts the `loss` argument to a `Loss`, and checks that the training method supports it."""

from jaxlin.core.losses import custom_loss, registry
from jaxlin.core.losses.interface import Loss
from jaxlin.errors import InputError


def resolve_loss(loss: object, delta: float = 1.0) -> Loss:
    """Returns the loss for a registered name or a loss object. `delta` is the margin for `loss="hinge"`."""
    if not isinstance(loss, str):
        if delta != 1:
            raise InputError(
                f"delta={delta} requires loss='hinge'; a loss object defines its own margin, as in Hinge(delta)"
            )
        try:
            return custom_loss.wrap_loss(loss)
        except ValueError as error:
            raise InputError(str(error)) from None
    if loss not in registry.LOSSES:
        raise InputError(f"loss must be one of {', '.join(registry.LOSSES)} or an object, not {loss!r}")
    return registry.create_loss(loss, delta=delta)


def require_descent_support(loss: Loss, class_count: int) -> None:
    if violation := custom_loss.find_descent_violation(loss, class_count):
        raise InputError(f"the loss {loss.name} cannot be used: {violation}")


def require_solver_support(loss: Loss, class_count: int) -> None:
    require_descent_support(loss, class_count)
    if violation := custom_loss.find_solver_violation(loss, class_count):
        raise InputError(
            f"the solver cannot certify the loss {loss.name}: {violation}. train and sweep need only its value"
        )
