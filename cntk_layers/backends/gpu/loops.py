"""The two passes over a loop as scans that the loop kernel runs.

Both raise `UnsupportedError` for a body that the kernel cannot express.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax

from cntk_layers.backends.row_functions import Arrays, RowFunctions
from cntk_layers.compiler.ir.loop_body import (
    InputLevel,
    LoopBody,
    LoopCotangents,
    LoopOperands,
    LoopOutputs,
    LoopResiduals,
    LoopSchedule,
    RowSpec,
)
from cntk_layers.kernels.gpu.grouping import SequenceBounds
from cntk_layers.kernels.gpu.scan import scan_sequences
from cntk_layers.kernels.gpu.target import GpuTarget
from cntk_layers.kernels.rows.translation import UnsupportedError, check_supported_arrays
from cntk_layers.ragged import take

#: The inputs that are not static, by their index, with one row for each row of the loop.
type _RowInputs = dict[int, jax.Array]


def run_forward(
    target: GpuTarget, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands, save_residuals: bool
) -> LoopOutputs:
    functions, weights = RowFunctions(body), [arrays[0] for arrays in operands.invariants]

    def run_step(states: Arrays, row: tuple[_RowInputs, list[Arrays]]) -> tuple[Arrays, LoopOutputs]:
        row_inputs, addends = row
        inputs = _merge_inputs(operands, row_inputs)
        outputs = functions.compute_forward(save_residuals, inputs, states, weights, addends)
        return [outputs.buffers[index] for index in body.state_buffers], outputs

    rows = _gather_row_inputs(body, schedule, operands), [list(arrays[1:]) for arrays in operands.invariants]
    return scan_sequences(target, _get_bounds(body, schedule), run_step, _get_carry_specs(body), rows, body.is_reversed)


def run_backward(
    target: GpuTarget, body: LoopBody, residuals: LoopResiduals, buffer_cotangents: Sequence[jax.Array]
) -> LoopCotangents:
    schedule, operands, outputs = residuals.schedule, residuals.operands, residuals.outputs
    functions, weights = RowFunctions(body), [arrays[0] for arrays in operands.invariants]

    def run_step(
        carries: Arrays, row: tuple[_RowInputs, Arrays, list[Arrays], Arrays]
    ) -> tuple[Arrays, LoopCotangents]:
        row_inputs, states, op_results, cotangents = row
        for index, carry in zip(body.state_buffers, carries, strict=True):
            cotangents[index] += carry
        inputs = _merge_inputs(operands, row_inputs)
        results, state_cotangents = functions.compute_backward(
            residuals, inputs, states, weights, op_results, cotangents
        )
        input_cotangents = {index: x if index in row_inputs else x[None] for index, x in results.inputs.items()}
        return state_cotangents, LoopCotangents(input_cotangents, results.deferred_rows)

    def sum_over_rows(index: int, cotangent: jax.Array) -> jax.Array:
        if body.input_levels[index] is InputLevel.SEQUENCE:
            return jax.ops.segment_sum(cotangent, schedule.sequence_of_row, operands.inputs[index].shape[0])
        return cotangent.sum(0) if body.input_levels[index] is InputLevel.STATIC else cotangent

    sources = zip(body.state_buffers, schedule.source_rows, strict=True)
    rows = (
        _gather_row_inputs(body, schedule, operands),
        [take(outputs.buffers[index], source_rows) for index, source_rows in sources],
        [each.results for each in outputs.op_residuals],
        list(buffer_cotangents),
    )
    results = scan_sequences(
        target, _get_bounds(body, schedule), run_step, _get_carry_specs(body), rows, not body.is_reversed
    )
    return LoopCotangents(
        {index: sum_over_rows(index, x) for index, x in results.inputs.items()}, results.deferred_rows
    )


def _get_bounds(body: LoopBody, schedule: LoopSchedule) -> SequenceBounds:
    return SequenceBounds(schedule.starts, schedule.lengths, schedule.sequence_of_row, body.step_capacity)


def _get_carry_specs(body: LoopBody) -> list[RowSpec]:
    if not body.has_unit_delays:
        raise UnsupportedError("a delay spans more than one time step")
    return [body.buffer_specs[index] for index in body.state_buffers]


def _gather_row_inputs(body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> _RowInputs:
    check_supported_arrays(*jax.tree.leaves(operands))
    return {
        index: x if level is InputLevel.ROW else take(x, schedule.sequence_of_row)  # type: ignore[misc]
        for index, (level, x) in enumerate(zip(body.input_levels, operands.inputs, strict=True))
        if level is not InputLevel.STATIC
    }


def _merge_inputs(operands: LoopOperands, row_inputs: _RowInputs) -> Arrays:
    return [row_inputs.get(index, x) for index, x in enumerate(operands.inputs)]  # type: ignore[arg-type]
