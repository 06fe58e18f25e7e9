"""The attention kernels against XLA's batched matmuls."""

import dataclasses

import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.backends.cpu.backend import CpuBackend
from tests.kernels.support import AVX2, AVX512
from tests.support import BACKENDS, compute_values_and_gradients, ragged


@pytest.mark.parametrize(
    "kind, target",
    [("causal", AVX2), ("causal", AVX512), ("cross", AVX2), ("one_query", dataclasses.replace(AVX512, core_count=1))],
)
def test_values_and_gradients_match_xla(kind, target, traced_kernels):
    options, lengths = {"needs_gradient": True}, [101, 0, 5, 48, 49, 1]
    keys, values = (C.sequence.input_variable((3, size), **options) for size in (21, 35))
    if kind == "one_query":
        queries, data = C.input_variable((3, 21), **options), ragged([6], (3, 21))[0]
    else:
        axis = C.Axis("queries") if kind == "cross" else C.Axis.default_dynamic_axis()
        queries = C.sequence.input_variable((3, 21), sequence_axis=axis, **options)
        data = ragged(lengths if kind == "causal" else [3, 4, 0, 100, 7, 50], (3, 21))
    feeds = {queries: data, keys: ragged(lengths, (3, 21), 1), values: ragged(lengths, (3, 35), 2)}
    model = C.sin(C.sequence.attention(queries / 3, keys, values, causal=kind == "causal"))
    expected = compute_values_and_gradients(model, feeds, BACKENDS["xla"])
    assert not traced_kernels
    actual = compute_values_and_gradients(model, feeds, CpuBackend(target=target))
    assert "AttentionBackward" in traced_kernels
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=False)
