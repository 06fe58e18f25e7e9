"""Matmuls with a packed weight, against NumPy and XLA's loop."""

import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.kernels.cpu.matmul.panels import multiply_panels, pack_panels
from tests.kernels.support import AVX2, AVX512, draw_normal
from tests.support import BACKENDS, compute_values_and_gradients, ragged


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
@pytest.mark.parametrize("lhs_shape, column_count", [((1, 1), 1), ((3, 37), 150), ((29, 300), 257), ((2, 5, 64), 32)])
def test_matmul_matches_numpy(target, lhs_shape, column_count):
    lhs, rhs = draw_normal(*lhs_shape), draw_normal(lhs_shape[-1], column_count)
    for panels in pack_panels(target, rhs), pack_panels(target, rhs.T.copy(), transpose=True):
        assert_allclose(multiply_panels(target, lhs, panels, column_count), lhs @ rhs, atol=1e-4)


def test_loop_without_a_loop_kernel_matches_xla(traced_kernels):
    x = C.sequence.input_variable(3)
    cell = C.layers.GRU(70)
    model = C.layers.Recurrence(lambda h, item: C.atan(cell(h, item)))(x)
    feeds = {x: ragged([5, 2, 9, 1, 7], 3)}
    expected = compute_values_and_gradients(model, feeds, BACKENDS["xla"])
    assert not traced_kernels
    actual = compute_values_and_gradients(model, feeds, BACKENDS["cpu"])
    assert "PanelMatmul" in traced_kernels
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
