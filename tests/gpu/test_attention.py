"""Attention through cuDNN. Without a GPU, JAX's reference implementation takes the same call."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from tests.gpu.cells import KERNEL_BACKEND
from tests.gpu.worker import record_fallbacks
from tests.support import BACKENDS, compute_values_and_gradients, ragged

pytestmark = pytest.mark.slow
MIXED_BACKEND = dataclasses.replace(KERNEL_BACKEND, mixed_precision=True)


def build_self_attention(lengths=(5, 9, 1), shape=(2, 8), **options):
    x = C.sequence.input_variable(shape, needs_gradient=True)
    return C.sin(C.sequence.attention(x, C.cos(x), C.tanh(x), **options)), {x: ragged(lengths, shape)}


def build_cross_attention():
    x = C.sequence.input_variable((2, 8), needs_gradient=True)
    memory = C.sequence.input_variable((2, 8), needs_gradient=True, sequence_axis=C.Axis("memory"))
    feeds = {x: ragged([3, 2, 6], (2, 8)), memory: ragged([4, 7, 2], (2, 8), seed=1)}
    return C.sin(C.sequence.attention(x, memory, C.tanh(memory))), feeds


@pytest.mark.parametrize(
    "build_model",
    [build_self_attention, lambda: build_self_attention(causal=True), build_cross_attention],
    ids=["self", "causal", "cross"],
)
def test_values_and_gradients_match_xla_to_the_precision_of_bfloat16(build_model):
    model, feeds = build_model()
    with record_fallbacks() as fallbacks, jax.default_matmul_precision("default"):
        actual = compute_values_and_gradients(model, feeds, MIXED_BACKEND)
    expected = compute_values_and_gradients(model, feeds, BACKENDS["xla"])
    assert not fallbacks and np.abs(actual - expected).max() > 1e-4
    assert_allclose(actual, expected, atol=0.05, rtol=0.03)


@pytest.mark.parametrize(
    "backend, options, reason",
    [
        (KERNEL_BACKEND, {}, "got float32"),
        (MIXED_BACKEND, {"shape": (2, 6)}, "a multiple of 8"),
        (MIXED_BACKEND, {"window": 2}, "window"),
        (MIXED_BACKEND, {"lengths": [60, *[1] * 40]}, "too much memory"),
        (MIXED_BACKEND.make_transformable(), {}, "to_jax"),
    ],
)
def test_unsupported_attention_falls_back_with_its_reason(backend, options, reason):
    model, feeds = build_self_attention(**options)
    with record_fallbacks() as fallbacks:
        actual = compute_values_and_gradients(model, feeds, backend)
    assert reason in fallbacks[0]
    assert_allclose(actual, compute_values_and_gradients(model, feeds, BACKENDS["xla"]), atol=1e-5)
