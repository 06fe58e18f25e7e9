"""The attention of a decoding step: one query in each row, over a list of rows of a key-value cache."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.attention import emit_softmax
from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide, find_largest_divisor, round_up
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import Matrix
from cntk_layers.ragged import Rows, RowSelection

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The cost of loading one element of the cache, in multiply-adds.
_LOAD_COST = 8


@dataclasses.dataclass(frozen=True)
class CachedAttention(ParallelKernel):
    """([valid count, stop], starts, indices, queries, keys, values) -> [row, head, value size].

    A task is a range of the heads of one row. It reads each key for all of them, since they are adjacent in memory.
    """

    row_count: int
    max_key_count: int
    head_count: int
    key_head_count: int
    key_size: int
    value_size: int

    @property
    def _tasks_per_row(self) -> int:
        return find_largest_divisor(self.head_count, ceil_divide(self.target.core_count, self.row_count))

    @property
    def _heads_per_task(self) -> int:
        return self.head_count // self._tasks_per_row

    @property
    def task_count(self) -> int:
        return self.row_count * self._tasks_per_row

    @property
    def cost(self) -> int:
        element_count = self.max_key_count // 2 * self.head_count * (self.key_size + self.value_size)
        return _LOAD_COST * self.row_count * element_count

    @property
    def result_shapes(self) -> list[Shape]:
        return [(self.row_count, self.head_count, self.value_size)]

    @property
    def _scratch_strides(self) -> tuple[int, int]:
        """The scratch memory has a row of weights for each head, and then a row of sums for each."""
        width = self.target.vector_width
        return round_up(self.max_key_count, width), round_up(self.value_size, width)

    @property
    def scratch_size(self) -> int:
        return self._heads_per_task * sum(self._scratch_strides)

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        counts, starts, indices, queries, keys, values, outputs = buffers
        (row, part), width, head_count = divmod(task, self._tasks_per_row), builder.vector_width, self._heads_per_task
        first_head, start = part * head_count, starts.load_int32(row)
        key_count = builder.select(row < counts.load_int32(0), counts.load_int32(1) - start, builder.make_index(0))
        weights = Matrix(scratch, self._scratch_strides[0])
        sums = Matrix(weights.get_row(head_count), self._scratch_strides[1])

        def locate_rows(array: Pointer, size: int, first_key: Value) -> list[Pointer]:
            """One row for each element of a vector. The last key stands in for those past it."""
            columns = (start + builder.clip(first_key + key, 0, key_count - 1) for key in range(width))
            cache_rows = (indices.load_int32(row * self.max_key_count + column) for column in columns)
            return [array + cache_row * (self.key_head_count * size) for cache_row in cache_rows]

        def get_key_head(head: Value) -> Value:
            return (first_head + head) // (self.head_count // self.key_head_count)

        def get_own_row(array: Pointer, head: Value, size: int) -> Pointer:
            return array + (row * self.head_count + first_head + head) * size

        def mask_keys(first_key: Value, vector: Value, fill: float) -> Value:
            return builder.select(builder.make_prefix_mask(key_count - first_key), vector, builder.make_constant(fill))

        with builder.for_chunks(key_count, width) as first_key:
            key_rows = locate_rows(keys, self.key_size, first_key)
            with builder.for_range(head_count) as head:
                head_keys = [key + get_key_head(head) * self.key_size for key in key_rows]
                query = get_own_row(queries, head, self.key_size)
                weights.get_row(head)[first_key] = _emit_dot_products(builder, query, head_keys, self.key_size)
        with builder.for_range(head_count) as head:
            emit_softmax(builder, weights.get_row(head), key_count, mask_keys)
        sums.start.fill_zero_vectors(head_count * self._scratch_strides[1])
        with builder.for_chunks(key_count, width) as first_key:
            value_rows = locate_rows(values, self.value_size, first_key)
            with builder.for_range(head_count) as head:
                head_values = [value + get_key_head(head) * self.value_size for value in value_rows]
                head_weights = weights.get_row(head) + first_key
                _add_weighted_rows(builder, sums.get_row(head), head_weights, head_values, self.value_size)
        with builder.for_range(head_count) as head:
            sums.get_row(head).copy_to(get_own_row(outputs, head, self.value_size), self.value_size)


def _load_vector(row: Pointer, offset: Value, size: int) -> Value:
    """Load the elements from `offset` on, without reading past the `size` elements of `row`."""
    return (row + offset).load_prefix(size - offset) if size % row.builder.vector_width else row[offset]


def _emit_dot_products(builder: FunctionBuilder, query: Pointer, keys: Sequence[Pointer], size: int) -> Value:
    """Return a vector with the dot product of `query` and each of `keys`."""
    sums = [builder.zero] * len(keys)
    with builder.for_chunks(size, builder.vector_width, sums) as offset:
        query_part = _load_vector(query, offset, size)
        for index, key in enumerate(keys):
            sums[index] = query_part.multiply_add(_load_vector(key, offset, size), sums[index])
    return functools.reduce(operator.add, builder.transpose_vectors(sums))


def _add_weighted_rows(
    builder: FunctionBuilder, sums: Pointer, weights: Pointer, rows: Sequence[Pointer], size: int
) -> None:
    with builder.for_chunks(size, builder.vector_width) as offset:
        total = sums[offset]
        for index, row in enumerate(rows):
            total = weights.load_broadcast(index).multiply_add(_load_vector(row, offset, size), total)
        sums[offset] = total


def attend_to_cache(
    target: CpuTarget, query: Rows, keys: jax.Array, values: jax.Array, selection: RowSelection
) -> jax.Array:
    """`Backend.attend_to_cache`, for float32 arrays."""
    kernel = CachedAttention(
        target,
        row_count=len(query.data),
        max_key_count=selection.indices.shape[1],
        head_count=query.shape[0],
        key_head_count=keys.shape[1],
        key_size=keys.shape[2],
        value_size=values.shape[2],
    )
    counts = jnp.stack([query.layout.count, selection.stop])
    integers = (array.astype(np.int32) for array in (counts, selection.starts, selection.indices))
    return kernel(*integers, query.data, keys, values)[0]
