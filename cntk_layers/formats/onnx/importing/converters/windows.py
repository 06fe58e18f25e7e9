"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align
from cntk_layers.formats.onnx.importing.converters.elementwise import compute
from cntk_layers.formats.onnx.importing.converters.reductions import reduce_axes
from cntk_layers.formats.onnx.importing.converters.shapes import orient_vector
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.polynomials import maximum
from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError, Size, is_symbolic, require_fixed
from cntk_layers.formats.onnx.importing.tensors import Value
from cntk_layers.graph.function import apply
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.nn.filters import CONVOLUTION
from cntk_layers.ops.nn.pools import POOLING
from cntk_layers.ops.nn.windows import Window

_AUTO_PAD_MODES = {mode: mode for mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _map_images(
    transform: Callable[[Variable], Operand], x: Value, sizes: Sequence[Size], neutral_value: float | None
) -> Value:
    """Apply a function of one image, whose result has `sizes`, along the first axis of `x`."""
    alignment = align([x], along=range(1, x.rank), neutral_value=neutral_value)
    (images,) = alignment.variables
    if 0 in alignment.dynamic_labels:
        result = transform(images)
    elif x.shape[0] == 1:
        result = ops.reshape(transform(ops.squeeze(images, 0).output), 1, 0, 0)
    elif images.dynamic_axes:
        raise DynamicAxisError("the first axis of its input is not the batch axis, or not only that")
    else:
        result = ops.unpack_batch(transform(ops.to_batch(images).output))
    return alignment.create_result(result, x.dtype, new_sizes=dict(enumerate(sizes, 1)))


def _read_windows(node: Node, sizes: Sequence[int]) -> list[Window]:
    """With the explicit padding, if any."""
    rank = len(sizes)
    if list(node.get_attribute("kernel_shape", sizes)) != list(sizes):
        raise ValueError(f"its kernel_shape differs from that of its weights, {list(sizes)}")
    strides, dilations = (node.get_attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get_attribute("pads") or [0] * 2 * rank
    if any(pads) and node.get_attribute("auto_pad") != "NOTSET":
        raise ValueError("it has both pads and auto_pad")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its kernel_shape, strides and dilations must be positive, and its pads not negative")
    fields = zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(size, stride, dilation, lower=lower, upper=upper) for size, stride, dilation, lower, upper in fields]


def _apply_auto_pad(node: Node, windows: Sequence[Window], lengths: Sequence[Size]) -> list[Window]:
    mode = node.get_choice("auto_pad", _AUTO_PAD_MODES)
    if not mode.startswith("SAME"):
        return list(windows)
    padded_windows = []
    for window, length in zip(windows, lengths, strict=True):
        remainder = require_fixed((length - 1) % window.stride, "padding, which depends on the input size,")
        total = max(window.span - 1 - remainder, 0)
        lower = (total + (mode == "SAME_LOWER")) // 2
        padded_windows.append(window._replace(lower=lower, upper=total - lower))
    return padded_windows


def _encode_windows(windows: Sequence[Window], lengths: Sequence[Size]) -> dict[str, Any]:
    """The attributes of our ops. Automatic padding, which CNTK itself supports best, is used where it is the same."""
    is_centered = all(
        not is_symbolic(length)
        and w.stride <= 2
        and w.span <= length
        and (w.lower, w.upper) == ((w.span - 1) // 2, w.span // 2)
        for w, length in zip(windows, lengths, strict=True)
    )
    is_automatic = is_centered and any(w.upper for w in windows)
    attributes = {
        "strides": tuple(w.stride for w in windows),
        "dilation": tuple(w.dilation for w in windows),
        "auto_padding": (is_automatic,) * len(windows),
    }
    pads = {"lower_pad": tuple(w.lower for w in windows), "upper_pad": tuple(w.upper for w in windows)}
    return attributes if is_automatic else attributes | pads


def _count_windows(windows: Sequence[Window], lengths: Sequence[Size]) -> list[Size]:
    return [maximum(window.count(length), 0) for window, length in zip(windows, lengths, strict=True)]


def _add_bias(node: Node, x: Value) -> Value:
    return compute("Add", x, orient_vector(node.get_input(2), 1, x.rank)) if node.has_input(2) else x


@converts("Conv")
def _convert_convolution(node: Node) -> Value:
    x, kernel = node.get_input(), node.get_weights(1)
    lengths = x.shape[2:]
    windows = _apply_auto_pad(node, _read_windows(node, kernel.shape[2:]), lengths)
    channel_axis = {"strides": 1, "dilation": 1, "auto_padding": False, "lower_pad": 0, "upper_pad": 0}
    options: dict[str, Any] = {
        name: (channel_axis[name], *values) for name, values in _encode_windows(windows, lengths).items()
    }
    groups = node.get_attribute("group")
    if not is_symbolic(x.shape[1]) and kernel.shape[1] * groups != x.shape[1]:
        raise ValueError(f"its weights take {kernel.shape[1] * groups} channels, but its input has {x.shape[1]}")

    def convolve(image: Variable) -> Operand:
        return apply(CONVOLUTION, kernel, image, groups=groups, transpose=False, output_shape=None, **options)

    return _add_bias(node, _map_images(convolve, x, [kernel.shape[0], *_count_windows(windows, lengths)], 0))


@converts("ConvTranspose")
def _convert_transposed_convolution(node: Node) -> Value:
    """The whole result, less ONNX's padding."""
    x, kernel = node.get_input(), node.get_weights(1)
    windows, lengths = _read_windows(node, kernel.shape[2:]), x.shape[2:]
    rank, mode = len(windows), node.get_choice("auto_pad", _AUTO_PAD_MODES)
    extras = node.get_attribute("output_padding") or [0] * rank
    full_sizes = [(n - 1) * w.stride + w.span for w, n in zip(windows, lengths, strict=True)]
    sizes = (node.get_attribute("output_shape") or [])[-rank:]
    if mode.startswith("SAME") and not sizes:
        sizes = [n * w.stride for w, n in zip(windows, lengths, strict=True)]
    if sizes:
        totals = [require_fixed(f + e - n, "padding") for f, e, n in zip(full_sizes, extras, sizes, strict=True)]
        starts = [max((total + (mode != "SAME_UPPER")) // 2, 0) for total in totals]
    else:
        starts = [w.lower for w in windows]
        sizes = [f + e - w.lower - w.upper for f, e, w in zip(full_sizes, extras, windows, strict=True)]
    excesses = [f - start - n for f, start, n in zip(full_sizes, starts, sizes, strict=True)]

    def convolve(image: Variable) -> Operand:
        strides, dilation = (1, *(w.stride for w in windows)), (1, *(w.dilation for w in windows))
        result = ops.convolution_transpose(kernel, image, strides, auto_padding=[False], dilation=dilation)
        if min(excesses) < 0:
            result = ops.pad(result, [(0, 0), *((0, max(-n, 0)) for n in excesses)])
        if max(*starts, *excesses) > 0:
            result = ops.slice(result, range(1, rank + 1), starts, [-max(n, 0) for n in excesses])
        return result

    return _add_bias(node, _map_images(convolve, x, [kernel.shape[1], *sizes], 0))


def _pool(node: Node, x: Value, pooling_type: int, includes_padding: bool) -> Value:
    lengths, sizes = x.shape[2:], tuple(node.get_required_attribute("kernel_shape"))
    windows = _apply_auto_pad(node, _read_windows(node, sizes), lengths)
    if any(window.dilation > 1 for window in windows):
        raise ValueError("its attribute dilations is not supported")
    # The zeros that an average includes are added beforehand, since those that `ceil_mode` adds are never included.
    pattern = [(0, 0), *((w.lower, w.upper) if includes_padding else (0, 0) for w in windows)]
    if node.get_attribute("ceil_mode") and node.get_attribute("auto_pad") == "NOTSET":
        # The last window may extend past the padding, but may not start in it.
        windows = [w._replace(upper=min(w.upper + w.stride - 1, w.span - 1)) for w in windows]
    counts = _count_windows(windows, lengths)
    pairs = list(zip(windows, pattern[1:], strict=True))
    windows = [w._replace(lower=w.lower - lower, upper=w.upper - upper) for w, (lower, upper) in pairs]
    options = _encode_windows(windows, [n + sum(sides) for n, sides in zip(lengths, pattern[1:], strict=True)])
    del options["dilation"]
    options.update(ceil_out_dim=False, include_pad=False)

    def pool(image: Variable) -> Operand:
        padded = ops.pad(image, pattern) if any(map(any, pattern)) else image
        return apply(POOLING, padded, pooling_type=pooling_type, pooling_window_shape=sizes, **options)

    has_excluded_padding = any(window.upper for window in windows)
    neutral_value = -math.inf if pooling_type == ops.MAX_POOLING else None if has_excluded_padding else 0
    return _map_images(pool, x, [x.shape[1], *counts], neutral_value)


@converts("MaxPool")
def _convert_max_pool(node: Node) -> Value:
    # This orders the indices, which are not supported.
    node.skip_attributes("storage_order")
    return _pool(node, node.get_input(), ops.MAX_POOLING, includes_padding=False)


@converts("AveragePool")
def _convert_average_pool(node: Node) -> Value:
    return _pool(node, node.get_input(), ops.AVG_POOLING, bool(node.get_attribute("count_include_pad")))


@converts("GlobalMaxPool", "GlobalAveragePool")
def _convert_global_pool(node: Node) -> Value:
    x = node.get_input()
    return reduce_axes("Max" if node.op_type == "GlobalMaxPool" else "Mean", x, range(2, x.rank))
