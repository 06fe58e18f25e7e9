"""Slices a minibatch along its batch axis."""

from __future__ import annotations

import numpy as np

from cntk_layers.readers import MinibatchData
from cntk_layers.readers.arrays import select_items
from cntk_layers.readers.base import Minibatch
from cntk_layers.values import Value


def get_sequence_lengths(value: Value) -> np.ndarray:
    """The innermost lengths. A value without a sequence axis counts as sequences of length 1."""
    return np.ones(len(value.rows), np.int64) if value.lengths is None else value.lengths


def slice_sequences(value: Value, start: int, stop: int, row_limit: int) -> Value:
    return select_items(value, np.arange(start, stop), row_limit)


def truncate_minibatch(minibatch: Minibatch, sequence_count: int) -> Minibatch:
    """Return the first `sequence_count` sequences of a reader's minibatch."""
    if all(data.num_sequences <= sequence_count for data in minibatch.values()):
        return minibatch
    if not sequence_count:
        return {}
    values = {key: slice_sequences(x.data, 0, sequence_count, x.data.row_limit) for key, x in minibatch.items()}
    return {key: MinibatchData(value, sequence_count, len(value.rows), False) for key, value in values.items()}
