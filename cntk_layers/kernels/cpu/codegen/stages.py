"""Schedules the statements of a `RowProgram` into stages: fused elementwise loops, alternating with matmuls."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cntk_layers.kernels.cpu.codegen.elementwise import TRANSCENDENTALS
from cntk_layers.kernels.rows.statements import (
    Assignment,
    Elementwise,
    MatmulStatement,
    Node,
    RowProgram,
    Statement,
    collect_dependencies,
    collect_views,
)

#: Independent assignments of equal shapes, which share one loop nest.
type Fusion = tuple[Assignment, ...]

# The cost of a node for one element, in multiply-adds of a matmul.
_NODE_COST, _TRANSCENDENTAL_COST = 2, 32


class Stage(NamedTuple):
    """Either fusions that run on each row, or matmuls of all rows."""

    fusions: tuple[Fusion, ...] = ()
    matmuls: tuple[MatmulStatement, ...] = ()

    def collect_buffers(self, nodes: Sequence[Node]) -> set[int]:
        """The buffers that the stage reads or writes, other than the matrices of its matmuls."""
        statements: list[Statement] = [*self.matmuls, *(assignment for fusion in self.fusions for assignment in fusion)]
        written = {statement.result_buffer for statement in statements}
        return written.union(*(_collect_read_buffers(nodes, statement) for statement in statements))

    def estimate_row_cost(self, nodes: Sequence[Node]) -> int:
        """The approximate run time of the fusions for one row, in multiply-adds."""
        cost = 0
        for fusion in self.fusions:
            for index in collect_dependencies(nodes, [assignment.node for assignment in fusion]):
                is_transcendental = isinstance(node := nodes[index], Elementwise) and node.primitive in TRANSCENDENTALS
                cost += math.prod(fusion[0].shape) * (_TRANSCENDENTAL_COST if is_transcendental else _NODE_COST)
        return cost


class _Position(NamedTuple):
    """A point in the schedule. Fusions have the even stages, and matmuls the odd ones."""

    stage: int = 0
    fusion: int = 0


def _collect_read_buffers(nodes: Sequence[Node], statement: Statement) -> list[int]:
    if isinstance(statement, MatmulStatement):
        return [statement.lhs_buffer]
    return [view.buffer for view in collect_views(nodes, [statement.node])]


def _collect_live_statements(program: RowProgram, output_buffers: Collection[int]) -> list[Statement]:
    live_buffers, live_statements = set(output_buffers), []
    for statement in reversed(program.statements):
        if statement.result_buffer in live_buffers:
            live_buffers.update(_collect_read_buffers(program.nodes, statement))
            live_statements.append(statement)
    return live_statements[::-1]


def schedule_stages(program: RowProgram, output_buffers: Collection[int]) -> tuple[Stage, ...]:
    """Schedule each statement that `output_buffers` depend on as early as possible."""
    readable_at, writable_at = (collections.defaultdict[int, _Position](_Position) for _ in range(2))
    fusions, matmuls = collections.defaultdict(list), collections.defaultdict(list)
    for statement in _collect_live_statements(program, output_buffers):
        buffer, read_buffers = statement.result_buffer, _collect_read_buffers(program.nodes, statement)
        position = max([writable_at[buffer], *(readable_at[read_buffer] for read_buffer in read_buffers)])
        if isinstance(statement, MatmulStatement):
            matmuls[position.stage + 1].append(statement)
            readable_at[buffer] = _Position(position.stage + 2)
            continue
        fusions[position, statement.shape].append(statement)
        next_position = _Position(position.stage, position.fusion + 1)
        readable_at[buffer] = max(readable_at[buffer], next_position)
        # Partial writes and accumulations must follow the assignment that initializes the whole buffer.
        if not statement.reducer and math.prod(statement.shape) == program.buffer_sizes[buffer]:
            writable_at[buffer] = next_position
    stage_fusions = collections.defaultdict(list)
    for (position, _), assignments in sorted(fusions.items(), key=lambda item: item[0]):
        stage_fusions[position.stage].append(tuple(assignments))
    return tuple(
        Stage(tuple(stage_fusions[stage]), tuple(matmuls[stage])) for stage in sorted({*stage_fusions, *matmuls})
    )
