"""Converts a loop of the graph to a `LoopBody`, and has the back end run it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from cntk_layers.compiler.backend import Backend
from cntk_layers.compiler.ir.graph import Instruction, Loop, is_literal
from cntk_layers.compiler.ir.loop_body import (
    InputLevel,
    LoopBody,
    LoopCallback,
    LoopMatmul,
    LoopOperands,
    LoopSchedule,
    ResidualCall,
    ResidualOp,
    RowSpec,
    StepFunction,
)
from cntk_layers.compiler.lowering.instructions import Environment, lower_per_row, make_sample_function, map_over_rows
from cntk_layers.graph.types import FreeDimension, Shape
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.arithmetic import PLUS
from cntk_layers.ops.linear import TIMES
from cntk_layers.ops.sequence import delays
from cntk_layers.ragged import Context, Layout, RowData, Rows, SequenceLayout, dense


class OuterScope(Protocol):
    """What a loop needs of the interpreter that reaches it."""

    backend: Backend
    environment: Environment

    def get_layout(self, variable: Variable) -> Layout | None: ...

    def make_row_keys(self, instruction: Instruction) -> Rows: ...

    def make_context(self, instruction: Instruction) -> Context: ...


class _ResidualInstruction(NamedTuple):
    """How an instruction of the loop runs as a residual op."""

    op: ResidualOp
    #: The indices of the instruction's inputs that are the op's operands.
    operand_indices: Sequence[int]
    invariants: list[jax.Array]
    outputs: list[Variable]


@dataclasses.dataclass
class _Captures:
    """The values that a time step reads from outside the loop."""

    environment: Environment
    #: For each delay: which rows have a source row in their own sequence, and what the other rows take instead.
    has_source: dict[Instruction, Rows]
    initial_states: dict[Instruction, Rows]

    def list_rows(self) -> list[Rows]:
        environment = self.environment
        tables = environment.values, environment.row_keys, environment.position_masks
        return [rows for table in (*tables, self.has_source, self.initial_states) for rows in table.values()]

    def substitute_arrays(self, arrays: Sequence[RowData], slots: Layout) -> _Captures:
        """Return a copy that holds one time step's `arrays`, which are in the order of `list_rows`."""
        remaining = iter(arrays)

        def substitute_table[Key](table: dict[Key, Rows]) -> dict[Key, Rows]:
            return {key: Rows(next(remaining), slots if rows.layout else None) for key, rows in table.items()}

        environment = dataclasses.replace(
            self.environment,
            values=substitute_table(self.environment.values),
            row_keys=substitute_table(self.environment.row_keys),
            position_masks=substitute_table(self.environment.position_masks),
        )
        return _Captures(environment, substitute_table(self.has_source), substitute_table(self.initial_states))


def lower_loop(
    scope: OuterScope, loop: Loop, requested: Sequence[Variable], unroll_factor: int
) -> dict[Variable, Rows]:
    """Compute the loop's `requested` variables, and those that its delays read."""
    layout = scope.get_layout(loop.delays[0].outputs[0])
    assert isinstance(layout, SequenceLayout)
    slots = Layout(layout.slot_count, None)
    buffered = list(dict.fromkeys([*(delay.inputs[0] for delay in loop.delays), *requested]))
    residuals = _find_residual_instructions(scope, loop, buffered, slots)
    fused_outputs = {variable for residual in residuals.values() for variable in residual.outputs}
    instructions = [each for each in loop.body if each in residuals or each.outputs[0] not in fused_outputs]
    state_shapes = [_guess_state_shape(delay, scope.environment.read_operand(delay, 1)) for delay in loop.delays]
    captures, source_rows = _capture_values(scope, loop, instructions, residuals, state_shapes)
    residual_indices = {instruction: index for index, instruction in enumerate(residuals)}

    def run_step(inputs: Sequence[RowData], states: Sequence[jax.Array], call_op: ResidualCall) -> list[jax.Array]:
        step = captures.substitute_arrays(inputs, slots)
        environment, values = step.environment, step.environment.values
        for delay, state in zip(loop.delays, states, strict=True):
            initial = step.initial_states[delay]
            delayed = delays.select_delayed(
                step.has_source[delay].data, state, initial.data, initial.layout is not None
            )
            values[delay.outputs[0]] = Rows(delayed, slots)
        for instruction in instructions:
            if residual := residuals.get(instruction):
                operands = [dense(environment.read_operand(instruction, n).data) for n in residual.operand_indices]
                results = call_op(residual_indices[instruction], operands)
                values.update((v, Rows(data, slots)) for v, data in zip(residual.outputs, results, strict=True))
            else:
                environment.store_results(instruction, lower_per_row(instruction, environment))
        return [dense(values[variable].data) for variable in buffered]

    ops, buffer_specs = [residual.op for residual in residuals.values()], list(map(_get_row_spec, buffered))
    state_buffers = [buffered.index(delay.inputs[0]) for delay in loop.delays]
    # A state's free dimension of size 1 may broadcast in the body, so trace it until the sizes converge.
    while any(FreeDimension in variable.shape for variable in buffered):
        states = [RowSpec(shape, d.outputs[0].dtype) for shape, d in zip(state_shapes, loop.delays, strict=True)]
        buffer_specs = _infer_buffer_specs(run_step, captures.list_rows(), states, ops, layout.slot_count)
        pairs = zip(state_shapes, state_buffers, strict=True)
        state_shapes = [jnp.broadcast_shapes(shape, buffer_specs[index].shape) for shape, index in pairs]
        if state_shapes == [state.shape for state in states]:
            break
        captures, source_rows = _capture_values(scope, loop, instructions, residuals, state_shapes)
    inputs = [rows.broadcast_to_sequences(layout) for rows in captures.list_rows()]
    body = LoopBody(
        step_function=run_step,
        input_levels=[_get_level(rows, layout) for rows in inputs],
        buffer_specs=buffer_specs,
        state_buffers=state_buffers,
        residual_ops=ops,
        slot_count=layout.slot_count,
        is_reversed=loop.delays[0].op is delays.FUTURE_VALUE,
        has_unit_delays=loop.has_unit_delays,
        unroll_factor=unroll_factor,
        step_capacity=0 if loop.calls_back else layout.step_capacity,
    )
    lengths = layout.batch.mask_padding(layout.lengths)
    schedule = LoopSchedule(
        layout.step_count, layout.count, layout.row_order, layout.sequence_of_row, source_rows, layout.starts, lengths
    )
    operands = LoopOperands([rows.data for rows in inputs], [residual.invariants for residual in residuals.values()])
    buffers = scope.backend.run_loop(body, schedule, operands)
    return {
        variable: Rows(layout.refill_padding(data), layout) for variable, data in zip(buffered, buffers, strict=True)
    }


def _capture_values(
    scope: OuterScope,
    loop: Loop,
    instructions: Sequence[Instruction],
    residuals: Mapping[Instruction, _ResidualInstruction],
    state_shapes: Sequence[Shape],
) -> tuple[_Captures, list[jax.Array]]:
    """Return what a time step reads from outside the loop, and the source rows of each delay."""
    outer = scope.environment
    read = [
        variable
        for each in instructions
        for variable in ([each.inputs[n] for n in residuals[each].operand_indices] if each in residuals else each.reads)
    ]
    environment = dataclasses.replace(
        outer,
        values={v: outer.values[v] for v in read if v in outer.values and not is_literal(v)},
        row_keys={each: scope.make_row_keys(each) for each in instructions if each.op.random},
    )
    captures, source_rows = _Captures(environment, {}, {}), []
    for delay, shape in zip(loop.delays, state_shapes, strict=True):
        context, shift = scope.make_context(delay), delays.get_shift(delay.op, delay.attributes)
        has_source, sources = delays.find_source_rows(context.layout, shift)
        initial = outer.read_operand(delay, 1)
        captures.has_source[delay] = Rows(has_source, context.layout)
        captures.initial_states[delay] = delays.get_initial_rows(context, initial, shift, shape)
        source_rows.append(sources)
    return captures, source_rows


def _get_level(rows: Rows, loop_layout: Layout) -> InputLevel:
    if rows.layout is None:
        return InputLevel.STATIC
    return InputLevel.ROW if rows.layout.dynamic_rank == loop_layout.dynamic_rank else InputLevel.SEQUENCE


def _get_row_spec(variable: Variable) -> RowSpec:
    return RowSpec(variable.shape, variable.dtype)


def _guess_state_shape(delay: Instruction, initial_state: Rows) -> Shape:
    """A state's shape, with each free dimension at the size that its initial value has, or else 1."""
    return jnp.broadcast_shapes(tuple(max(size, 1) for size in delay.outputs[0].shape), initial_state.shape)


def _infer_buffer_specs(
    run_step: StepFunction,
    inputs: Sequence[Rows],
    states: Sequence[RowSpec],
    ops: Sequence[ResidualOp],
    slot_count: int,
) -> list[RowSpec]:
    """Trace one time step for the shape of one row of each buffer."""

    def make_zeros(specs: Sequence[RowSpec]) -> list[jax.Array]:
        return [jnp.zeros((slot_count, *spec.shape), spec.dtype) for spec in specs]

    def compute_first_rows() -> list[jax.Array]:
        rows = jnp.zeros(slot_count, int)
        arrays = [jax.tree.map(lambda array: array[rows], data) if layout else data for data, layout in inputs]
        results = run_step(arrays, make_zeros(states), lambda index, _: make_zeros(ops[index].residual_spec.results))
        return [result[0] for result in results]

    return jax.eval_shape(compute_first_rows)


def _find_residual_instructions(
    scope: OuterScope, loop: Loop, buffered: Sequence[Variable], slots: Layout
) -> dict[Instruction, _ResidualInstruction]:
    consumers = collections.defaultdict(list)
    for instruction in loop.body:
        for variable in instruction.reads:
            consumers[variable].append(instruction)
    residuals: dict[Instruction, _ResidualInstruction] = {}
    for instruction in loop.body:
        output = instruction.outputs[0]
        if instruction.op.in_loop:
            residuals[instruction] = _make_callback(scope.environment, instruction, slots)
        elif (weight_index := _find_weight(instruction, scope.environment)) is not None:
            residuals[instruction] = matmul = _make_matmul(scope, instruction, weight_index)
            if len(consumers[output]) != 1 or output in buffered:
                continue
            (consumer,) = consumers[output]
            if addend := _find_addend(scope.environment, output, consumer):
                invariants = [*matmul.invariants, addend.data]
                residuals[instruction] = matmul._replace(invariants=invariants, outputs=consumer.outputs)
    return residuals


def _make_callback(outer: Environment, instruction: Instruction, slots: Layout) -> _ResidualInstruction:
    assert instruction.op.in_loop
    forward, backward = (functools.partial(rule, **instruction.attributes) for rule in instruction.op.in_loop)
    is_static = [is_literal(v) or (v in outer.values and not outer.values[v].layout) for v in instruction.inputs]
    layouts = [None if static else slots for static in is_static]
    op = LoopCallback(forward, backward, layouts, list(map(_get_row_spec, instruction.outputs)))
    return _ResidualInstruction(op, range(len(instruction.inputs)), [], instruction.outputs)


def _find_weight(instruction: Instruction, outer: Environment) -> int | None:
    """Return the index of an operand whose gradient is cheaper after the loop than at every time step."""
    inputs, output = instruction.inputs, instruction.outputs[0]
    if not instruction.op.bilinear or any(FreeDimension in v.shape for v in (*inputs, output)):
        return None
    for index, weight in enumerate(inputs):
        if weight in outer.values and outer.values[weight].layout is None and not inputs[1 - index].is_sparse:
            saved_per_row = math.prod(inputs[1 - index].shape) + math.prod(output.shape)
            return index if math.prod(weight.shape) >= saved_per_row else None
    return None


def _make_matmul(scope: OuterScope, instruction: Instruction, weight_index: int) -> _ResidualInstruction:
    weight = dense(scope.environment.read_operand(instruction, weight_index).data)
    result = _get_row_spec(instruction.outputs[0])
    operand = RowSpec(instruction.inputs[1 - weight_index].shape, result.dtype)
    is_matrix = instruction.op is TIMES and weight.ndim == 2 and instruction.attributes["output_rank"] == 1
    if is_matrix and weight_index == 1 and not instruction.requires_full_precision:
        op = scope.backend.create_loop_matmul(operand, weight, result)
    else:
        sample_function = make_sample_function(instruction, scope.environment.training)
        function = map_over_rows(sample_function, [weight_index != 0, weight_index != 1])
        op = LoopMatmul(function if weight_index else lambda rows, weight: function(weight, rows), operand, result)
    return _ResidualInstruction(op, [1 - weight_index], [weight], instruction.outputs)


def _find_addend(outer: Environment, matmul_output: Variable, consumer: Instruction) -> Rows | None:
    """Return rows from outside the loop that are added to a matmul's result, such as xW + b. They share a cotangent."""
    others = [variable for variable in consumer.inputs if variable is not matmul_output]
    if consumer.op is not PLUS or len(others) != 1 or others[0] not in outer.values:
        return None
    addend = outer.read_operand(consumer, consumer.inputs.index(others[0]))
    has_all_rows = addend.layout and addend.layout.dynamic_rank == len(matmul_output.dynamic_axes)
    return addend if has_all_rows and addend.shape == matmul_output.shape else None
