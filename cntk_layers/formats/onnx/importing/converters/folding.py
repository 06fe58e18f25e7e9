"""Elementwise ops on constants and symbolic sizes, computed while importing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from cntk_layers.formats.onnx.importing.polynomials import maximum, minimum
from cntk_layers.formats.onnx.importing.sizes import Size, compare_less, is_symbolic, select_size
from cntk_layers.formats.onnx.importing.tensors import HostTensor, create_host_tensor, is_float, require_small


def _divide_numbers(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left / right if is_float(left.dtype) else (left - np.fmod(left, right)) // right


def _divide_sizes(left: Size, right: Size) -> Size:
    """The quotient truncated towards zero."""
    magnitude = _compute_magnitude(right)
    return (1 - 2 * compare_less(right, 0)) * (maximum(left, 0) // magnitude - maximum(-left, 0) // magnitude)


def _compute_magnitude(size: Size) -> Size:
    return maximum(size, -size)


def _compute_modulo(left: Size, right: Size) -> Size:
    sign = 1 - 2 * compare_less(right, 0)
    return sign * (sign * left % _compute_magnitude(right))


_NUMERIC_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide_numbers,
    "Equal": np.equal,
    "Floor": np.floor,
    "Fmod": np.fmod,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
# Truth values are 0 and 1.
_SYMBOLIC_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Abs": _compute_magnitude,
    "Add": operator.add,
    "And": minimum,
    "Div": _divide_sizes,
    "Equal": lambda left, right: 1 - compare_less(left, right) - compare_less(right, left),
    "Fmod": lambda left, right: left - right * _divide_sizes(left, right),
    "Greater": lambda left, right: compare_less(right, left),
    "GreaterOrEqual": lambda left, right: 1 - compare_less(left, right),
    "Less": compare_less,
    "LessOrEqual": lambda left, right: 1 - compare_less(right, left),
    "Max": maximum,
    "Min": minimum,
    "Mod": _compute_modulo,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda x: 1 - x,
    "Or": maximum,
    "Sub": operator.sub,
    "Where": select_size,
}
_MAX_SYMBOLIC_ELEMENTS = 1024


def fold_elementwise(function: str, values: Sequence[HostTensor], dtype: np.dtype) -> HostTensor | None:
    """The result, or None if the graph has to compute it."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    require_small(shape)
    if not any(value.is_symbolic for value in values):
        if function not in _NUMERIC_FUNCTIONS:
            return None
        with np.errstate(all="ignore"):
            return create_host_tensor(_NUMERIC_FUNCTIONS[function](*(value.array for value in values)), dtype)
    is_size_arithmetic = all(value.dtype.name in ("bool", "int32", "int64") for value in values)
    if function not in _SYMBOLIC_FUNCTIONS or not is_size_arithmetic or np.prod(shape) > _MAX_SYMBOLIC_ELEMENTS:
        return None
    arrays = (value.array if value.is_symbolic else value.array.astype(np.int64) for value in values)
    columns = [np.broadcast_to(array, shape).ravel().tolist() for array in arrays]
    sizes = list(map(_SYMBOLIC_FUNCTIONS[function], *columns))
    if any(not is_symbolic(size) and abs(size) > 2**63 for size in sizes):
        raise ValueError("a size overflows 64 bits")
    return create_host_tensor(np.array(sizes, object).reshape(shape), dtype)


def fold_cast(value: HostTensor, dtype: np.dtype) -> HostTensor | None:
    if not value.is_symbolic:
        return create_host_tensor(value.array, dtype)
    return HostTensor(value.array, dtype) if dtype.itemsize >= 4 and dtype.kind in "if" else None
