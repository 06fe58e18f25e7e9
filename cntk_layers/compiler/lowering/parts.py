"""Runs a program on a batch, or on each part of a `PartitionedBatch`, and merges the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp

from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.batching.partitioning import PartitionedBatch
from cntk_layers.compiler.lowering.interpreter import Effects, Interpreter
from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import Variable
from cntk_layers.ragged import Gradient, RowData, RowGradient, sum_row_gradients


def run_parts[Result](
    program: Program,
    batch: Batch | PartitionedBatch,
    function: Callable[[Batch], tuple[list[Result], Effects]],
    variables: Sequence[Variable | None],
) -> tuple[list[Result], Effects]:
    """Return `function(batch)`, which has a result for each of `variables`.

    The result for a variable with dynamic axes is rows. Any other, and that for None, is a sum over the minibatch.
    """
    if not isinstance(batch, PartitionedBatch):
        return function(batch)
    results, effects = zip(*map(function, batch.parts), strict=True)
    merged = []
    for variable, parts in zip(variables, zip(*results, strict=True), strict=True):
        group = program.layout_group_of.get(variable) if variable else None
        merged.append(batch.merge_rows(program, group, parts) if group else _sum_parts(parts, variable))
    carried_rows = []
    for index, delay in enumerate(program.stateful_delays):
        carries, sequences = [each.carried_rows[index] for each in effects], program.layout_group_of[delay.outputs[0]]
        assert sequences.batch
        carried_rows.append(None if carries[0] is None else batch.merge_rows(program, sequences.batch, carries))
    failures = [jnp.stack(flags).any() for flags in zip(*(each.failures for each in effects), strict=True)]
    return cast(list[Result], merged), Effects({}, carried_rows, failures)


def _sum_parts(parts: Sequence[jax.Array | RowGradient], variable: Variable | None) -> Gradient:
    if variable and isinstance(parts[0], RowGradient):
        indices, values = (jnp.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return sum_row_gradients(indices, values, variable.shape[0])
    return jax.tree.map(lambda *arrays: sum(arrays), *parts)


def compute_outputs(
    program: Program, stored_arrays: Sequence[jax.Array], batch: Batch
) -> tuple[list[RowData], Effects]:
    """Return the padded rows of the program's outputs."""

    def run_part(part: Batch) -> tuple[list[RowData], Effects]:
        interpreter = Interpreter(program, stored_arrays, part).run(program.instructions)
        return interpreter.get_outputs(), interpreter.collect_effects()

    return run_parts(program, batch, run_part, program.outputs)
