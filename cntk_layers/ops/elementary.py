"""Elementary functions of one operand, with CNTK's values where mathematics has none."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.variable import as_variable
from cntk_layers.ops.arithmetic import element_times, plus
from cntk_layers.ops.rules import elementwise

_SMALLEST_LOG_ARGUMENT = 1e-37
LOG_OF_ZERO = -85.1


def _has_no_log(x: jax.Array) -> jax.Array:
    return x < max(_SMALLEST_LOG_ARGUMENT, float(jnp.finfo(x.dtype).smallest_subnormal))


@jax.custom_jvp
def _log(x: jax.Array) -> jax.Array:
    return jnp.where(_has_no_log(x), LOG_OF_ZERO, jnp.log(x))


def _compute_log_tangent(tangent: jax.Array, _: jax.Array, x: jax.Array) -> jax.Array:
    steepest = min(math.exp(-LOG_OF_ZERO), float(jnp.finfo(x.dtype).max))
    return tangent * jnp.where(_has_no_log(x), steepest, 1 / x)


@jax.custom_jvp
def _sqrt(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.where(x > 0, x, 0))


@jax.custom_jvp
def compute_erf(x: jax.Array) -> jax.Array:
    return jax.lax.erf(x)


# JAX's own rule reinterprets floats as integers, which the CPU loop kernel cannot do.
compute_erf.defjvps(lambda tangent, _, x: tangent * (2 / math.sqrt(math.pi) * jnp.exp(-x * x)))
_log.defjvps(_compute_log_tangent)
_sqrt.defjvps(lambda tangent, root, _: tangent * (0.5 / root))

NEGATE = elementwise("Negate", jnp.negative)
# Unlike `jnp.abs`, this has gradient 0 at 0.
ABS = elementwise("Abs", lambda x: x * jnp.sign(x))
FLOOR = elementwise("Floor", jnp.floor)
EXP = elementwise("Exp", jnp.exp)
LOG = elementwise("Log", _log)
SQRT = elementwise("Sqrt", _sqrt)
SIN = elementwise("Sin", jax.lax.sin)
COS = elementwise("Cos", jax.lax.cos)
TAN = elementwise("Tan", jax.lax.tan)
ASIN = elementwise("Asin", jax.lax.asin)
ACOS = elementwise("Acos", jax.lax.acos)
ATAN = elementwise("Atan", jax.lax.atan)
SINH = elementwise("Sinh", jax.lax.sinh)
COSH = elementwise("Cosh", jax.lax.cosh)
ASINH = elementwise("Asinh", jax.lax.asinh)
ATANH = elementwise("Atanh", jax.lax.atanh)
ERF = elementwise("Erf", compute_erf)


def negate(x: OperandLike, name: str = "") -> Function:
    """Each element with its sign changed.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.negate([1, -2]).eval()
        array([-1., 2.], dtype=float32)
    """
    return apply(NEGATE, x, name=name)


def abs(x: OperandLike, name: str = "") -> Function:
    """The absolute value.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.abs([1, -2]).eval()
        array([1., 2.], dtype=float32)
    """
    return apply(ABS, x, name=name)


def floor(arg: OperandLike, name: str = "") -> Function:
    """The nearest whole number that is not larger.

    Args:
        arg: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A floating-point tensor with the shape and dynamic axes of `arg`. Its gradient is 0.

    Example:
        >>> C.floor([1.5, -1.5]).eval()
        array([ 1., -2.], dtype=float32)
    """
    return apply(FLOOR, as_variable(arg), name=name)


def ceil(arg: OperandLike, name: str = "") -> Function:
    """The nearest whole number that is not smaller.

    Args:
        arg: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A floating-point tensor with the shape and dynamic axes of `arg`. Its gradient is 0.

    Example:
        >>> C.ceil([1.5, -1.5]).eval()
        array([ 2., -1.], dtype=float32)
    """
    return negate(floor(negate(as_variable(arg))), name)


def round(arg: OperandLike, name: str = "") -> Function:
    """The nearest whole number. Unlike in NumPy, halves always go up.

    Args:
        arg: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A floating-point tensor with the shape and dynamic axes of `arg`. Its gradient is 0.

    Example:
        >>> C.round([2.5, -1.5]).eval()
        array([ 3., -1.], dtype=float32)
    """
    return floor(plus(arg, 0.5), name)


def square(x: OperandLike, name: str = "") -> Function:
    """Each element times itself.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.square([3, -2]).eval()
        array([9., 4.], dtype=float32)
    """
    return element_times(x, x, name=name)


def sqrt(x: OperandLike, name: str = "") -> Function:
    """The square root; 0 for negative numbers.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.sqrt([9, -1]).eval()
        array([3., 0.], dtype=float32)
    """
    return apply(SQRT, x, name=name)


def exp(x: OperandLike, name: str = "") -> Function:
    """The exponential function.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.exp([0, 1]).eval().round(3)
        array([1.   , 2.718], dtype=float32)
    """
    return apply(EXP, x, name=name)


def log(x: OperandLike, name: str = "") -> Function:
    """The natural logarithm; -85.1 for numbers below 1e-37, zero and negative ones included.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.log([1, 0]).eval()
        array([  0. , -85.1], dtype=float32)
    """
    return apply(LOG, x, name=name)


def sin(x: OperandLike, name: str = "") -> Function:
    """The sine of an angle in radians.

    Args:
        x: Angles in radians, of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.sin([0, 1]).eval().round(3)
        array([0.   , 0.841], dtype=float32)
    """
    return apply(SIN, x, name=name)


def cos(x: OperandLike, name: str = "") -> Function:
    """The cosine of an angle in radians.

    Args:
        x: Angles in radians, of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.cos([0, 1]).eval().round(3)
        array([1.  , 0.54], dtype=float32)
    """
    return apply(COS, x, name=name)


def tan(x: OperandLike, name: str = "") -> Function:
    """The tangent of an angle in radians.

    Args:
        x: Angles in radians, of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.tan([0, 1]).eval().round(3)
        array([0.   , 1.557], dtype=float32)
    """
    return apply(TAN, x, name=name)


def asin(x: OperandLike, name: str = "") -> Function:
    """The inverse sine, in radians.

    Args:
        x: Values from -1 to 1, of any shape. Others give NaN.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.asin([0, 1]).eval().round(3)
        array([0.   , 1.571], dtype=float32)
    """
    return apply(ASIN, x, name=name)


def acos(x: OperandLike, name: str = "") -> Function:
    """The inverse cosine, in radians.

    Args:
        x: Values from -1 to 1, of any shape. Others give NaN.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.acos([0, 1]).eval().round(3)
        array([1.571, 0.   ], dtype=float32)
    """
    return apply(ACOS, x, name=name)


def atan(x: OperandLike, name: str = "") -> Function:
    """The inverse tangent, in radians.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.atan([0, 1]).eval().round(3)
        array([0.   , 0.785], dtype=float32)
    """
    return apply(ATAN, x, name=name)


def sinh(x: OperandLike, name: str = "") -> Function:
    """The hyperbolic sine.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.sinh([0, 1]).eval().round(3)
        array([0.   , 1.175], dtype=float32)
    """
    return apply(SINH, x, name=name)


def cosh(x: OperandLike, name: str = "") -> Function:
    """The hyperbolic cosine.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.cosh([0, 1]).eval().round(3)
        array([1.   , 1.543], dtype=float32)
    """
    return apply(COSH, x, name=name)


def asinh(x: OperandLike, name: str = "") -> Function:
    """The inverse hyperbolic sine.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.asinh([0, 1]).eval().round(3)
        array([0.   , 0.881], dtype=float32)
    """
    return apply(ASINH, x, name=name)


def atanh(x: OperandLike, name: str = "") -> Function:
    """The inverse hyperbolic tangent.

    Args:
        x: Values strictly between -1 and 1, of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.atanh([0, 0.5]).eval().round(3)
        array([0.   , 0.549], dtype=float32)
    """
    return apply(ATANH, x, name=name)


def erf(x: OperandLike, name: str = "") -> Function:
    """The Gauss error function, which lies between -1 and 1.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.erf([0, 1]).eval().round(3)
        array([0.   , 0.843], dtype=float32)
    """
    return apply(ERF, x, name=name)
