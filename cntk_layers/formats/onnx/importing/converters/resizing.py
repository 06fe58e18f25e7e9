"""`Resize` and `Upsample`, as lookups along one axis after another."""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from cntk_layers.formats.onnx.importing.converters.elementwise import cast_value, clip, compute
from cntk_layers.formats.onnx.importing.converters.indexing import take
from cntk_layers.formats.onnx.importing.converters.shapes import create_indices, orient_vector
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.polynomials import maximum, minimum
from cntk_layers.formats.onnx.importing.sizes import Size, substitute_declared_sizes
from cntk_layers.formats.onnx.importing.tensors import FLOAT32, Value, create_host_tensor, is_float

# A scale such as 0.7 is stored in float32, and means the nearest simple fraction.
_MAX_SCALE_DENOMINATOR = 10**4


class _Resizing(NamedTuple):
    """The resizing of one axis."""

    old_size: Size
    new_size: Size
    scale: Value


def _map_asymmetric(positions: Value, resizing: _Resizing) -> Value:
    return compute("Div", positions, resizing.scale)


def _map_half_pixel(positions: Value, resizing: _Resizing) -> Value:
    return compute("Sub", compute("Div", compute("Add", positions, 0.5), resizing.scale), 0.5)


def _map_pytorch_half_pixel(positions: Value, resizing: _Resizing) -> Value:
    return compute("Mul", _map_half_pixel(positions, resizing), minimum(resizing.new_size - 1, 1))


def _map_align_corners(positions: Value, resizing: _Resizing) -> Value:
    return compute("Div", compute("Mul", positions, resizing.old_size - 1), maximum(resizing.new_size - 1, 1))


_COORDINATE_MAPS = {
    "asymmetric": _map_asymmetric,
    "half_pixel": _map_half_pixel,
    "pytorch_half_pixel": _map_pytorch_half_pixel,
    "align_corners": _map_align_corners,
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": functools.partial(compute, "Floor"),
    "ceil": functools.partial(compute, "Ceil"),
    "round_prefer_floor": lambda x: compute("Ceil", compute("Sub", x, 0.5)),
    "round_prefer_ceil": lambda x: compute("Floor", compute("Add", x, 0.5)),
}


def _read_resizings(node: Node, x: Value) -> dict[int, _Resizing]:
    axes = [axis % x.rank for axis in node.get_attribute("axes") or range(x.rank)]
    resizings = {}
    if scales := node.get_constants("scales", 1 if node.version < 11 else 2):
        for axis, scale in zip(axes, scales, strict=True):
            fraction, size = Fraction(scale).limit_denominator(_MAX_SCALE_DENOMINATOR), x.shape[axis]
            if scale != 1:
                new_size = size * fraction.numerator // fraction.denominator
                resizings[axis] = _Resizing(size, new_size, create_host_tensor(scale, FLOAT32))
        return resizings
    for axis, new_size in zip(axes, node.get_required_sizes("sizes", 3), strict=True):
        if new_size not in (size := x.shape[axis], substitute_declared_sizes(size)):
            resizings[axis] = _Resizing(size, new_size, compute("Div", create_host_tensor(new_size, FLOAT32), size))
    return resizings


def _interpolate(x: Value, coordinates: Value, axis: int) -> Value:
    floors = compute("Floor", coordinates)
    below, above = take(x, floors, axis), take(x, compute("Ceil", coordinates), axis)
    weights = orient_vector(cast_value(compute("Sub", coordinates, floors), x.dtype), axis, x.rank)
    return compute("Add", compute("Mul", below, compute("Sub", 1, weights)), compute("Mul", above, weights))


@converts("Resize", "Upsample", first_version=7)
def _convert_resize(node: Node) -> Value:
    x, is_linear = node.get_input(), node.get_choice("mode", {"nearest": False, "linear": True})
    if is_linear and not is_float(x.dtype):
        raise ValueError(f"its mode 'linear' is not supported for the element type {x.dtype}")
    # These, and the input `roi`, apply only to modes that are refused.
    node.skip_attributes("cubic_coeff_a", "extrapolation_value")
    if node.version >= 11 and node.has_input(1):
        node.get_input(1)
    map_coordinates = node.get_choice("coordinate_transformation_mode", _COORDINATE_MAPS, "asymmetric")
    round_coordinates = node.get_choice("nearest_mode", _ROUNDINGS, "floor")
    for axis, resizing in _read_resizings(node, x).items():
        coordinates = clip(map_coordinates(create_indices(resizing.new_size), resizing), 0, resizing.old_size - 1)
        if is_linear:
            x = _interpolate(x, coordinates, axis)
        elif node.version < 11 and node.get_constants("scales", 1)[axis] < 1:
            # Opset 10 does not specify the rounding. This is ONNX Runtime's.
            x = take(x, compute("Ceil", coordinates), axis)
        else:
            x = take(x, round_coordinates(coordinates), axis)
    return x
