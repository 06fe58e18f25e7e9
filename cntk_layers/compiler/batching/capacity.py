"""Chooses array sizes, so that few executables serve minibatches of many sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from cntk_layers.compiler.backend import CostModel
from cntk_layers.compiler.ir.layout_groups import LayoutGroup

_ROW_HEADROOM, _SEQUENCE_HEADROOM = 1.25, 1.75
# Static loops start with little headroom, since every time step runs. After one overflow they grow quickly.
_MIN_RAGGED_STEPS, _STEP_HEADROOM, _STEP_GROWTH, _STEP_INCREMENT = 32, 1.125, 1.5, 16
# The most steps to add for a growing prefix: a multiple of its length, and a constant.
_PREFIX_GROWTH, _PREFIX_INCREMENT = 3, 12
_STORED_FIELD_COUNT = 3


class RequiredCapacity(NamedTuple):
    """The size of one layout group in one minibatch."""

    row_count: int
    max_length: int = 0
    is_ragged: bool = False
    #: An upper bound on the rows of later minibatches, if the reader gave one.
    row_limit: int = 0

    def count_time_steps(self, slot_count: int, unroll_factor: int) -> int:
        """Return the number of time steps in which `slot_count` batch slots compute these rows."""
        step_count = max(self.max_length, -(-self.row_count // slot_count))
        if step_count == self.max_length and not self.is_ragged:
            return step_count
        # A sequence that changes slots pauses for `step_count - length` steps, which must end the unrolled iteration.
        return min(max(step_count, self.max_length + unroll_factor - 1), self.row_count)


class Capacity(NamedTuple):
    """The static sizes of one layout group in an executable."""

    row_count: int
    slot_count: int = 0
    width: int = 0
    #: The number of time steps that loops run, or 0 if that is data.
    step_count: int = 0


#: One `Capacity` for each layout group of a program.
type Capacities = tuple[Capacity, ...]


class PlannerState(TypedDict):
    """A `CapacityPlanner` as checkpoints store it. The keys are part of the file format."""

    known: list[list[int]]
    suited: list[list[int]]
    classes: list[list[int]]
    debts: list[float]
    #: `Capacity.step_count` for `known`, then `suited`, whose lists have the other fields.
    step_counts: list[list[int]]


class _SizeClass(NamedTuple):
    """The history of a class of similar minibatches."""

    accumulated_padding_cost: float
    #: The smallest capacities that hold all of them.
    capacities: Capacities


class CapacityPlanner:
    """Reuses compiled capacities that fit, until their accumulated padding cost exceeds that of a compilation.

    The choice depends only on the minibatches so far, never on a clock, so runs are reproducible.
    """

    def __init__(self, groups: Sequence[LayoutGroup], cost_model: CostModel, *, predicts_growth: bool = False) -> None:
        """`predicts_growth` adds headroom for a growing prefix. It is for inference, since `get_state` omits it."""
        self._groups, self._cost_model, self._predicts_growth = groups, cost_model, predicts_growth
        self._last_required: Sequence[RequiredCapacity] = ()
        #: Every row count is a multiple of this, so that rows can be sharded.
        self.row_multiple = 1
        self.compiled: list[Capacities] = []
        self._size_classes: dict[tuple[int, ...], _SizeClass] = {}

    def get_state(self) -> PlannerState:
        def flatten_sizes(capacities: Capacities) -> list[int]:
            return [size for capacity in capacities for size in capacity[:_STORED_FIELD_COUNT]]

        candidates = [each.capacities for each in self._size_classes.values()]
        # A copy, since another thread may be training.
        size_classes = self._size_classes.copy()
        return {
            "known": list(map(flatten_sizes, self.compiled)),
            "suited": list(map(flatten_sizes, candidates)),
            "classes": list(map(list, size_classes)),
            "debts": [float(each.accumulated_padding_cost) for each in size_classes.values()],
            "step_counts": [[c.step_count for c in capacities] for capacities in self.compiled + candidates],
        }

    def restore_state(self, state: Mapping[str, Sequence]) -> bool:
        """Adopt a result of `get_state`, if it matches these layout groups. Return whether it does."""

        def parse_capacities(sizes: Sequence[int], step_counts: Iterable[int]) -> Capacities:
            fields = itertools.batched(map(int, sizes), _STORED_FIELD_COUNT)
            return tuple(Capacity._make((*each, int(n))) for each, n in zip(fields, step_counts, strict=False))

        step_counts = state.get("step_counts", itertools.repeat(itertools.repeat(0)))
        parsed = list(map(parse_capacities, [*state["known"], *state["suited"]], step_counts))
        expected = [(True, group.has_loop, group.has_width, self._has_static_loop(group)) for group in self._groups]
        if any([tuple(size > 0 for size in c) for c in capacities] != expected for capacities in parsed):
            return False
        compiled, candidates = parsed[: len(state["known"])], parsed[len(state["known"]) :]
        self.compiled = compiled
        histories = map(_SizeClass._make, zip(state["debts"], candidates, strict=True))
        self._size_classes = dict(zip(map(tuple, state["classes"]), histories, strict=True))
        return True

    def choose_capacities(self, required: Sequence[RequiredCapacity], *, needs_few_rows: bool = False) -> Capacities:
        """With `needs_few_rows`, padding rows cost more than the estimate, so only similar capacities are reused."""
        last_required, self._last_required = self._last_required, required
        exact = tuple(map(self._get_exact_capacity, self._groups, required))
        if exact in self.compiled:
            return exact
        reusable = (each for each in self.compiled if not needs_few_rows or all(map(_are_similar, each, exact)))
        fitting = [(self._estimate_cost(each, required), each) for each in reusable if self._can_hold(each, required)]
        if not fitting:
            if self._predicts_growth and last_required:
                required = self._extrapolate_growth(last_required, required)
            self.compiled.append(self._overallocate(required))
            return self.compiled[-1]
        cost, cheapest = min(fitting)
        key = tuple(n for c in exact for n in (_round_up(c.row_count), c.slot_count.bit_length(), c.width.bit_length()))
        padding_cost, candidate = self._size_classes.pop(key, _SizeClass(0.0, exact))
        candidate = tuple(Capacity(*map(max, old, new)) for old, new in zip(candidate, exact, strict=True))
        # Savings under 10% are within the error of the estimate.
        padding_cost += max(cost - 1.1 * self._estimate_cost(candidate, required), 0)
        if padding_cost < self._cost_model.compilation_flops * len(self.compiled):
            self._size_classes[key] = _SizeClass(padding_cost, candidate)
            return cheapest
        self.compiled.append(candidate)
        return candidate

    def _has_static_loop(self, group: LayoutGroup) -> bool:
        return group.has_loop and self._cost_model.has_static_loops

    def _can_hold(self, capacities: Capacities, required: Sequence[RequiredCapacity]) -> bool:
        return all(
            c.row_count >= need.row_count
            and not c.row_count % self.row_multiple
            and c.width >= need.max_length * group.has_width
            and (not c.step_count or c.step_count >= need.count_time_steps(c.slot_count, group.unroll_factor))
            for group, c, need in zip(self._groups, capacities, required, strict=True)
        )

    def _get_exact_capacity(self, group: LayoutGroup, required: RequiredCapacity) -> Capacity:
        row_count, max_length = max(required.row_count, 1), max(required.max_length, 1)
        slot_count, step_count = round(row_count / max_length) * group.has_loop, 0
        if self._has_static_loop(group):
            step_count = max(required.count_time_steps(slot_count, group.unroll_factor), 1)
        capacity = Capacity(row_count, slot_count, max_length * group.has_width, step_count)
        return self._align_capacity(group, capacity)

    def _align_capacity(self, group: LayoutGroup, capacity: Capacity) -> Capacity:
        row_count, slot_count, width, step_count = capacity
        step_count += -step_count % max(group.unroll_factor, 1)
        return Capacity(row_count + -row_count % self.row_multiple, slot_count, width, step_count)

    def _extrapolate_growth(
        self, last_required: Sequence[RequiredCapacity], required: Sequence[RequiredCapacity]
    ) -> Sequence[RequiredCapacity]:
        """Return the sizes of a later call, if sequences have just grown by one step, as a generated prefix does."""
        sizes = dict(zip(self._groups, zip(last_required, required, strict=True), strict=True))
        added_rows = {
            group: new.row_count - old.row_count
            for group, (old, new) in sizes.items()
            if group.batch
            and new.max_length == old.max_length + 1
            and 0 < new.row_count - old.row_count <= sizes[group.batch][1].row_count
        }
        if not added_rows:
            return required
        model, length = self._cost_model, max(sizes[group][1].max_length for group in added_rows)
        step_flops = sum(count * (group.row_flops + group.loop_row_flops) for group, count in added_rows.items())
        # Over the next n calls the padding costs n * n / 2 steps, which should not exceed a compilation.
        affordable_steps = math.isqrt(int(2 * model.compilation_flops / max(step_flops, model.min_step_flops, 1)))
        step_count = min(affordable_steps, _PREFIX_GROWTH * length + _PREFIX_INCREMENT)
        return [
            need._replace(row_count=need.row_count + step_count * count, max_length=need.max_length + step_count)
            if (count := added_rows.get(group))
            else need
            for group, need in zip(self._groups, required, strict=True)
        ]

    def _overallocate(self, required: Sequence[RequiredCapacity]) -> Capacities:
        """Return new capacities, with headroom in the sizes that have varied or are likely to."""
        exact = tuple(map(self._get_exact_capacity, self._groups, required))
        similar = [capacities for capacities in self.compiled if all(map(_are_similar, capacities, exact))]
        is_ragged = any(each.is_ragged for each in required)
        # A reader that limits the rows varies the number of sequences.
        varying = {group.batch for group, each in zip(self._groups, required, strict=True) if each.row_limit}
        capacities = []
        for index, (group, need, minimum) in enumerate(zip(self._groups, required, exact, strict=True)):
            previous, row_count = similar[-1][index] if similar else Capacity(0), minimum.row_count
            if row_count <= previous.row_count:
                row_count = previous.row_count
            elif row_count <= need.row_limit <= 2 * row_count:
                row_count = need.row_limit
            else:
                if group in varying and is_ragged:
                    row_count = _round_up(row_count * _SEQUENCE_HEADROOM + 4)
                elif similar or need.is_ragged:
                    row_count = _round_up(row_count * _ROW_HEADROOM)
                if similar or is_ragged:
                    row_count = max(row_count, self._add_negligible_padding(group, minimum.row_count))
            width = previous.width if minimum.width <= previous.width else _round_up(minimum.width * _ROW_HEADROOM)
            capacity = Capacity(row_count, minimum.slot_count, width)
            if minimum.step_count:
                capacity = _overallocate_steps(capacity, need, group.unroll_factor, previous.step_count)
            capacities.append(self._align_capacity(group, capacity))
        return tuple(capacities)

    def _add_negligible_padding(self, group: LayoutGroup, row_count: int) -> int:
        """Up to double `row_count`, as far as that costs no measurable time."""
        padding = min(int(self._cost_model.negligible_flops / group.row_flops), row_count)
        return _round_up(row_count + padding) if padding else row_count

    def _estimate_cost(self, capacities: Capacities, required: Sequence[RequiredCapacity]) -> float:
        flops, model = 0.0, self._cost_model
        for group, capacity, need in zip(self._groups, capacities, required, strict=True):
            flops += group.row_flops * capacity.row_count
            if capacity.slot_count:
                step_count = capacity.step_count or need.count_time_steps(capacity.slot_count, group.unroll_factor)
                step_flops = group.loop_row_flops * (capacity.slot_count + model.step_overhead_slots)
                flops += step_count * max(step_flops, model.min_step_flops)
        for capacity, need in zip(capacities, required, strict=True):
            if capacity.width:
                flops *= 0.75 + 0.25 * capacity.width / max(need.max_length, 1)
        return flops


def _overallocate_steps(capacity: Capacity, required: RequiredCapacity, unroll_factor: int, previous: int) -> Capacity:
    """Set the time steps of a static loop, and enough batch slots to compute all rows of `capacity` in them."""
    step_count = max(required.count_time_steps(capacity.slot_count, unroll_factor), 1)
    if previous:
        step_count = previous if step_count <= previous else math.ceil(step_count * _STEP_GROWTH) + _STEP_INCREMENT
    elif required.is_ragged:
        step_count = max(math.ceil(step_count * _STEP_HEADROOM), _MIN_RAGGED_STEPS)
    step_count = min(step_count, capacity.row_count)
    slot_count = max(capacity.slot_count, -(-capacity.row_count // step_count))
    return capacity._replace(slot_count=slot_count, step_count=step_count)


def _round_up(size: float) -> int:
    """Round up to the next of four sizes in each doubling."""
    unit = 2 ** max(math.ceil(size).bit_length() - 3, 0)
    return math.ceil(size / unit) * unit


def _are_similar(first: Capacity, second: Capacity) -> bool:
    return max(first.row_count, second.row_count) < 2 * min(first.row_count, second.row_count) + 16
