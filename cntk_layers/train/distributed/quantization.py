"""Sums the workers' gradients at 1, 2, 4 or 8 bits for each value. The quantization error is added to the next step.

A gradient is split into columns, each with its own quantization levels. Every worker is assigned a shard of the
columns: it sums all workers' values for that shard, quantizes the sum again, and broadcasts it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.train.distributed.flat_layout import FlatLayout
from cntk_layers.train.distributed.workers import WORKER_AXIS, WorkerGroup

BIT_COUNTS = (1, 2, 4, 8)


def quantize_columns(columns: jax.Array, bit_count: int) -> tuple[jax.Array, jax.Array]:
    """Return a code for each value, and the quantization levels of each column along the last axis."""
    if bit_count == 1:
        is_nonnegative = columns >= 0
        means = [(columns * mask).sum(-1) / jnp.maximum(mask.sum(-1), 1) for mask in (~is_nonnegative, is_nonnegative)]
        return is_nonnegative.astype(np.uint8), jnp.stack(means, -1).astype(columns.dtype)
    clip_bound = 4 * jnp.sqrt(jnp.mean(columns**2, -1, keepdims=True))
    scaled = (columns + clip_bound) / jnp.where(clip_bound > 0, 2 * clip_bound / (2**bit_count - 1), 1)
    return jnp.clip(jnp.floor(scaled), 0, 2**bit_count - 1).astype(np.uint8), clip_bound


def dequantize_columns(codes: jax.Array, levels: jax.Array, bit_count: int) -> jax.Array:
    """The approximate inverse of `quantize_columns`."""
    if bit_count == 1:
        return jnp.where(codes, levels[..., 1:], levels[..., :1])
    return (codes.astype(levels.dtype) + 0.5) * (2 * levels / (2**bit_count - 1)) - levels


def _get_bit_shifts(bit_count: int) -> np.ndarray:
    return np.arange(0, 8, bit_count, dtype=np.uint8)


def _encode_bytes(codes: jax.Array, levels: jax.Array, bit_count: int) -> list[jax.Array]:
    """Encode `[shard, column, ...]` as `[shard, byte]`."""
    shard_count, shifts = len(codes), _get_bit_shifts(bit_count)
    codes = codes.reshape(shard_count, -1)
    codes = jnp.pad(codes, [(0, 0), (0, -codes.shape[1] % len(shifts))]).reshape(shard_count, -1, len(shifts))
    return [
        (codes << shifts).sum(-1, np.uint8),
        jax.lax.bitcast_convert_type(levels, np.uint8).reshape(shard_count, -1),
    ]


def _decode_bytes(raw_codes: jax.Array, raw_levels: jax.Array, like: jax.Array, bit_count: int) -> jax.Array:
    shard_count, (_, column_count, length) = len(raw_codes), like.shape
    codes = ((raw_codes[..., None] >> _get_bit_shifts(bit_count)) & (2**bit_count - 1)).reshape(shard_count, -1)[
        :, : column_count * length
    ]
    levels = jax.lax.bitcast_convert_type(
        raw_levels.reshape(shard_count, column_count, -1, like.dtype.itemsize), like.dtype
    )
    return dequantize_columns(codes.reshape(shard_count, column_count, length), levels, bit_count)


def get_column_length(shape: Sequence[int]) -> int:
    """A column is the last axis, or a whole convolution filter, whose last axis is too short to amortize its levels."""
    return math.prod(shape[1:] if len(shape) > 2 else shape[-1:])


class _Residuals(NamedTuple):
    """The accumulated quantization errors, with one array for each column length."""

    gradient_errors: list[jax.Array | np.ndarray]
    sum_errors: list[jax.Array | np.ndarray]


class QuantizedAllReduce:
    """Called by all workers with their flat gradients, it returns the same estimate of the sum to each."""

    def __init__(self, group: WorkerGroup, layout: FlatLayout, bit_count: int) -> None:
        self._shard_count, self._bit_count, self._dtype = group.size, bit_count, layout.dtype
        self._collective = group.compile_collective(self._compute_sum)
        #: The ranges of the flat vector, by column length.
        self._segments: dict[int, list[range]] = collections.defaultdict(list)
        offset = 0
        for parameter in layout.parameters:
            size = math.prod(parameter.shape)
            self._segments[get_column_length(parameter.shape)].append(range(offset, offset + size))
            offset += size
        self.reset_residuals()

    def reset_residuals(self) -> None:
        shard_shapes = [
            (-(-sum(map(len, segments)) // (length * self._shard_count)), length)
            for length, segments in self._segments.items()
        ]
        self._residuals = _Residuals(
            [np.zeros((self._shard_count, *shape), self._dtype) for shape in shard_shapes],
            [np.zeros((1, *shape), self._dtype) for shape in shard_shapes],
        )

    def __call__(self, vector: jax.Array | np.ndarray) -> jax.Array:
        total, self._residuals = self._collective(vector, self._residuals)
        return total

    def _compute_sum(self, vector: jax.Array, residuals: _Residuals) -> tuple[jax.Array, _Residuals]:
        gradients = []
        for segments, errors in zip(self._segments.values(), residuals.gradient_errors, strict=True):
            values = jnp.concatenate([vector[segment.start : segment.stop] for segment in segments])
            gradients.append(jnp.pad(values, (0, errors.size - len(values))).reshape(errors.shape) + errors)
        shards, gradient_errors = self._exchange_quantized(
            gradients, lambda x: jax.lax.all_to_all(x, WORKER_AXIS, 0, 0)
        )
        sums = [shard.sum(0, keepdims=True) + error for shard, error in zip(shards, residuals.sum_errors, strict=True)]
        totals, sum_errors = self._exchange_quantized(sums, lambda x: jax.lax.all_gather(x[0], WORKER_AXIS))
        values_at_offset: dict[int, jax.Array] = {}
        for segments, total in zip(self._segments.values(), totals, strict=True):
            split_values = jnp.split(total.ravel(), np.cumsum(list(map(len, segments))))
            values_at_offset.update(zip((segment.start for segment in segments), split_values, strict=False))
        total = jnp.concatenate([values_at_offset[offset] for offset in sorted(values_at_offset)])
        return total, _Residuals([*gradient_errors], [*sum_errors])

    def _exchange_quantized(
        self, arrays: Sequence[jax.Array], collective: Callable[[jax.Array], jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Pass `arrays` through `collective` as one message. Return the received arrays and the quantization errors."""
        fields, errors = [], []
        for array in arrays:
            codes, levels = quantize_columns(array, self._bit_count)
            fields += _encode_bytes(codes, levels, self._bit_count)
            errors.append(array - dequantize_columns(codes, levels, self._bit_count))
        offsets = np.cumsum([field.shape[1] for field in fields])[:-1]
        received = jnp.split(collective(jnp.concatenate(fields, 1)), offsets, 1)
        triples = zip(received[::2], received[1::2], arrays, strict=True)
        return [_decode_bytes(codes, levels, like, self._bit_count) for codes, levels, like in triples], errors
