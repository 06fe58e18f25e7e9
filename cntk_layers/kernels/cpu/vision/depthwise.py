"""Convolution with many small groups, such as depthwise convolution. Each element of a vector is another group.

The kernels take channels as [channel of a group, group] and filters as [y, x, channel of a group, filter of a group,
group]. With one channel and one filter in each group, the images need no transposition.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from cntk_layers.kernels.cpu.codegen.kernel import Shape
from cntk_layers.kernels.cpu.codegen.sizes import find_largest_divisor, round_up, split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.direct import BandedConvolution
from cntk_layers.kernels.cpu.vision.geometry import Geometry
from cntk_layers.kernels.cpu.vision.padding import pad_axis
from cntk_layers.kernels.cpu.vision.tiling import ReductionAxis

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

_MIN_VECTOR_WIDTH = 8
# The cost of a multiply-add here, relative to one in a kernel whose vectors hold filters of one group.
_RELATIVE_COST = 2
# The cost of reading and writing one pixel's channel, in multiply-adds.
_ELEMENT_COST = 16


@dataclasses.dataclass(frozen=True)
class _DepthwiseKernel(BandedConvolution):
    """A block is one vector of groups, for one or two filters of each group."""

    @property
    def column_offsets(self) -> Sequence[int]:
        column_count = find_largest_divisor(self.geometry.filters_per_group, self.target.vectors_per_block)
        return [column * self.geometry.group_count for column in range(column_count)]

    @property
    def cost(self) -> int:
        return _RELATIVE_COST * super().cost + _ELEMENT_COST * math.prod(self.geometry.output_shape)

    @property
    def filter_axes(self) -> list[ReductionAxis]:
        """The channel, vertical and horizontal axes of a filter, with their strides in a band and in the filters."""
        geometry = self.geometry
        element_stride = geometry.channels_per_group * geometry.filter_count
        return [
            ReductionAxis(geometry.channels_per_group, geometry.group_count, geometry.filter_count),
            ReductionAxis(
                geometry.window[0], geometry.dilation[0] * self.row_stride, geometry.window[1] * element_stride
            ),
            ReductionAxis(geometry.window[1], geometry.dilation[1] * geometry.channel_count, element_stride),
        ]

    def locate_block(self, block: Value) -> tuple[Value, Value]:
        """The offsets of a block among the channels of an input pixel and of an output pixel."""
        group_count, vector_width = self.geometry.group_count, self.target.vector_width
        filter_block, group_block = divmod(block, group_count // vector_width)
        first_group = group_block * vector_width
        return first_group, filter_block * (len(self.column_offsets) * group_count) + first_group

    def load_lhs(self, lhs: Pointer, offset: int) -> Value:
        return lhs[offset]


@dataclasses.dataclass(frozen=True)
class DepthwiseForward(_DepthwiseKernel):
    """(images, filters, bias) -> images."""

    has_relu: bool
    # Unrolling a whole row of the window lets neighboring outputs share their loads.
    max_unroll_factor = 7

    @property
    def tile_height(self) -> int:
        # The shared loads need registers of their own.
        return super().tile_height * 2 // 3

    @property
    def task_count(self) -> int:
        return self.band_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.geometry.output_shape]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (images, filters, bias, result), (vertical, horizontal) = buffers, self.band_axes
        band = self.load_band(builder, task, images, scratch)
        with builder.for_range(vertical.size) as row:
            for first_pixel, pixel_count in self.iterate_tiles(builder, horizontal.size):
                pixel_offsets = [pixel * horizontal.lhs_stride for pixel in range(pixel_count)]
                source = band + (row * vertical.lhs_stride + first_pixel * horizontal.lhs_stride)
                output_offset = row * vertical.rhs_stride + first_pixel * horizontal.rhs_stride
                destination = result + (task * self.band_output_size + output_offset)
                with builder.for_range(self.block_count) as block:
                    first_channel, first_filter = self.locate_block(block)
                    lhs, rhs, outputs = source + first_channel, filters + first_filter, destination + first_filter
                    biases = {column: bias[first_filter + column] for column in self.column_offsets}
                    for pixel, column, vector in self.multiply_tile(builder, lhs, pixel_offsets, rhs, self.filter_axes):
                        vector += biases[column]
                        outputs[pixel * horizontal.rhs_stride + column] = (
                            builder.apply_relu(vector) if self.has_relu else vector
                        )


@dataclasses.dataclass(frozen=True)
class DepthwiseFilterGradient(_DepthwiseKernel):
    """(images, cotangent) -> a partial sum of the filters' gradient for each shard of the images."""

    max_unroll_factor = 2

    @property
    def gradient_size(self) -> int:
        return math.prod(self.geometry.filter_shape)

    @property
    def task_count(self) -> int:
        return self.split_gradient(self.band_count, self.gradient_size).shard_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.task_count, self.gradient_size)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        images, cotangent, partial_sums = buffers
        sums = partial_sums + task * self.gradient_size
        sums.fill_zero_vectors(self.gradient_size)
        first_band, band_count = split_range(self.band_count, self.task_count, task)
        with builder.for_range(band_count) as band_offset:
            band = self.load_band(builder, first_band + band_offset, images, scratch)
            band_cotangent = cotangent + (first_band + band_offset) * self.band_output_size
            with builder.for_range(self.block_count) as block:
                first_channel, first_filter = self.locate_block(block)
                self._accumulate_block(
                    builder, band + first_channel, band_cotangent + first_filter, sums + first_filter
                )

    def _accumulate_block(self, builder: FunctionBuilder, band: Pointer, cotangent: Pointer, sums: Pointer) -> None:
        """The rows of a register tile are window elements: several rows of the window, or a part of one."""
        channels, vertical, horizontal = self.filter_axes
        row_count = find_largest_divisor(vertical.size, self.tile_height // horizontal.size)
        with builder.for_range(channels.size) as channel, builder.for_chunks(vertical.size, row_count) as top:
            for left, width in self.iterate_tiles(builder, horizontal.size):
                elements = [(y, x) for y in range(row_count) for x in range(width)]
                corner = list(zip((channel, top, left), self.filter_axes, strict=True))
                lhs = band + sum(index * axis.lhs_stride for index, axis in corner)
                destination = sums + sum(index * axis.rhs_stride for index, axis in corner)
                offsets = [y * vertical.lhs_stride + x * horizontal.lhs_stride for y, x in elements]
                for element, column, vector in self.multiply_tile(builder, lhs, offsets, cotangent, self.band_axes):
                    y, x = elements[element]
                    destination[y * vertical.rhs_stride + x * horizontal.rhs_stride + column] += vector


def is_profitable(target: CpuTarget, geometry: Geometry) -> bool:
    """Whether these kernels do no more work than padding the filters of each group to whole vectors."""
    padded_target, padded_geometry = _pad_groups(target, geometry)
    cost = _RELATIVE_COST * padded_geometry.filter_count / padded_target.vector_width
    padded_filter_count = geometry.group_count * round_up(geometry.filters_per_group, target.vector_width)
    return geometry.group_count > 1 and cost <= padded_filter_count / target.vector_width


def _pad_groups(target: CpuTarget, geometry: Geometry) -> tuple[CpuTarget, Geometry]:
    """Add empty groups and narrow the vectors, so that the groups fill whole vectors."""
    group_count = round_up(geometry.group_count, _MIN_VECTOR_WIDTH)
    padded_geometry = geometry._replace(
        channel_count=geometry.channels_per_group * group_count,
        filter_count=geometry.filters_per_group * group_count,
        group_count=group_count,
    )
    return dataclasses.replace(target, vector_width=math.gcd(target.vector_width, group_count)), padded_geometry


def _interleave_groups(array: jax.Array, group_count: int, padded_group_count: int) -> jax.Array:
    """Reorder the last axis from [group, member] to [member, padded group]."""
    leading_shape = array.shape[:-1]
    members = array.reshape(*leading_shape, group_count, -1).swapaxes(-1, -2)
    return pad_axis(members, padded_group_count).reshape(*leading_shape, -1)


def _deinterleave_groups(array: jax.Array, group_count: int, padded_group_count: int) -> jax.Array:
    """The inverse of `_interleave_groups`."""
    leading_shape = array.shape[:-1]
    members = array.reshape(*leading_shape, -1, padded_group_count)[..., :group_count]
    return members.swapaxes(-1, -2).reshape(*leading_shape, -1)


def compute_forward(
    target: CpuTarget, geometry: Geometry, has_relu: bool, images: jax.Array, filters: jax.Array, bias: jax.Array
) -> jax.Array:
    """Convolve [image, y, x, channel] with [filter, channel of a group, y, x]."""
    target, padded_geometry = _pad_groups(target, geometry)
    group_counts = geometry.group_count, padded_geometry.group_count
    operands = (_interleave_groups(x, *group_counts) for x in (images, filters.transpose(2, 3, 1, 0), bias))
    (result,) = DepthwiseForward(target, padded_geometry, has_relu)(*operands)
    return _deinterleave_groups(result, *group_counts)


def compute_filter_gradient(
    target: CpuTarget, geometry: Geometry, images: jax.Array, cotangent: jax.Array
) -> jax.Array:
    target, padded_geometry = _pad_groups(target, geometry)
    group_counts = geometry.group_count, padded_geometry.group_count
    operands = (_interleave_groups(x, *group_counts) for x in (images, cotangent))
    (partial_sums,) = DepthwiseFilterGradient(target, padded_geometry)(*operands)
    gradient = partial_sums.sum(0).reshape(*geometry.window, geometry.channels_per_group, -1)
    return _deinterleave_groups(gradient, *group_counts).transpose(3, 2, 0, 1)
