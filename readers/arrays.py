"""Turns the arrays that users hold into columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from cntk_layers.readers.columns import Column, compute_offsets, concatenate_ranges, take_rows
from cntk_layers.readers.minibatch import MinibatchData

from cntk_layers.values import SparseRows, Value
from cntk_layers.values.parsing import join_sequences
from cntk_layers.values.sparse_rows import is_scipy_sparse


def is_list_of_sequences(data: Any) -> bool:
    """A list of vectors of one length is taken for samples."""
    if isinstance(data, (Value, MinibatchData)):
        return _get_value(data).lengths is not None
    is_list = isinstance(data, (list, tuple)) or (isinstance(data, np.ndarray) and data.dtype == object)
    if not is_list or len(data) == 0:
        return False
    try:
        return is_scipy_sparse(data[0]) or np.ndim(data[0]) > 1 or len({np.size(item) for item in data}) > 1
    except ValueError:
        raise ValueError(
            "an item's samples differ in shape; for nested sequences, pair the data with its type, as in "
            "(data, Sequence[Sequence[Tensor[3]]])"
        ) from None


def _get_value(data: Value | MinibatchData) -> Value:
    return data if isinstance(data, Value) else data.data


def make_column(name: str, data: Any, as_sequences: bool) -> Column:
    """Samples, one to a row of an array or sparse matrix, or else a sequence of such for each item."""
    try:
        if isinstance(data, (Value, MinibatchData)):
            if _get_value(data).outer_lengths:
                raise ValueError("nested sequences can be served only by MinibatchSourceFromData")
            column = Column.of(_get_value(data).rows, _get_value(data).lengths)
        elif is_scipy_sparse(data):
            column = Column(SparseRows.from_scipy([data]))
        elif not as_sequences:
            column = Column(np.asarray(data))
        elif isinstance(data, np.ndarray) and data.ndim > 1:
            column = Column.of(data.reshape(-1, *data.shape[2:]), np.full(len(data), data.shape[1]))
        else:
            column = Column.of(*join_sequences(data)) if len(data) else Column(np.zeros(0))
    except (TypeError, ValueError) as error:
        raise ValueError(f"stream '{name}': {error}") from None
    if column.rows.dtype.kind not in "biuf" or not column.rows.shape:
        raise TypeError(f"stream '{name}' takes an array, a sparse matrix or a list of them, got {data!r:.60}")
    return column


def count_rows_by_item(value: Value) -> np.ndarray:
    """Return the number of samples in each item of the batch axis."""
    offsets = np.arange(len(value) + 1)
    for lengths in value.lengths_by_axis:
        offsets = compute_offsets(lengths)[offsets]
    return np.diff(offsets)


def create_item_selector(value: Value) -> Callable[[np.ndarray], Value]:
    """Return a function from indices along the batch axis to those items of `value`, as whole sequences."""
    offsets_by_axis = list(map(compute_offsets, value.lengths_by_axis))

    def take_items(indices: np.ndarray) -> Value:
        selected = []
        for lengths, offsets in zip(value.lengths_by_axis, offsets_by_axis, strict=True):
            selected.append(lengths[indices])
            indices = concatenate_ranges(offsets[indices], selected[-1])
        innermost = selected.pop() if selected else None
        return Value.from_rows(take_rows(value.rows, indices), innermost, outer_lengths=tuple(selected))

    return take_items


def select_items(value: Value, indices: np.ndarray, row_limit: int = 0) -> Value:
    """Return some items of `value`, which continue the same sequences of the previous minibatch."""
    part = create_item_selector(value)(indices)
    part.continues, part.row_limit = None if value.continues is None else value.continues[indices], row_limit
    return part


def check_same_count(columns: dict[str, Column]) -> int:
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) != 1:
        raise ValueError(f"expected one or more streams with the same number of items, got {counts}")
    return max(counts.values())
