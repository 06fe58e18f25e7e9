"""CNTK's binary format: a prefix, the chunks, a header that describes them, and the header's offset.

A chunk has a size for each sequence and then, stream by stream, a record for each sequence:

    dense:  samples, values
    sparse: samples, non-zeros, values, indices, non-zeros of each sample

Everything in a chunk is a whole number of little-endian 32-bit words.
"""

from __future__ import annotations

import dataclasses
import os
import struct
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
from cntk_layers.readers.columns import Chunk, Column, ReadContext, compute_offsets, concatenate_ranges
from cntk_layers.readers.deserializer import CHUNK_BYTES, Deserializer
from cntk_layers.readers.errors import ReadError, make_read_error
from cntk_layers.readers.streams import (
    MAX_DIMENSION,
    StreamDefsLike,
    StreamInformation,
    check_stream_definitions,
    get_declared_shape,
    get_length_limit,
)
from cntk_layers.readers.text import file_size
from cntk_layers.readers.writing import cast_to_finite_float32, make_columns, split_columns

from cntk_layers.files import atomic_write
from cntk_layers.graph.type_aliases import FeedData
from cntk_layers.values import SparseRows

_MAGIC, _VERSION = 0x636E746B5F62696E, 1
_PREFIX, _COUNTS, _FOOTER = struct.Struct("<QI"), struct.Struct("<QII"), struct.Struct("<q")
_STREAM_HEAD, _STREAM_TAIL = struct.Struct("<BI"), struct.Struct("<BI")
_CHUNK_ENTRY = np.dtype([("offset", "<i8"), ("sequences", "<u4"), ("samples", "<u4")])
MAX_NAME_BYTES = 4096


class _CorruptData(Exception):
    """The cause alone; the deserializer adds the file."""


class CBFDeserializer(Deserializer):
    """Reads every stream of a file in CNTK's binary format. The file supplies their shapes and sparsity.

    Args:
        filename: The path of a CBF file, such as `write_cbf` makes.
        streams: Renames or reshapes streams: `StreamDefs(new=StreamDef(field='stored'))`.
    """

    def __init__(self, filename: str | os.PathLike[str], streams: StreamDefsLike | None = None) -> None:
        self.origin, self._path = os.fspath(filename), os.path.join(os.getcwd(), filename)
        size = file_size(self.origin)
        try:
            with open(self._path, "rb") as file:
                self.streams, self._chunks, self._offsets = _read_header(file, size)
        except _CorruptData as error:
            raise make_read_error(self.origin, None, str(error)) from None
        stored = {stream.name: stream for stream in self.streams}
        definitions = check_stream_definitions(streams, "CBFDeserializer") if streams else {}
        self.max_sequence_length = get_length_limit(definitions)
        for name, definition in definitions.items():
            field = definition.get("stream_alias", name)
            if (stream := stored.pop(field, None)) is None:
                raise make_read_error(
                    self.origin, None, f"stream '{name}': no field '{field}' is left among {self.streams}"
                )
            shape = get_declared_shape(name, definition) if "dim" in definition else stream.sample_shape
            if np.prod(shape) != stream.dimension:
                raise make_read_error(
                    self.origin, None, f"stream '{name}' has shape {shape}, but the file has {stream}"
                )
            stream.name, stream.sample_shape = name, shape
            stream.defines_mb_size = bool(definition.get("defines_mb_size"))

    def count_chunks(self, context: ReadContext) -> int:
        return len(self._chunks)

    def read_chunk(self, number: int, context: ReadContext) -> Chunk:
        start, stop = self._offsets[number : number + 2]
        words = np.fromfile(self._path, "<u4", (stop - start) // 4, offset=start)
        position = count = int(self._chunks["sequences"][number])
        columns, usable = [], np.ones(count, bool)
        for stream in self.streams:
            try:
                column, position = _read_stream(words, position, count, stream)
            except _CorruptData as error:
                raise self._make_error(number, f"stream '{stream.name}' {error}") from None
            columns.append(column)
        if position != len(words):
            raise self._make_error(number, f"{4 * (len(words) - position)} bytes are left over; the file is damaged")
        for stream, column in zip(self.streams, columns, strict=True):
            for sequence in _find_sequences_with_bad_indices(column, stream.dimension):
                if usable[sequence]:
                    cause = (
                        f"sequence {sequence + 1} of stream '{stream.name}' has an index beyond {stream.dimension - 1}"
                    )
                    context.log.skip(self._make_error(number, cause))
                usable[sequence] = False
        return Chunk(columns, sizes=words[:count].astype(np.int64), usable=usable)

    def _make_error(self, chunk: int, cause: str) -> ReadError:
        return make_read_error(self.origin, None, f"chunk {chunk + 1}, at byte {self._offsets[chunk]}: {cause}")


def _read_header(file: BinaryIO, size: int) -> tuple[list[StreamInformation], np.ndarray, list[int]]:
    def read(count: int) -> bytes:
        if count > size - file.tell():
            raise _CorruptData(f"the header claims more than the file's {size} bytes hold; it may be cut short")
        return file.read(count)

    def unpack(layout: struct.Struct) -> tuple:
        return layout.unpack(read(layout.size))

    if size < _PREFIX.size or (prefix := unpack(_PREFIX))[0] != _MAGIC:
        raise _CorruptData("this is not a CBF file; for text, use CTFDeserializer")
    if prefix[1] != _VERSION:
        raise _CorruptData(f"this is version {prefix[1]} of CBF, and only version {_VERSION} is known")
    file.seek(size - _FOOTER.size)
    [header] = unpack(_FOOTER)
    file.seek(header if _PREFIX.size <= header <= size - _COUNTS.size else size)
    magic, chunk_count, stream_count = _COUNTS.unpack(file.read(_COUNTS.size).ljust(_COUNTS.size))
    if magic != _MAGIC:
        raise _CorruptData("the header at the end of the file is missing; the file may be cut short")
    streams: dict[str, StreamInformation] = {}
    for number in range(stream_count):
        storage, name_bytes = unpack(_STREAM_HEAD)
        if name_bytes > MAX_NAME_BYTES:
            raise _CorruptData(
                f"stream {number + 1} claims a name of {name_bytes} bytes, over the limit of {MAX_NAME_BYTES}"
            )
        name = read(name_bytes).decode("utf-8-sig", "surrogateescape")
        element, dimension = unpack(_STREAM_TAIL)
        if storage > 1 or element > 1 or not 0 < dimension <= MAX_DIMENSION or name in streams:
            raise _CorruptData(f"the description of stream {number + 1} is damaged")
        streams[name] = StreamInformation(name, number, ("dense", "sparse")[storage], ("f4", "f8")[element], dimension)
    chunks = np.frombuffer(read(chunk_count * _CHUNK_ENTRY.itemsize), _CHUNK_ENTRY)
    if not streams or not chunks["sequences"].any():
        raise _CorruptData("the file has no data")
    offsets = np.append(chunks["offset"].clip(0, size), header)
    least_bytes = 4 * (1 + len(streams)) * chunks["sequences"].astype(np.int64)
    if offsets[0] < _PREFIX.size or (np.diff(offsets) < least_bytes).any():
        raise _CorruptData("the header claims chunks that the file does not hold")
    return list(streams.values()), chunks, offsets.tolist()


def _find_record_starts(words: np.ndarray, position: int, count: int, per_sample: int, per_entry: int) -> np.ndarray:
    """Where each record starts, and the last one ends. `per_entry` is 0 for dense records."""
    head = 2 if per_entry else 1
    view, starts = words.astype(np.uint32, copy=False).data, [position]
    try:
        for done in range(count):
            size = head + view[position] * per_sample + view[position + head - 1] * per_entry
            if done == 0 and position + count * size <= len(words):
                heads = words[position : position + count * size].reshape(count, size)[:, :head]
                if (heads == heads[0]).all():
                    return position + size * np.arange(count + 1)
            starts.append(position := position + size)
    except IndexError:
        position = len(words) + 1
    if position > len(words):
        raise _CorruptData("claims more samples than the chunk holds")
    return np.array(starts)


def _read_stream(words: np.ndarray, position: int, count: int, stream: StreamInformation) -> tuple[Column, int]:
    dtype = np.dtype(stream.dtype).newbyteorder("<")
    width = dtype.itemsize // 4
    sizes = (1, width + 1) if stream.is_sparse else (width * stream.dimension, 0)
    bounds = _find_record_starts(words, position, count, *sizes)
    starts, end = bounds[:-1], int(bounds[-1])
    lengths = words[starts].astype(np.int64)
    shape = (int(lengths.sum()), *stream.sample_shape)
    if not stream.is_sparse:
        is_value = np.ones(end - position, bool)
        is_value[starts - position] = False
        return Column.of(words[position:end][is_value].view(dtype).reshape(shape), lengths), end
    entries = words[starts + 1].astype(np.int64)
    values = words[concatenate_ranges(starts + 2, width * entries)].view(dtype)
    indices = words[concatenate_ranges(starts + 2 + width * entries, entries)].view("<i4")
    indptr = compute_offsets(words[concatenate_ranges(bounds[1:] - lengths, lengths)])
    if (np.diff(indptr[compute_offsets(lengths)]) != entries).any():
        raise _CorruptData("has counts of non-zeros that do not add up")
    return Column.of(SparseRows(indptr, indices, values, shape), lengths), end


def _find_sequences_with_bad_indices(column: Column, dimension: int) -> list[int]:
    if not isinstance(column.rows, SparseRows):
        return []
    bad = np.flatnonzero((column.rows.indices < 0) | (column.rows.indices >= dimension))
    return np.unique(
        np.searchsorted(column.rows.indptr[compute_offsets(column.lengths)], bad, side="right") - 1
    ).tolist()


def write_cbf(
    filename: str | os.PathLike[str], streams: Mapping[str, FeedData], chunk_bytes: int = CHUNK_BYTES
) -> None:
    """Write a CBF file of float32 values.

    Args:
        filename: The output path. An existing file is replaced atomically.
        streams: Maps each stream's name to its data, as for `write_ctf`.
        chunk_bytes: The approximate size of a chunk, the unit of loading and shuffling, in bytes.
    """
    columns = make_columns(streams)
    descriptions = b"".join(_encode_stream_header(name, column) for name, column in columns.items())
    chunks = []
    with atomic_write(filename) as file:
        file.write(_PREFIX.pack(_MAGIC, _VERSION))
        for _, run in split_columns(columns, chunk_bytes):
            sizes = np.max([column.lengths for column in run], axis=0)
            chunks.append((file.tell(), len(sizes), sizes.sum()))
            file.write(sizes.astype("<u4").data)
            for name, column in zip(columns, run, strict=True):
                file.write(_encode_records(name, column).data)
        header = file.tell()
        file.write(_COUNTS.pack(_MAGIC, len(chunks), len(columns)) + descriptions)
        file.write(np.array(chunks, _CHUNK_ENTRY).tobytes() + _FOOTER.pack(header))


def _encode_stream_header(name: str, column: Column) -> bytes:
    text, dimension = name.encode(), np.prod(column.rows.shape[1:], dtype=np.int64)
    if not 0 < len(text) <= MAX_NAME_BYTES or dimension > MAX_DIMENSION:
        raise ValueError(
            f"stream {name!r:.60} needs a name of 1 to {MAX_NAME_BYTES} bytes and a smaller shape than 2**31"
        )
    return _STREAM_HEAD.pack(isinstance(column.rows, SparseRows), len(text)) + text + _STREAM_TAIL.pack(0, dimension)


def _encode_records(name: str, column: Column) -> np.ndarray:
    rows, lengths = column.rows, column.lengths
    if not isinstance(rows, SparseRows):
        values = cast_to_finite_float32(name, rows).astype("<f4", copy=False).reshape(-1).view("<u4")
        return np.insert(values, compute_offsets(lengths)[:-1] * (len(values) // len(rows)), lengths)
    # CNTK hands the indices to routines that expect them sorted and distinct.
    matrix = dataclasses.replace(rows, values=cast_to_finite_float32(name, rows.values)).to_scipy()
    matrix.sum_duplicates()
    entries = np.diff(matrix.indptr[compute_offsets(lengths)]).astype(np.int64)
    bounds = compute_offsets(2 + 2 * entries + lengths)
    starts, words = bounds[:-1], np.empty(bounds[-1], "<u4")
    words[starts], words[starts + 1] = lengths, entries
    words[concatenate_ranges(starts + 2, entries)] = matrix.data.astype("<f4").view("<u4")
    words[concatenate_ranges(starts + 2 + entries, entries)] = matrix.indices
    words[concatenate_ranges(bounds[1:] - lengths, lengths)] = np.diff(matrix.indptr)
    return words
