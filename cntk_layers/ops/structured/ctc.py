"""Connectionist temporal classification as CNTK defines it: one-hot labels, and one loss for the minibatch."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op, row_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape, Type
from cntk_layers.ops.rules import first_is_sparse, infer_sequence_axes, keep_shape, reject_nested, sizes_differ
from cntk_layers.ops.structured.alignments import Aligner, align_labels, build_lattice, compute_log_likelihoods
from cntk_layers.ops.structured.labels import START_MARK, find_label_starts, has_own_axis
from cntk_layers.ops.structured.tables import build_step_table, round_up_table_width
from cntk_layers.ragged import Context, HostRows, Plan, Rows, SequenceLayout

#: The loss of a sequence that is too short for its labels, as in CNTK. It adds nothing to the gradient.
_UNALIGNABLE_LOSS = 1e11

LABELS_TO_GRAPH = row_op("LabelsToGraph", shape=keep_shape, sparse=first_is_sparse, takes_sparse=(0,))(lambda x: x)


def _meets_delay_constraint(starts: jax.Array, counts: jax.Array, layout: SequenceLayout, delay: int) -> jax.Array:
    """[rows, states]: a label, and the blank before it, must be left within `delay` frames of the next one's start."""
    states = jnp.arange(2 * starts.shape[1] + 1)
    next_starts = starts.at[:, states // 2 + 1].get(mode="fill", fill_value=np.iinfo(np.int32).max)
    deadlines = jnp.minimum(next_starts, layout.lengths[:, None]) + delay - (states % 2 == 0)
    if delay == 0:
        return layout.step_of_row[:, None] <= deadlines[layout.sequence_of_row]
    # With a positive delay, CNTK allows the closing blank only in the first `delay` frames and in the last one.
    is_closing = (states == 2 * counts[:, None])[layout.sequence_of_row]
    steps, last = layout.step_of_row[:, None], layout.length_of_row[:, None] - 1
    return jnp.where(is_closing, (steps < delay) | (steps == last), steps <= deadlines[layout.sequence_of_row])


def _infer_axes(graph: Type, features: Type, **_: Any) -> tuple[()]:
    infer_sequence_axes(graph)
    infer_sequence_axes(features)
    reject_nested(graph, features)
    return ()


def _infer_shape(graph: Shape, features: Shape, *, blank_token_id: int, **_: Any) -> Shape:
    if len(features) != 1 or len(graph) != 1 or sizes_differ(graph, features):
        raise ValueError(f"labels and features must be vectors of one size, got shapes {graph} and {features}")
    if blank_token_id < 0 or 0 <= features[0] <= blank_token_id:
        raise ValueError(f"blankTokenId is {blank_token_id}, but there are {features[0]} classes, the blank included")
    return ()


def _plan(graph: HostRows, features: HostRows, *, delay_constraint: int, **_: Any) -> Plan:
    if delay_constraint >= 0 and (graph.lengths != features.lengths).any():
        raise RuntimeError("delayConstraint needs a label for every frame, but labels and features differ in length")
    sequence_of_row = np.arange(graph.items).repeat(graph.lengths)
    mark_counts = np.bincount(sequence_of_row[graph.fetch().max(1) == START_MARK], minlength=graph.items)
    return Plan(static=round_up_table_width(np.where(mark_counts, mark_counts, graph.lengths).max()))


@cross_op(
    "ForwardBackward",
    shape=_infer_shape,
    axes=_infer_axes,
    plan=_plan,
    whole_sequence_operands=(0, 1),
    iterates_over_steps=True,
)
def FORWARD_BACKWARD(
    context: Context,
    graph: Rows,
    features: Rows,
    *,
    blank_token_id: int,
    delay_constraint: int,
    align: Aligner = align_labels,
) -> Rows:
    layout, width = features.layout, context.static
    is_start = find_label_starts(graph) if has_own_axis(*context.operands) else graph.data.max(1) == START_MARK
    labels, counts = build_step_table(
        graph.data.argmax(1).astype(np.int32), is_start, graph.layout, width, blank_token_id
    )
    lattice = build_lattice(context, layout, labels, counts, blank_token_id)
    if delay_constraint >= 0:
        starts, _ = build_step_table(graph.layout.step_of_row, is_start, graph.layout, width, np.iinfo(np.int32).max)
        is_allowed = _meets_delay_constraint(starts, counts, layout, delay_constraint)
        lattice = dataclasses.replace(lattice, is_allowed=is_allowed)
    losses = jnp.minimum(-compute_log_likelihoods(align, features, lattice), _UNALIGNABLE_LOSS)
    return Rows(jnp.where(lattice.frame_counts > 0, losses, 0).sum().astype(features.data.dtype), None)


def labels_to_graph(labels: OperandLike, name: str = "") -> Function:
    """Mark one-hot labels as the transcript for `forward_backward`.

    Args:
        labels: A sequence of shape `(classes,)`. On a sequence axis of its own, each step is one label. On the axis of
            the frames, a frame has the value 2 where a label starts and 1 where it continues.
        name: The name of the new node.

    Returns:
        The same values, with the shape and dynamic axes of `labels`.

    Example:
        >>> C.labels_to_graph(C.sequence.input_variable(5)).shape
        (5,)
    """
    return apply(LABELS_TO_GRAPH, labels, name=name)


def forward_backward(
    graph: OperandLike, features: OperandLike, blankTokenId: int, delayConstraint: int = -1, name: str = ""
) -> Function:
    """The CTC loss, summed over the minibatch: minus the log-probability of all alignments of labels to frames.

    Args:
        graph: The result of `labels_to_graph`.
        features: A sequence of logits of shape `(classes,)`, the blank included, with one step for each frame.
        blankTokenId: The class index of the blank, from 0.
        delayConstraint: A label must be emitted within this many frames of the frame at which the next one starts,
            which needs a label for every frame. -1 sets no limit.
        name: The name of the new node.

    Returns:
        A scalar in nats, without dynamic axes. A sequence too short for its labels adds 1e11, and no gradient.

    Example:
        >>> labels, logits = C.sequence.input_variable(2), C.sequence.input_variable(2)
        >>> loss = C.forward_backward(C.labels_to_graph(labels), logits, blankTokenId=1)
        >>> np.exp(-loss.eval({labels: [[[2, 0], [1, 0]]], logits: [np.zeros((2, 2))]})).round(4)
        np.float32(0.75)
    """
    options = {"blank_token_id": int(blankTokenId), "delay_constraint": int(delayConstraint)}
    return apply(FORWARD_BACKWARD, graph, features, name=name, **options)
