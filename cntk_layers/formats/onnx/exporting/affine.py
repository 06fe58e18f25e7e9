"""Decomposes the pre-activation of a cell's gate into weights, whatever ops computed it.

The weights are computed by ONNX nodes from the model's own initializers. Runtimes fold those nodes into constants.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import IDENTITY_OPS
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.slicing import get_slice_range

# A deeper expression is one opaque source. This bounds the recursion and the number of terms.
_MAX_DEPTH = 10


class Term(NamedTuple):
    """`source @ weights` or `source * weights`. A bias has no source, and `source` itself has no weights."""

    source: Variable | None
    weights: str | None = None
    is_matmul: bool = False


def skip_identities(graph: FlatGraph, variable: Variable) -> Variable:
    while (instruction := graph.producer.get(variable)) and instruction.op.name in IDENTITY_OPS:
        variable = instruction.inputs[0]
    return variable


class AffineDecomposer:
    """Writes a vector of a loop as a sum of terms. It does not decompose `states`."""

    def __init__(self, builder: Builder, graph: FlatGraph, loop: Loop, states: Collection[Variable]) -> None:
        self._builder, self._graph, self._states = builder, graph, states
        self._loop_variables = set(loop.outputs)

    def is_in_loop(self, variable: Variable | None) -> bool:
        return variable in self._loop_variables

    def decompose(self, variable: Variable, depth: int = 0) -> list[Term]:
        builder, (size,) = self._builder, variable.shape
        instruction = self._get_producer(variable, depth)
        if instruction is None:
            return [Term(variable)]
        op_name, operands = instruction.op.name, instruction.inputs
        if op_name in IDENTITY_OPS:
            return self.decompose(operands[0], depth + 1)
        if op_name == "Plus" and all(x.shape == (size,) or not x.dynamic_axes for x in operands):
            biases = [Term(None, self._get_vector(x, size)) for x in operands if not x.dynamic_axes]
            return [*biases, *(term for x in operands if x.dynamic_axes for term in self.decompose(x, depth + 1))]
        if scaling := self._match_scaling(instruction):
            return [self.scale_term(term, scaling[1]) for term in self.decompose(scaling[0], depth + 1)]
        if op_name == "Slice" and instruction.attributes["strides"] == (1,) and operands[0].shape[0] > 0:
            (operand_size,), attributes = operands[0].shape, instruction.attributes
            columns = get_slice_range(operand_size, attributes["begins"][0], attributes["ends"][0], 1)
            terms = [self.convert_to_matmul(term) for term in self.decompose(operands[0], depth + 1)]
            bounds = [columns.start], [columns.stop], [-1]
            return [term._replace(weights=builder.Slice(term.weights, *bounds)) for term in terms]
        if op_name == "Times" and self._is_projection(*operands):
            return self._project(operands[0], builder.get_tensor(operands[1], builder.dtype).name, depth + 1)
        return [Term(variable)]

    def scale_term(self, term: Term, factor: str | None) -> Term:
        if term.weights is None or factor is None:
            return term._replace(weights=term.weights or factor)
        return term._replace(weights=self._builder.Mul(term.weights, factor))

    def convert_to_matmul(self, term: Term) -> Term:
        """An elementwise term with a diagonal matrix. Other terms are unchanged."""
        if term.source is None or term.is_matmul:
            return term
        builder = self._builder
        indices = builder.Range(0, term.source.shape[0], 1)
        identity = builder.cast(builder.Equal(builder.Unsqueeze(indices, [1]), indices))
        return self.scale_term(Term(term.source, identity, True), term.weights)

    def sum_weights(self, terms: Iterable[Term], source: Variable | None, shape: tuple[int, ...]) -> str:
        """The total weights of `source`, with this shape."""
        builder = self._builder
        weights = [term.weights or builder.Expand(1.0, shape) for term in terms if term.source is source]
        return functools.reduce(builder.Add, weights) if weights else builder.Expand(0.0, shape)

    def _get_producer(self, variable: Variable, depth: int) -> Instruction | None:
        instruction = self._graph.producer.get(variable)
        if instruction is None or variable in self._states or depth > _MAX_DEPTH:
            return None
        # The intermediate values of an earlier loop have no tensors.
        is_available = self.is_in_loop(variable) or all(map(self._builder.has_tensor, instruction.inputs))
        return instruction if is_available else None

    def _get_vector(self, variable: Variable, size: int) -> str:
        name = self._builder.get_tensor(variable, self._builder.dtype).name
        return name if variable.shape == (size,) else self._builder.Expand(name, [size])

    def _match_scaling(self, instruction: Instruction) -> tuple[Variable, str] | None:
        """The operand and the factor of an elementwise product with a static value."""
        if instruction.op.name == "ElementTimes":
            for operand, factor in itertools.permutations(instruction.inputs):
                if operand.shape == instruction.outputs[0].shape and not factor.dynamic_axes:
                    return operand, self._get_vector(factor, operand.shape[0])
        return None

    def _is_projection(self, left: Variable, right: Variable) -> bool:
        if right.dynamic_axes or len(left.shape) != 1 or len(right.shape) != 2 or min(left.shape + right.shape) < 0:
            return False
        # For a large vocabulary, a lookup and an identity matrix cost less than one-hot vectors.
        return left not in self._builder.token_ids or right.shape[0] <= right.shape[1]

    def _project(self, variable: Variable, matrix: str, depth: int) -> list[Term]:
        """The terms of `variable @ matrix`."""
        builder = self._builder
        instruction = self._get_producer(variable, depth) if self.is_in_loop(variable) else None
        if instruction is None:
            return [Term(variable, matrix, True)]
        operands = instruction.inputs
        if instruction.op.name in IDENTITY_OPS:
            return self._project(operands[0], matrix, depth + 1)
        if scaling := self._match_scaling(instruction):
            return self._project(scaling[0], builder.Mul(builder.Unsqueeze(scaling[1], [1]), matrix), depth + 1)
        if instruction.op.name == "Splice" and all(len(x.shape) == 1 for x in operands):
            bounds = itertools.pairwise(np.cumsum([0, *(x.shape[0] for x in operands)]).tolist())
            blocks = [builder.Slice(matrix, [start], [stop], [0]) for start, stop in bounds]
            pairs = zip(operands, blocks, strict=True)
            return [term for x, block in pairs for term in self._project(x, block, depth + 1)]
        return [Term(variable, matrix, True)]
