"""Counts, means and running sums along the sequence axis, as blocks of other ops."""

from __future__ import annotations

from cntk_layers.graph.function import Function
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.variable import Variable, placeholder
from cntk_layers.ops.composing import block
from cntk_layers.ops.sequence.axes import reconcile_dynamic_axes
from cntk_layers.ops.sequence.delays import past_value
from cntk_layers.ops.sequence.reductions import reduce_sum


def length(seq: OperandLike, name: str = "") -> Function:
    """The number of steps in each sequence.

    Args:
        seq: Supplies the dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A scalar for each sequence, without the sequence axis.

    Example:
        >>> C.sequence.length(C.sequence.input_variable(())).eval([[7, 7, 7], [7]])
        array([3., 1.], dtype=float32)
    """
    return block("Sequence::Length", lambda x: reduce_sum(reconcile_dynamic_axes(1, x)), seq, name=name)


def reduce_mean(seq: OperandLike, name: str = "") -> Function:
    """The mean of each sequence's steps. An empty sequence gives zeros.

    Args:
        seq: A sequence with steps of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape of one step, without the sequence axis.

    Example:
        >>> C.sequence.reduce_mean(C.sequence.input_variable(())).eval([[1, 2], [4]])
        array([1.5, 4. ], dtype=float32)
    """
    return block("Sequence::ReduceMean", lambda x: reduce_sum(x) / length(x), seq, name=name)


def cumsum(seq: OperandLike, name: str = "") -> Function:
    """The sum of each step and all earlier ones. A continued sequence keeps its sum.

    Args:
        seq: A sequence with steps of any shape.
        name: The name of the new node.

    Returns:
        A sequence with the shape and dynamic axes of `seq`.

    Example:
        >>> C.sequence.cumsum(C.sequence.input_variable(())).eval([[1, 2, 3]])
        [array([1., 3., 6.], dtype=float32)]
    """

    def accumulate_steps(x: Variable) -> Function:
        declared = placeholder()
        total = past_value(declared) + x
        return total.replace_placeholders({declared: total})

    return block("Sequence::CumSum", accumulate_steps, seq, name=name)
