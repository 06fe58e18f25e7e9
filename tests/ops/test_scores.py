"""Ops that normalise scores."""

import numpy as np

import cntk_layers as C


def test_log_softmax_is_accurate_for_large_logits():
    logits = C.input_variable(3)
    offsets = np.float32([0, -1, -3])
    expected = offsets - np.log(np.exp(offsets).sum())
    np.testing.assert_allclose(C.log_softmax(logits).eval({logits: [offsets + 250000]})[0], expected, atol=1e-5)
