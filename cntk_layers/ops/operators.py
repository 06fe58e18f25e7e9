"""Python's operators on variables and functions."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator
from typing import Any

from cntk_layers.graph.function import Function, attach_method
from cntk_layers.graph.op import Rule
from cntk_layers.graph.operand import Operand, method_of
from cntk_layers.graph.options import get_global_option
from cntk_layers.graph.variable import Variable
from cntk_layers.ops import arithmetic, comparisons, elementary, linear, slicing


def _define_binary(name: str, op: Rule) -> None:
    setattr(Operand, f"__{name}__", lambda self, other: op(self, other))
    setattr(Operand, f"__r{name}__", lambda self, other: op(other, self))


_define_binary("add", arithmetic.plus)
_define_binary("sub", arithmetic.minus)
_define_binary("mul", arithmetic.element_times)
_define_binary("truediv", arithmetic.element_divide)
_define_binary("div", arithmetic.element_divide)
_define_binary("pow", arithmetic.pow)
_define_binary("matmul", linear.times)


def _define_comparison(name: str, op: Rule) -> None:
    def compare(self: Operand, other: Any) -> Function:
        result = op(self, other)
        result._is_python_comparison = True
        return result

    setattr(Operand, f"__{name}__", compare)


_define_comparison("lt", comparisons.less)
_define_comparison("le", comparisons.less_equal)
_define_comparison("gt", comparisons.greater)
_define_comparison("ge", comparisons.greater_equal)


@attach_method
def __bool__(self: Function) -> bool:
    """`if x < y`, `max(x, y)` and `sorted` would otherwise give an arbitrary answer."""
    if self.__dict__.get("_is_python_comparison"):
        raise TypeError("a comparison of variables has no truth value; use element_select, element_max or element_min")
    return True


@method_of(Operand)
def __neg__(self: Operand) -> Function:
    return elementary.negate(self)


@method_of(Operand)
def __abs__(self: Operand) -> Function:
    return elementary.abs(self)


@attach_method
def __iter__(self: Function) -> Iterator[Variable]:
    """Its outputs, if it has several."""
    if not _has_several_outputs(self):
        raise TypeError(f"{self._root.label} has a single output, so it cannot be unpacked or iterated over")
    return iter(self.outputs)


# Python would otherwise iterate by indexing, which never ends while a shape is unknown.
Variable.__iter__ = None  # type: ignore[attr-defined]


def _has_several_outputs(operand: Operand) -> bool:
    return isinstance(operand, Function) and len(operand.outputs) > 1


def _get_bounds(index: slice) -> tuple[int, int, int]:
    """A Python slice as the begin, end and stride of the `slice` op."""
    start, stop, step = (
        part if part is None else operator.index(part) for part in (index.start, index.stop, index.step)
    )
    if step is None or step >= 0:
        return start or 0, stop or 0, 1 if step is None else step
    if start is not None and stop is not None and (start < 0, start) < (stop < 0, stop):
        # NumPy would select nothing here, while CNTK walks the range backwards.
        return start, stop, step
    if stop == -1:
        raise RuntimeError(f"{index} selects nothing")
    return 0 if stop is None else stop + 1, 0 if start is None else start + 1, step


def _index_axis(x: Any, axis: int, index: Any) -> Any:
    if isinstance(index, numbers.Integral):
        return slicing.slice(x, axis, int(index), int(index) + 1)
    if isinstance(index, slice):
        bounds = _get_bounds(index)
        return x if bounds == (0, 0, 1) else slicing.slice(x, axis, *bounds)
    if isinstance(index, (list, tuple)) and index and all(isinstance(item, numbers.Integral) for item in index):
        return slicing.splice(*(_index_axis(x, axis, item) for item in index), axis=axis)
    raise IndexError(f"an index is an integer, a slice, a list of integers or ..., got {index!r}; or use gather")


@method_of(Operand)
def __getitem__(self: Any, arg: Any) -> Any:
    """Some outputs of a function that has several; else a part of each sample. An integer keeps its axis."""
    if _has_several_outputs(self):
        return self.outputs[arg]
    indices = arg if isinstance(arg, tuple) else (arg,)
    gaps = [axis for axis, index in enumerate(indices) if index is Ellipsis]
    if len(gaps) > 1:
        raise IndexError("an index can hold only one ...")
    # Keras sets this option, so that its indices can count the dynamic axes.
    skipped = len(self.dynamic_axes) if get_global_option("align_axis", 0) == 1 else 0
    result = self
    for axis, index in enumerate(indices):
        if index is not Ellipsis:
            result = _index_axis(result, axis - (len(indices) if gaps and axis > gaps[0] else skipped), index)
    return result
