"""The IR of one time step as operations on tiles.

A tile holds `unit_count` elements of each row, in registers. Its units are divided among the thread blocks, so only a
`CrossUnitNode` needs communication. A node's operands are the indices of earlier nodes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cntk_layers.kernels.gpu.target import SLOT_COUNT
from cntk_layers.kernels.rows.statements import MatmulStatement


class TileShape(NamedTuple):
    """How the units of a tile are divided among thread blocks."""

    block_count: int
    units_per_block: int

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.units_per_block, SLOT_COUNT


@dataclasses.dataclass(frozen=True)
class TileNode:
    operands: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)


@dataclasses.dataclass(frozen=True)
class Fill(TileNode):
    """The same number in every unit, formatted by `float.hex`."""

    hex_value: str


@dataclasses.dataclass(frozen=True)
class UnitsBelow(TileNode):
    """1.0 in the units before `stop`, and 0.0 in the others."""

    stop: int


@dataclasses.dataclass(frozen=True)
class Load(TileNode):
    """For each unit, an element of an input buffer."""

    buffer: int
    offsets: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Carry(TileNode):
    """What the previous time step passed on, or zeros."""

    index: int


@dataclasses.dataclass(frozen=True)
class Apply(TileNode):
    """One of `ELEMENTWISE_RULES`."""

    primitive: str


class CrossUnitNode(TileNode):
    """A node that reads other units of its operands than its own."""


@dataclasses.dataclass(frozen=True)
class Shift(CrossUnitNode):
    """Unit n takes the operand's unit `n + offset`. It is unspecified if there is none."""

    offset: int


@dataclasses.dataclass(frozen=True)
class Broadcast(CrossUnitNode):
    """Every unit takes one unit of the operand."""

    unit: int


@dataclasses.dataclass(frozen=True)
class Reduce(CrossUnitNode):
    """Every unit takes the reduction of all units of the operand, its padding included."""

    reducer: str


@dataclasses.dataclass(frozen=True)
class Matmul(CrossUnitNode):
    """The statement's result from `first_column` on. The operands are its left side, rounded and padded with zeros.

    At full precision, they are that side's high parts, its low parts, and its high parts again.
    """

    statement: MatmulStatement
    first_column: int


@dataclasses.dataclass(frozen=True)
class TileProgram:
    unit_count: int
    nodes: Sequence[TileNode]
    #: The node that computes each `Carry` of the next time step.
    carries: Sequence[int]
    #: The nodes to store, each once.
    outputs: Sequence[int]

    def list_stages(self) -> list[dict[int, TileNode]]:
        """Group the live nodes, by index, so that each `CrossUnitNode` reads earlier stages alone."""
        stage_of_node: dict[int, int] = {}
        stages: list[dict[int, TileNode]] = [{}]
        for index in self._collect_dependencies([*self.carries, *self.outputs]):
            node = self.nodes[index]
            stage = max((stage_of_node[x] for x in node.operands), default=0) + isinstance(node, CrossUnitNode)
            if stage == len(stages):
                stages.append({})
            stage_of_node[index], stages[stage][index] = stage, node
        return stages

    def _collect_dependencies(self, roots: Iterable[int]) -> list[int]:
        live = set(roots)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].operands)
        return sorted(live)
