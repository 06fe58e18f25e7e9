"""CNTK's update rules as optax transformations. They work on any tree of arrays, without a graph or a `Trainer`.

Rates and momenta here apply to one step, whatever the minibatch's size. `learning_rate` may be an optax schedule.
Each rule keeps its tensors in the order of CNTK's checkpoints.

>>> import optax
>>> rule, weights = C.learners.rules.momentum_sgd(0.5, 0.5), np.float32([1, 1])
>>> updates, state = rule.update(np.float32([4, 8]), rule.init(weights))
>>> optax.apply_updates(weights, updates).tolist()
[0.0, -1.0]
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

type Rate = optax.ScalarOrSchedule
type Scalar = float | jax.Array
#: The update to subtract, then the new value of each slot.
type StepResult = tuple[jax.Array, ...]


class RuleState(NamedTuple):
    """The number of updates so far, and the rule's tensors, each a tree like the parameters. All start at zero."""

    count: Scalar  # type: ignore[assignment]
    slots: tuple[optax.Params, ...]


def _make_rule(
    learning_rate: Rate, slot_count: int, compute_step: Callable[..., StepResult]
) -> optax.GradientTransformation:
    """Map `compute_step(rate, count, gradient, *slots)` over the leaves of a pytree."""

    def init(params: optax.Params) -> RuleState:
        return RuleState(
            jnp.zeros((), jnp.int32), tuple(jax.tree.map(jnp.zeros_like, params) for _ in range(slot_count))
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, RuleState]:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        results = jax.tree.map(lambda *tensors: compute_step(rate, state.count, *tensors), updates, *state.slots)

        def select_results(index: int) -> optax.Updates:
            return jax.tree.map(lambda like, result: result[index].astype(like.dtype), updates, results)

        return jax.tree.map(jnp.negative, select_results(0)), RuleState(
            state.count + 1, tuple(map(select_results, range(1, slot_count + 1)))
        )

    return optax.GradientTransformation(init, update)


def _update_average(old: jax.Array, new: jax.Array, decay: Scalar, unit_gain: bool = True) -> jax.Array:
    return decay * old + ((1 - decay) * new if unit_gain else new)


def _compute_bias_correction(decay: Scalar, count: jax.Array) -> jax.Array:
    """Return 1 - decay ** (count + 1), without cancellation."""
    return -jnp.expm1((count + 1) * jnp.log1p(decay - 1.0))


def sgd(learning_rate: Rate) -> optax.GradientTransformation:
    """Plain gradient descent."""
    return _make_rule(learning_rate, 0, lambda rate, count, gradient: (rate * gradient,))


def momentum_sgd(
    learning_rate: Rate, momentum: Scalar, unit_gain: bool = True, nesterov: bool = False
) -> optax.GradientTransformation:
    """Momentum over updates, not gradients: the velocity includes the rate, so a new rate takes effect gradually."""

    def compute_step(rate: Scalar, count: jax.Array, gradient: jax.Array, velocity: jax.Array) -> StepResult:
        velocity = _update_average(velocity, rate * gradient, momentum, unit_gain)
        return _update_average(velocity, rate * gradient, momentum, unit_gain) if nesterov else velocity, velocity

    return _make_rule(learning_rate, 1, compute_step)


def nesterov(learning_rate: Rate, momentum: Scalar, unit_gain: bool = True) -> optax.GradientTransformation:
    """`momentum_sgd` with Nesterov's lookahead."""
    return momentum_sgd(learning_rate, momentum, unit_gain, nesterov=True)


def adagrad(learning_rate: Rate, need_ave_multiplier: bool = True) -> optax.GradientTransformation:
    """Adagrad. `need_ave_multiplier` scales a tensor's multipliers to mean 1, among elements that had a gradient."""

    def compute_step(rate: Scalar, count: jax.Array, gradient: jax.Array, squared_gradients: jax.Array) -> StepResult:
        squared_gradients = squared_gradients + gradient**2
        multiplier = jax.lax.rsqrt(squared_gradients + 1e-16)
        if need_ave_multiplier:
            is_active = squared_gradients > 0
            rate = rate * jnp.where(
                is_active.any(), is_active.sum(dtype=squared_gradients.dtype) / multiplier.sum(where=is_active), 1
            )
        return rate * multiplier * gradient, squared_gradients

    return _make_rule(learning_rate, 1, compute_step)


def adadelta(learning_rate: Rate = 1.0, rho: Scalar = 0.95, epsilon: float = 1e-8) -> optax.GradientTransformation:
    """Adadelta."""

    def compute_step(
        rate: Scalar, count: jax.Array, gradient: jax.Array, squared_gradients: jax.Array, squared_steps: jax.Array
    ) -> StepResult:
        squared_gradients = _update_average(squared_gradients, gradient**2, rho)
        update = gradient * jnp.sqrt((squared_steps + epsilon) / (squared_gradients + epsilon))
        return rate * update, squared_gradients, _update_average(squared_steps, update**2, rho)

    return _make_rule(learning_rate, 2, compute_step)


def fsadagrad(
    learning_rate: Rate,
    momentum: Scalar,
    variance_momentum: Scalar,
    unit_gain: bool = True,
    smoothed_count: Scalar | None = None,
) -> optax.GradientTransformation:
    """Momentum over normalised gradients. `smoothed_count` averages the minibatch sizes; by default each is 1."""

    def compute_step(
        rate: Scalar, count: jax.Array, gradient: jax.Array, squared_gradients: jax.Array, velocity: jax.Array
    ) -> StepResult:
        mean_sample_count = (
            _compute_bias_correction(variance_momentum, count) if smoothed_count is None else smoothed_count
        )
        squared_gradients = _update_average(squared_gradients, gradient**2, variance_momentum)
        multiplier = jnp.where(
            squared_gradients > 0, jnp.minimum(jnp.sqrt(mean_sample_count) * jax.lax.rsqrt(squared_gradients), 10), 1
        )
        velocity = _update_average(velocity, gradient * multiplier, momentum, unit_gain)
        return rate * velocity, squared_gradients, velocity

    return _make_rule(learning_rate, 2, compute_step)


def adam(
    learning_rate: Rate,
    momentum: Scalar = 0.9,
    variance_momentum: Scalar = 0.999,
    unit_gain: bool = True,
    epsilon: float = 1e-8,
    adamax: bool = False,
    correct_bias: bool = True,
) -> optax.GradientTransformation:
    """Adam or Adamax. Unlike in `optax.adam`, `epsilon` is added to the second moment before its bias correction."""

    def compute_step(
        rate: Scalar, count: jax.Array, gradient: jax.Array, second_moment: jax.Array, velocity: jax.Array
    ) -> StepResult:
        if adamax:
            second_moment = scale = jnp.maximum(variance_momentum * second_moment, jnp.abs(gradient))
        else:
            second_moment = _update_average(second_moment, gradient**2, variance_momentum)
            scale = jnp.sqrt(second_moment)
        if correct_bias:
            rate = (
                rate
                * (1 if adamax else jnp.sqrt(_compute_bias_correction(variance_momentum, count)))
                / _compute_bias_correction(momentum, count)
            )
        velocity = _update_average(velocity, gradient, momentum, unit_gain)
        return rate * velocity / (scale + epsilon), second_moment, velocity

    return _make_rule(learning_rate, 2, compute_step)


def rmsprop(
    learning_rate: Rate, gamma: Scalar, inc: float, dec: float, max: float, min: float, need_ave_multiplier: bool = True
) -> optax.GradientTransformation:
    """RMSProp with a step size for each element, which grows while the gradient keeps its sign and else shrinks."""

    def compute_step(
        rate: Scalar,
        count: jax.Array,
        gradient: jax.Array,
        squared_gradients: jax.Array,
        last_sign: jax.Array,
        step_size: jax.Array,
    ) -> StepResult:
        squared_gradients = jnp.where(count == 0, gradient**2, _update_average(squared_gradients, gradient**2, gamma))
        step_size, sign = jnp.where(count == 0, 0.02, step_size), jnp.sign(gradient)
        # With an infinite `max`, the step size must still be small enough for the mean multiplier to be finite.
        max_step_size = jnp.where(jnp.isinf(max), jnp.finfo(step_size.dtype).max ** 0.5, max)
        step_size = jnp.where(
            sign * last_sign > 0, jnp.minimum(step_size * inc, max_step_size), jnp.maximum(step_size * dec, min)
        )
        multiplier = step_size * jax.lax.rsqrt(squared_gradients + 1e-6)
        if need_ave_multiplier:
            rate = rate / multiplier.mean()
        return rate * multiplier * gradient, squared_gradients, sign, step_size

    return _make_rule(learning_rate, 3, compute_step)
