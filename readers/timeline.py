"""Lays a deserializer's sequences end to end, sweep after sweep, and copies them out in slabs.

A slab holds many minibatches in the order of serving, so that a minibatch is a mere slice of it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from cntk_layers.readers.columns import Chunk, Column, ReadContext, compute_offsets
from cntk_layers.readers.deserializer import Deserializer
from cntk_layers.readers.errors import ReadError, format_count, make_read_error
from cntk_layers.readers.shuffling import cntk_permutation, permutation
from cntk_layers.readers.threads import stop_if_cancelled

SLAB_BYTES = 4 * 2**20
#: Without shuffling there is no window, and only a file of up to this many chunks stays in memory.
UNSHUFFLED_CACHE_CHUNK_COUNT = 8


@dataclasses.dataclass
class Slab:
    #: The position, in samples since the start, of each sequence and of the end of the last.
    positions: np.ndarray
    #: Only the sequences that are served: those of the reader's partition that could be decoded.
    columns: list[Column]
    #: For each entry of `positions`, how many served sequences come before it. None if all are served.
    served_before: np.ndarray | None
    ends_sweep: bool

    def __len__(self) -> int:
        return len(self.positions) - 1

    def served(self, start: int, stop: int) -> list[Column]:
        """What is served of these sequences; an empty list if nothing is."""
        if self.served_before is not None:
            start, stop = int(self.served_before[start]), int(self.served_before[stop])
        return [column.slice(start, stop) for column in self.columns] if stop > start else []


@dataclasses.dataclass
class _Stage:
    """Part of a sweep, drawn from the chunks that are in memory together."""

    chunks: list[Chunk]
    #: For each sequence in turn: its chunk, its index there, and its size.
    chunk_indices: np.ndarray
    indices: np.ndarray
    sizes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Shuffle:
    seed: int
    window_in_chunks: int
    window_in_samples: int


class Timeline:
    def __init__(
        self, deserializer: Deserializer, context: ReadContext, shuffle: Shuffle | None, frame_mode: bool
    ) -> None:
        self._deserializer, self._context, self._shuffle, self._frame_mode = deserializer, context, shuffle, frame_mode
        self._cache: dict[int, Chunk] = {}
        #: Samples and sequences in a sweep, once one has been gone through.
        self._sweep_size: tuple[int, int] | None = None
        self._slab_sequences = 16
        #: The latest minibatch size. Reading ahead is of little use unless it covers whole minibatches.
        self.minibatch_size = 1

    def slabs(
        self, start: int, max_samples: int, max_sweeps: int, partitions: int = 1, partition: int = 0
    ) -> Iterator[Slab]:
        """From the first sequence that starts at `start` or later, to the limit."""
        sweep = position = sequences = failed_in_a_row = 0
        while True:
            if self._sweep_size and start > position and self._deserializer.is_repeatable:
                whole_sweeps = (start - position) // self._sweep_size[0]
                sweep += whole_sweeps
                position += whole_sweeps * self._sweep_size[0]
                sequences += whole_sweeps * self._sweep_size[1]
            if sweep >= max_sweeps:
                return
            sweep_start = position, sequences
            context = dataclasses.replace(self._context, seed=self._context.seed + sweep)
            for stage, is_last in self._iterate_stages(sweep):
                positions = compute_offsets(stage.sizes) + position
                done = int(np.searchsorted(positions[:-1], start))
                end = int(np.searchsorted(positions[:-1], min(max_samples, 2**63 - 1)))
                while done < end:
                    stop = min(done + self._next_slab_length(positions[done:]), end)
                    is_served = np.arange(sequences + done, sequences + stop) % partitions == partition
                    requested_count = np.count_nonzero(is_served)
                    columns = self._gather(stage, done, is_served, context)
                    failed_in_a_row = 0 if is_served.any() else failed_in_a_row + int(requested_count)
                    served_before = None if is_served.all() else compute_offsets(is_served)
                    yield Slab(positions[done : stop + 1], columns, served_before, is_last and stop == len(stage.sizes))
                    done = stop
                position, sequences = int(positions[-1]), sequences + len(stage.sizes)
                if position >= max_samples:
                    return
            if failed_in_a_row >= sequences - sweep_start[1]:
                raise make_read_error(self._deserializer.origin, None, "there is no sequence to read")
            self._sweep_size = position - sweep_start[0], sequences - sweep_start[1]
            sweep += 1

    def _next_slab_length(self, positions: np.ndarray) -> int:
        in_minibatch = int(np.searchsorted(positions, min(int(positions[0]) + self.minibatch_size, 2**63 - 1)))
        return max(self._slab_sequences, min(in_minibatch, 8 * self._slab_sequences))

    @functools.cached_property
    def _chunk_count(self) -> int:
        return self._deserializer.count_chunks(self._context)

    @functools.cached_property
    def _window(self) -> int:
        if self._shuffle is None:
            return 1
        window = self._shuffle.window_in_chunks
        if not window and self._chunk_count > 1:
            window = -(-self._shuffle.window_in_samples // max(int(_get_sizes(self._read(0)).sum()), 1))
        return max(min(window, self._chunk_count), 1)

    def _iterate_stages(self, sweep: int) -> Iterator[tuple[_Stage, bool]]:
        """Each stage that has sequences, and whether it is the last such."""
        pending = None
        for stage in self._iterate_all_stages(sweep):
            if len(stage.sizes):
                if pending:
                    yield pending, False
                pending = stage
        if pending:
            yield pending, True

    def _iterate_all_stages(self, sweep: int) -> Iterator[_Stage]:
        """The window moves by one chunk a stage. A chunk gives an equal shard to each stage that it stays for.

        Shards that would fall before the first stage or after the last go to those stages.
        """
        count, window = self._chunk_count, self._window
        seed = self._shuffle.seed + sweep if self._shuffle else None
        numbers = range(count) if seed is None else permutation(count, seed, 0).tolist()
        resident: collections.deque[tuple[Chunk, np.ndarray]] = collections.deque(maxlen=window)
        for stage_index, number in enumerate(numbers):
            chunk = self._load(number)
            if seed is None:
                order = np.arange(len(chunk))
            elif count == 1:
                order = cntk_permutation(len(chunk), seed, self._deserializer.shuffle_passes)
            else:
                order = np.arange(len(chunk)) if count == window else permutation(len(chunk), seed, 1, number)
            resident.append((chunk, order))
            if len(resident) < window:
                continue
            shards = []
            for age, (_, order) in zip(range(window - 1, -1, -1), resident, strict=True):
                first = 0 if stage_index == window - 1 else len(order) * age // window
                shards.append(order[first : None if stage_index == count - 1 else len(order) * (age + 1) // window])
            chunks = [chunk for chunk, _ in resident]
            chunk_indices = np.repeat(
                np.arange(window, dtype=np.min_scalar_type(window)), [len(shard) for shard in shards]
            )
            indices = np.concatenate(shards)
            sizes = np.concatenate([_get_sizes(chunk)[shard] for chunk, shard in zip(chunks, shards, strict=True)])
            if seed is not None and count > 1:
                mixed = permutation(len(indices), seed, 2, stage_index)
                chunk_indices, indices, sizes = chunk_indices[mixed], indices[mixed], sizes[mixed]
            yield _Stage(chunks, chunk_indices, indices, sizes)

    def _load(self, number: int) -> Chunk:
        stop_if_cancelled()
        chunk = self._cache[number] if number in self._cache else self._read(number)
        cache_capacity = self._window if self._shuffle else UNSHUFFLED_CACHE_CHUNK_COUNT
        if self._chunk_count <= cache_capacity and self._deserializer.is_repeatable:
            self._cache[number] = chunk
        return chunk

    def _read(self, number: int) -> Chunk:
        """A chunk with only the sequences to serve, and their sizes."""
        deserializer = self._deserializer
        chunk = deserializer.read_chunk(number, self._context)
        longest = np.max([column.lengths for column in chunk.columns], axis=0)
        sizes = longest if chunk.sizes is None else chunk.sizes
        for stream, column in zip(deserializer.streams, chunk.columns, strict=True):
            if stream.defines_mb_size:
                sizes = column.lengths
        usable = np.ones(len(chunk), bool) if chunk.usable is None else chunk.usable
        limit = deserializer.max_sequence_length or np.inf
        for is_dropped, reason in (
            (sizes == 0, "with no sample that counts towards the minibatch size"),
            (longest > limit, f"longer than max_sequence_length={limit}"),
        ):
            if dropped := int(np.count_nonzero(is_dropped & usable)):
                part = f" in chunk {number}" * (self._chunk_count > 1)
                self._context.log.warn(
                    f"{deserializer.origin}: dropped {format_count(dropped, 'sequence')}{part} {reason}"
                )
                usable = usable & ~is_dropped
        chunk = Chunk(chunk.columns, sizes=sizes)
        if not usable.all():
            chunk = chunk.take(np.flatnonzero(usable))
        return self._as_frames(chunk) if self._frame_mode else chunk

    def _as_frames(self, chunk: Chunk) -> Chunk:
        origin, lengths = self._deserializer.origin, [column.lengths for column in chunk.columns]
        if not self._deserializer.has_frames and np.max(lengths, initial=0) > 1:
            cause = f"frame_mode needs sequences of one sample, but one has {np.max(lengths)}; set frame_mode=False"
            raise make_read_error(origin, None, cause)
        if np.ptp(lengths, axis=0).any():
            raise make_read_error(origin, None, "frame_mode needs all streams of a sequence to have the same length")
        columns = [Column(column.rows, None, column.expand) for column in chunk.columns]
        return Chunk(columns, sizes=np.broadcast_to(1, len(columns[0])))

    def _gather(self, stage: _Stage, start: int, is_served: np.ndarray, context: ReadContext) -> list[Column]:
        """Copy out the served sequences from `start` on. Those that cannot be expanded are cleared in `is_served`."""
        served = np.flatnonzero(is_served)
        if not len(served):
            return []
        chunk_indices, indices = stage.chunk_indices[start + served], stage.indices[start + served]
        by_chunk = np.argsort(chunk_indices, kind="stable")
        runs = np.split(by_chunk, np.flatnonzero(np.diff(chunk_indices[by_chunk])) + 1)
        groups = [(stage.chunks[chunk_indices[run[0]]], indices[run]) for run in runs]
        inverse_order = np.empty_like(by_chunk)
        inverse_order[by_chunk] = np.arange(len(by_chunk))
        columns = []
        failures: dict[int, ReadError] = {}
        for index in range(len(self._deserializer.streams)):
            parts = [chunk.columns[index].take(chunk_rows) for chunk, chunk_rows in groups]
            column = parts[0] if len(parts) == 1 else Column.join_any(parts, context).take(inverse_order)
            column, errors = column.expanded(context)
            failures.update(errors)
            columns.append(column)
        for failed in sorted(failures):
            context.log.skip(failures[failed])
            is_served[served[failed]] = False
        if failures:
            columns = [column.take(np.flatnonzero(is_served[served])) for column in columns]
        fitting = SLAB_BYTES * len(is_served) // max(sum(column.nbytes for column in columns), 1)
        self._slab_sequences = max(min(fitting, 16 * self._slab_sequences, 2**18), 16 * context.threads)
        return columns


def _get_sizes(chunk: Chunk) -> np.ndarray:
    assert chunk.sizes is not None
    return chunk.sizes
