"""`MinibatchSource`: minibatches from deserializers."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from cntk_layers.readers.base import (
    DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    Minibatch,
    Source,
    check_integer,
    check_partition,
)
from cntk_layers.readers.columns import Column, ReadContext
from cntk_layers.readers.cursor import Cursor
from cntk_layers.readers.deserializer import Deserializer
from cntk_layers.readers.errors import ReadLog, make_read_error
from cntk_layers.readers.joining import as_one_deserializer
from cntk_layers.readers.minibatch import MinibatchData
from cntk_layers.readers.streams import StreamInformation
from cntk_layers.readers.threads import count_usable_cores
from cntk_layers.readers.timeline import UNSHUFFLED_CACHE_CHUNK_COUNT, Shuffle, Timeline
from cntk_layers.readers.truncation import BatchSlots
from cntk_layers.readers.user import UserDeserializer

from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.record import Record
from cntk_layers.values import Value

_POSITION, _SLOTS = "minibatchSourcePosition", "truncatedLanes"

#: One deserializer, or several that are joined by sequence key.
type DeserializersLike = Deserializer | UserDeserializer | Sequence[Deserializer | UserDeserializer]


class MinibatchSource(Source):
    """Serves minibatches of whole sequences, reading ahead in the background.

    Args:
        deserializers: One, or a list. The first sets the order, and the others are joined to it by key.
        max_samples: Stop after this many samples; `FULL_DATA_SWEEP` is one pass. By default, there is no limit.
        max_sweeps: Stop after this many passes over the data. It cannot be combined with `max_samples`.
        randomization_window_in_chunks: How many chunks (32 MB of CTF each) are in memory and shuffled together.
        randomization_window_in_samples: The same in samples; it needs `randomization_window_in_chunks=0`.
        randomization_seed: Sweep s is shuffled and augmented with this seed plus s.
        trace_level: CNTK's verbosity. This reader prints nothing at any level; it warns through `warnings`.
        multithreaded_deserializer: False parses and decodes on one thread, not on every core.
        frame_mode: Serve each frame of speech as a sequence of its own.
        truncation_length: Cut sequences into windows of this many steps, for truncated BPTT.
        randomize: False keeps the order of the file.
        max_errors: How many bad sequences to skip, with a warning for each, before raising `ReadError`.
    """

    infinitely_repeat = INFINITELY_REPEAT
    full_data_sweep = FULL_DATA_SWEEP
    default_randomization_window_in_chunks = DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS

    def __init__(
        self,
        deserializers: DeserializersLike,
        max_samples: int = INFINITELY_REPEAT,
        max_sweeps: int = INFINITELY_REPEAT,
        randomization_window_in_chunks: int = DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
        randomization_window_in_samples: int = 0,
        randomization_seed: int = 0,
        trace_level: int | None = None,
        multithreaded_deserializer: bool | None = None,
        frame_mode: bool = False,
        truncation_length: int = 0,
        randomize: bool = True,
        max_errors: int = 0,
    ) -> None:
        max_samples, max_sweeps = _check_limits(max_samples, max_sweeps)
        seed = check_integer("randomization_seed", randomization_seed, 0)
        shuffle = (
            _make_shuffle(seed, randomization_window_in_chunks, randomization_window_in_samples) if randomize else None
        )
        truncation_length = check_integer("truncation_length", truncation_length, 0)
        if frame_mode and truncation_length:
            raise ValueError("frame_mode has no sequences to truncate; leave out frame_mode or truncation_length")
        self.deserializers, self.max_errors = deserializers, check_integer("max_errors", max_errors, 0)
        cached_chunk_count = max(shuffle.window_in_chunks if shuffle else 0, UNSHUFFLED_CACHE_CHUNK_COUNT)
        deserializer = as_one_deserializer(deserializers, cached_chunk_count)
        self._origin = deserializer.origin
        self._streams = _assign_stream_ids(deserializer.streams)
        self._streams_by_name = Record(**{stream.name: stream for stream in self._streams})
        self._is_infinite = min(max_samples, max_sweeps) >= FULL_DATA_SWEEP
        threads = count_usable_cores() if multithreaded_deserializer in (None, True) else 1
        context = ReadContext(ReadLog(self.max_errors), threads, seed)
        self._cursor = Cursor(
            Timeline(deserializer, context, shuffle, frame_mode), context.log, max_samples, max_sweeps
        )
        self._slots = BatchSlots(self._cursor, truncation_length, self._origin) if truncation_length else None

    def stream_infos(self) -> list[StreamInformation]:
        """A description of each stream."""
        return list(self._streams)

    @property
    def streams(self) -> Record:
        """The streams by name, as keys or as attributes."""
        return self._streams_by_name

    def is_infinite(self) -> bool:
        """Whether the source has no limit on sweeps or samples."""
        return self._is_infinite

    def next_minibatch(
        self,
        minibatch_size_in_samples: int,
        input_map: Mapping[Any, StreamInformation | str] | None = None,
        device: DeviceDescriptor | None = None,
        num_data_partitions: int | None = None,
        partition_index: int | None = None,
    ) -> Minibatch:
        """As many whole sequences as fit in the size, and at least one; `{}` after the limit.

        Args:
            minibatch_size_in_samples: The limit for all partitions together. Each step of a sequence is one sample.
            input_map: Maps keys, usually the model's inputs, to streams or their names. The minibatch then has those
                keys.
            device: Has no effect: minibatches are in host memory until a model runs.
            num_data_partitions: The number of workers that share the minibatch; by default, 1. Each gets at least one
                sequence until the data runs out.
            partition_index: The index of this worker, from 0.

        Returns:
            A dict from stream, or key of `input_map`, to `MinibatchData` of shape `(sequences, steps, *sample_shape)`.
        """
        partition = check_partition(num_data_partitions, partition_index)
        return self._apply_input_map(self._take_minibatch(minibatch_size_in_samples, partition, False), input_map)

    def _next_in_loop(self, minibatch_size: int, stop_at_sweep_end: bool) -> Minibatch:
        return self._take_minibatch(minibatch_size, (1, 0), stop_at_sweep_end)

    def _take_minibatch(self, size: int, partition: tuple[int, int], stop_at_sweep_end: bool) -> Minibatch:
        size, continues = check_integer("the minibatch size", size, 1), None
        if self._slots:
            columns, continues, ends_sweep = self._slots.take(size, partition, stop_at_sweep_end)
        else:
            start = self._cursor.position
            columns, ends_sweep = self._cursor.take(size, partition, stop_at_sweep_end)
            # Every sequence was bad, and `{}` would look like the end.
            while not columns and start < (start := self._cursor.position):
                if ends_sweep and stop_at_sweep_end:
                    break
                columns, ended = self._cursor.take(size, partition, stop_at_sweep_end)
                ends_sweep |= ended
        row_limit = -(-size // partition[0])
        return {
            stream: MinibatchData(
                Value.from_rows(self._convert_rows(column, stream), column.lengths, continues, row_limit),
                len(column),
                len(column.rows),
                ends_sweep,
            )
            for stream, column in zip(self._streams, columns, strict=False)
        }

    def _convert_rows(self, column: Column, stream: StreamInformation) -> Any:
        """Small integers stay narrow until here. Images that may differ in size come as objects."""
        rows = column.rows
        if not isinstance(rows, np.ndarray):
            return rows
        if rows.dtype != object:
            return rows.astype(stream.dtype, copy=False)
        shapes = sorted({image.shape for image in rows})
        if len(shapes) > 1:
            cause = f"a minibatch has images of shapes {shapes[0]} and {shapes[1]}; add a scale transform"
            raise make_read_error(self._origin, None, cause)
        return np.array(list(rows), np.float32)

    def get_checkpoint_state(self) -> dict[str, Any]:
        """A dict of plain numbers, from which a source with the same arguments resumes the same order."""
        slot_state = self._slots.state() if self._slots else None
        return {_POSITION: self._cursor.position, **({_SLOTS: slot_state} if slot_state else {})}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Go to where `get_checkpoint_state` was called.

        Args:
            checkpoint: A result of `get_checkpoint_state`.
        """
        if not isinstance(checkpoint, Mapping) or _POSITION not in checkpoint:
            raise ValueError(f"expected a MinibatchSource's state, such as {{'{_POSITION}': 0}}, got {checkpoint!r}")
        position = check_integer(_POSITION, checkpoint[_POSITION], 0)
        if self._slots:
            self._slots.restore(position, checkpoint.get(_SLOTS, ()))
        elif position != self._cursor.position:
            self._cursor.seek(position)

    def _continuations(self) -> list[int]:
        """With these, a session whose checkpoint holds the recurrences' state resumes inside truncated sequences."""
        return self._slots.previous_indices() if self._slots else []

    def _continue_from(self, continuations: list[int]) -> None:
        if self._slots:
            self._slots.continue_from(continuations)

    current_position = property(get_checkpoint_state, restore_from_checkpoint, doc="The checkpoint state; settable.")

    def close(self) -> None:
        """Stop reading ahead now, as dropping the source does. It can still be used afterwards."""
        self._cursor.seek(self._cursor.position)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MinibatchSource({self._origin!r}, streams={self._streams}, position={self._cursor.position})"


def _check_limits(max_samples: Any, max_sweeps: Any) -> tuple[int, int]:
    max_samples, max_sweeps = check_integer("max_samples", max_samples, 1), check_integer("max_sweeps", max_sweeps, 0)
    if max_samples != INFINITELY_REPEAT and max_sweeps != INFINITELY_REPEAT:
        raise ValueError(f"give max_samples or max_sweeps, not both; got {max_samples} and {max_sweeps}")
    return (INFINITELY_REPEAT, 1) if max_samples == FULL_DATA_SWEEP else (max_samples, max_sweeps)


def _make_shuffle(seed: int, window_in_chunks: Any, window_in_samples: Any) -> Shuffle | None:
    chunks = check_integer("randomization_window_in_chunks", window_in_chunks, 0)
    samples = check_integer("randomization_window_in_samples", window_in_samples, 0)
    if chunks and samples:
        raise ValueError("randomization_window_in_samples needs randomization_window_in_chunks=0")
    return Shuffle(seed, chunks, samples) if chunks or samples else None


def _assign_stream_ids(streams: list[StreamInformation]) -> list[StreamInformation]:
    names = [stream.name for stream in streams]
    if len(set(names)) < len(names):
        raise ValueError(f"each stream needs its own name, got {names}")
    counting = [stream.name for stream in streams if stream.defines_mb_size]
    if len(counting) > 1:
        raise ValueError(f"only one stream can have defines_mb_size=True, got {counting}")
    numbered = [copy.copy(stream) for stream in streams]
    for number, stream in enumerate(numbered):
        stream.stream_id = number
    return numbered
