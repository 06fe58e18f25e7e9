"""Logarithms of saturated probabilities keep their values and gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit, log_softmax, logsumexp

import cntk as C

LOGITS = np.array([[200.0, -150, 3], [-120, 20, 110], [0.5, -1, 0.25], [-200, -190, -180]])
LABELS = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0]])


def compute_binary_loss(z):
    return -LABELS * log_expit(z) - (1 - LABELS) * log_expit(-z)


def compute_binary_loss_of_softmax(z):
    log_complement = logsumexp(z[:, None], 2, 1 - np.eye(3)) - logsumexp(z, 1, keepdims=True)
    return -LABELS * log_softmax(z, 1) - (1 - LABELS) * log_complement


#: Each formula of logits and labels, and its value in NumPy.
CASES = {
    "sigmoid": (lambda z, y: C.log(C.sigmoid(z)), log_expit),
    "complement of an alias": (lambda z, y: C.log(1 - C.alias(C.sigmoid(z))), lambda z: log_expit(-z)),
    "softmax": (lambda z, y: C.log(C.softmax(z)) * y, lambda z: log_softmax(z, 1) * LABELS),
    "slice of softmax": (lambda z, y: C.log(C.softmax(z)[1]), lambda z: log_softmax(z, 1)[:, 1:2]),
    "labelled class": (
        lambda z, y: C.log(C.reduce_sum(C.softmax(z) * y)),
        lambda z: (log_softmax(z, 1) * LABELS).sum(1),
    ),
    "dot product with the labels": (
        lambda z, y: C.log(C.times_transpose(y, C.softmax(z))),
        lambda z: (log_softmax(z, 1) * LABELS).sum(1, keepdims=True),
    ),
    "softplus": (lambda z, y: C.log(1 + C.exp(z)), lambda z: np.logaddexp(0, z)),
    "sum of exponentials": (lambda z, y: C.log(C.reduce_sum(C.exp(z), 0)), lambda z: logsumexp(z, 1, keepdims=True)),
    "binary loss": (lambda z, y: C.binary_cross_entropy(C.sigmoid(z), y), compute_binary_loss),
    "binary loss of softmax": (lambda z, y: C.binary_cross_entropy(C.softmax(z), y), compute_binary_loss_of_softmax),
    "weighted binary loss": (
        lambda z, y: C.weighted_binary_cross_entropy(C.sigmoid(z), y, 1),
        lambda z: compute_binary_loss(z).sum(),
    ),
}
QUICK = ("softmax", "binary loss", "weighted binary loss")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_value_and_gradient_are_exact(name):
    build_formula, compute_expected = CASES[name]
    z, y = C.input_variable(3, needs_gradient=True), C.input_variable(3)
    model = build_formula(z, y)
    gradient, value = model.grad({z: LOGITS, y: LABELS}, [z], [model.output])
    assert_allclose(value, compute_expected(LOGITS), rtol=1e-5, atol=1e-6)
    steps = 1e-5 * np.eye(LOGITS.size).reshape(-1, *LOGITS.shape)
    slopes = [(compute_expected(LOGITS + step) - compute_expected(LOGITS - step)).sum() / 2e-5 for step in steps]
    assert_allclose(gradient.ravel(), slopes, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_binary_cross_entropy_of_a_saturated_sigmoid_has_a_gradient(dtype):
    logit, label = C.input_variable(1, dtype, needs_gradient=True), C.input_variable(1, dtype)
    loss = C.binary_cross_entropy(C.sigmoid(logit), label)
    np.testing.assert_allclose(loss.grad({logit: [[20.0]], label: [[0.0]]}, [logit]), [[1]], atol=1e-5)


def test_log_of_a_softmax_over_steps_is_exact():
    assert_allclose(C.log(C.sequence.softmax(C.sequence.input_variable(()))).eval([[0, 200]])[0], [-200, 0])


def test_a_masked_class_adds_nothing_to_the_entropy():
    z = C.input_variable(3, needs_gradient=True)
    entropy = -C.reduce_sum(C.softmax(z) * C.log(C.softmax(z)))
    gradient, value = entropy.grad([[0, 0, -np.inf]], [z], [entropy.output])
    assert_allclose(value, np.log(2), rtol=1e-6)
    assert_allclose(gradient, 0, atol=1e-6)


def test_a_margin_that_the_user_adds_is_kept():
    assert_allclose(C.log(C.sigmoid(C.input_variable(1)) + 1e-6).eval([[-200]]), np.log(1e-6), rtol=1e-6)
