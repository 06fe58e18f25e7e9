"""Graph searches beyond those that a `Function` has as methods."""

from __future__ import annotations

from typing import Any

from cntk_layers.graph.search import depth_first_search
from cntk_layers.graph.variable import Variable


def find_by_uid(node: Any, node_uid: str, depth: int = 0) -> Any:
    """The function or leaf variable with that uid, or None. `depth` levels of blocks are searched; -1 is all."""
    if not isinstance(node_uid, str):
        raise ValueError(f"a uid is a string, got {node_uid!r}")
    return next(iter(depth_first_search(node, lambda item: item.uid == node_uid, depth)), None)


def get_node_outputs(node: Any, depth: int = 0) -> list[Variable]:
    """The outputs of every function in a graph, from the root down. `depth` levels of blocks are entered."""
    functions = depth_first_search(node, lambda item: not isinstance(item, Variable), depth)
    return [output for function in functions for output in function.outputs]
