"""A minibatch source for arrays in memory."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cntk_layers.readers.arrays import (
    check_same_count,
    count_rows_by_item,
    create_item_selector,
    is_list_of_sequences,
    make_column,
)
from cntk_layers.readers.base import (
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    Minibatch,
    UserMinibatchSource,
    check_integer,
    check_partition,
)
from cntk_layers.readers.columns import Column, compute_offsets
from cntk_layers.readers.minibatch import MinibatchData
from cntk_layers.readers.streams import StreamInformation

from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.type_aliases import FeedData
from cntk_layers.graph.variable import input_variable
from cntk_layers.values import SparseRows, Value


class MinibatchSourceFromData(UserMinibatchSource):
    """Serves data in its own order. A minibatch never runs past the end of the data.

    Args:
        data_streams: Maps names to arrays, sparse matrices, `Value`s or lists of sequences, all with one item count
            along the first axis. Data may be paired with its type, as in `(sequences, Sequence[Tensor[3]])`. Dense
            arrays are not copied up front.
        max_samples: Stop after this many samples; `FULL_DATA_SWEEP` is one pass. By default, the data repeats.

    Example:
        >>> source = C.io.MinibatchSourceFromData({"x": np.arange(5.0)}, max_samples=5)
        >>> [minibatch[source.streams.x].asarray().tolist() for minibatch in source.minibatches(3)]
        [[0.0, 1.0, 2.0], [3.0, 4.0]]
    """

    def __init__(self, data_streams: Mapping[str, FeedData], max_samples: int = INFINITELY_REPEAT) -> None:
        if not isinstance(data_streams, Mapping):
            raise TypeError(f"MinibatchSourceFromData takes a dict from names to data, got {type(data_streams)}")
        self._streams = [_make_stream(name, number, data_streams[name]) for number, name in enumerate(data_streams)]
        if not check_same_count({stream.information.name: stream.column for stream in self._streams}):
            raise ValueError("MinibatchSourceFromData needs at least one sample")
        self._positions = compute_offsets(np.max([stream.column.lengths for stream in self._streams], axis=0))
        self._max_samples = check_integer("max_samples", max_samples, 0)
        if self._max_samples == FULL_DATA_SWEEP:
            self._max_samples = int(self._positions[-1])
        self._next_sequence = self._samples_served = 0

    def stream_infos(self) -> list[StreamInformation]:
        """A description of each stream."""
        return [stream.information for stream in self._streams]

    def is_infinite(self) -> bool:
        """Whether the source has no limit on samples."""
        return self._max_samples == INFINITELY_REPEAT

    def next_minibatch(
        self,
        num_samples: int,
        number_of_workers: int = 1,
        worker_rank: int = 0,
        device: DeviceDescriptor | None = None,
        input_map: Mapping[Any, StreamInformation | str] | None = None,
    ) -> Minibatch:
        """This worker's shard of the sequences that fit in `num_samples`, or of one sequence if none fits.

        Args:
            num_samples: The limit for all workers together. Each step of a sequence is one sample.
            number_of_workers: The number of processes that share the minibatch.
            worker_rank: The index of this process, from 0.
            device: Has no effect: minibatches are in host memory until a model runs.
            input_map: Maps keys, usually the model's inputs, to streams or their names. The minibatch then has those
                keys.

        Returns:
            A dict from stream, or key of `input_map`, to `MinibatchData`; empty if this worker gets no sequence.
        """
        if isinstance(number_of_workers, Mapping):
            # Called as a `MinibatchSource` is, whose second argument is the input map.
            return self.next_minibatch(num_samples, input_map=number_of_workers)
        workers, rank = check_partition(number_of_workers, worker_rank)
        size = check_integer("the minibatch size", num_samples, 1)
        positions, start = self._positions, self._next_sequence
        sample_limit = min(size, self._max_samples - self._samples_served, int(positions[-1]))
        if sample_limit <= 0:
            return {}
        stop = max(int(positions.searchsorted(positions[start] + sample_limit, "right")) - 1, start + 1)
        self._next_sequence = stop % (len(positions) - 1)
        self._samples_served += int(positions[stop] - positions[start])
        is_end = self._next_sequence == 0 or self._samples_served >= self._max_samples
        index = np.arange(start + rank, stop, workers)
        served = self._streams if len(index) else []
        return self._apply_input_map(
            {it.information: it.take(index, -(-size // workers), is_end) for it in served}, input_map
        )

    def for_one_sweep(self) -> MinibatchSourceFromData:
        """Another source of the same data, which serves all of it once."""
        source = copy.copy(self)
        source._max_samples, source._next_sequence, source._samples_served = int(self._positions[-1]), 0, 0
        return source

    def get_checkpoint_state(self) -> dict[str, Any]:
        """The position, as a dict of numbers."""
        return {"cursor": self._next_sequence, "total_num_samples": self._samples_served}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Go to where `get_checkpoint_state` was called.

        Args:
            checkpoint: A result of `get_checkpoint_state`.
        """
        if not 0 <= checkpoint.get("cursor", -1) < len(self._positions) - 1:
            raise ValueError(f"{checkpoint!r} is not the state of a source with {len(self._positions) - 1} items")
        self._next_sequence, self._samples_served = int(checkpoint["cursor"]), int(checkpoint["total_num_samples"])


@dataclasses.dataclass
class _Stream:
    information: StreamInformation
    #: All samples of each item, whatever their nesting.
    column: Column
    select_items: Callable[[np.ndarray], Value]

    def take(self, index: np.ndarray, row_limit: int, is_end: bool) -> MinibatchData:
        value = self.select_items(index)
        value.row_limit = row_limit
        if not isinstance(value.rows, SparseRows):
            value.rows = value.rows.astype(self.information.dtype, copy=False)
        return MinibatchData(value, len(value), len(value.rows), is_end)


def _make_stream(name: str, number: int, data: Any) -> _Stream:
    kind: Mapping[str, Any] = {}
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], Mapping):
        data, kind = data
    if len(kind.get("dynamic_axes", ())) > 2:
        data = Value.create(input_variable(**kind, name=name), data)
    nested = data if isinstance(data, Value) and data.outer_lengths else None
    if nested:
        data = Value.from_rows(nested.rows, count_rows_by_item(nested))
    is_sequence = is_list_of_sequences(data)
    if kind and not isinstance(data, Value):
        is_sequence = any(not axis.is_batch_axis for axis in kind.get("dynamic_axes", ()))
    column = make_column(name, data, is_sequence)
    rows = column.rows
    dtype = kind.get("dtype") or (rows.dtype if rows.dtype.kind == "f" else np.float32)
    shape = tuple(kind.get("shape", (-1,)))
    if min(shape, default=0) >= 0 and shape != rows.shape[1:]:
        if np.prod(shape) != np.prod(rows.shape[1:]):
            raise ValueError(f"stream '{name}' has the type {kind}, but its samples have shape {rows.shape[1:]}")
        rows = rows.reshape((len(rows), *shape))
    if isinstance(rows, SparseRows):
        rows = dataclasses.replace(rows, values=rows.values.astype(dtype, copy=False))
    storage = "sparse" if isinstance(rows, SparseRows) else "dense"
    information = StreamInformation(name, number, storage, dtype, rows.shape[1:])
    value = nested.replace_rows(rows) if nested else Value.from_rows(rows, column.lengths if is_sequence else None)
    return _Stream(information, Column(rows, column.offsets), create_item_selector(value))
