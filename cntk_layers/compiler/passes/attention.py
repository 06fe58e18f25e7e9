"""Replaces the formula of `sequence.attention` by one instruction, which the back end lowers.

The formula repeats a sequence's keys for every query. It is what files store, and what runs inside a loop.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.options import default_options
from cntk_layers.graph.variable import Constant, Variable
from cntk_layers.ops import sequence
from cntk_layers.ops.sequence.axes import UNPACK
from cntk_layers.ops.shaping import RESHAPE
from cntk_layers.ops.slicing import SPLICE
from cntk_layers.ragged import Context, Rows

# In a pattern, this constant matches any window.
_WINDOW_WILDCARD = 12345
# A step plus a window must fit in int32.
_MAX_WINDOW = 2**30


@cross_op(
    "FusedAttention",
    shape=lambda query, key, value, **_: (query[0], value[1]),
    axes=lambda query, *_, **__: query.axes,
    layout_of=0,
    whole_sequence_operands=(1, 2),
)
def ATTENTION(context: Context, query: Rows, key: Rows, value: Rows, *, causal: bool, window: int | None) -> Rows:
    raise AssertionError("the interpreter calls Backend.compute_attention for this op")


def fuse_attention(graph: FlatGraph) -> None:
    """Replace the formula wherever it occurs outside a loop."""
    if not any(instruction.op is UNPACK for instruction in graph.producer.values()):
        return
    replacements: dict[Instruction, Function] = {}
    for instruction in graph.list_outside_loops():
        for is_causal, has_window in itertools.product((False, True), repeat=2):
            match = _match_formula(graph, instruction.outputs[0], is_causal, has_window)
            if match and _can_fuse(*match.operands, is_self_attention=is_causal or has_window):
                query, *memory = match.operands
                grouped = [_find_grouped_heads(graph, variable) for variable in memory]
                key, value = grouped if grouped[0].shape[0] == grouped[1].shape[0] else memory
                replacements[instruction] = apply(ATTENTION, query, key, value, causal=is_causal, window=match.window)
    graph.replace(replacements)


class _Match(NamedTuple):
    #: The query, the key and the value.
    operands: list[Variable]
    window: int | None


@functools.cache
def _build_pattern(is_causal: bool, has_window: bool) -> tuple[FlatGraph, list[Variable]]:
    """Return the formula's graph, and its wildcards: the query, the key and the value."""
    with default_options(dtype=np.float32):
        query, key, value = (sequence.input_variable((2, 2)) for _ in range(3))
        formula = sequence.attention(query, key, value, is_causal, window=_WINDOW_WILDCARD if has_window else None)
        return FlatGraph([formula.output]), [query, key, value]


def _match_formula(graph: FlatGraph, output: Variable, is_causal: bool, has_window: bool) -> _Match | None:
    """Return the arguments of the formula, if the instructions that compute `output` are those of it."""
    pattern, wildcards = _build_pattern(is_causal, has_window)
    bindings: dict[Variable, Variable] = {}
    pending, window = [(pattern.outputs[0], output)], None
    while pending:
        expected, actual = pending.pop()
        if expected in bindings:
            if bindings[expected] is not actual:
                return None
            continue
        bindings[expected] = actual
        if pattern_node := pattern.producer.get(expected):
            producer = graph.producer.get(actual)
            if not producer or (producer.op, producer.attributes) != (pattern_node.op, pattern_node.attributes):
                return None
            pending += zip(pattern_node.inputs, producer.inputs, strict=True)
        elif _read_window(expected) == _WINDOW_WILDCARD:
            if not (window := _read_window(actual)):
                return None
        elif isinstance(expected, Constant) and not _is_equal_constant(expected, actual):
            return None
    return _Match([bindings[wildcard] for wildcard in wildcards], window)


def _read_window(variable: Variable) -> int | None:
    """Return the value of a scalar constant, if it is a positive integer."""
    if not isinstance(variable, Constant) or variable.shape:
        return None
    value = float(variable._literal or variable.value)
    return int(min(value, _MAX_WINDOW)) if value >= 1 and value.is_integer() else None


def _find_grouped_heads(graph: FlatGraph, variable: Variable) -> Variable:
    """Return the operand of the `repeat_heads` that computes `variable`, or else `variable` itself."""
    reshape = graph.producer.get(variable)
    splice = graph.producer.get(reshape.inputs[0]) if reshape and reshape.op is RESHAPE else None
    if not splice or splice.op is not SPLICE or splice.attributes["axis"] not in (-1, 1) or len(set(splice.inputs)) > 1:
        return variable
    return splice.inputs[0] if splice.inputs[0].shape[1:] == variable.shape[1:] else variable


def _is_equal_constant(expected: Constant, actual: Variable) -> bool:
    """Compare after rounding both to the dtype of `actual`, and then to float32."""
    if not isinstance(actual, Constant) or actual.shape != expected.shape:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(actual.value.astype(np.float32), expected.value.astype(actual.dtype).astype(np.float32))


def _can_fuse(*operands: Variable, is_self_attention: bool) -> bool:
    query, key, value = operands
    shapes_fit = len(value.shape) == 2 and query.shape == key.shape and key.shape[:-1] == value.shape[:-1]
    share_axes = all(x.dynamic_axes == key.dynamic_axes for x in ((query, value) if is_self_attention else (value,)))
    share_sequences = key.dynamic_axes[:-1] in (query.dynamic_axes, query.dynamic_axes[:-1])
    return shapes_fit and share_axes and share_sequences and min(*key.shape, *value.shape) > 0
