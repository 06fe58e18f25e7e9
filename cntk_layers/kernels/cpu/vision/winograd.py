"""3 by 3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for each 2 by 2 outputs, instead of 36.

A tile's outputs are A'[(G w G') * (B' x B)]A. Larger tiles would save more, but lose a digit of precision.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.kernel import Shape
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, ceil_divide, split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.geometry import Geometry, Pair
from cntk_layers.kernels.cpu.vision.tiling import ConvolutionKernel, GradientSplit, PanelReuse, ReductionAxis

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

#: The number of values in a transformed tile.
POINT_COUNT = 16
_INPUT_TILE_SIZE, _OUTPUT_TILE_SIZE = 4, 2
# With fewer channels or tiles, the transforms of the images or of the filters cost more than they save.
_MIN_CHANNEL_COUNT, _MIN_TILE_COUNT = 16, 128
# Prepacked filters are not transformed, but they are 16/9 as large, and fewer tiles would wait for them to load.
_MIN_PREPACKED_TILE_COUNT = 16
# With up to this many batches for each core, a remainder would leave cores idle for much of the time.
_MAX_BALANCED_BATCH_COUNT = 8


def _transform_filter_1d(a: Value, b: Value, c: Value) -> Sequence[Value]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


def _transform_filter_gradient_1d(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d


# This transform and the next flip the sign of the textbook's last point, which saves a negation.
def _transform_input_1d(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a - c, b + c, c - b, d - b


def _transform_output_1d(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + b + c, b - c + d


def _transform_cotangent_1d(a: Value, b: Value) -> Sequence[Value]:
    return a, a + b, a - b, b


def _transform_2d(transform_1d: Callable[..., Sequence[Value]], elements: Sequence[Value]) -> list[Value]:
    """Apply `transform_1d` along both axes of a square whose `elements` are in row-major order."""
    rows = [transform_1d(*row) for row in itertools.batched(elements, math.isqrt(len(elements)))]
    columns = [transform_1d(*column) for column in zip(*rows, strict=True)]
    return [element for row in zip(*columns, strict=True) for element in row]


transform_filter = functools.partial(_transform_2d, _transform_filter_1d)
transform_filter_gradient = functools.partial(_transform_2d, _transform_filter_gradient_1d)


def _get_tile_grid(geometry: Geometry) -> Pair:
    height, width = geometry.output_size
    return ceil_divide(height, _OUTPUT_TILE_SIZE), ceil_divide(width, _OUTPUT_TILE_SIZE)


def _count_tiles(geometry: Geometry) -> int:
    return geometry.image_count * math.prod(_get_tile_grid(geometry))


def is_profitable(target: CpuTarget, geometry: Geometry, is_prepacked: bool = False) -> bool:
    """Whether the Winograd kernels support `geometry`, and are faster than the direct ones."""
    return (
        (geometry.window, geometry.strides, geometry.dilation, geometry.group_count) == ((3, 3), (1, 1), (1, 1), 1)
        and geometry.channel_count % target.vector_width == 0
        and geometry.channel_count >= _MIN_CHANNEL_COUNT
        and min(geometry.output_size) > _OUTPUT_TILE_SIZE
        and _count_tiles(geometry) >= (_MIN_PREPACKED_TILE_COUNT if is_prepacked else _MIN_TILE_COUNT)
    )


class _Scratch(NamedTuple):
    #: Stands in for each pixel outside the images. It starts as zeros.
    padding_pixel: Pointer
    #: [point, tile, channel]
    input_points: Pointer
    #: [point, tile, filter of a block]
    output_points: Pointer


@dataclasses.dataclass(frozen=True)
class _WinogradKernel(ConvolutionKernel):
    """Works on batches of tiles. Its strides have an extra cache line, to avoid conflicts among cache sets."""

    @property
    @abc.abstractmethod
    def batch_size(self) -> int: ...

    @property
    def batch_count(self) -> int:
        return ceil_divide(_count_tiles(self.geometry), self.batch_size)

    @property
    def tile_stride(self) -> int:
        channel_count = self.geometry.channel_count
        return channel_count + CACHE_LINE if channel_count % 128 == 0 else channel_count

    @property
    def input_point_stride(self) -> int:
        return self.batch_size * self.tile_stride + CACHE_LINE

    @property
    def output_point_stride(self) -> int:
        return self.batch_size * self.block_width + CACHE_LINE

    @property
    def filter_point_stride(self) -> int:
        return self.geometry.channel_count * self.block_width

    @property
    def padding_pixel_size(self) -> int:
        return max(self.geometry.channel_count, self.block_width)

    @property
    def scratch_size(self) -> int:
        return self.padding_pixel_size + POINT_COUNT * (self.input_point_stride + self.output_point_stride)

    def initialize_scratch(self, scratch: Pointer) -> _Scratch:
        scratch.fill_zero_vectors(self.padding_pixel_size)
        input_points = scratch + self.padding_pixel_size
        return _Scratch(scratch, input_points, input_points + POINT_COUNT * self.input_point_stride)

    def get_tile_pixels(
        self, builder: FunctionBuilder, tile: Value, images: Pointer, scratch: _Scratch, *, is_input: bool
    ) -> list[Pointer]:
        """The addresses of a tile's 4 by 4 input pixels or 2 by 2 output pixels."""
        geometry, (grid_height, grid_width) = self.geometry, _get_tile_grid(self.geometry)
        image_count, height, width, pixel_size = geometry.input_shape if is_input else geometry.output_shape
        size, padding = (_INPUT_TILE_SIZE, geometry.low_padding) if is_input else (_OUTPUT_TILE_SIZE, (0, 0))
        image, tile_in_image = divmod(tile, grid_height * grid_width)
        grid_row, grid_column = divmod(tile_in_image, grid_width)
        top, left = grid_row * _OUTPUT_TILE_SIZE - padding[0], grid_column * _OUTPUT_TILE_SIZE - padding[1]
        corner = ((image * height + top) * width + left) * pixel_size
        is_valid_row = [(image < image_count) & (top + y >= 0) & (top + y < height) for y in range(size)]
        is_valid_column = [(left + x >= 0) & (left + x < width) for x in range(size)]
        return [
            builder.select(
                is_valid_row[y] & is_valid_column[x],
                images + (corner + (y * width + x) * pixel_size),
                scratch.padding_pixel,
            )
            for y, x in itertools.product(range(size), repeat=2)
        ]

    def transform_inputs(self, builder: FunctionBuilder, batch: Value, images: Pointer, scratch: _Scratch) -> None:
        with builder.for_range(self.batch_size) as tile:
            pixels = self.get_tile_pixels(builder, batch * self.batch_size + tile, images, scratch, is_input=True)
            with builder.for_chunks(self.geometry.channel_count, builder.vector_width) as channel:
                destination = scratch.input_points + (tile * self.tile_stride + channel)
                for point, vector in enumerate(
                    _transform_2d(_transform_input_1d, [pixel[channel] for pixel in pixels])
                ):
                    destination[point * self.input_point_stride] = vector


@dataclasses.dataclass(frozen=True)
class WinogradForward(_WinogradKernel):
    """(images, packed filters, bias) -> images."""

    has_relu: bool

    @property
    def batch_size(self) -> int:
        """Small enough to stay in cache, and larger where the filters do not fit, so that each load is reused more."""
        size, tile_count = 24 if self.geometry.channel_count > 32 else 12, _count_tiles(self.geometry)
        batches_per_core = max(round(tile_count / (size * self.target.core_count)), 1)
        if batches_per_core > _MAX_BALANCED_BATCH_COUNT:
            return size
        return max(ceil_divide(tile_count, batches_per_core * self.target.core_count), 2 * size // 3)

    @property
    def slice_count(self) -> int:
        # Each slice repeats the transform of the inputs.
        return self.count_filter_slices(self.batch_count, tasks_per_core=1)

    @property
    def task_count(self) -> int:
        return self.slice_count * self.batch_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.geometry.output_shape]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (images, filters, bias, result), regions = buffers, self.initialize_scratch(scratch)
        (filter_slice, batch), slice_size = divmod(task, self.batch_count), self.block_count // self.slice_count
        self.transform_inputs(builder, batch, images, regions)
        axes = [ReductionAxis(self.geometry.channel_count, 1, self.block_width)]
        with builder.for_range(slice_size) as block_in_slice:
            block = filter_slice * slice_size + block_in_slice
            with builder.for_range(POINT_COUNT) as point:
                lhs = regions.input_points + point * self.input_point_stride
                rhs = filters + (block * POINT_COUNT + point) * self.filter_point_stride
                destination = regions.output_points + point * self.output_point_stride

                def store_point(tile: Value, column: int, vector: Value) -> None:
                    destination[tile * self.block_width + column] = vector

                self.multiply_block(
                    builder, self.batch_size, lhs, self.tile_stride, rhs, axes, store_point, PanelReuse()
                )
            first_filter = block * self.block_width
            self._transform_outputs(builder, batch, result + first_filter, bias + first_filter, regions)

    def _transform_outputs(
        self, builder: FunctionBuilder, batch: Value, result: Pointer, bias: Pointer, scratch: _Scratch
    ) -> None:
        with builder.for_range(self.batch_size) as tile:
            pixels = self.get_tile_pixels(builder, batch * self.batch_size + tile, result, scratch, is_input=False)
            for column in self.column_offsets:
                source, bias_vector = scratch.output_points + (tile * self.block_width + column), bias[column]
                points = [source[point * self.output_point_stride] for point in range(POINT_COUNT)]
                for pixel, vector in zip(pixels, _transform_2d(_transform_output_1d, points), strict=True):
                    vector += bias_vector
                    pixel[column] = builder.apply_relu(vector) if self.has_relu else vector


@dataclasses.dataclass(frozen=True)
class WinogradFilterGradient(_WinogradKernel):
    """(images, cotangent) -> partial sums [shard, block, point, channel, filter of the block]."""

    @property
    def batch_size(self) -> int:
        return 32 if self.geometry.channel_count <= 64 else 64

    @property
    def split(self) -> GradientSplit:
        return self.split_gradient(self.batch_count, self.block_count * POINT_COUNT * self.filter_point_stride)

    @property
    def task_count(self) -> int:
        return math.prod(self.split)

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.split.shard_count, self.block_count, POINT_COUNT, self.geometry.channel_count, self.block_width)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (images, cotangent, partial_sums), regions = buffers, self.initialize_scratch(scratch)
        shard, filter_slice = divmod(task, self.split.slice_count)
        slice_block_count = self.block_count // self.split.slice_count
        sums_size = slice_block_count * POINT_COUNT * self.filter_point_stride
        sums = partial_sums + task * sums_size
        sums.fill_zero_vectors(sums_size)
        first_batch, batch_count = split_range(self.batch_count, self.split.shard_count, shard)
        axes = [ReductionAxis(self.batch_size, self.tile_stride, self.block_width)]

        with builder.for_range(batch_count) as batch_offset:
            batch = first_batch + batch_offset
            self.transform_inputs(builder, batch, images, regions)
            with builder.for_range(slice_block_count) as block:
                first_filter = (filter_slice * slice_block_count + block) * self.block_width
                self._transform_cotangent(builder, batch, cotangent + first_filter, regions)
                with builder.for_range(POINT_COUNT) as point:
                    lhs = regions.input_points + point * self.input_point_stride
                    rhs = regions.output_points + point * self.output_point_stride
                    destination = sums + (block * POINT_COUNT + point) * self.filter_point_stride

                    def add_to_sums(channel: Value, column: int, vector: Value) -> None:
                        destination[channel * self.block_width + column] += vector

                    self.multiply_block(builder, self.geometry.channel_count, lhs, 1, rhs, axes, add_to_sums)

    def _transform_cotangent(
        self, builder: FunctionBuilder, batch: Value, cotangent: Pointer, scratch: _Scratch
    ) -> None:
        with builder.for_range(self.batch_size) as tile:
            pixels = self.get_tile_pixels(builder, batch * self.batch_size + tile, cotangent, scratch, is_input=False)
            for column in self.column_offsets:
                destination = scratch.output_points + (tile * self.block_width + column)
                vectors = _transform_2d(_transform_cotangent_1d, [pixel[column] for pixel in pixels])
                for point, vector in enumerate(vectors):
                    destination[point * self.output_point_stride] = vector
