"""One ONNX node as its converter sees it. What the converter does not read is refused, never ignored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema
from onnx.external_data_helper import uses_external_data

from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError, Size, SymbolTable, require_fixed
from cntk_layers.formats.onnx.importing.tensors import (
    HostTensor,
    Value,
    as_tensor,
    cast_variable,
    is_float,
    normalize_axis,
    require_supported_type,
)
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.onnx.elementwise import get_storage_dtype

#: The converters implement the op versions up to this opset.
LATEST_OPSET = 29


class Scope(Protocol):
    """The graph that a node lies in."""

    @property
    def symbols(self) -> SymbolTable: ...

    def is_final_value(self, name: str) -> bool:
        """Whether it is an output of the model that no node reads."""

    def convert_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]: ...


def read_tensor(tensor: onnx.TensorProto) -> np.ndarray:
    if uses_external_data(tensor):
        raise ValueError("a tensor is in another file, so load the model by its path")
    return numpy_helper.to_array(tensor)


def create_initializer(array: np.ndarray, name: str) -> HostTensor:
    """Floats become parameters, apart from scalars."""
    return HostTensor(array, array.dtype, name, is_weight=is_float(array.dtype) and array.ndim > 0 and array.size > 0)


def decode_element_type(code: int) -> np.dtype:
    return require_supported_type(helper.tensor_dtype_to_np_dtype(code))


def _decode_attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return [item.decode() if isinstance(item, bytes) else item for item in value]
    return value.decode() if isinstance(value, bytes) else value


class Node:
    """Gives a converter the inputs and attributes of a node, and records which of them it reads."""

    def __init__(
        self, proto: onnx.NodeProto, schema: OpSchema | None, inputs: Sequence[Value | None], scope: Scope
    ) -> None:
        self.op_type, self.output_names, self.scope = proto.op_type, list(proto.output), scope
        #: The opset that introduced this version of the op.
        self.version = schema.since_version if schema else 1
        self._inputs = inputs
        self._attributes = {attribute.name: _decode_attribute(attribute) for attribute in proto.attribute}
        defaults = {name: item.default_value for name, item in schema.attributes.items()} if schema else {}
        self._defaults = {name: _decode_attribute(value) for name, value in defaults.items() if value.type}
        self._unread_inputs = {index for index, value in enumerate(inputs) if value is not None}
        self._unread_attributes = {
            name for name, value in self._attributes.items() if self._defaults.get(name) != value
        }
        if schema and (unknown := sorted(self._attributes.keys() - defaults.keys())):
            raise ValueError(f"version {self.version} of the op has no attribute '{unknown[0]}'")

    def require_all_read(self) -> None:
        if self._unread_attributes:
            name = min(self._unread_attributes)
            raise ValueError(f"its attribute {name}={self._attributes[name]!r:.40} is not supported")
        if self._unread_inputs:
            raise ValueError(f"its input {min(self._unread_inputs)} is not supported")

    def get_attribute(self, name: str, default: Any = None) -> Any:
        """The attribute's value, else the default of this version of the op, else `default`."""
        self._unread_attributes.discard(name)
        return self._attributes.get(name, self._defaults.get(name, default))

    def get_required_attribute(self, name: str) -> Any:
        if (value := self.get_attribute(name)) is None:
            raise ValueError(f"its attribute '{name}' is missing")
        return value

    def get_choice[T](self, name: str, choices: dict[Any, T], default: Any = None) -> T:
        """The entry of `choices` for the attribute's value."""
        if (value := self.get_attribute(name, default)) not in choices:
            raise ValueError(f"its attribute {name}={value!r:.40} is not supported")
        return choices[value]

    def get_axis(self, rank: int, default: int | None = None) -> int:
        return normalize_axis(self.get_attribute("axis", default), rank)

    def skip_attributes(self, *names: str) -> None:
        """For attributes that cannot affect the result. The caller says why."""
        self._unread_attributes.difference_update(names)

    def has_input(self, index: int) -> bool:
        return index < len(self._inputs) and self._inputs[index] is not None

    def has_output(self, index: int) -> bool:
        return index < len(self.output_names) and bool(self.output_names[index])

    def get_input(self, index: int = 0) -> Value:
        if not self.has_input(index) or (value := self._inputs[index]) is None:
            raise ValueError(f"its input {index} is missing")
        self._unread_inputs.discard(index)
        return value

    def get_inputs(self) -> list[Value]:
        return [self.get_input(index) for index in range(len(self._inputs))]

    def get_weights(self, index: int) -> Variable:
        """An input that is the same for all items of the minibatch."""
        tensor = as_tensor(self.get_input(index))
        if tensor.batch or tensor.variable.dynamic_axes or tensor.padded_axes:
            raise DynamicAxisError(f"its input {index} differs between the items of the batch axis")
        return cast_variable(tensor.variable, get_storage_dtype(tensor.dtype))

    def get_sizes(self, name: str, index: int, default: Sequence[Size] | None = None) -> list[Size] | None:
        """The elements of an input that must not depend on data. Earlier opsets have the attribute `name` instead."""
        if not self.has_input(index):
            value = self.get_attribute(name, default)
            return None if value is None else list(value) if isinstance(value, Sequence) else [value]
        if not isinstance(value := self.get_input(index), HostTensor):
            raise DynamicAxisError(
                f"its input '{name}' must be constant, or computed from shapes by integer arithmetic"
            )
        return value.array.ravel().tolist()

    def get_required_sizes(self, name: str, index: int) -> list[Size]:
        if (sizes := self.get_sizes(name, index)) is None:
            raise ValueError(f"its input '{name}' is missing")
        return sizes

    def get_constants(self, name: str, index: int, default: Sequence[float] = ()) -> list[Any]:
        """As `get_sizes`, for numbers that may not depend on sizes either."""
        return [require_fixed(size, f"input '{name}'") for size in self.get_sizes(name, index, default) or ()]

    def get_axes(self, index: int, rank: int, default: Sequence[int] = ()) -> list[int]:
        axes = [normalize_axis(axis, rank) for axis in self.get_constants("axes", index, default)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"its axes {axes} have a duplicate")
        return axes


type Convert = Callable[[Node], Value | Sequence[Value]]


class Converter(NamedTuple):
    convert: Convert
    first_version: int


CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str, first_version: int = 1) -> Callable[[Convert], Convert]:
    """Register a converter for the versions of these ops from `first_version` to `LATEST_OPSET`."""

    def register_converter(convert: Convert) -> Convert:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(convert, first_version)))
        return convert

    return register_converter
