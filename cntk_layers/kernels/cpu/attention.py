"""Attention over each sequence at its own length, one block of queries at a time, in memory linear in the length."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.elementwise import ELEMENTWISE_RULES, emit_exp
from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, round_up
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import MatmulRhs, Matrix, Panels, transpose_matrix
from cntk_layers.ragged import SequenceLayout, where_rows

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

_QUERY_BLOCK_SIZE = 48
# The columns of `spans`, which has a row for each sequence.
_SPAN_FIELDS = _QUERY_START, _QUERY_COUNT, _KEY_START, _KEY_COUNT = range(4)


class AttentionSizes(NamedTuple):
    sequence_count: int
    query_capacity: int
    key_capacity: int
    #: An upper bound on the number of keys in one sequence.
    max_key_count: int
    head_count: int
    #: A divisor of `head_count`: consecutive query heads share their keys and values.
    key_head_count: int
    key_size: int
    value_size: int
    is_causal: bool
    #: A query sees keys that are fewer than this many steps away.
    window: int | None


class _Block(NamedTuple):
    """Consecutive queries of a sequence, and the range of keys that any of them sees."""

    query_count: Value
    #: A multiple of the block width, so that it starts a panel.
    first_key: Value
    key_count: Value


@dataclasses.dataclass(frozen=True)
class _AttentionKernel(ParallelKernel):
    """A task is one head of one sequence. Its scratch memory has equal regions, each large enough for any matrix."""

    sizes: AttentionSizes

    @property
    def task_count(self) -> int:
        return self.sizes.sequence_count * self.sizes.head_count

    @property
    def cost(self) -> int:
        sizes = self.sizes
        key_count = min(sizes.max_key_count, 2 * sizes.window + _QUERY_BLOCK_SIZE if sizes.window else math.inf)
        return sizes.query_capacity * int(key_count) * sizes.head_count * (sizes.key_size + sizes.value_size)

    @property
    def feature_stride(self) -> int:
        """The stride of a scratch matrix whose rows are queries, keys or values."""
        return round_up(max(self.sizes.key_size, self.sizes.value_size), self.target.block_width)

    @property
    def logit_stride(self) -> int:
        """The stride of a scratch matrix with a column for each key: an odd number of cache lines."""
        return round_up(max(self.sizes.max_key_count, _QUERY_BLOCK_SIZE), 2 * self.target.block_width) + CACHE_LINE

    @property
    def region_size(self) -> int:
        return (self.logit_stride + CACHE_LINE) * max(self.feature_stride, _QUERY_BLOCK_SIZE)


class _HeadEmitter:
    """Emits the operations that the forward and the backward task of one head share."""

    def __init__(
        self, kernel: _AttentionKernel, builder: FunctionBuilder, task: Value, spans: Pointer, scratch: Pointer
    ) -> None:
        self._kernel, self._builder, self._free_scratch = kernel, builder, scratch
        sequence, self._head = divmod(task, kernel.sizes.head_count)
        span = spans + sequence * len(_SPAN_FIELDS)
        self._query_start, self.query_count = span.load_int32(_QUERY_START), span.load_int32(_QUERY_COUNT)
        self._key_start, self.key_count = span.load_int32(_KEY_START), span.load_int32(_KEY_COUNT)

    def _allocate_region(self) -> Pointer:
        region, self._free_scratch = self._free_scratch, self._free_scratch + self._kernel.region_size
        return region

    def allocate_matrix(self, stride: int) -> Matrix:
        return Matrix(self._allocate_region(), stride)

    def _get_rows(self, array: Pointer, first_row: Value, size: int) -> Matrix:
        head_count = self._kernel.sizes.head_count
        return Matrix(array + (first_row * head_count + self._head) * size, head_count * size)

    def get_query_rows(self, array: Pointer, first_query: Value, size: int) -> Matrix:
        """This head's part of [query row, head, size], from query `first_query` of the sequence on."""
        return self._get_rows(array, self._query_start + first_query, size)

    def get_key_rows(self, array: Pointer, size: int) -> Matrix:
        """This head's and this sequence's part of [key row, head, size]."""
        return self._get_rows(array, self._key_start, size)

    def _get_shared_key_rows(self, array: Pointer, size: int) -> Matrix:
        """This head's and this sequence's part of [key row, key head, size]."""
        sizes = self._kernel.sizes
        key_head = self._head // (sizes.head_count // sizes.key_head_count)
        return Matrix(array + (self._key_start * sizes.key_head_count + key_head) * size, sizes.key_head_count * size)

    def pack_rows(self, region: Pointer, rows: Matrix, row_count: Value, size: int) -> Panels:
        """Pack [row_count, size] as the right operand of a matmul."""
        panels = Panels(self._kernel.target, region, self._kernel.logit_stride)
        panels.pack(self._builder, MatmulRhs(rows), row_count, size)
        return panels

    def pack_key_rows(self, array: Pointer, size: int, *, transpose: bool = False) -> Panels:
        """Pack the keys or values [key_count, size], or their transpose, into a new region."""
        region, rows = self._allocate_region(), self._get_shared_key_rows(array, size)
        if not transpose:
            return self.pack_rows(region, rows, self.key_count, size)
        panels = Panels(self._kernel.target, region, self._kernel.feature_stride)
        panels.pack(self._builder, MatmulRhs(rows, is_transposed=True), size, self.key_count)
        return panels

    def _get_first_key(self, query: Value) -> Value:
        window = self._kernel.sizes.window
        return self._builder.clip(query - (window - 1), 0, query) if window else self._builder.make_index(0)

    def _get_key_stop(self, query: Value) -> Value:
        sizes = self._kernel.sizes
        if sizes.is_causal:
            return query + 1
        return self._builder.clip(query + sizes.window, 0, self.key_count) if sizes.window else self.key_count

    def locate_block(self, first_query: Value) -> _Block:
        query_count = self._builder.clip(self.query_count - first_query, 0, _QUERY_BLOCK_SIZE)
        first_key = self._get_first_key(first_query)
        first_key -= first_key % self._kernel.target.block_width
        return _Block(query_count, first_key, self._get_key_stop(first_query + query_count - 1) - first_key)

    def mask_keys(self, query: Value, first_key: Value, vector: Value, fill: float) -> Value:
        """Put `fill` in `vector` for each key that is hidden from `query`. Element 0 belongs to `first_key`."""
        builder = self._builder
        is_visible = builder.make_prefix_mask(self._get_key_stop(query) - first_key)
        if self._kernel.sizes.window:
            is_visible ^= builder.make_prefix_mask(self._get_first_key(query) - first_key)
        return builder.select(is_visible, vector, builder.make_constant(fill))

    def copy_rows(self, source: Matrix, destination: Matrix, row_count: Value, size: int) -> None:
        with self._builder.for_range(row_count) as row:
            source.get_row(row).copy_to(destination.get_row(row), size)


def emit_softmax(
    builder: FunctionBuilder, row: Pointer, key_count: Value, mask_keys: Callable[[Value, Value, float], Value]
) -> Value:
    """Replace the logits in `row` by weights, and return their logsumexp.

    `mask_keys(offset, vector, fill)` puts `fill` in the elements of hidden keys, for the vector at `offset`.
    """
    maximum, width = functools.partial(ELEMENTWISE_RULES["max"], builder), builder.vector_width
    maxima, sums = [builder.make_constant(-math.inf)], [builder.zero]
    with builder.for_chunks(key_count, width, maxima) as key:
        maxima[0] = maximum(maxima[0], mask_keys(key, row[key], -math.inf))
    max_logit = builder.reduce_vector(maxima[0], maximum)
    shift = builder.broadcast_first_element(max_logit)
    with builder.for_chunks(key_count, width, sums) as key:
        row[key] = exponential = emit_exp(builder, mask_keys(key, row[key], -math.inf) - shift)
        sums[0] += exponential
    total = builder.reduce_vector(sums[0], operator.add)
    scale = builder.broadcast_first_element(1.0 / total)
    with builder.for_chunks(key_count, width) as key:
        row[key] *= scale
    return max_logit + total.call_intrinsic("log")


class AttentionForward(_AttentionKernel):
    """(spans, queries, keys, values) -> (outputs, the logsumexp of each query's logits)."""

    @property
    def result_shapes(self) -> list[Shape]:
        leading_shape = self.sizes.query_capacity, self.sizes.head_count
        return [(*leading_shape, self.sizes.value_size), (*leading_shape, 1)]

    @property
    def scratch_size(self) -> int:
        return 4 * self.region_size

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        spans, queries, keys, values, outputs, logsumexps = buffers
        key_size, value_size = self.sizes.key_size, self.sizes.value_size
        head = _HeadEmitter(self, builder, task, spans, scratch)
        transposed_keys = head.pack_key_rows(keys, key_size, transpose=True)
        packed_values = head.pack_key_rows(values, value_size)
        weights, block_outputs = head.allocate_matrix(self.logit_stride), head.allocate_matrix(self.feature_stride)

        def apply_softmax(query: Value, row: Pointer, first_key: Value, key_count: Value) -> None:
            def mask_keys(key: Value, vector: Value, fill: float) -> Value:
                return head.mask_keys(query, first_key + key, vector, fill)

            head.get_query_rows(logsumexps, query, 1).start[0] = emit_softmax(builder, row, key_count, mask_keys)

        with builder.for_chunks(head.query_count, _QUERY_BLOCK_SIZE) as first_query:
            query_count, first_key, key_count = head.locate_block(first_query)
            block_queries = head.get_query_rows(queries, first_query, key_size)
            transposed_keys.skip_columns(first_key).multiply(
                builder, weights, block_queries, query_count, key_size, key_count
            )
            with builder.for_range(query_count) as row:
                apply_softmax(first_query + row, weights.get_row(row), first_key, key_count)
            packed_values.skip_rows(first_key).multiply(
                builder, block_outputs, weights, query_count, key_count, value_size
            )
            head.copy_rows(
                block_outputs, head.get_query_rows(outputs, first_query, value_size), query_count, value_size
            )


class AttentionBackward(_AttentionKernel):
    """(spans, queries, keys, values, cotangent, logsumexps, deltas) -> the cotangents of queries, keys and values.

    A query's delta is the dot product of its output and that output's cotangent. The cotangents of keys and values
    have a head for each query head.
    """

    @property
    def result_shapes(self) -> list[Shape]:
        sizes = self.sizes
        return [
            (sizes.query_capacity, sizes.head_count, sizes.key_size),
            (sizes.key_capacity, sizes.head_count, sizes.key_size),
            (sizes.key_capacity, sizes.head_count, sizes.value_size),
        ]

    @property
    def scratch_size(self) -> int:
        return 9 * self.region_size

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        spans, queries, keys, values, cotangent, logsumexps, deltas, *results = buffers
        query_cotangent, key_cotangent, value_cotangent = results
        key_size, value_size = self.sizes.key_size, self.sizes.value_size
        head = _HeadEmitter(self, builder, task, spans, scratch)
        transposed_keys = head.pack_key_rows(keys, key_size, transpose=True)
        transposed_values = head.pack_key_rows(values, value_size, transpose=True)
        packed_keys = head.pack_key_rows(keys, key_size)
        weights, logit_cotangent = (head.allocate_matrix(self.logit_stride) for _ in range(2))
        key_sums, value_sums, temporary = (head.allocate_matrix(self.feature_stride) for _ in range(3))
        transposed_block = head.allocate_matrix(_QUERY_BLOCK_SIZE)
        for sums in key_sums, value_sums:
            sums.start.fill_zeros(head.key_count * self.feature_stride)

        def differentiate_softmax(query: Value, row: Value, first_key: Value, key_count: Value) -> None:
            """Replace logits by weights, and the weights' cotangents by the logits' cotangents."""
            logsumexp, delta = (head.get_query_rows(x, query, 1).start.load_broadcast(0) for x in (logsumexps, deltas))
            weight_row, cotangent_row = weights.get_row(row), logit_cotangent.get_row(row)
            with builder.for_chunks(key_count, builder.vector_width) as key:
                weight = emit_exp(builder, weight_row[key] - logsumexp)
                product = weight * (cotangent_row[key] - delta)
                weight_row[key] = head.mask_keys(query, first_key + key, weight, 0.0)
                cotangent_row[key] = head.mask_keys(query, first_key + key, product, 0.0)

        with builder.for_chunks(head.query_count, _QUERY_BLOCK_SIZE) as first_query:
            query_count, first_key, key_count = head.locate_block(first_query)
            block_queries = head.get_query_rows(queries, first_query, key_size)
            block_cotangent = head.get_query_rows(cotangent, first_query, value_size)
            transposed_keys.skip_columns(first_key).multiply(
                builder, weights, block_queries, query_count, key_size, key_count
            )
            transposed_values.skip_columns(first_key).multiply(
                builder, logit_cotangent, block_cotangent, query_count, value_size, key_count
            )
            with builder.for_range(query_count) as row:
                differentiate_softmax(first_query + row, row, first_key, key_count)
            packed_keys.skip_rows(first_key).multiply(
                builder, temporary, logit_cotangent, query_count, key_count, key_size
            )
            head.copy_rows(
                temporary, head.get_query_rows(query_cotangent, first_query, key_size), query_count, key_size
            )
            for sums, lhs, rhs, size in (
                (key_sums.get_submatrix(first_key, 0), logit_cotangent, block_queries, key_size),
                (value_sums.get_submatrix(first_key, 0), weights, block_cotangent, value_size),
            ):
                transpose_matrix(builder, self.target, transposed_block, lhs, query_count, key_count)
                panels = head.pack_rows(temporary.start, rhs, query_count, size)
                panels.multiply(builder, sums, transposed_block, key_count, query_count, size, should_accumulate=True)

        head.copy_rows(key_sums, head.get_key_rows(key_cotangent, key_size), head.key_count, key_size)
        head.copy_rows(value_sums, head.get_key_rows(value_cotangent, value_size), head.key_count, value_size)


class _Residuals(NamedTuple):
    spans: jax.Array
    #: The queries, keys and values.
    operands: tuple[jax.Array, ...]
    outputs: jax.Array
    logsumexps: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(target: CpuTarget, sizes: AttentionSizes, spans: jax.Array, operands: tuple[jax.Array, ...]) -> jax.Array:
    return _attend_fwd(target, sizes, spans, operands)[0]


def _attend_fwd(
    target: CpuTarget, sizes: AttentionSizes, spans: jax.Array, operands: tuple[jax.Array, ...]
) -> tuple[jax.Array, _Residuals]:
    outputs, logsumexps = AttentionForward(target, sizes)(spans, *operands)
    return outputs, _Residuals(spans, operands, outputs, logsumexps)


def _attend_bwd(
    target: CpuTarget, sizes: AttentionSizes, residuals: _Residuals, cotangent: jax.Array
) -> tuple[None, tuple[jax.Array, ...]]:
    spans, deltas = residuals.spans, (cotangent * residuals.outputs).sum(-1)
    cotangents = AttentionBackward(target, sizes)(spans, *residuals.operands, cotangent, residuals.logsumexps, deltas)
    if sizes.key_head_count < sizes.head_count:
        cotangents[1:] = [x.reshape(len(x), sizes.key_head_count, -1, x.shape[2]).sum(2) for x in cotangents[1:]]
    # The kernel leaves padding rows uninitialized.
    valid_counts = (spans[:, field].sum() for field in (_QUERY_COUNT, _KEY_COUNT, _KEY_COUNT))
    pairs = zip(cotangents, valid_counts, strict=True)
    return None, tuple(where_rows(jnp.arange(len(rows)) < valid_count, rows, 0) for rows, valid_count in pairs)


_attend.defvjp(_attend_fwd, _attend_bwd)


def compute_attention(
    target: CpuTarget,
    query_layout: SequenceLayout,
    key_layout: SequenceLayout,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    is_causal: bool,
    window: int | None = None,
) -> jax.Array:
    """`softmax(queries @ keys.T) @ values` for each head of each sequence. The arrays are [row, head, size]."""
    fields = query_layout.starts, query_layout.lengths, key_layout.starts, key_layout.lengths
    spans = query_layout.batch.mask_padding(jnp.stack(fields, 1)).astype(np.int32)
    sizes = AttentionSizes(
        sequence_count=len(spans),
        query_capacity=query_layout.capacity,
        key_capacity=key_layout.capacity,
        max_key_count=key_layout.width,
        head_count=queries.shape[1],
        key_head_count=keys.shape[1],
        key_size=queries.shape[2],
        value_size=values.shape[2],
        is_causal=is_causal,
        window=window,
    )
    # Without any query, even row 0 is uninitialized.
    return query_layout.refill_padding(
        query_layout.mask_padding(_attend(target, sizes, spans, (queries, keys, values)))
    )
