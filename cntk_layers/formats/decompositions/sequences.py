"""Ops along the sequence axis."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from cntk_layers.formats.patterns import (
    Argument,
    Block,
    PatternNode,
    Wildcard,
    X,
    Y,
    make_node,
    make_primitive_pattern,
    register_decomposition,
    register_fold,
)
from cntk_layers.graph.axis import BATCH_AXIS, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.ops import alias, sequence
from cntk_layers.ops.sequence.conversions import TO_SEQUENCE
from cntk_layers.ops.sequence.reductions import FIRST, LAST, SEQUENCE_MAX, SEQUENCE_SUM
from cntk_layers.ops.sequence.reversal import REVERSE
from cntk_layers.ops.sequence.selection import SEQUENCE_SLICE, WHERE

Axes = tuple[Axis, ...] | None


def _get_where_attributes(condition: Argument, new_axis: Axis | None, length_rule: Any) -> dict[str, Any]:
    factor, addend = length_rule or (None, None)
    if length_rule is None:
        axes = (BATCH_AXIS, new_axis) if new_axis else (BATCH_AXIS,)
    else:
        axes = WHERE.axes(condition.type, new_axis=new_axis, length_rule=length_rule)  # type: ignore[misc]
    return {"new_axes": axes, "factor": factor, "addend": addend}


@register_decomposition(WHERE)
def _decompose_where(condition: Argument, *, new_axis: Axis | None, length_rule: tuple[int, int] | None) -> PatternNode:
    return make_node("Where", condition, **_get_where_attributes(condition, new_axis, length_rule))


@register_fold(make_primitive_pattern("Where", X))
def _load_where(condition: Any, *, new_axes: Axes, factor: int | None, addend: int | None) -> Function:
    rule = None if factor is None or addend is None else (factor, addend)
    if new_axes is None:
        new_axes = (BATCH_AXIS, Axis.new_unique_dynamic_axis("whereNodeDynamicAxis"))
    return apply(WHERE, condition, new_axis=new_axes[1] if len(new_axes) > 1 else None, length_rule=rule)


@register_decomposition(TO_SEQUENCE)
def _decompose_to_sequence(*operands: Argument, sequence_axis: str, new_axis: Axis) -> PatternNode:
    return make_node("ToSequenceOp", *operands, sequence_axis=sequence_axis, new_axes=(BATCH_AXIS, new_axis))


def select_sequence_axis(axes: Axes, prefix: str) -> Axis:
    """The axis that a file names; a node that was saved unbound has none yet."""
    return axes[-1] if axes and axes[-1].is_sequence_axis else Axis.new_unique_dynamic_axis(prefix)


@register_fold(make_primitive_pattern("ToSequenceOp"))
def _load_to_sequence(*operands: Any, sequence_axis: str, new_axes: Axes) -> Function:
    new_axis = select_sequence_axis(new_axes, sequence_axis)
    return apply(TO_SEQUENCE, *operands, sequence_axis=sequence_axis, new_axis=new_axis)


@register_fold(make_node("PastValue", X, Y, offset=0), make_node("FutureValue", X, Y, offset=0))
def _load_zero_delay(x: Any, initial_state: Any) -> Function:
    return alias(x)


def _make_boundary_mask(delay: str, x: Argument, steps: Any) -> PatternNode:
    """1 in the first or the last steps of a sequence, and 0 elsewhere."""
    return make_node(delay, make_node("ReconcileDynamicAxis", 0.0, x), 1.0, offset=steps)


def _make_sequence_slice(x: Argument, signs: tuple[int, ...], begin: Any, end: Any, where: dict[str, Any]) -> Block:
    """`signs` are those of the two indices, and `begin` and `end` their magnitudes."""
    from_begin = {
        1: make_node("Minus", 1.0, _make_boundary_mask("PastValue", x, begin)),
        -1: _make_boundary_mask("FutureValue", x, begin),
    }
    until_end = {
        1: _make_boundary_mask("PastValue", x, end),
        -1: make_node("Minus", 1.0, _make_boundary_mask("FutureValue", x, end)),
    }
    flags = [options[sign] for options, sign in zip((from_begin, until_end), signs, strict=True) if sign]
    condition = make_node("ElementTimes", *flags) if len(flags) > 1 else flags[0]
    steps = make_node("PackedIndex", x, make_node("Where", condition, **where))
    return Block("Sequence::Slice", make_node("GatherPacked", x, steps))


@register_decomposition(SEQUENCE_SLICE)
def _decompose_slice(x: Argument, *, begin_index: int, end_index: int) -> Block:
    span = end_index - begin_index
    signs = ((begin_index > 0) - (begin_index < 0), (end_index > 0) - (end_index < 0))
    return _make_sequence_slice(
        x, signs, abs(begin_index), abs(end_index), _get_where_attributes(x, None, (int(span <= 0), span))
    )


register_decomposition(FIRST)(functools.partial(_decompose_slice, begin_index=0, end_index=1))
register_decomposition(LAST)(functools.partial(_decompose_slice, begin_index=-1, end_index=0))


def _load_slice(signs: tuple[int, ...], x: Any, *, begin: int = 0, end: int = 0, **where: Any) -> Function | None:
    begin, end = signs[0] * begin, signs[1] * end
    if (where["factor"], where["addend"]) != (int(end <= begin), end - begin):
        return None
    if (begin, end) in ((0, 1), (-1, 0)):
        return sequence.first(x) if end else sequence.last(x)
    return sequence.slice(x, begin, end)


for _signs in itertools.product((0, 1, -1), repeat=2):
    if any(_signs):
        _pattern = _make_sequence_slice(
            X, _signs, Wildcard("begin"), Wildcard("end"), {"factor": Wildcard("factor"), "addend": Wildcard("addend")}
        )
        register_fold(_pattern)(functools.partial(_load_slice, _signs))


def _make_sequence_reduction(reduction: str, padding: float, x: Argument | PatternNode, axis: Any) -> Block:
    unpacked = make_node("UnpackSequenceOp", x, padding_value=padding, no_mask_output=True)
    body = make_node("ReduceElements", unpacked, reduction_op_name=reduction, axes=(axis,), keepdims=False)
    return Block("Sequence::ReduceElements", body)


def _register_reduction(op: Any, reduction: str, padding: float) -> None:
    @register_decomposition(op)
    def decompose(x: Argument) -> Block:
        return _make_sequence_reduction(reduction, padding, x, 0 if x.rank is None else -x.rank - 1)

    @register_fold(_make_sequence_reduction(reduction, padding, X, Wildcard("axis")))
    def load(x: Any, *, axis: Any) -> Function | None:
        return apply(op, x) if axis == 0 or (x._type.shape is not None and axis == -len(x.shape) - 1) else None


_register_reduction(SEQUENCE_SUM, "Sum", 0.0)
_register_reduction(SEQUENCE_MAX, "Max", float("-inf"))


def _make_reversal(x: Argument, where: dict[str, Any]) -> Block:
    """Gather the steps `length - 1 - position`."""
    ones = make_node("ReconcileDynamicAxis", 1.0, x)
    length = make_node("ReconcileDynamicAxis", _make_sequence_reduction("Sum", 0.0, ones, -1).body, x)
    position = make_node("ReconcileDynamicAxis", make_node("Where", ones, **where), x)
    steps = make_node("Minus", make_node("Minus", length, 1.0), position)
    return Block("Sequence::Reverse", make_node("GatherPacked", x, make_node("PackedIndex", x, steps)))


register_decomposition(REVERSE)(lambda x: _make_reversal(x, _get_where_attributes(x, None, (1, 0))))
register_fold(_make_reversal(X, {"factor": 1, "addend": 0}))(sequence.reverse)
