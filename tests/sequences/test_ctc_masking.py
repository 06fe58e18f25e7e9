"""CTC with a class that is masked by a logit of -inf."""

import itertools

import numpy as np
import pytest

import cntk_layers as C
from tests.support import ragged


def enumerate_ctc(scores, labels, blank):
    """The loss and its gradient, from every alignment."""
    probabilities = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    steps, occupancy = np.arange(len(scores)), np.zeros(scores.shape)
    for path in itertools.product(range(scores.shape[1]), repeat=len(scores)):
        if [token for token, _ in itertools.groupby(path) if token != blank] == labels:
            occupancy[steps, path] += probabilities[steps, path].prod()
    likelihood = occupancy[0].sum()
    return -np.log(likelihood), probabilities - occupancy / likelihood


@pytest.mark.parametrize("labels", [[], [1, 1]], ids=["empty", "repeated"])
def test_ctc_loss_and_gradient_with_a_masked_class(labels):
    logits = C.sequence.input_variable(4, needs_gradient=True)
    targets = C.sequence.input_variable(4, sequence_axis=C.Axis("labels"))
    loss = C.forward_backward(C.labels_to_graph(targets), logits, blankTokenId=3)
    (scores,) = ragged([4], 4)
    scores[:, 2] = -np.inf
    expected_loss, expected_gradient = enumerate_ctc(scores, labels, blank=3)
    feed = {logits: [scores], targets: [2 * np.eye(4, dtype=np.float32)[labels]]}
    gradient, value = loss.grad(feed, [logits], [loss.output])
    np.testing.assert_allclose(value, expected_loss, rtol=1e-5)
    np.testing.assert_allclose(gradient[0], expected_gradient, atol=1e-5)
