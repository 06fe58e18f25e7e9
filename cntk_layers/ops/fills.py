"""Values that take only their shape and axes from an operand."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Op, Rule, cross_op, row_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Type
from cntk_layers.ops.rules import keep_padding, keep_shape
from cntk_layers.ragged import Context, Rows, Sparse


def define_fill_op(name: str, fill: Rule, **rules: Any) -> Op:
    """Define an op from `fill(shape, dtype, **attributes)`.

    Its one operand gives the type. Without an operand, the attributes `new_shape` and `new_data_type` do.
    """

    def lower(x: Any = None, *, new_shape: Any = None, new_data_type: Any = None, **attributes: Any) -> jax.Array:
        return fill(*((new_shape, new_data_type) if x is None else (x.shape, x.dtype)), **attributes)

    def specialize(*operands: Type, **attributes: Any) -> tuple[Op, dict[str, Any]]:
        """An operand of fixed shape need not be computed, so it ties nothing into a loop."""
        if not operands or operands[0].shape is None or min(operands[0].shape, default=0) < 0:
            return op, attributes
        return unread, {**attributes, "new_shape": operands[0].shape, "new_data_type": operands[0].dtype}

    op = row_op(
        name,
        shape=lambda *shapes, new_shape=None, **_: shapes[0] if shapes else new_shape,
        dtype=lambda *types, new_data_type=None, **_: types[0].dtype if types else new_data_type,
        padded=keep_padding,
        specialize=specialize,
        takes_sparse=(0,),
        **rules,
    )(lower)
    unread = dataclasses.replace(op, references=(0,))
    return op


CONSTANT_OP = define_fill_op("ConstantOp", lambda shape, dtype, fill_value: jnp.full(shape, fill_value, dtype))


def zeros_like(x: OperandLike, name: str = "") -> Function:
    """Zeros, with the shape and the dynamic axes of `x`.

    Args:
        x: Supplies the shape, element type and dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A tensor of the same type as `x`, which passes no gradient to it.

    Example:
        >>> C.zeros_like([5, 6]).eval()
        array([0., 0.], dtype=float32)
    """
    return apply(CONSTANT_OP, x, name=name, fill_value=0.0)


def ones_like(x: OperandLike, name: str = "") -> Function:
    """Ones, with the shape and the dynamic axes of `x`.

    Args:
        x: Supplies the shape, element type and dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A tensor of the same type as `x`, which passes no gradient to it.

    Example:
        >>> C.ones_like([5, 6]).eval()
        array([1., 1.], dtype=float32)
    """
    return apply(CONSTANT_OP, x, name=name, fill_value=1.0)


def _infer_matrix_axes(x: Type, **_: Any) -> tuple[Axis, ...] | None:
    if x.sequence_axis or (x.axes is not None and x.shape is not None and len(x.axes) + len(x.shape) != 2):
        raise ValueError("its operand must be a matrix: two static axes, or the batch axis and one static axis")
    return x.axes


@cross_op(
    "EyeLikeOp",
    shape=keep_shape,
    axes=_infer_matrix_axes,
    sparse=lambda x, sparse_output: sparse_output,
    takes_sparse=(0,),
)
def EYE_LIKE(context: Context, x: Rows, **_: Any) -> Rows:
    count, size = x.data.shape
    rows = jnp.arange(count, dtype=np.int32)[:, None]
    rows = x.layout.mask_padding(rows) if x.layout else rows
    return Rows(Sparse(jnp.minimum(rows, size - 1), (rows < size).astype(x.data.dtype), size), x.layout)


def eye_like(x: OperandLike, sparse_output: bool = True, name: str = "") -> Function:
    """Ones on the diagonal and zeros elsewhere, shaped like a matrix `x`, whose first axis may be the batch.

    Args:
        x: A tensor with two static axes, or with the batch axis and one static axis. Its values are not used.
        sparse_output: Whether the result stores only its non-zero elements.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.eye_like(np.ones((2, 3), np.float32), sparse_output=False).eval()
        array([[1., 0., 0.],
               [0., 1., 0.]], dtype=float32)
    """
    return apply(EYE_LIKE, x, name=name, sparse_output=bool(sparse_output))
