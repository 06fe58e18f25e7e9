"""Passes over a matrix [pixel, channel] that compute elementwise outputs, and sums for each channel."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cntk_layers.kernels.cpu.codegen.kernel import PhasedKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide, find_largest_divisor, split_range
from cntk_layers.kernels.cpu.codegen.subroutines import subroutine
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value

#: A module-level function: (builder, *inputs, *parameters) -> (*outputs, *terms of the sums), all of them vectors.
type PixelFunction = Callable[..., Sequence[Value]]

# The floats of each matrix in one task: few enough to stay in cache from one block of channels to the next.
_TASK_SIZE = 2**13
_MIN_PIXELS_PER_TASK = 64
# The cost of reading or writing one float, in multiply-adds.
_ELEMENT_COST = 8
_MAX_VECTORS_PER_BLOCK = 4


class PixelOperands(NamedTuple):
    """`inputs` and `outputs` are [pixel, channel]. `parameters` and `sums` are [channel]."""

    inputs: Sequence[Pointer]
    parameters: Sequence[Pointer] = ()
    outputs: Sequence[Pointer] = ()
    sums: Sequence[Pointer] = ()


def sum_pixels(builder: FunctionBuilder, x: Value) -> list[Value]:
    return [x]


@functools.cache
def _define_pixel_loop(function: PixelFunction) -> Callable[..., None]:
    @subroutine
    @functools.wraps(function)
    def emit_loop(
        builder: FunctionBuilder,
        target: CpuTarget,
        operands: PixelOperands,
        pixel_count: Value,
        pixel_stride: Value,
        channel_count: Value,
    ) -> None:
        inputs, parameters, outputs, sums = operands
        columns = range(0, target.block_width, builder.vector_width)
        with builder.for_chunks(channel_count, target.block_width) as first_channel:
            parameter_vectors = [[(x + first_channel)[column] for x in parameters] for column in columns]
            totals = [builder.zero] * (len(columns) * len(sums))
            with builder.for_range(pixel_count, totals) as pixel:
                offset = pixel * pixel_stride + first_channel
                terms: list[Value] = []
                for column, column_parameters in zip(columns, parameter_vectors, strict=True):
                    vectors = function(builder, *((x + offset)[column] for x in inputs), *column_parameters)
                    for output, vector in zip(outputs, vectors, strict=False):
                        (output + offset)[column] = vector
                    terms += vectors[len(outputs) :]
                totals[:] = [total + term for total, term in zip(totals, terms, strict=True)]
            destinations = (x + (first_channel + column) for column in columns for x in sums)
            for destination, total in zip(destinations, totals, strict=True):
                destination[0] = total

    return emit_loop


@dataclasses.dataclass(frozen=True)
class PixelKernel(PhasedKernel):
    """A kernel whose tasks are ranges of pixels. The vector width of `target` must divide `channel_count`."""

    #: The shape of the images, whose last axis holds the channels.
    shape: Shape
    optimize = False

    @property
    def pixel_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def channel_count(self) -> int:
        return self.shape[-1]

    @property
    def task_count(self) -> int:
        return ceil_divide(self.pixel_count, max(_TASK_SIZE // self.channel_count, _MIN_PIXELS_PER_TASK))

    @property
    def matrix_cost(self) -> int:
        """The cost of reading or writing one matrix."""
        return self.pixel_count * self.channel_count * _ELEMENT_COST

    def map_pixels(
        self,
        builder: FunctionBuilder,
        function: PixelFunction,
        operands: PixelOperands,
        pixel_count: Index,
        pixel_step: Index = 1,
    ) -> None:
        """Apply `function` to `pixel_count` pixels that lie `pixel_step` apart."""
        vector_count = find_largest_divisor(self.channel_count // builder.vector_width, _MAX_VECTORS_PER_BLOCK)
        target = dataclasses.replace(self.target, vectors_per_block=vector_count)
        emit_loop = _define_pixel_loop(function)
        # Calls share machine code only if their operands are equal pytrees.
        operands = PixelOperands._make(map(list, operands))
        emit_loop(builder, target, operands, pixel_count, pixel_step * self.channel_count, self.channel_count)

    def map_task_pixels(
        self,
        builder: FunctionBuilder,
        function: PixelFunction,
        operands: PixelOperands,
        task: Value,
        pixel_count: Index,
    ) -> None:
        """Apply `function` to a task's part of the first `pixel_count` pixels. Here, `sums` are [task, channel]."""
        first_pixel, task_pixel_count = split_range(pixel_count, self.task_count, task)
        offset = first_pixel * self.channel_count
        task_operands = operands._replace(
            inputs=[x + offset for x in operands.inputs],
            outputs=[x + offset for x in operands.outputs],
            sums=[x + task * self.channel_count for x in operands.sums],
        )
        self.map_pixels(builder, function, task_operands, task_pixel_count)

    def sum_over_tasks(self, builder: FunctionBuilder, task_sums: Pointer, totals: Pointer) -> None:
        self.map_pixels(builder, sum_pixels, PixelOperands([task_sums], sums=[totals]), self.task_count)
