"""Recipes for convolution, pooling and normalisation."""

from typing import Any

import numpy as np

from .builder import Graph, recipe


def _image(g: Graph, x: Any, rank: int = 2, channels: int = 0) -> Any:
    shape = (channels or g.draw_int(1, 3),) + tuple(g.draw_int(3, 9 - 2 * rank + 1) for _ in range(rank))
    return g.break_ties(g.project(x if x.dynamic_axes else g.reduce_to_batch(x), shape))


def _window(g: Graph, x: Any) -> tuple:
    """Sizes, strides and padding flags for the spatial axes."""
    rank = len(x.shape) - 1
    sizes, strides = (tuple(g.draw_int(1, 3) for _ in range(rank)) for _ in range(2))
    return sizes, strides, [False] + [g.draw_bool(0.5) for _ in range(rank)]


@recipe()
def convolution(g: Graph, x: Any) -> Any:
    x = _image(g, x, g.draw_int(1, 3))
    sizes, strides, padding = _window(g, x)
    kernel = g.parameter((g.draw_int(1, 3), x.shape[0]) + sizes, 0.3)
    return g.C.convolution(kernel, x, x.shape[:1] + strides, auto_padding=padding)


@recipe()
def convolution_transpose(g: Graph, x: Any) -> Any:
    x = _image(g, x, g.draw_int(1, 2))
    sizes, strides, padding = _window(g, x)
    kernel = g.parameter((x.shape[0], g.draw_int(1, 3)) + sizes, 0.3)
    return g.C.convolution_transpose(kernel, x, kernel.shape[1:2] + strides, auto_padding=padding)


@recipe()
def pooling(g: Graph, x: Any) -> Any:
    x = _image(g, x, g.draw_int(1, 3))
    return g.C.pooling(
        x, g.draw_choice([g.C.MAX_POOLING, g.C.AVG_POOLING]), *_window(g, x), include_pad=g.draw_bool(0.5)
    )


@recipe()
def unpooling(g: Graph, x: Any) -> Any:
    """Only the value is compared: CNTK 2.7 passes back each window's largest gradient, not that of the chosen cell."""
    x = _image(g, x)
    pooled = g.C.pooling(x, g.C.MAX_POOLING, (2, 2), (2, 2))
    return g.C.stop_gradient(g.C.unpooling(g.C.sin(pooled), x, g.C.MAX_UNPOOLING, (2, 2), (2, 2))) + x


@recipe()
def roipooling(g: Graph, x: Any) -> Any:
    """On images that are not tall, since CNTK 2.7 loses gradients in those."""

    def boxes(shape: tuple) -> np.ndarray:
        return np.sort(g.rng.randint(6, size=shape[:-1] + (2, 2)), -2).reshape(shape)

    x = g.break_ties(g.project(g.reduce_to_batch(x), (g.draw_int(1, 3), g.draw_int(3, 6), 6)))
    return g.C.roipooling(x, g.input((2, 4), 1, boxes), g.C.MAX_POOLING, (2, 2), g.draw_choice([1.0, 0.5]))


@recipe(mixes_items=True)
def batch_normalization(g: Graph, x: Any) -> Any:
    """Per channel and without sequences, since CNTK 2.7 counts padding and mishandles single values."""
    x = _image(g, g.reduce_to_batch(x))
    channels = x.shape[:1]
    mean, variance = g.constant(channels), g.C.constant(g.rng.rand(*channels) + 0.5, dtype=g.dtype)
    count = g.C.constant(3, dtype=g.dtype)
    g.forward_only = g.forward_only or g.draw_bool(0.3)
    scale, bias = g.parameter(channels), g.parameter(channels)
    return g.C.batch_normalization(x, scale, bias, mean, variance, True, running_count=count)


@recipe()
def local_response_normalization(g: Graph, x: Any) -> Any:
    return g.C.local_response_normalization(_image(g, x, channels=4), 1, 1.0, 0.3, 0.75)


@recipe()
def mean_variance_normalization(g: Graph, x: Any) -> Any:
    return g.C.mean_variance_normalization(_image(g, x), 1e-5, g.draw_bool(0.5), g.draw_bool(0.5))


@recipe()
def image_scaler(g: Graph, x: Any) -> Any:
    return g.C.image_scaler(_image(g, x, channels=2), 1.5, [0.5, -1.0])


@recipe()
def crop_manual(g: Graph, x: Any) -> Any:
    x = _image(g, g.reduce_to_batch(x))
    return g.C.crop_manual(x, g.input((x.shape[0], 2, 2), 1, g.normal), g.draw_int(0, 1), g.draw_int(0, 1))


@recipe()
def crop_automatic(g: Graph, x: Any) -> Any:
    image = g.input((2, 6, 5), 1)
    smaller = g.C.pooling(image, g.C.AVG_POOLING, (3, g.draw_int(1, 3)))
    return g.C.crop_automatic(image, smaller) * smaller * g.project(g.reduce_to_batch(x), ())


@recipe()
def crop_automatic_with_ancestors(g: Graph, x: Any) -> Any:
    image, other = g.input((2, 6, 5), 1), g.input((2, 6, 5), 1)
    smaller = g.C.pooling(other, g.C.AVG_POOLING, (3, g.draw_int(1, 3)))
    return (
        g.C.crop_automatic_with_ancestors(image, smaller, image, other) * smaller * g.project(g.reduce_to_batch(x), ())
    )


@recipe()
def depth_to_space(g: Graph, x: Any) -> Any:
    return g.C.depth_to_space(g.project(x, (g.draw_choice([4, 8]), 2, 3)), 2)


@recipe()
def space_to_depth(g: Graph, x: Any) -> Any:
    return g.C.space_to_depth(g.project(x, (g.draw_int(1, 2), 4, 6)), 2)
