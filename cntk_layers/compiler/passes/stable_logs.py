"""Computes the logarithm of a sigmoid, a softmax or an exponential from its logits.

A probability that has rounded to 0 or 1 has lost its logarithm and its gradient, so a model that is confidently wrong
would stop learning. The logits still hold both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from cntk_layers import ops
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.activations import SIGMOID
from cntk_layers.ops.arithmetic import ELEMENT_TIMES, MINUS, PLUS
from cntk_layers.ops.elementary import EXP, LOG, LOG_OF_ZERO
from cntk_layers.ops.flow import NO_OP
from cntk_layers.ops.linear import TRANSPOSE_TIMES
from cntk_layers.ops.losses import BINARY_CROSS_ENTROPY, PROBABILITY_MARGIN
from cntk_layers.ops.reductions import REDUCE, Axes
from cntk_layers.ops.scores import SOFTMAX
from cntk_layers.ops.sequence.reductions import FIRST, LAST
from cntk_layers.ops.shaping import RESHAPE, SQUEEZE, TRANSPOSE
from cntk_layers.ops.slicing import SLICE

#: Ops that only select or move elements, and so commute with the logarithm.
_DATA_MOVEMENT_OPS = (NO_OP, RESHAPE, SQUEEZE, TRANSPOSE, SLICE, FIRST, LAST)
#: At most one class has a probability above this, and below it 1 - p is accurate.
_DOMINANT_PROBABILITY = 0.75
#: Binary cross entropy drops its margin below this. Above, it keeps CNTK's values, which are off by at most 0.0001.
_SATURATED_PROBABILITY = 0.01

#: `weight * exp(exponent)`, as (weight, exponent).
type _Term = tuple[Operand | float, Operand | float]


def stabilize_logs(graph: FlatGraph) -> None:
    """Replace log(p) and log(1 - p), and the logarithm of a weighted sum of such values, where p has known logits."""
    replacements: dict[Instruction, Function] = {}
    for instruction in graph.list_upstream(graph.outputs):
        if instruction.op is not LOG:
            continue
        (operand,), (output,) = instruction.inputs, instruction.outputs
        margin = 2 * PROBABILITY_MARGIN if BINARY_CROSS_ENTROPY in instruction.label else 0
        logarithm = _build_log(graph, operand, margin) or _build_log_of_sum(graph, operand)
        if logarithm is not None and logarithm.output._type == output._type:
            if margin:
                logarithm = _select_if_saturated(operand, logarithm)
            is_log_of_zero = ops.less_equal(logarithm, -_get_largest_value(output))
            replacements[instruction] = ops.element_select(is_log_of_zero, LOG_OF_ZERO, logarithm)
    graph.replace(replacements)


def _select_if_saturated(probability: Variable, logarithm: Function) -> Function:
    is_saturated = ops.less(probability, _SATURATED_PROBABILITY)
    # The slope of the unused branch would overflow in float16.
    return ops.element_select(is_saturated, logarithm, ops.log(ops.element_select(is_saturated, 1, probability)))


def _get_largest_value(variable: Variable) -> float:
    return float(np.finfo(variable.dtype).max)


def _is_literal_near(variable: Variable, expected: float, tolerance: float = 0) -> bool:
    literal = getattr(variable, "_literal", None)
    return literal is not None and abs(literal - expected) <= tolerance


def _build_log(graph: FlatGraph, variable: Variable, margin: float = 0) -> Function | None:
    """The logarithm of `variable` from its logits, or None if it has none. Addends up to `margin` are dropped."""
    movements, is_complement = [], False
    while source := graph.producer.get(variable):
        if source.op in _DATA_MOVEMENT_OPS:
            movements.append(source)
            variable = source.inputs[0]
        elif source.op is MINUS and _is_literal_near(source.inputs[0], 1, margin):
            variable, is_complement = source.inputs[1], not is_complement
        elif source.op is PLUS and any(_is_literal_near(addend, 0, margin) for addend in source.inputs):
            variable = source.inputs[_is_literal_near(source.inputs[0], 0, margin)]
        else:
            break
    if source is None:
        return None
    if source.op is SIGMOID:
        logarithm = -ops.softplus(source.inputs[0] if is_complement else -source.inputs[0])
    elif source.op is SOFTMAX:
        logarithm = _build_log_softmax(source, is_complement)
    elif source.op is EXP and not is_complement:
        logarithm = ops.alias(source.inputs[0])
    else:
        return None
    for movement in reversed(movements):
        logarithm = apply(movement.op, logarithm, **movement.attributes)
    return logarithm


def _build_log_softmax(softmax: Instruction, is_complement: bool) -> Function:
    (logits,), (probabilities,), axis = softmax.inputs, softmax.outputs, softmax.attributes["axis"]
    shifted = logits - ops.stop_gradient(ops.reduce_max(logits, axis))
    log_total = ops.reduce_log_sum_exp(shifted, axis)
    if not is_complement:
        return shifted - log_total
    is_dominant = ops.greater(probabilities, _DOMINANT_PROBABILITY)
    other_logits = ops.element_select(is_dominant, -_get_largest_value(logits), shifted)
    log_of_others = ops.reduce_log_sum_exp(other_logits, axis) - log_total
    return ops.element_select(is_dominant, log_of_others, ops.log(1 - probabilities))


def _match_term(graph: FlatGraph, variable: Variable) -> _Term | None:
    if logarithm := _build_log(graph, variable):
        return 1, logarithm
    source = graph.producer.get(variable)
    return _match_factors(graph, source.inputs) if source and source.op is ELEMENT_TIMES else None


def _match_factors(graph: FlatGraph, factors: Sequence[Variable]) -> _Term | None:
    for weight, factor in (factors, factors[::-1]):
        if logarithm := _build_log(graph, factor):
            return weight, logarithm
    return None


def _build_log_of_sum(graph: FlatGraph, variable: Variable) -> Function | None:
    """The logarithm of sums such as y * p, 1 + exp(z), y * p + (1 - y) * (1 - p) and reduce_sum(y * p)."""
    source = graph.producer.get(variable)
    if source is None:
        return None
    if source.op is PLUS:
        terms = [(1, 0) if _is_literal_near(addend, 1) else _match_term(graph, addend) for addend in source.inputs]
        if terms[0] and terms[1]:
            return _build_log_sum_exp([terms[0], terms[1]], ops.element_max, ops.plus, variable)
    elif source.op is REDUCE and source.attributes["reduction_op_name"] == "Sum":
        if term := _match_term(graph, source.inputs[0]):
            axes = source.attributes["axes"]
            # The reduced axes have size 1 by now, so the last sum only applies `keepdims`.
            return ops.reduce_sum(_build_reduced_log(term, axes, variable), axes, source.attributes["keepdims"])
    elif source.op is TRANSPOSE_TIMES and all(len(operand.shape) == 1 for operand in source.inputs):
        if term := _match_factors(graph, source.inputs):
            return _build_reduced_log(term, (0,), variable)
    elif term := _match_term(graph, variable):
        return _build_log_sum_exp([term], ops.alias, ops.alias, variable)
    return None


def _build_reduced_log(term: _Term, axes: Axes, total: Variable) -> Function:
    return _build_log_sum_exp([term], lambda x: ops.reduce_max(x, axes), lambda x: ops.reduce_sum(x, axes), total)


def _build_log_sum_exp(
    terms: Sequence[_Term], maximum: Callable[..., Function], add: Callable[..., Function], total: Variable
) -> Function:
    """log(add(weight * exp(exponent), ...)), with the exponents shifted by the largest one whose weight is not 0."""
    largest_value = _get_largest_value(total)
    shift = ops.stop_gradient(maximum(*(ops.element_select(*term, -math.inf) for term in terms)))
    shift = ops.element_select(ops.less(ops.abs(shift), largest_value), shift, 0)
    addends = []
    for weight, exponent in terms:
        shifted = exponent - shift
        # Under a weight of 0 the exponent may exceed the shift, and 0 times an overflow would be NaN.
        bounded = ops.element_select(weight, shifted, ops.element_min(shifted, math.log(largest_value) / 2))
        addends.append(weight * ops.exp(bounded))
    return shift + ops.log(add(*addends))
