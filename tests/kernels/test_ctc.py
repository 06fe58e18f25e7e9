"""The CTC kernel against XLA's loop."""

import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.backends.cpu.backend import CpuBackend
from tests.kernels.support import AVX2, AVX512
from tests.support import BACKENDS, compute_values_and_gradients, ragged


@pytest.mark.parametrize("target", [AVX2, pytest.param(AVX512, marks=pytest.mark.slow)])
def test_values_and_gradients_match_xla_at_the_edges_of_vectors(target, traced_kernels):
    logits = C.sequence.input_variable(7, needs_gradient=True)
    labels = C.sequence.input_variable((), sequence_axis=C.Axis("labels"))
    label_counts = [0, 1, 6, 7, 8, 14, 15, 16, 17, 30, 31, 32]
    transcripts = [(3 * abs(values.ravel())).clip(0, 5).astype(int) for values in ragged(label_counts, 1)]
    feeds = {logits: ragged([2 * count + 1 for count in label_counts], 7), labels: transcripts}
    model = C.sqrt(C.ctc_loss(logits, labels, blank=6))
    expected = compute_values_and_gradients(model, feeds, BACKENDS["xla"])
    assert not traced_kernels
    actual = compute_values_and_gradients(model, feeds, CpuBackend(target=target))
    assert "AlignLabels" in traced_kernels
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)
