"""`XlaBackend`: every lowering as plain JAX code."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from cntk_layers.backends.xla import attention, cached_attention, loop_vjp, loops
from cntk_layers.compiler.backend import CostModel, ParameterVjp, PreparedMatmul
from cntk_layers.compiler.ir.graph import FlatGraph, Loop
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
from cntk_layers.ragged import FactoredGradient, Rows, RowSelection

# The keys that one iteration reads. Where each iteration waits for the host, few decoders should need a second.
_CACHE_CHUNK_SIZE, _STATIC_CACHE_CHUNK_SIZE = 32, 512


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    """The reference implementation of `Backend`. The other back ends subclass it, and are tested against it."""

    cost_model: CostModel = CostModel(compilation_flops=2e11, step_overhead_slots=4)

    def specialize_for_inference(self) -> Self:
        return self

    def make_transformable(self) -> Self:
        return self

    def split_device(self, max_count: int) -> tuple[int, Self]:
        return 1, self

    def rewrite_graph(self, graph: FlatGraph) -> None:
        pass

    def choose_unroll_factor(self, loop: Loop) -> int:
        return 1

    def compute_matmul(self, rows: Rows, weight: jax.Array) -> jax.Array:
        return rows.data @ weight

    def compute_attention(
        self, query: Rows, key: Rows, value: Rows, *, is_causal: bool, window: int | None
    ) -> jax.Array:
        return attention.compute_attention(query, key, value, is_causal, window)

    def prepare_matmul(self, weight: jax.Array, *, is_transposed: bool) -> PreparedMatmul:
        matrix = weight.T if is_transposed else weight
        return lambda rows: rows.data @ matrix

    def allocate_buffers(self, specs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        return [jnp.zeros(spec.shape, spec.dtype) for spec in specs]

    def attend_to_cache(self, query: Rows, keys: jax.Array, values: jax.Array, selection: RowSelection) -> jax.Array:
        chunk_size = _STATIC_CACHE_CHUNK_SIZE if self.cost_model.has_static_loops else _CACHE_CHUNK_SIZE
        return cached_attention.attend_to_cache(query.data, keys, values, selection, chunk_size)

    def gather_rows(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        return table.at[indices].get(mode="clip")

    def create_loop_matmul(self, operand: RowSpec, weight: jax.Array, result: RowSpec) -> LoopMatmul:
        return LoopMatmul(jnp.matmul, operand, result)

    def run_loop(self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> list[jax.Array]:
        return loop_vjp.run_loop(self, body, schedule, operands)

    def run_loop_forward(
        self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands, *, save_residuals: bool
    ) -> LoopOutputs:
        return loops.run_forward(body, schedule, operands, save_residuals)

    def run_loop_backward(
        self, body: LoopBody, residuals: LoopResiduals, cotangents: Sequence[jax.Array]
    ) -> LoopCotangents:
        return loops.run_backward(body, residuals, cotangents)

    def compute_parameter_gradients(
        self, vjp_function: ParameterVjp, cotangent: jax.Array, *, allow_factored: bool
    ) -> Mapping[int, jax.Array | FactoredGradient]:
        return vjp_function(cotangent)
