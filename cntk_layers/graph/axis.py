"""Static and dynamic axes."""

from __future__ import annotations

import itertools
import numbers
from typing import Any

_DYNAMIC, _ALL_STATIC, _UNKNOWN, _END_STATIC, _ALL = (2**31 - 1 - n for n in range(5))
_taken_names: set[str] = set()


class Axis:
    """A static axis or a dynamic axis.

    Args:
        *args: The index of a static axis; or the name of a dynamic axis, optionally followed by False if it is
            unordered, as the batch axis is.

    Example:
        >>> C.Axis(0).is_static_axis, C.Axis("words").is_sequence_axis
        (True, True)
    """

    __slots__ = ("index", "is_ordered", "name")

    def __init__(self, *args: int | str | bool) -> None:
        key = args[0]
        if isinstance(key, str):
            self.index, self.name = _DYNAMIC, key
            self.is_ordered = bool(args[1]) if len(args) > 1 else True
            _taken_names.add(key)
        elif isinstance(key, numbers.Integral):
            self.index, self.name, self.is_ordered = int(key), f"staticAxisIdx={key}", True
        else:
            raise TypeError(f"an Axis is an integer or a name, got {key!r}")

    @property
    def is_static_axis(self) -> bool:
        """Whether this is an axis of a sample's shape."""
        return self.index not in (_DYNAMIC, _ALL_STATIC, _UNKNOWN, _ALL)

    @property
    def is_dynamic_axis(self) -> bool:
        """Whether this is the batch axis or a sequence axis."""
        return self.index == _DYNAMIC

    @property
    def is_batch_axis(self) -> bool:
        """Whether this axis counts the items of a minibatch."""
        return self == BATCH_AXIS

    @property
    def is_sequence_axis(self) -> bool:
        """Whether this axis counts the steps of a sequence."""
        return self.index == _DYNAMIC and self.is_ordered

    def static_axis_index(self, checked: bool = True) -> int:
        """Return the index of a static axis.

        Args:
            checked: Whether a dynamic axis raises `ValueError`.

        Returns:
            The index into a sample's shape.
        """
        if checked and not self.is_static_axis:
            raise ValueError(f"{self} is not a static axis, so it has no index")
        return self.index

    @staticmethod
    def default_batch_axis() -> Axis:
        """The axis that counts the items of a minibatch."""
        return BATCH_AXIS

    @staticmethod
    def default_dynamic_axis() -> Axis:
        """The sequence axis that inputs share unless they name another."""
        return SEQUENCE_AXIS

    @staticmethod
    def default_input_variable_dynamic_axes() -> tuple[Axis, Axis]:
        """The batch axis and the default sequence axis."""
        return BATCH_AXIS, SEQUENCE_AXIS

    @staticmethod
    def all_static_axes() -> Axis:
        """Stands for every axis of a sample."""
        return ALL_STATIC_AXES

    @staticmethod
    def all_axes() -> Axis:
        """Stands for every static and dynamic axis."""
        return ALL_AXES

    @staticmethod
    def unknown_dynamic_axes() -> tuple[Axis]:
        """The dynamic axes of a placeholder that is not bound yet."""
        return (UNKNOWN_AXES,)

    @staticmethod
    def new_leading_axis() -> Axis:
        """Stands for a new first axis, as in `splice` and `reshape`."""
        return NEW_LEADING_AXIS

    @staticmethod
    def new_unique_dynamic_axis(name: str) -> Axis:
        """Create a sequence axis that differs from every existing one.

        Args:
            name: Its name, which gets a numeric suffix if it is taken.

        Returns:
            The new axis.
        """
        candidates = itertools.chain([name], (f"{name}{n}" for n in itertools.count(len(_taken_names))))
        return Axis(next(candidate for candidate in candidates if candidate not in _taken_names))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and (self.index, self.name) == (other.index, other.name)

    def __hash__(self) -> int:
        return hash((self.index, self.name))

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for field, value in state[1].items():
            setattr(self, field, value)
        _taken_names.add(self.name)

    def __repr__(self) -> str:
        return f"Axis('{self.name}')"


def _special(index: int, name: str) -> Axis:
    axis = Axis(index)
    axis.name = name
    return axis


BATCH_AXIS = Axis("defaultBatchAxis", False)
SEQUENCE_AXIS = Axis("defaultDynamicAxis")
ALL_STATIC_AXES = _special(_ALL_STATIC, "AllStaticAxes")
ALL_AXES = _special(_ALL, "AllAxes")
UNKNOWN_AXES = _special(_UNKNOWN, "UnknownAxes")
NEW_LEADING_AXIS = Axis(_END_STATIC)
