"""Convolution and transposed convolution, as users call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply, as_variables
from cntk_layers.graph.type_aliases import OperandLike, ShapeLike
from cntk_layers.graph.types import UNKNOWN_SHAPE, InferredDimension, as_shape
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.nn.filters import CONVOLUTION
from cntk_layers.ops.nn.sequential import SEQUENTIAL_CONVOLUTION
from cntk_layers.ops.nn.windows import as_flags, as_sizes, extend_to_rank, is_shared
from cntk_layers.ops.shaping import reshape


def _check_options(
    strides: Any, auto_padding: Any, dilation: Any, reduction_rank: int, groups: int = 1
) -> dict[str, Any]:
    """The attributes that all kinds of convolution share, checked."""
    if reduction_rank not in (0, 1):
        raise ValueError(f"reduction_rank is 1 if the input has a channel axis and else 0, got {reduction_rank}")
    if groups < 1 or (groups > 1 and reduction_rank == 0):
        raise ValueError(f"groups must be positive, and 1 if reduction_rank is 0, got {groups}")
    return {
        "strides": as_sizes("strides", strides),
        "dilation": as_sizes("dilation", dilation),
        "auto_padding": as_flags(auto_padding),
        "groups": int(groups),
    }


def _require_shared(sharing: Any, kernel: Variable, x: Variable) -> None:
    if not is_shared(as_flags(sharing), kernel.shape, x.shape):
        raise NotImplementedError("sharing must be True along the axes that a kernel slides on")


def insert_axis(x: Any, position: int) -> Function:
    """`x` with a new axis of size 1 at this position."""
    return reshape(x, (1,), position, position)


def _add_channel_axis(kernel: Variable, x: Variable, sequential: bool) -> Variable:
    """The kernel as (filters, 1, k...). It may have come without an axis for the filters, too."""
    has_filters = x.shape == UNKNOWN_SHAPE or len(kernel.shape) != len(x.shape) + sequential
    return insert_axis(kernel if has_filters else insert_axis(kernel, 0), 1).output


def convolution(
    convolution_map: OperandLike,
    operand: OperandLike,
    strides: ShapeLike = (1,),
    sharing: bool | Sequence[bool] = (True,),
    auto_padding: bool | Sequence[bool] = (True,),
    sequential: bool = False,
    dilation: ShapeLike = (1,),
    reduction_rank: int = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """Slide a kernel over an input, without flipping it.

    `strides`, `dilation` and `auto_padding` align with the last axes, and their first entry repeats leftwards.

    Args:
        convolution_map: The kernel, of shape `(filters, channels / groups, *window)`.
        operand: Shape `(channels, *sizes)`.
        strides: The distance between windows along each axis, in elements.
        sharing: Must be True along the axes that the kernel slides on.
        auto_padding: Whether to pad each axis with zeros, so that stride 1 keeps its size.
        sequential: Whether the first axis of `window` slides along the sequence axis.
        dilation: The distance between the kernel's elements along each axis; 1 is contiguous.
        reduction_rank: 1 if `operand` and the kernel have a channel axis, and 0 if neither has.
        groups: Splits the channels and the filters into this many independent convolutions.
        max_temp_mem_size_in_samples: A hint for CNTK's own engine; it has no effect here.
        name: The name of the new node.

    Returns:
        A tensor of shape `(filters, *output_sizes)`, with the dynamic axes of the operands; with `sequential`, on a new
        sequence axis.

    Example:
        >>> C.convolution([[[1, -1]]], [[1, 4, 9, 16]], auto_padding=[False]).eval()
        array([[-3., -5., -7.]], dtype=float32)
    """
    options = _check_options(strides, auto_padding, dilation, reduction_rank, groups)
    kernel, x = as_variables((convolution_map, operand))
    if reduction_rank == 0:
        kernel, x = _add_channel_axis(kernel, x, sequential), insert_axis(x, 0).output
    _require_shared(sharing, kernel, x)
    if sequential:
        axis = Axis.new_unique_dynamic_axis("ConvOverSequenceAxis")
        return apply(SEQUENTIAL_CONVOLUTION, kernel, x, name=name, new_axis=axis, **options)
    if kernel.shape[1:2] == (InferredDimension,):
        # An inferred channel count means that the kernel covers the channels, so it does not slide along them.
        options["auto_padding"] = (False, *extend_to_rank(options["auto_padding"], len(kernel.shape) - 2))
    return apply(CONVOLUTION, kernel, x, name=name, transpose=False, output_shape=None, **options)


def convolution_transpose(
    convolution_map: OperandLike,
    operand: OperandLike,
    strides: ShapeLike = (1,),
    sharing: bool | Sequence[bool] = (True,),
    auto_padding: bool | Sequence[bool] = (True,),
    output_shape: ShapeLike | None = None,
    dilation: ShapeLike = (1,),
    reduction_rank: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """The adjoint of `convolution`: each input element adds a scaled copy of a kernel to the output.

    An axis of size n grows to (n - 1) * stride + k for a window of k, or with padding to (n - 1) * stride + 1.

    Args:
        convolution_map: The kernel, of shape `(channels, filters, *window)`.
        operand: Shape `(channels, *sizes)`.
        strides: The distance between the copies along each axis, in output elements.
        sharing: Must be True along the axes that the kernel slides on.
        auto_padding: Whether to crop each axis, so that stride 1 keeps its size.
        output_shape: `(filters, *output_sizes)`. Each size may exceed the default by up to stride - 1.
        dilation: The distance between the kernel's elements along each axis; 1 is contiguous.
        reduction_rank: 1 if `operand` and the kernel have a channel axis, and 0 if neither has.
        max_temp_mem_size_in_samples: A hint for CNTK's own engine; it has no effect here.
        name: The name of the new node.

    Returns:
        A tensor of shape `(filters, *output_sizes)`, with the dynamic axes of the operands.

    Example:
        >>> C.convolution_transpose([[[1, -1]]], [[1, 5]], strides=2, auto_padding=[False]).eval()
        array([[ 1., -1.,  5., -5.]], dtype=float32)
    """
    options = _check_options(strides, auto_padding, dilation, reduction_rank)
    requested_shape = None if output_shape is None or as_shape(output_shape) in ((), (0,)) else as_shape(output_shape)
    kernel, x = as_variables((convolution_map, operand))
    if reduction_rank == 0:
        kernel, x = insert_axis(kernel, 0).output, insert_axis(x, 0).output
    _require_shared(sharing, kernel, x)
    return apply(CONVOLUTION, kernel, x, name=name, transpose=True, output_shape=requested_shape, **options)
