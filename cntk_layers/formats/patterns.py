"""Graphs of CNTK's primitives. Saving writes them as decompositions; loading matches them as patterns.

Operands and attributes are in Python's order and under our names, as `primitives.FIELDS` decodes them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cntk_layers.graph.types import Shape, Type


class Argument(NamedTuple):
    """An operand of the node that a decomposition replaces."""

    operand_index: int
    type: Type = Type()

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def rank(self) -> int | None:
        return None if self.type.shape is None else len(self.type.shape)


class Wildcard(NamedTuple):
    """In a pattern: any attribute, all of a node's attributes, or, as an operand, any scalar constant."""

    name: str


@dataclasses.dataclass(eq=False)
class PatternNode:
    """One primitive. An operand is an `Argument`, a `PatternNode`, an `Output` or a number."""

    op: str
    operands: tuple[Any, ...]
    attributes: Any


class Output(NamedTuple):
    """One of a node's several outputs."""

    node: PatternNode
    output_index: int


class Block(NamedTuple):
    """A decomposition that a file stores as one node. `attributes` are as stored, and only describe it."""

    op_name: str
    body: PatternNode
    attributes: Mapping[str, Any] = {}


def make_node(op: str, /, *operands: Any, **attributes: Any) -> PatternNode:
    return PatternNode(op, operands, attributes)


class FoldRule(NamedTuple):
    """`build` creates our node from placeholders for a pattern's arguments and the values of its wildcards."""

    pattern: PatternNode
    build: Callable[..., Any]


#: Our op -> a function of its `Argument`s and attributes that returns a `PatternNode` or a `Block`.
DECOMPOSITIONS: dict[str, Callable[..., PatternNode | Block]] = {}
#: A block's op name, or None and a bare primitive -> what it may fold into, in priority order.
FOLD_RULES: dict[str | tuple[None, str], list[FoldRule]] = {}

X, Y, Z = Argument(0), Argument(1), Argument(2)


def register_decomposition(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register how an op of ours is saved, if not as the primitive of its name."""

    def register(decompose: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS[op.name] = decompose
        return decompose

    return register


def register_fold(*patterns: PatternNode | Block) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register what these patterns load as. The function returns None to decline a match."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        for pattern in patterns:
            if isinstance(pattern, Block):
                FOLD_RULES.setdefault(pattern.op_name, []).append(FoldRule(pattern.body, build))
            else:
                # A larger pattern is registered after the primitive at its root, and must be tried first.
                FOLD_RULES.setdefault((None, pattern.op), []).insert(0, FoldRule(pattern, build))
        return build

    return register


def make_primitive_pattern(op: str, *operands: Any) -> PatternNode:
    """The pattern of one primitive, whose attributes all become keyword arguments."""
    return PatternNode(op, operands or (...,), Wildcard("**"))
