"""Evaluates the text of a symbolic size, such as `2*floordiv(steps, 2) + 1`."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Mapping

MAX_EXPRESSION_LENGTH = 10000
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


@functools.lru_cache(maxsize=1024)
def _parse_expression(expression: str) -> ast.expr:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"a size expression is longer than {MAX_EXPRESSION_LENGTH} characters")
    try:
        return ast.parse(expression, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"the size expression {expression!r:.60} is malformed") from None


def evaluate_expression[T](
    expression: str, values: Mapping[str, T], minimum: Callable[..., T] = min, maximum: Callable[..., T] = max
) -> T | int:
    """The value of `expression`, given `values` for its symbols. Nothing but integer arithmetic is evaluated."""
    functions: dict[str, Callable[..., T]] = {"floordiv": operator.floordiv, "min": minimum, "max": maximum}

    def evaluate_node(node: ast.expr) -> T | int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(symbol) if symbol in values:
                return values[symbol]
            case ast.UnaryOp(ast.USub(), operand):
                return operator.sub(0, evaluate_node(operand))
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](evaluate_node(left), evaluate_node(right))
            case ast.Call(ast.Name(name), [left, right]) if name in functions:
                return functions[name](evaluate_node(left), evaluate_node(right))
        raise ValueError(f"the size expression {expression!r:.60} is not supported")

    return evaluate_node(_parse_expression(expression))
