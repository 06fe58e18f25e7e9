"""Matmuls whose right operand is packed once and used many times, as the weights of a recurrence are."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide, round_up, split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import MatmulRhs, Matrix, Panels

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The costs of loading and of packing one weight, in multiply-adds.
_LOAD_COST, _PACKING_COST = 2, 8
_TASKS_PER_CORE = 4


@dataclasses.dataclass(frozen=True)
class _PanelKernel(ParallelKernel):
    """A task handles a range of the panels of a matrix [depth, column_count]."""

    depth: int
    column_count: int
    optimize = False

    @property
    def panel_count(self) -> int:
        return ceil_divide(self.column_count, self.target.block_width)

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, self.target.vector_width)

    @property
    def task_count(self) -> int:
        return min(self.panel_count, _TASKS_PER_CORE * self.target.core_count)


@dataclasses.dataclass(frozen=True)
class PackPanels(_PanelKernel):
    """matrix -> [panel, padded depth, block width]."""

    is_transposed: bool

    @property
    def cost(self) -> int:
        return _PACKING_COST * self.depth * self.column_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.panel_count, self.padded_depth, self.target.block_width)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (matrix, packed), block_width = buffers, self.target.block_width
        first_panel, panel_count = split_range(self.panel_count, self.task_count, task)
        first_column = first_panel * block_width
        column_count = builder.clip(panel_count * block_width, 0, self.column_count - first_column)
        rhs = MatmulRhs(Matrix(matrix, self.depth if self.is_transposed else self.column_count), self.is_transposed)
        panels = Panels(self.target, packed, self.padded_depth).skip_columns(first_column)
        panels.pack(builder, rhs.get_submatrix(0, first_column), self.depth, column_count)


@dataclasses.dataclass(frozen=True)
class PanelMatmul(_PanelKernel):
    """(lhs, panels) -> [row_count, column_count rounded up to the block width]."""

    row_count: int

    @property
    def cost(self) -> int:
        return (self.row_count + _LOAD_COST) * self.depth * self.column_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.row_count, self.panel_count * self.target.block_width)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        first_panel, panel_count = split_range(self.panel_count, self.task_count, task)
        self.multiply_range(builder, buffers, builder.make_index(self.row_count), first_panel, panel_count)

    def multiply_range(
        self,
        builder: FunctionBuilder,
        buffers: Sequence[Pointer],
        row_count: Value,
        first_panel: Value,
        panel_count: Value,
    ) -> None:
        """Multiply the first `row_count` rows by a range of panels. `buffers` are lhs, the panels and the result."""
        (lhs, packed, result), block_width = buffers, self.target.block_width
        first_column = first_panel * block_width
        panels = Panels(self.target, packed, self.padded_depth).skip_columns(first_column)
        columns = Matrix(result + first_column, self.panel_count * block_width)
        panels.multiply(builder, columns, Matrix(lhs, self.depth), row_count, self.depth, panel_count * block_width)


def pack_panels(target: CpuTarget, matrix: jax.Array, transpose: bool = False) -> jax.Array:
    """Pack a float32 matrix, or its transpose, for `multiply_panels`."""
    depth, column_count = matrix.shape[::-1] if transpose else matrix.shape
    return PackPanels(target, depth, column_count, transpose)(matrix)[0]


def multiply_panels(target: CpuTarget, rows: jax.Array, panels: jax.Array, column_count: int) -> jax.Array:
    """`rows @ matrix`, where `panels` is the packed form of a matrix with `column_count` columns."""
    lhs = rows.reshape(-1, rows.shape[-1])
    (result,) = PanelMatmul(target, rows.shape[-1], column_count, len(lhs))(lhs, panels)
    return result[:, :column_count].reshape(*rows.shape[:-1], column_count)
