"""Splits the items of a small model's search among concurrent calls.

The ops of such a step take microseconds, so cores that share each op spend most of their time exchanging its data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from cntk_layers.compiler.backend import Backend
from cntk_layers.compiler.batching.independence import has_independent_items
from cntk_layers.compiler.batching.planning import Feeds
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.readers.arrays import create_item_selector
from cntk_layers.runtime.runner import PackedInputs, Runner

# Every shard reads all weights in each step. That pays if they fit in the caches, and if enough rows share the read.
_MAX_ROW_FLOPS, _MIN_SHARD_ROWS = 1e7, 16


class Shard(NamedTuple):
    #: The indices of its items in the minibatch.
    items: np.ndarray
    inputs: PackedInputs


def pack_shards(
    runner: Runner, feeds: Feeds, history_group: LayoutGroup, item_count: int, width: int
) -> tuple[list[Shard], Backend]:
    """Pack the feeds as shards of equal capacities, or as one. Also return the back end for each shard's steps."""
    program, items = runner.program, np.arange(item_count)
    is_small = history_group.row_flops + history_group.loop_row_flops <= _MAX_ROW_FLOPS
    max_count = min(item_count, item_count * width // _MIN_SHARD_ROWS) if is_small else 1
    shard_count, shard_backend = program.options.backend.split_device(max(max_count, 1))
    can_split = shard_count > 1 and has_independent_items(program)
    if can_split and (shards := _pack_items(runner, feeds, np.array_split(items, shard_count))):
        return shards, shard_backend
    return [Shard(items, runner.pack_inputs(feeds))], program.options.backend


def _pack_items(runner: Runner, feeds: Feeds, item_lists: list[np.ndarray]) -> list[Shard] | None:
    """Return None if the feeds must be packed whole."""
    batched = {variable: value for variable, value in feeds.items() if variable.dynamic_axes}
    if len({value.num_sequences for value in batched.values()}) > 1 or any(
        value.continues is not None for value in batched.values()
    ):
        return None
    selectors = {variable: create_item_selector(value) for variable, value in batched.items()}
    shard_feeds = [{**feeds, **{v: select(items) for v, select in selectors.items()}} for items in item_lists]
    try:
        packed = runner.packer.pack_shards(shard_feeds)
    except (RuntimeError, ValueError):
        # Packing them whole raises the same error, with the item's index in the minibatch.
        return None
    if packed is None:
        return None
    return [Shard(items, PackedInputs(*pair, {})) for items, pair in zip(item_lists, packed, strict=True)]


def map_shards[Result](function: Callable[[Shard], Result], shards: Sequence[Shard]) -> list[Result]:
    """Call `function` for each shard on a thread of its own, since JAX runs the calls of one thread in order."""
    if len(shards) == 1:
        return [function(shards[0])]
    device = jax.default_device.value

    def call_on_device(shard: Shard) -> Result:
        with jax.default_device(device):
            return function(shard)

    with ThreadPoolExecutor(len(shards) - 1) as executor:
        other_results = executor.map(call_on_device, shards[1:])
        return [function(shards[0]), *other_results]
