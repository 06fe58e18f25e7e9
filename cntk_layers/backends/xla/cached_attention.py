"""The attention of a decoding step. It reads the cache in chunks, so its cost follows the number of keys so far."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.ragged import RowSelection, take, where_rows


class _PartialSoftmax(NamedTuple):
    """The sums over the keys so far, with weights exp(logit - `maxima`). Arrays are [row, key head, group, size]."""

    maxima: jax.Array
    weight_sums: jax.Array
    value_sums: jax.Array


def attend_to_cache(
    queries: jax.Array, keys: jax.Array, values: jax.Array, selection: RowSelection, chunk_size: int
) -> jax.Array:
    """`Backend.attend_to_cache`, for `chunk_size` keys at a time."""
    row_count, column_count = selection.indices.shape
    grouped_queries = queries.reshape(row_count, keys.shape[1], -1, keys.shape[2])
    chunk_size, dtype = min(chunk_size, column_count), jnp.promote_types(queries.dtype, np.float32)

    def add_chunk(index: jax.Array | int, partial: _PartialSoftmax) -> _PartialSoftmax:
        columns = selection.starts[:, None] + index * chunk_size + jnp.arange(chunk_size, dtype=np.int32)
        is_valid = columns < selection.stop
        cache_rows = jnp.where(is_valid, jnp.take_along_axis(selection.indices, columns, 1, mode="clip"), 0)
        logits = jnp.einsum("rhgd,rkhd->rhgk", grouped_queries, take(keys, cache_rows)).astype(dtype)
        logits = jnp.where(is_valid[:, None, None], logits, -jnp.inf)
        maxima = jnp.maximum(partial.maxima, logits.max(-1, keepdims=True))
        weights, scale = jnp.exp(logits - maxima), jnp.exp(partial.maxima - maxima)
        value_sums = jnp.einsum("rhgk,rkhd->rhgd", weights, where_rows(is_valid, take(values, cache_rows), 0))
        weight_sums = partial.weight_sums * scale + weights.sum(-1, keepdims=True)
        return _PartialSoftmax(maxima, weight_sums, partial.value_sums * scale + value_sums)

    zeros = jnp.zeros((*grouped_queries.shape[:3], 1), dtype)
    result = _PartialSoftmax(zeros + jnp.finfo(dtype).min, zeros, zeros.repeat(values.shape[2], -1))
    if chunk_size == column_count:
        result = add_chunk(0, result)
    else:
        result = jax.lax.fori_loop(0, -((selection.starts.min() - selection.stop) // chunk_size), add_chunk, result)
    means = result.value_sums / jnp.where(result.weight_sums == 0, 1, result.weight_sums)
    return means.reshape(*queries.shape[:2], -1).astype(queries.dtype)
