"""Connects the two passes over a loop to the arrays that the loop kernel reads and writes.

Both raise `UnsupportedError` for a body that the kernel cannot express.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.backends.row_functions import RowFunctions
from cntk_layers.compiler.ir.loop_body import (
    InputLevel,
    LoopBody,
    LoopCotangents,
    LoopOperands,
    LoopOutputs,
    LoopResiduals,
    LoopSchedule,
)
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.loop import Access, LoopArray, SlotSchedule, run_loop
from cntk_layers.kernels.cpu.loop_kernel import Indexer, Indexing

# An integer selects one of the kernel's index tables: each row's sequence, then the source rows of each state.
_INDEXING: dict[InputLevel, Indexer] = {
    InputLevel.ROW: Indexing.ROW,
    InputLevel.STATIC: Indexing.WHOLE,
    InputLevel.SEQUENCE: 0,
}


def run_forward(
    target: CpuTarget, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands, save_residuals: bool
) -> LoopOutputs:
    functions = RowFunctions(body)
    matmuls, compute_row = functions.matmuls, functools.partial(functions.compute_forward, save_residuals)
    buffers = _allocate_rows(schedule, list(body.buffer_specs))
    op_residuals = _allocate_rows(schedule, [matmul.residual_spec for matmul in matmuls] if save_residuals else [])
    addends = _access(Indexing.ROW, [arrays[1:] for arrays in operands.invariants])
    reads = _access_inputs(body, operands), _access_states(body, buffers), _access_weights(operands), addends
    slots = _make_slots(body, schedule, body.is_reversed)
    return run_loop(target, slots, compute_row, reads, LoopOutputs(buffers, op_residuals))


def run_backward(
    target: CpuTarget, body: LoopBody, residuals: LoopResiduals, buffer_cotangents: Sequence[jax.Array]
) -> LoopCotangents:
    functions, schedule, operands = RowFunctions(body), residuals.schedule, residuals.operands
    matmuls, compute_row = functions.matmuls, functools.partial(functions.compute_backward, residuals)

    def allocate_cotangent(index: int) -> Any:
        level, x = body.input_levels[index], operands.inputs[index]
        # Each row's cotangent is written once. The others are accumulated.
        initial = jax.ShapeDtypeStruct(x.shape, x.dtype) if level is InputLevel.ROW else jnp.zeros(x.shape, np.float32)
        return _access(_INDEXING[level], initial)

    cotangents = _access(Indexing.ROW, list(buffer_cotangents))
    op_results = _access(Indexing.ROW, [each.results for each in residuals.outputs.op_residuals])
    states = _access_states(body, _access(Indexing.ROW, residuals.outputs.buffers))
    reads = _access_inputs(body, operands), states, _access_weights(operands), op_results, cotangents
    writes = LoopCotangents(
        {index: allocate_cotangent(index) for index in residuals.differentiated_inputs},
        _allocate_rows(schedule, {index: matmuls[index].deferred_spec for index in residuals.differentiated_ops}),
    )
    slots = _make_slots(body, schedule, not body.is_reversed)
    return run_loop(target, slots, compute_row, reads, (writes, _access_states(body, cotangents)))[0]


def _make_slots(body: LoopBody, schedule: LoopSchedule, is_reversed: bool) -> SlotSchedule:
    tables = [schedule.sequence_of_row, *schedule.source_rows]
    return SlotSchedule(
        body.slot_count, is_reversed, schedule.step_count, schedule.row_count, schedule.row_order, tables
    )


def _access(indexer: Indexer, arrays: object) -> Any:
    """Return a tree of `Access` for a tree of arrays."""
    return jax.tree.map(lambda array: LoopArray(array).index_by(indexer), arrays)


def _allocate_rows(schedule: LoopSchedule, specs: object) -> Any:
    """Return a tree of `Access` to new buffers, for a tree of `RowSpec`."""
    return _access(Indexing.ROW, jax.tree.map(lambda spec: spec.update(shape=(schedule.capacity, *spec.shape)), specs))


def _access_inputs(body: LoopBody, operands: LoopOperands) -> list[Access]:
    return [_access(_INDEXING[level], x) for level, x in zip(body.input_levels, operands.inputs, strict=True)]


def _access_weights(operands: LoopOperands) -> list[Access]:
    return _access(Indexing.WHOLE, [arrays[0] for arrays in operands.invariants])


def _access_states(body: LoopBody, buffers: Sequence[Access]) -> list[Access]:
    return [buffers[index].array.index_by(1 + state) for state, index in enumerate(body.state_buffers)]
