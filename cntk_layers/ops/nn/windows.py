"""Where the windows of a convolution or a pooling lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cntk_layers.graph.types import Shape, as_shape


class Window(NamedTuple):
    """How a window slides along one axis. `auto_padding` overrides the explicit `lower` and `upper` padding."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    auto_padding: bool = False
    lower: int = 0
    upper: int = 0
    ceil: bool = False

    @property
    def span(self) -> int:
        """The number of elements from the first that it reads to the last."""
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Any) -> Any:
        """The number of windows along `length` elements."""
        travel = length - 1 if self.auto_padding else length + self.lower + self.upper - self.span
        return (travel + (self.stride - 1 if self.ceil else 0)) // self.stride + 1

    def compute_lower_padding(self, length: Any) -> Any:
        """The padding ahead of the first element. It is negative where the first window starts further in."""
        if not self.auto_padding:
            return self.lower
        # The windows' centres are centred on the axis, which differs from SAME padding once there is a stride.
        slack = length - 1 - (self.count(length) - 1) * self.stride
        return (self.span - 1) // 2 - (slack + (slack < 0)) // 2

    def compute_padding(self, length: int) -> tuple[int, int]:
        """The padding on both sides that makes the windows fit exactly."""
        before = self.compute_lower_padding(length)
        return before, (self.count(length) - 1) * self.stride + self.span - length - before

    def compute_output_size(self, length: int) -> int:
        """`count`, checked. A free or inferred length stays so."""
        if length < 0:
            return length
        if self.size > length if self.auto_padding else self.span > length + self.lower + self.upper:
            raise ValueError(
                f"a window of {self.span} does not fit an axis of size {length}; "
                "use a smaller window, fewer strides or poolings ahead of it, or a larger input"
            )
        return self.count(length)

    def compute_minimum_length(self, count: int) -> int:
        """The least length that has this many windows."""
        return (count - 1) * self.stride + (1 if self.auto_padding else self.span - self.lower - self.upper)


def is_shared(sharing: Sequence[bool], kernel: Shape, x: Shape) -> bool:
    """Whether a kernel is the same at every position of `x`. The channel axis has only one."""
    # The kernel may lack an axis for its filters, and `x` may not have a shape yet.
    sliding_axes = max(len(kernel) - 2, len(x) - 1)
    return all(sharing[-sliding_axes:] if sliding_axes > 0 else sharing)


def extend_to_rank(values: Sequence[Any], rank: int) -> tuple[Any, ...]:
    """An option for each of the last `rank` axes: a short list repeats its first entry leftwards."""
    return (*[values[0]] * (rank - len(values)), *values)[-rank:] if rank else ()


def make_windows(
    sizes: Shape,
    *,
    strides: Shape,
    auto_padding: Sequence[bool],
    dilation: Shape = (1,),
    lower_pad: Shape = (0,),
    upper_pad: Shape = (0,),
    ceil_out_dim: bool = False,
    **_: Any,
) -> tuple[Window, ...]:
    """The windows of the given sizes, from a node's attributes."""
    options = (extend_to_rank(option, len(sizes)) for option in (strides, dilation, auto_padding, lower_pad, upper_pad))
    return tuple(Window(*fields, ceil=ceil_out_dim) for fields in zip(sizes, *options, strict=True))  # type: ignore[misc]


def compute_padding(windows: Sequence[Window], lengths: Shape) -> tuple[tuple[int, int], ...]:
    """The padding along axes of actual sizes, which a free dimension has only once data arrives."""
    for window, length in zip(windows, lengths, strict=True):
        if window.count(length) < 1:
            window.compute_output_size(length)
    return tuple(window.compute_padding(length) for window, length in zip(windows, lengths, strict=True))


def iterate_window_elements(x: jax.Array, windows: Sequence[Window], fill: Any) -> Iterator[jax.Array]:
    """For each element of the window in turn, its value in every window."""
    counts = [window.count(length) for window, length in zip(windows, x.shape, strict=True)]
    padded = jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(*sides, 0) for sides in compute_padding(windows, x.shape)])
    strides = [window.stride for window in windows]
    for start in itertools.product(*(range(0, window.span, window.dilation) for window in windows)):
        limit = [first + (count - 1) * stride + 1 for first, count, stride in zip(start, counts, strides, strict=True)]
        yield jax.lax.slice(padded, start, limit, strides)


def as_sizes(option: str, value: Any) -> Shape:
    """A user's strides, dilation or window as a tuple."""
    sizes = as_shape(value)
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{option} must be one or more positive integers, got {value!r}")
    return sizes


def as_flags(value: Any) -> tuple[bool, ...]:
    """A user's bool, or list of them, as a tuple."""
    flags = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if text := next((flag for flag in flags if isinstance(flag, str)), None):
        raise ValueError(
            f"padding is True or False, got {text!r}; 'causal' suits only the first filter axis of a convolution "
            "layer, or of a pooling layer with sequential=True"
        )
    return tuple(map(bool, flags)) or (False,)
