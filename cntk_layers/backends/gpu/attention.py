"""Runs attention in cuDNN's fused kernel, which stores no logits and skips the steps past each sequence's length."""

from __future__ import annotations

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.backends.xla.attention import get_width, has_similar_lengths, make_spans
from cntk_layers.kernels.gpu.target import GpuTarget
from cntk_layers.kernels.rows.translation import UnsupportedError
from cntk_layers.ops.structured.tables import as_sequences
from cntk_layers.ragged import Rows, take

_MAX_HEAD_SIZE, _HEAD_SIZE_MULTIPLE = 128, 8


def compute_attention(
    target: GpuTarget, query: Rows, key: Rows, value: Rows, *, is_causal: bool, mixed_precision: bool
) -> jax.Array:
    """`Backend.compute_attention` without a window. Raises `UnsupportedError` for what cuDNN does not take."""
    query, head_size = Rows(query.data, as_sequences(query.layout)), query.shape[1]
    dtype = jnp.dtype(jnp.bfloat16) if mixed_precision and query.data.dtype == np.float32 else query.data.dtype
    if dtype not in (np.float16, jnp.bfloat16):
        raise UnsupportedError(f"cuDNN takes float16 or mixed precision, got {dtype}")
    if head_size != value.shape[1] or head_size > _MAX_HEAD_SIZE or head_size % _HEAD_SIZE_MULTIPLE:
        raise UnsupportedError(
            f"cuDNN takes keys and values of one size, a multiple of {_HEAD_SIZE_MULTIPLE} up to {_MAX_HEAD_SIZE}, "
            f"got {head_size} and {value.shape[1]}"
        )
    if get_width(query.layout) == 1 or get_width(key.layout) == 1:
        raise UnsupportedError("each sequence has only one query or one key")
    if not has_similar_lengths(query.layout, key.layout):
        raise UnsupportedError("padding to the longest sequence would take too much memory")

    sequences = jnp.arange(key.layout.batch.capacity, dtype=np.int32)
    queries, keys = (make_spans(x.layout, sequences, 0, get_width(x.layout)) for x in (query, key))
    pairs = (queries, query), (keys, key), (keys, value)
    padded_query, padded_key, padded_value = (
        spans.gather_rows(x.data.astype(dtype)).swapaxes(1, 2) for spans, x in pairs
    )
    # An empty sequence gets one step of zeros, so that a query without a key gets zeros.
    query_lengths, key_lengths = (jnp.maximum(spans.is_valid.sum(1, np.int32), 1) for spans in (queries, keys))
    implementation: Literal["xla", "cudnn"] = "xla" if target.is_interpreted else "cudnn"
    try:
        means = jax.nn.dot_product_attention(
            padded_query,
            padded_key,
            padded_value,
            scale=1.0,
            is_causal=is_causal,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=key_lengths,
            implementation=implementation,
        )
    except RuntimeError as error:
        # JAX reports a missing or outdated cuDNN in this way.
        raise UnsupportedError(str(error)) from error
    rows = query.layout.sequence_of_row * get_width(query.layout) + query.layout.step_of_row
    return take(means.reshape(-1, *query.shape), rows).astype(query.data.dtype)
