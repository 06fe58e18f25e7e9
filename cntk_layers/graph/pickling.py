"""Lets `pickle` and `copy.deepcopy` take graphs of any depth.

A node is stored without its inputs. Whatever holds a graph adds one flat list of all its edges.
"""

from __future__ import annotations

import copyreg
from typing import Any

from cntk_layers.graph.inference import await_unknown_inputs
from cntk_layers.graph.node import Node, deep_nodes
from cntk_layers.graph.op import Op
from cntk_layers.graph.operand import method_of
from cntk_layers.graph.variable import Variable, new_uid


class PickledGraph:
    """Stands in a pickle for a node with all that is below it, and is read back as that node."""

    def __init__(self, root: Node) -> None:
        self.root = root

    def __reduce__(self) -> tuple[Any, ...]:
        edges = [
            (node, [(v._node, v._node.outputs.index(v)) if v._node else v for v in node.inputs])
            for node in deep_nodes(self.root)
        ]
        return _connect_edges, (self.root, edges)


def _connect_edges(root: Node, edges: list[tuple[Node, list[Any]]]) -> Node:
    for node, inputs in edges:
        node.inputs = [_get_output(*source) if isinstance(source, tuple) else source for source in inputs]
        await_unknown_inputs(node)
    return root


def _get_output(node: Node, index: int) -> Variable:
    return node._outputs[index]


def _create_unconnected_node(op: Op, outputs: list[tuple[Any, ...]]) -> Node:
    node = Node.__new__(Node)
    node.op, node.uid, node._function = op, new_uid(op.name), None
    node._outputs = [node._new_output(index, name) for index, (name, *_) in enumerate(outputs)]
    for output, (_, *fields) in zip(node._outputs, outputs, strict=True):
        output._type, output._needs_gradient, output._adapts = fields
    return node


def _reduce_node(node: Node) -> tuple[Any, ...]:
    outputs = [(output._name, output._type, output._needs_gradient, output._adapts) for output in node._outputs]
    state = {key: getattr(node, key) for key in ("attributes", "name", "body", "custom_attributes", "name_scopes")}
    return _create_unconnected_node, (node.op, outputs), state


copyreg.pickle(Node, _reduce_node)


@method_of(Variable)
def __reduce_ex__(self: Variable, protocol: int) -> Any:
    if self._node:
        return _get_output, (PickledGraph(self._node), self._node.outputs.index(self))
    state = {**self.__dict__, "_waiting": []}
    del state["_uid"]
    if state.get("_data") is not None:
        state["_data"] = self.value  # type: ignore[attr-defined]
    return _create_empty_leaf, (type(self), self._kind), state


def _create_empty_leaf(kind: type[Variable], prefix: str) -> Variable:
    # A copy may end up in one graph with its original, so it needs an identifier of its own.
    leaf = kind.__new__(kind)
    leaf._uid = new_uid(prefix)
    return leaf
