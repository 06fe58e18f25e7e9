"""Evaluates the checks of ops, such as that an index is in range, on the device or on the host."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.types import Type
from cntk_layers.graph.variable import StoredVariable, Variable, make_variable
from cntk_layers.ops.rules import keep_padding, keep_shape
from cntk_layers.values import Value


def make_check_instruction(checked: Instruction) -> Instruction:
    """Return an instruction that flags the rows that fail the check of `checked`. Its label is the error message."""
    check = checked.op.check
    assert check
    op = Op(
        "Check",
        lambda *samples, **attributes: jnp.any(check.is_invalid(*samples, **attributes)),
        RowClass.PER_ROW,
        keep_shape,
        dtype=checked.op.dtype,
        padded=checked.op.padded and keep_padding,
        references=checked.op.references,
        takes_sparse=checked.op.takes_sparse,
    )
    flag = make_variable("Output", Type((), np.bool_, checked.outputs[0].dynamic_axes))
    return Instruction(op, checked.inputs, [flag], checked.attributes, f"{checked.label}: {check.message}")


def can_check_on_host(checked: Instruction) -> bool:
    """Whether the checked operand is an input or a constant, and all operand shapes are static."""
    assert checked.op.check
    operand = checked.inputs[checked.op.check.operand_index]
    return (operand.is_input or operand.is_constant) and all(size >= 0 for v in checked.inputs for size in v.shape)


def check_on_host(checked: Instruction, feeds: Mapping[Variable, Value]) -> None:
    """Raise if any element of the checked operand is invalid."""
    check = checked.op.check
    assert check
    operand = checked.inputs[check.operand_index]
    elements = np.asarray(operand._contents()) if isinstance(operand, StoredVariable) else feeds[operand].dense_rows()
    operands = [
        elements if index == check.operand_index else jax.ShapeDtypeStruct(variable.shape, variable.dtype)
        for index, variable in enumerate(checked.inputs)
    ]
    if check.is_invalid(*operands, **checked.attributes).any():
        raise RuntimeError(f"{checked.label}: {check.message}")
