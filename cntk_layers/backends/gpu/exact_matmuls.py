"""Keeps lookups and index arithmetic exact on GPUs, whose default matmul rounds its operands to TF32's 11 bits."""

from __future__ import annotations

import re

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.variable import Constant, Variable

# Ops whose results are integers, and ops whose results are integers if their operands are.
_INTEGER_OPS = frozenset(
    "OneHotOp Hardmax Equal NotEqual Less LessEqual Greater GreaterEqual Floor RandomSample Where".split()
)
_INTEGER_PRESERVING_OPS = frozenset(
    "NoOp StopGradient Cast Reshape Squeeze TransposeAxes Slice Split Splice Pad Gather Select Plus Minus "
    "ElementTimes Negate Abs Times TransposeTimes ReduceElements PastValue FutureValue ReconcileDynamicAxis "
    "GatherPacked ScatterPacked ToSequenceOp UnpackSequenceOp Sequence::First Sequence::Last Sequence::Slice".split()
)
_INDEX_REDUCTIONS = ("Argmax", "Argmin")
_EMBEDDING_SCOPE = re.compile(r"(^| > )Embedding( '.*')? > ")


def mark_exact_matmuls(graph: FlatGraph) -> None:
    """Require full precision of embeddings, and of each matmul with an operand that holds selectors or indices."""
    instructions = graph.list_upstream(graph.outputs)
    if not any(instruction.op.bilinear for instruction in instructions):
        return
    integers = _find_integer_variables(graph, instructions)
    for instruction in instructions:
        if instruction.op.bilinear and (
            _EMBEDDING_SCOPE.search(instruction.label) or not integers.isdisjoint(instruction.inputs)
        ):
            instruction.requires_full_precision = True


def _find_integer_variables(graph: FlatGraph, instructions: list[Instruction]) -> set[Variable]:
    """Start from every candidate and remove counterexamples, so that a loop that only moves integers qualifies."""
    leaves = {v for instruction in instructions for v in instruction.inputs if v not in graph.producer}
    integers = set(filter(_is_integer_leaf, leaves))
    derived = []
    for instruction in instructions:
        name = instruction.op.name
        if name in _INTEGER_OPS or instruction.attributes.get("reduction_op_name") in _INDEX_REDUCTIONS:
            integers.update(instruction.outputs)
        elif name in _INTEGER_PRESERVING_OPS:
            integers.update(instruction.outputs)
            derived.append(instruction)
    previous_count = -1
    while len(integers) != previous_count:
        previous_count = len(integers)
        for instruction in derived:
            if not integers.issuperset(_get_value_operands(instruction)):
                integers.difference_update(instruction.outputs)
    return integers


def _get_value_operands(instruction: Instruction) -> list[Variable]:
    """Return the operands whose values reach the result, as opposed to conditions and indices."""
    operands = instruction.reads
    return {"Select": operands[1:], "Gather": operands[:1]}.get(instruction.op.name, operands)


def _is_integer_leaf(variable: Variable) -> bool:
    if not isinstance(variable, Constant):
        return variable.is_input and variable.is_sparse
    value = np.asarray(variable._contents())
    return bool((value == np.round(value)).all())
