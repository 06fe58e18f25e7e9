"""CNTK's text format: cuts a file into chunks, and groups lines into sequences."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

import numpy as np
from cntk_layers.readers.columns import (
    Chunk,
    Column,
    OneHot,
    ReadContext,
    Rows,
    compute_offsets,
    join_rows,
    make_one_hot_rows,
)
from cntk_layers.readers.ctf_lines import Fault, Field, Lines, find_aliases, parse_block
from cntk_layers.readers.deserializer import CHUNK_BYTES, Deserializer
from cntk_layers.readers.errors import make_read_error
from cntk_layers.readers.streams import (
    StreamDefsLike,
    StreamInformation,
    check_alias,
    check_stream_definitions,
    get_length_limit,
    make_stream_information,
)
from cntk_layers.readers.text import BLOCK_BYTES, TextFile
from cntk_layers.readers.threads import parallel_map

type _Path = str | os.PathLike[str]

_PEEK_BYTES = 4096
#: More threads than this only queue for the GIL.
_MAX_THREAD_COUNT = 4


class CTFDeserializer(Deserializer):
    """Reads a CTF file, whose lines look like `7 |words 12:1 |position 0.5 2`.

    Args:
        filename: A path, or a list of paths that are read as one data set; each file has its own sequence ids.
        streams: A `StreamDefs`. Each stream needs `field`, its name in the file, and `shape`, that of one step.
    """

    def __init__(self, filename: _Path | Sequence[_Path], streams: StreamDefsLike) -> None:
        paths = [filename] if isinstance(filename, (str, bytes)) or not isinstance(filename, Sequence) else filename
        if not paths:
            raise ValueError("CTFDeserializer needs at least one file, but its list is empty")
        definitions = check_stream_definitions(streams, "CTFDeserializer")
        self.streams = [make_stream_information(name, definition) for name, definition in definitions.items()]
        self._fields = [
            Field(check_alias(stream.name, definition.get("stream_alias")), stream.dimension, stream.is_sparse)
            for stream, definition in zip(self.streams, definitions.values(), strict=True)
        ]
        if len({field.alias for field in self._fields}) < len(self._fields):
            raise ValueError(f"two streams read the same field: {[field.alias for field in self._fields]}")
        self.max_sequence_length = get_length_limit(definitions)
        self._file = TextFile(paths[0])
        self._later_files = [CTFDeserializer(path, streams) for path in paths[1:]]
        self.origin = self._file.name + (f" (first of {len(paths)} files)" if self._later_files else "")
        self._chunk_bytes = CHUNK_BYTES
        self._closed_ids = _ClosedIds()

    @functools.cached_property
    def _has_ids(self) -> bool:
        for offset, block in self._file.blocks(size=_PEEK_BYTES):
            lines = parse_block(block, offset, [])
            if not lines.has_bad_id.all():
                return bool(lines.has_id[~lines.has_bad_id][0])
            if len(lines.offsets):
                return True
        raise make_read_error(self._file.name, None, "the file has no data")

    @functools.cached_property
    def _bounds(self) -> list[int]:
        bounds = [0]
        while bounds[-1] < self._file.size:
            bounds.append(self._find_next_sequence_start(bounds[-1] + self._chunk_bytes))
        return bounds

    def _find_next_sequence_start(self, start: int) -> int:
        current = None
        for offset, block in self._file.blocks(start, size=_PEEK_BYTES):
            lines = parse_block(block, offset, [])
            # What comes first may be the tail of a line.
            may_start = (lines.offsets > start + 3) & (lines.has_id | (not self._has_ids))
            if self._has_ids and may_start.any():
                current = lines.ids[may_start][0] if current is None else current
                may_start &= lines.ids != current
            if may_start.any():
                return int(lines.offsets[may_start][0])
        return self._file.size

    @functools.cached_property
    def _later_chunks(self) -> list[tuple[CTFDeserializer, int]]:
        """For each chunk after those of the first file, its file's deserializer and its index in that file."""
        return [(file, index) for file in self._later_files for index in range(file._count_own_chunks())]

    def _count_own_chunks(self) -> int:
        _ = self._has_ids
        return len(self._bounds) - 1

    def count_chunks(self, context: ReadContext) -> int:
        return self._count_own_chunks() + len(self._later_chunks)

    def read_chunk(self, number: int, context: ReadContext) -> Chunk:
        own_count = self._count_own_chunks()
        file, index = (self, number) if number < own_count else self._later_chunks[number - own_count]
        return file._read_own_chunk(index, context)

    def _read_own_chunk(self, number: int, context: ReadContext) -> Chunk:
        start, stop = self._bounds[number : number + 2]
        threads = min(context.threads, _MAX_THREAD_COUNT, 1 + (stop - start) // BLOCK_BYTES)
        _raise_mmap_threshold()
        blocks = self._file.blocks(start, stop)
        parts = parallel_map(lambda block: parse_block(block[1], block[0], self._fields), blocks, threads)
        part_starts = compute_offsets([len(part.offsets) for part in parts])
        lines = _join_lines(parts, part_starts)
        first_lines = self._find_first_lines(lines)
        keys = lines.ids.take(first_lines) if self._has_ids else None
        if self._has_ids:
            self._check_ids(number, lines, first_lines)
        cuts = np.searchsorted(first_lines, part_starts).tolist()

        def join_column(index: int) -> Column:
            rows, sample_lines = zip(*(part.samples[index] for part in parts), strict=True)
            # How many samples come before each sequence, found block by block.
            sample_offsets, done = [], 0
            for own, base, first, last in zip(sample_lines, part_starts, cuts, cuts[1:], strict=False):
                sample_offsets.append(np.searchsorted(own, (first_lines[first:last] - base).astype(own.dtype)) + done)
                done += len(own)
            return _make_column(self.streams[index], rows, np.diff(np.concatenate([*sample_offsets, [done]])))

        columns = parallel_map(join_column, range(len(self.streams)), threads)
        return Chunk(columns, keys, usable=self._skip_bad_sequences(lines, first_lines, columns, context))

    def _find_first_lines(self, lines: Lines) -> np.ndarray:
        if not self._has_ids:
            cause = "this line has a sequence id, but the first data line has none; give the first line an id too"
            lines.faults.append(Fault(np.flatnonzero(lines.has_id), lambda _: cause))
            return np.arange(len(lines.offsets))
        if lines.has_id.all():
            starts = np.append(True, lines.ids[1:] != lines.ids[:-1])[: len(lines.ids)]
        else:
            starts, ids = lines.has_id.copy(), lines.ids[lines.has_id]
            starts[np.flatnonzero(starts)[1:]] = ids[1:] != ids[:-1]
            starts[0] = True
        return np.flatnonzero(starts)

    def _check_ids(self, chunk: int, lines: Lines, first_lines: np.ndarray) -> None:
        named = first_lines[lines.has_id[first_lines]]
        repeated_lines = named[self._closed_ids.find_repeats(chunk, lines.ids[named])]
        fix = "put the lines of a sequence together, and give each sequence its own id"
        ids = lines.ids[repeated_lines]
        lines.faults.append(Fault(repeated_lines, lambda k: f"sequence id {ids[k]} is used twice; {fix}"))

    def _skip_bad_sequences(
        self, lines: Lines, first_lines: np.ndarray, columns: list[Column], context: ReadContext
    ) -> np.ndarray | None:
        """Report the first fault of each sequence, in the order of the file."""

        def find_sequences(numbers: np.ndarray) -> np.ndarray:
            return np.searchsorted(first_lines, numbers, side="right") - 1

        usable, faults = np.ones(len(first_lines), bool), list(lines.faults)
        for fault in faults:
            usable[find_sequences(fault.lines)] = False
        # A sequence without the stream that counts has no size. The source drops those, and says so.
        size_stream_masks = [
            column.lengths > 0 for it, column in zip(self.streams, columns, strict=True) if it.defines_mb_size
        ]
        checked = usable & size_stream_masks[0] if size_stream_masks and size_stream_masks[0].any() else usable
        for field, column in zip(self._fields, columns, strict=True):
            absent = first_lines[(column.lengths == 0) & checked]
            faults.append(Fault(absent, functools.partial(self._explain_absence, field, lines.offsets[absent])))
        bad_lines = np.concatenate([fault.lines for fault in faults])
        if not len(bad_lines):
            return None
        bounds = compute_offsets([len(fault.lines) for fault in faults])
        order = np.argsort(bad_lines, kind="stable")
        sequences, firsts = np.unique(find_sequences(bad_lines[order]), return_index=True)
        for entry in order[firsts]:
            which = np.searchsorted(bounds, entry, side="right") - 1
            cause = faults[which].describe(entry - bounds[which])
            context.log.skip(self._file.error(int(lines.offsets[bad_lines[entry]]), cause))
        usable[sequences] = False
        if self._has_ids:
            # A line whose id is unreadable may as well be the first of the next sequence.
            usable[find_sequences(np.flatnonzero(lines.has_bad_id) + 1)] = False
        return usable

    def _explain_absence(self, field: Field, offsets: np.ndarray, which: int) -> str:
        _, block = next(self._file.blocks(int(offsets[which]), size=_PEEK_BYTES))
        aliases = ", ".join(find_aliases(block.splitlines()[0])[:10]) or "none"
        return (
            f"the sequence that starts here has no sample of stream '{field.alias}'; this line has {aliases}. "
            "Add the sample, or set field= to the name that the file uses"
        )


@functools.cache
def _raise_mmap_threshold() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of mapping fresh pages for each.

    Faulting in the parser's scratch arrays would otherwise take as long as parsing.
    """
    np.empty(31 * 2**20, np.uint8)


def _make_column(stream: StreamInformation, parts: Sequence[Rows], lengths: np.ndarray) -> Column:
    if stream.is_sparse:
        one_hot = OneHot(stream.sample_shape)
        if all(isinstance(part, np.ndarray) for part in parts):
            return Column.of(join_rows(parts), lengths, one_hot)
        parts = [make_one_hot_rows(part, stream.dimension) if isinstance(part, np.ndarray) else part for part in parts]
    rows = join_rows(parts)
    return Column.of(rows.reshape((len(rows), *stream.sample_shape)), lengths)


def _join_lines(parts: list[Lines], starts: np.ndarray) -> Lines:
    """Everything but the samples."""
    return Lines(
        np.concatenate([part.offsets for part in parts]),
        np.concatenate([part.has_id for part in parts]),
        np.concatenate([part.has_bad_id for part in parts]),
        np.concatenate([part.ids for part in parts]),
        [],
        [
            Fault(it.lines + start, it.describe)
            for part, start in zip(parts, starts, strict=False)
            for it in part.faults
        ],
    )


class _ClosedIds:
    """The ids of the chunks read so far. They are kept as runs of consecutive ids, usually one to a chunk."""

    def __init__(self) -> None:
        self._runs: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def find_repeats(self, chunk: int, ids: np.ndarray) -> np.ndarray:
        """Which ids came earlier in this chunk, or in a chunk that was first read before it."""
        if not len(ids):
            return np.zeros(0, bool)
        distinct, firsts = np.unique(ids, return_index=True)
        is_new = np.ones(len(distinct), bool)
        gaps = np.flatnonzero(np.diff(distinct) > 1)
        self._runs.setdefault(chunk, (distinct[np.append(0, gaps + 1)], distinct[np.append(gaps, -1)]))
        for other, (lows, highs) in self._runs.copy().items():
            if other == chunk:
                break
            if lows[0] <= distinct[-1] and distinct[0] <= highs[-1]:
                is_new &= np.searchsorted(lows, distinct, side="right") == np.searchsorted(highs, distinct)
        is_repeat = np.ones(len(ids), bool)
        is_repeat[firsts[is_new]] = False
        return is_repeat
