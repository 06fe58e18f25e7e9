"""Lays chosen steps of each sequence out as the rows of a table, for dynamic programming."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.ragged import Layout, SequenceLayout

_NARROWEST = 16
_UNROLL_FACTOR = 4


def round_up_table_width(needed: Any) -> int:
    """A power of two, so that few widths are ever compiled."""
    return max(1 << (int(needed) - 1).bit_length(), _NARROWEST)


def as_sequences(layout: Layout) -> SequenceLayout:
    """The layout itself, or one in which each item of a batch is a sequence of one step."""
    if isinstance(layout, SequenceLayout):
        return layout
    rows = layout.mask_padding(jnp.arange(layout.capacity, dtype=np.int32))
    return SequenceLayout(layout.capacity, layout.count, layout, jnp.ones_like(rows), rows, rows, jnp.zeros_like(rows))


def build_step_table(
    values: jax.Array, chosen: jax.Array, layout: SequenceLayout, width: int, fill: Any
) -> tuple[Any, Any]:
    """[sequences, width]: each sequence's chosen values, then `fill`; and their counts, which are 0 for padding."""
    chosen &= layout.valid
    before = jnp.cumsum(chosen, dtype=np.int32) - chosen
    columns = jnp.where(chosen, before - before[layout.starts[layout.sequence_of_row]], width)
    table = jnp.full((layout.batch.capacity, width), fill, values.dtype)
    counts = jax.ops.segment_sum(chosen.astype(np.int32), layout.segment_ids, layout.batch.capacity, True)
    return table.at[layout.sequence_of_row, columns].set(values, mode="drop"), counts


def iterate_steps[State](
    step_count: jax.Array, step_capacity: int, run_step: Callable[[jax.Array, State], State], state: State
) -> State:
    """Run steps 0 to `step_count - 1`. If `step_capacity` is not 0, it also runs the steps up to that."""
    if step_capacity:
        return jax.lax.fori_loop(np.int32(0), np.int32(step_capacity), run_step, state, unroll=_UNROLL_FACTOR)
    return jax.lax.fori_loop(jnp.zeros_like(step_count), step_count, run_step, state)
