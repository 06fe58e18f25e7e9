"""Ops that pick steps, and so make new sequence axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply, combine
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape, Type
from cntk_layers.graph.variable import as_variable
from cntk_layers.ops.composing import block
from cntk_layers.ops.rules import (
    first_is_sparse,
    infer_sequence_axes,
    keep_shape,
    require_outer_axes,
    require_same_outer_axes,
)
from cntk_layers.ops.sequence.axes import reconcile_dynamic_axes
from cntk_layers.ops.sequence.lengths import compute_step_indices, require_sequence_starts
from cntk_layers.ops.sequence.reductions import first, last
from cntk_layers.ragged import Context, HostRows, Plan, Rows, SequenceLayout, take

Axes = tuple[Axis, ...] | None
#: A new length as (factor, addend) of the old one. Axes that are derived by the same rule are the same axis.
LengthRule = tuple[int, int]

_MAX_EMITTED_STEPS = 10**8


def _infer_derived_axes(x: Type, rule: LengthRule) -> Axes:
    axes = infer_sequence_axes(x)
    if axes is None or rule == (1, 0):
        return axes
    (factor, addend), outer_axes, name = rule, axes[:-1], axes[-1].name
    if factor == 0:
        return outer_axes if addend == 1 else (*outer_axes, Axis(f"{name}_fixedSliceOf_{addend}"))
    return *outer_axes, Axis(f"{name}_times_{factor}_{'plus' if addend > 0 else 'minus'}_{abs(addend)}")


def _infer_where_axes(condition: Type, *, new_axis: Axis | None, length_rule: LengthRule | None) -> Axes:
    if length_rule is not None:
        return _infer_derived_axes(condition, length_rule)
    axes = infer_sequence_axes(condition)
    return axes and (axes[:-1] if new_axis is None else (*axes[:-1], new_axis))


def _infer_where_shape(condition: Shape, **_: Any) -> Shape:
    if any(size != 1 for size in condition):
        raise ValueError(f"the condition must have one element at each step, got shape {condition}")
    return ()


def _count_repeats(condition: np.ndarray, lengths: np.ndarray, continues: np.ndarray | None) -> np.ndarray:
    """Step t is emitted until the number emitted reaches the running sum of its sequence's condition."""
    if ((condition >= 0) & (condition == np.floor(condition))).all():
        return condition.astype(np.float64)
    require_sequence_starts(continues)
    tolerance = 1 - float(np.finfo(condition.dtype).eps)
    sequences = np.split(condition.astype(np.float64), lengths.cumsum()[:-1])
    emitted = (np.maximum.accumulate(np.ceil(own.cumsum() * tolerance).clip(0)) for own in sequences)
    return np.concatenate([np.diff(totals, prepend=0) for totals in emitted])


def _plan_where(condition: HostRows, *, new_axis: Axis | None, length_rule: LengthRule | None) -> Plan:
    values, lengths = condition.fetch().ravel(), condition.lengths
    if not np.isfinite(values).all():
        raise RuntimeError("the condition is not finite")
    if lengths.max(initial=0) > 2 ** (np.finfo(values.dtype).nmant + 1):
        raise RuntimeError(f"{values.dtype} cannot number {lengths.max()} steps exactly; use a wider type")
    repeats = _count_repeats(values, lengths, condition.continues)
    if repeats.sum() > _MAX_EMITTED_STEPS:
        raise RuntimeError(f"the condition asks for {repeats.sum():.3g} steps; it counts how often each step repeats")
    repeats = repeats.astype(np.int64)
    totals = np.concatenate([[0], repeats.cumsum()])[lengths.cumsum()]
    picked = np.diff(totals, prepend=0)
    is_one_each = length_rule == (0, 1) if length_rule else new_axis is None
    if is_one_each and condition.is_nested:
        raise ValueError("nested sequences do not take new_sequence_axis_typeinfo=(0, 1); use sequence.first instead")
    if is_one_each and (picked != 1).any():
        index = np.argmax(picked != 1)
        raise RuntimeError(f"exactly one step must be picked, but sequence {index} has {picked[index]}")
    return Plan(lengths=picked, rows=compute_step_indices(lengths).repeat(repeats))


@cross_op(
    "Where",
    shape=_infer_where_shape,
    axes=_infer_where_axes,
    plan=_plan_where,
    new_layout=True,
    references=(0,),
    differentiable=False,
)
def WHERE(context: Context, condition: None, **_: Any) -> Rows:
    return Rows(context.planned.astype(context.operands[0].dtype), context.layout)


def _infer_gathered_axes(x: Type, steps: Type, **_: Any) -> Axes:
    infer_sequence_axes(x)
    require_outer_axes(steps, x, "the condition")
    return steps.axes


def _get_row_indices(steps: Rows, layout: SequenceLayout) -> Any:
    """The rows of `layout` that hold these steps of each sequence."""
    starts = Rows(layout.starts, layout.batch)
    if steps.layout.dynamic_rank == layout.dynamic_rank:
        starts = starts.broadcast_to_layout(steps.layout)
    return jnp.clip(starts.data + steps.data.astype(np.int32).ravel(), 0, layout.capacity - 1)


def _check_steps_exist(x: HostRows, steps: HostRows, *, checks_bounds: bool = False) -> None:
    if checks_bounds:
        require_sequence_starts(x.continues)
        require_sequence_starts(steps.continues)
        sequences = np.arange(x.items).repeat(1 if steps.lengths is None else steps.lengths)
        if (is_missing := steps.fetch().ravel() >= x.lengths[sequences]).any():
            index = sequences[np.argmax(is_missing)]
            raise ValueError(
                f"the condition selects a step past the end of sequence {index}, of {x.lengths[index]} steps"
            )


# CNTK turns steps into rows here. Our rows depend on the minibatch's layout, so the two ops below do that.
@cross_op(
    "PackedIndex",
    shape=lambda x, steps, **_: steps,
    axes=_infer_gathered_axes,
    layout_of=1,
    plan=_check_steps_exist,
    references=(0,),
    differentiable=False,
)
def PACKED_INDEX(context: Context, x: None, steps: Rows, **_: Any) -> Rows:
    return steps


@cross_op(
    "GatherPacked", shape=keep_shape, axes=_infer_gathered_axes, layout_of=1, sparse=first_is_sparse, takes_sparse=(0,)
)
def GATHER_PACKED(context: Context, x: Rows, steps: Rows) -> Rows:
    return Rows(take(x.data, _get_row_indices(steps, x.layout)), context.layout)


def _check_scatter(x: HostRows, steps: HostRows, condition: HostRows) -> None:
    actual, expected = (np.ones(side.items, int) if side.lengths is None else side.lengths for side in (x, steps))
    if (actual != expected).any():
        index = np.argmax(actual != expected)
        raise ValueError(
            f"sequence {index} has {actual[index]} steps, but the condition has room for {expected[index]}"
        )


def _infer_scatter_axes(x: Type, steps: Type, condition: Type) -> Axes:
    if x.axes == ():
        raise ValueError("its operand has no dynamic axes; repeat it with broadcast_as(operand, where(condition))")
    require_same_outer_axes(x, condition)
    return infer_sequence_axes(condition)


@cross_op(
    "ScatterPacked", shape=keep_shape, axes=_infer_scatter_axes, layout_of=2, plan=_check_scatter, references=(2,)
)
def SCATTER_PACKED(context: Context, x: Rows, steps: Rows, condition: None) -> Rows:
    layout, count = context.layout, min(x.layout.capacity, steps.layout.capacity)
    targets = steps.layout.mask_padding(_get_row_indices(steps, layout), layout.capacity)[:count]
    sums = jnp.zeros((layout.capacity, *x.shape), x.data.dtype).at[targets].add(x.data[:count], mode="drop")
    return Rows(layout.refill_padding(sums), layout)


def _infer_slice_axes(x: Type, *, begin_index: int, end_index: int) -> Axes:
    span = end_index - begin_index
    return _infer_derived_axes(x, (int(span <= 0), span))


def _plan_slice(x: HostRows, *, begin_index: int, end_index: int) -> Plan:
    begins = (begin_index + x.lengths * (begin_index < 0)).clip(0, x.lengths)
    lengths = (end_index + x.lengths * (end_index <= 0)).clip(begins, x.lengths) - begins
    starts = x.lengths.cumsum() - x.lengths
    return Plan(lengths=lengths, rows=(starts + begins).repeat(lengths) + compute_step_indices(lengths))


@cross_op(
    "Sequence::Slice",
    shape=keep_shape,
    axes=_infer_slice_axes,
    sparse=first_is_sparse,
    plan=_plan_slice,
    whole_sequence_operands=(0,),
    new_layout=True,
    takes_sparse=(0,),
)
def SEQUENCE_SLICE(context: Context, x: Rows, **_: Any) -> Rows:
    return Rows(take(x.data, context.planned), context.layout)


def _make_where_attributes(condition: Any, length_rule: Any = None) -> dict[str, Any]:
    """The attributes of a `WHERE`. All selections by one condition lie on one axis."""
    if length_rule is not None and len(length_rule) != 2:
        raise TypeError(f"new_sequence_axis_typeinfo is a pair (factor, addend), got {length_rule!r}")
    return {
        "new_axis": Axis(f"whereNodeDynamicAxis_conditionVar_{as_variable(condition).uid}"),
        "length_rule": None if length_rule is None else tuple(map(int, length_rule)),
    }


def where(condition: OperandLike, name: str = "") -> Function:
    """The steps at which a condition holds. A value of 2 gives its step twice.

    Args:
        condition: A sequence with one element at each step: 0 skips the step, 1 selects it, and n repeats it n times.
        name: The name of the new node.

    Returns:
        Scalar step indices from 0, with the batch axis and a new sequence axis.

    Example:
        >>> C.sequence.where(C.sequence.input_variable(())).eval([[0, 1, 2]])
        [array([1., 2., 2.], dtype=float32)]
    """
    return apply(WHERE, condition, name=name, **_make_where_attributes(condition))


def gather(
    seq: OperandLike, condition: OperandLike, new_sequence_axis_typeinfo: Sequence[int] | None = None, name: str = ""
) -> Function:
    """The steps of a sequence at which a condition holds, on a new sequence axis.

    Args:
        seq: A sequence with steps of any shape.
        condition: A sequence with one element at each step: 0 skips the step, 1 selects it, and n repeats it n times.
        new_sequence_axis_typeinfo: `(factor, addend)` declares the new length as `factor * length + addend`, so that
            the result shares its axis with a `slice` of that length.
        name: The name of the new node.

    Returns:
        Steps with the shape of `seq`, with the batch axis and a sequence axis that all selections by `condition` share.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.sequence.gather(x, C.greater(x, 4)).eval([[5, 1, 7]])
        [array([5., 7.], dtype=float32)]
    """
    new_axis = _make_where_attributes(condition, new_sequence_axis_typeinfo)
    # A sequence on an axis of its own may have other lengths than the condition, as long as the selected steps exist.
    own_axes, condition_axes = (as_variable(operand).dynamic_axes for operand in (seq, condition))
    has_own_axis = len(own_axes) == len(condition_axes) > 1 and own_axes[-1] != condition_axes[-1]

    def gather_steps(x: Any, flags: Any) -> Function:
        aligned = x if has_own_axis else reconcile_dynamic_axes(x, flags)
        steps = apply(WHERE, flags, **new_axis)
        return apply(GATHER_PACKED, aligned, apply(PACKED_INDEX, aligned, steps, checks_bounds=has_own_axis))

    return block("Sequence::Gather", gather_steps, seq, condition, name=name)


def scatter(
    seq: OperandLike, condition: OperandLike, new_sequence_axis_typeinfo: Sequence[int] | None = None, name: str = ""
) -> Function:
    """The reverse of `gather`: a sequence's steps go where the condition holds, with zeros between them.

    Args:
        seq: A sequence with as many steps as `condition` selects.
        condition: A sequence with one element at each step: 1 takes the next step of `seq`, and 0 gives zeros.
        new_sequence_axis_typeinfo: `(factor, addend)`, the length of `seq` in terms of that of `condition`, as for
            `gather`.
        name: The name of the new node.

    Returns:
        Steps with the shape of `seq`, with the dynamic axes of `condition`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> large = C.greater(x, 4)
        >>> C.sequence.scatter(C.sequence.gather(x, large), large).eval([[5, 1, 7]])
        [array([5., 0., 7.], dtype=float32)]
    """
    new_axis = _make_where_attributes(condition, new_sequence_axis_typeinfo)

    def scatter_steps(x: Any, flags: Any) -> Function:
        return apply(SCATTER_PACKED, x, apply(PACKED_INDEX, flags, apply(WHERE, flags, **new_axis)), flags)

    return block("Sequence::Scatter", scatter_steps, seq, condition, name=name)


def slice(seq: OperandLike, begin_index: int, end_index: int, name: str = "") -> Function:
    """A range of each sequence's steps. An end of 0 means "to the end". A single step has no sequence axis.

    Args:
        seq: A sequence with steps of any shape.
        begin_index: The first step; a negative index counts from the end of each sequence.
        end_index: The exclusive end. 0 is the end of each sequence, and a negative index counts from there.
        name: The name of the new node.

    Returns:
        Steps with the shape of `seq`, with the batch axis and, unless `end_index - begin_index` is 1, a sequence axis
        that equally long slices of `seq` share.

    Example:
        >>> C.sequence.slice(C.sequence.input_variable(()), 1, -1).eval([[1, 2, 3, 4], [5, 6, 7]])
        [array([2., 3.], dtype=float32), array([6.], dtype=float32)]
    """
    begin, end = operator.index(begin_index), operator.index(end_index)
    if begin == end == 0:
        return combine([seq], name=name)
    if end - begin == 1:
        return first(slice(seq, begin, 0), name) if begin >= 0 else last(slice(seq, 0, end), name)
    return apply(SEQUENCE_SLICE, seq, name=name, begin_index=begin, end_index=end)
