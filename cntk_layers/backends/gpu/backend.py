"""`GpuBackend`: XLA's lowerings, arranged for a device whose cost is dominated by launches and synchronization."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax

from cntk_layers.backends.aligners import find_alignment_instructions, replace_aligner
from cntk_layers.backends.fallback import fall_back, log_fallback
from cntk_layers.backends.gpu import attention, loops
from cntk_layers.backends.gpu.affine_analysis import find_scan_obstacle
from cntk_layers.backends.gpu.affine_scan import run_affine_loop
from cntk_layers.backends.gpu.ctc import KernelAligner
from cntk_layers.backends.gpu.exact_matmuls import mark_exact_matmuls
from cntk_layers.backends.xla.backend import XlaBackend
from cntk_layers.compiler.backend import CostModel
from cntk_layers.compiler.ir.graph import FlatGraph, Loop
from cntk_layers.compiler.ir.loop_body import (
    LoopBody,
    LoopCotangents,
    LoopOperands,
    LoopOutputs,
    LoopResiduals,
    LoopSchedule,
)
from cntk_layers.kernels.gpu.target import GpuTarget, get_device_target
from cntk_layers.kernels.rows.translation import UnsupportedError
from cntk_layers.ragged import Rows


@dataclasses.dataclass(frozen=True)
class GpuBackend(XlaBackend):
    """Without `uses_kernels` it emits only portable JAX code, so tests also run it on a CPU."""

    cost_model: CostModel = CostModel(
        compilation_flops=2e14, step_overhead_slots=512, min_step_flops=1e9, negligible_flops=2e9, has_static_loops=True
    )
    max_unroll_factor: int = 8
    #: Compile time grows with the unrolled body, so this bounds its number of instructions.
    max_unrolled_instructions: int = 128
    uses_kernels: bool = False
    #: The GPU to generate kernels for. By default, JAX's default device.
    target: GpuTarget | None = None
    #: Whether attention on float32 may run in bfloat16.
    mixed_precision: bool = False
    #: Whether attention must support forward mode and higher derivatives.
    is_transformable: bool = False

    def make_transformable(self) -> Self:
        return dataclasses.replace(self, is_transformable=True)

    def rewrite_graph(self, graph: FlatGraph) -> None:
        mark_exact_matmuls(graph)
        with fall_back("CTC"):
            for instruction in find_alignment_instructions(graph):
                graph.add(replace_aligner(instruction, KernelAligner(self._get_target())))

    def choose_unroll_factor(self, loop: Loop) -> int:
        """Unrolled time steps share the gathers, the scatters and the graph launch of their iteration."""
        limit = min(self.max_unroll_factor, self.max_unrolled_instructions // max(len(loop.body), 1))
        return 1 << max(limit.bit_length() - 1, 0)

    def compute_attention(
        self, query: Rows, key: Rows, value: Rows, *, is_causal: bool, window: int | None
    ) -> jax.Array:
        with fall_back("attention"):
            target = self._get_target()
            if self.is_transformable:
                raise UnsupportedError("to_jax needs forward mode and higher derivatives")
            if window:
                raise UnsupportedError("it has a sliding window")
            return attention.compute_attention(
                target, query, key, value, is_causal=is_causal, mixed_precision=self.mixed_precision
            )
        return super().compute_attention(query, key, value, is_causal=is_causal, window=window)

    def run_loop(self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> list[jax.Array]:
        if obstacle := find_scan_obstacle(body, operands):
            log_fallback("associative scan of a loop", obstacle)
            return super().run_loop(body, schedule, operands)
        return run_affine_loop(body, schedule, operands)

    def run_loop_forward(
        self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands, *, save_residuals: bool
    ) -> LoopOutputs:
        with fall_back("forward pass of a loop"):
            return loops.run_forward(self._get_target(), body, schedule, operands, save_residuals)
        return super().run_loop_forward(body, schedule, operands, save_residuals=save_residuals)

    def run_loop_backward(
        self, body: LoopBody, residuals: LoopResiduals, cotangents: Sequence[jax.Array]
    ) -> LoopCotangents:
        with fall_back("backward pass of a loop"):
            return loops.run_backward(self._get_target(), body, residuals, cotangents)
        return super().run_loop_backward(body, residuals, cotangents)

    def _get_target(self) -> GpuTarget:
        """Raise `UnsupportedError` unless kernels can run."""
        if not self.uses_kernels:
            raise UnsupportedError("CNTK_LAYERS_GPU_KERNELS is not 1")
        return self.target or get_device_target()
