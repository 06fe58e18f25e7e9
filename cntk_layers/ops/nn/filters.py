"""Convolution over the static axes of a sample, and its transpose."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.op import row_op
from cntk_layers.graph.types import InferredDimension, Shape
from cntk_layers.ops.nn.windows import Window, compute_padding, make_windows


def split_kernel(kernel: Shape, x: Shape) -> tuple[int, Shape]:
    """The number of filters, and the shape of one: it has the input's rank."""
    if not x or len(kernel) - len(x) not in (0, 1) or (len(kernel) == len(x) and InferredDimension in kernel):
        raise ValueError(
            f"a kernel of shape {kernel} needs an input with a channel axis and {len(kernel) - 2} more, got {x}; "
            "give filter_shape one entry for each axis after the channels, or reduction_rank=0 if there are none"
        )
    return math.prod(kernel[: -len(x)]), kernel[-len(x) :]


def spans_channels(kernel: Shape, x: Shape, *, transpose: bool = False, groups: int = 1, **options: Any) -> bool:
    """Whether this is the usual case, where a filter covers all channels, and does not slide along them too."""
    filters, sizes = split_kernel(kernel, x)
    if transpose:
        return x[0] < 0 or x[0] == filters
    if groups > 1 or x[0] < 0:
        return True
    first = make_windows(sizes, **options)[0]
    # The default `auto_padding` covers the channel axis. CNTK cannot run that with several filters.
    return sizes[0] == x[0] and (filters > 1 or (first.count(x[0]), first.compute_lower_padding(x[0])) == (1, 0))


def resolve_channels(kernel: Shape, x: Shape, *, transpose: bool = False, groups: int = 1, **_: Any) -> list[Shape]:
    axis = 0 if transpose else 1
    if len(kernel) == len(x) + 1 and x and kernel[axis] == InferredDimension and x[0] > 0:
        kernel = (*kernel[:axis], x[0] // groups, *kernel[axis + 1 :])
    return [kernel, x]


def _check_channels(filters: int, depth: int, channels: int, groups: int) -> None:
    if filters % groups or (channels > 0 and channels % groups):
        raise RuntimeError(f"groups={groups} must divide both the {channels} input channels and the {filters} filters")
    if min(depth, channels) > 0 and depth * groups != channels:
        raise ValueError(
            f"the kernel takes {depth * groups} channels, but the input has {channels}; channels come first, "
            "and a layer keeps the channel count of its first use"
        )


def _infer_transposed_sizes(windows: Sequence[Window], counts: Shape, output_shape: Shape | None) -> Shape:
    """Any size whose convolution has `counts` outputs will do; the default is the least."""
    least = tuple(n if n < 0 else window.compute_minimum_length(n) for window, n in zip(windows, counts, strict=True))
    if output_shape is None:
        return least
    sizes = output_shape[len(output_shape) - len(least) :]
    most = tuple(n + window.stride - 1 for window, n in zip(windows, least, strict=True))
    if len(sizes) < len(least) or any(0 <= a and not a <= n <= b for a, n, b in zip(least, sizes, most, strict=True)):
        raise ValueError(
            f"output_shape {output_shape} is out of reach: these strides give sizes from {least} to {most}"
        )
    return sizes


def infer_convolution_shape(kernel: Shape, x: Shape, **options: Any) -> Shape:
    filters, sizes = split_kernel(kernel, x)
    windows = make_windows(sizes, **options)
    usual = spans_channels(kernel, x, **options)
    if options.get("transpose"):
        output_shape = options.get("output_shape")
        if x[0] > 0 and x[0] % filters:
            _check_channels(1, filters, x[0], 1)
        if not usual:
            return _infer_transposed_sizes(windows, (x[0] // filters, *x[1:]), output_shape)
        if output_shape and len(output_shape) >= len(x) and output_shape[: 1 - len(x) or None] != sizes[:1]:
            raise ValueError(f"output_shape {output_shape} must start with the kernel's {sizes[0]} output channels")
        return (sizes[0], *_infer_transposed_sizes(windows[1:], x[1:], output_shape))
    if usual or (len(kernel) > len(x) and (sizes[0] > x[0] or windows[0].stride == sizes[0] > 1)):
        _check_channels(filters, sizes[0], x[0], options.get("groups", 1))
    first = 1 if usual else windows[0].compute_output_size(x[0])
    return (filters * first, *(window.compute_output_size(n) for window, n in zip(windows[1:], x[1:], strict=True)))


def convolve(images: jax.Array, kernel: jax.Array, windows: Sequence[Window], groups: int = 1) -> jax.Array:
    """Cross-correlate [batch, channels, ...] with [filters, channels of a group, ...]."""
    padding = compute_padding(windows, images.shape[2:])
    if images.shape[1:] == kernel.shape[1:] and not any(map(any, padding)):
        outputs = images.reshape(len(images), -1) @ kernel.reshape(len(kernel), -1).T
        return outputs.reshape(*outputs.shape, *(1,) * len(windows))
    strides, dilation = [window.stride for window in windows], [window.dilation for window in windows]
    convolve_densely = functools.partial(
        jax.lax.conv_general_dilated, window_strides=strides, padding=padding, rhs_dilation=dilation
    )
    if groups == 1:
        return convolve_densely(images, kernel)
    return _convolve_in_groups(convolve_densely, groups, images, kernel)


def _convolve_in_groups(
    convolve_densely: Callable[..., jax.Array], groups: int, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    """A grouped convolution in which NaN stays in its group.

    On a CPU, XLA computes the kernel's gradient, and anything in float64, with zeros between the groups.
    """
    convolve_jointly = functools.partial(convolve_densely, feature_group_count=groups)

    def convolve_separately(images: jax.Array, kernel: jax.Array) -> jax.Array:
        operands = (
            images.reshape(len(images), groups, -1, *images.shape[2:]).swapaxes(0, 1),
            kernel.reshape(groups, -1, *kernel.shape[1:]),
        )
        outputs = jax.lax.map(lambda pair: convolve_densely(*pair), operands)
        return jnp.swapaxes(outputs, 0, 1).reshape(len(images), len(kernel), *outputs.shape[3:])

    def convolve_isolated(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(images, kernel, cpu=convolve_separately, default=convolve_jointly)

    if images.dtype == np.float64:
        return convolve_isolated(images, kernel)
    convolve_grouped = jax.custom_jvp(lambda images, kernel: convolve_jointly(images, kernel))
    convolve_grouped.defjvps(
        lambda tangent, _, images, kernel: convolve_jointly(tangent, kernel),
        lambda tangent, _, images, kernel: convolve_isolated(images, tangent),
    )
    return convolve_grouped(images, kernel)


@row_op("Convolution", shape=infer_convolution_shape, resolve=resolve_channels, bilinear=True)
def CONVOLUTION(kernel: jax.Array, x: jax.Array, **options: Any) -> jax.Array:
    filters, sizes = split_kernel(kernel.shape, x.shape)
    windows = make_windows(sizes, **options)
    usual = spans_channels(kernel.shape, x.shape, **options)

    def forward(image: jax.Array) -> jax.Array:
        if usual:
            return convolve(image[None], kernel.reshape(filters, *sizes), windows[1:], options.get("groups", 1))[0]
        maps = convolve(image[None, None], kernel.reshape(filters, 1, *sizes), windows)[0]
        return maps.reshape(-1, *maps.shape[2:])

    if not options.get("transpose"):
        return forward(x)
    result = jax.ShapeDtypeStruct(infer_convolution_shape(kernel.shape, x.shape, **options), x.dtype)
    return jax.linear_transpose(forward, result)(x)[0]
