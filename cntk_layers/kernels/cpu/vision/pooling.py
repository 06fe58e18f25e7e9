"""Max pooling, with a gradient that needs no select-and-scatter."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.geometry import Geometry

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

#: The limit on the number of window elements, which are unrolled.
MAX_WINDOW_SIZE = 25
# The cost of one window element, in multiply-adds.
_ELEMENT_COST = 8


@dataclasses.dataclass(frozen=True)
class _PoolingKernel(ParallelKernel):
    """A task is one image."""

    geometry: Geometry

    @property
    def task_count(self) -> int:
        return self.geometry.image_count

    @property
    def cost(self) -> int:
        return math.prod(self.geometry.output_shape) * self.geometry.window_size * _ELEMENT_COST

    @contextlib.contextmanager
    def iterate_windows(self, builder: FunctionBuilder, image: Value) -> Iterator[tuple[list[Value], Value]]:
        """Loop over the windows of an image, and yield the offsets of their elements and of their result.

        An element in the padding is replaced by the nearest one in the image.
        """
        geometry, channel_count = self.geometry, self.geometry.channel_count
        (height, width), (output_height, output_width) = geometry.input_size, geometry.output_size

        def get_input_indices(axis: int, output_index: Value) -> list[Value]:
            start, last = (
                output_index * geometry.strides[axis] - geometry.low_padding[axis],
                geometry.input_size[axis] - 1,
            )
            return [builder.clip(start + element, 0, last) for element in range(geometry.window[axis])]

        with builder.for_range(output_height) as y:
            rows = [(image * height + row) * width for row in get_input_indices(0, y)]
            with builder.for_range(output_width) as x:
                columns = get_input_indices(1, x)
                output_pixel = ((image * output_height + y) * output_width + x) * channel_count
                pixels = [(row + column) * channel_count for row in rows for column in columns]
                with builder.for_chunks(channel_count, builder.vector_width) as channel:
                    yield [pixel + channel for pixel in pixels], output_pixel + channel


class MaxPoolForward(_PoolingKernel):
    """images -> maxima."""

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.geometry.output_shape]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        images, maxima = buffers

        def select_maximum(maximum: Value, vector: Value) -> Value:
            return builder.select((vector > maximum) | ~vector.equals(vector), vector, maximum)

        with self.iterate_windows(builder, task) as (input_offsets, output_offset):
            maxima[output_offset] = functools.reduce(select_maximum, [images[offset] for offset in input_offsets])


class MaxPoolBackward(_PoolingKernel):
    """(images, maxima, the cotangent of the maxima) -> the cotangent of the images."""

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.geometry.input_shape]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (images, maxima, cotangent, result), image_size = buffers, math.prod(self.geometry.input_shape[1:])
        (result + task * image_size).fill_zero_vectors(image_size)
        with self.iterate_windows(builder, task) as (input_offsets, output_offset):
            maximum, remainder = maxima[output_offset], cotangent[output_offset]
            for offset in input_offsets:
                is_maximum = images[offset].equals(maximum)
                result[offset] += builder.select(is_maximum, remainder, builder.zero)
                remainder = builder.select(is_maximum, builder.zero, remainder)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def compute_max_pool(target: CpuTarget, geometry: Geometry, images: jax.Array) -> jax.Array:
    """The maximum of each window of [image, y, x, channel]. Among equal elements, the first gets the gradient."""
    return MaxPoolForward(target.fit_vector_width(geometry.channel_count), geometry)(images)[0]


def _compute_max_pool_fwd(
    target: CpuTarget, geometry: Geometry, images: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    maxima = compute_max_pool(target, geometry, images)
    return maxima, (images, maxima)


def _compute_max_pool_bwd(
    target: CpuTarget, geometry: Geometry, residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array]:
    (images_cotangent,) = MaxPoolBackward(target.fit_vector_width(geometry.channel_count), geometry)(
        *residuals, cotangent
    )
    return (images_cotangent,)


compute_max_pool.defvjp(_compute_max_pool_fwd, _compute_max_pool_bwd)
