"""Builds and calls a `LoopKernel` for a JAX function of one row and the arrays that it reads and writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, round_up
from cntk_layers.kernels.cpu.codegen.stages import Stage, schedule_stages
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.loop_kernel import BufferLocation, Indexer, Indexing, LoopKernel, LoopResult
from cntk_layers.kernels.cpu.matmul.panels import pack_panels
from cntk_layers.kernels.rows.statements import MatmulStatement, RowProgram
from cntk_layers.kernels.rows.translation import Translator, check_supported_arrays

type PyTree = Any


@dataclasses.dataclass(eq=False)
class LoopArray:
    """An array that a loop accesses. Writes accumulate into an existing array, and initialize a `ShapeDtypeStruct`."""

    data: jax.Array | jax.ShapeDtypeStruct

    @property
    def is_uninitialized(self) -> bool:
        return isinstance(self.data, jax.ShapeDtypeStruct)

    def index_by(self, indexer: Indexer) -> Access:
        return Access(self, indexer)


@dataclasses.dataclass(eq=False)
class Access:
    """The item of `array` that each row reads or writes."""

    array: LoopArray
    indexer: Indexer

    @property
    def item_type(self) -> jax.ShapeDtypeStruct:
        data = self.array.data
        return jax.ShapeDtypeStruct(data.shape if self.indexer is Indexing.WHOLE else (1, *data.shape[1:]), data.dtype)


@dataclasses.dataclass(frozen=True)
class SlotSchedule:
    """Batch slot n runs the rows `row_order[n * step_count : (n + 1) * step_count]`, backwards if `is_reversed`."""

    slot_count: int
    is_reversed: bool
    step_count: jax.Array
    #: The number of valid entries in `row_order`.
    row_count: jax.Array
    row_order: jax.Array
    #: Each holds an index for each row. An `Indexer` that is an int refers to one of them.
    index_tables: Sequence[jax.Array]


def run_loop(
    target: CpuTarget, schedule: SlotSchedule, body: Callable[..., PyTree], reads: PyTree, writes: PyTree
) -> PyTree:
    """Run `writes = body(*reads)` for each row, and return the written arrays in the structure of `writes`.

    `reads` and `writes` are pytrees of `Access`. Rows of one time step must not write the same item, unless it is
    `Indexing.WHOLE`. Raises `UnsupportedError` if `body` cannot be translated.
    """
    closed_jaxpr = jax.make_jaxpr(body)(*jax.tree.map(lambda access: access.item_type, reads))
    constants = [LoopArray(constant).index_by(Indexing.WHOLE) for constant in closed_jaxpr.consts]
    inputs, outputs = [*constants, *jax.tree.leaves(reads)], jax.tree.leaves(writes)
    check_supported_arrays(*(access.array.data for access in (*inputs, *outputs)))

    # Buffer n of the program is the item of access n.
    program = RowProgram()
    input_tensors, output_tensors = ([program.add_buffer(x.item_type.shape) for x in xs] for xs in (inputs, outputs))
    invariant_buffers = {buffer for buffer, access in enumerate(inputs) if access.indexer is Indexing.WHOLE}
    translator = Translator(program, ELEMENTWISE_RULES, invariant_buffers, target.block_width)
    values = translator.translate_jaxpr(closed_jaxpr.jaxpr, input_tensors)
    for access, destination, value in zip(outputs, output_tensors, values, strict=True):
        program.assign(destination, value, None if access.array.is_uninitialized else "add")

    results = _call_kernel(target, schedule, program, inputs, outputs)
    return jax.tree.map(lambda access: results[access.array], writes)


def _call_kernel(
    target: CpuTarget, schedule: SlotSchedule, program: RowProgram, inputs: Sequence[Access], outputs: Sequence[Access]
) -> dict[LoopArray, jax.Array]:
    accesses, max_task_count = [*inputs, *outputs], min(target.core_count, schedule.slot_count)
    stages = schedule_stages(program, range(len(inputs), len(accesses)))
    written_arrays = list(dict.fromkeys(access.array for access in outputs))
    # Each task has a private copy of a sum over all rows, so that the result does not depend on thread timing.
    reduced_arrays = {access.array for access in outputs if access.indexer is Indexing.WHOLE}

    tables = jnp.stack([schedule.step_count, schedule.row_count]), schedule.row_order, *schedule.index_tables
    operands = [table.astype(np.int32) for table in tables]
    operand_indices: dict[LoopArray, int] = {}
    for array in dict.fromkeys(access.array for access in accesses if not access.array.is_uninitialized):
        operand_indices[array] = len(operands)
        is_reduced = array in reduced_arrays
        operands.append(
            jnp.zeros((max_task_count, *array.data.shape), np.float32) if is_reduced else jnp.float32(array.data)
        )
    first_panel_operand = len(operands)
    for matmul in (matmul for stage in stages for matmul in stage.matmuls):
        operands.append(_pack_rhs(target, matmul, operands[operand_indices[inputs[matmul.rhs_buffer].array]]))

    # An array that is written is also read from its result.
    array_indices = operand_indices | {array: len(operands) + index for index, array in enumerate(written_arrays)}
    locations = [
        BufferLocation(array_indices[x.array], Indexing.TASK if x.array in reduced_arrays else x.indexer, size)
        for x, size in zip(accesses, program.buffer_sizes, strict=False)
    ]
    temporaries, temporaries_size = _allocate_temporaries(
        program, stages, len(accesses), len(operands) + len(written_arrays), schedule.slot_count, max_task_count
    )

    def describe_result(array: LoopArray) -> LoopResult:
        operand = operand_indices.get(array)
        return LoopResult(array.data.shape if operand is None else operands[operand].shape, operand)

    kernel = LoopKernel(
        target,
        slot_count=schedule.slot_count,
        is_reversed=schedule.is_reversed,
        nodes=tuple(program.nodes),
        stages=stages,
        locations=(*locations, *temporaries),
        panel_operands=tuple(range(first_panel_operand, len(operands))),
        operand_count=len(operands),
        results=tuple(map(describe_result, written_arrays)),
        temporaries_size=temporaries_size,
    )
    results = dict(zip(written_arrays, kernel(*operands)[:-1], strict=True))
    for array in written_arrays:
        if array in reduced_arrays:
            results[array] = jnp.asarray(array.data) + results[array].sum(0)
    return results


def _pack_rhs(target: CpuTarget, matmul: MatmulStatement, rhs: jax.Array) -> jax.Array:
    shape = matmul.depth, matmul.column_count
    return pack_panels(
        target, rhs.reshape(shape[::-1] if matmul.is_rhs_transposed else shape), matmul.is_rhs_transposed
    )


def _allocate_temporaries(
    program: RowProgram, stages: Sequence[Stage], first_buffer: int, array: int, slot_count: int, task_count: int
) -> tuple[list[BufferLocation], int]:
    """Locate the buffers from `first_buffer` on within the kernel's array number `array`, and return its size too.

    A buffer that is local to a stage needs a copy for each task. Any other needs one for each batch slot.
    """
    stage_buffers = [stage.collect_buffers(program.nodes) for stage in stages]
    locations, offset = [], 0
    for buffer in range(first_buffer, len(program.buffer_sizes)):
        stage_count = sum(buffer in buffers for buffers in stage_buffers)
        size = program.buffer_sizes[buffer] if stage_count else 0
        if stage_count == 1:
            indexer, item_size, item_count = Indexing.TASK, round_up(size, CACHE_LINE), task_count
        else:
            indexer, item_size, item_count = Indexing.SLOT, size, slot_count
        locations.append(BufferLocation(array, indexer, item_size, offset))
        offset += round_up(item_size * item_count, CACHE_LINE)
    return locations, max(offset, 1)
