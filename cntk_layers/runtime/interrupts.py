"""Defers Python signal handlers while a model is in an inconsistent state."""

from __future__ import annotations

# The wrappers in `signal` convert to and from enums, which would cost a small training step a tenth of its time.
import _signal  # type: ignore[import-not-found]
import contextlib
import itertools
import signal
import threading
from collections.abc import Callable
from types import FrameType

_SIGNAL_NUMBERS = tuple(map(int, signal.valid_signals()))


class DeferredSignals:
    """A scope in which no Python signal handler runs. The handlers of signals that arrive run when it exits.

    With `is_interruptible`, Ctrl-C still raises `KeyboardInterrupt` at once, unless the program has its own handler.
    """

    __slots__ = ("_handlers", "_is_active", "_is_interruptible", "_pending")

    def __init__(self, *, is_interruptible: bool = False) -> None:
        self._is_interruptible, self._is_active = is_interruptible, False
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._pending: list[tuple[int, FrameType | None]] = []

    def __enter__(self) -> None:
        # Handlers run only on the main thread.
        if threading.current_thread() is not threading.main_thread():
            return
        for number in itertools.compress(_SIGNAL_NUMBERS, map(callable, map(_signal.getsignal, _SIGNAL_NUMBERS))):
            handler = _signal.getsignal(number)
            if not (self._is_interruptible and handler is signal.default_int_handler):
                self._handlers[number] = handler
                _signal.signal(number, self)
        # Until here signals are forwarded, so one that aborts this method leaves the handlers working.
        self._is_active = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_active:
            self._pending.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    _signal.signal(number, handler)
        finally:
            self._is_active = False
            if self._pending:
                self._run_pending_handlers()

    def _run_pending_handlers(self) -> None:
        """Run them in order of arrival, even if one raises."""
        with contextlib.ExitStack() as stack:
            while self._pending:
                stack.callback(self, *self._pending.pop())
