"""Computes the size of every layout group in one minibatch, on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from cntk_layers.compiler.batching.capacity import RequiredCapacity
from cntk_layers.compiler.batching.layouts import LayoutSize
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.compiler.passes.checks import check_on_host
from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.lengths import require_sequence_starts
from cntk_layers.ragged import HostRows, Plan, RowData
from cntk_layers.values import Value
from cntk_layers.values.nesting import format_sequence_index

type Feeds = Mapping[Variable, Value]
type LayoutSizes = dict[LayoutGroup, LayoutSize]
#: Computes the rows of a variable before the program runs.
type Fetch = Callable[[Variable], np.ndarray]
#: Results that all plans and callbacks of one call share.
type Memo = dict[Hashable, object]


class Carry(NamedTuple):
    """The last time steps of each sequence in the previous minibatch, as one delay saw them."""

    rows: RowData | None = None
    sequence_count: int = 0


#: By the output of each stateful delay.
type Carries = dict[Variable, Carry]


class MinibatchPlan(NamedTuple):
    layout_sizes: LayoutSizes
    #: For each of `Program.layout_groups`.
    required_capacities: list[RequiredCapacity]
    #: For each of `Program.planned_instructions`.
    instruction_plans: list[Plan]


def plan_minibatch(program: Program, feeds: Feeds, fetch: Fetch, carries: Carries, memo: Memo) -> MinibatchPlan:
    """Run the program's plans and host checks. Raises if the feeds are inconsistent."""
    sizes: LayoutSizes = {}
    for variable in program.inputs:
        if group := program.layout_group_of.get(variable):
            _unify_fed_sizes(sizes, group, variable, feeds[variable])
    for checked in program.host_checks:
        check_on_host(checked, feeds)

    def describe_operand(variable: Variable, carried: RowData | None) -> HostRows:
        group = program.layout_group_of.get(variable)
        size = sizes[group] if group else LayoutSize(0)
        item_count, fetch_rows = group and size.sequence_count, functools.partial(fetch, variable)
        rank = len(variable.dynamic_axes)
        return HostRows(
            item_count, size.lengths, size.continues, variable.shape, fetch_rows, program.training, memo, carried, rank
        )

    plans = []
    for instruction in program.planned_instructions:
        assert instruction.op.plan
        output = instruction.outputs[0]
        carried = carries[output].rows if output in carries else None
        operands = [describe_operand(variable, carried) for variable in instruction.inputs]
        try:
            plan = instruction.op.plan(*operands, **instruction.attributes) or Plan()
        except (RuntimeError, ValueError) as error:
            raise type(error)(f"{instruction.label}: {error}") from None
        if instruction.op.new_layout:
            group, lengths = program.layout_group_of[output], np.asarray(plan.lengths, np.int64)
            # A derived sequence continues where its source does.
            flags = (x.continues for x in operands if x.continues is not None and x.items == len(lengths))
            continues = next(flags, None) if len(output.dynamic_axes) == 2 else None
            size = LayoutSize(int(lengths.sum()), lengths if group.batch else None, continues, origin=instruction.label)
            _unify_size(sizes, group, size)
        is_padded = any(variable in program.padded_variables for variable in (*instruction.reads, output))
        plans.append(plan._replace(static=None) if is_padded else plan)
    _require_whole_sequences(program, sizes)
    return MinibatchPlan(sizes, [sizes[group].required_capacity for group in program.layout_groups], plans)


def _require_whole_sequences(program: Program, sizes: LayoutSizes) -> None:
    for group, instruction in program.whole_sequence_groups.items():
        try:
            require_sequence_starts(sizes[group].continues)
        except RuntimeError as error:
            raise RuntimeError(f"{instruction.label}: {error}") from None


def get_outer_lengths(sizes: LayoutSizes, group: LayoutGroup) -> tuple[np.ndarray, ...]:
    """Return `Value.outer_lengths` for the variables of `group`."""
    return tuple(lengths for outer in group.chain[:-1] if (lengths := sizes[outer].lengths) is not None)


def _unify_fed_sizes(sizes: LayoutSizes, group: LayoutGroup, variable: Variable, value: Value) -> None:
    continues = value.continues
    for outer, lengths in zip(group.chain[1:-1], value.outer_lengths, strict=True):
        _unify_size(sizes, outer, LayoutSize(int(lengths.sum()), lengths, continues, origin=variable))
        continues = None
    _unify_size(sizes, group, LayoutSize(len(value.rows), value.lengths, continues, value.row_limit, variable))


def _unify_size(sizes: LayoutSizes, group: LayoutGroup, size: LayoutSize) -> None:
    """Record a group's size, or check it against the size that is recorded already."""
    if group.batch and size.lengths is not None:
        _unify_size(sizes, group.batch, LayoutSize(size.sequence_count, origin=size.origin))
    expected = sizes.setdefault(group, size)
    if expected is size:
        return
    if expected.lengths is None or size.lengths is None:
        if expected.row_count != size.row_count:
            raise ValueError(
                f"{expected.origin} has {expected.row_count} items in this minibatch, "
                f"but {size.origin} has {size.row_count}"
            )
        return
    if expected.lengths is not size.lengths and (differs := expected.lengths != size.lengths).any():
        index = int(np.argmax(differs))
        outer_lengths = get_outer_lengths(sizes, group)
        raise ValueError(
            f"sequence {format_sequence_index(index, outer_lengths)} has {expected.lengths[index]} steps in "
            f"{expected.origin}, but {size.lengths[index]} in {size.origin}; if their lengths may differ, give each "
            f"its own {'nested' if outer_lengths else 'sequence_axis'}=Axis('name')"
        )
    if expected.continues is None:
        sizes[group] = expected._replace(continues=size.continues)
