"""Ops that draw random numbers."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import row_op
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed, choose_seed
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape
from cntk_layers.ops.rules import keep_padding, keep_shape


def make_random_attributes(seed: int | None) -> dict[str, Any]:
    """The attributes of a random node. A clone of a node without a seed of its own draws another."""
    automatic = seed is None or seed == SentinelValueForAutoSelectRandomSeed
    return {"rng_seed": choose_seed(seed), "rng_offset": 0, "auto_seed": automatic}


def make_dropout_attributes(dropout_rate: float, seed: int) -> dict[str, Any]:
    if not 0 <= dropout_rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {dropout_rate}")
    return {"dropout_rate": float(dropout_rate), **make_random_attributes(seed)}


def _mix_bits(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of the input flips each bit of the output half of the time."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _generate_bits(key: jax.Array, shape: Shape) -> jax.Array:
    """A hash of each element's index under the key. It is several times faster than `jax.random.bits` on a CPU."""
    first, second = jax.random.key_data(key)
    return _mix_bits(_mix_bits(jnp.arange(math.prod(shape), dtype=np.uint32) + first) ^ second).reshape(shape)


@row_op("Dropout", shape=keep_shape, padded=keep_padding, random=True, uses_training_flag=True)
def DROPOUT(x: jax.Array, *, key: jax.Array, training: bool, dropout_rate: float, **_: Any) -> jax.Array:
    if not training or dropout_rate == 0:
        return x
    keep_mask = _generate_bits(key, x.shape) >= np.uint32(dropout_rate * 2**32)
    return jnp.where(keep_mask, x * (1 / (1 - dropout_rate)), 0)


def dropout(
    x: OperandLike, dropout_rate: float = 0.0, seed: int = SentinelValueForAutoSelectRandomSeed, name: str = ""
) -> Function:
    """In training, zero random elements and divide the rest by `1 - dropout_rate`. Otherwise do nothing.

    Args:
        x: A tensor of any shape.
        dropout_rate: The probability that an element becomes 0; at least 0 and below 1.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.dropout([1, 2], 0.5).eval()
        array([1., 2.], dtype=float32)
    """
    return apply(DROPOUT, x, name=name, **make_dropout_attributes(dropout_rate, seed))
