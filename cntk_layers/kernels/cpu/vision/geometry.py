"""The sizes of a 2-D convolution or pooling."""

from __future__ import annotations

import math
from typing import NamedTuple

#: (vertical, horizontal)
type Pair = tuple[int, int]


class Geometry(NamedTuple):
    image_count: int
    input_size: Pair
    output_size: Pair
    channel_count: int
    filter_count: int
    window: Pair
    strides: Pair
    dilation: Pair
    #: The padding above and to the left of the input. A negative amount crops it.
    low_padding: Pair
    group_count: int = 1

    @property
    def channels_per_group(self) -> int:
        return self.channel_count // self.group_count

    @property
    def filters_per_group(self) -> int:
        return self.filter_count // self.group_count

    @property
    def window_size(self) -> int:
        return math.prod(self.window)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.image_count, *self.input_size, self.channel_count)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.image_count, *self.output_size, self.filter_count)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return (self.filter_count, self.channels_per_group, *self.window)
