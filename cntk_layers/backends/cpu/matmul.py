"""When matmuls use the CPU kernels, and the matmul of a loop that is not compiled into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cntk_layers.compiler.ir.loop_body import LoopMatmul, ReplayContext, RowSpec
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.dense import compute_weight_gradient
from cntk_layers.kernels.cpu.matmul.panels import multiply_panels, pack_panels
from cntk_layers.kernels.rows.translation import UnsupportedError

# Generating a kernel for a smaller matmul takes longer than it saves, and a narrower one would not fill a tile.
_MIN_MULTIPLY_ADDS, _MIN_COLUMNS = 1_000_000, 8
# With more rows, packing within the matmul takes a negligible share of its time.
_MAX_PREPACKED_ROW_COUNT = 128
_MIN_PREPACKED_SIZE = 2**15


def _is_large_matmul(row_count: int, weight: jax.Array) -> bool:
    return row_count * weight.size >= _MIN_MULTIPLY_ADDS and weight.shape[-1] >= _MIN_COLUMNS


def is_worth_prepacking(row_count: int, weight: jax.Array) -> bool:
    """Whether inference should keep a packed copy of `weight`. XLA multiplies a single row without packing."""
    min_size = _MIN_MULTIPLY_ADDS if row_count == 1 else _MIN_PREPACKED_SIZE
    return row_count <= _MAX_PREPACKED_ROW_COUNT and weight.size >= min_size and weight.shape[-1] >= _MIN_COLUMNS


def require_large_matmul(row_count: int, weight: jax.Array) -> None:
    if not _is_large_matmul(row_count, weight):
        raise UnsupportedError(f"it has fewer than {_MIN_MULTIPLY_ADDS} multiply-adds or {_MIN_COLUMNS} columns")


class PanelMatmul(LoopMatmul):
    """`rows @ weight`, with the weight packed into panels once. XLA would pack it at every time step."""

    def __init__(self, target: CpuTarget, operand: RowSpec, result: RowSpec) -> None:
        super().__init__(jnp.matmul, operand, result)
        self._target = target

    def prepare_forward(self, invariants: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return [pack_panels(self._target, invariants[0]), *invariants[1:]]

    def prepare_backward(self, invariants: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return [pack_panels(self._target, invariants[0], transpose=True)]

    def multiply_prepared(self, operand: jax.Array, weight: jax.Array) -> jax.Array:
        return multiply_panels(self._target, operand, weight, self.result_spec.shape[-1])

    def run_backward(
        self, context: ReplayContext, operands: Sequence[jax.Array], cotangents: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        return [multiply_panels(self._target, cotangents[0], context.invariants[0], operands[0].shape[-1])]

    def compute_weight_gradient(
        self, weight: jax.Array, row_count: jax.Array, operand: jax.Array, cotangent: jax.Array
    ) -> jax.Array:
        if _is_large_matmul(len(operand), weight):
            return compute_weight_gradient(self._target, row_count, operand, cotangent)
        return super().compute_weight_gradient(weight, row_count, operand, cotangent)
