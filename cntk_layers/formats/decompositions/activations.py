"""erf and GELU, which CNTK lacks. Its files hold an approximation of erf that is accurate in float32."""

from __future__ import annotations

import functools
import math

import numpy as np

from cntk_layers import ops
from cntk_layers.approximations import ERF_COEFFICIENTS, ERF_SATURATION
from cntk_layers.formats.patterns import (
    Argument,
    Block,
    PatternNode,
    X,
    make_node,
    register_decomposition,
    register_fold,
)
from cntk_layers.ops.activations import GELU
from cntk_layers.ops.elementary import ERF

_TANH_GELU_COEFFICIENTS = (0.044715 * math.sqrt(2 / math.pi), math.sqrt(2 / math.pi))


def _apply_with_number(op: str, x: Argument | PatternNode, number: float) -> PatternNode:
    return make_node(op, x, float(np.float32(number)))


def _make_tanh_of_odd_polynomial(x: Argument | PatternNode, coefficients: tuple[float, ...]) -> PatternNode:
    """tanh(x * p(x * x)), where `coefficients` are those of p, highest power first."""
    square = make_node("ElementTimes", x, x)
    total = _apply_with_number("ElementTimes", square, coefficients[0])
    for coefficient in coefficients[1:-1]:
        total = make_node("ElementTimes", _apply_with_number("Plus", total, coefficient), square)
    return make_node("Tanh", make_node("ElementTimes", _apply_with_number("Plus", total, coefficients[-1]), x))


def _make_erf(x: Argument | PatternNode) -> PatternNode:
    return _make_tanh_of_odd_polynomial(make_node("Clip", x, -ERF_SATURATION, ERF_SATURATION), ERF_COEFFICIENTS)


@register_decomposition(ERF)
def _decompose_erf(x: Argument) -> Block:
    return Block("Erf", _make_erf(x))


@register_decomposition(GELU)
def _decompose_gelu(x: Argument, *, approximate: bool) -> Block:
    if approximate:
        erf = _make_tanh_of_odd_polynomial(x, _TANH_GELU_COEFFICIENTS)
    else:
        erf = _make_erf(_apply_with_number("ElementTimes", x, math.sqrt(0.5)))
    body = make_node("ElementTimes", make_node("ElementTimes", x, 0.5), make_node("Plus", erf, 1.0))
    return Block("Gelu", body, {"approximate": approximate})


register_fold(_decompose_erf(X))(ops.erf)
for _approximate in (False, True):
    register_fold(_decompose_gelu(X, approximate=_approximate))(functools.partial(ops.gelu, approximate=_approximate))
