"""Cropping and scaling."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from cntk_layers.readers.images.pixels import MAX_PIXELS, AugmentationState, BadImage, Transform, import_opencv

INTERPOLATIONS = {
    "nearest": "INTER_NEAREST",
    "linear": "INTER_LINEAR",
    "cubic": "INTER_CUBIC",
    "lanczos": "INTER_LANCZOS4",
}
_ATTEMPTS = 10
#: Four corners and the centre, in halves of the unused width and height; then the same, mirrored.
_VIEWS = [
    (*corner, is_mirrored) for is_mirrored in (False, True) for corner in ((0, 0), (2, 0), (0, 2), (2, 2), (1, 1))
]

Range = tuple[float, float]


def _round_length(length: float) -> int:
    return max(int(length + 0.5), 1)


@dataclasses.dataclass(frozen=True)
class Crop(Transform):
    kind: str
    size: tuple[int, int] | None
    side_ratio: Range | None
    area_ratio: Range | None
    aspect_ratio: Range
    jitters: bool

    @property
    def views(self) -> int:
        return len(_VIEWS) if self.kind == "multiview10" else 1

    def __call__(self, image: np.ndarray, draw: AugmentationState) -> np.ndarray:
        full_height, full_width = image.shape[:2]
        width, height = self._choose_size(full_width, full_height, draw)
        if self.kind.startswith("random"):
            left = int(draw.uniform(0, full_width - width + 1))
            top = int(draw.uniform(0, full_height - height + 1))
            is_mirrored = draw.uniform(0, 1) < 0.5
        else:
            across, down, is_mirrored = _VIEWS[draw.view] if self.views > 1 else (1, 1, False)
            left, top = (full_width - width) * across // 2, (full_height - height) * down // 2
        image = image[top : top + height, left : left + width]
        return import_opencv().flip(image, 1).reshape(image.shape) if is_mirrored else image

    def _choose_size(self, full_width: int, full_height: int, draw: AugmentationState) -> tuple[int, int]:
        if self.size:
            return min(self.size[0], full_width), min(self.size[1], full_height)
        for _ in range(_ATTEMPTS):
            width, height = full_width, full_height
            if self.side_ratio:
                width = height = _round_length(min(width, height) * self._draw_ratio(self.side_ratio, draw))
            elif self.area_ratio:
                width = height = _round_length(math.sqrt(width * height * self._draw_ratio(self.area_ratio, draw)))
            if (aspect := self._draw_ratio(self.aspect_ratio, draw)) != 1:
                sides = int(math.sqrt(width * height * aspect)), int(math.sqrt(width * height / aspect))
                width, height = sides if draw.uniform(0, 1) < 0.5 else sides[::-1]
            if 0 < width <= full_width and 0 < height <= full_height:
                return width, height
        return full_width, full_height

    def _draw_ratio(self, ratio: Range, draw: AugmentationState) -> float:
        return draw.uniform(*ratio) if self.jitters and ratio[0] < ratio[1] else ratio[0]


@dataclasses.dataclass(frozen=True)
class Scale(Transform):
    width: int
    height: int
    channels: int
    interpolation: str
    mode: str
    pad_value: int

    def __call__(self, image: np.ndarray, draw: AugmentationState) -> np.ndarray:
        cv2 = import_opencv()
        if image.shape[2] != self.channels:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY if self.channels == 1 else cv2.COLOR_GRAY2BGR)
        width, height = self.width, self.height
        if self.mode != "fill":
            full_height, full_width = image.shape[:2]
            if (width * full_height > height * full_width) == (self.mode == "crop"):
                height = _round_length(full_height * width / full_width)
            else:
                width = _round_length(full_width * height / full_height)
            if width * height > MAX_PIXELS:
                raise BadImage(f"covering the target takes {width} x {height} pixels, over the limit of {MAX_PIXELS}")
        if image.shape[:2] != (height, width):
            image = cv2.resize(image, (width, height), interpolation=getattr(cv2, INTERPOLATIONS[self.interpolation]))
        top, left = abs(height - self.height) // 2, abs(width - self.width) // 2
        if self.mode == "crop":
            image = image[top : top + self.height, left : left + self.width]
        elif self.mode == "pad":
            margins = top, self.height - height - top, left, self.width - width - left
            border = cv2.BORDER_REPLICATE if self.pad_value < 0 else cv2.BORDER_CONSTANT
            image = cv2.copyMakeBorder(image, *margins, border, value=(float(self.pad_value),) * 3)
        return image.reshape(self.height, self.width, self.channels)
