"""Finds the operands whose sequences must not continue from the previous minibatch, since the result would be wrong."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.graph.op import Op
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.reductions import LAST
from cntk_layers.ops.sequence.selection import PACKED_INDEX, SEQUENCE_SLICE, WHERE


def find_whole_sequence_groups(
    instructions: Sequence[Instruction], layout_group_of: Mapping[Variable, LayoutGroup], outputs: Collection[Variable]
) -> dict[LayoutGroup, Instruction]:
    """Return each layout group that must hold whole sequences, with the first instruction that requires it."""
    consumers: dict[Variable, list[Instruction]] = {}
    for instruction in instructions:
        for variable in instruction.reads:
            consumers.setdefault(variable, []).append(instruction)

    def is_read_only_by(op: Op, variable: Variable) -> bool:
        return variable not in outputs and all(consumer.op is op for consumer in consumers.get(variable, ()))

    def list_operand_indices(instruction: Instruction) -> tuple[int, ...]:
        op, output = instruction.op, instruction.outputs[0]
        if op is WHERE:
            # Its step numbers count from the start of the minibatch, which suits only `gather` and `scatter`.
            return () if is_read_only_by(PACKED_INDEX, output) else (0,)
        is_suffix = (
            op is SEQUENCE_SLICE and instruction.attributes["begin_index"] < 0 == instruction.attributes["end_index"]
        )
        if op is LAST or (is_suffix and is_read_only_by(LAST, output)):
            # This is the last step so far, so the steps of the same sequence must not depend on it.
            return (0,) if _reaches(output, layout_group_of[instruction.inputs[0]], consumers, layout_group_of) else ()
        return op.whole_sequence_operands

    groups: dict[LayoutGroup, Instruction] = {}
    for instruction in instructions:
        for operand in (instruction.inputs[index] for index in list_operand_indices(instruction)):
            if operand.has_sequence_axis():
                groups.setdefault(layout_group_of[operand], instruction)
    return groups


def _reaches(
    source: Variable,
    group: LayoutGroup,
    consumers: Mapping[Variable, Sequence[Instruction]],
    layout_group_of: Mapping[Variable, LayoutGroup],
) -> bool:
    """Whether any variable of `group` is computed from `source`."""
    visited, stack = {source}, [source]
    while stack:
        derived = {output for consumer in consumers.get(stack.pop(), ()) for output in consumer.outputs} - visited
        if any(layout_group_of.get(variable) is group for variable in derived):
            return True
        visited |= derived
        stack.extend(derived)
    return False
