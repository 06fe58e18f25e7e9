"""The two conventions for label sequences: CNTK's one-hot vector for every frame, and one step for each label."""

from __future__ import annotations

import jax
import numpy as np

from cntk_layers.graph.variable import Variable
from cntk_layers.ops.structured.tables import as_sequences
from cntk_layers.ragged import Rows

#: A frame's one-hot label has this value where a new label starts, and 1 where one continues.
START_MARK = 2


def has_own_axis(labels: Variable, frames: Variable) -> bool:
    """Whether the steps of `labels` are independent of those of `frames`."""
    return labels.dynamic_axes != frames.dynamic_axes


def find_label_starts(labels: Rows) -> jax.Array:
    """For each row: whether it has the start mark, or is a one-hot step of a sequence without any start mark."""
    layout = as_sequences(labels.layout)
    vectors = labels.data.reshape(layout.capacity, -1)
    is_one_hot = (vectors != 0).sum(1) == 1
    is_marked = vectors.max(1) == START_MARK
    mark_counts = jax.ops.segment_sum(is_marked.astype(np.int32), layout.segment_ids, layout.batch.capacity, True)
    return is_marked | (is_one_hot & (mark_counts[layout.sequence_of_row] == 0))
