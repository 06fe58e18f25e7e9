"""Name scopes: which nodes belong to a named composite layer, such as `Sequential(..., name="encoder")`.

CNTK names a composite by appending an alias node, and programs rely on that graph. The scope records the extent
of the composite, which the alias alone does not give.
"""

from __future__ import annotations

from collections.abc import Collection

from cntk_layers.graph.cloning import closed_over
from cntk_layers.graph.node import NameScope, Node, leaves, nodes, open_formals
from cntk_layers.graph.variable import StoredVariable, Variable


def add_name_scope(root: Node, arguments: Collection[Variable]) -> None:
    """Put the function from `arguments` to `root` into a new outermost scope that has the name of `root`."""
    scope, trace_depth = NameScope(root.name), len(open_formals.get())
    captured = [leaf for leaf in leaves(root) if not isinstance(leaf, StoredVariable) and leaf not in arguments]
    boundary = set(closed_over(root, arguments, captured))
    members, stack = {root}, [(root, False)]
    while stack:
        node, is_past_boundary = stack.pop()
        node.name_scopes = (scope, *node.name_scopes)
        for variable in node.inputs:
            producer, is_closed_over = variable._node, is_past_boundary or variable in boundary
            # What the function itself derives from an enclosing variable, such as attention's keys, is a member.
            if producer and producer not in members and (not is_closed_over or producer.trace_depth > trace_depth):
                members.add(producer)
                stack.append((producer, is_closed_over))


def list_scope_members(root: Node) -> set[Node | Variable]:
    """The nodes of the composite layer that `root` names, and their parameters and constants. Otherwise empty."""
    scope = root.named_scope
    members = [node for node in nodes(root) if scope in node.name_scopes] if scope else []
    return {*members, *(v for node in members for v in node.inputs if isinstance(v, StoredVariable))}
