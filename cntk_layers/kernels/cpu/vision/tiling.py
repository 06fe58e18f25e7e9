"""The inner loop of every convolution: a tile of a matmul whose accumulators stay in registers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, ceil_divide, find_largest_divisor
from cntk_layers.kernels.cpu.vision.geometry import Geometry

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value

_MAX_TILE_HEIGHT = 12
# The limit on the floats in all partial sums of a filter gradient, unless one copy alone exceeds it.
_MAX_PARTIAL_SUMS_SIZE = 2**21
# Filters with more floats than this do not stay in the L2 cache.
_MAX_CACHED_FILTERS_SIZE = 2**17


class ReductionAxis(NamedTuple):
    """An axis that a matmul sums over, with its stride in each operand."""

    size: int
    lhs_stride: int
    rhs_stride: int
    #: Each iteration over an innermost axis prefetches the right operand at these distances.
    prefetch_offsets: Sequence[Index] = ()


class PanelReuse(NamedTuple):
    """A matmul is one of `use_count` that read the same panel of filters. The next panel follows in memory."""

    use_index: Index = 0
    use_count: int = 1


class GradientSplit(NamedTuple):
    """A filter gradient has a task for each shard of the images and each slice of the filters."""

    shard_count: int
    slice_count: int


@dataclasses.dataclass(frozen=True)
class ConvolutionKernel(ParallelKernel):
    """A kernel built from register tiles. Each group of `geometry` must have whole blocks of filters."""

    geometry: Geometry
    #: The limit on the unroll factor of the innermost reduction axis.
    max_unroll_factor = 4

    @property
    def column_offsets(self) -> Sequence[int]:
        """The offset of each vector of a tile's row, both in the right operand and in the result."""
        return range(0, self.target.block_width, self.target.vector_width)

    @property
    def block_width(self) -> int:
        return len(self.column_offsets) * self.target.vector_width

    @property
    def block_count(self) -> int:
        return self.geometry.filter_count // self.block_width

    @property
    def tile_height(self) -> int:
        return min(self.target.max_tile_height, _MAX_TILE_HEIGHT)

    @property
    def cost(self) -> int:
        return math.prod(self.geometry.output_shape) * self.geometry.window_size * self.geometry.channels_per_group

    @property
    def has_large_filters(self) -> bool:
        return math.prod(self.geometry.filter_shape) > _MAX_CACHED_FILTERS_SIZE

    def count_filter_slices(self, part_count: int, tasks_per_core: int) -> int:
        """Large filters are split among tasks, if the images have too few parts to occupy the cores."""
        max_count = ceil_divide(tasks_per_core * self.target.core_count, part_count)
        return find_largest_divisor(self.block_count, max_count) if self.has_large_filters else 1

    def split_gradient(self, max_shard_count: int, gradient_size: int) -> GradientSplit:
        """Each shard has its own partial sum of `gradient_size` floats. Slices occupy any remaining cores."""
        core_count = self.target.core_count
        shard_count = max(1, min(core_count, max_shard_count, _MAX_PARTIAL_SUMS_SIZE // gradient_size))
        return GradientSplit(shard_count, find_largest_divisor(self.block_count, ceil_divide(core_count, shard_count)))

    def iterate_tiles(self, builder: FunctionBuilder, row_count: int) -> Iterator[tuple[Value, int]]:
        """Split `row_count` rows into tiles of at most two heights. Yield (first row, height) in a loop for each."""
        tile_count = ceil_divide(row_count, self.tile_height)
        min_height, taller_tile_count = divmod(row_count, tile_count)
        first_row = 0
        for count, height in (taller_tile_count, min_height + 1), (tile_count - taller_tile_count, min_height):
            if count:
                with builder.for_range(count) as tile:
                    yield tile * height + first_row, height
            first_row += count * height

    def multiply_block(
        self,
        builder: FunctionBuilder,
        row_count: int,
        lhs: Pointer,
        lhs_stride: int,
        rhs: Pointer,
        axes: Sequence[ReductionAxis],
        store: Callable[[Value, int, Value], None],
        reuse: PanelReuse | None = None,
    ) -> None:
        """Multiply `row_count` rows of `lhs` by a block of `rhs`. `store(row, column, vector)` takes each result."""
        for first_row, height in self.iterate_tiles(builder, row_count):
            row_offsets = [row * lhs_stride for row in range(height)]
            if reuse and self.has_large_filters:
                axes = self._add_prefetch(
                    axes, first_row + reuse.use_index * row_count, height, reuse.use_count * row_count
                )
            for row, column, vector in self.multiply_tile(
                builder, lhs + first_row * lhs_stride, row_offsets, rhs, axes
            ):
                store(first_row + row, column, vector)

    def _add_prefetch(
        self, axes: Sequence[ReductionAxis], first_row: Value, height: int, row_count: int
    ) -> list[ReductionAxis]:
        """Each tile prefetches its share of the cache lines of the next panel, so loading overlaps all arithmetic."""
        panel_size, innermost = axes[0].size * axes[0].rhs_stride, axes[-1]
        iteration_size = find_largest_divisor(innermost.size, self.max_unroll_factor) * innermost.rhs_stride
        line_count = ceil_divide(iteration_size, CACHE_LINE)
        start = first_row * line_count // row_count * CACHE_LINE + panel_size
        offsets = [start + line * CACHE_LINE for line in range(ceil_divide(height * line_count, row_count))]
        return [*axes[:-1], innermost._replace(prefetch_offsets=offsets)]

    def multiply_tile(
        self,
        builder: FunctionBuilder,
        lhs: Pointer,
        row_offsets: Sequence[int],
        rhs: Pointer,
        axes: Sequence[ReductionAxis],
    ) -> list[tuple[int, int, Value]]:
        """Compute one tile, as a list of (index into `row_offsets`, column offset, vector)."""
        positions = [(row, column) for row in range(len(row_offsets)) for column in self.column_offsets]
        accumulators = [builder.zero] * len(positions)
        self.accumulate_tile(builder, accumulators, lhs, row_offsets, rhs, axes)
        return [(row, column, vector) for (row, column), vector in zip(positions, accumulators, strict=True)]

    def accumulate_tile(
        self,
        builder: FunctionBuilder,
        accumulators: list[Value],
        lhs: Pointer,
        row_offsets: Sequence[int],
        rhs: Pointer,
        axes: Sequence[ReductionAxis],
    ) -> None:
        """Add the outer products at all indices of `axes` to `accumulators`, in place."""
        if not axes:
            rhs_vectors = [rhs[column] for column in self.column_offsets]
            lhs_vectors = (self.load_lhs(lhs, offset) for offset in row_offsets)
            for index, (x, y) in enumerate((x, y) for x in lhs_vectors for y in rhs_vectors):
                accumulators[index] = self.accumulate_term(x, y, accumulators[index])
            return
        axis, *inner_axes = axes
        unroll_factor = 1 if inner_axes else find_largest_divisor(axis.size, self.max_unroll_factor)
        with builder.for_range(axis.size // unroll_factor, accumulators) as iteration:
            lhs_start = lhs + iteration * (unroll_factor * axis.lhs_stride)
            rhs_start = rhs + iteration * (unroll_factor * axis.rhs_stride)
            for offset in axis.prefetch_offsets:
                (rhs_start + offset).prefetch()
            for step in range(unroll_factor):
                lhs, rhs = lhs_start + step * axis.lhs_stride, rhs_start + step * axis.rhs_stride
                self.accumulate_tile(builder, accumulators, lhs, row_offsets, rhs, inner_axes)

    def load_lhs(self, lhs: Pointer, offset: int) -> Value:
        return lhs.load_broadcast(offset)

    def accumulate_term(self, lhs: Value, rhs: Value, accumulator: Value) -> Value:
        return lhs.multiply_add(rhs, accumulator)
