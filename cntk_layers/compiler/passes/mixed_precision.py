"""Runs matmuls and convolutions in bfloat16."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.variable import Variable, make_variable
from cntk_layers.ops.flow import CAST


def cast_matmuls_to_bfloat16(graph: FlatGraph) -> None:
    """Cast the dense float32 operands of each bilinear op to bfloat16, and its result back."""

    def make_bfloat16(variable: Variable) -> Variable:
        return make_variable("Output", variable._type._replace(dtype=jnp.bfloat16))

    def add_cast(source: Variable, target: Variable, label: str) -> Variable:
        graph.add(Instruction(CAST, [source], [target], {"new_data_type": target.dtype}, label))
        return target

    for instruction in graph.list_upstream(graph.outputs):
        if instruction.op.bilinear and all(v.dtype == np.float32 and not v.is_sparse for v in instruction.inputs):
            operands = [add_cast(v, make_bfloat16(v), instruction.label) for v in instruction.inputs]
            result = make_bfloat16(instruction.outputs[0])
            graph.add(dataclasses.replace(instruction, inputs=operands, outputs=[result]))
            add_cast(result, instruction.outputs[0], instruction.label)
