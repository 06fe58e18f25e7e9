"""The edit distance between sequences of labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Type
from cntk_layers.ops.rules import reject_nested
from cntk_layers.ops.structured.labels import find_label_starts, has_own_axis
from cntk_layers.ops.structured.tables import as_sequences, build_step_table, iterate_steps, round_up_table_width
from cntk_layers.ragged import Context, HostRows, Plan, Rows


def _extract_tokens(
    x: Rows, width: int, is_label_start: jax.Array | bool, ignored: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Each sequence's tokens and their count. A step that repeats a token is dropped unless `is_label_start`."""
    layout = as_sequences(x.layout)
    labels = x.data.reshape(layout.capacity, -1).argmax(1).astype(np.int32)
    is_kept = ~jnp.isin(labels, np.array(ignored, np.int32))
    is_kept &= is_label_start | (layout.step_of_row == 0) | (labels != jnp.roll(labels, 1))
    return build_step_table(labels, is_kept, layout, width, -1)


def _count_edits(
    first: Any, second: Any, step_capacity: int, substitution: float, deletion: float, insertion: float
) -> jax.Array:
    """For each pair of sequences, the number of edits in the cheapest script.

    A diagonal holds (cost, edits) for the prefixes of i and `total - i` tokens, and needs only the two before it.
    """
    (a, a_lengths), (b, b_lengths) = first, second
    sequences, i = jnp.arange(len(a)), jnp.arange(a.shape[1] + 1)
    last_of_a = jnp.pad(a, [(0, 0), (1, 0)])

    def add_edit(diagonal: jax.Array, penalty: float) -> jax.Array:
        return diagonal + np.array([penalty, 1], np.float32)[:, None, None]

    def run_iteration(step: jax.Array, state: Any) -> Any:
        total, (older, previous, counts) = step + 1, state
        matched = jnp.roll(older, 1, -1)
        substituted, deleted = add_edit(matched, substitution), add_edit(jnp.roll(previous, 1, -1), deletion)
        inserted = add_edit(previous, insertion)
        best = jnp.where(deleted[0] < inserted[0], deleted, inserted)
        best = jnp.where(substituted[0] <= best[0], substituted, best)
        best = jnp.where(last_of_a == b.at[:, total - i - 1].get(mode="clip"), matched, best)
        best = jnp.where(i == 0, inserted, jnp.where(i == total, deleted, best))
        return previous, best, jnp.where(a_lengths + b_lengths == total, best[1, sequences, a_lengths], counts)

    empty = jnp.zeros((2, *last_of_a.shape), np.float32)
    return iterate_steps((a_lengths + b_lengths).max(), step_capacity, run_iteration, (empty, empty, empty[0, :, 0]))[2]


def _infer_axes(*operands: Type, **_: Any) -> tuple[()]:
    if any(operand.axes == () for operand in operands):
        raise ValueError("both operands must have dynamic axes")
    reject_nested(*operands)
    return ()


def _plan(*operands: HostRows, **_: Any) -> Plan:
    if operands[0].items != operands[1].items:
        raise ValueError(f"its operands have {operands[0].items} and {operands[1].items} sequences")
    return Plan(static=round_up_table_width(max(1 if x.lengths is None else x.lengths.max() for x in operands)))


@cross_op(
    "EditDistanceError",
    shape=lambda *_, **__: (),
    axes=_infer_axes,
    plan=_plan,
    whole_sequence_operands=(0, 1),
    iterates_over_steps=True,
    differentiable=False,
)
def EDIT_DISTANCE_ERROR(
    context: Context,
    a: Rows,
    b: Rows,
    *,
    substitution_penalty: float,
    deletion_penalty: float,
    insertion_penalty: float,
    squash_inputs: bool,
    tokens_to_ignore: tuple[int, ...],
) -> Rows:
    is_transcript = squash_inputs and has_own_axis(*context.operands[::-1])
    first = _extract_tokens(a, context.static, not squash_inputs, tokens_to_ignore)
    second = _extract_tokens(
        b, context.static, find_label_starts(b) if is_transcript else not squash_inputs, tokens_to_ignore
    )
    step_capacity = context.get_step_capacity(a.layout) + context.get_step_capacity(b.layout)
    edits = _count_edits(first, second, step_capacity, substitution_penalty, deletion_penalty, insertion_penalty).sum()
    return Rows((edits * a.layout.count / jnp.maximum(second[1].sum(), 1)).astype(a.data.dtype), None)


def edit_distance_error(
    input_a: OperandLike,
    input_b: OperandLike,
    subPen: float = 1,
    delPen: float = 1,
    insPen: float = 1,
    squashInputs: bool = False,
    tokensToIgnore: Sequence[int] = (),
    name: str = "",
) -> Function:
    """Edits for each token of `input_b`, times the minibatch's number of samples, by which a trainer divides.

    A step's token is the index of its largest element. The penalties choose the cheapest script, whose edits each count
    1.

    Args:
        input_a: The hypothesis: a sequence of scores, one for each token.
        input_b: The reference: a sequence of one-hot vectors. Its length may differ.
        subPen: The cost of substituting a token.
        delPen: The cost of deleting a token of `input_a`.
        insPen: The cost of inserting a token of `input_b`.
        squashInputs: Whether to merge runs of one token, as CTC needs. One-hot labels in `input_b` on a sequence axis
            of their own keep their repeats.
        tokensToIgnore: Token indices, such as the blank, that are dropped after the merging.
        name: The name of the new node.

    Returns:
        A scalar without dynamic axes. It has no gradient.

    Example:
        >>> a, b = C.sequence.input_variable(3), C.sequence.input_variable(3)
        >>> C.edit_distance_error(a, b).eval({a: [np.eye(3)[[0, 1, 2]]], b: [np.eye(3)[[0, 2, 2]]]})
        array(1., dtype=float32)
    """
    return apply(
        EDIT_DISTANCE_ERROR,
        input_a,
        input_b,
        name=name,
        substitution_penalty=float(subPen),
        deletion_penalty=float(delPen),
        insertion_penalty=float(insPen),
        squash_inputs=bool(squashInputs),
        tokens_to_ignore=tuple(map(int, tokensToIgnore)),
    )
