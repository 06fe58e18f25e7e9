"""Ops that pass a value on: under another name or type, without its gradient, or into a parameter."""

from __future__ import annotations

from typing import Any, NoReturn

import jax

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op, row_op
from cntk_layers.graph.type_aliases import DTypeLike, OperandLike, ShapeLike
from cntk_layers.graph.types import Shape, Type, as_dtype, as_shape
from cntk_layers.graph.variable import StoredVariable, as_variable
from cntk_layers.ops.rules import elementwise, first_is_sparse, resolve_by_broadcast, sizes_differ
from cntk_layers.ragged import Context, Rows


def _get_new_data_type(*_: Type, new_data_type: Any, **__: Any) -> Any:
    return new_data_type


NO_OP = elementwise("NoOp", lambda x: x, sparse=first_is_sparse, takes_sparse=(0,))
STOP_GRADIENT = elementwise("StopGradient", jax.lax.stop_gradient, takes_sparse=(0,))
CAST = elementwise(
    "Cast", lambda x, new_data_type: x.astype(new_data_type), dtype=_get_new_data_type, takes_sparse=(0,)
)


def alias(x: OperandLike, name: str = "") -> Function:
    """The same value as a new node, which can have a name of its own.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape, dynamic axes and sparsity of `x`.

    Example:
        >>> C.alias(C.input_variable(2), name="features").name
        'features'
    """
    return apply(NO_OP, x, name=name)


def stop_gradient(input: OperandLike, name: str = "") -> Function:
    """The same value, through which no gradient flows.

    Args:
        input: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `input`.

    Example:
        >>> x = C.input_variable(1, needs_gradient=True)
        >>> (x * C.stop_gradient(x)).grad([[3]])
        array([[3.]], dtype=float32)
    """
    return apply(STOP_GRADIENT, as_variable(input), name=name)


def cast(node_input: OperandLike, dtype: DTypeLike, name: str = "") -> Function:
    """The same value as float16, float32 or float64.

    Args:
        node_input: A tensor of any shape.
        dtype: The element type of the result.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `node_input`.

    Example:
        >>> C.cast([1, 2], np.float16).eval()
        array([1., 2.], dtype=float16)
    """
    return apply(CAST, node_input, name=name, new_data_type=as_dtype(dtype))


def _infer_assigned_shape(ref: Shape, value: Shape) -> Shape:
    if sizes_differ(ref, value) and {*ref, *value} != {1}:
        raise ValueError(f"a value of shape {value} cannot be stored in a tensor of shape {ref}")
    return ref


def _infer_assigned_axes(*operands: Type) -> tuple[Axis, ...]:
    if any(operand.axes for operand in operands):
        raise ValueError("its operands cannot have dynamic axes; reduce the value over the batch first")
    return ()


@cross_op(
    "Assign", shape=_infer_assigned_shape, axes=_infer_assigned_axes, resolve=resolve_by_broadcast, couples_items=True
)
def ASSIGN(context: Context, ref: Rows, value: Rows) -> Rows:
    if not isinstance(context.operands[0], StoredVariable):
        raise ValueError(f"assign stores into a Parameter or a Constant, got {context.operands[0]}")
    context.update(context.operands[0], value.data)
    return Rows(value.data.reshape(ref.shape), None)


def assign(ref: OperandLike, input: OperandLike, name: str = "") -> Function:
    """`input`, which is also stored in a parameter or constant once the whole pass has finished.

    Within the pass, every other use of `ref` sees the old value. After `forward` with `keep_for_backward`, the pass
    finishes with `backward`.

    Args:
        ref: The `Parameter` or `Constant` to overwrite.
        input: The new value, with the shape of `ref` and no dynamic axes.
        name: The name of the new node.

    Returns:
        The new value, with the shape of `ref` and no dynamic axes.

    Example:
        >>> count = C.constant(0)
        >>> step = C.assign(count, count + 1)
        >>> float(step.eval()), float(step.eval()), float(count.value)
        (1.0, 2.0, 2.0)
    """
    target = as_variable(ref)
    if target.is_input or target.is_output:
        raise ValueError(f"assign stores into a Parameter or a Constant, got {target}")
    return apply(ASSIGN, target, input, name=name)


@row_op("CustomProxyOp", shape=lambda *_, output_shape, **__: output_shape, dtype=_get_new_data_type)
def CUSTOM_PROXY(*_: Any, custom_op: str, **__: Any) -> NoReturn:
    raise RuntimeError(f"the proxy for '{custom_op}' cannot be computed; replace it with clone(method, substitutions)")


def custom_proxy_op(
    custom_op: str, output_shape: ShapeLike, output_data_type: DTypeLike, *operands: OperandLike, **kw_name: str
) -> Function:
    """A proxy for an op that another runtime computes. It has a type, but cannot be evaluated here.

    Args:
        custom_op: The name by which the other runtime identifies the op.
        output_shape: The shape of one output sample.
        output_data_type: The element type of the output.
        *operands: The inputs of the op, in order.
        **kw_name: Only `name`, the name of the new node.

    Returns:
        A tensor of shape `output_shape`, with the dynamic axes of the operands.

    Example:
        >>> C.custom_proxy_op("quantized_times", 4, np.float32, C.input_variable(3)).shape
        (4,)
    """
    if set(kw_name) - {"name"}:
        raise TypeError(f"custom_proxy_op takes no option but name, got {sorted(kw_name)}")
    types = {"output_shape": as_shape(output_shape), "new_data_type": as_dtype(output_data_type)}
    return apply(CUSTOM_PROXY, *operands, name=kw_name.get("name", ""), custom_op=custom_op, **types)
