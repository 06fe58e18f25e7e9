"""The kernels of a cache-tiled matmul whose number of valid rows is known only at run time."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, ceil_divide, round_up, split_range
from cntk_layers.kernels.cpu.matmul.microkernels import (
    MatmulRhs,
    Matrix,
    Prefetch,
    multiply_panel,
    pack_panel,
    transpose_matrix,
)

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value

# With AVX2 a panel should stay in the L1 cache. Cores with AVX-512 read it fast enough from the L2 cache.
_MAX_TILE_DEPTH, _MAX_AVX512_TILE_DEPTH = 320, 512
_MAX_TILE_WIDTH = 2048
_MAX_TILE_SIZE = 160_000
# A band of rows of the left operand should stay in the L2 cache.
_BAND_HEIGHT = 72
# Tiles are split further, within these limits, to balance the load of the cores.
_TASKS_PER_CORE = 3
_MIN_TASK_COST = 500_000
_MIN_TILE_HEIGHT = 32
# The cost of packing or transposing one element, in multiply-adds.
_PACKING_COST = 8
_COLUMNS_PER_TRANSPOSE_TASK = 32


class Padding(enum.Enum):
    """Which axis of a matmul has padding from index `valid_count` on, and what the result holds there."""

    DEPTH = enum.auto()
    ZERO_ROWS = enum.auto()
    COPIES_OF_FIRST_ROW = enum.auto()


class TileShape(NamedTuple):
    """A task computes at most [height, width] of the result, and packs `depth` rows of the right operand at a time."""

    height: int
    depth: int
    width: int


class Tile(NamedTuple):
    """The rectangle of the result that one task computes."""

    first_row: Value
    height: Value
    first_column: Value
    width: Value


def _get_balanced_size(total: int, max_size: int, multiple: int = 1) -> int:
    """The size of the fewest nearly equal parts of `total` that are at most `max_size`, rounded up to `multiple`."""
    return round_up(ceil_divide(total, ceil_divide(total, max_size)), multiple)


@dataclasses.dataclass(frozen=True)
class Matmul(ParallelKernel):
    """(valid_count, lhs, rhs) -> [row_count, column_count]."""

    row_count: int
    depth: int
    column_count: int
    lhs_stride: int
    is_rhs_transposed: bool
    padding: Padding
    optimize = False

    @functools.cached_property
    def tile_shape(self) -> TileShape:
        block_width = self.target.block_width
        max_depth = _MAX_AVX512_TILE_DEPTH if self.target.vector_width == 16 else _MAX_TILE_DEPTH
        depth = _get_balanced_size(self.depth, max_depth, self.target.vector_width)
        width = _get_balanced_size(self.column_count, min(_MAX_TILE_SIZE // depth, _MAX_TILE_WIDTH), block_width)
        height = _get_balanced_size(self.row_count, _MAX_TILE_SIZE // width)
        min_task_count = min(_TASKS_PER_CORE * self.target.core_count, self.cost // _MIN_TASK_COST)
        while self._count_tiles(height, width) < min_task_count and (width > block_width or height > _MIN_TILE_HEIGHT):
            if width > block_width and (height <= _BAND_HEIGHT or 2 * width >= height):
                width = _get_balanced_size(self.column_count, width - block_width, block_width)
            else:
                height = _get_balanced_size(self.row_count, height - 1)
        return TileShape(height, depth, width)

    def _count_tiles(self, height: int, width: int) -> int:
        return ceil_divide(self.row_count, height) * ceil_divide(self.column_count, width)

    @property
    def task_count(self) -> int:
        return self._count_tiles(self.tile_shape.height, self.tile_shape.width)

    @property
    def cost(self) -> int:
        return (self.row_count + _PACKING_COST) * self.depth * round_up(self.column_count, self.target.block_width)

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.row_count, self.column_count)]

    @property
    def scratch_row_stride(self) -> int:
        """The row stride of the tile at the start of the scratch memory. The packed panels follow that tile."""
        return self.tile_shape.width + CACHE_LINE

    @property
    def scratch_size(self) -> int:
        return self.tile_shape.height * self.scratch_row_stride + self.tile_shape.depth * self.tile_shape.width

    def locate_tile(self, builder: FunctionBuilder, task: Value, valid_count: Value) -> Tile:
        tile_row_count, width = ceil_divide(self.row_count, self.tile_shape.height), self.tile_shape.width
        # Consecutive tasks run on one core. They share samples if there are many, and otherwise weights.
        if self.padding is not Padding.DEPTH and self.row_count > self.column_count:
            tile_row, tile_column = divmod(task, self.task_count // tile_row_count)
        else:
            tile_column, tile_row = divmod(task, tile_row_count)
        row_count = self.row_count if self.padding is Padding.DEPTH else valid_count
        first_row, height = split_range(row_count, tile_row_count, tile_row)
        first_column = tile_column * width
        return Tile(first_row, height, first_column, builder.clip(self.column_count - first_column, 0, width))

    def get_tile_of_result(self, result: Pointer, tile: Tile) -> Matrix:
        return Matrix(result, self.column_count).get_submatrix(tile.first_row, tile.first_column)

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        valid_count, block_width = buffers[0].load_int32(0), self.target.block_width
        tile = self.locate_tile(builder, task, valid_count)
        result, direct_width = self.get_tile_of_result(buffers[3], tile), tile.width - tile.width % block_width
        self.multiply_tile(builder, tile, scratch, buffers, result, direct_width)
        if remainder := self.column_count % block_width:
            with builder.if_then(direct_width < tile.width), builder.for_range(tile.height) as row:
                source = Matrix(scratch, self.scratch_row_stride).get_submatrix(row, direct_width)
                source.start.copy_to(result.get_submatrix(row, direct_width).start, remainder)
        if self.padding is not Padding.DEPTH:
            has_first_row = tile.first_row.equals(0) & (tile.height > 0)
            with builder.if_then(has_first_row), builder.for_range(self.row_count - valid_count) as index:
                padding_row = result.get_row(valid_count + index)
                if self.padding is Padding.COPIES_OF_FIRST_ROW:
                    result.start.copy_to(padding_row, tile.width)
                else:
                    padding_row.fill_zeros(tile.width)

    def multiply_tile(
        self,
        builder: FunctionBuilder,
        tile: Tile,
        scratch: Pointer,
        buffers: Sequence[Pointer],
        result: Matrix,
        direct_width: Index,
    ) -> None:
        """Store the first `direct_width` columns of `tile` in `result`, and the others in the scratch memory."""
        target, shape = self.target, self.tile_shape
        depth = buffers[0].load_int32(0) if self.padding is Padding.DEPTH else self.depth
        lhs, scratch_tile = Matrix(buffers[1], self.lhs_stride), Matrix(scratch, self.scratch_row_stride)
        rhs_stride = self.depth if self.is_rhs_transposed else self.column_count
        rhs = MatmulRhs(Matrix(buffers[2], rhs_stride), self.is_rhs_transposed)
        # A tile of one band uses each panel once, so its panels can share memory.
        panel_depth = shape.depth if shape.height > _BAND_HEIGHT else 0
        with (
            builder.for_chunks(depth, shape.depth) as depth_start,
            builder.for_chunks(tile.height, _BAND_HEIGHT) as row,
            builder.for_chunks(tile.width, target.block_width) as column,
        ):
            chunk_depth = builder.clip(depth - depth_start, 0, shape.depth)
            band_height = builder.clip(tile.height - row, 0, _BAND_HEIGHT)
            panel = scratch_tile.get_row(shape.height) + column * panel_depth
            rhs_chunk = rhs.get_submatrix(depth_start, tile.first_column)
            with builder.if_then(row.equals(0)):
                pack_panel(builder, target, panel, rhs_chunk.get_submatrix(0, column), chunk_depth, tile.width - column)

            result_block, is_direct = result.get_submatrix(row, column), column < direct_width
            destination = Matrix(
                builder.select(is_direct, result_block.start, scratch_tile.get_submatrix(row, column).start),
                builder.select(is_direct, builder.make_index(result.stride), builder.make_index(scratch_tile.stride)),
            )
            next_column = column + target.block_width
            next_rhs = builder.select(
                next_column < tile.width,
                rhs_chunk.get_submatrix(0, next_column).stored.start,
                rhs_chunk.get_submatrix(shape.depth, 0).stored.start,
            )
            prefetch = self._choose_prefetch(result_block.start, band_height, next_rhs, chunk_depth)
            band, should_accumulate = (
                lhs.get_submatrix(tile.first_row + row, depth_start),
                builder.clip(depth_start, 0, 1),
            )
            multiply_panel(
                builder, target, destination, band, panel, band_height, chunk_depth, should_accumulate, prefetch
            )

    def _choose_prefetch(self, result_block: Pointer, height: Value, next_rhs: Pointer, depth: Value) -> Prefetch:
        """Prefetch the next block of the result or of the right operand, whichever is larger."""
        block_width, stride = self.target.block_width, self.column_count
        if self.tile_shape.height > self.depth:
            return Prefetch(result_block + block_width, height, stride, block_width * stride)
        if self.is_rhs_transposed:
            return Prefetch(next_rhs, depth, self.depth, block_width)
        return Prefetch(next_rhs + (CACHE_LINE - 1), depth, stride, block_width * stride)


@dataclasses.dataclass(frozen=True)
class Transpose(ParallelKernel):
    """(valid_count, [row_count, column_count]) -> the transpose of the valid rows, with both axes padded."""

    row_count: int
    column_count: int
    optimize = False

    @property
    def task_count(self) -> int:
        return ceil_divide(self.column_count, _COLUMNS_PER_TRANSPOSE_TASK)

    @property
    def cost(self) -> int:
        return _PACKING_COST * self.row_count * self.column_count

    @property
    def _result_stride(self) -> int:
        # An odd number of cache lines maps consecutive rows to different cache sets.
        return round_up(self.row_count, CACHE_LINE) | CACHE_LINE

    @property
    def result_shapes(self) -> list[Shape]:
        return [(round_up(self.column_count, self.target.vector_width), self._result_stride)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (valid_count, source, result), first_column = buffers, task * _COLUMNS_PER_TRANSPOSE_TASK
        transpose_matrix(
            builder,
            self.target,
            Matrix(result, self._result_stride).get_submatrix(first_column, 0),
            Matrix(source, self.column_count).get_submatrix(0, first_column),
            valid_count.load_int32(0),
            builder.clip(self.column_count - first_column, 0, _COLUMNS_PER_TRANSPOSE_TASK),
        )
