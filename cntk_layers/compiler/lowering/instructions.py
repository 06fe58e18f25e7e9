"""Applies one instruction's lowering to traced rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp

from cntk_layers.compiler.ir.graph import Instruction, is_literal
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.compiler.passes.padded_axes import get_padding_rule
from cntk_layers.graph.inference import common_dtype
from cntk_layers.graph.op import Rule
from cntk_layers.graph.types import FreeDimension
from cntk_layers.graph.variable import Variable
from cntk_layers.ragged import Layout, Rows, Sparse, dense


@dataclasses.dataclass
class Environment:
    """The traced values that instructions read."""

    training: bool
    #: `Program.padded_variables`.
    padded_variables: Mapping[Variable, LayoutGroup]
    values: dict[Variable, Rows] = dataclasses.field(default_factory=dict)
    #: For each random per-row instruction, one key for each row.
    row_keys: dict[Instruction, Rows] = dataclasses.field(default_factory=dict)
    #: For each layout group with a padded axis, which positions along that axis are valid.
    position_masks: dict[LayoutGroup, Rows] = dataclasses.field(default_factory=dict)
    #: The jitted lowerings that equal per-row instructions share.
    row_functions: dict[Hashable, Rule] = dataclasses.field(default_factory=dict)

    def copy(self) -> Environment:
        return dataclasses.replace(self, values=dict(self.values), row_keys=dict(self.row_keys))

    def read_operand(self, instruction: Instruction, index: int) -> Rows:
        """Return an operand with the dtype and the sparsity that the instruction's lowering takes."""
        variable = instruction.inputs[index]
        dtype = variable.dtype if instruction.op.dtype else common_dtype(instruction.inputs)
        if is_literal(variable):
            return Rows(jnp.full(variable.shape, variable._literal, dtype), None)  # type: ignore[attr-defined]
        data, layout = self.values[variable]
        data = data if index in instruction.op.takes_sparse else dense(data)
        return Rows(data if variable.dtype == dtype else data.astype(dtype), layout)

    def read_operands(self, instruction: Instruction) -> list[Rows | None]:
        """Return all operands, with None for one that is only a reference."""
        return [
            None if index in instruction.op.references else self.read_operand(instruction, index)
            for index in range(len(instruction.inputs))
        ]

    def store_results(self, instruction: Instruction, results: Sequence[Rows]) -> None:
        self.values.update(zip(instruction.outputs, results, strict=True))


def make_sample_function(instruction: Instruction, training: bool) -> Rule:
    """Bind a per-row lowering to its attributes. A random op takes its key as a last operand."""
    op = instruction.op
    training_flag = {"training": training} if op.uses_training_flag else {}
    function: Rule = functools.partial(op.lower, **instruction.attributes, **training_flag)
    if instruction.requires_full_precision:
        function = jax.default_matmul_precision("highest")(function)
    return (lambda *samples: function(*samples[:-1], key=samples[-1])) if op.random else function


def map_over_rows[Result](function: Callable[..., Result], has_rows: Sequence[bool]) -> Callable[..., Result]:
    """Vectorize a function of samples over the operands that have rows."""
    return jax.vmap(function, [0 if flag else None for flag in has_rows]) if any(has_rows) else function


def lower_per_row(instruction: Instruction, environment: Environment) -> list[Rows]:
    """Compute on the fewest rows that the operands allow: a value that only repeats is computed once."""
    operands = _neutralize_padding(instruction, environment)
    if instruction.op.random:
        operands.append(environment.row_keys[instruction])
    layout = _get_widest_layout(operands)
    has_rows = [bool(operand and operand.layout) for operand in operands]
    arrays = [x and (x.broadcast_to_layout(layout) if x.layout else x).data for x in operands]
    result = _get_row_function(instruction, has_rows, environment)(*arrays)
    if not instruction.op.differentiable:
        result = jax.lax.stop_gradient(result)
    return [Rows(data, layout) for data in (result if isinstance(result, (list, tuple)) else [result])]


def _get_row_function(instruction: Instruction, has_rows: Sequence[bool], environment: Environment) -> Rule:
    """Return a lowering that JAX traces and differentiates once for all equal instructions, as in repeated blocks."""
    function = map_over_rows(make_sample_function(instruction, environment.training), has_rows)
    if not any(has_rows) or instruction.op.calls_back or instruction.op.traces_user_code:
        return function
    key = instruction.compute_key(), *has_rows
    if key not in environment.row_functions:
        environment.row_functions[key] = jax.jit(function, inline=True)
    return environment.row_functions[key]


def _get_widest_layout(operands: Sequence[Rows | None]) -> Layout | None:
    layouts = [operand.layout for operand in operands if operand and operand.layout]
    return max(layouts, key=lambda layout: layout.dynamic_rank, default=None)


def _neutralize_padding(instruction: Instruction, environment: Environment) -> list[Rows | None]:
    """Read the operands. For an op that reduces a padded axis, fill the padding with the op's neutral value."""
    operands, padded = environment.read_operands(instruction), environment.padded_variables
    neutral_value = get_padding_rule(instruction, padded)
    if neutral_value is None or isinstance(neutral_value, str):
        return operands
    for index, (variable, operand) in enumerate(zip(instruction.inputs, operands, strict=True)):
        if operand and variable in padded:
            trailing_rank = len(variable.shape) - 1 - variable.shape.index(FreeDimension)
            is_valid = environment.position_masks[padded[variable]].data.reshape(-1, *(1,) * trailing_rank)
            data = operand.data
            if isinstance(data, Sparse) and trailing_rank and neutral_value == 0:
                data = Sparse(data.indices, jnp.where(is_valid, data.values, 0), data.dim)
            else:
                data = jnp.where(is_valid, dense(data), neutral_value)
            operands[index] = Rows(data, operand.layout)
    return operands
