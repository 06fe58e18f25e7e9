import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit, log_softmax, xlogy

import cntk as C
from tests.formats.onnx_runtime import assert_export_matches_eval
from tests.formats.test_exchange import save_and_load
from tests.ops.checks import assert_gradients

LOGITS, LABELS = C.input_variable(3, name="logits"), C.input_variable(3, name="labels")
LOSSES = C.combine(
    C.binary_cross_entropy_with_logits(LOGITS, LABELS),
    C.binary_cross_entropy_with_logits(LOGITS, LABELS, pos_weight=[1, 2, 5]),
    C.focal_loss_with_logits(LOGITS, LABELS),
    C.focal_loss_with_logits(LOGITS, LABELS, gamma=0.5, alpha=0.25),
    C.kl_divergence_with_softmax(LOGITS, LABELS),
)


def compute_expected(logits, labels):
    positive, negative = -labels * log_expit(logits), -(1 - labels) * log_expit(-logits)
    error_probability = labels * expit(-logits) + (1 - labels) * expit(logits)
    return [
        positive + negative,
        positive * [1, 2, 5] + negative,
        error_probability**2 * (positive + negative),
        error_probability**0.5 * (positive + negative) * (0.25 * labels + 0.75 * (1 - labels)),
        (xlogy(labels, labels) - labels * log_softmax(logits, -1)).sum(-1, keepdims=True),
    ]


def draw_vectors(elements):
    return st.lists(elements, min_size=3, max_size=3).map(lambda values: np.float32([values]))


@given(
    logits=draw_vectors(st.floats(-20, 20) | st.sampled_from([-1e30, -200, 200, 1e30])),
    labels=draw_vectors(st.sampled_from([0, 0.3, 1])),
)
def test_values_match_numpy(logits, labels):
    results = LOSSES.eval({LOGITS: logits, LABELS: labels})
    for output, expected in zip(LOSSES.outputs, compute_expected(np.float64(logits), np.float64(labels)), strict=True):
        assert_allclose(results[output], expected, rtol=1e-4, atol=1e-6)


def test_gradients_survive_extreme_logits():
    logits, labels = [-1e4, 0, 1e4, -1e4, 1e4], [1, 1, 0, 0, 1]
    focal_slope = -(0.5**0.5) * (0.5 + 0.25 * np.log(2))
    assert_gradients(
        [
            (lambda z: C.binary_cross_entropy_with_logits(z, labels), logits, [-1, -0.5, 1, 0, 0]),
            (lambda z: C.focal_loss_with_logits(z, labels, gamma=0.5), logits, [-1, focal_slope, 1, 0, 0]),
            (lambda z: C.kl_divergence_with_softmax(z, [0.25, 0.75, 0]), [1e4, -1e4, 0], [0.75, -0.75, 0]),
        ]
    )


@pytest.mark.slow
def test_losses_save_and_export(tmp_path):
    logits, labels = np.float32([[-200, 0.5, 200], [3, -2, 200]]), np.float32([[1, 0.3, 0], [0, 0, 1]])
    assert_export_matches_eval(LOSSES, {LOGITS: logits, LABELS: labels}, tmp_path / "losses.onnx")
    loaded = save_and_load(LOSSES)
    results = loaded.eval({"logits": logits, "labels": labels})
    for output, expected in zip(loaded.outputs, compute_expected(np.float64(logits), labels), strict=True):
        assert_allclose(results[output], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("option", "value"), [("gamma", -1), ("alpha", 2)])
def test_focal_loss_checks_its_options(option, value):
    with pytest.raises(ValueError, match=f"{option} must be .*got {value}"):
        C.focal_loss_with_logits(LOGITS, LABELS, **{option: value})


def test_metrics_read_a_single_output_as_a_logit():
    logits, labels = np.float32([[-0.2], [0.2], [0.3], [2]]), np.float32([[0], [1], [1], [0]])
    model = C.input_variable(1) * C.parameter(1, 1)
    loss = functools.partial(C.binary_cross_entropy_with_logits, pos_weight=2)
    scores = model.evaluate((logits, labels), loss=loss, metrics=["accuracy", "recall"])
    assert (scores["accuracy"], scores["recall"]) == (0.75, 1)


@pytest.mark.slow
def test_fit_smooths_each_of_several_labels_towards_one_half():
    logits, labels = np.float32([[1, -2, 3]]), np.float32([[1, 1, 0]])
    model = C.input_variable(3) * C.parameter(1, 1)
    optimizer = C.sgd(model.parameters, 0.1)
    history = model.fit(
        (logits, labels), loss=C.binary_cross_entropy_with_logits, optimizer=optimizer, label_smoothing=0.2, verbose=0
    )
    assert_allclose(history["loss"][0], compute_expected(logits, 0.8 * labels + 0.1)[0].sum(), rtol=1e-5)
