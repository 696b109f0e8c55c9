"""One gradient descent step of one trial, with an optax optimizer. A sweep applies it under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxlin.core import block_products, objective
from jaxlin.core.objective import ObjectiveConfig, Params

# A key of OPTIMIZERS, a function from a learning rate to a gradient transformation, or a gradient transformation.
type Optimizer = Any

OPTIMIZERS = {"sgd": optax.sgd, "momentum": functools.partial(optax.sgd, momentum=0.9), "adam": optax.adam}


class DescentConfig(NamedTuple):
    """The options of gradient descent that are static under `jit`."""

    objective_config: ObjectiveConfig
    optimizer: Optimizer  # The result of `wrap_optimizer`.
    schedule: str


class SharedParams(NamedTuple):
    """The traced parameters that all trials share."""

    bias_scale: ArrayLike  # The optimizer updates b / bias_scale.
    step_count: ArrayLike


class DescentState(NamedTuple):
    """The state of one trial or, with a leading axis, of many."""

    params: Params
    optimizer: optax.OptState
    eta: Array
    lam: Array


def is_gradient_transformation(optimizer: object) -> bool:
    """Whether `optimizer` is already instantiated, and so has its own learning rate.

    The test is structural, because `optax.MultiSteps` is not a subclass of `optax.GradientTransformation`.
    """
    return hasattr(optimizer, "update") and not isinstance(optimizer, type)


def _is_prng_key(leaf: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _unwrap_prng_keys(state: optax.OptState) -> optax.OptState:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf, state)


def _wrap_prng_key(leaf: Array, template: Array) -> Array:
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template)) if _is_prng_key(template) else leaf


def _make_state_serializable(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` so that its state holds PRNG keys as raw key data, which NumPy and checkpoints support."""
    transformation = optimizer.gradient_transformation() if isinstance(optimizer, optax.MultiSteps) else optimizer
    transformation = optax.with_extra_args_support(transformation)

    def init_fn(params: Params) -> optax.OptState:
        return _unwrap_prng_keys(transformation.init(params))

    def update_fn(
        gradient: Params, state: optax.OptState, params: Params, **extra_args: object
    ) -> tuple[Params, optax.OptState]:
        state = jax.tree.map(_wrap_prng_key, state, transformation.init(params))
        updates, state = transformation.update(gradient, state, params, **extra_args)
        return updates, _unwrap_prng_keys(state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def wrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Returns a name unchanged, and a custom optimizer in a wrapper that compares by identity, so each fit retraces."""
    if isinstance(optimizer, str):
        return optimizer
    if is_gradient_transformation(optimizer):
        return _make_state_serializable(optimizer)
    return lambda learning_rate: _make_state_serializable(optimizer(learning_rate))


def _build_optimizer(config: DescentConfig, eta: Array, step_count: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Builds the optimizer during tracing, so that `eta` and `step_count` are arguments and not constants."""

    def compute_cosine_decay(step: Array) -> Array:
        return eta * (1 + jnp.cos(jnp.pi * step.astype(eta.dtype) / step_count)) / 2

    learning_rate = compute_cosine_decay if config.schedule == "cosine" else eta
    if is_gradient_transformation(config.optimizer):
        return optax.chain(config.optimizer, optax.scale_by_learning_rate(learning_rate, flip_sign=False))
    if isinstance(config.optimizer, str):
        return optax.with_extra_args_support(OPTIMIZERS[config.optimizer](learning_rate))
    return config.optimizer(learning_rate)


def uses_line_search(config: DescentConfig) -> bool:
    """Whether the optimizer calls `value_fn` to evaluate the objective, as `optax.lbfgs` does."""
    calls = []

    def trace_update(params: Params, scalar: Array) -> None:
        def value_fn(params: Params) -> Array:
            calls.append(params)
            return params.w.sum()

        optimizer = _build_optimizer(config, scalar, scalar)
        optimizer.update(params, optimizer.init(params), params, value=scalar, grad=params, value_fn=value_fn)

    if not isinstance(config.optimizer, str):
        jax.eval_shape(trace_update, Params(jnp.ones((2, 2), jnp.float32), jnp.ones(2, jnp.float32)), jnp.float32(1))
    return bool(calls)


def init_state(config: DescentConfig, shared: SharedParams, params: Params, eta: Array, lam: Array) -> DescentState:
    return DescentState(params, _build_optimizer(config, eta, shared.step_count).init(params), eta, lam)


def _scale_bias(params: Params, shared: SharedParams) -> Params:
    return Params(params.w, params.b * shared.bias_scale)


def compute_loss_and_gradient(
    config: ObjectiveConfig,
    trial_count: int,
    shared: SharedParams,
    params: Params,
    z: Array,
    labels: Array,
    sample_weights: Array,
) -> tuple[Array, Params]:
    """Computes the weighted loss of a block of rows and its gradient, without the penalty.

    Args:
      config: The loss, bias mode and precision.
      trial_count: The number of trials that `vmap` batches into the matrix product.
      shared: Provides the scale of the bias.
      params: Weights [C, D], and the bias [C] divided by `shared.bias_scale`.
      z: Scaled features, shape [B, D].
      labels: Class indices, shape [B].
      sample_weights: Normalized weights, shape [B].

    Returns:
      The loss, and its gradient with respect to `params`.
    """
    scores = block_products.compute_block_scores(config, _scale_bias(params, shared), z, trial_count)
    value_and_grad_fn = jax.value_and_grad(objective.compute_weighted_loss, 1)
    loss, score_gradient = value_and_grad_fn(config.loss, scores, labels, sample_weights)
    gradient = objective.compute_scores_vjp(score_gradient, z, config.bias, config.precision)
    return loss, _scale_bias(gradient, shared)


def take_step(
    config: DescentConfig,
    shared: SharedParams,
    state: DescentState,
    loss: Array,
    gradient: Params,
    loss_fn: Callable[[Params], Array] | None = None,
) -> DescentState:
    """Adds the penalty to `loss` and `gradient`, and applies one optimizer update.

    `loss_fn` evaluates the loss at other parameters. Only an optimizer with a line search requires it.
    """

    def compute_penalty(params: Params) -> Array:
        return objective.penalty(params, state.lam, config.objective_config.bias)

    penalty, penalty_gradient = jax.value_and_grad(compute_penalty)(state.params)
    gradient = jax.tree.map(jnp.add, gradient, penalty_gradient)
    updates, optimizer_state = _build_optimizer(config, state.eta, shared.step_count).update(
        gradient,
        state.optimizer,
        state.params,
        # Few optimizers read these arguments. For the others, XLA eliminates them as dead code.
        value=loss + penalty,
        grad=gradient,
        value_fn=loss_fn and (lambda params: loss_fn(params) + compute_penalty(params)),
    )
    return state._replace(params=optax.apply_updates(state.params, updates), optimizer=optimizer_state)


def compute_penalties(config: ObjectiveConfig, states: DescentState) -> Array:
    return jax.vmap(functools.partial(objective.penalty, bias=config.bias))(states.params, states.lam)
