"""Packs sparse feeds for the device."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from cntk_layers.compiler.batching.layouts import pad_rows
from cntk_layers.ragged import Layout, Sparse
from cntk_layers.values import SparseRows

# Up to this many (index, value) pairs in a vector, padding every vector to the fullest one is cheap.
_MAX_PADDED_PAIRS = 4
# The previous minibatch's pair count is reused, to save compilations, unless it is larger by more than this factor.
_MAX_PAIR_OVERALLOCATION = 8


@dataclasses.dataclass
class SparseCapacity:
    """The array sizes of one sparse input. They change geometrically, which bounds the number of compilations."""

    pair_count: int = 1
    #: For each row capacity, the length of the list of non-zeros.
    entry_counts: dict[int, int] = dataclasses.field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseEntries:
    """A feed as one list of its non-zeros, so that a matmul's cost does not depend on the fullest vector."""

    #: Each entry as a vector of its own.
    sparse: Sparse
    #: The vector that each entry belongs to (past the last, if it is unused), and its index among that vector's pairs.
    vector_indices: jax.Array | np.ndarray
    pair_indices: jax.Array | np.ndarray
    #: The shape of the same feed's `Sparse.values`.
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def to_pairs(self, layout: Layout) -> Sparse:
        def scatter_entries(entries: jax.Array) -> jax.Array:
            pairs = jnp.zeros((math.prod(self.shape[:-1]), self.shape[-1]), entries.dtype)
            pairs = pairs.at[self.vector_indices, self.pair_indices].set(entries[:, 0], mode="drop")
            return layout.refill_padding(pairs.reshape(self.shape))

        return jax.tree.map(scatter_entries, self.sparse)

    def sum_by_vector(self, terms: jax.Array, layout: Layout) -> jax.Array:
        """Sum `terms`, which has one row for each entry, over each vector's entries."""
        sums = jax.ops.segment_sum(terms, self.vector_indices, math.prod(self.shape[:-1]), indices_are_sorted=True)
        return layout.refill_padding(sums.reshape(self.shape[:-1] + terms.shape[1:]))


def pack_sparse(rows: SparseRows, row_capacity: int, dtype: DTypeLike, sizes: SparseCapacity) -> Sparse | SparseEntries:
    """Convert CSR rows to arrays of static size. `sizes` is updated to fit them."""
    *leading, dim = rows.shape
    vectors = rows.reshape((math.prod(leading), dim)) if len(leading) > 1 else rows
    counts, entry_count = vectors.indptr[1:] - vectors.indptr[:-1], len(vectors.indices)
    required_pairs = 1 << (int(counts.max(initial=1)) - 1).bit_length()
    if not required_pairs <= sizes.pair_count <= _MAX_PAIR_OVERALLOCATION * required_pairs:
        sizes.pair_count = required_pairs
    pair_count = sizes.pair_count
    if pair_count > _MAX_PADDED_PAIRS:
        if entry_count >= sizes.entry_counts.get(row_capacity, 0):
            sizes.entry_counts[row_capacity] = entry_count + entry_count // 2 + 1
        shape = (row_capacity, *leading[1:], pair_count)
        return _pack_entries(vectors, shape, dtype, sizes.entry_counts[row_capacity])
    if pair_count == 1 and entry_count == len(vectors):
        indices, values = vectors.indices.astype(np.int32), vectors.values.astype(dtype)
    else:
        is_used = np.arange(pair_count) < counts[:, None]
        indices, values = np.zeros(is_used.shape, np.int32), np.zeros(is_used.shape, dtype)
        indices[is_used], values[is_used] = vectors.indices, vectors.values
    indices, values = (pad_rows(array.reshape(*leading, pair_count), row_capacity) for array in (indices, values))
    return Sparse(indices, values, dim)


def _pack_entries(vectors: SparseRows, shape: tuple[int, ...], dtype: DTypeLike, capacity: int) -> SparseEntries:
    def pad_entries(array: np.ndarray, dtype: DTypeLike = np.int32, fill: int = 0) -> np.ndarray:
        return np.pad(array.astype(dtype), (0, capacity - len(array)), constant_values=fill)

    vector_indices = vectors.row_of_entry
    pair_indices = np.arange(len(vector_indices)) - vectors.indptr[vector_indices]
    sparse = Sparse(
        pad_entries(vectors.indices)[:, None], pad_entries(vectors.values, dtype)[:, None], vectors.shape[1]
    )
    return SparseEntries(
        sparse, pad_entries(vector_indices, fill=math.prod(shape[:-1])), pad_entries(pair_indices), shape
    )
