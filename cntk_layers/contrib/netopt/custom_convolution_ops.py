"""Quantisers with straight-through gradients.

The `Custom*` functions build them from ordinary ops, which compile and save with the rest of a model. The classes
compute the same in NumPy, as user functions to pass to `user_function` or to subclass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import Function, output_variable
from cntk_layers.graph.seeds import choose_seed
from cntk_layers.graph.variable import StoredVariable, Variable, as_variable
from cntk_layers.layers.vision import GlobalAveragePooling
from cntk_layers.ops.composing import block
from cntk_layers.ops.user import UserFunction

__all__ = [
    "CustomMultibit",
    "CustomMultibitKernel",
    "CustomPySign",
    "CustomSign",
    "Multibit",
    "MultibitKernel",
    "SignWithEstimation",
    "pySign",
]


def pass_gradient_within(x: Any, limit: Any) -> Function:
    """Zero, but with the gradient of `x` wherever |x| is at most `limit`."""
    return (x - ops.stop_gradient(x)) * ops.less_equal(ops.abs(x), limit)


def _parse_bit_map(x: Variable, bit_map: Any, mean_bits: float | None = None) -> np.ndarray:
    """The bits of each element, or one number for all."""
    if mean_bits is not None:
        if mean_bits <= 0 or min(x.shape, default=0) < 0:
            raise ValueError(f"mean_bits must be positive, for an input of known shape; got {mean_bits} and {x.shape}")
        ranks = np.random.default_rng(choose_seed(None)).permutation(np.prod(x.shape, dtype=int)) + 0.5
        return np.floor(mean_bits + ranks / len(ranks)).astype(int).reshape(x.shape)
    bits = np.asarray(bit_map.value if isinstance(bit_map, StoredVariable) else bit_map)
    if bits.dtype.kind not in "iuf" or (bits < 0).any() or (bits % 1).any() or not bits.any():
        raise ValueError(f"bit_map must hold integer bit counts, not all 0, got {bit_map!r}")
    if bits.ndim and bits.shape != x.shape and min(x.shape, default=0) >= 0:
        raise ValueError(f"bit_map must be one number or have the input's shape {x.shape}, got shape {bits.shape}")
    return bits.astype(int)


def _approximate(x: Any, bits: np.ndarray, sign: Callable[..., Any], magnitude: Any, mean: Callable[..., Any]) -> Any:
    """Each bit adds the sign of an element's residual, times the mean magnitude of the residuals."""
    total = 0
    for bit in range(bits.max()):
        residual, is_used = x - total, (bits > bit).astype(np.float32)
        error = magnitude(residual)
        scale = mean(error * is_used) / mean(error * 0 + is_used) if bits.ndim else mean(error)
        total += sign(residual) * (scale * is_used)
    return total


def _quantize(op_name: str, x: Variable, bits: np.ndarray, mean: Callable[..., Any]) -> Function:
    def formula(x: Any) -> Function:
        approximation = _approximate(x, bits, ops.straight_through_impl, ops.abs, mean)
        return ops.stop_gradient(approximation) + pass_gradient_within(x, bits.astype(np.float32))

    return block(op_name, formula, x, name=op_name)


def CustomSign(input: Any) -> Function:
    """1 where the input is positive, else -1. The gradient passes where its size is at most 1."""
    return ops.straight_through_impl(input, name="SignWithEstimation")


def CustomPySign(input: Any) -> Function:
    """The same as `CustomSign`."""
    return ops.straight_through_impl(input, name="pySign")


def CustomMultibit(input: Any, bit_map: Any, mean_bits: float | None = None) -> Function:
    """Each sample as a sum of scaled signs. The gradient passes where an element's size is at most its bits.

    `bit_map` is the number of bits, for all elements or for each. `mean_bits` draws one with that mean instead.

    >>> from cntk.contrib.netopt.custom_convolution_ops import CustomMultibit
    >>> CustomMultibit([-1, 2, 6], 1).eval()
    array([-3.,  3.,  3.], dtype=float32)
    """
    x = as_variable(input)
    return _quantize("Multibit", x, _parse_bit_map(x, bit_map, mean_bits), ops.reduce_mean)


def CustomMultibitKernel(input: Any, bit_map: Any, mean_bits: float | None = None) -> Function:
    """`CustomMultibit` for a kernel, with separate scales for each filter."""
    x = as_variable(input)
    return _quantize("MultibitKernel", x, _parse_bit_map(x, bit_map, mean_bits), GlobalAveragePooling())


def _compute_sign(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, 1, -1).astype(values.dtype)


class SignWithEstimation(UserFunction):
    """`CustomSign` as a user function."""

    bit_map = np.array(1)

    def __init__(self, arg: Any, name: str = "SignWithEstimation") -> None:
        super().__init__([arg], name=name)

    def infer_outputs(self) -> list[Variable]:
        (x,) = self.inputs
        return [output_variable(x.shape, x.dtype, x.dynamic_axes)]

    def quantize(self, values: np.ndarray) -> np.ndarray:
        return _compute_sign(values)

    def forward(self, argument: Any, device: Any = None, outputs_to_retain: Any = None) -> tuple[Any, Any]:
        return argument, _map_sequences(self.quantize, argument)

    def backward(self, state: Any, root_gradients: Any) -> Any:
        return _map_sequences(lambda x, gradient: gradient * (np.abs(x) <= self.bit_map), state, root_gradients)

    @classmethod
    def deserialize(cls, inputs: Any, name: str, state: Any) -> Any:
        return cls(inputs[0], name=name, **state)


class pySign(SignWithEstimation):
    """`CustomPySign` as a user function."""

    def __init__(self, arg: Any, name: str = "pySign") -> None:
        super().__init__(arg, name)


class Multibit(SignWithEstimation):
    """`CustomMultibit` as a user function. `arg2` is the bit map."""

    #: The leading axes of a sample along which scales differ.
    separate_axes = 0

    def __init__(self, arg1: Any, arg2: Any, name: str = "Multibit") -> None:
        self.bit_map = _parse_bit_map(as_variable(arg1), arg2)
        super().__init__(arg1, name)

    def quantize(self, values: np.ndarray) -> np.ndarray:
        axes = tuple(range(self.separate_axes - len(self.inputs[0].shape), 0))
        return _approximate(values, self.bit_map, _compute_sign, np.abs, lambda sizes: sizes.mean(axes, keepdims=True))

    def serialize(self) -> dict[str, Any]:
        return {"bit_map": self.bit_map.astype(np.float32)}

    @classmethod
    def deserialize(cls, inputs: Any, name: str, state: Any) -> Any:
        return cls(inputs[0], state["bit_map"], name)


class MultibitKernel(Multibit):
    """`CustomMultibitKernel` as a user function."""

    separate_axes = 1

    def __init__(self, arg1: Any, arg2: Any, name: str = "MultibitKernel") -> None:
        super().__init__(arg1, arg2, name)


def _map_sequences(function: Callable[..., np.ndarray], *values: Any) -> Any:
    return list(map(function, *values)) if isinstance(values[0], list) else function(*values)
