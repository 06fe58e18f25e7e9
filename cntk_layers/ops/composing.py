"""Ways to make ops out of other ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cntk_layers.graph.blocks import as_block
from cntk_layers.graph.function import Function, as_variables
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Variable, as_variable, placeholder


def block(op_name: str, formula: Callable[..., Function], /, *operands: Any, name: str, **attributes: Any) -> Function:
    """One node that computes `formula` of the operands. The attributes only describe it."""
    actuals = as_variables(operands)
    formals = [placeholder() for _ in actuals]
    result = as_block(formula(*formals), zip(formals, actuals, strict=True), op_name, name)
    result._root.attributes.update(attributes)
    return result


def as_variables_defaulting_to_float32(*operands: Any) -> list[Variable]:
    """Operands for the ops whose result CNTK makes float32 when no variable decides, even from float64 arrays."""
    if any(isinstance(operand, Operand) for operand in operands):
        return as_variables(operands)
    return [as_variable(operand, np.float32) for operand in operands]


def associative_multi_arg(f: Callable[..., Function]) -> Callable[..., Function]:
    """Let a binary op take any number of operands, which it combines as a balanced tree.

    Args:
        f: An associative op of two operands.

    Returns:
        An op of two or more operands. Its keyword arguments, such as `name`, go only to the root of the tree.

    Example:
        >>> hypotenuse = C.associative_multi_arg(lambda a, b: C.sqrt(C.square(a) + C.square(b)))
        >>> hypotenuse(12, 3, 4).eval()
        array(13., dtype=float32)
    """

    @functools.wraps(f)
    def apply_as_tree(*operands: Any, **options: Any) -> Function:
        if len(operands) > 2 and isinstance(operands[-1], str):
            return apply_as_tree(*operands[:-1], name=operands[-1], **options)
        if len(operands) > 2:
            halves = operands[: len(operands) // 2], operands[len(operands) // 2 :]
            operands = tuple(apply_as_tree(*half) if len(half) > 1 else half[0] for half in halves)
        return f(*operands, **options)

    return apply_as_tree
