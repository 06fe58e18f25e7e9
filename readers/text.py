"""Text files in blocks of whole lines, whatever their line ends."""

from __future__ import annotations

import bisect
import decimal
import os
import re
import stat
from collections.abc import Iterator

from cntk_layers.readers.errors import ReadError, make_read_error

MAX_LINE_BYTES = 64 * 2**20
BLOCK_BYTES = 2**20
_BOM = b"\xef\xbb\xbf"
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")


def file_size(path: str) -> int:
    """The size of a file that can be read in any order. Opening a pipe instead could block for ever."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise make_read_error(
            path, None, "this is a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        )
    return status.st_size


def find_file(path: str) -> str:
    """A path written on Windows has backslashes, which elsewhere may also be part of a name."""
    return path.replace("\\", "/") if "\\" in path and not os.path.exists(path) else path


def parse_integer(word: str) -> int | None:
    """The value of a number in any ordinary spelling, such as 20 or 2.000e+01, if it is whole and under 2**64."""
    if len(word) < 19 and word.isdigit() and word.isascii():
        return int(word)
    if len(word) > 100 or not _NUMBER.fullmatch(word):
        return None
    value = decimal.Decimal(word)
    return int(value) if value == int(value) and abs(int(value)) < 2**64 else None


def _normalize_line_ends(block: bytes) -> bytes:
    return block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


class TextFile:
    """Readers remember byte offsets. Lines are only counted when an error has to name one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.size = file_size(self.name)
        self._working_directory = os.getcwd()
        self.path = os.path.join(self._working_directory, self.name)
        self._known_lines = [(0, 1)]

    def blocks(self, start: int = 0, stop: int | None = None, size: int = BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
        """The offset and bytes of each block from `start` to `stop`. Blocks grow from `size` to the usual size."""
        stop = self.size if stop is None else stop
        with open(self.path, "rb", buffering=0) as file:
            read_size = size
            while start < stop:
                file.seek(start)
                block = file.read(min(read_size, stop - start))
                if len(block) < min(read_size, stop - start):
                    raise make_read_error(
                        self.name, None, "the file has shrunk since it was opened; make a new deserializer"
                    )
                end = len(block)
                if start + end < stop:
                    # The last two bytes might be the start of CR CR LF.
                    end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -2) + 1
                if (nul := block.find(b"\0", 0, end or None)) >= 0:
                    line = self.line_at(start) + _normalize_line_ends(block[:nul]).count(b"\n")
                    raise make_read_error(self.name, line, "not UTF-8 text (UTF-16?); save it as UTF-8")
                if end:
                    yield start, block[:end]
                    start += end
                    read_size = size = min(2 * size, BLOCK_BYTES)
                elif read_size > MAX_LINE_BYTES:
                    raise self.error(start, f"the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MB")
                else:
                    read_size = min(4 * read_size, MAX_LINE_BYTES + 3)

    def lines(self) -> Iterator[tuple[int, str]]:
        """The number and text of each line that is not blank, without surrounding blanks."""
        number = 1
        for _, block in self.blocks():
            lines = _normalize_line_ends(block).decode("utf-8-sig", "surrogateescape").split("\n")
            for index, line in enumerate(lines, number):
                if line := line.lstrip("\ufeff").strip(" \t"):
                    yield index, line
            number += len(lines) - 1

    def raw_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """The number, offset and bytes of each line that is not blank."""
        number = 1
        for offset, block in self.blocks():
            # The same length as before, so that offsets hold.
            for line in block.replace(b"\r\r\n", b" \r\n").splitlines(keepends=True):
                if line.removeprefix(_BOM).strip():
                    yield number, offset, line.rstrip(b"\r\n")
                number, offset = number + 1, offset + len(line)

    def line_at(self, offset: int) -> int:
        start, line = self._known_lines[bisect.bisect(self._known_lines, offset, key=lambda known: known[0]) - 1]
        line += sum(_normalize_line_ends(block).count(b"\n") for _, block in self.blocks(start, offset))
        bisect.insort(self._known_lines, (offset, line))
        return line

    def error(self, offset: int, cause: str) -> ReadError:
        return make_read_error(self.name, self.line_at(offset), cause)

    def resolve(self, path: str) -> str:
        """A path named in this file, made absolute. A leading `...` stands for the file's own directory."""
        if path[:4] in (".../", "...\\"):
            return os.path.dirname(self.path) + path[3:]
        return path if path.startswith("/") else os.path.join(self._working_directory, path)
