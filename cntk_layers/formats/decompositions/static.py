"""Ops on static axes."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.formats.fields import ANY_AXIS, GIVEN_AXIS
from cntk_layers.formats.patterns import (
    Argument,
    Block,
    Output,
    PatternNode,
    Wildcard,
    X,
    Y,
    make_node,
    make_primitive_pattern,
    register_decomposition,
    register_fold,
)
from cntk_layers.graph.axis import ALL_AXES, ALL_STATIC_AXES, BATCH_AXIS, NEW_LEADING_AXIS, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.inference import infer_node
from cntk_layers.graph.node import Node, OpenOp
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.lookup import GATHER
from cntk_layers.ops.reductions import REDUCE, REDUCE_ROWS, reduce_elements
from cntk_layers.ops.scores import SOFTMAX, TOP_K
from cntk_layers.ops.slicing import SPLICE

register_fold(make_primitive_pattern("Sigmoid", X))(ops.sigmoid)
register_fold(make_primitive_pattern("Pass", X))(ops.alias)
register_fold(make_primitive_pattern("Softmax", X))(ops.softmax)
register_fold(make_primitive_pattern("LogSoftmax", X))(lambda x: ops.log_softmax(x, ALL_STATIC_AXES))
register_fold(make_primitive_pattern("SumAll", X))(lambda x: ops.reduce_sum(x, ALL_AXES))
register_fold(make_primitive_pattern("Gather", X, Y))(ops.gather)
register_fold(make_primitive_pattern("Times", X, Y))(ops.times)
register_fold(make_primitive_pattern("TransposeTimes", X, Y))(
    lambda left, right, output_rank: ops.times_transpose(left, right)
)
register_fold(make_primitive_pattern("Slice", X))(
    lambda x, axes, begins, ends, strides: ops.slice(x, axes, begins, ends, strides)
)


def make_reduction(reduction: Any, x: Any, axis: Any) -> PatternNode:
    """A reduction along one axis that keeps it, or along all static axes if `axis` is None."""
    if axis is None:
        return make_node("ReduceElements", x, reduction_op_name=reduction, axes=(ALL_STATIC_AXES,), keepdims=False)
    return make_node("ReduceElements", x, reduction_op_name=reduction, axes=(axis,), keepdims=True)


def to_negative_axis(axis: Any, x: Argument) -> Any:
    """An axis as CNTK stores it once shapes are known."""
    return axis - x.rank if isinstance(axis, int) and axis >= 0 and x.rank is not None else axis


def _reduce_along_axes(reduction: Any, x: Argument, axes: Any, keepdims: bool) -> PatternNode:
    """CNTK's primitive can drop only leading axes."""
    reduction_node = make_node("ReduceElements", x, reduction_op_name=reduction, axes=axes, keepdims=True)
    return reduction_node if keepdims else make_node("Squeeze", reduction_node, axes=axes)


@register_decomposition(REDUCE)
def _decompose_reduce(
    x: Argument, *, reduction_op_name: str, axes: tuple[int, ...] | None, keepdims: bool
) -> PatternNode | Block:
    if axes is None:
        body = make_reduction(reduction_op_name, x, None)
    else:
        body = _reduce_along_axes(
            reduction_op_name, x, tuple(dict.fromkeys(to_negative_axis(axis, x) for axis in axes)), keepdims
        )
    if reduction_op_name.startswith("Arg"):
        return body
    description = {
        "reductionOpName": reduction_op_name,
        "axisVec": [ANY_AXIS.encode(axis, None) for axis in axes or (ALL_STATIC_AXES,)],
        "reductionKeepDimensions": keepdims,
    }
    return Block("ReduceElements", body, description)


@register_decomposition(REDUCE_ROWS)
def _decompose_reduce_rows(
    x: Argument, *, reduction_op_name: str, axes: tuple[int, ...] | None, keepdims: bool
) -> PatternNode:
    """CNTK cannot reduce the batch axis and static ones at once."""
    name = {"reduction_op_name": reduction_op_name}
    if axes is None:
        return make_node("ReduceElements", x, axes=(ALL_AXES,), keepdims=False, **name)
    static = _reduce_along_axes(reduction_op_name, x, axes, keepdims) if axes else x
    return make_node("ReduceElements", static, axes=(BATCH_AXIS,), keepdims=True, **name)


def _resolve_static_axes(node: Node, inference_level: int) -> list[Variable]:
    if (shape := node.inputs[0]._type.shape) is not None:
        node.op, node.attributes = REDUCE, node.attributes | {"axes": tuple(range(len(shape))) or None}
        infer_node(node, inference_level)
    return node.outputs


# A stored reduction can keep all static axes. Ours must list them, so it waits until inference gives the rank.
_REDUCE_KEEPING_ALL_AXES = OpenOp(REDUCE.name, REDUCE.lower, REDUCE.rows, REDUCE.shape, describe=_resolve_static_axes)


@register_fold(
    make_primitive_pattern("ReduceElements", X),
    Block("ReduceElements", make_primitive_pattern("ReduceElements", X)),
    Block("ReduceElements", _reduce_along_axes(Wildcard("reduction_op_name"), X, Wildcard("axes"), keepdims=False)),
)
def load_reduction(x: Any, *, reduction_op_name: str, axes: tuple[Any, ...], keepdims: bool = False) -> Function:
    if reduction_op_name == "Sum" and len(axes) == 1 and isinstance(axes[0], Axis) and axes[0].is_sequence_axis:
        return ops.sequence.reduce_sum(x)
    if axes == (ALL_STATIC_AXES,) and keepdims:
        return apply(_REDUCE_KEEPING_ALL_AXES, x, reduction_op_name=reduction_op_name, axes=None, keepdims=True)
    return reduce_elements(x, reduction_op_name, axes, keepdims)


def _make_softmax(x: Argument, axis: Any) -> PatternNode:
    weights = make_node("Exp", make_node("Minus", x, make_reduction("Max", x, axis)))
    return make_node("ElementTimes", weights, make_node("Reciprocal", make_reduction("Sum", weights, axis)))


@register_decomposition(SOFTMAX)
def _decompose_softmax(x: Argument, *, axis: int | None) -> PatternNode | Block:
    if axis is None:
        return make_node("Softmax", x)
    return Block("Softmax", _make_softmax(x, to_negative_axis(axis, x)), {"axis": GIVEN_AXIS.encode(axis, None)})


@register_fold(Block("Softmax", _make_softmax(X, Wildcard("axis"))))
def _load_softmax(x: Any, *, axis: Any) -> Function | None:
    return ops.softmax(x, axis) if isinstance(axis, int) else None


@register_decomposition(SPLICE)
def _decompose_splice(*operands: Argument, axis: int | None) -> PatternNode:
    ranks = [x.rank for x in operands if x.rank is not None]
    leading = -max(ranks) - 1 if len(ranks) == len(operands) else NEW_LEADING_AXIS
    return make_node("Splice", *operands, axis=leading if axis is None else axis)


@register_fold(make_primitive_pattern("Splice"))
def _load_splice(*operands: Any, axis: Any) -> Function:
    return apply(SPLICE, *operands, axis=None if axis == NEW_LEADING_AXIS else ops.rules.get_static_index(axis))


def make_axis_swap(x: Any, axis1: Any, axis2: Any) -> PatternNode:
    return make_node("TransposeAxes", x, axis1=axis1, axis2=axis2)


@register_decomposition(TOP_K)
def _decompose_top_k(x: Argument, *, num_items: int, axis: int) -> PatternNode | Block:
    """The primitive works along the last axis only."""
    index = to_negative_axis(axis, x)
    if index == -1:
        return make_node("TopK", x, num_items=num_items, axis=-1)
    top_k = make_node("TopK", make_axis_swap(x, -1, index), num_items=num_items, axis=-1)
    body = make_node("Combine", *(make_axis_swap(Output(top_k, output), -1, index) for output in range(2)))
    return Block("TopK", body, {"axis": GIVEN_AXIS.encode(axis, None), "numItems": num_items})


@register_decomposition(GATHER)
def _decompose_gather(reference: Argument, indices: Argument, *, axis: int) -> PatternNode | Block:
    """The primitive selects along the first axis only."""
    if axis == 0 or (reference.rank and axis == -reference.rank):
        return make_node("Gather", reference, indices)
    if reference.rank is None or indices.rank is None:
        raise ValueError("gather along an axis other than 0 can be saved only once its shapes are known")
    rank, added, index = reference.rank, indices.rank, axis % reference.rank
    gathered = make_node("TransposeAxes", reference, perm=(index, *range(index), *range(index + 1, rank)))
    gathered = make_node("Gather", gathered, indices)
    order = (*range(added, added + index), *range(added), *range(added + index, added + rank - 1))
    return Block("GatherOp", make_node("TransposeAxes", gathered, perm=order), {"axis": GIVEN_AXIS.encode(axis, None)})
