"""Blocks, and Python functions as graphs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from cntk_layers.graph.cloning import CloneMethod, clone_graph, closed_over
from cntk_layers.graph.function import Function, combine, composite, flatten_outputs
from cntk_layers.graph.inference import infer_node
from cntk_layers.graph.node import Body, Node, leaves, open_formals
from cntk_layers.graph.op import BLOCK
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.typing import is_variable_type
from cntk_layers.graph.variable import StoredVariable, Variable, as_variable, declared, placeholder


def _create_block(root: Node, bindings: dict[Variable, Variable], op_name: str, name: str) -> Function:
    """A block that takes over the graph below `root` as its body."""
    body_leaves = leaves(root)
    unbound = [leaf for leaf in body_leaves if not isinstance(leaf, StoredVariable) and leaf not in bindings]
    if unbound:
        raise ValueError(f"block {op_name} uses {unbound[0]}, which is not among its arguments")
    stored_variables = [leaf for leaf in body_leaves if isinstance(leaf, StoredVariable)]
    node = Node(BLOCK, stored_variables + list(bindings.values()), {}, name or "", Body(op_name, root, list(bindings)))
    infer_node(node)
    return composite(node)


def as_block(
    composite: Function,
    block_arguments_map: Iterable[tuple[Operand, OperandLike]],
    block_op_name: str,
    block_instance_name: str = "",
) -> Function:
    """Hide a graph in one node.

    Args:
        composite: The graph.
        block_arguments_map: Pairs of a placeholder of the graph and the outer variable that it stands for.
        block_op_name: The block's `op_name`.
        block_instance_name: The block's name.

    Returns:
        A function with the outputs of `composite`, computed from the outer variables.
    """
    pairs = {as_variable(inner): as_variable(outer) for inner, outer in block_arguments_map}
    formals = {inner: placeholder(name=inner.name) for inner in pairs}
    root = clone_graph(composite._root, CloneMethod.share, formals)
    bindings = {formals[inner]: outer for inner, outer in pairs.items()}
    return _create_block(root, bindings, block_op_name, block_instance_name)


def _create_formals(function: Callable[..., Any]) -> list[Variable]:
    """A variable for each parameter that has no default: an input if it has a type, else a placeholder."""
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
    except NameError:
        parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [
        declared(p.annotation, p.name) if is_variable_type(p.annotation) else placeholder(name=p.name) for p in required
    ]


def _trace_function(function: Callable[..., Any]) -> tuple[Function, list[Variable]]:
    title = getattr(function, "__name__", "function")
    formals = _create_formals(function)
    token = open_formals.set(open_formals.get().union(formals))
    try:
        result = function(*formals)
    finally:
        open_formals.reset(token)
    if result is None or isinstance(result, dict):
        raise TypeError(f"'{title}' must return a variable, a function or a tuple of them, got {result!r}")
    if isinstance(result, Function) and result.is_composite:
        graph = result
    else:
        outputs = flatten_outputs(result)
        # Results are told apart by their variables, so one that is returned twice needs a second.
        graph = combine([_route_through_block([v])[0] if v in outputs[:n] else v for n, v in enumerate(outputs)])
    for formal in formals:
        if formal not in graph.arguments:
            raise TypeError(f"'{title}' never uses its argument '{formal.name}'")
    return graph, formals


def _route_through_block(variables: list[Variable]) -> tuple[Variable, ...]:
    """The same values, as the outputs of one node that lists them in this order."""
    inner = {placeholder(name=variable.name): variable for variable in variables}
    return _create_block(combine(list(inner))._root, inner, "Tuple", "").outputs


def _from_python(
    f: Callable[..., Any], make_block: bool = False, op_name: str | None = None, name: str | None = None
) -> Function:
    if isinstance(f, Function):
        return f
    graph, formals = _trace_function(f)
    captured = [argument for argument in graph.arguments if argument not in formals]
    outside = closed_over(graph._root, formals, captured) if captured else []
    if make_block:
        actuals = {v: placeholder(name=v.name) if v.is_placeholder else v for v in formals}
        if outside or not all(formal.is_placeholder for formal in formals):
            graph = as_block(graph, [*actuals.items(), *((v, v) for v in outside)], op_name or "", name or "")
        else:
            graph = _create_block(graph._root, actuals, op_name or "", name or "")
    elif [argument for argument in graph.arguments if argument in formals] != formals:
        # A walk of the graph orders its arguments, and clones and files must keep Python's order too.
        routed = dict(zip(formals, _route_through_block(formals), strict=True))
        graph = graph._copy(CloneMethod.share, {**routed, **{v: v for v in outside}})
    graph._captured = frozenset(captured)
    return graph


Function._from_python = _from_python


def BlockFunction(op_name: str, name: str) -> Callable[[Callable[..., Any]], Function]:
    """A decorator like `Function` whose result is one node.

    Args:
        op_name: The block's `op_name`.
        name: The block's name.

    Returns:
        A decorator for a Python function of variables.
    """
    return lambda function: _from_python(function, True, op_name, name)
