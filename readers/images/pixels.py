"""Decodes an image file to 8-bit BGR.

OpenCV reads JPEG and PNG, where speed matters. Pillow reads the rest: OpenCV blends a TIFF's alpha
into its colours, and cannot tell a size before it allocates. Colour PPM and JPEG 2000 with more than 8 bits
go to OpenCV too: Pillow rounds their samples, and in JPEG 2000 the brightest ones wrap around to 0.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from cntk_layers.extras import require

MAX_PIXELS = 2**27
MAX_FILE_BYTES = 2**30

_64_BITS = 2**64 - 1
_PILLOW_FORMATS = ("BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000")
#: A JPEG 2000 codestream starts with these markers, and has its first component's bit depth, less 1, at this offset.
_CODESTREAM_START, _BIT_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
_TIFF_BITS_PER_SAMPLE, _TIFF_PHOTOMETRIC, _TIFF_WHITE_IS_ZERO = 258, 262, 0
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_BARE_MARKERS = frozenset([0x00, 0x01, *range(0xD0, 0xD9)])


class BadImage(Exception):
    """The cause alone; the deserializer adds the file and line."""


@dataclasses.dataclass
class AugmentationState:
    """What varies from one serving of an image to the next."""

    seed: int
    #: Which of the ten views of 'multiview10' this is.
    view: int = 0

    def uniform(self, low: float, high: float) -> float:
        """The next number of SplitMix64. Seeding `random.Random` would take as long as scaling a small image."""
        bits = self.seed = (self.seed + 0x9E3779B97F4A7C15) & _64_BITS
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _64_BITS
        return low + (high - low) * (bits >> 32) / 2**32


class Transform:
    """Maps an image of shape (height, width, channels) to another, leaving the first unchanged."""

    def __call__(self, image: np.ndarray, draw: AugmentationState) -> np.ndarray:
        raise NotImplementedError


@functools.cache
def import_opencv() -> Any:
    return require("cv2", "images")


def count_pixels(data: bytes) -> int | None:
    """What the header of a JPEG or PNG image claims; None for other formats."""
    if data.startswith(b"\xff\xd8"):
        return _check_pixel_count(*_read_jpeg_size(data))
    if data.startswith(b"\x89PNG") and len(data) >= 24:
        return _check_pixel_count(*struct.unpack_from(">II", data, 16))
    return None


def decode(data: bytes) -> np.ndarray:
    if not data:
        raise BadImage("the image is empty")
    return _decode_with_pillow(data) if count_pixels(data) is None else decode_counted(data)


def decode_counted(data: bytes) -> np.ndarray:
    """An image that `count_pixels` has passed."""
    cv2 = import_opencv()
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise BadImage("the image is cut short or damaged")
    return image


def _check_pixel_count(width: int, height: int) -> int:
    if width * height > MAX_PIXELS:
        raise BadImage(f"the image claims {width} x {height} pixels, over the limit of {MAX_PIXELS}")
    return width * height


def _read_jpeg_size(data: bytes) -> tuple[int, int]:
    position = 2
    while 0 <= (position := data.find(b"\xff", position)) <= len(data) - 9:
        marker, length, _, height, width = struct.unpack_from(">BHBHH", data, position + 1)
        if marker in _JPEG_FRAME_MARKERS:
            return width, height
        position += 1 if marker == 0xFF else 2 if marker in _JPEG_BARE_MARKERS else 2 + length
    raise BadImage("the image is cut short or damaged")


def _has_deep_color(image: Any, data: bytes) -> bool:
    if image.format == "PPM":
        return image.mode == "RGB" and image.tile[0].args[-1] == 2**16 - 1
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        return data[data.index(_CODESTREAM_START) + _BIT_DEPTH_OFFSET] & 0x7F >= 8
    return False


def _take_high_byte(gray: np.ndarray, tiff_tags: Mapping[int, Any]) -> np.ndarray:
    bit_depth = tiff_tags.get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
    high_bytes = (gray >> bit_depth - 8).astype(np.uint8)
    return ~high_bytes if tiff_tags.get(_TIFF_PHOTOMETRIC) == _TIFF_WHITE_IS_ZERO else high_bytes


def _decode_with_pillow(data: bytes) -> np.ndarray:
    pillow, operations = require("PIL.Image", "images"), require("PIL.ImageOps", "images")
    try:
        image = pillow.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
        _check_pixel_count(*image.size)
        if _has_deep_color(image, data):
            return decode_counted(data)
        tiff_tags = getattr(image, "tag_v2", {})
        image = operations.exif_transpose(image)
        if image.mode.startswith("I;16") or (image.mode == "I" and data.startswith(b"P")):
            image = pillow.fromarray(_take_high_byte(np.asarray(image), tiff_tags))
        elif image.mode in ("I", "F"):
            raise BadImage("the image has signed or 32-bit samples; save it with 8 or 16 bits")
        # Going through RGBA drops a palette's transparency without a warning.
        colors = np.asarray(image.convert("RGBA" if image.mode == "P" else "RGB"))
    except BadImage:
        raise
    except pillow.UnidentifiedImageError:
        raise BadImage("this is no JPEG, PNG, BMP, GIF, PPM, TIFF or WebP image") from None
    except Exception as error:  # Pillow's decoders raise nearly every built-in kind.
        raise BadImage(f"the image is cut short or damaged ({error})") from None
    return np.ascontiguousarray(colors[:, :, 2::-1])
