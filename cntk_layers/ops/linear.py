"""Matrix multiplication."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import KEEP, row_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import FreeDimension, InferredDimension, Shape
from cntk_layers.ops import sparsity
from cntk_layers.ops.composing import block
from cntk_layers.ops.rules import sizes_differ
from cntk_layers.ops.sequence.reductions import reduce_sum
from cntk_layers.ragged import Sparse, dense, take

TIMES_NO_INFERRED_INPUT_RANK = -1
TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK = -2


def _resolve_shapes(left: Shape, right: Shape, *, output_rank: int, infer_input_rank_to_map: int) -> list[Shape]:
    """Weights may grow leading axes, so that all but `infer_input_rank_to_map` axes of the input are contracted."""
    count = len(right) - output_rank
    if infer_input_rank_to_map >= 0 and right[:1] == (InferredDimension,):
        missing = max(len(left) - infer_input_rank_to_map - count, 0)
        right, count = (InferredDimension,) * missing + right, count + missing
    if not 0 <= count <= len(left):
        return [left, right]
    batch_rank = len(left) - count
    pairs = list(zip(left[batch_rank:], right, strict=False))
    return [
        left[:batch_rank] + tuple(b if a == InferredDimension else a for a, b in pairs),
        tuple(a if b == InferredDimension and a >= 0 else b for a, b in pairs) + right[count:],
    ]


def _infer_shape(left: Shape, right: Shape, *, output_rank: int, **_: Any) -> Shape:
    count = len(right) - output_rank
    if count < 0:
        raise ValueError(f"output_rank is {output_rank}, but the right operand has only {len(right)} axes")
    batch_rank = len(left) - count
    if batch_rank < 0:
        raise RuntimeError(f"expected a left operand whose shape ends in {right[:count]}, got {left}")
    if sizes_differ(left[batch_rank:], right[:count]):
        raise ValueError(
            f"expected a left operand whose shape ends in {right[:count]}, got {left}; "
            "a layer keeps the input size of its first use, so make a new one for another size"
        )
    if (FreeDimension, InferredDimension) in zip(left[batch_rank:], right, strict=False):
        raise ValueError(f"the size of the weights cannot be inferred from the free dimension of shape {left}")
    return left[:batch_rank] + right[count:]


def _guess_shape(
    inference_level: int, left: Shape | None, right: Shape | None, *, output_rank: int, **_: Any
) -> Shape | None:
    return None if right is None else right[len(right) - output_rank :]


def _get_padding_rule(axis: int, left: Shape, right: Shape, *, output_rank: int, **_: Any) -> Any:
    count = len(right) - output_rank
    batch_rank = len(left) - count
    if FreeDimension not in (*left[batch_rank:], *right[:count]):
        return KEEP
    return (
        0 if left[batch_rank:] == right[:count] and FreeDimension not in (*left[:batch_rank], *right[count:]) else None
    )


def _matmul(left: Any, matrix: Any) -> Any:
    """The last axis of `left` meets the first of `matrix`. A sparse side is never made dense, unless both are."""
    if isinstance(left, Sparse):
        return sparsity.multiply_masked(left.values[..., None], take(dense(matrix), left.indices)).sum(-2)
    if isinstance(matrix, Sparse):
        values = sparsity.multiply_masked(matrix.values, left[..., None]).reshape(*left.shape[:-1], -1)
        return Sparse(jnp.broadcast_to(matrix.indices.ravel(), values.shape), values, matrix.dim)
    return left @ matrix


@row_op(
    "Times",
    shape=_infer_shape,
    resolve=_resolve_shapes,
    guess=_guess_shape,
    padded=_get_padding_rule,
    takes_sparse=(0, 1),
    bilinear=True,
    reversed_operands=True,
)
def TIMES(left: Any, right: Any, *, output_rank: int, **_: Any) -> Any:
    shape, count = _infer_shape(left.shape, right.shape, output_rank=output_rank), len(right.shape) - output_rank
    matrix = sparsity.reshape(right, (math.prod(right.shape[:count]), math.prod(right.shape[count:])))
    return sparsity.reshape(_matmul(sparsity.flatten_trailing_axes(left, count), matrix), shape)


def times(
    left: OperandLike,
    right: OperandLike,
    output_rank: int = 1,
    infer_input_rank_to_map: int = TIMES_NO_INFERRED_INPUT_RANK,
    name: str = "",
) -> Function:
    """The matrix product: all but the last `output_rank` axes of `right` are contracted with the last axes of `left`.

    Args:
        left: Shape `(*outer, *inner)`; dense or sparse.
        right: Shape `(*inner, *output)`; typically the weights.
        output_rank: The number of axes in `output`; at least 1.
        infer_input_rank_to_map: The number of axes in `outer`, if the first dimension of `right` is inferred.
            `TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK` instead sums the products over each sequence, which
            removes the sequence axis.
        name: The name of the new node.

    Returns:
        A tensor of shape `(*outer, *output)`, with the dynamic axes of the operands.

    Example:
        >>> C.times([1, 2], [[1, 0, 1], [0, 1, 1]]).eval()
        array([1., 2., 3.], dtype=float32)
    """
    if output_rank < 1:
        raise ValueError(f"the output_rank of times must be at least 1, got {output_rank}")
    if infer_input_rank_to_map == TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK:
        return block("Times", lambda a, b: reduce_sum(times(a, b, output_rank)), left, right, name=name)
    ranks = {"output_rank": int(output_rank), "infer_input_rank_to_map": int(infer_input_rank_to_map)}
    return apply(TIMES, left, right, name=name, **ranks)


def _transpose_shape(right: Shape) -> Shape:
    if len(right) not in (1, 2):
        raise RuntimeError(f"the right operand must be a vector or a matrix, got shape {right}")
    return right[-1], (right[0] if len(right) == 2 else 1)


def _resolve_transposed(left: Shape, right: Shape, **_: Any) -> list[Shape]:
    left, matrix = _resolve_shapes(left, _transpose_shape(right), output_rank=1, infer_input_rank_to_map=-1)
    return [left, (*right[:-1], matrix[0])]


@row_op(
    "TransposeTimes",
    shape=lambda left, right: _infer_shape(left, _transpose_shape(right), output_rank=1),
    resolve=_resolve_transposed,
    guess=lambda inference_level, left, right: None if right is None else _transpose_shape(right)[1:],
    padded=lambda axis, left, right: _get_padding_rule(axis, left, _transpose_shape(right), output_rank=1),
    takes_sparse=(0, 1),
    bilinear=True,
    reversed_operands=True,
)
def TRANSPOSE_TIMES(left: Any, right: Any) -> jax.Array:
    rows = sparsity.reshape(right, _transpose_shape(right.shape)[::-1])
    if not isinstance(rows, Sparse):
        return _matmul(left, rows.T)
    if isinstance(left, Sparse):
        is_match = left.indices[..., None, None] == rows.indices
        return jnp.where(is_match, left.values[..., None, None] * rows.values, 0).sum((-3, -1))
    _, values, factors = sparsity.gather_matching_elements(rows, left[..., None, :])
    return sparsity.multiply_masked(values, factors).sum(-1)


def times_transpose(left: OperandLike, right: OperandLike, name: str = "") -> Function:
    """`left` times the transpose of a matrix. A vector counts as one row, so two vectors give their dot product.

    Args:
        left: Shape `(*outer, inner)`; dense or sparse.
        right: Shape `(rows, inner)`, or `(inner,)` for one row.
        name: The name of the new node.

    Returns:
        A tensor of shape `(*outer, rows)`, with the dynamic axes of the operands.

    Example:
        >>> C.times_transpose([1, 2], [3, 4]).eval()
        array([11.], dtype=float32)
    """
    return apply(TRANSPOSE_TIMES, left, right, name=name)
