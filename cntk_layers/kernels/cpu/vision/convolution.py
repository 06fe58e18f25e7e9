"""2-D convolution fused with its bias and ReLU, and the gradients of all three.

Images are [image, y, x, channel], and filters are [filter, channel of a group, y, x].
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision import depthwise, winograd
from cntk_layers.kernels.cpu.vision.bias import differentiate_bias_and_relu
from cntk_layers.kernels.cpu.vision.direct import DirectFilterGradient, DirectForward
from cntk_layers.kernels.cpu.vision.filters import PackFilters, UnpackFilterGradient
from cntk_layers.kernels.cpu.vision.geometry import Geometry, Pair
from cntk_layers.kernels.cpu.vision.padding import fit_block_width, pad_axis, pad_geometry, resize_filter_axis


def _compute_forward(
    target: CpuTarget,
    geometry: Geometry,
    images: jax.Array,
    filters: jax.Array,
    bias: jax.Array | None = None,
    *,
    has_relu: bool = False,
    is_adjoint: bool = False,
    is_prepacked: bool = False,
) -> jax.Array:
    """If `is_adjoint`, the first two axes of `filters` are swapped, and the window is flipped."""
    bias = jnp.zeros(geometry.filter_count, np.float32) if bias is None else bias
    if depthwise.is_profitable(target, geometry):
        filters = jnp.flip(filters.swapaxes(0, 1), (2, 3)) if is_adjoint else filters
        return depthwise.compute_forward(target, geometry, has_relu, images, filters, bias)
    target = fit_block_width(target, geometry)
    padded = pad_geometry(target, geometry)
    is_winograd = winograd.is_profitable(target, padded, is_prepacked)
    pack_filters = PackFilters(target, padded.filter_shape, is_winograd, is_adjoint)
    filters = resize_filter_axis(filters, padded, axis=int(is_adjoint))
    (packed_filters,) = pack_filters(filters, filters if is_prepacked else images)
    kernel = (winograd.WinogradForward if is_winograd else DirectForward)(target, padded, has_relu)
    (result,) = kernel(images, packed_filters, resize_filter_axis(bias, padded, axis=0))
    return resize_filter_axis(result, geometry, axis=3)


def _compute_filter_gradient(
    target: CpuTarget, geometry: Geometry, images: jax.Array, cotangent: jax.Array
) -> jax.Array:
    if depthwise.is_profitable(target, geometry):
        return depthwise.compute_filter_gradient(target, geometry, images, cotangent)
    target = fit_block_width(target, geometry)
    padded = pad_geometry(target, geometry)
    is_winograd = winograd.is_profitable(target, padded)
    kernel = (winograd.WinogradFilterGradient if is_winograd else DirectFilterGradient)(target, padded)
    (partial_sums,) = kernel(images, resize_filter_axis(cotangent, padded, axis=3))
    (gradient,) = UnpackFilterGradient(target, padded.filter_shape, is_winograd, len(partial_sums))(partial_sums)
    return resize_filter_axis(gradient, geometry, axis=0)


def _make_pair(get_size: Callable[[int], int]) -> Pair:
    return get_size(0), get_size(1)


def _compute_input_gradient(
    target: CpuTarget, geometry: Geometry, cotangent: jax.Array, filters: jax.Array
) -> jax.Array:
    """The transposed convolution. No axis may have both a stride and a dilation above 1.

    The pixels of each phase (index modulo stride) are reached by their own subset of the window. So one convolution
    with stride 1 computes all phases as extra channels, which are then interleaved.
    """
    window, strides, padding = geometry.window, geometry.strides, geometry.low_padding
    group_count, depth = geometry.group_count, geometry.channels_per_group
    taps = _make_pair(lambda axis: ceil_divide(window[axis], strides[axis]))
    phases = _make_pair(lambda axis: min(window[axis], strides[axis]))
    for axis in (0, 1):
        filters = pad_axis(filters, taps[axis] * phases[axis], 2 + axis)
    filters = filters.reshape(group_count, -1, depth, taps[0], phases[0], taps[1], phases[1])
    filters = filters.transpose(1, 0, 4, 6, 2, 3, 5).reshape(geometry.filters_per_group, -1, *taps)

    # Strides that lie wholly in the padding are skipped.
    skipped = _make_pair(lambda axis: padding[axis] // strides[axis])
    size = _make_pair(
        lambda axis: ceil_divide(geometry.input_size[axis] + padding[axis], strides[axis]) - skipped[axis]
    )
    adjoint = geometry._replace(
        input_size=geometry.output_size,
        output_size=size,
        channel_count=geometry.filter_count,
        filter_count=filters.shape[1],
        window=taps,
        strides=(1, 1),
        low_padding=_make_pair(lambda axis: (taps[axis] - 1) * geometry.dilation[axis] - skipped[axis]),
    )
    result = _compute_forward(target, adjoint, cotangent, filters, is_adjoint=True)

    result = result.reshape(geometry.image_count, *size, group_count, *phases, depth).transpose(0, 1, 4, 2, 5, 3, 6)
    result = pad_axis(pad_axis(result, strides[0], 2), strides[1], 4)
    result = result.reshape(geometry.image_count, size[0] * strides[0], -1, geometry.channel_count)
    (top, left), (height, width) = _make_pair(lambda axis: padding[axis] % strides[axis]), geometry.input_size
    return result[:, top : top + height, left : left + width]


def convolve_prepacked(
    target: CpuTarget, geometry: Geometry, has_relu: bool, images: jax.Array, filters: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """`convolve` without a gradient. The packing of `filters` does not depend on `images`, so it can be cached."""
    return _compute_forward(target, geometry, images, filters, bias, has_relu=has_relu, is_prepacked=True)


class _Residuals(NamedTuple):
    images: jax.Array
    filters: jax.Array
    bias: jax.Array | None = None
    #: The result, if it has passed through a ReLU.
    activations: jax.Array | None = None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def convolve(
    target: CpuTarget, geometry: Geometry, has_relu: bool, images: jax.Array, filters: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Convolve `images` with `filters`, add `bias` unless it is None, and apply ReLU if `has_relu`."""
    return _compute_forward(target, geometry, images, filters, bias, has_relu=has_relu)


def _convolve_fwd(
    target: CpuTarget, geometry: Geometry, has_relu: bool, images: jax.Array, filters: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, _Residuals]:
    result = _compute_forward(target, geometry, images, filters, bias, has_relu=has_relu)
    return result, _Residuals(images, filters, bias, result if has_relu else None)


def _convolve_bwd(
    target: CpuTarget, geometry: Geometry, has_relu: bool, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    images, filters, bias, activations = residuals
    cotangent, bias_gradient = differentiate_bias_and_relu(target, cotangent, activations)
    return (
        _compute_input_gradient(target, geometry, cotangent, filters),
        _compute_filter_gradient(target, geometry, images, cotangent),
        None if bias is None else bias_gradient,
    )


convolve.defvjp(_convolve_fwd, _convolve_bwd)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def convolve_transposed(target: CpuTarget, geometry: Geometry, images: jax.Array, filters: jax.Array) -> jax.Array:
    """The adjoint of the convolution that `geometry` describes."""
    return _compute_input_gradient(target, geometry, images, filters)


def _convolve_transposed_fwd(
    target: CpuTarget, geometry: Geometry, images: jax.Array, filters: jax.Array
) -> tuple[jax.Array, _Residuals]:
    return _compute_input_gradient(target, geometry, images, filters), _Residuals(images, filters)


def _convolve_transposed_bwd(
    target: CpuTarget, geometry: Geometry, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return (
        _compute_forward(target, geometry, cotangent, residuals.filters),
        _compute_filter_gradient(target, geometry, cotangent, residuals.images),
    )


convolve_transposed.defvjp(_convolve_transposed_fwd, _convolve_transposed_bwd)
