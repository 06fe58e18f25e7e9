"""Layers that are made of other layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from cntk_layers.graph import Function, combine
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import LayerLike
from cntk_layers.layers.blocks import _inject_name, identity
from cntk_layers.layers.factory import trace_variadic

#: A layer, a list of layers in series, or a tuple of parallel layers.
type LayerTree = LayerLike | Sequence[LayerTree]


def _apply_layers(layer: Any, inputs: list[Any]) -> list[Any]:
    """The outputs of a layer, of a list of layers in series, or of a tuple of layers side by side."""
    if isinstance(layer, list):
        for item in layer:
            inputs = _apply_layers(item, inputs)
        return inputs
    if isinstance(layer, tuple):
        if len(inputs) not in (1, len(layer)):
            raise TypeError(f"a tuple of {len(layer)} layers takes one input or {len(layer)}, got {len(inputs)}")
        branch_inputs = inputs * len(layer) if len(inputs) == 1 else inputs
        return [output for item, x in zip(layer, branch_inputs, strict=True) for output in _apply_layers(item, [x])]
    if not callable(layer):
        raise TypeError(f"Sequential takes layers and functions, got {layer!r}; use identity for a step that is off")
    function_name = getattr(layer, "__name__", "")
    if function_name[:1].isupper() and layer.__module__.startswith(__package__):
        raise TypeError(
            f"{function_name} makes a layer, and must be called first: write {function_name}(...) in Sequential"
        )
    result = layer(*inputs)
    if not isinstance(result, (Operand, tuple, list)):
        raise TypeError(
            f"{function_name or layer} in Sequential gave {result!r}, which is not a variable or a function"
        )
    return [result] if isinstance(result, Function) and len(result.outputs) == 1 else list(combine(result).outputs)


def Sequential(layers: LayerTree | Iterable[LayerTree], name: str = "") -> Function:
    """Applies a list of layers one after another.

    Args:
        layers: Layers and functions of variables. A tuple among them stands for parallel layers, which share one input
            or take one each.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function with the arguments of the first layer, and the shapes and dynamic axes of the last layer's outputs.

    Example:
        >>> from cntk.layers import Dense, Sequential
        >>> Sequential([Dense(8), C.relu, (Dense(2), Dense(3)), C.splice])(C.input_variable(4)).shape
        (5,)
    """
    if callable(layers):
        return Sequential([Function(layers)], name) if name else cast(Function, layers)
    steps = [layers] if isinstance(layers, tuple) else list(layers)
    if not steps:
        return _inject_name(identity, name)
    signature = steps[0].signature if isinstance(steps[0], Function) else ()
    arguments = [argument.name for argument in signature] if len(signature) > 1 else ["keep"]

    def chain(*inputs: Any) -> Any:
        outputs = _apply_layers(steps, list(inputs))
        return outputs[0] if len(outputs) == 1 else combine(outputs)

    return _inject_name(trace_variadic(arguments, chain), name)


def For(what_range: Iterable[object], constructor: Callable[..., LayerTree], name: str = "") -> Function:
    """A `Sequential` of the layers that `constructor` creates, one for each item of a range.

    Args:
        what_range: The items, such as `range(3)` or a list of sizes.
        constructor: A Python function that takes an item, or nothing, and returns a layer.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function with the arguments of the first layer, and the shapes and dynamic axes of the last layer's outputs.

    Example:
        >>> model = C.layers.For([8, 4], lambda size: C.layers.Dense(size))(C.input_variable(3))
        >>> [p.shape for p in model.parameters]
        [(8, 4), (4,), (3, 8), (8,)]
    """
    if isinstance(constructor, Function) or not callable(constructor):
        raise ValueError("For needs a Python function that makes a layer, such as lambda: Dense(10)")
    parameters = inspect.signature(constructor).parameters.values()
    takes_item = any(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    return Sequential([constructor(item) if takes_item else constructor() for item in what_range], name)


def SequentialClique(functions: Iterable[LayerLike], name: str = "") -> Function:
    """Layers in series, each of which takes the sum of the input and of all outputs before it.

    Args:
        functions: The layers. Each must keep the shape of its input.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function whose output has the shape and dynamic axes of its input.

    Example:
        >>> double = lambda x: 2 * x
        >>> C.layers.SequentialClique([double, double])(C.input_variable(1)).eval([[1]])
        array([[6.]], dtype=float32)
    """

    @Function
    def clique(x: Any) -> Any:
        output = x
        for function in functions:
            output = function(x)
            x = x + output
        return output

    return _inject_name(clique, name)


def ResNetBlock(f: LayerLike, name: str = "") -> Function:
    """A layer with a skip connection: `f(x) + x`.

    Args:
        f: A layer or a function of one variable that keeps its shape.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function whose output has the shape and dynamic axes of its input.

    Example:
        >>> C.layers.ResNetBlock(C.relu)(C.input_variable(2)).eval([[-1, 2]])
        array([[-1.,  4.]], dtype=float32)
    """

    @Function
    def skip(x: Any) -> Any:
        return f(x) + x

    return _inject_name(skip, name)
