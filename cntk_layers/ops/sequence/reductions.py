"""Ops that turn each sequence into one sample."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import exp
from cntk_layers.ops.flow import stop_gradient
from cntk_layers.ops.rules import first_is_sparse, infer_per_sequence_axes, keep_shape
from cntk_layers.ops.sequence.lengths import infer_reduced_axes, require_nonempty
from cntk_layers.ragged import Context, Rows, Sparse, take

_PICKS_A_STEP = {"shape": keep_shape, "axes": infer_per_sequence_axes, "sparse": first_is_sparse, "takes_sparse": (0,)}


@cross_op("Sequence::First", plan=require_nonempty, whole_sequence_operands=(0,), **_PICKS_A_STEP)
def FIRST(context: Context, x: Rows) -> Rows:
    return Rows(take(x.data, jnp.minimum(x.layout.starts, x.layout.capacity - 1)), context.layout)


@cross_op("Sequence::Last", plan=require_nonempty, **_PICKS_A_STEP)
def LAST(context: Context, x: Rows) -> Rows:
    return Rows(take(x.data, jnp.maximum(x.layout.starts + x.layout.lengths - 1, 0)), context.layout)


_REDUCES = {"shape": keep_shape, "axes": infer_reduced_axes, "whole_sequence_operands": (0,)}


@cross_op("Sequence::ReduceSum", takes_sparse=(0,), **_REDUCES)
def SEQUENCE_SUM(context: Context, x: Rows) -> Rows:
    segments, count = x.layout.segment_ids, context.layout.capacity
    if isinstance(x.data, Sparse):
        rows, *within = jnp.indices(x.data.indices.shape, sparse=True)[:-1]
        positions = (segments[rows], *within, x.data.indices)
        sums = jnp.zeros((count, *x.shape), x.data.dtype).at[positions].add(x.data.values, mode="drop")
    else:
        # A running sum of ones would stop at 2048 in float16.
        terms = jnp.asarray(x.data, jnp.promote_types(x.data.dtype, jnp.float32))
        sums = jax.ops.segment_sum(terms, segments, count, True).astype(x.data.dtype)
    return Rows(context.layout.refill_padding(sums), context.layout)


@cross_op("Sequence::ReduceMax", **_REDUCES)
def SEQUENCE_MAX(context: Context, x: Rows) -> Rows:
    segments, count = x.layout.segment_ids, context.layout.capacity

    @jax.custom_jvp
    def compute_maximum(data: jax.Array, segments: jax.Array) -> jax.Array:
        return jax.ops.segment_max(data, segments, count, True)

    @compute_maximum.defjvp
    def compute_maximum_jvp(primals: Any, tangents: Any) -> Any:
        data, segments = primals
        largest = compute_maximum(data, segments)
        is_largest = data == largest.at[segments].get(mode="clip")
        return largest, jax.ops.segment_sum(jnp.where(is_largest, tangents[0], 0), segments, count, True)

    return Rows(context.layout.refill_padding(compute_maximum(jnp.asarray(x.data), segments)), context.layout)


def first(seq: OperandLike, name: str = "") -> Function:
    """The first step of each sequence.

    Args:
        seq: A sequence of at least one step, of any shape; dense or sparse. If it is nested, an empty inner
            sequence gives zeros, or the initial state of a recurrence.
        name: The name of the new node.

    Returns:
        A tensor with the shape of one step, without the (innermost) sequence axis.

    Example:
        >>> C.sequence.first(C.sequence.input_variable(())).eval([[1, 2, 3], [4]])
        array([1., 4.], dtype=float32)
    """
    return apply(FIRST, seq, name=name)


def last(seq: OperandLike, name: str = "") -> Function:
    """The final step of each sequence.

    Args:
        seq: A sequence of at least one step, of any shape; dense or sparse. If it is nested, an empty inner
            sequence gives zeros, or the initial state of a recurrence.
        name: The name of the new node.

    Returns:
        A tensor with the shape of one step, without the (innermost) sequence axis.

    Example:
        >>> C.sequence.last(C.sequence.input_variable(())).eval([[1, 2, 3], [4]])
        array([3., 4.], dtype=float32)
    """
    return apply(LAST, seq, name=name)


def reduce_sum(seq: OperandLike, name: str = "") -> Function:
    """The sum of each sequence's steps.

    Args:
        seq: A sequence with steps of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape of one step, without the (innermost) sequence axis.

    Example:
        >>> C.sequence.reduce_sum(C.sequence.input_variable(())).eval([[1, 2, 3], [4]])
        array([6., 4.], dtype=float32)
    """
    return apply(SEQUENCE_SUM, seq, name=name)


def reduce_max(seq: OperandLike, name: str = "") -> Function:
    """The largest value of each element over a sequence's steps.

    Args:
        seq: A sequence with steps of any shape. If it is nested, an empty inner sequence gives zeros.
        name: The name of the new node.

    Returns:
        A tensor with the shape of one step, without the (innermost) sequence axis.

    Example:
        >>> C.sequence.reduce_max(C.sequence.input_variable(())).eval([[1, 3, 2], [4]])
        array([3., 4.], dtype=float32)
    """
    return apply(SEQUENCE_MAX, seq, name=name)


def softmax(seq: OperandLike, name: str = "") -> Function:
    """The softmax of each element over a sequence's steps.

    Args:
        seq: The logits: a sequence with steps of any shape.
        name: The name of the new node.

    Returns:
        A sequence with the shape and dynamic axes of `seq`. Each element sums to 1 over the steps.

    Example:
        >>> C.sequence.softmax(C.sequence.input_variable(())).eval([[5, 5], [4]])
        [array([0.5, 0.5], dtype=float32), array([1.], dtype=float32)]
    """

    def normalize(x: Any) -> Function:
        weights = exp(x - stop_gradient(reduce_max(x)))
        return weights / reduce_sum(weights)

    return block("Sequence::Softmax", normalize, seq, name=name)
