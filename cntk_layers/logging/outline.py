"""A model as a list of entries: what its table, its drawing and its TensorBoard graph all show."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from cntk_layers.graph.function import combine
from cntk_layers.graph.node import Node, components, walk
from cntk_layers.graph.op import COMBINE, RowClass
from cntk_layers.graph.types import Type
from cntk_layers.graph.variable import StoredVariable, Variable
from cntk_layers.ops.flow import NO_OP

_MAX_NAME_LENGTH = 60


@dataclasses.dataclass(eq=False)
class OutlineEntry:
    """An input, an op or a folded block."""

    kind: str
    name: str
    outputs: list[Variable]
    #: The names of the named composite layers and opened blocks around it, outermost first.
    scope: tuple[str, ...] = ()
    sources: list[OutlineEntry] = dataclasses.field(default_factory=list)
    parameters: list[Variable] = dataclasses.field(default_factory=list)
    is_input: bool = False
    is_delay: bool = False

    @property
    def path(self) -> str:
        """The scope and the name."""
        return "/".join(filter(None, (*self.scope, self.name)))

    @property
    def types(self) -> str:
        """The outputs' dynamic axes and shapes."""
        return ", ".join(_format_type(output._type) for output in self.outputs)


def escape_name(name: str) -> str:
    """A user's name on one line of bounded length, with control characters spelt out."""
    short = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 3] + "..."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in short)


def _format_type(type_: Type) -> str:
    axes, _, shape = str(type_).rpartition(", [")
    return f"{escape_name(axes)} ({shape[:-1]}){' sparse' if type_.sparse else ''}" if type_.shape is not None else "?"


def count_values(parameters: Iterable[Variable]) -> int | None:
    """How many numbers the parameters hold, or None while a shape is still to be inferred."""
    shapes = [parameter.shape for parameter in parameters]
    return None if any(size < 0 for shape in shapes for size in shape) else sum(map(math.prod, shapes))


def get_root(model: Any) -> Node:
    """The node that computes a function's or a variable's outputs."""
    return combine(model)._root if isinstance(model, (Variable, list, tuple)) else model._root


def build_outline(model: Any, depth: int = 0) -> list[OutlineEntry]:
    """The entries of a model, inputs first. Blocks are opened `depth` levels deep; -1 opens all."""
    entries, operands, aliases = _collect_entries(get_root(model), depth)
    producers = {output: entry for entry in entries for output in entry.outputs}
    for entry, variables in operands.items():
        for variable in variables:
            while variable in aliases:
                variable = aliases[variable]
            if variable.is_parameter:
                entry.parameters.append(variable)
            elif variable in producers:
                entry.sources.append(producers[variable])
        entry.parameters = list(dict.fromkeys(entry.parameters))
    position = {entry: index for index, entry in enumerate(entries)}
    groups = components(sorted(entries, key=lambda entry: not entry.is_input), lambda entry: entry.sources)
    group_of = {entry: index for index, members in enumerate(groups) for entry in members}
    read_outside = {source for entry in entries for source in entry.sources if group_of[source] != group_of[entry]}
    ordered = [entry for group in groups for entry in _fold_loop(sorted(group, key=position.__getitem__), read_outside)]
    for entry in ordered:
        entry.sources = list(dict.fromkeys(entry.sources))
    return ordered


def _collect_entries(
    root: Node, depth: int
) -> tuple[list[OutlineEntry], dict[OutlineEntry, list[Variable]], dict[Variable, Variable]]:
    """The entries, the operands of each, and what the variables at the edges of opened blocks stand for."""
    entries: list[OutlineEntry] = []
    operands: dict[OutlineEntry, list[Variable]] = {}
    aliases: dict[Variable, Variable] = {}
    opened: Counter[Any] = Counter()
    stack: list[tuple[Any, tuple[str, ...], int]] = [(walk(root, python_order=True), (), depth)]
    while stack:
        items, scope, remaining = stack[-1]
        item = next(items, None)
        if isinstance(item, Node):
            scope += tuple(escape_name(name_scope.name) for name_scope in item.name_scopes)
        if item is None:
            stack.pop()
        elif isinstance(item, Variable):
            if not isinstance(item, StoredVariable) and item not in aliases:
                entries.append(OutlineEntry(item._kind, escape_name(item.name), [item], is_input=True))
        elif item.body and (remaining or set(item.body.root.outputs) <= set(item.body.formals)):
            # A block that only passes its arguments on is not worth an entry.
            aliases.update(item.bindings)
            aliases.update(zip(item.outputs, item.body.root.outputs, strict=True))
            title = escape_name(item.name or item.op_name)
            opened[scope, title] += 1
            title += f" {opened[scope, title]}" * (opened[scope, title] > 1)
            stack.append((walk(item.body.root, python_order=True), (*scope, title), remaining - 1))
        elif item.op is NO_OP and _is_redundant_alias(item):
            aliases[item.outputs[0]] = item.inputs[0]
        elif item.op is not COMBINE:
            kind = "Alias" if item.op is NO_OP else escape_name(item.op_name)
            entry = OutlineEntry(kind, "" if item.named_scope else escape_name(item.name), item.outputs, scope)
            entry.is_delay = item.op.rows is RowClass.DELAY
            entries.append(entry)
            operands[entry] = item.inputs
    return entries, operands, aliases


def _is_redundant_alias(alias: Node) -> bool:
    """Whether it names a composite layer whose other entries show that name."""
    producer = alias.inputs[0]._node
    return producer is not None and alias.named_scope in producer.name_scopes


def _fold_loop(members: list[OutlineEntry], read_outside: set[OutlineEntry]) -> list[OutlineEntry]:
    """A loop of one cell and its delays, as `Recurrence` makes, is one entry."""
    cells = [entry for entry in members if not entry.is_delay]
    delays = [entry for entry in members if entry.is_delay]
    if len(cells) != 1 or not delays or read_outside.intersection(delays):
        return members
    (cell,) = cells
    cell.kind += ", recurrent" if delays[0].kind == "PastValue" else ", recurrent backwards"
    cell.sources = [source for entry in (cell, *delays) for source in entry.sources if source not in members]
    cell.parameters = list(dict.fromkeys(parameter for entry in members for parameter in entry.parameters))
    return cells
