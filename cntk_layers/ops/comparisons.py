"""Comparisons, logic, and the ops that choose by comparing. True is 1 and false is 0."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Op, Rule
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.ops.arithmetic import element_select, element_times, minus, plus
from cntk_layers.ops.composing import associative_multi_arg, block
from cntk_layers.ops.rules import elementwise


def _define_comparison(name: str, compare: Rule) -> Op:
    return elementwise(name, lambda left, right: compare(left, right).astype(left.dtype))


def _clip(x: jax.Array, *bounds: jax.Array) -> jax.Array:
    low, high = jax.lax.stop_gradient(bounds)
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


EQUAL = _define_comparison("Equal", jnp.equal)
NOT_EQUAL = _define_comparison("NotEqual", jnp.not_equal)
LESS = _define_comparison("Less", jnp.less)
LESS_EQUAL = _define_comparison("LessEqual", jnp.less_equal)
GREATER = _define_comparison("Greater", jnp.greater)
GREATER_EQUAL = _define_comparison("GreaterEqual", jnp.greater_equal)
CLIP = elementwise("Clip", _clip)


def equal(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """1 where `left` equals `right`, else 0.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.equal([1, 2, 3], 2).eval()
        array([0., 1., 0.], dtype=float32)
    """
    return apply(EQUAL, left, right, name=name)


def not_equal(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """1 where `left` differs from `right`, else 0.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.not_equal([1, 2, 3], 2).eval()
        array([1., 0., 1.], dtype=float32)
    """
    return apply(NOT_EQUAL, left, right, name=name)


def less(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """1 where `left` is below `right`, else 0.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.less([1, 2, 3], 2).eval()
        array([1., 0., 0.], dtype=float32)
    """
    return apply(LESS, left, right, name=name)


def less_equal(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """1 where `left` is at most `right`, else 0.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.less_equal([1, 2, 3], 2).eval()
        array([1., 1., 0.], dtype=float32)
    """
    return apply(LESS_EQUAL, left, right, name=name)


def greater(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """1 where `left` is above `right`, else 0.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.greater([1, 2, 3], 2).eval()
        array([0., 0., 1.], dtype=float32)
    """
    return apply(GREATER, left, right, name=name)


def greater_equal(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """1 where `left` is at least `right`, else 0.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.greater_equal([1, 2, 3], 2).eval()
        array([0., 1., 1.], dtype=float32)
    """
    return apply(GREATER_EQUAL, left, right, name=name)


def element_not(x: OperandLike, name: str = "") -> Function:
    """0 where `x` is positive, else 1.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the shape and dynamic axes of `x`.

    Example:
        >>> C.element_not([2, 0]).eval()
        array([0., 1.], dtype=float32)
    """
    return block("Not", lambda a: minus(1, greater(a, 0)), x, name=name)


def element_and(x: OperandLike, y: OperandLike, name: str = "") -> Function:
    """1 where both operands are positive, else 0.

    Args:
        x: A tensor of any shape.
        y: A tensor that broadcasts against `x`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_and([1, 1, 0], [1, 0, 0]).eval()
        array([1., 0., 0.], dtype=float32)
    """
    return block("And", lambda a, b: element_times(greater(a, 0), greater(b, 0)), x, y, name=name)


def element_or(x: OperandLike, y: OperandLike, name: str = "") -> Function:
    """1 where either operand is positive, else 0.

    Args:
        x: A tensor of any shape.
        y: A tensor that broadcasts against `x`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_or([1, 1, 0], [1, 0, 0]).eval()
        array([1., 1., 0.], dtype=float32)
    """
    return block("Or", lambda a, b: greater(plus(greater(a, 0), greater(b, 0)), 0), x, y, name=name)


def element_xor(x: OperandLike, y: OperandLike, name: str = "") -> Function:
    """1 where just one operand is positive, else 0.

    Args:
        x: A tensor of any shape.
        y: A tensor that broadcasts against `x`.
        name: The name of the new node.

    Returns:
        Zeros and ones, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_xor([1, 1, 0], [1, 0, 0]).eval()
        array([0., 1., 0.], dtype=float32)
    """
    return block("Xor", lambda a, b: not_equal(greater(a, 0), greater(b, 0)), x, y, name=name)


@associative_multi_arg
def element_max(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """The largest of two or more operands, element by element. In a tie, the later one gets the gradient.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`. More operands may follow it.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_max([1, 5], 3).eval()
        array([3., 5.], dtype=float32)
    """
    return block("ElementMax", lambda a, b: element_select(greater(a, b), a, b), left, right, name=name)


@associative_multi_arg
def element_min(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """The smallest of two or more operands, element by element. In a tie, the later one gets the gradient.

    Args:
        left: A tensor of any shape.
        right: A tensor that broadcasts against `left`. More operands may follow it.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.element_min([1, 5], 3).eval()
        array([1., 3.], dtype=float32)
    """
    return block("ElementMin", lambda a, b: element_select(less(a, b), a, b), left, right, name=name)


def clip(x: OperandLike, min_value: OperandLike, max_value: OperandLike, name: str = "") -> Function:
    """`x`, limited to the bounds. The bounds get no gradient.

    Args:
        x: A tensor of any shape.
        min_value: The inclusive lower bound; broadcast against `x`.
        max_value: The inclusive upper bound; broadcast against `x`.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.clip([1, 3, 5], 2, 4).eval()
        array([2., 3., 4.], dtype=float32)
    """
    return apply(CLIP, x, min_value, max_value, name=name)
