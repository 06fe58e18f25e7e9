"""What variables and functions share, and how upper layers give them methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cntk_layers.graph.function import Function


class Operand:
    """Anything that can stand in a formula. `ops.operators` supplies the arithmetic."""

    # Makes `ndarray * operand` call our `__rmul__` instead of looping over the array.
    __array_ufunc__ = None

    __add__: Callable[..., Function]
    __radd__: Callable[..., Function]
    __sub__: Callable[..., Function]
    __rsub__: Callable[..., Function]
    __mul__: Callable[..., Function]
    __rmul__: Callable[..., Function]
    __truediv__: Callable[..., Function]
    __rtruediv__: Callable[..., Function]
    __matmul__: Callable[..., Function]
    __rmatmul__: Callable[..., Function]
    __pow__: Callable[..., Function]
    __rpow__: Callable[..., Function]
    __lt__: Callable[..., Function]
    __le__: Callable[..., Function]
    __gt__: Callable[..., Function]
    __ge__: Callable[..., Function]
    __neg__: Callable[..., Function]
    __abs__: Callable[..., Function]
    __getitem__: Callable[..., Any]


#: CNTK's name for it.
TensorOpsMixin = Operand


def method_of[Method: Callable[..., Any]](*classes: type) -> Callable[[Method], Method]:
    """Attach a function to graph classes as a method.

    CNTK's `Function` can evaluate, train and save itself. The layers that know how attach those
    methods, so that the graph imports none of them.
    """

    def attach(method: Method) -> Method:
        for owner in classes:
            setattr(owner, method.__name__, method)
        return method

    return attach
