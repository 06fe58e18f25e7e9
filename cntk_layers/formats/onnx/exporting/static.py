"""Ops on the static axes of each sample."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import IDENTITY_OPS, converts
from cntk_layers.formats.onnx.exporting.nodes import get_element_type
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.ops.slicing import REFLECT_PAD, SYMMETRIC_PAD

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Axes = Ints | None

_SAME_NAME = "Abs Erf Floor Exp Tanh Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh Pow".split()
_RENAMED = {"Negate": "Neg", "ReLU": "Relu", "ELU": "Elu", "StableSigmoid": "Sigmoid", "Plus": "Add", "Minus": "Sub"}
_RENAMED |= {"ElementTimes": "Mul", **dict.fromkeys(IDENTITY_OPS, "Identity")}
_COMPARISONS = {"Equal": "Equal", "Less": "Less", "Greater": "Greater"}
_COMPARISONS |= {"LessEqual": "LessOrEqual", "GreaterEqual": "GreaterOrEqual"}
REDUCTIONS = {name: f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod")} | {"LogSum": "ReduceLogSumExp"}
_MAX_INDEX = np.iinfo(np.int64).max


def _register_elementwise(op_name: str, formula: Callable[..., str]) -> None:
    converts(op_name)(lambda builder, *operands, **_: formula(builder, *builder.align_ranks(*operands)))


for _op_name, _op_type in {**{name: name for name in _SAME_NAME}, **_RENAMED}.items():
    _register_elementwise(_op_name, lambda builder, *operands, op=_op_type: getattr(builder, op)(*operands))
for _op_name, _op_type in _COMPARISONS.items():
    _register_elementwise(
        _op_name, lambda builder, *operands, op=_op_type: builder.cast(getattr(builder, op)(*operands))
    )

_register_elementwise("NotEqual", lambda builder, x, y: builder.cast(builder.Not(builder.Equal(x, y))))
_register_elementwise("Select", lambda builder, flag, x, y: builder.Where(builder.Equal(flag, 0.0), y, x))
_register_elementwise("Clip", lambda builder, x, low, high: builder.Max(builder.Min(x, high), low))
_register_elementwise("Log", lambda builder, x: builder.Where(builder.Less(x, 1e-37), -85.1, builder.Log(x)))
_register_elementwise("Sqrt", lambda builder, x: builder.Sqrt(builder.Max(x, 0.0)))
_register_elementwise("Reciprocal", lambda builder, x: builder.Where(builder.Equal(x, 0.0), 0.0, builder.Reciprocal(x)))
_register_elementwise(
    "LogPlus",
    lambda builder, x, y: builder.Add(builder.Max(x, y), builder.Softplus(builder.Neg(builder.Abs(builder.Sub(x, y))))),
)
_register_elementwise("StraightThrough", lambda builder, x: builder.Where(builder.Greater(x, 0.0), 1.0, -1.0))
_register_elementwise("Cast", lambda builder, x: builder.cast(x))
converts("Gelu")(lambda builder, x, approximate: builder.Gelu(x, approximate="tanh" if approximate else "none"))


@converts("ConstantOp")
def _convert_fill(builder: Builder, x: Tensor, *, fill_value: float, **_: object) -> str:
    return builder.Expand(float(fill_value), builder.Shape(x))


@converts("RandomDistribution")
def _convert_random(
    builder: Builder, *like: Tensor, random_distribution_type: str, random_distribution_args: Floats, **_: object
) -> Tensor:
    template = builder.broadcast(like[0]).name if like else builder.Expand(0.0, list(builder.output.shape))
    kind, (first, *rest) = random_distribution_type, random_distribution_args
    draw = builder.RandomNormalLike if kind == "normal" else builder.RandomUniformLike
    samples = draw(template, dtype=get_element_type(builder.dtype))
    if kind == "bernoulli":
        return builder.make_output(builder.cast(builder.Less(samples, first)))
    if kind == "gumbel":
        samples = builder.Neg(builder.Log(builder.Neg(builder.Log(samples))))
    scale = rest[0] - first if kind == "uniform" else rest[0]
    return builder.make_output(builder.Add(builder.Mul(samples, scale), first))


def get_static_axes(x: Tensor, axes: Axes) -> list[int]:
    return list(range(x.dynamic_rank, x.rank)) if axes is None else sorted({x.get_axis(axis) for axis in axes})


@converts("ReduceElements")
def _convert_reduce(builder: Builder, x: Tensor, *, reduction_op_name: str, axes: Axes, keepdims: bool) -> str:
    if reduction_op_name in REDUCTIONS:
        options = {"keepdims": int(keepdims and axes is not None), "noop_with_empty_axes": 1}
        return getattr(builder, REDUCTIONS[reduction_op_name])(x, get_static_axes(x, axes), **options)
    find_index = builder.ArgMax if reduction_op_name == "Argmax" else builder.ArgMin
    if axes is None:
        return builder.cast(find_index(builder.reshape_trailing(x, x.dynamic_rank, [-1]), axis=-1, keepdims=0))
    return builder.cast(find_index(x, axis=x.get_axis(axes[0]), keepdims=int(keepdims)))


def _normalize(builder: Builder, op_type: str, x: Tensor, axis: int | None) -> str:
    normalize = getattr(builder, op_type)
    if axis is not None or len(x.shape) == 1:
        return normalize(x, axis=x.get_axis(axis or 0))
    return builder.Reshape(normalize(builder.reshape_trailing(x, x.dynamic_rank, [-1]), axis=-1), builder.Shape(x))


converts("Softmax")(lambda builder, x, axis: _normalize(builder, "Softmax", x, axis))
converts("Hardmax")(lambda builder, x, axis=None: _normalize(builder, "Hardmax", x, axis))


def _select_by_label(builder: Builder, scores: Tensor, target: Tensor, axis: int | None) -> str:
    dynamic_rank, rank = max(scores.dynamic_rank, target.dynamic_rank), max(len(scores.shape), len(target.shape))
    axes = list(range(dynamic_rank, dynamic_rank + rank)) if axis is None else [dynamic_rank + axis % rank]
    total = builder.ReduceSum(builder.Mul(*builder.align_ranks(scores, target)), axes, noop_with_empty_axes=1)
    shape = builder.output.shape
    return total if len(shape) == rank else builder.reshape_trailing(total, dynamic_rank, shape)


@converts("CrossEntropyWithSoftmax")
def _convert_cross_entropy(builder: Builder, output: Tensor, target: Tensor, *, axis: int | None) -> str:
    log_probabilities = output._replace(name=_normalize(builder, "LogSoftmax", output, axis))
    return builder.Neg(_select_by_label(builder, log_probabilities, target, axis))


@converts("ClassificationError")
def _convert_classification_error(builder: Builder, output: Tensor, target: Tensor) -> str:
    predictions = output._replace(name=builder.Hardmax(output, axis=-1))
    return builder.Sub(1.0, _select_by_label(builder, predictions, target, -1))


@converts("CosDistance")
def _convert_cosine(builder: Builder, x: Tensor, y: Tensor) -> str:
    def normalize(operand: Tensor) -> str:
        vectors = builder.LpNormalization(builder.reshape_trailing(operand, operand.dynamic_rank, [-1]), axis=-1)
        missing_count = max(x.dynamic_rank, y.dynamic_rank) - operand.dynamic_rank
        return builder.insert_axes(vectors, operand.dynamic_rank, missing_count)

    return builder.ReduceSum(builder.Mul(normalize(x), normalize(y)), [-1], keepdims=0)


@converts("TopK")
def _convert_top_k(builder: Builder, x: Tensor, *, num_items: int, axis: int) -> list[str]:
    values, indices = builder.add_node("TopK", [x, [num_items]], 2, axis=x.get_axis(axis))
    return [values, builder.cast(indices)]


@converts("Slice")
def _convert_slice(builder: Builder, x: Tensor, *, axes: Ints, begins: Ints, ends: Ints, strides: Ints) -> str:
    tensor_axes = [x.get_axis(axis) for axis in axes]
    result = builder.Slice(x, begins, [end or _MAX_INDEX for end in ends], tensor_axes)
    for index, stride in zip(tensor_axes, strides, strict=True):
        if stride != 1:
            start, end = (0, _MAX_INDEX) if stride > 0 else (-1, -_MAX_INDEX)
            result = builder.Slice(result, [start], [end], [index], [stride])
    return result


@converts("Splice")
def _convert_splice(builder: Builder, *operands: Tensor, axis: int | None) -> str:
    rank, dynamic_rank = len(builder.output.shape), max(x.dynamic_rank for x in operands)
    index = dynamic_rank + (axis or 0) % rank
    parts = builder.align_ranks(*operands, static_rank=rank)
    shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in operands]
    others = [shape[: index - dynamic_rank] + shape[index - dynamic_rank + 1 :] for shape in shapes]
    if len(set(others)) > 1 or any(x.dynamic_rank != dynamic_rank for x in operands):
        is_other_axis = np.arange(dynamic_rank + rank) != index
        broadcast_shape = builder.Where(is_other_axis, builder.Max(*map(builder.Shape, parts)), 1)
        parts = [builder.Expand(part, broadcast_shape) for part in parts]
    return builder.Concat(*parts, axis=index)


@converts("Reshape")
def _convert_reshape(
    builder: Builder, x: Tensor, *, new_shape: Ints, begin_axis: int | None, end_axis: int | None
) -> str:
    begin, end = (len(x.shape[:bound]) for bound in (begin_axis, end_axis))
    if min(builder.output.shape, default=0) >= 0:
        return builder.reshape_trailing(x, x.dynamic_rank, builder.output.shape)
    sizes = [0] * (x.dynamic_rank + begin) + [max(size, -1) for size in new_shape]
    return builder.Reshape(x, builder.concat_sizes(sizes, builder.Shape(x, start=x.dynamic_rank + end)))


@converts("Squeeze")
def _convert_squeeze(builder: Builder, x: Tensor, *, axes: Ints) -> str:
    return builder.Squeeze(x, get_static_axes(x, axes)) if axes else x.name


@converts("TransposeAxes")
def _convert_transpose(builder: Builder, x: Tensor, *, perm: Axes = None, axis1: int = 0, axis2: int = 0) -> str:
    rank = x.dynamic_rank + len(builder.output.shape)
    order = list(range(rank))
    if perm is None:
        first, second = (axis if axis < 0 else axis - len(x.shape) for axis in (axis1, axis2))
        order[first], order[second] = order[second], order[first]
    else:
        order[rank - len(perm) :] = [rank - len(perm) + axis for axis in perm]
    return builder.Transpose(builder.insert_axes(x, x.dynamic_rank, rank - x.rank), perm=order)


@converts("Pad")
def _convert_pad(
    builder: Builder, x: Tensor, *, padding_head: Ints, padding_foot: Ints, padding_mode: int, **options: float
) -> str:
    if padding_mode not in (REFLECT_PAD, SYMMETRIC_PAD):
        return builder.pad_trailing(x, x.dynamic_rank, padding_head, padding_foot, options["padding_constant_value"])
    result, skip = x.name, int(padding_mode == REFLECT_PAD)
    for axis, head, foot in zip(get_static_axes(x, None), padding_head, padding_foot, strict=True):
        before = [builder.Slice(result, [head - 1 + skip], [0 if skip else -_MAX_INDEX], [axis], [-1])] if head else []
        after = [builder.Slice(result, [-1 - skip], [-1 - skip - foot], [axis], [-1])] if foot else []
        result = builder.Concat(*before, result, *after, axis=axis)
    return result


@converts("OneHotOp")
def _convert_one_hot(builder: Builder, x: Tensor, *, num_classes: int, axis: int, **_: object) -> str:
    index = x.dynamic_rank + axis % (len(x.shape) + 1)
    classes = builder.insert_axes(builder.Range(0, num_classes, 1), 1, x.rank - index)
    return builder.cast(builder.Equal(builder.Unsqueeze(builder.cast(x, np.int64), [index]), classes))


@converts("Gather")
def _convert_gather(builder: Builder, reference: Tensor, indices: Tensor, *, axis: int) -> str:
    """Indices are clipped, since those of padding may be anything; negative ones give zeros."""
    index, batch_rank = axis % len(reference.shape), reference.dynamic_rank
    indices = builder.broadcast(indices, batch_rank) if indices.dynamic_rank else indices
    integers = builder.cast(indices, np.int64)
    last = builder.Sub(builder.Gather(builder.Shape(reference), reference.get_axis(index)), 1)
    clipped = builder.Min(builder.Max(integers, 0), last)
    if not indices.dynamic_rank:
        gathered = builder.Gather(reference, clipped, axis=reference.get_axis(index))
    else:
        other_axes = [other for other in range(batch_rank, reference.rank) if other != batch_rank + index]
        transposed = builder.Transpose(reference, perm=[*range(batch_rank), batch_rank + index, *other_axes])
        gathered = builder.GatherND(transposed, builder.Unsqueeze(clipped, [-1]), batch_dims=batch_rank)
        end, total = indices.rank, indices.dynamic_rank + len(builder.output.shape)
        order = [*range(indices.dynamic_rank), *range(end, end + index), *range(indices.dynamic_rank, end)]
        gathered = builder.Transpose(gathered, perm=[*order, *range(end + index, total)])
    trailing_rank = len(reference.shape) - 1 - index
    is_in_range = builder.insert_axes(builder.GreaterOrEqual(integers, 0), indices.rank, trailing_rank)
    return builder.Where(builder.insert_axes(is_in_range, indices.dynamic_rank, index), gathered, 0.0)


@converts("EyeLikeOp")
def _convert_eye(builder: Builder, x: Tensor, **_: object) -> Tensor:
    x = builder.broadcast(x)
    return x._replace(name=builder.EyeLike(x))
