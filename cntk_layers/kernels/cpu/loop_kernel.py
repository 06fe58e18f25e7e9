"""A whole recurrence as one kernel.

Each time step runs its stages in order. Threads split a stage of fusions by rows, and a stage of matmuls by columns.
Inactive batch slots and padding rows cost nothing.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.fusion import emit_fusion
from cntk_layers.kernels.cpu.codegen.kernel import Kernel, Shape
from cntk_layers.kernels.cpu.codegen.queues import find_phase_start, get_phase_offsets, select_task
from cntk_layers.kernels.cpu.codegen.sizes import split_range
from cntk_layers.kernels.cpu.codegen.stages import Stage
from cntk_layers.kernels.cpu.matmul.panels import PanelMatmul
from cntk_layers.kernels.rows.statements import MatmulStatement, Node

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The synchronization cost that each task adds to its stage, in multiply-adds.
_TASK_COST = 50_000
_MATMUL_TASKS_PER_CORE = 2
# The indices of the kernel's leading operands.
_COUNTS, _ROW_ORDER, _FIRST_INDEX_TABLE = range(3)


class Indexing(enum.Enum):
    """How a row selects its item along the first axis of an array."""

    #: The item with the row's own index.
    ROW = enum.auto()
    #: The whole array, for every row.
    WHOLE = enum.auto()
    #: The item of the row's batch slot.
    SLOT = enum.auto()
    #: The item of the task that runs the row.
    TASK = enum.auto()


#: An int is the number of an index table, which holds the index of an item for each row.
type Indexer = Indexing | int


class BufferLocation(NamedTuple):
    """Where a buffer of the row program is stored. Sizes and offsets count floats."""

    #: An index into the kernel's operands and results.
    array: int
    indexer: Indexer
    item_size: int
    offset: int = 0


class LoopResult(NamedTuple):
    shape: Shape
    #: The operand that holds the initial value. Without one, the padding rows are set to zero.
    aliased_operand: int | None


@dataclasses.dataclass(frozen=True)
class _StageTask:
    """Task `index` of the `count` tasks that run `stage` in time step `step`."""

    stage: Stage
    index: Value
    count: int
    step: Value
    active_slot_count: Value


@dataclasses.dataclass(frozen=True)
class LoopKernel(Kernel):
    """([step_count, row_count], row_order, *index_tables, *arrays, *panels) -> (*results, temporaries).

    Entry 0 of each queue zeroes padding rows. Then each time step has a fixed number of entries for each stage.
    """

    slot_count: int
    is_reversed: bool
    nodes: tuple[Node, ...]
    stages: tuple[Stage, ...]
    locations: tuple[BufferLocation, ...]
    #: The index of the operand that holds the packed matrix of each matmul, in the order of the stages.
    panel_operands: tuple[int, ...]
    operand_count: int
    results: tuple[LoopResult, ...]
    temporaries_size: int

    def _get_panel_matmul(self, statement: MatmulStatement) -> PanelMatmul:
        return PanelMatmul(self.target, statement.depth, statement.column_count, self.slot_count * statement.row_count)

    def _choose_task_count(self, stage: Stage) -> int:
        core_count = self.target.core_count
        if stage.matmuls:
            matmuls = list(map(self._get_panel_matmul, stage.matmuls))
            cost = sum(matmul.cost for matmul in matmuls)
            max_task_count = min(sum(matmul.panel_count for matmul in matmuls), _MATMUL_TASKS_PER_CORE * core_count)
        else:
            cost = self.slot_count * stage.estimate_row_cost(self.nodes)
            max_task_count = min(self.slot_count, core_count)
        task_count = max(1, min(max_task_count, math.isqrt(cost // _TASK_COST)))
        return task_count - task_count % core_count if task_count > core_count else task_count

    @functools.cached_property
    def _stage_task_counts(self) -> list[int]:
        return list(map(self._choose_task_count, self.stages))

    @functools.cached_property
    def _stage_offsets(self) -> list[int]:
        """The offset of each stage among a time step's queue entries, then the number of those entries."""
        return get_phase_offsets(self._stage_task_counts, self.worker_count)

    @property
    def worker_count(self) -> int:
        return min(self.target.core_count, max(self._stage_task_counts))

    @property
    def result_shapes(self) -> list[Shape]:
        return [*(result.shape for result in self.results), (self.temporaries_size,)]

    @property
    def input_output_aliases(self) -> dict[int, int]:
        return {operand: index for index, (_, operand) in enumerate(self.results) if operand is not None}

    def emit_queue_length(self, buffers: Sequence[Pointer]) -> Value:
        return buffers[_COUNTS].load_int32(0) * self._stage_offsets[-1] + 1

    def emit_phase_start(self, builder: FunctionBuilder, index: Value) -> Value:
        offset_in_step = (index - 1) % self._stage_offsets[-1]
        stage_start = index - offset_in_step + find_phase_start(builder, self._stage_offsets, offset_in_step)
        return builder.select(index > 0, stage_start, index)

    def emit_queue_entry(
        self, builder: FunctionBuilder, queue: Value, index: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        step_count, row_count = buffers[_COUNTS].load_int32(0), buffers[_COUNTS].load_int32(1)
        with builder.if_then(index.equals(0)):
            self._zero_padding_rows(queue, row_count, buffers)
        with builder.if_then(index > 0):
            iteration, offset_in_step = divmod(index - 1, self._stage_offsets[-1])
            step = step_count - 1 - iteration if self.is_reversed else iteration
            active_slot_count = (row_count - step + step_count - 1) // step_count
            panel_operands = iter(self.panel_operands)
            for stage, task_count, offset in zip(
                self.stages, self._stage_task_counts, self._stage_offsets, strict=False
            ):
                with select_task(builder, task_count, self.worker_count, queue, offset_in_step - offset) as task_index:
                    task = _StageTask(stage, task_index, task_count, step, active_slot_count)
                    if stage.matmuls:
                        self._emit_matmuls(
                            builder, task, buffers, [buffers[next(panel_operands)] for _ in stage.matmuls]
                        )
                    else:
                        self._emit_fusions(builder, task, buffers)

    def _zero_padding_rows(self, queue: Value, row_count: Value, arrays: Sequence[Pointer]) -> None:
        for array, result in zip(arrays[self.operand_count : -1], self.results, strict=True):
            if result.aliased_operand is None:
                capacity, row_size = result.shape[0], math.prod(result.shape[1:])
                start, count = split_range(capacity - row_count, self.worker_count, queue)
                (array + (row_count + start) * row_size).fill_zeros(count * row_size)

    def _emit_fusions(self, builder: FunctionBuilder, task: _StageTask, arrays: Sequence[Pointer]) -> None:
        step_count = arrays[_COUNTS].load_int32(0)
        first_slot, slot_count = split_range(task.active_slot_count, task.count, task.index)
        with builder.for_range(slot_count) as slot_offset:
            slot = first_slot + slot_offset
            row = arrays[_ROW_ORDER].load_int32(slot * step_count + task.step)
            items = {
                Indexing.ROW: row,
                Indexing.WHOLE: builder.make_index(0),
                Indexing.SLOT: slot,
                Indexing.TASK: task.index,
            }

            def get_address(location: BufferLocation) -> Pointer:
                if isinstance(location.indexer, Indexing):
                    item = items[location.indexer]
                else:
                    item = arrays[_FIRST_INDEX_TABLE + location.indexer].load_int32(row)
                return arrays[location.array] + (item * location.item_size + location.offset)

            used_buffers = sorted(task.stage.collect_buffers(self.nodes))
            addresses = {buffer: get_address(self.locations[buffer]) for buffer in used_buffers}
            for fusion in task.stage.fusions:
                emit_fusion(builder, self.nodes, fusion, addresses)

    def _emit_matmuls(
        self, builder: FunctionBuilder, task: _StageTask, arrays: Sequence[Pointer], panels: Sequence[Pointer]
    ) -> None:
        """The tasks split the concatenated panels of all matmuls of the stage."""
        matmuls, temporaries = list(map(self._get_panel_matmul, task.stage.matmuls)), arrays[-1]
        first_panel, panel_count = split_range(sum(matmul.panel_count for matmul in matmuls), task.count, task.index)
        panel_offset = 0
        for statement, matmul, rhs in zip(task.stage.matmuls, matmuls, panels, strict=True):
            start = builder.clip(first_panel - panel_offset, 0, matmul.panel_count)
            stop = builder.clip(first_panel + panel_count - panel_offset, 0, matmul.panel_count)
            lhs = temporaries + self.locations[statement.lhs_buffer].offset
            result = temporaries + self.locations[statement.result_buffer].offset
            row_count = task.active_slot_count * statement.row_count
            matmul.multiply_range(builder, (lhs, rhs, result), row_count, start, stop - start)
            panel_offset += matmul.panel_count
