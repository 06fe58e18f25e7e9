"""A loop of a standard cell as an `LSTM`, `GRU` or `RNN` node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.formats.onnx.exporting.affine import Term, skip_identities
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.cell_patterns import Cell, match_cell
from cntk_layers.formats.onnx.exporting.delays import build_initial_state
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.delays import FUTURE_VALUE
from cntk_layers.ops.sequence.reductions import FIRST, LAST

# Between [batch, steps, size] and [steps, batch, size]. ONNX Runtime supports only the second layout.
_SWAP_LEADING_AXES = [1, 0, 2]


def convert_standard_cell(
    builder: Builder, graph: FlatGraph, loop: Loop, readers: Mapping[Variable, Sequence[Instruction | None]]
) -> bool:
    """Returns whether the loop was converted, together with the instructions that take its final states.

    `readers` has the instructions outside the loop that use each of its variables; None is an output of the graph.
    """
    cell = match_cell(builder, graph, loop)
    if cell is None:
        return False
    is_reversed = cell.delays[0].op is FUTURE_VALUE
    states = [skip_identities(graph, delay.inputs[0]) for delay in cell.delays]
    sequence_outputs, final_outputs = [], {}
    for variable, instructions in readers.items():
        state = skip_identities(graph, variable)
        for reader in instructions:
            if state in states and reader and reader.op is (FIRST if is_reversed else LAST):
                final_outputs[reader.outputs[0]] = cell.delays[states.index(state)].outputs[0]
            elif state is states[0]:
                sequence_outputs.append(variable)
            else:
                # The node returns no gates, and c only at the final step.
                return False
    terms = (term for gate in cell.gates for term in gate.input_terms)
    sources = list(dict.fromkeys(term.source for term in terms if term.source))
    if not sources:
        return False
    outputs = _add_cell_node(builder, cell, sources, is_reversed)
    for variable in sequence_outputs:
        builder.tensors[variable] = Tensor(outputs, 2, variable)
    for variable, delayed in final_outputs.items():
        builder.tensors[variable] = Tensor(builder.Squeeze(builder.final_states[delayed], [1]), 1, variable)
    return True


def _add_cell_node(builder: Builder, cell: Cell, sources: Sequence[Variable], is_reversed: bool) -> str:
    """Records the final states, and returns h at every step."""
    initial_states = [build_initial_state(builder, delay) for delay in cell.delays]
    lengths, (hidden_size,) = builder.get_layout(builder.output).lengths, builder.output.shape
    inputs = [builder.broadcast(builder.get_tensor(source, builder.dtype), 2).name for source in sources]
    input_weights, state_weights, biases, *peepholes = _build_weights(builder, cell, sources)
    operands = [
        builder.Transpose(_concat(builder, inputs, 2), perm=_SWAP_LEADING_AXES),
        input_weights,
        state_weights,
        biases,
        builder.cast(lengths, np.int32),
        *(builder.Transpose(state, perm=_SWAP_LEADING_AXES) for state in initial_states),
        *peepholes,
    ]
    attributes = {"hidden_size": hidden_size, "direction": "reverse" if is_reversed else "forward", **cell.attributes}
    outputs, *final_states = builder.add_node(cell.op_type, operands, 1 + len(cell.delays), **attributes)
    # For an empty sequence, ONNX Runtime returns zeros instead of the initial state.
    has_steps = builder.insert_axes(builder.Greater(lengths, 0), 1, 2)
    for delay, initial, final in zip(cell.delays, initial_states, final_states, strict=True):
        batch_major = builder.Transpose(final, perm=_SWAP_LEADING_AXES)
        builder.final_states[delay.outputs[0]] = builder.Where(has_steps, batch_major, initial)
    return builder.Transpose(builder.Squeeze(outputs, [1]), perm=_SWAP_LEADING_AXES)


def _build_weights(builder: Builder, cell: Cell, sources: Sequence[Variable]) -> list[str]:
    """The operands W, R, B and, if there are peepholes, P."""
    decomposer, previous_h = cell.decomposer, cell.delays[0].outputs[0]
    input_terms = [list(map(decomposer.convert_to_matmul, gate.input_terms)) for gate in cell.gates]
    state_terms = [gate.state_terms for gate in cell.gates]

    def stack_gates(gate_terms: Sequence[list[Term]], source: Variable | None) -> str:
        shape = (*(source.shape if source else ()), *previous_h.shape)
        return _concat(builder, [decomposer.sum_weights(terms, source, shape) for terms in gate_terms], -1)

    weights = [
        builder.Transpose(_concat(builder, [stack_gates(input_terms, source) for source in sources], 0), perm=[1, 0]),
        builder.Transpose(stack_gates(state_terms, previous_h), perm=[1, 0]),
        builder.Concat(stack_gates(input_terms, None), stack_gates(state_terms, None), axis=0),
    ]
    if any(gate.peephole_terms for gate in cell.gates):
        peephole_terms = [[term._replace(source=None) for term in gate.peephole_terms] for gate in cell.gates[:3]]
        weights.append(stack_gates(peephole_terms, None))
    return [builder.Unsqueeze(name, [0]) for name in weights]


def _concat(builder: Builder, parts: Sequence[str], axis: int) -> str:
    return parts[0] if len(parts) == 1 else builder.Concat(*parts, axis=axis)
