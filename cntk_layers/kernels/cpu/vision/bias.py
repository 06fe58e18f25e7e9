"""The backward pass of the bias and the ReLU that are fused into a convolution."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from cntk_layers.kernels.cpu.codegen.kernel import Phase, Shape
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.pixels import PixelKernel, PixelOperands, sum_pixels

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value


def _mask_and_sum_cotangent(builder: FunctionBuilder, cotangent: Value, activation: Value) -> list[Value]:
    return [builder.select(activation > 0.0, cotangent, builder.zero)] * 2


@dataclasses.dataclass(frozen=True)
class BiasBackward(PixelKernel):
    """(cotangent) -> (task sums, bias gradient).

    If `has_relu`: (cotangent, activations) -> (masked cotangent, task sums, bias gradient).
    """

    has_relu: bool

    @property
    def cost(self) -> int:
        return self.matrix_cost * (3 if self.has_relu else 1)

    @property
    def result_shapes(self) -> list[Shape]:
        shapes: list[Shape] = [(self.task_count, self.channel_count), (self.channel_count,)]
        return [self.shape, *shapes] if self.has_relu else shapes

    @property
    def phases(self) -> Sequence[Phase]:
        return [Phase(self.task_count, self._emit_task_sums), Phase(1, self._emit_totals)]

    def _emit_task_sums(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        *matrices, task_sums, _ = buffers
        operands = PixelOperands(matrices[:2], outputs=matrices[2:], sums=[task_sums])
        function = _mask_and_sum_cotangent if self.has_relu else sum_pixels
        self.map_task_pixels(builder, function, operands, task, self.pixel_count)

    def _emit_totals(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        self.sum_over_tasks(builder, *buffers[-2:])


def differentiate_bias_and_relu(
    target: CpuTarget, cotangent: jax.Array, activations: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The cotangent of the plain convolution, and the bias gradient. Without a ReLU, `activations` is None."""
    target = target.fit_vector_width(cotangent.shape[-1])
    if activations is None:
        return cotangent, BiasBackward(target, cotangent.shape, has_relu=False)(cotangent)[-1]
    masked_cotangent, _, bias_gradient = BiasBackward(target, cotangent.shape, has_relu=True)(cotangent, activations)
    return masked_cotangent, bias_gradient
