"""Ops along the sequence axis."""

from cntk_layers.ops.sequence import conversions
from cntk_layers.ops.sequence.axes import broadcast_as, input, input_variable, unpack
from cntk_layers.ops.sequence.delays import delay, future_value, is_first, is_last, past_value
from cntk_layers.ops.sequence.dot_attention import attention, positions
from cntk_layers.ops.sequence.reductions import first, last, reduce_max, reduce_sum, softmax
from cntk_layers.ops.sequence.reversal import reverse
from cntk_layers.ops.sequence.selection import gather, scatter, slice, where
from cntk_layers.ops.sequence.statistics import cumsum, length, reduce_mean
from cntk_layers.ops.sequence.stochastic import dropout

__all__ = [
    "attention",
    "broadcast_as",
    "cumsum",
    "delay",
    "dropout",
    "first",
    "future_value",
    "gather",
    "input",
    "input_variable",
    "is_first",
    "is_last",
    "last",
    "length",
    "past_value",
    "positions",
    "reduce_max",
    "reduce_mean",
    "reduce_sum",
    "reverse",
    "scatter",
    "slice",
    "softmax",
    "unpack",
    "where",
]
