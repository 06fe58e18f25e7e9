"""Convolutions of the signs of inputs and weights: trained in floats, then run on packed bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cntk_layers import ops
from cntk_layers.contrib.conversion import rewrite_model
from cntk_layers.contrib.netopt.custom_convolution_ops import pass_gradient_within
from cntk_layers.graph import BlockFunction, CloneMethod, Constant, Function, glorot_uniform
from cntk_layers.graph.function import apply
from cntk_layers.graph.node import Node, nodes
from cntk_layers.graph.variable import StoredVariable
from cntk_layers.layers.vision.convolutions import create_kernel, expand_filter_shape, make_window_options
from cntk_layers.ops.nn.binary import BINARY_CONVOLUTION, pack_kernel
from cntk_layers.ops.nn.filters import CONVOLUTION, spans_channels

__all__ = [
    "binarize_convolution",
    "binary_convolution",
    "convert_to_binary_convolution",
    "convert_to_native_binary_convolution",
]

_SIMULATED = "BinaryConvolution"


def _compute_scale(x: Any, dtype: Any) -> Function:
    """The mean magnitude, in float64 so that it does not depend on XLA's order of summation."""
    return ops.cast(ops.reduce_mean(ops.cast(ops.abs(ops.stop_gradient(x)), np.float64)), dtype)


def _simulate_binary_convolution(
    kernel: StoredVariable, name: str, convolve: Callable[[Any, Any], Function]
) -> Function:
    """The convolution of `CustomMultibit(x, 1)` and `CustomMultibit(kernel, 1)`, in value and gradient.

    The scales are applied last, so that the sums are integers, and equal to those that bits give.
    """

    def binarize(x: Any, scale: Function) -> Function:
        return ops.stop_gradient(ops.straight_through_impl(x)) + pass_gradient_within(x, 1) / scale

    @BlockFunction(_SIMULATED, name)
    def binary(x: Any) -> Any:
        kernel_scale, input_scale = _compute_scale(kernel, kernel.dtype), _compute_scale(x, kernel.dtype)
        return convolve(binarize(kernel, kernel_scale), binarize(x, input_scale)) * (input_scale * kernel_scale)

    return binary


def binary_convolution(
    filter_shape: Any,
    num_filters: int = 1,
    channels: int = 1,
    init: Any = glorot_uniform(),
    pad: Any = False,
    strides: Any = 1,
    name: str = _SIMULATED,
) -> Function:
    """A 2-D convolution layer of signs, times the mean sizes of the sample and of the kernel. It has no bias.

    Gradients pass straight through to inputs and weights whose size is at most 1.

    >>> from cntk.contrib.netopt.quantization import binary_convolution
    >>> binary_convolution((1, 2), init=np.float32([[1, -3]]))(C.input_variable((1, 1, 3))).eval([[[[1, -1, -4]]]])
    array([[[[8., 0.]]]], dtype=float32)
    """
    sizes = expand_filter_shape(filter_shape, 2)
    options = make_window_options(sizes, pad, strides, 1)
    kernel = create_kernel((num_filters, channels), sizes, init, name="filter")
    return _simulate_binary_convolution(kernel, name, lambda weights, x: ops.convolution(weights, x, **options))


def _is_plain_2d(node: Node) -> bool:
    if node.op is not CONVOLUTION or node.attributes.get("transpose") or node.attributes.get("groups", 1) > 1:
        return False
    kernel, x = node.inputs
    is_2d = isinstance(kernel, StoredVariable) and (len(kernel.shape), len(x.shape)) == (4, 3)
    return is_2d and spans_channels(kernel.shape, x.shape, **node.attributes)


def convert_to_binary_convolution(
    model: Function, filter_function: Callable[[Function], Any] | None = None
) -> Function:
    """A copy of a model in which the 2-D convolutions that `filter_function` accepts are binary, ready to train on.

    The filter sees each Convolution layer, or the op where there is no layer. Grouped and transposed convolutions
    stay as they are. Weights, biases and activations are kept.
    """

    def rule(node: Node, block: Node | None) -> Function | None:
        layer = block if block and block.op_name == "Convolution" else node
        if not _is_plain_2d(node) or (filter_function and not filter_function(layer.function)):
            return None
        kernel, x = node.inputs
        assert isinstance(kernel, StoredVariable)
        return _simulate_binary_convolution(
            kernel, node.name, lambda *operands: apply(CONVOLUTION, *operands, **node.attributes)
        )(x)

    return rewrite_model(model, CloneMethod.clone, rule)


def convert_to_native_binary_convolution(model: Function) -> Function:
    """A copy of a model, for inference, whose binary convolutions hold one bit for each weight and count bits."""
    packed: dict[StoredVariable, tuple[Constant, Constant]] = {}

    def rule(node: Node, block: Node | None) -> Function | None:
        if not node.body or node.op_name != _SIMULATED:
            return None
        (convolution,) = (inner for inner in nodes(node.body.root) if inner.op is CONVOLUTION)
        (kernel,) = (
            variable for variable in node.captured if isinstance(variable, StoredVariable) and len(variable.shape) == 4
        )
        if kernel not in packed:
            bits = Constant(pack_kernel(kernel.value), name="bits")
            packed[kernel] = bits, Constant(_compute_scale(kernel, kernel.dtype).eval(), name="scale")

        @BlockFunction("NativeBinaryConvolution", node.name)
        def binary(x: Any) -> Any:
            bits, scale = packed[kernel]
            return apply(BINARY_CONVOLUTION, bits, x, **convolution.attributes) * (
                _compute_scale(x, kernel.dtype) * scale
            )

        return binary(node.inputs[-1])

    return rewrite_model(model, CloneMethod.share, rule)


def binarize_convolution(
    model: Function, train_function: Callable[[Function], Any], filter_function: Callable[[Function], Any] | None = None
) -> Function:
    """Make the convolutions binary, call `train_function` on that model, then pack its weights into bits."""
    simulated = convert_to_binary_convolution(model, filter_function)
    train_function(simulated)
    return convert_to_native_binary_convolution(simulated)
