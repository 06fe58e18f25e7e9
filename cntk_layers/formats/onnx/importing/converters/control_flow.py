"""`Scan` as a loop along a sequence axis, and `If` with a condition that is known while importing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align, reconcile_axes
from cntk_layers.formats.onnx.importing.converters.shapes import expand, move_tensor_axis
from cntk_layers.formats.onnx.importing.converters.slicing import reverse_axis
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError, Size, is_ragged, substitute_declared_sizes
from cntk_layers.formats.onnx.importing.tensors import (
    DynamicFactor,
    HostTensor,
    Tensor,
    Value,
    as_tensor,
    cast_variable,
    create_tensor,
    replace_size,
)
from cntk_layers.graph.function import combine
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Constant, Variable, as_variable, make_variable
from cntk_layers.ops.onnx.elementwise import get_storage_dtype

#: (states, one step of each scanned tensor) -> the new states, then the outputs of this step.
type LoopBody = Callable[[list[Tensor], list[Tensor]], Sequence[Value]]


def _shift_factor(factor: DynamicFactor | None, offset: int) -> DynamicFactor | None:
    return factor and factor._replace(axis=factor.axis + offset)


class _LoopAxis:
    """The sequence axis that a loop runs along. A static first axis becomes one for the loop's duration."""

    def __init__(self, scanned: Sequence[Tensor], batch_source: Variable | None) -> None:
        self._length: Size = scanned[0].shape[0]
        self._is_static = not is_ragged(self._length)
        self._has_batch = batch_source is not None
        self._batch_source = batch_source or ops.to_batch(Constant(np.zeros(1))).output
        variables = list(map(self._convert_to_sequence, scanned))
        self.reference = variables[0]
        self.steps = [
            Tensor(reconcile_axes(variable, self.reference), x.shape[1:], x.dtype, _shift_factor(x.batch, -1))
            for variable, x in zip(variables, scanned, strict=True)
        ]

    def _convert_to_sequence(self, x: Tensor) -> Variable:
        variable = cast_variable(x.variable, get_storage_dtype(x.dtype))
        if x.is_sequence_axis(0) and not self._is_static:
            return variable
        if not self._is_static or variable.has_sequence_axis() or x.padded_axes or (x.batch and x.batch.axis == 0):
            raise DynamicAxisError("it does not run along the sequence axis")
        return ops.to_sequence(
            variable if variable.dynamic_axes else reconcile_axes(variable, self._batch_source)
        ).output

    def remove_added_batch(self, operand: Operand) -> Variable:
        return as_variable(operand if self._has_batch else ops.squeeze(ops.unpack_batch(operand), 0))

    def stack_steps(self, step: Tensor, variable: Variable) -> Tensor:
        shape, batch = (self._length, *step.shape), _shift_factor(step.batch, 1)
        if not self._is_static:
            return create_tensor(variable, shape, step.dtype, batch, DynamicFactor(0, self._length))
        return create_tensor(self.remove_added_batch(ops.sequence.unpack(variable, 0, True)), shape, step.dtype, batch)


def _match_state(state: Tensor, new_state: Value) -> Variable:
    alignment = align([state, new_state])
    result = alignment.create_result(alignment.variables[1], state.dtype)
    if (result.shape, result.batch, result.sequence) != (state.shape, state.batch, None):
        raise DynamicAxisError(f"its state changes from shape {list(state.shape)} to {list(new_state.shape)}")
    return result.variable


def run_loop(
    node: Node, body: LoopBody, initial_states: Sequence[Value], scanned: Sequence[Value], is_reversed: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The final states, and the outputs of all steps. Steps lie along the first axis, in the order of `scanned`."""
    axis = _LoopAxis(list(map(as_tensor, scanned)), node.scope.symbols.batch_source)
    initials, states = [], []
    for x in map(as_tensor, initial_states):
        if x.variable.has_sequence_axis():
            raise DynamicAxisError("its initial state has a sequence axis")
        initials.append(cast_variable(x.variable, get_storage_dtype(x.dtype)))
        state_type = initials[-1]._type._replace(axes=axis.reference.dynamic_axes)
        states.append(x.replace_variable(make_variable("Placeholder", state_type, needs_gradient=True)))
    results = body(states, axis.steps)
    outputs = list(map(as_tensor, results[len(states) :]))
    if any(output.sequence for output in outputs):
        raise DynamicAxisError("an output of its body has a sequence axis")
    # The body need not read the steps, which still set the length.
    new_states = [reconcile_axes(variable, axis.reference) for variable in map(_match_state, states, results)]
    output_variables = [reconcile_axes(output.variable, axis.reference) for output in outputs]
    delay = ops.sequence.future_value if is_reversed else ops.sequence.past_value
    delayed = [delay(new_state, initial).output for new_state, initial in zip(new_states, initials, strict=True)]
    # A result may be a state itself, which is replaced only where a node reads it.
    loop_results = [ops.alias(variable).output for variable in (*new_states, *output_variables)]
    loop = combine([*loop_results, *delayed])
    bindings = {state.variable: variable for state, variable in zip(states, delayed, strict=True)}
    loop.replace_placeholders({state: bindings[state] for state in loop.placeholders if state in bindings})
    pick_final = ops.sequence.first if is_reversed else ops.sequence.last
    finals = [axis.remove_added_batch(pick_final(variable)) for variable in loop_results[: len(states)]]
    return (
        [create_tensor(final, x.shape, x.dtype, x.batch) for final, x in zip(finals, states, strict=True)],
        list(map(axis.stack_steps, outputs, loop_results[len(states) :])),
    )


def _add_batch_axis(state: Value, first_scanned: Value) -> Value:
    """A constant state of the declared batch size has its batch axis where a step does."""
    if isinstance(state, HostTensor) and isinstance(first_scanned, Tensor) and first_scanned.batch:
        axis, size = first_scanned.batch.axis - 1, first_scanned.batch.size
        if 0 <= axis < state.rank and state.shape[axis] == substitute_declared_sizes(size):
            return expand(state, replace_size(state.shape, axis, size))
    return state


@converts("Scan", first_version=9)
def _convert_scan(node: Node) -> list[Value]:
    graph, inputs = node.get_required_attribute("body"), node.get_inputs()
    state_count = len(inputs) - node.get_required_attribute("num_scan_inputs")

    def read_options(side: str, count: int) -> zip[tuple[int, int]]:
        axes, directions = (node.get_attribute(f"scan_{side}_{name}") or [0] * count for name in ("axes", "directions"))
        return zip(axes, directions, strict=True)

    input_options = list(read_options("input", len(inputs) - state_count))
    loop_direction = input_options[0][1]

    def orient_steps(x: Value, direction: int) -> Value:
        return x if direction == loop_direction else reverse_axis(x, 0)

    scanned = [
        orient_steps(move_tensor_axis(x, axis, 0), direction)
        for x, (axis, direction) in zip(inputs[state_count:], input_options, strict=True)
    ]
    final_states, outputs = run_loop(
        node,
        lambda states, steps: node.scope.convert_subgraph(graph, [*states, *steps]),
        [_add_batch_axis(state, scanned[0]) for state in inputs[:state_count]],
        scanned,
        bool(loop_direction),
    )
    stacked = [
        move_tensor_axis(orient_steps(x, direction), 0, axis)
        for x, (axis, direction) in zip(outputs, read_options("output", len(outputs)), strict=True)
    ]
    return [*final_states, *stacked]


@converts("If")
def _convert_if(node: Node) -> list[Value]:
    branches = [node.get_required_attribute(name) for name in ("else_branch", "then_branch")]
    return node.scope.convert_subgraph(branches[bool(node.get_constants("cond", 0)[0])], [])
