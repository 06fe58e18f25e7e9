"""Applies an update rule to each tile of a weight's gradient as it is computed, so the gradient is never stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.matmul.microkernels import Matrix
from cntk_layers.kernels.cpu.matmul.tiled import Matmul
from cntk_layers.kernels.cpu.updates import RowUpdate, update_tile

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

_MATMUL_OPERAND_COUNT = 3


@dataclasses.dataclass(frozen=True)
class FusedUpdate(ParallelKernel):
    """(*the operands of `matmul`, scalars, *tensors) -> the tensors, updated in place."""

    matmul: Matmul
    update: RowUpdate
    optimize = False

    @property
    def task_count(self) -> int:
        return self.matmul.task_count

    @property
    def cost(self) -> int:
        return self.matmul.cost

    @property
    def result_shapes(self) -> list[Shape]:
        return self.matmul.result_shapes * self.update.tensor_count

    @property
    def input_output_aliases(self) -> dict[int, int]:
        first_tensor = _MATMUL_OPERAND_COUNT + 1
        return {first_tensor + index: index for index in range(self.update.tensor_count)}

    @property
    def scratch_size(self) -> int:
        return self.matmul.scratch_size + self.update.temporary_count

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        matmul, update = self.matmul, self.update
        tile = matmul.locate_tile(builder, task, buffers[0].load_int32(0))
        tensor_tiles = [matmul.get_tile_of_result(tensor, tile) for tensor in buffers[-update.tensor_count :]]
        matmul.multiply_tile(builder, tile, scratch, buffers, tensor_tiles[0], direct_width=0)

        scalars = buffers[_MATMUL_OPERAND_COUNT]
        tiles, temporaries = [Matrix(scratch, matmul.scratch_row_stride), *tensor_tiles], scratch + matmul.scratch_size
        first_width = min(matmul.tile_shape.width, matmul.column_count)
        last_width = (matmul.column_count - 1) % matmul.tile_shape.width + 1
        for width in sorted({first_width, last_width}):
            with builder.if_then(tile.width.equals(width)):
                update_tile(builder, self.target, scalars, tiles, temporaries, tile.height, update=update, width=width)
