"""Elementwise arithmetic, comparisons and casts. An op is CNTK's own where that has ONNX's semantics."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align
from cntk_layers.formats.onnx.importing.converters.folding import fold_cast, fold_elementwise
from cntk_layers.formats.onnx.importing.nodes import Node, converts, decode_element_type
from cntk_layers.formats.onnx.importing.sizes import Size
from cntk_layers.formats.onnx.importing.tensors import (
    BOOL,
    FLOAT64,
    INT64,
    HostTensor,
    Tensor,
    Value,
    as_tensor,
    cast_variable,
    create_host_tensor,
    is_float,
    is_foldable,
)
from cntk_layers.graph.function import apply
from cntk_layers.graph.operand import Operand
from cntk_layers.ops.onnx.elementwise import (
    ELEMENTWISE,
    FUNCTIONS,
    REQUIRE_EXACT,
    get_storage_dtype,
)

_COMPARISONS = {
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
}
_SAME_NAME = "Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Sin Sinh Tan Tanh".split()
_NATIVE_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    **{name: getattr(ops, name.lower()) for name in _SAME_NAME},
    **_COMPARISONS,
    "Add": ops.plus,
    "And": ops.element_and,
    "Mul": ops.element_times,
    "Neg": ops.negate,
    "Not": ops.element_not,
    "Or": ops.element_or,
    "Sub": ops.minus,
    "Where": ops.element_select,
    "Xor": ops.element_xor,
}
# Their result is one of their operands, or smaller than it.
_CANNOT_OVERFLOW = ("Abs", "Max", "Min", "Neg", "Sign", "Where")


def _compute_in_graph(function: str, values: list[Value], dtype: np.dtype) -> Tensor:
    alignment = align(values)
    is_storage_shared = all(variable.dtype == get_storage_dtype(dtype) for variable in alignment.variables)
    needs_integer_rules = dtype.kind in "iu"
    if function in _NATIVE_FUNCTIONS and is_storage_shared and not needs_integer_rules:
        return alignment.create_result(_NATIVE_FUNCTIONS[function](*alignment.variables), dtype)
    if function not in FUNCTIONS:
        raise ValueError(f"the element type {dtype} is not supported")
    is_checked = needs_integer_rules and dtype.itemsize == 8 and function not in _CANNOT_OVERFLOW
    variable = apply(
        ELEMENTWISE,
        *alignment.variables,
        function=function,
        operand_types=tuple(value.dtype.name for value in values),
        result_type=dtype.name,
    )
    return alignment.create_result(apply(REQUIRE_EXACT, variable) if is_checked else variable, dtype)


def compute(function: str, *operands: Value | Size | float) -> Value:
    """An elementwise ONNX op. Numbers and sizes take the element type of the other operands."""
    data_operands = operands[1:] if function == "Where" else operands
    operand_type = next(x.dtype for x in data_operands if isinstance(x, (Tensor, HostTensor)))
    values = [x if isinstance(x, (Tensor, HostTensor)) else create_host_tensor(x, operand_type) for x in operands]
    dtype = BOOL if function in _COMPARISONS or function == "IsNaN" else operand_type
    if is_foldable(*values) and (result := fold_elementwise(function, cast(list[HostTensor], values), dtype)):
        return result
    return _compute_in_graph(function, values, dtype)


def compute_formula(formula: Callable[..., Operand], *values: Value) -> Tensor:
    """An elementwise function of variables. The result has the element type of the first operand."""
    alignment = align(values)
    storage_dtype = get_storage_dtype(values[0].dtype)
    variables = (cast_variable(variable, storage_dtype) for variable in alignment.variables)
    return alignment.create_result(formula(*variables), values[0].dtype)


def cast_value(value: Value, dtype: np.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, HostTensor) and not value.is_weight and (result := fold_cast(value, dtype)):
        return result
    if dtype == FLOAT64 or (is_float(dtype) and dtype.itemsize == 4):
        tensor = as_tensor(value)
        return dataclasses.replace(tensor, variable=cast_variable(tensor.variable, dtype), dtype=dtype)
    if value.dtype == BOOL or (value.dtype.kind in "iu" and dtype.kind in "iu" and np.can_cast(value.dtype, dtype)):
        return dataclasses.replace(as_tensor(value), dtype=dtype)
    return _compute_in_graph("Cast", [value], dtype)


def accumulate_exactly(compute_floats: Callable[..., Value], *values: Value) -> Value:
    """Sums or products of any element type, by a function of floats. Integers are checked, and wrap to their type."""
    dtype = values[0].dtype
    if dtype.kind not in "iu":
        return compute_floats(*values)
    total = compute_floats(*(cast_value(value, FLOAT64) for value in values))
    return cast_value(cast_value(total, INT64), dtype)


def clip(x: Value, lower: Value | Size, upper: Value | Size) -> Value:
    return compute("Min", compute("Max", x, lower), upper)


_VARIADIC = {"Max": "Max", "Min": "Min", "Sum": "Add", "Mean": "Add"}
_WITH_ATTRIBUTES = {"Cast", "Fmod", "LeftShift", "Mod", "RightShift"}


@converts(*{*_NATIVE_FUNCTIONS, *FUNCTIONS} - _WITH_ATTRIBUTES - set(_VARIADIC))
def _convert_function(node: Node) -> Value:
    values = node.get_inputs()
    exponent = values[-1]
    if node.op_type == "Pow" and is_foldable(exponent) and cast(HostTensor, exponent).array.tolist() == 2:
        return compute("Mul", values[0], values[0])
    return compute(node.op_type, *values)


@converts(*_VARIADIC)
def _convert_variadic(node: Node) -> Value:
    values = node.get_inputs()
    result = functools.reduce(functools.partial(compute, _VARIADIC[node.op_type]), values)
    return compute("Mul", result, 1 / len(values)) if node.op_type == "Mean" else result


@converts("Mod")
def _convert_mod(node: Node) -> Value:
    return compute(node.get_choice("fmod", {0: "Mod", 1: "Fmod"}), *node.get_inputs())


@converts("BitShift")
def _convert_bit_shift(node: Node) -> Value:
    return compute(node.get_choice("direction", {"LEFT": "LeftShift", "RIGHT": "RightShift"}), *node.get_inputs())


@converts("IsInf")
def _convert_is_inf(node: Node) -> Value:
    positive, negative = (
        compute("Equal", node.get_input(), infinity if node.get_attribute(name) else math.nan)
        for name, infinity in (("detect_positive", math.inf), ("detect_negative", -math.inf))
    )
    return compute("Or", positive, negative)


@converts("Clip")
def _convert_clip(node: Node) -> Value:
    x = node.get_input()
    bounds = {
        function: node.get_input(index) if node.has_input(index) else create_host_tensor(default, x.dtype)
        for function, index, default in (("Max", 1, node.get_attribute("min")), ("Min", 2, node.get_attribute("max")))
        if node.has_input(index) or default is not None
    }
    numbers = [
        bound.array.item() for bound in bounds.values() if isinstance(bound, HostTensor) and not bound.is_symbolic
    ]
    if isinstance(x, Tensor) and is_float(x.dtype) and len(numbers) == 2 and numbers[0] <= numbers[1]:
        return compute_formula(lambda variable: ops.clip(variable, float(numbers[0]), float(numbers[1])), x)
    for function, bound in bounds.items():
        x = compute(function, x, bound)
    return x


@converts("Cast", "CastLike", first_version=6)
def _convert_cast(node: Node) -> Value:
    # These apply only to floats of 8 bits, which are refused.
    node.skip_attributes("saturate", "round_mode")
    is_like = node.op_type == "CastLike"
    dtype = node.get_input(1).dtype if is_like else decode_element_type(node.get_required_attribute("to"))
    return cast_value(node.get_input(), dtype)
