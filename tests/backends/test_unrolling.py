"""Loops that run several time steps in an iteration, against the plain ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.compiler.batching.layouts import LayoutSize, compute_row_order
from cntk_layers.layers import GRU, LSTM, AttentionModel, Recurrence
from tests.support import BACKENDS, compute_values_and_gradients, mark_slow_except, ragged

LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=7).filter(any)


@settings(max_examples=300)
@given(lengths=LENGTHS, slot_count=st.integers(1, 6), unroll=st.integers(2, 8), backwards=st.booleans())
def test_a_row_follows_its_predecessor_directly_or_in_a_later_iteration(lengths, slot_count, unroll, backwards):
    lengths = np.array(lengths)
    starts, sequence = lengths.cumsum() - lengths, np.arange(len(lengths)).repeat(lengths)
    step = np.arange(lengths.sum()) - starts[sequence]
    steps = LayoutSize(lengths.sum(), lengths).required_capacity.count_time_steps(slot_count, unroll)
    slot, time = np.divmod(np.argsort(compute_row_order(starts, lengths, sequence, step, steps)), steps)
    iteration = (steps - 1 - time if backwards else time) // unroll
    is_next = (np.diff(slot) == 0) & (np.diff(time) == 1)
    is_later = np.diff(iteration) < 0 if backwards else np.diff(iteration) > 0
    assert slot.max() < slot_count and steps <= lengths.sum()
    assert (is_next | is_later)[step[1:] > 0].all()


def make_attention_decoder(x):
    encoded, attention, cell = Recurrence(GRU(4))(x), AttentionModel(3), GRU(4)
    return Recurrence(lambda h, item: cell(h, C.splice(item, attention(encoded, h))))(x)


def make_long_delay(x):
    state = C.placeholder()
    model = C.tanh(x + C.sequence.past_value(state, 0.5, time_step=2) * C.parameter(3, init=C.normal(1)))
    return model.replace_placeholders({state: model.output})


MODELS = {
    "lstm": lambda x: Recurrence(LSTM(4), initial_state=C.parameter(4, init=C.normal(1)))(x),
    "backward_gru": lambda x: Recurrence(GRU(4), go_backwards=True)(x),
    "infinite_at_zero": lambda x: Recurrence(lambda h, item: C.log(h) ** 2 + C.exp(item / 9), initial_state=1)(x),
    "attention": make_attention_decoder,
    "long_delay": make_long_delay,
}


@pytest.mark.parametrize("name", mark_slow_except(MODELS, "lstm", "long_delay"))
def test_values_and_gradients_match_the_plain_loop(name):
    x = C.sequence.input_variable(3, needs_gradient=True)
    model = MODELS[name](x)
    for lengths in ([9, 8, 9, 7, 9, 6, 5], [5, 9, 1, 8, 7, 3], [2], [1, 1, 2, 9], [4, 4, 4], [7, 7, 6, 7, 5, 7, 7]):
        feeds = {x: ragged(lengths, 3)}
        actual = compute_values_and_gradients(model, feeds, GpuBackend(max_unroll_factor=4))
        expected = compute_values_and_gradients(model, feeds, BACKENDS["xla"])
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)
