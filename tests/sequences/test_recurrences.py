"""Recurrences as CNTK programs write them."""

import numpy as np

import cntk_layers as C
from tests.support import assert_sequences_close, ragged


def test_recurrence_with_two_states_returns_the_first_by_default():
    x = C.sequence.input_variable(2)
    model = C.layers.Recurrence(lambda total, product, step: (total + step, product * step), initial_state=(1, 1))(x)
    sequences = ragged([3, 1], 2)
    for actual, steps in zip(model.eval(sequences), sequences, strict=True):
        np.testing.assert_allclose(actual, 1 + steps.cumsum(axis=0), atol=1e-6)


def test_model_saved_with_an_unbound_placeholder_can_be_bound_after_loading(tmp_path):
    path = str(tmp_path / "running_sum.model")
    C.layers.Recurrence(C.plus)(C.placeholder(2, C.sequence.input_variable(2).dynamic_axes)).save(path)
    model = C.load_model(path)
    model.replace_placeholder(C.sequence.input_variable(2))
    sequences = ragged([2, 3], 2)
    for actual, steps in zip(model.eval(sequences), sequences, strict=True):
        np.testing.assert_allclose(actual, steps.cumsum(axis=0), atol=1e-6)


def test_recurrence_broadcasts_scalar_initial_state_over_free_dimension():
    counts = C.sequence.input_variable((C.FreeDimension, 3))
    state = C.placeholder()
    running_total = counts + C.sequence.past_value(state, initial_state=1)
    running_total.replace_placeholders({state: running_total.output})
    data = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    np.testing.assert_array_equal(running_total.eval({counts: [data]})[0], 1 + data.cumsum(axis=0))


def test_recurrent_layer_maps_over_a_free_dimension():
    cell, x = C.layers.GRU(2), C.sequence.input_variable((C.FreeDimension, 3), needs_gradient=True)
    fixed = C.sequence.input_variable((4, 3), needs_gradient=True)
    free_model, fixed_model = (C.layers.Recurrence(cell)(variable) for variable in (x, fixed))
    sequences = ragged([3, 1], (4, 3))
    assert_sequences_close(free_model.grad(sequences), fixed_model.grad(sequences))


def test_sequence_with_a_free_dimension_continues_in_the_next_minibatch():
    model = C.layers.Recurrence(C.plus, initial_state=1)(C.sequence.input_variable(C.FreeDimension))
    steps = np.ones((2, 3), np.float32)
    model.eval(([steps], [True]))
    np.testing.assert_array_equal(model.eval(([steps], [False]))[0], [[4] * 3, [5] * 3])
