"""Normalisations."""

from __future__ import annotations

from collections.abc import Collection

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align
from cntk_layers.formats.onnx.importing.converters.elementwise import compute, compute_formula
from cntk_layers.formats.onnx.importing.converters.reductions import compute_reduction, reduce_axes
from cntk_layers.formats.onnx.importing.converters.shapes import orient_vector
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.tensors import HostTensor, Tensor, Value, normalize_axis
from cntk_layers.graph.variable import Constant

# A count of 0 would let the first minibatch of fine-tuning replace the running statistics.
_ASSUMED_SAMPLE_COUNT = 1e6


def _compute_moments(x: Value, axes: Collection[int]) -> tuple[Value, Value, Value]:
    """(mean, deviations from it, variance)."""
    mean = reduce_axes("Mean", x, axes)
    deviations = compute("Sub", x, mean)
    return mean, deviations, reduce_axes("Mean", compute("Mul", deviations, deviations), axes)


def _invert_deviation(variance: Value, epsilon: float) -> Value:
    if epsilon > 0:
        return compute_formula(lambda v: ops.reciprocal(ops.sqrt(v + epsilon)), variance)
    return compute("Reciprocal", compute("Sqrt", compute("Add", variance, epsilon)))


def _scale_channels(node: Node, x: Value) -> Value:
    scale, bias = (orient_vector(node.get_input(index), 1, x.rank) for index in (1, 2))
    return compute("Add", compute("Mul", x, scale), bias)


@converts("LayerNormalization")
def _convert_layer_normalization(node: Node) -> list[Value]:
    # Statistics are computed in at least float32.
    node.skip_attributes("stash_type")
    x = node.get_input()
    mean, deviations, variance = _compute_moments(x, range(node.get_axis(x.rank), x.rank))
    factor = _invert_deviation(variance, node.get_attribute("epsilon"))
    result = compute("Mul", compute("Mul", deviations, factor), node.get_input(1))
    return [compute("Add", result, node.get_input(2)) if node.has_input(2) else result, mean, factor]


@converts("InstanceNormalization")
def _convert_instance_normalization(node: Node) -> Value:
    x = node.get_input()
    _, deviations, variance = _compute_moments(x, range(2, x.rank))
    return _scale_channels(node, compute("Mul", deviations, _invert_deviation(variance, node.get_attribute("epsilon"))))


@converts("MeanVarianceNormalization")
def _convert_mean_variance_normalization(node: Node) -> Value:
    x = node.get_input()
    axes = [normalize_axis(axis, x.rank) for axis in node.get_attribute("axes")] or range(x.rank)
    _, deviations, variance = _compute_moments(x, axes)
    epsilon = node.get_attribute("epsilon", 1e-9)
    return compute_formula(lambda d, v: d / (ops.sqrt(v) + epsilon), deviations, variance)


@converts("LpNormalization")
def _convert_lp_normalization(node: Node) -> Value:
    x = node.get_input()
    norms = compute_reduction(node.get_choice("p", {1: "ReduceL1", 2: "ReduceL2"}), x, [node.get_axis(x.rank)])
    # ONNX normalises a vector of zeros to zeros, as `element_divide` does.
    return compute_formula(ops.element_divide, x, norms)


@converts("BatchNormalization", first_version=6)
def _convert_batch_normalization(node: Node) -> Value:
    # ONNX uses these only to train; fine-tuning here has CNTK's default time constant.
    node.skip_attributes("momentum", "is_test")
    x, epsilon, (mean, variance) = node.get_input(), node.get_attribute("epsilon"), map(node.get_input, (3, 4))
    mean, variance = (
        HostTensor(v.array, v.dtype, v.name) if isinstance(v, HostTensor) else v for v in (mean, variance)
    )
    has_sample_per_item = isinstance(x, Tensor) and x.static_axes[:1] == [1] and not x.padded_axes
    if has_sample_per_item and isinstance(mean, HostTensor) and isinstance(variance, HostTensor):
        alignment = align([x], along=[1])
        operands = alignment.variables[0], node.get_weights(1), node.get_weights(2), mean.variable, variance.variable
        spatial, running_count = bool(node.get_attribute("spatial", 1)), Constant(_ASSUMED_SAMPLE_COUNT)
        variable = ops.batch_normalization(*operands, spatial, epsilon=epsilon, running_count=running_count)
        return alignment.create_result(variable, x.dtype)
    deviations = compute("Sub", x, orient_vector(mean, 1, x.rank))
    factors = orient_vector(_invert_deviation(variance, epsilon), 1, x.rank)
    return _scale_channels(node, compute("Mul", deviations, factors))


@converts("LRN")
def _convert_local_response_normalization(node: Node) -> Value:
    x, size = node.get_input(), node.get_required_attribute("size")
    alignment = align([x], along=[1])
    (variable,) = alignment.variables
    window = [size if label == 1 else 1 for label in alignment.get_static_labels()]
    squares = ops.pad(ops.square(variable), [((n - 1) // 2, n // 2) for n in window])
    scale = node.get_attribute("bias") + node.get_attribute("alpha") * ops.pooling(squares, ops.AVG_POOLING, window)
    return alignment.create_result(variable * ops.pow(scale, -node.get_attribute("beta")), x.dtype)
