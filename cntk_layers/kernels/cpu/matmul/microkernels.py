"""The subroutines of a matmul. They take their sizes at run time, so each is compiled once.

The right operand is packed as [panel, depth, block width], so that a register tile reads a panel sequentially.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, ceil_divide
from cntk_layers.kernels.cpu.codegen.subroutines import subroutine
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value

_UNROLL_FACTOR = 4
# Each row of a register tile needs a general-purpose register for its address.
_MAX_TILE_HEIGHT = 8


class Matrix(NamedTuple):
    """A row-major matrix in memory. `stride` is the number of floats from one row to the next."""

    start: Pointer
    stride: Index

    def get_row(self, row: Index) -> Pointer:
        return self.start + row * self.stride

    def get_submatrix(self, row: Index, column: Index) -> Matrix:
        return Matrix(self.start + (row * self.stride + column), self.stride)


class Prefetch(NamedTuple):
    """`line_count` lines to prefetch during a matmul. A line has `block_width` floats, and a group as many lines."""

    start: Pointer
    line_count: Index = 0
    #: The number of floats from one line to the next within a group.
    line_stride: Index = 0
    group_stride: Index = 0


def get_prefetch_length(target: CpuTarget, row_count: int) -> int:
    """The `prefetch_length` with which `multiply_panel` can prefetch as much memory as its panel has."""
    tile_count = ceil_divide(row_count, min(target.max_tile_height, _MAX_TILE_HEIGHT))
    return ceil_divide(_UNROLL_FACTOR, tile_count)


@subroutine
def multiply_panel(
    builder: FunctionBuilder,
    target: CpuTarget,
    result: Matrix,
    lhs: Matrix,
    panel: Pointer,
    row_count: Index,
    depth: Index,
    should_accumulate: Index,
    prefetch: Prefetch,
    *,
    prefetch_length: int = 1,
) -> None:
    """Store `lhs @ panel` in one block of columns of `result`, or add it there if `should_accumulate` is 1.

    Each line of `prefetch` starts `prefetch_length` consecutive lines, which are all prefetched.
    """
    block_width, max_height = target.block_width, min(target.max_tile_height, _MAX_TILE_HEIGHT)
    columns = range(0, block_width, builder.vector_width)

    def multiply_tile(tile: Value, first_row: Value, height: int) -> None:
        lhs_rows = [lhs.get_row(first_row + row) for row in range(height)]
        addresses = [result.get_submatrix(first_row + row, column).start for row in range(height) for column in columns]
        accumulators = [builder.zero] * len(addresses)

        def add_outer_products(start: Value, count: int) -> None:
            rhs_start, lhs_starts = panel + start * block_width, [row + start for row in lhs_rows]
            for step in range(count):
                vectors = [rhs_start[step * block_width + column] for column in columns]
                scalars = (row.load_broadcast(step) for row in lhs_starts)
                for index, (scalar, vector) in enumerate((x, vector) for x in scalars for vector in vectors):
                    accumulators[index] = builder.pin_in_register(scalar.multiply_add(vector, accumulators[index]))

        # A loop of zero or one iterations serves as a conditional that yields values.
        with builder.for_range(should_accumulate, accumulators):
            accumulators[:] = [address[0] for address in addresses]
        with builder.for_range(depth // _UNROLL_FACTOR, accumulators) as iteration:
            line, last_line = tile * (depth // _UNROLL_FACTOR) + iteration, builder.make_index(prefetch.line_count)
            group, line = divmod(builder.select(line < last_line, line, last_line), block_width)
            prefetched = prefetch.start + (group * prefetch.group_stride + line * prefetch.line_stride)
            for offset in range(0, prefetch_length * block_width, CACHE_LINE):
                (prefetched + offset).prefetch()
            add_outer_products(iteration * _UNROLL_FACTOR, _UNROLL_FACTOR)
        with builder.for_range(depth % _UNROLL_FACTOR, accumulators) as iteration:
            add_outer_products(depth - 1 - iteration, 1)
        for address, accumulator in zip(addresses, accumulators, strict=True):
            address[0] = accumulator

    # Tiles get nearly equal heights, because a short tile cannot hide the latency of a multiply-add.
    row_count = builder.make_index(row_count)
    tile_count = (row_count + (max_height - 1)) // max_height
    min_height, taller_tile_count = divmod(row_count, builder.clip(tile_count, 1, row_count + 1))
    with builder.for_range(tile_count) as tile:
        first_row = tile * min_height + builder.clip(tile, 0, taller_tile_count)
        height = builder.select(tile < taller_tile_count, min_height + 1, min_height)
        for static_height in range(1, max_height + 1):
            with builder.if_then(height.equals(static_height)):
                multiply_tile(tile, first_row, static_height)


@subroutine
def transpose_matrix(
    builder: FunctionBuilder, target: CpuTarget, result: Matrix, source: Matrix, row_count: Index, column_count: Index
) -> None:
    """Transpose [row_count, column_count]. `result` needs both sizes rounded up to the vector width."""
    width = builder.vector_width
    with builder.for_chunks(row_count, width) as first_row:
        rows = [source.get_row(builder.clip(first_row + row, 0, row_count - 1)) for row in range(width)]
        with builder.for_chunks(column_count, width) as first_column:
            vectors = [(row + first_column).load_prefix(column_count - first_column) for row in rows]
            for column, vector in enumerate(builder.transpose_vectors(vectors)):
                result.start[(first_column + column) * result.stride + first_row] = vector


@subroutine
def _copy_to_panel(
    builder: FunctionBuilder, target: CpuTarget, panel: Pointer, source: Matrix, depth: Index, column_count: Value
) -> None:
    with builder.for_range(depth) as row:
        source_row = source.get_row(row)
        for column in range(0, target.block_width, builder.vector_width):
            panel[row * target.block_width + column] = (source_row + column).load_prefix(column_count - column)


class MatmulRhs(NamedTuple):
    """The right operand [depth, column] of a matmul. If `is_transposed`, `stored` is [column, depth]."""

    stored: Matrix
    is_transposed: bool = False

    def get_submatrix(self, row: Index, column: Index) -> MatmulRhs:
        stored_indices = (column, row) if self.is_transposed else (row, column)
        return self._replace(stored=self.stored.get_submatrix(*stored_indices))


def pack_panel(
    builder: FunctionBuilder, target: CpuTarget, panel: Pointer, rhs: MatmulRhs, depth: Index, column_count: Value
) -> None:
    """Pack the first block of the `column_count` columns of `rhs`."""
    panel_column_count = builder.clip(column_count, 0, target.block_width)
    if rhs.is_transposed:
        transpose_matrix(builder, target, Matrix(panel, target.block_width), rhs.stored, panel_column_count, depth)
    else:
        _copy_to_panel(builder, target, panel, rhs.stored, depth, panel_column_count)


class Panels(NamedTuple):
    """Memory for a whole packed right operand. `max_depth` is a multiple of the vector width."""

    target: CpuTarget
    start: Pointer
    max_depth: int

    def skip_columns(self, column_count: Value) -> Panels:
        return self._replace(start=self.start + column_count * self.max_depth)

    def skip_rows(self, row_count: Value) -> Panels:
        return self._replace(start=self.start + row_count * self.target.block_width)

    def pack(self, builder: FunctionBuilder, rhs: MatmulRhs, depth: Index, column_count: Index) -> None:
        with builder.for_chunks(column_count, self.target.block_width) as column:
            panel = self.skip_columns(column).start
            pack_panel(builder, self.target, panel, rhs.get_submatrix(0, column), depth, column_count - column)

    def multiply(
        self,
        builder: FunctionBuilder,
        result: Matrix,
        lhs: Matrix,
        row_count: Index,
        depth: Index,
        column_count: Index,
        *,
        should_accumulate: bool = False,
    ) -> None:
        """Multiply `lhs` by the packed operand. `result` needs `column_count` rounded up to the block width."""
        with builder.for_chunks(column_count, self.target.block_width) as column:
            block, panel = result.get_submatrix(0, column), self.skip_columns(column).start
            multiply_panel(
                builder, self.target, block, lhs, panel, row_count, depth, int(should_accumulate), Prefetch(panel)
            )
