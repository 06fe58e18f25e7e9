"""The encodings of version 1 files: little-endian numbers, UTF-16 strings, lists, shapes and matrices."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable

import numpy as np

from cntk_layers.formats.dictionary import MAX_RANK
from cntk_layers.graph.types import Shape

#: The dense size of all sparse matrices in a file, as a multiple of the file's size.
MAX_SPARSE_EXPANSION = 100
DTYPES_BY_SIZE: dict[int, type[np.floating]] = {4: np.float32, 8: np.float64}

_TERMINATOR = b"\0\0"
_CSC_FORMAT, _CSR_FORMAT = 6, 7


def encode_string(text: str) -> bytes:
    return text.encode("utf-16-le") + _TERMINATOR


class ByteStream:
    """A cursor in a file's bytes. Each read checks its size against the remaining bytes before it allocates."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0
        self._sparse_byte_budget = MAX_SPARSE_EXPANSION * len(data)

    @property
    def remaining_bytes(self) -> int:
        return len(self._data) - self.offset

    def _require_bytes(self, size: int) -> None:
        if size > self.remaining_bytes:
            raise ValueError(
                f"it is cut short or corrupt: {size} bytes are needed at offset {self.offset} of {len(self._data)}"
            )

    def _read_bytes(self, size: int) -> memoryview:
        self._require_bytes(size)
        self.offset += size
        return memoryview(self._data)[self.offset - size : self.offset]

    def _read_integer(self, size: int, signed: bool) -> int:
        return int.from_bytes(self._read_bytes(size), "little", signed=signed)

    def read_bool(self) -> bool:
        return bool(self._read_integer(1, signed=False))

    def read_i32(self) -> int:
        return self._read_integer(4, signed=True)

    def read_u32(self) -> int:
        return self._read_integer(4, signed=False)

    def read_i64(self) -> int:
        return self._read_integer(8, signed=True)

    def read_u64(self) -> int:
        return self._read_integer(8, signed=False)

    def read_f32(self) -> float:
        return struct.unpack("<f", self._read_bytes(4))[0]

    def read_f64(self) -> float:
        return struct.unpack("<d", self._read_bytes(8))[0]

    def read_array(self, dtype: type[np.number], count: int) -> np.ndarray:
        """An aligned, writable copy of `count` elements."""
        stored_dtype = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self._read_bytes(count * stored_dtype.itemsize), stored_dtype).astype(dtype)

    def read_string(self) -> str:
        end = self._data.find(_TERMINATOR, self.offset)
        while end >= 0 and (end - self.offset) % 2:
            end = self._data.find(_TERMINATOR, end + 1)
        size = (end if end >= 0 else len(self._data)) - self.offset
        return str(self._read_bytes(size + len(_TERMINATOR))[:size], "utf-16-le", "replace")

    def has_marker(self, marker: str, distance: int = 0) -> bool:
        """Whether `marker` starts `distance` bytes after the cursor."""
        return self._data.startswith(encode_string(marker), self.offset + distance)

    def accept_marker(self, marker: str) -> bool:
        """Consume `marker` if it is next, and return whether it was."""
        is_present = self.has_marker(marker)
        if is_present:
            self.read_string()
        return is_present

    def expect_marker(self, marker: str) -> None:
        self._require_bytes(len(encode_string(marker)))
        if not self.accept_marker(marker):
            raise ValueError(f"it is corrupt: expected the marker '{marker}' at offset {self.offset}")

    def read_items[Item](self, read_item: Callable[[], Item], count: int) -> list[Item]:
        if count < 0:
            raise ValueError(f"it is corrupt: the count before offset {self.offset} is {count}")
        self._require_bytes(count)
        return [read_item() for _ in range(count)]

    def read_list[Item](self, read_item: Callable[[], Item]) -> list[Item]:
        return self.read_items(read_item, self.read_u64())

    def read_shape(self, allow_image_encoding: bool = False) -> Shape:
        """A shape in Python's axis order. The image encoding is three 64-bit sizes: width, height and channels."""
        rank = self.read_u32()
        if allow_image_encoding and rank and self._data.startswith(bytes(4), self.offset):
            self.read_u32()
            width, height, channels = rank, self.read_u64(), self.read_u64()
            return height, width, channels
        if rank > MAX_RANK:
            raise ValueError(f"it is corrupt: the shape before offset {self.offset} has more than {MAX_RANK} axes")
        return tuple(self.read_items(self.read_u32, rank)[::-1])

    def read_matrix(self) -> np.ndarray:
        """The elements of a dense or sparse matrix as a vector, in column-major order."""
        is_sparse = self._read_bytes(1) == b"s"
        self.expect_marker("BMAT")
        element_size = self.read_u64()
        if element_size not in DTYPES_BY_SIZE:
            raise ValueError(f"a matrix has elements of {element_size} bytes; only 4 and 8 are supported")
        dtype = DTYPES_BY_SIZE[element_size]
        self.read_string()  # The matrix's name.
        storage_format = self.read_i32()
        if is_sparse:
            values = self._read_sparse_body(dtype, storage_format)
        else:
            values = self.read_array(dtype, self.read_u64() * self.read_u64())
        self.expect_marker("EMAT")
        return values

    def _read_sparse_body(self, dtype: type[np.floating], storage_format: int) -> np.ndarray:
        nonzero_count, column_count, row_count = self.read_items(self.read_u64, 3)
        shape = (row_count, column_count)
        self._sparse_byte_budget -= math.prod(shape) * np.dtype(dtype).itemsize
        if self._sparse_byte_budget < 0:
            raise ValueError(f"a sparse matrix of shape {shape} expands to over {MAX_SPARSE_EXPANSION} times the file")
        dense = np.zeros(math.prod(shape), dtype)
        if not nonzero_count:
            return dense
        if storage_format not in (_CSC_FORMAT, _CSR_FORMAT):
            raise ValueError(f"it is corrupt: a sparse matrix has the unknown format {storage_format}")
        by_column = dense.reshape(column_count, row_count)
        lines = by_column if storage_format == _CSC_FORMAT else by_column.T
        values, indices = self.read_array(dtype, nonzero_count), self.read_array(np.int32, nonzero_count)
        counts = np.diff(self.read_array(np.int32, len(lines) + 1).astype(np.int64))
        if counts.sum() != nonzero_count or counts.min() < 0 or indices.min() < 0 or indices.max() >= lines.shape[1]:
            raise ValueError(f"it is corrupt: a sparse matrix of shape {shape} has invalid indices or offsets")
        lines[np.arange(len(lines)).repeat(counts), indices] = values
        return dense
