"""The protobuf messages of CNTK v2 files."""

from __future__ import annotations

import functools
from typing import Any

# Message -> field -> (number, type). Lists of numbers are packed on the wire, so declaring a tensor's values as
# bytes moves them in one piece. A map is declared as the list of entries that it is on the wire.
_MESSAGES = {
    "Dictionary": {"version": (1, "uint64"), "entries": (2, "repeated Entry")},
    "Entry": {"key": (1, "string"), "value": (2, "Value")},
    "Vector": {"items": (1, "repeated Value")},
    "Shape": {"dims": (1, "repeated int64")},
    "Axis": {"index": (1, "int32"), "name": (2, "string"), "is_ordered": (3, "bool")},
    "Packed": {"data": (1, "bytes")},
    "PackedIntegers": {"numbers": (1, "repeated sint32")},
    "Tensor": {
        "data_type": (1, "int32"),
        "storage_format": (2, "int32"),
        "shape": (3, "Shape"),
        "floats": (4, "Packed"),
        "doubles": (5, "Packed"),
        "octets": (6, "Packed"),
        "integers": (7, "PackedIntegers"),
    },
    "Value": {
        "version": (1, "uint64"),
        "value_type": (2, "int32"),
        "bool": (3, "oneof bool"),
        "int32": (4, "oneof int32"),
        "uint64": (5, "oneof uint64"),
        "float": (6, "oneof float"),
        "double": (7, "oneof double"),
        "string": (8, "oneof string"),
        "shape": (9, "oneof Shape"),
        "axis": (10, "oneof Axis"),
        "vector": (11, "oneof Vector"),
        "dictionary": (12, "oneof Dictionary"),
        "tensor": (13, "oneof Tensor"),
    },
}

#: The field of a `Value` that each `value_type` uses.
VALUE_FIELDS = (None, *list(_MESSAGES["Value"])[2:])


def encode_field_header(message: str, field: str, size: int) -> bytes:
    """What precedes `size` bytes of a nested message on the wire: a tag, and the size in base 128."""
    header = [_MESSAGES[message][field][0] << 3 | 2]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


@functools.cache
def get_message_class(name: str) -> Any:
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_get_descriptor_pool().FindMessageTypeByName(f"cntk.{name}"))


@functools.cache
def _get_descriptor_pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="cntk.proto", package="cntk", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Value":
            message.oneof_decl.add(name="content")
        for field_name, (number, declaration) in fields.items():
            label, _, kind = declaration.rpartition(" ")
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if label == "repeated" else field.LABEL_OPTIONAL
            if label == "oneof":
                field.oneof_index = 0
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".cntk.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
