"""What readers say about bad data."""

from __future__ import annotations

import collections
import threading
import warnings


class ReadError(ValueError, RuntimeError):
    """Data that cannot be read. It is a RuntimeError too, since CNTK programs catch those."""


def make_read_error(path: str, line: int | None, cause: str) -> ReadError:
    where = path if line is None else f"{path}, line {line}"
    return ReadError(f"{where}: {cause}".encode(errors="backslashreplace").decode())


def quote_excerpt(text: str | bytes) -> str:
    """A short excerpt of a file for a message, with invisible characters spelled out."""
    if isinstance(text, bytes):
        text = text[:400].decode("utf-8-sig", "surrogateescape")
    return repr(text if len(text) <= 40 else text[:40] + "...")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class ReadLog:
    """Spends a source's `max_errors`, and holds warnings until the caller's thread can issue them.

    Data is read again in later sweeps, so a message counts only the first time.
    """

    def __init__(self, max_errors: int = 0) -> None:
        self._max_errors = max_errors
        self._errors: set[str] = set()
        self._warned: set[str] = set()
        self._pending: collections.deque[str] = collections.deque()
        self._lock = threading.Lock()

    def skip(self, error: ReadError) -> None:
        """Record that a bad sequence is left out, or raise its error if no more are allowed."""
        with self._lock:
            if str(error) not in self._errors and len(self._errors) >= self._max_errors:
                if self._max_errors:
                    raise ReadError(f"{error} (more bad sequences than max_errors={self._max_errors})") from None
                raise error from None
            self._errors.add(str(error))
        self.warn(f"skipped a sequence: {error}")

    def warn(self, message: str) -> None:
        with self._lock:
            if message not in self._warned:
                self._warned.add(message)
                self._pending.append(message)

    def issue_warnings(self) -> None:
        while self._pending:
            warnings.warn(self._pending.popleft(), stacklevel=2)
