"""Packs a planned minibatch into arrays of static size."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from cntk_layers.compiler.batching.capacity import Capacities, CapacityPlanner, RequiredCapacity
from cntk_layers.compiler.batching.layouts import encode_layout, pad_rows
from cntk_layers.compiler.batching.planning import (
    Carries,
    Carry,
    Feeds,
    LayoutSizes,
    MinibatchPlan,
    plan_minibatch,
)
from cntk_layers.compiler.batching.sparse_feeds import SparseCapacity, SparseEntries, pack_sparse
from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import Variable
from cntk_layers.ragged import RowData, Sparse, take
from cntk_layers.values import SparseRows

type PackedFeed = np.ndarray | jax.Array | Sparse | SparseEntries


class RandomStream:
    """Mixed into every seed, so that the workers of one job draw different numbers from equal graphs."""

    worker = 0


class StaticSizes(NamedTuple):
    """The static part of a batch. Each new value is a new compilation."""

    capacities: Capacities
    #: For each layout group, whether any of its sequences continues from the previous minibatch.
    is_continued: tuple[bool, ...]
    #: For each planned instruction: its `Plan.static`, and whether it has `Plan.rows`.
    plans: tuple[tuple[Hashable, bool], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    """A minibatch as a traced program takes it."""

    #: The padded rows of `Program.fed_inputs`.
    data: list[PackedFeed]
    #: Layouts, planned rows and random seeds in one int32 array, to save transfers.
    metadata: np.ndarray | jax.Array
    #: For each of `Program.stateful_delays`, the end of the previous minibatch, or None.
    carried_rows: list[RowData | None]
    sizes: StaticSizes = dataclasses.field(metadata={"static": True})


class Packer:
    """Packs minibatches for one program, and remembers the capacities that it has used."""

    def __init__(self, program: Program, planner: CapacityPlanner | None = None) -> None:
        self._program = program
        self.planner = planner or CapacityPlanner(program.layout_groups, program.options.backend.cost_model)
        self._sparse_capacities: dict[Variable, SparseCapacity] = collections.defaultdict(SparseCapacity)

    def get_state(self) -> dict[str, object]:
        """Return the sizes chosen so far. Padding changes rounding, so exact resumption needs them."""
        pair_counts = [self._sparse_capacities[variable].pair_count for variable in self._program.fed_inputs]
        return {**self.planner.get_state(), "entries": pair_counts}

    def restore_state(self, state: Mapping[str, Sequence]) -> None:
        """Choose sizes as the packer that returned `state` would. The state of another program is ignored."""
        inputs = self._program.fed_inputs
        if len(state["entries"]) == len(inputs) and self.planner.restore_state(state):
            self._sparse_capacities.update(zip(inputs, map(SparseCapacity, map(int, state["entries"])), strict=True))

    def discard_sizes(self, sizes: StaticSizes) -> None:
        """Forget the sizes of a batch that ran out of memory, so that no later minibatch is padded to them."""
        self.planner.compiled = [each for each in self.planner.compiled if each != sizes.capacities]
        self._sparse_capacities.clear()

    def pack_feeds(self, feeds: Feeds, plan: MinibatchPlan, carries: Carries) -> Batch:
        return self._make_batch(feeds, plan, self.planner.choose_capacities(plan.required_capacities), carries)

    def pack_parts(self, parts: Sequence[Feeds], carries: Carries) -> list[tuple[Batch, LayoutSizes]] | None:
        """Pack the parts of one minibatch, each at its own sizes. Return None if their plans need a stage."""
        if not (plans := self._plan_parts(parts, carries)):
            return None
        capacities = [self.planner.choose_capacities(plan.required_capacities, needs_few_rows=True) for plan in plans]
        return [(self._make_batch(parts[n], x, capacities[n], carries, n), x.layout_sizes) for n, x in enumerate(plans)]

    def _plan_parts(self, parts: Sequence[Feeds], carries: Carries) -> list[MinibatchPlan] | None:
        try:
            return [plan_minibatch(self._program, f, functools.partial(_fetch_fed_rows, f), carries, {}) for f in parts]
        except _StageRequiredError:
            return None

    def pack_shards(self, shards: Sequence[Feeds]) -> list[tuple[Batch, LayoutSizes]] | None:
        """Pack the shards of one minibatch as batches of equal sizes. Return None if they cannot be equal."""
        if any(value.continues is not None for feeds in shards for value in feeds.values()):
            return None
        if not (plans := self._plan_parts(shards, {})):
            return None
        by_group = zip(*(plan.required_capacities for plan in plans), strict=True)
        capacities = self.planner.choose_capacities(list(map(_merge_requirements, by_group)))

        def make_batches() -> list[Batch]:
            return [self._make_batch(shards[n], plan, capacities, {}, n) for n, plan in enumerate(plans)]

        previous_sizes, batches = copy.deepcopy(list(self._sparse_capacities.values())), make_batches()
        if previous_sizes != list(self._sparse_capacities.values()):
            batches = make_batches()
        if len({jax.tree.structure(batch) for batch in batches}) > 1:
            return None
        return [(batch, plan.layout_sizes) for batch, plan in zip(batches, plans, strict=True)]

    def _make_batch(
        self, feeds: Feeds, plan: MinibatchPlan, capacities: Capacities, carries: Carries, shard_index: int = 0
    ) -> Batch:
        program, groups, group_of = self._program, self._program.layout_groups, self._program.layout_group_of
        row_capacity = {None: 1} | {group: each.row_count for group, each in zip(groups, capacities, strict=True)}
        # The leading zero keeps the array from being empty.
        metadata: list[ArrayLike] = [(0,)]
        for group, required, capacity in zip(groups, plan.required_capacities, capacities, strict=True):
            size = plan.layout_sizes[group]
            metadata += encode_layout(size, required, capacity, row_capacity[group.batch], group.unroll_factor)
        for instruction, instruction_plan in zip(program.planned_instructions, plan.instruction_plans, strict=True):
            if instruction_plan.rows is not None:
                metadata.append(pad_rows(instruction_plan.rows, row_capacity[group_of[instruction.outputs[0]]]))
        metadata += [_encode_random_state(instruction, shard_index) for instruction in program.random_instructions]
        sizes = StaticSizes(
            capacities,
            tuple(plan.layout_sizes[group].continues is not None for group in groups),
            tuple((each.static, each.rows is not None) for each in plan.instruction_plans),
        )
        data = [self.pad_feed(v, feeds[v].rows, row_capacity[group_of.get(v)]) for v in program.fed_inputs]
        carried_rows = []
        for delay in program.stateful_delays:
            group, carry = group_of[delay.outputs[0]], carries.get(delay.outputs[0], Carry())
            carried_rows.append(_select_carry(carry, plan.layout_sizes[group].continues, row_capacity[group.batch]))
        return Batch(data, np.concatenate(metadata, dtype=np.int32, casting="unsafe"), carried_rows, sizes)

    def pad_feed(self, variable: Variable, rows: np.ndarray | SparseRows, capacity: int) -> PackedFeed:
        if not isinstance(rows, SparseRows):
            return pad_rows(rows, capacity)
        if len(rows.shape) == 1 or not variable.dynamic_axes:
            return pad_rows(rows.to_dense().astype(variable.dtype), capacity)
        return pack_sparse(rows, capacity, variable.dtype, self._sparse_capacities[variable])


def _merge_requirements(shards: Sequence[RequiredCapacity]) -> RequiredCapacity:
    largest = RequiredCapacity._make(map(max, zip(*shards, strict=True)))
    return largest._replace(is_ragged=largest.is_ragged or any(s.max_length < largest.max_length for s in shards))


class _StageRequiredError(Exception):
    """A plan requested rows that only running a part of the graph can compute."""


def _fetch_fed_rows(feeds: Feeds, variable: Variable) -> np.ndarray:
    rows = feeds[variable].rows if variable in feeds else None
    if not isinstance(rows, np.ndarray):
        raise _StageRequiredError
    return rows


def _encode_random_state(instruction: Instruction, shard_index: int) -> np.ndarray:
    seed, offset = instruction.state["rng_seed"], instruction.state["rng_offset"]
    seed = (seed ^ seed >> 32) + RandomStream.worker * 0x9E3779B1 + shard_index * 0xC2B2AE35
    return np.array([seed % 2**32, offset % 2**32], np.uint32).view(np.int32)


_take_on_device = jax.jit(take)


def _select_carry(carry: Carry, continues: np.ndarray | None, capacity: int) -> RowData | None:
    """Reorder a carry to match the sequences of this minibatch."""
    if continues is None:
        return None
    if continues.max() >= carry.sequence_count:
        raise ValueError(
            f"sequence {int(np.argmax(continues >= carry.sequence_count))} is marked as continued, but the previous "
            f"call of this function had {carry.sequence_count} sequences; set its start flag to True"
        )
    indices = pad_rows(np.maximum(continues, 0).astype(np.int32), capacity)
    # A gather on the host would wait for the previous call to finish.
    is_double = any(array.dtype == np.float64 for array in jax.tree.leaves(carry.rows))
    with jax.enable_x64(is_double):
        return _take_on_device(carry.rows, indices)
