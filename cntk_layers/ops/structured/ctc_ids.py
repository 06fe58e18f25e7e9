"""Connectionist temporal classification on token ids: a loss for each sequence, and the best path."""

from __future__ import annotations

import operator

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape, Type
from cntk_layers.graph.variable import Variable, as_variable
from cntk_layers.ops import sequence
from cntk_layers.ops.comparisons import not_equal
from cntk_layers.ops.composing import block
from cntk_layers.ops.flow import cast
from cntk_layers.ops.reductions import argmax
from cntk_layers.ops.rules import infer_per_sequence_axes, infer_sequence_axes, require_same_outer_axes
from cntk_layers.ops.shaping import reshape
from cntk_layers.ops.structured.alignments import Aligner, align_labels, build_lattice, compute_log_likelihoods
from cntk_layers.ops.structured.tables import build_step_table, round_up_table_width
from cntk_layers.ragged import Context, HostRows, Plan, Rows, Sparse


def normalize_blank(blank: int, class_count: int) -> int:
    """Return the class id of `blank`, which counts from the end if it is negative."""
    if not -class_count <= operator.index(blank) < class_count:
        raise ValueError(f"blank is {blank}, but there are {class_count} classes, the blank included")
    return int(blank) % class_count


def holds_ids(label_shape: Shape) -> bool:
    """Whether each label is a number, rather than a one-hot vector."""
    return label_shape in ((), (1,))


def _infer_axes(logits: Type, labels: Type, **_: object) -> tuple[Axis, ...] | None:
    infer_sequence_axes(labels)
    require_same_outer_axes(logits, labels)
    return infer_per_sequence_axes(logits)


def _infer_shape(logits: Shape, labels: Shape, *, blank: int, **_: object) -> Shape:
    if len(logits) != 1 or logits[0] < 0:
        raise ValueError(f"the logits of a frame must be a vector of a fixed size, got shape {logits}")
    if len(labels) > 1 or (labels and not 0 < labels[0] <= logits[0]):
        raise ValueError(f"a label is an id or a one-hot vector of at most {logits[0]} elements, got shape {labels}")
    normalize_blank(blank, logits[0])
    return ()


def _plan(logits: HostRows, labels: HostRows, *, blank: int, **_: object) -> Plan:
    def require_valid(is_valid: np.ndarray, problem: str) -> None:
        if not is_valid.all():
            row = np.argmin(is_valid)
            sequence_index = np.searchsorted(labels.lengths.cumsum(), row, "right")
            raise ValueError(f"sequence {sequence_index} of the minibatch has {problem.format(ids[row])}")

    if logits.items != labels.items:
        raise ValueError(f"it has {logits.items} sequences of logits, but {labels.items} of labels")
    rows, class_count = labels.fetch(), logits.shape[0]
    ids = rows.ravel() if holds_ids(labels.shape) else rows.argmax(1)
    if not holds_ids(labels.shape):
        require_valid((np.count_nonzero(rows, 1) == 1) & (rows.max(1) > 0), "a label that is not a one-hot vector")
    is_id = (ids >= 0) & (ids < class_count) & (ids == np.floor(ids))
    require_valid(is_id, f"the label {{:g}}, but ids are integers from 0 to {class_count - 1}")
    require_valid(
        ids != normalize_blank(blank, class_count), "the label {:g}, which is the blank; reserve an id for it"
    )
    return Plan(static=round_up_table_width(labels.lengths.max(initial=0)))


def _read_label_ids(labels: Rows) -> jax.Array:
    data = labels.data
    if holds_ids(labels.shape):
        return (data.values.sum(-1) if isinstance(data, Sparse) else data).ravel()
    if isinstance(data, Sparse):
        return jnp.where(data.values != 0, data.indices, 0).max(1)
    return data.argmax(1)


@cross_op(
    "CTCLoss",
    shape=_infer_shape,
    axes=_infer_axes,
    dtype=lambda logits, labels, **_: logits.dtype,
    plan=_plan,
    takes_sparse=(1,),
    whole_sequence_operands=(0, 1),
    iterates_over_steps=True,
)
def CTC_LOSS(
    context: Context, logits: Rows, labels: Rows, *, blank: int, zero_infinity: bool, align: Aligner = align_labels
) -> Rows:
    blank, ids = normalize_blank(blank, logits.shape[0]), _read_label_ids(labels).astype(np.int32)
    table, counts = build_step_table(ids, labels.layout.valid, labels.layout, context.static, blank)
    losses = -compute_log_likelihoods(align, logits, build_lattice(context, logits.layout, table, counts, blank))
    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    return Rows(context.layout.refill_padding(losses.astype(logits.data.dtype)), context.layout)


def ctc_loss(
    logits: OperandLike, labels: OperandLike, blank: int = 0, zero_infinity: bool = False, name: str = ""
) -> Function:
    """The CTC loss of each sequence: minus the log-probability of all alignments of its labels to its frames.

    Args:
        logits: A sequence of scores before the softmax, of shape `(classes,)`, with one step for each frame.
        labels: A sequence with one step for each label, on a sequence axis of its own. A step is a class id, of shape
            `()` or `(1,)`, or a one-hot vector, which a sparse input takes as an id. It may be empty.
        blank: The class id of the blank, which no label may have. A negative id counts from the end.
        zero_infinity: Whether labels that have no alignment, as with too few frames, give 0 instead of infinity.
            They give no gradient either way.
        name: The name of the new node.

    Returns:
        A scalar in nats for each sequence, with the batch axis. It is not divided by any length.

    Example:
        >>> logits = C.sequence.input_variable(2)
        >>> labels = C.sequence.input_variable((), sequence_axis=C.Axis("labels"))
        >>> np.exp(-C.ctc_loss(logits, labels).eval({logits: np.zeros((3, 2, 2)), labels: [[1], [], [1, 1]]})).round(4)
        array([0.75, 0.25, 0.  ], dtype=float32)
    """
    return apply(CTC_LOSS, logits, labels, name=name, blank=operator.index(blank), zero_infinity=bool(zero_infinity))


def ctc_best_path(logits: OperandLike, blank: int = 0, name: str = "") -> Function:
    """Greedy CTC decoding inside a graph: each frame's best class, with repeats merged and then blanks removed.

    Args:
        logits: A sequence of scores of shape `(classes,)`, with one step for each frame.
        blank: The class id of the blank. A negative id counts from the end.
        name: The name of the new node.

    Returns:
        A sequence of class ids of shape `()`, on a new sequence axis. It may be empty.

    Example:
        >>> C.ctc_best_path(C.sequence.input_variable(3)).eval([np.eye(3)[[1, 1, 0, 1, 2]]])
        [array([1., 1., 2.], dtype=float32)]
    """
    logits_type = as_variable(logits)._type
    if logits_type.shape is not None:
        _infer_shape(logits_type.shape, (), blank=blank)
        blank = normalize_blank(blank, logits_type.shape[0])
    elif blank < 0:
        raise ValueError(f"blank is {blank}, but the number of classes is not known yet; pass its id from 0")

    def decode(scores: Variable) -> Function:
        # float16 cannot hold every id.
        ids = reshape(argmax(cast(scores, np.float32) if logits_type.dtype == np.float16 else scores), ())
        return sequence.gather(ids, not_equal(ids, blank) * not_equal(ids, sequence.past_value(ids, blank)))

    return block("CTCBestPath", decode, logits, name=name)
