"""The kernel that runs a `TileProgram` over all time steps. Each cluster of thread blocks runs one group of sequences.

It cannot deadlock. A block waits only for its own copies and for the blocks of its cluster, which the hardware
schedules together. All of those read the same trip count, and a time step has no branch.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cntk_layers.kernels.gpu.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.gpu.exchange import (
    BLOCK_AXIS,
    GROUP_AXIS,
    TILE_LAYOUT,
    Exchange,
    ExchangeBuffers,
    load_tiles,
)
from cntk_layers.kernels.gpu.target import MATMUL_TILE_SIZE, MAX_CLUSTER_SIZE, SLOT_COUNT, GpuTarget
from cntk_layers.kernels.gpu.tiles import (
    Apply,
    Broadcast,
    Carry,
    CrossUnitNode,
    Fill,
    Load,
    Matmul,
    Reduce,
    Shift,
    TileNode,
    TileProgram,
    TileShape,
    UnitsBelow,
)
from cntk_layers.kernels.gpu.weights import Ref, WeightBuffer, plan_weights
from cntk_layers.kernels.rows.translation import UnsupportedError

KERNEL_NAME = "cntk_layers_loop"
# Without matmuls, one block takes up to this many units, which saves the cluster's barriers.
_MAX_SINGLE_BLOCK_UNITS = 320
# No axis of a copy between global and shared memory can be longer.
_MAX_COPY_UNITS = 256
# Mosaic GPU's own scratch memory, and the weights' barriers.
_RESERVED_SHARED_BYTES = 4096
_MAX_GRID_SIZE = 65535


class KernelOperands[Array](NamedTuple):
    """Tiles are concatenated along the units. An operand is None if the program has no use for it."""

    #: `SequenceGroups.step_ranges`.
    step_ranges: Array
    #: [time steps, blocks, tiles * units, slots], for `LoopKernel.row_loads`.
    row_tiles: Array | None
    #: [blocks, tiles * units, slots], for `LoopKernel.static_loads`.
    static_tiles: Array | None
    #: The result of `pack_weights` for `LoopKernel.matmuls`.
    weight_chunks: Array | None


class LoopKernel:
    """Raises `UnsupportedError` if the program does not fit the target. `row_buffers` are the inputs that have rows."""

    def __init__(self, target: GpuTarget, program: TileProgram, row_buffers: Collection[int]) -> None:
        self._target, self._program, self._stages = target, program, program.list_stages()
        nodes = [node for stage in self._stages for node in stage.values()]
        self.row_loads = [node for node in nodes if isinstance(node, Load) and node.buffer in row_buffers]
        self.static_loads = [node for node in nodes if isinstance(node, Load) and node.buffer not in row_buffers]
        self.matmuls = [node for node in nodes if isinstance(node, Matmul)]
        self.tile_shape = _choose_tile_shape(program.unit_count, nodes)
        self._exchanges = [Exchange(stage.values(), self.tile_shape) for stage in self._stages[1:]]
        exchange_bytes = sum(exchange.count_shared_bytes() for exchange in self._exchanges)
        available_bytes = target.shared_memory_bytes - _RESERVED_SHARED_BYTES - exchange_bytes
        if available_bytes < 0:
            raise UnsupportedError(f"moving data between units needs {exchange_bytes} bytes of shared memory")
        chunk_count = self.tile_shape.block_count * sum(len(node.operands) for node in self.matmuls)
        self._weight_plan = plan_weights(chunk_count, available_bytes)

    def get_tiles_shape(self, step_count: int, tile_count: int) -> tuple[int, ...]:
        return step_count, self.tile_shape.block_count, tile_count * self.tile_shape.units_per_block, SLOT_COUNT

    def __call__(self, operands: KernelOperands[jax.Array], step_count: int) -> jax.Array:
        """Return the tiles of `TileProgram.outputs` for `step_count` time steps. Unused ones are uninitialized."""
        group_count, block_count = len(operands.step_ranges), self.tile_shape.block_count
        if max(group_count, block_count) > _MAX_GRID_SIZE:
            raise UnsupportedError(f"a grid of {group_count} by {block_count} blocks exceeds {_MAX_GRID_SIZE} a side")
        mesh: dict[str, Any]
        if self._exchanges and block_count > 1:
            mesh = dict(
                grid=(group_count,), grid_names=(GROUP_AXIS,), cluster=(block_count,), cluster_names=(BLOCK_AXIS,)
            )
        else:
            mesh = dict(grid=(group_count, block_count), grid_names=(GROUP_AXIS, BLOCK_AXIS))
        output_type = jax.ShapeDtypeStruct(self.get_tiles_shape(step_count, len(self._program.outputs)), np.float32)
        return plgpu.kernel(
            self._run_block,
            out_type=(output_type, [exchange.list_global_types(group_count) for exchange in self._exchanges]),
            scratch_types=(
                [exchange.list_scratch_types() for exchange in self._exchanges],
                self._weight_plan.list_scratch_types() if self.matmuls else [],
            ),
            # Every layout is explicit, so the default semantics would only add the time to infer them.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self._target.is_interpreted else None,
            kernel_name=KERNEL_NAME,
            **mesh,
        )(operands)[0]

    def _run_block(
        self,
        operands: KernelOperands[Ref],
        output_gmem: Ref,
        exchanges_gmem: Sequence[Sequence[Ref]],
        exchanges_smem: Sequence[Sequence[Ref]],
        weights_smem: Sequence[Ref],
    ) -> None:
        group, block = lax.axis_index(GROUP_AXIS), lax.axis_index(BLOCK_AXIS)
        first_step, step_count = operands.step_ranges[group, 0], operands.step_ranges[group, 1]
        buffers = zip(self._exchanges, exchanges_gmem, exchanges_smem, strict=True)
        exchanges = [ExchangeBuffers(exchange, gmem, *smem) for exchange, gmem, smem in buffers]
        weights = None
        if operands.weight_chunks is not None:
            chunk_count = self._weight_plan.chunk_count
            chunks_gmem = operands.weight_chunks.at[pl.ds(block * chunk_count, chunk_count)]
            weights = WeightBuffer(self._weight_plan, chunks_gmem, *weights_smem)

        def load_row_tiles(step: jax.Array | int) -> list[jax.Array]:
            return self._load_tiles(operands.row_tiles, first_step + lax.min(step, step_count - 1), block)

        @pl.when(step_count > 0)
        def run_time_steps() -> None:
            static_tiles = dict(zip(self.static_loads, self._load_tiles(operands.static_tiles, block), strict=True))

            def run_time_step(step: jax.Array, state: Sequence[list[jax.Array]]) -> Sequence[list[jax.Array]]:
                carries, row_tiles = state
                # Loading a time step ahead hides the latency of global memory.
                next_row_tiles = load_row_tiles(step + 1)
                loads = static_tiles | dict(zip(self.row_loads, row_tiles, strict=True))
                tiles = self._evaluate_stages(step, loads, carries, exchanges, weights)
                output_gmem[first_step + step, block] = lax.concatenate([tiles[x] for x in self._program.outputs], 0)
                return [tiles[index] for index in self._program.carries], next_row_tiles

            initial_state = [self._fill_tile(0.0) for _ in self._program.carries], load_row_tiles(0)
            if weights:
                weights.emit_prologue()
            lax.fori_loop(0, step_count, run_time_step, initial_state)
            if weights:
                weights.emit_epilogue()

    def _evaluate_stages(
        self,
        step: jax.Array,
        loads: Mapping[Load, jax.Array],
        carries: Sequence[jax.Array],
        exchanges: Sequence[ExchangeBuffers],
        weights: WeightBuffer | None,
    ) -> dict[int, jax.Array]:
        tiles: dict[int, jax.Array] = {}

        def evaluate_node(node: TileNode, exchange: ExchangeBuffers | None) -> jax.Array:
            match node:
                case Apply(primitive):
                    return ELEMENTWISE_RULES[primitive](*(tiles[operand] for operand in node.operands))
                case Fill(hex_value):
                    return self._fill_tile(float.fromhex(hex_value))
                case UnitsBelow(stop):
                    units = plgpu.broadcasted_iota(np.int32, self.tile_shape.block_shape, 0, layout=TILE_LAYOUT)
                    first_unit = lax.axis_index(BLOCK_AXIS) * self.tile_shape.units_per_block
                    return ELEMENTWISE_RULES["lt"](units, stop - first_unit)
                case Load():
                    return loads[node]
                case Carry(index):
                    return carries[index]
                case Shift() if exchange:
                    return exchange.read_shift(node)
                case Broadcast() if exchange:
                    return exchange.read_broadcast(node)
                case Reduce() if exchange:
                    return exchange.read_reduction(node)
                case Matmul() if exchange and weights:
                    return exchange.compute_matmul(node, weights)
            raise AssertionError(node)

        for stage, exchange in zip(self._stages, [None, *exchanges], strict=True):
            if exchange:
                exchange.gather_operands(tiles, step)
            for index, node in stage.items():
                tiles[index] = evaluate_node(node, exchange)
        return tiles

    def _fill_tile(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.tile_shape.block_shape, value, np.float32), TILE_LAYOUT)

    def _load_tiles(self, tiles_gmem: Ref | None, *indices: jax.Array) -> list[jax.Array]:
        if tiles_gmem is None:
            return []
        tiles, size = load_tiles(tiles_gmem.at[indices]), self.tile_shape.units_per_block
        return [lax.slice(tiles, (start, 0), (start + size, SLOT_COUNT)) for start in range(0, len(tiles), size)]


def _choose_tile_shape(unit_count: int, nodes: Sequence[TileNode]) -> TileShape:
    block_count = pl.cdiv(unit_count, MATMUL_TILE_SIZE)
    if not any(isinstance(node, CrossUnitNode) for node in nodes):
        return TileShape(block_count, MATMUL_TILE_SIZE)
    has_matmul = any(isinstance(node, Matmul) for node in nodes)
    if unit_count <= _MAX_SINGLE_BLOCK_UNITS and not has_matmul:
        return TileShape(1, block_count * MATMUL_TILE_SIZE)
    max_unit_count = MAX_CLUSTER_SIZE * (MATMUL_TILE_SIZE if has_matmul else _MAX_COPY_UNITS)
    if unit_count > max_unit_count:
        raise UnsupportedError(f"a state has {unit_count} elements, over {max_unit_count}")
    units_per_block = pl.cdiv(block_count, MAX_CLUSTER_SIZE) * MATMUL_TILE_SIZE
    return TileShape(pl.cdiv(unit_count, units_per_block), units_per_block)
