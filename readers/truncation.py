"""Truncated backpropagation through time: sequences run end to end in batch slots, and are served in windows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from cntk_layers.readers.columns import Column, Rows, join_rows, slice_rows
from cntk_layers.readers.cursor import Cursor
from cntk_layers.readers.errors import make_read_error


@dataclasses.dataclass
class _ActiveSequence:
    """The sequence that a batch slot is in the middle of."""

    position: int
    rows: list[Rows]
    steps_done: int = 0
    #: Where its last piece was in the previous minibatch, or -1.
    previous_index: int = -1


class BatchSlots:
    """Every partition follows all the batch slots and serves some, so one checkpoint fits all workers."""

    def __init__(self, cursor: Cursor, length: int, origin: str) -> None:
        self._cursor, self._length, self._origin = cursor, length, origin
        self._active: dict[int, _ActiveSequence] = {}
        #: The ends of the sweeps that some batch slot has yet to finish.
        self._sweep_ends: list[int] = []

    def state(self) -> list[int]:
        return [
            number
            for slot, active in sorted(self._active.items())
            for number in (slot, active.position, active.steps_done)
        ]

    def restore(self, position: int, state: Sequence[int]) -> None:
        saved_slots = {int(start): (int(slot), int(done)) for slot, start, done in np.reshape(state, (-1, 3))}
        self._active, self._sweep_ends = {}, []
        self._cursor.seek(min(saved_slots, default=position))
        while self._cursor.position < position and (sequence := self._next_sequence(position)):
            if sequence.position in saved_slots:
                slot, sequence.steps_done = saved_slots[sequence.position]
                self._active[slot] = sequence

    def previous_indices(self) -> list[int]:
        """For each batch slot of `state`, where its last piece was in this partition's last minibatch."""
        return [active.previous_index for _, active in sorted(self._active.items())]

    def continue_from(self, previous_indices: Sequence[int]) -> None:
        for (_, sequence), index in zip(sorted(self._active.items()), previous_indices, strict=False):
            sequence.previous_index = int(index)

    def take(
        self, size: int, partition: tuple[int, int], stop_at_sweep_end: bool
    ) -> tuple[list[Column], np.ndarray, bool]:
        """The next window of this partition's batch slots, what each piece continues, and whether a sweep is done."""
        before = self._cursor.position, {slot: dataclasses.replace(active) for slot, active in self._active.items()}
        sweep_ends = list(self._sweep_ends)
        try:
            return self._take(max(size // self._length, partition[0]), partition, stop_at_sweep_end)
        except BaseException:
            self._cursor.seek(before[0])
            self._active, self._sweep_ends = before[1], sweep_ends
            raise

    def _take(
        self, count: int, partition: tuple[int, int], stop_at_sweep_end: bool
    ) -> tuple[list[Column], np.ndarray, bool]:
        pieces: list[list[Rows]] = []
        continues = []
        # If the minibatch has shrunk, the batch slots beyond it finish their sequences and take no more.
        for slot in sorted({*range(count), *self._active}):
            remaining_steps = self._length
            while remaining_steps:
                sequence = self._active.pop(slot, None)
                if sequence is None and slot < count and not (stop_at_sweep_end and self._sweep_ends):
                    sequence = self._next_sequence()
                if sequence is None:
                    break
                start, stop = sequence.steps_done, min(sequence.steps_done + remaining_steps, len(sequence.rows[0]))
                previous, sequence.previous_index = sequence.previous_index, -1
                if slot % partition[0] == partition[1]:
                    sequence.previous_index = len(pieces)
                    pieces.append([slice_rows(rows, start, stop) for rows in sequence.rows])
                    continues.append(previous)
                remaining_steps, sequence.steps_done = remaining_steps - (stop - start), stop
                if stop < len(sequence.rows[0]):
                    self._active[slot] = sequence
        oldest = min((sequence.position for sequence in self._active.values()), default=self._cursor.position)
        ends_sweep = any(end <= oldest for end in self._sweep_ends)
        self._sweep_ends = [end for end in self._sweep_ends if end > oldest]
        lengths = np.array([len(piece[0]) for piece in pieces])
        columns = [Column.of(join_rows(parts), lengths) for parts in zip(*pieces, strict=True)]
        return columns, np.array(continues), ends_sweep

    def _next_sequence(self, before: float = np.inf) -> _ActiveSequence | None:
        while (position := self._cursor.position) < before:
            columns, ends_sweep = self._cursor.take(1)
            if ends_sweep:
                self._sweep_ends.append(self._cursor.position)
            if columns:
                lengths = [len(column.rows) for column in columns]
                if len(set(lengths)) > 1:
                    cause = f"truncation_length needs all streams of a sequence to have one length, got {lengths}"
                    raise make_read_error(self._origin, None, cause)
                return _ActiveSequence(position, [column.rows for column in columns])
            if self._cursor.position == position:
                break
        return None
