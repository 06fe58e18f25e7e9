"""JAX's elementwise primitives in terms of those that Mosaic GPU lowers. Booleans are represented as 0.0 and 1.0."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# float32 has this many more mantissa bits than TF32.
_DROPPED_BIT_COUNT = 13


def round_to_tf32(x: jax.Array) -> jax.Array:
    """Round to nearest. Tensor cores would truncate, which biases every product towards zero."""
    bits = lax.bitcast_convert_type(x, np.int32) + (1 << _DROPPED_BIT_COUNT - 1)
    return lax.select(x != x, x, lax.bitcast_convert_type(bits & -(1 << _DROPPED_BIT_COUNT), np.float32))


def _compute_floor(x: jax.Array) -> jax.Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.select(nearest > x, nearest - 1.0, nearest)


def _compute_expm1(x: jax.Array) -> jax.Array:
    half_tanh = lax.tanh(x * 0.5)
    return lax.select(abs(x) < 0.5, 2.0 * half_tanh / (1.0 - half_tanh), lax.exp(x) - 1.0)


def _compute_log1p(x: jax.Array) -> jax.Array:
    rounded_sum = x + 1.0
    # The quotient cancels the rounding error of the sum.
    corrected = lax.log(rounded_sum) * (x / (rounded_sum - 1.0))
    return lax.select((rounded_sum == 1.0) | (rounded_sum == math.inf), x, corrected)


def _compute_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    magnitude = jnp.where(abs(base) == 1.0, 1.0, lax.exp(exponent * lax.log(abs(base))))
    signed = lax.select(_compute_floor(exponent * 0.5) * 2.0 == exponent, magnitude, -magnitude)
    of_negative_base = jnp.where(
        _compute_floor(exponent) == exponent, signed, jnp.where(base == -math.inf, magnitude, math.nan)
    )
    return jnp.where(exponent == 0.0, 1.0, lax.select(base < 0.0, of_negative_base, magnitude))


def _define_predicate_rule(predicate: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *operands: jnp.where(predicate(*operands), np.float32(1), np.float32(0))


#: Maps the name of a primitive to a function of float32 arrays of one shape.
ELEMENTWISE_RULES: dict[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(lax, name)
        for name in "add sub mul div neg abs max min sqrt rsqrt exp log tanh logistic erf sin cos".split()
    },
    **{name: _define_predicate_rule(getattr(lax, name)) for name in "eq ne lt gt le ge".split()},
    "add_any": lax.add,
    "or": lax.max,
    "and": lax.min,
    "not": _define_predicate_rule(lambda x: x == 0.0),
    "is_finite": _define_predicate_rule(lambda x: abs(x) < math.inf),
    "select_n": lambda condition, on_false, on_true: lax.select(condition > 0.0, on_true, on_false),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1.0 - x) * (x + 1.0),
    "sign": lambda x: jnp.where(x > 0.0, 1.0, jnp.where(x < 0.0, -1.0, x)),
    "floor": _compute_floor,
    "ceil": lambda x: -_compute_floor(-x),
    "expm1": _compute_expm1,
    "log1p": _compute_log1p,
    "pow": _compute_power,
    "round_to_tf32": round_to_tf32,
}
