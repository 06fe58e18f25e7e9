"""`LSTM`, `GRU` and `RNN`, as loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.converters.control_flow import run_loop
from cntk_layers.formats.onnx.importing.converters.elementwise import cast_value, compute
from cntk_layers.formats.onnx.importing.converters.indexing import take
from cntk_layers.formats.onnx.importing.converters.shapes import (
    create_indices,
    expand,
    freeze_zeros,
    insert_axis,
    orient_vector,
    transpose,
)
from cntk_layers.formats.onnx.importing.converters.slicing import concatenate
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError, substitute_declared_sizes
from cntk_layers.formats.onnx.importing.tensors import FLOAT32, INT64, HostTensor, Tensor, Value, create_host_tensor
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import as_variable

type Activation = Callable[[Operand], Operand]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "softplus": ops.softplus,
    "softsign": ops.softsign,
    "tanh": ops.tanh,
}
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _LENGTHS, _INITIAL_STATE, _PEEPHOLES = 1, 2, 3, 4, 5, 7


def _split_evenly(x: Operand, count: int) -> list[Operand]:
    size = as_variable(x).shape[-1] // count
    return [ops.slice(x, -1, index * size, (index + 1) * size) for index in range(count)]


class _Cell:
    """One direction of a recurrent node."""

    def __init__(self, node: Node, direction: int) -> None:
        self._node, self._direction = node, direction
        self._weights, self._recurrent_weights = (
            ops.swapaxes(self._get_own(n)) for n in (_WEIGHTS, _RECURRENT_WEIGHTS)
        )
        self._biases = _split_evenly(self._get_own(_BIASES), 2) if node.has_input(_BIASES) else None
        defaults = _DEFAULT_ACTIVATIONS[node.op_type]
        names = (node.get_attribute("activations") or defaults * 2)[direction * len(defaults) :][: len(defaults)]
        if unsupported := [name for name in names if name.lower() not in _ACTIVATIONS]:
            raise ValueError(f"its activation {unsupported[0]!r:.40} is not supported")
        self._activations = [_ACTIVATIONS[name.lower()] for name in names]

    def _get_own(self, input_index: int) -> Operand:
        return ops.squeeze(ops.slice(self._node.get_weights(input_index), 0, self._direction, self._direction + 1), 0)

    def compute_states(self, states: Sequence[Operand], x: Operand) -> list[Operand]:
        input_terms = ops.times(x, self._weights)
        if self._node.op_type == "GRU":
            return [self._compute_gru_state(states[0], input_terms)]
        if self._biases:
            input_terms += self._biases[0] + self._biases[1]
        totals = input_terms + ops.times(states[0], self._recurrent_weights)
        return (
            [self._activations[0](totals)]
            if self._node.op_type == "RNN"
            else self._compute_lstm_states(states[1], totals)
        )

    def _compute_gru_state(self, hidden: Operand, input_terms: Operand) -> Operand:
        gate, activation = self._activations
        input_bias, state_bias = self._biases or (0, 0)
        input_update, input_reset, input_candidate = _split_evenly(input_terms + input_bias, 3)
        state_terms = ops.times(hidden, self._recurrent_weights) + state_bias
        state_update, state_reset, state_candidate = _split_evenly(state_terms, 3)
        update, reset = gate(input_update + state_update), gate(input_reset + state_reset)
        if self._node.get_attribute("linear_before_reset"):
            state_candidate = reset * state_candidate
        else:
            candidate_bias = _split_evenly(self._biases[1], 3)[2] if self._biases else 0
            state_candidate = ops.times(reset * hidden, _split_evenly(self._recurrent_weights, 3)[2]) + candidate_bias
        return (1 - update) * activation(input_candidate + state_candidate) + update * hidden

    def _compute_lstm_states(self, cell: Operand, totals: Operand) -> list[Operand]:
        gate, candidate_activation, output_activation = self._activations
        input_gate, output_gate, forget_gate, candidate = _split_evenly(totals, 4)
        peepholes = _split_evenly(self._get_own(_PEEPHOLES), 3) if self._node.has_input(_PEEPHOLES) else None
        if peepholes:
            input_gate, forget_gate = input_gate + peepholes[0] * cell, forget_gate + peepholes[2] * cell
        cell = gate(forget_gate) * cell + gate(input_gate) * candidate_activation(candidate)
        return [gate(output_gate + peepholes[1] * cell if peepholes else output_gate) * output_activation(cell), cell]


def _create_step_mask(node: Node, x: Value) -> Value | None:
    """(steps, batch, 1): whether a step lies within `sequence_lens`. None if all do."""
    if not node.has_input(_LENGTHS):
        return None
    lengths = node.get_input(_LENGTHS)
    full_lengths = (x.shape[0], substitute_declared_sizes(x.shape[0]))
    if isinstance(lengths, HostTensor) and all(length in full_lengths for length in lengths.array.tolist()):
        return None
    steps = orient_vector(create_indices(x.shape[0]), 0, 3)
    return compute("Less", steps, orient_vector(cast_value(lengths, FLOAT32), 0, 2))


def _run_direction(
    node: Node, x: Value, initial_states: Sequence[Value], direction: int, is_reversed: bool
) -> list[Tensor]:
    """The hidden states of all steps, then the final states."""
    cell, mask = _Cell(node, direction), _create_step_mask(node, x)

    def run_step(states: list[Tensor], steps: list[Tensor]) -> list[Value]:
        if any(state.batch != steps[0].batch for state in states) or steps[0].static_axes[-1:] != [1]:
            raise DynamicAxisError("its input and its initial states do not agree on the batch axis")
        variables = cell.compute_states([state.variable for state in states], steps[0].variable)
        new_states: list[Value] = list(map(Tensor.replace_variable, states, variables))
        if not mask:
            return [*new_states, new_states[0]]
        kept_states = [compute("Where", steps[1], *pair) for pair in zip(new_states, states, strict=True)]
        return [*kept_states, compute("Where", steps[1], new_states[0], 0)]

    final_states, outputs = run_loop(node, run_step, initial_states, [x, mask] if mask else [x], is_reversed)
    return [*outputs, *final_states]


@converts(*_DEFAULT_ACTIVATIONS)
def _convert_recurrence(node: Node) -> list[Value]:
    is_batch_major = node.get_choice("layout", {0: False, 1: True}, 0)

    def swap_layout(value: Value) -> Value:
        return transpose(value, [1, 0, 2]) if is_batch_major else value

    x, hidden_size = swap_layout(node.get_input()), node.get_input(_RECURRENT_WEIGHTS).shape[-1]
    if node.get_attribute("hidden_size", hidden_size) != hidden_size:
        raise ValueError(f"its hidden_size differs from that of its weights, {hidden_size}")

    def create_initial_state(input_index: int, direction: int) -> Value:
        state: Value = create_host_tensor(np.zeros(hidden_size), x.dtype)
        if node.has_input(input_index):
            state = take(
                swap_layout(freeze_zeros(node.get_input(input_index))), create_host_tensor(direction, INT64), 0
            )
        return expand(state, (x.shape[1], hidden_size))

    input_indices = range(_INITIAL_STATE, _INITIAL_STATE + 1 + (node.op_type == "LSTM"))
    passes = [
        _run_direction(node, x, [create_initial_state(n, direction) for n in input_indices], direction, is_reversed)
        for direction, is_reversed in enumerate(node.get_choice("direction", _DIRECTIONS))
    ]
    outputs, *final_states = (
        concatenate([insert_axis(part, part.rank - 2) for part in parts], parts[0].rank - 2)
        for parts in zip(*passes, strict=True)
    )
    return [transpose(outputs, [2, 0, 1, 3]) if is_batch_major else outputs, *map(swap_layout, final_states)]
