"""Ops that iterate over time steps give the same results with static loop bounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from tests.support import BACKENDS, compute_values_and_gradients, ragged


@pytest.mark.slow
def test_ctc_and_edit_distance_match_the_reference_back_end():
    scores = C.sequence.input_variable(4, needs_gradient=True)
    labels = C.sequence.input_variable(4, sequence_axis=C.Axis("labels"))
    model = C.forward_backward(C.labels_to_graph(labels), scores, 3) + C.edit_distance_error(scores, labels)
    for frame_counts in ([9, 4, 7], [5, 6, 3]):
        feeds = {scores: ragged(frame_counts, 4), labels: [np.eye(4)[ids] for ids in ([0, 1, 1], [2], [1, 0])]}
        actual, expected = (compute_values_and_gradients(model, feeds, BACKENDS[name]) for name in ("gpu", "xla"))
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)
