"""How one attribute of a node is stored: its key, its type, and its axis order."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cntk_layers.formats.dictionary import DATA_TYPE_CODES, DATA_TYPES, MAX_RANK, NDShape
from cntk_layers.graph.axis import NEW_LEADING_AXIS, Axis
from cntk_layers.graph.types import as_dtype, as_dynamic_axes

#: Defaults of a field that a file must have, and of one that the node lacks if the file does.
REQUIRED, ABSENT = object(), object()
# Larger than any axis of an image.
_UNBOUNDED_STRIDE = 2**20


def check_type(value: Any, *kinds: type) -> Any:
    """A value from a file, once it is known to be of one of these types."""
    if not isinstance(value, kinds):
        raise ValueError(f"it is corrupt: expected {kinds[0].__name__}, found {type(value).__name__}")
    return value


def get_entry(stored: Mapping[str, Any], key: str, *kinds: type) -> Any:
    """A value that a dictionary from a file must have."""
    if key not in stored:
        raise ValueError(f"it is corrupt: '{key}' is missing")
    return check_type(stored[key], *kinds)


class Codec(NamedTuple):
    """Converts a value to and from its stored representation. `encode` also takes the operand's rank, or None."""

    encode: Callable[[Any, int | None], Any]
    decode: Callable[[Any], Any]


def _make_scalar_codec(stored_as: Callable[[Any], Any], kind: type, *other_kinds: type) -> Codec:
    return Codec(
        lambda value, _: stored_as(value), lambda stored: kind(check_type(stored, kind, *other_kinds, np.number))
    )


def _make_count_codec(minimum: int) -> Codec:
    def decode(stored: Any) -> int:
        if check_type(stored, int) < minimum:
            raise ValueError(f"it is corrupt: expected a number of at least {minimum}, found {stored}")
        return stored

    return Codec(lambda value, _: int(value), decode)


def make_choice_codec(*choices: Any) -> Codec:
    def decode(stored: Any) -> Any:
        if check_type(stored, int, str) not in choices:
            raise ValueError(f"it is corrupt: expected one of {choices}, found {stored!r:.40}")
        return stored

    return Codec(lambda value, _: value, decode)


def make_list_codec(item: Codec, step: int = 1) -> Codec:
    """A tuple; with a `step` of -1, one that has an item for each axis."""
    return Codec(
        lambda values, rank: [item.encode(value, rank) for value in values[::step]],
        lambda stored: tuple(map(item.decode, check_type(stored, list)[::step])),
    )


def _make_shape_codec(minimum: int) -> Codec:
    def decode(stored: Any) -> tuple[int, ...]:
        if len(check_type(stored, NDShape)) > MAX_RANK or min(stored, default=minimum) < minimum:
            raise ValueError(f"it is corrupt: a shape has a size below {minimum} or more than {MAX_RANK} axes")
        return tuple(stored[::-1])

    return Codec(lambda shape, _: NDShape(shape[::-1]), decode)


def _decode_strides(stored: Any) -> tuple[int, ...]:
    """CNTK reads a stride of -1, as for an inferred channel count, as the largest number: the axis has one window."""
    return STEPS.decode(NDShape(_UNBOUNDED_STRIDE if size == -1 else size for size in check_type(stored, NDShape)))


def _encode_axis(axis: int | Axis, rank: int | None) -> Axis:
    """Files count axes from the other end."""
    if isinstance(axis, Axis):
        return axis
    return Axis(-axis - 1 + (rank if axis >= 0 and rank is not None else 0))


def _decode_axis(stored: Any) -> int | Axis:
    if not check_type(stored, Axis).is_static_axis or stored == NEW_LEADING_AXIS:
        return stored
    if abs(stored.index) > MAX_RANK:
        raise ValueError(f"it is corrupt: no shape has an axis {stored.index}")
    return -stored.index - 1


def _decode_static_axis(stored: Any) -> int:
    return check_type(_decode_axis(stored), int)


def _encode_boundary(index: int | None, rank: int | None) -> Axis:
    """An index between axes, as a bound of a Python slice."""
    if index is None or index < 0:
        return Axis(-(index or 0))
    return Axis(rank - index) if rank is not None else Axis(-index) if index else NEW_LEADING_AXIS


def _decode_boundary(stored: Any) -> int | None:
    return 0 if check_type(stored, Axis) == NEW_LEADING_AXIS else _decode_static_axis(stored) + 1 or None


def _decode_permutation(stored: Any) -> tuple[int, ...]:
    order = tuple(_decode_static_axis(axis) % len(stored) for axis in check_type(stored, list)[::-1])
    if len(set(order)) != len(order):
        raise ValueError("it is corrupt: a permutation names an axis twice")
    return order


def _decode_dtype(stored: Any) -> Any:
    return as_dtype(DATA_TYPES[make_choice_codec(*DATA_TYPES).decode(INT.decode(stored))])


BOOL = Codec(lambda value, _: bool(value), lambda stored: check_type(stored, bool))
TEXT = Codec(lambda value, _: value, lambda stored: check_type(stored, str))
INT = _make_scalar_codec(np.int32, int)
COUNT, POSITIVE = _make_count_codec(0), _make_count_codec(1)
#: CNTK's type is unsigned, but our ops also take negative values.
INTEGER = _make_scalar_codec(int, int)
FLOAT, DOUBLE = _make_scalar_codec(np.float32, float, int), _make_scalar_codec(float, float, int)
SHAPE, SIZES, STEPS = _make_shape_codec(-3), _make_shape_codec(0), _make_shape_codec(1)
STRIDES = Codec(STEPS.encode, _decode_strides)
FLAGS = make_list_codec(BOOL, -1)
DTYPE = Codec(lambda dtype, _: np.int32(DATA_TYPE_CODES[dtype]), _decode_dtype)
AXIS = Codec(_encode_axis, _decode_static_axis)
ANY_AXIS = Codec(_encode_axis, _decode_axis)
#: An axis that is stored as the user counted it, whatever the rank.
GIVEN_AXIS = Codec(lambda axis, _: _encode_axis(axis, None), _decode_static_axis)
#: An axis of a result that has one more than the operand.
ADDED_AXIS = Codec(lambda axis, rank: _encode_axis(axis, None if rank is None else rank + 1), _decode_static_axis)
BOUNDARY = Codec(_encode_boundary, _decode_boundary)
PERMUTATION = Codec(lambda order, _: [_encode_axis(axis, len(order)) for axis in order[::-1]], _decode_permutation)
DYNAMIC_AXES = Codec(lambda axes, _: list(axes[::-1]), lambda stored: as_dynamic_axes(check_type(stored, list)[::-1]))


class Field(NamedTuple):
    """One stored attribute."""

    key: str
    codec: Codec
    #: Our attribute, where it is not the key in snake case.
    name: str = ""
    default: Any = REQUIRED
    #: The key that holds the item of a list that has only one.
    single: str = ""

    @property
    def attribute(self) -> str:
        return self.name or to_snake_case(self.key)


def to_snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()


def encode_fields(fields: tuple[Field, ...], attributes: Mapping[str, Any], rank: int | None) -> dict[str, Any]:
    stored = {}
    for field in fields:
        value = attributes.get(field.attribute, field.default)
        if value is ABSENT or (value is None and field.codec is not BOUNDARY):
            continue
        encoded = field.codec.encode(value, rank)
        is_single = field.single and len(encoded) == 1
        stored[field.single if is_single else field.key] = encoded[0] if is_single else encoded
    return stored


def decode_fields(fields: tuple[Field, ...], stored: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for field in fields:
        if field.key in stored:
            attributes[field.attribute] = field.codec.decode(stored[field.key])
        elif field.single and field.single in stored:
            attributes[field.attribute] = field.codec.decode([stored[field.single]])
        elif field.default is REQUIRED:
            raise ValueError(f"it is corrupt: the attribute '{field.key}' is missing")
        elif field.default is not ABSENT:
            attributes[field.attribute] = field.default
    return attributes
