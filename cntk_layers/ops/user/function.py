"""`UserFunction`: an op whose forward and backward passes are written in Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cntk_layers.graph.function import Function, as_composite, as_variables, attach_static_method
from cntk_layers.graph.inference import infer_node
from cntk_layers.graph.node import Node, OpenOp
from cntk_layers.graph.op import OPS, RowClass
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Type
from cntk_layers.graph.variable import Variable, make_variable
from cntk_layers.ops.user import lowering

_STATE_VERSION = 1
_deserializers: dict[str, Callable[..., Any]] = {}


class UserFunction(Function):
    """The base of ops written in Python: define `infer_outputs`, `forward` and `backward`.

    Args:
        inputs: The operands, in the order in which `forward` gets their values.
        as_numpy: Whether `forward` and `backward` get arrays (lists of arrays for sequences), rather than `Value`s.
        attributes: Settings that the methods can read from `self.attributes`.
        name: The name of the new node.

    Example:
        >>> class Square(C.UserFunction):
        ...     def infer_outputs(self):
        ...         x = self.inputs[0]
        ...         return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]
        ...     def forward(self, x, device=None, outputs_to_retain=None):
        ...         return x, x * x
        ...     def backward(self, x, gradient):
        ...         return 2 * x * gradient
        >>> C.user_function(Square([C.input_variable(2, needs_gradient=True)])).grad([[1, 3]])
        array([[2., 6.]], dtype=float32)
    """

    #: Whether the outputs have other lengths, or another batch size, than the inputs. Unless a subclass sets it, the
    #: first call of `forward` that changes them is repeated.
    changes_lengths = False

    _is_composite = False
    #: For each output, whether `infer_outputs` lets gradients through it.
    _differentiable: Sequence[bool] = ()

    def __init__(
        self,
        inputs: Operand | Sequence[OperandLike],
        as_numpy: bool = True,
        attributes: Mapping[str, Any] | None = None,
        name: str = "",
    ) -> None:
        self._operands = as_variables([inputs] if isinstance(inputs, Operand) else inputs)
        self._attributes, self._title = dict(attributes or {}), name
        self.as_numpy = as_numpy

    def infer_outputs(self) -> Sequence[Variable]:
        """A list with an `output_variable` for each output."""
        raise NotImplementedError(f"{type(self).__name__} must define infer_outputs")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. A subclass defines it.

        Args:
            *args: `(arguments, device, outputs_to_retain)` or, with several outputs, `(arguments, outputs, device,
                outputs_to_retain)`, where `outputs` is a dict to fill. `arguments` is a tuple if there are several
                inputs.
            **kwargs: The same, by name.

        Returns:
            `(state, output)` or, with several outputs, only the state. `backward` receives the state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the gradients of the inputs. A subclass defines it.

        Args:
            *args: `(state, root_gradients)` or, with several inputs, `(state, root_gradients, variables)`, where
                `variables` is a dict to fill. `root_gradients` is a dict if there are several outputs.
            **kwargs: The same, by name.

        Returns:
            The gradient of the input, if there is only one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define backward, or declare needs_gradient=False")

    def clone(self, cloned_inputs: Sequence[Variable]) -> UserFunction:  # type: ignore[override]
        """Copy this function for a clone of its graph.

        Args:
            cloned_inputs: The inputs of the copy.

        Returns:
            By default, a shallow copy.
        """
        copy = object.__new__(type(self))
        replaced = list(zip(self.inputs, cloned_inputs, strict=True))
        for key, value in self.__dict__.items():
            if key not in ("_root", "_cache"):
                is_operand = isinstance(value, Operand)
                copy.__dict__[key] = next((new for old, new in replaced if is_operand and value == old), value)
        copy._operands = list(cloned_inputs)
        return copy

    def serialize(self) -> dict[str, Any]:
        """What a model file must keep for `deserialize`: numbers, strings, arrays, lists and dicts."""
        return {}

    @staticmethod
    def deserialize(inputs: Sequence[Variable], name: str, state: dict[str, Any]) -> UserFunction:
        """Recreate the function when a model is loaded. A subclass defines it.

        Args:
            inputs: The function's inputs in the loaded graph.
            name: The name of its node.
            state: The result of `serialize`.

        Returns:
            A new instance.
        """
        raise NotImplementedError(
            f"to load '{name}', give its class a static deserialize(inputs, name, state), "
            "or call Function.register_udf_deserialize_callback"
        )

    @property
    def op_name(self) -> str:
        """The name under which model files store this op; by default, that of its module and class."""
        return f"{type(self).__module__}.{type(self).__name__}"

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the constructor was given."""
        return self._attributes

    @property
    def name(self) -> str:
        """The name that the user gave, or an empty string."""
        return self._root.name if "_root" in self.__dict__ else self._title

    @name.setter
    def name(self, name: str) -> None:
        if "_root" in self.__dict__:
            self.set_name(name)
        self._title = name

    def _leaves(self, python_order: bool = False) -> list[Variable]:
        return self._root.inputs if "_root" in self.__dict__ else self._operands

    def __getattr__(self, name: str) -> Any:
        if name == "_root":
            # The node is made on first use, since `infer_outputs` may need all that a subclass's constructor sets.
            if "_operands" not in self.__dict__:
                raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__(inputs)")
            count = len(self._infer_checked_outputs())
            self._root = Node(USER_FUNCTION, self._operands, {"user": self, "count": count}, self._title)
            infer_node(self._root)
            return self._root
        if name.startswith("_") or not hasattr(Variable, name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return super().__getattr__(name)

    def _infer_checked_outputs(self) -> Sequence[Variable]:
        outputs = self.infer_outputs()
        if not isinstance(outputs, (list, tuple)) or not outputs or not all(isinstance(v, Variable) for v in outputs):
            raise TypeError(f"{type(self).__name__}.infer_outputs must return a list of output_variable(...)")
        return outputs


def _describe(node: Node, inference_level: int) -> Sequence[Variable]:
    user = node.attributes["user"]
    if user._root is not node:
        # The node is a clone, and needs an instance of its own.
        copy = user.clone(list(node.inputs))
        user = node.attributes["user"] = copy if isinstance(copy, UserFunction) else copy._root.attributes["user"]
        user._root = node
    if all(variable._type.is_known for variable in node.inputs):
        outputs = user._infer_checked_outputs()
    elif inference_level:
        outputs = _guess_outputs(user)
    else:
        outputs = [make_variable("Output", Type(), needs_gradient=True)] * len(node.outputs)
    user._differentiable = [output.needs_gradient for output in outputs]
    return outputs


def _guess_outputs(user: UserFunction) -> list[Variable]:
    """In a loop that has no types yet, the shapes that `infer_outputs` does not take from unknown inputs."""
    return [
        make_variable("Output", v._type._replace(shape=v.shape if min(v.shape, default=1) > 0 else None), v.name, True)
        for v in user._infer_checked_outputs()
    ]


USER_FUNCTION = OPS["UserFunction"] = OpenOp(
    "UserFunction",
    lowering.lower,
    RowClass.ACROSS,
    describe=_describe,
    arity=lambda user, count: count,
    specialize=lowering.specialize,
    **lowering.RULES,
)


def user_function(user_func: UserFunction) -> Function:
    """The graph that ends in a `UserFunction`, ready to be evaluated or built upon.

    Args:
        user_func: An instance that was constructed with its inputs.

    Returns:
        A function with the shapes and dynamic axes that `user_func.infer_outputs` declares.
    """
    return as_composite(user_func)


@attach_static_method
def register_udf_deserialize_callback(op_name: str, callback: Callable[..., Any]) -> None:
    """Register the function that recreates a `UserFunction` when a model is loaded.

    Args:
        op_name: The `op_name` of the user functions.
        callback: Replaces `deserialize(inputs, name, state)`.
    """
    _deserializers[op_name] = callback


def has_deserialize_callback(op_name: str) -> bool:
    return op_name in _deserializers


def serialize_user_function(user: UserFunction) -> dict[str, Any]:
    """What a model file holds for a user function."""
    subclass = type(user)
    identity = {"module": subclass.__module__, "class": subclass.__name__, "op_name": user.op_name}
    return {**identity, "version": _STATE_VERSION, "state": user.serialize() or {}}


def deserialize_user_function(inputs: Sequence[Variable], name: str, stored: Mapping[str, Any]) -> Function:
    """Rebuild a user function with a registered callback or a class that is defined. Nothing is imported."""
    deserialize = _deserializers.get(stored["op_name"]) or _find_class(stored["module"], stored["class"]).deserialize
    try:
        function = deserialize(list(inputs), name, stored["state"])
    except Exception as error:
        raise ValueError(f"deserializing {stored['op_name']} raised {error!r}") from error
    if not isinstance(function, Function):
        raise TypeError(f"deserializing {stored['op_name']} must give a UserFunction, got {function!r}")
    return as_composite(function)


def _find_class(module: str, name: str) -> type[UserFunction]:
    subclasses = [UserFunction]
    for subclass in subclasses:
        subclasses.extend(subclass.__subclasses__())
    named = [subclass for subclass in subclasses if subclass.__name__ == name]
    # A script's classes are in `__main__` when it runs, and in a module of its name when it is imported.
    matches = [subclass for subclass in named if subclass.__module__ == module]
    matches = matches or [subclass for subclass in named if "__main__" in (module, subclass.__module__)]
    if not matches:
        raise ValueError(
            f"the model uses the UserFunction {name!r} of module {module!r}; import or define that class "
            "before loading, or call Function.register_udf_deserialize_callback"
        )
    return matches[-1]
