"""Decides from its jaxpr whether a time step is elementwise and affine in its states."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cntk_layers.compiler.ir.loop_body import InputLevel, LoopBody, LoopOperands

# The scan multiplies matrices with one row and one column for each state.
_MAX_STATE_COUNT = 4
# Linear in all operands together. Those that change the shape keep the order of elements if they keep the size.
_LINEAR_PRIMITIVES = frozenset("add add_any sub neg copy reshape squeeze broadcast_in_dim".split())


class _Dependence(enum.IntEnum):
    """How each element of a value depends on the states."""

    CONSTANT = 0
    #: An affine function of the states' elements at the same index.
    AFFINE = 1
    OTHER = 2


def find_scan_obstacle(body: LoopBody, operands: LoopOperands) -> str | None:
    """Return the reason why the loop cannot run as an associative scan, or None if it can."""
    specs = [body.buffer_specs[index] for index in body.state_buffers]
    if body.residual_ops:
        return "the state passes through a matmul or a UserFunction"
    if not body.has_unit_delays:
        return "a delay spans more than one time step"
    if len(specs) > _MAX_STATE_COUNT or len(set(specs)) > 1:
        return f"its states differ in shape or dtype, or there are more than {_MAX_STATE_COUNT}"
    if specs[0].dtype not in (np.float32, np.float64):
        return f"products of coefficients need float32 or float64, got {specs[0].dtype}"

    def get_row_spec(array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype)

    pairs = zip(operands.inputs, body.input_levels, strict=True)
    inputs = [x if level is InputLevel.STATIC else jax.tree.map(get_row_spec, x) for x, level in pairs]
    states = [spec.update(shape=(1, *spec.shape)) for spec in specs]
    jaxpr = jax.make_jaxpr(body.compute_without_residual_ops)(inputs, states).jaxpr
    arguments = [_Dependence.CONSTANT] * (len(jaxpr.invars) - len(states)) + [_Dependence.AFFINE] * len(states)
    results = _propagate_dependence(jaxpr, arguments)
    if any(results[index] is _Dependence.OTHER for index in body.state_buffers):
        return "the time step is not elementwise and affine in its state"
    return None


def _propagate_dependence(jaxpr: Jaxpr, arguments: Sequence[_Dependence]) -> list[_Dependence]:
    dependence = dict(zip(jaxpr.invars, arguments, strict=True))

    def read_atom(atom: Var | Literal) -> _Dependence:
        return _Dependence.CONSTANT if isinstance(atom, Literal) else dependence.get(atom, _Dependence.CONSTANT)

    for equation in jaxpr.eqns:
        operands = list(map(read_atom, equation.invars))
        if not any(operands):
            continue
        if equation.primitive.name == "jit":
            results = _propagate_dependence(equation.params["jaxpr"].jaxpr, operands)
        else:
            result = _Dependence.AFFINE if _is_affine(equation, operands) else _Dependence.OTHER
            results = [result] * len(equation.outvars)
        dependence.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _is_affine(equation: JaxprEqn, operands: Sequence[_Dependence]) -> bool:
    name = equation.primitive.name
    if _Dependence.OTHER in operands or equation.params.get("dimensions") and name == "reshape":
        return False
    if name == "mul":
        is_linear = not all(operands)
    elif name in ("div", "select_n"):
        is_linear = not operands[1 if name == "div" else 0]
    else:
        is_linear = name in _LINEAR_PRIMITIVES or name == "convert_element_type"
    if not is_linear:
        return False
    result = equation.outvars[0].aval
    varying = [atom.aval for atom, operand in zip(equation.invars, operands, strict=True) if operand]
    return all((aval.size, aval.dtype) == (result.size, result.dtype) for aval in varying)  # type: ignore[attr-defined]
