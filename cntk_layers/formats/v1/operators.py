"""Node types that compute on static axes."""

from __future__ import annotations

import functools
import itertools
import math
import sys

from cntk_layers import ops
from cntk_layers.formats.decompositions import losses
from cntk_layers.formats.decompositions.static import load_reduction
from cntk_layers.formats.dictionary import MAX_RANK
from cntk_layers.formats.primitives import REDUCTION_NAME
from cntk_layers.formats.v1.registry import Builder, NodeHeader, register_builder, register_node_type
from cntk_layers.formats.v1.stream import ByteStream
from cntk_layers.graph.axis import ALL_AXES, ALL_STATIC_AXES, BATCH_AXIS, SEQUENCE_AXIS
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed
from cntk_layers.graph.types import InferredDimension
from cntk_layers.graph.variable import Constant, Variable
from cntk_layers.ops.composing import block
from cntk_layers.ops.shaping import RESHAPE
from cntk_layers.ops.slicing import SPLICE

_UNARY_BUILDERS: dict[str, Builder] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Asin": ops.asin,
    "Cosh": ops.cosh,
    "Cosine": ops.cos,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Hardmax": ops.hardmax,
    "LabelsToGraph": ops.labels_to_graph,
    "Log": ops.log,
    "LogSoftmax": lambda x: ops.log_softmax(x, ALL_STATIC_AXES),
    "Negate": ops.negate,
    "Pass": ops.alias,
    "Reciprocal": ops.reciprocal,
    "RectifiedLinear": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softmax": ops.softmax,
    "Sqrt": ops.sqrt,
    "StableSigmoid": ops.sigmoid,
    "StopGradient": ops.stop_gradient,
    "SumColumnElements": lambda x: ops.reduce_sum(x, -1),
    "SumElements": lambda x: ops.reduce_sum(x, ALL_AXES),
    "Tanh": ops.tanh,
}
_BINARY_BUILDERS: dict[str, Builder] = {
    "CosDistance": ops.cosine_distance,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterEqual": ops.greater_equal,
    "Less": ops.less,
    "LessEqual": ops.less_equal,
    "LogPlus": ops.log_add_exp,
    "Minus": ops.minus,
    "NotEqual": ops.not_equal,
    "Plus": ops.plus,
    **dict.fromkeys(("ElementTimes", "DiagTimes", "Scale", "RowElementTimes", "ColumnElementTimes"), ops.element_times),
}
_TERNARY_BUILDERS: dict[str, Builder] = {
    "Clip": lambda minimum, maximum, x: ops.clip(x, minimum, maximum),
    "If": ops.element_select,
    "LambdaRank": lambda gain, score, group: ops.lambda_rank(score, gain, group),
    "NDCG1Eval": lambda gain, score, group: ops.ndcg_at_1(score, gain, group),
    "PerDimMeanVarNormalization": ops.per_dim_mean_variance_normalize,
    "PerDimMeanVarNormalizationNode": ops.per_dim_mean_variance_normalize,
}
for _count, _builders in enumerate((_UNARY_BUILDERS, _BINARY_BUILDERS, _TERNARY_BUILDERS), 1):
    for _name, _build in _builders.items():
        register_builder(_name, operand_counts=(_count,), build=_build)


def _get_count(variable: Variable) -> int:
    """The value of an operand that stands for an integer attribute."""
    if not isinstance(variable, Constant) or math.prod(variable.shape) != 1:
        raise ValueError(f"expected a constant with one element, got {variable}")
    return int(variable.value.item())


def _build_squared_error(first: Variable, second: Variable) -> Function:
    return block("SquaredError", losses.sum_squared_errors, first, second, name="")


def _build_cross_entropy(target: Variable, output: Variable) -> Function:
    return block("CrossEntropyWithSoftmax", losses.sum_cross_entropies, output, target, name="")


def _build_error_count(target: Variable, output: Variable, top_n: Variable | None = None) -> Function:
    count_errors = functools.partial(losses.count_errors, top_n=1 if top_n is None else _get_count(top_n))
    return block("ClassificationError", count_errors, output, target, name="")


def _build_logistic(target: Variable, output: Variable, *weight: Variable) -> Function:
    return losses.sum_logistic_losses(output, target, *weight)


def _build_negative_samples(x: Variable, y: Variable, shift: Variable, sample_count: Variable) -> Function:
    return ops.cosine_distance_with_negative_samples(x, y, _get_count(shift), _get_count(sample_count))


register_builder("SquareError", operand_counts=(2,), build=_build_squared_error)
register_builder("CrossEntropyWithSoftmax", operand_counts=(2,), build=_build_cross_entropy)
register_builder("ClassificationError", "ErrorPrediction", operand_counts=(2, 3), build=_build_error_count)
register_builder("Logistic", operand_counts=(2, 3), build=_build_logistic)
register_builder("CosDistanceWithNegativeSamples", operand_counts=(4,), build=_build_negative_samples)

_SPECIAL_AXES = {0: ALL_STATIC_AXES, -1: ALL_AXES, -2: SEQUENCE_AXIS, -3: BATCH_AXIS}


def _decode_static_axis(number: int) -> int:
    """Files count static axes from 1, starting with Python's last."""
    if not 1 <= number <= MAX_RANK:
        raise ValueError(f"expected a static axis from 1 to {MAX_RANK}, got {number}")
    return -number


def _read_static_axis(stream: ByteStream, header: NodeHeader) -> int:
    return _decode_static_axis(stream.read_i32() if header.version >= 3 else 1)


def _read_matmul_ranks(stream: ByteStream, header: NodeHeader) -> tuple[int, int]:
    """`output_rank` and `infer_input_rank_to_map`."""
    return stream.read_u64() if header.version >= 3 else 1, stream.read_i32() if header.version >= 12 else -1


def _unflatten_weights(weights: Variable, x: Variable) -> Function | Variable:
    """A matrix whose input axis spans several trailing axes of `x` gets those axes."""
    if len(weights.shape) == 2:
        for rank, size in enumerate(itertools.accumulate(x.shape[::-1], int.__mul__), 1):
            if size == weights.shape[0]:
                return weights if rank == 1 else ops.reshape(weights, (*x.shape[-rank:], weights.shape[1]))
    return weights


@register_node_type("Times", operand_counts=(2,))
def _read_times(stream: ByteStream, header: NodeHeader) -> Builder:
    output_rank, infer_input_rank_to_map = _read_matmul_ranks(stream, header)

    def build(weights: Variable, x: Variable) -> Function:
        if not weights.shape or not x.shape:
            return ops.element_times(weights, x)
        right = _unflatten_weights(weights, x) if output_rank == 1 else weights
        return ops.times(x, right, output_rank, infer_input_rank_to_map)

    return build


@register_node_type("TransposeTimes", operand_counts=(2,))
def _read_transpose_times(stream: ByteStream, header: NodeHeader) -> Builder:
    output_rank, _ = _read_matmul_ranks(stream, header)
    if output_rank != 1:
        raise ValueError(f"outputRank must be 1, got {output_rank}")
    return lambda weights, x: ops.times_transpose(x, weights)


@register_node_type("TransposeDimensions", "Transpose", operand_counts=(1,))
def _read_transpose(stream: ByteStream, header: NodeHeader) -> Builder:
    axis_numbers = stream.read_items(stream.read_i32, 2) if header.version >= 3 else [1, 2]
    if header.version >= 25 and axis_numbers == [0, 0]:
        permutation = stream.read_list(stream.read_u64)
        return lambda x: ops.transpose(x, [_decode_static_axis(index + 1) for index in permutation[::-1]])
    first_axis, second_axis = map(_decode_static_axis, axis_numbers)
    return lambda x: ops.swapaxes(x, first_axis, second_axis)


@register_node_type("Reshape", operand_counts=(1,))
def _read_reshape(stream: ByteStream, header: NodeHeader) -> Builder:
    begin, end, shape = stream.read_i32(), stream.read_i32(), stream.read_shape()
    if min(begin, end) < 0 or shape.count(0) > 1:
        raise ValueError(f"it is corrupt: axes {begin} to {end} cannot be replaced by shape {shape}")
    # Python's order exchanges the bounds. None is the index after the last axis.
    begin_axis, end_axis = (1 - end or None) if end else 0, (1 - begin or None) if begin else None
    new_shape = tuple(size or InferredDimension for size in shape)
    return functools.partial(apply, RESHAPE, new_shape=new_shape, begin_axis=begin_axis, end_axis=end_axis)


@register_node_type("Slice", "RowSlice", operand_counts=(1,))
def _read_slice(stream: ByteStream, header: NodeHeader) -> Builder:
    def read_range() -> tuple[int, int, int, int]:
        begin, length, axis = stream.read_i64(), stream.read_i64(), _read_static_axis(stream, header)
        return axis, begin, begin + length, stream.read_i32() if header.version >= 27 else 1

    ranges = stream.read_items(read_range, stream.read_i32() if header.version >= 22 else 1)
    axes, begins, ends, strides = zip(*ranges, strict=True)
    return lambda x: ops.slice(x, axes, begins, ends, strides)


@register_node_type("RowStack", operand_counts=range(1, sys.maxsize))
def _read_splice(stream: ByteStream, header: NodeHeader) -> Builder:
    return functools.partial(apply, SPLICE, axis=_read_static_axis(stream, header))


@register_node_type("ReduceElements", operand_counts=(1,))
def _read_reduction(stream: ByteStream, header: NodeHeader) -> Builder:
    axis_numbers = stream.read_items(stream.read_i32, stream.read_i32() if header.version >= 27 else 1)
    axes = tuple(_SPECIAL_AXES.get(number) or _decode_static_axis(number) for number in axis_numbers)
    operation = REDUCTION_NAME.decode(stream.read_string())
    keepdims = stream.read_bool() if header.version >= 24 else True
    # CNTK's loader keeps the axes of a reduction over all static ones, whatever the file says.
    keepdims = keepdims or axes == (ALL_STATIC_AXES,)
    return functools.partial(load_reduction, reduction_op_name=operation, axes=axes, keepdims=keepdims)


def _read_seed(stream: ByteStream, header: NodeHeader) -> int:
    if header.version < 16:
        return SentinelValueForAutoSelectRandomSeed
    # In version 16 a Windows writer used 4 bytes. The next node, or the end of the list, then starts 12 bytes on.
    is_narrow = header.version == 16 and any(stream.has_marker(text, 12) for text in ("float", "double", "ENodeList"))
    seed = stream.read_u32() if is_narrow else stream.read_u64()
    stream.read_u64()  # The offset into CNTK's generator, which is not ours.
    return seed


@register_node_type("Dropout", operand_counts=(1,))
def _read_dropout(stream: ByteStream, header: NodeHeader) -> Builder:
    """The file does not store the rate."""
    return functools.partial(ops.dropout, dropout_rate=0, seed=_read_seed(stream, header))


def _read_sampling(sample: Builder, stream: ByteStream, header: NodeHeader) -> Builder:
    allow_duplicates, sample_count, seed = stream.read_bool(), stream.read_u64(), _read_seed(stream, header)
    return lambda weights: sample(weights, sample_count, allow_duplicates, seed)


register_node_type("RandomSample", operand_counts=(1,))(functools.partial(_read_sampling, ops.random_sample))
register_node_type("RandomSampleInclusionFrequency", operand_counts=(1,))(
    functools.partial(_read_sampling, ops.random_sample_inclusion_frequency)
)
