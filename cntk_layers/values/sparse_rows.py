"""Sparse samples on the host."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_scipy_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr")


@dataclasses.dataclass(frozen=True)
class SparseRows:
    """Samples in CSR form, one to a row. `shape` is (rows, *sample shape); indices count a flattened sample.

    SciPy's matrices cost tens of microseconds to make, which a small minibatch would notice.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    @staticmethod
    def from_scipy(matrices: Sequence[Any]) -> SparseRows:
        """The rows of these matrices, one after another, copied."""
        parts = [(matrix if matrix.ndim == 2 else matrix.reshape(1, -1)).tocsr() for matrix in matrices]
        if len({part.shape[1] for part in parts}) > 1:
            raise ValueError(f"sparse matrices differ in width: {sorted({part.shape[1] for part in parts})}")
        counts = np.concatenate([np.diff(part.indptr) for part in parts])
        values = np.concatenate([part.data[: part.nnz] for part in parts])
        return SparseRows(
            np.concatenate([[0], np.cumsum(counts)]),
            np.concatenate([part.indices[: part.nnz] for part in parts]),
            values if values.dtype.kind == "f" else values.astype(np.float32),
            (len(counts), parts[0].shape[1]),
        )

    @staticmethod
    def from_dense(array: np.ndarray) -> SparseRows:
        flat = array.reshape(len(array), math.prod(array.shape[1:]))
        rows, indices = np.nonzero(flat)
        return SparseRows(np.searchsorted(rows, np.arange(len(array) + 1)), indices, flat[rows, indices], array.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def row_of_entry(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.indptr))

    def reshape(self, shape: tuple[int, ...]) -> SparseRows:
        """The same elements in C order, under another shape."""
        if shape[0] == len(self):
            return SparseRows(self.indptr, self.indices, self.values, shape)
        rows, indices = np.divmod(self.row_of_entry * math.prod(self.shape[1:]) + self.indices, math.prod(shape[1:]))
        order = np.argsort(rows, kind="stable")
        indptr = np.searchsorted(rows[order], np.arange(shape[0] + 1))
        return SparseRows(indptr, indices[order], self.values[order], shape)

    def to_scipy(self) -> Any:
        import scipy.sparse

        shape = (len(self), math.prod(self.shape[1:]))
        # SciPy has no sparse half precision.
        values = self.values.astype(np.promote_types(self.dtype, np.float32))
        return scipy.sparse.csr_matrix((values, self.indices, self.indptr), shape, copy=True)

    def to_dense(self) -> np.ndarray:
        dense = np.zeros((len(self), math.prod(self.shape[1:])), self.dtype)
        np.add.at(dense, (self.row_of_entry, self.indices), self.values)
        return dense.reshape(self.shape)


def copy_as_dense(rows: np.ndarray | SparseRows) -> np.ndarray:
    """A dense copy."""
    return rows.to_dense() if isinstance(rows, SparseRows) else np.array(rows)
