"""Ops that cut, join, repeat and pad tensors. Along an axis of symbolic size, each is a `take` at computed indices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align
from cntk_layers.formats.onnx.importing.converters.elementwise import clip, compute
from cntk_layers.formats.onnx.importing.converters.indexing import slice_static_axis, take
from cntk_layers.formats.onnx.importing.converters.shapes import (
    create_indices,
    expand,
    insert_axis,
    orient_vector,
    reshape,
)
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.polynomials import maximum, minimum
from cntk_layers.formats.onnx.importing.sizes import (
    Size,
    compare_less,
    is_ragged,
    is_symbolic,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import (
    FLOAT32,
    DynamicFactor,
    HostTensor,
    Tensor,
    Value,
    create_host_tensor,
    create_tensor,
    is_foldable,
    replace_size,
    require_small,
)

# Exporters give a bound of at least this magnitude to mean the end of the axis.
_OPEN_END = 2**31 - 1
_PAD_MODES = ("constant", "edge", "reflect", "wrap")


def _clamp_bound(bound: Size, size: Size, lowest: Size, highest: Size) -> Size:
    if not is_symbolic(bound) and abs(bound) >= _OPEN_END:
        return highest if bound > 0 else lowest
    return minimum(maximum(bound + compare_less(bound, 0) * size, lowest), highest)


def _trim_sequence(x: Tensor, axis: int, start: int, end: int, length: Size) -> Tensor:
    steps = ops.sequence.slice(x.variable, start, 0 if end >= _OPEN_END else end)
    return create_tensor(steps, replace_size(x.shape, axis, length), x.dtype, x.batch, DynamicFactor(axis, length))


def slice_axis(x: Value, axis: int, start: Size, end: Size, step: int = 1) -> Value:
    """`x[start:end:step]` along one axis, with ONNX's clamping."""
    size = x.shape[axis]
    if is_symbolic(size) and end == substitute_declared_sizes(size) and step > 0:
        end = _OPEN_END
    if step > 0:
        first, limit = (_clamp_bound(bound, size, 0, size) for bound in (start, end))
    else:
        first, limit = _clamp_bound(start, size, 0, size - 1), _clamp_bound(end, size, -1, size - 1)
    step = max(-_OPEN_END, min(step, _OPEN_END))
    count = (maximum((limit - first) * (1 if step > 0 else -1), 0) + abs(step) - 1) // abs(step)
    if count == size and step == 1:
        return x
    if count == 0 and not any(map(is_symbolic, shape := replace_size(x.shape, axis, 0))):
        return create_host_tensor(np.empty(shape), x.dtype)
    if not is_foldable(x) and not any(map(is_symbolic, (size, first, count))):
        return slice_static_axis(x, axis, range(first, first + count * step, step))
    if count == 1:
        return insert_axis(take(x, create_host_tensor(first, FLOAT32), axis), axis)
    if isinstance(x, Tensor) and x.is_sequence_axis(axis) and step == 1 and not any(map(is_symbolic, (start, end))):
        if 0 <= start < _OPEN_END and (-_OPEN_END < end < 0 or end >= _OPEN_END) and is_ragged(count):
            return _trim_sequence(x, axis, start, end, count)
    return take(x, compute("Add", compute("Mul", create_indices(count), step), first), axis)


def reverse_axis(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, -1, -_OPEN_END, -1)


@converts("Slice")
def _convert_slice(node: Node) -> Value:
    x, starts, ends = node.get_input(), node.get_required_sizes("starts", 1), node.get_required_sizes("ends", 2)
    axes, steps = node.get_axes(3, x.rank, range(len(starts))), node.get_constants("steps", 4, [1] * len(starts))
    for bounds in zip(axes, starts, ends, steps, strict=True):
        x = slice_axis(x, *bounds)
    return x


@converts("Crop")
def _convert_crop(node: Node) -> Value:
    """An op of ONNX's first versions, which CNTK writes."""
    x, (left, top, right, bottom) = node.get_input(), node.get_required_attribute("border")
    height, width = node.get_attribute("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return slice_axis(slice_axis(x, 2, top, top + height), 3, left, left + width)


@converts("Split")
def _convert_split(node: Node) -> list[Value]:
    x, count = node.get_input(), node.get_attribute("num_outputs", len(node.output_names))
    axis = node.get_axis(x.rank, 0)
    sizes = node.get_sizes("split", 1) or [(x.shape[axis] + count - 1) // count] * len(node.output_names)
    return [slice_axis(x, axis, *bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _select_along_axis(condition: Value, axis: int, if_true: Value, if_false: Value) -> Value:
    return compute("Where", orient_vector(condition, axis, if_true.rank), if_true, if_false)


def _concatenate_sequences(parts: Sequence[Value], axis: int) -> Value:
    positions = create_indices(sum(part.shape[axis] for part in parts))
    result, offset = None, 0
    for part in parts:
        size = part.shape[axis]
        if size != 1:
            part = take(part, clip(compute("Sub", positions, offset), 0, maximum(size - 1, 0)), axis)
        result = _select_along_axis(compute("Less", positions, offset), axis, result, part) if result else part
        offset += size
    return cast(Value, result)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    parts = [value for value in values if value.shape[axis] != 0] or [values[0]]
    size, dtype = sum(part.shape[axis] for part in parts), parts[0].dtype
    if len(parts) == 1:
        return parts[0]
    if is_foldable(*parts):
        require_small(replace_size(parts[0].shape, axis, size))
        return create_host_tensor(np.concatenate([cast(HostTensor, part).array for part in parts], axis), dtype)
    if any(is_ragged(part.shape[axis]) for part in parts):
        return _concatenate_sequences(parts, axis)
    labels = [replace_size(tuple(range(part.rank)), axis, ("part", index)) for index, part in enumerate(parts)]
    alignment = align(parts, labels, along=[own[axis] for own in labels])
    variable = ops.splice(*alignment.variables, axis=alignment.get_static_axis(axis))
    return alignment.create_result(variable, dtype, new_sizes={axis: size})


@converts("Concat")
def _convert_concat(node: Node) -> Value:
    return concatenate(node.get_inputs(), node.get_axis(node.get_input().rank, 1))


@converts("Tile", first_version=6)
def _convert_tile(node: Node) -> Value:
    x, repeats = node.get_input(), node.get_required_sizes("repeats", 1)
    for axis, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        if size == 1:
            x = expand(x, replace_size((1,) * x.rank, axis, count))
        elif count != 1:
            x = take(x, compute("Mod", create_indices(size * count), size), axis)
    return x


def pad_axis(x: Value, axis: int, before: Size, after: Size, mode: str, fill: Value) -> Value:
    if mode != "constant":
        # Negative pads crop the axis before the rest is filled from it.
        x = slice_axis(x, axis, maximum(-before, 0), maximum(x.shape[axis] + minimum(after, 0), 0))
        before, after = maximum(before, 0), maximum(after, 0)
    size = x.shape[axis]
    is_fixed = not any(map(is_symbolic, (before, after))) and min(before, after) >= 0 and not is_ragged(size)
    if mode == "constant" and is_fixed and isinstance(fill, HostTensor) and not (fill.is_symbolic or is_foldable(x)):
        alignment = align([x], along=[axis])
        pattern = [(before, after) if label == axis else (0, 0) for label in alignment.get_static_labels()]
        variable = ops.pad(alignment.variables[0], pattern, constant_value=float(fill.array))
        return alignment.create_result(variable, x.dtype, new_sizes={axis: size + before + after})
    positions = compute("Sub", create_indices(maximum(size + before + after, 0)), before)
    if mode == "wrap":
        return take(x, compute("Mod", positions, size), axis)
    if mode == "reflect":
        period = maximum(2 * size - 2, 1)
        phases = compute("Mod", positions, period)
        return take(x, compute("Min", phases, compute("Sub", period, phases)), axis)
    nearest = clip(positions, 0, maximum(size - 1, 0))
    edges = take(x, nearest, axis)
    is_inside = compute("And", compute("GreaterOrEqual", positions, 0), compute("Less", positions, size))
    return edges if mode == "edge" else _select_along_axis(is_inside, axis, edges, fill)


@converts("Pad", first_version=2)
def _convert_pad(node: Node) -> Value:
    x, pads = node.get_input(), node.get_required_sizes("pads", 1)
    mode = node.get_choice("mode", dict(zip(_PAD_MODES, _PAD_MODES, strict=True)))
    fill = node.get_input(2) if node.has_input(2) else create_host_tensor(node.get_attribute("value", 0), x.dtype)
    fill = reshape(HostTensor(fill.array, fill.dtype) if isinstance(fill, HostTensor) else fill, ())
    axes = node.get_axes(3, x.rank, range(x.rank))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (0, 0):
            x = pad_axis(x, axis, before, after, mode, fill)
    return x
