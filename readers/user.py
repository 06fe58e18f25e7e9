"""Deserializers that users write."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from cntk_layers.readers.arrays import check_same_count, make_column
from cntk_layers.readers.columns import Chunk, Column, ReadContext
from cntk_layers.readers.deserializer import Deserializer
from cntk_layers.readers.errors import make_read_error
from cntk_layers.readers.streams import StreamInformation

from cntk_layers.graph.type_aliases import FeedData
from cntk_layers.values import SparseRows


class UserDeserializer:
    """Subclass this to give `MinibatchSource` a format of your own, in chunks that each fit in memory.

    `get_chunk` is called in every sweep, from a background thread.
    """

    def stream_infos(self) -> list[StreamInformation]:
        """A `StreamInformation` for each stream."""
        raise NotImplementedError(f"{type(self).__name__} must define stream_infos()")

    def num_chunks(self) -> int:
        """How many chunks there are."""
        raise NotImplementedError(f"{type(self).__name__} must define num_chunks()")

    def get_chunk(self, chunk_id: int) -> Mapping[str, FeedData]:
        """Override this to load one chunk.

        Args:
            chunk_id: The index of the chunk, from 0 to `num_chunks() - 1`.

        Returns:
            A dict from stream names to an array or CSR matrix of shape `(samples, *sample_shape)`, or to a list of
            those, one for each sequence.
        """
        raise NotImplementedError(f"{type(self).__name__} must define get_chunk()")


class UserChunks(Deserializer):
    """Checks and copies what a `UserDeserializer` returns."""

    has_frames = True
    is_repeatable = False

    def __init__(self, user: UserDeserializer) -> None:
        self._user = user
        self.origin = type(user).__name__
        self.streams = list(user.stream_infos())
        self._count = int(user.num_chunks())
        if not self.streams or self._count < 1:
            raise ValueError(f"{self.origin} needs at least one stream and one chunk")

    def count_chunks(self, context: ReadContext) -> int:
        return self._count

    def read_chunk(self, number: int, context: ReadContext) -> Chunk:
        data = self._user.get_chunk(number)
        try:
            columns = {stream.name: _make_column(stream, data) for stream in self.streams}
            check_same_count(columns)
        except (TypeError, ValueError) as error:
            raise make_read_error(f"{self.origin}.get_chunk({number})", None, str(error)) from None
        return Chunk(list(columns.values()))


def _make_column(stream: StreamInformation, chunk: Any) -> Column:
    if not isinstance(chunk, Mapping) or stream.name not in chunk:
        raise ValueError(f"expected a dict with the key '{stream.name}'")
    data = chunk[stream.name]
    column = make_column(stream.name, data, as_sequences=isinstance(data, (list, tuple)))
    rows = column.rows
    if len(rows) and np.prod(rows.shape[1:]) != stream.dimension:
        raise ValueError(f"stream '{stream.name}' has samples of shape {stream.sample_shape}, got {rows.shape[1:]}")
    rows = rows.reshape((len(rows), *stream.sample_shape))
    if isinstance(rows, SparseRows) and not stream.is_sparse:
        rows = rows.to_dense()
    elif not isinstance(rows, SparseRows) and stream.is_sparse:
        flat = rows.reshape(len(rows), stream.dimension)
        row_of, indices = flat.nonzero()
        rows = SparseRows(np.searchsorted(row_of, np.arange(len(rows) + 1)), indices, flat[row_of, indices], rows.shape)
    if isinstance(rows, SparseRows):
        return Column(dataclasses.replace(rows, values=rows.values.astype(stream.dtype)), column.offsets)
    return Column(rows.astype(stream.dtype), column.offsets)
