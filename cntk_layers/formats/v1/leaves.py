"""Node types that become variables: inputs, parameters and precomputed statistics."""

from __future__ import annotations

import functools
import math

import numpy as np

from cntk_layers.formats.v1.registry import Builder, NodeHeader, register_builder, register_node_type
from cntk_layers.formats.v1.stream import ByteStream
from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS, Axis
from cntk_layers.graph.types import Shape
from cntk_layers.graph.variable import Constant, Parameter, StoredVariable, Variable


def parse_sequence_axis(axis_name: str) -> Axis | None:
    """The sequence axis that a name stands for. The empty name is an axis too."""
    if axis_name.startswith("__noSequenceAxis"):
        return None
    return SEQUENCE_AXIS if axis_name.startswith("*") else Axis(axis_name)


def _read_input(stream: ByteStream, header: NodeHeader, is_sparse: bool = False) -> Builder:
    row_count, _ = stream.read_u64(), stream.read_u64()
    shape = stream.read_shape(allow_image_encoding=True)
    if row_count and row_count != math.prod(shape):
        shape = (row_count,)
    axis_names = stream.read_items(stream.read_string, stream.read_u32()) if header.version >= 8 else []
    if len(axis_names) > 1:
        raise ValueError(f"an input has at most one sequence axis, got {len(axis_names)}")
    sequence_axis = parse_sequence_axis(axis_names[0] if axis_names else "")
    axes = (BATCH_AXIS,) if sequence_axis is None else (BATCH_AXIS, sequence_axis)
    needs_gradient = header.version >= 10 and stream.read_f32() != 0
    return lambda: Variable(shape, header.dtype, needs_gradient, is_sparse, axes)


register_node_type("InputValue", operand_counts=(0,))(_read_input)
register_node_type("SparseInputValue", operand_counts=(0,))(functools.partial(_read_input, is_sparse=True))
# Inputs refer to an axis by its name, so this node only needs to exist.
register_builder("DynamicAxis", operand_counts=(0,), build=Variable)


def _create_stored_variable(
    kind: type[Parameter | Constant], values: np.ndarray, shape: Shape, header: NodeHeader
) -> StoredVariable:
    if values.size != math.prod(shape) or not values.size:
        raise ValueError(f"it is corrupt: shape {shape} has {values.size} stored values")
    variable = kind(shape=shape, dtype=header.dtype)
    variable._data = values.astype(header.dtype, copy=False).reshape(shape)
    return variable


@register_node_type("LearnableParameter", operand_counts=(0,))
def _read_parameter(stream: ByteStream, header: NodeHeader) -> Builder:
    if header.version >= 3:
        is_trainable, shape = stream.read_f32() != 0, stream.read_shape()
    else:
        is_trainable, row_count, column_count = stream.read_bool(), stream.read_u64(), stream.read_u64()
        shape = (column_count, row_count)
        if not row_count:
            shape = stream.read_shape(allow_image_encoding=True)
            shape = (column_count, *shape) if column_count > 1 else shape
    values = stream.read_matrix()
    return lambda: _create_stored_variable(Parameter if is_trainable else Constant, values, shape, header)


@register_node_type("Mean", "InvStdDev", operand_counts=(1,))
def _read_statistic(stream: ByteStream, header: NodeHeader) -> Builder:
    if not stream.read_bool():
        raise ValueError("its value was never computed; the model was saved before training started")
    values = stream.read_matrix()
    return lambda x: _create_stored_variable(Constant, values, x.shape, header)
