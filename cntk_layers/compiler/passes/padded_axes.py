"""Finds where an unpacked sequence may be padded beyond its longest length without changing any result.

An exact size would need one compilation for each longest length, which is too many for attention models.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.graph.op import KEEP
from cntk_layers.graph.types import FreeDimension
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.axes import UNPACK


def find_padded_variables(
    instructions: Sequence[Instruction], layout_group_of: Mapping[Variable, LayoutGroup], outputs: Collection[Variable]
) -> dict[Variable, LayoutGroup]:
    """Return the variables whose free axis may be padded, each with the group whose time steps that axis counts."""
    consumers: dict[Variable, list[Instruction]] = {}
    unpacked: dict[LayoutGroup, list[Variable]] = {}
    for instruction in instructions:
        for variable in instruction.reads:
            consumers.setdefault(variable, []).append(instruction)
        if instruction.op is UNPACK:
            unpacked.setdefault(layout_group_of[instruction.inputs[0]], []).extend(instruction.outputs)
    padded: dict[Variable, LayoutGroup] = {}
    for group, reached in unpacked.items():
        members = set(reached)
        for variable in reached:
            derived = {v for each in consumers.get(variable, ()) for v in each.outputs if FreeDimension in v.shape}
            reached.extend(derived - members)
            members |= derived
        readers = {instruction for variable in reached for instruction in consumers.get(variable, ())}
        is_internal = all(v.shape.count(FreeDimension) == 1 and v not in outputs for v in reached)
        if is_internal and all(_tolerates_padding(instruction, members) for instruction in readers):
            padded.update(dict.fromkeys(reached, group))
    return padded


def get_padding_rule(instruction: Instruction, padded: Collection[Variable]) -> str | float | None:
    """Return KEEP, the neutral value for padded positions, or None: see `Op.padded`."""
    operand = next((variable for variable in instruction.reads if variable in padded), None)
    if operand is None or instruction.op.padded is None:
        return None
    shapes = (variable.shape for variable in instruction.inputs)
    return instruction.op.padded(operand.shape.index(FreeDimension), *shapes, **instruction.attributes)


def _tolerates_padding(instruction: Instruction, padded: Collection[Variable]) -> bool:
    rule = get_padding_rule(instruction, padded)
    if rule is None or any(FreeDimension in v.shape and v not in padded for v in instruction.reads):
        return False
    return rule != KEEP or all(output in padded for output in instruction.outputs)
