"""Schedules and limits as CNTK programs give them."""

import itertools

import numpy as np

import cntk_layers as C


def test_schedule_uses_final_value_whose_count_is_zero():
    schedule = C.learning_parameter_schedule([(3, 0.5), (0, 0.125)], epoch_size=20)
    assert [schedule[index] for index in (59, 60, 900)] == [0.5, 0.125, 0.125]


def test_schedule_is_iterable():
    schedule = C.learning_parameter_schedule([0.5, 0.25], epoch_size=2)
    assert list(itertools.islice(schedule, 5)) == [0.5, 0.5, 0.25, 0.25, 0.25]


def test_rmsprop_without_upper_bound_keeps_parameters_finite():
    weights = C.parameter(init=np.float32([0, 0]))
    learner = C.rmsprop([weights], C.learning_parameter_schedule(0.01), 0.9, 10.0, 0.5, float("inf"), 0.01)
    for _ in range(60):
        learner.update({weights: np.float32([1, -2])}, 1)
    assert np.isfinite(weights.value).all()


def test_negative_momentum_is_accepted():
    weight = C.parameter(1, init=0)
    learner = C.momentum_sgd([weight], C.learning_parameter_schedule(1), C.momentum_schedule(-0.5), unit_gain=False)
    for _ in range(2):
        learner.update({weight: np.float32([1])}, 1)
    assert weight.value == -1.5
