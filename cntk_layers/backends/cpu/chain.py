"""Replaces the loop of a CRF's forward algorithm, which takes an exponential for each pair of tags, by a kernel."""

from __future__ import annotations

import dataclasses

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.variable import Constant
from cntk_layers.kernels.cpu.chain import compute_messages
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.ops.rules import keep_shape
from cntk_layers.ops.sequence.delays import FUTURE_VALUE
from cntk_layers.ragged import Context, Rows

_BODY_OPS = ["Plus", "LogSum", "Minus", "Reshape", "Plus", "LogSum", "Reshape"]


def _lower(context: Context, emissions: Rows, transitions: Rows, *, target: CpuTarget, is_reversed: bool) -> Rows:
    layout = emissions.layout
    return Rows(compute_messages(target, layout, emissions.data, transitions.data, is_reversed=is_reversed), layout)


_KERNEL_OP = Op("ChainMessages", _lower, RowClass.ACROSS, keep_shape, whole_sequence_operands=(0,))


def _match_loop(graph: FlatGraph, loop: Loop) -> Instruction | None:
    """Return an instruction that computes the loop's state, if the loop is the recursion of `compute_messages`."""
    if [each.attributes.get("reduction_op_name", each.op.name) for each in loop.body] != _BODY_OPS:
        return None
    delay, (add_emissions, *_, add_transitions, _, last) = loop.delays[0], loop.body
    state, scores, normalizer, normalized, column, paths, sums, message = (
        each.outputs[0] for each in (delay, *loop.body)
    )
    initial_state, emissions, transitions = delay.inputs[1], add_emissions.inputs[1], add_transitions.inputs[1]
    operands = [[message, initial_state], [state, emissions], [scores], [scores, normalizer], [normalized]]
    operands += [[column, transitions], [paths], [sums]]
    if [each.inputs for each in (*loop.delays, *loop.body)] != operands or {emissions, transitions} & {*loop.outputs}:
        return None
    size = message.shape[0] if message.shape else 0
    shapes = [(size,), (size,), (size, 1), (size, size), (1, size), ()]
    if size < 1 or [v.shape for v in (message, emissions, column, transitions, sums, normalizer)] != shapes:
        return None
    starts_from_zero = isinstance(initial_state, Constant) and initial_state._literal == 0 and loop.has_unit_delays
    is_float32 = all(variable.dtype == np.float32 for variable in (emissions, transitions, message))
    if (
        not (starts_from_zero and is_float32)
        or transitions.dynamic_axes
        or emissions.dynamic_axes != state.dynamic_axes
    ):
        return None
    # The kernel cannot continue a sequence from the previous minibatch. Neither can a graph that reads later steps.
    upstream = graph.list_upstream([emissions])
    if not any(each.op is FUTURE_VALUE and each.outputs[0].dynamic_axes == state.dynamic_axes for each in upstream):
        return None
    attributes = {"is_reversed": delay.op is FUTURE_VALUE}
    return Instruction(_KERNEL_OP, [emissions, transitions], [message], attributes, last.label)


def find_chain_instructions(graph: FlatGraph) -> list[Instruction]:
    """Return a replacement for each matching loop, which `make_kernel_instruction` completes."""
    if not any(each.attributes.get("reduction_op_name") == "LogSum" for each in graph.producer.values()):
        return []
    loops = (entry for entry in graph.schedule(graph.outputs) if isinstance(entry, Loop))
    return [instruction for loop in loops if (instruction := _match_loop(graph, loop))]


def make_kernel_instruction(instruction: Instruction, target: CpuTarget) -> Instruction:
    return dataclasses.replace(instruction, attributes=instruction.attributes | {"target": target})
