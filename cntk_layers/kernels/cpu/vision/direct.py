"""Direct convolution, for any window, stride and dilation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.kernel import Shape
from cntk_layers.kernels.cpu.codegen.sizes import find_largest_divisor, split_range
from cntk_layers.kernels.cpu.vision.tiling import ConvolutionKernel, GradientSplit, PanelReuse, ReductionAxis

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The number of input floats that a task reads repeatedly. They should stay in the L2 cache.
_BAND_SIZE = 2**15
_TASKS_PER_CORE = 4


class _WindowAxis(NamedTuple):
    size: int
    stride: int


@dataclasses.dataclass(frozen=True)
class BandedConvolution(ConvolutionKernel):
    """Works on bands of output rows. If the input has padding, a band's input is copied to scratch memory."""

    def _count_input_positions(self, axis: int, output_count: int) -> int:
        """The length of the padded input that `output_count` consecutive outputs read along `axis`."""
        geometry = self.geometry
        return (output_count - 1) * geometry.strides[axis] + (geometry.window[axis] - 1) * geometry.dilation[axis] + 1

    @property
    def has_padding(self) -> bool:
        geometry = self.geometry
        return any(geometry.low_padding) or any(
            self._count_input_positions(axis, geometry.output_size[axis]) > geometry.input_size[axis] for axis in (0, 1)
        )

    @property
    def row_stride(self) -> int:
        """The number of floats in a row of the input that `load_band` returns."""
        geometry = self.geometry
        width = self._count_input_positions(1, geometry.output_size[1]) if self.has_padding else geometry.input_size[1]
        return width * geometry.channel_count

    @property
    def band_height(self) -> int:
        geometry, height = self.geometry, self.geometry.output_size[0]
        rows_in_cache = _BAND_SIZE // (self.row_stride * geometry.strides[0])
        return find_largest_divisor(height, min(rows_in_cache, geometry.image_count * height // self.target.core_count))

    @property
    def band_count(self) -> int:
        return self.geometry.image_count * self.geometry.output_size[0] // self.band_height

    @property
    def band_axes(self) -> list[ReductionAxis]:
        """The vertical and the horizontal axis of a band, with their strides in the input and in the output."""
        geometry, width = self.geometry, self.geometry.output_size[1]
        return [
            ReductionAxis(self.band_height, geometry.strides[0] * self.row_stride, width * geometry.filter_count),
            ReductionAxis(width, geometry.strides[1] * geometry.channel_count, geometry.filter_count),
        ]

    @property
    def band_output_size(self) -> int:
        return self.band_height * self.geometry.output_size[1] * self.geometry.filter_count

    @property
    def scratch_size(self) -> int:
        if not self.has_padding:
            return 0
        return self._count_input_positions(0, self.band_height) * self.row_stride + self.target.vector_width

    def load_band(self, builder: FunctionBuilder, band: Value, images: Pointer, scratch: Pointer) -> Pointer:
        """Return the address of the padded input of band number `band`."""
        geometry = self.geometry
        (height, width), (top_padding, left_padding) = geometry.input_size, geometry.low_padding
        image, first_output_row = divmod(band * self.band_height, geometry.output_size[0])
        first_row, image_row_size = first_output_row * geometry.strides[0] - top_padding, width * geometry.channel_count
        source = images + (image * height + first_row) * image_row_size
        if not self.has_padding:
            return source
        cropped_size = max(-left_padding, 0) * geometry.channel_count
        margin = min(max(left_padding, 0) * geometry.channel_count, self.row_stride)
        copied_size = max(min(image_row_size - cropped_size, self.row_stride - margin), 0)
        # Zero fills may overrun by less than a vector, so each precedes the writes that follow it in memory.
        with builder.for_range(self._count_input_positions(0, self.band_height)) as row:
            destination = scratch + row * self.row_stride
            is_in_image = (first_row + row >= 0) & (first_row + row < height)
            with builder.if_then(is_in_image):
                destination.fill_zero_vectors(margin)
                (source + (row * image_row_size + cropped_size)).copy_to(destination + margin, copied_size)
                (destination + (margin + copied_size)).fill_zero_vectors(self.row_stride - margin - copied_size)
            with builder.if_then(~is_in_image):
                destination.fill_zero_vectors(self.row_stride)
        return scratch


@dataclasses.dataclass(frozen=True)
class _DirectConvolution(BandedConvolution):
    @property
    def window_axes(self) -> list[_WindowAxis]:
        """The axes of the inputs under one filter. Axes that are contiguous in memory are merged."""
        geometry = self.geometry
        vertical = _WindowAxis(geometry.window[0], geometry.dilation[0] * self.row_stride)
        if geometry.dilation[1] == geometry.group_count == 1:
            return [vertical, _WindowAxis(geometry.window[1] * geometry.channel_count, 1)]
        horizontal = _WindowAxis(geometry.window[1], geometry.dilation[1] * geometry.channel_count)
        return [vertical, horizontal, _WindowAxis(geometry.channels_per_group, 1)]

    @property
    def filter_size(self) -> int:
        return self.geometry.window_size * self.geometry.channels_per_group

    def get_first_channel(self, block: Value) -> Value:
        """The first input channel of the group that a block of filters belongs to."""
        return block // (self.block_count // self.geometry.group_count) * self.geometry.channels_per_group


@dataclasses.dataclass(frozen=True)
class DirectForward(_DirectConvolution):
    """(images, packed filters, bias) -> images."""

    has_relu: bool

    @property
    def band_height(self) -> int:
        """Each band reads all filters. If those are large, bands are tall, and slices of the filters fill the cores."""
        if not self.has_large_filters:
            return super().band_height
        rows_in_cache = 2 * _BAND_SIZE // (self.row_stride * self.geometry.strides[0])
        return find_largest_divisor(self.geometry.output_size[0], rows_in_cache)

    @property
    def slice_count(self) -> int:
        return self.count_filter_slices(self.band_count, _TASKS_PER_CORE)

    @property
    def task_count(self) -> int:
        return self.slice_count * self.band_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.geometry.output_shape]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (images, filters, bias, result), (vertical, horizontal) = buffers, self.band_axes
        filter_slice, band_index = divmod(task, self.band_count)
        band = self.load_band(builder, band_index, images, scratch)
        axes, filter_stride = list[ReductionAxis](), self.block_width
        for size, stride in reversed(self.window_axes):
            axes.insert(0, ReductionAxis(size, stride, filter_stride))
            filter_stride *= size
        # Rows that are contiguous in the input, as for a 1 by 1 window, form one long row.
        is_contiguous = horizontal.size * horizontal.lhs_stride == vertical.lhs_stride
        row_count, width = (1, vertical.size * horizontal.size) if is_contiguous else (vertical.size, horizontal.size)

        slice_size = self.block_count // self.slice_count * row_count
        with builder.for_range(slice_size) as index:
            block, row = divmod(filter_slice * slice_size + index, row_count)
            first_filter = block * self.block_width
            destination = result + ((band_index * row_count + row) * (width * horizontal.rhs_stride) + first_filter)

            def store_output(pixel: Value, column: int, vector: Value) -> None:
                vector += bias[first_filter + column]
                destination[pixel * horizontal.rhs_stride + column] = (
                    builder.apply_relu(vector) if self.has_relu else vector
                )

            lhs = band + (row * vertical.lhs_stride + self.get_first_channel(block))
            rhs = filters + block * (self.filter_size * self.block_width)
            self.multiply_block(
                builder, width, lhs, horizontal.lhs_stride, rhs, axes, store_output, PanelReuse(row, row_count)
            )


@dataclasses.dataclass(frozen=True)
class DirectFilterGradient(_DirectConvolution):
    """(images, cotangent) -> partial sums [shard, block, element of a filter, filter of the block]."""

    @property
    def split(self) -> GradientSplit:
        return self.split_gradient(self.band_count, self.filter_size * self.geometry.filter_count)

    @property
    def task_count(self) -> int:
        return math.prod(self.split)

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.split.shard_count, self.block_count, self.filter_size, self.block_width)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        images, cotangent, partial_sums = buffers
        shard, filter_slice = divmod(task, self.split.slice_count)
        slice_block_count = self.block_count // self.split.slice_count
        sums_size = slice_block_count * self.filter_size * self.block_width
        sums = partial_sums + task * sums_size
        sums.fill_zero_vectors(sums_size)
        first_band, band_count = split_range(self.band_count, self.split.shard_count, shard)
        *outer_axes, (row_count, _) = self.window_axes

        with builder.for_range(band_count) as band_offset:
            band = self.load_band(builder, first_band + band_offset, images, scratch)
            with builder.for_range(slice_block_count * self.filter_size // row_count) as index:
                block, lhs, destination = index, band, sums + index * (row_count * self.block_width)
                for size, stride in reversed(outer_axes):
                    block, position = divmod(block, size)
                    lhs += position * stride
                block += filter_slice * slice_block_count

                def add_to_sums(row: Value, column: int, vector: Value) -> None:
                    destination[row * self.block_width + column] += vector

                lhs += self.get_first_channel(block)
                rhs = cotangent + ((first_band + band_offset) * self.band_output_size + block * self.block_width)
                self.multiply_block(builder, row_count, lhs, 1, rhs, self.band_axes, add_to_sums)
