"""Converts the nodes of a graph, a subgraph or a function body, in order."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, MutableMapping, Sequence

import onnx
from onnx.defs import OpSchema

from cntk_layers import ops
from cntk_layers.formats.onnx.importing import converters  # noqa: F401
from cntk_layers.formats.onnx.importing.functions import bind_attributes, find_function_body
from cntk_layers.formats.onnx.importing.graph_analysis import prune_nodes
from cntk_layers.formats.onnx.importing.nodes import CONVERTERS, LATEST_OPSET, Node, create_initializer, read_tensor
from cntk_layers.formats.onnx.importing.padding import remove_batch_factor
from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError, SymbolTable
from cntk_layers.formats.onnx.importing.tensors import Tensor, Value, require_supported_type

#: What a converter, or an op that it applies, raises for a node that it cannot take.
CONVERSION_ERRORS = (ValueError, RuntimeError, TypeError, LookupError, ArithmeticError)
_STANDARD_DOMAINS = ("", "ai.onnx")
_MAX_NESTING_DEPTH = 16
_MAX_INLINED_NODES = 10**5


def find_opset(opset_imports: Iterable[onnx.OperatorSetIdProto], default: int = 1) -> int:
    return next((item.version for item in opset_imports if item.domain in _STANDARD_DOMAINS), default)


@dataclasses.dataclass
class Conversion:
    """What all scopes of one attempt share."""

    symbols: SymbolTable
    functions: Sequence[onnx.FunctionProto]
    #: Whether the file is for one sample, and may use its batch axis like any other axis of size 1.
    is_single_sample: bool
    #: The values that the nodes of the model's graph read.
    read_names: set[str]
    converted_node_count: int = 0
    inlined_node_count: int = 0


def _name_result(result: Value, inputs: Sequence[Value | None], name: str) -> Value:
    if not isinstance(result, Tensor) or not name:
        return result
    owner = result.variable.owner
    is_new = not any(isinstance(x, Tensor) and x.variable is result.variable for x in inputs)
    if not (is_new and owner and not owner.name):
        return result.replace_variable(ops.alias(result.variable, name))
    owner.set_name(name)
    return result


@dataclasses.dataclass
class GraphScope:
    """The values that nodes can read, by name. An input that cannot be represented is the error to raise for it."""

    conversion: Conversion
    values: MutableMapping[str, Value | ValueError]
    opset: int
    depth: int = 0

    @property
    def symbols(self) -> SymbolTable:
        return self.conversion.symbols

    def is_final_value(self, name: str) -> bool:
        return self.depth == 0 and name not in self.conversion.read_names

    def get_value(self, name: str) -> Value:
        value = self.values.get(name, ValueError("it is not defined"))
        if isinstance(value, ValueError):
            raise ValueError(f"the value '{name}' is not supported: {value}")
        require_supported_type(value.dtype)
        return value

    def convert_nodes(self, nodes: Sequence[onnx.NodeProto], output_names: Sequence[str]) -> list[Value]:
        nodes, used_names = prune_nodes(nodes, output_names)
        for node in nodes:
            try:
                inputs = [self.get_value(name) if name else None for name in node.input]
                results = self._convert_node(_remove_unused_outputs(node, used_names), inputs)
                if unsupported := [n for n, name in enumerate(node.output) if n >= len(results) and name in used_names]:
                    raise ValueError(f"its output {unsupported[0]} is not supported")
            except CONVERSION_ERRORS as error:
                error_type = DynamicAxisError if isinstance(error, DynamicAxisError) else ValueError
                name = f" '{node.name:.80}'" if node.name else ""
                raise error_type(f"its {node.op_type} node{name} cannot be converted: {error}") from error
            results[0] = _name_result(results[0], inputs, node.name)
            self.values.update(zip(node.output, results, strict=False))
            self.conversion.converted_node_count += self.depth == 0
        return list(map(self.get_value, output_names))

    def _enter_scope(self, values: MutableMapping[str, Value | ValueError], opset: int) -> GraphScope:
        if self.depth >= _MAX_NESTING_DEPTH:
            raise ValueError(f"graphs and functions nest more than {_MAX_NESTING_DEPTH} deep")
        return GraphScope(self.conversion, values, opset, self.depth + 1)

    def convert_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        values: dict[str, Value | ValueError] = {
            tensor.name: create_initializer(read_tensor(tensor), tensor.name) for tensor in graph.initializer
        }
        values.update(zip((value.name for value in graph.input), inputs, strict=False))
        scope = self._enter_scope(collections.ChainMap(values, self.values), self.opset)
        return scope.convert_nodes(graph.node, [value.name for value in graph.output])

    def _find_schema(self, node: onnx.NodeProto) -> OpSchema | None:
        if node.domain not in _STANDARD_DOMAINS or not onnx.defs.has(node.op_type, self.opset):
            return None
        if self.opset > onnx.defs.onnx_opset_version():
            raise ValueError(f"the installed onnx package does not define opset {self.opset}; upgrade it")
        return onnx.defs.get_schema(node.op_type, self.opset)

    def _convert_node(self, proto: onnx.NodeProto, inputs: list[Value | None]) -> list[Value]:
        schema = self._find_schema(proto)
        converter = CONVERTERS.get(proto.op_type) if proto.domain in _STANDARD_DOMAINS else None
        if converter and schema is None and onnx.defs.has(proto.op_type):
            raise ValueError(f"opset {self.opset} does not have this op")
        if converter and (schema is None or converter.first_version <= schema.since_version <= LATEST_OPSET):

            def convert(operands: Sequence[Value | None]) -> list[Value]:
                node = Node(proto, schema, operands, self)
                results = converter.convert(node)
                node.require_all_read()
                return list(results) if isinstance(results, Sequence) else [results]

            try:
                return convert(inputs)
            except DynamicAxisError:
                if not self.conversion.is_single_sample:
                    raise
                return convert([remove_batch_factor(x) if isinstance(x, Tensor) else x for x in inputs])
        if function := find_function_body(proto, schema, self.opset, inputs, self.conversion.functions):
            return self._inline_function(function, proto, schema, inputs)
        version = f"version {schema.since_version} of " if converter and schema else ""
        raise ValueError(f"{version}this op is not supported")

    def _inline_function(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, schema: OpSchema | None, inputs: list[Value | None]
    ) -> list[Value]:
        self.conversion.inlined_node_count += len(function.node)
        if self.conversion.inlined_node_count > _MAX_INLINED_NODES:
            raise ValueError(f"functions expand to more than {_MAX_INLINED_NODES} nodes")
        arguments: dict[str, Value | ValueError] = {
            name: x for name, x in zip(function.input, inputs, strict=False) if x
        }
        scope = self._enter_scope(arguments, find_opset(function.opset_import, self.opset))
        nodes = bind_attributes(function, call, schema, set(function.input) - arguments.keys())
        requested = {
            index: name for index, name in enumerate(function.output[: len(call.output)]) if call.output[index]
        }
        results = dict(zip(requested, scope.convert_nodes(nodes, list(requested.values())), strict=True))
        # An output that is not requested is never read.
        return [results.get(index, results[max(results)]) for index in range(max(results) + 1)]


def _remove_unused_outputs(node: onnx.NodeProto, used_names: set[str]) -> onnx.NodeProto:
    if used_names.issuperset(node.output):
        return node
    pruned = onnx.NodeProto()
    pruned.CopyFrom(node)
    pruned.output[:] = [name if name in used_names else "" for name in node.output]
    return pruned
