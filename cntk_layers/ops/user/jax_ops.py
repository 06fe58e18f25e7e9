"""Any JAX function as an op."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import row_op
from cntk_layers.graph.type_aliases import OperandLike, ShapeLike
from cntk_layers.graph.types import FreeDimension, Shape, as_shape
from cntk_layers.ops.rules import guess_by_broadcast

# Two sizes that stand in for a free dimension. Output sizes that differ between them are free too.
_TRIAL_SIZES = (24, 48)


class JaxOp:
    """A JAX function of single samples, which builds a node when it is called on variables."""

    def __init__(self, function: Callable[..., Any], outputs: int, shape: Shape | None) -> None:
        functools.update_wrapper(self, function)
        self.function, self.outputs, self.shape = function, outputs, shape

    def __call__(self, *operands: OperandLike, name: str = "", **options: Any) -> Function:
        return apply(JAX_FUNCTION, *operands, name=name, op=self, options=tuple(options.items()))

    def __reduce__(self) -> Any:
        # As a decorator, it has taken the name under which pickle would look for the function.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return JaxOp, (self.function, self.outputs, self.shape)

    def compute(self, samples: Any, options: Any) -> list[jax.Array]:
        """The outputs, in the operands' element type."""
        result = self.function(*samples, **dict(options))
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(results) != self.outputs:
            raise ValueError(f"it returns {len(results)} arrays; say so with jax_op(f, outputs={len(results)})")
        return [jnp.asarray(array, samples[0].dtype) for array in results]


def _infer_shapes(*shapes: Shape, op: JaxOp, options: Any) -> list[Shape]:
    def trace_shapes(free_size: int) -> list[Shape]:
        samples = [jax.ShapeDtypeStruct([n if n >= 0 else free_size for n in shape], np.float32) for shape in shapes]
        return [result.shape for result in jax.eval_shape(lambda *xs: op.compute(xs, options), *samples)]

    if min((n for shape in shapes for n in shape), default=0) >= 0:
        return trace_shapes(0)
    return [
        tuple(a if a == b else FreeDimension for a, b in zip(*pair, strict=True))
        for pair in zip(*map(trace_shapes, _TRIAL_SIZES), strict=True)
    ]


def _guess_shape(inference_level: int, *shapes: Shape | None, op: JaxOp, options: Any) -> Shape | None:
    if op.shape is not None or inference_level < 3:
        return op.shape
    return guess_by_broadcast(inference_level, *shapes)


@row_op(
    "JaxFunction", shape=_infer_shapes, guess=_guess_shape, arity=lambda op, options: op.outputs, traces_user_code=True
)
def JAX_FUNCTION(*samples: jax.Array, op: JaxOp, options: Any) -> list[jax.Array]:
    return op.compute(samples, options)


@overload
def jax_op(function: Callable[..., Any], *, outputs: int = 1, shape: ShapeLike | None = None) -> JaxOp: ...


@overload
def jax_op(
    function: None = None, *, outputs: int = 1, shape: ShapeLike | None = None
) -> Callable[[Callable[..., Any]], JaxOp]: ...


def jax_op(
    function: Callable[..., Any] | None = None, *, outputs: int = 1, shape: ShapeLike | None = None
) -> JaxOp | Callable[[Callable[..., Any]], JaxOp]:
    """Turn a JAX function of single samples into a differentiable op that compiles with the rest of the model.

    Keyword arguments of a call, except `name`, reach the function unchanged.

    Args:
        function: Maps one sample of each operand, without dynamic axes, to an array or a tuple of arrays.
        outputs: The number of arrays that `function` returns.
        shape: The shape of those arrays. It is needed only for the state of a recurrence that differs in shape from the
            input.

    Returns:
        An op whose outputs have the dynamic axes of its operands or, without `function`, a decorator that makes one.

    Example:
        >>> import jax
        >>> gelu = C.jax_op(jax.nn.gelu)
        >>> gelu(C.input_variable(2), approximate=False).eval([[0, 1]]).round(3)
        array([[0.   , 0.841]], dtype=float32)
    """
    if function is None:
        return functools.partial(jax_op, outputs=outputs, shape=shape)
    return JaxOp(function, outputs, None if shape is None else as_shape(shape))
