"""Dot-product attention on flat rows, as batched matmuls whose memory follows the sequences' own lengths.

Sequences of similar lengths are padded to the longest. Otherwise the keys are cut into tiles that each belong to one
sequence, and the queries are processed in chunks, so that memory is linear in the number of rows. With a sliding
window, each tile of queries reads only the keys within its reach, so that time is linear too.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.ops.structured.tables import as_sequences
from cntk_layers.ragged import Rows, SequenceLayout, take, where_rows

# Padding to the longest sequence is used if it multiplies neither side's rows by more than this factor,
_MAX_PADDING_FACTOR = 4
# or if no padded array has more than this many elements.
_SMALL_ARRAY_SIZE = 2**22
_MIN_TILE_SIZE, _MAX_TILE_SIZE, _QUERY_CHUNK_SIZE = 16, 256, 128


class _Mask(NamedTuple):
    """Which keys of its own sequence a query sees."""

    is_causal: bool
    window: int | None


def compute_attention(query: Rows, key: Rows, value: Rows, is_causal: bool, window: int | None = None) -> jax.Array:
    """Return one row for each query. A query that has no key gets zeros."""
    query = Rows(query.data, as_sequences(query.layout))
    sequence_count, head_count = key.layout.batch.capacity, query.shape[0]
    query_width, key_width = get_width(query.layout), get_width(key.layout)
    mask = _Mask(is_causal, window)
    if (group_size := head_count // key.shape[0]) > 1:
        key, value = (Rows(jnp.repeat(x.data, group_size, 1), x.layout) for x in (key, value))
    if window:
        tile_size = _choose_tile_size(key.layout, window)
        key_count = tile_size + (window - 1) * (1 if is_causal else 2)
        if key_count < key_width:
            return _attend_banded(query, key, value, mask, tile_size, key_count, window)
    is_uniform = has_similar_lengths(query.layout, key.layout)
    largest_matrix = max(query_width, key_width) * max(min(query_width, key_width), query.shape[1], value.shape[1])
    if is_uniform or sequence_count * head_count * largest_matrix <= _SMALL_ARRAY_SIZE:
        return _attend_padded(query, key, value, mask)
    return _attend_tiled(query, key, value, mask)


def has_similar_lengths(queries: SequenceLayout, keys: SequenceLayout) -> bool:
    """Whether padding all sequences to the longest takes little more memory."""
    return all(
        keys.batch.capacity * get_width(layout) <= _MAX_PADDING_FACTOR * (layout.capacity + get_width(layout))
        for layout in (queries, keys)
    )


def get_width(layout: SequenceLayout) -> int:
    return layout.width or 1


class _Spans(NamedTuple):
    """Consecutive time steps of some sequences, as arrays [spans, steps]."""

    steps: jax.Array
    rows: jax.Array
    is_valid: jax.Array

    def gather_rows(self, data: jax.Array) -> jax.Array:
        """Return [spans, heads, steps, size]. Invalid steps are zero, so no NaN crosses between sequences."""
        return where_rows(self.is_valid, take(data, jnp.where(self.is_valid, self.rows, 0)), 0).swapaxes(1, 2)


def make_spans(layout: SequenceLayout, sequences: jax.Array, first_steps: jax.Array | int, size: int) -> _Spans:
    """A sequence index past the minibatch's end gives an empty span."""
    steps = jnp.reshape(first_steps, (-1, 1)) + jnp.arange(size, dtype=np.int32)
    lengths = jnp.where(sequences < layout.batch.count, layout.lengths.at[sequences].get(mode="clip"), 0)
    return _Spans(steps, layout.starts.at[sequences].get(mode="clip")[:, None] + steps, steps < lengths[:, None])


def _get_visibility(queries: _Spans, keys: _Spans, mask: _Mask) -> jax.Array:
    """Return [spans, 1, queries, keys]."""
    is_visible = queries.is_valid[:, :, None] & keys.is_valid[:, None]
    distances = queries.steps[:, :, None] - keys.steps[:, None]
    if mask.is_causal:
        is_visible &= distances >= 0
    if mask.window:
        is_visible &= abs(distances) < mask.window
    return is_visible[:, None]


def _compute_logits(queries: jax.Array, keys: jax.Array, is_visible: jax.Array) -> jax.Array:
    return jnp.where(is_visible, queries @ keys.mT, jnp.finfo(queries.dtype).min)


def _attend_padded(query: Rows, key: Rows, value: Rows, mask: _Mask) -> jax.Array:
    layout, sequences = query.layout, jnp.arange(key.layout.batch.capacity, dtype=np.int32)
    queries, keys = (make_spans(x.layout, sequences, 0, get_width(x.layout)) for x in (query, key))
    means = _attend_spans(query, key, value, queries, keys, mask)
    return take(means, layout.sequence_of_row * get_width(layout) + layout.step_of_row)


def _attend_spans(query: Rows, key: Rows, value: Rows, queries: _Spans, keys: _Spans, mask: _Mask) -> jax.Array:
    """Return a row for each step of each of `queries`."""
    operands = queries.gather_rows(query.data), keys.gather_rows(key.data), keys.gather_rows(value.data)
    return _attend_dense(*operands, _get_visibility(queries, keys, mask)).swapaxes(1, 2).reshape(-1, *value.shape)


@jax.custom_vjp
def _attend_dense(queries: jax.Array, keys: jax.Array, values: jax.Array, is_visible: jax.Array) -> jax.Array:
    return _attend_dense_fwd(queries, keys, values, is_visible)[0]


class _DenseResiduals(NamedTuple):
    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    weights: jax.Array
    means: jax.Array
    has_visible_key: jax.Array


def _attend_dense_fwd(
    queries: jax.Array, keys: jax.Array, values: jax.Array, is_visible: jax.Array
) -> tuple[jax.Array, _DenseResiduals]:
    weights = jax.nn.softmax(_compute_logits(queries, keys, is_visible))
    means = weights @ values
    return means, _DenseResiduals(queries, keys, values, weights, means, is_visible.any(-1))


def _attend_dense_bwd(residuals: _DenseResiduals, cotangent: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    """The softmax's sum over keys equals a sum over the means' few elements, which saves passes over the weights."""
    queries, keys, values, weights, means, has_visible_key = residuals
    logit_cotangent = weights * (cotangent @ values.mT - (cotangent * means).sum(-1, keepdims=True))
    # The mask also makes XLA store these transposed. Its batched matmul is slow when it must transpose the left side.
    queries, cotangent = (jnp.where(has_visible_key[:, :, None], x.mT, 0) for x in (queries, cotangent))
    return logit_cotangent @ keys, (queries @ logit_cotangent).mT, (cotangent @ weights).mT, None


_attend_dense.defvjp(_attend_dense_fwd, _attend_dense_bwd)


def _choose_tile_size(layout: SequenceLayout, max_size: int = _MAX_TILE_SIZE) -> int:
    mean_length = -(-layout.capacity // layout.batch.capacity)
    return max(1 << (min(mean_length, max_size, _MAX_TILE_SIZE) - 1).bit_length(), _MIN_TILE_SIZE)


class _Tiling(NamedTuple):
    """Sequences cut into tiles of equal size."""

    sequence_of_tile: jax.Array
    first_step_of_tile: jax.Array
    first_tile_of_sequence: jax.Array


def _make_tiling(layout: SequenceLayout, tile_size: int) -> _Tiling:
    # Only the last tile of each sequence is partial, which bounds the number of tiles.
    tiles = jnp.arange(layout.batch.capacity + layout.capacity // tile_size, dtype=np.int32)
    tile_counts = layout.batch.mask_padding(-(-layout.lengths // tile_size))
    tile_ends = tile_counts.cumsum()
    sequence_of_tile = jnp.searchsorted(tile_ends, tiles, side="right", method="scan_unrolled")
    first_tiles = tile_ends - tile_counts
    return _Tiling(
        sequence_of_tile, (tiles - first_tiles.at[sequence_of_tile].get(mode="clip")) * tile_size, first_tiles
    )


def _attend_banded(
    query: Rows, key: Rows, value: Rows, mask: _Mask, tile_size: int, key_count: int, window: int
) -> jax.Array:
    """Self-attention, in which a tile of `tile_size` queries sees at most `key_count` consecutive keys."""
    layout = query.layout
    sequence_of_tile, first_steps, first_tiles = _make_tiling(layout, tile_size)
    queries = make_spans(layout, sequence_of_tile, first_steps, tile_size)
    keys = make_spans(key.layout, sequence_of_tile, jnp.maximum(first_steps - (window - 1), 0), key_count)
    means = _attend_spans(query, key, value, queries, keys, mask)
    return take(means, take(first_tiles, layout.sequence_of_row) * tile_size + layout.step_of_row)


def _attend_tiled(query: Rows, key: Rows, value: Rows, mask: _Mask) -> jax.Array:
    sequence_count, tile_size = key.layout.batch.capacity, _choose_tile_size(key.layout)
    sequence_of_tile, first_key_steps, _ = _make_tiling(key.layout, tile_size)
    keys = make_spans(key.layout, sequence_of_tile, first_key_steps, tile_size)
    key_tiles, value_tiles = keys.gather_rows(key.data), keys.gather_rows(value.data)
    chunk_size = min(get_width(query.layout), _QUERY_CHUNK_SIZE)

    def sum_by_sequence(terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, sequence_of_tile, sequence_count, indices_are_sorted=True)

    # The backward pass recomputes each chunk's logits instead of storing all of them.
    @jax.checkpoint
    def attend_chunk(output: jax.Array, first_step: jax.Array) -> tuple[jax.Array, None]:
        queries = make_spans(query.layout, sequence_of_tile, first_step, chunk_size)
        is_visible = _get_visibility(queries, keys, mask)
        logits = _compute_logits(queries.gather_rows(query.data), key_tiles, is_visible)
        maxima = jax.ops.segment_max(jax.lax.stop_gradient(logits).max(-1), sequence_of_tile, sequence_count, True)
        shifts = maxima.at[sequence_of_tile].get(mode="fill", fill_value=0)[..., None]
        weights = jnp.exp(jnp.where(is_visible, logits - shifts, -jnp.inf))
        totals = sum_by_sequence(weights.sum(-1, keepdims=True))
        means = sum_by_sequence(weights @ value_tiles) / jnp.where(totals == 0, 1, totals)
        targets = make_spans(query.layout, jnp.arange(sequence_count, dtype=np.int32), first_step, chunk_size)
        rows = jnp.where(targets.is_valid, targets.rows, len(output))
        return output.at[rows].add(means.swapaxes(1, 2), mode="drop"), None

    output = jnp.zeros((query.layout.capacity, *value.shape), value.data.dtype)
    first_steps = jnp.arange(0, get_width(query.layout), chunk_size, dtype=np.int32)
    return query.layout.refill_padding(jax.lax.scan(attend_chunk, output, first_steps)[0])
