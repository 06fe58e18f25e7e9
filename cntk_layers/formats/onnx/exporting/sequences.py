"""Ops along the dynamic axes, on padded tensors."""

from __future__ import annotations

import math

import numpy as np

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.static import REDUCTIONS, Axes, get_static_axes
from cntk_layers.formats.onnx.exporting.tensors import Tensor

_NEUTRAL_ELEMENTS = {"Sum": 0, "Mean": 0, "Prod": 1, "Max": -math.inf, "Min": math.inf, "LogSum": -math.inf}

converts("ReconcileDynamicAxis")(lambda builder, x, reference: x)
converts("PackedIndex")(lambda builder, x, indices, **_: indices)
converts("UnpackBatchAxis")(lambda builder, x: builder.make_output(builder.broadcast(x).name))


@converts("Sequence::First")
def _convert_first(builder: Builder, x: Tensor) -> Tensor:
    return builder.make_output(builder.Gather(builder.broadcast(x), 0, axis=1))


@converts("Sequence::Last")
def _convert_last(builder: Builder, x: Tensor) -> Tensor:
    last_indices = builder.Sub(builder.get_layout(x.variable).lengths, 1)
    return builder.make_output(builder.take_steps(builder.broadcast(x), last_indices))


@converts("Sequence::ReduceSum")
def _convert_sum(builder: Builder, x: Tensor) -> Tensor:
    return builder.make_output(builder.ReduceSum(builder.fill_padding(x), [1], keepdims=0))


@converts("Sequence::ReduceMax")
def _convert_max(builder: Builder, x: Tensor) -> Tensor:
    return builder.make_output(builder.ReduceMax(builder.fill_padding(x, -math.inf), [1], keepdims=0))


@converts("Sequence::Reverse")
def _convert_reverse(builder: Builder, x: Tensor) -> Tensor:
    layout = builder.get_layout(x.variable)
    last_indices = builder.Unsqueeze(builder.Sub(layout.lengths, 1), [1])
    indices = builder.Sub(last_indices, builder.make_step_indices(layout.width))
    return builder.make_output(builder.take_steps(builder.broadcast(x), indices))


@converts("Sequence::Slice")
def _convert_slice(builder: Builder, x: Tensor, *, begin_index: int, end_index: int) -> Tensor:
    lengths = builder.get_layout(x.variable).lengths
    begins = builder.Max(builder.Add(lengths, begin_index), 0) if begin_index < 0 else builder.Min(lengths, begin_index)
    ends = builder.Add(lengths, end_index) if end_index <= 0 else builder.Min(lengths, end_index)
    layout = builder.define_layout(builder.output, builder.Max(builder.Sub(ends, begins), 0))
    indices = builder.Add(builder.make_step_indices(layout.width), builder.Unsqueeze(begins, [1]))
    return builder.make_output(builder.take_steps(builder.broadcast(x), indices))


@converts("Where")
def _convert_where(builder: Builder, condition: Tensor, **_: object) -> Tensor:
    """Result j is the number of steps by whose end at most j results have been emitted."""
    counts = builder.cast(builder.reshape_trailing(builder.fill_padding(condition), 2, []), np.float64)
    tolerance = np.array(1 - float(np.finfo(condition.variable.dtype).eps))
    totals = builder.cast(builder.Ceil(builder.Mul(builder.CumSum(counts, 1), tolerance)), np.int64)
    batch_size = builder.get_batch_size(condition.variable)
    # A negative condition lowers the total, but emitted results stay.
    (lengths,), (emitted,) = builder.add_scan(
        lambda states, steps: ([builder.Max(*states, *steps)],) * 2, [builder.Expand(0, batch_size)], [(totals, 2)]
    )
    is_sequence = builder.output.has_sequence_axis()
    builder.define_batch_size(builder.output, lengths)
    width = builder.define_layout(builder.output, lengths).width if is_sequence else builder.get_name([1])
    zeros = builder.Expand(0, builder.concat_sizes(batch_size, builder.Add(width, 1)))
    ones = builder.Expand(1, builder.Shape(emitted))
    histogram = builder.ScatterElements(zeros, builder.Min(emitted, width), ones, axis=1, reduction="add")
    indices = builder.cast(builder.Slice(builder.CumSum(histogram, 1), [0], width, [1]))
    return builder.make_output(indices if is_sequence else builder.Squeeze(indices, [1]))


@converts("GatherPacked")
def _convert_gather(builder: Builder, x: Tensor, indices: Tensor) -> Tensor:
    integers = builder.cast(builder.broadcast(indices), np.int64)
    return builder.make_output(builder.take_steps(builder.broadcast(x), integers))


@converts("ScatterPacked")
def _convert_scatter(builder: Builder, x: Tensor, indices: Tensor, condition: Tensor) -> Tensor:
    """Padding steps add zero to step 0."""
    targets, updates = (
        builder.insert_axes(builder.fill_padding(operand), 1, 2 - len(operand.variable.dynamic_axes))
        for operand in (indices, x)
    )
    updates = builder.resize_steps(updates, 2 + len(x.shape), builder.Shape(targets, start=1))
    targets = builder.insert_axes(builder.cast(targets, np.int64), 2, len(x.shape))
    sizes = builder.get_batch_size(builder.output), builder.get_layout(builder.output).width
    # ONNX Runtime cannot scatter and add in float16.
    dtype = np.promote_types(builder.dtype, np.float32)
    zeros = builder.Expand(np.zeros((), dtype), builder.concat_sizes(*sizes, builder.Shape(updates, start=2)))
    targets = builder.Expand(targets, builder.Shape(updates))
    sums = builder.ScatterElements(zeros, targets, builder.cast(updates, dtype), axis=1, reduction="add")
    return builder.make_output(builder.cast(sums))


@converts("UnpackSequenceOp")
def convert_unpack(builder: Builder, x: Tensor, *, padding_value: float, no_mask_output: bool) -> list[Tensor]:
    layout = builder.get_layout(x.variable)
    outputs = [builder.fill_padding(x, padding_value), builder.cast(layout.mask)][: 2 - no_mask_output]
    max_length = builder.ReduceMax(layout.lengths)
    return [builder.make_output(builder.Slice(output, [0], max_length, [1])) for output in outputs]


@converts("ToSequenceOp")
def _convert_to_sequence(builder: Builder, x: Tensor, lengths: Tensor | None = None, **_: object) -> Tensor:
    x = builder.broadcast(x)
    width = builder.Shape(x, start=1, end=2)
    if lengths is None:
        counts = builder.Expand(width, builder.get_batch_size(builder.output))
    else:
        counts = builder.cast(builder.Reshape(builder.broadcast(lengths), [-1]), np.int64)
    builder.define_layout(builder.output, counts, width)
    return convert_to_sequence_like(builder, x, x)


@converts("ToSequenceLikeOp")
def convert_to_sequence_like(builder: Builder, x: Tensor, reference: Tensor) -> Tensor:
    x = builder.broadcast(x)
    return builder.make_output(builder.resize_steps(x, x.rank, builder.get_layout(builder.output).width))


@converts("ToBatchAxis")
def _convert_to_batch(builder: Builder, x: Tensor) -> Tensor:
    builder.define_batch_size(builder.output, x)
    return builder.make_output(x.name)


@converts("ReduceRows")
def _convert_reduce_rows(builder: Builder, x: Tensor, *, reduction_op_name: str, axes: Axes, keepdims: bool) -> Tensor:
    if reduction_op_name not in REDUCTIONS:
        raise ValueError("it finds an index across the batch")
    x = builder.broadcast(x)
    reduced_axes = [*range(x.dynamic_rank), *get_static_axes(x, axes)]
    if reduction_op_name == "Mean" and x.dynamic_rank == 2:
        ones = x._replace(name=builder.Expand(1.0, builder.Shape(x)))
        total, count = (builder.ReduceSum(builder.fill_padding(operand), keepdims=0) for operand in (x, ones))
        return builder.make_output(builder.Div(total, count))
    operand = builder.fill_padding(x, _NEUTRAL_ELEMENTS[reduction_op_name])
    result = getattr(builder, REDUCTIONS[reduction_op_name])(operand, reduced_axes)
    return builder.make_output(builder.Squeeze(result, reduced_axes if axes is None or not keepdims else [0]))
