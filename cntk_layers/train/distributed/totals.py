"""The totals of a minibatch's criteria, and the fixed-size form in which workers sum them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MAX_CRITERION_COUNT = 2


class CriterionTotals(NamedTuple):
    """Both fields have an element for the loss, then one for the metric if there is one."""

    #: The sums over the samples. Reading them waits for the device.
    values: jax.Array | np.ndarray = np.zeros(1)
    sample_counts: Sequence[int] = (0,)

    @property
    def sample_count(self) -> int:
        """The number of samples of the loss."""
        return self.sample_counts[0]

    def pad_counts(self) -> np.ndarray:
        return np.array([*self.sample_counts, 0][:_MAX_CRITERION_COUNT])

    def pad_values(self, dtype: np.dtype) -> jax.Array:
        return _resize_vector(self.values, _MAX_CRITERION_COUNT, dtype)

    @staticmethod
    def from_padded(values: jax.Array, sample_counts: np.ndarray) -> CriterionTotals:
        size = _MAX_CRITERION_COUNT if sample_counts[1] else 1
        return CriterionTotals(_resize_vector(values, size, values.dtype), list(map(int, sample_counts[:size])))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resize_vector(vector: jax.Array, size: int, dtype: np.dtype) -> jax.Array:
    return jnp.pad(vector, (0, size))[:size].astype(dtype)
