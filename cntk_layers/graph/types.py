"""What is known of a variable before any data arrives."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS, UNKNOWN_AXES, Axis

Shape = tuple[int, ...]

InferredDimension = -1
FreeDimension = -3
UNKNOWN_SHAPE = (-2,)
MAX_SEQUENCE_AXES = 8
DATATYPE = np.float32
DTYPES = (np.float32, np.float64, np.float16)
#: The values of CNTK's `DataType` enumeration.
DTYPE_OF_CODE = {1: np.float32, 2: np.float64, 4: np.float16}


class Type(NamedTuple):
    """A sample's shape and element type, and the dynamic axes above it. None means not known yet."""

    shape: Shape | None = None
    dtype: Any = None
    axes: tuple[Axis, ...] | None = None
    sparse: bool = False

    @property
    def is_known(self) -> bool:
        return self.shape is not None and self.dtype is not None and self.axes is not None

    @property
    def sequence_axis(self) -> Axis | None:
        """The axis that sequence ops act on: the innermost."""
        return self.axes[-1] if self.axes is not None and len(self.axes) > 1 else None

    @property
    def is_nested(self) -> bool:
        """Whether it is a sequence of sequences."""
        return self.axes is not None and len(self.axes) > 2

    def __str__(self) -> str:
        return f"[{format_axes(self.axes)}], [{format_shape(self.shape)}]"


def format_axes(axes: tuple[Axis, ...] | None) -> str:
    if axes is None:
        return "???"
    return ", ".join("#" if axis.is_batch_axis else "*" if axis == SEQUENCE_AXIS else axis.name for axis in axes)


def format_shape(shape: Shape | None) -> str:
    if shape is None:
        return "???"
    return " x ".join({InferredDimension: "?", FreeDimension: "*"}.get(n, str(n)) for n in shape)


def as_shape(shape: Any) -> Shape:
    """A tuple of ints from an int or any iterable of whole numbers."""
    dims = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not all(isinstance(n, numbers.Real) and n == int(n) for n in dims):  # type: ignore[call-overload]
        raise TypeError(f"a shape is an integer or a tuple of integers, got {shape!r}")
    return tuple(int(n) for n in dims)


def shapes_match(first: Shape, second: Shape) -> bool:
    """Whether two shapes are equal, where a free or inferred dimension matches any size."""
    if first == second:
        return True
    return len(first) == len(second) and all(a < 0 or b < 0 or a == b for a, b in zip(first, second, strict=True))


def as_dtype(dtype: Any) -> Any:
    """One of `DTYPES`, from any spelling of it."""
    if dtype is None or dtype is int or (isinstance(dtype, str) and dtype == "float"):
        return np.float32
    if isinstance(dtype, int):
        if dtype and dtype not in DTYPE_OF_CODE:
            raise ValueError(f"data type code {dtype} is not supported; use float32, float64 or float16")
        return DTYPE_OF_CODE[dtype or 1]
    scalar_type = np.dtype(dtype).type
    if scalar_type not in DTYPES:
        raise ValueError(f"data type {np.dtype(dtype)} is not supported; use float32, float64 or float16")
    return scalar_type


def as_dynamic_axes(axes: Any) -> tuple[Axis, ...] | None:
    """Dynamic axes with the batch axis first, or None if they are not known. Sequence axes keep their order."""
    axis_list = (axes,) if isinstance(axes, Axis) else axes
    if axis_list is None or UNKNOWN_AXES in axis_list:
        return None
    if not all(isinstance(axis, Axis) and not axis.is_static_axis for axis in axis_list):
        raise TypeError(f"dynamic axes are Axis objects such as Axis.default_batch_axis(), got {axes!r}")
    sequences = [axis for axis in axis_list if axis.is_ordered]
    if len(sequences) > MAX_SEQUENCE_AXES:
        raise ValueError(f"a variable has at most {MAX_SEQUENCE_AXES} sequence axes, got {len(sequences)}")
    return (next((axis for axis in axis_list if not axis.is_ordered), BATCH_AXIS), *sequences) if axis_list else ()


def broadcast_shapes(*shapes: Shape, **_: Any) -> Shape:
    """NumPy's broadcasting, where a free or inferred dimension matches any size."""
    result = []
    for position in range(-max(map(len, shapes)), 0):
        sizes = {shape[position] for shape in shapes if len(shape) >= -position} - {1}
        if len([n for n in sizes if n >= 0]) > 1:
            listed = " and ".join(map(str, shapes))
            raise RuntimeError(f"shapes {listed} do not broadcast; from the right, sizes must be equal or 1")
        result.append(1 if not sizes else max(sizes) if max(sizes) >= 0 else min(sizes))
    return tuple(result)


def join_axes(types: Iterable[Type]) -> tuple[Axis, ...] | None:
    """The dynamic axes of a per-row result: those of each operand are a prefix of them."""
    widest: tuple[Axis, ...] = ()
    unknown = False
    for type_ in types:
        if type_.axes is None:
            unknown = True
            continue
        for first, second in zip(widest[1:], type_.axes[1:], strict=False):
            if first != second:
                raise RuntimeError(
                    f"operands lie on different sequence axes, '{first.name}' and '{second.name}'; "
                    "if their lengths are equal, join them with reconcile_dynamic_axes"
                )
        widest = max(widest, type_.axes, key=len)
    return None if unknown and len(widest) < 2 else widest
