"""The key-value cache of a decoder. Keys and values are written once and never move: beams share them by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.backend import Backend
from cntk_layers.ragged import RowSelection, SequenceLayout, take

_REORDER_CHUNK_SIZE = 256


def select_sequences(layout: SequenceLayout, items: jax.Array) -> RowSelection:
    """Select all rows of the sequence of each of `items`."""
    width = layout.width or 1
    starts, lengths = take((layout.starts, layout.lengths), items)
    indices = (starts + lengths - width)[:, None] + jnp.arange(width, dtype=np.int32)
    return RowSelection(indices, width - lengths, jnp.asarray(width, np.int32))


def reorder_prefixes(table: jax.Array, sources: jax.Array, length: jax.Array) -> jax.Array:
    """Return `table[sources]` in at least the first `length` columns, in time proportional to `length`.

    The number of columns of `table` must be a result of `round_column_count`.
    """
    if table.shape[1] <= _REORDER_CHUNK_SIZE:
        return take(table, sources)

    def reorder_chunk(index: jax.Array, table: jax.Array) -> jax.Array:
        chunk = jax.lax.dynamic_slice_in_dim(table, index * _REORDER_CHUNK_SIZE, _REORDER_CHUNK_SIZE, 1)
        return jax.lax.dynamic_update_slice_in_dim(table, take(chunk, sources), index * _REORDER_CHUNK_SIZE, 1)

    return jax.lax.fori_loop(0, -(-length // _REORDER_CHUNK_SIZE), reorder_chunk, table)


def round_column_count(column_count: int) -> int:
    """Round up to one partial chunk, or to whole chunks, for `reorder_prefixes`."""
    return column_count if column_count <= _REORDER_CHUNK_SIZE else column_count + -column_count % _REORDER_CHUNK_SIZE


class Cache(NamedTuple):
    """The keys and values of every causal attention, and which of them each hypothesis sees."""

    #: [cache row, head, size]: the prompts' rows, then one for each active hypothesis at each step.
    buffers: list[jax.Array]
    used_row_count: jax.Array
    #: For each hypothesis, the cache row of each of its tokens.
    selection: RowSelection

    def continue_from(self, parents: jax.Array) -> Cache:
        """Make hypothesis i a continuation of hypothesis `parents[i]`, whose new token gets the i-th unused row."""
        indices, starts, stop = self.selection
        new_rows = self.used_row_count + jnp.arange(len(parents), dtype=np.int32)
        indices = jax.lax.dynamic_update_index_in_dim(reorder_prefixes(indices, parents, stop), new_rows, stop, 1)
        return self._replace(selection=RowSelection(indices, take(starts, parents), stop + 1))

    def write_rows(self, buffer_index: int, rows: jax.Array) -> Cache:
        """Store the keys or values of the new tokens, in place."""
        buffers = list(self.buffers)
        buffers[buffer_index] = jax.lax.dynamic_update_slice_in_dim(buffers[buffer_index], rows, self.used_row_count, 0)
        return self._replace(buffers=buffers)

    def select_window(self, window: int | None) -> RowSelection:
        """Select the last `window` tokens of each hypothesis, or all of them."""
        indices, starts, stop = self.selection
        return RowSelection(indices, jnp.maximum(starts, stop - window) if window else starts, stop)


def create_cache(
    backend: Backend, layout: SequenceLayout, prompt_rows: Sequence[jax.Array], items: jax.Array, step_count: int
) -> Cache:
    """Return a cache of `prompt_rows`, with room for `step_count` steps of one hypothesis for each of `items`."""
    row_count = layout.capacity + step_count * len(items)
    specs = [jax.ShapeDtypeStruct((row_count, *rows.shape[1:]), rows.dtype) for rows in prompt_rows]
    pairs = zip(backend.allocate_buffers(specs), prompt_rows, strict=True)
    buffers = [jax.lax.dynamic_update_slice_in_dim(buffer, rows, 0, 0) for buffer, rows in pairs]
    indices, starts, stop = select_sequences(layout, items)
    padding = round_column_count(indices.shape[1] + step_count) - indices.shape[1]
    return Cache(buffers, layout.count, RowSelection(jnp.pad(indices, ((0, 0), (0, padding))), starts, stop))
