"""Describes a convolution or a pooling to the vision kernels."""

from __future__ import annotations

from collections.abc import Sequence

from cntk_layers.graph.types import Shape
from cntk_layers.kernels.cpu.vision.geometry import Geometry
from cntk_layers.ops.nn.windows import Window, compute_padding


def get_geometry(image_count: int, image_shape: Shape, filter_count: int, windows: Sequence[Window]) -> Geometry:
    """`image_shape` has its channels first. A line is an image of one row."""
    vertical, horizontal = (Window(), *windows)[-2:]
    height, width = (1, *image_shape[1:])[-2:]
    (top, _), (left, _) = compute_padding((vertical, horizontal), (height, width))
    return Geometry(
        image_count,
        (height, width),
        (vertical.count(height), horizontal.count(width)),
        image_shape[0],
        filter_count,
        (vertical.size, horizontal.size),
        (vertical.stride, horizontal.stride),
        (vertical.dilation, horizontal.dilation),
        (top, left),
    )
