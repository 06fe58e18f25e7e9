"""Imports an ONNX model with the first choice of dynamic axes for which every node can be converted."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np
import onnx

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.axis_choices import (
    AxisChoice,
    InputShapes,
    list_axis_choices,
    list_open_sizes,
    read_input_shapes,
)
from cntk_layers.formats.onnx.importing.batch_sorting import remove_batch_sorting
from cntk_layers.formats.onnx.importing.boundary import Boundary
from cntk_layers.formats.onnx.importing.graph_analysis import get_integer_attribute, iterate_inputs
from cntk_layers.formats.onnx.importing.nodes import create_initializer
from cntk_layers.formats.onnx.importing.scopes import CONVERSION_ERRORS, Conversion, GraphScope, find_opset
from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError
from cntk_layers.formats.onnx.importing.tensors import Tensor, Value
from cntk_layers.graph.function import Function, combine
from cntk_layers.graph.variable import Variable

_log = logging.getLogger(__name__)


def import_graph(
    model: onnx.ModelProto,
    arrays: Mapping[str, np.ndarray],
    sequence_axis: str | int | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Function:
    """The model as a graph of our ops. `arrays` has its initializers; the other arguments are `load_model`'s."""
    shapes = read_input_shapes([value for value in model.graph.input if value.name not in arrays], sizes or {})
    failures = []
    for choice in list_axis_choices(model.graph, shapes, sequence_axis):
        attempt = _Attempt(model, shapes, choice)
        try:
            return attempt.convert_model(arrays)
        except CONVERSION_ERRORS as error:
            _log.info("cannot import with %s: %s", choice, error)
            failures.append((attempt.conversion.converted_node_count, error))
    # The attempt that got furthest names the cause. Among equals, a later one assumed less, unless the user chose.
    _, cause = max(failures if sequence_axis is not None else reversed(failures), key=lambda failure: failure[0])
    if isinstance(cause, DynamicAxisError) and (open_sizes := list_open_sizes(shapes)):
        hint = f"name the sequence axis with sequence_axis=, or fix any of {open_sizes} with sizes="
        raise ValueError(f"{cause}; {hint}") from cause
    raise cause


class _Attempt:
    """The conversion of a model with one choice of dynamic axes."""

    def __init__(self, model: onnx.ModelProto, shapes: InputShapes, choice: AxisChoice) -> None:
        self._model, self._shapes, self._choice = model, shapes, choice
        self._is_from_cntk = model.producer_name == "CNTK"
        self._boundary = Boundary(model.graph, choice)
        batch_sizes = {shapes[name][axes.batch] for name, axes in choice.inputs.items() if axes.batch is not None}
        is_single_sample = self._is_from_cntk and batch_sizes == {1}
        read_names = {name for node in model.graph.node for name in iterate_inputs(node)}
        self.conversion = Conversion(self._boundary.symbols, model.functions, is_single_sample, read_names)

    def _list_output_names(self) -> list[str]:
        """CNTK lists the final states of each loop as outputs, though the model had none such."""
        graph = self._model.graph
        loops = [node for node in graph.node if node.op_type == "Scan" and self._is_from_cntk]
        states = {
            n for node in loops for n in node.output[: len(node.input) - get_integer_attribute(node, "num_scan_inputs")]
        }
        names = [value.name for value in graph.output]
        return [name for name in names if name not in states] or names

    def convert_model(self, arrays: Mapping[str, np.ndarray]) -> Function:
        graph = self._model.graph
        values: dict[str, Value | ValueError] = {
            name: create_initializer(array, name) for name, array in arrays.items()
        }
        inputs = {value.name: value for value in graph.input}
        for name in self._choice.inputs:
            try:
                values[name] = self._boundary.declare_input(inputs[name], self._shapes[name])
            except ValueError as error:
                values[name] = error
        has_batch_axis = self.conversion.symbols.batch_size is not None
        nodes = remove_batch_sorting(graph, list(self._shapes)) if has_batch_axis else graph.node
        output_names = self._list_output_names()
        scope = GraphScope(self.conversion, values, find_opset(self._model.opset_import))
        outputs = list(map(self._finish_output, scope.convert_nodes(nodes, output_names), output_names))
        return outputs[0] if len(outputs) == 1 and isinstance(outputs[0], Function) else combine(outputs)

    def _finish_output(self, value: Value, name: str) -> Function | Variable:
        try:
            variable = self._boundary.finish_output(value, self.conversion.is_single_sample)
        except ValueError as error:
            producer = next((f" of its {n.op_type} node" for n in self._model.graph.node if name in n.output), "")
            raise type(error)(f"the output '{name}'{producer} cannot be converted: {error}") from error
        lacks_batch_factor = isinstance(value, Tensor) and variable.dynamic_axes and not value.batch
        if self.conversion.is_single_sample and lacks_batch_factor and variable.shape[:1] == (1,):
            variable = ops.squeeze(variable, 0).output
        return variable if variable.name == name else ops.alias(variable, name)
