"""Builds a graph from the nodes of a version 1 file."""

from __future__ import annotations

from cntk_layers.formats.reading import assign_identity
from cntk_layers.formats.v1.network import NetworkNode, attribute_errors_to_node
from cntk_layers.formats.v1.sequences import DelayBuilder
from cntk_layers.graph.function import Function, combine
from cntk_layers.graph.inference import infer
from cntk_layers.graph.node import Node, components, consumers_in, nodes
from cntk_layers.graph.variable import StoredVariable, Variable, placeholder
from cntk_layers.ops.shaping import RESHAPE

_Variables = dict[NetworkNode, Variable]


def convert_network(network: list[NetworkNode]) -> Function:
    """A `combine` of the network's outputs, with every type inferred."""
    variables: _Variables = {}
    for component in components(network, lambda node: node.inputs):
        if _is_cycle(component):
            _convert_loop(component, variables)
        else:
            _convert_node(component[0], [variables[source] for source in component[0].inputs], variables)
    model = combine([variables[node] for node in _select_outputs(network)])
    _absorb_reshapes(model._root, variables)
    infer(nodes(model._root))
    return model


def _is_cycle(component: list[NetworkNode]) -> bool:
    return len(component) > 1 or component[0] in component[0].inputs


def _convert_node(node: NetworkNode, operands: list[Variable], variables: _Variables) -> None:
    with attribute_errors_to_node(node.type_name, node.stored_name):
        result = node.build(*operands)
    if isinstance(result, Function):
        assign_identity(result._root, node.header.name, node.header.uid or result._root.uid)
        variables[node] = result.output
    else:
        result._name, result._uid = node.header.name, node.header.uid or result.uid
        variables[node] = result


def _convert_loop(loop: list[NetworkNode], variables: _Variables) -> None:
    """Each delay first reads a placeholder of its stored shape, since builders need the shapes of their operands."""
    members = set(loop)

    def get_undelayed_inputs(node: NetworkNode) -> list[NetworkNode]:
        return node.inputs[1:] if isinstance(node.build, DelayBuilder) else node.inputs

    def get_dependencies(node: NetworkNode) -> list[NetworkNode]:
        return [source for source in get_undelayed_inputs(node) if source in members]

    graph_nodes: list[Node] = []
    for node, *others in components(loop, get_dependencies):
        if others or node in get_dependencies(node):
            raise ValueError(f"it is corrupt: node {node.stored_name!r:.100} depends on its own output")
        delayed = [placeholder(node.build.shape)] if isinstance(node.build, DelayBuilder) else []
        _convert_node(node, delayed + [variables[source] for source in get_undelayed_inputs(node)], variables)
    for node in loop:
        if graph_node := variables[node]._node:
            graph_nodes.append(graph_node)
            if isinstance(node.build, DelayBuilder):
                graph_node.inputs[0] = variables[node.inputs[0]]
    infer(graph_nodes)


def _select_outputs(network: list[NetworkNode]) -> list[NetworkNode]:
    consumed = {source for node in network for source in node.inputs}
    outputs = [
        node
        for node in network
        if node.inputs and (node not in consumed or node.is_in_output_group or node.type_name in ("Mean", "InvStdDev"))
    ]
    if not outputs:
        raise ValueError("it has no node that computes an output")
    return sorted(outputs, key=lambda node: node.stored_name)


def _absorb_reshapes(root: Node, variables: _Variables) -> None:
    """Builders reshape flattened weights. If all consumers of a stored variable need one shape, it takes that shape."""
    declared_nodes = {variable._node for variable in variables.values()}
    consumers = consumers_in(nodes(root))
    for variable, reshapes in consumers.items():
        if not isinstance(variable, StoredVariable):
            continue
        if any(node.op is not RESHAPE or node in declared_nodes for node in reshapes):
            continue
        shape, *other_shapes = {node.outputs[0].shape for node in reshapes}
        if other_shapes:
            continue
        variable._type, variable._data = variable._type._replace(shape=shape), variable._data.reshape(shape)
        for reshape in reshapes:
            for consumer in consumers[reshape.outputs[0]]:
                consumer.inputs = [variable if operand._node is reshape else operand for operand in consumer.inputs]
