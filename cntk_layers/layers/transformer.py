"""Multi-head attention, Transformer blocks and positional encodings. Ragged sequences need no masks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Function, Parameter, glorot_uniform, normal
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import InitializerLike, LayerLike
from cntk_layers.layers.blocks import Dropout, identity
from cntk_layers.layers.factory import Default, layer
from cntk_layers.layers.linear import Dense
from cntk_layers.layers.vision import LayerNormalization, RMSNormalization
from cntk_layers.ops import sequence
from cntk_layers.ops.sequence.dot_attention import repeat_heads, require_valid_window


def _compute_angles(x: Operand, pair_indices: np.ndarray, size: int, base: float) -> Function:
    """t / `base` ** (2 i / `size`) at step t of `x`, for each i of `pair_indices`."""
    return sequence.positions(x) * (float(base) ** (-2 * pair_indices / size)).tolist()


def _rotate_halves(heads: Function, size: int, cosines: Function, sines: Function) -> Function:
    first, second = ops.slice(heads, -1, 0, size // 2), ops.slice(heads, -1, size // 2, size)
    return ops.splice(first * cosines - second * sines, second * cosines + first * sines, axis=-1)


@layer
def MultiHeadAttention(
    shape: int,
    num_heads: int,
    causal: bool = False,
    cross: bool = False,
    init: InitializerLike = Default(glorot_uniform()),
    bias: bool = Default(True),
    name: str = "",
    *,
    num_kv_heads: int | None = None,
    window: int | None = None,
    rotary: bool = False,
    rotary_base: float = 10000,
) -> Function:
    """Scaled dot-product attention of a sequence to itself or to another sequence.

    Args:
        shape: The size of the output, and of all heads together.
        num_heads: The number of attention heads. It must divide `shape`.
        causal: Whether a step attends only to itself and earlier steps.
        cross: Whether x attends to a second argument, `memory`, which may have another sequence axis. It excludes
            `causal`, `window` and `rotary`.
        init: The initial weights: an initializer, a number or an array.
        bias: Whether the four projections have biases.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.
        num_kv_heads: The number of key and value heads, each shared by consecutive query heads. It must divide
            `num_heads`, which is the default.
        window: A step attends only to steps that are fewer than this many steps away. By default there is no limit.
        rotary: Whether to apply rotary position embeddings to queries and keys. At step t, elements i and
            i + size / 2 of each head are rotated by the angle t / `rotary_base` ** (2 i / size).
        rotary_base: The base of the geometric progression of wavelengths.

    Returns:
        A function x, or (x, memory), to a sequence of `shape` on the dynamic axes of x. Its `Dense` layers are named
        `query`, `key`, `value` and `merge`.

    Example:
        >>> attend = C.layers.MultiHeadAttention(8, num_heads=2, cross=True)
        >>> memory = C.sequence.input_variable(5, sequence_axis=C.Axis("source"))
        >>> model = attend(C.sequence.input_variable(3), memory)
        >>> model.shape, model.key.W.shape
        ((8,), (5, 8))
    """
    # PyTorch's layers take the dropout rate at the position of `causal`.
    for option, flag in {"causal": causal, "cross": cross, "rotary": rotary}.items():
        if flag not in (False, True, None):
            raise TypeError(f"{option} must be True or False, got {flag!r}")
    if num_heads < 1 or shape % num_heads:
        raise ValueError(f"MultiHeadAttention splits {shape} among its heads, so num_heads cannot be {num_heads}")
    if causal and cross:
        raise ValueError("causal attention is to a sequence's own earlier steps, so it cannot also be cross")
    if cross and (rotary or window is not None):
        raise ValueError("rotary and window compare the steps of one sequence, so they cannot be used with cross=True")
    require_valid_window(window)
    head_size, key_head_count = shape // num_heads, num_heads if num_kv_heads is None else num_kv_heads
    if key_head_count < 1 or num_heads % key_head_count:
        raise ValueError(f"num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}")
    if rotary and head_size % 2:
        raise ValueError(f"rotary needs heads of even size, but shape / num_heads is {head_size}")
    if not rotary_base > 0:
        raise ValueError(f"rotary_base must be positive, got {rotary_base}")
    key_size = key_head_count * head_size
    query, key, value, merge = (
        Dense(size, identity, init, bias=bias, name=part_name)
        for part_name, size in (("query", shape), ("key", key_size), ("value", key_size), ("merge", shape))
    )

    def cross_attention(x: Any, memory: Any) -> Function:
        q = ops.reshape(query(x) * head_size**-0.5, (num_heads, head_size))
        k, v = (ops.reshape(project(memory), (key_head_count, head_size)) for project in (key, value))
        if rotary:
            angles = _compute_angles(x, np.arange(head_size // 2), head_size, rotary_base)
            cosines, sines = ops.cos(angles), ops.sin(angles)
            q, k = (_rotate_halves(heads, head_size, cosines, sines) for heads in (q, k))
        keys, values = (repeat_heads(heads, num_heads // key_head_count, (num_heads, head_size)) for heads in (k, v))
        return merge(ops.reshape(sequence.attention(q, keys, values, causal, window=window), shape))

    return BlockFunction("MultiHeadAttention", name)(cross_attention if cross else lambda x: cross_attention(x, x))


@layer
def TransformerBlock(
    shape: int,
    num_heads: int,
    hidden_shape: int | None = None,
    causal: bool = False,
    cross: bool = False,
    dropout_rate: float = 0,
    norm_first: bool = True,
    activation: LayerLike | None = Default(ops.relu),
    init: InitializerLike = Default(glorot_uniform()),
    epsilon: float = Default(0.00001),
    name: str = "",
    *,
    bias: bool = Default(True),
    normalization: Literal["layer", "rms"] = "layer",
    epsilon_in_variance: bool = Default(False),
    gated: bool = False,
    num_kv_heads: int | None = None,
    window: int | None = None,
    rotary: bool = False,
    rotary_base: float = 10000,
) -> Function:
    """Self-attention and then a feed-forward network, each with a skip connection and normalization.

    Args:
        shape: The size of the input and of the output.
        num_heads: The number of attention heads. It must divide `shape`.
        hidden_shape: The size of the feed-forward network's hidden layer; by default 4 * `shape`.
        causal: Whether a step attends only to itself and earlier steps.
        cross: Whether the block also attends to a second argument, `memory`, after the self-attention.
        dropout_rate: The dropout rate of each sublayer's output.
        norm_first: Whether to normalize each sublayer's input, rather than the sum after it.
        activation: The activation of the hidden layer.
        init: The initial weights: an initializer, a number or an array.
        epsilon: The `epsilon` of each normalization.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.
        bias: Whether the projections of the attention and of the feed-forward network have biases.
        normalization: "layer" for `LayerNormalization`, or "rms" for `RMSNormalization`.
        epsilon_in_variance: Whether layer normalization adds `epsilon` to the variance, as in BERT and GPT-2, rather
            than to the standard deviation, as in CNTK.
        gated: Whether the hidden layer is `activation(gate(x)) * widen(x)`. With `silu` that is SwiGLU.
        num_kv_heads: The number of key and value heads, as in `MultiHeadAttention`.
        window: The sliding window of the self-attention, as in `MultiHeadAttention`.
        rotary: Whether the self-attention has rotary position embeddings, as in `MultiHeadAttention`.
        rotary_base: The base of their wavelengths.

    Returns:
        A function x, or (x, memory), from a sequence of `shape` to a sequence of `shape` on the dynamic axes of x.

    Example:
        >>> from cntk.layers import Embedding, For, PositionalEncoding, Sequential, TransformerBlock
        >>> blocks = For(range(2), lambda: TransformerBlock(16, num_heads=4, causal=True))
        >>> Sequential([Embedding(16), PositionalEncoding(16), blocks])(C.sequence.input_variable(100)).shape
        (16,)
    """
    factories: dict[str, Callable[..., Function]] = {
        "layer": functools.partial(LayerNormalization, epsilon_in_variance=epsilon_in_variance),
        "rms": RMSNormalization,
    }
    if normalization not in factories:
        raise ValueError(f"normalization must be 'layer' or 'rms', got {normalization!r}")

    def add_skip_connection(part_name: str, part: Function) -> Any:
        normalize = factories[normalization](epsilon=epsilon, name=f"{part_name}_norm")
        drop = Dropout(dropout_rate) if dropout_rate else identity
        if norm_first:
            return lambda x, *memory: x + drop(part(normalize(x), *memory))
        return lambda x, *memory: normalize(x + drop(part(x, *memory)))

    def add_attention(part_name: str, **options: Any) -> Any:
        attend = MultiHeadAttention(
            shape, num_heads, init=init, bias=bias, name=part_name, num_kv_heads=num_kv_heads, **options
        )
        return add_skip_connection(part_name, attend)

    attend_to_self = add_attention(
        "self_attention", causal=causal, window=window, rotary=rotary, rotary_base=rotary_base
    )
    attend_to_memory = add_attention("cross_attention", cross=True) if cross else None
    hidden_size = hidden_shape or 4 * shape
    create_dense = functools.partial(Dense, init=init, bias=bias)
    widen = create_dense(hidden_size, activation, name="gate" if gated else "widen")
    if gated:
        gate, linear = widen, create_dense(hidden_size, identity, name="widen")
        widen = Function(lambda x: gate(x) * linear(x))
    feed_forward = add_skip_connection("feed_forward", widen >> create_dense(shape, identity, name="narrow"))

    def encoder(x: Any) -> Function:
        return feed_forward(attend_to_self(x))

    def decoder(x: Any, memory: Any) -> Function:
        return feed_forward(attend_to_memory(attend_to_self(x), memory))  # type: ignore[misc]

    return BlockFunction("TransformerBlock", name)(decoder if cross else encoder)


def PositionalEncoding(shape: int, base: float = 10000, name: str = "") -> Function:
    """Adds to step t the sine and the cosine of t / `base` ** (2 i / `shape`), in elements 2 i and 2 i + 1.

    Args:
        shape: The size of the input.
        base: The base of the geometric progression of wavelengths.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence of `shape` to a sequence of `shape` with the same dynamic axes.

    Example:
        >>> C.layers.PositionalEncoding(2)(C.sequence.input_variable(2)).eval([np.zeros((2, 2))])[0].round(2)
        array([[0.  , 1.  ],
               [0.84, 0.54]], dtype=float32)
    """
    pair, is_cosine = np.divmod(np.arange(shape), 2)

    @BlockFunction("PositionalEncoding", name)
    def encode(x: Any) -> Function:
        return x + ops.sin(_compute_angles(x, pair, shape, base) + (is_cosine * np.pi / 2).tolist())

    return encode


@layer
def PositionalEmbedding(
    shape: int, max_length: int, init: InitializerLike = Default(normal(0.02)), name: str = ""
) -> Function:
    """Adds to step t row t of a learned table `E`.

    Args:
        shape: The size of the input.
        max_length: The number of rows. A longer sequence is an error.
        init: The initial table: an initializer, a number or an array.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence of `shape` to a sequence of `shape` with the same dynamic axes. `E` has shape
        `(max_length, shape)`.

    Example:
        >>> C.layers.PositionalEmbedding(8, max_length=50)(C.sequence.input_variable(8)).E.shape
        (50, 8)
    """
    E = Parameter((max_length, shape), init, name="E")

    @BlockFunction("PositionalEmbedding", name)
    def embed(x: Any) -> Function:
        return x + ops.gather(E, sequence.positions(x), name=f"positions below max_length={max_length}")

    return embed
