"""Prints a graph as text."""

from __future__ import annotations

from cntk_layers.graph.function import Function
from cntk_layers.graph.search import depth_first_search
from cntk_layers.graph.variable import Variable


def dump_signature(root: Function, tag: str | None = None) -> None:
    """Print the types of a function's arguments and results, after `tag` if it has no name."""
    print(f"{tag}: {root}" if tag and not root.name else root)


def dump_function(root: Function, tag: str | None = None) -> None:
    """Print the signature, then a line for each node and leaf, those inside blocks included.

    >>> C.debugging.dump_function(C.tanh(C.input_variable(3, name="x"), name="y"))
    y: Tanh(x: Tensor[3]) -> Tensor[3]
      Tanh   y  (x: Tensor[3]) -> (y: Tensor[3])
      Input  x  Tensor[3]
    """
    items = depth_first_search(root, lambda _: True, depth=-1)
    blocks = [item for item in items if isinstance(item, Function) and item.is_block]
    outer = {inner: actual for block in blocks for inner, actual in block.block_arguments_mapping}

    def shown(variable: Variable) -> str:
        while variable in outer:
            variable = outer[variable]
        return f"{variable.name or variable.uid}: {variable.type}"

    rows = [
        (item._kind, item.name or item.uid, str(item.type))
        if isinstance(item, Variable)
        else (
            item.op_name,
            item.name or item.uid,
            f"({', '.join(map(shown, item.inputs))}) -> ({', '.join(map(shown, item.outputs))})",
        )
        for item in items
    ]
    kinds, names = (max(len(row[column]) for row in rows) for column in (0, 1))
    dump_signature(root, tag)
    for kind, name, description in rows:
        print(f"  {kind:{kinds}}  {name:{names}}  {description}")
