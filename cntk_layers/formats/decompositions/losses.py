"""Losses and metrics."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.formats.decompositions.static import make_reduction, to_negative_axis
from cntk_layers.formats.patterns import (
    Argument,
    Block,
    PatternNode,
    Wildcard,
    X,
    Y,
    Z,
    make_node,
    make_primitive_pattern,
    register_decomposition,
    register_fold,
)
from cntk_layers.graph.axis import ALL_AXES, ALL_STATIC_AXES
from cntk_layers.graph.function import Function
from cntk_layers.ops.losses import CROSS_ENTROPY, infer_class_shape
from cntk_layers.ops.metrics import CLASSIFICATION_ERROR
from cntk_layers.ops.structured.ranking import COSINE_WITH_NEGATIVE_SAMPLES

_AXIS = Wildcard("axis")


def _compares_vectors(output: Argument, target: Argument) -> bool:
    if output.shape is None or target.shape is None:
        return True
    return len(output.shape) == 1 and infer_class_shape(output.shape, target.shape) == (1,)


def _select_labelled(scores: Any, target: Argument, axis: Any) -> PatternNode:
    return make_reduction("Sum", make_node("ElementTimes", target, scores), axis)


def _select_labelled_in_vector(scores: Any, target: Argument) -> PatternNode:
    """The decomposition in which CNTK accepts sparse labels."""
    return make_node("TransposeTimes", scores, target)


def _make_log_softmax(output: Argument, axis: Any) -> PatternNode:
    return make_node("Minus", output, make_reduction("LogSum", output, axis))


@register_decomposition(CROSS_ENTROPY)
def _decompose_cross_entropy(output: Argument, target: Argument, *, axis: int | None) -> Block:
    index = to_negative_axis(axis, max(output, target, key=lambda x: x.rank or 0))
    scores = _make_log_softmax(output, index)
    is_plain = index == -1 and _compares_vectors(output, target)
    label_score = _select_labelled_in_vector(scores, target) if is_plain else _select_labelled(scores, target, index)
    return Block("CrossEntropyWithSoftmax", make_node("Negate", label_score))


@register_fold(
    *(
        Block("CrossEntropyWithSoftmax", body)
        for body in (
            make_node("Negate", _select_labelled_in_vector(_make_log_softmax(X, -1), Y)),
            make_node("Negate", _select_labelled(_make_log_softmax(X, _AXIS), Y, _AXIS)),
            # CNTK's own
            make_node("Minus", make_reduction("LogSum", X, -1), _select_labelled_in_vector(X, Y)),
            make_node("Minus", make_reduction("LogSum", X, _AXIS), _select_labelled(X, Y, _AXIS)),
        )
    )
)
def _load_cross_entropy(output: Any, target: Any, *, axis: Any = -1) -> Function | None:
    return ops.cross_entropy_with_softmax(output, target, axis) if isinstance(axis, int) else None


@register_fold(
    Block("CrossEntropyWithSoftmax", make_node("Negate", _select_labelled(_make_log_softmax(X, None), Y, None)))
)
def _load_joint_cross_entropy(output: Any, target: Any) -> Function:
    return ops.cross_entropy_with_softmax(output, target, ALL_STATIC_AXES)


def _make_vector_error(output: Argument, target: Argument) -> Block:
    return Block(
        "ClassificationError", make_node("Minus", 1.0, _select_labelled_in_vector(make_node("Hardmax", output), target))
    )


def _make_row_error(output: Argument, target: Argument, classes: Any) -> Block:
    best_index = make_node("Squeeze", make_reduction("Argmax", output, -1), axes=(-1,))
    prediction = make_node("OneHotOp", best_index, num_classes=classes, sparse_output=False, axis=-1)
    return Block("ClassificationError", make_node("Minus", 1.0, _select_labelled(prediction, target, -1)))


@register_decomposition(CLASSIFICATION_ERROR)
def _decompose_classification_error(output: Argument, target: Argument) -> Block:
    if _compares_vectors(output, target):
        return _make_vector_error(output, target)
    if not output.shape or output.shape[-1] < 0:
        raise ValueError("it can be saved only if the number of classes is fixed")
    return _make_row_error(output, target, output.shape[-1])


@register_fold(_make_vector_error(X, Y), _make_row_error(X, Y, Wildcard("classes")))
def _load_classification_error(output: Any, target: Any, *, classes: int | None = None) -> Function | None:
    return ops.classification_error(output, target) if classes in (None, *output.shape[-1:]) else None


# The bare primitives, which version 1 models use, give one sum for the whole minibatch, and never broadcast.


@register_fold(make_primitive_pattern("SquaredError", X, Y))
def sum_squared_errors(output: Any, target: Any) -> Function:
    return ops.reduce_sum(ops.squared_error(ops.reshape(output, -1), ops.reshape(target, -1)), ALL_AXES)


@register_fold(make_primitive_pattern("CrossEntropyWithSoftmax", X, Y))
def sum_cross_entropies(output: Any, target: Any) -> Function:
    return ops.reduce_sum(ops.cross_entropy_with_softmax(ops.reshape(output, -1), ops.reshape(target, -1)), ALL_AXES)


@register_fold(
    make_primitive_pattern("ClassificationError", X, Y),
    make_primitive_pattern("ClassificationError", X, Y, Wildcard("top_n")),
)
def count_errors(output: Any, target: Any, *, top_n: float = 1) -> Function:
    if top_n > 1:
        return ops.classification_error(output, target, topN=int(top_n))
    return ops.reduce_sum(ops.not_equal(ops.argmax(output), ops.argmax(target)), ALL_AXES)


@register_fold(make_primitive_pattern("Logistic", X, Y), make_primitive_pattern("Logistic", X, Y, Z))
def sum_logistic_losses(output: Any, target: Any, weight: Any = 1) -> Function:
    return ops.weighted_binary_cross_entropy(output, target, weight)


@register_decomposition(COSINE_WITH_NEGATIVE_SAMPLES)
def _decompose_negative_samples(x: Argument, y: Argument, *, shift: int, num_negative_samples: int) -> PatternNode:
    return make_node("CosDistanceWithNegativeSamples", x, y, float(shift), float(num_negative_samples))


@register_fold(make_primitive_pattern("CosDistanceWithNegativeSamples", X, Y, Wildcard("shift"), Wildcard("count")))
def _load_negative_samples(x: Any, y: Any, *, shift: float, count: float) -> Function:
    return ops.cosine_distance_with_negative_samples(x, y, int(shift), int(count))
