"""Uninitialized arrays. On a CPU, `jax.lax.empty` writes zeros, which costs time for memory that may never be used."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value


@dataclasses.dataclass(frozen=True)
class AllocateBuffers(ParallelKernel):
    """() -> an array of each shape. One call makes them all, since XLA would merge equal calls and copy the result."""

    shapes: tuple[Shape, ...]
    optimize = False

    @property
    def task_count(self) -> int:
        return 1

    @property
    def cost(self) -> int:
        return 0

    @property
    def result_shapes(self) -> list[Shape]:
        return list(self.shapes)

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        """XLA has allocated the results already."""
