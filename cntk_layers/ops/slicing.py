"""Cutting, joining and padding along static axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from cntk_layers.graph.axis import NEW_LEADING_AXIS, Axis
from cntk_layers.graph.function import Function, apply, combine
from cntk_layers.graph.op import KEEP, row_op
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import AxesLike, AxisLike, OperandLike
from cntk_layers.graph.types import FreeDimension, Shape, broadcast_shapes
from cntk_layers.graph.variable import as_variable
from cntk_layers.ops import sparsity
from cntk_layers.ops.composing import as_variables_defaulting_to_float32
from cntk_layers.ops.rules import as_tuple, get_static_index, normalize_axis, pad_shape_to_rank, replace_axis_sizes

Ints = tuple[int, ...]

CONSTANT_PAD, REFLECT_PAD, SYMMETRIC_PAD = range(3)
_PAD_MODES = {CONSTANT_PAD: "constant", REFLECT_PAD: "reflect", SYMMETRIC_PAD: "symmetric"}


def get_slice_range(size: int, begin: int, end: int, stride: int) -> range:
    """An end of 0 means the end of the axis, and a negative stride walks the same range backwards."""
    return range(size)[begin : end or None][::stride]


def _infer_slice_shape(x: Shape, *, axes: Ints, begins: Ints, ends: Ints, strides: Ints) -> Shape:
    sizes = list(x)
    for axis, begin, end, stride in zip(axes, begins, ends, strides, strict=True):
        size = sizes[normalize_axis(axis, x)]
        if size >= 0:
            sizes[axis] = len(get_slice_range(size, begin, end, stride))
            if not sizes[axis] or max(abs(begin), abs(end)) > size:
                raise RuntimeError(f"range {begin}:{end} does not fit axis {axis} of shape {x}")
        elif 0 <= begin < end:
            sizes[axis] = len(range(begin, end, abs(stride)))
        else:
            sizes[axis] = FreeDimension
    return tuple(sizes)


def _get_slice_padding_rule(free_axis: int, x: Shape, *, axes: Ints, **_: Any) -> str | None:
    return None if any(normalize_axis(axis, x) == free_axis for axis in axes) else KEEP


@row_op("Slice", shape=_infer_slice_shape, padded=_get_slice_padding_rule)
def SLICE(x: jax.Array, *, axes: Ints, begins: Ints, ends: Ints, strides: Ints) -> jax.Array:
    _infer_slice_shape(x.shape, axes=axes, begins=begins, ends=ends, strides=strides)  # Free sizes are known only now.
    for axis, begin, end, stride in zip(axes, begins, ends, strides, strict=True):
        indices, axis = get_slice_range(x.shape[axis], begin, end, stride), normalize_axis(axis, x.shape)
        low, high = sorted((indices[0], indices[-1]))
        x = jax.lax.slice_in_dim(x, low, high + 1, abs(stride), axis)
        x = x if stride > 0 else jnp.flip(x, axis)
    return x


def slice(
    x: OperandLike,
    axis: AxesLike,
    begin_index: int | Sequence[int],
    end_index: int | Sequence[int],
    strides: int | Sequence[int] | None = None,
    name: str = "",
) -> Function:
    """A range along one static axis, or along each of a list of axes. For steps, see `sequence.slice`.

    Args:
        x: A tensor of any shape.
        axis: One static axis, or a list of them.
        begin_index: The first index for each axis; a negative one counts from the end.
        end_index: The exclusive end for each axis. 0 is the end of the axis, and a negative one counts from there.
        strides: The step for all axes or for each; by default, 1. A negative stride traverses the same range backwards.
        name: The name of the new node.

    Returns:
        A tensor with the rank and dynamic axes of `x`.

    Example:
        >>> C.slice([1, 2, 3, 4], 0, 1, 3).eval()
        array([2., 3.], dtype=float32)
    """
    axes = as_tuple(axis)
    if any(isinstance(item, Axis) and not item.is_static_axis for item in axes):
        raise RuntimeError(f"slice cuts static axes, got {axis}; for steps, use sequence.slice")
    strides = 1 if strides is None else strides
    begins, ends, steps = (tuple(map(operator.index, as_tuple(v))) for v in (begin_index, end_index, strides))
    steps = steps * len(axes) if len(steps) == 1 else steps
    if not len(axes) == len(begins) == len(ends) == len(steps):
        raise ValueError("slice needs as many begin indices, end indices and strides as axes")
    if 0 in steps:
        raise RuntimeError("the stride of a slice cannot be 0")
    return apply(SLICE, x, name=name, axes=tuple(map(get_static_index, axes)), begins=begins, ends=ends, strides=steps)


def _get_spliced_shapes(shapes: tuple[Shape, ...], axis: int | None) -> tuple[list[Shape], int]:
    """Each operand's shape once broadcast, and the joined axis. A negative axis may add leading axes; None adds one."""
    rank = max(map(len, shapes))
    axis = -rank - 1 if axis is None else axis
    full = [pad_shape_to_rank(shape, max(rank, -axis)) for shape in shapes]
    index = normalize_axis(axis, full[0])
    try:
        others = broadcast_shapes(*(replace_axis_sizes(shape, index, 1) for shape in full))
    except RuntimeError:
        raise ValueError(f"shapes {', '.join(map(str, shapes))} differ along an axis other than {axis}") from None
    return [replace_axis_sizes(others, index, shape[index]) for shape in full], index


def _infer_spliced_shape(*shapes: Shape, axis: int | None) -> Shape:
    parts, index = _get_spliced_shapes(shapes, axis)
    sizes = [part[index] for part in parts]
    return replace_axis_sizes(parts[0], index, sum(sizes) if min(sizes) >= 0 else min(sizes))


def _get_splice_padding_rule(free_axis: int, *shapes: Shape, axis: int | None) -> str | None:
    parts, index = _get_spliced_shapes(shapes, axis)
    return KEEP if all(part[index] >= 0 for part in parts) else None


class _Every(tuple[int, ...]):
    """The positions of any number of operands."""

    def __contains__(self, index: object) -> bool:
        return True


@row_op("Splice", shape=_infer_spliced_shape, padded=_get_splice_padding_rule, takes_sparse=_Every())
def SPLICE(*operands: Any, axis: int | None) -> Any:
    shapes, index = _get_spliced_shapes(tuple(operand.shape for operand in operands), axis)
    return sparsity.concatenate(list(map(sparsity.broadcast_to, operands, shapes)), index)


def splice(*inputs: OperandLike, **kw_axis_name: AxisLike | str) -> Function:
    """Join the inputs along `axis`, by default the last. The other axes broadcast.

    Args:
        *inputs: One or more tensors, as separate arguments.
        **kw_axis_name: `axis`, the static axis to join along, and `name`, the name of the new node.
            `axis=Axis.new_leading_axis()` stacks the inputs along a new first axis.

    Returns:
        A tensor whose size along `axis` is the sum of the inputs' sizes, with the dynamic axes of the inputs.

    Example:
        >>> C.splice([1, 2], [3], axis=0, name="joined").eval()
        array([1., 2., 3.], dtype=float32)
    """
    if set(kw_axis_name) - {"axis", "name"}:
        raise TypeError(f"splice takes no options but axis and name, got {sorted(kw_axis_name)}")
    axis, name = kw_axis_name.get("axis", -1), cast(str, kw_axis_name.get("name", ""))
    if not inputs:
        raise ValueError("splice needs at least one input")
    if any(isinstance(item, (list, tuple)) and any(isinstance(v, Operand) for v in item) for item in inputs):
        raise TypeError("splice takes its inputs one by one; write splice(*inputs)")
    if len(inputs) == 1:
        return combine(as_variable(inputs[0]), name=name)
    index = None if axis == NEW_LEADING_AXIS else get_static_index(axis)
    return apply(SPLICE, *as_variables_defaulting_to_float32(*inputs), name=name, axis=index)


def _infer_pad_shape(x: Shape, *, padding_head: Ints, padding_foot: Ints, padding_mode: int, **_: Any) -> Shape:
    if len(padding_head) != len(x):
        raise RuntimeError(f"the pattern needs a pair for each axis of shape {x}, got {len(padding_head)}")
    axes = list(zip(x, padding_head, padding_foot, strict=True))
    for size, *added in axes:
        if padding_mode != CONSTANT_PAD and 0 <= size < max(added) + (padding_mode == REFLECT_PAD):
            raise RuntimeError(f"an axis of size {size} is too short to mirror {max(added)} elements")
    return tuple(size + head + foot if size >= 0 else size for size, head, foot in axes)


def _get_pad_padding_rule(axis: int, x: Shape, *, padding_head: Ints, padding_foot: Ints, **_: Any) -> str | None:
    return None if padding_head[axis] or padding_foot[axis] else KEEP


@row_op("Pad", shape=_infer_pad_shape, padded=_get_pad_padding_rule)
def PAD(
    x: jax.Array, *, padding_head: Ints, padding_foot: Ints, padding_mode: int, padding_constant_value: float
) -> jax.Array:
    options = {"constant_values": padding_constant_value} if padding_mode == CONSTANT_PAD else {}
    pattern = list(zip(padding_head, padding_foot, strict=True))
    return jnp.pad(x, pattern or 0, _PAD_MODES[padding_mode], **options)


def pad(
    x: OperandLike,
    pattern: Sequence[Sequence[int]],
    mode: int = CONSTANT_PAD,
    constant_value: float = 0,
    name: str = "",
) -> Function:
    """Add elements before and after a sample along each static axis.

    Args:
        x: A tensor of any shape.
        pattern: A pair (before, after) of element counts for each static axis.
        mode: `CONSTANT_PAD`, or mirror the sample without its edge (`REFLECT_PAD`) or with it (`SYMMETRIC_PAD`).
        constant_value: The value that `CONSTANT_PAD` adds.
        name: The name of the new node.

    Returns:
        A tensor of size `before + size + after` along each static axis, with the dynamic axes of `x`.

    Example:
        >>> C.pad([1, 2, 3], [(1, 2)], C.REFLECT_PAD).eval()
        array([2., 1., 2., 3., 2., 1.], dtype=float32)
    """
    pairs = [tuple(map(operator.index, as_tuple(pair))) for pair in pattern]
    if any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(f"the pattern of pad is a list of pairs of sizes, none negative; got {pattern}")
    if mode not in _PAD_MODES:
        raise ValueError(f"the mode of pad is CONSTANT_PAD, REFLECT_PAD or SYMMETRIC_PAD, got {mode!r}")
    sizes = {"padding_head": tuple(head for head, _ in pairs), "padding_foot": tuple(foot for _, foot in pairs)}
    return apply(PAD, x, name=name, **sizes, padding_mode=int(mode), padding_constant_value=float(constant_value))
