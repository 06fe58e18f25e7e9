"""Runs users' Python from inside compiled programs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

NO_HANDLE = -1


@dataclasses.dataclass(eq=False)
class SavedState:
    """The state that a forward pass saved for its backward pass."""

    state: Any


@dataclasses.dataclass
class Run:
    """One run of a program on a minibatch. Its stages, and debugging tools, run on the same minibatch before it."""

    program: Hashable
    training: bool
    #: Shared by all runs on the minibatch.
    memo: dict[Hashable, Any]
    _call_counts: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)

    def call_once[Result](self, key: Hashable, function: Callable[[], Result]) -> Result:
        """The result of `function`, unless an earlier run on the minibatch has made the same call of `key`."""
        self._call_counts[key] += 1
        entry = key, self._call_counts[key]
        if entry not in self.memo:
            self.memo[entry] = function()
        return self.memo[entry]


# Callbacks run on XLA's threads, so programs that have any run one at a time and share these.
_program_lock = threading.RLock()
_failures: list[BaseException] = []
_handles = itertools.count()
_states: weakref.WeakValueDictionary[int, SavedState] = weakref.WeakValueDictionary()
_saved_states: list[SavedState] = []
_runs: list[Run] = []
_in_callback = threading.local()


def get_current_run() -> Run:
    """The run that a callback belongs to. A program that `to_jax` has exported is run without one."""
    return _runs[-1] if _runs else Run(None, False, {})


def call_host(function: Callable[..., Any], results: Any, *operands: Any) -> Any:
    """Call `function` on NumPy arrays, in program order. `results` gives the shapes and types of what it returns.

    An exception must not pass through XLA, so it is kept for `enter_callback_scope`, and zeros are returned.
    """
    dtypes = jax.tree.map(lambda operand: np.dtype(operand.dtype), operands)

    def run_on_host(*words: Any) -> Any:
        if not _failures:
            _in_callback.depth = getattr(_in_callback, "depth", 0) + 1
            try:
                outputs = function(*jax.tree.map(_decode_words, words, dtypes))
                return jax.tree.map(lambda like, x: _encode_words(np.asarray(x, like.dtype), np), results, outputs)
            except BaseException as error:
                _failures.append(error)
            finally:
                _in_callback.depth -= 1
        return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), as_words)

    as_words = jax.eval_shape(functools.partial(jax.tree.map, _encode_words), results)
    words = io_callback(run_on_host, as_words, *jax.tree.map(_encode_words, operands), ordered=True)
    return jax.tree.map(lambda like, x: x if x.dtype == like.dtype else x.view(like.dtype)[..., 0], results, words)


def _encode_words(array: Any, module: Any = jnp) -> Any:
    """JAX's 64-bit mode does not reach a callback's thread, so doubles travel as pairs of 32-bit words."""
    return module.array(array)[..., None].view(np.uint32) if array.dtype.itemsize == 8 else array


def _decode_words(words: Any, dtype: np.dtype) -> np.ndarray:
    array = np.array(words)
    return array.view(dtype)[..., 0] if dtype.itemsize == 8 else array


@contextlib.contextmanager
def enter_callback_scope(scope: contextlib.AbstractContextManager[Any], run: Run) -> Iterator[list[SavedState]]:
    """The scope of a program that calls back. It waits for the program, and raises what a callback raised.

    Afterwards, the program's state handles are valid only while someone holds the list that this yields.
    """
    # A program that a callback starts belongs to the one that holds the lock.
    is_nested = getattr(_in_callback, "depth", 0)
    with contextlib.nullcontext() if is_nested else _program_lock, scope:
        first = len(_saved_states)
        saved_states: list[SavedState] = []
        _runs.append(run)
        try:
            yield saved_states
        finally:
            if not is_nested:
                jax.effects_barrier()
            _runs.pop()
            failure = _failures[0] if _failures else None
            _failures.clear()
            saved_states.extend(_saved_states[first:])
            del _saved_states[first:]
        if failure:
            raise failure


def save_state(state: Any) -> np.int32:
    """A handle under which a Python object is kept until the program ends."""
    if state is None:
        return np.int32(NO_HANDLE)
    handle = next(_handles) % 2**31
    _saved_states.append(SavedState(state))
    _states[handle] = _saved_states[-1]
    return np.int32(handle)


def load_state(handle: Any) -> Any:
    """The object that `save_state` was given."""
    return None if handle == NO_HANDLE else _states[int(handle)].state
