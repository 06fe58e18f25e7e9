"""`ctc_loss` as a `Scan` over the frames, whose states are the scores of the blanks and of the labels."""

from __future__ import annotations

import numpy as np

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.ops.structured.alignments import IMPOSSIBLE
from cntk_layers.ops.structured.ctc_ids import holds_ids, normalize_blank


def _build_label_table(builder: Builder, labels: Tensor) -> str:
    """[batch, width + 1] ids, so that the last blank has a column too."""
    steps = builder.fill_padding(labels)
    if holds_ids(labels.shape):
        ids = builder.cast(builder.reshape_trailing(steps, 2, []), np.int64)
    else:
        ids = builder.ArgMax(steps, axis=2, keepdims=0)
    return builder.Pad(ids, [0, 0, 0, 1])


@converts("CTCLoss")
def _convert_ctc_loss(builder: Builder, logits: Tensor, labels: Tensor, *, blank: int, zero_infinity: bool) -> Tensor:
    dtype = np.promote_types(builder.dtype, np.float32)
    zero, impossible, infinity = (np.array(value, dtype) for value in (0, IMPOSSIBLE, np.inf))

    def shift_right(states: str, fill: np.ndarray | int) -> str:
        return builder.Slice(builder.Pad(states, [0, 1, 0, 0], fill), [0], [-1], [1])

    def add_probabilities(x: str, y: str) -> str:
        ratio = builder.Exp(builder.Neg(builder.Abs(builder.Sub(x, y))))
        return builder.Add(builder.Max(x, y), builder.Log(builder.Add(ratio, np.array(1, dtype))))

    def enter_blanks(blank_scores: str, label_scores: str) -> str:
        return add_probabilities(blank_scores, shift_right(label_scores, impossible))

    ids, blank_id = _build_label_table(builder, labels), normalize_blank(blank, logits.shape[0])
    is_repeat = builder.Equal(ids, shift_right(ids, -1))

    def build_body(states: list[str], steps: list[str]) -> tuple[list[str], list[str]]:
        (blank_scores, label_scores), (frame, is_valid) = states, steps
        to_blanks = enter_blanks(blank_scores, label_scores)
        to_labels = add_probabilities(label_scores, builder.Where(is_repeat, blank_scores, to_blanks))
        next_states = (
            builder.Add(to_blanks, builder.Gather(frame, [blank_id], axis=1)),
            builder.Add(to_labels, builder.GatherElements(frame, ids, axis=1)),
        )
        is_valid = builder.Unsqueeze(is_valid, [1])
        return [builder.Where(is_valid, new, old) for new, old in zip(next_states, states, strict=True)], []

    log_probabilities = builder.Max(builder.LogSoftmax(builder.cast(builder.fill_padding(logits), dtype)), impossible)
    unreached = builder.Expand(impossible, builder.Shape(ids))
    scanned = [(log_probabilities, 3), (builder.get_layout(logits.variable).mask, 2)]
    final_states, _ = builder.add_scan(build_body, [shift_right(unreached, zero), unreached], scanned)
    totals = builder.take_steps(enter_blanks(*final_states), builder.get_layout(labels.variable).lengths)
    has_no_alignment = builder.Less(totals, np.array(IMPOSSIBLE / 2, dtype))
    losses = builder.Where(has_no_alignment, zero if zero_infinity else infinity, builder.Neg(totals))
    return builder.make_output(builder.cast(losses))
