"""Joins a back end's forward and backward pass over a loop into one differentiable function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from cntk_layers.compiler.ir.loop_body import (
    LoopBody,
    LoopCotangents,
    LoopOperands,
    LoopOutputs,
    LoopResiduals,
    LoopSchedule,
)


class LoopPasses(Protocol):
    def run_loop_forward(
        self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands, *, save_residuals: bool
    ) -> LoopOutputs: ...

    def run_loop_backward(
        self, body: LoopBody, residuals: LoopResiduals, cotangents: Sequence[jax.Array]
    ) -> LoopCotangents:
        """`cotangents` are those of the buffers."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run_loop(passes: LoopPasses, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> list[jax.Array]:
    return passes.run_loop_forward(body, schedule, operands, save_residuals=False).buffers


def _run_loop_fwd(
    passes: LoopPasses, body: LoopBody, schedule: LoopSchedule, primals: LoopOperands
) -> tuple[list[jax.Array], LoopResiduals]:
    schedule, operands = custom_vjp_primal_tree_values((schedule, primals))
    outputs = passes.run_loop_forward(body, schedule, operands, save_residuals=True)
    inputs = tuple(index for index, primal in enumerate(primals.inputs) if _requires_gradient(primal))
    ops = tuple(index for index, arrays in enumerate(primals.invariants) if any(map(_requires_gradient, arrays)))
    return outputs.buffers, LoopResiduals(schedule, operands, outputs, inputs, ops)


def _requires_gradient(primal: object) -> bool:
    return isinstance(primal, CustomVJPPrimal) and primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)


def _run_loop_bwd(
    passes: LoopPasses, body: LoopBody, residuals: LoopResiduals, buffer_cotangents: Sequence[jax.Array | SymbolicZero]
) -> tuple[None, LoopOperands]:
    instantiated = [jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in buffer_cotangents]
    cotangents, operands = passes.run_loop_backward(body, residuals, instantiated), residuals.operands
    invariant_cotangents = {}
    for index, deferred in cotangents.deferred_rows.items():
        (weight, *addends), (cotangent,) = operands.invariants[index], deferred.result_cotangents
        row_count, (operand,) = residuals.schedule.row_count, deferred.operands
        weight_gradient = body.get_matmul(index).compute_weight_gradient(weight, row_count, operand, cotangent)
        invariant_cotangents[index] = [weight_gradient, *[cotangent] * len(addends)]
    # None stands for a zero cotangent.
    return None, LoopOperands(
        [cotangents.inputs.get(index) for index in range(len(operands.inputs))],  # type: ignore[misc]
        [invariant_cotangents.get(index) for index in range(len(operands.invariants))],  # type: ignore[misc]
    )


run_loop.defvjp(_run_loop_fwd, _run_loop_bwd, symbolic_zeros=True)
