"""Calls a `UserFunction`'s `forward` and `backward` on the host, in the forms that CNTK defines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cntk_layers.graph.device import cpu
from cntk_layers.graph.variable import Variable
from cntk_layers.values import Value
from cntk_layers.values.results import present
from cntk_layers.values.value import RawValue, to_value


def run_forward(user: Any, operands: Sequence[Value], retain: bool) -> tuple[Any, list[Value]]:
    """The user's state, and the outputs."""
    arguments = [
        _convert_argument(user, value, variable) for value, variable in zip(operands, user.inputs, strict=True)
    ]
    argument = arguments[0] if len(arguments) == 1 else tuple(arguments)
    outputs = dict.fromkeys(user.outputs)
    retained = set(outputs) if retain else set()
    if len(outputs) > 1:
        state = user.forward(argument, outputs, cpu(), retained)
    else:
        result = user.forward(argument, cpu(), retained)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{describe_function(user)}: forward must return (state, output); the state may be None")
        state, outputs[user.output] = result
    for output in user.outputs:
        if outputs[output] is None:
            raise ValueError(f"{describe_function(user)}: forward gave no value for {output}")
    return state, [_parse_result(user, "forward", output, outputs[output]) for output in user.outputs]


def run_backward(user: Any, state: Any, gradients: Sequence[Value]) -> list[Value | None]:
    """The gradient of each input, or None where the user gives none."""
    output_gradients = {v: _convert_argument(user, value, v) for v, value in zip(user.outputs, gradients, strict=True)}
    root_gradients = output_gradients if len(output_gradients) > 1 else output_gradients[user.output]
    if len(user.inputs) > 1:
        input_gradients = dict.fromkeys(variable for variable in user.inputs if variable.needs_gradient)
        user.backward(state, root_gradients, input_gradients)
    else:
        input_gradients = {user.inputs[0]: user.backward(state, root_gradients)}
    # Popping gives an input that is listed twice its gradient once.
    pairs = [(variable, input_gradients.pop(variable, None)) for variable in user.inputs]
    return [None if data is None else _parse_result(user, "backward", variable, data) for variable, data in pairs]


def describe_function(user: Any) -> str:
    return f"{type(user).__name__} '{user.name}'" if user.name else type(user).__name__


def _convert_argument(user: Any, value: Value, variable: Variable) -> Any:
    argument = present(value, variable, user.as_numpy)
    return argument if user.as_numpy else RawValue(argument)


def _parse_result(user: Any, method: str, variable: Variable, data: Any) -> Value:
    try:
        return to_value(variable, data)
    except ValueError as error:
        raise ValueError(f"{describe_function(user)}: the result of {method} does not fit: {error}") from None
