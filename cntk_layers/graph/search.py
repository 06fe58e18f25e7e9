"""Finds functions and variables in a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cntk_layers.graph.node import Node
from cntk_layers.graph.variable import Variable


def depth_first_search(root: Any, visitor: Callable[[Any], Any], depth: int = 0) -> list[Any]:
    """The primitive functions and leaf variables that `visitor` accepts, from the root down.

    `depth` is how many levels of blocks to enter; -1 enters all.
    """
    matches, seen = [], set()
    # As in CNTK, the inside of a block is searched after the whole level that holds it.
    levels: list[tuple[Node | Variable, int]] = [(root if isinstance(root, Variable) else root._root, depth)]
    for start, remaining in levels:
        stack = [start]
        while stack:
            item = stack.pop()
            if isinstance(item, Variable):
                item = item._node or item
            if item in seen:
                continue
            seen.add(item)
            candidate = item.function if isinstance(item, Node) else item
            if visitor(candidate):
                matches.append(candidate)
            if isinstance(item, Node):
                stack.extend(reversed(item.inputs))
                if item.body and remaining:
                    seen.update(item.body.formals)
                    levels.append((item.body.root, remaining - 1))
    return matches


def find_all_with_name(node: Any, node_name: str, depth: int = 0) -> list[Any]:
    """Every function and leaf variable of that name."""
    return depth_first_search(node, lambda item: item.name == node_name, depth)


def find_by_name(node: Any, node_name: str, depth: int = 0) -> Any:
    """The one function or leaf variable of that name, or None."""
    if not isinstance(node_name, str):
        raise ValueError(f"a name is a string, got {node_name!r}")
    matches = find_all_with_name(node, node_name, depth)
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} nodes are named '{node_name}'; use find_all_with_name")
    return matches[0] if matches else None
