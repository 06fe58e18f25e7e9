"""Gives results the form in which CNTK returns them."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk_layers.graph.variable import Variable
from cntk_layers.values.sparse_rows import SparseRows, copy_as_dense
from cntk_layers.values.value import Value, split_rows


def present(value: Value, variable: Variable, as_numpy: bool = True, sparse: bool = True) -> Any:
    """A variable's rows as one array, or as a list of arrays if it is a sequence; else as a `Value`.

    Where the variable is declared sparse, and `sparse` allows it, a result with two axes is a CSR matrix.
    """
    rows, type_ = value.rows, variable._type
    sparse = sparse and type_.sparse
    if not as_numpy and type_.axes:
        return value
    if not (sparse and type_.axes and len(rows.shape) == 2):
        rows = copy_as_dense(rows)
    if not type_.axes:
        rows = np.asarray(rows)[0, ...]
    if not as_numpy:
        return Value.from_rows(rows)
    if sparse and len(rows.shape) == 2:
        rows = (rows if isinstance(rows, SparseRows) else SparseRows.from_dense(rows)).to_scipy()
    return rows if value.lengths is None else split_rows(rows, *value.lengths_by_axis)


def asarray(value: Any, dtype: Any = None) -> Any:
    """A `Value`, `NDArrayView`, parameter or constant as an array; sequences as a list of arrays.

    >>> C.asarray(C.constant([1, 2]))
    array([1., 2.], dtype=float32)
    """
    if isinstance(value, Value) and value.lengths is not None:
        sequences = Value.from_rows(value.rows, value.lengths).as_sequences()
        return split_rows([asarray(sequence, dtype) for sequence in sequences], *value.outer_lengths)
    array = value.asarray() if hasattr(value, "asarray") else value if hasattr(value, "astype") else np.asarray(value)
    return array if dtype is None else array.astype(dtype)
