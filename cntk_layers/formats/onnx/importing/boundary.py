"""The inputs and outputs of an imported model, whose dynamic axes come first whatever their order in the file."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import onnx

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import reconcile_axes
from cntk_layers.formats.onnx.importing.axis_choices import AxisChoice, Dimension, InputAxes
from cntk_layers.formats.onnx.importing.graph_analysis import is_only_index
from cntk_layers.formats.onnx.importing.nodes import decode_element_type
from cntk_layers.formats.onnx.importing.padding import move_axis
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    Size,
    SymbolTable,
    get_symbol_table,
    is_symbolic,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import (
    DynamicFactor,
    Tensor,
    Value,
    as_tensor,
    cast_variable,
    create_tensor,
)
from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS, Axis
from cntk_layers.graph.function import apply
from cntk_layers.graph.types import FreeDimension
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.onnx.dynamic_sizes import (
    SOURCE_BATCH_AXIS,
    SOURCE_SEQUENCE_AXIS,
    SOURCE_UNPACKED_BATCH_AXIS,
    TO_BATCH_LIKE,
)
from cntk_layers.ops.onnx.elementwise import REQUIRE_EXACT, get_storage_dtype


class Boundary:
    """Declares the inputs for one choice of axes, and finishes the outputs."""

    def __init__(self, graph: onnx.GraphProto, choice: AxisChoice) -> None:
        self.symbols = SymbolTable()
        self._graph, self._choice = graph, choice
        self._sizes: dict[Hashable, Size] = {}
        self._sequence_axes: dict[Dimension, Axis] = {}
        self._unpacked_input: Variable | None = None

    def _get_size(self, key: Hashable, dimension: Dimension, source: Variable, source_axis: int) -> Size:
        """The symbol for `key`, which its first use defines."""
        if key not in self._sizes:
            default_name = "batch" if source_axis == SOURCE_BATCH_AXIS else "steps"
            name, declared_size = (dimension, None) if isinstance(dimension, str) else (default_name, dimension)
            self._sizes[key] = self.symbols.define_symbol(name, source, source_axis, declared_size)
        return self._sizes[key]

    def _create_variable(self, name: str, shape: Sequence[Dimension], dtype: np.dtype, axes: InputAxes) -> Variable:
        dynamic_axes = [] if axes == InputAxes() else [BATCH_AXIS]
        if axes.sequence is not None:
            new_axis = Axis(str(shape[axes.sequence])) if self._sequence_axes else SEQUENCE_AXIS
            dynamic_axes.append(self._sequence_axes.setdefault(shape[axes.sequence], new_axis))
        static_shape = [FreeDimension if isinstance(n, str) else n for axis, n in enumerate(shape) if axis not in axes]
        is_index = dtype.kind in "iu" and is_only_index(self._graph, name)
        storage_dtype = dtype if dtype.kind == "f" else np.float32 if is_index else get_storage_dtype(dtype)
        return Variable(static_shape, storage_dtype, dynamic_axes=dynamic_axes, name=name)

    def declare_input(self, value: onnx.ValueInfoProto, shape: Sequence[Dimension]) -> Tensor:
        tensor_type, axes = value.type.tensor_type, self._choice.inputs[value.name]
        if not tensor_type.HasField("shape"):
            raise ValueError("it is no tensor, or has no declared rank")
        if any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in tensor_type.shape.dim):
            raise ValueError("it is empty")
        dtype = decode_element_type(tensor_type.elem_type)
        source = variable = self._create_variable(value.name, shape, dtype, axes)
        if dtype.kind in "iu" and dtype.itemsize == 8 and source.dtype == np.float64:
            variable = apply(REQUIRE_EXACT, source).output
        sizes: list[Size] = list(shape)
        for static_axis, axis in enumerate(axis for axis in range(len(shape)) if axis not in axes):
            if isinstance(shape[axis], str):
                sizes[axis] = self._get_size(shape[axis], shape[axis], source, static_axis)
        if self._choice.unpacks_batch and axes.batch is not None:
            variable = ops.unpack_batch(variable).output
            self._unpacked_input = self._unpacked_input or source
            sizes[axes.batch] = self._get_size(BATCH_AXIS, shape[axes.batch], source, SOURCE_UNPACKED_BATCH_AXIS)
            return create_tensor(move_axis(variable, 0, axes.batch), sizes, dtype)
        batch = sequence = None
        if source.dynamic_axes and self.symbols.batch_source is None:
            self.symbols.batch_source = source if axes.sequence is None else ops.sequence.last(source).output
        if axes.batch is not None:
            sizes[axes.batch] = self.symbols.batch_size = self._get_size(
                BATCH_AXIS, shape[axes.batch], source, SOURCE_BATCH_AXIS
            )
            batch = DynamicFactor(axes.batch, sizes[axes.batch])
        if axes.sequence is not None:
            sizes[axes.sequence] = self._get_size(
                source.dynamic_axes[1], shape[axes.sequence], source, SOURCE_SEQUENCE_AXIS
            )
            sequence = DynamicFactor(axes.sequence, sizes[axes.sequence])
        return create_tensor(variable, sizes, dtype, batch, sequence)

    def finish_output(self, value: Value, allows_merged_axes: bool) -> Variable:
        x = as_tensor(value)
        if x.padded_axes:
            raise DynamicAxisError("it has several sequence axes")
        for factor in filter(None, (x.batch, x.sequence)):
            is_merged = factor.size != x.shape[factor.axis]
            is_token_axis = factor.axis not in x.static_axes and is_symbolic(
                substitute_declared_sizes(x.shape[factor.axis])
            )
            if is_merged and not is_token_axis and not allows_merged_axes:
                raise DynamicAxisError(f"it has the axis {factor.size} merged into one of size {x.shape[factor.axis]}")
        variable = x.variable
        if x.batch and not variable.dynamic_axes:
            variable = reconcile_axes(variable, get_symbol_table(x.batch.size).batch_source)
        if self._unpacked_input and (batch_size := self._sizes[BATCH_AXIS]) in x.shape:
            items = move_axis(variable, x.shape.index(batch_size), 0)
            variable = apply(TO_BATCH_LIKE, items, self._unpacked_input).output
        return cast_variable(variable, x.dtype) if x.dtype.kind == "f" else variable
