"""Checks that a model can run one token at a time."""

from __future__ import annotations

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.compiler.passes.attention import ATTENTION
from cntk_layers.compiler.program import Program
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.nn.batch_norm import BATCH_NORMALIZATION
from cntk_layers.ops.sequence import delays


def require_causal(program: Program, history: Variable) -> None:
    """Raise unless every step's output can be computed from the history up to that step."""
    if history not in program.fed_inputs:
        raise ValueError(f"the logits do not depend on {history}")
    group = program.layout_group_of[history]
    for variable in program.inputs:
        input_group = program.layout_group_of.get(variable)
        while input_group and input_group is not group:
            input_group = input_group.batch
        if variable is not history and input_group:
            raise ValueError(f"{variable} shares the history's axis; give one of them sequence_axis=Axis('name')")
    for instruction in program.graph.list_upstream(program.outputs):
        on_axis = [program.layout_group_of.get(variable) is group for variable in instruction.inputs]
        if any(on_axis) and not _is_causal(instruction, on_axis):
            raise ValueError(
                f"{instruction.label} needs the whole history, so the model cannot run a token at a time; "
                "a decoder may use forward recurrences, past_value and causal attention"
            )
    if program.layout_group_of.get(program.outputs[0]) is not group:
        raise ValueError("the logits must have a step for each step of the history")


def _is_causal(instruction: Instruction, on_axis: list[bool]) -> bool:
    if instruction.op is ATTENTION:
        return instruction.attributes["causal"] or not any(on_axis[1:])
    if instruction.op is delays.PAST_VALUE:
        return not on_axis[1]
    return instruction.op.rows is RowClass.PER_ROW or instruction.op is BATCH_NORMALIZATION
