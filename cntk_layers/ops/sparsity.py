"""Lowerings that keep `Sparse` operands sparse. Each takes dense operands too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.types import Shape
from cntk_layers.ragged import Sparse, dense


def _equalize_pair_counts(parts: Sequence[Sparse]) -> list[Sparse]:
    """The same arrays, each with as many pairs a vector as the fullest has."""
    pair_count = max(part.values.shape[-1] for part in parts)

    def pad_pairs(array: jax.Array) -> jax.Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, pair_count - array.shape[-1])])

    return [jax.tree.map(pad_pairs, part) for part in parts]


def _broadcast_leading_axes(x: Sparse, leading: Shape) -> Sparse:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (*leading, array.shape[-1])), x)


def broadcast_to(x: Any, shape: Shape) -> Any:
    if isinstance(x, Sparse) and x.dim == shape[-1]:
        return _broadcast_leading_axes(x, shape[:-1])
    return jnp.broadcast_to(dense(x), shape)


def gather_matching_elements(x: Sparse, other: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The indices and values of `x`, and the elements of `other` at those indices, after broadcasting."""
    shape = jnp.broadcast_shapes(x.shape, other.shape)
    x = _broadcast_leading_axes(x, shape[:-1])
    other = other.reshape((1,) * (len(shape) - other.ndim) + other.shape)
    if other.shape[-1] > 1:
        other = jnp.take_along_axis(other, x.indices, -1, mode="promise_in_bounds", wrap_negative_indices=False)
    return x.indices, x.values, other


def multiply_masked(values: jax.Array, factors: jax.Array) -> jax.Array:
    """`values * factors`, but 0 wherever `values` is 0, even if the factor or the cotangent is NaN or infinite.

    An unused pair of a sparse array has the value 0 and an arbitrary index, and must not read that element.
    """
    finite_factors = jax.lax.stop_gradient(jnp.where(jnp.abs(factors) < np.inf, factors, 0))
    return values * jnp.where(values != 0, factors, finite_factors)


def multiply(left: Any, right: Any) -> Any:
    for x, other in ((left, right), (right, left)):
        if isinstance(x, Sparse) and x.dim > 1:
            indices, values, factors = gather_matching_elements(x, dense(other))
            return Sparse(indices, multiply_masked(values, factors), x.dim)
    return dense(left) * dense(right)


def select(flag: jax.Array, if_true: Any, if_false: Any) -> Any:
    both_sparse = isinstance(if_true, Sparse) and isinstance(if_false, Sparse)
    if both_sparse and if_true.dim == if_false.dim and flag.shape[-1:] in ((), (1,)):
        return jax.tree.map(lambda a, b: jnp.where(flag != 0, a, b), *_equalize_pair_counts([if_true, if_false]))
    return jnp.where(flag != 0, dense(if_true), dense(if_false))


def reshape(x: Any, shape: Shape) -> Any:
    """A sparse array stays so if its vectors are kept whole, alone or end to end."""
    if not isinstance(x, Sparse) or not shape or shape[-1] % x.dim or shape[-1] > np.iinfo(np.int32).max:
        return dense(x).reshape(shape)
    joined, pairs = shape[-1] // x.dim, x.values.shape[-1]
    stored = (*shape[:-1], joined * pairs)
    offsets = np.arange(0, shape[-1], x.dim, dtype=np.int32).repeat(pairs)
    return Sparse(x.indices.reshape(stored) + offsets, x.values.reshape(stored), shape[-1])


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """`axis` counts from the start."""
    if not all(isinstance(part, Sparse) for part in parts):
        return jnp.concatenate([dense(part) for part in parts], axis)
    if axis < len(parts[0].shape) - 1:
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis), *_equalize_pair_counts(parts))
    edges = np.cumsum([0, *(part.dim for part in parts)]).tolist()
    indices = jnp.concatenate([part.indices + edge for part, edge in zip(parts, edges, strict=False)], -1)
    return Sparse(indices, jnp.concatenate([part.values for part in parts], -1), edges[-1])


def flatten_trailing_axes(x: Any, count: int) -> Any:
    """`x` with its last `count` axes made one."""
    batch_rank = len(x.shape) - count
    return x if count == 1 else reshape(x, (*x.shape[:batch_rank], math.prod(x.shape[batch_rank:])))
