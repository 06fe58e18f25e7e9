"""Gathers rows of a table that exceeds the cache. XLA would wait for each row in turn, on one core."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

_PREFETCH_DISTANCE, _PREFETCHED_LINES_PER_ROW = 8, 8
# The latency of loading one row, in multiply-adds.
_ROW_COST = 4000
_TASKS_PER_CORE = 4


@dataclasses.dataclass(frozen=True)
class GatherRows(ParallelKernel):
    """(table, indices) -> the rows at those indices."""

    table_shape: Shape
    index_count: int

    @property
    def task_count(self) -> int:
        return _TASKS_PER_CORE * self.target.core_count

    @property
    def cost(self) -> int:
        return self.index_count * _ROW_COST

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.index_count, *self.table_shape[1:])]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (table, indices, result), row_size = buffers, math.prod(self.table_shape[1:])

        def get_table_row(result_row: Value) -> Pointer:
            index = indices.load_int32(builder.clip(result_row, 0, self.index_count - 1))
            return table + builder.clip(index, 0, self.table_shape[0] - 1) * row_size

        first_row, row_count = split_range(self.index_count, self.task_count, task)
        with builder.for_range(row_count) as offset:
            row = first_row + offset
            upcoming_row = get_table_row(row + _PREFETCH_DISTANCE)
            for line_start in range(0, row_size, CACHE_LINE)[:_PREFETCHED_LINES_PER_ROW]:
                (upcoming_row + line_start).prefetch()
            get_table_row(row).copy_to(result + row * row_size, row_size)


def gather_rows(target: CpuTarget, table: jax.Array, indices: jax.Array) -> jax.Array:
    """`table[indices]` for a float32 table, without a gradient. An index past the end selects the last row."""
    return GatherRows(target, table.shape, len(indices))(table, indices.astype(np.int32))[0]
