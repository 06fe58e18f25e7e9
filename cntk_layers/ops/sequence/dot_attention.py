"""Dot-product attention and step numbers, as blocks of CNTK's primitives, so that they save and export."""

from __future__ import annotations

import numbers
from typing import Any

from cntk_layers.graph.function import Function, as_variables
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.variable import placeholder
from cntk_layers.ops.arithmetic import element_select
from cntk_layers.ops.comparisons import less, less_equal
from cntk_layers.ops.composing import block
from cntk_layers.ops.reductions import reduce_sum
from cntk_layers.ops.scores import softmax
from cntk_layers.ops.sequence.axes import broadcast_as, reconcile_dynamic_axes, unpack
from cntk_layers.ops.sequence.delays import past_value
from cntk_layers.ops.shaping import reshape
from cntk_layers.ops.slicing import splice

#: A logit that a softmax turns into exactly zero.
EXCLUDED = -1e30


def positions(seq: OperandLike, name: str = "") -> Function:
    """The number of each step in its sequence, from 0. A continued sequence keeps counting.

    Args:
        seq: Supplies the dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A scalar for each step, with the dynamic axes of `seq`.

    Example:
        >>> C.sequence.positions(C.sequence.input_variable(())).eval([[7, 7, 7]])
        [array([0., 1., 2.], dtype=float32)]
    """

    def count_steps(x: Any) -> Function:
        declared = placeholder(())
        number = past_value(declared, -1) + reconcile_dynamic_axes(1, x)
        return number.replace_placeholders({declared: number})

    return block("Sequence::Positions", count_steps, seq, name=name)


def repeat_heads(x: OperandLike, group_size: int, shape: tuple[int, int]) -> OperandLike:
    """Repeat each head of keys or values `group_size` times, giving `shape`. The compiler removes the copies."""
    # CNTK's `gather` cannot read a sequence.
    return x if group_size == 1 else reshape(splice(*[x] * group_size, axis=-1), shape)


def require_valid_window(window: int | None) -> None:
    if window is not None and (not isinstance(window, numbers.Integral) or window < 1):
        raise ValueError(f"window is a number of steps, so it must be a positive integer or None, got {window!r}")


def attention(
    query: OperandLike,
    key: OperandLike,
    value: OperandLike,
    causal: bool = False,
    name: str = "",
    *,
    window: int | None = None,
) -> Function:
    """For each query and head: the mean of a sequence's values, weighted by `softmax(query @ key)`.

    Args:
        query: Shape `(heads, key_size)`. The logits are not scaled, so divide it by `sqrt(key_size)` if needed.
        key: A sequence with steps of shape `(key_heads, key_size)`. `key_heads` is `heads`, or a divisor of it, in
            which case consecutive query heads share a key head.
        value: Steps of shape `(key_heads, value_size)`, on the sequence axis of `key`.
        causal: Whether a query sees only its own step and earlier ones. `query` must then share the axis of `key`.
        name: The name of the new node.
        window: A query sees only keys that are fewer than this many steps away. `query` must then share the axis of
            `key`. By default there is no limit.

    Returns:
        A tensor of shape `(heads, value_size)`, with the dynamic axes of `query`.

    Example:
        >>> x = C.sequence.input_variable((1, 1))
        >>> C.sequence.attention(0 * x, x, x, causal=True).eval([np.reshape([2, 4, 9], (3, 1, 1))])[0].ravel().round(4)
        array([2., 3., 5.], dtype=float32)
    """
    require_valid_window(window)
    operands = as_variables([query, key, value])
    head_count, key_head_count, value_head_count = (x.shape[0] if len(x.shape) == 2 else 0 for x in operands)
    if 0 < key_head_count == value_head_count < head_count:
        group_size, remainder = divmod(head_count, key_head_count)
        if remainder:
            raise ValueError(f"the {key_head_count} heads of key must divide the {head_count} heads of query")
        operands[1:] = as_variables([repeat_heads(x, group_size, (head_count, x.shape[1])) for x in operands[1:]])

    # The compiler knows this formula, and runs it as matmuls: see compiler/passes/attention.py.
    def compute_weighted_mean(q: Any, k: Any, v: Any) -> Function:
        def unpack_for_each_query(x: Any) -> Function:
            return broadcast_as(unpack(x, 0, no_mask_output=True), q)

        flags = (positions(k) if causal or window else reconcile_dynamic_axes(0, k)) + [[1]]
        is_visible = key_flags = unpack_for_each_query(flags)
        if causal:
            is_visible = is_visible * less_equal(key_flags, flags)
        if window:
            is_visible = is_visible * less(abs(key_flags - flags), int(window))
        logits = element_select(is_visible, reduce_sum(q * unpack_for_each_query(k), axis=-1), EXCLUDED)
        return reduce_sum(softmax(logits, axis=-3) * unpack_for_each_query(v), axis=-3, keepdims=False)

    return block("Sequence::Attention", compute_weighted_mean, *operands, name=name)
