"""Arithmetic on elements, with NumPy's broadcasting."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.variable import as_variable
from cntk_layers.ops import sparsity
from cntk_layers.ops.composing import as_variables_defaulting_to_float32, associative_multi_arg, block
from cntk_layers.ops.flow import alias
from cntk_layers.ops.rules import elementwise


def _reciprocal(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


@jax.custom_jvp
def _pow(base: jax.Array, exponent: jax.Array) -> jax.Array:
    return jnp.where((base == 0) & (exponent < 0), 0, base**exponent)


_pow.defjvps(
    lambda tangent, _, base, exponent: tangent * (exponent * _pow(base, exponent - 1)),
    lambda tangent, power, base, _: tangent * jnp.where(base > 0, power * jnp.log(base), 0),
)

PLUS = elementwise("Plus", jnp.add)
MINUS = elementwise("Minus", jnp.subtract)
ELEMENT_TIMES = elementwise("ElementTimes", sparsity.multiply, takes_sparse=(0, 1))
RECIPROCAL = elementwise("Reciprocal", _reciprocal)
POW = elementwise("Pow", _pow)
LOG_PLUS = elementwise("LogPlus", jnp.logaddexp)
SELECT = elementwise("Select", sparsity.select, takes_sparse=(1, 2))


@associative_multi_arg
def plus(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """The sum of two or more operands, element by element.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`. More operands may follow it.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.plus([1, 2], 10).eval()
        array([11., 12.], dtype=float32)
    """
    return apply(PLUS, left, right, name=name)


def minus(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """The difference, element by element.

    Args:
        left: The minuend, of any shape.
        right: The subtrahend; broadcast against `left`.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.minus([1, 2], 10).eval()
        array([-9., -8.], dtype=float32)
    """
    return apply(MINUS, left, right, name=name)


@associative_multi_arg
def element_times(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """The product of two or more operands, element by element.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`. More operands may follow it.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_times([1, 2], 10).eval()
        array([10., 20.], dtype=float32)
    """
    return apply(ELEMENT_TIMES, left, right, name=name)


def reciprocal(x: OperandLike, name: str = "") -> Function:
    """1 / x, except that 0 gives 0.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.reciprocal([4, 0]).eval()
        array([0.25, 0.  ], dtype=float32)
    """
    return apply(RECIPROCAL, x, name=name)


def element_divide(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """The quotient, element by element. Division by 0 gives 0.

    Args:
        left: The dividend, of any shape.
        right: The divisor; broadcast against `left`.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_divide(1, [4, 0]).eval()
        array([0.25, 0.  ], dtype=float32)
    """
    if isinstance(right, numbers.Real):
        # Inverted here, a number stays one that takes the precision of whatever `left` is bound to.
        factor = 1 / float(right) if right else 0
        return block("ElementDivide", lambda a: element_times(a, factor), as_variable(left), name=name)
    return block("ElementDivide", lambda a, b: element_times(a, reciprocal(b)), left, right, name=name)


def pow(base: OperandLike, exponent: OperandLike, name: str = "") -> Function:
    """The power, element by element. A negative base needs a whole exponent, and 0 to a negative power is 0.

    Args:
        base: A tensor of any shape.
        exponent: Broadcast against `base`. It gets a gradient only where `base` is positive.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.pow([2, -2], 3).eval()
        array([ 8., -8.], dtype=float32)
    """
    return apply(POW, base, exponent, name=name)


@associative_multi_arg
def log_add_exp(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """log(exp(left) + exp(right) + ...) of two or more operands, without overflow.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`. More operands may follow it.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.log_add_exp([0, 100], 0).eval().round(1)
        array([  0.7, 100. ], dtype=float32)
    """
    return apply(LOG_PLUS, left, right, name=name)


def element_select(
    flag: OperandLike, value_if_true: OperandLike, value_if_false: OperandLike, name: str = ""
) -> Function:
    """One of two values, element by element: the first where `flag` is not zero.

    Args:
        flag: The condition. It gets no gradient.
        value_if_true: The result where `flag` is not 0.
        value_if_false: The result where `flag` is 0.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_select([1, 0], 5, [7, 8]).eval()
        array([5., 8.], dtype=float32)
    """
    return apply(SELECT, *as_variables_defaulting_to_float32(flag, value_if_true, value_if_false), name=name)


def _build_sum(op_name: str, operands: Sequence[Any], averaged: bool, name: str = "") -> Function:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = operands[0]
    if not operands:
        raise RuntimeError(f"{op_name.lower()} needs at least one operand")

    def build_formula(*terms: Any) -> Function:
        total = functools.reduce(plus, terms) if len(terms) > 1 else alias(terms[0])
        return element_times(total, 1 / len(terms)) if averaged else total

    return block(op_name, build_formula, *operands, name=name)


def sum(*operands: OperandLike | Sequence[OperandLike], **kw_name: str) -> Function:
    """The sum of the operands, element by element. For the sum of one operand's elements, see `reduce_sum`.

    Args:
        *operands: One or more tensors that broadcast against each other, or one list of them.
        **kw_name: Only `name`, the name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.sum([1, 2], [3, 4], 10).eval()
        array([14., 16.], dtype=float32)
    """
    return _build_sum("Sum", operands, False, **kw_name)


def mean(*operands: OperandLike | Sequence[OperandLike], **kw_name: str) -> Function:
    """The mean of the operands, element by element. For the mean of one operand's elements, see `reduce_mean`.

    Args:
        *operands: One or more tensors that broadcast against each other, or one list of them.
        **kw_name: Only `name`, the name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.mean([1, 2], [3, 4]).eval()
        array([2., 3.], dtype=float32)
    """
    return _build_sum("Mean", operands, True, **kw_name)


def per_dim_mean_variance_normalize(
    operand: OperandLike, mean: OperandLike, inv_stddev: OperandLike, name: str = ""
) -> Function:
    """(operand - mean) * inv_stddev, for statistics that were computed beforehand.

    Args:
        operand: The features, of any shape.
        mean: The mean of each element; broadcast against `operand`.
        inv_stddev: 1 / the standard deviation of each element. `io.mean_and_inverse_std` computes both statistics.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.per_dim_mean_variance_normalize([3, 8], [1, 2], [1, 0.5]).eval()
        array([2., 3.], dtype=float32)
    """

    def build_formula(x: Any, center: Any, scale: Any) -> Function:
        return element_times(minus(x, center), scale)

    return block("PerDimMeanVarianceNormalize", build_formula, operand, mean, inv_stddev, name=name)
