"""CNTK's `Dictionary` files, to and from Python values. Models and checkpoints are both such files.

Values are None, bools, numbers, strings, `Axis`, `NDShape`, arrays, lists and dicts with string keys. An int is
stored as uint64, or as int32 if it is negative or a `numpy.int32`; a float as double, unless it is a
`numpy.float32`. Arrays have Python's shape on this side, and may come back read-only.
"""

from __future__ import annotations

import errno
import io
import math
import numbers
import os
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from cntk_layers.files import atomic_write
from cntk_layers.formats.errors import MissingFileError, create_format_error, diagnose_file_head, is_buffer
from cntk_layers.formats.schema import VALUE_FIELDS, encode_field_header, get_message_class
from cntk_layers.graph.axis import Axis

#: Levels of lists and dicts. Protobuf itself stops at about 33.
MAX_NESTING = 30
MAX_RANK = 32
#: Protobuf's limit. In a larger file, the tensors follow the message.
MAX_MESSAGE_BYTES = 2**31 - 1

DATA_TYPES = {1: np.float32, 2: np.float64, 4: np.float16, 5: np.int8, 6: np.int16}
DATA_TYPE_CODES = {dtype: code for code, dtype in DATA_TYPES.items()}

# Element type -> (its field in a tensor's message, its type in the file).
_STORAGE: dict[Any, tuple[str, np.dtype[Any]]] = {
    np.float32: ("floats", np.dtype("<f4")),
    np.float64: ("doubles", np.dtype("<f8")),
    np.float16: ("floats", np.dtype("<f4")),
    np.int8: ("octets", np.dtype("i1")),
    np.int16: ("integers", np.dtype("<i2")),
}
_CONTAINER_MAGIC = b"ktnc"
_CONTAINER_HEADER = struct.Struct("<4sI")
_VERSION = 2
_SMALL_BYTES = 4096

Chunks = list[bytes | memoryview]


class NDShape(tuple[int, ...]):
    """A shape in the file's order, which is the reverse of Python's."""


def write_dictionary(path: str | os.PathLike[str], values: Mapping[str, Any]) -> None:
    """Replace a file, atomically."""
    with atomic_write(path) as file:
        dump_dictionary(values, file)


def dump_dictionary(values: Mapping[str, Any], file: BinaryIO) -> None:
    """Write to an open file. A value that cannot be stored raises before anything is written."""
    chunks = _Encoder(None).encode_dictionary(values, ())
    if sum(map(len, chunks)) > MAX_MESSAGE_BYTES:
        tensors: Chunks = []
        outline = b"".join(_Encoder(tensors).encode_dictionary(values, ()))
        chunks = [_CONTAINER_HEADER.pack(_CONTAINER_MAGIC, len(outline)), outline, *tensors]
    file.writelines(chunks)


def _serialize_fields(message: str, **values: Any) -> bytes:
    return get_message_class(message)(**values).SerializeToString()


def _frame_field(message: str, field: str, chunks: Chunks) -> Chunks:
    """Frame `chunks` as one field of a message."""
    size = sum(map(len, chunks))
    framed = [encode_field_header(message, field, size), *chunks]
    return [b"".join(framed)] if size < _SMALL_BYTES else framed


class _Encoder:
    """Serialises field by field, so that tensors reach the file uncopied. `key_path` is the path of keys to a value."""

    def __init__(self, tensor_chunks: Chunks | None) -> None:
        """If `tensor_chunks` is a list, the values of tensors are appended to it."""
        self.tensor_chunks = tensor_chunks

    def encode_dictionary(self, values: Mapping[str, Any], key_path: tuple[Any, ...]) -> Chunks:
        for key in values:
            if not isinstance(key, str):
                raise TypeError(f"cannot store {_format_key_path((*key_path, key))}: keys must be strings")
        chunks: Chunks = [_serialize_fields("Dictionary", version=_VERSION)]
        for key in sorted(values):
            value = _frame_field("Entry", "value", self.encode_value(values[key], (*key_path, key)))
            chunks += _frame_field("Dictionary", "entries", [_serialize_fields("Entry", key=key), *value])
        return chunks

    def encode_value(self, value: Any, key_path: tuple[Any, ...]) -> Chunks:
        if len(key_path) > MAX_NESTING:
            raise ValueError(
                f"cannot store {_format_key_path(key_path[:3])}: it nests more than {MAX_NESTING} levels deep"
            )
        field = _select_value_field(value, key_path)
        header = {"version": _VERSION, "value_type": VALUE_FIELDS.index(field)}
        if field == "dictionary":
            content = self.encode_dictionary(value, key_path)
        elif field == "vector":
            items = (self.encode_value(item, (*key_path, index)) for index, item in enumerate(value))
            content = [chunk for item in items for chunk in _frame_field("Vector", "items", item)]
        elif field == "shape":
            content = [_serialize_fields("Shape", dims=value)]
        elif field == "axis":
            content = [_serialize_fields("Axis", index=value.index, name=value.name, is_ordered=value.is_ordered)]
        elif field == "tensor":
            content = self.encode_tensor(_to_storable_array(value, key_path))
        else:
            scalar = {field: value.item() if isinstance(value, np.generic) else value} if field else {}
            return [_serialize_fields("Value", **header, **scalar)]
        return [_serialize_fields("Value", **header), *_frame_field("Value", field, content)]

    def encode_tensor(self, array: np.ndarray) -> Chunks:
        field, stored = _STORAGE[array.dtype.type]
        shape = _frame_field("Tensor", "shape", [_serialize_fields("Shape", dims=array.shape[::-1])])
        chunks = [_serialize_fields("Tensor", data_type=DATA_TYPE_CODES[array.dtype.type]), *shape]
        flat = np.ascontiguousarray(array, stored).ravel()
        if self.tensor_chunks is not None:
            self.tensor_chunks.append(flat.view(np.uint8).data)
        elif field == "integers":
            chunks += _frame_field("Tensor", field, [_serialize_fields("PackedIntegers", numbers=flat.tolist())])
        else:
            chunks += _frame_field("Tensor", field, _frame_field("Packed", "data", [flat.view(np.uint8).data]))
        return chunks


def _format_key_path(key_path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in key_path)


def _select_value_field(value: Any, key_path: tuple[Any, ...]) -> str | None:
    if value is None:
        return None
    for kind, field in _FIELDS_BY_TYPE:
        if isinstance(value, kind):
            return field
    if isinstance(value, numbers.Integral):
        if not -(2**31) <= int(value) < 2**64:
            raise ValueError(
                f"cannot store {_format_key_path(key_path)}: {value} is outside -2**31 to 2**64; use a string"
            )
        return "int32" if int(value) < 0 else "uint64"
    if hasattr(value, "__array__") or hasattr(value, "asarray"):
        return "tensor"
    raise TypeError(
        f"cannot store {_format_key_path(key_path)}, a {type(value).__name__}; "
        "use numbers, strings, arrays, lists and dicts"
    )


_FIELDS_BY_TYPE: tuple[tuple[Any, str], ...] = (
    (str, "string"),
    ((bool, np.bool_), "bool"),
    (np.int32, "int32"),
    ((np.float32, np.float16), "float"),
    (float, "double"),
    (NDShape, "shape"),
    (Axis, "axis"),
    ((list, tuple), "vector"),
    (Mapping, "dictionary"),
)


def _to_storable_array(value: Any, key_path: tuple[Any, ...]) -> np.ndarray:
    array = np.asarray(value if hasattr(value, "__array__") else value.asarray())
    if array.dtype.type in _STORAGE:
        return array
    if array.dtype.kind in "biu" and (array.size == 0 or max(-int(array.min()), int(array.max())) <= 2**53):
        return array.astype(np.float64)
    raise TypeError(
        f"cannot store {_format_key_path(key_path)}: the format cannot hold this array of {array.dtype} exactly"
    )


def open_source(source: Any) -> BinaryIO:
    """A path or a buffer as an open file."""
    if is_buffer(source):
        return io.BytesIO(source)
    if not isinstance(source, (str, os.PathLike)):
        raise ValueError(f"expected a path or bytes, got {type(source).__name__}")
    try:
        return open(source, "rb")
    except FileNotFoundError:
        raise MissingFileError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source)) from None


def read_dictionary(source: Any) -> dict[str, Any]:
    """The contents of a file or a buffer. Raises `FileFormatError`, which names the file."""
    with open_source(source) as file:
        try:
            return _parse_file(file)
        except ValueError as error:
            raise create_format_error(source, error) from None


def _parse_file(file: BinaryIO) -> dict[str, Any]:
    from google.protobuf.message import DecodeError

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(64)
    is_container = head.startswith(_CONTAINER_MAGIC) and size >= _CONTAINER_HEADER.size
    start, length = (_CONTAINER_HEADER.size, _CONTAINER_HEADER.unpack_from(head)[1]) if is_container else (0, size)
    if start + length > size:
        raise ValueError("it is cut short; copy or download it again")
    if length > MAX_MESSAGE_BYTES or not (is_container or head.startswith((b"\x08", b"\x12"))):
        raise ValueError(diagnose_file_head(head))
    file.seek(start)
    try:
        message = get_message_class("Dictionary").FromString(file.read(length))
    except DecodeError:
        raise ValueError(diagnose_file_head(head[start:])) from None
    if not message.entries and size > 2:
        raise ValueError(diagnose_file_head(head))
    decoder = _Decoder(file if is_container else None, size - start - length)
    values = decoder.decode_dictionary(message, 1)
    if decoder.remaining_bytes:
        raise ValueError(f"it is corrupt: {decoder.remaining_bytes} bytes follow its last tensor")
    return values


class _Decoder:
    """Reads messages, and the tensors that follow them in a container."""

    def __init__(self, container: BinaryIO | None, remaining_bytes: int) -> None:
        self.container, self.remaining_bytes = container, remaining_bytes

    def decode_dictionary(self, message: Any, depth: int) -> dict[str, Any]:
        entries = sorted(message.entries, key=lambda entry: entry.key)
        return {entry.key: self.decode_value(entry.value, depth) for entry in entries}

    def decode_value(self, message: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it nests more than {MAX_NESTING} levels deep")
        field = message.WhichOneof("content")
        if VALUE_FIELDS.index(field) != message.value_type:
            raise ValueError("it is corrupt: a value is not of the type that it claims")
        content = getattr(message, field) if field else None
        if field == "dictionary":
            return self.decode_dictionary(content, depth + 1)
        if field == "vector":
            return [self.decode_value(item, depth + 1) for item in message.vector.items]
        if field == "shape":
            return NDShape(message.shape.dims)
        if field == "axis":
            return _decode_axis(content)
        return self.decode_tensor(content) if field == "tensor" else content

    def decode_tensor(self, message: Any) -> np.ndarray:
        shape = tuple(message.shape.dims)[::-1]
        if message.data_type not in DATA_TYPES or message.storage_format:
            raise ValueError("it holds a tensor that is sparse or of an unknown element type")
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ValueError(f"it is corrupt: a tensor claims a negative size or more than {MAX_RANK} axes")
        dtype = DATA_TYPES[message.data_type]
        field, stored = _STORAGE[dtype]
        expected_size = math.prod(shape) * stored.itemsize
        data: Any
        if self.container:
            if expected_size > self.remaining_bytes:
                raise ValueError(f"it is cut short within a tensor of shape {shape}; copy or download it again")
            data = np.empty(expected_size, np.uint8)
            self.remaining_bytes -= self.container.readinto(data)  # type: ignore[attr-defined]
        elif field == "integers":
            data = np.array(message.integers.numbers).astype(stored).tobytes()
        else:
            data = getattr(message, field).data
        if len(data) != expected_size:
            raise ValueError(f"it is corrupt: a tensor of shape {shape} has {len(data)} bytes of values")
        return np.frombuffer(data, stored).astype(dtype, copy=False).reshape(shape)


def _decode_axis(message: Any) -> Axis:
    for special in (Axis.all_static_axes(), Axis.all_axes(), *Axis.unknown_dynamic_axes()):
        if message.index == special.index:
            return special
    is_dynamic = message.index == Axis.default_batch_axis().index
    return Axis(message.name, message.is_ordered) if is_dynamic else Axis(message.index)
