"""Reverses the order of steps."""

from __future__ import annotations

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.ops.rules import first_is_sparse, infer_sequence_axes, keep_shape
from cntk_layers.ragged import Context, Rows, take


@cross_op(
    "Sequence::Reverse",
    shape=keep_shape,
    axes=infer_sequence_axes,
    sparse=first_is_sparse,
    whole_sequence_operands=(0,),
    takes_sparse=(0,),
)
def REVERSE(context: Context, x: Rows) -> Rows:
    layout = x.layout
    last_rows = take(layout.starts + layout.lengths - 1, layout.sequence_of_row)
    return Rows(take(x.data, (last_rows - layout.step_of_row).clip(0)), layout)


def reverse(seq: OperandLike, name: str = "") -> Function:
    """Each sequence from its last step to its first.

    Args:
        seq: A sequence with steps of any shape; dense or sparse.
        name: The name of the new node.

    Returns:
        A sequence with the shape and dynamic axes of `seq`.

    Example:
        >>> C.sequence.reverse(C.sequence.input_variable(())).eval([[1, 2, 3], [4, 5]])
        [array([3., 2., 1.], dtype=float32), array([5., 4.], dtype=float32)]
    """
    return apply(REVERSE, seq, name=name)
