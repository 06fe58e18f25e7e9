"""Convolution, pooling and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.graph.axis import Axis
from cntk_layers.graph.types import Shape
from cntk_layers.ops.nn.filters import spans_channels, split_kernel
from cntk_layers.ops.nn.pools import MAX_POOLING, make_pooling_windows
from cntk_layers.ops.nn.windows import Window, make_windows


def _get_padding(window: Window, length: int) -> tuple[int, int]:
    if length >= 0:
        return window.compute_padding(length)
    if window.ceil or (window.auto_padding and window.stride > 2):
        raise ValueError("its padding depends on the size of a free dimension")
    before = window.compute_lower_padding(1)
    return before, window.span - 1 - before if window.auto_padding else window.upper


def _build_window_operands(
    builder: Builder, images: str, windows: Sequence[Window], sizes: Sequence[int]
) -> tuple[str, dict[str, Any]]:
    """ONNX has no negative padding, so the elements before the first window are sliced off."""
    before, after = zip(*map(_get_padding, windows, sizes), strict=True)
    if min(before) < 0:
        starts = [max(-size, 0) for size in before]
        images = builder.Slice(images, starts, [2**62] * len(starts), list(range(2, 2 + len(starts))))
    return images, {"pads": [max(size, 0) for size in (*before, *after)], **_get_window_attributes(windows)}


def _get_window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    return {"strides": [window.stride for window in windows], "kernel_shape": [window.size for window in windows]}


@converts("Convolution")
def _convert_convolution(builder: Builder, kernel: Tensor, x: Tensor, **options: Any) -> str:
    if kernel.dynamic_rank:
        raise ValueError("its kernel differs from sample to sample")
    filters, sizes = split_kernel(kernel.shape, x.shape)
    channel_rank = int(spans_channels(kernel.shape, x.shape, **options) and len(x.shape) > 1)
    windows, images = make_windows(sizes, **options)[channel_rank:], builder.merge_dynamic_axes(x)
    shape = (filters, *sizes) if channel_rank else (filters, 1, *sizes)
    weights = kernel.name if shape == kernel.shape else builder.Reshape(kernel, shape)
    dilations = [window.dilation for window in windows]
    if options.get("transpose"):
        before, after = zip(*map(_get_padding, windows, builder.output.shape[channel_rank:]), strict=True)
        if min(builder.output.shape) < 0:
            after = tuple(
                window.span - 1 - size if window.auto_padding else window.upper
                for window, size in zip(windows, before, strict=True)
            )
        images = images if channel_rank else builder.reshape_trailing(images, 1, (filters, -1, *x.shape[1:]))
        result = builder.ConvTranspose(images, weights, dilations=dilations, **_get_window_attributes(windows))
        result = builder.pad_trailing(result, 2, [-size for size in before], [-size for size in after])
    else:
        images = builder.insert_axes(images, 1, 1 - channel_rank)
        images, attributes = _build_window_operands(builder, images, windows, x.shape[channel_rank:])
        result = builder.Conv(images, weights, dilations=dilations, group=options.get("groups", 1), **attributes)
    if not channel_rank:
        result = builder.Reshape(result, builder.concat_sizes([0, -1], builder.Shape(result, start=3)))
    return builder.restore_dynamic_axes(result, x)


@converts("SequentialConvolution")
def _convert_sequential_convolution(
    builder: Builder, kernel: Tensor, x: Tensor, *, new_axis: Axis, **options: Any
) -> Tensor:
    """Each sequence is shifted by its own padding, and then all are convolved as images."""
    x, (time, *windows) = builder.broadcast(x), make_windows(kernel.shape[2:], **options)
    lengths = builder.get_layout(x.variable).lengths
    min_length = 1 if time.auto_padding else time.span
    counts = builder.Div(builder.Max(builder.Add(lengths, time.stride - min_length), 0), time.stride)
    width = builder.define_layout(builder.output, counts).width
    steps = builder.make_step_indices(builder.Add(builder.Mul(builder.Sub(width, 1), time.stride), time.span))
    start_shift = builder.Div(builder.Mod(builder.Sub(lengths, 1), time.stride), 2)
    before = builder.Sub((time.span - 1) // 2, start_shift) if time.auto_padding else builder.Mul(lengths, 0)
    steps = builder.Sub(steps, builder.Unsqueeze(before, [1]))
    is_valid = builder.And(builder.GreaterOrEqual(steps, 0), builder.Less(steps, builder.Unsqueeze(lengths, [1])))
    shifted = builder.Where(builder.insert_axes(is_valid, 2, len(x.shape)), builder.take_steps(x, steps), 0.0)
    swap, windows = [0, 2, 1, *range(3, x.rank)], [time._replace(auto_padding=False), *windows]
    images = builder.Transpose(shifted, perm=swap)
    images, attributes = _build_window_operands(builder, images, windows, (-1, *x.shape[1:]))
    dilations = [window.dilation for window in windows]
    result = builder.Conv(images, kernel, dilations=dilations, group=options.get("groups", 1), **attributes)
    return builder.make_output(builder.Transpose(result, perm=swap))


def _build_pooling_operands(
    builder: Builder, x: Tensor, sizes: Shape, options: dict[str, Any]
) -> tuple[str, dict[str, Any], int]:
    """(images, ONNX's attributes, the number of channel axes added)."""
    windows = make_pooling_windows(x.shape, sizes, **options)
    channel_rank = int(windows[0][:2] == (1, 1) and len(windows) > 1)
    images = builder.insert_axes(builder.merge_dynamic_axes(x), 1, 1 - channel_rank)
    return *_build_window_operands(builder, images, windows[channel_rank:], x.shape[channel_rank:]), 1 - channel_rank


@converts("Pooling")
def _convert_pooling(
    builder: Builder, x: Tensor, *, pooling_window_shape: Shape, pooling_type: int, **options: Any
) -> str:
    if pooling_window_shape == (-2,):
        pool = builder.GlobalMaxPool if pooling_type == MAX_POOLING else builder.GlobalAveragePool
        return builder.restore_dynamic_axes(pool(builder.merge_dynamic_axes(x)), x)
    images, attributes, added_rank = _build_pooling_operands(builder, x, pooling_window_shape, options)
    if pooling_type == MAX_POOLING:
        result = builder.MaxPool(images, **attributes)
    else:
        result = builder.AveragePool(images, count_include_pad=int(options.get("include_pad", False)), **attributes)
    return builder.restore_dynamic_axes(builder.Squeeze(result, [1]) if added_rank else result, x)


@converts("Unpooling")
def _convert_unpooling(
    builder: Builder, pooled: Tensor, x: Tensor, *, unpooling_window_shape: Shape, **options: Any
) -> Tensor:
    pooled, x = (builder.broadcast(operand, max(pooled.dynamic_rank, x.dynamic_rank)) for operand in (pooled, x))
    windows = make_pooling_windows(x.shape, unpooling_window_shape, **options)
    if any(_get_padding(window, size)[0] < 0 for window, size in zip(windows, x.shape, strict=True)):
        raise ValueError("its first window starts inside the input")
    images, attributes, _ = _build_pooling_operands(builder, x, unpooling_window_shape, options)
    indices = builder.Reshape(builder.add_node("MaxPool", [images], 2, **attributes)[1], [-1])
    zeros = builder.Expand(0.0, builder.Unsqueeze(builder.Size(x), [0]))
    scattered = builder.ScatterElements(zeros, indices, builder.Reshape(pooled, [-1]))
    return x._replace(name=builder.Reshape(scattered, builder.Shape(x)))


@converts("BatchNormalization")
def _convert_batch_normalization(
    builder: Builder, x: Tensor, *others: Tensor, spatial: bool, epsilon: float, **_: object
) -> str:
    vectors = [other.name if len(other.shape) == 1 else builder.Reshape(other, [-1]) for other in others[:4]]
    is_per_channel = spatial and x.shape
    samples = builder.merge_dynamic_axes(x) if is_per_channel else builder.Flatten(x, axis=x.dynamic_rank)
    result = builder.BatchNormalization(samples, *vectors, epsilon=epsilon)
    return builder.restore_dynamic_axes(result, x) if is_per_channel else builder.Reshape(result, builder.Shape(x))


@converts("Crop")
def _convert_crop(builder: Builder, x: Tensor, referent: Tensor, *, offset: tuple[int, int]) -> Tensor:
    ends = builder.Add(builder.Shape(referent, start=-2), offset[::-1])
    return x._replace(name=builder.Slice(x, offset[::-1], ends, [-2, -1]))


@converts("ROIPooling")
def _convert_roi_pooling(
    builder: Builder, x: Tensor, rois: Tensor, *, roi_output_shape: Shape, spatial_scale: float, **_: object
) -> Tensor:
    x, rois = (builder.broadcast(operand, max(x.dynamic_rank, rois.dynamic_rank)) for operand in (x, rois))
    images, corners = builder.merge_dynamic_axes(x), builder.merge_dynamic_axes(rois)
    image_indices = builder.cast(builder.Range(0, builder.Gather(builder.Shape(corners), 0), 1))
    column_shape = builder.concat_sizes(builder.Shape(corners, end=2), [1])
    index_column = builder.Expand(builder.Unsqueeze(image_indices, [1, 2]), column_shape)
    regions = builder.Reshape(builder.Concat(index_column, corners, axis=2), [-1, 5])
    pooled = builder.MaxRoiPool(images, regions, pooled_shape=roi_output_shape, spatial_scale=spatial_scale)
    shape = builder.concat_sizes(builder.Shape(rois, end=-1), builder.Shape(pooled, start=1))
    return x._replace(name=builder.Reshape(pooled, shape))
