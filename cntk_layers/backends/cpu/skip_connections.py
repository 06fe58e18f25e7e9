"""Stops XLA's fusion at each sum of a residual network.

XLA would repeat all earlier additions in each reader of a sum, and all later ones in each reader of its cotangent.
Both code size and run time would then be quadratic in the depth, and equal blocks would not share their code.
"""

from __future__ import annotations

import collections
import dataclasses

import jax

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.arithmetic import PLUS

_MATERIALIZED_PLUS = dataclasses.replace(PLUS, lower=lambda *terms: jax.lax.optimization_barrier(PLUS.lower(*terms)))


def materialize_residual_sums(graph: FlatGraph) -> None:
    """Put a fusion barrier after each sum that is read both by another sum and by something else."""
    instructions = graph.list_outside_loops()
    readers: dict[Variable, list[Instruction]] = collections.defaultdict(list)
    for instruction in instructions:
        for variable in instruction.reads:
            readers[variable].append(instruction)
    for instruction in instructions:
        output = instruction.outputs[0]
        if instruction.op is PLUS and {reader.op is PLUS for reader in readers[output]} == {True, False}:
            graph.add(dataclasses.replace(instruction, op=_MATERIALIZED_PLUS))
