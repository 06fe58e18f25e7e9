"""Pads the filters of each group to whole blocks, as the direct and Winograd kernels require.

Groups are never merged with zero weights between them, because a NaN would then reach other groups.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide, round_up
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.geometry import Geometry


def pad_axis(array: jax.Array, size: int, axis: int = -1) -> jax.Array:
    """Append zeros along `axis`, up to `size`."""
    if size <= array.shape[axis]:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def fit_block_width(target: CpuTarget, geometry: Geometry) -> CpuTarget:
    """Use blocks of one vector where wider ones would hold so much padding that they are slower."""
    vector_count = ceil_divide(geometry.filters_per_group, target.vector_width)
    return dataclasses.replace(target, vectors_per_block=1) if vector_count in (1, 3) else target


def pad_geometry(target: CpuTarget, geometry: Geometry) -> Geometry:
    filters_per_group = round_up(geometry.filters_per_group, target.block_width)
    return geometry._replace(filter_count=geometry.group_count * filters_per_group)


def resize_filter_axis(array: jax.Array, geometry: Geometry, axis: int) -> jax.Array:
    """Pad or crop each group along `axis`, so that this axis has the filter count of `geometry`."""
    if array.shape[axis] == geometry.filter_count:
        return array
    outer_shape, inner_shape, size = array.shape[:axis], array.shape[axis + 1 :], geometry.filters_per_group
    groups = pad_axis(array.reshape(*outer_shape, geometry.group_count, -1, *inner_shape), size, axis + 1)
    return jax.lax.slice_in_dim(groups, 0, size, axis=axis + 1).reshape(*outer_shape, -1, *inner_shape)
