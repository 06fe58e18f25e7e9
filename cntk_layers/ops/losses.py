"""Losses for classification and regression."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.axis import ALL_AXES
from cntk_layers.graph.function import Function, apply, as_variables
from cntk_layers.graph.op import row_op
from cntk_layers.graph.type_aliases import AxisLike, OperandLike
from cntk_layers.graph.types import Shape, broadcast_shapes
from cntk_layers.ops import sparsity
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import log, negate, square
from cntk_layers.ops.flow import stop_gradient
from cntk_layers.ops.reductions import reduce_mean, reduce_sum
from cntk_layers.ops.rules import (
    normalize_axis,
    pad_shape_to_rank,
    replace_axis_sizes,
    resolve_by_broadcast,
    sizes_differ,
)
from cntk_layers.ops.scores import get_class_axis
from cntk_layers.ragged import Sparse, dense

BINARY_CROSS_ENTROPY = "BinaryCrossEntropy"
#: Keeps the binary cross entropy of a probability of exactly 0 or 1 moderate.
PROBABILITY_MARGIN = 1e-6


def infer_class_shape(output: Shape, target: Shape, *, axis: int | None = -1) -> Shape:
    """The shape of a loss or metric that compares scores with labels along an axis, which keeps size 1."""
    rank = max(len(output), len(target))
    scores, labels = pad_shape_to_rank(output, rank), pad_shape_to_rank(target, rank)
    classes = slice(None) if axis is None else slice(normalize_axis(axis, scores), normalize_axis(axis, scores) + 1)
    if sizes_differ(scores[classes], labels[classes]):
        raise ValueError(f"the output has shape {output} but the labels have {target}; both need one entry a class")
    if axis is None:
        return ()
    shape = replace_axis_sizes(broadcast_shapes(scores, labels), axis, 1)
    extra = rank - len(output)
    return shape[extra:] if axis == -1 and math.prod(shape[:extra]) == 1 else shape


@row_op("CrossEntropyWithSoftmax", shape=infer_class_shape, resolve=resolve_by_broadcast, takes_sparse=(1,))
def CROSS_ENTROPY(output: jax.Array, target: Any, *, axis: int | None) -> jax.Array:
    shape = infer_class_shape(output.shape, target.shape, axis=axis)
    scores = output.reshape(pad_shape_to_rank(output.shape, len(target.shape)))
    scores -= jax.lax.stop_gradient(scores).max(axis, keepdims=True)
    log_total = jnp.log(jnp.exp(scores).sum(axis, keepdims=True))
    if isinstance(target, Sparse) and axis in (None, -1, scores.ndim - 1):
        _, target, scores = sparsity.gather_matching_elements(target, scores)
    return sparsity.multiply_masked(dense(target), log_total - scores).sum(axis).reshape(shape)


def cross_entropy_with_softmax(
    output_vector: OperandLike, target_vector: OperandLike, axis: AxisLike | None = -1, name: str = ""
) -> Function:
    """The cross entropy between the labels and the softmax of unnormalised scores along an axis.

    Args:
        output_vector: The logits, one for each class along `axis`. Do not apply `softmax` first.
        target_vector: One-hot labels, dense or sparse, or class probabilities, with as many classes.
        axis: The static axis of the classes. None normalises over all static axes jointly.
        name: The name of the new node.

    Returns:
        The loss in nats, with the dynamic axes of the operands. `axis` keeps size 1, so vectors give shape `(1,)`;
        `axis=None` gives shape `()`.

    Example:
        >>> C.cross_entropy_with_softmax([0, 0], [1, 0]).eval().round(3)
        array([0.693], dtype=float32)
    """
    return apply(CROSS_ENTROPY, output_vector, target_vector, name=name, axis=get_class_axis(axis))


def squared_error(output: OperandLike, target: OperandLike, name: str = "") -> Function:
    """The sum of the squared differences in each sample.

    Args:
        output: The predictions, of any shape.
        target: The expected values; broadcast against `output`.
        name: The name of the new node.

    Returns:
        A scalar for each sample, with the dynamic axes of the operands.

    Example:
        >>> C.squared_error([1, 2], [3, 3]).eval()
        array(5., dtype=float32)
    """
    return block("SquaredError", lambda a, b: reduce_sum(square(a - b)), output, target, name=name)


def binary_cross_entropy(output: OperandLike, target: OperandLike, name: str = "") -> Function:
    """The cross entropy of each element, where `output` holds probabilities.

    Those of a `sigmoid` or a `softmax` are read from its logits, so the gradient does not vanish when they saturate.

    Args:
        output: Predicted probabilities from 0 to 1, of any shape.
        target: Labels from 0 to 1, with the shape of `output`.
        name: The name of the new node.

    Returns:
        The loss in nats of each element, not summed, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.binary_cross_entropy([0.5, 0.9], [1, 0]).eval().round(3)
        array([0.693, 2.303], dtype=float32)
    """

    def build_formula(p: Any, y: Any) -> Function:
        return negate(y * log(p + PROBABILITY_MARGIN) + (1 - y) * log(1 - p + PROBABILITY_MARGIN))

    return block(BINARY_CROSS_ENTROPY, build_formula, output, target, name=name)


def weighted_binary_cross_entropy(
    output: OperandLike, target: OperandLike, weight: OperandLike, name: str = ""
) -> Function:
    """One number for the minibatch: the sum of the binary cross entropies, times weights scaled to a mean of 1.

    As in CNTK, the gradient uses the weights as they are given, without that scaling.

    Args:
        output: Predicted probabilities from 0 to 1, of any shape.
        target: Labels that are 0 or 1, with the shape of `output`.
        weight: The weight of each sample or element; broadcast against `output`.
        name: The name of the new node.

    Returns:
        A scalar in nats, without dynamic axes.

    Example:
        >>> C.weighted_binary_cross_entropy([0.5, 0.9], [1, 0], [3, 1]).eval().round(3)
        np.float32(2.191)
    """

    def build_formula(p: Any, y: Any, w: Any) -> Function:
        total = negate(reduce_sum(w * log(y * p + (1 - y) * (1 - p)), ALL_AXES))
        return stop_gradient(total / reduce_mean(w, ALL_AXES)) + (total - stop_gradient(total))

    return block("Logistic", build_formula, output, target, weight, name=name)


def _infer_cosine_shape(x: Shape, y: Shape) -> Shape:
    if min((*x, *y), default=0) >= 0 and math.prod(x) != math.prod(y):
        raise ValueError(f"its operands need equally many elements, got shapes {x} and {y}")
    return ()


def _compute_inverse_norm(x: jax.Array) -> jax.Array:
    squares = jnp.vdot(x, x)
    return jnp.where(squares == 0, 0, jax.lax.rsqrt(jnp.where(squares == 0, 1, squares)))


@row_op("CosDistance", shape=_infer_cosine_shape, resolve=resolve_by_broadcast, guess=lambda *_: ())
def COS_DISTANCE(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.vdot(x, y) * _compute_inverse_norm(x) * _compute_inverse_norm(y)


def cosine_distance(x: OperandLike, y: OperandLike, name: str = "") -> Function:
    """The cosine of the angle between two samples: despite the name, a similarity. A zero vector gives 0.

    Args:
        x: A tensor of any shape, read as a flat vector.
        y: A tensor with as many elements as `x`.
        name: The name of the new node.

    Returns:
        A scalar from -1 to 1 for each sample, with the dynamic axes of the operands.

    Example:
        >>> C.cosine_distance([3, 4], [1, 0]).eval().round(3)
        np.float32(0.6)
    """
    return apply(COS_DISTANCE, x, y, name=name)


def fmeasure(output: OperandLike, target: OperandLike, beta: float = 1) -> Function:
    """1 minus the F-score of soft predictions; a `beta` above 1 weighs recall more than precision.

    A sample of three axes, such as a segmented image, gets a loss for each class along its first.

    Args:
        output: Predicted probabilities from 0 to 1, of any shape.
        target: Labels from 0 to 1, with the shape of `output`.
        beta: How many times as much recall counts as precision; 1 gives the F1 score.

    Returns:
        A scalar for each sample, or shape `(classes, 1, 1)` for samples of three axes, with the dynamic axes of the
        operands.

    Example:
        >>> C.fmeasure([1, 1, 0], [1, 0, 0]).eval().round(3)
        np.float32(0.333)
    """
    output, target = as_variables([output, target])
    axes = (1, 2) if len(output.shape) == 3 else None
    correct = reduce_sum(output * target, axes)
    precision, recall = correct / reduce_sum(output, axes), correct / reduce_sum(target, axes)
    return 1 - (1 + beta**2) * precision * recall / (beta**2 * precision + recall)
