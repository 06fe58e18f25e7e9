"""Writes CTF from arrays."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from cntk_layers.readers.arrays import check_same_count, is_list_of_sequences, make_column
from cntk_layers.readers.columns import Column, Rows
from cntk_layers.readers.streams import check_alias

from cntk_layers.files import atomic_write
from cntk_layers.graph.type_aliases import FeedData
from cntk_layers.values import SparseRows

_WRITTEN_AT_ONCE = 2**18


def make_columns(streams: Mapping[str, Any]) -> dict[str, Column]:
    if not isinstance(streams, Mapping):
        raise TypeError(f"expected a dict from stream names to data, got {type(streams).__name__}")
    columns = {name: make_column(name, streams[name], is_list_of_sequences(streams[name])) for name in streams}
    if not check_same_count(columns):
        raise ValueError("there is no data to write")
    for name, column in columns.items():
        if not column.lengths.all() or 0 in column.rows.shape:
            raise ValueError(f"stream '{name}': item {column.lengths.argmin()} is empty; it needs at least one value")
    return columns


def split_columns(columns: Mapping[str, Column], nbytes: int) -> Iterator[tuple[int, list[Column]]]:
    """The sequences in runs of about this size, each with the number of its first."""
    count = len(next(iter(columns.values())))
    step = max(count * nbytes // sum(column.nbytes for column in columns.values()), 1)
    for start in range(0, count, step):
        yield start, [column.slice(start, min(start + step, count)) for column in columns.values()]


def write_ctf(filename: str | os.PathLike[str], streams: Mapping[str, FeedData]) -> None:
    """Write a CTF file. Sparse data is written as `index:value`, and all values as float32.

    Args:
        filename: The output path. An existing file is replaced atomically.
        streams: Maps each field to an array or sparse matrix with a sample in each row, a list with one of those for
            each sequence, or a `Value`.
    """
    columns = make_columns(streams)
    aliases = [check_alias(name, name) for name in columns]
    has_ids = any(column.offsets is not None for column in columns.values())
    with atomic_write(filename) as file:
        for first, run in split_columns(columns, _WRITTEN_AT_ONCE):
            texts = [iter(_format_samples(alias, column.rows)) for alias, column in zip(aliases, run, strict=True)]
            lines: list[str] = []
            for number, lengths in enumerate(zip(*(column.lengths.tolist() for column in run), strict=True), first):
                lines += _format_lines(f"{number}\t" * has_ids, list(map(itertools.islice, texts, lengths)))
            file.write("\n".join([*lines, ""]).encode())


def sequence_to_cntk_text_format(
    seq_idx: int, alias_tensor_map: Mapping[str, np.ndarray | Sequence[npt.ArrayLike]]
) -> str:
    r"""Format one sequence as dense CTF text.

    Args:
        seq_idx: The sequence id that starts each line.
        alias_tensor_map: Maps each field to an array of shape `(steps, *sample_shape)`. Step counts may differ.

    Returns:
        One line for each step, with the fields in sorted order and no final newline.

    Example:
        >>> C.io.sequence_to_cntk_text_format(7, {"x": np.array([[1, 2], [3, 4]]), "y": np.array([[0.5]])})
        '7\t|x 1 2 |y 0.5\n7\t|x 3 4'
    """
    texts = [
        [f"|{alias} {' '.join(np.ravel(step).astype(str))}" for step in alias_tensor_map[alias]]
        for alias in sorted(alias_tensor_map)
    ]
    return "\n".join(_format_lines(f"{seq_idx}\t", texts))


def _format_lines(head: str, samples: list[Any]) -> list[str]:
    return [head + " ".join(filter(None, step)) for step in itertools.zip_longest(*samples)]


def _format_samples(alias: str, rows: Rows) -> list[str]:
    if isinstance(rows, SparseRows):
        words = list(map("{}:{}".format, rows.indices.tolist(), _format_numbers(alias, rows.values)))
        bounds = rows.indptr.tolist()
    else:
        words = _format_numbers(alias, rows.ravel())
        bounds = range(0, rows.size + 1, rows.size // len(rows))
    return [" ".join([f"|{alias}", *words[start:stop]]) for start, stop in itertools.pairwise(bounds)]


def cast_to_finite_float32(name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32)
    if not np.isfinite(numbers).all():
        raise ValueError(
            f"stream '{name}' has the value {values[~np.isfinite(numbers)][0]}, which is no finite float32"
        )
    return numbers


def _format_numbers(alias: str, values: np.ndarray) -> list[str]:
    """The shortest text that reads back as the same float32."""
    numbers = cast_to_finite_float32(alias, values)
    if (np.abs(numbers) < 2**31).all() and (numbers == np.trunc(numbers)).all():
        return list(map(str, numbers.astype(np.int32).tolist()))
    with np.printoptions(legacy=False):
        return list(map(str, numbers))
