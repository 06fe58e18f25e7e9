"""The interface between file formats and `MinibatchSource`."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from cntk_layers.readers.columns import Chunk, ReadContext
from cntk_layers.readers.streams import StreamInformation

#: Formats that have no chunks of their own are cut into chunks of about this size.
CHUNK_BYTES = 32 * 2**20


class Deserializer(abc.ABC):
    """Reads a data set one chunk at a time, in any order. Several sources may share one."""

    #: The file or files, for messages.
    origin: str
    streams: list[StreamInformation]
    #: Sequences with more samples than this are skipped.
    max_sequence_length: int | None = None
    #: Whether `frame_mode` cuts sequences into frames, as it does speech. Otherwise it refuses them.
    has_frames = False
    #: Whether a chunk is the same every time, so that it may be kept between sweeps.
    is_repeatable = True
    #: How many times CNTK applies its permutation to this format.
    shuffle_passes = 1
    #: For each stream, whether its one frame is repeated along the first deserializer; empty if none is.
    broadcasts: Sequence[bool] = ()

    @abc.abstractmethod
    def count_chunks(self, context: ReadContext) -> int:
        """Index the data, as far as that is needed. It is called before `read_chunk`."""

    @abc.abstractmethod
    def read_chunk(self, number: int, context: ReadContext) -> Chunk:
        """Bad sequences go to `reading.log.skip` and are marked in `Chunk.usable`."""

    def check_keys_are_unique(self) -> None:  # noqa: B027
        """Called before a join, for formats that otherwise allow an id to repeat."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.origin!r}, streams={self.streams})"
