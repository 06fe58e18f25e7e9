"""Convolution of signs that are packed 32 to a word. Models get it from `contrib.netopt`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.op import cross_op
from cntk_layers.graph.types import Shape
from cntk_layers.ops.nn.filters import infer_convolution_shape
from cntk_layers.ops.nn.windows import Window, iterate_window_elements, make_windows
from cntk_layers.ragged import Context, Rows

_WORD = 32


def _pack_signs(values: Any) -> jax.Array:
    """[item, channel, y, x] as words [item, y, x, word], with a 1 for each positive value."""
    bits = jnp.pad(values > 0, [(0, 0), (0, -values.shape[1] % _WORD), (0, 0), (0, 0)]).astype(np.uint32)
    grouped = bits.reshape(len(bits), -1, _WORD, *bits.shape[2:])
    return jnp.moveaxis(sum(grouped[:, :, n] << np.uint32(n) for n in range(_WORD)), 1, -1)


def pack_kernel(kernel: np.ndarray) -> np.ndarray:
    """The signs of a kernel as [filter, y, x, word]. Constants are floats, so each float32 holds a word's bits."""
    return np.asarray(jax.jit(_pack_signs)(np.sign(kernel))).view(np.float32)


def _infer_shape(bits: Shape, x: Shape, **options: Any) -> Shape:
    if len(bits) != 4 or len(x) != 3 or bits[3] != -(-x[0] // _WORD):
        raise ValueError(f"packed weights of shape {bits} do not fit an image of shape {x}")
    return infer_convolution_shape((bits[0], x[0], *bits[1:3]), x, **options)


def count_differing_bits(words: jax.Array, kernel: jax.Array, windows: Sequence[Window]) -> jax.Array:
    """[image, y, x, filter]: the bits in which each window, padded with zeros, differs from each filter."""
    taps = (kernel[:, y, x] for y, x in itertools.product(*map(range, kernel.shape[1:3])))
    pairs = zip(iterate_window_elements(words, (Window(), *windows, Window()), 0), taps, strict=True)
    counts = (jax.lax.population_count(element[..., None, :] ^ tap).sum(-1) for element, tap in pairs)
    return jnp.asarray(sum(counts), np.float32)


def convolve_bits(count_bits: Callable[..., jax.Array], bits: Rows, x: Rows, **options: Any) -> Rows:
    """`count_bits` is `count_differing_bits`, or a back end's kernel for it."""
    images, windows = x.data if x.layout else x.data[None], make_windows(bits.shape[1:3], **options)
    words, kernel = _pack_signs(images), jax.lax.bitcast_convert_type(bits.data, np.uint32)
    differing = count_bits(words, kernel, windows)
    # An input element adds its channels less twice the differing bits. Padding adds nothing, so its bits are restored.
    is_inside = jnp.stack(list(iterate_window_elements(jnp.ones(x.shape[1:], np.int32), windows, 0)), -1)[:, :, None]
    set_bits = jax.lax.population_count(kernel).sum(-1).reshape(len(kernel), -1).astype(np.int32)
    maximum_sum = jnp.where(is_inside, x.shape[0], 2 * set_bits).sum(-1)
    sums = jnp.moveaxis(maximum_sum - 2 * differing, -1, 1).astype(images.dtype)
    return Rows(sums if x.layout else sums[0], x.layout)


@cross_op("PackedBinaryConvolution", shape=_infer_shape, dtype=lambda bits, x, **_: x.dtype, differentiable=False)
def BINARY_CONVOLUTION(context: Context, bits: Rows, x: Rows, **options: Any) -> Rows:
    return convolve_bits(count_differing_bits, bits, x, **options)
