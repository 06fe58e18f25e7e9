"""Scoped defaults for the options of layers."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_Scope = tuple[tuple[Any, ...] | None, dict[str, Any]]
_scopes: contextvars.ContextVar[tuple[_Scope, ...]] = contextvars.ContextVar("default_options", default=())
_global_options: dict[str, Any] = {}


class default_override_or:
    """A default argument that an enclosing `default_options` may replace."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        """The default as a program would write it, since `help` shows this in signatures."""
        return getattr(self.value, "__name__", None) or repr(self.value)


@contextlib.contextmanager
def _scope(functions: tuple[Any, ...] | None, options: dict[str, Any]) -> Iterator[None]:
    token = _scopes.set(((functions, options), *_scopes.get()))
    try:
        yield
    finally:
        _scopes.reset(token)


def default_options(**kwargs: object) -> contextlib.AbstractContextManager[None]:
    """Within this `with` block, layers take these values for the options that they are not given.

    Args:
        **kwargs: Values by option name, such as `activation=C.relu`.

    Returns:
        A context manager.
    """
    return _scope(None, kwargs)


def default_options_for(
    functions: Callable[..., object] | Sequence[Callable[..., object]], **kwargs: object
) -> contextlib.AbstractContextManager[None]:
    """Like `default_options`, for one layer factory or a list of them.

    Args:
        functions: The layer factories, such as `Dense`.
        **kwargs: Values by option name, such as `activation=C.relu`.

    Returns:
        A context manager.
    """
    return _scope(tuple(functions) if isinstance(functions, (list, tuple)) else (functions,), kwargs)


def set_global_option(key: str, value: Any) -> None:
    """Set an option for the whole process, such as `align_axis`."""
    _global_options[key] = value


def get_global_option(key: str, default_value: Any) -> Any:
    """The value that `set_global_option` gave, else `default_value`."""
    return _global_options.get(key, default_value)


def is_default_override(value: Any) -> bool:
    """Whether an argument was left to `default_options`."""
    return isinstance(value, default_override_or)


def get_default_override(function_or_class: Any, **kwargs: Any) -> Any:
    """The value of one option: as given, else from the innermost scope that sets it, else its default."""
    if len(kwargs) != 1:
        raise TypeError("get_default_override takes exactly one keyword argument")
    ((key, value),) = kwargs.items()
    if not is_default_override(value):
        return value
    for functions, options in _scopes.get():
        if key in options and (functions is None or function_or_class in functions):
            return options[key]
    return value.value
