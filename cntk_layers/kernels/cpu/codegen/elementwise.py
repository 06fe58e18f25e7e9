"""JAX's elementwise primitives on vectors of floats. Booleans are represented as 0.0 and 1.0."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cntk_layers.approximations import ERF_COEFFICIENTS, ERF_SATURATION

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Value

# Adding this to a float leaves the nearest integer in the low bits of its mantissa.
_ROUNDING_BIAS = 1.5 * 2**23
# The leading bits of ln 2: few enough that multiplying them by an exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**9) / 2**9
_TAYLOR_TERM_COUNT = 7
# The smallest integer whose exponential overflows float32.
_EXP_OVERFLOW = 89.0


def _emit_polynomial(builder: FunctionBuilder, x: Value, coefficients: Sequence[float]) -> Value:
    """`coefficients` start with that of the highest power."""
    return functools.reduce(lambda total, term: total.multiply_add(x, term), map(builder.make_constant, coefficients))


def _decompose_exp(builder: FunctionBuilder, x: Value) -> tuple[Value, Value]:
    """(half_scale, fraction), where exp(x) = 2 * half_scale * (1 + fraction).

    The full power of two would overflow before the result does.
    """
    biased_exponent = x.multiply_add(1 / math.log(2), _ROUNDING_BIAS)
    exponent = biased_exponent - _ROUNDING_BIAS
    for ln2_part in (_LN2_HIGH, math.log(2) - _LN2_HIGH):
        x = exponent.multiply_add(-ln2_part, x)
    fraction = _emit_polynomial(builder, x, [1 / math.factorial(n) for n in range(_TAYLOR_TERM_COUNT, 0, -1)]) * x
    return ((biased_exponent.bitcast_to_integers(32) + 126) << 23).bitcast_to_floats(), fraction


def emit_exp(builder: FunctionBuilder, x: Value) -> Value:
    half_scale, fraction = _decompose_exp(builder, builder.clip(x, -87.5, _EXP_OVERFLOW))
    return half_scale * fraction.multiply_add(2.0, 2.0)


def _emit_expm1(builder: FunctionBuilder, x: Value, max_input: float = _EXP_OVERFLOW) -> Value:
    half_scale, fraction = _decompose_exp(builder, builder.clip(x, -20.0, max_input))
    return half_scale.multiply_add(fraction, half_scale - 0.5) * 2.0


def _emit_tanh(builder: FunctionBuilder, x: Value) -> Value:
    numerator = _emit_expm1(builder, x + x, max_input=20.0)
    return numerator / (numerator + 2.0)


def _emit_erf(builder: FunctionBuilder, x: Value) -> Value:
    x = builder.clip(x, -ERF_SATURATION, ERF_SATURATION)
    return _emit_tanh(builder, x * _emit_polynomial(builder, x * x, ERF_COEFFICIENTS))


def _emit_log1p(builder: FunctionBuilder, x: Value) -> Value:
    rounded_sum = x + 1.0
    # The quotient cancels the rounding error of the sum.
    corrected = rounded_sum.call_intrinsic("log") * (x / (rounded_sum - 1.0))
    return builder.select(rounded_sum.equals(1.0) | rounded_sum.equals(math.inf), x, corrected)


def _emit_sign(builder: FunctionBuilder, x: Value) -> Value:
    return builder.select(x > 0.0, builder.make_constant(1), builder.select(x < 0.0, builder.make_constant(-1), x))


def _define_intrinsic_rule(name: str) -> Callable[..., Value]:
    return lambda builder, first, *others: first.call_intrinsic(name, *others)


def _define_predicate_rule(predicate: Callable[..., Value]) -> Callable[..., Value]:
    return lambda builder, *operands: builder.select(predicate(*operands), builder.make_constant(1), builder.zero)


#: Maps the name of a primitive to a function (builder, *operands) -> result.
ELEMENTWISE_RULES: dict[str, Callable[..., Value]] = {
    **{name: _define_intrinsic_rule(name) for name in ("sqrt", "log", "pow", "sin", "cos", "floor", "ceil")},
    "abs": _define_intrinsic_rule("fabs"),
    **dict.fromkeys(("max", "or"), _define_intrinsic_rule("maximum")),
    **dict.fromkeys(("min", "and"), _define_intrinsic_rule("minimum")),
    **dict.fromkeys(("add", "add_any"), lambda builder, x, y: x + y),
    "sub": lambda builder, x, y: x - y,
    "mul": lambda builder, x, y: x * y,
    "div": lambda builder, x, y: x / y,
    "neg": lambda builder, x: x * -1.0,
    "square": lambda builder, x: x * x,
    "one_minus_square": lambda builder, x: (1.0 - x) * (x + 1.0),
    "rsqrt": lambda builder, x: 1.0 / x.call_intrinsic("sqrt"),
    "sign": _emit_sign,
    "exp": emit_exp,
    "expm1": _emit_expm1,
    "log1p": _emit_log1p,
    "tanh": _emit_tanh,
    "erf": _emit_erf,
    "logistic": lambda builder, x: 1.0 / (emit_exp(builder, x * -1.0) + 1.0),
    "eq": _define_predicate_rule(lambda x, y: x.equals(y)),
    "ne": _define_predicate_rule(lambda x, y: ~x.equals(y)),
    "lt": _define_predicate_rule(lambda x, y: x < y),
    "gt": _define_predicate_rule(lambda x, y: x > y),
    "le": _define_predicate_rule(lambda x, y: x <= y),
    "ge": _define_predicate_rule(lambda x, y: x >= y),
    "not": _define_predicate_rule(lambda x: x.equals(0.0)),
    "is_finite": _define_predicate_rule(lambda x: x.call_intrinsic("fabs") < math.inf),
    "select_n": lambda builder, condition, on_false, on_true: builder.select(condition > 0.0, on_true, on_false),
}

#: The primitives that cost about 16 times as much as the others.
TRANSCENDENTALS = frozenset({"exp", "expm1", "log", "log1p", "tanh", "erf", "logistic", "pow", "sin", "cos"})
