"""Elementwise functions with ONNX's integer rules and IEEE 754's special values.

Variables hold only floats, so each operand is converted to its ONNX element type on entry, and the result back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from cntk_layers.graph.op import Check
from cntk_layers.graph.types import Type
from cntk_layers.ops.rules import elementwise

ELEMENT_TYPE_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()
#: float64 represents every integer below this magnitude.
EXACT_INTEGER_LIMIT = 2**53


def get_storage_dtype(element_type: DTypeLike) -> type[np.floating]:
    """The dtype of a variable that holds values of an ONNX element type."""
    dtype = jnp.dtype(element_type)
    return np.float64 if dtype.itemsize >= (4 if dtype.kind in "iu" else 8) else np.float32


def _is_integer(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def _divide(left: jax.Array, right: jax.Array) -> jax.Array:
    # XLA would multiply by the rounded reciprocal of a constant, so that 41 / 41 is less than 1.
    return jax.lax.div(*jnp.broadcast_arrays(left, jax.lax.optimization_barrier(right)))


def _raise_to_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    if not (_is_integer(base) and _is_integer(exponent)):
        dtype = get_storage_dtype(base.dtype)
        return jnp.power(base.astype(dtype), exponent.astype(dtype))
    # With a negative exponent, the truncated quotient is 0 unless the base is 1 or -1. Only these, and 0, do not
    # overflow with an exponent above 63, which is the largest that `jnp.power` supports.
    is_unit = jnp.abs(base) == 1
    power = jnp.power(base, jnp.where(is_unit, exponent % 2, jnp.clip(exponent, 0, 63)).astype(base.dtype))
    return jnp.where((exponent < 0) & ~is_unit, 0, power)


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "Abs": jnp.abs,
    "Acosh": jnp.arccosh,
    "Add": jnp.add,
    "BitwiseAnd": jnp.bitwise_and,
    "BitwiseNot": jnp.bitwise_not,
    "BitwiseOr": jnp.bitwise_or,
    "BitwiseXor": jnp.bitwise_xor,
    "Cast": lambda x: x,
    "Div": _divide,
    "Equal": jnp.equal,
    "Erf": jax.lax.erf,
    "Expm1": jnp.expm1,
    "Fmod": jnp.fmod,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "IsNaN": jnp.isnan,
    "LeftShift": jnp.left_shift,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Max": jnp.maximum,
    "Min": jnp.minimum,
    "Mod": jnp.mod,
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Pow": _raise_to_power,
    "Reciprocal": jnp.reciprocal,
    "RightShift": jnp.right_shift,
    "Round": jnp.round,
    "Sign": jnp.sign,
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Where": jnp.where,
}


def _convert(x: jax.Array, element_type: str) -> jax.Array:
    """Floats of 16 bits are computed in float32."""
    is_float = jnp.issubdtype(element_type, jnp.floating)
    return x.astype(jax.dtypes.canonicalize_dtype(get_storage_dtype(element_type) if is_float else element_type))


def _compute(*operands: jax.Array, function: str, operand_types: tuple[str, ...], result_type: str) -> jax.Array:
    result = FUNCTIONS[function](*map(_convert, operands, operand_types))
    if function == "Cast" and result_type in ("float16", "bfloat16"):
        # XLA would remove a conversion that is undone at once.
        result = jax.lax.optimization_barrier(result.astype(result_type))
    return _convert(result, result_type).astype(get_storage_dtype(result_type))


def _get_result_dtype(*_: Type, result_type: str, **__: Any) -> type[np.floating]:
    return get_storage_dtype(result_type)


ELEMENTWISE = elementwise("OnnxElementwise", _compute, dtype=_get_result_dtype)

_EXACTNESS_CHECK = Check(
    "an integer has a magnitude of 2**53 or more, which float64 does not hold exactly",
    0,
    lambda x: abs(x) >= float(EXACT_INTEGER_LIMIT),
)
#: Passes on integers that were fed or computed.
REQUIRE_EXACT = elementwise("OnnxRequireExact", lambda x: x, check=_EXACTNESS_CHECK)
