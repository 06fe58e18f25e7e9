"""The types of the arguments that the public API accepts."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.initializers import Initializer
from cntk_layers.graph.operand import Operand


class SupportsAsArray(Protocol):
    """A `Value`, `NDArrayView`, `MinibatchData`, `Parameter` or `Constant`."""

    def asarray(self) -> object: ...


class SparseMatrix(Protocol):
    """A SciPy sparse matrix or array."""

    def toarray(self) -> object: ...


#: A number, an array, or nested lists of numbers.
type TensorLike = npt.ArrayLike | SupportsAsArray | SparseMatrix
#: A variable, a function with one output, or a number or array that becomes a constant.
type OperandLike = Operand | TensorLike
#: The size of a single axis, or the size of each axis.
type ShapeLike = int | np.integer | Sequence[int]
#: An `Axis`, or the index of a static axis.
type AxisLike = Axis | int
#: One axis or several.
type AxesLike = AxisLike | Sequence[AxisLike]
#: The batch axis, a sequence axis, or both.
type DynamicAxesLike = Axis | Sequence[Axis]
#: float32, float64 or float16 as NumPy spells it, or CNTK's `DataType` code. None is the default, float32.
type DTypeLike = npt.DTypeLike | int | None
#: A random initializer such as `glorot_uniform()`, a number for every element, or the initial array.
type InitializerLike = Initializer | TensorLike
#: A layer, an op, or any Python function of variables.
type LayerLike = Callable[..., Operand | tuple[Operand, ...]]
#: The data of one input: an array of samples, a list of sequences, a `Value` or a `MinibatchData`.
type FeedData = TensorLike | Sequence[object]
# The keys are variables or their names. `Mapping` is invariant in its key, so a union would reject both kinds of dict.
type FeedMap = Mapping[Any, FeedData]
#: Data by input or input name, or the data of the only input; optionally paired with a start flag for each sequence.
type Feeds = FeedMap | FeedData | tuple[FeedMap | FeedData, Sequence[bool]]
#: The path of a file or directory.
type PathLike = str | os.PathLike[str]
