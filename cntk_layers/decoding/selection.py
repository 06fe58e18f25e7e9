"""Chooses candidates for the next token from logits [row, token].

Sorting a vocabulary, or drawing a random number for each token, would take longer than the model's step. So each choice
has two levels: first among blocks of tokens, then within the chosen blocks.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

_MIN_BLOCK_SIZE = 16
# The bit patterns of floats from 0 to 1 have this many bits, and are ordered as the floats are.
_PROBABILITY_BITS = 30


class Selector(Protocol):
    """A pytree, whose static fields are part of the executable."""

    def select_tokens(self, logits: jax.Array, items: jax.Array, time: jax.Array) -> jax.Array:
        """Return [row, candidate] tokens. Row i belongs to item `items[i]`, which has generated `time` tokens."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TopSelector:
    """Selects the `count` likeliest tokens."""

    count: int = dataclasses.field(metadata={"static": True})

    def select_tokens(self, logits: jax.Array, items: jax.Array, time: jax.Array) -> jax.Array:
        return find_largest(logits, self.count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomSelector:
    """Draws one token. The fields are the arguments of `Decoder.sample`."""

    seed: np.uint32
    temperature: float
    top_p: float | None
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def select_tokens(self, logits: jax.Array, items: jax.Array, time: jax.Array) -> jax.Array:
        if self.top_k:
            candidates = find_largest(logits, self.top_k)
            logits = jnp.take_along_axis(logits, candidates, 1)
        weights = jnp.exp((logits - logits.max(1, keepdims=True)) / self.temperature).astype(np.float32)
        if self.top_p is not None:
            weights = jnp.where(weights >= _find_nucleus_threshold(weights, self.top_p), weights, 0)
        key = jax.random.fold_in(jax.random.key(self.seed), time)
        drawn = _draw_indices(
            weights, jax.vmap(lambda item: jax.random.uniform(jax.random.fold_in(key, item), (2,)))(items)
        )
        return jnp.take_along_axis(candidates, drawn, 1) if self.top_k else drawn


def _split_into_blocks(values: jax.Array, chosen_block_count: int, fill: float) -> jax.Array:
    """Return [row, block, element], with about as many blocks as the chosen ones have elements."""
    block_size = max(1 << math.isqrt(values.shape[1] // chosen_block_count).bit_length(), _MIN_BLOCK_SIZE)
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % block_size)), constant_values=fill)
    return padded.reshape(len(values), -1, block_size)


def _find_largest_directly(values: jax.Array, count: int) -> jax.Array:
    return jax.lax.argmax(values, 1, np.int32)[:, None] if count == 1 else jax.lax.top_k(values, count)[1]


def find_largest(values: jax.Array, count: int) -> jax.Array:
    """Return the indices of the `count` largest elements of each row, largest first. Ties go to the lower index."""
    count = min(count, values.shape[1])
    blocks = _split_into_blocks(values, count, -np.inf)
    _, block_count, block_size = blocks.shape
    if block_count <= 2 * count:
        return _find_largest_directly(values, count)
    best_blocks = jnp.sort(_find_largest_directly(blocks.max(2), count))
    indices = (best_blocks[..., None] * block_size + jnp.arange(block_size, dtype=np.int32)).reshape(len(values), -1)
    candidates = jnp.take_along_axis(blocks, best_blocks[..., None], 1, mode="clip").reshape(indices.shape)
    return jnp.take_along_axis(indices, _find_largest_directly(candidates, count), 1, mode="clip")


def _find_nucleus_threshold(weights: jax.Array, top_p: float) -> jax.Array:
    """Return for each row the largest threshold whose elements hold `top_p` of its sum. `weights` are from 0 to 1."""
    required_sums = top_p * weights.sum(1, keepdims=True)

    def decide_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        raised = bits | (1 << (_PROBABILITY_BITS - 1 - index)).astype(np.int32)
        sums = jnp.where(weights >= raised.view(np.float32), weights, 0).sum(1, keepdims=True)
        return jnp.where(sums >= required_sums, raised, bits)

    return jax.lax.fori_loop(0, _PROBABILITY_BITS, decide_bit, jnp.zeros_like(required_sums, np.int32)).view(np.float32)


def _draw_indices(weights: jax.Array, uniforms: jax.Array) -> jax.Array:
    """Return [row, 1] indices, drawn in proportion to `weights` by the two `uniforms` of each row."""
    blocks = _split_into_blocks(weights, 1, 0)
    block = _invert_distribution(blocks.sum(2), uniforms[:, :1])
    block_weights = jnp.take_along_axis(blocks, block[..., None], 1, mode="clip")[:, 0]
    return block * blocks.shape[2] + _invert_distribution(block_weights, uniforms[:, 1:])


def _invert_distribution(weights: jax.Array, uniforms: jax.Array) -> jax.Array:
    """Return [row, 1] indices of positive weights, however the cumulative sums are rounded."""
    sums = jnp.where(weights > 0, weights.cumsum(1), -1)
    return jax.lax.argmax(sums >= uniforms * sums.max(1, keepdims=True), 1, np.int32)[:, None]
