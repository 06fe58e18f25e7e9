"""A column is one input's data for many examples. It is parsed one batch at a time, to bound memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cntk_layers.readers import MinibatchData
from cntk_layers.readers import columns as reader_columns
from cntk_layers.readers.arrays import count_rows_by_item, create_item_selector
from cntk_layers.train.slicing import get_sequence_lengths
from cntk_layers.values import Value
from cntk_layers.values.sparse_rows import is_scipy_sparse

if TYPE_CHECKING:
    import scipy.sparse

type Column = np.ndarray | list[Any] | scipy.sparse.csr_matrix | Value


def to_column(data: Any) -> Column:
    """Convert arrays, lists, pandas objects, PyTorch tensors, sparse matrices and Hugging Face encodings."""
    if isinstance(data, (Value, MinibatchData)):
        return data if isinstance(data, Value) else data.data
    if is_scipy_sparse(data):
        return data.tocsr()
    if hasattr(data, "detach"):
        data = data.detach().cpu()
    if hasattr(data, "__array__"):
        array = np.asarray(data)
        if array.ndim and array.dtype.kind in "biuf":
            return array.view(np.uint8) if array.dtype == bool else array
        data = array.tolist()
    if isinstance(data, str) or not isinstance(data, Iterable):
        raise TypeError(f"expected an array or a list with one element for each example, got {data!r}")
    items = data if isinstance(data, list) else list(data)
    if items and hasattr(items[0], "ids"):
        return remove_padding([each.ids for each in items], [each.attention_mask for each in items])
    if items and hasattr(items[0], "detach"):
        return [np.asarray(each.detach().cpu()) for each in items]
    element = get_first_element(items)
    if isinstance(element, str):
        raise TypeError(f"the data holds strings, such as {element[:40]!r}; convert them to ids with C.Vocabulary")
    return items


def remove_padding(sequences: Column, attention_mask: Column) -> list[Any]:
    """Return each sequence without the steps at which its row of `attention_mask` is 0."""
    if isinstance(sequences, Value) or isinstance(attention_mask, Value):
        raise ValueError("attention_mask applies to padded arrays and lists, but a Value has no padding")
    pairs = zip(sequences, attention_mask, strict=True)
    return [sequence if all(mask) else np.asarray(sequence)[np.asarray(mask, bool)] for sequence, mask in pairs]


def get_first_element(data: object) -> Any:
    """Descend through nested lists to the first scalar or array, skipping empty sequences."""
    while isinstance(data, (list, tuple)) and data:
        data = _get_first_nonempty(data)
    return data


def _get_first_nonempty(items: Sequence[Any]) -> Any:
    def is_empty(item: object) -> bool:
        return all(map(is_empty, item)) if isinstance(item, (list, tuple)) else getattr(item, "size", None) == 0

    return next(itertools.filterfalse(is_empty, items), items[0])


def measure_rank(data: object) -> int:
    """Return the number of axes of an array, or of nested lists that may be ragged."""
    if isinstance(data, (list, tuple)):
        return 1 + (measure_rank(_get_first_nonempty(data)) if data else 0)
    return getattr(data, "ndim", 0)


def get_example_shape(column: Column) -> tuple[int, ...]:
    """Return the shape of the first example that is not an empty sequence."""
    return _measure_shape(column)[1:] if isinstance(column, list) else tuple(column.shape[1:])


def _measure_shape(data: Any) -> tuple[int, ...]:
    """Nested lists may be ragged. Along each axis, this has the length of the first one that is not empty."""
    if isinstance(data, (list, tuple)) and data:
        return len(data), *_measure_shape(_get_first_nonempty(data))
    return np.shape(data)


def count_examples(column: Column) -> int:
    return len(column) if isinstance(column, (list, Value)) else column.shape[0]


def create_selector(column: Column) -> Callable[[np.ndarray], Column]:
    """Return a function from indices to those examples of `column`."""
    if isinstance(column, list):
        return lambda indices: [column[index] for index in indices.tolist()]
    return create_item_selector(column) if isinstance(column, Value) else column.__getitem__


def concatenate_values(values: Sequence[Value]) -> Value:
    lengths = None if values[0].lengths is None else np.concatenate(list(map(get_sequence_lengths, values)))
    outer_lengths = tuple(map(np.concatenate, zip(*(value.outer_lengths for value in values), strict=True)))
    rows = reader_columns.join_rows([value.rows for value in values])
    return Value.from_rows(rows, lengths, outer_lengths=outer_lengths)


def count_steps(column: Column, indices: np.ndarray, sequence_axis_count: int) -> np.ndarray:
    """Return the number of samples in some examples of the column of a sequence input."""
    if isinstance(column, Value):
        return count_rows_by_item(column)[indices]
    if not isinstance(column, list):
        return np.full(len(indices), math.prod(column.shape[1 : 1 + sequence_axis_count]))
    sequences = [column[index] for index in indices.tolist()]
    if sequence_axis_count == 1 and set(map(type, sequences)) <= {list, np.ndarray}:
        return np.fromiter(map(len, sequences), int, len(indices))
    return np.array([_count_samples(sequence, sequence_axis_count) for sequence in sequences])


def _count_samples(sequence: Any, sequence_axis_count: int) -> int:
    if sequence_axis_count > 1:
        return sum(_count_samples(inner, sequence_axis_count - 1) for inner in sequence)
    return sequence.shape[0] if hasattr(sequence, "shape") else len(sequence)
