"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import (
    BlockFunction,
    Function,
    InferredDimension,
    Parameter,
    glorot_uniform,
    initializer_with_rank,
)
from cntk_layers.graph.initializers import Initializer
from cntk_layers.graph.type_aliases import InitializerLike, LayerLike, ShapeLike
from cntk_layers.graph.types import Shape, as_shape
from cntk_layers.layers.blocks import apply_activation, identity
from cntk_layers.layers.factory import Default, layer
from cntk_layers.layers.vision.step_windows import CAUSAL, Padding, select_strided_steps, shift_steps
from cntk_layers.ops.nn.convolving import insert_axis
from cntk_layers.ops.nn.windows import as_flags

#: One flag for all axes of a filter, or one for each.
type Flags = bool | Sequence[bool]
#: `Flags`, where the first axis may be "causal".
type Paddings = Padding | Sequence[Padding]


def expand_to_filter_axes(option: str, value: Any, filter_shape: Shape) -> tuple[Any, ...]:
    """An option for each axis of a filter, from one value or a list."""
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if len(values) not in (1, len(filter_shape)):
        raise ValueError(f"{option} needs one value, or one for each axis of filter_shape {filter_shape}, got {value}")
    return values * (len(filter_shape) // len(values))


def split_causal_padding(pad: Paddings, filter_shape: Shape) -> tuple[bool, tuple[bool, ...]]:
    """Whether the first axis is causal, and for each axis whether it is padded. A lone "causal" pads all axes."""
    pads = expand_to_filter_axes("pad", pad, filter_shape)
    is_causal = pads[:1] == (CAUSAL,)
    if is_causal and isinstance(pad, str):
        return True, (True,) * len(pads)
    return is_causal, (True,) * is_causal + pads[is_causal:]


def expand_filter_shape(filter_shape: ShapeLike, rank: int) -> Shape:
    """The filter of a layer with a fixed number of axes: one size stands for all."""
    sizes = as_shape(filter_shape)
    if len(sizes) not in (1, rank):
        raise ValueError(f"filter_shape of a {rank}-D layer is one size or {rank}, got {filter_shape}")
    return sizes * (rank // len(sizes))


def check_filter_count(num_filters: ShapeLike | None) -> int | None:
    """The number of filters, or None for a single one whose output has no channel axis."""
    counts = () if num_filters is None else as_shape(num_filters)
    if len(counts) > 1 or min(counts, default=1) < 1:
        raise ValueError(f"num_filters must be a positive integer, got {num_filters}")
    return counts[0] if counts else None


def make_window_options(filter_shape: Shape, pad: Flags, strides: ShapeLike, dilation: ShapeLike) -> dict[str, Any]:
    """A layer's options as the convolution ops take them."""
    if not filter_shape or min(filter_shape) < 1:
        raise ValueError(f"filter_shape must be one or more positive integers, got {filter_shape}")
    return {
        "auto_padding": as_flags((False, *expand_to_filter_axes("pad", pad, filter_shape))),
        "strides": expand_to_filter_axes("strides", strides, filter_shape),
        "dilation": expand_to_filter_axes("dilation", dilation, filter_shape),
    }


def create_kernel(channels: tuple[int, int], filter_shape: Shape, init: Any, name: str = "W") -> Parameter:
    """The weights. An array as `init` may leave out channel axes of size 1."""
    if isinstance(init, Initializer):
        init = initializer_with_rank(init, output_rank=-1, filter_rank=len(filter_shape))
    elif isinstance(init, np.ndarray) and init.ndim:
        known = math.prod(size for size in (*channels, *filter_shape) if size > 0)
        fits = init.size % known == 0 if InferredDimension in channels else init.size == known
        if init.shape[-len(filter_shape) :] != filter_shape or not fits:
            raise ValueError(f"init has shape {init.shape}, but the kernel needs {(*channels, *filter_shape)}")
        init = init.reshape(*channels, *filter_shape)
    return Parameter((*channels, *filter_shape), init, name=name)


def get_input_channel_count(reduction_rank: int) -> int:
    if reduction_rank not in (0, 1):
        raise NotImplementedError(f"reduction_rank is 1 if the input has a channel axis, else 0; got {reduction_rank}")
    return InferredDimension if reduction_rank else 1


def _convolve_steps(W: Parameter, x: Any, options: dict[str, Any], is_causal: bool) -> Any:
    """Convolve each step with its neighbours. The result has an axis of size 1 for the steps, after the filters."""
    (_, pad, *pads), (stride, *strides) = options["auto_padding"], options["strides"]
    dilation, *dilations = options["dilation"]
    if stride > 1 and not is_causal:
        return insert_axis(ops.convolution(W, x, sequential=True, **options), 1)
    span = (W.shape[2] - 1) * dilation + 1
    before, step = span - 1 if is_causal else (span - 1) // 2, insert_axis(x, 1)
    offsets = range(-before, span - before, dilation)
    windows = select_strided_steps(ops.splice(*(shift_steps(step, offset) for offset in offsets), axis=1), stride)
    within_step: dict[str, Any] = {
        "auto_padding": (False, False, *pads),
        "strides": (1, *strides),
        "dilation": (1, *dilations),
    }
    result = ops.convolution(W, windows, **options | within_step)
    return result if pad or span == 1 else ops.sequence.slice(result, before, -offsets[-1])


def _convolve_causally(W: Parameter, x: Any, options: dict[str, Any]) -> Any:
    """Convolve the static axes, with all padding of the first one ahead of its elements."""
    (_, _, *pads), span = options["auto_padding"], (W.shape[2] - 1) * options["dilation"][0] + 1
    padded = ops.pad(x, [(0, 0), (span - 1, 0), *[(0, 0)] * len(pads)])
    explicit_padding: dict[str, Any] = {"auto_padding": (False, False, *pads)}
    return ops.convolution(W, padded, **options | explicit_padding)


def _create_convolution(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None,
    activation: LayerLike | None,
    init: InitializerLike,
    pad: Paddings,
    strides: ShapeLike,
    bias: bool,
    init_bias: InitializerLike,
    reduction_rank: int,
    dilation: ShapeLike,
    name: str,
    groups: int = 1,
    sharing: Flags = True,
    transpose_weight: bool = False,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    sequential: bool = False,
    new_axis: bool = False,
) -> Function:
    """What all convolution layers but the transposed ones build. `new_axis` is for `SequentialConvolution`."""
    if transpose_weight:
        raise NotImplementedError("transpose_weight is not supported; use ConvolutionTranspose")
    sizes, filters = as_shape(filter_shape), check_filter_count(num_filters)
    is_causal, pads = split_causal_padding(pad, sizes)
    options: dict[str, Any] = make_window_options(sizes, pads, strides, dilation) | {
        "groups": groups,
        "sharing": sharing,
    }
    W = create_kernel((filters or 1, get_input_channel_count(reduction_rank)), sizes, init)
    b = Parameter((filters or 1, *(1,) * (len(sizes) - new_axis)), init_bias, name="b") if bias else None

    @BlockFunction(op_name, name)
    def convolve(x: Any) -> Any:
        x = x if reduction_rank else insert_axis(x, 0)
        if sequential:
            result = _convolve_steps(W, x, options, is_causal)
        elif not is_causal:
            result = ops.convolution(W, x, sequential=new_axis, **options)
        elif new_axis:
            result = ops.squeeze(_convolve_steps(W, x, options, is_causal), 1)
        else:
            result = _convolve_causally(W, x, options)
        result = result if b is None else result + b
        squeezed_axes = [axis for axis, is_squeezed in enumerate((filters is None, sequential)) if is_squeezed]
        result = ops.squeeze(result, squeezed_axes) if squeezed_axes else result
        return apply_activation(activation, result)

    return convolve


@layer
def Convolution(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    sequential: bool = False,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Paddings = Default(False),
    strides: ShapeLike = 1,
    sharing: Flags = True,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    reduction_rank: int = 1,
    transpose_weight: bool = False,
    dilation: ShapeLike = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    name: str = "",
) -> Function:
    """A convolution layer: activation(x convolved with W, plus b).

    Args:
        filter_shape: The filter's size along each axis after the channels.
        num_filters: The number of output channels. With None, the output has no channel axis.
        sequential: Whether the filter's first axis slides along the sequence. With padding and a stride of 1, the
            result keeps its sequence axis.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to pad with zeros, so that a stride of 1 keeps the size. One value, or one for each filter axis.
            "causal" puts all padding of the first filter axis at its start, so that no output reads a later input.
        strides: The distance between filter positions. One value, or one for each filter axis.
        sharing: Whether all positions share the weights. It must be True along the filter axes.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        reduction_rank: 1 if the input has a channel axis, else 0.
        transpose_weight: Must be False; use `ConvolutionTranspose`.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        groups: The number of groups into which the input and output channels are split, each convolved separately.
        max_temp_mem_size_in_samples: CNTK's limit on workspace memory. It has no effect here.
        op_name: The `op_name` of the layer's block.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, *sizes]` to `[num_filters, *output_sizes]` with the same dynamic axes, unless
        `sequential` changes the lengths. `W` has shape `(num_filters, channels / groups, *filter_shape)`.

    Example:
        >>> C.layers.Convolution((3, 3), 16, pad=True, strides=2)(C.input_variable((3, 32, 32))).shape
        (16, 16, 16)
    """
    return _create_convolution(**locals())


@layer
def SequentialConvolution(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Paddings = Default(False),
    strides: ShapeLike = 1,
    sharing: Flags = True,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    reduction_rank: int = 1,
    transpose_weight: bool = False,
    dilation: ShapeLike = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    name: str = "",
) -> Function:
    """A convolution whose first axis slides along the sequence, with any stride, onto a new sequence axis.

    With `pad="causal"` and a stride of 1 it keeps the input's axis, and works in `Decoder`.

    Args:
        filter_shape: The filter's size along the sequence, then along each axis after the channels.
        num_filters: The number of output channels. With None, the output has no channel axis.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to pad with zeros, so that a stride of 1 keeps the size. One value, or one for each filter axis.
            "causal" puts all padding of the first filter axis at its start, so that no output reads a later input.
        strides: The distance between filter positions. One value, or one for each filter axis.
        sharing: Whether all positions share the weights. It must be True along the filter axes.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        reduction_rank: 1 if the input has a channel axis, else 0.
        transpose_weight: Must be False; use `ConvolutionTranspose`.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        groups: The number of groups into which the input and output channels are split, each convolved separately.
        max_temp_mem_size_in_samples: CNTK's limit on workspace memory. It has no effect here.
        op_name: The `op_name` of the layer's block.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence of `[channels, *sizes]` to a sequence of `[num_filters, *output_sizes]` on a new
        sequence axis.

    Example:
        >>> C.layers.SequentialConvolution(3, 16, strides=2)(C.sequence.input_variable(50)).shape
        (16,)
    """
    return _create_convolution(**locals(), new_axis=True)


@layer
def Convolution1D(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Paddings = Default(False),
    strides: ShapeLike = 1,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    name: str = "",
) -> Function:
    """`Convolution` of an input (channels, length).

    Args:
        filter_shape: The filter's length.
        num_filters: The number of output channels. With None, the output has no channel axis.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to pad with zeros, so that a stride of 1 keeps the size. One value, or one for each filter axis.
            "causal" puts all padding of the first filter axis at its start, so that no output reads a later input.
        strides: The distance between filter positions. One value, or one for each filter axis.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, length]` to `[num_filters, output_length]` with the same dynamic axes.

    Example:
        >>> C.layers.Convolution1D(3, 8)(C.input_variable((3, 10))).shape
        (8, 8)
    """
    filter_shape = expand_filter_shape(filter_shape, 1)
    return _create_convolution(**locals())


@layer
def Convolution2D(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Paddings = Default(False),
    strides: ShapeLike = 1,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    groups: int = 1,
    name: str = "",
) -> Function:
    """`Convolution` of an input (channels, height, width).

    Args:
        filter_shape: The filter's (height, width), or one size for all axes.
        num_filters: The number of output channels. With None, the output has no channel axis.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to pad with zeros, so that a stride of 1 keeps the size. One value, or one for each filter axis.
            "causal" puts all padding of the first filter axis at its start, so that no output reads a later input.
        strides: The distance between filter positions. One value, or one for each filter axis.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        groups: The number of groups into which the input and output channels are split, each convolved separately.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, height, width]` to `[num_filters, output_height, output_width]` with the same
        dynamic axes.

    Example:
        >>> C.layers.Convolution2D(3, 8)(C.input_variable((3, 10, 10))).shape
        (8, 8, 8)
    """
    filter_shape = expand_filter_shape(filter_shape, 2)
    return _create_convolution(**locals())


@layer
def Convolution3D(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Paddings = Default(False),
    strides: ShapeLike = 1,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    groups: int = 1,
    name: str = "",
) -> Function:
    """`Convolution` of an input (channels, depth, height, width).

    Args:
        filter_shape: The filter's (depth, height, width), or one size for all axes.
        num_filters: The number of output channels. With None, the output has no channel axis.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to pad with zeros, so that a stride of 1 keeps the size. One value, or one for each filter axis.
            "causal" puts all padding of the first filter axis at its start, so that no output reads a later input.
        strides: The distance between filter positions. One value, or one for each filter axis.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        groups: The number of groups into which the input and output channels are split, each convolved separately.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, depth, height, width]` to `[num_filters, output_depth, output_height, output_width]`
        with the same dynamic axes.

    Example:
        >>> C.layers.Convolution3D(3, 8)(C.input_variable((3, 5, 10, 10))).shape
        (8, 3, 8, 8)
    """
    filter_shape = expand_filter_shape(filter_shape, 3)
    return _create_convolution(**locals())
