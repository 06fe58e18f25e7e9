"""Batch normalisation: its running statistics, modes and options."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk.layers import BatchNormalization
from tests.support import ragged


def train_forward(model, data):
    return model.forward({model.arguments[0]: data}, keep_for_backward=model.outputs)[1][model.output]


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * 2 + 1


@pytest.mark.parametrize(("time_constant", "weight"), [(10, 1 - np.exp(-0.3)), (0, 1), (np.inf, 0), (-1, 3 / 7)])
def test_running_statistics(time_constant, weight):
    model = BatchNormalization(1, normalization_time_constant=time_constant)(C.input_variable((2, 3)))
    first, second = draw(4, 2, 3), draw(3, 2, 3)
    train_forward(model, first)
    train_forward(model, second)
    mean = (1 - weight) * first.mean((0, 2)) + weight * second.mean((0, 2))
    variance = (1 - weight) * first.var((0, 2), ddof=1) + weight * second.var((0, 2), ddof=1)
    assert_allclose(model.eval(first), (first - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5), atol=1e-5)
    assert model.aggregate_count.value == 7


def test_only_real_steps_count():
    model, data = BatchNormalization()(C.sequence.input_variable(2)), ragged([3, 1, 7], 2)
    steps = np.concatenate(data)
    expected = (steps - steps.mean(0)) / np.sqrt(steps.var(0) + 1e-5)
    assert_allclose(np.concatenate(train_forward(model, data)), expected, atol=1e-5)
    assert model.aggregate_count.value == 11


def test_a_single_value_leaves_the_variance_alone():
    model = BatchNormalization(normalization_time_constant=0)(C.input_variable(2))
    model.aggregate_variance.value = np.float32([3, 4])
    train_forward(model, draw(1, 2))
    assert_array_equal(model.aggregate_variance.value, [3, 4])


def test_a_frozen_layer_uses_and_keeps_its_running_statistics():
    model = BatchNormalization()(C.input_variable(2, needs_gradient=True))
    train_forward(model, draw(4, 2))
    frozen = model.clone("freeze")
    assert_allclose(train_forward(frozen, draw(5, 2)), model.eval(draw(5, 2)), atol=1e-6)
    assert frozen.aggregate_count.value == 4


def test_a_constant_scale_and_bias_do_not_freeze():
    ones, zeros, mean, variance = (C.constant(value, 2) for value in (1, 0, 0, 0))
    model = C.batch_normalization(C.input_variable(2, needs_gradient=True), ones, zeros, mean, variance, False)
    assert_allclose(train_forward(model, draw(4, 2)).mean(0), 0, atol=1e-6)
    assert_allclose(mean.value, draw(4, 2).mean(0), atol=1e-6)


def test_a_layer_that_is_applied_twice_counts_both_inputs():
    x, layer, data = C.input_variable(2), BatchNormalization(normalization_time_constant=-1), draw(4, 2)
    train_forward(layer(x) + layer(x + 2), data)
    assert layer.aggregate_count.value == 8
    assert_allclose(layer.aggregate_mean.value, data.mean(0) + 1, atol=1e-6)


def test_blending_mixes_in_the_running_statistics():
    model, first, second = BatchNormalization(blend_time_constant=9)(C.input_variable(2)), draw(4, 2), draw(3, 2)
    train_forward(model, first)
    mean = 0.75 * first.mean(0) + 0.25 * second.mean(0)
    variance = 0.75 * first.var(0, ddof=1) + 0.25 * second.var(0)
    assert_allclose(train_forward(model, second), (second - mean) / np.sqrt(variance + 1e-5), atol=1e-5)


@pytest.mark.parametrize(("disabled", "scale"), [(True, 1), (False, 0.9)])
def test_disable_regularization(disabled, scale):
    model = BatchNormalization(disable_regularization=disabled)(C.input_variable(2))
    learner = C.sgd(model.parameters, 0.1, l2_regularization_weight=1)
    C.Trainer(model, (C.reduce_sum(model) * 0, None), [learner]).train_minibatch({model.arguments[0]: draw(4, 2)})
    assert_allclose(model.scale.value, scale, rtol=1e-6)


def test_half_precision_keeps_its_statistics_in_single():
    with C.default_options(dtype=np.float16):
        model = BatchNormalization(1)(C.input_variable((2, 3)))
    data = (draw(4, 2, 3) * 200).astype(np.float16)
    assert train_forward(model, data).dtype == np.float16
    assert_allclose(model.aggregate_variance.value, data.astype(float).var((0, 2), ddof=1), rtol=1e-4)
