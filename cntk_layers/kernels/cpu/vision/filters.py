"""Converts filters between CNTK's layout [filter, channel, y, x] and the packed [block, point, channel, filter].

A point is a window element, or one of the 16 values into which Winograd's transform maps a 3 by 3 window.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.vision import winograd

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value

# The cost of moving one weight, in multiply-adds.
_ELEMENT_COST = 32


@dataclasses.dataclass(frozen=True)
class _FilterLayoutKernel(ParallelKernel):
    """A task converts one block of filters, one vector of filters at a time."""

    filter_shape: Shape
    is_winograd: bool

    @property
    def task_count(self) -> int:
        return self.filter_shape[0] // self.target.block_width

    @property
    def cost(self) -> int:
        return math.prod(self.filter_shape) * _ELEMENT_COST

    @property
    def window_size(self) -> int:
        return math.prod(self.filter_shape[2:])

    @property
    def point_count(self) -> int:
        return winograd.POINT_COUNT if self.is_winograd else self.window_size

    @property
    def point_stride(self) -> int:
        return self.filter_shape[1] * self.target.block_width

    @property
    def packed_shape(self) -> Shape:
        return (self.task_count, self.point_count, self.filter_shape[1], self.target.block_width)

    @contextlib.contextmanager
    def iterate_vectors(self, builder: FunctionBuilder, block: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the vectors of a block. Yield the first filter, the channel, and the packed offset of point 0."""
        block_width = self.target.block_width
        with (
            builder.for_chunks(block_width, builder.vector_width) as column,
            builder.for_range(self.filter_shape[1]) as channel,
        ):
            packed_offset = block * (self.point_count * self.point_stride) + channel * block_width + column
            yield block * block_width + column, channel, packed_offset


@dataclasses.dataclass(frozen=True)
class PackFilters(_FilterLayoutKernel):
    """(filters, images) -> packed filters. If `is_adjoint`, the filters are [channel, filter, y, x] and get flipped.

    The images are not read. The dependency on them stops XLA from packing all layers' filters long before their use.
    """

    is_adjoint: bool

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.packed_shape]

    @property
    def scratch_size(self) -> int:
        return self.window_size * self.target.vector_width if self.is_winograd else 0

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (filters, _, packed), (filter_count, channel_count, *_) = buffers, self.filter_shape
        filter_stride, channel_stride = (1, filter_count) if self.is_adjoint else (channel_count, 1)
        window_size, vector_width = self.window_size, builder.vector_width
        with self.iterate_vectors(builder, task) as (first_filter, channel, packed_offset):
            window = filters + (first_filter * filter_stride + channel * channel_stride) * window_size
            points = packed + packed_offset
            # Passing Winograd's inputs through scratch memory keeps the strided loads in a loop, which compiles faster.
            elements, element_stride = (scratch, vector_width) if self.is_winograd else (points, self.point_stride)
            with builder.for_range(window_size) as element:
                source = window + (window_size - 1 - element if self.is_adjoint else element)
                elements[element * element_stride] = source.load_strided(filter_stride * window_size)
            if self.is_winograd:
                vectors = winograd.transform_filter([scratch[index * vector_width] for index in range(window_size)])
                for point, vector in enumerate(vectors):
                    points[point * self.point_stride] = vector


@dataclasses.dataclass(frozen=True)
class UnpackFilterGradient(_FilterLayoutKernel):
    """A partial sum of the packed filters' gradient for each shard -> the filters' gradient."""

    shard_count: int

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.filter_shape]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (partial_sums, gradient), filter_stride = buffers, math.prod(self.filter_shape[1:])
        with self.iterate_vectors(builder, task) as (first_filter, channel, packed_offset):

            def sum_shards(points: Sequence[Index]) -> list[Value]:
                totals = [builder.zero] * len(points)
                with builder.for_range(self.shard_count, totals) as shard:
                    source = partial_sums + (shard * math.prod(self.packed_shape) + packed_offset)
                    for index, point in enumerate(points):
                        totals[index] += source[point * self.point_stride]
                return totals

            window = gradient + (first_filter * filter_stride + channel * self.window_size)
            if self.is_winograd:
                vectors = winograd.transform_filter_gradient(sum_shards(range(self.point_count)))
                for index, vector in enumerate(vectors):
                    (window + index).store_strided(filter_stride, vector)
            else:
                with builder.for_range(self.window_size) as element:
                    (window + element).store_strided(filter_stride, *sum_shards([element]))
