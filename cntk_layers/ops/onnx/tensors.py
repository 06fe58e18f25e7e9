"""Operations on whole samples that ONNX has and CNTK lacks."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.op import Check, row_op
from cntk_layers.graph.types import Shape, Type, broadcast_shapes
from cntk_layers.ops.rules import keep_shape, replace_axis_sizes

SCATTER_REDUCTIONS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _get_first_dtype(x: Type, *_: Type, **__: Any) -> type[np.floating]:
    return x.dtype


def _infer_einsum_shape(*shapes: Shape, equation: str) -> Shape:
    operand_terms, result_term = equation.split("->")
    sizes: dict[str, Shape] = {}
    for term, shape in zip(operand_terms.split(","), shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            sizes[label] = broadcast_shapes(sizes.get(label, ()), (size,))
    return tuple(sizes[label][0] for label in result_term)


@row_op("OnnxEinsum", shape=_infer_einsum_shape)
def EINSUM(*operands: jax.Array, equation: str) -> jax.Array:
    return jnp.einsum(equation, *operands)


@row_op("OnnxAccumulate", shape=keep_shape)
def ACCUMULATE(x: jax.Array, *, is_product: bool, axis: int, reverse: bool) -> jax.Array:
    return (jax.lax.cumprod if is_product else jax.lax.cumsum)(x, axis, reverse)


@row_op("OnnxReshape", shape=lambda *_, new_shape: new_shape, dtype=_get_first_dtype)
def RESHAPE_LIKE(x: jax.Array, *vectors: jax.Array, new_shape: Shape) -> jax.Array:
    """Each free dimension of `new_shape` takes the length of the next of `vectors`."""
    lengths = map(len, vectors)
    return x.reshape([size if size >= 0 else next(lengths) for size in new_shape])


def _is_out_of_range(x: jax.Array, indices: jax.Array, *_: jax.Array, axis: int, **__: Any) -> jax.Array:
    return (indices < 0) | (indices >= x.shape[axis])


def _infer_gathered_shape(x: Shape, indices: Shape, *, axis: int) -> Shape:
    return broadcast_shapes(replace_axis_sizes(x, axis, 1), indices)


_INDEXING_RULES = {"dtype": _get_first_dtype, "check": Check("an index is out of range", 1, _is_out_of_range)}


@row_op("OnnxGatherElements", shape=_infer_gathered_shape, **_INDEXING_RULES)
def GATHER_ELEMENTS(x: jax.Array, indices: jax.Array, *, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, indices.astype(np.int32), axis, mode="clip")


@row_op("OnnxScatterElements", shape=keep_shape, **_INDEXING_RULES)
def SCATTER_ELEMENTS(x: jax.Array, indices: jax.Array, updates: jax.Array, *, axis: int, reduction: str) -> jax.Array:
    targets = list(jnp.indices(updates.shape, sparse=True))
    targets[axis] = indices.astype(np.int32)
    return getattr(jnp.asarray(x).at[tuple(targets)], SCATTER_REDUCTIONS[reduction])(updates.astype(x.dtype))
