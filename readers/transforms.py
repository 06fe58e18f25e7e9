"""Image transforms, for `StreamDef(field='image', transforms=[...])`. They run in the order of the list."""

from __future__ import annotations

import os
from typing import Any

from cntk_layers.readers.base import check_integer
from cntk_layers.readers.images.colors import Color, Mean, read_mean_file
from cntk_layers.readers.images.geometry import INTERPOLATIONS, Crop, Scale
from cntk_layers.readers.images.pixels import MAX_PIXELS

__all__ = ["color", "crop", "mean", "scale"]


def crop(
    crop_type: str = "center",
    crop_size: int | tuple[int, int] = 0,
    side_ratio: float | tuple[float, float] = 0.0,
    area_ratio: float | tuple[float, float] = 0.0,
    aspect_ratio: float | tuple[float, float] = 1.0,
    jitter_type: str = "none",
) -> Crop:
    """Cut out part of the image.

    Args:
        crop_type: 'center'; 'randomside' or 'randomarea', which pick a position and mirror half of the images; or
            'multiview10', which serves the corners, the centre and their mirrors in turn.
        crop_size: A side, or (width, height), in pixels. It overrides the ratios.
        side_ratio: The side of a square, as a fraction of the image's shorter side.
        area_ratio: The area of a square, as a fraction of the image's.
        aspect_ratio: Reshapes that square, keeping its area. Which side is the longer is random.
        jitter_type: 'uniratio' draws each ratio from its (low, high) range; 'none' takes the low end.

    Returns:
        A transform for the `transforms` list of an image stream.
    """
    width, height = (check_integer("crop_size", side, 0) for side in _as_pair("crop_size", crop_size))
    sides, areas = _check_range("side_ratio", side_ratio, 1), _check_range("area_ratio", area_ratio, 1)
    if sides and areas:
        raise ValueError("crop takes side_ratio or area_ratio, not both")
    if bool(width) != bool(height):
        raise ValueError(f"crop_size needs a width and a height above 0, got {crop_size}")
    return Crop(
        _check_choice("crop_type", crop_type, "center", "randomside", "randomarea", "multiview10"),
        (width, height) if width else None,
        sides,
        areas,
        _check_range("aspect_ratio", aspect_ratio, MAX_PIXELS) or (1, 1),
        _check_choice("jitter_type", jitter_type, "none", "uniratio") == "uniratio",
    )


def scale(
    width: int,
    height: int,
    channels: int,
    interpolations: str = "linear",
    scale_mode: str = "fill",
    pad_value: int = -1,
) -> Scale:
    """Resize the image, without antialiasing.

    Args:
        width: The width of the result, in pixels.
        height: The height of the result, in pixels.
        channels: 3 for BGR, 1 for grey.
        interpolations: 'nearest', 'linear', 'cubic' or 'lanczos'.
        scale_mode: 'fill' stretches; 'crop' keeps the proportions and cuts the excess; 'pad' keeps them and pads.
        pad_value: A grey level, or -1 to repeat the edge.

    Returns:
        A transform that gives the stream the shape `(channels, height, width)`.
    """
    width, height = check_integer("width", width, 1), check_integer("height", height, 1)
    if width * height > MAX_PIXELS:
        raise ValueError(f"scale: {width} x {height} is over the limit of {MAX_PIXELS} pixels")
    if channels not in (1, 3):
        raise ValueError(f"scale: channels is 3 for colour or 1 for grey, got {channels!r}")
    if not (pad_value == -1 or 0 <= pad_value <= 255):
        raise ValueError(f"scale: pad_value is a grey level from 0 to 255, or -1 to repeat the edge, got {pad_value}")
    interpolation = _check_choice("interpolations", interpolations, *INTERPOLATIONS)
    mode = _check_choice("scale_mode", scale_mode, "fill", "crop", "pad")
    return Scale(width, height, int(channels), interpolation, mode, pad_value)


def mean(filename: str | os.PathLike[str]) -> Mean:
    """Subtract a mean image from each image.

    Args:
        filename: An OpenCV matrix in XML, with the height, width and channels that images have at this transform.

    Returns:
        A transform for the `transforms` list of an image stream.
    """
    return Mean(os.fspath(filename), read_mean_file(os.fspath(filename)))


def color(brightness_radius: float = 0.0, contrast_radius: float = 0.0, saturation_radius: float = 0.0) -> Color:
    """Change each image's colours by fractions drawn uniformly from -radius to radius. Each radius is from 0 to 1.

    Args:
        brightness_radius: The largest shift, as a fraction of the image's mean value.
        contrast_radius: The largest relative change in the factor that multiplies the pixels.
        saturation_radius: The largest relative change in HSV saturation. Grey images are not affected.

    Returns:
        A transform for the `transforms` list of an image stream.
    """
    radii = brightness_radius, contrast_radius, saturation_radius
    if not all(0 <= radius <= 1 for radius in radii):
        raise ValueError(f"color: each radius is from 0 to 1, got {radii}")
    return Color(*radii)


def _as_pair(name: str, value: Any) -> tuple[Any, Any]:
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2 or any(isinstance(item, str) for item in pair):
        raise ValueError(f"{name} is a number or a pair of numbers, got {value!r}")
    return pair[0], pair[1]


def _check_range(name: str, value: Any, maximum: float) -> tuple[float, float] | None:
    low, high = _as_pair(name, value)
    if not (low == high == 0 or 0 < low <= high <= maximum):
        raise ValueError(
            f"{name} must be above 0 and at most {maximum}, with the low end of a range first; got {value}"
        )
    return (low, high) if low else None


def _check_choice(name: str, value: Any, *choices: str) -> str:
    if str(value).lower() not in choices:
        raise ValueError(f"{name} is one of {choices}, got {value!r}")
    return value.lower()
