"""Ops that turn scores into probabilities or winners."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.axis import ALL_STATIC_AXES, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import KEEP, Op, Rule, find_op, row_op
from cntk_layers.graph.type_aliases import AxisLike, OperandLike
from cntk_layers.graph.types import Shape, Type
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.arithmetic import minus
from cntk_layers.ops.composing import block
from cntk_layers.ops.flow import stop_gradient
from cntk_layers.ops.reductions import reduce_log_sum_exp, reduce_max
from cntk_layers.ops.rules import get_static_index, keep_shape, normalize_axis, replace_axis_sizes


def get_class_axis(axis: Any) -> int | None:
    """The static axis that holds the classes, or None for all static axes jointly."""
    if axis is None or axis == ALL_STATIC_AXES:
        return None
    if isinstance(axis, Axis) and not axis.is_static_axis:
        raise RuntimeError(f"classes lie along a static axis, got {axis}; for steps, use sequence.softmax")
    return get_static_index(axis)


def _infer_softmax_shape(x: Shape, *, axis: int | None) -> Shape:
    if axis is not None:
        normalize_axis(axis, x)
    return x


def _get_padding_rule(free_axis: int, x: Shape, *, axis: int | None = None) -> Any:
    return -math.inf if axis is None or normalize_axis(axis, x) == free_axis else KEEP


def _make_static_specialization(name: str) -> Rule:
    """CNTK takes a tensor without dynamic axes for a batch of vectors."""

    def specialize(x: Type, **attributes: Any) -> tuple[Op, dict[str, Any]]:
        holds_vectors = not x.axes and len(x.shape or ()) > 1 and attributes.get("axis") is None
        return find_op(name), {"axis": -1} if holds_vectors else attributes

    return specialize


@row_op(
    "Softmax", shape=_infer_softmax_shape, padded=_get_padding_rule, specialize=_make_static_specialization("Softmax")
)
def SOFTMAX(x: jax.Array, *, axis: int | None) -> jax.Array:
    return jax.nn.softmax(x, axis)


@row_op("Hardmax", shape=keep_shape, padded=_get_padding_rule, specialize=_make_static_specialization("Hardmax"))
def HARDMAX(x: jax.Array, *, axis: int | None = None) -> jax.Array:
    vectors = x.ravel() if axis is None else x
    return jax.nn.one_hot(jnp.argmax(vectors, -1), vectors.shape[-1], dtype=x.dtype).reshape(x.shape)


def softmax(x: OperandLike, axis: AxisLike | None = None, name: str = "") -> Function:
    """exp(x), scaled to sum to 1 along an axis; by default, over the whole sample.

    Args:
        x: The logits, of any shape.
        axis: The static axis to normalise. None is the whole sample or, if `x` has no dynamic axes, the last axis.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.softmax([[0, 0], [5, 5]], axis=1).eval()
        array([[0.5, 0.5],
               [0.5, 0.5]], dtype=float32)
    """
    return apply(SOFTMAX, x, name=name, axis=get_class_axis(axis))


def log_softmax(x: OperandLike, axis: AxisLike | None = None, name: str = "") -> Function:
    """The logarithm of the softmax along an axis; by default, and unlike `softmax`, the last.

    Args:
        x: The logits, of any shape.
        axis: The static axis to normalise. None is the last, and `Axis.all_static_axes()` the whole sample.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.log_softmax([0, 0]).eval().round(3)
        array([-0.693, -0.693], dtype=float32)
    """
    index = get_class_axis(-1 if axis is None else axis)

    def normalize(logits: Variable) -> Function:
        # The log of the sum would be rounded to the precision of the largest logit.
        shifted = minus(logits, stop_gradient(reduce_max(logits, index)))
        return minus(shifted, reduce_log_sum_exp(shifted, index))

    return block("LogSoftmax", normalize, x, name=name, axis=index)


def hardmax(x: OperandLike, name: str = "") -> Function:
    """1 at the first maximum of each sample, and 0 elsewhere. Without dynamic axes, each last axis is a sample.

    Args:
        x: The logits, of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.hardmax([1, 7, 7]).eval()
        array([0., 1., 0.], dtype=float32)
    """
    return apply(HARDMAX, x, name=name)


def _infer_top_k_shapes(x: Shape, *, num_items: int, axis: int) -> list[Shape]:
    if 0 <= x[normalize_axis(axis, x)] < num_items:
        raise ValueError(f"k is {num_items}, but axis {axis} of shape {x} has fewer elements")
    return [replace_axis_sizes(x, axis, num_items)] * 2


@row_op("TopK", shape=_infer_top_k_shapes, arity=lambda **_: 2)
def TOP_K(x: jax.Array, *, num_items: int, axis: int) -> list[jax.Array]:
    x = jnp.moveaxis(x, axis, -1)
    # `lax.top_k` would rank 0.0 above -0.0, instead of calling it a tie.
    _, indices = jax.lax.top_k(jnp.where(x == 0, 0, jax.lax.stop_gradient(x)), num_items)
    outputs = jnp.take_along_axis(x, indices, -1), indices
    return [jnp.moveaxis(part, -1, axis).astype(x.dtype) for part in outputs]


def top_k(x: OperandLike, k: int, axis: AxisLike = -1, name: str = "") -> Function:
    """Two outputs: the `k` largest elements along an axis, largest first, and their indices.

    Args:
        x: The values to rank, with at least one static axis.
        k: The number of elements to keep, from 1 to the size of `axis`.
        axis: The static axis to rank along.
        name: The name of the new node.

    Returns:
        Two outputs, the values and their floating-point indices. Both have the shape and dynamic axes of `x`, but size
        `k` along `axis`.

    Example:
        >>> values, indices = C.top_k([3, 9, 5], 2)()
        >>> values, indices
        (array([9., 5.], dtype=float32), array([1., 2.], dtype=float32))
    """
    if k < 1:
        raise ValueError(f"top_k needs a k of at least 1, got {k}")
    return apply(TOP_K, x, name=name, num_items=int(k), axis=get_static_index(axis))
