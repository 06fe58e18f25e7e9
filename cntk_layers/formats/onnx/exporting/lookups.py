"""Moves matmuls with a table next to the one-hot vectors that they read, where they become `Gather` nodes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection

import numpy as np

from cntk_layers import ops
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.formats.onnx.exporting.instructions import IDENTITY_OPS, is_constant_scalar
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.variable import Variable

# Ops that copy the samples of their first operand to other rows, so that a matmul commutes with them.
_ROW_COPYING_OPS = (
    *IDENTITY_OPS,
    *("ReconcileDynamicAxis", "Sequence::First", "Sequence::Last", "Sequence::Slice", "GatherPacked"),
    *("PastValue", "FutureValue"),
)


def hoist_lookups(graph: FlatGraph, token_inputs: Collection[Variable]) -> None:
    """Rewrite `past_value(words) @ table` as `past_value(words @ table)`, and so on, until nothing changes."""
    while True:
        instructions = graph.list_upstream(graph.outputs)
        one_hot_variables = set(token_inputs)
        for instruction in instructions:
            if _preserves_one_hot(instruction, one_hot_variables):
                one_hot_variables.add(instruction.outputs[0])
        one_hot_variables.difference_update(token_inputs)
        replacements = {
            instruction: _move_matmul(graph.producer[instruction.inputs[0]], instruction.inputs[1])
            for instruction in instructions
            if _is_lookup(instruction) and instruction.inputs[0] in one_hot_variables
        }
        if not replacements:
            return
        graph.replace(replacements)


def _is_lookup(instruction: Instruction) -> bool:
    if instruction.op.name != "Times" or instruction.attributes["output_rank"] != 1:
        return False
    x, table = instruction.inputs
    return not table.dynamic_axes and len(table.shape) == 2 and min(table.shape) > 0 and x.dtype == table.dtype


def _preserves_one_hot(instruction: Instruction, one_hot_variables: Collection[Variable]) -> bool:
    """Whether the output is made of one-hot vectors by an op that `_move_matmul` handles."""
    op, operands, output = instruction.op, instruction.inputs, instruction.outputs[0]
    if op.name == "OneHotOp":
        # float16 may not represent the number of classes.
        return instruction.attributes["axis"] in (-1, len(operands[0].shape)) and output.dtype != np.float16
    if op.name == "Splice":
        are_vectors = all(len(x.shape) == 1 and x.shape[0] > 0 and x.dtype == output.dtype for x in (*operands, output))
        return are_vectors and any(x in one_hot_variables for x in operands)
    if op.name not in _ROW_COPYING_OPS or operands[0] not in one_hot_variables or operands[0].shape != output.shape:
        return False
    return op.rows is not RowClass.DELAY or operands[1].shape == output.shape or is_constant_scalar(operands[1], 0)


def _move_matmul(instruction: Instruction, table: Variable) -> Function:
    """The output of `instruction` times `table`, with the matmul applied to its operands."""
    op, (x, *others) = instruction.op, instruction.inputs
    if op.name == "OneHotOp":
        is_in_range = ops.greater_equal(x, 0) * ops.less(x, table.shape[0])
        return ops.gather(table, ops.element_select(is_in_range, x, -1))
    if op.name == "Splice":
        bounds = itertools.pairwise(itertools.accumulate((part.shape[0] for part in instruction.inputs), initial=0))
        blocks = [ops.slice(table, 0, start, stop) for start, stop in bounds]
        return functools.reduce(ops.plus, map(ops.times, instruction.inputs, blocks))
    if op.rows is RowClass.DELAY and not is_constant_scalar(others[0], 0):
        others = [ops.times(others[0], table).output]
    return apply(op, ops.times(x, table), *others, **instruction.attributes)
