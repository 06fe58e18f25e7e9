"""Pairs the inputs of a graph with the data that a call was given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cntk_layers.graph.function import Function
from cntk_layers.graph.inference import infer
from cntk_layers.graph.node import leaves, nodes
from cntk_layers.graph.types import InferredDimension
from cntk_layers.graph.variable import Variable
from cntk_layers.values.value import Value, to_value


def bind_feeds(
    arguments: Any, required: Sequence[Variable], accepted: Sequence[Variable] = ()
) -> dict[Variable, Value]:
    """A checked `Value` for each required input, from a dict, bare data, or either with start flags.

    Bare data goes to the only input of `accepted`, if that is given, else to the only required one.
    """
    start_flags = None
    if _has_start_flags(arguments):
        arguments, start_flags = arguments
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, (dict, np.ndarray)) and isinstance(arguments, Mapping):
        arguments = dict(arguments)
    elif not isinstance(arguments, dict):
        candidates = required if len(required) == 1 else accepted or required
        if len(candidates) > 1:
            raise ValueError(f"there are {len(candidates)} inputs, {list(candidates)}; feed a dict with data for each")
        arguments = dict.fromkeys(candidates, arguments)
    feeds = {}
    for variable in required:
        data = arguments.get(variable)
        if data is None:
            data = _find_data_by_alias(variable, arguments, required)
        data, own_flags = data if _has_start_flags(data) else (data, start_flags)
        feeds[variable] = to_value(variable, data, own_flags)
    return feeds


def infer_input_shapes(function: Function, arguments: Any) -> None:
    """The first data for an input with inferred dimensions fixes them, and with them those of the parameters."""
    root = function._root
    inferred_inputs = [v for v in leaves(root) if v.is_input and InferredDimension in v.shape]
    for variable, value in bind_feeds(arguments, inferred_inputs).items() if inferred_inputs else ():
        sizes = zip(variable.shape, value.rows.shape[1:], strict=True)
        shape = tuple(fed if declared == InferredDimension else declared for declared, fed in sizes)
        variable._type = variable._type._replace(shape=shape)
    if inferred_inputs:
        infer(nodes(root))


def _has_start_flags(data: Any) -> bool:
    if not (isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], (list, tuple, np.ndarray))):
        return False
    batch, flags = data
    if isinstance(batch, Mapping) or all(isinstance(flag, (bool, np.bool_)) for flag in flags):
        return True
    # Zeros and ones are flags too, unless the pair could be two samples.
    is_flat = isinstance(batch, (list, tuple, np.ndarray)) and all(np.isscalar(item) for item in batch[:1])
    return not is_flat and all(isinstance(flag, (int, np.integer)) and flag in (0, 1) for flag in flags)


def _find_data_by_alias(variable: Variable, arguments: Mapping[Any, Any], required: Sequence[Variable]) -> Any:
    """The data that was given under the input's name or uid, or under a function that only wraps it."""
    for key, data in arguments.items():
        if isinstance(key, (str, Function)) and key in (variable, variable.uid, variable.name) and data is not None:
            if key == variable.name and sum(other.name == key for other in required) > 1:
                raise ValueError(f"several inputs are named '{key}'; use the variables as keys")
            return data
    hint = "add it to the dict that you feed"
    if any(hasattr(key, "m_name") for key in arguments):
        hint = "give next_minibatch an input_map from inputs to streams"
    for key in arguments:
        if (
            isinstance(key, Variable)
            and key not in required
            and (key.name, key._type) == (variable.name, variable._type)
        ):
            hint = "a clone or a loaded model has its own inputs, so use its .arguments"
    raise ValueError(f"no data was given for {variable}; {hint}")
