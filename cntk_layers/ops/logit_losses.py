"""Losses that take logits, and so keep their value and gradient where a probability would round to 0 or 1."""

from __future__ import annotations

from cntk_layers.graph.function import Function
from cntk_layers.graph.type_aliases import AxisLike, OperandLike
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.activations import sigmoid, softplus
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import exp, log
from cntk_layers.ops.losses import cross_entropy_with_softmax
from cntk_layers.ops.reductions import reduce_sum

_CROSS_ENTROPY, _FOCAL_LOSS = "BinaryCrossEntropyWithLogits", "FocalLossWithLogits"
#: The op names of the losses that read each element of their first operand as the logit of class 1.
BINARY_LOGIT_LOSSES = (_CROSS_ENTROPY, _FOCAL_LOSS)


def binary_cross_entropy_with_logits(
    output: OperandLike, target: OperandLike, pos_weight: OperandLike = 1, name: str = ""
) -> Function:
    """The binary cross entropy of `sigmoid(output)`, for one label or several independent ones.

    Args:
        output: The logits, of any shape. Do not apply `sigmoid` first.
        target: Labels from 0 to 1; broadcast against `output`.
        pos_weight: Multiplies the loss of positive labels: a number, or one for each class.
        name: The name of the new node.

    Returns:
        The loss in nats of each element, not summed, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.binary_cross_entropy_with_logits([0, 500], [1, 0]).eval().round(3)
        array([  0.693, 500.   ], dtype=float32)
    """

    def build_formula(logits: Variable, labels: Variable, weight: Variable) -> Function:
        return weight * labels * softplus(-logits) + (1 - labels) * softplus(logits)

    return block(_CROSS_ENTROPY, build_formula, output, target, pos_weight, name=name)


def focal_loss_with_logits(
    output: OperandLike, target: OperandLike, gamma: float = 2, alpha: float | None = None, name: str = ""
) -> Function:
    """The binary cross entropy of `sigmoid(output)`, times the probability of an error to the power `gamma`.

    Args:
        output: The logits, of any shape. Do not apply `sigmoid` first.
        target: Labels from 0 to 1; broadcast against `output`.
        gamma: The larger it is, the less the well-classified elements count. 0 gives the cross entropy.
        alpha: The weight of positive labels, from 0 to 1; negative ones get `1 - alpha`. With None, both get 1.
        name: The name of the new node.

    Returns:
        The loss of each element, not summed, with the broadcast shape and dynamic axes of the operands.

    Example:
        >>> C.focal_loss_with_logits([0, 20], [1, 0]).eval().round(3)
        array([ 0.173, 20.   ], dtype=float32)
    """
    if not gamma >= 0:
        raise ValueError(f"gamma must be at least 0, got {gamma}")
    if alpha is not None and not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, or None; got {alpha}")

    def build_formula(logits: Variable, labels: Variable) -> Function:
        error_probability = labels * sigmoid(-logits) + (1 - labels) * sigmoid(logits)
        # Unlike a power, this has a finite gradient where the probability underflows and `gamma` is below 1.
        loss = exp(gamma * log(error_probability)) * binary_cross_entropy_with_logits(logits, labels)
        return loss if alpha is None else loss * (alpha * labels + (1 - alpha) * (1 - labels))

    return block(_FOCAL_LOSS, build_formula, output, target, name=name)


def kl_divergence_with_softmax(
    output: OperandLike, target: OperandLike, axis: AxisLike | None = -1, name: str = ""
) -> Function:
    """The Kullback-Leibler divergence of `softmax(output)` from a distribution, as in knowledge distillation.

    Args:
        output: The logits, one for each class along `axis`. Do not apply `softmax` first.
        target: Class probabilities, with as many classes. They may be 0.
        axis: The static axis of the classes. None normalises over all static axes jointly.
        name: The name of the new node.

    Returns:
        The divergence in nats, with the shape and dynamic axes that `cross_entropy_with_softmax` gives.

    Example:
        >>> C.kl_divergence_with_softmax([0, 0], [0.9, 0.1]).eval().round(3)
        array([0.368], dtype=float32)
    """

    def build_formula(logits: Variable, probabilities: Variable) -> Function:
        negative_entropy = reduce_sum(probabilities * log(probabilities), axis)
        return cross_entropy_with_softmax(logits, probabilities, axis) + negative_entropy

    return block("KLDivergenceWithSoftmax", build_formula, output, target, name=name)
