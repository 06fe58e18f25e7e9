"""Convolution, pooling and batch normalisation."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.formats.decompositions.sequences import Axes, select_sequence_axis
from cntk_layers.formats.decompositions.static import make_axis_swap
from cntk_layers.formats.patterns import (
    Argument,
    Block,
    PatternNode,
    Wildcard,
    X,
    Y,
    make_node,
    make_primitive_pattern,
    register_decomposition,
    register_fold,
)
from cntk_layers.graph.axis import BATCH_AXIS, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.types import UNKNOWN_SHAPE, FreeDimension, Shape
from cntk_layers.graph.variable import Constant
from cntk_layers.ops.nn.batch_norm import BATCH_NORMALIZATION
from cntk_layers.ops.nn.binary import BINARY_CONVOLUTION
from cntk_layers.ops.nn.filters import CONVOLUTION, spans_channels
from cntk_layers.ops.nn.pools import MAX_POOLING, POOLING
from cntk_layers.ops.nn.sequential import SEQUENTIAL_CONVOLUTION
from cntk_layers.ops.nn.windows import extend_to_rank, is_shared

_PER_AXIS = {"strides": 1, "dilation": 1, "auto_padding": False, "lower_pad": 0, "upper_pad": 0, "sharing": True}
_SEQUENCE_AXIS_PREFIX = "ConvOverSequenceAxisPrefix"


def _extend_options(kernel: Shape | None, x: Shape | None, options: dict[str, Any]) -> dict[str, Any]:
    """CNTK requires an entry for each axis, and slides along the channel axis if it is padded."""
    stored = {**options, "output_shape": options.get("output_shape") or (0,)}
    if kernel is None or x is None:
        return stored
    stored.update({key: extend_to_rank(options.get(key, (default,)), len(x)) for key, default in _PER_AXIS.items()})
    stored["kernel_shape"] = kernel[-len(x) :]
    if spans_channels(kernel, x, **options):
        stored.update({key: (default, *stored[key][1:]) for key, default in _PER_AXIS.items()})
        if options.get("output_shape"):
            stored["output_shape"] = CONVOLUTION.shape(kernel, x, **options)
    return stored


@register_decomposition(CONVOLUTION)
def _decompose_convolution(kernel: Argument, x: Argument, **options: Any) -> PatternNode:
    return make_node("Convolution", kernel, x, **_extend_options(kernel.shape, x.shape, options))


def _select_window_options(options: dict[str, Any], kernel: Shape = (), x: Shape = ()) -> dict[str, Any]:
    """The stored options that ours take, with explicit padding only where there is some."""
    if not is_shared(options.get("sharing", ()), kernel, x):
        raise ValueError("it has a convolution whose kernel is not shared between positions, which is not supported")
    if not (options["strides"] and options["auto_padding"] and options.get("dilation", True)):
        raise ValueError("it is corrupt: a window has no strides or padding")
    unused = {"sharing", "kernel_shape", "sequential", "max_temp_mem_size_in_samples"}
    unused.update(key for key in ("lower_pad", "upper_pad") if not any(options[key]))
    return {key: value for key, value in options.items() if key not in unused}


@register_fold(make_primitive_pattern("Convolution", X, Y))
def load_convolution(kernel: Any, x: Any, *, output_shape: Shape, **options: Any) -> Function:
    requested_shape = output_shape if options["transpose"] and output_shape not in ((), (0,), UNKNOWN_SHAPE) else None
    return apply(
        CONVOLUTION, kernel, x, output_shape=requested_shape, **_select_window_options(options, kernel.shape, x.shape)
    )


@register_decomposition(BINARY_CONVOLUTION)
def _decompose_binary_convolution(bits: Argument, x: Argument, **options: Any) -> PatternNode:
    return make_node(BINARY_CONVOLUTION.name, bits, x, **options)


@register_fold(make_primitive_pattern(BINARY_CONVOLUTION.name, X, Y))
def _load_binary_convolution(bits: Any, x: Any, **options: Any) -> Function:
    return apply(BINARY_CONVOLUTION, bits, x, **_select_window_options({**options, "output_shape": None}))


def _make_sequential_convolution(
    kernel: Argument, x: Argument, image: Any, steps: Any, swap: Any, new_axes: Any
) -> PatternNode:
    """The whole sequence as one image, whose second axis is time."""
    unpacked = make_node("UnpackSequenceOp", x, padding_value=0.0, no_mask_output=True)
    convolved = make_axis_swap(PatternNode("Convolution", (kernel, make_axis_swap(unpacked, *swap)), image), *swap)
    lengths = make_node("StopGradient", PatternNode("ConvolutionSequenceShape", (kernel, x), steps))
    return make_node("ToSequenceOp", convolved, lengths, sequence_axis=_SEQUENCE_AXIS_PREFIX, new_axes=new_axes)


@register_decomposition(SEQUENTIAL_CONVOLUTION)
def _decompose_sequential_convolution(kernel: Argument, x: Argument, *, new_axis: Axis, **options: Any) -> PatternNode:
    stored = _extend_options(kernel.shape, x.shape and (x.shape[0], FreeDimension, *x.shape[1:]), options)
    swap = (0, 1) if x.rank is None else (-x.rank - 1, -x.rank)
    return _make_sequential_convolution(kernel, x, stored, {**stored, "sequential": True}, swap, (BATCH_AXIS, new_axis))


@register_fold(
    _make_sequential_convolution(
        X, Y, Wildcard("**"), {}, (Wildcard("first"), Wildcard("second")), Wildcard("new_axes")
    )
)
def _load_sequential_convolution(
    kernel: Any, x: Any, *, new_axes: Axes = None, transpose: bool, output_shape: Shape, **options: Any
) -> Function:
    window_options = {
        key: value
        for key, value in _select_window_options(options, kernel.shape).items()
        if key not in ("first", "second")
    }
    new_axis = select_sequence_axis(new_axes, _SEQUENCE_AXIS_PREFIX)
    return apply(SEQUENTIAL_CONVOLUTION, kernel, x, new_axis=new_axis, **window_options)


@register_fold(make_primitive_pattern("ConvolutionSequenceShape", X, Y))
def _load_convolved_lengths(kernel: Any, x: Any, **options: Any) -> Function:
    convolved = _load_sequential_convolution(kernel, x, **options)
    return ops.sequence.reduce_sum(ops.reconcile_dynamic_axes(Constant(1, (1,)), convolved))


@register_decomposition(POOLING)
def _decompose_pooling(x: Argument, *, pooling_window_shape: Shape, **options: Any) -> PatternNode | Block:
    if pooling_window_shape != UNKNOWN_SHAPE or x.shape is None:
        return make_node("Pooling", x, pooling_window_shape=pooling_window_shape, **options)
    if min(x.shape[1:]) >= 0:
        whole = {**options, "strides": (1,), "auto_padding": (False,)}
        return make_node("Pooling", x, pooling_window_shape=x.shape[1:], **whole)
    # CNTK has no window of free size.
    reduction = "Max" if options["pooling_type"] == MAX_POOLING else "Mean"
    axes = tuple(range(1, len(x.shape)))
    return Block("Pooling", make_node("ReduceElements", x, reduction_op_name=reduction, axes=axes, keepdims=True))


@register_fold(make_primitive_pattern("Pooling", X))
def load_pooling(x: Any, **options: Any) -> Function:
    return apply(POOLING, x, **_select_window_options(options))


@register_fold(make_primitive_pattern("BatchNormalization", *map(Argument, range(5))))
def _load_without_count(*operands: Any, **options: Any) -> Function:
    return apply(BATCH_NORMALIZATION, *operands, Constant(0), **options)
