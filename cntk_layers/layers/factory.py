"""What layer factories share."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, cast

from cntk_layers.graph import Function, default_override_or, get_default_override

#: The options whose position holds a size in PyTorch's layers.
_NON_SIZE_OPTIONS = ("activation", "epsilon", "init", "initial_scale", "map_rank")


def Default[Option](value: Option) -> Option:
    """Marks an option that `default_options` may set. `layer` replaces it with a value of the option's type."""
    return cast(Option, default_override_or(value))


def reject_input_size[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Make calls such as `Embedding(890, 16)` raise, in which a size would be taken for another option."""
    leading_options = list(inspect.signature(factory).parameters)[:2]

    @functools.wraps(factory)
    def check_and_build(*args: Any, **kwargs: Any) -> Any:
        for index, (option, value) in enumerate(zip(leading_options, args, strict=False)):
            if option in _NON_SIZE_OPTIONS and isinstance(value, numbers.Integral) and int(value) > 1:
                # In PyTorch, the first of two sizes is the input's, except in `GroupNorm(groups, channels)`.
                kept_argument = "" if index == 0 else args[0] if option == "epsilon" else value
                raise TypeError(
                    f"{factory.__name__} takes no input size: it is inferred from the first use. "
                    f"Write {factory.__name__}({kept_argument}); as given, {value} would be its {option}"
                )
        return factory(*args, **kwargs)

    return cast(Factory, check_and_build)


def layer[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Fill each `Default` option of a factory from the enclosing `default_options`."""
    signature = inspect.signature(factory)

    @reject_input_size
    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{factory.__name__}() {error}") from None
        bound.apply_defaults()
        return factory(**{key: get_default_override(build, **{key: value}) for key, value in bound.arguments.items()})

    # Without the cast, Jedi would show the signature of `build`.
    return cast(Factory, build)


def trace_variadic(arguments: Sequence[str], body: Callable[..., Any]) -> Function:
    """A `Function` with arguments of these names, from a Python function that takes any number."""
    usable = len(set(arguments)) == len(arguments) and all(name.isidentifier() for name in arguments)
    names = arguments if usable else [f"x{index}" for index in range(len(arguments))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Function(body)
