"""What the sequence ops share: rules for their axes, and checks of lengths on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.types import Type
from cntk_layers.ops.rules import infer_per_sequence_axes
from cntk_layers.ragged import HostRows


def infer_reduced_axes(x: Type, *_: Type, **__: Any) -> tuple[Axis, ...] | None:
    """`infer_per_sequence_axes` for the ops at which CNTK raises ValueError."""
    try:
        return infer_per_sequence_axes(x)
    except RuntimeError as error:
        raise ValueError(*error.args) from None


def require_nonempty(x: HostRows, **_: Any) -> None:
    """Empty inner sequences are allowed: see compiler/passes/empty_sequences.py."""
    if not (x.is_nested or x.lengths.all()):
        raise RuntimeError(f"sequence {np.argmin(x.lengths)} of the minibatch is empty, and it needs a step")


def require_sequence_starts(continues: np.ndarray | None) -> None:
    """`continues` is as in `HostRows`."""
    if continues is not None and (continues >= 0).any():
        raise RuntimeError(
            f"sequence {np.argmax(continues >= 0)} continues from the previous minibatch, but this op needs whole "
            "sequences; set the start flag to True, or remove truncation_length"
        )


def compute_step_indices(lengths: np.ndarray) -> np.ndarray:
    """For each row of sequences of these lengths, its step in its own sequence."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
