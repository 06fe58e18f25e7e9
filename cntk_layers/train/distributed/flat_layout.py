"""Packs a learner's tensors into one vector, since one large exchange is faster than many small ones."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.variable import Parameter
from cntk_layers.ragged import RowGradient
from cntk_layers.runtime.interrupts import DeferredSignals
from cntk_layers.runtime.stored_arrays import BorrowedArrays


class FlatLayout:
    """The concatenated tensors, followed for each of `table_indices` by a flag for each row that was used."""

    def __init__(self, parameters: Sequence[Parameter], table_indices: Sequence[int] = ()) -> None:
        self.parameters, self._table_indices = parameters, table_indices
        self.dtype = np.result_type(np.float32, *(parameter.dtype for parameter in parameters))
        sizes = [math.prod(p.shape) for p in parameters] + [parameters[index].shape[0] for index in table_indices]
        self._size, self._split_offsets = sum(sizes), np.cumsum(sizes)[:-1]
        self.pack_tensors, self.unpack_vector = jax.jit(self._pack_tensors), jax.jit(self._unpack_vector)

    def enter_precision(self) -> contextlib.AbstractContextManager[object]:
        """Return the scope for every operation on these vectors."""
        return jax.enable_x64(bool(self.dtype == np.float64))

    def create_zeros(self) -> np.ndarray:
        return np.zeros(self._size, self.dtype)

    def _pack_tensors(self, tensors: Sequence[jax.Array | RowGradient]) -> jax.Array:
        segments = [
            tensor.dense(jnp.empty(p.shape, tensor.values.dtype)) if isinstance(tensor, RowGradient) else tensor
            for p, tensor in zip(self.parameters, tensors, strict=True)
        ]
        for index in self._table_indices:
            used_rows = table.indices if isinstance(table := tensors[index], RowGradient) else slice(None)
            segments.append(jnp.zeros(len(segments[index])).at[used_rows].set(1, mode="drop"))
        return jnp.concatenate([segment.ravel().astype(self.dtype) for segment in segments])

    def _unpack_vector(self, vector: jax.Array) -> list[jax.Array | RowGradient]:
        segments = jnp.split(vector, self._split_offsets)
        arrays = [each.reshape(p.shape).astype(p.dtype) for p, each in zip(self.parameters, segments, strict=False)]
        row_gradients = {
            index: RowGradient(jnp.where(flags > 0, jnp.arange(len(flags)), len(flags)), arrays[index])
            for index, flags in zip(self._table_indices, segments[len(arrays) :], strict=True)
        }
        return [row_gradients.get(index, array) for index, array in enumerate(arrays)]

    def read_weights(self) -> jax.Array:
        with BorrowedArrays(self.parameters) as values:
            return self.pack_tensors(values)

    def store_weights(self, vector: jax.Array) -> None:
        values = self.unpack_vector(vector)
        with DeferredSignals(), storage_lock:
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter._data = value
