"""Questions about an ONNX graph's structure, answered before any node is converted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx

from cntk_layers.ops.onnx.dynamic_sizes import MAX_AXIS_SIZE

_RECURRENT_OPS = ("LSTM", "GRU", "RNN")


def get_integer_attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def iterate_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, those in its subgraphs included."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (value.name for value in attribute.g.output)
            yield from (name for inner_node in attribute.g.node for name in iterate_inputs(inner_node))


def prune_nodes(nodes: Sequence[onnx.NodeProto], output_names: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs depend on, and the names of all values that are read."""
    used_names, used_nodes = set(output_names), []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_nodes.append(node)
            used_names.update(iterate_inputs(node))
    return used_nodes[::-1], used_names


def has_recurrence(graph: onnx.GraphProto) -> bool:
    return any(node.op_type in (*_RECURRENT_OPS, "Scan") for node in graph.node)


def has_attention(graph: onnx.GraphProto) -> bool:
    """Whether a softmax weights a matmul."""
    weights: set[str] = set()
    for node in graph.node:
        reads_weights = not weights.isdisjoint(node.input)
        if node.op_type == "Attention" or (reads_weights and node.op_type in ("MatMul", "Einsum")):
            return True
        if reads_weights or node.op_type == "Softmax":
            weights.update(node.output)
    return False


def find_state_inputs(graph: onnx.GraphProto) -> dict[str, int]:
    """The batch axis of each value that initial states of recurrent nodes are cut from."""
    batch_axes: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type in _RECURRENT_OPS:
            batch_axes.update(dict.fromkeys(node.input[5:7], 0 if get_integer_attribute(node, "layout") else 1))
        elif node.op_type in ("Cast", "Gather", "Identity", "Slice", "Split"):
            batch_axes.update((node.input[0], batch_axes[name]) for name in node.output if name in batch_axes)
    return batch_axes


def is_only_index(graph: onnx.GraphProto, name: str) -> bool:
    """Whether a value only selects rows of tables so small that float32 holds their indices exactly."""
    tables = {tensor.name for tensor in graph.initializer if max(tensor.dims, default=0) < MAX_AXIS_SIZE}
    readers = [node for node in graph.node if name in iterate_inputs(node) and node.op_type != "Shape"]
    is_output = any(value.name == name for value in graph.output)
    return not is_output and all(node.op_type == "Gather" and node.input[0] in tables for node in readers)
