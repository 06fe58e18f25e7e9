"""What all minibatch sources share, and the base class for users' own."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from cntk_layers.readers.minibatch import MinibatchData
from cntk_layers.readers.streams import StreamInformation

from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.record import Record

INFINITELY_REPEAT = 2**64 - 1
FULL_DATA_SWEEP = 2**64 - 2
DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS = 128
DEFAULT_MINIBATCH_SIZE = 32

Minibatch = dict[Any, MinibatchData]


class Source:
    """Serves minibatches of named streams."""

    def stream_infos(self) -> list[StreamInformation]:
        """A description of each stream."""
        raise NotImplementedError(f"{type(self).__name__} must define stream_infos()")

    @property
    def streams(self) -> Record:
        """The streams by name, as keys or as attributes."""
        return Record(**{stream.name: stream for stream in self.stream_infos()})

    def stream_info(self, name: str) -> StreamInformation:
        """Look up a stream by name. An unknown name raises `ValueError`.

        Args:
            name: The stream's key in `streams`, not its field in the file.

        Returns:
            The stream's description, which is also its key in a minibatch.
        """
        for stream in self.stream_infos():
            if stream.name == name:
                return stream
        raise UnknownStream(f"there is no stream {name!r}; the source has {self.stream_infos()}")

    def __getitem__(self, name: str) -> StreamInformation:
        return self.stream_info(name)

    def is_infinite(self) -> bool:
        """Whether the source has no limit on sweeps or samples."""
        return False

    def minibatches(
        self,
        minibatch_size: int = DEFAULT_MINIBATCH_SIZE,
        input_map: Mapping[Any, StreamInformation | str] | None = None,
    ) -> Iterator[Minibatch]:
        """Minibatches for a `for` loop: all that are left or, if the source is endless, the rest of a sweep.

        Args:
            minibatch_size: The limit for each minibatch, in samples. Each step of a sequence is one sample.
            input_map: Maps keys, usually the model's inputs, to streams or their names. The minibatch then has those
                keys.

        Returns:
            An iterator of dicts from stream, or key of `input_map`, to `MinibatchData`.
        """
        is_endless = self.is_infinite()
        while minibatch := self._next_in_loop(minibatch_size, is_endless):
            yield self._apply_input_map(minibatch, input_map)
            if is_endless and any(data.end_of_sweep for data in minibatch.values()):
                return

    def __iter__(self) -> Iterator[Minibatch]:
        return self.minibatches()

    def _next_in_loop(self, minibatch_size: int, stop_at_sweep_end: bool) -> Minibatch:
        raise NotImplementedError

    def _apply_input_map(self, minibatch: Minibatch, input_map: Mapping[Any, Any] | None) -> Minibatch:
        """Keyed as `input_map` is, whose values are streams or their names."""
        if not input_map or not minibatch:
            return minibatch
        try:
            return {key: minibatch[stream] for key, stream in input_map.items()}
        except KeyError:
            names = {key: getattr(stream, "name", stream) for key, stream in input_map.items()}
            return {key: minibatch[self.stream_info(name)] for key, name in names.items()}


class UnknownStream(ValueError, RuntimeError):
    """It is a RuntimeError too, as in CNTK."""


class UserMinibatchSource(Source):
    """Subclass this to make whole minibatches yourself: define `stream_infos` and `next_minibatch`."""

    def next_minibatch(
        self, num_samples: int, number_of_workers: int, worker_rank: int, device: DeviceDescriptor | None = None
    ) -> Minibatch:
        """Override this to make one worker's part of the next minibatch.

        Args:
            num_samples: The requested size for all workers together, in samples.
            number_of_workers: The number of processes that share the minibatch.
            worker_rank: The index of this process, from 0.
            device: The device that the caller requests; it may be ignored.

        Returns:
            A dict from stream to `MinibatchData`; empty at the end of the data.
        """
        raise NotImplementedError(f"{type(self).__name__} must define next_minibatch()")

    def get_checkpoint_state(self) -> dict[str, Any]:
        """A dict from which `restore_from_checkpoint` can resume. Define both if the source has a position."""
        return {}

    def restore_from_checkpoint(self, state: Mapping[str, Any]) -> None:
        """Go back to where `get_checkpoint_state` was called.

        Args:
            state: A result of `get_checkpoint_state`.
        """
        if state:
            raise NotImplementedError(f"{type(self).__name__} saves a state, so it must define restore_from_checkpoint")

    def _next_in_loop(self, minibatch_size: int, stop_at_sweep_end: bool) -> Minibatch:
        return self.next_minibatch(minibatch_size, 1, 0, None)


def check_integer(name: str, value: Any, least: int) -> int:
    """Programs often compute sizes with `/`, so a float with an integer value is accepted."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def check_partition(count: Any, index: Any) -> tuple[int, int]:
    count = 1 if count is None else check_integer("the number of partitions", count, 1)
    index = 0 if index is None else check_integer("the partition index", index, 0)
    if index >= count:
        raise ValueError(f"the partition index must be below the number of partitions, {count}, got {index}")
    return count, index
