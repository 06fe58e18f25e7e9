"""The two passes over a loop as functions of one row, which the CPU and GPU loop kernels compile."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from cntk_layers.compiler.ir.loop_body import (
    DeferredRows,
    LoopBody,
    LoopCotangents,
    LoopMatmul,
    LoopOutputs,
    LoopResiduals,
    OpResiduals,
    ReplayContext,
    replay_op,
)
from cntk_layers.kernels.rows.translation import UnsupportedError

type Arrays = list[jax.Array]


class RowFunctions:
    """Raises `UnsupportedError` for a body whose residual ops are not all matmuls."""

    def __init__(self, body: LoopBody) -> None:
        matmuls = [op for op in body.residual_ops if isinstance(op, LoopMatmul)]
        if len(matmuls) < len(body.residual_ops):
            raise UnsupportedError("the loop calls a UserFunction")
        self._step_function = body.step_function
        #: These take unpacked weights, since each kernel packs them itself.
        self.matmuls = [LoopMatmul(each.function, each.operand_spec, each.result_spec) for each in matmuls]

    def compute_forward(
        self, save_residuals: bool, inputs: Arrays, states: Arrays, weights: Arrays, addends: list[Arrays]
    ) -> LoopOutputs:
        saved: dict[int, OpResiduals[jax.Array]] = {}

        def call_op(index: int, op_operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
            product = self.matmuls[index].function(op_operands[0], weights[index])
            saved[index] = OpResiduals([sum(addends[index], product)])
            return saved[index].results

        results = self._step_function(inputs, states, call_op)
        return LoopOutputs(results, [saved[index] for index in sorted(saved)] if save_residuals else [])

    def compute_backward(
        self,
        residuals: LoopResiduals,
        inputs: Arrays,
        states: Arrays,
        weights: Arrays,
        op_results: list[Arrays],
        cotangents: Arrays,
    ) -> tuple[LoopCotangents, Arrays]:
        """Return the cotangents that `residuals` requires, and those of `states`. `cotangents` are the buffers'."""

        def recompute_row(
            differentiated: dict[int, jax.Array], states: Arrays, op_results: list[Arrays]
        ) -> tuple[Arrays, dict[int, Arrays]]:
            seen_operands = {}

            def call_op(index: int, op_operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
                seen_operands[index] = list(op_operands)
                context = ReplayContext([weights[index]])
                return replay_op(self.matmuls[index], list(op_operands), op_results[index], context)

            step_inputs = [differentiated.get(index, x) for index, x in enumerate(inputs)]
            return self._step_function(step_inputs, states, call_op), seen_operands

        differentiated = {index: inputs[index] for index in residuals.differentiated_inputs}
        _, vjp_function, op_operands = jax.vjp(recompute_row, differentiated, states, op_results, has_aux=True)
        input_cotangents, state_cotangents, result_cotangents = vjp_function(cotangents)
        deferred_rows = {n: DeferredRows(op_operands[n], result_cotangents[n]) for n in residuals.differentiated_ops}
        return LoopCotangents(input_cotangents, deferred_rows), state_cotangents
