"""Crosstalk for our own models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cntk_layers.contrib.crosstalk import layouts
from cntk_layers.contrib.crosstalk.base import Crosstalk
from cntk_layers.contrib.crosstalk.layouts import Conv2DArgs, Conv2DAttr, DictParameterType, EmbedAttr, RnnArgs, RnnAttr
from cntk_layers.graph import Constant, Function, Parameter, Variable, combine
from cntk_layers.graph.node import nodes


def find_func_param(func: Function, name: str | None = None, shape: Any = None, allow_not_found: bool = False) -> Any:
    """The function's parameter of that name or shape; if it has only one, that one."""
    parameters = list(func.parameters)
    if len(parameters) > 1:
        parameters = [p for p in parameters if name in (None, p.name) and (shape is None or tuple(shape) == p.shape)]
    if len(parameters) > 1 or not (parameters or allow_not_found):
        raise ValueError(f"{len(parameters)} of the parameters {func.parameters} have name={name!r} and shape={shape}")
    return parameters[0] if parameters else None


def _assign(pairs: Iterable[tuple[Any, Any]]) -> None:
    for parameter, value in layouts.reshape_to_targets(pairs):
        parameter.value = value


def _set_dict(parameters: Mapping[str, Any], values: Mapping[str, Any], attr: Any) -> None:
    _assign(layouts.match_by_key(parameters, values))


def _get_layer_parameters(layer: Function) -> dict[str, Any]:
    """The parameters of the last layer that has any, by name."""
    for node in reversed(nodes(layer._root)):
        if parameters := {variable.name: variable for variable in node.inputs if variable.is_parameter}:
            return parameters
    raise ValueError(f"{layer} has no parameters")


def _get_convolution(layer: Function, attr: Conv2DAttr) -> Conv2DArgs:
    parameters = _get_layer_parameters(layer)
    return layouts.to_convolution_args(
        parameters["W"].value, parameters["b"].value if "b" in parameters else None, attr
    )


def _set_convolution(layer: Function, args: Conv2DArgs, attr: Conv2DAttr) -> None:
    _set_dict(_get_layer_parameters(layer), args._asdict(), attr)


def _get_stacked_weights(layer: Function) -> Any:
    """The one parameter of an `optimized_rnnstack`, or None for other layers."""
    return (
        next(iter(_get_layer_parameters(layer).values()))
        if layer.root_function.op_name == "OptimizedRNNStack"
        else None
    )


def _get_cell_weights(layer: Function, attr: RnnAttr) -> list[Any]:
    """W, H and b of a recurrence, or of each of two that are spliced, the forward one first."""
    root = layer.root_function
    directions = [combine(operand) for operand in root.inputs] if attr.bidirectional else [layer]
    weights = [_get_layer_parameters(direction).get(name) for direction in directions for name in ("W", "H", "b")]
    if len(directions) != layouts.count_lstm_directions(attr) or None in weights:
        raise ValueError(f"{layer} is no optimized_rnnstack, Recurrence(LSTM) or splice of two such recurrences")
    return weights


def _get_rnn(layer: Function, attr: RnnAttr) -> RnnArgs:
    stacked = _get_stacked_weights(layer)
    if stacked is None:
        return RnnArgs(*(parameter.value for parameter in _get_cell_weights(layer, attr)))
    count, gates = layouts.count_lstm_directions(attr), 4 * attr.hidden_dim
    matrices, biases = np.split(stacked.value.ravel(), [count * gates * (attr.input_dim + attr.hidden_dim)])
    if biases.size != count * 2 * gates:
        raise ValueError(f"{stacked} does not hold one layer of {attr}")
    weights = []
    for direction_weights, bias in zip(matrices.reshape(count, -1), biases.reshape(count, 2, gates), strict=True):
        weights += [matrix.reshape(gates, -1) for matrix in np.split(direction_weights, [gates * attr.input_dim])] + [
            bias.sum(0)
        ]
    return RnnArgs(*(layouts.swap_gates(array).T for array in weights))


def _set_rnn(layer: Function, args: Sequence[Any], attr: RnnAttr) -> None:
    stacked, values = _get_stacked_weights(layer), args[: 3 * layouts.count_lstm_directions(attr)]
    if stacked is None:
        _assign(zip(_get_cell_weights(layer, attr), values, strict=True))
        return
    arrays = [layouts.swap_gates(np.transpose(array)).ravel() for array in values]
    matrices = [array for index, array in enumerate(arrays) if index % 3 < 2]
    biases = [part for bias in arrays[2::3] for part in (bias, np.zeros_like(bias))]
    stacked.value = np.concatenate(matrices + biases).reshape(stacked.shape)


def _get_table(embedding: Any) -> Any:
    return embedding if isinstance(embedding, Variable) else next(iter(_get_layer_parameters(embedding).values()))


class CNTKCrosstalk(Crosstalk):
    """Watches parameters, dicts of them, layers' weights, and functions, which it evaluates on `set_data`'s data."""

    def __init__(self) -> None:
        super().__init__()
        self.data: Any = None
        for kind in (Parameter, Constant):
            self.register_funcs(kind, lambda p, value, attr: _assign([(p, value)]), lambda p, attr: p.value)
        for computed in (Function, Variable):
            self.register_funcs(computed, getter=lambda f, attr: combine(f).eval(self.data))
        self.register_funcs(DictParameterType, _set_dict, lambda ps, attr: {key: p.value for key, p in ps.items()})
        self.register_funcs(Conv2DAttr, _set_convolution, _get_convolution)
        self.register_funcs(RnnAttr, _set_rnn, _get_rnn)
        self.register_funcs(
            EmbedAttr,
            lambda embedding, vectors, attr: _assign([(_get_table(embedding), layouts.stack_table(vectors, attr))]),
            lambda embedding, attr: layouts.split_table(_get_table(embedding).value, attr),
        )

    def set_data(self, data: Any) -> None:
        """The data, as `eval` takes it, on which watched functions are evaluated."""
        self.data = data


instance = CNTKCrosstalk()
