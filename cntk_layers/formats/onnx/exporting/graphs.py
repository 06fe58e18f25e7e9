"""Converts a Function to an ONNX graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, helper

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.compiler.ir.layout_groups import assign_layout_groups
from cntk_layers.compiler.passes.attention import fuse_attention
from cntk_layers.compiler.passes.empty_sequences import fill_empty_sequences
from cntk_layers.formats.onnx.exporting import (  # noqa: F401 (they register converters)
    attention,
    ctc,
    imported_ops,
    imported_sizes,
    matmuls,
    sequences,
    static,
    windows,
)
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.cells import convert_standard_cell
from cntk_layers.formats.onnx.exporting.instructions import convert_instruction, make_export_error
from cntk_layers.formats.onnx.exporting.interface import Interface
from cntk_layers.formats.onnx.exporting.lookups import hoist_lookups
from cntk_layers.formats.onnx.exporting.loops import convert_to_scan
from cntk_layers.formats.onnx.exporting.nesting import NestingFlattener
from cntk_layers.formats.onnx.exporting.nodes import prune_nodes
from cntk_layers.formats.onnx.exporting.options import InputSelection, select_streamed_inputs, select_token_inputs
from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import StoredVariable, Variable


class ExportedGraph(NamedTuple):
    #: Without initializers, which together may exceed the size limit of a protobuf message.
    graph: GraphProto
    initializers: dict[str, np.ndarray]
    initializer_names: dict[StoredVariable, str]


def export_graph(function: Function, token_ids: InputSelection, streaming: InputSelection) -> ExportedGraph:
    for argument in function.arguments:
        if not argument._type.is_known:
            raise ValueError(f"cannot export to ONNX: {argument} has no type; apply the model to an input first")
    token_inputs = select_token_inputs(function, token_ids)
    streamed_inputs = select_streamed_inputs(function, streaming)
    graph = FlatGraph(function.outputs)
    for instruction in graph.list_upstream(graph.outputs):
        if not all(output._type.is_known for output in instruction.outputs):
            raise make_export_error(
                instruction.label, "its type cannot be inferred; give its loop's placeholder a shape"
            )
    fill_empty_sequences(graph)
    fuse_attention(graph)
    hoist_lookups(graph, token_inputs)
    instructions = graph.list_upstream(graph.outputs)
    flattener = NestingFlattener(assign_layout_groups(function.arguments, instructions))
    flattener.flatten_instructions(graph, instructions)
    flat_outputs = list(map(flattener.flatten_variable, graph.outputs))
    instructions = graph.list_upstream(flat_outputs)
    weight_keys = {variable: key for key, variable in function.named_weights().items()}
    builder = Builder(flattener.layout_group_of, weight_keys)

    interface = Interface(builder, function, flattener)
    interface.declare_arguments(token_inputs)
    interface.declare_states(streamed_inputs, instructions)
    _convert_instructions(builder, graph, instructions, flat_outputs)
    interface.declare_outputs(graph.outputs)

    nodes, used_names = prune_nodes(builder.nodes, (output.name for output in interface.outputs))
    return ExportedGraph(
        helper.make_graph(nodes, function.name or "model", interface.inputs, interface.outputs),
        {name: array for name, array in builder.initializers.items() if name in used_names},
        {variable: name for variable, name in builder.initializer_names.items() if name in used_names},
    )


def _convert_instructions(
    builder: Builder, graph: FlatGraph, instructions: Sequence[Instruction], results: Sequence[Variable]
) -> None:
    readers: dict[Variable, list[Instruction | None]] = {output: [None] for output in results}
    for instruction in instructions:
        for variable in instruction.inputs:
            # A reference needs a tensor only if it gives a new layout or the size of a free dimension.
            if variable in instruction.reads or instruction.op.new_layout or min(variable.shape, default=0) < 0:
                readers.setdefault(variable, []).append(instruction)
    # Scheduling every instruction in this order defines each layout before any variable uses it.
    for item in graph.schedule([output for instruction in instructions for output in instruction.outputs]):
        if isinstance(item, Loop):
            members = {*item.delays, *item.body}
            outer_readers = {
                variable: outer
                for variable in item.outputs
                if (outer := [reader for reader in readers.get(variable, ()) if reader not in members])
            }
            if not convert_standard_cell(builder, graph, item, outer_readers):
                convert_to_scan(builder, item, list(outer_readers))
        elif item.outputs[0] not in builder.tensors:
            convert_instruction(builder, item)
