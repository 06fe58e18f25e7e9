"""Threads that exist only while they have work, so that an idle source owns none."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable, Iterable, Iterator

_current = threading.local()


class _Worker(threading.Thread):
    def __init__(self, target: Callable[[], None]) -> None:
        super().__init__(target=target, name="cntk_layers reader", daemon=True)


class _Cancelled(BaseException):
    """Unwinds a read-ahead thread whose results nobody wants."""


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stop_if_cancelled() -> None:
    """Long jobs call this between steps, so that closing a source need not wait for them."""
    if getattr(_current, "cancelled", None) and _current.cancelled.is_set():
        raise _Cancelled


def parallel_map[T, R](work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """`map` on this thread and `threads - 1` others. Items are drawn as needed, and the earliest failure is raised."""
    source, lock = iter(items), threading.Lock()
    results: list = []
    failures: dict[int, BaseException] = {}

    def drain() -> None:
        index = 0
        try:
            while not failures:
                with lock:
                    index = len(results)
                    stop_if_cancelled()
                    try:
                        item = next(source)
                    except StopIteration:
                        return
                    results.append(None)
                results[index] = work(item)
        except BaseException as error:
            failures.setdefault(index, error)

    helpers = [_Worker(drain) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[min(failures)]
    return results


class ReadAhead[T]:
    """Runs an iterator a few items ahead of its consumer, who gets its exception in turn."""

    DEPTH = 4

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._ready: collections.deque[T | BaseException] = collections.deque()
        self._changed = threading.Condition()
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_filling = self._is_over = False
        self._process = os.getpid()

    @property
    def survived_fork(self) -> bool:
        """Whether this is a child process, which has the queue but not the thread."""
        return self._process != os.getpid()

    def next(self) -> T | None:
        """The next item, or None after the last."""
        with self._changed:
            if not (self._is_filling or self._is_over) and len(self._ready) <= self.DEPTH // 2:
                self._join()
                self._is_filling = True
                self._thread = _Worker(self._fill)
                self._thread.start()
            self._changed.wait_for(lambda: self._ready or self._is_over)
            item = self._ready.popleft() if self._ready else None
        if self._is_over:
            self._join()
        if isinstance(item, BaseException) and not isinstance(item, StopIteration):
            raise item
        return None if isinstance(item, BaseException) else item

    def close(self) -> None:
        self._cancelled.set()
        # The garbage collector may call this on a thread that ours is waiting for.
        if not isinstance(threading.current_thread(), _Worker):
            self._join()

    def _join(self) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _fill(self) -> None:
        _current.cancelled = self._cancelled
        should_continue = True
        while should_continue:
            item: T | BaseException
            try:
                stop_if_cancelled()
                item = next(self._items)
            except BaseException as error:
                item = error
            with self._changed:
                self._ready.append(item)
                self._is_over = isinstance(item, BaseException)
                self._is_filling = should_continue = not self._is_over and len(self._ready) < self.DEPTH
                self._changed.notify()
