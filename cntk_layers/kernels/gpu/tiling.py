"""Converts the statements of a `RowProgram` to nodes of a `TileProgram`.

A tensor is represented by an array of references, one for each element, to a unit of a tile or to an element of an
input buffer. So views cost nothing, and data moves only where an operation needs elements in other units.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cntk_layers.graph.types import Shape
from cntk_layers.kernels.gpu.tiles import (
    Apply,
    Broadcast,
    Carry,
    Fill,
    Load,
    Matmul,
    Reduce,
    Shift,
    TileNode,
    TileProgram,
    UnitsBelow,
)
from cntk_layers.kernels.rows.statements import (
    REDUCTION_IDENTITIES,
    Assignment,
    Constant,
    MatmulStatement,
    RowProgram,
    View,
    collect_dependencies,
)
from cntk_layers.kernels.rows.translation import UnsupportedError

#: An int64 array of `source * _SOURCE_STRIDE + offset`. A source is a node's index, or `~buffer` for an input buffer.
type References = np.ndarray

_SOURCE_STRIDE = 2**32
# The code is fully unrolled, so these bound the compile time.
_MAX_TILES_PER_TENSOR, _MAX_NODE_COUNT = 64, 6000


def tile_program(
    program: RowProgram, unit_count: int, carries: Sequence[tuple[int, int]], output_buffers: Sequence[int]
) -> tuple[TileProgram, list[list[int]]]:
    """Return the program, and for each output buffer the indices in `TileProgram.outputs` of its consecutive parts.

    Each of `carries` is a buffer that the program reads, and the buffer in which it computes its next value.
    """
    tiler = _Tiler(program, unit_count)
    tiler.bind_carries([buffer for buffer, _ in carries])
    for statement in program.statements:
        if isinstance(statement, MatmulStatement):
            tiler.add_matmul(statement)
        else:
            tiler.add_assignment(statement)
    next_carries = [tile for _, buffer in carries for tile in tiler.gather_buffer(buffer)]
    output_tiles = list(map(tiler.gather_buffer, output_buffers))
    outputs = list(dict.fromkeys(itertools.chain(*output_tiles)))
    parts = [list(map(outputs.index, tiles)) for tiles in output_tiles]
    return TileProgram(unit_count, list(tiler.node_indices), next_carries, outputs), parts


class _Tiler:
    def __init__(self, program: RowProgram, unit_count: int) -> None:
        self._program, self._unit_count = program, unit_count
        self.node_indices: dict[TileNode, int] = {}
        # The tiles that have the same value in all units. References to them have offset 0.
        self._uniform_tiles: set[int] = set()
        # The contents of every buffer but the inputs.
        self._buffers: dict[int, References] = {}
        self._gathered_tiles: dict[bytes, int] = {}

    def bind_carries(self, buffers: Sequence[int]) -> None:
        indices = itertools.count()
        for buffer in buffers:
            size = self._program.buffer_sizes[buffer]
            tiles = [self._add_node(Carry(next(indices))) for _ in range(0, size, self._unit_count)]
            self._buffers[buffer] = self._refer_to_tiles(tiles, size)

    def gather_buffer(self, buffer: int) -> list[int]:
        return self._gather_tiles(self._buffers[buffer])

    def add_assignment(self, assignment: Assignment) -> None:
        shape, destination, node, reducer = assignment
        offsets, values = self._compute_offsets(destination, shape), self._evaluate_expression(node, shape)
        if destination.buffer not in self._buffers:
            size = self._program.buffer_sizes[destination.buffer]
            self._require_few_tiles(size)
            self._buffers[destination.buffer] = np.full(size, self._add_fill(0.0) * _SOURCE_STRIDE, np.int64)
        contents = self._buffers[destination.buffer]
        if reducer:
            axes = [axis for axis, stride in enumerate(destination.strides) if not stride]
            offsets = offsets.max(tuple(axes)).ravel()
            terms = np.moveaxis(values, axes, range(len(axes))).reshape(-1, len(offsets))
            if len(shape) - 1 in axes:
                terms = np.array([[self._reduce_units(reducer, column) * _SOURCE_STRIDE for column in terms.T]])
            values = functools.reduce(functools.partial(self._map_elements, reducer), terms, contents[offsets])
        contents[offsets] = values

    def add_matmul(self, statement: MatmulStatement) -> None:
        self._require_few_tiles(statement.row_count * statement.column_count)
        results = []
        for row in self._buffers[statement.lhs_buffer].reshape(statement.row_count, statement.depth):
            exact = [self._pad_tile(self._gather_tile(part), len(part), 0.0) for part in self._split_tiles(row)]
            operands = [self._apply_primitive("round_to_tf32", tile) for tile in exact]
            if statement.is_full_precision:
                low_parts = [self._apply_primitive("sub", *pair) for pair in zip(exact, operands, strict=True)]
                operands = [*operands, *low_parts, *operands]
            columns = range(0, statement.column_count, self._unit_count)
            tiles = [self._add_node(Matmul(statement, column, operands=tuple(operands))) for column in columns]
            results.append(self._refer_to_tiles(tiles, statement.column_count))
        self._buffers[statement.result_buffer] = np.concatenate(results)

    def _require_few_tiles(self, size: int) -> None:
        if size > _MAX_TILES_PER_TENSOR * self._unit_count:
            raise UnsupportedError(
                f"a value of {size} elements is over {_MAX_TILES_PER_TENSOR} times as large as the largest state"
            )

    def _compute_offsets(self, view: View, shape: Shape) -> np.ndarray:
        self._require_few_tiles(math.prod(shape))
        return view.offset + np.tensordot(view.strides, np.indices(shape, np.int64), 1)

    def _evaluate_expression(self, root: int, shape: Shape) -> References:
        values: dict[int, References] = {}
        for index in collect_dependencies(self._program.nodes, [root]):
            node = self._program.nodes[index]
            if isinstance(node, Constant):
                values[index] = np.full(shape, self._add_fill(node.value) * _SOURCE_STRIDE, np.int64)
            elif isinstance(node, View):
                offsets, contents = self._compute_offsets(node, shape), self._buffers.get(node.buffer)
                values[index] = ~node.buffer * _SOURCE_STRIDE + offsets if contents is None else contents[offsets]
            else:
                values[index] = self._map_elements(node.primitive, *(values[x] for x in node.operands))
        return values[root]

    def _map_elements(self, primitive: str, *operands: References) -> References:
        aligned = zip(*map(self._gather_tiles, operands), strict=True)
        tiles = [self._apply_primitive(primitive, *each) for each in aligned]
        return self._refer_to_tiles(tiles, operands[0].size).reshape(operands[0].shape)

    def _reduce_units(self, reducer: str, terms: References) -> int:
        identity = REDUCTION_IDENTITIES[reducer]
        tiles = [self._pad_tile(self._gather_tile(part), len(part), identity) for part in self._split_tiles(terms)]
        total = functools.reduce(functools.partial(self._apply_primitive, reducer), tiles)
        return self._add_node(Reduce(reducer, operands=(total,)), is_uniform=True)

    def _add_node(self, node: TileNode, is_uniform: bool = False) -> int:
        index = self.node_indices.setdefault(node, len(self.node_indices))
        if index >= _MAX_NODE_COUNT:
            raise UnsupportedError(f"a time step needs more than {_MAX_NODE_COUNT} operations on tiles")
        if is_uniform:
            self._uniform_tiles.add(index)
        return index

    def _add_fill(self, value: float) -> int:
        return self._add_node(Fill(value.hex()), is_uniform=True)

    def _apply_primitive(self, primitive: str, *operands: int) -> int:
        return self._add_node(Apply(primitive, operands=operands), self._uniform_tiles.issuperset(operands))

    def _join_tiles(self, first: int, stop: int, second: int) -> int:
        """Return the units of `first` before `stop`, and the others of `second`."""
        return self._apply_primitive("select_n", self._add_node(UnitsBelow(stop)), second, first)

    def _pad_tile(self, tile: int, size: int, fill: float) -> int:
        return self._join_tiles(tile, size, self._add_fill(fill))

    def _refer_to_tiles(self, tiles: Sequence[int], size: int) -> References:
        units = np.arange(self._unit_count, dtype=np.int64)
        return np.concatenate([x * _SOURCE_STRIDE + units * (x not in self._uniform_tiles) for x in tiles])[:size]

    def _split_tiles(self, elements: References) -> list[References]:
        return np.split(elements.ravel(), range(self._unit_count, elements.size, self._unit_count))

    def _gather_tiles(self, elements: References) -> list[int]:
        return list(map(self._gather_tile, self._split_tiles(elements)))

    def _gather_tile(self, elements: References) -> int:
        """Return a tile whose first units hold `elements`."""
        key = elements.tobytes()
        if key not in self._gathered_tiles:
            (_, tile), *later_runs = ((run[0], self._align_run(*run)) for run in _split_runs(elements))
            for start, run_tile in later_runs:
                tile = self._join_tiles(tile, start, run_tile)
            self._gathered_tiles[key] = tile
        return self._gathered_tiles[key]

    def _align_run(self, start: int, source: int, offsets: list[int]) -> int:
        """Return a tile that holds these elements of `source` from unit `start` on."""
        if source < 0:
            padded = np.pad(offsets, (start, self._unit_count - start - len(offsets)), "edge")
            return self._add_node(Load(~source, tuple(padded.tolist())), is_uniform=len(set(offsets)) == 1)
        if source in self._uniform_tiles or offsets == list(range(start, start + len(offsets))):
            return source
        if offsets[0] == offsets[-1]:
            return self._add_node(Broadcast(offsets[0], operands=(source,)), is_uniform=True)
        return self._add_node(Shift(offsets[0] - start, operands=(source,)))


def _split_runs(elements: References) -> Iterator[tuple[int, int, list[int]]]:
    """Yield (start, source, offsets) for runs of one source. In a tile's run, the offsets repeat or count up."""
    sources, offsets = (each.tolist() for each in np.divmod(elements, _SOURCE_STRIDE))
    start = 0
    for stop in range(1, len(sources) + 1):
        if stop < len(sources) and sources[stop] == sources[start]:
            stride = offsets[stop] - offsets[stop - 1]
            if sources[start] < 0 or stride in (0, 1) and stride == offsets[start + 1] - offsets[start]:
                continue
        yield start, sources[start], offsets[start:stop]
        start = stop
