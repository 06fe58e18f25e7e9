"""`Function`: a graph as users hold it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, Union, overload

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.cloning import CloneMethod, clone_graph, closed_over, replace_in_place
from cntk_layers.graph.inference import infer_node
from cntk_layers.graph.name_scopes import list_scope_members
from cntk_layers.graph.node import Body, Node, deep_nodes, leaves, open_formals
from cntk_layers.graph.op import COMBINE, Op
from cntk_layers.graph.operand import Operand, method_of
from cntk_layers.graph.options import default_override_or, get_default_override
from cntk_layers.graph.paths import get_variable_paths
from cntk_layers.graph.pickling import PickledGraph
from cntk_layers.graph.search import find_all_with_name, find_by_name
from cntk_layers.graph.type_aliases import OperandLike, ShapeLike
from cntk_layers.graph.types import DATATYPE, Shape, shapes_match
from cntk_layers.graph.typing import Signature, VariableType
from cntk_layers.graph.variable import Constant, Parameter, Revision, Variable, as_variable, declared, new_uid

if TYPE_CHECKING:
    # The members that other packages attach. With this import conditional, mypy reads those packages before the stub,
    # and so knows the signatures of their decorated functions.
    from cntk_layers.graph.attached import AttachedMembers
else:
    AttachedMembers = object

#: Replacements by variable or function. `Mapping` is invariant in its key, so a union would reject most dicts.
type Substitutions = Mapping[Any, OperandLike]
#: A type such as `Tensor[3]`, a shape, or a variable whose type to use.
type ArgumentType = VariableType | ShapeLike | Operand | None
# `Any` stands for a variable or None, so that callers need no cast. Jedi resolves only this spelling of the alias.
SearchResult = Union["Function", Any]


class _AmbiguousMember(ValueError, AttributeError):
    """CNTK raises ValueError here, and `hasattr` needs AttributeError."""


class Function(Operand, AttachedMembers):
    """A graph with its outputs (a composite), or one node of it (a primitive).

    As a decorator, it turns a Python function of variables into a graph with placeholders.

    >>> @C.Function
    ... def double(x):
    ...     return x + x
    >>> double(C.input_variable(2))([[1, 2]])
    array([[2., 4.]], dtype=float32)
    """

    # `__getattr__` reads these from the only output.
    shape: Shape
    dynamic_axes: tuple[Axis, ...]

    _from_python: ClassVar[Callable[..., Any]]
    _root: Node
    _is_composite: bool
    #: A callback sets it to True to end `fit`.
    stop_training: bool
    #: A composite's name, where it differs from its root's.
    _title = ""
    #: The arguments that a decorated Python function took from enclosing scopes.
    _captured: frozenset[Variable] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return Function._from_python(*args, **kwargs) if cls is Function and args else super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @functools.cached_property
    def _cache(self) -> dict[Any, Any]:
        """Data derived from the graph, such as compiled programs. Copies start without it."""
        return {}

    @property
    def outputs(self) -> tuple[Variable, ...]:
        """The variables that it computes."""
        return tuple(self._root.outputs)

    @property
    def output(self) -> Variable:
        """Its only output."""
        if len(self._root.outputs) != 1:
            raise RuntimeError(f"{self._root.label} has {len(self.outputs)} outputs; pick one from .outputs")
        return self._root.outputs[0]

    @property
    def type(self) -> VariableType:
        """The type of its only output."""
        return self.output.type

    def _leaves(self, python_order: bool = False) -> list[Variable]:
        if self._is_composite:
            return leaves(self._root, python_order)
        reverse = self._root.op.reversed_operands and not python_order
        return self._root.inputs[::-1] if reverse else self._root.inputs

    @property
    def inputs(self) -> tuple[Variable, ...]:
        """A composite's arguments, parameters and constants; a primitive's operands."""
        return tuple(self._leaves(python_order=True))

    @property
    def arguments(self) -> tuple[Variable, ...]:
        """The inputs that must be fed or bound, in the order of a call."""
        revision, arguments = self._cache.get("arguments", (None, ()))
        if revision != Revision.current:
            arguments = tuple(dict.fromkeys(v for v in self.inputs if not v.is_parameter and not v.is_constant))
            if not any(argument.is_placeholder for argument in arguments):
                self._cache["arguments"] = Revision.current, arguments
        return arguments

    @property
    def signature(self) -> tuple[Variable, ...]:
        """The arguments that a call takes: all but those of enclosing Python functions."""
        enclosing = open_formals.get()
        return tuple(v for v in self.arguments if v not in enclosing and v not in self._captured)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The learned tensors, those of the last layer first. For a layer found by name, only its own."""
        return tuple(dict.fromkeys(v.as_parameter() for v in self._list_own_leaves() if v.is_parameter))

    @property
    def _is_named_composite_layer(self) -> bool:
        return not self._is_composite and self._root.named_scope is not None

    def _list_own_leaves(self) -> list[Variable]:
        if not self._is_named_composite_layer:
            return self._leaves()
        members = list_scope_members(self._root)
        return [leaf for leaf in leaves(self._root) if leaf in members]

    def named_parameters(self, prefix: str = "") -> dict[str, Parameter]:
        """Return the parameters by the path of their layer.

        Args:
            prefix: A layer's path, such as "encoder", to select only the parameters inside that layer.

        Returns:
            A dict by path, ordered from the first layer to the last.

        Example:
            >>> model = C.layers.Dense(3, name="hidden") >> C.layers.Dense(1)
            >>> list(model.named_parameters())
            ['hidden/W', 'hidden/b', 'Dense/W', 'Dense/b']
        """
        own = set(self.parameters)
        paths = {path: v.as_parameter() for v, path in get_variable_paths(self._root).items() if v in own}
        selected = {path: v for path, v in paths.items() if not prefix or f"{path}/".startswith(f"{prefix}/")}
        if prefix and not selected:
            raise ValueError(f"no parameter path starts with '{prefix}/'; named_parameters() lists the paths")
        return selected

    @property
    def trainable(self) -> bool:
        """False if it has parameters and all are frozen. Assigning to it freezes or unfreezes all of `parameters`."""
        return not self.parameters or any(parameter.trainable for parameter in self.parameters)

    @trainable.setter
    def trainable(self, is_trainable: bool) -> None:
        for parameter in self.parameters:
            parameter.trainable = bool(is_trainable)

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The tensors that are stored but not learned."""
        return tuple(v.as_constant() for v in self._list_own_leaves() if v.is_constant)

    @property
    def placeholders(self) -> tuple[Variable, ...]:
        """The arguments that are not bound yet."""
        return tuple(v for v in self._leaves() if v.is_placeholder)

    @property
    def root_function(self) -> Function:
        """The primitive that computes the outputs."""
        return self._root.function

    @property
    def name(self) -> str:
        """The name that the user gave, or an empty string."""
        return self._title or self._root.name

    @name.setter
    def name(self, name: str) -> None:
        self.set_name(name)

    def set_name(self, name: str) -> None:
        """Name a function that has no name yet.

        Args:
            name: The name for it and its outputs.
        """
        if self.name:
            raise ValueError(f"{self._root.label} has a name already; wrap it in alias(f, name=...) instead")
        self._root.name = name
        for output in self._root._outputs:
            output._name = name

    @property
    def uid(self) -> str:
        """An identifier that is unique within its graph."""
        if not self._is_composite:
            return self._root.uid
        return self._cache.setdefault("uid", new_uid("CompositeFunction"))

    @property
    def op_name(self) -> str:
        """The name of a primitive's operation."""
        return "CompositeFunctionOpName" if self._is_composite else self._root.op_name

    @property
    def is_composite(self) -> bool:
        """Whether it stands for a whole graph."""
        return self._is_composite

    @property
    def is_primitive(self) -> bool:
        """Whether it stands for one node."""
        return not self._is_composite

    @property
    def is_block(self) -> bool:
        """Whether it is one node that hides a graph."""
        return not self._is_composite and self._root.body is not None

    def _block_body(self) -> Body:
        if not self._root.body:
            raise ValueError(f"{self._root.label} is not a block")
        return self._root.body

    @property
    def block_root(self) -> Function:
        """The primitive that computes a block's outputs, inside it."""
        return self._block_body().root.function

    @property
    def block_arguments_mapping(self) -> tuple[tuple[Variable, Variable], ...]:
        """The placeholders inside a block, each with the outer variable that it stands for."""
        self._block_body()
        return tuple(self._root.bindings)

    @property
    def custom_attributes(self) -> dict[str, Any]:
        """User-defined attributes of this node. Clones and model files keep them."""
        return self._root.custom_attributes

    @custom_attributes.setter
    def custom_attributes(self, values: Mapping[str, Any]) -> None:
        self._root.custom_attributes = dict(values)

    def get_custom_attributes(self) -> dict[str, Any]:
        """A copy of `custom_attributes`."""
        return dict(self.custom_attributes)

    def reset_custom_attributes(self) -> None:
        """Remove all `custom_attributes`."""
        self.custom_attributes.clear()

    def set_attribute(self, name: str, value: float) -> None:
        """Change an attribute of this node, or of the nodes inside this layer.

        Args:
            name: "dropoutRate" or "rngSeed".
            value: The new rate, from 0 up to but excluding 1, or the new seed.
        """
        if name == "dropoutRate":
            if not 0 <= value < 1:
                raise ValueError(f"dropoutRate must be at least 0 and below 1, got {value}")
            changes: dict[str, Any] = {"dropout_rate": float(value)}
        elif name == "rngSeed":
            changes = {"rng_seed": int(value), "rng_offset": 0, "auto_seed": False}
        else:
            raise RuntimeError(f"only dropoutRate and rngSeed can be changed, got '{name}'")
        inside = deep_nodes(self._root.body.root) if self._root.body else [self._root]
        targets = [node for node in inside if not node.body and next(iter(changes)) in node.attributes]
        if not targets:
            raise RuntimeError(f"{self._root.label} has no {name}; find the node with find_by_name")
        for node in targets:
            if name == "dropoutRate" and node.attributes["dropout_rate"] != value:
                Revision.current += 1
            node.attributes.update(changes)

    def find_all_with_name(self, name: str, depth: int = 0) -> list[SearchResult]:
        """Search the graph for a name that may occur several times.

        Args:
            name: The name to match.
            depth: The number of levels of blocks to enter; -1 enters all.

        Returns:
            The primitive functions and the leaf variables of that name, from the outputs to the inputs.
        """
        return find_all_with_name(self, name, depth)

    def find_by_name(self, name: str, depth: int = 0) -> SearchResult:
        """Search the graph for a unique name. Several matches raise `ValueError`.

        Args:
            name: The name to match.
            depth: The number of levels of blocks to enter; -1 enters all.

        Returns:
            The primitive function or the leaf variable of that name, or None. `as_composite` turns a primitive into the
            model that ends at it.
        """
        return find_by_name(self, name, depth)

    def clone(self, method: CloneMethod | str, substitutions: Substitutions | None = None) -> Function:
        """Copy the graph, optionally with some variables replaced.

        Args:
            method: "share" keeps the same parameters, "clone" copies them, and "freeze" copies them into constants.
            substitutions: The replacement for each of some variables or functions. One that is computed from this graph
                reads the copy. So a layer can be bypassed, and a delayed input that is replaced by the output gives a
                recurrence.

        Returns:
            The new graph. This one is unchanged.

        Example:
            >>> x, teacher = C.sequence.input_variable(1), C.sequence.input_variable(1)
            >>> model = x + C.sequence.past_value(teacher)
            >>> model.clone("share", {teacher: 2 * model}).eval([[1, 1, 1]])[0].ravel()
            array([1., 3., 7.], dtype=float32)
        """
        if not isinstance(substitutions or {}, Mapping):
            raise TypeError(f"substitutions are a dict of variables, got {type(substitutions).__name__}")
        mapping = _to_variable_map(substitutions or {})
        return self._copy(CloneMethod(method), mapping, rebased=mapping, reseed=False)

    def _copy(
        self,
        method: CloneMethod,
        substitutions: dict[Variable, Variable],
        *,
        rebased: Collection[Variable] = (),
        reseed: bool = True,
    ) -> Function:
        """`clone_graph` that keeps the title, and the arguments of enclosing Python functions."""
        substitutions = {v: v for v in open_formals.get()} | substitutions
        copy = composite(clone_graph(self._root, method, substitutions, rebased=rebased, reseed=reseed))
        copy._title = self._title
        return copy

    def replace_placeholders(self, substitutions: Substitutions) -> Function:
        """Bind placeholders in place.

        Args:
            substitutions: The variable or function to bind to each of some placeholders.

        Returns:
            This function.
        """
        replace_in_place(self._root, _to_variable_map(substitutions))
        return self

    def replace_placeholder(self, substitution: OperandLike) -> Function:
        """Bind the only placeholder in place.

        Args:
            substitution: The variable or function to bind to it.

        Returns:
            This function.
        """
        if len(self.placeholders) != 1:
            raise ValueError(f"{self._root.label} has {len(self.placeholders)} placeholders; use replace_placeholders")
        return self.replace_placeholders({self.placeholders[0]: substitution})

    def update_signature(self, *arg_types: ArgumentType, **kwarg_types: ArgumentType) -> None:
        """Replace the placeholder arguments by inputs, in place.

        Args:
            *arg_types: For each argument, a type such as `Tensor[3]`, a shape, a variable, or None to leave it unbound.
            **kwarg_types: The same, by argument name.
        """
        bound = {}
        for argument, type_ in self.argument_map(*arg_types, **kwarg_types).items():
            if type_ is not None:
                bound[argument] = as_variable(type_) if isinstance(type_, Operand) else declared(type_, argument.name)
                _require_compatible(argument, bound[argument])
        self.replace_placeholders({old: new for old, new in bound.items() if old.is_placeholder})

    def declare_args(self, *arg_types: ArgumentType) -> None:
        """The older name of `update_signature`.

        Args:
            *arg_types: As for `update_signature`.
        """
        self.update_signature(*arg_types)

    @staticmethod
    def with_signature(*args: ArgumentType, **kwargs: ArgumentType) -> Callable[[Callable[..., Any]], Function]:
        """Combine the decorators `Signature` and `Function`.

        Args:
            *args: The type of each parameter of the Python function, such as `Tensor[3]`.
            **kwargs: The same, by parameter name.

        Returns:
            A decorator that turns a Python function into a graph with inputs of those types.
        """
        return lambda function: Function(Signature(*args, **kwargs)(function))

    def argument_map[Item](self, *args: Item, **kwargs: Item) -> dict[Variable, Item]:
        """Pair the arguments with values, as a call does.

        Args:
            *args: Values by position.
            **kwargs: Values by argument name.

        Returns:
            The value for each argument variable.
        """
        arguments, count = self.signature, len(args) + len(kwargs)
        if count != len(arguments):
            # Inputs that a layer closes over may be left out of a call, or fed with the rest.
            unbound = tuple(v for v in arguments if v.is_placeholder)
            arguments = next((group for group in (unbound, self.arguments) if len(group) == count > 0), arguments)
        if count != len(arguments):
            names = ", ".join(v.name or v.uid for v in arguments)
            hint = "; a cell goes inside Recurrence or Fold" if names.startswith("dh, ") else ""
            raise TypeError(f"{self._root.label} expected {len(arguments)} arguments ({names}), got {count}{hint}")
        pairs = dict(zip(arguments, args, strict=False))
        by_name = {v.name: v for v in arguments[len(args) :]}
        for name, value in kwargs.items():
            if name not in by_name:
                raise TypeError(f"{self._root.label} has no further argument '{name}'; it takes {list(by_name)}")
            pairs[by_name[name]] = value
        return pairs

    @overload
    def __call__(self, *args: Operand, **kwargs: Operand) -> Function: ...

    @overload
    def __call__(self, *args: object, **kwargs: object) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply it to variables, sharing its parameters; or evaluate it on data."""
        symbolic = [isinstance(value, Operand) for value in (*args, *kwargs.values())]
        if not any(symbolic):
            graph = self if self._is_composite else self._cache.setdefault("composite", composite(self._root))
            result = graph.eval(graph.argument_map(*args, **kwargs))
            return tuple(result[output] for output in self.outputs) if isinstance(result, dict) else result
        pairs = self.argument_map(*args, **kwargs)
        if not all(symbolic):
            raise TypeError(f"{self._root.label} was given both variables and data; wrap the data in constant()")
        mapping = _to_variable_map(pairs)
        for argument, operand in mapping.items():
            _require_compatible(argument, operand)
        # Placeholders are never rebased: searching each operand's graph would make deep models quadratic to build.
        rebased = [argument for argument in mapping if argument.is_input]
        if unbound := [argument for argument in self.arguments if argument not in mapping]:
            mapping.update((v, v) for v in (*unbound, *closed_over(self._root, mapping, unbound)))
        return self._copy(CloneMethod.share, mapping, rebased=rebased)

    def __rshift__(self, other: Any) -> Function:
        """`f >> g` is `g` applied to the outputs of `f`. Layers in a tuple share one output, or take one each."""
        if not isinstance(other, tuple):
            return other(*self.outputs)
        outputs = self.outputs * len(other) if len(self.outputs) == 1 else self.outputs
        if len(outputs) != len(other):
            raise TypeError(f"{self._root.label} has {len(outputs)} outputs, but {len(other)} layers follow it")
        return combine([x if layer is None else layer(x) for layer, x in zip(other, outputs, strict=True)])

    def __lshift__(self, other: Any) -> Function:
        """`f << g` is `f` applied to `g`."""
        return self(other)

    def __getattr__(self, name: str) -> Any:
        """A property of the only output, such as `shape`; else the member of that name, such as `W`."""
        if name.startswith("_"):
            raise AttributeError(name)
        outputs = self._root.outputs
        if hasattr(outputs[0].__class__ if len(outputs) == 1 else Variable, name):
            if len(outputs) != 1:
                raise AttributeError(f"{self._root.label} has {len(outputs)} outputs; read .outputs[n].{name}")
            return getattr(outputs[0], name)
        inside = self._root.body and find_all_with_name(self._root.body.root.function, name)
        members = [item for item in inside or () if not getattr(item, "is_placeholder", False)]
        if not members:
            members, scope = find_all_with_name(self, name), list_scope_members(self._root)
            members = [item for item in members if getattr(item, "_root", item) in scope] or members
        if len(members) > 1:
            raise _AmbiguousMember(f"{self._root.label} has {len(members)} members named '{name}'; name its layers")
        if not members:
            hint = f"; use {name.removesuffix('_model')}" if name in ("save_model", "restore_model") else ""
            raise AttributeError(f"{self._root.label} has no attribute or member '{name}'{hint}")
        return members[0]

    def __eq__(self, other: object) -> bool:
        """A function equals itself and, as in CNTK, its only output."""
        return self is other or (isinstance(other, Variable) and self._root.outputs == [other])

    __hash__ = object.__hash__

    def __copy__(self) -> Function:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in self.__dict__.items() if key != "_cache"}
        return {**state, "_root": PickledGraph(self._root)}

    def __str__(self) -> str:
        root = self._root
        is_single = not self._is_composite or not any(v.is_output for v in root.inputs)
        arguments = ", ".join(f"{v.name}: {v.type}" if v.name else str(v.type) for v in self.arguments)
        results = ", ".join(str(v.type) for v in self.outputs)
        title = (f"{self.name}: " if self.name else "") + (root.op_name if is_single else "Composite")
        return f"{title}({arguments}) -> " + (f"Tuple[{results}]" if len(self.outputs) > 1 else results)

    def __repr__(self) -> str:
        title = f"Composite({self._root.op_name})" if self._is_composite else self.op_name
        return f"{title}: {', '.join(map(repr, self.arguments))} -> {', '.join(map(repr, self.outputs))}"


def attach_method[Method: Callable[..., Any]](method: Method) -> Method:
    """`method_of(Function)`. Within an import cycle, mypy keeps a signature only through a decorator of this form."""
    return method_of(Function)(method)


def attach_static_method[Method: Callable[..., Any]](function: Method) -> Method:
    """Like `attach_method`, for a function that takes no `self`."""
    setattr(Function, function.__name__, staticmethod(function))
    return function


def _create_view(root: Node, is_composite: bool = False) -> Function:
    function = object.__new__(Function)
    function._root, function._is_composite = root, is_composite
    return function


Node.view = _create_view


def composite(root: Node) -> Function:
    """The whole graph below a node."""
    return _create_view(root, is_composite=True)


def _require_compatible(argument: Variable, operand: Variable) -> None:
    """An input may be rebound only to a variable of its type. Placeholders take anything."""
    if not argument.is_input or not operand._type.is_known:
        return
    axes_differ = len(argument.dynamic_axes) != len(operand.dynamic_axes)
    if axes_differ or argument.dtype != operand.dtype or not shapes_match(argument.shape, operand.shape):
        raise TypeError(
            f"argument '{argument.name or argument.uid}' is a {argument.type}, but got a {operand.type}; "
            "to change its type, use clone('share', {old: new})"
        )


def _to_variable_map(substitutions: Mapping[Any, Any]) -> dict[Variable, Variable]:
    for old in substitutions:
        if not isinstance(old, Operand):
            raise TypeError(f"a substitution replaces a variable or a function, got {old!r}; use find_by_name")
    return {as_variable(old): as_variable(new) for old, new in substitutions.items()}


def as_variables(operands: Iterable[Any]) -> list[Variable]:
    """The variables of an op's operands; numbers and arrays take the element type of the others."""
    items = [as_variable(operand) if isinstance(operand, Operand) else operand for operand in operands]
    dtype = next((v.dtype for v in items if isinstance(v, Variable) and v.dtype and not v.is_constant), None)
    if len(items) == 1 and not dtype:
        dtype = get_default_override(None, dtype=default_override_or(DATATYPE))
    return [as_variable(operand, dtype) for operand in items]


def apply(op: Op, /, *operands: Any, name: str = "", **attributes: Any) -> Function:
    """Add a node to the graph."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{op.name} got {name!r} as its name; it was given one operand too many")
    node = Node(op, as_variables(operands), attributes, name or "")
    infer_node(node)
    return composite(node)


def flatten_outputs(items: Any) -> list[Variable]:
    """The variables in any nesting of lists, tuples and functions."""
    if isinstance(items, (list, tuple)):
        return [variable for item in items for variable in flatten_outputs(item)]
    return list(items.outputs) if isinstance(items, Function) else [as_variable(items)]


def combine(*operands: OperandLike | Iterable[OperandLike], **kw_name: str) -> Function:
    """One function whose outputs are those of all the operands.

    Args:
        *operands: Variables and functions, or lists of them.
        **kw_name: Only `name`, the name of the new node.

    Returns:
        A function whose outputs keep their shapes and dynamic axes.
    """
    if set(kw_name) - {"name"}:
        raise TypeError(f"combine takes no option but name, got {sorted(kw_name)}")
    return composite(Node(COMBINE, flatten_outputs(operands), name=kw_name.get("name", "")))


def as_composite(root_function: Function, name: str = "") -> Function:
    """The whole graph below a primitive function.

    Args:
        root_function: A primitive function, such as a result of `find_by_name`.
        name: The composite's name.

    Returns:
        A composite function with the outputs of `root_function`.
    """
    function = composite(root_function._root)
    function._title = name
    return function
