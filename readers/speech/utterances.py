"""What the speech formats share: a list of utterances, read in chunks, with context frames or one-hot labels."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from cntk_layers.readers.base import check_integer
from cntk_layers.readers.columns import Chunk, Column, ReadContext, Rows, compute_offsets, make_one_hot_rows
from cntk_layers.readers.deserializer import CHUNK_BYTES, Deserializer
from cntk_layers.readers.errors import ReadError, make_read_error, quote_excerpt
from cntk_layers.readers.streams import (
    StreamDefsLike,
    check_stream_definitions,
    get_length_limit,
    make_stream_information,
)
from cntk_layers.readers.threads import stop_if_cancelled

#: 46 hours at 100 frames a second.
MAX_FRAMES = 2**24
MAX_CONTEXT = 1000


class BadUtterance(Exception):
    """The cause alone; the deserializer adds the file, line and name."""


@dataclasses.dataclass(slots=True)
class Utterance:
    key: str
    #: Where it is listed.
    filename: str
    line: int | None
    #: About how much memory it takes.
    nbytes: int = 0
    #: Gives features (frames, dimension) or classes (frames,). A class at a phone's start is stored as `~class`.
    load: Callable[[], np.ndarray] | None = None
    fault: str | None = None


def get_only_stream(streams: StreamDefsLike, reader: str, files: str, *options: str) -> tuple[str, dict, list[str]]:
    """The name and definition of a speech deserializer's stream, and the files that its option `files` names."""
    definitions = check_stream_definitions(streams, reader, files, *options)
    if len(definitions) > 1:
        raise ValueError(f"{reader} reads one stream; give MinibatchSource a list with a deserializer for each")
    [(name, definition)] = definitions.items()
    paths = definition.get(files)
    if not paths or "stream_alias" in definition:
        raise ValueError(f"stream '{name}': {reader} takes StreamDef(shape=..., {files}='file'), with no field")
    return name, definition, [os.fspath(path) for path in (paths if isinstance(paths, (list, tuple)) else [paths])]


def describe_error(error: Exception) -> str:
    return f"cannot open {error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)


class Utterances(Deserializer):
    """A dense stream holds features, and a sparse one holds labels."""

    has_frames = True

    def __init__(self, name: str, definition: dict, paths: list[str], utterances: Iterable[Utterance]) -> None:
        self.origin = ", ".join(paths)
        self._utterances = list(_reject_repeated_keys(utterances))
        if not self._utterances:
            raise make_read_error(self.origin, None, "there are no utterances")
        stream = make_stream_information(name, definition)
        self._dimension, self._context = stream.dimension, (0, 0)
        if stream.is_sparse and definition.get("context"):
            raise ValueError(f"stream '{name}': labels have no context")
        if not stream.is_sparse:
            self._dimension, self._context = self._fit_context(name, stream.dimension, definition.get("context"))
            stream = make_stream_information(name, definition, self._dimension * (sum(self._context) + 1))
        self.streams = [stream]
        self.broadcasts = [bool(definition.get("broadcast"))]
        self.max_sequence_length = get_length_limit({name: definition})
        chunk_of = compute_offsets([utterance.nbytes for utterance in self._utterances])[:-1] // CHUNK_BYTES
        self._bounds = [0, *(np.flatnonzero(np.diff(chunk_of)) + 1).tolist(), len(chunk_of)]

    def _fit_context(self, name: str, declared: int, context: Any) -> tuple[int, tuple[int, int]]:
        loaded = (self._load(utterance, lambda frames: None) for utterance in self._utterances)
        first = next((frames for frames in loaded if isinstance(frames, np.ndarray)), None)
        if first is not None and first.ndim == 1:
            raise make_read_error(self.origin, None, f"this holds labels; declare stream '{name}' with is_sparse=True")
        stored = declared if first is None else first.shape[1]
        context = context if isinstance(context, (tuple, list)) else (context or 0,) * 2
        left, right = (check_integer("context", side, 0) for side in context)
        if not (left or right) and declared % (2 * stored) == stored:
            left = right = declared // stored // 2
        elif declared != stored:
            cause = f"frames have {stored} values, but stream '{name}' has shape {declared}"
            raise make_read_error(self.origin, None, f"{cause}; set shape={stored}, which any context then multiplies")
        if max(left, right) > MAX_CONTEXT:
            raise ValueError(f"stream '{name}': a context of {left, right} is over the limit of {MAX_CONTEXT} frames")
        return stored, (left, right)

    def count_chunks(self, read_context: ReadContext) -> int:
        return len(self._bounds) - 1

    def read_chunk(self, number: int, read_context: ReadContext) -> Chunk:
        utterances = self._utterances[self._bounds[number] : self._bounds[number + 1]]
        is_sparse = self.streams[0].is_sparse
        nothing = np.zeros(0, np.int32) if is_sparse else np.zeros((0, self._dimension), np.float32)
        parts = []
        for utterance in utterances:
            stop_if_cancelled()
            frames = self._load(utterance, self._check_labels if is_sparse else self._check_features)
            if isinstance(frames, ReadError):
                read_context.log.skip(frames)
            parts.append(frames if isinstance(frames, np.ndarray) else nothing)
        rows, lengths = np.concatenate(parts, dtype=nothing.dtype), np.array([len(part) for part in parts])
        if is_sparse:
            column = Column.of(rows, lengths, self._one_hot)
        elif self._context == (0, 0):
            column = Column.of(rows, lengths)
        else:
            offsets = compute_offsets(lengths)
            bounds = [np.repeat(offsets[:-1], lengths), np.arange(len(rows)), np.repeat(offsets[1:] - 1, lengths)]
            column = Column.of(np.stack(bounds, 1).astype(np.int32), lengths, functools.partial(self._splice, rows))
        return Chunk([column], np.array([utterance.key for utterance in utterances], object), usable=lengths > 0)

    def _load(self, utterance: Utterance, check: Callable[[np.ndarray], None]) -> np.ndarray | ReadError:
        try:
            if utterance.load is None:
                raise BadUtterance(utterance.fault)
            frames = utterance.load()
            if not frames.size:
                raise BadUtterance("it has no frames")
            check(frames)
        except (BadUtterance, ReadError, OSError) as error:
            return make_read_error(
                utterance.filename, utterance.line, f"utterance {quote_excerpt(utterance.key)}: {describe_error(error)}"
            )
        return frames

    def _check_features(self, frames: np.ndarray) -> None:
        if frames.shape[1:] != (self._dimension,):
            raise BadUtterance(f"expected frames of {self._dimension} values, got an array of shape {frames.shape}")
        if self.broadcasts[0] and len(frames) != 1:
            raise BadUtterance(f"broadcast=True needs one frame, got {len(frames)}")
        if not np.isfinite(frames).all():
            raise BadUtterance(f"frame {np.isfinite(frames).all(1).argmin()} has a value that is not finite")

    def _check_labels(self, classes: np.ndarray) -> None:
        if classes.ndim != 1:
            raise BadUtterance("it holds features, so declare its stream with is_sparse=False")
        if (largest := max(classes.max(), ~classes.min())) >= self._dimension:
            raise BadUtterance(f"class {largest} is not below the stream's shape, {self._dimension}")

    def _one_hot(self, classes: np.ndarray, read_context: ReadContext) -> tuple[Rows, dict]:
        rows = make_one_hot_rows(np.maximum(classes, ~classes), self._dimension)
        rows.values[classes < 0] = 2
        return rows, {}

    def _splice(self, frames: np.ndarray, bounds: np.ndarray, read_context: ReadContext) -> tuple[Rows, dict]:
        """Each row of `bounds` is the first frame of an utterance, a frame of it, and its last frame."""
        frame_indices = bounds[:, 1:2] + np.arange(-self._context[0], self._context[1] + 1)
        spliced = frames.take(frame_indices.clip(bounds[:, :1], bounds[:, 2:]), axis=0)
        return spliced.reshape(len(bounds), self.streams[0].dimension), {}


def _reject_repeated_keys(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    seen = set()
    for utterance in utterances:
        if not utterance.fault and utterance.key in seen:
            utterance.load, utterance.fault = None, "an earlier utterance has the same name"
        seen.add(utterance.key)
        yield utterance
