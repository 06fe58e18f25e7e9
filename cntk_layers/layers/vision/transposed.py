"""Transposed convolution layers."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Function, Parameter, glorot_uniform
from cntk_layers.graph.type_aliases import InitializerLike, LayerLike, ShapeLike
from cntk_layers.graph.types import as_shape
from cntk_layers.layers.blocks import apply_activation, identity
from cntk_layers.layers.factory import Default, layer
from cntk_layers.layers.vision.convolutions import (
    Flags,
    check_filter_count,
    create_kernel,
    expand_filter_shape,
    get_input_channel_count,
    make_window_options,
)
from cntk_layers.ops.nn.convolving import insert_axis


@layer
def ConvolutionTranspose(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Flags = Default(False),
    strides: ShapeLike = 1,
    sharing: Flags = True,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    output_shape: ShapeLike | None = None,
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """The adjoint of `Convolution`, which enlarges its input: activation(x spread through W, plus b).

    An axis of size n grows to (n - 1) * stride + k, or with `pad` to (n - 1) * stride + 1.

    Args:
        filter_shape: The filter's size along each axis after the channels.
        num_filters: The number of output channels.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to crop the output, as the adjoint of zero padding. One value, or one for each filter axis.
        strides: The factor by which the input is upsampled. One value, or one for each filter axis.
        sharing: Whether all positions share the weights. It must be True along the filter axes.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        output_shape: The output's sizes without the channels. Each may exceed the default by up to stride - 1.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        max_temp_mem_size_in_samples: CNTK's limit on workspace memory. It has no effect here.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, *sizes]` to `[num_filters, *output_sizes]` with the same dynamic axes. `W` has shape
        `(channels, num_filters, *filter_shape)`.

    Example:
        >>> double = C.layers.ConvolutionTranspose((3, 3), 4, strides=2, pad=True, output_shape=(16, 16))
        >>> double(C.input_variable((3, 8, 8))).shape
        (4, 16, 16)
    """
    sizes, filters = as_shape(filter_shape), check_filter_count(num_filters) or 1
    options = make_window_options(sizes, pad, strides, dilation)
    full_output_shape = None if output_shape is None else (filters, *as_shape(output_shape))
    W = create_kernel((get_input_channel_count(reduction_rank), filters), sizes, init)
    b = Parameter((filters, *(1,) * len(sizes)), init_bias, name="b") if bias else None

    @BlockFunction("ConvolutionTranspose", name)
    def convolve_transposed(x: Any) -> Any:
        x = x if reduction_rank else insert_axis(x, 0)
        result = ops.convolution_transpose(W, x, sharing=sharing, output_shape=full_output_shape, **options)
        result = result if b is None else result + b
        return apply_activation(activation, result)

    return convolve_transposed


@layer
def ConvolutionTranspose1D(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Flags = Default(False),
    strides: ShapeLike = 1,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    output_shape: ShapeLike | None = None,
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    name: str = "",
) -> Function:
    """`ConvolutionTranspose` of an input (channels, length).

    Args:
        filter_shape: The filter's length.
        num_filters: The number of output channels.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to crop the output, as the adjoint of zero padding. One value, or one for each filter axis.
        strides: The factor by which the input is upsampled. One value, or one for each filter axis.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        output_shape: The output's sizes without the channels. Each may exceed the default by up to stride - 1.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, length]` to `[num_filters, output_length]` with the same dynamic axes.

    Example:
        >>> C.layers.ConvolutionTranspose1D(3, 8)(C.input_variable((3, 4))).shape
        (8, 6)
    """
    filter_shape = expand_filter_shape(filter_shape, 1)
    return ConvolutionTranspose(**locals())


@layer
def ConvolutionTranspose2D(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Flags = Default(False),
    strides: ShapeLike = 1,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    output_shape: ShapeLike | None = None,
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    name: str = "",
) -> Function:
    """`ConvolutionTranspose` of an input (channels, height, width).

    Args:
        filter_shape: The filter's (height, width), or one size for all axes.
        num_filters: The number of output channels.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to crop the output, as the adjoint of zero padding. One value, or one for each filter axis.
        strides: The factor by which the input is upsampled. One value, or one for each filter axis.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        output_shape: The output's sizes without the channels. Each may exceed the default by up to stride - 1.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, height, width]` to `[num_filters, output_height, output_width]` with the same
        dynamic axes.

    Example:
        >>> C.layers.ConvolutionTranspose2D(3, 8)(C.input_variable((3, 4, 4))).shape
        (8, 6, 6)
    """
    filter_shape = expand_filter_shape(filter_shape, 2)
    return ConvolutionTranspose(**locals())


@layer
def ConvolutionTranspose3D(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    pad: Flags = Default(False),
    strides: ShapeLike = 1,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    output_shape: ShapeLike | None = None,
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    name: str = "",
) -> Function:
    """`ConvolutionTranspose` of an input (channels, depth, height, width).

    Args:
        filter_shape: The filter's (depth, height, width), or one size for all axes.
        num_filters: The number of output channels.
        activation: The function that is applied to the result, such as `relu`, or None.
        init: The initial weights: an initializer, a number or an array.
        pad: Whether to crop the output, as the adjoint of zero padding. One value, or one for each filter axis.
        strides: The factor by which the input is upsampled. One value, or one for each filter axis.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        output_shape: The output's sizes without the channels. Each may exceed the default by up to stride - 1.
        reduction_rank: 1 if the input has a channel axis, else 0.
        dilation: The distance between the elements that a filter reads. One value, or one for each filter axis.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, depth, height, width]` to `[num_filters, output_depth, output_height, output_width]`
        with the same dynamic axes.

    Example:
        >>> C.layers.ConvolutionTranspose3D(3, 8)(C.input_variable((3, 2, 4, 4))).shape
        (8, 4, 6, 6)
    """
    filter_shape = expand_filter_shape(filter_shape, 3)
    return ConvolutionTranspose(**locals())
