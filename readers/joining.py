"""Several deserializers as one: the first sets the order, and the others are looked up by key."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from cntk_layers.readers.columns import Chunk, Column, ReadContext, compute_offsets
from cntk_layers.readers.deserializer import Deserializer
from cntk_layers.readers.errors import format_count, make_read_error
from cntk_layers.readers.threads import stop_if_cancelled
from cntk_layers.readers.user import UserChunks, UserDeserializer


def as_one_deserializer(deserializers: Any, cached_chunk_count: int) -> Deserializer:
    parts = list(deserializers) if isinstance(deserializers, (list, tuple)) else [deserializers]
    if not parts or not all(isinstance(part, (Deserializer, UserDeserializer)) for part in parts):
        raise TypeError(
            f"expected a deserializer, such as CTFDeserializer(...), or a list of them, got {deserializers!r}"
        )
    if any(isinstance(part, UserDeserializer) for part in parts):
        if len(parts) > 1:
            raise ValueError("a UserDeserializer has no keys, so it cannot be combined with other deserializers")
        return UserChunks(parts[0])
    if any(parts[0].broadcasts):
        raise ValueError("a stream with broadcast=True follows the first deserializer, so it cannot be part of it")
    return parts[0] if len(parts) == 1 else Joined(parts, cached_chunk_count)


class _Keyed:
    """A deserializer whose chunks all have keys, of which the latest stay in memory."""

    def __init__(self, deserializer: Deserializer, cached_chunk_count: int) -> None:
        self.deserializer, self._cache_capacity = deserializer, cached_chunk_count
        self._cache: dict[int, Chunk] = {}
        self._counts: dict[int, int] = {}

    def read(self, number: int, context: ReadContext) -> Chunk:
        chunk = self._read(number, context)
        if chunk.keys is not None:
            return chunk
        for earlier in range(number):
            if earlier not in self._counts:
                self._read(earlier, context)
        first = sum(self._counts[earlier] for earlier in range(number))
        return dataclasses.replace(chunk, keys=np.arange(first, first + len(chunk), dtype=np.uint64))

    def _read(self, number: int, context: ReadContext) -> Chunk:
        stop_if_cancelled()
        chunk = self._cache.pop(number) if number in self._cache else self.deserializer.read_chunk(number, context)
        self._cache[number], self._counts[number] = chunk, len(chunk)
        if len(self._cache) > self._cache_capacity:
            del self._cache[next(iter(self._cache))]
        return chunk


class _Index:
    """Where each key of a deserializer is."""

    def __init__(self, part: _Keyed, context: ReadContext) -> None:
        self.part = part
        keys, usable = [], []
        for number in range(part.deserializer.count_chunks(context)):
            chunk = part.read(number, context)
            keys.append(np.asarray(chunk.keys))
            usable.append(np.ones(len(chunk), bool) if chunk.usable is None else chunk.usable)
        self._chunk_offsets = compute_offsets([len(flags) for flags in usable])
        self._indices = np.flatnonzero(np.concatenate(usable))
        self._keys: np.ndarray = np.concatenate(keys)[self._indices]
        self._sort()
        repeats = self._keys[1:][self._keys[1:] == self._keys[:-1]]
        if len(repeats):
            cause = f"the key {repeats[0]} has several sequences, so this deserializer must come first"
            raise make_read_error(part.deserializer.origin, None, cause)

    def __len__(self) -> int:
        return len(self._keys)

    def _sort(self) -> None:
        order = np.argsort(self._keys, kind="stable")
        self._keys, self._indices = self._keys[order], self._indices[order]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The index of each key among all sequences, or -1."""
        if not len(self):
            return np.full(len(keys), -1)
        if self._keys.dtype == object:
            keys = keys if keys.dtype == object else keys.astype(str).astype(object)
        elif keys.dtype == object:
            self._keys = self._keys.astype(str).astype(object)
            self._sort()
        matches = np.minimum(np.searchsorted(self._keys, keys), len(self) - 1)
        return np.where(self._keys[matches] == keys, self._indices[matches], -1)

    def read_columns(self, indices: np.ndarray, context: ReadContext) -> list[Column]:
        order = np.argsort(indices, kind="stable")
        bounds = np.searchsorted(indices[order], self._chunk_offsets)
        pieces = [
            self.part.read(number, context).take(
                indices[order[bounds[number] : bounds[number + 1]]] - self._chunk_offsets[number]
            )
            for number in np.flatnonzero(np.diff(bounds)).tolist() or [0]
        ]
        inverse_order, streams = np.argsort(order), zip(*(piece.columns for piece in pieces), strict=True)
        return [Column.join_any(parts, context).take(inverse_order) for parts in streams]


class Joined(Deserializer):
    def __init__(self, parts: Sequence[Deserializer], cached_chunk_count: int) -> None:
        for part in parts:
            part.check_keys_are_unique()
        self._first = _Keyed(parts[0], 0)
        self._others = [_Keyed(part, cached_chunk_count) for part in parts[1:]]
        self._indexes: list[_Index] = []
        self._matched: dict[int, int] = {}
        self.origin = " + ".join(part.origin for part in parts)
        self.streams = [stream for part in parts for stream in part.streams]
        self.max_sequence_length = min(filter(None, (part.max_sequence_length for part in parts)), default=None)
        self.has_frames, self.shuffle_passes = parts[0].has_frames, parts[0].shuffle_passes

    def count_chunks(self, context: ReadContext) -> int:
        self._indexes = self._indexes or [_Index(other, context) for other in self._others]
        return self._first.deserializer.count_chunks(context)

    def read_chunk(self, number: int, context: ReadContext) -> Chunk:
        chunk = self._first.read(number, context)
        assert chunk.keys is not None
        usable = np.ones(len(chunk), bool) if chunk.usable is None else chunk.usable
        indices = [index.find(chunk.keys) for index in self._indexes]
        for index, matches in zip(self._indexes, indices, strict=True):
            if len(absent := chunk.keys[usable & (matches < 0)]):
                context.log.warn(
                    f"{self._first.deserializer.origin}: dropped {format_count(len(absent), 'sequence')} "
                    f"that {index.part.deserializer.origin} lacks, such as key {absent[0]}"
                )
            usable = usable & (matches >= 0)
        usable_indices = np.flatnonzero(usable)
        chunk = chunk if usable.all() else chunk.take(usable_indices)
        self._count_matches(number, chunk, context)
        columns, usable = list(chunk.columns), np.ones(len(chunk), bool)
        for index, matches in zip(self._indexes, indices, strict=True):
            columns += self._align_columns(
                chunk, index.part.deserializer, index.read_columns(matches[usable_indices], context), usable, context
            )
        return Chunk(columns, chunk.keys, usable=usable)

    def _count_matches(self, number: int, chunk: Chunk, context: ReadContext) -> None:
        """Once every chunk has been read, say how much of the other deserializers is never used."""
        self._matched[number] = len(chunk)
        if len(self._matched) == self._first.deserializer.count_chunks(context):
            for index in self._indexes:
                if (unused := len(index) - sum(self._matched.values())) > 0:
                    origin = index.part.deserializer.origin
                    context.log.warn(
                        f"{origin}: dropped {format_count(unused, 'sequence')} that another deserializer lacks"
                    )

    def _align_columns(
        self, first: Chunk, other: Deserializer, columns: list[Column], usable: np.ndarray, context: ReadContext
    ) -> list[Column]:
        """Broadcast along the first deserializer, and check that speech has a label for each frame."""
        assert first.keys is not None
        first_name = self.streams[0].name
        lengths, broadcasts = first.columns[0].lengths, other.broadcasts or [False] * len(columns)
        for position, (stream, column) in enumerate(zip(other.streams, columns, strict=True)):
            if broadcasts[position]:
                repeated = Column(column.rows).take(np.repeat(compute_offsets(column.lengths)[:-1], lengths))
                columns[position] = Column.of(repeated.rows, lengths, column.expand)
            elif other.has_frames and self.has_frames and (stream.is_sparse or self.streams[0].is_sparse):
                for bad in np.flatnonzero((column.lengths != lengths) & usable):
                    counts = f"{column.lengths[bad]} frames of '{stream.name}' and {lengths[bad]} of '{first_name}'"
                    context.log.skip(make_read_error(self.origin, None, f"utterance '{first.keys[bad]}' has {counts}"))
                    usable[bad] = False
        return columns
