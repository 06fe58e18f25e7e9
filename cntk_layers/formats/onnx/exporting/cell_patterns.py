"""Recognises the formulas of ONNX's LSTM, GRU and RNN in a loop.

Only the ops count, not the names of blocks, so hand-written cells and those of loaded models are found too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.formats.onnx.exporting.affine import AffineDecomposer, Term, skip_identities
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import is_constant_scalar
from cntk_layers.graph.variable import Variable

#: A wildcard's name, a constant, or (op name, *operands).
type Pattern = str | float | tuple[Pattern, ...]
Bindings = dict[str, Variable]

# The activations that every runtime must support.
_ACTIVATIONS = {"StableSigmoid": "Sigmoid", "Tanh": "Tanh", "ReLU": "Relu"}
_COMMUTATIVE_OPS = ("Plus", "ElementTimes")

_LSTM_OUTPUT = ("ElementTimes", "output", "activated_c")
_LSTM_MEMORY = ("Plus", ("ElementTimes", "forget", "previous_c"), ("ElementTimes", "input", "candidate"))
_GRU_OUTPUTS = (
    ("Plus", ("ElementTimes", ("Minus", 1.0, "update"), "candidate"), ("ElementTimes", "update", "previous_h")),
    ("Plus", "candidate", ("ElementTimes", "update", ("Minus", "previous_h", "candidate"))),
)
_GRU_RESET = ("ElementTimes", "reset", "operand")


class Gate(NamedTuple):
    """The terms of a gate's pre-activation."""

    #: The biases, and the terms of values from outside the loop.
    input_terms: list[Term]
    #: The matmuls of the previous output, and for a GRU's candidate the bias that the reset gate scales.
    state_terms: list[Term]
    peephole_terms: list[Term]


class Cell(NamedTuple):
    op_type: str
    #: The delays of h and, for an LSTM, of c.
    delays: Sequence[Instruction]
    #: In ONNX's order.
    gates: list[Gate]
    attributes: dict[str, int | list[str]]
    decomposer: AffineDecomposer


def match_cell(builder: Builder, graph: FlatGraph, loop: Loop) -> Cell | None:
    shape = loop.delays[0].outputs[0].shape
    states = [variable for delay in loop.delays for variable in (delay.inputs[0], delay.outputs[0])]
    # ONNX Runtime has these ops for neither float64 nor states of several axes.
    if len(shape) != 1 or shape[0] < 0 or any(state.shape != shape or state.dtype == np.float64 for state in states):
        return None
    if len(loop.delays) > 2 or any(delay.attributes["offset"] != 1 for delay in loop.delays):
        return None
    builder.output = loop.delays[0].outputs[0]
    matcher = _CellMatcher(builder, graph, loop)
    if len(loop.delays) == 1:
        return next(itertools.chain(matcher.match_rnn(*loop.delays), matcher.match_gru(*loop.delays)), None)
    return next((cell for delays in itertools.permutations(loop.delays) for cell in matcher.match_lstm(*delays)), None)


class _CellMatcher:
    def __init__(self, builder: Builder, graph: FlatGraph, loop: Loop) -> None:
        self._graph, self._shape = graph, loop.delays[0].outputs[0].shape
        states = [skip_identities(graph, delay.inputs[0]) for delay in loop.delays]
        self._decomposer = AffineDecomposer(builder, graph, loop, states)

    def match_rnn(self, delay: Instruction) -> Iterator[Cell]:
        activation, argument = self._split_activation(delay.inputs[0])
        if activation and (gate := self._match_gate(self._decomposer.decompose(argument), delay)):
            yield Cell("RNN", [delay], [gate], {"activations": [activation]}, self._decomposer)

    def match_gru(self, delay: Instruction) -> Iterator[Cell]:
        decomposer, previous_h = self._decomposer, delay.outputs[0]
        matches = (self._match(pattern, delay.inputs[0], {"previous_h": previous_h}) for pattern in _GRU_OUTPUTS)
        for bindings in itertools.chain.from_iterable(matches):
            gate_activation, update = self._split_activation(bindings["update"])
            candidate_activation, candidate = self._split_activation(bindings["candidate"])
            terms = decomposer.decompose(candidate)
            input_terms = [term for term in terms if not decomposer.is_in_loop(term.source)]
            if not (gate_activation and candidate_activation and len(input_terms) == len(terms) - 1):
                continue
            reset_term = next(term for term in terms if term not in input_terms)
            assert reset_term.source
            for factors in self._match(_GRU_RESET, reset_term.source, {}):
                reset_activation, reset = self._split_activation(factors["reset"])
                state_terms = self._match_reset_operand(reset_term, factors["operand"], previous_h)
                gates = [self._match_gate(decomposer.decompose(argument), delay) for argument in (update, reset)]
                if reset_activation == gate_activation and state_terms and all(gates):
                    attributes: dict[str, int | list[str]] = {
                        "activations": [gate_activation, candidate_activation],
                        "linear_before_reset": int(not reset_term.is_matmul),
                    }
                    gates.append(Gate(input_terms, state_terms, []))
                    yield Cell("GRU", [delay], list(filter(None, gates)), attributes, decomposer)

    def match_lstm(self, h_delay: Instruction, c_delay: Instruction) -> Iterator[Cell]:
        c, previous_c = skip_identities(self._graph, c_delay.inputs[0]), c_delay.outputs[0]
        peepholes = {"input": previous_c, "output": c, "forget": previous_c, "candidate": None}
        for output_bindings in self._match(_LSTM_OUTPUT, h_delay.inputs[0], {"previous_c": previous_c}):
            output_activation, activated = self._split_activation(output_bindings["activated_c"])
            if not output_activation or activated is not c:
                continue
            for bindings in self._match(_LSTM_MEMORY, c, output_bindings):
                activations, arguments = zip(
                    *(self._split_activation(bindings[name]) for name in peepholes), strict=True
                )
                gates = [
                    self._match_gate(self._decomposer.decompose(argument), h_delay, peephole)
                    for argument, peephole in zip(arguments, peepholes.values(), strict=True)
                ]
                if all(activations) and len(set(activations[:3])) == 1 and all(gates):
                    names = [*activations[2:], output_activation]
                    delays = [h_delay, c_delay]
                    yield Cell("LSTM", delays, list(filter(None, gates)), {"activations": names}, self._decomposer)

    def _match_gate(self, terms: list[Term], h_delay: Instruction, peephole: Variable | None = None) -> Gate | None:
        gate = Gate([], [], [])
        for term in terms:
            if not self._decomposer.is_in_loop(term.source):
                gate.input_terms.append(term)
            elif term.source is h_delay.outputs[0] and term.is_matmul:
                gate.state_terms.append(term)
            elif term.source is peephole and not term.is_matmul:
                gate.peephole_terms.append(term)
            else:
                return None
        return gate

    def _match_reset_operand(self, reset_term: Term, operand: Variable, previous_h: Variable) -> list[Term] | None:
        """The state terms of `(reset * h) @ matrix`, or of `reset * (h @ matrix + bias)`."""
        if reset_term.is_matmul:
            return [reset_term._replace(source=previous_h)] if operand is previous_h else None
        terms = self._decomposer.decompose(operand)
        if all(term.source is None or (term.source is previous_h and term.is_matmul) for term in terms):
            return [self._decomposer.scale_term(term, reset_term.weights) for term in terms]
        return None

    def _split_activation(self, variable: Variable) -> tuple[str, Variable]:
        """ONNX's name of the activation that computes `variable`, and its argument; or "" and `variable`."""
        instruction = self._graph.producer.get(skip_identities(self._graph, variable))
        if instruction and instruction.op.name in _ACTIVATIONS and self._decomposer.is_in_loop(variable):
            return _ACTIVATIONS[instruction.op.name], skip_identities(self._graph, instruction.inputs[0])
        return "", variable

    def _match(self, pattern: Pattern, variable: Variable, bindings: Bindings) -> Iterator[Bindings]:
        """Every extension of `bindings` under which `pattern` computes `variable`."""
        variable = skip_identities(self._graph, variable)
        if isinstance(pattern, float):
            if is_constant_scalar(variable, pattern):
                yield bindings
        elif isinstance(pattern, str):
            if bindings.get(pattern, variable) is variable and variable.shape == self._shape and variable.dynamic_axes:
                yield {**bindings, pattern: variable}
        elif (instruction := self._graph.producer.get(variable)) and instruction.op.name == pattern[0]:
            is_commutative = pattern[0] in _COMMUTATIVE_OPS
            for left, right in itertools.permutations(instruction.inputs) if is_commutative else [instruction.inputs]:
                for left_bindings in self._match(pattern[1], left, bindings):
                    yield from self._match(pattern[2], right, left_bindings)
