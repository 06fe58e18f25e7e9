"""Ops that turn a static axis into a dynamic one, and the batch axis into a static one."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import FreeDimension, Shape, Type
from cntk_layers.graph.variable import as_variable
from cntk_layers.ops.rules import first_is_sparse
from cntk_layers.ragged import Context, HostRows, Plan, Rows, dense, take

Axes = tuple[Axis, ...] | None


def _drop_first_axis(x: Shape, *_: Shape, **__: Any) -> Shape:
    if not x:
        raise ValueError("its operand is a scalar, and needs a first static axis to turn into a dynamic one")
    return x[1:]


def _get_first_axis_size(x: HostRows) -> int:
    return x.shape[0] if x.shape[0] >= 0 else x.fetch().shape[1]


def _require_batch_only(*operands: Type) -> None:
    if any(operand.axes not in (None, (BATCH_AXIS,)) for operand in operands):
        raise ValueError("it takes values that have a batch axis and no sequence axis")


def _require_axis_size(longest: int, size: int) -> None:
    if longest > size:
        raise ValueError(f"a sequence is to have {longest} steps, but the operand's first axis has only {size}")


def _plan_steps(x: HostRows, lengths: np.ndarray) -> Plan:
    """The size of a free axis is known only once the step is traced, so the lowering checks that."""
    if x.shape[0] >= 0:
        _require_axis_size(lengths.max(initial=0), x.shape[0])
    return Plan(lengths=lengths, static=None if x.shape[0] >= 0 else int(lengths.max(initial=0)))


def _lower_to_sequence(context: Context, x: Rows, *_: Any, **__: Any) -> Rows:
    layout, data = context.layout, x.data if len(x.shape) > 1 else dense(x.data)
    _require_axis_size(context.static or 0, x.shape[0])
    # No sequence has a step, but the padding rows still need values.
    if x.shape[0] == 0:
        return Rows(jnp.zeros((layout.capacity, *x.shape[1:]), data.dtype), layout)
    return Rows(jax.tree.map(lambda part: jnp.asarray(part)[layout.sequence_of_row, layout.step_of_row], data), layout)


def _infer_to_sequence_axes(*operands: Type, new_axis: Axis, **_: Any) -> Axes:
    _require_batch_only(*operands)
    return BATCH_AXIS, new_axis


def _infer_to_sequence_shape(x: Shape, lengths: Shape = (), **_: Any) -> Shape:
    if any(size != 1 for size in lengths):
        raise ValueError(f"sequence_lengths must hold one number for each sequence, got shape {lengths}")
    return _drop_first_axis(x)


def _plan_to_sequence(x: HostRows, lengths: HostRows | None = None, **_: Any) -> Plan:
    if lengths is None:
        return Plan(lengths=np.full(x.items, _get_first_axis_size(x)))
    values = lengths.fetch().ravel()
    if not (is_length := (values >= 0) & (values < 2**31)).all():
        raise ValueError(f"sequence {np.argmin(is_length)} cannot have {values[np.argmin(is_length)]} steps")
    return _plan_steps(x, values.astype(np.int64))


def _infer_like_axes(x: Type, like: Type) -> Axes:
    if like.axes is None:
        return None
    if not like.is_nested:
        _require_batch_only(x)
    elif x.axes not in (None, like.axes[:-1]):
        raise ValueError("its operand must have the outer axes of dynamic_axes_like")
    if like.sequence_axis is None:
        raise ValueError("dynamic_axes_like has no sequence axis")
    return like.axes


_READS_STEPS = {"sparse": first_is_sparse, "takes_sparse": (0,), "references": (1,)}

TO_SEQUENCE = cross_op(
    "ToSequenceOp",
    shape=_infer_to_sequence_shape,
    axes=_infer_to_sequence_axes,
    plan=_plan_to_sequence,
    new_layout=True,
    **_READS_STEPS,
)(_lower_to_sequence)

TO_SEQUENCE_LIKE = cross_op(
    "ToSequenceLikeOp",
    shape=_drop_first_axis,
    axes=_infer_like_axes,
    plan=lambda x, like: _plan_steps(x, like.lengths),
    whole_sequence_operands=(1,),
    **_READS_STEPS,
)(_lower_to_sequence)


def _infer_to_batch_axes(x: Type) -> Axes:
    if x.axes:
        raise RuntimeError("its operand has a batch axis already")
    return (BATCH_AXIS,)


def _infer_to_batch_shape(x: Shape) -> Shape:
    if not x:
        raise RuntimeError("its operand is a scalar, and needs a first static axis to turn into the batch axis")
    return x[1:]


def _plan_to_batch(x: HostRows) -> Plan:
    items = _get_first_axis_size(x)
    return Plan(lengths=np.ones(items, np.int64), rows=np.arange(items))


@cross_op("ToBatchAxis", shape=_infer_to_batch_shape, axes=_infer_to_batch_axes, plan=_plan_to_batch, new_layout=True)
def TO_BATCH(context: Context, x: Rows) -> Rows:
    return Rows(take(x.data, context.planned), context.layout)


def _infer_unpack_batch_axes(x: Type) -> Axes:
    if x.axes not in (None, (BATCH_AXIS,)):
        raise RuntimeError("its operand must have a batch axis and no sequence axis; use sequence.unpack first")
    return ()


@cross_op(
    "UnpackBatchAxis",
    shape=lambda x: (FreeDimension, *x),
    axes=_infer_unpack_batch_axes,
    plan=lambda x: Plan(static=int(x.items)),
)
def UNPACK_BATCH(context: Context, x: Rows) -> Rows:
    return Rows(x.data[: context.static], None)


def to_sequence(
    x: OperandLike,
    sequence_lengths: OperandLike | None = None,
    sequence_axis_name_prefix: str = "toSequence_",
    name: str = "",
) -> Function:
    """The first static axis becomes a new sequence axis. `sequence_lengths` cuts each sequence short.

    Args:
        x: Shape `(steps, *shape)`, with the batch axis and no sequence axis.
        sequence_lengths: One length for each batch item, at most `steps`. By default, every sequence has `steps` steps.
        sequence_axis_name_prefix: The new axis is named by this prefix and the uid of `x`.
        name: The name of the new node.

    Returns:
        Steps of shape `shape`, with the batch axis and a new sequence axis.

    Example:
        >>> x, lengths = C.input_variable((3, 1)), C.input_variable(())
        >>> C.to_sequence(x, lengths).eval({x: [[[1], [2], [3]]], lengths: [2]})
        [array([[1.],
               [2.]], dtype=float32)]
    """
    operands = (x,) if sequence_lengths is None else (x, sequence_lengths)
    new_axis = Axis(sequence_axis_name_prefix + as_variable(x).uid)
    return apply(TO_SEQUENCE, *operands, name=name, sequence_axis=sequence_axis_name_prefix, new_axis=new_axis)


def to_sequence_like(x: OperandLike, dynamic_axes_like: OperandLike, name: str = "") -> Function:
    """The first static axis becomes the sequence axis of another variable, with that variable's lengths.

    Args:
        x: Shape `(steps, *shape)`, with the batch axis and no sequence axis.
        dynamic_axes_like: Supplies the dynamic axes and the lengths, which must be at most `steps`.
        name: The name of the new node.

    Returns:
        Steps of shape `shape`, with the dynamic axes of `dynamic_axes_like`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.to_sequence_like(C.sequence.unpack(x, 0, True) + 1, x).eval([[1, 2], [3]])
        [array([2., 3.], dtype=float32), array([4.], dtype=float32)]
    """
    return apply(TO_SEQUENCE_LIKE, x, dynamic_axes_like, name=name)


def to_batch(x: OperandLike, name: str = "") -> Function:
    """The first axis of a value without dynamic axes becomes the batch axis.

    Args:
        x: Shape `(batch_size, *shape)`, without dynamic axes.
        name: The name of the new node.

    Returns:
        Samples of shape `shape`, with the batch axis.

    Example:
        >>> C.to_batch(C.constant(np.ones((5, 2)))).shape
        (2,)
    """
    return apply(TO_BATCH, x, name=name)


def unpack_batch(x: OperandLike, name: str = "") -> Function:
    """The batch axis becomes a first static axis, of free size.

    Args:
        x: A tensor with the batch axis and no sequence axis.
        name: The name of the new node.

    Returns:
        A tensor of shape `(FreeDimension, *x.shape)`, without dynamic axes.

    Example:
        >>> C.reduce_sum(C.unpack_batch(C.input_variable(2)), axis=0).eval([[1, 2], [3, 4]])
        array([[4., 6.]], dtype=float32)
    """
    return apply(UNPACK_BATCH, x, name=name)
