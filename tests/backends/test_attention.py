"""The reference lowering of attention, against NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.backends.xla import attention
from cntk_layers.backends.xla.backend import XlaBackend
from tests.support import (
    BACKENDS,
    assert_sequences_close,
    compute_values_and_gradients,
    mark_slow_except,
    ragged,
    use_backend,
)

KEY_LENGTHS = [150, 0, 5, 17, 1, 16, *[2] * 10]


def attend_in_numpy(queries, keys, values, is_causal):
    logits = np.einsum("qhd,khd->hqk", queries, keys, dtype=float)
    weights = np.exp(logits) * (np.tri(len(keys)) if is_causal else 1)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True).clip(1e-300), values)


def make_case(kind):
    keys, values = (C.sequence.input_variable((2, size), needs_gradient=True) for size in (3, 4))
    if kind == "one_query":
        queries, data = C.input_variable((2, 3), needs_gradient=True), ragged([16], (2, 3))[0]
    else:
        axis = C.Axis("queries") if kind == "cross" else C.Axis.default_dynamic_axis()
        queries = C.sequence.input_variable((2, 3), sequence_axis=axis, needs_gradient=True)
        data = ragged([3, 4, 0, 140, *[1] * 12] if kind == "cross" else KEY_LENGTHS, (2, 3))
    feeds = {queries: data, keys: ragged(KEY_LENGTHS, (2, 3), 1), values: ragged(KEY_LENGTHS, (2, 4), 2)}
    return C.sequence.attention(queries, keys, values, causal=kind == "causal"), feeds


@pytest.mark.parametrize("kind", mark_slow_except(["causal", "cross", "one_query"], "causal"))
def test_tiled_and_padded_attention_match_numpy_and_isolate_nan(kind, monkeypatch):
    model, feeds = make_case(kind)
    queries, keys, values = feeds.values()
    queries = queries[:, None] if kind == "one_query" else queries
    expected = [attend_in_numpy(*operands, kind == "causal") for operands in zip(queries, keys, values, strict=True)]
    poisoned = {variable: [x * np.nan if n == 0 else x for n, x in enumerate(data)] for variable, data in feeds.items()}
    gradients = []
    for threshold in (0, 2**40):
        monkeypatch.setattr(attention, "_SMALL_ARRAY_SIZE", threshold)
        # The threshold is not part of the cache key, but the back end's cost model is.
        cost_model = BACKENDS["xla"].cost_model
        backend = XlaBackend(dataclasses.replace(cost_model, step_overhead_slots=int(bool(threshold))))
        with use_backend(backend):
            poisoned_gradients, outputs = model.grad(poisoned, list(feeds), [model.output])
        assert all(np.isfinite(x).all() for each in poisoned_gradients.values() for x in each[1:])
        assert_sequences_close((outputs[:, None] if kind == "one_query" else outputs)[1:], expected[1:])
        gradients.append(compute_values_and_gradients(C.sin(model), feeds, backend))
    assert_allclose(*gradients, rtol=1e-4, atol=1e-4, equal_nan=False)


def test_one_long_sequence_does_not_multiply_the_memory_of_short_ones():
    x, lengths = C.sequence.input_variable((1, 8)), [3000, *[20] * 199]
    scale = C.parameter(8, init=1)
    with use_backend(BACKENDS["gpu"]):
        parameters, apply = C.sequence.attention(x * scale, x, x * scale).to_jax()
    gradient = jax.jit(jax.grad(lambda parameters, batch: apply(parameters, batch).sum()))
    compiled = gradient.lower(parameters, apply.pack(ragged(lengths, (1, 8)))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4 * sum(length**2 for length in lengths)
