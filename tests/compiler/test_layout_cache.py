"""Minibatches of known lengths are not planned again, unless their plans depend on more than lengths."""

import numpy as np
import pytest

import cntk as C
from cntk_layers.runtime import runner
from tests.support import ragged


@pytest.fixture
def plans(monkeypatch):
    plans, plan_minibatch = [], runner.plan_minibatch
    monkeypatch.setattr(runner, "plan_minibatch", lambda *args: plans.append(plan_minibatch(*args)) or plans[-1])
    return plans


def test_each_tuple_of_lengths_is_planned_once(plans):
    running_sum = C.layers.Recurrence(C.plus)(C.sequence.input_variable(2))
    for seed, lengths in enumerate([[4, 2], [2, 4], [3, 1]] * 3):
        sequences = ragged(lengths, 2, seed)
        for actual, sequence in zip(running_sum.eval(sequences), sequences, strict=True):
            np.testing.assert_allclose(actual, sequence.cumsum(0), atol=1e-6)
    assert len(plans) == 3


def test_known_lengths_can_continue_a_sequence():
    running_sum, ones = C.layers.Recurrence(C.plus)(C.sequence.input_variable(1)), [np.ones((2, 1), np.float32)]
    totals = [running_sum.eval((ones, [is_start]))[0][-1, 0] for is_start in (True, True, False, False, True)]
    assert totals == [2, 2, 4, 6, 2]


def test_lengths_that_depend_on_data_are_planned_in_every_call():
    x, threshold = C.sequence.input_variable(1), C.parameter((), 0)
    selected = C.sequence.gather(x, C.greater(x, threshold))
    for values, threshold.value, expected in ([1, -1, 3], 0, [1, 3]), ([-1, 2, 3], 0, [2, 3]), ([-1, 2, 3], 2, [3]):
        assert selected.eval([np.float32(values)[:, None]])[0].ravel().tolist() == expected
