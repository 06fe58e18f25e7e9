"""Any loop as a `Scan` node."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cntk_layers.compiler.ir.graph import Loop
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.delays import build_initial_state
from cntk_layers.formats.onnx.exporting.instructions import convert_instruction
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.delays import FUTURE_VALUE


def convert_to_scan(builder: Builder, loop: Loop, outputs: Sequence[Variable]) -> None:
    """A delay of k steps is a queue of k states. Padding, which a backward loop reads first, leaves them unchanged."""
    is_reversed = loop.delays[0].op is FUTURE_VALUE
    body_reads = {variable for instruction in loop.body for variable in instruction.reads}
    outer_tensors = [builder.get_tensor(variable) for variable in loop.reads if variable in body_reads]
    scanned = [tensor for tensor in outer_tensors if tensor.dynamic_rank == 2]
    initial_states = []
    for delay in loop.delays:
        margin, indices = build_initial_state(builder, delay), range(delay.attributes["offset"])
        initial_states += [builder.Gather(margin, index, axis=1) for index in indices[:: -1 if is_reversed else 1]]

    def build_body(states: list[str], steps: list[str]) -> tuple[list[str], list[str]]:
        *values, is_valid = steps
        queues = _split_into_queues(loop, states)
        for tensor, name in zip(scanned, values, strict=True):
            builder.tensors[tensor.variable] = Tensor(name, 1, tensor.variable)
        for delay, queue in zip(loop.delays, queues, strict=True):
            builder.tensors[delay.outputs[0]] = Tensor(queue[0], 1, delay.outputs[0])
        for instruction in loop.body:
            convert_instruction(builder, instruction)
        next_states = []
        for delay, queue in zip(loop.delays, queues, strict=True):
            rank = len(delay.outputs[0].shape)
            newest = builder.set_ranks(builder.get_tensor(delay.inputs[0], delay.outputs[0].dtype), 1, rank)
            condition = builder.insert_axes(is_valid, 1, rank)
            next_states += [builder.Where(condition, new, old) for old, new in itertools.pairwise([*queue, newest])]
        return next_states, [builder.broadcast(builder.tensors[variable], 1).name for variable in outputs]

    mask = builder.get_layout(loop.delays[0].outputs[0]).mask
    inputs = [*((tensor.name, tensor.rank) for tensor in scanned), (mask, 2)]
    final_states, results = builder.add_scan(build_body, initial_states, inputs, is_reversed)
    for variable in loop.outputs:
        del builder.tensors[variable]
    builder.tensors.update({tensor.variable: tensor for tensor in scanned})
    for variable, name in zip(outputs, results, strict=True):
        builder.tensors[variable] = Tensor(name, 2, variable)
    for delay, queue in zip(loop.delays, _split_into_queues(loop, final_states), strict=True):
        steps = (builder.Unsqueeze(state, [1]) for state in queue)
        builder.final_states[delay.outputs[0]] = builder.Concat(*steps, axis=1)


def _split_into_queues(loop: Loop, states: Sequence[str]) -> list[list[str]]:
    remaining = iter(states)
    return [list(itertools.islice(remaining, delay.attributes["offset"])) for delay in loop.delays]
