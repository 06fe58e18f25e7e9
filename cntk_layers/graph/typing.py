"""The types of variables as Python expressions, such as `Sequence[SparseTensor[9000]]`."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS, UNKNOWN_AXES, Axis
from cntk_layers.graph.record import Record
from cntk_layers.graph.types import DTYPES, UNKNOWN_SHAPE, as_dtype, as_shape

__all__ = ["ParameterTensor", "Sequence", "SequenceOver", "Signature", "SparseTensor", "Tensor", "tensor"]


class VariableType(Record):
    """The arguments of `input_variable`, as one object."""

    @property
    def shape_is_known(self) -> bool:
        """Whether the shape of a sample is given."""
        return self.shape != UNKNOWN_SHAPE

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self} is a type; make a variable with input_variable(**{self})")

    def __str__(self) -> str:
        axes = self.dynamic_axes
        if not self.shape_is_known:
            sample = "tensor"
        elif self.shape == () and self.get("dtype") and axes:
            sample = f"np.{self.dtype.__name__}"
        else:
            kind = "SparseTensor" if self.is_sparse else "Tensor" if axes else "ParameterTensor"
            precision = [f"np.{self.dtype.__name__}"] if self.get("dtype") not in (None, np.float32) else []
            sample = f"{kind}[{','.join([*precision, *map(str, self.shape)])}]"
        for axis in reversed(axes):
            if axis in (SEQUENCE_AXIS, UNKNOWN_AXES):
                sample = f"Sequence[{sample}]"
            elif axis.is_sequence_axis:
                sample = f"SequenceOver[{axis.name}][{sample}]"
        return sample


@dataclasses.dataclass
class _TensorTypes:
    """`Tensor[3, 4]` is the type of an input with samples of that shape; a float type may come first."""

    is_sparse: bool
    dynamic_axes: tuple[Axis, ...]

    def __getitem__(self, key: Any) -> VariableType:
        dims = key if isinstance(key, tuple) else (key,)
        dtype = {}
        if dims and isinstance(dims[0], (type, np.dtype)):
            dtype = {} if dims[0] is float else {"dtype": as_dtype(dims[0])}
            dims = dims[1:]
        return VariableType(shape=as_shape(dims), **dtype, is_sparse=self.is_sparse, dynamic_axes=self.dynamic_axes)


@dataclasses.dataclass
class _SequenceTypes:
    """`Sequence[Tensor[3]]` is the type of a sequence of such samples, and `Sequence[Sequence[...]]` is nested."""

    axis: Axis

    def __getitem__(self, item: Any) -> VariableType:
        sample = as_variable_type(item)
        return sample.updated_with(dynamic_axes=(BATCH_AXIS, self.axis, *sample.dynamic_axes[1:]))


class SequenceOver:
    """`SequenceOver[axis]` is like `Sequence`, on a sequence axis of your own.

    >>> print(C.layers.SequenceOver[C.Axis("words")][C.layers.SparseTensor[9000]])
    SequenceOver[words][SparseTensor[9000]]
    """

    def __class_getitem__(cls, axis: Axis) -> _SequenceTypes:
        if not isinstance(axis, Axis) or not axis.is_sequence_axis:
            raise TypeError(f"SequenceOver takes a sequence axis such as Axis('words'), got {axis!r}")
        return _SequenceTypes(axis)


Tensor = _TensorTypes(False, (BATCH_AXIS,))
SparseTensor = _TensorTypes(True, (BATCH_AXIS,))
ParameterTensor = _TensorTypes(False, ())
Sequence = _SequenceTypes(SEQUENCE_AXIS)
#: A sample of any shape.
tensor = Tensor[UNKNOWN_SHAPE]


def is_variable_type(annotation: Any) -> bool:
    """Whether an annotation is a tensor type, or one of the float types that stand for scalars."""
    return isinstance(annotation, VariableType) or any(annotation is scalar for scalar in (float, *DTYPES))


def as_variable_type(type_: Any) -> VariableType:
    """A type from itself, a float type or a shape."""
    return type_ if isinstance(type_, VariableType) else Tensor[type_]


def Signature[Annotated: Callable[..., Any]](*args: Any, **kwargs: Any) -> Callable[[Annotated], Annotated]:
    """A decorator that annotates a Python function's arguments with types, by position or by name.

    >>> @C.Function
    ... @C.layers.Signature(x=C.layers.Tensor[2])
    ... def double(x):
    ...     return x + x
    >>> print(double)
    Plus(x: Tensor[2]) -> Tensor[2]
    """

    def annotate(function: Annotated) -> Annotated:
        try:
            types = inspect.signature(function).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"the signature does not fit '{function.__name__}': {error}") from None
        function.__annotations__ = dict(types)
        return function

    return annotate
