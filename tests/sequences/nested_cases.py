"""Models of a sequence `x` and of one vector `context` for each sequence, and nested data to apply them to."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import cntk as C
from cntk import layers
from cntk import sequence as S
from tests.support import ragged

SIZE = 2
#: The length of each inner sequence. Empty ones come first, last and between others, and one item has none.
LENGTHS = [[0, 3, 1], [], [5], [2, 0, 0], [4, 4, 0]]


def make_nested_data(lengths, seed=0, dtype=np.float32):
    return [ragged(inner, SIZE, seed + index, dtype) for index, inner in enumerate(lengths)]


def make_outer_data(lengths, seed=100, dtype=np.float32):
    return ragged(list(map(len, lengths)), SIZE, seed, dtype)


def assert_nested_close(actual, expected, atol=1e-5):
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    jax.tree.map(lambda *pair: assert_allclose(*pair, atol=atol, rtol=1e-4), actual, expected)


def ignore_context(layer):
    return lambda x, context: layer(x) + 0 * C.reduce_sum(context, keepdims=False)


def is_positive(x):
    return C.greater(x[0], 0)


def step_with_context(x, context):
    state = C.placeholder(SIZE)
    result = C.tanh(layers.Dense(SIZE)(S.past_value(state)) + context) * x
    return result.replace_placeholders({state: result})


def attend_for_context(x, context):
    return layers.MultiHeadAttention(4, 2, cross=True)(context, x)


def unpack_and_repack(x, context):
    return C.to_sequence_like(S.unpack(x, 0, True) * context, x)


#: Factories of functions (x, context).
MODELS = {
    "broadcast": lambda: lambda x, context: C.splice(x * context, S.broadcast_as(context, x)),
    "recurrence": lambda: ignore_context(layers.Recurrence(layers.LSTM(3), initial_state=0.2)),
    "bidirectional": lambda: ignore_context(layers.Bidirectional(layers.GRU(3))),
    "running sum": lambda: lambda x, context: layers.Recurrence(C.plus)(x * context),
    "initial state": lambda: lambda x, context: layers.RecurrenceFrom(layers.GRU(SIZE), True)(context, x),
    "context in a loop": lambda: step_with_context,
    "fold": lambda: ignore_context(layers.Fold(layers.LSTM(3))),
    "backward fold": lambda: ignore_context(layers.Fold(layers.GRU(3), go_backwards=True)),
    "rnnstack": lambda: ignore_context(lambda x: C.optimized_rnnstack(x, C.parameter((-1, 2), C.normal(1)), 2, 1)),
    "delays": lambda: lambda x, context: S.past_value(x, context, 2) * S.future_value(x, context),
    "positions": lambda: ignore_context(lambda x: x * S.is_first(x) + S.positions(x) * S.is_last(x)),
    "reductions": lambda: ignore_context(lambda x: C.splice(S.first(x), S.last(x), S.reduce_sum(x), S.reduce_max(x))),
    "statistics": lambda: ignore_context(lambda x: S.reduce_mean(S.cumsum(S.reverse(x)) * x) + S.length(x)),
    "pooling": lambda: ignore_context(layers.MaxPooling(2, strides=3, pad=True, sequential=True)),
    "softmax pooling": lambda: lambda x, context: S.reduce_sum(x * S.softmax(x * context)),
    "slice": lambda: ignore_context(lambda x: S.slice(x, 1, 0) - S.slice(x, 0, -1)),
    "gather": lambda: lambda x, context: layers.Recurrence(C.plus)(S.gather(x * context, is_positive(x))),
    "scatter": lambda: ignore_context(lambda x: S.scatter(C.square(S.gather(x, flags := is_positive(x))), flags)),
    "unpack": lambda: unpack_and_repack,
    "convolution": lambda: ignore_context(layers.SequentialConvolution(3, 4, pad=True, strides=2)),
    "character CNN": lambda: ignore_context(
        layers.Dense(64) >> layers.SequentialConvolution(3, 64, activation=C.tanh, pad=True) >> S.reduce_max
    ),
    "self-attention": lambda: ignore_context(layers.MultiHeadAttention(4, 2)),
    "transformer": lambda: ignore_context(layers.TransformerBlock(SIZE, 1, causal=True)),
    "attention for outer queries": lambda: attend_for_context,
    "additive attention": lambda: lambda x, context: layers.AttentionModel(3)(x, context + 0 * x),
}


def build_nested_model(name):
    """Return a model, its nested input and its outer input."""
    x = S.input_variable(SIZE, needs_gradient=True, nested=True, name="x")
    context = S.input_variable(SIZE, needs_gradient=True, name="context")
    return MODELS[name]()(x, context), x, context
