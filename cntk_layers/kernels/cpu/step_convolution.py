"""Convolution along sequences, as a matmul whose left operand is gathered one band at a time and never stored.

`sources` is [row, tap]: the row of `x` that each tap of a window reads, or -1 for zeros. So any stride, dilation and
padding takes the same code. `filters` is [filter, tap, channel].
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Phase, PhasedKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, round_up, split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import MatmulRhs, Matrix, Panels, transpose_matrix
from cntk_layers.kernels.cpu.matmul.panels import pack_panels

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The number of windows that are gathered at a time. They should stay in the L2 cache.
_BAND_HEIGHT = 96
_TASKS_PER_CORE = 4


@dataclasses.dataclass(frozen=True)
class _WindowKernel(PhasedKernel):
    """Its first operands are `valid_count`, `sources` and `x`."""

    row_count: int
    tap_count: int
    channel_count: int
    filter_count: int
    optimize = False

    @property
    def depth(self) -> int:
        return self.tap_count * self.channel_count

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, self.target.vector_width)

    @property
    def padded_width(self) -> int:
        return round_up(self.filter_count, self.target.block_width)

    @property
    def window_stride(self) -> int:
        # An odd number of cache lines maps consecutive windows to different cache sets.
        return round_up(self.depth, CACHE_LINE) | CACHE_LINE

    @property
    def cost(self) -> int:
        return self.row_count * self.depth * self.padded_width

    def gather_windows(
        self, builder: FunctionBuilder, scratch: Pointer, buffers: Sequence[Pointer], first_row: Value, height: Value
    ) -> Matrix:
        """Copy a band of windows to the start of the scratch memory."""
        (_, sources, x, *_), windows = buffers, Matrix(scratch, self.window_stride)
        with builder.for_range(height) as row, builder.for_range(self.tap_count) as tap:
            source = sources.load_int32((first_row + row) * self.tap_count + tap)
            destination = windows.get_submatrix(row, tap * self.channel_count).start
            with builder.if_then(source >= 0):
                (x + source * self.channel_count).copy_to(destination, self.channel_count)
            with builder.if_then(source < 0):
                destination.fill_zeros(self.channel_count)
        return windows


@dataclasses.dataclass(frozen=True)
class StepConvolution(_WindowKernel):
    """(valid_count, sources, x, packed filters) -> [row_count, filter_count]."""

    #: Whether the padding rows of the result are zeros, rather than copies of row 0.
    pads_with_zeros: bool

    @property
    def task_count(self) -> int:
        return _TASKS_PER_CORE * self.target.core_count

    @property
    def phases(self) -> Sequence[Phase]:
        return [Phase(self.task_count, self._emit_valid_rows), Phase(1, self._emit_padding_rows)]

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.row_count, self.filter_count)]

    @property
    def scratch_size(self) -> int:
        return _BAND_HEIGHT * (self.window_stride + self.padded_width)

    def _emit_valid_rows(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        first_row, row_count = split_range(buffers[0].load_int32(0), self.task_count, task)
        panels, result = Panels(self.target, buffers[3], self.padded_depth), Matrix(buffers[4], self.filter_count)
        with builder.for_chunks(row_count, _BAND_HEIGHT) as offset:
            height = builder.clip(row_count - offset, 0, _BAND_HEIGHT)
            windows = self.gather_windows(builder, scratch, buffers, first_row + offset, height)
            band = Matrix(windows.get_row(_BAND_HEIGHT), self.padded_width)
            panels.multiply(builder, band, windows, height, self.depth, self.filter_count)
            with builder.for_range(height) as row:
                band.get_row(row).copy_to(result.get_row(first_row + offset + row), self.filter_count)

    def _emit_padding_rows(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        valid_count, result = buffers[0].load_int32(0), Matrix(buffers[4], self.filter_count)
        with builder.for_range(self.row_count - valid_count) as index:
            if self.pads_with_zeros:
                result.get_row(valid_count + index).fill_zeros(self.filter_count)
            else:
                result.start.copy_to(result.get_row(valid_count + index), self.filter_count)


@dataclasses.dataclass(frozen=True)
class StepFilterGradient(_WindowKernel, ParallelKernel):
    """(valid_count, sources, x, cotangent) -> [task, depth, padded width]: each task's term of the gradient."""

    @property
    def task_count(self) -> int:
        return self.target.core_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.task_count, self.depth, self.padded_width)]

    @property
    def scratch_size(self) -> int:
        return _BAND_HEIGHT * (self.window_stride + self.padded_depth + self.padded_width)

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        first_row, row_count = split_range(buffers[0].load_int32(0), self.task_count, task)
        cotangent = MatmulRhs(Matrix(buffers[3], self.filter_count))
        total = Matrix(buffers[4], self.padded_width).get_submatrix(task * self.depth, 0)
        total.start.fill_zeros(self.depth * self.padded_width)
        with builder.for_chunks(row_count, _BAND_HEIGHT) as offset:
            height = builder.clip(row_count - offset, 0, _BAND_HEIGHT)
            windows = self.gather_windows(builder, scratch, buffers, first_row + offset, height)
            transposed = Matrix(windows.get_row(_BAND_HEIGHT), _BAND_HEIGHT)
            transpose_matrix(builder, self.target, transposed, windows, height, self.depth)
            panels = Panels(self.target, transposed.get_row(self.padded_depth), _BAND_HEIGHT)
            panels.pack(builder, cotangent.get_submatrix(first_row + offset, 0), height, self.filter_count)
            panels.multiply(builder, total, transposed, self.depth, height, self.filter_count, should_accumulate=True)


def _multiply_windows(
    target: CpuTarget,
    valid_count: jax.Array,
    sources: jax.Array,
    x: jax.Array,
    filters: jax.Array,
    pads_with_zeros: bool,
) -> jax.Array:
    panels = pack_panels(target, filters.reshape(len(filters), -1), transpose=True)
    kernel = StepConvolution(target, len(sources), sources.shape[1], x.shape[1], len(filters), pads_with_zeros)
    # Row 0 is computed even in an empty minibatch, since padding rows copy it.
    return kernel(jnp.maximum(valid_count, 1), sources, x, panels)[0]


type _Counts = tuple[jax.Array, jax.Array]
type _Residuals = tuple[_Counts, jax.Array, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve_steps(
    target: CpuTarget, valid_counts: _Counts, sources: jax.Array, x: jax.Array, filters: jax.Array
) -> jax.Array:
    """[row, filter]. `valid_counts` are those of `sources` and of `x`. Cotangents of padding rows are ignored."""
    return _multiply_windows(target, valid_counts[0], sources, x, filters, pads_with_zeros=False)


def _convolve_steps_fwd(
    target: CpuTarget, valid_counts: _Counts, sources: jax.Array, x: jax.Array, filters: jax.Array
) -> tuple[jax.Array, _Residuals]:
    return convolve_steps(target, valid_counts, sources, x, filters), (valid_counts, sources, x, filters)


def _convolve_steps_bwd(
    target: CpuTarget, residuals: _Residuals, cotangent: jax.Array
) -> tuple[None, None, jax.Array, jax.Array]:
    (window_count, step_count), sources, x, filters = residuals
    # At most one window reads a step through each tap, so the gradient of `x` is a convolution too.
    rows, taps = jnp.indices(sources.shape, np.int32, sparse=True)
    steps = jnp.where((sources >= 0) & (rows < window_count), sources, len(x))
    readers = jnp.full((len(x), sources.shape[1]), -1, np.int32).at[steps, taps].set(rows, mode="drop")
    x_cotangent = _multiply_windows(target, step_count, readers, cotangent, filters.T, pads_with_zeros=True)
    kernel = StepFilterGradient(target, len(sources), sources.shape[1], x.shape[1], len(filters))
    (terms,) = kernel(window_count, sources, x, cotangent)
    return None, None, x_cotangent, terms.sum(0)[:, : len(filters)].T.reshape(filters.shape)


convolve_steps.defvjp(_convolve_steps_fwd, _convolve_steps_bwd)
