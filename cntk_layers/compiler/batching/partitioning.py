"""Splits a minibatch into parts, so that a few wide items do not set the padding of all others.

Two axes are padded to their largest size in a batch: an unpacked sequence, as `AttentionModel` reads it, and the pairs
of a sparse vector. The parts run one after another in the same executable.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.batching.independence import has_independent_items
from cntk_layers.compiler.batching.layouts import pad_rows
from cntk_layers.compiler.batching.packing import Batch, StaticSizes
from cntk_layers.compiler.batching.planning import Feeds, LayoutSizes
from cntk_layers.compiler.ir.graph import list_instructions
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.linear import TIMES
from cntk_layers.ragged import RowData, Sparse, dense, take
from cntk_layers.values import SparseRows

# Each new combination of parts is a compilation, so a split must divide the padded size by this much, and save this
# many elements. Sentences of natural text stay in one part.
_MIN_GAIN, _MIN_SAVED_SIZE = 3, 2**24
_MAX_PART_COUNT = 4
# The number of elements that one pair of a sparse vector typically selects from a table.
_PAIR_SIZE = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PartitionedBatch:
    parts: list[Batch]
    #: For each layout group, the index of each of the minibatch's rows among the concatenated rows of the parts.
    row_sources: list[np.ndarray | jax.Array]

    @property
    def sizes(self) -> StaticSizes:
        """The sizes of the widest part."""
        return self.parts[0].sizes

    def merge_rows(self, program: Program, group: LayoutGroup, parts: Sequence[RowData]) -> RowData:
        """Return the rows of all parts in the order of the minibatch."""
        sparse_parts = [part for part in parts if isinstance(part, Sparse)]
        if len(sparse_parts) == len(parts):
            pair_count = max(part.values.shape[-1] for part in sparse_parts)
            parts = [jax.tree.map(functools.partial(_pad_last_axis, size=pair_count), part) for part in parts]
        elif sparse_parts:
            parts = list(map(dense, parts))
        rows = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
        return take(rows, jnp.asarray(self.row_sources[program.layout_groups.index(group)]))


def _pad_last_axis(array: jax.Array, size: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])])


class Partitioner:
    """Chooses the parts of one program's minibatches."""

    def __init__(self, program: Program) -> None:
        self._program = program
        instructions = list_instructions(program.instructions)
        # `times` reads a sparse feed as a list of its non-zeros, which has no padding.
        read_as_pairs = {v for each in instructions for v in (each.inputs[1:] if each.op is TIMES else each.reads)}
        self._sparse_inputs = [v for v in program.fed_inputs if v.is_sparse and v.dynamic_axes and v in read_as_pairs]
        #: For each unpacked group, and each group of rows that have its padded axis: their elements for one position.
        self._padded_sizes: dict[LayoutGroup, dict[LayoutGroup, int]] = {}
        for variable, unpacked in program.padded_variables.items():
            if group := program.layout_group_of.get(variable):
                sizes = self._padded_sizes.setdefault(unpacked, {})
                sizes[group] = sizes.get(group, 0) + math.prod(size for size in variable.shape if size >= 0)
        has_one_batch_axis = sum(not group.batch for group in program.layout_groups) == 1
        has_padded_axis = bool(self._sparse_inputs or self._padded_sizes)
        self.is_applicable = has_padded_axis and has_one_batch_axis and has_independent_items(program)

    def choose_parts(self, feeds: Feeds, sizes: LayoutSizes) -> list[np.ndarray] | None:
        """Return the item indices of each part, widest first, or None if one part is best."""
        # For each padded axis: each item's own width, and its number of elements for one position along that axis.
        axes = [each for variable in self._sparse_inputs if (each := self._measure_pairs(variable, feeds, sizes))]
        for unpacked, padded_sizes in self._padded_sizes.items():
            lengths = sizes[unpacked].lengths
            assert unpacked.batch and lengths is not None
            weights = sum(size * _count_rows(sizes, group) for group, size in padded_sizes.items())
            axes.append((_find_item_maxima(sizes, unpacked.batch, lengths), np.asarray(weights)))
        if not axes:
            return None
        parts, pending = list[np.ndarray](), [np.arange(len(axes[0][0]))]
        while pending:
            items = pending.pop()
            splits = (_split_items(items, widths[items], weights[items]) for widths, weights in axes)
            if len(parts) + len(pending) + 1 < _MAX_PART_COUNT and (split := next(filter(None, splits), None)):
                pending += split
            else:
                parts.append(items)
        return parts if len(parts) > 1 else None

    def _measure_pairs(
        self, variable: Variable, feeds: Feeds, sizes: LayoutSizes
    ) -> tuple[np.ndarray, np.ndarray] | None:
        rows, group = feeds[variable].rows, self._program.layout_group_of[variable]
        if not isinstance(rows, SparseRows) or len(rows) * len(rows.indices) * _PAIR_SIZE < _MIN_SAVED_SIZE:
            return None
        counts = np.diff(rows.indptr)
        if len(rows) * int(counts.max()) * _PAIR_SIZE < _MIN_SAVED_SIZE:
            return None
        return _find_item_maxima(sizes, group, counts), _PAIR_SIZE * _count_rows(sizes, group)

    def join_parts(
        self, item_indices: Sequence[np.ndarray], parts: Sequence[tuple[Batch, LayoutSizes]]
    ) -> PartitionedBatch:
        """`parts` are the packed items at each of `item_indices`."""
        row_sources: list[np.ndarray | jax.Array] = []
        for index, group in enumerate(self._program.layout_groups):
            items, positions, offset = [], [], 0
            for indices, (batch, sizes) in zip(item_indices, parts, strict=True):
                items.append(indices[_get_item_of_row(sizes, group)])
                positions.append(offset + np.arange(len(items[-1]), dtype=np.int32))
                offset += batch.sizes.capacities[index].row_count
            order = np.concatenate(items).argsort(kind="stable")
            row_sources.append(pad_rows(np.concatenate(positions)[order], offset))
        return PartitionedBatch([batch for batch, _ in parts], row_sources)


def _split_items(items: np.ndarray, widths: np.ndarray, weights: np.ndarray) -> list[np.ndarray] | None:
    """Return the narrow items and the wide ones, at the width that leaves the least padding, if that pays."""
    padded_size = float(widths.max()) * weights.sum()
    if padded_size < _MIN_SAVED_SIZE:
        return None
    order = widths.argsort(kind="stable")
    split_sizes = padded_size - (widths.max() - widths[order]) * weights[order].cumsum(dtype=float)
    best = split_sizes.argmin()
    if split_sizes[best] > min(padded_size / _MIN_GAIN, padded_size - _MIN_SAVED_SIZE):
        return None
    is_narrow = widths <= widths[order[best]]
    return [items[is_narrow], items[~is_narrow]]


def _get_item_of_row(sizes: LayoutSizes, group: LayoutGroup) -> np.ndarray:
    batch, *sequence_groups = group.chain
    items = np.arange(sizes[batch].row_count)
    for each in sequence_groups:
        items = items.repeat(np.asarray(sizes[each].lengths))
    return items


def _count_rows(sizes: LayoutSizes, group: LayoutGroup) -> np.ndarray:
    """Return each item's number of rows in `group`."""
    return np.bincount(_get_item_of_row(sizes, group), minlength=sizes[group.chain[0]].row_count)


def _find_item_maxima(sizes: LayoutSizes, group: LayoutGroup, row_values: np.ndarray) -> np.ndarray:
    maxima = np.zeros(sizes[group.chain[0]].row_count, np.int64)
    np.maximum.at(maxima, _get_item_of_row(sizes, group), row_values)
    return maxima
