"""The ops that `channels_last` puts in a graph. Their images have one to three axes, and then the channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.backends.cpu.geometry import get_geometry
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.types import Shape
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision import convolution, normalization, pooling
from cntk_layers.ops.nn.batch_norm import BATCH_NORMALIZATION, is_frozen, track_statistics
from cntk_layers.ops.nn.filters import infer_convolution_shape
from cntk_layers.ops.nn.pools import MAX_POOLING, make_pooling_windows, pool
from cntk_layers.ops.nn.windows import Window, iterate_window_elements, make_windows
from cntk_layers.ops.rules import keep_shape
from cntk_layers.ragged import Context, Rows


def _define_op(name: str, rows: RowClass, **rules: Any) -> Callable[[Callable[..., Any]], Op]:
    return lambda lower: Op(name, lower, rows, keep_shape, **rules)


@_define_op("ToChannelsLast", RowClass.PER_ROW)
def TO_LAST(x: jax.Array, *, rank: int) -> jax.Array:
    return jnp.moveaxis(x.reshape((1,) * (rank - x.ndim) + x.shape), 0, -1)


@_define_op("ToChannelsFirst", RowClass.PER_ROW)
def TO_FIRST(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, -1, 0)


@_define_op("FoldFilters", RowClass.PER_ROW)
def FOLD_FILTERS(filters: jax.Array, scale: jax.Array, variance: jax.Array, *, epsilon: float) -> jax.Array:
    """The filters of a convolution that includes the batch normalisation after it."""
    factors = scale.ravel() * jax.lax.rsqrt(variance.ravel() + epsilon)
    return filters * jnp.expand_dims(factors, range(1, filters.ndim))


@_define_op("FoldBias", RowClass.PER_ROW)
def FOLD_BIAS(*operands: jax.Array, epsilon: float) -> jax.Array:
    """The bias of that convolution, from batch normalisation's operands and its own bias, if it has one."""
    scale, bias, mean, variance, *own_bias = (operand.ravel() for operand in operands)
    return (sum(own_bias, -mean) * scale * jax.lax.rsqrt(variance + epsilon) + bias).reshape(operands[0].shape)


def _move_channels_first(shape: Shape) -> Shape:
    return (shape[-1], *shape[:-1])


def _apply_to_planes(function: Callable[[jax.Array], jax.Array], data: jax.Array) -> jax.Array:
    """Apply a function of [image, y, x, channel] to lines, to images, or to each plane of volumes."""
    if data.ndim == 3:
        return function(data[:, None])[:, 0]
    result = function(data.reshape(-1, *data.shape[-3:]))
    return result.reshape(*data.shape[:-3], *result.shape[1:])


def _slice_depth_windows(volumes: jax.Array, window: Window, fill: float) -> list[jax.Array]:
    return list(iterate_window_elements(volumes, (Window(), window, Window(), Window(), Window()), fill))


@_define_op("ChannelsLastConvolution", RowClass.ACROSS, bilinear=True)
def CONVOLVE(
    context: Context,
    kernel: Rows,
    x: Rows,
    *bias: Rows,
    target: CpuTarget,
    is_inference_only: bool,
    has_relu: bool = False,
    **options: Any,
) -> Rows:
    windows, data, weights = make_windows(kernel.shape[2:], **options), x.data, kernel.data
    if len(windows) == 3:
        # The planes under a window become further channels of one image.
        data = jnp.concatenate(_slice_depth_windows(data, windows[0], 0), -1)
        windows, weights = windows[1:], weights.swapaxes(1, 2)

    def convolve(images: jax.Array) -> jax.Array:
        is_transposed = options.get("transpose")
        image = _move_channels_first(images.shape[1:])
        if is_transposed:
            image = infer_convolution_shape(kernel.shape, _move_channels_first(x.shape), **options)
        geometry = get_geometry(len(images), image, len(weights), windows)._replace(
            group_count=options.get("groups", 1)
        )
        filters = weights.reshape(len(weights), -1, *geometry.window)
        if is_transposed:
            return convolution.convolve_transposed(target, geometry, images, filters)
        compute = convolution.convolve_prepacked if is_inference_only else convolution.convolve
        return compute(target, geometry, has_relu, images, filters, bias[0].data.ravel() if bias else None)

    return Rows(_apply_to_planes(convolve, data), x.layout)


@_define_op("ChannelsLastPooling", RowClass.ACROSS)
def POOL(context: Context, x: Rows, *, target: CpuTarget, pooling_window_shape: Shape, **options: Any) -> Rows:
    across_channels, *windows = make_pooling_windows(_move_channels_first(x.shape), pooling_window_shape, **options)
    is_small = math.prod(window.size for window in windows[-2:]) <= pooling.MAX_WINDOW_SIZE
    if options["pooling_type"] != MAX_POOLING or across_channels != Window() or not is_small:
        return Rows(pool(x.data, (Window(), *windows, across_channels), **options), x.layout)

    def pool_maximum(images: jax.Array) -> jax.Array:
        geometry = get_geometry(len(images), _move_channels_first(images.shape[1:]), x.shape[-1], windows[-2:])
        return pooling.compute_max_pool(target, geometry, images)

    planes = _apply_to_planes(pool_maximum, x.data)
    candidates = _slice_depth_windows(planes, windows[0], -np.inf) if len(windows) == 3 else [planes]
    return Rows(functools.reduce(lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a), candidates), x.layout)


@_define_op("ChannelsLastBatchNormalization", RowClass.ACROSS, couples_items=True)
def NORMALIZE(
    context: Context, x: Rows, *others: Rows, target: CpuTarget, has_relu: bool = False, **options: Any
) -> Rows:
    """Batch normalisation's operands, and perhaps an image to add to its result."""
    layout, shortcut = x.layout, others[5].data if len(others) > 5 else None
    if not context.training or is_frozen(context.operands, **options):
        pixels = Rows(x.data.reshape(-1, x.shape[-1]), layout)
        y = BATCH_NORMALIZATION.lower(context, pixels, *others[:5], **options).data.reshape(x.data.shape)
        y = y if shortcut is None else y + shortcut
        return Rows(jax.nn.relu(y) if has_relu else y, layout)
    scale, bias, *running = (other.data.ravel() for other in others[:5])
    y, mean, variance = normalization.normalize_batch(
        target, options["epsilon"], has_relu, x.data, scale, bias, shortcut, layout.count
    )
    value_count = layout.count * np.prod(x.shape[:-1], dtype=np.float32)
    track_statistics(context, jax.lax.stop_gradient((mean, variance)), running, layout.count, value_count, **options)
    return Rows(y, layout)
