"""Paths of parameters and constants, made of the names of the layers that hold them."""

from __future__ import annotations

from collections.abc import Callable

from cntk_layers.graph.node import NameScope, Node, nodes
from cntk_layers.graph.variable import StoredVariable, Variable


def get_variable_paths(
    root: Node,
    separator: str = "/",
    is_included: Callable[[StoredVariable], bool] = lambda variable: variable._literal is None,
    use_name_scopes: bool = True,
) -> dict[StoredVariable, str]:
    """A distinct path such as `encoder/Dense/W` for each parameter and constant, from the first layer to the last.

    A block without a name contributes its op name, and equal names are numbered. A shared variable keeps its first
    path. Without `use_name_scopes`, the names of composite layers are left out.
    """
    paths: dict[StoredVariable, str] = {}
    suffixes: dict[str, int] = {}
    scope_prefixes: dict[tuple[str, NameScope], str] = {}

    def reserve_path(path: str) -> str:
        candidate = path
        while candidate in suffixes:
            suffixes[path] += 1
            candidate = f"{path}_{suffixes[path]}"
        suffixes[candidate] = 0
        return candidate

    def extend_prefix(prefix: str, node: Node) -> str:
        for scope in node.name_scopes if use_name_scopes else ():
            if (prefix, scope) not in scope_prefixes:
                scope_prefixes[prefix, scope] = reserve_path(prefix + scope.name) + separator
            prefix = scope_prefixes[prefix, scope]
        return prefix

    def list_pending(variables: list[Variable]) -> list[StoredVariable]:
        stored = (v for v in dict.fromkeys(variables) if isinstance(v, StoredVariable))
        return [variable for variable in stored if variable not in paths and is_included(variable)]

    def visit_graph(graph_root: Node, prefix: str) -> None:
        for node in nodes(graph_root):
            if node.body and list_pending(node.captured):
                block_path = reserve_path(extend_prefix(prefix, node) + (node.name or node.op_name))
                visit_graph(node.body.root, block_path + separator)
            for variable in list_pending(node.inputs):
                paths[variable] = reserve_path(extend_prefix(prefix, node) + (variable.name or variable._kind))

    visit_graph(root, "")
    return paths
