"""`cntk.internal`: the argument helpers that third-party layers import."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cntk_layers.graph import Axis, Constant, DeviceDescriptor, Function, as_composite, combine
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.types import DTYPE_OF_CODE, DTYPES
from cntk_layers.graph.types import as_dtype as sanitize_precision
from cntk_layers.graph.types import as_shape as sanitize_shape
from cntk_layers.graph.variable import Variable, as_variable
from cntk_layers.values import NDArrayView, Value
from cntk_layers.values.feeds import bind_feeds
from cntk_layers.values.results import present
from cntk_layers.values.value import to_value

sanitize_dtype_numpy = data_type_to_dtype = sanitize_precision
sanitize_variable_or_function = as_variable


def _as_tuple(x: Any) -> tuple[Any, ...]:
    """A number as a tuple of one; any other iterable as a tuple."""
    return (x,) if np.isscalar(x) else tuple(x)


def typemap[Decorated: Callable[..., Any]](f: Decorated) -> Decorated:
    """In CNTK, this turns the C++ objects that `f` returns into Python's. Here they are Python's already."""
    return f


def map_if_possible(obj: object) -> None:
    """The in-place form of `typemap`, which also has nothing to convert."""


def is_string(s: object) -> bool:
    """Whether `s` is text."""
    return isinstance(s, str)


def is_byte_buffer(s: object) -> bool:
    """Whether `s` holds bytes, as the contents of a model file do."""
    return isinstance(s, (bytes, bytearray))


def sanitize_2d_number(x: Any) -> tuple[Any, ...]:
    """A pair as a tuple; a number as the pair (x, x)."""
    pair = (x, x) if np.isscalar(x) else tuple(x)
    if len(pair) != 2:
        raise ValueError(f"expected a number or a pair of numbers, got {x!r}")
    return pair


sanitize_range = sanitize_2d_number


def sanitize_dtype_cntk(dtype: Any) -> int:
    """The value of CNTK's `DataType` enumeration for an element type; 0 for None."""
    codes = {scalar_type: code for code, scalar_type in DTYPE_OF_CODE.items()}
    return 0 if dtype is None else codes[sanitize_precision(dtype)]


def sanitize_axis(axis: int | Axis | None) -> Axis:
    """An axis as CNTK's C++ layer numbers it, from the other end of a shape. None means all static axes."""
    if axis is None:
        return Axis.all_static_axes()
    axis = axis if isinstance(axis, Axis) else Axis(axis)
    return Axis(-1 - axis.index) if axis.is_static_axis and axis != Axis.new_leading_axis() else axis


def sanitize_axis_list(axes: int | Axis | Sequence[int | Axis] | None) -> list[Axis]:
    """`sanitize_axis` of one axis or of each in a list."""
    return list(map(sanitize_axis, axes if isinstance(axes, Sequence) else [axes]))


def sanitize_dynamic_axes(axes: Axis | Sequence[Axis]) -> tuple[Axis, ...]:
    """Dynamic axes in the order of CNTK's C++ layer, with the batch axis last."""
    return (axes,) if isinstance(axes, Axis) else tuple(reversed(axes))


def sanitize_value(shape: Any, value: Any, dtype: Any, device: DeviceDescriptor | None) -> NDArrayView:
    """An array, or a number that fills `shape`, as an `NDArrayView`."""
    return NDArrayView.from_dense(Constant(value, shape, dtype).value, device)


def sanitize_batch(
    var: Variable, batch: Any, seq_starts: Sequence[bool] | None = None, device: DeviceDescriptor | None = None
) -> Value:
    """One input's data as a `Value`."""
    return Value.create(var, batch, seq_starts, device)


def sanitize_var_map(
    op_arguments: Sequence[Variable],
    arguments: Any,
    precision: Any = None,
    device: DeviceDescriptor | None = None,
    extract_values_from_minibatch_data: bool = True,
) -> dict[Variable, Value]:
    """A `Value` for each of `op_arguments`, in its own element type, from data in any form that `eval` takes."""
    return bind_feeds(arguments, op_arguments)


def _value_as_sequence_or_array(val: Value, var: Variable) -> Any:
    """A variable's value in the form in which `eval` returns it."""
    return present(to_value(var, val), var)


def sanitize_variables_or_functions(args: Operand | Iterable[Operand]) -> list[Operand]:
    """One operand, or several, as a list."""
    return [args] if isinstance(args, Operand) else list(args)


def sanitize_input(arg: Any, fallback_dtype: Any = np.float32, reshape: Any = None) -> Any:
    """An operand as it is; a number or an array as a constant."""
    if isinstance(arg, Operand):
        return arg
    return as_variable(arg if reshape is None else np.reshape(arg, reshape), fallback_dtype)


def sanitize_function(arg: Any) -> Function:
    """A function as it is; a variable as the graph that gives it."""
    if isinstance(arg, Variable):
        return as_composite(arg.owner) if arg.owner else combine(arg)
    if not isinstance(arg, Function):
        raise TypeError(f"expected a function or a variable, got {arg!r}")
    return arg


def get_data_type(*args: Any) -> Any:
    """The element type of an op on these operands: that of its variables, else that of its widest array."""
    operands = [arg for arg in args if isinstance(arg, Operand)]
    dtypes = [getattr(arg, "dtype", np.float32) for arg in operands or args]
    return max((np.dtype(d).type for d in dtypes if d in DTYPES), key=lambda d: np.dtype(d).itemsize, default=None)


def get_python_function_arguments(f: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of the parameters that have no default, and the annotations."""
    specification = inspect.getfullargspec(f)
    required_count = len(specification.args) - len(specification.defaults or ())
    return specification.args[:required_count], specification.annotations


def map_function_arguments(
    params: Sequence[Any], params_dict: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> dict[Any, Any]:
    """Pair `params` with the positional arguments, and the values of `params_dict` with the keyword arguments."""
    pairs = dict(zip(params, args, strict=False))
    for name, argument in kwargs.items():
        if name not in params_dict or params_dict[name] in pairs:
            raise TypeError(f"keyword argument '{name}' is unknown, or was also given by position")
        pairs[params_dict[name]] = argument
    return pairs


def _pad_to_shape(filter_shape: Sequence[int], param: Any, what: str) -> tuple[Any, ...]:
    """An option such as `strides`, with an entry for each axis of `filter_shape`."""
    entries = _as_tuple(param)
    if len(entries) not in (1, len(filter_shape)):
        raise ValueError(f"{what} needs 1 or {len(filter_shape)} entries for filter_shape {filter_shape}, got {param}")
    return entries * (len(filter_shape) // len(entries))


def UntestedBranchError(name: str) -> None:
    """Raise NotImplementedError for the code path `name`."""
    raise NotImplementedError(f"Untested code branch: {name}")
