"""Pooling layers."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Function
from cntk_layers.graph.type_aliases import ShapeLike
from cntk_layers.graph.types import UNKNOWN_SHAPE, as_shape
from cntk_layers.layers.factory import Default, layer
from cntk_layers.layers.vision.convolutions import Flags, Paddings, expand_to_filter_axes, split_causal_padding
from cntk_layers.layers.vision.step_windows import CAUSAL, pool_steps
from cntk_layers.ops.nn.windows import as_flags, as_sizes


def _create_pooling(
    op_name: str,
    kind: int,
    filter_shape: ShapeLike,
    strides: ShapeLike,
    pad: Paddings,
    name: str,
    sequential: bool = False,
) -> Function:
    sizes = as_sizes("filter_shape", filter_shape) if sequential else as_shape(filter_shape)
    steps = as_sizes("strides", expand_to_filter_axes("strides", strides, sizes))
    is_causal, pads = (
        split_causal_padding(pad, sizes) if sequential else (False, expand_to_filter_axes("pad", pad, sizes))
    )
    pads = as_flags(pads)

    @BlockFunction(op_name, name)
    def pool(x: Any) -> Any:
        if not sequential:
            return ops.pooling(x, kind, sizes, steps, pads)
        x = ops.pooling(x, kind, sizes[1:], steps[1:], pads[1:]) if sizes[1:] else x
        return ops.alias(pool_steps(x, kind, sizes[0], steps[0], CAUSAL if is_causal else pads[0]))

    return pool


@layer
def MaxPooling(
    filter_shape: ShapeLike,
    strides: ShapeLike = 1,
    pad: Paddings = Default(False),
    name: str = "",
    *,
    sequential: bool = False,
) -> Function:
    """The maximum of a window that slides along the last axes. Note that the default stride is 1.

    Args:
        filter_shape: The window's size along each of the last axes.
        strides: The distance between windows. One value, or one for each window axis.
        pad: Whether to pad the input, so that a stride of 1 keeps its size. One value, or one for each window axis.
            With `sequential`, "causal" makes each window end at its own step.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.
        sequential: Whether the window's first axis slides along the sequence.

    Returns:
        A function from `[..., *sizes]` to `[..., *output_sizes]` with the same dynamic axes, or on a new sequence axis
        if `sequential` changes the lengths.

    Example:
        >>> C.layers.MaxPooling((2, 2), strides=2)(C.input_variable((3, 8, 8))).shape
        (3, 4, 4)
    """
    return _create_pooling("MaxPooling", ops.MAX_POOLING, filter_shape, strides, pad, name, sequential)


@layer
def AveragePooling(
    filter_shape: ShapeLike,
    strides: ShapeLike = 1,
    pad: Paddings = Default(False),
    name: str = "",
    *,
    sequential: bool = False,
) -> Function:
    """The mean of a window that slides along the last axes. Padding does not count.

    Args:
        filter_shape: The window's size along each of the last axes.
        strides: The distance between windows. One value, or one for each window axis.
        pad: Whether to pad the input, so that a stride of 1 keeps its size. One value, or one for each window axis.
            With `sequential`, "causal" makes each window end at its own step.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.
        sequential: Whether the window's first axis slides along the sequence.

    Returns:
        A function from `[..., *sizes]` to `[..., *output_sizes]` with the same dynamic axes, or on a new sequence axis
        if `sequential` changes the lengths.

    Example:
        >>> C.layers.AveragePooling((3,), pad=True)(C.input_variable(3)).eval([[1, 3, 8]])
        array([[2. , 4. , 5.5]], dtype=float32)
    """
    return _create_pooling("AveragePooling", ops.AVG_POOLING, filter_shape, strides, pad, name, sequential)


def GlobalMaxPooling(name: str = "") -> Function:
    """The maximum of each channel.

    Args:
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, height, width]` to `[channels, 1, 1]` with the same dynamic axes.

    Example:
        >>> C.layers.GlobalMaxPooling()(C.input_variable((3, 8, 8))).shape
        (3, 1, 1)
    """
    return _create_pooling("GlobalMaxPooling", ops.MAX_POOLING, UNKNOWN_SHAPE, 1, False, name)


def GlobalAveragePooling(name: str = "") -> Function:
    """The mean of each channel.

    Args:
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, height, width]` to `[channels, 1, 1]` with the same dynamic axes.

    Example:
        >>> C.layers.GlobalAveragePooling()(C.input_variable((3, 8, 8))).shape
        (3, 1, 1)
    """
    return _create_pooling("GlobalAveragePooling", ops.AVG_POOLING, UNKNOWN_SHAPE, 1, False, name)


def MaxUnpooling(filter_shape: ShapeLike, strides: ShapeLike = 1, pad: Flags = False, name: str = "") -> Function:
    """Writes each pooled value to the index of its window's maximum.

    Args:
        filter_shape: The `filter_shape` of the `MaxPooling` layer.
        strides: The `strides` of the `MaxPooling` layer.
        pad: The `pad` of the `MaxPooling` layer.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function (pooled, the pooling's input) whose output has the shape and dynamic axes of the pooling's input, and
        is 0 except at the maxima.

    Example:
        >>> x = C.input_variable(4)
        >>> C.layers.MaxUnpooling((2,), 2)(C.layers.MaxPooling((2,), 2)(x), x).eval([[1, 5, 4, 2]])
        array([[0., 5., 4., 0.]], dtype=float32)
    """
    sizes = as_shape(filter_shape)

    @BlockFunction("MaxUnpooling", name)
    def unpool(x: Any, y: Any) -> Any:
        steps, padding = expand_to_filter_axes("strides", strides, sizes), expand_to_filter_axes("pad", pad, sizes)
        return ops.unpooling(x, y, ops.MAX_UNPOOLING, sizes, steps, padding)

    return unpool
