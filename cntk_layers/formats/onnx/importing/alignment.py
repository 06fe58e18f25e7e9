"""Decides which dynamic axes an op leaves alone, so that its converter sees only static axes.

A converter labels the axes of its operands, as `einsum` does, and names the labels that the op works along. The batch
axis must have another label. So must the sequence axis, or it becomes a padded static axis. Each sequence then gets the
result that the file gives for that sequence alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.padding import fill_padding, pad_sequence, reshape_variable, unpad_sequence
from cntk_layers.formats.onnx.importing.polynomials import maximum
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    Size,
    find_batch_size,
    is_ragged,
    is_symbolic,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import (
    DynamicFactor,
    HostTensor,
    Tensor,
    Value,
    as_tensor,
    cast_variable,
    create_tensor,
)
from cntk_layers.graph.axis import SEQUENCE_AXIS
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.onnx.elementwise import get_storage_dtype

type Labels = Sequence[Hashable]


class _LabelledFactor(NamedTuple):
    label: Hashable
    size: Size
    outer_size: Size


@dataclasses.dataclass
class Alignment:
    """An op's operands as variables that agree on their dynamic axes."""

    variables: list[Variable]
    sizes: dict[Hashable, Size]
    batch: _LabelledFactor | None
    sequence: _LabelledFactor | None
    #: The labels that no variable has as a static axis.
    dynamic_labels: set[Hashable]
    #: The labels of the result, unless a converter gives others.
    labels: Labels

    def get_static_labels(self, labels: Labels | None = None) -> list[Hashable]:
        return [label for label in (self.labels if labels is None else labels) if label not in self.dynamic_labels]

    def get_static_axis(self, label: Hashable, labels: Labels | None = None) -> int:
        return self.get_static_labels(labels).index(label)

    def create_result(
        self,
        variable: Operand,
        dtype: np.dtype,
        labels: Labels | None = None,
        new_sizes: Mapping[Hashable, Size] | None = None,
    ) -> Tensor:
        """The tensor that `variable` holds. `new_sizes` has the sizes of the axes that the op has added or resized."""
        labels, sizes = self.labels if labels is None else labels, {**self.sizes, **(new_sizes or {})}
        batch, sequence = (
            factor and DynamicFactor(labels.index(factor.label), factor.size, factor.outer_size)
            for factor in (self.batch, self.sequence)
        )
        result = unpad_sequence(create_tensor(variable, [sizes[label] for label in labels], dtype, batch, sequence))
        # The width of a padded axis follows from its length, which a resized axis would not observe.
        if any(sizes[labels[axis]] != self.sizes.get(labels[axis]) for axis in result.padded_axes):
            raise DynamicAxisError("it resizes one of several sequence axes")
        return result


def align(
    values: Sequence[Value],
    labels: Sequence[Labels] | None = None,
    *,
    along: Collection[Hashable] = (),
    neutral_value: float | None = None,
    padding_value: float = 1,
    keeps_storage: bool = False,
) -> Alignment:
    """Align an op's operands. Axes with one label have one size, or size 1.

    Args:
        values: The operands.
        labels: For each operand, a label for each axis. By default, the axis numbers of NumPy's broadcast result.
        along: The labels of the axes whose elements the op combines or moves.
        neutral_value: The padding that leaves the result unchanged along those axes. Without it, none may be ragged.
        padding_value: The padding along other axes. 1 avoids divisions by zero, which would make gradients NaN.
        keeps_storage: Whether to leave integers in float32, and float16 as it is, since the op only moves elements.
    """
    rank = max(value.rank for value in values)
    labels = labels or [range(rank - value.rank, rank) for value in values]
    sizes = _unify_sizes(values, labels)
    tensors = [as_tensor(_fit_constant(value, own, sizes)) for value, own in zip(values, labels, strict=True)]
    batches = _collect_factors([x.batch for x in tensors], labels)
    if len(batches) > 1 or any(factor.label in along for factor in batches):
        raise DynamicAxisError("it combines the items of the batch axis")
    sequence = _choose_sequence_factor(tensors, labels, along, sizes)
    if sequence:
        tensors = _share_sequence_axis(tensors)
    else:
        fills = {label: neutral_value if label in along else padding_value for label in sizes}
        tensors = [_pad_operand(x, own, fills, along, sizes) for x, own in zip(tensors, labels, strict=True)]
    dynamic_labels = {
        own[axis] for x, own in zip(tensors, labels, strict=True) for axis in range(x.rank) if axis not in x.static_axes
    }
    variables = []
    for x, own in zip(tensors, labels, strict=True):
        shape = tuple(size for size, label in zip(x.sample_shape, own, strict=True) if label not in dynamic_labels)
        variable = x.variable if keeps_storage else cast_variable(x.variable, get_storage_dtype(x.dtype))
        variables.append(reshape_variable(variable, x.static_shape, shape))
    return Alignment(variables, sizes, next(iter(batches), None), sequence, dynamic_labels, range(rank))


def _collect_factors(factors: Sequence[DynamicFactor | None], labels: Sequence[Labels]) -> set[_LabelledFactor]:
    return {_LabelledFactor(own[f.axis], f.size, f.outer_size) for f, own in zip(factors, labels, strict=True) if f}


def _is_dynamic(size: Size) -> bool:
    return is_ragged(size) or find_batch_size(size) is not None


def _unify_sizes(values: Sequence[Value], labels: Sequence[Labels]) -> dict[Hashable, Size]:
    candidates: dict[Hashable, list[Size]] = {}
    for value, own in zip(values, labels, strict=True):
        for label, size in zip(own, value.shape, strict=True):
            candidates.setdefault(label, []).append(size)
    return {label: _unify_size(list(dict.fromkeys(sizes))) for label, sizes in candidates.items()}


def _unify_size(candidates: list[Size]) -> Size:
    sizes = [size for size in candidates if size != 1] or [1]
    fixed_sizes = [size for size in sizes if not is_symbolic(size)]
    if len(fixed_sizes) > 1:
        raise ValueError(f"its operands have sizes {fixed_sizes[0]} and {fixed_sizes[1]} along one axis")
    if dynamic_sizes := list(filter(_is_dynamic, sizes)):
        # Sequence lengths are compared when data is fed.
        if len(dynamic_sizes) > 1 and any(find_batch_size(size) is not None for size in dynamic_sizes):
            raise DynamicAxisError(f"its operands have sizes {dynamic_sizes[0]} and {dynamic_sizes[1]} along one axis")
        return min(dynamic_sizes, key=lambda size: len(str(size)))
    return fixed_sizes[0] if fixed_sizes else sizes[0] if len(sizes) == 1 else maximum(sizes[0], _unify_size(sizes[1:]))


def _fit_constant(value: Value, labels: Labels, sizes: Mapping[Hashable, Size]) -> Value:
    """A constant that only repeats along a dynamic axis of the declared size is broadcast to any size instead."""
    for axis, label in enumerate(labels):
        size, expected = value.shape[axis], sizes[label]
        if size == 1 or _is_dynamic(size) or not _is_dynamic(expected):
            continue
        if isinstance(value, HostTensor) and not value.is_symbolic and size == substitute_declared_sizes(expected):
            first = value.array.take([0], axis)
            if (value.array == first).all():
                value = HostTensor(first, value.dtype)
                continue
        raise DynamicAxisError(f"its operands have sizes {size} and {expected} along one axis")
    return value


def _choose_sequence_factor(
    tensors: Sequence[Tensor], labels: Sequence[Labels], along: Collection[Hashable], sizes: Mapping[Hashable, Size]
) -> _LabelledFactor | None:
    """The sequence axis of the result, or None if the operands' sequence axes must be padded."""
    factors = _collect_factors([x.sequence for x in tensors], labels)
    is_in_loop = any(x.variable.has_sequence_axis() and not x.sequence for x in tensors)
    if is_in_loop or any(x.padded_axes for x in tensors) or any(factor.label in along for factor in factors):
        return None
    if len(factors) > 1 and all(x.is_sequence_axis(x.sequence.axis) for x in tensors if x.sequence):
        factors = {factor._replace(size=sizes[factor.label]) for factor in factors}
    return factors.pop() if len(factors) == 1 else None


def _share_sequence_axis(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The default sequence axis is preferred, since users declare their labels on it."""
    variables = [x.variable for x in tensors if x.sequence]
    reference = min(variables, key=lambda variable: SEQUENCE_AXIS not in variable.dynamic_axes)
    return [x.replace_variable(reconcile_axes(x.variable, reference)) if x.sequence else x for x in tensors]


def reconcile_axes(variable: Variable, reference: Variable | None) -> Variable:
    """`reconcile_dynamic_axes` for variables of any two dtypes."""
    if reference is None or variable.dynamic_axes == reference.dynamic_axes:
        return variable
    return ops.reconcile_dynamic_axes(variable, cast_variable(reference, variable.dtype)).output


def _pad_operand(
    x: Tensor,
    labels: Labels,
    fills: Mapping[Hashable, float | None],
    along: Collection[Hashable],
    sizes: Mapping[Hashable, Size],
) -> Tensor:
    def get_fill(axis: int) -> float:
        if (fill := fills[labels[axis]]) is None:
            raise DynamicAxisError("it works along the sequence axis")
        return fill

    unfilled_axes = [axis for axis in x.padded_axes if labels[axis] in along]
    if x.sequence:
        x = pad_sequence(x, get_fill(x.sequence.axis))
    for axis in x.padded_axes:
        is_expected_size = x.shape[axis] == sizes[labels[axis]]
        if axis in unfilled_axes or not is_expected_size:
            x = fill_padding(x, axis, get_fill(axis), x.sample_shape[axis] if is_expected_size else sizes[labels[axis]])
    return x
