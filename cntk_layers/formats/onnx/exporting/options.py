"""Resolves the options of `save` that select inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import Variable

#: Inputs or their names. True selects every input that suits the option.
InputSelection = bool | Variable | str | Iterable[Variable | str]


def select_token_inputs(function: Function, selection: InputSelection) -> list[Variable]:
    if selection is True and not any(argument.is_sparse for argument in function.arguments):
        raise ValueError("token_ids=True selects the sparse inputs, and this model has none; name the one-hot inputs")
    inputs = _select_inputs(function, "token_ids", selection, lambda argument: argument.is_sparse)
    for variable in inputs:
        if not variable.shape or variable.shape[-1] < 0:
            raise ValueError(f"token_ids names {variable}, whose last axis does not give a vocabulary size")
    return inputs


def select_streamed_inputs(function: Function, selection: InputSelection) -> list[Variable]:
    inputs = _select_inputs(function, "streaming", selection, Variable.has_sequence_axis)
    if selection is True and not inputs:
        raise ValueError("streaming=True selects the sequence inputs, and this model has none")
    for variable in inputs:
        if not variable.has_sequence_axis():
            raise ValueError(f"streaming names {variable}, which has no sequence axis")
    return inputs


def _select_inputs(
    function: Function, option: str, selection: InputSelection, is_default: Callable[[Variable], bool]
) -> list[Variable]:
    """The selected arguments, in the function's order."""
    arguments = function.arguments
    if isinstance(selection, bool):
        return list(filter(is_default, arguments)) if selection else []
    if isinstance(selection, (str, Variable)):
        selection = [selection]
    if isinstance(selection, Function) or not isinstance(selection, Iterable):
        raise TypeError(f"{option} takes True, False, or inputs or their names; got {selection!r}")
    selected: set[Variable] = set()
    for key in selection:
        matches = [x for x in arguments if x is key or (isinstance(key, str) and key == (x.name or x.uid))]
        if not matches:
            raise ValueError(f"{option} names {key!r}, but the model's inputs are {', '.join(map(str, arguments))}")
        selected.update(matches)
    return [argument for argument in arguments if argument in selected]
