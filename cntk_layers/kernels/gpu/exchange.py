"""Evaluates the `CrossUnitNode`s of one stage: their operands reach all thread blocks of a cluster in one all-gather.

Each block writes its part to global memory, waits at the cluster's barrier, and reads all parts. Memory and barriers
alternate between even and odd time steps, since a block can be at most one barrier ahead of another.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cntk_layers.kernels.gpu.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.gpu.target import MATMUL_TILE_SIZE, SLOT_COUNT
from cntk_layers.kernels.gpu.tiles import Broadcast, Matmul, Reduce, Shift, TileNode, TileShape
from cntk_layers.kernels.gpu.weights import OPERAND_TRANSFORMS, Ref, WeightBuffer

GROUP_AXIS, BLOCK_AXIS = "groups", "blocks"
TILE_LAYOUT = plgpu.Layout.WGMMA
_BLOCK_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"add": jnp.sum, "max": jnp.max, "min": jnp.min}
# Mosaic GPU aligns each allocation in shared memory to this many bytes.
_ALIGNMENT = 1024
# An exchange has three barriers of 8 bytes.
_BARRIER_BYTES = 24


def load_tiles(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=TILE_LAYOUT, optimized=False)


def _round_up_units(unit_count: int) -> int:
    """The size and the address of a copy must be multiples of 128 bytes."""
    return unit_count + -unit_count % (128 // (4 * SLOT_COUNT))


class _Channel(NamedTuple):
    """An array of which each block contributes one part."""

    part_shape: tuple[int, int]
    #: If not 0, the parts are concatenated between this many unused units, which keep shifted reads within the array.
    #: Otherwise they are stacked.
    margin: int = 0
    transforms: tuple[plgpu.Transform, ...] = ()

    def get_gathered_shape(self, block_count: int) -> tuple[int, ...]:
        row_count, column_count = self.part_shape
        if self.margin:
            return block_count * row_count + 2 * self.margin, column_count
        return block_count, row_count, column_count


class Exchange:
    """The static part: which operands a stage gathers, and the memory for that."""

    def __init__(self, nodes: Iterable[TileNode], tile_shape: TileShape) -> None:
        nodes = list(nodes)
        self.tile_shape = tile_shape
        self.matmul_operands = list(dict.fromkeys(x for n in nodes if isinstance(n, Matmul) for x in n.operands))
        self.reductions = [node for node in nodes if isinstance(node, Reduce)]
        #: By the type of the nodes that read it, or by the index of the tile that it holds for shifts and broadcasts.
        self.channels: dict[type | int, _Channel] = {}
        if self.matmul_operands:
            shape = len(self.matmul_operands) * SLOT_COUNT, MATMUL_TILE_SIZE
            self.channels[Matmul] = _Channel(shape, transforms=OPERAND_TRANSFORMS)
        if self.reductions:
            self.channels[Reduce] = _Channel((_round_up_units(len(self.reductions)), SLOT_COUNT))
        for node in nodes:
            if isinstance(node, (Shift, Broadcast)):
                margin = _round_up_units(abs(node.offset)) if isinstance(node, Shift) else 0
                channel = _Channel(tile_shape.block_shape, margin)
                self.channels[node.operands[0]] = max(channel, self.channels.get(node.operands[0], channel))

    def count_shared_bytes(self) -> int:
        buffers = jax.tree.leaves(self.list_scratch_types()[:2])
        return _BARRIER_BYTES + sum(pl.cdiv(4 * math.prod(buffer.shape), _ALIGNMENT) * _ALIGNMENT for buffer in buffers)

    def list_global_types(self, group_count: int) -> list[jax.ShapeDtypeStruct]:
        """Return the types of `ExchangeBuffers.parts_gmem`."""
        block_count = self.tile_shape.block_count
        shapes = [(group_count * 2 * block_count, *channel.part_shape) for channel in self.channels.values()]
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes if block_count > 1]

    def list_scratch_types(self) -> list[Any]:
        """Return the types of the last fields of `ExchangeBuffers`."""
        block_count, channels = self.tile_shape.block_count, self.channels.values()
        gathered = [
            plgpu.SMEM(each.get_gathered_shape(block_count), np.float32, transforms=each.transforms)
            for each in channels
        ]
        if block_count == 1:
            return [gathered]
        return [
            gathered,
            [plgpu.SMEM(each.part_shape, np.float32, transforms=each.transforms) for each in channels],
            plgpu.Barrier(num_arrivals=sum(block_count if each.margin else 1 for each in channels)),
            plgpu.ClusterBarrier(collective_axes=(BLOCK_AXIS,), num_barriers=2),
        ]


@dataclasses.dataclass
class ExchangeBuffers:
    """Emits an exchange. Each list has a buffer for each channel; a single block needs only `gathered_smem`."""

    exchange: Exchange
    parts_gmem: Sequence[Ref]
    gathered_smem: Sequence[Ref]
    own_parts_smem: Sequence[Ref] = ()
    copy_barrier: Ref = None
    cluster_barriers: Ref = None

    def gather_operands(self, tiles: Mapping[int, jax.Array], step: jax.Array) -> None:
        exchange = self.exchange
        parts = self.own_parts_smem or [self._get_part(key, 0) for key in exchange.channels]
        for key, part in zip(exchange.channels, parts, strict=True):
            if key is Matmul:
                for index, operand in enumerate(exchange.matmul_operands):
                    destination = part.at[pl.ds(index * SLOT_COUNT, SLOT_COUNT)].transpose((1, 0))
                    destination[...] = plgpu.layout_cast(tiles[operand], plgpu.Layout.WGMMA_TRANSPOSED)
            elif isinstance(key, int):
                part[...] = tiles[key]
            else:
                for index, node in enumerate(exchange.reductions):
                    part[index] = _BLOCK_REDUCTIONS[node.reducer](tiles[node.operands[0]], 0)
        plgpu.commit_smem()
        if self.own_parts_smem:
            self._gather_parts(lax.rem(step, 2))

    def compute_matmul(self, node: Matmul, weights: WeightBuffer) -> jax.Array:
        operand_indices = list(map(self.exchange.matmul_operands.index, node.operands))
        return weights.multiply_chunks(self._get_gathered(Matmul), operand_indices)

    def read_reduction(self, node: Reduce) -> jax.Array:
        index = self.exchange.reductions.index(node)
        blocks = range(self.exchange.tile_shape.block_count)
        partial_results = [self._broadcast_unit(self._get_part(Reduce, block).at[index]) for block in blocks]
        return functools.reduce(ELEMENTWISE_RULES[node.reducer], partial_results)

    def read_broadcast(self, node: Broadcast) -> jax.Array:
        block, unit = divmod(node.unit, self.exchange.tile_shape.units_per_block)
        return self._broadcast_unit(self._get_part(node.operands[0], block).at[unit])

    def read_shift(self, node: Shift) -> jax.Array:
        (key,), unit_count = node.operands, self.exchange.tile_shape.units_per_block
        start = self.exchange.channels[key].margin + lax.axis_index(BLOCK_AXIS) * unit_count + node.offset
        return load_tiles(self._get_gathered(key).at[pl.ds(start, unit_count)])

    def _gather_parts(self, parity: jax.Array) -> None:
        block_count = self.exchange.tile_shape.block_count
        first_part = (lax.axis_index(GROUP_AXIS) * 2 + parity) * block_count
        for part, parts_gmem in zip(self.own_parts_smem, self.parts_gmem, strict=True):
            plgpu.copy_smem_to_gmem(part, parts_gmem.at[first_part + lax.axis_index(BLOCK_AXIS)])
        plgpu.wait_smem_to_gmem(0)
        plgpu.barrier_arrive(self.cluster_barriers.at[parity])
        plgpu.barrier_wait(self.cluster_barriers.at[parity])
        for (key, channel), parts_gmem in zip(self.exchange.channels.items(), self.parts_gmem, strict=True):
            if channel.margin:
                copies = [(parts_gmem.at[first_part + n], self._get_part(key, n)) for n in range(block_count)]
            else:
                copies = [(parts_gmem.at[pl.ds(first_part, block_count)], self._get_gathered(key))]
            for source, destination in copies:
                plgpu.copy_gmem_to_smem(source, destination, self.copy_barrier)
        plgpu.barrier_wait(self.copy_barrier)

    def _get_gathered(self, key: type | int) -> Ref:
        return self.gathered_smem[list(self.exchange.channels).index(key)]

    def _get_part(self, key: type | int, block: int) -> Ref:
        (row_count, _), margin, _ = self.exchange.channels[key]
        return self._get_gathered(key).at[pl.ds(margin + block * row_count, row_count) if margin else block]

    def _broadcast_unit(self, unit_smem: Ref) -> jax.Array:
        values = plgpu.load(unit_smem, layout=TILE_LAYOUT.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self.exchange.tile_shape.block_shape, (1,)), TILE_LAYOUT)
