"""The structure of a version 1 file: a list of nodes, the inputs of each, and groups of nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from cntk_layers.formats.v1 import images, leaves, operators, sequences  # noqa: F401 (they fill NODE_TYPES)
from cntk_layers.formats.v1.registry import NODE_TYPES, Builder, NodeHeader
from cntk_layers.formats.v1.stream import DTYPES_BY_SIZE, ByteStream, encode_string

SIGNATURE = encode_string("BCN")
NEWEST_VERSION = 31

_PRECISIONS: dict[str, type[np.floating]] = {"float": np.float32, "double": np.float64}
_FIRST_MATRIX = re.compile(b"[ds]" + encode_string("BMAT") + b"(.)", re.DOTALL)
_CONVERTED_NAME = re.compile(r"__v2libuid__(.*?)__v2libname__(.*)", re.DOTALL)
# Group -> whether its members are outputs of the model. The order is the file's.
_GROUPS = {
    "FeatureNodes": False,
    "LabelNodes": False,
    "CriterionNodes": True,
    "CriteriaNodes": True,
    "NodesReqMultiSeqHandling": False,
    "EvalNodes": True,
    "OutputNodes": True,
    "PairNodes": False,
}


@dataclasses.dataclass(eq=False)
class NetworkNode:
    """A node of the file, whose payload is bound into `build`."""

    type_name: str
    stored_name: str
    header: NodeHeader
    build: Builder
    inputs: list[NetworkNode] = dataclasses.field(default_factory=list, repr=False)
    is_in_output_group: bool = False


@contextlib.contextmanager
def attribute_errors_to_node(type_name: str, stored_name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"node {stored_name!r:.100} of type {type_name}: {error}") from error


def parse_network(data: bytes) -> list[NetworkNode]:
    """The nodes of a file, linked to their inputs. Raises `ValueError` with a cause that follows the file's name."""
    stream, version = ByteStream(data), 1
    stream.expect_marker("BCN")
    if stream.accept_marker("BVersion"):
        version = stream.read_u64()
        stream.expect_marker("EVersion")
    if not 1 <= version <= NEWEST_VERSION:
        raise ValueError(f"its BrainScript model version is {version}; CNTK 2.7 reads 1 to {NEWEST_VERSION}")
    file_dtype = _detect_precision(data) if version < 7 else None
    node_count = stream.read_u64()
    stream.expect_marker("BNodeList")
    nodes = stream.read_items(lambda: _read_node(stream, version, file_dtype), node_count)
    stream.expect_marker("ENodeList")
    table = _NodeTable(nodes)
    _read_relations(stream, table, node_count)
    _read_groups(stream, table)
    stream.expect_marker("ECN")
    for node in nodes:
        if len(node.inputs) not in NODE_TYPES[node.type_name].operand_counts:
            raise ValueError(f"it is corrupt: {node.type_name} {node.stored_name!r:.100} has {len(node.inputs)} inputs")
    return nodes


def _detect_precision(data: bytes) -> type[np.floating]:
    """Before version 7, all nodes have the element type of the first matrix."""
    match = _FIRST_MATRIX.search(data)
    return DTYPES_BY_SIZE.get(ord(match[1]), np.float32) if match else np.float32


def _read_node(stream: ByteStream, version: int, dtype: type[np.floating] | None) -> NetworkNode:
    if dtype is None:
        precision = stream.read_string()
        if precision not in _PRECISIONS:
            raise ValueError(f"a node has the precision {precision!r:.40}; only 'float' and 'double' are supported")
        dtype = _PRECISIONS[precision]
    type_name, stored_name = stream.read_string(), stream.read_string()
    if type_name not in NODE_TYPES:
        # Payloads have no length field, so the node cannot be skipped.
        raise ValueError(f"node {stored_name!r:.100} has the type {type_name!r:.60}, which is not supported")
    converted_name = _CONVERTED_NAME.fullmatch(stored_name)
    uid, name = converted_name.groups() if converted_name else ("", stored_name)
    header = NodeHeader(version, dtype, name, uid)
    with attribute_errors_to_node(type_name, stored_name):
        return NetworkNode(type_name, stored_name, header, NODE_TYPES[type_name].read_payload(stream, header))


class _NodeTable:
    """Finds nodes by name, ignoring case."""

    def __init__(self, nodes: list[NetworkNode]) -> None:
        self._nodes: dict[str, NetworkNode] = {}
        for node in nodes:
            if self._nodes.setdefault(node.stored_name.lower(), node) is not node:
                raise ValueError(f"it is corrupt: two nodes are named {node.stored_name!r:.100}")

    def get_node(self, name: str) -> NetworkNode:
        if name.lower() not in self._nodes:
            raise ValueError(f"it is corrupt: the node {name!r:.100} is missing")
        return self._nodes[name.lower()]


def _read_relations(stream: ByteStream, table: _NodeTable, node_count: int) -> None:
    stream.expect_marker("BRelation")
    for _ in range(node_count):
        node = table.get_node(stream.read_string())
        node.inputs = list(map(table.get_node, stream.read_list(stream.read_string)))
    stream.expect_marker("ERelation")


def _read_groups(stream: ByteStream, table: _NodeTable) -> None:
    stream.expect_marker("BRootNodes")
    for group, has_outputs in _GROUPS.items():
        if not stream.accept_marker(f"B{group}"):
            continue
        names = stream.read_list(stream.read_string)
        if names and group == "PairNodes":
            raise ValueError("it has PairNodes, which are not supported")
        for name in names if has_outputs else ():
            table.get_node(name).is_in_output_group = True
        stream.expect_marker(f"E{group}")
    stream.expect_marker("ERootNodes")
