"""The functions and variables of a model's dictionary, checked and linked by uid."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from cntk_layers.formats.fields import (
    DTYPE,
    DYNAMIC_AXES,
    SHAPE,
    TEXT,
    check_type,
    decode_fields,
    get_entry,
    make_list_codec,
)
from cntk_layers.formats.primitives import FIELDS, OWN_MODULE, OWN_OPS, PRIMITIVES, REVERSED_OPERANDS
from cntk_layers.graph.types import UNKNOWN_SHAPE, Type, shapes_match

MODEL_VERSION, FUNCTION_VERSION, VARIABLE_VERSION = 3, 24, 1
MAX_BLOCK_DEPTH = 100
KINDS = ("Input", "Output", "Parameter", "Constant", "Placeholder")
USER_FUNCTION = "UserDefinedFunction"
CUSTOM_ATTRIBUTES = "customAttributes"
#: Our own key of a function, which CNTK ignores: a list of "number:name", outermost first.
NAME_SCOPES = "name_scopes"
#: Our own key of a parameter or constant, which CNTK ignores.
CHECKSUM = "value_crc32"

_UIDS = make_list_codec(TEXT)


@dataclasses.dataclass(eq=False)
class Leaf:
    """A stored variable."""

    uid: str
    name: str
    kind: str
    type: Type
    needs_gradient: bool
    value: np.ndarray | None

    @property
    def scalar(self) -> float | None:
        """The value of a constant that has one element."""
        return (
            self.value.item() if self.kind == "Constant" and self.value is not None and self.value.size == 1 else None
        )

    @property
    def number(self) -> float | None:
        """The value of a constant that could have been a Python number."""
        return None if self.name or self.type.shape else self.scalar


@dataclasses.dataclass(eq=False)
class Record:
    """A stored function. Its operands and attributes are in our order and under our names."""

    uid: str
    name: str
    op: str
    operands: tuple[str, ...]
    attributes: dict[str, Any]
    custom_attributes: dict[str, Any]
    #: For a block: its op name, its body's root, and the outer uid of each formal argument.
    op_name: str = ""
    root: str = ""
    bindings: dict[str, str] = dataclasses.field(default_factory=dict)
    name_scopes: tuple[str, ...] = ()


class StoredModel:
    """Raises `ValueError`, with a cause that follows the file's name, if the dictionary is not a sound model."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        if "Learners" in stored:
            raise ValueError("it is the learners' part of a checkpoint; the model is the file without '.ckp'")
        if not isinstance(stored.get("type"), str) or stored["type"] != "CompositeFunction":
            raise ValueError("it holds no model")
        version = get_entry(stored, "version", int)
        try:
            self._decode(stored)
        except ValueError as error:
            if version <= MODEL_VERSION:
                raise
            raise ValueError(f"its format version {version} is newer than CNTK 2.7's, {MODEL_VERSION}") from error

    def _decode(self, stored: Mapping[str, Any]) -> None:
        self.name = _get_name(stored)
        leaves = (_decode_leaf(check_type(item, dict)) for item in get_entry(stored, "inputs", list))
        self.leaves = {leaf.uid: leaf for leaf in leaves}
        records = (_decode_record(check_type(item, dict)) for item in get_entry(stored, "primitive_functions", list))
        self.records = {record.uid: record for record in records}
        self.root = self.get_record(get_entry(stored, "root", str))
        # Before version 3, random state was kept apart from the nodes.
        for uid, state in check_type(stored.get("state", {}), dict).items():
            if uid in self.records and "rng_offset" in self.records[uid].attributes:
                values = {key: get_entry(check_type(state, dict), key, int) for key in ("rng_seed", "rng_offset")}
                self.records[uid].attributes.update(values)

    def get_record(self, uid: str) -> Record:
        if uid not in self.records:
            raise ValueError(f"it is corrupt: the function {uid!r:.60} is missing")
        return self.records[uid]

    def get_source(self, uid: str) -> Leaf | tuple[Record, int]:
        """What a uid stands for. An output wins over the placeholder that stands in for it."""
        owner, separator, index = uid.rpartition("_Output_")
        if separator and owner in self.records and index.isdecimal() and len(index) < 10:
            return self.records[owner], int(index)
        if uid not in self.leaves:
            raise ValueError(f"it is corrupt: the variable {uid!r:.60} is missing")
        return self.leaves[uid]


def _get_name(stored: Mapping[str, Any]) -> str:
    return check_type(stored.get("name", ""), str)


def compute_checksum(value: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(value).data)


def _decode_leaf(stored: dict[str, Any]) -> Leaf:
    uid, code, shape = get_entry(stored, "uid", str), get_entry(stored, "kind", int), SHAPE.decode(stored.get("shape"))
    kind = KINDS[code] if 0 <= code < len(KINDS) else "Output"
    dtype = DTYPE.decode(stored["data_type"]) if get_entry(stored, "data_type", int) else None
    axes = DYNAMIC_AXES.decode(stored.get("dynamic_axis"))
    type_ = Type(None if shape == UNKNOWN_SHAPE else shape, dtype, axes, get_entry(stored, "is_sparse", bool))
    if kind == "Output" or (kind != "Placeholder" and not type_.is_known):
        raise ValueError(f"it is corrupt: the variable {uid!r:.60} has no valid kind or type")
    value = stored.get("value")
    if value is not None:
        # CNTK takes an inferred size from the value, and otherwise compares only the element counts.
        if shapes_match(shape, check_type(value, np.ndarray).shape):
            type_ = type_._replace(shape=value.shape)
        elif min(shape, default=0) >= 0 and math.prod(shape) == value.size:
            value = value.reshape(shape)
        if (value.shape, value.dtype) != (type_.shape, dtype):
            raise ValueError(f"it is corrupt: the value of {uid!r:.60} does not have its declared shape or type")
        if CHECKSUM in stored and get_entry(stored, CHECKSUM, int) != compute_checksum(value):
            raise ValueError(f"it is corrupt: the value of {uid!r:.60} does not match its checksum")
    return Leaf(uid, _get_name(stored), kind, type_, get_entry(stored, "needs_gradient", bool), value)


def _decode_record(stored: dict[str, Any]) -> Record:
    return dataclasses.replace(_decode_function(stored), name_scopes=_UIDS.decode(stored.get(NAME_SCOPES, [])))


def _decode_function(stored: dict[str, Any]) -> Record:
    uid, operands = get_entry(stored, "uid", str), _UIDS.decode(stored.get("inputs"))
    attributes = dict(check_type(stored.get("attributes", {}), dict))
    custom = check_type(attributes.pop(CUSTOM_ATTRIBUTES, {}), dict)
    if "op" not in stored:
        state = {**get_entry(stored, "user_defined_state", dict), "native": get_entry(stored, "native", bool)}
        own = str(state.get("op_name")).removeprefix(OWN_MODULE + ".")
        if str(state.get("module")) == OWN_MODULE and own in OWN_OPS:
            options = decode_fields(FIELDS[own], get_entry(state, "state", dict))
            return Record(uid, _get_name(stored), own, operands, options, custom)
        return Record(uid, _get_name(stored), USER_FUNCTION, operands, state, custom)
    if not 0 <= get_entry(stored, "op", int) < len(PRIMITIVES):
        raise ValueError(f"it uses op {stored['op']}, which CNTK 2.7 does not have")
    op = PRIMITIVES[stored["op"]]
    if op != "Block":
        ordered = operands[::-1] if op in REVERSED_OPERANDS else operands
        return Record(uid, _get_name(stored), op, ordered, decode_fields(FIELDS.get(op, ()), attributes), custom)
    prefix = "block_function_composite"
    formals, actuals = (_UIDS.decode(stored.get(f"{prefix}_arguments_map_{side}")) for side in ("keys", "values"))
    if not len(formals) == len(set(formals)) == len(actuals):
        raise ValueError(f"it is corrupt: the arguments of block {uid!r:.60} do not pair up")
    op_name, root = (
        get_entry(stored, "block_function_op_name", str),
        get_entry(get_entry(stored, prefix, dict), "root", str),
    )
    bindings = dict(zip(formals, actuals, strict=True))
    return Record(uid, _get_name(stored), op, operands, attributes, custom, op_name, root, bindings)
