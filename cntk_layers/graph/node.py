"""The vertices of a graph, and walks over them."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from cntk_layers.graph.op import COMBINE, Op, RowClass
from cntk_layers.graph.types import Type
from cntk_layers.graph.variable import Variable, make_variable, new_uid

#: The arguments of the Python functions that are being turned into graphs right now.
open_formals: contextvars.ContextVar[frozenset[Variable]] = contextvars.ContextVar("open_formals", default=frozenset())


@dataclasses.dataclass(frozen=True, eq=False)
class NameScope:
    """Identifies one named composite layer. Two layers may have equal names."""

    name: str


@dataclasses.dataclass
class Body:
    """What a block computes. `formals` stand for the last inputs of its node; the first are captured variables."""

    op_name: str
    root: Node
    formals: list[Variable]


@dataclasses.dataclass(eq=False)
class OpenOp(Op):
    """An op whose outputs users' code describes, each with its own name, element type and dynamic axes."""

    #: (node, inference level as for `Op.guess`) -> a variable like each output.
    describe: Callable[[Node, int], Sequence[Variable]] = dataclasses.field(kw_only=True)


class Node:
    """One application of an op. Users see it through a `Function`."""

    view: ClassVar[Callable[[Node], Any]]
    #: The named composite layers that it belongs to, outermost first.
    name_scopes: tuple[NameScope, ...] = ()
    #: How many `open_formals` there were at its creation; a nested Python function has more than its caller.
    trace_depth = 0

    def __init__(
        self,
        op: Op,
        inputs: Iterable[Variable],
        attributes: dict[str, Any] | None = None,
        name: str = "",
        body: Body | None = None,
    ) -> None:
        self.op, self.inputs, self.attributes, self.name, self.body = op, list(inputs), attributes or {}, name, body
        self.uid = new_uid(op.name)
        self.custom_attributes: dict[str, Any] = {}
        self.trace_depth = len(open_formals.get())
        self._function: Any = None
        count = len(body.root.outputs) if body else op.arity(**self.attributes) if op.arity else 1
        self._outputs = [] if op is COMBINE else [self._new_output(index, name) for index in range(count)]

    def _new_output(self, index: int, name: str) -> Variable:
        output = make_variable("Output", Type(), name, uid=f"{self.uid}_Output_{index}")
        output._node = self
        return output

    @property
    def outputs(self) -> list[Variable]:
        return self.inputs if self.op is COMBINE else self._outputs

    @property
    def op_name(self) -> str:
        return self.body.op_name if self.body else self.op.name

    @property
    def label(self) -> str:
        """How errors name this node, after the named composite layers around it."""
        own = f"{self.op_name} '{self.name}'" if self.name else self.op_name
        scopes = [f"'{scope.name}'" for scope in self.name_scopes]
        return " > ".join(scopes if self.named_scope else [*scopes, own])

    @property
    def named_scope(self) -> NameScope | None:
        """The scope of the composite layer whose output this node names, or None for any other node."""
        if self.op.name in ("NoOp", "Combine") and self.name_scopes and self.name_scopes[-1].name == self.name:
            return self.name_scopes[-1]
        return None

    @property
    def captured(self) -> list[Variable]:
        """The parameters and constants that a block's body uses directly."""
        return self.inputs[: len(self.inputs) - len(self.body.formals)] if self.body else []

    @property
    def bindings(self) -> list[tuple[Variable, Variable]]:
        """A block's formal arguments, each with the outer variable that it stands for."""
        formals = self.body.formals if self.body else []
        return list(zip(formals, self.inputs[len(self.inputs) - len(formals) :], strict=True))

    @property
    def function(self) -> Any:
        """The primitive `Function` for this node."""
        if self._function is None:
            self._function = Node.view(self)
        return self._function


def walk(root: Node, python_order: bool = False) -> Iterator[Node | Variable]:
    """Leaves as first met, and nodes once their inputs are done, depth first. Blocks are not entered.

    `times` shows its right operand first, as CNTK does, unless `python_order` is set.
    """

    def operands(node: Node) -> Iterator[Variable]:
        return reversed(node.inputs) if node.op.reversed_operands and not python_order else iter(node.inputs)

    seen: set[Node | Variable] = {root}
    stack = [(root, operands(root))]
    while stack:
        node, remaining = stack[-1]
        for variable in remaining:
            item = variable._node or variable
            if item in seen:
                continue
            seen.add(item)
            if isinstance(item, Node):
                stack.append((item, operands(item)))
                break
            yield item
        else:
            stack.pop()
            yield node


def nodes(root: Node) -> list[Node]:
    return [item for item in walk(root) if isinstance(item, Node)]


def deep_nodes(root: Node) -> list[Node]:
    """The nodes below `root`, then those inside its blocks."""
    graph = nodes(root)
    for node in graph:
        graph.extend(nodes(node.body.root) if node.body else ())
    return graph


def leaves(root: Node, python_order: bool = False) -> list[Variable]:
    return [item for item in walk(root, python_order) if isinstance(item, Variable)]


def has_undelayed_cycle(root: Node) -> bool:
    """Whether some value below `root` depends on itself at the same time step."""
    variables = [output for node in nodes(root) for output in node._outputs]
    return any(
        len(group) > 1 or group[0] in _list_undelayed_operands(group[0])
        for group in components(variables, _list_undelayed_operands)
    )


def _list_undelayed_operands(variable: Variable) -> list[Variable]:
    node = variable._node
    if node is None:
        return []
    if node.body is None:
        return node.inputs[1:] if node.op.rows is RowClass.DELAY else node.inputs
    inner_output = node.body.root.outputs[node.outputs.index(variable)]
    reached = {v for group in components([inner_output], _list_undelayed_operands) for v in group}
    return [actual for formal, actual in node.bindings if formal in reached]


def consumers_in(graph: Iterable[Node]) -> dict[Variable, list[Node]]:
    consumers: dict[Variable, list[Node]] = {}
    for node in graph:
        for variable in node.inputs:
            consumers.setdefault(variable, []).append(node)
    return consumers


def components(roots: Iterable[Any], operands: Callable[[Any], Sequence[Any]]) -> list[list[Any]]:
    """Strongly connected components, each after all that it depends on (Tarjan, without recursion)."""
    index: dict[Any, int] = {}
    lowest: dict[Any, int] = {}
    unassigned: list[Any] = []
    groups: list[list[Any]] = []
    for root in roots:
        stack = [] if root in index else [(root, iter(operands(root)))]
        while stack:
            item, remaining = stack[-1]
            if item not in index:
                index[item] = lowest[item] = len(index)
                unassigned.append(item)
            for operand in remaining:
                if operand not in index:
                    stack.append((operand, iter(operands(operand))))
                    break
                if operand in lowest:
                    lowest[item] = min(lowest[item], index[operand])
            else:
                stack.pop()
                if lowest[item] < index[item]:
                    parent = stack[-1][0]
                    lowest[parent] = min(lowest[parent], lowest[item])
                    continue
                members = []
                while item in lowest:
                    members.append(unassigned.pop())
                    del lowest[members[-1]]
                groups.append(members)
    return groups
