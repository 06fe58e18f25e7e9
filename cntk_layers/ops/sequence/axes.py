"""Ops that move values between dynamic axes, or between dynamic and static ones."""

from __future__ import annotations

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op, row_op
from cntk_layers.graph.options import default_override_or, get_default_override
from cntk_layers.graph.type_aliases import DTypeLike, OperandLike, ShapeLike
from cntk_layers.graph.types import FreeDimension, Shape, Type
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.composing import block
from cntk_layers.ops.rules import first_is_sparse, keep_padding, keep_shape
from cntk_layers.ops.sequence.lengths import infer_reduced_axes
from cntk_layers.ragged import Context, HostRows, Plan, Rows, Sparse, dense, take, where_rows


def input_variable(
    shape: ShapeLike,
    dtype: DTypeLike | default_override_or = default_override_or(np.float32),
    needs_gradient: bool = False,
    is_sparse: bool = False,
    sequence_axis: Axis = SEQUENCE_AXIS,
    name: str = "",
    *,
    nested: bool | Axis = False,
) -> Variable:
    """An input that is fed a sequence of samples, of any length, for each item of a minibatch.

    Args:
        shape: The shape of one step, without the batch and sequence axes.
        dtype: The element type; float32 unless `default_options` sets another.
        needs_gradient: Whether `grad` and `backward` compute a gradient for this input.
        is_sparse: Whether the data stores only its non-zero elements, as suits one-hot words.
        sequence_axis: Inputs that share this axis must have equal lengths. Give others an `Axis` of their own.
        name: The name by which a feed or `find_by_name` can refer to the input.
        nested: Whether each step along `sequence_axis` is itself a sequence of samples, as a word is one of
            characters. Nested inputs share that inner axis too, unless this is an `Axis` of their own.

    Returns:
        An input of shape `shape`, with the batch axis, `sequence_axis` and, if it is nested, the inner axis.

    Example:
        >>> C.sequence.input_variable(3, name="x")
        Input('x', [#, *], [3])
        >>> C.sequence.input_variable(26, is_sparse=True, nested=True, name="characters")
        Input('characters', [#, *, *], [26])
    """
    dtype = get_default_override(input_variable, dtype=dtype)
    if not (isinstance(nested, bool) or (isinstance(nested, Axis) and nested.is_sequence_axis)):
        raise TypeError(
            f"nested is True, False or a sequence axis such as Axis('characters'), got {nested!r}; for deeper "
            "nesting, use input_variable(**Sequence[Sequence[Sequence[Tensor[n]]]])"
        )
    inner_axes = (nested,) if isinstance(nested, Axis) else (SEQUENCE_AXIS,) * nested
    return Variable(shape, dtype, needs_gradient, is_sparse, (BATCH_AXIS, sequence_axis, *inner_axes), name)


def input(
    shape: ShapeLike,
    dtype: DTypeLike | default_override_or = default_override_or(np.float32),
    needs_gradient: bool = False,
    is_sparse: bool = False,
    sequence_axis: Axis = SEQUENCE_AXIS,
    name: str = "",
) -> Variable:
    """The former name of `input_variable`.

    Args:
        shape: The shape of one step, without the batch and sequence axes.
        dtype: The element type; float32 unless `default_options` sets another.
        needs_gradient: Whether `grad` and `backward` compute a gradient for this input.
        is_sparse: Whether the data stores only its non-zero elements, as suits one-hot words.
        sequence_axis: Inputs that share this axis must have equal lengths. Give others an `Axis` of their own.
        name: The name by which a feed or `find_by_name` can refer to the input.

    Returns:
        An input of shape `shape`, with the batch axis and `sequence_axis`.
    """
    warnings.warn("sequence.input is now called sequence.input_variable", DeprecationWarning, stacklevel=2)
    return input_variable(shape, dtype, needs_gradient, is_sparse, sequence_axis, name)


def _infer_reconciled_axes(x: Type, reference: Type) -> tuple[Axis, ...] | None:
    if reference.axes == ():
        raise ValueError("the variable whose dynamic axes are to be taken has none")
    if x.axes is not None and reference.axes is not None and len(x.axes) > len(reference.axes):
        raise ValueError("its operand has more dynamic axes than the reference, and none can be dropped")
    return reference.axes


# The value is not repeated here: the compiler repeats it only for an op that needs every row.
RECONCILE = row_op(
    "ReconcileDynamicAxis",
    shape=keep_shape,
    axes=_infer_reconciled_axes,
    sparse=first_is_sparse,
    guess=lambda inference_level, x, reference: x,
    padded=keep_padding,
    references=(1,),
    takes_sparse=(0,),
)(lambda x, reference: x)


def reconcile_dynamic_axes(x: OperandLike, dynamic_axes_as: OperandLike, name: str = "") -> Function:
    """`x` on the dynamic axes of another variable. Sequences must be equally long; other values repeat.

    Args:
        x: A tensor with no more dynamic axes than `dynamic_axes_as`.
        dynamic_axes_as: Supplies the dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A tensor with the shape of `x` and the dynamic axes of `dynamic_axes_as`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.reconcile_dynamic_axes(7, x).eval([[1, 2]])
        [array([7., 7.], dtype=float32)]
    """
    return apply(RECONCILE, x, dynamic_axes_as, name=name)


def broadcast_as(operand: OperandLike, broadcast_as_operand: OperandLike, name: str = "") -> Function:
    """One value for each sequence, repeated for every step of another variable.

    Args:
        operand: The value to repeat: one for each batch item, or one without dynamic axes.
        broadcast_as_operand: Supplies the dynamic axes and the lengths. Its values are not used.
        name: The name of the new node.

    Returns:
        A sequence with the shape of `operand` and the dynamic axes of `broadcast_as_operand`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.sequence.broadcast_as(C.sequence.last(x), x).eval([[1, 2]])
        [array([2., 2.], dtype=float32)]
    """
    return block("Sequence::BroadcastAs", reconcile_dynamic_axes, operand, broadcast_as_operand, name=name)


def _infer_unpacked_shapes(x: Shape, *, no_mask_output: bool, **_: Any) -> list[Shape]:
    return [(FreeDimension, *x), (FreeDimension,)][: 2 - no_mask_output]


def _plan_unpack(x: HostRows, **_: Any) -> Plan:
    return Plan(static=int(x.lengths.max(initial=0)))


@cross_op(
    "UnpackSequenceOp",
    shape=_infer_unpacked_shapes,
    axes=infer_reduced_axes,
    arity=lambda no_mask_output, **_: 2 - no_mask_output,
    plan=_plan_unpack,
    whole_sequence_operands=(0,),
    takes_sparse=(0,),
)
def UNPACK(context: Context, x: Rows, *, padding_value: float, no_mask_output: bool) -> list[Rows]:
    layout = x.layout
    # Without an exact size, the axis is padded further with copies of its last position.
    width = layout.width if context.static is None else context.static
    steps = jnp.minimum(jnp.arange(width), jnp.maximum(layout.lengths.max() - 1, 0))
    is_valid = steps < layout.lengths[:, None]
    picked = take(x.data, jnp.where(is_valid, layout.starts[:, None] + steps, 0))
    padded: Any
    if isinstance(picked, Sparse) and padding_value == 0:
        padded = Sparse(picked.indices, where_rows(is_valid, picked.values, 0), picked.dim)
    else:
        padded = where_rows(is_valid, dense(picked), padding_value)
    return [Rows(padded, context.layout), Rows(is_valid.astype(padded.dtype), context.layout)][: 2 - no_mask_output]


def unpack(x: OperandLike, padding_value: float, no_mask_output: bool = False, name: str = "") -> Function:
    """Steps become a first static axis, padded to the longest sequence. The second output is 1 at valid steps.

    Args:
        x: A sequence with steps of any shape.
        padding_value: Fills the steps past the end of a shorter sequence.
        no_mask_output: Whether to omit the second output.
        name: The name of the new node.

    Returns:
        The padded steps, of shape `(FreeDimension, *x.shape)`, and the mask, of shape `(FreeDimension,)`. Both have the
        batch axis and no sequence axis.

    Example:
        >>> C.sequence.unpack(C.sequence.input_variable(()), -1, True).eval([[1, 2], [3]])
        array([[ 1.,  2.],
               [ 3., -1.]], dtype=float32)
    """
    unpacked = apply(UNPACK, x, name=name, padding_value=float(padding_value), no_mask_output=bool(no_mask_output))
    if name and not no_mask_output:
        unpacked.outputs[1]._name = f"{name}_UnpackSequenceMask"
    return unpacked
