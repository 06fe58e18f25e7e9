"""HTK feature files, listed in an scp file."""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Iterator

import numpy as np
from cntk_layers.readers.errors import ReadError
from cntk_layers.readers.speech.utterances import BadUtterance, Utterance, Utterances, describe_error, get_only_stream
from cntk_layers.readers.streams import StreamDefsLike
from cntk_layers.readers.text import TextFile, file_size, find_file

_RANGE = re.compile(r"\[ *([0-9]{1,10}) *, *([0-9]{1,10}) *\]")
_HEADER_BYTES = 12
_COMPRESSED = 0x400
#: Waveforms, integer reflection coefficients and VQ indices, which are not float32.
_INTEGER_KINDS = (0, 5, 10)


class HTKFeatureDeserializer(Utterances):
    """Reads HTK features: `StreamDefs(x=StreamDef(shape=39, scp='train.scp', context=(5, 5)))`.

    Each line of the scp file is `name.ext=path[first,last]`. The name and the range of frames are optional.

    Args:
        streams: A `StreamDefs` of one stream with `scp` and `shape`, and optionally `context` and `broadcast`. Each
            utterance is a sequence of frames of size `shape * (left + 1 + right)`, for the context (left, right).
    """

    def __init__(self, streams: StreamDefsLike) -> None:
        name, definition, paths = get_only_stream(streams, "HTKFeatureDeserializer", "scp", "context", "broadcast")
        utterances = (utterance for path in paths for utterance in _read_scp(TextFile(path)))
        super().__init__(name, {**definition, "is_sparse": False}, paths, utterances)


def _read_scp(scp: TextFile) -> Iterator[Utterance]:
    open_features = functools.lru_cache(maxsize=16)(_FeatureFile)
    for line, text in scp.lines():
        name, _, path = (part.strip() for part in text.partition("="))
        path, span = path or name, None
        if "[" in path and (match := _RANGE.fullmatch(path, path.rindex("["))):
            path, span = path[: match.start()].rstrip(), (int(match[1]), int(match[2]))
        utterance = Utterance(os.path.splitext(name if "=" in text else os.path.basename(path))[0], scp.name, line)
        try:
            features = open_features(find_file(scp.resolve(path)))
            first, last = span or (0, features.frames - 1)
            if not first <= last < features.frames:
                raise BadUtterance(f"frames {first} to {last} are not in {path}, which has {features.frames}, from 0")
            utterance.nbytes = (last - first + 1) * features.dimension * 4
            utterance.load = functools.partial(features.read, first, last + 1)
        except (BadUtterance, ReadError, OSError) as error:
            utterance.fault = describe_error(error) + "; expected name=path[first,last]" * (not span)
        yield utterance


def _detect_byte_order(header: bytes, file_bytes: int) -> str:
    """The order in which the frames fit the file; if both or neither do, the one with the smaller sample period."""

    def rank_order(order: str) -> tuple[bool, int, int]:
        frame_count, sample_period, frame_bytes, _ = struct.unpack(f"{order}IIHH", header)
        surplus_bytes = file_bytes - _HEADER_BYTES - frame_count * frame_bytes
        return surplus_bytes < 0, sample_period, abs(surplus_bytes)

    return min("><", key=rank_order)


class _FeatureFile:
    def __init__(self, path: str) -> None:
        self._path, size = path, file_size(path)
        with open(path, "rb", buffering=0) as file:
            header = file.read(_HEADER_BYTES)
        if len(header) < _HEADER_BYTES:
            raise BadUtterance(f"{path} is too short for an HTK header")
        self._order = _detect_byte_order(header, size)
        frames, _, self._frame_bytes, kind = struct.unpack(f"{self._order}IIHH", header)
        self._is_compressed = bool(kind & _COMPRESSED)
        self.dimension, rest = divmod(self._frame_bytes, 2 if self._is_compressed else 4)
        if rest or not self.dimension or kind & 0x3F in _INTEGER_KINDS:
            raise BadUtterance(f"{path} is not an HTK file of float features")
        if _HEADER_BYTES + frames * self._frame_bytes > size:
            raise BadUtterance(f"{path} claims {frames} frames of {self._frame_bytes} bytes, but has {size} bytes")
        # The two vectors that undo the compression count as four frames.
        self._skipped = 4 * self._is_compressed
        self.frames = frames - self._skipped

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self._is_compressed:
            return self._read_array("f4", start, stop)
        scale, shift = self._read_array("f4", 0, self._skipped)
        with np.errstate(all="ignore"):
            return (self._read_array("i2", start + self._skipped, stop + self._skipped) + shift) / scale

    def _read_array(self, dtype: str, start: int, stop: int) -> np.ndarray:
        with open(self._path, "rb") as file:
            file.seek(_HEADER_BYTES + start * self._frame_bytes)
            data = file.read((stop - start) * self._frame_bytes)
        if len(data) < (stop - start) * self._frame_bytes:
            raise BadUtterance(f"{self._path} has shrunk since it was opened")
        return np.frombuffer(data, self._order + dtype).reshape(-1, self.dimension)
