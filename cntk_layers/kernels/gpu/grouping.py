"""Arranges flat rows by time step, for groups of `SLOT_COUNT` sequences of similar lengths.

A sequence never changes slots, so groups are independent. The groups' time steps lie end to end, which takes at most
one longest sequence of padding for each slot.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.gpu.target import SLOT_COUNT
from cntk_layers.ragged import take


class SequenceBounds(NamedTuple):
    """The fields of a `SequenceLayout`, except that a padding sequence has length 0."""

    starts: jax.Array
    lengths: jax.Array
    sequence_of_row: jax.Array
    #: A static upper bound on `lengths`, or 0.
    step_capacity: int


class SequenceGroups(NamedTuple):
    #: [groups, 2]: each group's first time step in `rows`, and its number of time steps.
    step_ranges: jax.Array
    #: [time steps, SLOT_COUNT]. An inactive slot has row 0.
    rows: jax.Array
    #: For each row, its index in the flattened `rows`. That of a padding row is out of bounds.
    position_of_row: jax.Array


def group_sequences(sequences: SequenceBounds, is_reversed: bool) -> SequenceGroups:
    """The longest sequences come first, so that the last thread blocks to start finish soon."""
    starts, lengths, sequence_of_row = sequences.starts, sequences.lengths, sequences.sequence_of_row
    rows = jnp.arange(len(sequence_of_row), dtype=np.int32)
    max_length = sequences.step_capacity or len(rows)
    order = jnp.argsort(lengths, descending=True)
    step_counts = take(lengths, order[::SLOT_COUNT])
    first_steps = step_counts.cumsum() - step_counts
    total_steps = min(max_length * len(step_counts), len(rows) // SLOT_COUNT + max_length)

    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    group, slot = jnp.divmod(take(ranks, sequence_of_row), SLOT_COUNT)
    steps = rows - take(starts, sequence_of_row)
    if is_reversed:
        steps = take(lengths, sequence_of_row) - 1 - steps
    position_count = total_steps * SLOT_COUNT
    positions = jnp.where(rows < lengths.sum(), (take(first_steps, group) + steps) * SLOT_COUNT + slot, position_count)
    row_table = jnp.zeros(position_count, np.int32).at[positions].set(rows, mode="drop")
    # Whatever the lengths are, the kernel stays within its arrays.
    first_steps = first_steps.clip(0, total_steps - 1)
    step_ranges = jnp.stack([first_steps, step_counts.clip(0, total_steps - first_steps)], 1)
    return SequenceGroups(step_ranges, row_table.reshape(total_steps, SLOT_COUNT), positions)
