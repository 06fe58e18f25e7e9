"""Type rules and argument handling that several families of ops share."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.op import KEEP, Op, Rule, row_op
from cntk_layers.graph.types import InferredDimension, Shape, Type, broadcast_shapes, format_axes
from cntk_layers.ragged import HostRows


def keep_shape(shape: Shape, *_: Shape, **__: Any) -> Shape:
    return shape


def keep_padding(*_: Any, **__: Any) -> str:
    return KEEP


def drop_dynamic_axes(*_: Type, **__: Any) -> tuple[Axis, ...]:
    return ()


def first_is_sparse(x: Type, *_: Type, **__: Any) -> bool:
    return x.sparse


def resolve_by_broadcast(*shapes: Shape, **_: Any) -> list[Shape]:
    """An inferred dimension takes the size that the other operands have there."""
    full = broadcast_shapes(*shapes)
    return [
        tuple(max(size, 1) if own == InferredDimension and size != own else own for own, size in pairs)
        for pairs in (zip(shape, full[len(full) - len(shape) :], strict=True) for shape in shapes)
    ]


def guess_by_broadcast(inference_level: int, *shapes: Shape | None, **_: Any) -> Shape | None:
    """An unknown operand probably has the others' shape, unless they are scalars."""
    known = [shape for shape in shapes if shape is not None and InferredDimension not in shape]
    if known and (inference_level > 1 or any(size != 1 for shape in known for size in shape)):
        return broadcast_shapes(*known)
    return None


def elementwise(name: str, lower: Rule, **rules: Any) -> Op:
    """Define an op that works element by element, with NumPy's broadcasting."""
    shared = {"resolve": resolve_by_broadcast, "guess": guess_by_broadcast, "padded": keep_padding}
    return row_op(name, **{"shape": broadcast_shapes, **shared, **rules})(lower)


def get_static_index(axis: Any) -> int:
    """A static axis as an int, which may count from the end."""
    if isinstance(axis, Axis):
        return axis.static_axis_index()
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"an axis is an integer or an Axis, got {axis!r}")
    return int(axis)


def normalize_axis(axis: int, shape: Shape) -> int:
    """An axis counted from the start of `shape`."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"there is no axis {axis} in shape {shape}; axes do not count the batch or the sequence")
    return axis % len(shape)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """An option that is one value or a list of them, as a tuple."""
    return tuple(value) if isinstance(value, (list, tuple, range, np.ndarray)) else (value,)


def replace_axis_sizes(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with these sizes, or with none, in place of one axis."""
    index = normalize_axis(axis, shape)
    return (*shape[:index], *sizes, *shape[index + 1 :])


def pad_shape_to_rank(shape: Shape, rank: int) -> Shape:
    """`shape` with leading axes of size 1 added, as broadcasting does."""
    return (1,) * (rank - len(shape)) + shape


def sizes_differ(first: Shape, second: Shape) -> bool:
    """Whether two shapes cannot be equal, whatever their free and inferred dimensions turn out to be."""
    return len(first) != len(second) or any(a != b and min(a, b) >= 0 for a, b in zip(first, second, strict=True))


def infer_sequence_axes(x: Type, *_: Type, **__: Any) -> tuple[Axis, ...] | None:
    """The dynamic axes of an operand that must be a sequence."""
    if x.axes is not None and x.sequence_axis is None:
        raise RuntimeError("its operand has no sequence axis; declare the input with sequence.input_variable")
    return x.axes


def infer_per_sequence_axes(x: Type, *_: Type, **__: Any) -> tuple[Axis, ...] | None:
    """The dynamic axes that are left when a sequence becomes one sample."""
    axes = infer_sequence_axes(x)
    return axes and axes[:-1]


def require_outer_axes(operand: Type, sequence: Type, description: str) -> None:
    """Check that `operand` has one value, or one sequence, for each of the innermost sequences of `sequence`."""
    if operand.axes is None or sequence.axes is None or not (operand.is_nested or sequence.is_nested):
        return
    outer_axes = sequence.axes[:-1]
    if operand.axes[:-1] != outer_axes and operand.axes != outer_axes[: len(operand.axes)]:
        raise ValueError(
            f"{description} has the dynamic axes [{format_axes(operand.axes)}], which do not match the nesting of "
            f"[{format_axes(sequence.axes)}]"
        )


def require_same_outer_axes(first: Type, second: Type) -> None:
    """Check that the innermost sequences of two operands correspond."""
    if (first.is_nested or second.is_nested) and first.axes and second.axes and first.axes[:-1] != second.axes[:-1]:
        axes = " and ".join(f"[{format_axes(operand.axes)}]" for operand in (first, second))
        raise ValueError(f"its operands must be nested in the same outer axes, got the dynamic axes {axes}")


def reject_nested(*operands: Type | HostRows) -> None:
    if any(operand.is_nested for operand in operands):
        raise ValueError("it does not take nested sequences; reduce the inner axis first, as with Fold")
