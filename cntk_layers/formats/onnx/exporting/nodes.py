"""Collects ONNX nodes and initializers under unique names."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, helper

from cntk_layers.formats.onnx.exporting.tensors import Tensor

#: A tensor, its name, or the value of a constant.
Operand = Tensor | str | float | Sequence[int] | np.ndarray
#: (states, one step of each scanned tensor) -> (next states, one step of each output).
ScanBody = Callable[[list[str], list[str]], tuple[list[str], list[str]]]


def get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class NodeBuilder(abc.ABC):
    """`builder.Add(x, 1.0)` adds a node and returns the name of its output.

    A float operand has the element type `dtype`; an int or a list of ints is int64.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, np.ndarray] = {}
        self._constant_names: dict[tuple[np.dtype, tuple[int, ...], bytes], str] = {}
        self._name_counts: Counter[str] = Counter()

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The element type of the nodes that are being added."""

    def reserve_name(self, prefix: str) -> str:
        """`prefix`, with a numeric suffix if that name is in use."""
        name = prefix
        while self._name_counts[name]:
            name = f"{prefix}_{self._name_counts[prefix]}"
            self._name_counts[prefix] += 1
        self._name_counts[name] += 1
        return name

    def get_name(self, operand: Operand) -> str:
        if isinstance(operand, (str, Tensor)):
            return operand if isinstance(operand, str) else operand.name
        array = np.asarray(operand, self.dtype if isinstance(operand, float) else getattr(operand, "dtype", np.int64))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constant_names:
            self._constant_names[key] = self.reserve_name("constant")
            self.initializers[self._constant_names[key]] = array
        return self._constant_names[key]

    def add_node(self, op_type: str, operands: Sequence[Operand], output_count: int, **attributes: Any) -> list[str]:
        inputs = list(map(self.get_name, operands))
        outputs = [self.reserve_name(op_type) for _ in range(output_count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return outputs

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.add_node(op_type, operands, 1, **attributes)[0]

    def add_scan(
        self,
        build_body: ScanBody,
        initial_states: Sequence[str],
        scanned: Sequence[tuple[str, int]],
        is_reversed: bool = False,
    ) -> tuple[list[str], list[str]]:
        """A `Scan` node along axis 1 of each (name, rank) in `scanned`. Returns final states and stacked outputs."""
        states = [self.reserve_name("state") for _ in initial_states]
        steps = [self.reserve_name("step") for _ in scanned]
        outer_nodes, self.nodes = self.nodes, []
        next_states, step_outputs = build_body(states, steps)
        # Each output of a subgraph needs a node of its own inside it.
        results = [self.Identity(name) for name in (*next_states, *step_outputs)]
        inputs, outputs = ([*map(helper.make_empty_tensor_value_info, names)] for names in (states + steps, results))
        body = helper.make_graph(prune_nodes(self.nodes, results)[0], self.reserve_name("body"), inputs, outputs)
        self.nodes = outer_nodes
        attributes: dict[str, Any] = {"body": body, "num_scan_inputs": len(scanned)}
        for kind, count in (("input", len(scanned)), ("output", len(step_outputs))):
            if count:
                attributes |= {f"scan_{kind}_axes": [1] * count, f"scan_{kind}_directions": [int(is_reversed)] * count}
        # A Scan over zero steps crashes ONNX Runtime, so it then runs over one step of zeros.
        width = self.Shape(scanned[0][0], start=1, end=2)
        nonempty = [self.resize_steps(name, rank, self.Max(width, 1)) for name, rank in scanned]
        names = self.add_node("Scan", [*initial_states, *nonempty], len(results), **attributes)
        return names[: len(states)], [self.Slice(name, [0], width, [1]) for name in names[len(states) :]]

    def pad_trailing(
        self, x: Operand, leading_count: int, before: Sequence[int], after: Sequence[int], value: float = 0.0
    ) -> str:
        """Pad the axes after the first `leading_count`. ONNX Runtime's optimizer mishandles Pad's `axes` input."""
        return self.Pad(x, [*[0] * leading_count, *before, *[0] * leading_count, *after], value)

    def resize_steps(self, x: Operand, rank: int, width: str) -> str:
        """`x`, which has `rank` axes, with padding added or removed so that it has `width` steps."""
        missing_count = self.Sub(width, self.Shape(x, start=1, end=2))
        return self.Pad(x, self.concat_sizes([0] * (rank + 1), missing_count, [0] * (rank - 2)))

    def cast(self, x: Operand, dtype: DTypeLike | None = None) -> str:
        return self.Cast(x, to=get_element_type(dtype or self.dtype))

    def concat_sizes(self, *sizes: Operand) -> str:
        """One shape tensor from several."""
        return self.Concat(*(part for part in sizes if not isinstance(part, (list, tuple)) or part), axis=0)

    def insert_axes(self, x: Operand, index: int, count: int) -> str:
        """`x` with `count` axes of size 1 inserted at `index`."""
        return self.Unsqueeze(x, list(range(index, index + count))) if count > 0 else self.get_name(x)

    def reshape_trailing(self, x: Operand, leading_count: int, sizes: Sequence[int]) -> str:
        """`x` with new sizes after its first `leading_count` axes."""
        if sum(size < 0 for size in sizes) > 1:
            raise ValueError("it has more than one free dimension")
        return self.Reshape(x, [0] * leading_count + [max(size, -1) for size in sizes])


def prune_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that `outputs` depend on, and the names of the tensors that they use."""
    used_names, live_nodes = set(outputs), []
    for node in reversed(nodes):
        if not used_names.isdisjoint(node.output):
            live_nodes.append(node)
            used_names.update(_list_inputs(node))
    return live_nodes[::-1], used_names


def _list_inputs(node: NodeProto) -> list[str]:
    """Includes the tensors that its subgraphs read."""
    inner_nodes = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for inner in inner_nodes for name in _list_inputs(inner))]
