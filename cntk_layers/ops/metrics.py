"""Error rates."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.axis import ALL_AXES
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import row_op
from cntk_layers.graph.type_aliases import AxisLike, OperandLike
from cntk_layers.ops.comparisons import equal, not_equal
from cntk_layers.ops.composing import block
from cntk_layers.ops.losses import infer_class_shape
from cntk_layers.ops.reductions import argmax, reduce_max, reduce_mean, reduce_sum
from cntk_layers.ops.rules import resolve_by_broadcast
from cntk_layers.ops.scores import get_class_axis, top_k
from cntk_layers.ops.shaping import reshape
from cntk_layers.ragged import Sparse


@row_op(
    "ClassificationError",
    shape=infer_class_shape,
    resolve=resolve_by_broadcast,
    takes_sparse=(1,),
    differentiable=False,
)
def CLASSIFICATION_ERROR(output: jax.Array, target: Any) -> jax.Array:
    best = jnp.argmax(output, -1, keepdims=True)
    classes, weights = (target.indices, target.values) if isinstance(target, Sparse) else (None, target)
    hits = (jnp.arange(output.shape[-1]) if classes is None else classes) == best
    return 1 - jnp.where(hits, weights, 0).sum(-1).reshape(infer_class_shape(output.shape, target.shape))


def _compute_position_error_rate(output: Any, target: Any, axis: int | None) -> Function:
    predicted = equal(output, reduce_max(output, axis))
    return reduce_mean(reduce_max(not_equal(predicted, target), axis))


def _count_outside_top(output: Any, target: Any, count: int) -> Function:
    best = top_k(reshape(output, -1), count).outputs[1]
    return reduce_sum(1 - reduce_sum(equal(best, argmax(target))), ALL_AXES)


def classification_error(
    output_vector: OperandLike, target_vector: OperandLike, axis: AxisLike | None = -1, topN: int = 1, name: str = ""
) -> Function:
    """0 where the highest score along the last axis is the label's, else 1.

    Args:
        output_vector: Logits or probabilities, one for each class along `axis`.
        target_vector: One-hot labels, dense or sparse, with as many classes.
        axis: The static axis of the classes. Any but -1 gives the fraction of a sample's positions that are wrong.
        topN: A label is correct if it is among this many highest scores. Above 1, it needs the default `axis`.
        name: The name of the new node.

    Returns:
        The error of each sample, with the dynamic axes of the operands; vectors give shape `(1,)`. With `topN` above 1,
        the minibatch's number of errors, as a scalar without dynamic axes.

    Example:
        >>> C.classification_error([1, 3], [1, 0]).eval()
        array([1.], dtype=float32)
    """
    index, operands = get_class_axis(axis), (output_vector, target_vector)
    if topN < 1:
        raise ValueError(f"topN must be at least 1, got {topN}")
    if topN > 1:
        if index not in (-1, None):
            raise RuntimeError("classification_error cannot combine topN with an axis")
        return block("ClassificationError", lambda z, y: _count_outside_top(z, y, topN), *operands, name=name)
    if index == -1:
        return apply(CLASSIFICATION_ERROR, *operands, name=name)
    return block("ClassificationError", lambda z, y: _compute_position_error_rate(z, y, index), *operands, name=name)
