"""Decides whether a minibatch may be split along its batch axis without changing any result."""

from __future__ import annotations

from cntk_layers.compiler.ir.graph import list_instructions
from cntk_layers.compiler.program import Program
from cntk_layers.graph.op import RowClass
from cntk_layers.ops.sequence.axes import UNPACK


def has_independent_items(program: Program) -> bool:
    """Whether every output has a batch axis, along which no item's value depends on another item."""
    get_group = program.layout_group_of.get
    for instruction in list_instructions(program.instructions):
        op, outputs = instruction.op, instruction.outputs
        keeps_batch_axis = any(map(get_group, instruction.inputs)) == all(map(get_group, outputs))
        if op.couples_items or op.calls_back or (op.rows is RowClass.ACROSS and not keeps_batch_axis):
            return False
        # Unless its padding is known to be neutral, an unpacked sequence depends on the longest one.
        if op is UNPACK and outputs[0] not in program.padded_variables:
            return False
        if op.random and not get_group(outputs[0]):
            return False
    return all(map(get_group, program.outputs))
