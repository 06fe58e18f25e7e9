"""Node types that compute on images: convolution, pooling, cropping and batch normalisation."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.decompositions.windows import load_convolution, load_pooling
from cntk_layers.formats.v1.registry import Builder, NodeHeader, register_node_type
from cntk_layers.formats.v1.stream import ByteStream
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.types import InferredDimension, Shape
from cntk_layers.graph.variable import Constant, StoredVariable, Variable
from cntk_layers.ops.nn.batch_norm import BATCH_NORMALIZATION
from cntk_layers.ops.nn.crops import CROP
from cntk_layers.ops.nn.pools import AVG_POOLING, MAX_POOLING, UNPOOLING
from cntk_layers.ops.nn.windows import extend_to_rank

_CHW_LAYOUT = 1
_POOLING_TYPES = {1: MAX_POOLING, 2: AVG_POOLING}
_DEFAULT_SPATIAL_SCALE = 1 / 16


def _check_layout(layout: int) -> None:
    if layout != _CHW_LAYOUT:
        raise ValueError("its images have the legacy layout (HWC); only imageLayout='cudnn' (CHW) is supported")


def _decode_pooling_type(pool_kind: int) -> int:
    if pool_kind not in _POOLING_TYPES:
        raise ValueError(f"it is corrupt: expected a pool kind of 1 or 2, found {pool_kind}")
    return _POOLING_TYPES[pool_kind]


@dataclasses.dataclass
class _Window:
    """The payload that convolution, pooling and unpooling share. Tuples are in Python's axis order."""

    shape: Shape
    strides: Shape
    sharing: tuple[bool, ...] = (True,)
    auto_padding: tuple[bool, ...] = (False,)
    lower_pad: Shape = (0,)
    upper_pad: Shape = (0,)
    pool_kind: int = 0
    transpose: bool = False
    output_shape: Shape = (0,)
    ceil_out_dim: bool = False
    include_pad: bool = False

    def get_pooling_options(self) -> dict[str, Any]:
        padding = {"auto_padding": self.auto_padding, "lower_pad": self.lower_pad, "upper_pad": self.upper_pad}
        return {"pooling_type": _decode_pooling_type(self.pool_kind), "strides": self.strides, **padding}


def _replace_zeros(sizes: Shape, x: Variable) -> Shape:
    """Sizes for the last axes of `x`, where 0 stands for the size of the axis."""
    if len(sizes) > len(x.shape):
        raise ValueError(f"the window or strides {sizes} have more axes than the input {x.shape}")
    return tuple(size or x.shape[axis] for axis, size in enumerate(sizes, -len(sizes)))


def _read_window(stream: ByteStream, header: NodeHeader) -> _Window:
    shape, _, strides = stream.read_items(stream.read_shape, 3)  # The weights determine the map count.
    sharing, auto_padding = (tuple(stream.read_list(stream.read_bool)[::-1]) for _ in range(2))
    lower_pad, upper_pad = stream.read_items(stream.read_shape, 2)
    if not (shape and strides and sharing and auto_padding and lower_pad and upper_pad):
        raise ValueError("it is corrupt: a window has no shape, strides or padding")
    window = _Window(shape, strides, sharing, auto_padding, lower_pad, upper_pad, pool_kind=stream.read_i32())
    _check_layout(stream.read_i32())
    stream.read_u64()  # maxTempMemSizeInSamples
    window.transpose = header.version >= 9 and stream.read_bool()
    window.output_shape = stream.read_shape() if header.version >= 20 else (0,)
    window.ceil_out_dim = header.version >= 21 and stream.read_bool()
    window.include_pad = header.version >= 23 and stream.read_bool()
    return window


def _read_2d_window(stream: ByteStream) -> _Window:
    """A convolution's payload before version 5."""
    width, height, x_stride, y_stride = stream.read_items(stream.read_u64, 4)
    stream.read_u32()  # The map count.
    _check_layout(stream.read_i32())
    window = _Window((height, width), (y_stride, x_stride), auto_padding=(stream.read_bool(),))
    stream.read_u64()  # maxTempMemSizeInSamples
    return window


@register_node_type("Convolution", operand_counts=(2,))
def _read_convolution(stream: ByteStream, header: NodeHeader) -> Builder:
    window = _read_window(stream, header) if header.version >= 5 else _read_2d_window(stream)
    is_2d = header.version < 5 or stream.read_bool()
    dilation = stream.read_shape() if header.version >= 18 else (1,)
    if not dilation or 0 in dilation:
        raise ValueError(f"it is corrupt: the dilation is {dilation}")
    window_rank = 2 if is_2d else len(window.shape)

    def build(weights: Variable, x: Variable) -> Function:
        def extend[Item](values: tuple[Item, ...], fill: Item) -> tuple[Item, ...]:
            """An entry for each axis of `x`: short lists repeat up to the window's rank, and `fill` follows."""
            values = extend_to_rank(values, window_rank if is_2d else max(window_rank, len(values)))
            return (fill,) * (len(x.shape) - len(values)) + values

        kernel_shape, strides = (_replace_zeros(extend(sizes, 0), x) for sizes in (window.shape, window.strides))
        return load_convolution(
            ops.reshape(weights, (InferredDimension, *kernel_shape)).output if len(weights.shape) == 2 else weights,
            x,
            strides=strides,
            dilation=extend(dilation, 1),
            sharing=extend(window.sharing, True),
            auto_padding=extend(window.auto_padding, False),
            lower_pad=extend(window.lower_pad, 0),
            upper_pad=extend(window.upper_pad, 0),
            transpose=window.transpose,
            output_shape=window.output_shape,
            groups=1,
        )

    return build


def _build_pooling(window: _Window, x: Variable) -> Function:
    options = {"ceil_out_dim": window.ceil_out_dim, "include_pad": window.include_pad}
    return load_pooling(
        x, pooling_window_shape=_replace_zeros(window.shape, x), **window.get_pooling_options(), **options
    )


@register_node_type("Pooling", operand_counts=(1,))
def _read_pooling(stream: ByteStream, header: NodeHeader) -> Builder:
    return functools.partial(_build_pooling, _read_window(stream, header))


def _read_2d_pooling(pool_kind: int, stream: ByteStream, header: NodeHeader) -> Builder:
    width = stream.read_u32()
    _check_layout(stream.read_i32())
    height, x_stride, y_stride = stream.read_items(stream.read_u64, 3)
    return functools.partial(_build_pooling, _Window((1, height, width), (1, y_stride, x_stride), pool_kind=pool_kind))


register_node_type("MaxPooling", operand_counts=(1,))(functools.partial(_read_2d_pooling, 1))
register_node_type("AveragePooling", operand_counts=(1,))(functools.partial(_read_2d_pooling, 2))


@register_node_type("MaxUnpooling", operand_counts=(2,))
def _read_unpooling(stream: ByteStream, header: NodeHeader) -> Builder:
    window = dataclasses.replace(_read_window(stream, header), pool_kind=1)
    options = window.get_pooling_options()
    return lambda pooled, x: apply(
        UNPOOLING, pooled, x, unpooling_window_shape=_replace_zeros(window.shape, x), **options
    )


@register_node_type("ROIPooling", operand_counts=(2,))
def _read_roi_pooling(stream: ByteStream, header: NodeHeader) -> Builder:
    output_shape, pooling_type, spatial_scale = stream.read_shape(), MAX_POOLING, _DEFAULT_SPATIAL_SCALE
    if header.version >= 26:
        pooling_type, spatial_scale = _decode_pooling_type(stream.read_i32()), stream.read_f64()
    return lambda x, regions: ops.roipooling(x, regions, pooling_type, output_shape, spatial_scale)


@register_node_type("Crop", operand_counts=(2, 4))
def _read_crop(stream: ByteStream, header: NodeHeader) -> Builder:
    offset = stream.read_items(stream.read_f64, 2)
    return functools.partial(apply, CROP, offset=None if sys.float_info.max in offset else tuple(map(int, offset)))


@dataclasses.dataclass
class _Normalization:
    """The attributes of batch normalisation. A field that a file lacks is 0."""

    spatial: bool
    normalization_time_constant: float = 0.0
    blend_time_constant: float = 0.0
    epsilon: float = 0.0
    use_cudnn_engine: bool = False
    disable_regularization: bool = False


def _read_normalization(stream: ByteStream, header: NodeHeader) -> tuple[_Normalization, int]:
    """The attributes and the image layout."""
    options, layout = _Normalization(stream.read_bool(), stream.read_f64(), stream.read_f64()), stream.read_i32()
    _ = stream.read_bool() if header.version == 19 else stream.read_u64()  # The sample count.
    options.epsilon, options.use_cudnn_engine = stream.read_f64(), not stream.read_bool()
    return options, layout


def _read_revised_normalization(stream: ByteStream) -> tuple[_Normalization, int]:
    """As `_read_normalization` before version 6, when the node had a revision number of its own."""
    revision, _, _ = stream.read_i32(), stream.read_i32(), stream.read_bool()
    options, time_constant, layout = _Normalization(stream.read_bool()), stream.read_f64(), _CHW_LAYOUT
    if revision >= 0x10004:
        options.normalization_time_constant = time_constant
    if revision >= 0x10002:
        layout, _ = stream.read_i32(), stream.read_u64()
    if revision >= 0x10003:
        options.epsilon, options.use_cudnn_engine = stream.read_f64(), not stream.read_bool()
    return options, layout


def _convert_to_variance(inverse_deviation: Variable, epsilon: float) -> Constant:
    """As in CNTK, epsilon is added here although the op adds it again."""
    if not isinstance(inverse_deviation, StoredVariable):
        raise ValueError(f"expected a stored inverse standard deviation, got {inverse_deviation}")
    with np.errstate(all="ignore"):
        variance = 1 / np.square(inverse_deviation.value) + epsilon
    return Constant(variance, inverse_deviation.shape, inverse_deviation.dtype, name=inverse_deviation.name)


@register_node_type("BatchNormalization", operand_counts=(5, 6))
def _read_batch_normalization(stream: ByteStream, header: NodeHeader) -> Builder:
    options, layout = (
        _read_normalization(stream, header) if header.version >= 6 else _read_revised_normalization(stream)
    )
    if options.spatial:
        _check_layout(layout)

    def build(
        x: Variable, scale: Variable, bias: Variable, mean: Variable, variance: Variable, count: Variable | None = None
    ) -> Function:
        if header.version < 13:
            variance = _convert_to_variance(variance, options.epsilon)
        if count is None:
            count = Constant(0, (1,), header.dtype, name=f"{header.name}.run_sample_count")
        return apply(BATCH_NORMALIZATION, x, scale, bias, mean, variance, count, **dataclasses.asdict(options))

    return build
