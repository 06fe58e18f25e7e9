"""Mean subtraction and colour jitter. Both give float32."""

from __future__ import annotations

import dataclasses
import math
from xml.etree import ElementTree

import numpy as np
from cntk_layers.readers.decimals import get_word, make_buffer, parse_numbers
from cntk_layers.readers.errors import make_read_error, quote_excerpt
from cntk_layers.readers.images.pixels import AugmentationState, BadImage, Transform, import_opencv
from cntk_layers.readers.text import file_size, parse_integer


@dataclasses.dataclass(frozen=True, eq=False)
class Mean(Transform):
    filename: str
    image: np.ndarray = dataclasses.field(repr=False)

    def __call__(self, image: np.ndarray, draw: AugmentationState) -> np.ndarray:
        if image.shape != self.image.shape:
            shapes = f"{image.shape}, but the mean in {self.filename} has {self.image.shape}"
            raise BadImage(f"the image has (height, width, channels) {shapes}; scale it to that size first")
        return image - self.image


@dataclasses.dataclass(frozen=True)
class Color(Transform):
    brightness_radius: float
    contrast_radius: float
    saturation_radius: float

    def __call__(self, image: np.ndarray, draw: AugmentationState) -> np.ndarray:
        cv2 = import_opencv()
        radii = self.brightness_radius, self.contrast_radius, self.saturation_radius
        brightness, contrast, saturation = (draw.uniform(-radius, radius) for radius in radii)
        image = image.astype(np.float32)
        if brightness or contrast:
            shift = brightness * image.mean()
            image *= 1 + contrast
            image += shift
            image.clip(0, 255, out=image)
        if saturation and image.shape[2] == 3:
            hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
            hsv[:, :, 1] = np.minimum(hsv[:, :, 1] * (1 + saturation), 1)
            image = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
        return image


def read_mean_file(path: str) -> np.ndarray:
    file_size(path)
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        line = getattr(error, "position", [1])[0]
        raise make_read_error(path, line, f"this is not an OpenCV matrix in XML ({error})") from None
    sizes = [parse_integer(root.findtext(tag, "").strip()) or 0 for tag in ("Row", "Col", "Channel")]
    if min(sizes) < 1:
        raise make_read_error(path, None, "a mean file needs <Row>, <Col> and <Channel>, each a whole number above 0")
    numbers = root.findtext("MeanImg/data", "").split()
    text = make_buffer(" ".join(numbers).encode())
    words = parse_numbers(text)
    if len(words.bad_offsets):
        raise make_read_error(
            path,
            None,
            f"{quote_excerpt(get_word(text, words.bad_offsets[0]))} in <MeanImg><data> is not a finite number",
        )
    if len(numbers) != math.prod(sizes):
        cause = f"<MeanImg><data> has {len(numbers)} values, but rows x columns x channels is {math.prod(sizes)}"
        raise make_read_error(path, None, cause)
    return words.values.astype(np.float32).reshape(sizes)
