"""A training step that is sharded over the devices of one process.

XLA can shard any step by rows, with the same result as on one device, but it then communicates at every time step of
a loop. So a model with loops whose sequences are independent is sharded by whole sequences instead.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.batching.independence import has_independent_items
from cntk_layers.compiler.batching.layouts import LayoutSize
from cntk_layers.compiler.batching.packing import Batch, PackedFeed, StaticSizes
from cntk_layers.compiler.batching.planning import Feeds, Memo
from cntk_layers.compiler.batching.sparse_feeds import SparseEntries
from cntk_layers.compiler.ir.graph import Loop
from cntk_layers.compiler.program import Program
from cntk_layers.ragged import Gradient, RowGradient, sum_row_gradients
from cntk_layers.readers.arrays import count_rows_by_item
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.runner import PackedInputs
from cntk_layers.train.distributed.devices import Placement
from cntk_layers.train.slicing import slice_sequences
from cntk_layers.train.step import StepDefinition, StepResult, TrainingStep


def create_training_step(definition: StepDefinition, placement: Placement) -> TrainingStep:
    step = ShardedTrainingStep(definition, placement.options, placement.mesh) if placement.mesh else None
    # JAX orders Python callbacks only on a single device.
    return step if step and not step.program.calls_back else TrainingStep(definition, get_compile_options())


class ShardedBatch(NamedTuple):
    #: One `Batch` for each device, stacked along a leading axis.
    shards: Batch
    #: The index in the minibatch of each shard's first sequence.
    start_indices: np.ndarray | jax.Array

    @property
    def sizes(self) -> StaticSizes:
        return self.shards.sizes


class ShardedTrainingStep(TrainingStep):
    """Parameters are replicated, and every device applies the same update."""

    def __init__(self, definition: StepDefinition, options: CompileOptions, mesh: Mesh) -> None:
        self._mesh = mesh
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
        super().__init__(definition, options)
        self._shards_by_sequence = not definition.outputs and _can_shard_by_sequence(self.program)
        self.runner.packer.planner.row_multiple = 1 if self._shards_by_sequence else mesh.size

    def _get_jit_options(self) -> dict[str, Hashable]:
        return {"out_shardings": self._replicated}

    def _call_jitted[Result](
        self, method: Callable[..., Result], *arguments: object, memo: Memo, donates: bool = False
    ) -> Result:
        stored_arrays = jax.tree.map(self._replicate_array, arguments[:2])
        return super()._call_jitted(method, *stored_arrays, *arguments[2:], memo=memo, donates=donates)

    def _replicate_array(self, array: jax.Array) -> jax.Array:
        return array if array.sharding == self._replicated else jax.device_put(array, self._replicated, may_alias=False)

    def pack_inputs(self, feeds: Feeds) -> PackedInputs:
        if self._shards_by_sequence and (inputs := self._pack_shards(feeds)):
            return inputs
        inputs = self.runner.pack_inputs(feeds)

        def shard_feed(feed: PackedFeed) -> PackedFeed:
            is_divisible = not isinstance(feed, SparseEntries) and feed.shape[0] % self._mesh.size == 0
            return jax.device_put(feed, self._sharded if is_divisible else self._replicated)

        with self._enter_precision():
            return inputs._replace(batch=dataclasses.replace(inputs.batch, data=[*map(shard_feed, inputs.batch.data)]))

    def _pack_shards(self, feeds: Feeds) -> PackedInputs | None:
        """Return None if this minibatch cannot be sharded by sequence."""
        shard_count = self._mesh.size
        values = [value for variable, value in feeds.items() if variable.dynamic_axes]
        sequence_counts = {value.num_sequences for value in values}
        if len(sequence_counts) != 1 or min(sequence_counts) < shard_count:
            return None
        bounds = partition_sequences(np.sum(list(map(count_rows_by_item, values)), axis=0), shard_count)
        shard_feeds = [
            {
                v: slice_sequences(value, start, stop, -(-value.row_limit // shard_count)) if v.dynamic_axes else value
                for v, value in feeds.items()
            }
            for start, stop in itertools.pairwise(bounds)
        ]
        try:
            packed = self.runner.packer.pack_shards(shard_feeds)
        except (RuntimeError, ValueError):
            # Unsharded packing raises the same error, with the sequence's index in the whole minibatch.
            return None
        if packed is None:
            return None
        batches, shard_sizes = zip(*packed, strict=True)
        with self._enter_precision():
            shards = jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *batches), self._sharded)
        layout_sizes = {group: _merge_layout_sizes([sizes[group] for sizes in shard_sizes]) for group in shard_sizes[0]}
        return PackedInputs(cast(Batch, ShardedBatch(shards, bounds[:-1].astype(np.int32))), layout_sizes, {})

    def _map_shards[Result](
        self, function: Callable[..., Result], stored_values: tuple[Sequence[jax.Array], ...], batch: ShardedBatch
    ) -> Result:
        """Return `function(*stored_values, shard)` for every shard, stacked along a leading axis."""

        def run_shard(stored_values: tuple[Sequence[jax.Array], ...], shard: Batch) -> Result:
            result = function(*stored_values, jax.tree.map(lambda array: array[0], shard))
            return jax.tree.map(lambda array: array[None], result)

        in_specs, out_specs = (self._replicated.spec, self._sharded.spec), self._sharded.spec
        mapped = jax.shard_map(run_shard, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return mapped(stored_values, batch.shards)

    def _compute_loss(
        self, parameter_values: Sequence[jax.Array], frozen_values: Sequence[jax.Array], batch: Batch | ShardedBatch
    ) -> jax.Array:
        if isinstance(batch, ShardedBatch):
            return self._map_shards(super()._compute_loss, (parameter_values, frozen_values), batch).sum()
        return super()._compute_loss(parameter_values, frozen_values, batch)

    def _compute_gradients(
        self,
        parameter_values: Sequence[jax.Array],
        frozen_values: Sequence[jax.Array],
        batch: Batch | ShardedBatch,
        allow_factored: bool = False,
    ) -> tuple[list[Gradient], StepResult]:
        if not isinstance(batch, ShardedBatch):
            return super()._compute_gradients(parameter_values, frozen_values, batch, allow_factored)
        gradients, result = self._map_shards(super()._compute_gradients, (parameter_values, frozen_values), batch)
        assert not result.effects.updates, "an op that updates stored variables lacks couples_items"
        concatenate_shards = functools.partial(_concatenate_shards, batch.start_indices)
        effects = result.effects._replace(
            carried_rows=jax.tree.map(concatenate_shards, result.effects.carried_rows),
            failures=[flags.any() for flags in result.effects.failures],
        )
        return list(map(_sum_shard_gradients, gradients, parameter_values)), StepResult(
            result.totals.sum(0), [], effects
        )


def _can_shard_by_sequence(program: Program) -> bool:
    """Whether `program` has a loop, and no sequence's loss depends on another sequence."""
    return any(isinstance(each, Loop) for each in program.instructions) and has_independent_items(program)


def partition_sequences(lengths: np.ndarray, shard_count: int) -> np.ndarray:
    """Return the `shard_count + 1` bounds of non-empty, contiguous shards with about equal total lengths."""
    midpoints, min_bounds = lengths.cumsum() - lengths / 2, np.arange(shard_count + 1)
    bounds = np.searchsorted(midpoints, np.linspace(0, lengths.sum(), shard_count + 1))
    bounds[-1] = len(lengths)
    return np.maximum.accumulate(np.clip(bounds - min_bounds, 0, len(lengths) - shard_count)) + min_bounds


def _merge_layout_sizes(sizes: Sequence[LayoutSize]) -> LayoutSize:
    lengths = [size.lengths for size in sizes if size.lengths is not None]
    return LayoutSize(sum(size.row_count for size in sizes), np.concatenate(lengths) if lengths else None)


def _concatenate_shards(start_indices: np.ndarray | jax.Array, stacked: jax.Array) -> jax.Array:
    """Reorder `[shard, capacity, ...]` to the minibatch's sequence order, with all padding at the end."""
    indices = jnp.arange(stacked.shape[0] * stacked.shape[1])
    shard_indices = (indices[:, None] >= start_indices[1:]).sum(1)
    return stacked.at[shard_indices, indices - start_indices[shard_indices]].get(mode="clip")


def _sum_shard_gradients(stacked: Gradient, like: jax.Array) -> Gradient:
    if not isinstance(stacked, RowGradient):
        return cast(jax.Array, stacked).sum(0)
    return sum_row_gradients(stacked.indices.ravel(), stacked.values.reshape(-1, *like.shape[1:]), len(like))
