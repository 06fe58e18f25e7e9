"""Ops that compute with the sizes of a minibatch, and move sequences to and from a padded axis.

A size is an `expression` over `symbols`. Symbol n is the size of axis `source_axes[n]` of operand n.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS, Axis
from cntk_layers.graph.op import Check, cross_op
from cntk_layers.graph.types import FreeDimension, Type
from cntk_layers.ops.onnx.size_expressions import evaluate_expression
from cntk_layers.ops.rules import drop_dynamic_axes, elementwise, infer_per_sequence_axes, reject_nested
from cntk_layers.ops.sequence.conversions import TO_SEQUENCE_LIKE
from cntk_layers.ops.sequence.lengths import compute_step_indices, require_sequence_starts
from cntk_layers.ragged import Context, HostRows, Plan, Rows, take, where_rows

#: Values of `source_axes` besides static axes. The first is the batch axis of a graph that unpacks it.
SOURCE_UNPACKED_BATCH_AXIS, SOURCE_BATCH_AXIS, SOURCE_SEQUENCE_AXIS = -3, -2, -1
#: float32 represents every index below this.
MAX_AXIS_SIZE = 2**24
_MIN_PADDED_LENGTH = 8


def _measure_axis(x: HostRows, axis: int) -> np.ndarray:
    if axis == SOURCE_SEQUENCE_AXIS:
        require_sequence_starts(x.continues)
        return x.lengths
    return np.array([x.items if axis < 0 else x.fetch().shape[1 + axis]])


def _evaluate_sizes(
    *sources: HostRows, expression: str, symbols: tuple[str, ...], source_axes: tuple[int, ...], **_: Any
) -> np.ndarray:
    """One size for each sequence, or a single one if no symbol is a sequence length."""
    reject_nested(*sources)
    columns = np.broadcast_arrays(*map(_measure_axis, sources, source_axes))
    for symbol, column in zip(symbols, columns, strict=True):
        if not column.all():
            raise ValueError(f"the axis '{symbol}' is empty, and the model computes with its size")
    rows = np.transpose(columns).tolist()
    try:
        sizes = [evaluate_expression(expression, dict(zip(symbols, row, strict=True))) for row in rows]
    except ZeroDivisionError:
        raise ValueError(f"the size {expression} divides by zero") from None
    if max(map(abs, sizes)) >= 2**31:
        raise ValueError(f"the size {expression} is {max(sizes, key=abs)}, which exceeds 32 bits")
    return np.array(sizes)


def _evaluate_axis_sizes(*sources: HostRows, expression: str, **attributes: Any) -> np.ndarray:
    sizes = _evaluate_sizes(*sources, expression=expression, **attributes)
    if not 0 <= sizes.min() <= sizes.max() <= MAX_AXIS_SIZE:
        raise ValueError(f"an axis of size {expression} must have 0 to {MAX_AXIS_SIZE} elements, got {sizes}")
    return sizes


def _plan_size(*sources: HostRows, **attributes: Any) -> Plan:
    sizes = _evaluate_sizes(*sources, **attributes)
    return Plan(rows=sizes) if SOURCE_SEQUENCE_AXIS in attributes["source_axes"] else Plan(static=int(sizes[0]))


def _infer_size_axes(*_: Type, source_axes: tuple[int, ...], **__: Any) -> tuple[Axis, ...]:
    return (BATCH_AXIS,) if SOURCE_SEQUENCE_AXIS in source_axes else ()


_SIZE_RULES = {
    "couples_items": True,
    "dtype": lambda *_, new_data_type, **__: new_data_type,
    # Every operand is a reference.
    "references": range(2**16),
    "differentiable": False,
}


@cross_op("OnnxSize", shape=lambda *_, **__: (), axes=_infer_size_axes, plan=_plan_size, **_SIZE_RULES)
def SIZE(context: Context, *_: None, new_data_type: type[np.floating], **__: Any) -> Rows:
    return Rows(jnp.asarray(context.planned if context.layout else context.static, new_data_type), context.layout)


@cross_op(
    "OnnxRange",
    shape=lambda *_, **__: (FreeDimension,),
    axes=drop_dynamic_axes,
    plan=lambda *sources, **attributes: Plan(static=int(_evaluate_axis_sizes(*sources, **attributes)[0])),
    **_SIZE_RULES,
)
def RANGE(context: Context, *_: None, new_data_type: type[np.floating], **__: Any) -> Rows:
    """0, 1, ... along a free dimension of this size."""
    return Rows(jnp.arange(context.static, dtype=new_data_type), None)


def _plan_sequence_range(*sources: HostRows, **attributes: Any) -> Plan:
    lengths = _evaluate_axis_sizes(*sources, **attributes)
    return Plan(lengths=lengths, rows=compute_step_indices(lengths))


@cross_op(
    "OnnxSequenceRange",
    shape=lambda *_, **__: (),
    axes=lambda *_, expression, **__: (BATCH_AXIS, Axis(f"length {expression}")),
    plan=_plan_sequence_range,
    new_layout=True,
    **_SIZE_RULES,
)
def SEQUENCE_RANGE(context: Context, *_: None, new_data_type: type[np.floating], **__: Any) -> Rows:
    """0, 1, ... along a new sequence axis of this length."""
    return Rows(context.planned.astype(new_data_type), context.layout)


@cross_op(
    "OnnxItemIndex",
    shape=lambda x: (),
    dtype=lambda x: np.float32,
    references=(0,),
    differentiable=False,
    couples_items=True,
)
def ITEM_INDEX(context: Context, x: None) -> Rows:
    """0, 1, ... along the batch axis."""
    return Rows(context.layout.mask_padding(jnp.arange(context.layout.capacity, dtype=np.float32)), context.layout)


_OWN_ITEM_CHECK = Check("an index is out of range, or selects from another item of the minibatch", 0, lambda x: x < 0)
#: Passes on indices into an item's own elements. A negative one marks an index that lay outside them.
REQUIRE_OWN_ITEM = elementwise("OnnxRequireOwnItem", lambda x: x, check=_OWN_ITEM_CHECK)


def _plan_padded_length(x: HostRows, **_: Any) -> Plan:
    """Two lengths in each doubling, since each one is compiled anew."""
    longest = max(int(x.lengths.max(initial=0)), _MIN_PADDED_LENGTH)
    unit = 2 ** (longest.bit_length() - 2)
    return Plan(static=longest + -longest % unit)


@cross_op(
    "OnnxPadSequence",
    shape=lambda x, **_: (FreeDimension, *x),
    axes=infer_per_sequence_axes,
    plan=_plan_padded_length,
    couples_items=True,
    whole_sequence_operands=(0,),
)
def PAD_SEQUENCE(context: Context, x: Rows, *, padding_value: float) -> Rows:
    """As `sequence.unpack`, but the new axis may be longer than the longest sequence."""
    steps = jnp.arange(context.static)
    is_valid = steps < x.layout.lengths[:, None]
    rows = take(x.data, jnp.where(is_valid, x.layout.starts[:, None] + steps, 0))
    return Rows(where_rows(is_valid, rows, padding_value), context.layout)


#: Undoes `PAD_SEQUENCE`: `to_sequence_like` without the plan that compiles each longest length anew.
UNPAD_SEQUENCE = cross_op(
    "OnnxUnpadSequence",
    shape=TO_SEQUENCE_LIKE.shape,
    axes=TO_SEQUENCE_LIKE.axes,
    dtype=lambda x, like: x.dtype,
    references=(1,),
    whole_sequence_operands=(1,),
)(TO_SEQUENCE_LIKE.lower)


@cross_op(
    "OnnxToBatchLike",
    shape=lambda x, like: x[1:],
    axes=lambda x, like: (BATCH_AXIS,),
    dtype=lambda x, like: x.dtype,
    references=(1,),
)
def TO_BATCH_LIKE(context: Context, x: Rows, like: None) -> Rows:
    """Undoes `unpack_batch`. Unlike `to_batch`, it need not compute `x` ahead of the step to learn its size."""
    return Rows(take(x.data, context.layout.mask_padding(jnp.arange(context.layout.capacity))), context.layout)
