"""A position on a timeline, from which runs of whole sequences are taken."""

from __future__ import annotations

import weakref

from cntk_layers.readers.columns import Column
from cntk_layers.readers.errors import ReadLog
from cntk_layers.readers.threads import ReadAhead
from cntk_layers.readers.timeline import Slab, Timeline


class Cursor:
    def __init__(self, timeline: Timeline, log: ReadLog, max_samples: int, max_sweeps: int) -> None:
        self._timeline, self._log, self._limits = timeline, log, (max_samples, max_sweeps)
        self.position = 0
        self._partition = (1, 0)
        self._slabs: ReadAhead[Slab] | None = None
        self._slab: Slab | None = None
        self._index = 0

    def seek(self, position: int) -> None:
        """Stop reading ahead. The next `take` starts again from here."""
        if self._slabs:
            self._stop_reading()
        self.position, self._slabs, self._slab = position, None, None

    def take(
        self, size: int, partition: tuple[int, int] = (1, 0), stop_at_sweep_end: bool = False
    ) -> tuple[list[Column], bool]:
        """This partition's part of the sequences that fit in `size`, and whether they end a sweep.

        At least one sequence is taken for each partition. After an error or an interrupt, the position is as it was.
        """
        start = self.position
        if partition != self._partition:
            self.seek(start)
            self._partition = partition
        try:
            return self._take(size, stop_at_sweep_end)
        except BaseException:
            self.seek(start)
            raise

    def _take(self, size: int, stop_at_sweep_end: bool) -> tuple[list[Column], bool]:
        pieces, ends_sweep, limit, required_count = [], False, None, self._partition[0]
        self._timeline.minibatch_size = size
        while slab := self._get_current_slab():
            first = self._index
            limit = limit or min(int(slab.positions[first]) + size, 2**63 - 1)
            fitting = int(slab.positions.searchsorted(limit, "right")) - 1
            stop = self._index = max(fitting, first, min(first + required_count, len(slab)))
            self.position, required_count = int(slab.positions[stop]), required_count - (stop - first)
            if piece := slab.served(first, stop):
                pieces.append(piece)
            if stop < len(slab):
                break
            ends_sweep |= slab.ends_sweep
            if (self.position >= limit and required_count <= 0) or (ends_sweep and stop_at_sweep_end):
                break
        columns = pieces[0] if len(pieces) == 1 else [Column.join(parts) for parts in zip(*pieces, strict=True)]
        return columns, ends_sweep

    def _get_current_slab(self) -> Slab | None:
        if self._slab is None or self._index == len(self._slab):
            if self._slabs is None or self._slabs.survived_fork:
                self._slabs = ReadAhead(self._timeline.slabs(self.position, *self._limits, *self._partition))
                self._stop_reading = weakref.finalize(self, self._slabs.close)
            try:
                self._slab, self._index = self._slabs.next(), 0
            finally:
                self._log.issue_warnings()
        return self._slab
