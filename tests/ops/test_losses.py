import numpy as np
from numpy.testing import assert_allclose
from scipy import special

import cntk_layers as C
from tests.ops.checks import assert_values, normal, weighted_total
from tests.support import assert_parameter_gradients_match_differences

SCORES = normal(4, 2, 3)
LABELS = np.eye(3)[[[0, 2], [1, 1], [2, 0], [1, 2]]]


def test_values_match_their_formulas():
    z, y = C.input_variable((2, 3), np.float64), C.input_variable((2, 3), np.float64)
    p = special.expit(SCORES)
    wrong = SCORES.argmax(-1) != LABELS.argmax(-1)
    norms = np.sqrt((SCORES**2).sum((1, 2)) * 2)
    hits, predicted = (p * LABELS).sum((1, 2)), p.sum((1, 2))
    top_two = np.argsort(-SCORES[:, 0])[:, :2]
    cases = [
        (C.cross_entropy_with_softmax(z, y), -(LABELS * special.log_softmax(SCORES, 2)).sum(2, keepdims=True)),
        (C.cross_entropy_with_softmax(z, y, 0), -(LABELS * special.log_softmax(SCORES, 1)).sum(1, keepdims=True)),
        (C.cross_entropy_with_softmax(z, y, None), -(LABELS * special.log_softmax(SCORES, (1, 2))).sum((1, 2))),
        (C.cross_entropy_with_softmax(z, y * 0), np.zeros((4, 2, 1))),
        (C.squared_error(z, y), ((SCORES - LABELS) ** 2).sum((1, 2))),
        (C.binary_cross_entropy(C.sigmoid(z), y), -np.log(np.where(LABELS, p, 1 - p) + 1e-6)),
        (C.cosine_distance(z, y), (SCORES * LABELS).sum((1, 2)) / norms),
        (C.fmeasure(C.sigmoid(z), y, beta=2), 1 - 5 * hits / (4 * 2 + predicted)),
        (C.classification_error(z, y), wrong[..., None]),
        (C.classification_error(z, y, axis=1), wrong.mean(1)),
        (C.classification_error(z[0], y[0], topN=2), (top_two != LABELS[:, 0].argmax(-1)[:, None]).all(1).sum()),
    ]
    assert_values(cases, {z: SCORES, y: LABELS})


def test_gradients_match_differences():
    losses = [C.cross_entropy_with_softmax, C.squared_error, C.binary_cross_entropy, C.cosine_distance, C.fmeasure]
    outputs = [loss(*(C.parameter(init=special.expit(sample)) for sample in SCORES[:2])) for loss in losses]
    assert_parameter_gradients_match_differences(weighted_total(outputs), {})


def test_ties_go_to_the_first_class_and_soft_labels_give_fractions():
    assert_values(
        [
            (C.classification_error([2, 2, 0], [0.25, 0.75, 0]), [0.75]),
            (C.classification_error([2, 2, 0], [1, 0, 0], axis=0), 1),
            (C.classification_error([2, 0, -0.0, 0], [0, 0, 0, 1], topN=3), 1),
            (C.cross_entropy_with_softmax([1000, 0], [0, 1]), [1000]),
        ]
    )


def test_weighted_binary_cross_entropy_scales_its_value_but_not_its_gradient():
    p, y, w = C.input_variable(1, needs_gradient=True), C.input_variable(1), C.input_variable(1)
    loss = C.weighted_binary_cross_entropy(p, y, w)
    gradient, value = loss.grad({p: [[0.2], [0.7]], y: [[0], [1]], w: [[2], [3]]}, [p], [loss.output])
    assert_allclose(value, -(2 * np.log(0.8) + 3 * np.log(0.7)) / 2.5, rtol=1e-6)
    assert_allclose(gradient, [[2 / 0.8], [-3 / 0.7]], rtol=1e-6)
