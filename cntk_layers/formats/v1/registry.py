"""The table of node types. Each has a function that reads a node's payload and returns the node's builder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from cntk_layers.formats.v1.stream import ByteStream
from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import Variable

#: Takes a node's operands in the file's order. Returns a new leaf, or a function whose root is a new node.
Builder = Callable[..., Function | Variable]


@dataclasses.dataclass(frozen=True)
class NodeHeader:
    """What determines the layout and meaning of a payload, besides the node's type."""

    version: int
    dtype: type[np.floating]
    name: str
    #: Empty unless the file was converted from version 2.
    uid: str


PayloadReader = Callable[[ByteStream, NodeHeader], Builder]


class NodeType(NamedTuple):
    read_payload: PayloadReader
    operand_counts: Container[int]


NODE_TYPES: dict[str, NodeType] = {}


def register_node_type(*type_names: str, operand_counts: Container[int]) -> Callable[[PayloadReader], PayloadReader]:
    """Register the decorated payload reader under a type's current and former names."""

    def register(read_payload: PayloadReader) -> PayloadReader:
        NODE_TYPES.update(dict.fromkeys(type_names, NodeType(read_payload, operand_counts)))
        return read_payload

    return register


def register_builder(*type_names: str, operand_counts: Container[int], build: Builder) -> None:
    """Register a type that has no payload."""
    register_node_type(*type_names, operand_counts=operand_counts)(lambda stream, header: build)
