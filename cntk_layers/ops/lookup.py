"""Ops whose operand holds indices."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply, as_variables
from cntk_layers.graph.op import KEEP, Check, row_op
from cntk_layers.graph.type_aliases import AxisLike, OperandLike
from cntk_layers.graph.types import UNKNOWN_SHAPE, Shape
from cntk_layers.ops.composing import block
from cntk_layers.ops.rules import get_static_index, keep_padding, normalize_axis, replace_axis_sizes
from cntk_layers.ops.shaping import swapaxes
from cntk_layers.ragged import Sparse, dense


def _as_indices(x: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Truncated indices, with 0 in place of those that are out of range; and where they were in range."""
    indices = x.astype(np.int32)
    in_range = (x > -1) & (indices < size)
    return jnp.where(in_range, indices, 0), in_range


def _infer_one_hot_shape(x: Shape, *, num_classes: int, axis: int, **_: Any) -> Shape:
    index = normalize_axis(axis, (*x, num_classes))
    return (*x[:index], num_classes, *x[index:])


@row_op("OneHotOp", shape=_infer_one_hot_shape, sparse=lambda x, sparse_output, **_: sparse_output, padded=keep_padding)
def ONE_HOT(x: jax.Array, *, num_classes: int, axis: int, **_: Any) -> Any:
    indices, in_range = _as_indices(x[..., None], num_classes)
    vectors = Sparse(indices, (in_range & (x[..., None] >= 0)).astype(x.dtype), num_classes)
    return vectors if axis in (-1, x.ndim) else jnp.moveaxis(dense(vectors), -1, axis)


def one_hot(
    x: OperandLike, num_classes: int, sparse_output: bool = False, axis: AxisLike = -1, name: str = ""
) -> Function:
    """Each index becomes a vector with a 1 there, along a new axis. An index out of range gives zeros.

    Args:
        x: Class indices from 0, of any shape. Fractions are truncated.
        num_classes: The size of the new axis.
        sparse_output: Whether the result stores only its non-zero elements.
        axis: The index of the new axis among the static axes of the result.
        name: The name of the new node.

    Returns:
        A tensor with the dynamic axes of `x`; by default, of shape `(*x.shape, num_classes)`.

    Example:
        >>> C.one_hot([2, 0], 3).eval()
        array([[0., 0., 1.],
               [1., 0., 0.]], dtype=float32)
    """
    if num_classes < 1:
        raise ValueError(f"one_hot needs at least one class, got {num_classes}")
    options = {"num_classes": int(num_classes), "sparse_output": bool(sparse_output), "axis": get_static_index(axis)}
    return apply(ONE_HOT, x, name=name, **options)


def _is_past_the_end(reference: jax.Array, indices: jax.Array, *, axis: int) -> jax.Array:
    return indices.astype(jnp.promote_types(indices.dtype, np.float32)) >= reference.shape[axis]


@row_op(
    "Gather",
    shape=lambda reference, indices, axis: replace_axis_sizes(reference, axis, *indices),
    # Indices keep their own precision: float16 counts only to 2048.
    dtype=lambda reference, indices, **_: reference.dtype,
    padded=lambda free_axis, reference, indices, axis: KEEP if reference[axis] >= 0 else None,
    check=Check("an index is past the end of the axis that it selects from", 1, _is_past_the_end),
    reversed_operands=True,
)
def GATHER(reference: jax.Array, indices: jax.Array, *, axis: int) -> jax.Array:
    axis = normalize_axis(axis, reference.shape)
    integer_indices, in_range = _as_indices(indices, reference.shape[axis])
    in_range = in_range.reshape(in_range.shape + (1,) * (reference.ndim - 1 - axis))
    return jnp.where(in_range, jnp.take(reference, integer_indices, axis, mode="clip"), 0)


def gather(reference: OperandLike, indices: OperandLike, axis: AxisLike | None = None, name: str = "") -> Function:
    """The entries of `reference` at `indices` along an axis, by default the first.

    Args:
        reference: The table to select from.
        indices: Indices from 0, of any shape. A negative index gives zeros, and one past the end is an error.
        axis: The static axis to index. As in CNTK, it is swapped with the first before the lookup and back after it, so
            only a vector of indices leaves the axes in NumPy's order.
        name: The name of the new node.

    Returns:
        A tensor with the dynamic axes of the operands; by default, of shape `(*indices.shape, *reference.shape[1:])`.

    Example:
        >>> C.gather([[1, 2], [3, 4], [5, 6]], [2, 0]).eval()
        array([[5., 6.],
               [1., 2.]], dtype=float32)
    """
    index = 0 if axis is None else get_static_index(axis)
    reference, indices = as_variables([reference, indices])
    if index == 0 or (len(indices.shape) == 1 and indices.shape != UNKNOWN_SHAPE):
        return apply(GATHER, reference, indices, name=name, axis=index)

    def build_formula(table: Any, table_indices: Any) -> Function:
        return swapaxes(gather(swapaxes(table, 0, index), table_indices), 0, index)

    return block("GatherOp", build_formula, reference, indices, name=name, axis=index)
