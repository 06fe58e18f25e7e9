"""Counts the samples over which a criterion is averaged."""

from __future__ import annotations

from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import Variable
from cntk_layers.runtime.runner import PackedInputs, Runner


def find_counted_variable(program: Program, criterion: Variable) -> Variable | None:
    """Return `criterion` or, if it is already reduced, the first variable upstream of it that has dynamic axes."""
    stack, visited = [criterion], set()
    while stack:
        variable = stack.pop()
        if program.layout_group_of.get(variable):
            return variable
        if variable not in visited and variable in program.graph.producer:
            visited.add(variable)
            stack.extend(reversed(program.graph.producer[variable].inputs))
    return None


def count_samples(runner: Runner, inputs: PackedInputs, counted_variable: Variable | None) -> int:
    """A criterion without a counted variable, such as a function of parameters alone, is one sample."""
    return 1 if counted_variable is None else runner.count_samples(inputs, counted_variable) or 0
