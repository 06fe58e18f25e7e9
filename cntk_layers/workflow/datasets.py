"""One interface for data in memory, minibatch sources, and iterables of batches."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from cntk_layers.graph.variable import Variable
from cntk_layers.readers import MinibatchSource, UserMinibatchSource
from cntk_layers.values import Value
from cntk_layers.values.value import to_value
from cntk_layers.workflow.batching import Batching, BatchLimit, require_whole_sequences, select_examples
from cntk_layers.workflow.columns import concatenate_values, count_steps, create_selector
from cntk_layers.workflow.fields import Examples

type _Source = MinibatchSource | UserMinibatchSource

_LENGTH_BLOCK_SIZE = 2**16
_MIN_READ_TOKENS = 1024


class Dataset(abc.ABC):
    """Serves its examples in batches, one sweep at a time."""

    #: The size of a sweep, if it is known.
    batch_count: int | None = None
    example_count: int | None = None
    is_reiterable = True

    @abc.abstractmethod
    def peek_examples(self) -> Examples:
        """Return the first examples without consuming them."""

    @abc.abstractmethod
    def iterate_sweep(self, sweep_index: int = 0, skipped_count: int = 0) -> Iterator[Examples]:
        """Yield the batches of a sweep, except for the first `skipped_count`."""

    def get_state(self) -> Mapping[str, Any]:
        """Return what the next sweep depends on, besides its index."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """The inverse of `get_state`."""

    @contextlib.contextmanager
    def rewind_on_exit(self) -> Iterator[None]:
        state = self.get_state()
        try:
            yield
        finally:
            self.restore_state(state)


class MemoryDataset(Dataset):
    def __init__(
        self,
        examples: Examples,
        inputs: Sequence[Variable],
        batching: Batching,
        rows: range | None = None,
    ) -> None:
        """`rows` restricts it to a range of the examples."""
        self._examples, self._inputs, self._batching, self._limit = examples, inputs, batching, batching.limit
        self._rows = range(examples.example_count) if rows is None else rows
        self._seed, self._selectors = batching.seed, list(map(create_selector, examples.columns))
        self._sequence_indices = [index for index, variable in enumerate(inputs) if variable.has_sequence_axis()]
        self._counts_tokens = self._limit.counts_tokens and bool(self._sequence_indices)
        self.example_count = len(self._rows)
        self.batch_count = None if self._counts_tokens else -(-len(self._rows) // self._limit.size)
        for index in self._sequence_indices:
            self._check_sequences(inputs[index], index)

    def _check_sequences(self, variable: Variable, index: int) -> None:
        """`eval` takes a table of samples as one sequence, which batching would cut at arbitrary steps."""
        if to_value(variable, self._selectors[index](np.zeros(2, int))).num_sequences != 2:
            raise ValueError(f"{variable} takes a sequence for each example; for a single one, pass [sequence]")

    def split_validation(self, fraction: float, batching: Batching) -> tuple[MemoryDataset, MemoryDataset]:
        """Return the first examples, and the last `fraction` of them."""
        boundary = math.floor(len(self._rows) * (1 - fraction))
        if not 0 < boundary < len(self._rows):
            raise ValueError(f"validation_split={fraction} of {len(self._rows)} examples leaves one part empty")
        create_part = functools.partial(MemoryDataset, self._examples, self._inputs)
        return create_part(self._batching, self._rows[:boundary]), create_part(batching, self._rows[boundary:])

    def peek_examples(self) -> Examples:
        return self._examples

    def get_state(self) -> Mapping[str, Any]:
        return {"seed": self._seed, "example_count": len(self._rows), "batch_limit": list(self._limit)}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        if state.get("example_count") != len(self._rows) or list(state["batch_limit"]) != list(self._limit):
            raise ValueError("it was saved with another number of examples or another batch size")
        self._seed = state["seed"]

    def iterate_sweep(self, sweep_index: int = 0, skipped_count: int = 0) -> Iterator[Examples]:
        order: range | np.ndarray = self._rows
        if self._batching.shuffle is not False:
            order = np.random.default_rng([self._seed, sweep_index]).permutation(len(order)) + self._rows.start
        starts = self._iterate_token_starts(order) if self._counts_tokens else range(0, len(order), self._limit.size)
        bounds = itertools.pairwise(itertools.chain(starts, [len(order)]))
        for start, stop in itertools.islice(bounds, skipped_count, None):
            indices = _to_indices(order[start:stop])
            columns = [select(indices) for select in self._selectors]
            for index in self._sequence_indices if self._counts_tokens else ():
                # With the limit, the compiler can choose one capacity for all batches.
                value = columns[index] = to_value(self._inputs[index], columns[index])
                value.row_limit = self._limit.size
            yield Examples(columns, stop - start)

    def _iterate_token_starts(self, order: range | np.ndarray) -> Iterator[int]:
        """Yield the offset in `order` of each batch. An empty sequence counts as one token."""
        free_count, limit = 0, self._limit.size
        for offset in range(0, len(order), _LENGTH_BLOCK_SIZE):
            indices = _to_indices(order[offset : offset + _LENGTH_BLOCK_SIZE])
            lengths = [
                count_steps(self._examples.columns[index], indices, len(self._inputs[index].dynamic_axes) - 1)
                for index in self._sequence_indices
            ]
            totals = np.concatenate([[0], np.max(lengths, axis=0, initial=1).cumsum()])
            # The running total of tokens up to which the current batch has room.
            end, position = free_count, -1
            while (position := max(int(totals[1:].searchsorted(end, "right")), position + 1)) < len(indices):
                end = totals[position] + limit
                yield offset + position
            free_count = end - totals[-1]


def _to_indices(order: range | np.ndarray) -> np.ndarray:
    return np.arange(order.start, order.stop) if isinstance(order, range) else order


class SourceDataset(Dataset):
    """A minibatch source, which is rewound when it ends."""

    def __init__(self, source: _Source, bind_fields: Callable[[Any], Examples], limit: BatchLimit) -> None:
        self._source, self._bind_fields, self._limit = source, bind_fields, limit
        self._initial_state = source.get_checkpoint_state()
        self._first_examples: Examples | None = None
        self._opened_sweep: Iterator[Examples] | None = None

    def peek_examples(self) -> Examples:
        # A user's source may be unable to rewind, so the first sweep continues from this minibatch.
        if self._first_examples is None:
            self._first_examples, self._opened_sweep = _peek_batch(self._read_sweep())
        return self._first_examples

    def get_state(self) -> Mapping[str, Any]:
        return self._initial_state if self._opened_sweep else self._source.get_checkpoint_state()

    def restore_state(self, state: Mapping[str, Any]) -> None:
        self._source.restore_from_checkpoint(state)
        self._opened_sweep = None

    def iterate_sweep(self, sweep_index: int = 0, skipped_count: int = 0) -> Iterator[Examples]:
        batches, self._opened_sweep = self._opened_sweep or self._read_sweep(), None
        return itertools.islice(batches if self._limit.counts_tokens else self._regroup(batches), skipped_count, None)

    def _read_sweep(self) -> Iterator[Examples]:
        size = self._limit.size if self._limit.counts_tokens else max(self._limit.size, _MIN_READ_TOKENS)
        minibatch = self._source._next_in_loop(size, True)
        if not minibatch:
            self._source.restore_from_checkpoint(self._initial_state)
            minibatch = self._source._next_in_loop(size, True)
        while minibatch:
            yield self._bind_fields(minibatch)
            if any(data.end_of_sweep for data in minibatch.values()):
                return
            minibatch = self._source._next_in_loop(size, True)

    def _regroup(self, minibatches: Iterator[Examples]) -> Iterator[Examples]:
        """Sources count tokens. Yield their sequences in batches of a fixed number."""
        size, remainder = self._limit.size, None
        for minibatch in minibatches:
            require_whole_sequences(minibatch)
            count = minibatch.example_count
            if remainder:
                count += remainder.example_count
                pairs = cast(Iterable[Sequence[Value]], zip(remainder.columns, minibatch.columns, strict=True))
                minibatch = Examples(list(map(concatenate_values, pairs)), count)
            *batches, rest = np.split(np.arange(count), range(size, count + 1, size))
            yield from (select_examples(minibatch, indices) for indices in batches)
            remainder = select_examples(minibatch, rest) if len(rest) else None
        if remainder:
            yield remainder


class IterableDataset(Dataset):
    """Batches from the user's code. `open_sweep` takes the sweep's index."""

    def __init__(self, open_sweep: Callable[[int], Iterable[Any]], bind_batch: Callable[[Any], Examples]) -> None:
        self._open_sweep, self._bind_batch = open_sweep, bind_batch
        self._first_examples: Examples | None = None
        self._opened_sweep: Iterator[Examples] | None = None

    def peek_examples(self) -> Examples:
        if self._first_examples is None:
            self._first_examples, self._opened_sweep = _peek_batch(map(self._bind_batch, self._open_sweep(0)))
        return self._first_examples

    def iterate_sweep(self, sweep_index: int = 0, skipped_count: int = 0) -> Iterator[Examples]:
        batches, self._opened_sweep = self._opened_sweep, None
        if batches is None or sweep_index:
            batches = map(self._bind_batch, self._open_sweep(sweep_index))
        return itertools.islice(batches, skipped_count, None)


def _peek_batch(batches: Iterator[Examples]) -> tuple[Examples, Iterator[Examples]]:
    first = next(batches, None)
    if first is None:
        raise ValueError("the data has no batches; if it is an iterator or a source, it may have been read to its end")
    return first, itertools.chain([first], batches)
