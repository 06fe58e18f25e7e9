"""The IR of a function of one row: small tensors as expressions over strided buffers, and statements that store them.

An expression is stored only where it must be, so that a chain of elementwise operations fuses into one loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cntk_layers.graph.types import Shape

#: The identity element of each primitive that can accumulate.
REDUCTION_IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}


class Constant(NamedTuple):
    """A number as `float.hex` formats it, so that NaN equals itself and -0.0 differs from 0.0."""

    hex_value: str

    @property
    def value(self) -> float:
        return float.fromhex(self.hex_value)


class View(NamedTuple):
    """Elements of a buffer. An axis that is broadcast or has size 1 has stride 0."""

    buffer: int
    offset: int
    strides: Shape


class Elementwise(NamedTuple):
    """One of JAX's elementwise primitives, applied to earlier nodes. Booleans are represented as 0.0 and 1.0."""

    primitive: str
    operands: tuple[int, ...]


type Node = Constant | View | Elementwise


class Tensor(NamedTuple):
    shape: Shape
    #: An index into `RowProgram.nodes`.
    node: int


class Assignment(NamedTuple):
    """Stores the value of `node` in `destination`, or accumulates it there with the primitive `reducer`."""

    shape: Shape
    destination: View
    node: int
    reducer: str | None = None

    @property
    def result_buffer(self) -> int:
        return self.destination.buffer


class MatmulStatement(NamedTuple):
    """Multiplies [row_count, depth] by a loop-invariant matrix [depth, column_count]."""

    result_buffer: int
    lhs_buffer: int
    rhs_buffer: int
    #: Whether the matrix is stored as [column_count, depth].
    is_rhs_transposed: bool
    row_count: int
    depth: int
    column_count: int
    #: Whether the operands must not be rounded to TF32.
    is_full_precision: bool


type Statement = Assignment | MatmulStatement


def get_contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))


def collect_dependencies(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The indices of `roots` and of all nodes that they depend on, in topological order."""
    visited, stack = set(), list(roots)
    while stack:
        if (index := stack.pop()) not in visited:
            visited.add(index)
            if isinstance(node := nodes[index], Elementwise):
                stack += node.operands
    return sorted(visited)


def collect_views(nodes: Sequence[Node], roots: Iterable[int]) -> list[View]:
    return [node for index in collect_dependencies(nodes, roots) if isinstance(node := nodes[index], View)]


class RowProgram:
    """The nodes, buffers and statements of a function of one row. Equal nodes are shared."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        #: The number of floats in each buffer.
        self.buffer_sizes: list[int] = []
        self.statements: list[Statement] = []
        self._node_indices: dict[Node, int] = {}
        self._materialized: dict[Tensor, Tensor] = {}

    def _add_node(self, shape: Shape, node: Node) -> Tensor:
        if node not in self._node_indices:
            self._node_indices[node] = len(self.nodes)
            self.nodes.append(node)
        return Tensor(shape, self._node_indices[node])

    def add_constant(self, value: float, shape: Shape = ()) -> Tensor:
        return self._add_node(shape, Constant(float(value).hex()))

    def add_buffer(self, shape: Shape) -> Tensor:
        self.buffer_sizes.append(math.prod(shape))
        return self._add_node(shape, View(len(self.buffer_sizes) - 1, 0, get_contiguous_strides(shape)))

    def get_view(self, x: Tensor) -> View:
        """The view of a tensor that is known to be in memory."""
        node = self.nodes[x.node]
        assert isinstance(node, View)
        return node

    def apply_primitive(self, primitive: str, *operands: Tensor) -> Tensor:
        """Apply an elementwise primitive to operands of equal shapes."""
        return self._add_node(operands[0].shape, Elementwise(primitive, tuple(x.node for x in operands)))

    def _map_views(self, x: Tensor, shape: Shape, map_view: Callable[[View], View]) -> Tensor:
        """Rebuild the expression `x` with `map_view` applied to each of its views."""
        new_indices: dict[int, int] = {}
        for index in collect_dependencies(self.nodes, [x.node]):
            node = self.nodes[index]
            if isinstance(node, View):
                node = map_view(node)
                strides = (stride if size > 1 else 0 for stride, size in zip(node.strides, shape, strict=True))
                node = node._replace(strides=tuple(strides))
            elif isinstance(node, Elementwise):
                node = node._replace(operands=tuple(new_indices[operand] for operand in node.operands))
            new_indices[index] = self._add_node(shape, node).node
        return Tensor(shape, new_indices[x.node])

    def broadcast(self, x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
        """Like `lax.broadcast_in_dim`. An expression that grows is stored first, so that it is computed once."""
        if isinstance(self.nodes[x.node], Elementwise) and math.prod(shape) > math.prod(x.shape):
            x = self.materialize(x)

        def broadcast_view(view: View) -> View:
            strides = dict(zip(axes, view.strides, strict=True))
            return view._replace(strides=tuple(strides.get(axis, 0) for axis in range(len(shape))))

        return self._map_views(x, shape, broadcast_view)

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        """`permutation` may omit axes of size 1."""

        def transpose_view(view: View) -> View:
            return view._replace(strides=tuple(view.strides[axis] for axis in permutation))

        return self._map_views(x, tuple(x.shape[axis] for axis in permutation), transpose_view)

    def slice(self, x: Tensor, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None) -> Tensor:
        def slice_view(view: View) -> View:
            offset = view.offset + sum(start * stride for start, stride in zip(starts, view.strides, strict=True))
            strides = (step * stride for step, stride in zip(steps or [1] * len(shape), view.strides, strict=True))
            return View(view.buffer, offset, tuple(strides))

        return self._map_views(x, shape, slice_view)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        old_axes, new_axes = ([axis for axis, size in enumerate(sizes) if size > 1] for sizes in (x.shape, shape))
        if [x.shape[axis] for axis in old_axes] == [shape[axis] for axis in new_axes]:
            return self.broadcast(self.transpose(x, old_axes), shape, new_axes)
        if any(view.strides != get_contiguous_strides(x.shape) for view in collect_views(self.nodes, [x.node])):
            x = self.materialize(x)
        return self._map_views(x, shape, lambda view: view._replace(strides=get_contiguous_strides(shape)))

    def materialize(self, x: Tensor) -> Tensor:
        """Store `x` in a contiguous buffer of its own."""
        if x not in self._materialized:
            self._materialized[x] = self.add_buffer(x.shape)
            self.assign(self._materialized[x], x)
        return self._materialized[x]

    def reduce(self, x: Tensor, axes: Sequence[int], reducer: str) -> Tensor:
        result_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
        if all(x.shape[axis] == 1 for axis in axes):
            return self.transpose(x, result_axes)
        result = self.add_buffer(tuple(x.shape[axis] for axis in result_axes))
        self.assign(result, self.add_constant(REDUCTION_IDENTITIES[reducer], result.shape))
        self.assign(self.broadcast(result, x.shape, result_axes), x, reducer)
        return result

    def assign(self, destination: Tensor, x: Tensor, reducer: str | None = None) -> Assignment:
        """Append an assignment. Its axes are sorted by decreasing stride, because the last axis is vectorized."""
        views = collect_views(self.nodes, [destination.node, x.node])
        axes = [axis for axis, size in enumerate(x.shape) if size > 1]
        axes.sort(key=lambda axis: -max(abs(view.strides[axis]) for view in views))
        destination, x = (self.transpose(t, axes) if axes else self.reshape(t, (1,)) for t in (destination, x))
        assignment = Assignment(x.shape, self.get_view(destination), x.node, reducer)
        self.statements.append(assignment)
        return assignment
