"""The edges of a graph: inputs, parameters, constants, placeholders and outputs."""

from __future__ import annotations

import builtins
import itertools
import numbers
import warnings
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS, UNKNOWN_AXES, Axis
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.initializers import Initializer
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.options import default_override_or, get_default_override
from cntk_layers.graph.record import Record as Record
from cntk_layers.graph.seeds import choose_seed
from cntk_layers.graph.storage import ForkState, check_not_forked, storage_lock
from cntk_layers.graph.type_aliases import DTypeLike, DynamicAxesLike, InitializerLike, ShapeLike, TensorLike
from cntk_layers.graph.types import (
    DTYPES,
    UNKNOWN_SHAPE,
    FreeDimension,
    InferredDimension,
    Shape,
    Type,
    as_dtype,
    as_dynamic_axes,
    as_shape,
    shapes_match,
)
from cntk_layers.graph.typing import VariableType, as_variable_type

if TYPE_CHECKING:
    from cntk_layers.graph.function import Function
    from cntk_layers.graph.node import Node

_uids = itertools.count()
_FLOAT32: Any = default_override_or(np.float32)


def new_uid(prefix: str) -> str:
    return f"{prefix}{next(_uids)}"


class Revision:
    """Counts in-place edits of graphs. A compiled program is stale once this moves."""

    current = 0


class Variable(Operand):
    """A value in a graph. Called directly, this creates an input; `input_variable` is the usual way.

    Args:
        shape: The shape of one sample.
        dtype: float32, float64 or float16. The default is float32.
        needs_gradient: Whether `grad` computes a gradient for this input.
        is_sparse: Whether its data is stored as a sparse matrix.
        dynamic_axes: The default is the batch axis and the default sequence axis.
        name: The variable's name, which feeds may use as a key.
    """

    _node: Node | None = None
    # Whether it takes the element type of the operands beside it, as constants and their functions do.
    _adapts = False

    def __init__(
        self,
        shape: ShapeLike | None = None,
        dtype: DTypeLike = None,
        needs_gradient: bool = False,
        is_sparse: bool = False,
        dynamic_axes: DynamicAxesLike = (BATCH_AXIS, SEQUENCE_AXIS),
        name: str = "",
    ) -> None:
        dims = as_shape(() if shape is None else shape)
        if any(size <= 0 and size not in (InferredDimension, FreeDimension) for size in dims):
            raise ValueError(f"an input's sizes are positive, or FreeDimension for one that varies; got {dims}")
        type_ = Type(dims, as_dtype(dtype), as_dynamic_axes(dynamic_axes), bool(is_sparse))
        self._define("Input", type_, name, needs_gradient)

    def _define(self, kind: str, type_: Type, name: str, needs_gradient: bool, uid: str = "") -> None:
        self._kind, self._type, self._name = kind, type_, name or ""
        self._needs_gradient = bool(needs_gradient)
        self._uid = uid or new_uid(kind)
        # Nodes whose types must be inferred again when this variable's becomes known.
        self._waiting: list[Node] = []

    @property
    def shape(self) -> Shape:
        """The shape of one sample; (-2,) while it is unknown."""
        return UNKNOWN_SHAPE if self._type.shape is None else self._type.shape

    @property
    def dtype(self) -> Any:
        """The NumPy element type, or None while it is unknown."""
        return self._type.dtype

    @property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        """The batch axis and then the sequence axes, outermost first, where it has them."""
        return (UNKNOWN_AXES,) if self._type.axes is None else self._type.axes

    @property
    def type(self) -> VariableType:
        """Its type, as `update_signature` and `input_variable(**type)` take it."""
        fields = ("shape", "dtype", "needs_gradient", "is_sparse", "dynamic_axes")
        return VariableType(**{field: getattr(self, field) for field in fields})

    @property
    def name(self) -> str:
        """The name that the user gave, or an empty string."""
        return self._name

    @property
    def uid(self) -> str:
        """An identifier that is unique within its graph."""
        return self._uid

    @property
    def owner(self) -> Function | None:
        """The primitive function that computes this output."""
        return self._node.function if self._node else None

    @property
    def needs_gradient(self) -> bool:
        """Whether gradients flow to or through this variable."""
        return self._needs_gradient

    @property
    def is_sparse(self) -> bool:
        """Whether it is declared to hold sparse data."""
        return self._type.sparse

    @property
    def is_input(self) -> bool:
        """Whether data is fed to it."""
        return self._kind == "Input"

    @property
    def is_output(self) -> bool:
        """Whether a function computes it."""
        return self._kind == "Output"

    @property
    def is_parameter(self) -> bool:
        """Whether it is learned."""
        return self._kind == "Parameter"

    @property
    def is_constant(self) -> bool:
        """Whether it holds a value that is not learned."""
        return self._kind == "Constant"

    @property
    def is_placeholder(self) -> bool:
        """Whether it stands for a variable that is bound later."""
        return self._kind == "Placeholder"

    def has_batch_axis(self) -> bool:
        """Whether it holds a value for each item of a minibatch."""
        return BATCH_AXIS in self.dynamic_axes

    def has_sequence_axis(self) -> bool:
        """Whether it holds a value for each step of a sequence."""
        return self._type.sequence_axis is not None

    def as_parameter(self) -> Parameter:
        """Itself, if it is a parameter."""
        if not self.is_parameter:
            raise TypeError(f"{self} is not a parameter")
        return cast(Parameter, self)

    def as_constant(self) -> Constant:
        """Itself, if it is a constant."""
        if not self.is_constant:
            raise TypeError(f"{self} is not a constant")
        return cast(Constant, self)

    def __copy__(self) -> Variable:
        return self

    def __repr__(self) -> str:
        return f"{self._kind}('{self._name or self._uid}', {self._type})"


def make_variable(kind: str, type_: Type, name: str = "", needs_gradient: bool = False, uid: str = "") -> Variable:
    variable = Variable.__new__(Variable)
    variable._define(kind, type_, name, needs_gradient, uid)
    return variable


class StoredVariable(Variable):
    """A variable that holds its own value, as a NumPy array or, once used, a device array."""

    _data: Any = None
    _recipe: Any = None
    _seed = 0
    # A Python number in a formula. The compiler inlines it, at the precision of the op that uses it.
    _literal: float | None = None

    # Programs assign to `__class__` to convert CNTK's temporary proxy objects. That must not change the variable.
    __class__ = property(builtins.type, lambda self, _: None)  # type: ignore[assignment]

    def _fill(self, kind: str, shape: Any, init: Any, dtype: Any, name: str) -> None:
        if hasattr(init, "asarray"):
            init = init.asarray()
        dtype = as_dtype(get_default_override(None, dtype=_FLOAT32 if dtype is None else dtype))
        if isinstance(init, Initializer):
            self._recipe, self._seed = init, choose_seed(init.seed)
        elif init is None or _is_number(init):
            self._recipe = float(init or 0)
        else:
            try:
                self._data = np.array(init.toarray() if hasattr(init, "toarray") else init, dtype, order="C")
            except (TypeError, ValueError):
                raise TypeError(f"a {kind}'s value is a number, an array or an initializer, got {init!r}") from None
        # As in CNTK, `shape` is ignored when `init` is an array.
        dims = as_shape(() if shape is None else shape) if self._data is None else self._data.shape
        self._define(kind, Type(dims, dtype, ()), name, kind == "Parameter")

    def _contents(self) -> Any:
        """The stored array itself, made on first use."""
        if self._data is None:
            if min(self.shape, default=0) < 0:
                raise ValueError(f"{self} has no value until its shape is known; apply its layer to an input first")
            if isinstance(self._recipe, Initializer):
                self._data = self._recipe.draw(self.shape, self.dtype, self._seed)
            else:
                self._data = np.full(self.shape, self._recipe, self.dtype)
        elif ForkState.is_forked_child and hasattr(self._data, "devices"):
            if any(device.platform != "cpu" for device in self._data.devices()):
                check_not_forked()
        return self._data

    @property
    def value(self) -> np.ndarray:
        """A copy of the value. Assign to this property to change it."""
        with storage_lock:
            return np.array(self._contents())

    @value.setter
    def value(self, value: TensorLike) -> None:
        data = np.array(value.asarray() if hasattr(value, "asarray") else value, self.dtype, order="C")
        if data.size == 1 and np.prod(self.shape) == 1 and min(self.shape, default=0) >= 0:
            data = data.reshape(self.shape)
        if InferredDimension in self.shape and shapes_match(self.shape, data.shape):
            self._type = self._type._replace(shape=data.shape)
        if data.shape != self.shape:
            raise RuntimeError(f"{self} cannot take a value of shape {data.shape}")
        with storage_lock:
            self._data = data
        if self._literal is not None:
            self._literal = None
            Revision.current += 1

    def set_value(self, value: TensorLike) -> None:
        """Replace the value.

        Args:
            value: An array of the same shape.
        """
        self.value = value

    def asarray(self) -> np.ndarray:
        """A copy of the value."""
        return self.value

    def _copy(self, kind: builtins.type[StoredVariable]) -> StoredVariable:
        copy = kind.__new__(kind)
        copy._define(kind.__name__, self._type, self._name, kind is Parameter)
        copy._recipe, copy._seed, copy._literal = self._recipe, self._seed, self._literal
        copy._data = None if self._data is None else self.value
        if isinstance(self, Parameter) and isinstance(copy, Parameter):
            copy.trainable, copy.learning_rate_scale = self.trainable, self.learning_rate_scale
        return copy


class Parameter(StoredVariable):
    """A learned tensor, without dynamic axes.

    Args:
        shape: Its shape, in which a size of -1 is inferred. An array as `init` overrides it.
        init: A number for every element, an array or an initializer. The default is 0.
        dtype: float32, float64 or float16. The default is float32.
        device: Accepted for compatibility. Data moves to a device when a model needs it.
        name: Its name, which is the last part of its path.
    """

    #: Whether trainers and learners update it. Files store neither this nor `learning_rate_scale`.
    trainable = True
    #: A factor on its updates.
    learning_rate_scale = 1.0

    def __init__(
        self,
        shape: ShapeLike | None = None,
        init: InitializerLike | None = None,
        dtype: DTypeLike = None,
        device: DeviceDescriptor | None = None,
        name: str = "",
    ) -> None:
        self._fill("Parameter", shape, init, dtype, name)


class Constant(StoredVariable):
    """A tensor that training does not change, without dynamic axes.

    Args:
        value: An array, or a number for every element. The default is 0.
        shape: Its shape, if `value` is a number.
        dtype: float32, float64 or float16. The default is float32.
        device: Accepted for compatibility. Data moves to a device when a model needs it.
        name: Its name, for `find_by_name`.
    """

    _adapts = True

    def __init__(
        self,
        value: TensorLike | None = None,
        shape: ShapeLike | None = None,
        dtype: DTypeLike = None,
        device: DeviceDescriptor | None = None,
        name: str = "",
    ) -> None:
        self._fill("Constant", shape, value, dtype, name)


def input_variable(
    shape: ShapeLike,
    dtype: DTypeLike = _FLOAT32,
    needs_gradient: bool = False,
    is_sparse: bool = False,
    dynamic_axes: DynamicAxesLike = (BATCH_AXIS,),
    name: str = "",
) -> Variable:
    """An input that is fed one sample of `shape` for each item of a minibatch.

    Args:
        shape: The shape of one sample. `FreeDimension` marks a size that varies between minibatches.
        dtype: float32, float64 or float16. The default comes from `default_options`, else it is float32.
        needs_gradient: Whether gradients with respect to it can be computed.
        is_sparse: Whether its data is sparse, such as one-hot vectors.
        dynamic_axes: The batch axis, and optionally a sequence axis; or several, outermost first, to nest them.
        name: The variable's name.

    Returns:
        An input of `shape` on `dynamic_axes`.
    """
    dtype = get_default_override(input_variable, dtype=dtype)
    return Variable(shape, dtype, needs_gradient, is_sparse, dynamic_axes, name)


def input(
    shape: ShapeLike,
    dtype: DTypeLike = _FLOAT32,
    needs_gradient: bool = False,
    is_sparse: bool = False,
    dynamic_axes: DynamicAxesLike = (BATCH_AXIS,),
    name: str = "",
) -> Variable:
    """The older name of `input_variable`.

    Args:
        shape: The shape of one sample. `FreeDimension` marks a size that varies between minibatches.
        dtype: float32, float64 or float16. The default comes from `default_options`, else it is float32.
        needs_gradient: Whether gradients with respect to it can be computed.
        is_sparse: Whether its data is sparse, such as one-hot vectors.
        dynamic_axes: The batch axis, and optionally a sequence axis.
        name: The variable's name.

    Returns:
        An input of `shape` on `dynamic_axes`.
    """
    warnings.warn("input is deprecated; use input_variable", DeprecationWarning, stacklevel=2)
    return input_variable(shape, dtype, needs_gradient, is_sparse, dynamic_axes, name)


def declared(type_: Any, name: str) -> Variable:
    """An input of a type such as `Tensor[3]`; a placeholder if the type leaves the shape open."""
    variable_type = as_variable_type(type_)
    return input_variable(**variable_type, name=name) if variable_type.shape_is_known else placeholder(name=name)


def output_variable(
    shape: ShapeLike, dtype: DTypeLike, dynamic_axes: DynamicAxesLike, needs_gradient: bool = True, name: str = ""
) -> Variable:
    """Describes one output of a `UserFunction`, for its `infer_outputs`.

    Args:
        shape: The shape of one sample. `FreeDimension` marks a size that varies between minibatches.
        dtype: float32, float64 or float16.
        dynamic_axes: The batch axis, and optionally a sequence axis.
        needs_gradient: Whether gradients flow through this output.
        name: The variable's name.

    Returns:
        An output of `shape` on `dynamic_axes`.
    """
    dims = None if as_shape(shape) == UNKNOWN_SHAPE else as_shape(shape)
    return make_variable(
        "Output", Type(dims, dtype and as_dtype(dtype), as_dynamic_axes(dynamic_axes)), name, needs_gradient
    )


def placeholder(
    shape: ShapeLike | str | None = None, dynamic_axes: DynamicAxesLike | None = None, name: str = ""
) -> Variable:
    """A stand-in for a variable that is bound later, by a call, `clone` or `replace_placeholders`.

    Args:
        shape: The shape of one sample, or None if it is unknown.
        dynamic_axes: Its dynamic axes, or None if they are unknown.
        name: The variable's name.

    Returns:
        A variable that takes the unknown parts of its type from the variable that it is bound to.
    """
    # Programs pass a name as the first argument, which CNTK accepts as an unknown shape.
    is_unknown = shape is None or isinstance(shape, str) or as_shape(shape) == UNKNOWN_SHAPE
    dims = None if is_unknown else as_shape(shape)
    return make_variable("Placeholder", Type(dims, None, as_dynamic_axes(dynamic_axes)), name, True)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _get_array_dtype(value: Any) -> Any:
    """`parameter` and `constant` keep an array's precision, while the classes take the default one."""
    is_array = isinstance(value, np.ndarray) or hasattr(value, "asarray")
    return value.dtype if is_array and value.dtype in DTYPES else None


def parameter(
    shape: ShapeLike | None = None,
    init: InitializerLike | None = None,
    dtype: DTypeLike = None,
    device: DeviceDescriptor | None = None,
    name: str = "",
) -> Parameter:
    """A learned tensor, zero unless `init` says otherwise.

    Args:
        shape: Its shape, in which `InferredDimension` is set by the first use. An array `init` overrides it.
        init: An initializer such as `glorot_uniform()`, a number or an array.
        dtype: float32, float64 or float16. By default that of an array `init`, else from `default_options`, else
            float32.
        device: Has no effect: the value moves to the device that uses it.
        name: The variable's name.

    Returns:
        A parameter of `shape`, without dynamic axes.
    """
    return Parameter(shape, init, dtype or _get_array_dtype(init), device, name)


def constant(
    value: TensorLike | None = None,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    device: DeviceDescriptor | None = None,
    name: str = "",
) -> Constant:
    """A tensor that training does not change.

    Args:
        value: A number, which fills `shape`, or an array.
        shape: Its shape, if `value` is a number. The default is a scalar.
        dtype: float32, float64 or float16. By default that of an array `value`, else from `default_options`, else
            float32.
        device: Has no effect: the value moves to the device that uses it.
        name: The variable's name.

    Returns:
        A constant without dynamic axes.
    """
    return Constant(value, shape, dtype or _get_array_dtype(value), device, name)


def as_variable(operand: Any, dtype: Any = None) -> Variable:
    """The variable that an operand stands for; numbers and arrays become constants."""
    if isinstance(operand, Variable):
        return operand
    if isinstance(operand, Operand):
        outputs = operand.outputs  # type: ignore[attr-defined]
        if len(outputs) != 1:
            raise ValueError(f"a function with {len(outputs)} outputs is no operand; pick one from its .outputs")
        return outputs[0]
    if isinstance(operand, VariableType):
        raise ValueError(f"{operand} is a type, not an operand; make a variable with input_variable(**{operand})")
    if operand is None or isinstance(operand, str) or callable(operand):
        raise ValueError(f"an operand is a variable, a function, a number or an array, got {operand!r}")
    literal = constant(operand, dtype=dtype)
    literal._literal = literal._recipe
    return literal
