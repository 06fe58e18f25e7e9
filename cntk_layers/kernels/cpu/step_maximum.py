"""The maximum over time of a convolution. Only one window for each sequence and filter has a gradient, bar ties.

So the backward pass visits those windows alone, in place of two matmuls over all of them. `sources` and `filters` are
as in `step_convolution`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Phase, PhasedKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import round_up, split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The cost of reading one element from memory, in multiply-adds.
_LOAD_COST = 8
_TASKS_PER_CORE = 4


@dataclasses.dataclass(frozen=True)
class SegmentMaximum(ParallelKernel):
    """(starts, lengths, [row, column]) -> the maximum, its first step, its last step and the number of such steps."""

    segment_count: int
    row_count: int
    column_count: int

    @property
    def task_count(self) -> int:
        return _TASKS_PER_CORE * self.target.core_count

    @property
    def cost(self) -> int:
        return _LOAD_COST * self.row_count * self.column_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.segment_count, round_up(self.column_count, self.target.vector_width))] * 4

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        starts, lengths, rows, *results = buffers[:7]
        first_segment, segment_count = split_range(self.segment_count, self.task_count, task)
        with (
            builder.for_range(segment_count) as offset,
            builder.for_chunks(self.column_count, builder.vector_width) as column,
        ):
            segment, state = first_segment + offset, list(map(builder.make_constant, (-math.inf, 0, -1, 0)))
            first_row = rows + (starts.load_int32(segment) * self.column_count + column)
            with builder.for_range(lengths.load_int32(segment), state) as step:
                (maximum, first, last, count), steps = state, builder.broadcast_index(step)
                vector = (first_row + step * self.column_count).load_prefix(self.column_count - column)
                is_larger, is_tie = (vector > maximum) | ~vector.equals(vector), vector.equals(maximum)
                state[:] = [
                    builder.select(is_larger, vector, maximum),
                    builder.select(is_larger, steps, first),
                    builder.select(is_larger | is_tie, steps, last),
                    builder.select(is_larger, builder.make_constant(1), builder.select(is_tie, count + 1.0, count)),
                ]
            for result, vector in zip(results, state, strict=True):
                result[segment * self.result_shapes[0][1] + column] = vector


class _GradientBuffers(NamedTuple):
    #: Each [sequence, filter]: the first row that has the maximum, the number of rows to search, and the cotangent.
    first_rows: Pointer
    search_lengths: Pointer
    cotangent: Pointer
    convolved: Pointer
    sources: Pointer
    x: Pointer
    filters: Pointer
    zeros_like_x: Pointer
    zeros_like_filters: Pointer
    x_cotangent: Pointer
    filter_cotangent: Pointer


@dataclasses.dataclass(frozen=True)
class MaximumGradient(PhasedKernel):
    """Adds the gradients of `x` and `filters` to its last two operands. `channel_count` is a multiple of a vector."""

    sequence_count: int
    filter_count: int
    tap_count: int
    channel_count: int
    step_count: int

    @property
    def task_count(self) -> int:
        return _TASKS_PER_CORE * self.target.core_count

    @property
    def phases(self) -> Sequence[Phase]:
        return [
            Phase(self.task_count, functools.partial(self._emit_task, is_by_filter)) for is_by_filter in (False, True)
        ]

    @property
    def cost(self) -> int:
        return _LOAD_COST * self.sequence_count * self.filter_count * self.tap_count * self.channel_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.step_count, self.channel_count), (self.filter_count, self.tap_count, self.channel_count)]

    @property
    def input_output_aliases(self) -> dict[int, int]:
        return {7: 0, 8: 1}

    def _emit_task(
        self, is_by_filter: bool, builder: FunctionBuilder, task: Value, scratch: Pointer, pointers: Sequence[Pointer]
    ) -> None:
        """A task owns a range of filters for their gradient, or a range of sequences for that of `x`."""
        buffers = _GradientBuffers(*pointers[: len(_GradientBuffers._fields)])
        counts = (self.sequence_count, self.filter_count)
        outer_count, inner_count = counts[::-1] if is_by_filter else counts
        first_outer, own_count = split_range(outer_count, self.task_count, task)
        with builder.for_range(own_count) as outer, builder.for_range(inner_count) as inner:
            sequence, column = (inner, first_outer + outer) if is_by_filter else (first_outer + outer, inner)
            entry = sequence * self.filter_count + column
            first_row = buffers.first_rows.load_int32(entry)
            with builder.for_range(buffers.search_lengths.load_int32(entry)) as step:
                # Equal floats have equal bits, and integers can be compared as scalars.
                maximum, candidate = (
                    buffers.convolved.load_int32(row * self.filter_count + column)
                    for row in (first_row, first_row + step)
                )
                with builder.if_then(step.equals(0) | candidate.equals(maximum)):
                    factor = buffers.cotangent.load_broadcast(entry)
                    self._add_window(builder, buffers, is_by_filter, first_row + step, column, factor)

    def _add_window(
        self,
        builder: FunctionBuilder,
        buffers: _GradientBuffers,
        is_by_filter: bool,
        row: Value,
        column: Value,
        factor: Value,
    ) -> None:
        with builder.for_range(self.tap_count) as tap:
            source = buffers.sources.load_int32(row * self.tap_count + tap)
            x_offset, filter_offset = source * self.channel_count, (column * self.tap_count + tap) * self.channel_count
            if is_by_filter:
                total, term = buffers.filter_cotangent + filter_offset, buffers.x + x_offset
            else:
                total, term = buffers.x_cotangent + x_offset, buffers.filters + filter_offset
            with builder.if_then(source >= 0), builder.for_chunks(self.channel_count, builder.vector_width) as channel:
                total[channel] = factor.multiply_add(term[channel], total[channel])


class Windows(NamedTuple):
    """The results of a convolution, and the range of rows that each maximum covers."""

    convolved: jax.Array
    sources: jax.Array
    starts: jax.Array
    lengths: jax.Array


type _Residuals = tuple[Windows, list[jax.Array], jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def compute_maximum(
    target: CpuTarget, windows: Windows, x: jax.Array, filters: jax.Array, bias: jax.Array
) -> jax.Array:
    """[sequence, filter]: the maximum of `windows.convolved + bias`, as a function of `x`, `filters` and `bias`."""
    return _compute_maximum_fwd(target, windows, x, filters, bias)[0]


def _compute_maximum_fwd(
    target: CpuTarget, windows: Windows, x: jax.Array, filters: jax.Array, bias: jax.Array
) -> tuple[jax.Array, _Residuals]:
    kernel = SegmentMaximum(target, len(windows.starts), *windows.convolved.shape)
    results = [result[:, : len(filters)] for result in kernel(windows.starts, windows.lengths, windows.convolved)]
    return results[0] + bias, (windows, results, x, filters)


def _compute_maximum_bwd(
    target: CpuTarget, residuals: _Residuals, cotangent: jax.Array
) -> tuple[None, jax.Array, jax.Array, jax.Array]:
    windows, (maximum, first_steps, last_steps, tie_counts), x, filters = residuals
    cotangent = jnp.where(jnp.isnan(maximum) | (tie_counts == 0), 0, cotangent)
    first_rows = windows.starts[:, None] + first_steps.astype(np.int32)
    search_lengths = jnp.where(cotangent != 0, last_steps - first_steps + 1, 0).astype(np.int32)
    channel_count = x.shape[1]
    padding = (0, -channel_count % target.vector_width)
    x, filters = jnp.pad(x, [(0, 0), padding]), jnp.pad(filters, [(0, 0), (0, 0), padding])
    kernel = MaximumGradient(target, len(cotangent), len(filters), filters.shape[1], x.shape[1], len(x))
    operands = first_rows, search_lengths, cotangent, windows.convolved, windows.sources, x, filters
    x_cotangent, filter_cotangent = kernel(*operands, jnp.zeros_like(x), jnp.zeros_like(filters))
    bias_cotangent = (cotangent * tie_counts).sum(0)
    return None, x_cotangent[:, :channel_count], filter_cotangent[..., :channel_count], bias_cotangent


compute_maximum.defvjp(_compute_maximum_fwd, _compute_maximum_bwd)
