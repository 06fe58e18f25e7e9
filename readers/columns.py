"""Sequences in memory, without padding, and the few ways in which readers rearrange them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cntk_layers.readers.errors import ReadError, ReadLog

from cntk_layers.values import SparseRows

Rows = np.ndarray | SparseRows


def compute_offsets(lengths: Any) -> np.ndarray:
    """Where each piece starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = compute_offsets(lengths)
    positions = np.repeat(starts - offsets[:-1], lengths)
    positions += np.arange(len(positions))
    return positions


def make_one_hot_rows(classes: np.ndarray, dimension: int) -> SparseRows:
    count = len(classes)
    return SparseRows(
        np.arange(count + 1), classes.astype(np.int32, copy=False), np.ones(count, np.float32), (count, dimension)
    )


def take_rows(rows: Rows, index: np.ndarray) -> Rows:
    if not isinstance(rows, SparseRows):
        return rows.take(index, axis=0)
    starts = rows.indptr[index]
    counts = rows.indptr[index + 1] - starts
    entries = starts if (counts == 1).all() else concatenate_ranges(starts, counts)
    return SparseRows(
        compute_offsets(counts), rows.indices[entries], rows.values[entries], (len(index), *rows.shape[1:])
    )


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    if not isinstance(rows, SparseRows):
        return rows[start:stop]
    indptr = rows.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return SparseRows(indptr - indptr[0], rows.indices[entries], rows.values[entries], (stop - start, *rows.shape[1:]))


def join_rows(parts: Sequence[Any]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], SparseRows):
        return np.concatenate(parts)
    indptr = compute_offsets(np.concatenate([np.diff(part.indptr) for part in parts]))
    indices = np.concatenate([part.indices for part in parts])
    values = np.concatenate([part.values for part in parts])
    return SparseRows(indptr, indices, values, (len(indptr) - 1, *parts[0].shape[1:]))


@dataclasses.dataclass(frozen=True)
class ReadContext:
    """What a source passes to its deserializers."""

    log: ReadLog
    threads: int
    #: Seeds random augmentation; it differs from sweep to sweep.
    seed: int = 0


#: Makes real samples from references. Those that it cannot make are named, by row, in the dict.
Expand = Callable[[np.ndarray, ReadContext], tuple[Rows, dict[int, ReadError]]]


@dataclasses.dataclass(frozen=True)
class OneHot:
    """Expands class numbers, which take a quarter of the memory of sparse rows."""

    shape: tuple[int, ...]

    def __call__(self, classes: np.ndarray, context: ReadContext) -> tuple[Rows, dict[int, ReadError]]:
        return make_one_hot_rows(classes, math.prod(self.shape)).reshape((len(classes), *self.shape)), {}


@dataclasses.dataclass
class Column:
    """One stream's samples for a run of sequences."""

    rows: Rows
    #: The first row of each sequence, and the end of the last. None if each sequence is one row.
    offsets: np.ndarray | None = None
    #: If set, `rows` are small references, such as image numbers, to be expanded just before they are served.
    expand: Expand | None = None

    @staticmethod
    def of(rows: Rows, lengths: np.ndarray | None, expand: Expand | None = None) -> Column:
        return Column(rows, None if lengths is None or (lengths == 1).all() else compute_offsets(lengths), expand)

    @staticmethod
    def join(parts: Sequence[Column]) -> Column:
        if len(parts) == 1:
            return parts[0]
        is_flat = all(part.offsets is None for part in parts)
        offsets = None if is_flat else compute_offsets(np.concatenate([part.lengths for part in parts]))
        return Column(join_rows([part.rows for part in parts]), offsets, parts[0].expand)

    @staticmethod
    def join_any(parts: Sequence[Column], context: ReadContext) -> Column:
        """Parts of different chunks, whose references may mean different things."""
        if any(part.expand != parts[0].expand for part in parts):
            parts = [part.expanded(context)[0] for part in parts]
        return Column.join(parts)

    def __len__(self) -> int:
        return len(self.rows) if self.offsets is None else len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.ones(len(self.rows), np.int64) if self.offsets is None else self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        rows = self.rows
        if isinstance(rows, SparseRows):
            return rows.indptr.nbytes + 2 * rows.values.nbytes
        return sum(image.nbytes for image in rows) if rows.dtype == object else rows.nbytes

    def expanded(self, context: ReadContext) -> tuple[Column, dict[int, ReadError]]:
        if self.expand is None or isinstance(self.rows, SparseRows):
            return self, {}
        rows, failures = self.expand(self.rows, context)
        return Column(rows, self.offsets), failures

    def take(self, index: np.ndarray) -> Column:
        if self.offsets is None:
            return Column(take_rows(self.rows, index), None, self.expand)
        starts = self.offsets[index]
        lengths = self.offsets[index + 1] - starts
        return Column(take_rows(self.rows, concatenate_ranges(starts, lengths)), compute_offsets(lengths), self.expand)

    def slice(self, start: int, stop: int) -> Column:
        if self.offsets is None:
            return Column(slice_rows(self.rows, start, stop), None, self.expand)
        offsets = self.offsets[start : stop + 1]
        return Column(slice_rows(self.rows, int(offsets[0]), int(offsets[-1])), offsets - offsets[0], self.expand)


@dataclasses.dataclass
class Chunk:
    """The sequences that a deserializer reads in one go: a column for each of its streams, in order."""

    columns: list[Column]
    #: What joins each sequence to those of other deserializers. None: its position in the whole file.
    keys: np.ndarray | None = None
    #: What each sequence counts towards a minibatch, if the file says so. None: its longest stream.
    sizes: np.ndarray | None = None
    #: Which sequences are good, if some are not. The bad ones stay, so that positions still serve as keys.
    usable: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.columns[0])

    def take(self, index: np.ndarray) -> Chunk:
        keys, sizes, usable = (None if part is None else part[index] for part in (self.keys, self.sizes, self.usable))
        return Chunk([column.take(index) for column in self.columns], keys, sizes, usable)
