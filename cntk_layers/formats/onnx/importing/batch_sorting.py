"""Removes the sorting of the batch that PyTorch exports for `pack_padded_sequence(enforce_sorted=False)`.

The file sorts the items by length with `TopK` and `Gather`, and restores their order afterwards. If the nodes between
treat items separately, which their conversion with a batch axis proves, then neither step has an effect.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from cntk_layers.formats.onnx.importing.graph_analysis import get_integer_attribute, iterate_inputs, prune_nodes
from cntk_layers.formats.onnx.importing.nodes import Node, converts, read_tensor
from cntk_layers.formats.onnx.importing.sizes import DynamicAxisError, substitute_declared_sizes
from cntk_layers.formats.onnx.importing.tensors import Value, as_tensor

_ORIGINAL_ORDER = ""
_KEEP_BATCH_ORDER = "KeepBatchOrder"


@converts(_KEEP_BATCH_ORDER)
def _convert_keep_batch_order(node: Node) -> Value:
    """Stands for a permutation along `axis`, which must be the whole batch axis."""
    x = as_tensor(node.get_input())
    axis = node.get_axis(x.rank)
    size = x.shape[axis]
    if not x.is_batch_axis(axis) or node.get_sizes("count", 1) not in (None, [size], [substitute_declared_sizes(size)]):
        raise DynamicAxisError("it sorts an axis that is not the batch axis")
    return x


def _is_identity_permutation(name: str, producers: Mapping[str, onnx.NodeProto], graph: onnx.GraphProto) -> bool:
    def read_constant(constant_name: str) -> np.ndarray | None:
        producer = producers.get(constant_name)
        if producer and producer.op_type == "Constant" and producer.attribute[0].name == "value":
            return read_tensor(producer.attribute[0].t)
        return next((read_tensor(tensor) for tensor in graph.initializer if tensor.name == constant_name), None)

    if name in producers and producers[name].op_type == "Range":
        start, _, delta = map(read_constant, producers[name].input)
        return start == 0 and delta == 1
    positions = read_constant(name)
    return positions is not None and np.array_equal(positions, np.arange(positions.size))


def remove_batch_sorting(graph: onnx.GraphProto, input_names: Sequence[str]) -> Sequence[onnx.NodeProto]:
    """The graph's nodes without the sorting, or as they are unless every output has the original order."""
    producers = {name: node for node in graph.node for name in node.output}
    # A permutation is identified by the name of the `TopK` output that it derives from.
    permutations: dict[str, str] = {}
    inverses: dict[str, str] = {}
    orders = dict.fromkeys(input_names, _ORIGINAL_ORDER)
    nodes = []
    for node in graph.node:
        input_orders = {orders[name] for name in iterate_inputs(node) if name in orders}
        data, indices, updates = (*node.input, "", "", "")[:3]
        order, is_kept = next(iter(input_orders), None), False
        if node.op_type == "TopK" and len(node.output) == 2 and input_orders == {_ORIGINAL_ORDER}:
            order = permutations[node.output[1]] = node.output[1]
            nodes.append(helper.make_node(_KEEP_BATCH_ORDER, node.input, node.output[:1], axis=-1))
            orders[node.output[0]] = order
            continue
        if node.op_type == "Cast" and data in permutations:
            permutations[node.output[0]] = permutations[data]
        elif node.op_type == "ScatterElements" and indices in permutations:
            if _is_identity_permutation(updates, producers, graph):
                inverses[node.output[0]] = permutations[indices]
        elif node.op_type == "Gather" and indices in permutations and orders.get(data) == _ORIGINAL_ORDER:
            order, is_kept = permutations[indices], True
        elif node.op_type == "Gather" and indices in inverses and orders.get(data) == inverses[indices]:
            order, is_kept = _ORIGINAL_ORDER, True
        elif len(input_orders) > 1:
            return graph.node
        if order is not None and node.op_type != "Shape":
            orders.update(dict.fromkeys(node.output, order))
        axis = get_integer_attribute(node, "axis")
        nodes.append(helper.make_node(_KEEP_BATCH_ORDER, [data], node.output, axis=axis) if is_kept else node)
    used_names = prune_nodes(nodes, (value.name for value in graph.output))[1]
    is_restored = all(orders.get(value.name, _ORIGINAL_ORDER) == _ORIGINAL_ORDER for value in graph.output)
    return nodes if inverses and is_restored and used_names.isdisjoint(permutations) else graph.node
