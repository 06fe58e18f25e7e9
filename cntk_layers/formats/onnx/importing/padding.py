"""Moves a sequence axis to a padded static axis and back, and reshapes samples that have such axes."""

from __future__ import annotations

import dataclasses

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    Size,
    Sizes,
    apply_size_op,
    get_sequence_of_length,
    is_ragged,
    is_symbolic,
)
from cntk_layers.formats.onnx.importing.tensors import DynamicFactor, Tensor, cast_variable, remove_factors
from cntk_layers.graph.function import apply
from cntk_layers.graph.types import FreeDimension
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.onnx.dynamic_sizes import PAD_SEQUENCE, RANGE, UNPAD_SEQUENCE
from cntk_layers.ops.onnx.tensors import RESHAPE_LIKE


def move_axis(variable: Variable, source: int, destination: int) -> Variable:
    order = [axis for axis in range(len(variable.shape)) if axis != source]
    order.insert(destination, source)
    return variable if source == destination else ops.transpose(variable, order).output


def pad_sequence(x: Tensor, padding_value: float) -> Tensor:
    """`x` with its sequence axis as a padded static axis."""
    assert x.sequence
    axis = x.sequence.axis
    if axis in x.static_axes:
        raise DynamicAxisError("it works along a sequence axis that is merged with a static axis")
    padded = dataclasses.replace(x, sequence=None)
    variable = apply(PAD_SEQUENCE, x.variable, padding_value=float(padding_value)).output
    return padded.replace_variable(move_axis(variable, 0, padded.static_axes.index(axis)))


def unpad_sequence(x: Tensor) -> Tensor:
    """`x` with its padded axis as the sequence axis, if it has just one and the variable has no sequence axis yet."""
    if len(x.padded_axes) != 1 or x.variable.has_sequence_axis():
        return x
    (axis,) = x.padded_axes
    length = x.sample_shape[axis]
    outer_size = 1
    if x.batch and x.batch.axis == axis and x.batch.outer_size != length:
        if x.batch.outer_size != 1:
            raise DynamicAxisError("it interleaves the batch axis and a sequence axis")
        outer_size = x.batch.size
    sequence = get_sequence_of_length(length)
    variable = move_axis(x.variable, x.static_axes.index(axis), 0)
    if not variable.dynamic_axes:
        variable = ops.reconcile_dynamic_axes(variable, _create_mask(length)).output
    variable = apply(UNPAD_SEQUENCE, variable, sequence).output
    return dataclasses.replace(x, variable=variable, sequence=DynamicFactor(axis, length, outer_size))


def _create_mask(*lengths: Size) -> Variable:
    """1 at the valid steps of a padded axis, else 0. Several lengths are checked to be equal when data is fed."""
    ones = ops.alias(1.0)
    for length in lengths:
        ones = ops.reconcile_dynamic_axes(ones, cast_variable(get_sequence_of_length(length), np.float32))
    return apply(PAD_SEQUENCE, ones, padding_value=0.0).output


def fill_padding(x: Tensor, axis: int, padding_value: float, expected_length: Size) -> Tensor:
    """`x` with this value in the padding of `axis`, whose length must equal `expected_length` when data is fed."""
    mask = _create_mask(*dict.fromkeys([x.sample_shape[axis], expected_length]))
    trailing_ones = (1,) * sum(other > axis for other in x.static_axes)
    mask = cast_variable(ops.reshape(mask, (-1, *trailing_ones)).output, x.variable.dtype)
    return x.replace_variable(ops.element_select(mask, x.variable, padding_value))


def reshape_variable(variable: Variable, old_shape: Sizes, new_shape: Sizes) -> Variable:
    """`variable` with another static shape. Padded axes must stay whole."""
    if old_shape == new_shape:
        return variable
    shortest = min(len(old_shape), len(new_shape))
    start = next((n for n in range(shortest) if old_shape[n] != new_shape[n]), shortest)
    kept_count = next((n for n in range(shortest - start) if old_shape[~n] != new_shape[~n]), shortest - start)
    changed = new_shape[start : len(new_shape) - kept_count]
    if sum(map(is_symbolic, changed)) <= 1:
        return ops.reshape(variable, _mark_free(changed), start, len(old_shape) - kept_count).output
    vectors = [_create_mask(n) if is_ragged(n) else apply_size_op(RANGE, n) for n in new_shape if is_symbolic(n)]
    return apply(RESHAPE_LIKE, variable, *vectors, new_shape=_mark_free(new_shape)).output


def remove_batch_factor(x: Tensor) -> Tensor:
    """One item of `x`. The variable keeps its batch axis, so each item is computed apart."""
    if not x.batch:
        return x
    sequence = x.sequence
    if sequence and sequence.axis == x.batch.axis and x.batch.outer_size == 1:
        sequence = sequence._replace(outer_size=sequence.outer_size // x.batch.size)
    item = Tensor(x.variable, remove_factors(x.shape, x.batch), x.dtype, None, sequence)
    return item.replace_variable(reshape_variable(x.variable, x.static_shape, item.static_shape))


def _mark_free(shape: Sizes) -> tuple[int, ...]:
    return tuple(FreeDimension if is_symbolic(size) else size for size in shape)
