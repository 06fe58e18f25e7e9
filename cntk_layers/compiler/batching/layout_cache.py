"""Reuses the host's planning for small minibatches whose lengths have occurred before, as single sentences' do."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from cntk_layers.compiler.batching.capacity import RequiredCapacity
from cntk_layers.compiler.batching.packing import Batch, Packer, StaticSizes
from cntk_layers.compiler.batching.planning import Feeds, LayoutSizes, MinibatchPlan
from cntk_layers.compiler.program import Program

# Lengths of larger minibatches rarely repeat, and planning is a negligible part of their calls.
_MAX_ENTRY_COUNT, _MAX_METADATA_SIZE = 256, 2048


class _Entry(NamedTuple):
    metadata: np.ndarray
    sizes: StaticSizes
    layout_sizes: LayoutSizes
    #: For each of `Program.fed_inputs`.
    row_capacities: list[int]
    #: None if the planner cannot choose other capacities, since these are exact.
    required_capacities: list[RequiredCapacity] | None


class LayoutCache:
    """Only for a program whose metadata has no random seeds, and whose feeds need no checks or partitioning."""

    def __init__(self, program: Program, packer: Packer) -> None:
        self._program, self._packer = program, packer
        self._entries: dict[Hashable, _Entry] = {}

    def compute_key(self, feeds: Feeds) -> Hashable | None:
        """Return the sizes of all feeds, or None if a sequence continues the previous minibatch."""
        key: list[object] = []
        for variable in self._program.inputs:
            value = feeds[variable]
            if value.continues is not None:
                return None
            key += len(value.rows), value.row_limit
            if value.lengths is not None:
                key += [tuple(lengths.tolist()) for lengths in value.lengths_by_axis]
        return tuple(key)

    def pack_feeds(self, key: Hashable, feeds: Feeds) -> tuple[Batch, LayoutSizes] | None:
        """Return the packed minibatch, or None if it must be planned."""
        if (entry := self._entries.get(key)) is None:
            return None
        metadata, sizes, layout_sizes, row_capacities, required = entry
        if required and self._packer.planner.choose_capacities(required) != sizes.capacities:
            return None
        pairs = zip(self._program.fed_inputs, row_capacities, strict=True)
        data = [self._packer.pad_feed(variable, feeds[variable].rows, capacity) for variable, capacity in pairs]
        return Batch(data, metadata, [None] * len(self._program.stateful_delays), sizes), layout_sizes

    def add_entry(self, key: Hashable, plan: MinibatchPlan, batch: Batch) -> None:
        """`plan` must not depend on the values of any rows."""
        if batch.metadata.size > _MAX_METADATA_SIZE:
            return
        if len(self._entries) >= _MAX_ENTRY_COUNT:
            self._entries.clear()
        program, required = self._program, plan.required_capacities
        capacity_of = {g: c.row_count for g, c in zip(program.layout_groups, batch.sizes.capacities, strict=True)}
        groups = map(program.layout_group_of.get, program.fed_inputs)
        row_capacities = [capacity_of[group] if group else 1 for group in groups]
        is_exact = all(not g.batch and count == plan.layout_sizes[g].row_count for g, count in capacity_of.items())
        self._entries[key] = _Entry(
            np.asarray(batch.metadata), batch.sizes, plan.layout_sizes, row_capacities, None if is_exact else required
        )
