"""Copies of graphs, and edits of them in place."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping

from cntk_layers.graph.inference import infer, infer_downstream
from cntk_layers.graph.node import Body, NameScope, Node, consumers_in, has_undelayed_cycle, leaves, nodes
from cntk_layers.graph.op import COMBINE
from cntk_layers.graph.seeds import choose_seed
from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.variable import Constant, StoredVariable, Variable, make_variable


class CloneMethod(enum.Enum):
    """What a clone does with parameters: `share` them, `clone` them, or `freeze` copies into constants."""

    share = "share"
    clone = "clone"
    freeze = "freeze"


def clone_graph(
    root: Node,
    method: CloneMethod,
    substitutions: Mapping[Variable, Variable],
    *,
    rebased: Collection[Variable] = (),
    reseed: bool = True,
) -> Node:
    """A copy of the graph below `root`, cut off at the substituted variables.

    Args:
        rebased: The keys of `substitutions` whose replacements are rebuilt on the copy, if they read anything that
            is copied. A replacement that reads a value downstream of its key thereby forms a recurrence.
        reseed: Whether random ops whose seed was chosen automatically get new seeds.
    """
    if any(output in substitutions for output in root._outputs):
        root = Node(COMBINE, root.outputs)
    copier = _GraphCopier(method, substitutions, reseed)
    with storage_lock:
        copies = copier.copy_graph(root, rebased)
    if copier.rebased:
        if has_undelayed_cycle(copies[0]) or (_has_arguments(root) and not _has_arguments(copies[0])):
            # That is no recurrence: the caller applies the graph to its own result.
            return clone_graph(root, method, substitutions, reseed=reseed)
        copier.copy_types()
    infer(copies)
    return copies[0]


def _has_arguments(root: Node) -> bool:
    return not all(isinstance(leaf, StoredVariable) for leaf in leaves(root))


def closed_over(root: Node, arguments: Collection[Variable], captured: Collection[Variable]) -> list[Variable]:
    """The values that a nested function takes from outside: computed from `captured` leaves, not from `arguments`."""
    graph = nodes(root)
    consumers = consumers_in(graph)

    def find_downstream(sources: Iterable[Variable]) -> set[Variable]:
        pending = list(sources)
        reached = set(pending)
        while pending:
            new_outputs = {v for node in consumers.get(pending.pop(), ()) for v in node._outputs} - reached
            reached |= new_outputs
            pending.extend(new_outputs)
        return reached

    inside = find_downstream(arguments)
    outside = find_downstream(captured) - inside
    users = [node for node in graph if node is root or not inside.isdisjoint(node._outputs)]
    return list(dict.fromkeys(v for node in users for v in node.inputs if v in outside))


class _GraphCopier:
    """Copies one graph. The copies' output types are left to inference."""

    def __init__(self, method: CloneMethod, substitutions: Mapping[Variable, Variable], reseed: bool) -> None:
        self._method, self._substitutions, self._reseed = method, substitutions, reseed
        self._copies: dict[Variable, Variable] = {}
        # A layer that has parameters of its own is another layer.
        self._copy_scope = functools.cache(lambda old: old if method is CloneMethod.share else NameScope(old.name))
        #: The keys of the substitutions whose replacements were rebuilt on the copy.
        self.rebased: list[Variable] = []

    def copy_graph(self, root: Node, rebased: Collection[Variable] = ()) -> list[Node]:
        """The new nodes, with the copy of `root` first."""
        graph, operands = _collect_graph(root, lambda variable: variable not in self._substitutions)
        for leaf in operands:
            if leaf._node is None and leaf not in self._substitutions:
                self._copies[leaf] = _copy_leaf(leaf, self._method)
        self.rebased = [key for key in operands if key in rebased and self._reads_copied(key, graph)]
        replacement_graph = self._collect_replacements(graph) if self.rebased else []
        resolvers = dict.fromkeys(graph, self._substitute) | dict.fromkeys(replacement_graph, self._get_copy)
        copies = [self._copy_node(node, resolve) for node, resolve in resolvers.items()]
        for (node, resolve), copy in zip(resolvers.items(), copies, strict=True):
            copy.inputs = list(map(resolve, node.inputs))
            if node.body:
                count = len(node.captured)
                copy.inputs[:count] = sorted(copy.inputs[:count], key=lambda v: not isinstance(v, StoredVariable))
        return copies

    def copy_types(self) -> None:
        """Start inference from the original types if no substitution changes one: a new cycle may have no other."""
        if all(old._type[:3] == new._type[:3] for old, new in self._substitutions.items()):
            for original, copy in self._copies.items():
                copy._type = original._type

    def _get_copy(self, variable: Variable) -> Variable:
        return self._copies.get(variable, variable)

    def _substitute(self, variable: Variable) -> Variable:
        if variable not in self._substitutions:
            return self._get_copy(variable)
        replacement = self._substitutions[variable]
        return self._get_copy(replacement) if variable in self.rebased else replacement

    def _reads_copied(self, key: Variable, graph: Collection[Node]) -> bool:
        replacement = self._substitutions[key]
        _, operands = _collect_graph(Node(COMBINE, [replacement]), lambda variable: variable._node not in graph)
        return any(v._node in graph or self._get_copy(v) is not v for v in operands)

    def _collect_replacements(self, graph: Collection[Node]) -> list[Node]:
        """The nodes that only rebased replacements use. Inputs that only they read stay, for callers to feed."""
        roots = Node(COMBINE, [self._substitutions[key] for key in self.rebased])
        replacement_graph, operands = _collect_graph(roots, lambda variable: variable._node not in graph)
        for leaf in operands:
            if isinstance(leaf, StoredVariable) and leaf not in self._copies:
                self._copies[leaf] = _copy_leaf(leaf, self._method)
        return list(replacement_graph)[1:]

    def _copy_node(self, node: Node, resolve: Callable[[Variable], Variable]) -> Node:
        body = None
        if node.body:
            # Captured variables that become computed values must enter the block as arguments.
            inner = {v: resolve(v) for v in node.captured}
            inner.update({v: _create_formal(v) for v in node.captured if not isinstance(inner[v], StoredVariable)})
            inner.update({formal: _create_formal(formal) for formal in node.body.formals})
            body_root = _GraphCopier(self._method, inner, self._reseed).copy_graph(node.body.root)[0]
            body = Body(node.body.op_name, body_root, [v for v in inner.values() if v.is_placeholder])
        attributes = dict(node.attributes)
        if self._reseed and attributes.get("auto_seed"):
            attributes["rng_seed"] = choose_seed(None)
        copy = Node(node.op, (), attributes, node.name, body)
        copy.custom_attributes = dict(node.custom_attributes)
        copy.name_scopes = tuple(map(self._copy_scope, node.name_scopes))
        for output, output_copy in zip(node._outputs, copy._outputs, strict=True):
            output_copy._name = output._name
            self._copies[output] = output_copy
        return copy


def _collect_graph(root: Node, follows: Callable[[Variable], bool]) -> tuple[dict[Node, None], dict[Variable, None]]:
    """Ordered sets of the nodes that `root` reaches through the variables that `follows` accepts, and their inputs."""
    graph: dict[Node, None] = {root: None}
    operands: dict[Variable, None] = {}
    queue = [root]
    for node in queue:
        for variable in node.inputs:
            operands[variable] = None
            if variable._node and variable._node not in graph and follows(variable):
                graph[variable._node] = None
                queue.append(variable._node)
    return graph, operands


def _create_formal(variable: Variable) -> Variable:
    return make_variable("Placeholder", variable._type, variable.name, True)


def _copy_leaf(leaf: Variable, method: CloneMethod) -> Variable:
    if not isinstance(leaf, StoredVariable):
        return make_variable(leaf._kind, leaf._type, leaf.name, leaf.needs_gradient)
    if method is CloneMethod.share:
        return leaf
    return leaf._copy(Constant if method is CloneMethod.freeze else type(leaf))


def replace_in_place(root: Node, substitutions: Mapping[Variable, Variable]) -> None:
    """Bind placeholders below `root`. Binding one to an output of the same graph closes a loop."""
    unused = set(substitutions) - set(leaves(root))
    if unused or not all(variable.is_placeholder for variable in substitutions):
        invalid = next(iter(unused or (v for v in substitutions if not v.is_placeholder)))
        raise ValueError(f"{invalid} is not a placeholder of {root.label}")
    changed = [node for node in nodes(root) if any(variable in substitutions for variable in node.inputs)]
    previous = [node.inputs for node in changed]
    for node in changed:
        node.inputs = [substitutions.get(variable, variable) for variable in node.inputs]
    try:
        infer_downstream(changed, nodes(root))
    except Exception:
        for node, inputs in zip(changed, previous, strict=True):
            node.inputs = inputs
        raise
