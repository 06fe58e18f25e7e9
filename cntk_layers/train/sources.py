"""Connects a criterion's inputs to a minibatch source or to arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.variable import Variable
from cntk_layers.readers import MinibatchSource, MinibatchSourceFromData, StreamInformation, UserMinibatchSource
from cntk_layers.readers.base import Minibatch, Source
from cntk_layers.values import Value
from cntk_layers.values.feeds import to_value

#: A minibatch source, or data for each argument of a criterion.
type DataLike = Source | ArrayLike | Value | Sequence[object] | Mapping[Variable | str, object]
#: The stream, or the name of the stream, that each input reads.
type InputMap = Mapping[Variable, StreamInformation | str]


class BoundSource(NamedTuple):
    """A source, and the stream that each input reads."""

    source: MinibatchSource | UserMinibatchSource
    input_map: InputMap
    #: All of the data, where it was given as arrays.
    values: Mapping[Variable, Value] | None = None

    def count_sweep_samples(self, loss: Variable) -> int | None:
        """Return the number of samples of `loss` in the arrays: sequences, or time steps."""
        if not self.values:
            return None
        if len(loss.dynamic_axes) == 1:
            return next(iter(self.values.values())).num_sequences
        rank = len(loss.dynamic_axes)
        for argument, value in self.values.items():
            if rank and argument.dynamic_axes[:rank] == loss.dynamic_axes:
                return int(value.lengths_by_axis[rank - 2].sum())
        # If the graph computes the lengths, the labels are the best estimate, and they are usually the last argument.
        return len(list(self.values.values())[-1].rows)

    def read_minibatch(self, size: int, worker_count: int, rank: int, device: DeviceDescriptor | None) -> Minibatch:
        """Return this worker's partition of the next `size` samples."""
        if isinstance(self.source, MinibatchSource):
            return self.source.next_minibatch(size, self.input_map, device, worker_count, rank)
        return self.source._apply_input_map(
            self.source.next_minibatch(size, worker_count, rank, device) or {}, self.input_map
        )


def bind_source(
    data: DataLike,
    arguments: Sequence[Variable],
    input_map: InputMap | None = None,
    default_map: InputMap | None = None,
) -> BoundSource:
    """Arrays go to the arguments in order. Without a map, streams are matched as in `default_map`, or else by name."""
    if not isinstance(data, (MinibatchSource, UserMinibatchSource)):
        if input_map:
            raise ValueError("streams belong to a minibatch source; arrays go to the criterion's arguments in order")
        return _bind_arrays(data, arguments)
    if input_map:
        return BoundSource(data, input_map)
    names = {stream.name for stream in data.stream_infos()}
    for candidate in (default_map or {}, {argument: argument.name for argument in arguments}):
        stream_names = {key: stream if isinstance(stream, str) else stream.name for key, stream in candidate.items()}
        if stream_names and set(stream_names.values()) <= names and len(stream_names) >= len(arguments):
            return BoundSource(data, {key: data[name] for key, name in stream_names.items()})
    raise ValueError(
        f"specify with model_inputs_to_streams which of the streams {sorted(names)} feed {list(arguments)}"
    )


def _bind_arrays(data: DataLike, arguments: Sequence[Variable]) -> BoundSource:
    arrays: Sequence[object]
    if isinstance(data, Mapping):
        arrays = [data[key] for argument in arguments for key in (argument, argument.name) if key in data]
    else:
        arrays = data if isinstance(data, tuple) or (isinstance(data, list) and len(arguments) > 1) else [data]
    if data is None or len(arrays) != len(arguments):
        raise ValueError(f"expected a minibatch source, or a tuple with an array for each of {list(arguments)}")
    values = {argument: _wrap_data(argument, array) for argument, array in zip(arguments, arrays, strict=True)}
    if len({value.num_sequences for value in values.values()}) > 1:
        counts = ", ".join(f"{value.num_sequences} for {argument}" for argument, value in values.items())
        raise ValueError(f"the arrays must hold equally many items, got {counts}")
    source = MinibatchSourceFromData({f"stream_{n}": value for n, value in enumerate(values.values())})
    return BoundSource(source, dict(zip(arguments, source.stream_infos(), strict=True)), values)


def _wrap_data(argument: Variable, data: object) -> Value:
    """An array that has the right shape may be large or mapped from a file, so it is not copied."""
    if isinstance(data, np.ndarray) and data.shape[1:] == argument.shape and data.dtype != object and data.size:
        if len(argument.dynamic_axes) == 1 and not argument.is_sparse:
            return Value.from_rows(data)
    return to_value(argument, data)
