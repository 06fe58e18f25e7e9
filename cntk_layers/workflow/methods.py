"""Attaches methods that CNTK's `Function` does not have."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from cntk_layers.graph.function import Function


class _FallbackMethod:
    """Programs read a layer as `model.<its name>`, so a layer that has the method's name takes precedence."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, function: Function | None, owner: type | None = None) -> Any:
        if function is None:
            return self._method
        try:
            return function.__getattr__(self._method.__name__)
        except AttributeError as error:
            if isinstance(error, ValueError):  # Several layers have that name.
                raise
        return types.MethodType(self._method, function)


def fallback_method[Method: Callable[..., Any]](method: Method) -> Method:
    """Attach `method` to `Function`. `Function.<name>(model, ...)` reaches it even if a layer has its name."""
    setattr(Function, method.__name__, _FallbackMethod(method))
    return method
