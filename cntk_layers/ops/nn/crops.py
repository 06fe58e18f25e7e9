"""Cropping one image to the size of another."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import row_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.nn.filters import CONVOLUTION, split_kernel
from cntk_layers.ops.nn.pools import POOLING, make_pooling_windows
from cntk_layers.ops.nn.windows import Window, make_windows


class _Placement(NamedTuple):
    """Along one axis, pixel i of an image lies over pixel scale * i + shift of another."""

    scale: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)

    def compose_with(self, outer: _Placement) -> _Placement:
        return _Placement(outer.scale * self.scale, outer.scale * self.shift + outer.shift)

    def invert(self) -> _Placement:
        return _Placement(1 / self.scale, -self.shift / self.scale)


_Placements = tuple[_Placement, ...]
_SAME = (_Placement(), _Placement())


def _get_window_centers(windows: Sequence[Window], image: Shape) -> _Placements:
    """Where the centres of the windows lie along the last two axes of the image that they slide over."""
    pairs = list(zip(windows[-2:], image[-2:], strict=True))
    if any(length < 0 and window.auto_padding and window.stride > 2 for window, length in pairs):
        raise RuntimeError(
            "crop_automatic: with a stride above 2, padding depends on a free dimension; use crop_manual"
        )
    return tuple(
        _Placement(Fraction(w.stride), Fraction((w.span - 1) // 2 - w.compute_lower_padding(max(n, 1))))
        for w, n in pairs
    )


def _list_sources(step: Any) -> Iterator[tuple[Variable, _Placements]]:
    """The images that a step's output is made from, and where it lies over each."""
    output, options = step.outputs[0], step.attributes
    if step.op is CONVOLUTION:
        kernel, x = step.inputs
        windows = make_windows(split_kernel(kernel.shape, x.shape)[1], **options)
        is_transposed = options.get("transpose")
        centres = _get_window_centers(windows, output.shape if is_transposed else x.shape)
        yield x, tuple(placement.invert() for placement in centres) if is_transposed else centres
    elif step.op is POOLING:
        (x,) = step.inputs
        yield x, _get_window_centers(make_pooling_windows(x.shape, options["pooling_window_shape"], **options), x.shape)
    elif step.op is CROP:
        yield step.inputs[0], tuple(_Placement(shift=Fraction(offset)) for offset in options["offset"][::-1])
    else:
        yield from ((x, _SAME) for x in step.inputs if x.shape[-2:] == output.shape[-2:] and x.dynamic_axes)


def _find_ancestors(image: Variable, producer: Mapping[Variable, Any]) -> dict[Variable, _Placements]:
    """Where an image lies over each one that it is made from, the nearest first."""
    ancestors: dict[Variable, _Placements] = {image: _SAME}
    pending = collections.deque([image])
    while pending:
        variable = pending.popleft()
        for source, placements in _list_sources(producer[variable]) if variable in producer else ():
            if source not in ancestors and len(source.shape) > 1:
                ancestors[source] = tuple(map(_Placement.compose_with, ancestors[variable], placements))
                pending.append(source)
    return ancestors


def _crop_at_offset(
    operands: list[Variable], producer: Mapping[Variable, Any], offset: Shape | None = None
) -> Function:
    image, referent, *ancestors = operands
    if offset:
        return crop_manual(image, referent, offset[0], offset[1])
    of_image, of_referent = _find_ancestors(image, producer), _find_ancestors(referent, producer)
    for first, second in [*((each, each) for each in of_image), *([ancestors] if ancestors else [])]:
        if first in of_image and second in of_referent:
            y, x = (b.compose_with(a.invert()) for a, b in zip(of_image[first], of_referent[second], strict=True))
            if (y.scale, x.scale) != (1, 1):
                raise RuntimeError("crop_automatic: the two images differ in resolution; match their strides")
            return crop_manual(image, referent, math.floor(x.shift), math.floor(y.shift))
    raise RuntimeError(
        "crop_automatic: the two images are not made from a common one by convolutions and poolings; "
        "use crop_automatic_with_ancestors or crop_manual"
    )


def _infer_shape(x: Shape, referent: Shape, *_: Shape, offset: Shape | None = None) -> Shape:
    if min(len(x), len(referent)) < 2:
        raise ValueError(f"both operands need a height and a width, got shapes {x} and {referent}")
    for start, size, length in zip((offset or (0, 0))[::-1], referent[-2:], x[-2:], strict=True):
        if start < 0 or (min(size, length) >= 0 and start + size > length):
            raise RuntimeError(f"a crop of {referent[-2:]} at (x, y) = {offset or (0, 0)} does not fit in {x[-2:]}")
    return (*x[:-2], *referent[-2:])


@row_op("Crop", shape=_infer_shape, expand=_crop_at_offset)
def CROP(x: jax.Array, referent: jax.Array, *, offset: Shape) -> jax.Array:
    *_, height, width = _infer_shape(x.shape, referent.shape, offset=offset)
    return x[..., offset[1] : offset[1] + height, offset[0] : offset[0] + width]


def crop_manual(
    node_input: OperandLike, node_referent: OperandLike, offset_x: int, offset_y: int, name: str = ""
) -> Function:
    """The part of an image that starts at an offset and has the height and width of another.

    Args:
        node_input: The image to crop, of shape `(..., height, width)`.
        node_referent: Its last two axes give the size of the crop. Its values are not used.
        offset_x: The first column of the crop, in pixels from 0.
        offset_y: The first row of the crop, in pixels from 0.
        name: The name of the new node.

    Returns:
        A tensor of shape `(*node_input.shape[:-2], *node_referent.shape[-2:])`, with the dynamic axes of the operands.

    Example:
        >>> C.crop_manual(np.arange(9).reshape(1, 3, 3), np.zeros((1, 1, 2)), 1, 2).eval().ravel().tolist()
        [7.0, 8.0]
    """
    return apply(CROP, node_input, node_referent, name=name, offset=(int(offset_x), int(offset_y)))


def crop_automatic(node_input: OperandLike, node_referent: OperandLike, name: str = "") -> Function:
    """The part of an image that lies over another, judged by the convolutions and poolings since their common source.

    Args:
        node_input: The image to crop, of shape `(..., height, width)`.
        node_referent: Its last two axes give the size of the crop. Its values are not used.
        name: The name of the new node.

    Returns:
        A tensor of shape `(*node_input.shape[:-2], *node_referent.shape[-2:])`, with the dynamic axes of the operands.

    Example:
        >>> x = C.input_variable((1, 3, 3))
        >>> C.crop_automatic(x, C.pooling(x, C.MAX_POOLING, (3, 3))).eval(np.arange(9).reshape(1, 1, 3, 3))
        array([[[[4.]]]], dtype=float32)
    """
    return apply(CROP, node_input, node_referent, name=name, offset=None)


def crop_automatic_with_ancestors(
    node_input: OperandLike,
    node_referent: OperandLike,
    ancestor_input: OperandLike,
    ancestor_referent: OperandLike,
    name: str = "",
) -> Function:
    """`crop_automatic` for images without a common source: an ancestor of each is taken to be the same image.

    Args:
        node_input: The image to crop, of shape `(..., height, width)`.
        node_referent: Its last two axes give the size of the crop. Its values are not used.
        ancestor_input: An image that `node_input` is computed from.
        ancestor_referent: An image that `node_referent` is computed from, aligned pixel by pixel with `ancestor_input`.
        name: The name of the new node.

    Returns:
        A tensor of shape `(*node_input.shape[:-2], *node_referent.shape[-2:])`, with the dynamic axes of the operands.

    Example:
        >>> x, labels = C.input_variable((3, 8, 8)), C.input_variable((1, 8, 8))
        >>> C.crop_automatic_with_ancestors(C.layers.ConvolutionTranspose2D(3, 5)(x), labels, x, labels).shape
        (5, 8, 8)
    """
    return apply(CROP, node_input, node_referent, ancestor_input, ancestor_referent, name=name, offset=None)
