"""Pooling and unpooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import row_op
from cntk_layers.graph.type_aliases import OperandLike, ShapeLike
from cntk_layers.graph.types import UNKNOWN_SHAPE, Shape, as_shape
from cntk_layers.ops.nn.windows import (
    Window,
    as_flags,
    as_sizes,
    compute_padding,
    iterate_window_elements,
    make_windows,
)

MAX_POOLING = 0
AVG_POOLING = 1
MAX_UNPOOLING = 0


def make_pooling_windows(x: Shape, sizes: Shape, **options: Any) -> tuple[Window, ...]:
    """A window for every axis of `x`. Sizes of (-2,) mean all of each axis but the first."""
    if sizes == UNKNOWN_SHAPE:
        return (Window(), *map(Window, x[1:]))
    rank = max(len(sizes), len(options["strides"]))
    if rank > len(x):
        raise ValueError(f"a window {sizes} with strides {options['strides']} has more axes than the input {x}")
    leading = (Window(),) * (len(x) - rank)
    # An axis that has only a stride is never padded.
    strided = (Window(stride=stride) for stride in options["strides"][: rank - len(sizes)])
    return (*leading, *strided, *make_windows(sizes, **options))


def _infer_pooled_shape(x: Shape, *, pooling_window_shape: Shape, **options: Any) -> Shape:
    if pooling_window_shape == UNKNOWN_SHAPE:
        if len(x) < 2:
            raise ValueError(f"global pooling needs a channel axis and at least one more, got shape {x}")
        return (x[0], *(1,) * len(x[1:]))
    windows = make_pooling_windows(x, pooling_window_shape, **options)
    shape = tuple(window.compute_output_size(length) for window, length in zip(windows, x, strict=True))
    for window, length in zip(windows, x, strict=True):
        if length >= 0 and max(window.compute_padding(length)) >= window.size:
            raise ValueError(
                f"along an axis of size {length}, a window of {window.size} with stride {window.stride} would lie "
                "wholly outside the input; turn ceil_out_dim off"
            )
    return shape


def _reduce(x: jax.Array, start: float, combine: Any, windows: Sequence[Window]) -> jax.Array:
    sizes, strides = [window.size for window in windows], [window.stride for window in windows]
    padding = compute_padding(windows, x.shape)
    # JAX cannot differentiate a window reduction whose padding is negative.
    read = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in padding)]
    return jax.lax.reduce_window(read, start, combine, sizes, strides, np.maximum(padding, 0).tolist())


def _find_covered_axes(x: Shape, windows: Sequence[Window]) -> tuple[int, ...] | None:
    """The axes that one window covers whole, if it leaves all others alone."""
    axes = tuple(axis for axis, window in enumerate(windows) if (window.size, window.stride) != (1, 1))
    whole = all(windows[axis].size == x[axis] and windows[axis].compute_padding(x[axis]) == (0, 0) for axis in axes)
    return (
        axes
        if whole and all(window.compute_padding(n) == (0, 0) for window, n in zip(windows, x, strict=True))
        else None
    )


def max_pool(x: jax.Array, windows: Sequence[Window]) -> jax.Array:
    """The largest element of each window. Of equal ones, the first gets the gradient."""
    return _reduce(x, -np.inf, jax.lax.max, windows)


def average_pool(x: jax.Array, windows: Sequence[Window], include_pad: bool) -> jax.Array:
    """The mean of each window: of its elements inside the input, or with `include_pad` of all."""
    if (axes := _find_covered_axes(x.shape, windows)) is not None:
        return x.mean(axes, keepdims=True)
    element_counts = []
    for window, length in zip(windows, x.shape, strict=True):
        starts = np.arange(window.count(length)) * window.stride - window.compute_lower_padding(length)
        inside = np.minimum(starts + window.size, length) - np.maximum(starts, 0)
        element_counts.append(np.array([window.size]) if include_pad or (inside == window.size).all() else inside)
    return _reduce(x, 0.0, jax.lax.add, windows) / functools.reduce(np.multiply.outer, element_counts).astype(x.dtype)


def pool(x: jax.Array, windows: Sequence[Window], *, pooling_type: int, include_pad: bool = False, **_: Any) -> Any:
    return max_pool(x, windows) if pooling_type == MAX_POOLING else average_pool(x, windows, include_pad)


@row_op("Pooling", shape=_infer_pooled_shape)
def POOLING(x: jax.Array, *, pooling_window_shape: Shape, **options: Any) -> jax.Array:
    return pool(x, make_pooling_windows(x.shape, pooling_window_shape, **options), **options)


def pooling(
    operand: OperandLike,
    pooling_type: int,
    pooling_window_shape: ShapeLike,
    strides: ShapeLike = (1,),
    auto_padding: bool | Sequence[bool] = (False,),
    ceil_out_dim: bool = False,
    include_pad: bool = False,
    name: str = "",
) -> Function:
    """The maximum (`MAX_POOLING`) or mean (`AVG_POOLING`) of a window that slides along the last axes.

    Args:
        operand: A tensor with at least as many static axes as the window.
        pooling_type: `MAX_POOLING` or `AVG_POOLING`.
        pooling_window_shape: The window's size along the last axes, in elements. (-2,) covers all but the first axis.
        strides: The distance between windows along each axis, in elements.
        auto_padding: Whether to pad each axis, so that stride 1 keeps its size.
        ceil_out_dim: Whether to keep a last window that extends past the input.
        include_pad: Whether padding counts as zeros in the mean. It is never the maximum.
        name: The name of the new node.

    Returns:
        One value for each window, with the rank and dynamic axes of `operand`.

    Example:
        >>> C.pooling([[1, 5, 2, 4]], C.MAX_POOLING, (2,), strides=(2,)).eval()
        array([[5., 4.]], dtype=float32)
    """
    if pooling_type not in (MAX_POOLING, AVG_POOLING):
        raise ValueError(f"pooling_type is MAX_POOLING or AVG_POOLING, got {pooling_type!r}")
    sizes = as_shape(getattr(pooling_window_shape, "dimensions", lambda: pooling_window_shape)())
    return apply(
        POOLING,
        operand,
        name=name,
        pooling_type=int(pooling_type),
        pooling_window_shape=sizes if sizes == UNKNOWN_SHAPE else as_sizes("pooling_window_shape", sizes),
        strides=as_sizes("strides", strides),
        auto_padding=as_flags(auto_padding),
        ceil_out_dim=bool(ceil_out_dim),
        include_pad=bool(include_pad),
    )


def _infer_unpooled_shape(pooled: Shape, x: Shape, *, unpooling_window_shape: Shape, **options: Any) -> Shape:
    expected = _infer_pooled_shape(x, pooling_window_shape=unpooling_window_shape, **options)
    if len(pooled) != len(x) or any(a != b and min(a, b) >= 0 for a, b in zip(pooled, expected, strict=True)):
        raise ValueError(
            f"pooling {x} with these options gives {expected}, but the operand has shape {pooled}; "
            "use the window, strides and padding of the pooling"
        )
    return x


@row_op("Unpooling", shape=_infer_unpooled_shape)
def UNPOOLING(pooled: jax.Array, x: jax.Array, *, unpooling_window_shape: Shape, **options: Any) -> jax.Array:
    windows = make_pooling_windows(x.shape, unpooling_window_shape, **options)
    positions = jnp.arange(x.size, dtype=np.int32).reshape(x.shape)
    candidates = zip(
        iterate_window_elements(jax.lax.stop_gradient(x), windows, -np.inf),
        iterate_window_elements(positions, windows, -1),
        strict=True,
    )
    best, chosen = next(candidates)
    for value, position in candidates:
        better = (value > best) | (chosen < 0)
        best, chosen = jnp.where(better, value, best), jnp.where(better, position, chosen)
    # Where overlapping windows share their maximum, the last of them supplies its value.
    source = jnp.full(x.size, -1, np.int32).at[chosen.ravel()].max(jnp.arange(math.prod(chosen.shape), dtype=np.int32))
    return jnp.where(source >= 0, pooled.ravel()[source], 0).reshape(x.shape)


def unpooling(
    operand: OperandLike,
    pooling_input: OperandLike,
    unpooling_type: int,
    unpooling_window_shape: ShapeLike,
    strides: ShapeLike = (1,),
    auto_padding: bool | Sequence[bool] = (False,),
    name: str = "",
) -> Function:
    """Put each value of `operand` where its window of `pooling_input` is largest, and zeros elsewhere.

    Args:
        operand: One value for each window: the shape that pooling `pooling_input` gives.
        pooling_input: The tensor that was pooled. It gets no gradient from this op.
        unpooling_type: Must be `MAX_UNPOOLING`.
        unpooling_window_shape: The window of that pooling, in elements.
        strides: The strides of that pooling, in elements.
        auto_padding: Whether that pooling padded each axis.
        name: The name of the new node.

    Returns:
        A tensor with the shape of `pooling_input` and the dynamic axes of the operands.

    Example:
        >>> C.unpooling([[7, 8]], [[1, 5, 4, 2]], C.MAX_UNPOOLING, (2,), strides=(2,)).eval()
        array([[0., 7., 8., 0.]], dtype=float32)
    """
    if unpooling_type != MAX_UNPOOLING:
        raise ValueError(f"unpooling_type must be MAX_UNPOOLING, got {unpooling_type!r}")
    return apply(
        UNPOOLING,
        operand,
        pooling_input,
        name=name,
        pooling_type=MAX_UNPOOLING,
        unpooling_window_shape=as_sizes("unpooling_window_shape", unpooling_window_shape),
        strides=as_sizes("strides", strides),
        auto_padding=as_flags(auto_padding),
    )
