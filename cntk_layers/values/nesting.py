"""Nested sequences on the host: flat rows, and an array of lengths for each sequence axis."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cntk_layers.graph.types import shapes_match
from cntk_layers.graph.variable import Variable
from cntk_layers.values.parsing import Samples, encode_one_hot, is_item_list, reshape_samples
from cntk_layers.values.sparse_rows import SparseRows, is_scipy_sparse


def parse_nested_samples(variable: Variable, data: Any) -> tuple[Samples, tuple[np.ndarray, ...]]:
    """Return a copy of the samples with their innermost lengths, and the outer lengths. Every axis must be present."""
    if not (is_item_list(data) or np.ndim(data)) or is_scipy_sparse(data):
        raise _make_depth_error(variable, f"a value of type {type(data).__name__}")
    sequences, outer_lengths = list(data), []
    for _ in variable.dynamic_axes[2:]:
        outer_lengths.append(_measure_lengths(variable, sequences))
        sequences = list(itertools.chain.from_iterable(sequences))
    are_lists = set(map(type, sequences)) <= {list, tuple, str}
    if not are_lists and any(map(is_scipy_sparse, sequences)):
        return _parse_matrices(variable, sequences), tuple(outer_lengths)
    lengths = _measure_lengths(variable, sequences)
    try:
        if are_lists:
            # One conversion for all lists is several times as fast as one for each.
            rows = np.array(list(itertools.chain.from_iterable(sequences)))
        else:
            rows = np.concatenate(list(itertools.compress(sequences, lengths)) or [[]])
    except ValueError:
        raise _make_depth_error(variable, "samples of different shapes") from None
    return (_convert_rows(variable, rows), lengths), tuple(outer_lengths)


def _measure_lengths(variable: Variable, sequences: Sequence[Any]) -> np.ndarray:
    try:
        return np.fromiter(map(len, sequences), np.int64, len(sequences))
    except TypeError:
        raise _make_depth_error(variable, "fewer levels") from None


def _parse_matrices(variable: Variable, sequences: Sequence[Any]) -> Samples:
    """Each innermost sequence is a sparse matrix, or an empty list."""
    if any(not is_scipy_sparse(sequence) and np.size(sequence) for sequence in sequences):
        raise ValueError("its sequences mix sparse matrices and dense arrays")
    lengths = np.array([np.prod(each.shape[:-1], dtype=int) if is_scipy_sparse(each) else 0 for each in sequences])
    return reshape_samples(variable, (SparseRows.from_scipy(list(filter(is_scipy_sparse, sequences))), lengths), True)


def _convert_rows(variable: Variable, rows: np.ndarray) -> np.ndarray | SparseRows:
    shape = variable.shape
    if not len(rows):
        return np.zeros((0, *np.abs(shape)), variable.dtype)
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers, got elements such as {rows.item(0)!r:.40}")
    if shapes_match(rows.shape[1:], shape) or (shape == (1,) and rows.ndim == 1):
        return rows.astype(variable.dtype, copy=False).reshape(len(rows), *rows.shape[1:] or shape)
    if variable.is_sparse and len(shape) == 1 and rows.dtype.kind in "iu" and rows.shape[1:] in ((), (1,)):
        return encode_one_hot(rows.ravel(), shape, variable.dtype)[0]
    raise _make_depth_error(variable, f"samples of shape {rows.shape[1:]} at that depth")


def _make_depth_error(variable: Variable, actual: str) -> ValueError:
    samples = f"samples of shape {variable.shape}{', or token ids' * variable.is_sparse}"
    return ValueError(f"expected {'lists of ' * (len(variable.dynamic_axes) - 1)}{samples} for each item, got {actual}")


def check_nesting_depth(variable: Variable, sequence_axis_count: int) -> None:
    """Check a `Value` against its variable. Where neither is nested, a sequence axis of length 1 is optional."""
    expected = max(len(variable.dynamic_axes) - 1, 0)
    if sequence_axis_count != expected and max(sequence_axis_count, expected) > 1:
        raise ValueError(
            f"it has {expected} sequence axes, but the Value has {sequence_axis_count}; for nested sequences, pass "
            "nested=True to sequence.input_variable, and lists to Value.create"
        )


def suggest_nesting(variable: Variable, data: object) -> str:
    """Return a hint to append to an error, if a flat input was given sequences of sequences of several lengths."""
    if len(variable.dynamic_axes) != 2 or not isinstance(data, (list, tuple)):
        return ""
    steps = (step for item in data if isinstance(item, (list, tuple)) for step in item)
    lengths = {len(step) if isinstance(step, (list, tuple)) else getattr(step, "shape", ())[:1] for step in steps}
    return "; for nested sequences, pass nested=True to sequence.input_variable" if len(lengths) > 1 else ""


def compute_padding_mask(lengths_by_axis: Sequence[np.ndarray]) -> np.ndarray:
    """Return which steps are valid if every axis is padded to its longest sequence: [items, *longest lengths]."""
    lengths, *inner_lengths = lengths_by_axis
    is_valid = np.arange(lengths.max(initial=0)) < lengths[:, None]
    if not inner_lengths:
        return is_valid
    inner_mask = compute_padding_mask(inner_lengths)
    mask = np.zeros(is_valid.shape + inner_mask.shape[1:], bool)
    mask[is_valid] = inner_mask
    return mask


def format_sequence_index(index: int, outer_lengths: Sequence[np.ndarray]) -> str:
    """Return how an innermost sequence is indexed in nested lists, as in `[1][0]`; without nesting, `index` itself."""
    subscripts = ""
    for lengths in reversed(outer_lengths):
        outer_index = int(np.searchsorted(lengths.cumsum(), index, side="right"))
        index, subscripts = outer_index, f"[{index - lengths[:outer_index].sum()}]{subscripts}"
    return f"[{index}]{subscripts}" if subscripts else str(index)
