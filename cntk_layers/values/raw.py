"""The interface of CNTK's C++ layer, where members such as `shape` and `device` are methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

from cntk_layers.graph.device import DeviceDescriptor


class _ReturnsItself:
    """A property's value that may also be called, as if the property were a method."""

    def __call__(self) -> Self:
        return self


class NDShape(_ReturnsItself, tuple[int, ...]):
    """A shape, for which `value.shape` and `value.shape()` both work."""

    def dimensions(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self)

    def rank(self) -> int:
        """The number of axes."""
        return len(self)

    def total_size(self) -> int:
        """The number of elements."""
        return math.prod(self)


class _CallableDevice(_ReturnsItself, DeviceDescriptor):
    pass


class _CallableBool(int):
    def __call__(self) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))


_WRAPPERS: dict[str, Callable[[Any], object]] = {
    "shape": NDShape,
    "device": lambda device: _CallableDevice(device.type(), device.id()),
    **dict.fromkeys(("is_sparse", "is_read_only", "is_valid"), _CallableBool),
}


class RawInterface(_ReturnsItself):
    """A mixin that makes a tensor's properties work as methods too."""

    def __getattribute__(self, name: str) -> Any:
        member = super().__getattribute__(name)
        return _WRAPPERS[name](member) if name in _WRAPPERS else member
