"""The matmul of inference and decoding: few rows, by a packed weight that may come from main memory every time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.sizes import split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import Matrix, Prefetch, get_prefetch_length, multiply_panel
from cntk_layers.kernels.cpu.matmul.panels import PanelMatmul, pack_panels
from cntk_layers.ragged import Rows

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# This many rows of a panel stay in the L1 cache.
_CHUNK_DEPTH = 256
# The cost of loading one weight from main memory, in multiply-adds.
_LOAD_COST = 8


@dataclasses.dataclass(frozen=True)
class StreamingMatmul(PanelMatmul):
    """(valid_count, lhs, panels) -> as `PanelMatmul`, with copies of row 0 in the padding rows.

    A task reads its panels once, in order. While it multiplies by one chunk, it prefetches the next.
    """

    @property
    def cost(self) -> int:
        return (self.row_count + _LOAD_COST) * self.depth * self.column_count

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        (counts, lhs, packed, result), block_width = buffers, self.target.block_width
        valid_count, prefetch_length = (
            builder.clip(counts.load_int32(0), 1, self.row_count),
            get_prefetch_length(self.target, self.row_count),
        )
        first_panel, panel_count = split_range(self.panel_count, self.task_count, task)
        columns, stride = (
            Matrix(result + first_panel * block_width, self.result_shapes[0][1]),
            prefetch_length * block_width,
        )
        with builder.for_range(panel_count) as panel, builder.for_chunks(self.depth, _CHUNK_DEPTH) as first_row:
            depth = builder.clip(self.depth - first_row, 0, _CHUNK_DEPTH)
            chunk = packed + ((first_panel + panel) * self.padded_depth + first_row) * block_width
            prefetch = Prefetch(
                chunk + depth * block_width, depth * block_width // stride, stride, block_width * stride
            )
            operands = columns.get_submatrix(0, panel * block_width), Matrix(lhs + first_row, self.depth), chunk
            should_accumulate = builder.clip(first_row, 0, 1)
            multiply_panel(
                builder,
                self.target,
                *operands,
                valid_count,
                depth,
                should_accumulate,
                prefetch,
                prefetch_length=prefetch_length,
            )
        with builder.for_range(self.row_count - valid_count) as index:
            columns.start.copy_to(columns.get_row(valid_count + index), panel_count * block_width)


def prepare_matmul(target: CpuTarget, weight: jax.Array, is_transposed: bool) -> Callable[[Rows], jax.Array]:
    """`Backend.prepare_matmul`, for a float32 weight."""
    depth, column_count = weight.shape[::-1] if is_transposed else weight.shape
    panels = pack_panels(target, weight, is_transposed)

    def multiply_packed(rows: Rows) -> jax.Array:
        matmul = StreamingMatmul(target, depth, column_count, len(rows.data))
        return matmul(jnp.asarray(rows.layout.count, np.int32), rows.data, panels)[0][:, :column_count]

    return multiply_packed
