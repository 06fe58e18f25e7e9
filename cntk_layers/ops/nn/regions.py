"""Pooling over regions of interest."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import row_op
from cntk_layers.graph.type_aliases import OperandLike, ShapeLike
from cntk_layers.graph.types import Shape
from cntk_layers.ops.nn.pools import MAX_POOLING
from cntk_layers.ops.nn.windows import as_sizes


def _infer_shape(x: Shape, rois: Shape, *, roi_output_shape: Shape, **_: Any) -> Shape:
    if len(x) != 3 or len(rois) != 2 or rois[1] != 4:
        raise ValueError(f"expected an image (channels, height, width) and regions (count, 4), got {x} and {rois}")
    return (rois[0], x[0], *roi_output_shape)


def _compute_bins(first: jax.Array, last: jax.Array, count: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Where each of `count` bins over the pixels `first` to `last` starts and stops. Neighbours may overlap."""
    size, index = jnp.maximum(last - first + 1, 1), jnp.arange(count, dtype=np.int32)
    starts, stops = index * size // count, ((index + 1) * size + count - 1) // count
    return (first + starts).clip(0, length), (first + stops).clip(0, length)


def _find_bin_maxima(image: jax.Array, output_shape: Shape, corners: jax.Array) -> jax.Array:
    """For each bin of a region and each channel of a channels-last image: the flat position of its maximum, or -1."""
    height, width, channels = image.shape
    top, bottom = _compute_bins(corners[1], corners[3], output_shape[0], height)
    left, right = _compute_bins(corners[0], corners[2], output_shape[1], width)
    bin_height, bin_width = (bottom - top).max(), (right - left).max()

    def update_maxima(element_index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (best, chosen), rows, columns = (
            state,
            (top + element_index // bin_width)[:, None],
            left + element_index % bin_width,
        )
        value = image.at[rows, columns].get(mode="clip")
        better = ((rows < bottom[:, None]) & (columns < right))[..., None] & ((value > best) | (chosen < 0))
        return jnp.where(better, value, best), jnp.where(better, (rows * width + columns)[..., None], chosen)

    start = jnp.zeros((*output_shape, channels), image.dtype), jnp.full((*output_shape, channels), -1, np.int32)
    return jax.lax.fori_loop(np.int32(0), bin_height * bin_width, update_maxima, start)[1]


@row_op("ROIPooling", shape=_infer_shape)
def ROI_POOLING(x: jax.Array, rois: jax.Array, *, roi_output_shape: Shape, spatial_scale: float, **_: Any) -> jax.Array:
    corners = jax.lax.round(jax.lax.stop_gradient(rois) * spatial_scale).astype(np.int32)
    image = jax.lax.stop_gradient(x).transpose(1, 2, 0)
    chosen = jax.lax.map(functools.partial(_find_bin_maxima, image, roi_output_shape), corners).transpose(0, 3, 1, 2)
    return jnp.where(chosen >= 0, x.reshape(len(x), -1)[np.arange(len(x))[:, None, None], chosen], 0)


def roipooling(
    operand: OperandLike,
    rois: OperandLike,
    pooling_type: int,
    roi_output_shape: ShapeLike,
    spatial_scale: float,
    name: str = "",
) -> Function:
    """Max-pool each region of an image to one size. A bin outside the image gives 0.

    Args:
        operand: A feature map of shape `(channels, height, width)`.
        rois: Shape `(regions, 4)`. A region is (x1, y1, x2, y2), both corners included.
        pooling_type: Must be `MAX_POOLING`.
        roi_output_shape: The number of bins in each region, as (rows, columns).
        spatial_scale: Converts the coordinates of `rois` to pixels of `operand`, which are then rounded.
        name: The name of the new node.

    Returns:
        A tensor of shape `(regions, channels, *roi_output_shape)`, with the dynamic axes of the operands.

    Example:
        >>> C.roipooling(np.arange(16).reshape(1, 4, 4), [[0, 0, 3, 1]], C.MAX_POOLING, (1, 2), 1).eval()
        array([[[[5., 7.]]]], dtype=float32)
    """
    sizes = as_sizes("roi_output_shape", roi_output_shape)
    if pooling_type != MAX_POOLING or len(sizes) != 2:
        raise ValueError(f"roipooling takes MAX_POOLING and a (height, width), got {pooling_type!r} and {sizes}")
    attributes = {"pooling_type": MAX_POOLING, "roi_output_shape": sizes, "spatial_scale": float(spatial_scale)}
    return apply(ROI_POOLING, operand, rois, name=name, **attributes)
