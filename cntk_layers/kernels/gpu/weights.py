"""The recurrent weights of a thread block: square chunks in shared memory, in the order in which a time step uses them.

The chunks that do not fit are streamed from L2 through a ring buffer, ahead of their use and across time steps.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cntk_layers.kernels.gpu.elementwise import round_to_tf32
from cntk_layers.kernels.gpu.target import MATMUL_TILE_SIZE, SLOT_COUNT
from cntk_layers.kernels.gpu.tiles import Matmul
from cntk_layers.kernels.rows.translation import UnsupportedError

#: Memory or a barrier within a kernel. Pallas's annotations name abstract types, which no argument has.
type Ref = Any

#: The tiling and swizzle that `wgmma` requires of float32 operands, whose last axis must be the contracted one.
OPERAND_TRANSFORMS = (plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_CHUNK_SHAPE = (MATMUL_TILE_SIZE, MATMUL_TILE_SIZE)
_CHUNK_BYTES = 4 * MATMUL_TILE_SIZE**2
_RING_SIZE = 4
# The code is fully unrolled, so this bounds the compile time.
_MAX_CHUNK_COUNT = 256


def pack_weights(nodes: Sequence[Matmul], buffers: Sequence[jax.Array], unit_count: int, block_count: int) -> jax.Array:
    """Return [blocks * chunks, columns, depth]. A copy to shared memory allows no fourth axis."""
    chunks = [_pack_weight(node, buffers[node.statement.rhs_buffer], unit_count, block_count) for node in nodes]
    return jnp.concatenate(chunks, 1).reshape(-1, *_CHUNK_SHAPE)


def _pack_weight(node: Matmul, weight: jax.Array, unit_count: int, block_count: int) -> jax.Array:
    """Return [blocks, chunks, columns, depth], with a chunk for each operand of `node` and each block's part of it."""
    statement, padded_count = node.statement, block_count * MATMUL_TILE_SIZE
    shape = statement.column_count, statement.depth
    matrix = weight.reshape(shape) if statement.is_rhs_transposed else weight.reshape(shape[::-1]).T
    matrix = matrix[node.first_column : node.first_column + unit_count]
    matrix = jnp.pad(matrix, [(0, padded_count - len(matrix)), (0, -statement.depth % unit_count)])
    exact = jnp.pad(matrix.reshape(padded_count, -1, unit_count), [(0, 0), (0, 0), (0, padded_count - unit_count)])
    parts = round_to_tf32(exact)
    if statement.is_full_precision:
        parts = jnp.concatenate([parts, parts, exact - parts], 1)
    return parts.reshape(block_count, MATMUL_TILE_SIZE, -1, MATMUL_TILE_SIZE).swapaxes(1, 2)


class WeightPlan(NamedTuple):
    """The first `streamed_count` chunks pass through the ring buffer, and the others stay in shared memory."""

    chunk_count: int
    streamed_count: int

    @property
    def ring_size(self) -> int:
        return min(_RING_SIZE, self.streamed_count)

    def list_scratch_types(self) -> list[Any]:
        """Return the types of the last fields of `WeightBuffer`."""
        buffer_count = self.ring_size + self.chunk_count - self.streamed_count
        chunks = plgpu.SMEM((buffer_count, *_CHUNK_SHAPE), np.float32, transforms=OPERAND_TRANSFORMS)
        return [chunks, plgpu.Barrier(num_barriers=self.ring_size + 1)]


def plan_weights(chunk_count: int, available_bytes: int) -> WeightPlan:
    buffer_count = available_bytes // _CHUNK_BYTES
    if chunk_count <= buffer_count:
        return WeightPlan(chunk_count, 0)
    # A multiple of the ring's size, so that a chunk has the same buffer in every time step.
    streamed_count = pl.cdiv(chunk_count - buffer_count + _RING_SIZE, _RING_SIZE) * _RING_SIZE
    if streamed_count > chunk_count or buffer_count < _RING_SIZE:
        raise UnsupportedError(f"only {available_bytes} bytes of shared memory remain for the weights")
    if chunk_count > _MAX_CHUNK_COUNT:
        raise UnsupportedError(f"a thread block's weights exceed {_MAX_CHUNK_COUNT * _CHUNK_BYTES} bytes")
    return WeightPlan(chunk_count, streamed_count)


@dataclasses.dataclass
class WeightBuffer:
    """Emits the copies and matmuls of one thread block. A time step must use each chunk once."""

    plan: WeightPlan
    chunks_gmem: Ref
    #: The ring buffer, then the resident chunks.
    chunks_smem: Ref
    #: One for each chunk of the ring buffer, and one for the resident chunks.
    barriers: Ref
    _next_chunk: int = 0

    def emit_prologue(self) -> None:
        plan = self.plan
        for chunk in range(plan.ring_size):
            self._start_copy(chunk, chunk)
        if resident_count := plan.chunk_count - plan.streamed_count:
            source = self.chunks_gmem.at[pl.ds(plan.streamed_count, resident_count)]
            destination = self.chunks_smem.at[pl.ds(plan.ring_size, resident_count)]
            plgpu.copy_gmem_to_smem(source, destination, self.barriers.at[plan.ring_size])
            plgpu.barrier_wait(self.barriers.at[plan.ring_size])

    def emit_epilogue(self) -> None:
        """Await the copies for the time step after the last, since they write to this block's shared memory."""
        for index in range(self.plan.ring_size):
            plgpu.barrier_wait(self.barriers.at[index])

    def multiply_chunks(self, parts_smem: Ref, operand_indices: Sequence[int]) -> jax.Array:
        """Return the next chunks times these operands of [blocks, operands * slots, depth], as [columns, slots]."""
        plan, block_count = self.plan, parts_smem.shape[0]

        def add_product(accumulator: Ref, operand: int, first_chunk: int, is_streamed: bool, block: jax.Array) -> None:
            chunk = first_chunk + block
            index = lax.rem(chunk, _RING_SIZE) if is_streamed else chunk - plan.streamed_count + plan.ring_size
            if is_streamed:
                plgpu.barrier_wait(self.barriers.at[index])
            operand_smem = parts_smem.at[block, pl.ds(operand * SLOT_COUNT, SLOT_COUNT)]
            plgpu.wgmma(accumulator, self.chunks_smem.at[index], operand_smem.transpose((1, 0)))
            if is_streamed:
                plgpu.wgmma_wait(0)
                self._start_copy(lax.rem(chunk + _RING_SIZE, plan.streamed_count), index)

        def sum_products(accumulator: Ref) -> jax.Array:
            # Unrolled, these loops would spill registers, since LLVM hoists the address of every chunk.
            for operand in operand_indices:
                split = min(max(plan.streamed_count - self._next_chunk, 0), block_count)
                for start, stop, is_streamed in ((0, split, True), (split, block_count, False)):
                    if start < stop:
                        pl.loop(start, stop)(
                            functools.partial(add_product, accumulator, operand, self._next_chunk, is_streamed)
                        )
                self._next_chunk += block_count
            return accumulator[...]

        return pl.run_scoped(sum_products, plgpu.ACC((MATMUL_TILE_SIZE, SLOT_COUNT)))

    def _start_copy(self, chunk: jax.Array | int, index: jax.Array | int) -> None:
        plgpu.copy_gmem_to_smem(self.chunks_gmem.at[chunk], self.chunks_smem.at[index], self.barriers.at[index])
