"""`Function.eval_chunk`: evaluates a stream piece by piece, with the recurrent state in the caller's hands."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cntk_layers.compiler.batching.planning import Carries, Carry
from cntk_layers.graph.function import Function, combine
from cntk_layers.graph.variable import Variable
from cntk_layers.values import Value
from cntk_layers.values.feeds import bind_feeds
from cntk_layers.workflow.methods import fallback_method


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StreamState:
    """The immutable state of one or more streams after a chunk. `state[index]` is the state of one of them."""

    _outputs: tuple[Variable, ...]
    _carries: Mapping[Variable, Carry]
    _stream_count: int

    def __len__(self) -> int:
        return self._stream_count

    def __getitem__(self, index: int) -> StreamState:
        row = range(self._stream_count)[index]
        carries = {
            delay: Carry(jax.tree.map(lambda array: np.asarray(array)[row : row + 1].copy(), carry.rows), 1)
            for delay, carry in self._carries.items()
        }
        return StreamState(self._outputs, carries, 1)

    def __repr__(self) -> str:
        return f"StreamState({self._stream_count} streams)"


def _merge_carries(states: Sequence[StreamState]) -> Carries:
    if len(states) <= 1:
        return dict(states[0]._carries) if states else {}

    def concatenate_rows(*arrays: jax.Array) -> np.ndarray:
        return np.concatenate([np.asarray(array)[: len(state)] for array, state in zip(arrays, states, strict=True)])

    stream_count = sum(map(len, states))
    return {
        delay: Carry(jax.tree.map(concatenate_rows, *(state._carries[delay].rows for state in states)), stream_count)
        for delay in states[0]._carries
    }


class _ChunkEvaluator:
    """Evaluates its own view of a model, so that the state of the model's `eval` is unaffected."""

    def __init__(self, model: Function) -> None:
        self.function, self._lock = combine(model.outputs), threading.Lock()
        self._carries: Carries = self.function._cache.setdefault("carries", {})

    def evaluate_chunk(self, feeds: Mapping[Variable, Value], carries: Carries) -> tuple[Any, Carries]:
        with self._lock:
            self._carries.clear()
            self._carries.update(carries)
            return self.function.eval(feeds), dict(self._carries)


@fallback_method
def eval_chunk(
    self: Function, data: object, state: StreamState | Sequence[StreamState | None] | None = None
) -> tuple[Any, StreamState]:
    """Evaluate the next time steps of some streams. The model keeps no state, so it can serve any number of them.

    Args:
        data: A sequence for each stream, in any form that `eval` takes.
        state: None to start the streams, or the state from their previous chunk. To batch other streams together, pass
            a list with a state or None for each.

    Returns:
        The outputs, as from `eval`, and the new state.

    Example:
        >>> total = C.layers.Recurrence(C.plus)(C.sequence.input_variable(1))
        >>> _, state = total.eval_chunk([[1, 2]])
        >>> total.eval_chunk([[10], [10]], [None, state])[0]
        [array([[10.]], dtype=float32), array([[13.]], dtype=float32)]
    """
    if "chunk evaluator" not in self._cache:
        self._cache["chunk evaluator"] = _ChunkEvaluator(self)
    evaluator: _ChunkEvaluator = self._cache["chunk evaluator"]
    feeds = bind_feeds(data, evaluator.function.arguments)
    sequences = [value for value in feeds.values() if value.lengths is not None]
    if not sequences:
        raise ValueError("eval_chunk needs a model with a sequence input; use eval")
    stream_count = sequences[0].num_sequences
    entries: Sequence[Any] = (
        [None] * stream_count if state is None else state if isinstance(state, (list, tuple)) else [state]
    )
    states = [entry for entry in entries if entry is not None]
    if not all(isinstance(each, StreamState) and each._outputs == self.outputs for each in states):
        raise ValueError(f"state must come from eval_chunk of this model, got {state!r}")
    is_continued = np.repeat(
        [each is not None for each in entries], [1 if each is None else len(each) for each in entries]
    )
    if len(is_continued) != stream_count:
        raise ValueError(f"the state is of {len(is_continued)} streams, but the data has {stream_count} sequences")
    for value in sequences:
        value.continues = np.where(is_continued, is_continued.cumsum() - 1, -1) if states else None
    outputs, carries = evaluator.evaluate_chunk(feeds, _merge_carries(states))
    return outputs, StreamState(self.outputs, carries, stream_count)
