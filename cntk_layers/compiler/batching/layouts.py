"""Encodes a minibatch's layouts as integer arrays of fixed capacity, and decodes them in a traced program."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from cntk_layers.compiler.batching.capacity import Capacity, RequiredCapacity
from cntk_layers.graph.variable import Variable
from cntk_layers.ragged import Layout, SequenceLayout


class LayoutSize(NamedTuple):
    """The unpadded size of a layout group in one minibatch."""

    row_count: int
    lengths: np.ndarray | None = None
    continues: np.ndarray | None = None
    row_limit: int = 0
    #: The input, or the label of the instruction, that determined this size. Errors name it.
    origin: Variable | str | None = None

    @property
    def sequence_count(self) -> int:
        return self.row_count if self.lengths is None else len(self.lengths)

    @property
    def required_capacity(self) -> RequiredCapacity:
        if self.lengths is None:
            return RequiredCapacity(self.row_count)
        max_length = int(self.lengths.max(initial=0))
        is_ragged = max_length * len(self.lengths) != self.row_count
        return RequiredCapacity(self.row_count, max_length, is_ragged, self.row_limit)


def pad_rows(rows: np.ndarray, capacity: int) -> np.ndarray:
    """Append copies of row 0, up to `capacity` rows."""
    if len(rows) == capacity:
        return rows
    padded = np.empty((capacity, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    padded[len(rows) :] = rows[0] if len(rows) else 0
    return padded


def compute_row_order(
    starts: np.ndarray, lengths: np.ndarray, sequence_of_row: np.ndarray, step_of_row: np.ndarray, step_count: int
) -> np.ndarray:
    """Return the row at each position, where batch slot n has positions [n * step_count, (n + 1) * step_count).

    Rows fill the slots in order. A sequence that overflows a slot runs its first time steps at the start of the next
    slot and the rest at the end of its own (McNaughton's rule), so no slot has a gap.
    """
    overflow = np.maximum(starts % step_count + lengths - step_count, 0)
    return starts[sequence_of_row] + (step_of_row + overflow[sequence_of_row]) % lengths[sequence_of_row]


def encode_layout(
    size: LayoutSize, required: RequiredCapacity, capacity: Capacity, sequence_capacity: int, unroll_factor: int
) -> list[ArrayLike]:
    """Return a layout as integer arrays, in the order that `decode_layout` reads them."""
    arrays: list[ArrayLike] = [(size.row_count,)]
    if (lengths := size.lengths) is None:
        return arrays
    starts = lengths.cumsum() - lengths
    sequence_of_row = np.arange(len(lengths)).repeat(lengths)
    step_of_row = np.arange(size.row_count) - starts[sequence_of_row]
    arrays += [pad_rows(lengths, sequence_capacity), pad_rows(starts, sequence_capacity)]
    arrays += [pad_rows(sequence_of_row, capacity.row_count), pad_rows(step_of_row, capacity.row_count)]
    if size.continues is not None:
        arrays.append(pad_rows(size.continues, sequence_capacity))
    if capacity.slot_count:
        step_count = required.count_time_steps(capacity.slot_count, unroll_factor)
        row_order = compute_row_order(starts, lengths, sequence_of_row, step_of_row, max(step_count, 1))
        arrays += [(step_count,), pad_rows(row_order, capacity.row_count)]
    return arrays


def decode_layout(
    read_integers: Callable[[int], jax.Array], capacity: Capacity, batch: Layout | None, is_continued: bool
) -> Layout:
    """Invert `encode_layout`. `read_integers(n)` returns the next n integers."""
    count = read_integers(1)[0]
    if batch is None:
        return Layout(capacity.row_count, count)
    sizes = batch.capacity, batch.capacity, capacity.row_count, capacity.row_count
    layout = SequenceLayout(capacity.row_count, count, batch, *map(read_integers, sizes))  # type: ignore[arg-type]
    layout.width, layout.slot_count, layout.step_capacity = capacity.width, capacity.slot_count, capacity.step_count
    if is_continued:
        layout.continues = read_integers(batch.capacity)
    if capacity.slot_count:
        layout.step_count, layout.row_order = read_integers(1)[0], read_integers(capacity.row_count)
    return layout
