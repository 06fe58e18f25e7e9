"""Parses arrays, lists and sparse matrices into flat rows and sequence lengths."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import ShapeLike
from cntk_layers.graph.types import as_shape, shapes_match
from cntk_layers.graph.variable import Variable
from cntk_layers.values.array_view import to_float_array
from cntk_layers.values.sparse_rows import SparseRows, is_scipy_sparse

ONE_HOT_SKIP = 2**32 - 1

#: All samples, and the length of each sequence. Without lengths, the leading axes of the rows are not yet identified.
type Samples = tuple[np.ndarray | SparseRows, np.ndarray | None]


def parse_samples(variable: Variable, data: Any, start_flag_count: int | None = None) -> Samples:
    """A copy of `data` as rows of the variable's sample shape."""
    if isinstance(data, Operand):
        raise ValueError(f"{data} is not data; pass its value, or apply the function to it")
    samples: Samples
    if is_scipy_sparse(data):
        samples = SparseRows.from_scipy([data]), None
    elif is_item_list(data):
        samples = _parse_items(variable, list(data))
    elif _are_ids(variable, np.asarray(data), np.ndim(data)):
        samples = encode_one_hot(np.atleast_1d(data), variable.shape, variable.dtype)
    else:
        samples = np.array(data, variable.dtype, order="C"), None
    return reshape_samples(variable, samples, isinstance(samples[0], SparseRows), start_flag_count)


def is_item_list(data: object) -> bool:
    """Whether `data` lists the items of a minibatch one by one, instead of being one tensor."""
    return isinstance(data, (list, tuple, Iterator)) or getattr(data, "dtype", None) == np.dtype(object)


def _parse_items(variable: Variable, items: list[Any]) -> Samples:
    """Each item is a sequence, or one sample."""
    if not items:
        raise ValueError("the minibatch is empty")
    if hasattr(items[0], "asarray"):
        items = [item.asarray() for item in items]
    # Testing each type once is faster than testing each item.
    item_types = set(map(type, items))
    if any(map(is_scipy_sparse, item_types)):
        if not all(map(is_scipy_sparse, item_types)):
            raise ValueError("its sequences mix sparse matrices and dense arrays")
        return join_sequences(items)
    if type(None) in item_types:
        raise ValueError("an item of the minibatch is None")
    first, sample_shape = np.asarray(next((item for item in items if np.size(item)), items[0])), variable.shape
    if _are_ids(variable, first, first.ndim + 1):
        return encode_one_hot(items, sample_shape, variable.dtype)
    if variable.has_sequence_axis():
        if first.ndim >= max(len(sample_shape), 1):
            return _parse_sequences(variable, items)
    elif first.ndim > len(sample_shape) and shapes_match(first.shape[1:], sample_shape):
        return _parse_sequences(variable, items)
    try:
        return np.array(items, variable.dtype), None
    except ValueError:
        shapes = sorted({np.shape(item) for item in items})[:3]
        if len(shapes) == 1:
            raise
    hint = "" if variable.has_sequence_axis() else "; for sequences, declare it with sequence.input_variable"
    if min(sample_shape, default=0) < 0:
        hint = "; a free dimension has one size in each minibatch"
    raise ValueError(f"expected samples of shape {sample_shape}, got items of shapes {shapes}{hint}")


def _parse_sequences(variable: Variable, items: list[Any]) -> Samples:
    sample_shape = variable.shape
    sequences = [np.asarray(item, variable.dtype) for item in items]
    if sample_shape == (1,):
        sequences = [item[:, None] if item.ndim == 1 else item for item in sequences]
    sequences = [item[None] if item.ndim == len(sample_shape) and item.size else item for item in sequences]
    rows, lengths = join_sequences(sequences, variable.dtype)
    return rows if len(rows) else rows.reshape((0, *np.abs(sample_shape))), lengths


def _are_ids(variable: Variable, array: np.ndarray, rank: int) -> bool:
    """Whether a sparse input is given integers, with too few axes or too short a last one to be its vectors."""
    if not variable.is_sparse or len(variable.shape) != 1 or array.dtype.kind not in "iu":
        return False
    return rank <= len(variable.dynamic_axes) or (array.shape[-1:] == (1,) and variable.shape != (1,))


def join_sequences(sequences: Sequence[Any], dtype: Any = None) -> tuple[np.ndarray | SparseRows, np.ndarray]:
    """A copy of the sequences' rows, concatenated, and their lengths."""
    if is_scipy_sparse(sequences[0]):
        return SparseRows.from_scipy(sequences), np.array([math.prod(matrix.shape[:-1]) for matrix in sequences])
    arrays = [np.asarray(item, dtype) if dtype else to_float_array(item, copy=False) for item in sequences]
    non_empty = [array for array in arrays if len(array)] or arrays
    shapes = {array.shape[1:] for array in non_empty}
    if len(shapes) > 1:
        raise ValueError(f"its sequences have samples of different shapes: {sorted(shapes)}")
    return np.concatenate(non_empty), np.array([len(array) for array in arrays])


def _flatten_id_sequences(sequences: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of all sequences in order, and the number of ids in each."""
    if set(map(type, sequences)) == {list}:
        ids = list(itertools.chain.from_iterable(sequences))
        # One conversion for all lists is several times as fast as one for each.
        if set(map(type, ids)) == {int}:
            return np.array(ids), np.array(list(map(len, sequences)))
    arrays = [np.ravel(sequence) for sequence in sequences]
    return np.concatenate(arrays), np.array(list(map(len, arrays)))


def encode_one_hot(batch: Any, num_classes: ShapeLike, dtype: Any) -> Samples:
    """Sparse one-hot rows from a list of ids, or from a list of sequences of ids."""
    if len(batch) == 0:
        raise ValueError("Value.one_hot needs at least one id or sequence")
    try:
        numbers, lengths = _flatten_id_sequences(batch) if np.ndim(batch[0]) else (np.asarray(batch), None)
    except ValueError:
        raise ValueError(
            "Value.one_hot takes ids or lists of ids; feed nested lists of ids directly to a sparse input"
        ) from None
    sample_shape = as_shape(num_classes)
    class_count, ids_per_sample = sample_shape[-1], math.prod(sample_shape[:-1])
    if numbers.dtype.kind not in "iuf":
        raise ValueError(f"Value.one_hot takes ids or lists of ids, got {batch[0]!r}")
    with np.errstate(invalid="ignore"):
        ids = numbers.astype(np.int64)
    is_set = ids != ONE_HOT_SKIP
    is_invalid = (ids != numbers) | (is_set & ((ids < 0) | (ids >= class_count)))
    if is_invalid.any():
        raise ValueError(f"Value.one_hot: ids are integers from 0 to {class_count - 1}, got {numbers[is_invalid][0]}")
    if np.any((len(ids) if lengths is None else lengths) % ids_per_sample):
        raise ValueError(f"Value.one_hot: each sample of shape {sample_shape} needs {ids_per_sample} ids")
    indptr = np.concatenate([[0], np.cumsum(is_set)])
    rows = SparseRows(indptr, ids[is_set], np.ones(indptr[-1], dtype or np.float32), (len(ids), class_count))
    rows = rows.reshape((len(ids) // ids_per_sample, *sample_shape))
    return rows, None if lengths is None else lengths // ids_per_sample


def reshape_samples(
    variable: Variable, samples: Samples, may_reshape: bool, start_flag_count: int | None = None
) -> Samples:
    """The samples as rows of the variable's sample shape. With `may_reshape`, only their sizes must match it."""
    (rows, lengths), sample_shape = samples, variable.shape
    may_reshape = may_reshape and min(sample_shape, default=0) >= 0
    if lengths is None:
        return _split_leading_axes(variable, rows, may_reshape, start_flag_count)
    if may_reshape and math.prod(rows.shape[1:]) == math.prod(sample_shape):
        return rows.reshape((len(rows), *sample_shape)), lengths
    if shapes_match(rows.shape[1:], sample_shape):
        return samples
    rows_per_sample = math.prod(sample_shape[:-1])
    if not (may_reshape and rows.shape[1:] == sample_shape[-1:] and not (lengths % rows_per_sample).any()):
        raise ValueError(f"expected samples of shape {sample_shape}, got samples of shape {rows.shape[1:]}")
    return rows.reshape((len(rows) // rows_per_sample, *sample_shape)), lengths // rows_per_sample


def _split_leading_axes(
    variable: Variable, rows: np.ndarray | SparseRows, may_reshape: bool, start_flag_count: int | None
) -> Samples:
    """Separate a tensor's batch and sequence axes from its samples. Missing leading axes have size 1."""
    sample_shape, shape = variable.shape, rows.shape
    leading_rank = len(shape) - len(sample_shape)
    if leading_rank >= 0 and shapes_match(shape[leading_rank:], sample_shape):
        leading, sample_shape = shape[:leading_rank], shape[leading_rank:]
    elif may_reshape and shape and math.prod(shape[1:]) == math.prod(sample_shape):
        leading = shape[:1]
    elif may_reshape and shape[1:] == sample_shape[-1:] and shape[0] % math.prod(sample_shape[:-1]) == 0:
        leading = (shape[0] // math.prod(sample_shape[:-1]),)
    elif sample_shape == (1,) and len(shape) <= len(variable.dynamic_axes):
        leading = shape
    else:
        hint = _suggest_shape_fix(sample_shape, shape)
        raise ValueError(f"expected an array that ends in shape {sample_shape}, got shape {shape}; {hint}")
    if len(leading) > 2:
        raise ValueError(f"expected at most a batch and a sequence axis before shape {sample_shape}, got shape {shape}")
    rows = rows.reshape((math.prod(leading), *sample_shape))
    if len(leading) < 2 and not variable.has_sequence_axis():
        return rows, None
    # A single leading axis counts steps, unless there is a start flag for each of its indices.
    is_flagged = len(leading) == 1 and leading[0] == start_flag_count
    sequence_count, step_count = (leading[0], 1) if is_flagged else (1, 1, *leading)[-2:]
    return rows, np.full(sequence_count, step_count)


def _suggest_shape_fix(sample_shape: tuple[int, ...], shape: tuple[int, ...]) -> str:
    if math.prod(sample_shape) in (math.prod(shape), math.prod(shape[1:])):
        return "reshape it"
    if len(sample_shape) == 1 and shape[1:] in ((), (1,)):
        return "if these are class numbers, use Value.one_hot, or feed integers to an input with is_sparse=True"
    return "fix the data, or declare the input with the data's shape"
