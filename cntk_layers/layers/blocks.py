"""The smallest layers, and the helpers that third-party layers import."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import (
    BlockFunction,
    Constant,
    Function,
    InferredDimension,
    Parameter,
    SentinelValueForAutoSelectRandomSeed,
    Variable,
    combine,
    initializer_with_rank,
    placeholder,
)
from cntk_layers.graph.initializers import Initializer
from cntk_layers.graph.name_scopes import add_name_scope
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import LayerLike, OperandLike
from cntk_layers.layers.factory import Default, layer

__all__ = ["Activation", "Dropout", "ForwardDeclaration", "Label", "Stabilizer", "identity"]

#: The value before the first step of a sequence, or one for each state of a recurrence. None is zero.
type InitialState = OperandLike | tuple[OperandLike | None, ...] | None

_INFERRED = (InferredDimension,)


@Function
def identity(keep: Variable) -> Function:
    """The layer that changes nothing."""
    return combine([keep])


# `help` shows a default argument by this name.
vars(identity)["__name__"] = "identity"


def _initializer_for(init: Any, rank_params: Mapping[str, int] | None = None) -> Any:
    """A parameter's `init`. A random initializer is told its `output_rank` and `filter_rank`."""
    if init is None:
        raise ValueError("init is a number, an array or an initializer such as glorot_uniform(), got None")
    return initializer_with_rank(init, **rank_params) if rank_params and isinstance(init, Initializer) else init


def _get_initial_state_or_default(initial_state: Any) -> Any:
    """An initial state as an operand: a number becomes a constant, and None becomes zero."""
    if initial_state is None:
        return Constant(0)
    if not np.isscalar(initial_state):
        return initial_state
    number = Constant(cast(float, initial_state), shape=1)
    number._literal = number._recipe
    return number


def _inject_name(f: Function, name: str) -> Function:
    """`f` under a name, for `find_by_name`, attribute access, parameter paths and summaries."""
    if not name:
        return f
    named = ops.alias(f, name=name) if len(f.outputs) == 1 else combine(f.outputs, name=name)
    named._captured = f._captured
    add_name_scope(named._root, f.signature)
    return named


def apply_activation(activation: Any, x: Any) -> Any:
    """`activation(x)`, where None stands for no activation."""
    if activation is None or activation is identity:
        return x
    if not callable(activation):
        raise TypeError(f"an activation is a function such as C.relu, or None; got {activation!r}")
    return activation(x)


class ForwardPlaceholder(Variable):
    """The static type of the placeholder that `ForwardDeclaration` returns."""

    resolve_to: Callable[[Operand], None]


def ForwardDeclaration(name: str = "forward_declaration") -> ForwardPlaceholder:
    """A placeholder for a value that is defined later, in terms of its own past. `resolve_to` closes the loop.

    Args:
        name: The placeholder's name.

    Returns:
        A placeholder with a method `resolve_to(value)`. It takes the shape and dynamic axes of `value`.

    Example:
        >>> x = C.sequence.input_variable(1)
        >>> declared = C.layers.ForwardDeclaration()
        >>> total = C.sequence.past_value(declared) + x
        >>> declared.resolve_to(total)
        >>> total.eval([[[1], [2], [3]]])[0].ravel()
        array([1., 3., 6.], dtype=float32)
    """
    declared = cast(ForwardPlaceholder, placeholder(name=name))

    def resolve_to(value: Operand) -> None:
        combine(value).replace_placeholders({declared: value})

    declared.resolve_to = resolve_to
    return declared


@layer
def Stabilizer(steepness: float = 4, enable_self_stabilization: bool = Default(True), name: str = "") -> Function:
    """Multiplies its input by a learned positive number, `softplus(alpha, steepness)`, that starts at 1.

    Args:
        steepness: The steepness of the softplus.
        enable_self_stabilization: With False, the result is `identity`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function whose output has the shape and dynamic axes of its input. Its parameter is the scalar `alpha`.

    Example:
        >>> C.layers.Stabilizer()(C.input_variable(2)).eval([[1, 2]]).round(4)
        array([[1., 2.]], dtype=float32)
    """
    if not enable_self_stabilization:
        return identity
    alpha = Parameter((), math.log(math.expm1(steepness)) / steepness, name="alpha")

    @BlockFunction("Stabilizer", name)
    def stabilize(x: Any) -> Any:
        return ops.softplus(alpha, steepness) * x

    return stabilize


@layer
def Activation(activation: LayerLike | None = Default(identity), name: str = "") -> Function:
    """An activation function as a layer of its own.

    Args:
        activation: An elementwise function such as `relu`, or None.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function whose output has the shape and dynamic axes of its input.

    Example:
        >>> C.layers.Activation(C.relu)(C.input_variable(2)).eval([[-1, 2]])
        array([[0., 2.]], dtype=float32)
    """

    @BlockFunction("Activation", name)
    def activate(x: Any) -> Any:
        return apply_activation(activation, x)

    return activate


def Dropout(
    dropout_rate: float | None = None,
    keep_prob: float | None = None,
    seed: int = SentinelValueForAutoSelectRandomSeed,
    name: str = "",
    *,
    per_sequence: bool = False,
) -> Function:
    """In training, zeroes random elements and scales up the rest.

    Args:
        dropout_rate: The probability that an element is zeroed.
        keep_prob: 1 - `dropout_rate`. Give exactly one of the two.
        seed: The seed of the masks. By default each layer gets its own.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.
        per_sequence: Whether all steps of a sequence share one mask, as in `sequence.dropout`.

    Returns:
        A function whose output has the shape and dynamic axes of its input. In inference it is the identity.

    Example:
        >>> C.layers.Dropout(0.5)(C.input_variable(2)).eval([[1, 2]])
        array([[1., 2.]], dtype=float32)
    """
    if (dropout_rate is None) == (keep_prob is None):
        raise ValueError("Dropout takes exactly one of dropout_rate and keep_prob")
    if keep_prob is not None and not 0 < keep_prob < 1:
        raise ValueError(f"keep_prob must lie between 0 and 1, got {keep_prob}")
    rate = 1 - keep_prob if keep_prob else dropout_rate

    @BlockFunction("Dropout", name)
    def drop(x: Any) -> Any:
        return (ops.sequence.dropout if per_sequence else ops.dropout)(x, rate, seed)  # type: ignore[arg-type]

    return drop


def Label(name: str) -> Function:
    """Passes its input on under a name, by which the model gives access to it.

    Args:
        name: The attribute under which the model exposes the value.

    Returns:
        A function whose output has the shape and dynamic axes of its input.

    Example:
        >>> model = C.layers.Sequential([C.layers.Dense(3), C.layers.Label("hidden"), C.layers.Dense(1)])
        >>> model(C.input_variable(2)).hidden.shape
        (3,)
    """

    @Function
    def label(x: Any) -> Any:
        return ops.alias(x, name=name)

    return label
