"""`CpuBackend`: chooses between a generated kernel and XLA's code for each operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from cntk_layers.backends.aligners import find_alignment_instructions, replace_aligner
from cntk_layers.backends.cpu import binary_convolution, chain, channels_last, ctc, loops, sequential_convolution
from cntk_layers.backends.cpu.matmul import PanelMatmul, is_worth_prepacking, require_large_matmul
from cntk_layers.backends.cpu.skip_connections import materialize_residual_sums
from cntk_layers.backends.cpu.update_barrier import add_update_barrier
from cntk_layers.backends.fallback import fall_back
from cntk_layers.backends.xla.backend import XlaBackend
from cntk_layers.compiler.backend import ParameterVjp, PreparedMatmul
from cntk_layers.compiler.ir.graph import FlatGraph
from cntk_layers.compiler.ir.loop_body import (
    LoopBody,
    LoopCotangents,
    LoopMatmul,
    LoopOperands,
    LoopOutputs,
    LoopResiduals,
    LoopSchedule,
    RowSpec,
)
from cntk_layers.kernels.cpu import attention, cached_attention, lookup
from cntk_layers.kernels.cpu.allocation import AllocateBuffers
from cntk_layers.kernels.cpu.codegen.target import CpuTarget, get_host_target
from cntk_layers.kernels.cpu.matmul import dense, streaming
from cntk_layers.kernels.cpu.matmul.panels import PackPanels
from cntk_layers.kernels.cpu.vision.filters import PackFilters
from cntk_layers.kernels.rows.translation import UnsupportedError
from cntk_layers.ops.structured.tables import as_sequences
from cntk_layers.ragged import FactoredGradient, Rows, RowSelection

# Below these numbers of elements, generating a kernel takes longer than it saves.
_MIN_LOOP_WEIGHT_SIZE, _MIN_TABLE_SIZE = 4096, 2**22
# XLA compiles the updates of fewer parameters than this in less time than LLVM takes to load.
_MIN_PARAMETER_COUNT = 4


@dataclasses.dataclass(frozen=True)
class CpuBackend(XlaBackend):
    uses_kernels: bool = True
    #: Whether attention, and matmuls outside loops, must support forward mode and higher derivatives.
    is_transformable: bool = False
    #: Whether programs have no gradient. Their kernels are then outside `custom_vjp`, where `is_packing` can see them.
    is_inference_only: bool = False
    #: The processor to generate code for. By default the host, which is detected on first use, since that loads LLVM.
    target: CpuTarget | None = None

    def specialize_for_inference(self) -> Self:
        return dataclasses.replace(self, is_inference_only=self.uses_kernels)

    def make_transformable(self) -> Self:
        return dataclasses.replace(self, is_transformable=True)

    def split_device(self, max_count: int) -> tuple[int, Self]:
        target = (self.target or get_host_target()) if self.uses_kernels and max_count > 1 else None
        if target is None:
            return super().split_device(max_count)
        count = min(max_count, target.core_count)
        return count, dataclasses.replace(
            self, target=dataclasses.replace(target, core_count=target.core_count // count)
        )

    def rewrite_graph(self, graph: FlatGraph) -> None:
        with fall_back("sequential convolution"):
            if convolutions := sequential_convolution.find_convolutions(graph):
                self._require_first_order()
                sequential_convolution.use_kernels(graph, convolutions, self._get_target())
        with fall_back("convolution"):
            if channels_last.has_kernel_convolution(graph):
                channels_last.convert_to_channels_last(graph, self._get_target(), self.is_inference_only)
        with fall_back("binary convolution"):
            for instruction in binary_convolution.find_binary_convolutions(graph):
                graph.add(binary_convolution.make_kernel_instruction(instruction, self._get_target()))
        with fall_back("forward algorithm of a CRF"):
            for instruction in chain.find_chain_instructions(graph):
                self._require_first_order()
                graph.add(chain.make_kernel_instruction(instruction, self._get_target()))
        with fall_back("CTC"):
            for instruction in find_alignment_instructions(graph):
                self._require_first_order()
                graph.add(replace_aligner(instruction, ctc.KernelAligner(self._get_target())))
        materialize_residual_sums(graph)

    def compute_matmul(self, rows: Rows, weight: jax.Array) -> jax.Array:
        with fall_back(f"matmul of {rows.data.shape} by {weight.shape}"):
            self._require_first_order()
            if self.is_inference_only and is_worth_prepacking(len(rows.data), weight):
                return streaming.prepare_matmul(self._get_target(rows.data, weight), weight, False)(rows)
            require_large_matmul(len(rows.data), weight)
            return dense.multiply_rows(self._get_target(rows.data, weight), rows.layout.count, rows.data, weight)
        return super().compute_matmul(rows, weight)

    def compute_attention(
        self, query: Rows, key: Rows, value: Rows, *, is_causal: bool, window: int | None
    ) -> jax.Array:
        with fall_back("attention"):
            self._require_first_order()
            arrays, layouts = (query.data, key.data, value.data), (as_sequences(query.layout), key.layout)
            return attention.compute_attention(
                self._get_target(*arrays), *layouts, *arrays, is_causal=is_causal, window=window
            )
        return super().compute_attention(query, key, value, is_causal=is_causal, window=window)

    def prepare_matmul(self, weight: jax.Array, *, is_transposed: bool) -> PreparedMatmul:
        with fall_back(f"panel packing of a decoder's weight of shape {weight.shape}"):
            _require_size(weight, _MIN_LOOP_WEIGHT_SIZE)
            return streaming.prepare_matmul(self._get_target(weight), weight, is_transposed)
        return super().prepare_matmul(weight, is_transposed=is_transposed)

    def allocate_buffers(self, specs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        with fall_back("allocation of a key-value cache"):
            return AllocateBuffers(self._get_target(*specs), tuple(spec.shape for spec in specs))()
        return super().allocate_buffers(specs)

    def attend_to_cache(self, query: Rows, keys: jax.Array, values: jax.Array, selection: RowSelection) -> jax.Array:
        with fall_back("attention of a decoding step"):
            target = self._get_target(query.data, keys, values)
            return cached_attention.attend_to_cache(target, query, keys, values, selection)
        return super().attend_to_cache(query, keys, values, selection)

    def gather_rows(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        with fall_back(f"lookup in a table of shape {table.shape}"):
            _require_size(table, _MIN_TABLE_SIZE)
            return lookup.gather_rows(self._get_target(table), table, indices)
        return super().gather_rows(table, indices)

    def create_loop_matmul(self, operand: RowSpec, weight: jax.Array, result: RowSpec) -> LoopMatmul:
        with fall_back(f"panel packing of a recurrent weight of shape {weight.shape}"):
            _require_size(weight, _MIN_LOOP_WEIGHT_SIZE)
            return PanelMatmul(self._get_target(weight), operand, result)
        return super().create_loop_matmul(operand, weight, result)

    def run_loop(self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> list[jax.Array]:
        if self.is_inference_only:
            return self.run_loop_forward(body, schedule, operands, save_residuals=False).buffers
        return super().run_loop(body, schedule, operands)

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

    def compute_parameter_gradients(
        self, vjp_function: ParameterVjp, cotangent: jax.Array, *, allow_factored: bool
    ) -> Mapping[int, jax.Array | FactoredGradient]:
        with dense.record_factored_gradients() as get_factors:
            gradients = vjp_function(cotangent)
        if not allow_factored:
            return add_update_barrier(gradients, None)
        target = None
        with fall_back("update of a stored gradient"):
            if len(gradients) < _MIN_PARAMETER_COUNT:
                raise UnsupportedError(f"the model has fewer than {_MIN_PARAMETER_COUNT} parameters")
            target = self._get_target()
        return add_update_barrier({index: get_factors(gradient) for index, gradient in gradients.items()}, target)

    def _get_target(self, *operands: jax.Array | jax.ShapeDtypeStruct) -> CpuTarget:
        """Raise `UnsupportedError` unless kernels can run, on these operands."""
        if not self.uses_kernels:
            raise UnsupportedError("CNTK_LAYERS_KERNELS is 0")
        for operand in operands:
            if operand.dtype != np.float32:
                raise UnsupportedError(f"kernels take float32, got {operand.dtype}")
        if target := self.target or get_host_target():
            return target
        raise UnsupportedError("kernels need Linux, AVX2 or AVX-512, and a compatible jaxlib")

    def _require_first_order(self) -> None:
        if self.is_transformable:
            raise UnsupportedError("to_jax needs forward mode and higher derivatives")


def is_packing(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a kernel whose first result is a weight in the layout that other kernels read."""
    return isinstance(equation.params.get("kernel"), (PackPanels, PackFilters))


def _require_size(array: jax.Array, min_size: int) -> None:
    if array.size < min_size:
        raise UnsupportedError(f"it has fewer than {min_size} elements")
