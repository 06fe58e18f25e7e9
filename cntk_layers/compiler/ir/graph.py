"""Dissolves blocks, and orders what is left into instructions and loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from cntk_layers.graph.function import Function
from cntk_layers.graph.node import Node, components
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.variable import StoredVariable, Variable

# A random op's seed is an argument of the executable.
_RUNTIME_ATTRIBUTES = ("rng_seed", "rng_offset", "auto_seed")


@dataclasses.dataclass(eq=False)
class Instruction:
    """A node outside any block."""

    op: Op
    inputs: list[Variable]
    outputs: list[Variable]
    attributes: dict[str, Any]
    #: The enclosing blocks and the node, as errors and profiles name it.
    label: str
    node: Node | None = None
    #: Whether its matmuls must not round their operands, as TF32 does.
    requires_full_precision: bool = False

    @property
    def state(self) -> dict[str, Any]:
        """The node's own attributes, where a random op's position is kept between calls."""
        return self.node.attributes if self.node else self.attributes

    @property
    def reads(self) -> list[Variable]:
        """The inputs whose values it needs."""
        return [v for index, v in enumerate(self.inputs) if index not in self.op.references]

    def compute_key(self) -> Hashable:
        """Return everything besides the operands that its lowering depends on."""
        attributes = {name: value for name, value in self.attributes.items() if name not in _RUNTIME_ATTRIBUTES}
        return self.op, self.requires_full_precision, _freeze_value(attributes)


def _freeze_value(value: object) -> Hashable:
    """Return a hashable form in which 1, 1.0 and True differ."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_freeze_value, value))
    if isinstance(value, dict):
        return _freeze_value(list(value.items()))
    return type(value), value if isinstance(value, Hashable) else object()


@dataclasses.dataclass(eq=False)
class Loop:
    """Instructions that depend on each other through delays. `body` is the rest, in the order of one time step."""

    delays: list[Instruction]
    body: list[Instruction]

    @property
    def outputs(self) -> list[Variable]:
        return [v for instruction in (*self.delays, *self.body) for v in instruction.outputs]

    @property
    def reads(self) -> list[Variable]:
        inner = set(self.outputs)
        return list(
            dict.fromkeys(v for instruction in (*self.delays, *self.body) for v in instruction.reads if v not in inner)
        )

    @property
    def has_unit_delays(self) -> bool:
        return all(delay.attributes["offset"] == 1 for delay in self.delays)

    @property
    def calls_back(self) -> bool:
        """Whether it calls Python code, which needs an active row in every time step."""
        return any(instruction.op.in_loop for instruction in self.body)

    @property
    def can_unroll(self) -> bool:
        """An unrolled time step sees only its predecessor, and may be inactive."""
        return self.has_unit_delays and not self.calls_back


class FlatGraph:
    """Every instruction that some outputs depend on."""

    def __init__(self, outputs: Sequence[Variable]) -> None:
        self.producer: dict[Variable, Instruction] = {}
        self._substitutes: dict[Variable, Variable] = {}
        self._label_prefixes: dict[Variable, str] = {}
        self._add_upstream([self._resolve(output, "") for output in outputs])
        self._outputs = outputs
        for instruction in self.list_upstream(self.outputs):
            if instruction.op.expand:
                self.replace(
                    {instruction: instruction.op.expand(instruction.inputs, self.producer, **instruction.attributes)}
                )

    @property
    def outputs(self) -> list[Variable]:
        return [self.resolve(output) for output in self._outputs]

    def _add_upstream(self, pending: list[tuple[Variable, str]]) -> None:
        while pending:
            variable, scope = pending.pop()
            node = variable._node
            if node is None or variable in self.producer:
                continue
            resolved = [self._resolve(operand, scope) for operand in node.inputs]
            op, attributes, operands = node.op, node.attributes, [v for v, _ in resolved]
            if op.specialize and all(operand._type.is_known for operand in operands):
                op, attributes = op.specialize(*(operand._type for operand in operands), **attributes)
            self.add(Instruction(op, operands, node.outputs, attributes, scope + node.label, node))
            pending.extend(resolved)

    def replace(self, replacements: Mapping[Instruction, Function]) -> None:
        """Compute these instructions' outputs by new graphs, built on variables of this one."""
        resolved = {
            instruction: [self._resolve(output, f"{instruction.label} > ") for output in replacement.outputs]
            for instruction, replacement in replacements.items()
        }
        self._add_upstream([pair for pairs in resolved.values() for pair in pairs])
        for instruction, pairs in resolved.items():
            for old, (new, scope) in zip(instruction.outputs, pairs, strict=True):
                self._substitutes[old], self._label_prefixes[old] = new, scope
                del self.producer[old]
        for other in self.producer.values() if resolved else ():
            other.inputs = [self.resolve(v) if v in self._substitutes else v for v in other.inputs]

    def add(self, instruction: Instruction) -> None:
        self.producer.update(dict.fromkeys(instruction.outputs, instruction))

    def resolve(self, variable: Variable) -> Variable:
        """The leaf or instruction output that a variable stands for."""
        return self._resolve(variable, "")[0]

    def _resolve(self, variable: Variable, scope: str) -> tuple[Variable, str]:
        while True:
            node = variable._node
            if variable in self._substitutes:
                variable, scope = self._substitutes[variable], self._label_prefixes[variable]
            elif node and node.body:
                for formal, actual in node.bindings:
                    self._substitutes[formal], self._label_prefixes[formal] = actual, scope
                variable, scope = node.body.root.outputs[node.outputs.index(variable)], f"{scope}{node.label} > "
            else:
                return variable, scope

    def _get_producers(self, variables: Iterable[Variable]) -> list[Instruction]:
        return [self.producer[v] for v in variables if v in self.producer]

    def list_upstream(self, outputs: Sequence[Variable]) -> list[Instruction]:
        """The instructions whose values or layouts the outputs need, in topological order outside loops."""
        ordered_components = components(
            self._get_producers(outputs), lambda instruction: self._get_producers(instruction.inputs)
        )
        return [instruction for component in ordered_components for instruction in component]

    def schedule(self, outputs: Sequence[Variable]) -> list[Instruction | Loop]:
        """What must run to compute the outputs, in order. Whatever a loop's state does not affect is outside it."""
        ordered_components = components(
            self._get_producers(outputs), lambda instruction: self._get_producers(instruction.reads)
        )
        return [
            self._make_loop(component) if self._is_cycle(component) else component[0]
            for component in ordered_components
        ]

    def list_outside_loops(self) -> list[Instruction]:
        return [entry for entry in self.schedule(self.outputs) if isinstance(entry, Instruction)]

    def _is_cycle(self, component: list[Instruction]) -> bool:
        return len(component) > 1 or component[0] in self._get_producers(component[0].reads)

    def _make_loop(self, component: list[Instruction]) -> Loop:
        delays = [instruction for instruction in component if instruction.op.rows is RowClass.DELAY]
        non_delays = [instruction for instruction in component if instruction.op.rows is not RowClass.DELAY]
        members = set(non_delays)
        ordered = components(
            non_delays, lambda instruction: [s for s in self._get_producers(instruction.reads) if s in members]
        )
        for part in ordered:
            if self._is_cycle(part):
                raise RuntimeError(f"{part[0].label} depends on its own output; a loop must pass through past_value")
            if part[0].op.rows is not RowClass.PER_ROW and not part[0].op.in_loop:
                raise RuntimeError(f"{part[0].label} needs all steps at once, so it cannot use a recurrence's state")
        if len({delay.op for delay in delays}) > 1:
            raise RuntimeError(f"the loop through {delays[0].label} uses both past_value and future_value")
        for delay in delays:
            if self.producer.get(delay.inputs[1]) in component:
                raise RuntimeError(f"the initial state of {delay.label} depends on its own loop")
        return Loop(delays, [part[0] for part in ordered])


def is_literal(variable: Variable) -> bool:
    """Whether `variable` is a Python number, which is inlined in the executable."""
    return isinstance(variable, StoredVariable) and variable._literal is not None


def list_instructions(entries: Iterable[Instruction | Loop]) -> list[Instruction]:
    return [
        instruction
        for entry in entries
        for instruction in ((*entry.delays, *entry.body) if isinstance(entry, Loop) else (entry,))
    ]
