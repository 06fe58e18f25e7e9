"""The forward algorithm of a linear chain of tags.

A step computes `logsumexp(log_softmax(message + emission)[:, None] + transitions, 0)`, the next message.
It is a matmul of probabilities with the exponentials of the transitions, which saves an exponential for each pair
of tags. A column whose sum is so small that terms may have underflowed is computed again from the logarithms.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.elementwise import ELEMENTWISE_RULES, emit_exp
from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import round_up
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import Matrix, Panels
from cntk_layers.kernels.cpu.matmul.panels import pack_panels
from cntk_layers.ragged import SequenceLayout, where_rows

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# Terms underflow below 1e-38, which is negligible beside this sum. A cotangent can be divided by it without overflow.
_MIN_ACCURATE_SUM = 1e-24
# The cost of one pair of tags, in multiply-adds of a matmul with many rows.
_PAIR_COST = 4
_TASKS_PER_CORE = 2


@dataclasses.dataclass(frozen=True)
class _ChainKernel(ParallelKernel):
    """A task takes every `task_count`th sequence. `spans` has the first row and the length of each sequence."""

    sequence_count: int
    row_capacity: int
    tag_count: int
    is_reversed: bool

    @property
    def width(self) -> int:
        """The padded size of each vector of tags. Scores are padded with -inf."""
        return round_up(self.tag_count, self.target.block_width)

    @property
    def task_count(self) -> int:
        return min(self.sequence_count, _TASKS_PER_CORE * self.target.core_count)

    @property
    def cost(self) -> int:
        return self.row_capacity * self.width**2 * _PAIR_COST

    @property
    def scratch_size(self) -> int:
        return 3 * self.width


class _RowEmitter:
    """Emits the operations that both passes share."""

    def __init__(self, kernel: _ChainKernel, builder: FunctionBuilder, scratch: Pointer) -> None:
        self._kernel, self._builder = kernel, builder
        #: `carry` passes a vector from one row to the next, and starts each sequence as zeros.
        self.carry, self.weights, self.temporary = (scratch + index * kernel.width for index in range(3))

    def for_vectors(self, carry: list[Value] | None = None) -> contextlib.AbstractContextManager[Value]:
        return self._builder.for_chunks(self._kernel.width, self._builder.vector_width, carry)

    @contextlib.contextmanager
    def for_rows(self, task: Value, spans: Pointer, is_reversed: bool) -> Iterator[Value]:
        """Yield the offset of each row of the task's sequences."""
        kernel, builder = self._kernel, self._builder
        with builder.for_chunks(kernel.sequence_count - task, kernel.task_count) as offset:
            first_row, length = (spans.load_int32(2 * (task + offset) + field) for field in range(2))
            self.carry.fill_zeros(kernel.width)
            with builder.for_range(length) as step:
                yield (first_row + (length - 1 - step if is_reversed else step)) * kernel.width

    @contextlib.contextmanager
    def for_inaccurate_columns(self, sums: Pointer) -> Iterator[Value]:
        builder = self._builder
        with builder.for_range(self._kernel.tag_count) as column:
            is_inaccurate = builder.with_vector_width(1).rebind_pointer(sums)[column] < _MIN_ACCURATE_SUM
            with builder.if_then(builder.extract_first_element(is_inaccurate)):
                yield column

    def compute_softmax(self, get_scores: Callable[[Value], Value]) -> tuple[Value, Value]:
        """Store the softmax in `weights`. Return the maximum and the logarithm of the shifted sum, as scalars."""
        builder, maximum = self._builder, functools.partial(ELEMENTWISE_RULES["max"], self._builder)
        maxima, sums = [builder.make_constant(np.finfo(np.float32).min.item())], [builder.zero]
        with self.for_vectors(maxima) as index:
            maxima[0] = maximum(maxima[0], get_scores(index))
        max_score = builder.reduce_vector(maxima[0], maximum)
        shift = builder.broadcast_first_element(max_score)
        with self.for_vectors(sums) as index:
            self.weights[index] = exponential = emit_exp(builder, get_scores(index) - shift)
            sums[0] += exponential
        total = builder.reduce_vector(sums[0], operator.add)
        scale = builder.broadcast_first_element(1.0 / total)
        with self.for_vectors() as index:
            self.weights[index] *= scale
        return max_score, total.call_intrinsic("log")

    def multiply_vector(self, result: Pointer, vector: Pointer, panels: Pointer) -> None:
        kernel, width = self._kernel, self._kernel.width
        packed = Panels(kernel.target, panels, width)
        packed.multiply(self._builder, Matrix(result, width), Matrix(vector, width), 1, kernel.tag_count, width)


class ChainForward(_ChainKernel):
    """(spans, emissions, columns, shifts, packed factors) -> (messages, normalized scores, sums of the matmul)."""

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.row_capacity, self.width)] * 3

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        spans, emissions, columns, shifts, factors, *results = buffers
        rows = _RowEmitter(self, builder, scratch)
        with rows.for_rows(task, spans, self.is_reversed) as offset:
            message, normalized, sums = (each + offset for each in results)

            def get_scores(index: Value) -> Value:
                return rows.carry[index] + emissions[offset + index]

            shift, log_total = map(builder.broadcast_first_element, rows.compute_softmax(get_scores))
            rows.multiply_vector(sums, rows.weights, factors)
            with rows.for_vectors() as index:
                normalized[index] = get_scores(index) - shift - log_total
                message[index] = sums[index].call_intrinsic("log") + shifts[index]
            with rows.for_inaccurate_columns(sums) as column:
                terms = rows.compute_softmax(lambda index: normalized[index] + columns[column * self.width + index])
                message[column] = terms[0] + terms[1]
            message.copy_to(rows.carry, self.width)


class ChainBackward(_ChainKernel):
    """(spans, cotangent, normalized scores, sums, columns, packed transposed factors) -> the cotangents of emissions,
    of the accurate sums and, for each task, of the columns that were computed from logarithms."""

    @property
    def result_shapes(self) -> list[Shape]:
        return [*[(self.row_capacity, self.width)] * 2, (self.task_count, self.width, self.width)]

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        spans, *row_operands, columns, factors, emission_cotangents, sum_cotangents, column_cotangents = buffers
        rows, task_cotangents = _RowEmitter(self, builder, scratch), column_cotangents + task * self.width**2
        task_cotangents.fill_zeros(self.width**2)
        with rows.for_rows(task, spans, not self.is_reversed) as offset:
            cotangent, normalized, sums = (each + offset for each in row_operands)
            score_cotangent, sum_cotangent = emission_cotangents + offset, sum_cotangents + offset
            message_cotangent, probabilities = rows.carry, rows.temporary
            with rows.for_vectors() as index:
                message_cotangent[index] += cotangent[index]
                quotient = message_cotangent[index] / sums[index]
                sum_cotangent[index] = builder.select(sums[index] < _MIN_ACCURATE_SUM, builder.zero, quotient)
            rows.multiply_vector(score_cotangent, sum_cotangent, factors)
            with rows.for_vectors() as index:
                probabilities[index] = emit_exp(builder, normalized[index])
                score_cotangent[index] *= probabilities[index]
            with rows.for_inaccurate_columns(sums) as column:
                rows.compute_softmax(lambda index: normalized[index] + columns[column * self.width + index])
                with rows.for_vectors() as index:
                    term = rows.weights[index] * message_cotangent.load_broadcast(column)
                    score_cotangent[index] += term
                    task_cotangents[column * self.width + index] += term
            totals = [builder.zero]
            with rows.for_vectors(totals) as index:
                totals[0] += score_cotangent[index]
            total = builder.broadcast_first_element(builder.reduce_vector(totals[0], operator.add))
            with rows.for_vectors() as index:
                rows.carry[index] = score_cotangent[index] = score_cotangent[index] - probabilities[index] * total


class _Residuals(NamedTuple):
    spans: jax.Array
    #: The transposed transitions.
    columns: jax.Array
    #: The exponentials of the transitions, with each column scaled to a maximum of 1.
    factors: jax.Array
    normalized: jax.Array
    sums: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _propagate(kernel: ChainForward, spans: jax.Array, emissions: jax.Array, transitions: jax.Array) -> jax.Array:
    return _propagate_fwd(kernel, spans, emissions, transitions)[0]


def _propagate_fwd(
    kernel: ChainForward, spans: jax.Array, emissions: jax.Array, transitions: jax.Array
) -> tuple[jax.Array, _Residuals]:
    shifts = jnp.maximum(transitions.max(0), np.finfo(np.float32).min)
    columns, factors = transitions.T, jnp.exp(transitions - shifts)
    messages, normalized, sums = kernel(spans, emissions, columns, shifts, pack_panels(kernel.target, factors))
    return messages, _Residuals(spans, columns, factors, normalized, sums)


def _propagate_bwd(
    kernel: ChainForward, residuals: _Residuals, cotangent: jax.Array
) -> tuple[None, jax.Array, jax.Array]:
    spans, columns, factors, normalized, sums = residuals
    backward = ChainBackward(
        kernel.target, kernel.sequence_count, kernel.row_capacity, kernel.tag_count, kernel.is_reversed
    )
    packed_factors = pack_panels(kernel.target, factors, transpose=True)
    *row_cotangents, column_cotangents = backward(spans, cotangent, normalized, sums, columns, packed_factors)
    # The kernels leave padding rows uninitialized.
    is_valid = jnp.arange(kernel.row_capacity) < spans[:, 1].sum()
    emission_cotangent, sum_cotangent = (where_rows(is_valid, rows, 0) for rows in row_cotangents)
    factor_cotangent = where_rows(is_valid, jnp.exp(normalized), 0).T @ sum_cotangent
    return None, emission_cotangent, factor_cotangent * factors + column_cotangents.sum(0).T


_propagate.defvjp(_propagate_fwd, _propagate_bwd)


def compute_messages(
    target: CpuTarget, layout: SequenceLayout, emissions: jax.Array, transitions: jax.Array, *, is_reversed: bool
) -> jax.Array:
    """The message that each row of [row, tag] `emissions` sends. Each sequence starts from a message of zeros."""
    spans = layout.batch.mask_padding(jnp.stack([layout.starts, layout.lengths], 1)).astype(np.int32)
    kernel = ChainForward(target, len(spans), layout.capacity, len(transitions), is_reversed)
    padding = 0, kernel.width - kernel.tag_count
    emissions = jnp.pad(emissions, [(0, 0), padding], constant_values=-math.inf)
    messages = _propagate(kernel, spans, emissions, jnp.pad(transitions, padding, constant_values=-math.inf))
    return layout.refill_padding(layout.mask_padding(messages[:, : kernel.tag_count]))
