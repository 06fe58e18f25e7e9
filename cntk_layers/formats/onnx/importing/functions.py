"""Ops that are defined as graphs of other ops, by ONNX's specification or by the file."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx
from onnx import helper
from onnx.defs import OpSchema

from cntk_layers.formats.onnx.importing.sizes import is_symbolic
from cntk_layers.formats.onnx.importing.tensors import Value


def _describe_type(value: Value | None) -> bytes:
    if value is None:
        return b""
    shape = [None if is_symbolic(size) else size for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape).SerializeToString()


def _get_standard_body(schema: Any, node: onnx.NodeProto, opset: int, inputs: Sequence[Value | None]) -> bytes:
    """`schema` is an `OpSchema`, whose type stub lacks these members."""
    # Each body defines this version of the op, in the ops of some opset. An earlier file may use a later body.
    if not (versions := [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]):
        return b""
    version = max((version for version in versions if version <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        return schema.get_function_with_opset_version(version)
    types = list(map(_describe_type, inputs))
    return schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)


def find_function_body(
    node: onnx.NodeProto,
    schema: OpSchema | None,
    opset: int,
    inputs: Sequence[Value | None],
    local_functions: Sequence[onnx.FunctionProto],
) -> onnx.FunctionProto | None:
    if schema is None:
        key = node.domain, node.op_type, node.overload
        return next((f for f in local_functions if (f.domain, f.name, f.overload) == key), None)
    body = _get_standard_body(schema, node, opset, inputs)
    return onnx.FunctionProto.FromString(body) if body else None


def bind_attributes(
    function: onnx.FunctionProto, call: onnx.NodeProto, schema: OpSchema | None, absent_inputs: Collection[str]
) -> list[onnx.NodeProto]:
    """The function's nodes with the attributes of `call`, and without the optional inputs that it lacks."""
    attributes = {attribute.name: attribute for attribute in function.attribute_proto}
    if schema:
        attributes.update((name, item.default_value) for name, item in schema.attributes.items())
    for attribute in call.attribute:
        if attribute.name not in attributes and attribute.name not in function.attribute:
            raise ValueError(f"the op has no attribute '{attribute.name}'")
        attributes[attribute.name] = attribute

    def bind_node(node: onnx.NodeProto) -> None:
        node.input[:] = ["" if name in absent_inputs else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name:
                name, value = attribute.name, attributes.get(attribute.ref_attr_name)
                if value is None or not value.type:
                    node.attribute.remove(attribute)
                    continue
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                for inner_node in attribute.g.node:
                    bind_node(inner_node)

    bound = onnx.FunctionProto()
    bound.CopyFrom(function)
    for node in bound.node:
        bind_node(node)
    return list(bound.node)
