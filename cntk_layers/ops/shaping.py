"""Ops that rearrange a sample's axes."""

from __future__ import annotations

import math
from typing import Any

import jax

from cntk_layers.graph.axis import NEW_LEADING_AXIS
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import KEEP, Op, row_op
from cntk_layers.graph.type_aliases import AxesLike, AxisLike, OperandLike, ShapeLike
from cntk_layers.graph.types import FreeDimension, InferredDimension, Shape, Type, as_shape
from cntk_layers.ops import sparsity
from cntk_layers.ops.composing import block
from cntk_layers.ops.rules import as_tuple, get_static_index, keep_padding, normalize_axis, pad_shape_to_rank

Ints = tuple[int, ...]


def _get_replaced_range(x: Shape, begin_axis: int | None, end_axis: int | None) -> tuple[int, int]:
    """Bounds are as in a Python slice, except that None is always the end."""
    bounds = [len(x) if axis is None else axis + len(x) if axis < 0 else axis for axis in (begin_axis, end_axis)]
    if not 0 <= bounds[0] <= bounds[1] <= len(x):
        raise ValueError(f"shape {x} has no range of axes from {begin_axis} to {end_axis}")
    return bounds[0], bounds[1]


def _infer_reshaped_shape(x: Shape, *, new_shape: Shape, begin_axis: int | None, end_axis: int | None) -> Shape:
    begin, end = _get_replaced_range(x, begin_axis, end_axis)
    old = x[begin:end]
    known_size = math.prod(size for size in new_shape if size >= 0)
    if min(old, default=0) < 0:
        rest = min(old)
    else:
        rest, left_over = divmod(math.prod(old), known_size or 1)
        if left_over or not known_size or (rest != 1 and min(new_shape, default=0) >= 0):
            raise ValueError(f"the {math.prod(old)} elements of shape {old} do not fill shape {new_shape}")
    return (*x[:begin], *(size if size >= 0 else rest for size in new_shape), *x[end:])


def _get_reshape_padding_rule(axis: int, x: Shape, *, new_shape: Shape, begin_axis: Any, end_axis: Any) -> str | None:
    """The free axis survives outside the replaced range, or where it has as many elements on either side."""
    begin, end = _get_replaced_range(x, begin_axis, end_axis)
    if not begin <= axis < end:
        return KEEP
    open_axis = next((index for index, size in enumerate(new_shape) if size < 0), None)
    if open_axis is None:
        return None
    sides = (x[begin:axis], new_shape[:open_axis]), (x[axis + 1 : end], new_shape[open_axis + 1 :])
    return KEEP if all(math.prod(old) == math.prod(new) for old, new in sides) else None


def _guess_reshaped_shape(
    inference_level: int, x: None, *, new_shape: Shape, begin_axis: Any, end_axis: Any
) -> Shape | None:
    return new_shape if (begin_axis, end_axis) == (0, None) and min(new_shape, default=0) >= 0 else None


@row_op(
    "Reshape",
    shape=_infer_reshaped_shape,
    guess=_guess_reshaped_shape,
    padded=_get_reshape_padding_rule,
    takes_sparse=(0,),
)
def RESHAPE(x: Any, **attributes: Any) -> Any:
    return sparsity.reshape(x, _infer_reshaped_shape(x.shape, **attributes))


def _get_boundary(axis: Any) -> int | None:
    return None if axis is None or axis == NEW_LEADING_AXIS else get_static_index(axis)


def _get_boundary_after(axis: Any) -> int | None:
    index = get_static_index(axis)
    return 0 if axis == NEW_LEADING_AXIS else None if index == -1 else index + 1


def reshape(
    x: OperandLike,
    shape: ShapeLike,
    begin_axis: AxisLike | None = None,
    end_axis: AxisLike | None = None,
    name: str = "",
) -> Function:
    """The same elements, in row-major order, in another shape.

    Args:
        x: A tensor of any shape. Its dynamic axes are not affected.
        shape: The new sizes. One may be -1, and is then computed from the element count.
        begin_axis: The first static axis that `shape` replaces; by default, 0.
        end_axis: The exclusive end of the replaced axes; by default, the rank of `x`.
        name: The name of the new node.

    Returns:
        A tensor of shape `(*x.shape[:begin_axis], *shape, *x.shape[end_axis:])`.

    Example:
        >>> C.reshape(C.input_variable((2, 3, 4)), (-1, 2), begin_axis=1).shape
        (2, 6, 2)
    """
    new_shape = as_shape(shape)
    open_sizes = [size for size in new_shape if size < 0]
    if len(open_sizes) > 1 or not {*open_sizes} <= {InferredDimension, FreeDimension}:
        raise ValueError(f"reshape can work out only one size, written as -1; got {new_shape}")
    bounds = {"begin_axis": 0 if begin_axis is None else _get_boundary(begin_axis), "end_axis": _get_boundary(end_axis)}
    return apply(RESHAPE, x, name=name, new_shape=new_shape, **bounds)


def _replace_axes(x: Any, size: int, begin_axis: int | None, end_axis: int | None) -> Function:
    return apply(RESHAPE, x, new_shape=(size,), begin_axis=begin_axis, end_axis=end_axis)


def expand_dims(x: OperandLike, axis: AxisLike, name: str = "") -> Function:
    """A new axis of size 1 *after* `axis`. Negative axes work as in NumPy; others are one further along.

    Args:
        x: A tensor of any shape. Its dynamic axes are not affected.
        axis: The static axis that the new one follows. `Axis.new_leading_axis()` makes the new one the first.
        name: The name of the new node.

    Returns:
        A tensor with one more static axis than `x`.

    Example:
        >>> x = C.input_variable((2, 3))
        >>> C.expand_dims(x, 0).shape, C.expand_dims(x, -1).shape, C.expand_dims(x, -3).shape
        ((2, 1, 3), (2, 3, 1), (1, 2, 3))
    """
    boundary = _get_boundary_after(axis)
    return block(
        "ExpandDims", lambda a: _replace_axes(a, 1, boundary, boundary), x, name=name, axis=get_static_index(axis)
    )


def flatten(x: OperandLike, axis: AxisLike | None = None, name: str = "") -> Function:
    """A matrix whose rows count the first `axis` axes, and whose columns count the rest.

    Args:
        x: A tensor of any shape. Its dynamic axes are not affected.
        axis: The first static axis that the columns count; by default, 0. A negative axis is the last one that the rows
            count.
        name: The name of the new node.

    Returns:
        A tensor of shape `(rows, columns)`, with as many elements as a sample of `x`.

    Example:
        >>> x = C.input_variable((2, 3, 4))
        >>> C.flatten(x).shape, C.flatten(x, 2).shape
        ((1, 24), (6, 4))
    """
    index = 0 if axis is None else get_static_index(axis)
    boundary = index if index >= 0 else _get_boundary_after(index)

    def build_formula(a: Any) -> Function:
        return _replace_axes(_replace_axes(a, InferredDimension, boundary, None), InferredDimension, 0, -1)

    return block("Flatten", build_formula, x, name=name, axis=index)


def _get_squeezed_axes(x: Shape, axes: Ints | None) -> Ints:
    if axes is None:
        return tuple(axis for axis, size in enumerate(x) if size == 1)
    return tuple(normalize_axis(axis, x) for axis in axes)


def _infer_squeezed_shape(x: Shape, *, axes: Ints | None) -> Shape:
    dropped = _get_squeezed_axes(x, axes)
    if any(x[axis] > 1 for axis in dropped):
        raise RuntimeError(f"only axes of size 1 can be squeezed, got axes {axes} of shape {x}")
    return tuple(size for axis, size in enumerate(x) if axis not in dropped)


def _squeeze_declared_axes(x: Type, *, axes: Ints | None) -> tuple[Op, dict[str, Any]]:
    """A free axis stays, even in a minibatch where it has size 1."""
    return SQUEEZE, {"axes": axes if x.shape is None else _get_squeezed_axes(x.shape, axes)}


def _get_squeeze_padding_rule(axis: int, x: Shape, *, axes: Ints | None) -> str | None:
    return None if axis in _get_squeezed_axes(x, axes) else KEEP


@row_op(
    "Squeeze",
    shape=_infer_squeezed_shape,
    padded=_get_squeeze_padding_rule,
    specialize=_squeeze_declared_axes,
    takes_sparse=(0,),
)
def SQUEEZE(x: Any, *, axes: Ints | None) -> Any:
    return sparsity.reshape(x, _infer_squeezed_shape(x.shape, axes=axes))


def squeeze(x: OperandLike, axes: AxesLike | None = None, name: str = "") -> Function:
    """Drop the given axes, which must have size 1; by default, all static axes that do.

    Args:
        x: A tensor of any shape. Its dynamic axes are not affected.
        axes: One static axis or a list. None selects every axis of size 1, but no free dimension.
        name: The name of the new node.

    Returns:
        A tensor with the elements of `x` and its remaining static axes.

    Example:
        >>> C.squeeze(C.input_variable((1, 3, 1))).shape
        (3,)
    """
    return apply(SQUEEZE, x, name=name, axes=None if axes is None else tuple(map(get_static_index, as_tuple(axes))))


def _get_permutation(x: Shape, perm: Ints | None = None, axis1: int = 0, axis2: int = 0) -> list[int]:
    """The order of the result's axes. A short `perm` moves the last axes, and a swap may add leading ones."""
    if perm is not None:
        if len(perm) > len(x):
            raise ValueError(f"the permutation {perm} has more axes than shape {x}")
        unmoved = len(x) - len(perm)
        return [*range(unmoved), *(unmoved + axis for axis in perm)]
    first, second = (axis if axis < 0 else normalize_axis(axis, x) - len(x) for axis in (axis1, axis2))
    order = list(range(max(len(x), -first, -second)))
    order[first], order[second] = order[second], order[first]
    return order


def _infer_transposed_shape(x: Shape, **attributes: Any) -> Shape:
    order = _get_permutation(x, **attributes)
    return tuple(pad_shape_to_rank(x, len(order))[axis] for axis in order)


@row_op("TransposeAxes", shape=_infer_transposed_shape, padded=keep_padding)
def TRANSPOSE(x: jax.Array, **attributes: Any) -> jax.Array:
    order = _get_permutation(x.shape, **attributes)
    return x.reshape(pad_shape_to_rank(x.shape, len(order))).transpose(order)


def transpose(x: OperandLike, perm: AxesLike, name: str = "") -> Function:
    """Reorder the static axes: axis i of the result is axis `perm[i]` of `x`.

    Args:
        x: A tensor of any shape. Its dynamic axes are not affected.
        perm: A permutation of the static axes. One that is shorter than the rank of `x` permutes the last axes.
        name: The name of the new node.

    Returns:
        A tensor with the sizes of `x` in the order of `perm`.

    Example:
        >>> C.transpose(C.input_variable((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    axes = [get_static_index(axis) for axis in as_tuple(perm)]
    order = tuple(axis + len(axes) if axis < 0 else axis for axis in axes)
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"a permutation names each axis once, got {perm}")
    return apply(TRANSPOSE, x, name=name, perm=order)


def swapaxes(x: OperandLike, axis1: AxisLike = 0, axis2: AxisLike = 1, name: str = "") -> Function:
    """Exchange two static axes.

    Args:
        x: A tensor of any shape. Its dynamic axes are not affected.
        axis1: A static axis; a negative index counts from the end.
        axis2: The static axis to exchange it with.
        name: The name of the new node.

    Returns:
        A tensor with the shape of `x`, but with those two sizes exchanged.

    Example:
        >>> C.swapaxes(C.input_variable((2, 3, 4)), 0, -1).shape
        (4, 3, 2)
    """
    return apply(TRANSPOSE, x, name=name, axis1=get_static_index(axis1), axis2=get_static_index(axis2))
