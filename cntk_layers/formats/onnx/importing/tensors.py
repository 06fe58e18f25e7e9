"""The values of an ONNX graph while it is imported: arrays that are known already, and variables."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.sizes import Size, Sizes, apply_size_op, is_ragged, is_symbolic
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.types import FreeDimension
from cntk_layers.graph.variable import Constant, Parameter, Variable, as_variable
from cntk_layers.ops.onnx.dynamic_sizes import MAX_AXIS_SIZE, SIZE
from cntk_layers.ops.onnx.elementwise import ELEMENT_TYPE_NAMES, get_storage_dtype

BOOL, FLOAT32, FLOAT64, INT64 = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
MAX_CONSTANT_ELEMENTS = 10**8
_FLOAT_TYPES = (np.dtype(np.float16), np.dtype(jnp.bfloat16), FLOAT32, FLOAT64)


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FLOAT_TYPES


def require_supported_type(dtype: np.dtype) -> np.dtype:
    if dtype.name not in ELEMENT_TYPE_NAMES:
        raise ValueError(f"the element type {dtype} is not supported")
    return dtype


class DynamicFactor(NamedTuple):
    """Where a batch or sequence axis lies in an ONNX tensor, which may have merged it with other axes.

    Axis `axis` of the tensor is the row-major flattening of (`outer_size`, `size`, a remainder).
    """

    axis: int
    size: Size
    outer_size: Size = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """An ONNX tensor that the graph computes.

    The variable's static axes are `sample_shape`, less the axes that are wholly dynamic. A static axis of ragged size
    is padded. The variable may have a dynamic axis that is no factor of `shape`: it then holds a tensor for each item
    of the minibatch, or for each iteration of a loop. It may lack the batch axis if all items are equal.
    """

    variable: Variable
    shape: Sizes
    dtype: np.dtype
    batch: DynamicFactor | None = None
    sequence: DynamicFactor | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def sample_shape(self) -> Sizes:
        return remove_factors(self.shape, self.batch, self.sequence)

    @functools.cached_property
    def static_axes(self) -> list[int]:
        """The axes that the variable has as static axes."""
        return find_static_axes(self.shape, self.batch, self.sequence)

    @property
    def static_shape(self) -> Sizes:
        return tuple(self.sample_shape[axis] for axis in self.static_axes)

    @functools.cached_property
    def padded_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sample_shape) if is_ragged(size)]

    def is_sequence_axis(self, axis: int) -> bool:
        """Whether `axis` is the sequence axis, and not merged with another."""
        return bool(self.sequence and self.sequence.axis == axis and self.sequence.size == self.shape[axis])

    def is_batch_axis(self, axis: int) -> bool:
        return bool(self.batch and self.batch.axis == axis and self.batch.size == self.shape[axis])

    def replace_variable(self, variable: Operand) -> Tensor:
        return dataclasses.replace(self, variable=as_variable(variable))


@dataclasses.dataclass(eq=False)
class HostTensor:
    """An ONNX tensor that is known while importing: a weight, a constant, or sizes.

    If an element is a symbolic size, `array` has dtype `object`.
    """

    array: np.ndarray
    dtype: np.dtype
    name: str = ""
    is_weight: bool = False

    @property
    def shape(self) -> Sizes:
        return self.array.shape

    @property
    def rank(self) -> int:
        return self.array.ndim

    @property
    def is_symbolic(self) -> bool:
        return self.array.dtype == object

    @functools.cached_property
    def variable(self) -> Variable:
        if self.is_weight:
            dtype = self.dtype if self.dtype.kind == "f" else FLOAT32
            return Parameter(init=self.array, dtype=dtype, name=self.name)
        return _compute_sizes(self) if self.is_symbolic else _create_constant(self)


type Value = Tensor | HostTensor


def remove_factors(shape: Sizes, *factors: DynamicFactor | None) -> Sizes:
    sizes = list(shape)
    for factor in filter(None, factors):
        sizes[factor.axis] //= factor.size
    return tuple(sizes)


def find_static_axes(shape: Sizes, *factors: DynamicFactor | None) -> list[int]:
    dynamic_axes = {factor.axis for factor in factors if factor}
    return [axis for axis, size in enumerate(remove_factors(shape, *factors)) if axis not in dynamic_axes or size != 1]


def create_host_tensor(elements: ArrayLike | Size, dtype: DTypeLike) -> HostTensor:
    """From numbers and symbolic sizes. The array is numeric if it can be."""
    array = np.asarray(elements)
    if array.dtype != object or not any(map(is_symbolic, array.flat)):
        with np.errstate(all="ignore"):
            array = array.astype(dtype, copy=False)
    return HostTensor(array, np.dtype(dtype))


def is_foldable(*values: Value) -> bool:
    """Whether an op on these values may be computed while importing. One on a weight must remain trainable."""
    return all(isinstance(value, HostTensor) and not value.is_weight for value in values)


def require_small(shape: Sequence[int]) -> None:
    if np.prod(shape, dtype=float) > MAX_CONSTANT_ELEMENTS:
        raise ValueError(f"it makes a constant of more than {MAX_CONSTANT_ELEMENTS} elements")


def _create_constant(value: HostTensor) -> Variable:
    require_small(value.shape)
    array, dtype = value.array, get_storage_dtype(value.dtype)
    if array.dtype.kind in "iu":
        magnitude = np.abs(array.astype(np.float64)).max(initial=0)
        # float32 keeps the graph out of JAX's 64-bit mode where integers are only indices.
        dtype = np.float32 if magnitude < MAX_AXIS_SIZE else np.float64
        # The largest value is rounded up, but the conversion back saturates.
        large = array[(np.abs(array.astype(np.float64)) >= 2**53) & (array != np.iinfo(array.dtype).max)].tolist()
        if inexact := [number for number in large if int(float(number)) != number]:
            raise ValueError(f"its constant {inexact[0]} exceeds 2**53, and float64 does not hold it exactly")
    if array.ndim == 0 and dtype == np.float32:
        return as_variable(float(array), dtype)
    return Constant(array.astype(dtype), dtype=dtype, name=value.name)


def _compute_sizes(value: HostTensor) -> Variable:
    dtype = get_storage_dtype(value.dtype)
    indicators: dict[Size, np.ndarray] = {}
    fixed_sizes = np.zeros(value.shape, dtype)
    for index in itertools.product(*map(range, value.shape)):
        if is_symbolic(size := value.array[index]):
            indicators.setdefault(size, np.zeros(value.shape, dtype))[index] = 1
        else:
            fixed_sizes[index] = size
    terms = [apply_size_op(SIZE, size, dtype) * indicator for size, indicator in indicators.items()]
    return as_variable(functools.reduce(ops.plus, terms) + fixed_sizes)


def as_tensor(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else create_tensor(value.variable, value.shape, value.dtype)


def create_tensor(
    operand: Operand,
    shape: Sequence[Size],
    dtype: np.dtype,
    batch: DynamicFactor | None = None,
    sequence: DynamicFactor | None = None,
) -> Tensor:
    """A `Tensor`, once its variable is known to have the static shape that the other arguments imply."""
    if 0 in shape:
        raise ValueError(f"it computes with an empty tensor, of shape {list(shape)}")
    tensor = Tensor(as_variable(operand), tuple(shape), dtype, batch, sequence)
    variable = tensor.variable
    for axis, (expected, actual) in enumerate(zip(tensor.static_shape, variable.shape, strict=True)):
        if actual == FreeDimension and not is_symbolic(expected):
            variable = ops.reshape(variable, expected, axis, axis + 1).output
        elif actual != expected and not is_symbolic(expected):
            raise ValueError(f"its result has shape {variable.shape}, but should have {tensor.static_shape}")
    return tensor.replace_variable(variable)


def cast_variable(variable: Variable, dtype: DTypeLike) -> Variable:
    return variable if variable.dtype == dtype else ops.cast(variable, dtype).output


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def replace_size(shape: Sizes, axis: int, *sizes: Size) -> Sizes:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
