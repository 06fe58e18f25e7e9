"""Freezes parameters and scales their learning rates, by layer or by path."""

from __future__ import annotations

import fnmatch
import math

from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import Parameter
from cntk_layers.workflow.methods import fallback_method


def _select_parameters(model: Function, patterns: tuple[str, ...]) -> dict[str, Parameter]:
    """Return the parameters that match any pattern, or all if there is none. Every pattern must match."""
    parameters, selected = model.named_parameters(), set()
    for pattern in patterns or ("*",):
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern is a string such as 'encoder' or '*/b', got {pattern!r}")
        prefix = pattern.rstrip("/")
        matches = [
            p for p in parameters if f"{p}/".startswith(f"{prefix}/") or fnmatch.fnmatchcase(f"{p}/", f"{prefix}/*")
        ]
        if not matches:
            raise ValueError(f"no parameter path matches '{pattern}'; named_parameters() lists the paths")
        selected.update(matches)
    return {path: parameter for path, parameter in parameters.items() if path in selected}


def _set_attribute(model: Function, patterns: tuple[str, ...], name: str, value: float) -> list[str]:
    parameters = _select_parameters(model, patterns)
    for parameter in parameters.values():
        setattr(parameter, name, value)
    return list(parameters)


@fallback_method
def freeze(self: Function, *patterns: str) -> list[str]:
    """Exclude parameters from training, from the next step of any trainer on.

    Args:
        patterns: Paths of layers or parameters, as in `named_parameters`, which may have wildcards: "encoder", "*/b".
            The default is all parameters.

    Returns:
        The paths of the matching parameters.

    Example:
        >>> model = C.layers.Dense(3, name="hidden") >> C.layers.Dense(1)
        >>> model.freeze("hidden"), model.hidden.trainable
        (['hidden/W', 'hidden/b'], False)
    """
    return _set_attribute(self, patterns, "trainable", False)


@fallback_method
def unfreeze(self: Function, *patterns: str) -> list[str]:
    """Include parameters in training again.

    Args:
        patterns: As for `freeze`.

    Returns:
        The paths of the matching parameters.
    """
    return _set_attribute(self, patterns, "trainable", True)


@fallback_method
def set_learning_rate_scale(self: Function, scale: float, *patterns: str) -> list[str]:
    """Set a factor on the updates of some parameters, for any optimizer. A new factor compiles the step again.

    Args:
        scale: The factor. It replaces the previous one, which is initially 1.
        patterns: As for `freeze`.

    Returns:
        The paths of the matching parameters.
    """
    if isinstance(scale, str) or not 0 <= scale < math.inf:
        raise ValueError(f"scale is a finite number from 0 up, and precedes the patterns; got {scale!r}")
    return _set_attribute(self, patterns, "learning_rate_scale", float(scale))
