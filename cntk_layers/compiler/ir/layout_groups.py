"""Decides, once for a graph, which variables share a layout."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.variable import Variable

# Writing one element to memory costs about as much as this many floating-point operations.
_FLOPS_PER_ELEMENT = 40
_TYPICAL_FREE_SIZE = 20


@dataclasses.dataclass(eq=False)
class LayoutGroup:
    """An equivalence class of variables whose rows correspond. Every call checks that their lengths are equal."""

    #: For a group of sequences, the group that has one row for each sequence. Nested sequences form a chain.
    batch: LayoutGroup | None = None
    #: The largest unroll factor of the loops over this group, or 0 if there is no loop.
    unroll_factor: int = 0
    #: Whether an array has an axis as long as the longest sequence.
    has_width: bool = False
    #: Estimated floating-point operations for one row, outside and inside loops.
    row_flops: float = 1.0
    loop_row_flops: float = 0.0

    @property
    def has_loop(self) -> bool:
        return self.unroll_factor > 0

    @property
    def chain(self) -> list[LayoutGroup]:
        """The group of each dynamic axis, from the batch axis to this one."""
        return [*self.batch.chain, self] if self.batch else [self]


def assign_layout_groups(
    inputs: Sequence[Variable], instructions: Sequence[Instruction]
) -> dict[Variable, LayoutGroup]:
    """Return the layout group of every variable that has dynamic axes.

    Axis names do not decide it: a block that makes a new axis gives it the same name at every use.
    """
    parent: dict[Hashable, Hashable] = {}

    def find_root(element: Hashable) -> Hashable:
        while parent.setdefault(element, element) != element:
            parent[element] = parent[parent[element]]
            element = parent[element]
        return element

    def merge_sets(first: Hashable, second: Hashable) -> None:
        parent[find_root(first)] = find_root(second)

    # An element is (variable, the index of one of its dynamic axes).
    for variable in inputs:
        for level, axis in enumerate(variable.dynamic_axes):
            merge_sets((variable, level), (axis, *variable.dynamic_axes[1:level], level))
    for instruction in instructions:
        op, operands = instruction.op, instruction.inputs
        layout_operand = 0 if op.rows is RowClass.DELAY else op.layout_of
        for output in instruction.outputs:
            for level, axis in enumerate(output.dynamic_axes):
                merge_sets((output, level), (instruction.outputs[0], level))
                is_innermost = level == len(output.dynamic_axes) - 1
                if op.new_layout and is_innermost:
                    continue
                for index, operand in enumerate(operands):
                    axes = operand.dynamic_axes[level:]
                    has_own_lengths = level and is_innermost and len(axes) == 1 and layout_operand not in (None, index)
                    if axes and not has_own_lengths and (op.rows is RowClass.PER_ROW or axes[0] == axis):
                        merge_sets((output, level), (operand, level))
    by_root: dict[Hashable, LayoutGroup] = {}
    groups: dict[Variable, LayoutGroup] = {}
    for variable in (*inputs, *(output for instruction in instructions for output in instruction.outputs)):
        for level in range(len(variable.dynamic_axes)):
            groups[variable] = by_root.setdefault(find_root((variable, level)), LayoutGroup(groups.get(variable)))
    return groups


def estimate_row_flops(instruction: Instruction) -> float:
    """Estimate the floating-point operations that an instruction costs for one row."""

    def count_elements(variable: Variable) -> int:
        return math.prod(size if size >= 0 else _TYPICAL_FREE_SIZE for size in variable.shape)

    output_size = sum(map(count_elements, instruction.outputs))
    if not instruction.op.bilinear:
        return _FLOPS_PER_ELEMENT * output_size
    multiply_adds = math.sqrt(output_size * math.prod(map(count_elements, instruction.inputs)))
    return _FLOPS_PER_ELEMENT * output_size + 2 * multiply_adds
