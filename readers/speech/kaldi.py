"""Kaldi archives. `kaldi_native_io` decodes each entry, once its header has been checked against the file.

The library would run a command that a table names, so it only ever gets an absolute path and an offset.
"""

from __future__ import annotations

import functools
import mmap
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from cntk_layers.readers.errors import ReadError, make_read_error, quote_excerpt
from cntk_layers.readers.speech.utterances import BadUtterance, Utterance, Utterances, describe_error, get_only_stream
from cntk_layers.readers.streams import StreamDefsLike
from cntk_layers.readers.text import TextFile, file_size, find_file

from cntk_layers.extras import require

_KEY = re.compile(rb"(?:\xef\xbb\xbf)?\s*+([^\s\0]{1,4096})[ \t]")
_BLANK = re.compile(rb"\s*+")
_TEXT_ENTRY = re.compile(rb"[ \t]*+(?:(\[)(?:[^\]\0\r]++|\r++\n)*+\]|[0-9 \t]*+\r*+(?:\n|\Z))")
_LOCATION = re.compile(r"(.+?)(?::([0-9]{1,18}))?(?:\[([0-9:,]{1,50})\])?")
_INDEX_RANGE = re.compile(r"([0-9]+):([0-9]+)")
#: A range may end this many rows past the entry's last one, since segment times are rounded.
_ROW_TOLERANCE = 3
#: For each binary type: the layout of its sizes, and its bytes per element and per column.
_BINARY_TYPES = {
    b"FM ": ("<xixi", 4, 0),
    b"DM ": ("<xixi", 8, 0),
    b"FV ": ("<xi", 4, 0),
    b"DV ": ("<xi", 8, 0),
    b"CM ": ("<8xii", 1, 8),
    b"CM2 ": ("<8xii", 2, 0),
    b"CM3 ": ("<8xii", 1, 0),
    b"\4": ("<i", 5, 0),
}


class KaldiDeserializer(Utterances):
    """Reads one stream from Kaldi tables, keyed by utterance. It needs the 'kaldi' extra.

    Features are `StreamDef(shape=40, scp='feats.scp')`, with `context` and `broadcast` as for HTK.
    Frame labels are `StreamDef(shape=2000, is_sparse=True, scp='ali.ark')`. A name that ends in
    .scp or starts with `scp:` is a list of entries; any other is an archive.

    Args:
        streams: A `StreamDefs` of one stream with `scp` and `shape`. Each utterance is a sequence of frames.
    """

    def __init__(self, streams: StreamDefsLike) -> None:
        require("kaldi_native_io", "kaldi")
        name, definition, paths = get_only_stream(streams, "KaldiDeserializer", "scp", "context", "broadcast")
        super().__init__(name, definition, paths, (utterance for path in paths for utterance in _read_table(path)))


def _read_table(name: str) -> Iterator[Utterance]:
    kind, path = re.fullmatch(r"(?:(ark|scp)(?:,[a-z]+)*:)?(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    is_list = kind == "scp" if kind else path.lower().endswith(".scp")
    return (_read_scp if is_list else _read_archive)(TextFile(path))


def _map_file(path: str) -> Any:
    if not file_size(path):
        return b""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read_archive(file: TextFile) -> Iterator[Utterance]:
    data, offset = _map_file(file.path), 0
    while not _BLANK.fullmatch(data, offset):
        try:
            if not (key := _KEY.match(data, offset)):
                raise BadUtterance(f"expected an utterance's name, got {quote_excerpt(data[offset : offset + 20])}")
            kind, end = _measure_entry(data, key.end())
        except BadUtterance as error:
            raise make_read_error(file.name, None, f"at byte {offset}: {error}") from None
        load = functools.partial(_load, file.path, key.end(), kind, None)
        yield Utterance(key[1].decode("utf-8-sig", "surrogateescape"), file.name, None, end - offset, load)
        offset = end


def _read_scp(scp: TextFile) -> Iterator[Utterance]:
    contents = functools.lru_cache(maxsize=16)(_map_file)
    for line, text in scp.lines():
        key, location, *_ = [*text.split(None, 1), "", ""]
        utterance = Utterance(key, scp.name, line)
        try:
            if location.endswith("|"):
                raise BadUtterance("commands are not run; write their output to an archive first")
            if not (parts := _LOCATION.fullmatch(location)):
                raise BadUtterance("expected a name and then path:offset")
            path, offset = find_file(scp.resolve(parts[1])), int(parts[2] or 0)
            kind, end = _measure_entry(contents(path), offset)
            utterance.nbytes, utterance.load = end - offset, functools.partial(_load, path, offset, kind, parts[3])
        except (BadUtterance, ReadError, OSError) as error:
            utterance.fault = describe_error(error)
        yield utterance


def _measure_entry(data: Any, offset: int) -> tuple[str, int]:
    """Whether an entry is a 'matrix', a 'vector' or 'labels', and where it ends."""
    head = data[offset : offset + 32]
    if not head.startswith(b"\0B"):
        if not (entry := _TEXT_ENTRY.match(data, offset)):
            raise BadUtterance(
                "expected a matrix in brackets or a line of labels, with LF or CRLF line ends; is it cut short?"
            )
        return "matrix" if entry[1] else "labels", entry.end()
    token = next((token for token in _BINARY_TYPES if head.startswith(token, 2)), None)
    if token is None:
        raise BadUtterance(f"expected a matrix, a vector or labels, got {quote_excerpt(head[2:6])}")
    layout, element_bytes, column_bytes = _BINARY_TYPES[token]
    *rows, columns = struct.unpack_from(layout, head.ljust(32, b"\0"), 2 + len(token))
    count = rows[0] if rows else 1
    end = offset + 2 + len(token) + struct.calcsize(layout) + (count * element_bytes + column_bytes) * columns
    if min(count, columns) < 0 or end > len(data) or (count and rows and not columns) or (columns and not count):
        raise BadUtterance(
            f"the entry claims {count} x {columns} values, which the file's {len(data)} bytes do not hold"
        )
    return "matrix" if rows else "labels" if token == b"\4" else "vector", end


def _load(path: str, offset: int, kind: str, range_specifier: str | None) -> np.ndarray:
    kaldi, location = require("kaldi_native_io", "kaldi"), f"{path}:{offset}"
    try:
        if kind == "labels":
            frames = np.array(kaldi.read_int32_vector(location), np.int32)
        else:
            owner = (kaldi.FloatMatrix if kind == "matrix" else kaldi.FloatVector).read(location)
            frames = np.array(owner.numpy(), ndmin=2)
    except (RuntimeError, TypeError, ValueError) as error:
        raise BadUtterance(f"the entry at {location} is damaged: {str(error).rpartition('[E] ')[2][:200]}") from None
    if kind == "labels" and frames.min(initial=0) < 0:
        raise BadUtterance(f"it has the negative label {frames.min()}")
    if range_specifier is None:
        return frames
    return _apply_range(frames[0], range_specifier)[None] if kind == "vector" else _apply_range(frames, range_specifier)


def _apply_range(array: np.ndarray, range_specifier: str) -> np.ndarray:
    """Kaldi's `first:last` for rows, then optionally `,first:last` for columns. `:` or nothing selects all."""
    ranges = range_specifier.split(",")
    if len(ranges) > array.ndim:
        raise BadUtterance(f"[{range_specifier}] has {len(ranges)} ranges, but the entry has shape {array.shape}")
    slices = []
    for text, size, tolerance in zip(ranges, array.shape, (_ROW_TOLERANCE, 0), strict=False):
        if text in ("", ":"):
            slices.append(slice(None))
        elif (bounds := _INDEX_RANGE.fullmatch(text)) and int(bounds[1]) <= int(bounds[2]) < size + tolerance:
            slices.append(slice(int(bounds[1]), int(bounds[2]) + 1))
        else:
            raise BadUtterance(f"[{range_specifier}] is not a range first:last, from 0, within shape {array.shape}")
    return array[tuple(slices)]
