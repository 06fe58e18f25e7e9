"""Dropout with one mask for a whole sequence."""

from __future__ import annotations

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.ops.composing import block
from cntk_layers.ops.fills import ones_like
from cntk_layers.ops.stochastic import DROPOUT, make_dropout_attributes


def dropout(
    seq: OperandLike, dropout_rate: float = 0.0, seed: int = SentinelValueForAutoSelectRandomSeed, name: str = ""
) -> Function:
    """In training, zero the same random elements at every step of a sequence, and scale up the rest.

    It can be applied to the state inside a step function. A sequence that continues from the previous minibatch gets a
    new mask.

    Args:
        seq: A sequence with steps of any shape.
        dropout_rate: The probability that an element becomes 0; at least 0 and below 1.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A sequence with the shape and dynamic axes of `seq`. In inference it equals `seq`.

    Example:
        >>> C.sequence.dropout(C.sequence.input_variable(()), 0.5).eval([[1, 2]])
        [array([1., 2.], dtype=float32)]
    """
    attributes = make_dropout_attributes(dropout_rate, seed)
    # The mask does not read `x`, so it is drawn once, outside any loop.
    return block(
        "Sequence::Dropout", lambda x: x * apply(DROPOUT, ones_like(x), per_sequence=True, **attributes), seq, name=name
    )
