"""Ops that combine the elements along axes: reductions, searches, softmax and running totals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align, reconcile_axes
from cntk_layers.formats.onnx.importing.converters.elementwise import accumulate_exactly, cast_value, compute
from cntk_layers.formats.onnx.importing.converters.indexing import compare_with_positions, replace_steps
from cntk_layers.formats.onnx.importing.converters.shapes import expand, remove_axis, reshape
from cntk_layers.formats.onnx.importing.converters.slicing import pad_axis, reverse_axis, slice_axis
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    get_symbol_table,
    is_ragged,
    multiply_sizes,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import (
    INT64,
    Tensor,
    Value,
    as_tensor,
    create_host_tensor,
    create_tensor,
    is_foldable,
    normalize_axis,
    replace_size,
)
from cntk_layers.graph.axis import BATCH_AXIS
from cntk_layers.graph.function import apply
from cntk_layers.ops.onnx.tensors import ACCUMULATE
from cntk_layers.ops.reductions import reduce_elements

# By the names of `reduce_elements`.
_NEUTRAL_VALUES = {"Sum": 0, "Mean": None, "Prod": 1, "Max": -math.inf, "Min": math.inf, "LogSum": -math.inf}
_SEQUENCE_REDUCTIONS = {"Sum": ops.sequence.reduce_sum, "Max": ops.sequence.reduce_max}
_FOLDED_REDUCTIONS = {"Sum": "Add", "Prod": "Mul", "Max": "Max", "Min": "Min"}
_MAX_FOLDED_ELEMENTS = 64


def _reduce_batch_axis(name: str, x: Tensor, axis: int) -> Tensor:
    if x.variable.has_sequence_axis() or x.padded_axes:
        raise DynamicAxisError("it reduces a sequence over the batch axis")
    if substitute_declared_sizes(x.shape[axis]) == 1:
        raise DynamicAxisError("it reduces over a batch axis of declared size 1")
    items = reconcile_axes(align([x]).variables[0], get_symbol_table(x.shape[axis]).batch_source)
    variable = reduce_elements(items, name, BATCH_AXIS, keepdims=False)
    return create_tensor(variable, replace_size(x.shape, axis), x.dtype)


def reduce_axes(name: str, value: Value, axes: Collection[int]) -> Value:
    """A reduction of floats that keeps `axes` with size 1."""
    if not axes:
        return value
    x = as_tensor(value)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if name == "Mean" and any(is_ragged(x.shape[axis]) for axis in axes):
        ones = expand(create_host_tensor(1, x.dtype), [n if axis in axes else 1 for axis, n in enumerate(x.shape)])
        return compute("Div", reduce_axes("Sum", x, axes), reduce_axes("Sum", ones, axes))
    if x.batch and x.batch.axis in axes and x.is_batch_axis(x.batch.axis):
        items = as_tensor(reduce_axes(name, x, set(axes) - {x.batch.axis}))
        return reshape(_reduce_batch_axis(name, items, x.batch.axis), shape)
    if x.sequence and x.sequence.axis in axes and x.is_sequence_axis(x.sequence.axis) and name in _SEQUENCE_REDUCTIONS:
        steps = as_tensor(reduce_axes(name, x, set(axes) - {x.sequence.axis}))
        if steps.sequence and not steps.padded_axes:
            variable = _SEQUENCE_REDUCTIONS[name](align([steps]).variables[0])
            return reshape(replace_steps(steps, x.sequence.axis, variable, ()), shape)
    alignment = align([x], along=axes, neutral_value=_NEUTRAL_VALUES[name])
    variable = reduce_elements(alignment.variables[0], name, list(map(alignment.get_static_axis, axes)))
    return alignment.create_result(variable, x.dtype, new_sizes=dict.fromkeys(axes, 1))


def _square(x: Value) -> Value:
    return compute("Mul", x, x)


#: For each op: the function before the reduction, the reduction, and the function after it.
_REDUCTION_STAGES: dict[str, tuple[Callable[[Value], Value] | None, str, str | None]] = {
    **{f"Reduce{name}": (None, name, None) for name in ("Sum", "Mean", "Prod", "Max", "Min")},
    "ReduceL1": (functools.partial(compute, "Abs"), "Sum", None),
    "ReduceL2": (_square, "Sum", "Sqrt"),
    "ReduceLogSum": (None, "Sum", "Log"),
    "ReduceLogSumExp": (None, "LogSum", None),
    "ReduceSumSquare": (_square, "Sum", None),
}


def compute_reduction(op_type: str, x: Value, axes: Collection[int]) -> Value:
    before, name, after = _REDUCTION_STAGES[op_type]

    def reduce_floats(floats: Value) -> Value:
        result = reduce_axes(name, before(floats) if before else floats, axes)
        return compute(after, result) if after else result

    is_plain = not before and not after and name in _FOLDED_REDUCTIONS
    if is_plain and is_foldable(x) and x.rank == len(axes) == 1 and x.shape[0] <= _MAX_FOLDED_ELEMENTS:
        elements = [slice_axis(x, 0, index, index + 1) for index in range(x.shape[0])]
        if not elements and name in ("Sum", "Prod"):
            return create_host_tensor([int(name == "Prod")], x.dtype)
        return functools.reduce(functools.partial(compute, _FOLDED_REDUCTIONS[name]), elements)
    return reduce_floats(x) if name in ("Max", "Min") else accumulate_exactly(reduce_floats, x)


@converts(*_REDUCTION_STAGES)
def _convert_reduction(node: Node) -> Value:
    x = node.get_input()
    is_empty_allowed = node.get_attribute("noop_with_empty_axes")
    axes = node.get_axes(1, x.rank) or ([] if is_empty_allowed else list(range(x.rank)))
    result = compute_reduction(node.op_type, x, axes)
    if node.get_attribute("keepdims"):
        return result
    return reshape(result, [size for axis, size in enumerate(result.shape) if axis not in axes])


def _find_extremum(x: Value, axis: int, is_maximum: bool) -> Value:
    alignment = align([x], along=[axis], neutral_value=-math.inf if is_maximum else math.inf)
    variable = (ops.argmax if is_maximum else ops.argmin)(alignment.variables[0], alignment.get_static_axis(axis))
    return alignment.create_result(variable, INT64, new_sizes={axis: 1})


@converts("ArgMax", "ArgMin")
def _convert_arg_extremum(node: Node) -> Value:
    x, is_maximum = node.get_input(), node.op_type == "ArgMax"
    axis = node.get_axis(x.rank)
    if node.get_attribute("select_last_index"):
        indices = compute("Sub", x.shape[axis] - 1, _find_extremum(reverse_axis(x, axis), axis, is_maximum))
    else:
        indices = _find_extremum(x, axis, is_maximum)
    return indices if node.get_attribute("keepdims") else remove_axis(indices, axis)


def _compute_scores(op_type: str, x: Value, axis: int) -> Value:
    if op_type == "Hardmax":
        return cast_value(compare_with_positions(_find_extremum(x, axis, True), axis, x.shape[axis]), x.dtype)
    if op_type == "Softmax" and isinstance(x, Tensor) and x.is_sequence_axis(axis) and not x.padded_axes:
        return x.replace_variable(ops.sequence.softmax(align([x]).variables[0]))
    alignment = align([x], along=[axis], neutral_value=-math.inf)
    normalize = ops.softmax if op_type == "Softmax" else ops.log_softmax
    return alignment.create_result(normalize(alignment.variables[0], alignment.get_static_axis(axis)), x.dtype)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _convert_scores(node: Node) -> Value:
    x = node.get_input()
    axis = node.get_axis(x.rank)
    # Before opset 13, the axis and all after it count as one.
    rows = x if node.version >= 13 else reshape(x, (*x.shape[:axis], multiply_sizes(x.shape[axis:])))
    return reshape(_compute_scores(node.op_type, rows, axis), x.shape)


@converts("TopK")
def _convert_top_k(node: Node) -> list[Value]:
    # Unsorted results may be in any order.
    node.skip_attributes("sorted")
    x, (count,), is_largest = node.get_input(), node.get_constants("k", 1), node.get_attribute("largest", 1)
    axis = node.get_axis(x.rank)
    alignment = align([x], along=[axis])
    (variable,) = alignment.variables
    values, indices = ops.top_k(variable if is_largest else -variable, count, alignment.get_static_axis(axis)).outputs
    results = (values if is_largest else -values, x.dtype), (indices, INT64)
    return [alignment.create_result(result, dtype, new_sizes={axis: count}) for result, dtype in results]


@converts("CumSum", "CumProd")
def _convert_accumulation(node: Node) -> Value:
    x, is_product, reverse = node.get_input(), node.op_type == "CumProd", bool(node.get_attribute("reverse"))
    axis, neutral_value = normalize_axis(node.get_constants("axis", 1)[0], x.rank), int(is_product)

    def accumulate_floats(floats: Value) -> Value:
        alignment = align([floats], along=[axis], neutral_value=neutral_value)
        static_axis = alignment.get_static_axis(axis)
        totals = apply(ACCUMULATE, *alignment.variables, is_product=is_product, axis=static_axis, reverse=reverse)
        return alignment.create_result(totals, floats.dtype)

    if node.get_attribute("exclusive"):
        shift = -1 if reverse else 1
        x = pad_axis(x, axis, shift, -shift, "constant", create_host_tensor(neutral_value, x.dtype))
    return accumulate_exactly(accumulate_floats, x)
