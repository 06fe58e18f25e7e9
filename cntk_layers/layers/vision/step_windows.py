"""Windows along the sequence axis, for convolution and pooling. They are built from delays, and so can be streamed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Final, Literal

from cntk_layers import ops
from cntk_layers.graph import placeholder
from cntk_layers.graph.operand import Operand
from cntk_layers.ops import sequence

#: The value of `pad` with which a window ends at its own step.
CAUSAL: Final = "causal"

type Padding = bool | Literal["causal"]
#: (an earlier value, a later value) -> both combined. It must be associative.
type Combiner = Callable[[Operand, Operand], Operand]


def shift_steps(x: Operand, offset: int, fill_value: float = 0) -> Operand:
    """At each step, the step `offset` later; `fill_value` where that lies outside the sequence."""
    return sequence.delay(x, fill_value, -offset) if offset else x


def _repeat_flags(flags: Operand, stride: int) -> Operand:
    """1 at the step where `flags` is 1, and at every `stride`-th step after it."""
    declared = placeholder(())
    repeated = sequence.past_value(declared, 0, stride) + flags
    return repeated.replace_placeholders({declared: repeated})


def select_strided_steps(x: Operand, stride: int, first_step: int = 0) -> Operand:
    """`x[first_step::stride]` of each sequence."""
    if (stride, first_step) == (1, 0):
        return x
    return sequence.gather(x, _repeat_flags(shift_steps(sequence.is_first(x), -first_step), stride))


def _select_centered_steps(x: Operand, stride: int) -> Operand:
    """Every `stride`-th step. As on a static axis, the steps left over are split between both ends of the sequence."""
    if stride <= 2:
        return select_strided_steps(x, stride)
    window_count = sequence.reduce_sum(_repeat_flags(sequence.is_first(x), stride))
    first_step = ops.floor((sequence.length(x) - 1 - (window_count - 1) * stride) * 0.5)
    is_first_center = ops.equal(sequence.positions(x), sequence.broadcast_as(first_step, x))
    return sequence.gather(x, _repeat_flags(is_first_center, stride))


def _combine_run(x: Operand, size: int, direction: int, combine: Combiner, neutral_value: float) -> Operand:
    """Combine `size` steps, from each step backwards (-1) or forwards (1), with a logarithmic number of delays."""
    if size == 1:
        return x
    near_size = 1 if size % 2 else size // 2
    far = _combine_run(x, size - near_size, direction, combine, neutral_value)
    near, shifted = x if size % 2 else far, shift_steps(far, direction * near_size, neutral_value)
    return combine(near, shifted) if direction > 0 else combine(shifted, near)


def _combine_windows(x: Operand, size: int, pad: Padding, combine: Combiner, neutral_value: float) -> Operand:
    """At each step, the window that is centered on it if `pad` is True, or else the one that ends there."""
    later_count = size // 2 if pad and pad != CAUSAL else 0
    result = _combine_run(x, size - later_count, -1, combine, neutral_value)
    if not later_count:
        return result
    return combine(result, shift_steps(_combine_run(x, later_count, 1, combine, neutral_value), 1, neutral_value))


def _select_larger(earlier: Operand, later: Operand) -> Operand:
    """As in static pooling, NaN propagates, and the earlier step gets the gradient of a tie."""
    return ops.element_select(ops.greater(later, earlier) + ops.not_equal(later, later), later, earlier)


def pool_steps(x: Operand, pooling_type: int, size: int, stride: int, pad: Padding) -> Operand:
    """The maximum or the mean of windows of `size` steps. Padding does not count."""
    if pooling_type == ops.MAX_POOLING:
        pooled = _combine_windows(x, size, pad, _select_larger, -math.inf)
    else:
        count = _combine_windows(sequence.broadcast_as(1, x), size, pad, ops.plus, 0) if pad else size
        pooled = _combine_windows(x, size, pad, ops.plus, 0) / count
    if pad and pad != CAUSAL:
        return _select_centered_steps(pooled, stride)
    return select_strided_steps(pooled, stride, 0 if pad else size - 1)
