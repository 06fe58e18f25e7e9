"""The forward and the backward pass over a loop, each as one `fori_loop`.

An iteration gathers the rows of `unroll_factor` time steps, computes those steps in order, and scatters the results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.ir.loop_body import (
    DeferredRows,
    InputLevel,
    LoopBody,
    LoopCotangents,
    LoopOperands,
    LoopOutputs,
    LoopResiduals,
    LoopSchedule,
    OpResiduals,
    ReplayContext,
    replay_op,
)
from cntk_layers.ragged import RowData, take, where_rows


class _Slots(NamedTuple):
    """The row in each batch slot, for each time step of an iteration. An inactive slot repeats slot 0."""

    rows: jax.Array
    active_mask: jax.Array


class _ForwardCarry(NamedTuple):
    slots: _Slots
    states: list[jax.Array]
    outputs: LoopOutputs


class _BackwardCarry(NamedTuple):
    slots: _Slots
    #: The rows of `buffer_cotangents` in `slots`.
    slot_cotangents: list[jax.Array]
    buffer_cotangents: list[jax.Array]
    cotangents: LoopCotangents


def run_forward(body: LoopBody, schedule: LoopSchedule, operands: LoopOperands, save_residuals: bool) -> LoopOutputs:
    ops = body.residual_ops
    prepared = [op.prepare_forward(arrays) for op, arrays in zip(ops, operands.invariants, strict=True)]

    def run_forward_iteration(iteration: jax.Array, carry: _ForwardCarry) -> _ForwardCarry:
        slots_by_step = _split_steps(body, carry.slots)
        saved: list[dict[int, OpResiduals[jax.Array]]] = [{} for _ in slots_by_step]

        def call_op(step: int, index: int, op_operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
            rows, active_mask = slots_by_step[step]
            saved[step][index] = ops[index].run_forward(prepared[index], rows, active_mask, op_operands, save_residuals)
            return saved[step][index].results

        inputs = _gather_all(operands.inputs, _get_input_indices(body, schedule, carry.slots.rows))
        results = _run_time_steps(body, schedule, carry.slots, inputs, carry.states, call_op, where_rows)
        op_residuals = list(_concatenate_steps(saved).values()) if save_residuals else []
        outputs = _scatter_active(carry.outputs, carry.slots, LoopOutputs(results, op_residuals))
        # Reading the next states after the writes lets XLA update the buffers in place.
        next_slots = _get_slots(body, schedule, iteration + 1)
        return _ForwardCarry(next_slots, _gather_states(body, schedule, outputs.buffers, next_slots.rows), outputs)

    state_specs = [body.buffer_specs[index] for index in body.state_buffers]
    residual_specs = [op.residual_spec for op in ops] if save_residuals else []
    initial = _ForwardCarry(
        _get_slots(body, schedule, 0),
        _allocate_rows(body.unroll_factor * body.slot_count, state_specs),
        LoopOutputs(*_allocate_rows(schedule.capacity, [list(body.buffer_specs), residual_specs])),
    )
    return jax.lax.fori_loop(0, _count_iterations(body, schedule), run_forward_iteration, initial).outputs


def run_backward(body: LoopBody, residuals: LoopResiduals, buffer_cotangents: Sequence[jax.Array]) -> LoopCotangents:
    schedule, operands, ops = residuals.schedule, residuals.operands, body.residual_ops
    prepared = [op.prepare_backward(arrays) for op, arrays in zip(ops, operands.invariants, strict=True)]
    iteration_count = _count_iterations(body, schedule)

    def make_carry(iteration: jax.Array | int, buffers: list[jax.Array], cotangents: LoopCotangents) -> _BackwardCarry:
        slots = _get_slots(body, schedule, iteration)
        slot_cotangents = [where_rows(slots.active_mask, take(buffer, slots.rows), 0) for buffer in buffers]
        return _BackwardCarry(slots, slot_cotangents, buffers, cotangents)

    def run_backward_iteration(finished_count: jax.Array, carry: _BackwardCarry) -> _BackwardCarry:
        slots = carry.slots
        input_indices = _get_input_indices(body, schedule, slots.rows)
        inputs, saved = _gather_all(operands.inputs, input_indices), take(residuals.outputs.op_residuals, slots.rows)

        def recompute_steps(
            differentiated: dict[int, RowData], states: list[jax.Array], op_results: list[list[jax.Array]]
        ) -> tuple[list[jax.Array], dict[int, list[jax.Array]]]:
            by_step = _split_steps(body, (slots.active_mask, [each.auxiliary for each in saved], op_results))
            seen_operands: list[dict[int, list[jax.Array]]] = [{} for _ in by_step]

            def call_op(step: int, index: int, op_operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
                active_mask, auxiliary, results = by_step[step]
                seen_operands[step][index] = list(op_operands)
                context = ReplayContext(prepared[index], active_mask, auxiliary[index])
                return replay_op(ops[index], list(op_operands), results[index], context)

            step_inputs = [differentiated.get(index, x) for index, x in enumerate(inputs)]
            results = _run_time_steps(body, schedule, slots, step_inputs, states, call_op, _route_cotangent)
            deferred = [{index: seen[index] for index in residuals.differentiated_ops} for seen in seen_operands]
            return results, _concatenate_steps(deferred)

        _, vjp_function, op_operands = jax.vjp(
            recompute_steps,
            {index: inputs[index] for index in residuals.differentiated_inputs},
            _gather_states(body, schedule, residuals.outputs.buffers, slots.rows),
            [each.results for each in saved],
            has_aux=True,
        )
        input_cotangents, state_cotangents, result_cotangents = vjp_function(carry.slot_cotangents)
        buffers = list(carry.buffer_cotangents)
        for index, sources, cotangent in zip(body.state_buffers, schedule.source_rows, state_cotangents, strict=True):
            buffers[index] = _accumulate(buffers[index], take(sources, slots.rows), cotangent)
        deferred_rows = {index: DeferredRows(op_operands[index], result_cotangents[index]) for index in op_operands}
        cotangents = LoopCotangents(
            {n: _accumulate(x, input_indices[n], input_cotangents[n]) for n, x in carry.cotangents.inputs.items()},
            _scatter_active(carry.cotangents.deferred_rows, slots, deferred_rows),
        )
        return make_carry(iteration_count - 2 - finished_count, buffers, cotangents)

    zeros = LoopCotangents(
        {index: jax.tree.map(jnp.zeros_like, operands.inputs[index]) for index in residuals.differentiated_inputs},
        {n: _allocate_rows(schedule.capacity, body.get_matmul(n).deferred_spec) for n in residuals.differentiated_ops},
    )
    initial = make_carry(iteration_count - 1, list(buffer_cotangents), zeros)
    return jax.lax.fori_loop(0, iteration_count, run_backward_iteration, initial).cotangents


def _run_time_steps(
    body: LoopBody,
    schedule: LoopSchedule,
    slots: _Slots,
    inputs: Sequence[RowData],
    gathered_states: list[jax.Array],
    call_op: Callable[[int, int, Sequence[jax.Array]], Sequence[jax.Array]],
    select_state: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> list[jax.Array]:
    """Return one iteration's rows of each buffer. `call_op` is a `ResidualCall` that first takes the step's index.

    `select_state(is_successor, previous, gathered)` takes the previous step's result in the slots that continue it.
    """
    varying = {index: x for index, x in enumerate(inputs) if body.input_levels[index] is not InputLevel.STATIC}
    source_rows = [take(sources, slots.rows) for sources in schedule.source_rows]
    steps = _split_steps(body, (slots, source_rows, varying, gathered_states))
    results: list[list[jax.Array]] = []
    for step, (_, sources, step_inputs, states) in enumerate(steps):
        if results:
            previous = steps[step - 1][0]
            states = [
                select_state(previous.active_mask & (source == previous.rows), results[-1][index], state)
                for index, source, state in zip(body.state_buffers, sources, states, strict=True)
            ]
        all_inputs = [step_inputs.get(index, x) for index, x in enumerate(inputs)]
        results.append(body.step_function(all_inputs, states, functools.partial(call_op, step)))
    return _concatenate_steps(results)


@jax.custom_vjp
def _route_cotangent(is_successor: jax.Array, previous: jax.Array, gathered: jax.Array) -> jax.Array:
    """Return the saved state, so that recomputed steps are independent, but send its cotangent to its origin."""
    return gathered


_route_cotangent.defvjp(
    lambda is_successor, previous, gathered: (gathered, is_successor),
    lambda is_successor, cotangent: (
        None,
        where_rows(is_successor, cotangent, 0),
        where_rows(~is_successor, cotangent, 0),
    ),
)


def _count_iterations(body: LoopBody, schedule: LoopSchedule) -> jax.Array | int:
    factor = body.unroll_factor
    if body.step_capacity:
        return body.step_capacity // factor
    return jax.lax.div(schedule.step_count + (factor - 1), jnp.full_like(schedule.step_count, factor))


def _get_slots(body: LoopBody, schedule: LoopSchedule, iteration: jax.Array | int) -> _Slots:
    step, slot = np.divmod(np.arange(body.unroll_factor * body.slot_count, dtype=np.int32), body.slot_count)
    time = jnp.asarray(iteration, np.int32) * body.unroll_factor + step
    clipped_time = jnp.clip(time, 0, jnp.maximum(schedule.step_count - 1, 0))
    offset = schedule.step_count - 1 - clipped_time if body.is_reversed else clipped_time
    positions = slot * schedule.step_count + offset
    active_mask = jnp.logical_and(positions < schedule.row_count, time == clipped_time)
    return _Slots(take(schedule.row_order, jnp.where(active_mask, positions, offset)), active_mask)


def _get_input_indices(body: LoopBody, schedule: LoopSchedule, rows: jax.Array) -> list[jax.Array | None]:
    indices = {InputLevel.ROW: rows, InputLevel.SEQUENCE: take(schedule.sequence_of_row, rows)}
    return [indices.get(level) for level in body.input_levels]


def _gather_all(arrays: Sequence[RowData], indices: Sequence[jax.Array | None]) -> list[RowData]:
    return [array if rows is None else take(array, rows) for array, rows in zip(arrays, indices, strict=True)]


def _gather_states(
    body: LoopBody, schedule: LoopSchedule, buffers: Sequence[jax.Array], rows: jax.Array
) -> list[jax.Array]:
    pairs = zip(body.state_buffers, schedule.source_rows, strict=True)
    return [take(buffers[index], take(sources, rows)) for index, sources in pairs]


def _scatter_active[Tree](buffers: Tree, slots: _Slots, values: Tree) -> Tree:
    """Write the active slots' values to their rows."""

    def scatter_rows(buffer: jax.Array, value: jax.Array) -> jax.Array:
        rows = jnp.where(slots.active_mask, slots.rows, len(buffer))
        return buffer.at[rows].set(value, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(scatter_rows, buffers, values)


def _accumulate(total: jax.Array, rows: jax.Array | None, value: jax.Array) -> jax.Array:
    if rows is None:
        return total + value
    return total.at[rows].add(value, mode="promise_in_bounds", wrap_negative_indices=False)


def _allocate_rows(row_count: int, specs: object) -> Any:
    """Return a tree of zero arrays for a tree of `RowSpec`."""
    return jax.tree.map(lambda spec: jnp.zeros((row_count, *spec.shape), spec.dtype), specs)


def _split_steps[Tree](body: LoopBody, arrays: Tree) -> list[Tree]:
    """Split an iteration's rows into those of each time step."""
    leaves, structure = jax.tree.flatten(arrays)
    parts = [jnp.split(leaf, body.unroll_factor) if body.unroll_factor > 1 else [leaf] for leaf in leaves]
    return [jax.tree.unflatten(structure, [part[step] for part in parts]) for step in range(body.unroll_factor)]


def _concatenate_steps[Tree](steps: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *steps)
