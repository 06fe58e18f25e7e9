"""Reductions over static axes, over the batch, or over everything."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import ALL_AXES, ALL_STATIC_AXES, BATCH_AXIS, Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import KEEP, Rule, cross_op, row_op
from cntk_layers.graph.type_aliases import AxesLike, AxisLike, OperandLike
from cntk_layers.graph.types import Shape, Type
from cntk_layers.ops.arithmetic import element_select
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import abs, sqrt, square
from cntk_layers.ops.rules import as_tuple, get_static_index, normalize_axis
from cntk_layers.ragged import Context, Rows, Sparse, dense

#: Static axes, or None for all of them.
Axes = tuple[int, ...] | None


def _make_extremum_lowering(reduce: Rule) -> Rule:
    """`jnp.max` or `jnp.min`, but every tied element gets the full gradient instead of a share."""

    def lower(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        extremum = jax.custom_jvp(lambda x: reduce(x, axes, keepdims=True))
        extremum.defjvps(lambda tangent, best, x: jnp.where(x == best, tangent, 0).sum(axes, keepdims=True))
        return extremum(x).squeeze(axes)

    return lower


def _make_index_lowering(find: Rule) -> Rule:
    return lambda x, axes: find(x, axes[0] if len(axes) == 1 else None).astype(x.dtype)


class _Reduction(NamedTuple):
    lower: Rule
    #: An element that changes nothing, if there is one.
    neutral: float | None


_REDUCTIONS = {
    "Sum": _Reduction(jnp.sum, 0),
    "Mean": _Reduction(jnp.mean, None),
    "Prod": _Reduction(jnp.prod, 1),
    "Max": _Reduction(_make_extremum_lowering(jnp.max), -math.inf),
    "Min": _Reduction(_make_extremum_lowering(jnp.min), math.inf),
    "LogSum": _Reduction(jax.nn.logsumexp, -math.inf),
    "Argmax": _Reduction(_make_index_lowering(jnp.argmax), -math.inf),
    "Argmin": _Reduction(_make_index_lowering(jnp.argmin), math.inf),
}


def _normalize_axes(axes: Axes, shape: Shape) -> tuple[int, ...]:
    return tuple(range(len(shape)) if axes is None else sorted({normalize_axis(axis, shape) for axis in axes}))


def _infer_shape(x: Shape, *, axes: Axes, keepdims: bool, **_: Any) -> Shape:
    reduced = _normalize_axes(axes, x)
    if keepdims and axes is not None:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in reduced)


def _get_padding_rule(axis: int, x: Shape, *, reduction_op_name: str, axes: Axes, **_: Any) -> Any:
    if axis not in _normalize_axes(axes, x):
        return KEEP
    # Padding any axis but the first would move the flat positions.
    changes_indices = reduction_op_name.startswith("Arg") and axes is None and axis > 0
    return None if changes_indices else _REDUCTIONS[reduction_op_name].neutral


def _guess_shape(inference_level: int, x: None, *, axes: Axes, **_: Any) -> Shape | None:
    return () if axes is None else None


@row_op("ReduceElements", shape=_infer_shape, padded=_get_padding_rule, guess=_guess_shape, takes_sparse=(0,))
def REDUCE(x: Any, *, reduction_op_name: str, axes: Axes, keepdims: bool) -> jax.Array:
    reduced = _normalize_axes(axes, x.shape)
    whole_vectors = isinstance(x, Sparse) and len(x.shape) - 1 in reduced
    if whole_vectors and reduction_op_name == "Sum":
        result = x.values.sum(reduced)
    elif whole_vectors and reduction_op_name == "Argmax" and len(reduced) == x.values.shape[-1] == 1 < x.dim:
        # Unless the only entry is positive, the first zero is the maximum.
        result = jnp.where(x.values > 0, x.indices, (x.values < 0) & (x.indices == 0)).astype(x.dtype)
    else:
        result = _REDUCTIONS[reduction_op_name].lower(dense(x), reduced)
    return result.reshape(_infer_shape(x.shape, axes=axes, keepdims=keepdims))


def _infer_reduced_axes(x: Type, *, axes: Axes, **_: Any) -> tuple[Axis, ...]:
    if axes is not None and x.axes is not None and len(x.axes) != 1:
        if x.axes:
            raise RuntimeError("a sequence cannot be reduced over the batch; use Axis.all_axes() or sequence.reduce_*")
        raise RuntimeError("its operand has no batch axis to reduce over")
    return ()


@cross_op("ReduceRows", shape=_infer_shape, axes=_infer_reduced_axes)
def REDUCE_ROWS(context: Context, x: Rows, *, reduction_op_name: str, axes: Axes, keepdims: bool) -> Rows:
    """Reduces the batch axis with the given static ones; if `axes` is None, every static and dynamic axis."""
    if x.layout is None:
        return Rows(REDUCE.lower(x.data, reduction_op_name=reduction_op_name, axes=axes, keepdims=keepdims), None)
    static = _normalize_axes(axes, x.shape)
    reduced = (0, *(axis + 1 for axis in static))
    if reduction_op_name == "Mean":
        wide = jnp.promote_types(x.data.dtype, np.float32)
        count = jnp.maximum(x.layout.count, 1).astype(wide) * math.prod(x.shape[axis] for axis in static)
        result = (x.layout.mask_padding(x.data).sum(reduced, wide) / count).astype(x.data.dtype)
    else:
        lower, neutral = _REDUCTIONS[reduction_op_name]
        result = lower(x.layout.mask_padding(x.data, neutral), reduced)
    return Rows(result.reshape(_infer_shape(x.shape, axes=axes, keepdims=keepdims)), None)


def reduce_elements(x: Any, reduction_op_name: str, axis: Any, keepdims: bool = True, name: str = "") -> Function:
    """Any reduction, by the name that model files give it. `axis` is as for `reduce_sum`."""
    requested_axes = as_tuple(ALL_STATIC_AXES if axis is None else axis)
    if not requested_axes:
        raise RuntimeError("the list of axes to reduce is empty; pass None for all static axes")
    special = {item for item in requested_axes if isinstance(item, Axis) and not item.is_static_axis}
    if special - {ALL_AXES, ALL_STATIC_AXES, BATCH_AXIS}:
        raise ValueError(f"cannot reduce over the sequence axis in {axis}; use sequence.reduce_sum or reduce_max")
    axes = (
        None
        if special - {BATCH_AXIS}
        else tuple(get_static_index(item) for item in requested_axes if item not in special)
    )
    attributes: dict[str, Any] = {"reduction_op_name": reduction_op_name, "axes": axes, "keepdims": bool(keepdims)}
    if special <= {ALL_STATIC_AXES}:
        return apply(REDUCE, x, name=name, **attributes)
    return block("ReduceElements", lambda a: apply(REDUCE_ROWS, a, **attributes), x, name=name)


def reduce_sum(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The sum over one axis or a list of them. For the sum over a sequence's steps, see `sequence.reduce_sum`.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list. None and `Axis.all_static_axes()` give a scalar for each sample, and `Axis.all_axes()`
            one for the minibatch. `Axis.default_batch_axis()` adds up the samples, which must not be sequences.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_sum([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([3., 7.], dtype=float32)
    """
    return reduce_elements(x, "Sum", axis, keepdims, name)


def reduce_mean(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The mean over some axes, chosen as for `reduce_sum`.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_mean([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([1.5, 3.5], dtype=float32)
    """
    return reduce_elements(x, "Mean", axis, keepdims, name)


def reduce_prod(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The product over some axes, chosen as for `reduce_sum`.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_prod([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([ 2., 12.], dtype=float32)
    """
    return reduce_elements(x, "Prod", axis, keepdims, name)


def reduce_max(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The maximum over some axes, chosen as for `reduce_sum`. Tied elements each get the full gradient.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_max([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([2., 4.], dtype=float32)
    """
    return reduce_elements(x, "Max", axis, keepdims, name)


def reduce_min(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The minimum over some axes, chosen as for `reduce_sum`. Tied elements each get the full gradient.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_min([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([1., 3.], dtype=float32)
    """
    return reduce_elements(x, "Min", axis, keepdims, name)


def reduce_log_sum_exp(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """log(sum(exp(x))) over some axes, chosen as for `reduce_sum`, without overflow.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_log_sum_exp([[1, 2], [3, 4]], 1, keepdims=False).eval().round(3)
        array([2.313, 4.313], dtype=float32)
    """
    return reduce_elements(x, "LogSum", axis, keepdims, name)


def reduce_l1(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The sum of absolute values over some axes, chosen as for `reduce_sum`.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_l1([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([3., 7.], dtype=float32)
    """
    return block("ReduceL1", lambda a: reduce_sum(abs(a), axis, keepdims), x, name=name)


def reduce_sum_square(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The sum of squares over some axes, chosen as for `reduce_sum`.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_sum_square([[1, 2], [3, 4]], 1, keepdims=False).eval()
        array([ 5., 25.], dtype=float32)
    """
    return block("ReduceSumSquare", lambda a: reduce_sum(square(a), axis, keepdims), x, name=name)


def reduce_l2(x: OperandLike, axis: AxesLike | None = None, keepdims: bool = True, name: str = "") -> Function:
    """The Euclidean norm over some axes, chosen as for `reduce_sum`. Its gradient at 0 is 0.

    Args:
        x: A tensor of any shape.
        axis: One axis or a list; None is all static axes. `reduce_sum` describes the dynamic axes.
        keepdims: Whether the static axes listed in `axis` stay, with size 1.
        name: The name of the new node.

    Returns:
        `x` reduced over `axis`, with its other static and dynamic axes. `axis=None` gives shape `()`.

    Example:
        >>> C.reduce_l2([[1, 2], [3, 4]], 1, keepdims=False).eval().round(3)
        array([2.236, 5.   ], dtype=float32)
    """

    def build_formula(a: Any) -> Function:
        squares = reduce_sum(square(a), axis, keepdims)
        # The square root's slope at 0 is infinite, so that gradient must not reach the operand.
        return sqrt(element_select(squares, squares, 0))

    return block("ReduceL2", build_formula, x, name=name)


def _find_extremum_index(x: Any, reduction_op_name: str, axis: Any, name: str) -> Function:
    if isinstance(axis, (list, tuple)):
        raise TypeError(f"{reduction_op_name.lower()} takes one axis, or None for all static axes; got {axis}")
    return reduce_elements(x, reduction_op_name, axis, name=name)


def argmax(x: OperandLike, axis: AxisLike | None = None, name: str = "") -> Function:
    """The index of the first maximum along an axis, which keeps size 1; by default, in the flattened sample.

    Args:
        x: A tensor of any shape.
        axis: The one static axis to search; None searches the flattened sample.
        name: The name of the new node.

    Returns:
        Floating-point indices from 0, with the dynamic axes of `x`. `axis` has size 1; `axis=None` gives shape `()`.

    Example:
        >>> C.argmax([[1, 5], [4, 3]], 0).eval()
        array([[1., 0.]], dtype=float32)
    """
    return _find_extremum_index(x, "Argmax", axis, name)


def argmin(x: OperandLike, axis: AxisLike | None = None, name: str = "") -> Function:
    """The index of the first minimum along an axis, which keeps size 1; by default, in the flattened sample.

    Args:
        x: A tensor of any shape.
        axis: The one static axis to search; None searches the flattened sample.
        name: The name of the new node.

    Returns:
        Floating-point indices from 0, with the dynamic axes of `x`. `axis` has size 1; `axis=None` gives shape `()`.

    Example:
        >>> C.argmin([[1, 5], [4, 3]], 0).eval()
        array([[0., 1.]], dtype=float32)
    """
    return _find_extremum_index(x, "Argmin", axis, name)
