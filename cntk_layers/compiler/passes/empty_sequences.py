"""Gives `first`, `last` and `reduce_max` a value for empty inner sequences: zero, or a recurrence's initial state."""

from __future__ import annotations

from cntk_layers import ops
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Op
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.delays import PAST_VALUE
from cntk_layers.ops.sequence.reductions import FIRST, LAST, SEQUENCE_MAX


def fill_empty_sequences(graph: FlatGraph) -> None:
    """`Fold` is built before its input is known to be nested, and flat graphs must stay as CNTK has them."""
    reductions = [
        instruction
        for instruction in graph.list_upstream(graph.outputs)
        if instruction.op in (FIRST, LAST, SEQUENCE_MAX) and instruction.inputs[0]._type.is_nested
    ]
    if not reductions:
        return
    initial_states = _find_initial_states(graph)

    def select_result(instruction: Instruction) -> Function:
        op, (x,) = instruction.op, instruction.inputs
        default = initial_states.get((op, _skip_aliases(graph, x)), 0)
        return ops.element_select(ops.sequence.length(x), apply(op, x), default)

    graph.replace({instruction: select_result(instruction) for instruction in reductions})


def _find_initial_states(graph: FlatGraph) -> dict[tuple[Op, Variable], Variable]:
    """Return the initial value of each loop state, by the op that takes its final value and by the state."""
    delays = (delay for loop in graph.schedule(graph.outputs) if isinstance(loop, Loop) for delay in loop.delays)
    initial_states = {}
    for delay in delays:
        state, initial = delay.inputs
        if len(initial.dynamic_axes) < len(state.dynamic_axes):
            initial_states[LAST if delay.op is PAST_VALUE else FIRST, _skip_aliases(graph, state)] = initial
    return initial_states


def _skip_aliases(graph: FlatGraph, variable: Variable) -> Variable:
    while variable in graph.producer and graph.producer[variable].op.name == "NoOp":
        variable = graph.producer[variable].inputs[0]
    return variable
