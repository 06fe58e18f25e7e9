import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.compiler.batching.layouts import compute_row_order
from tests.support import assert_parameter_gradients_match_differences, assert_sequences_close, ragged

LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=7)


def numpy_lstm(cell, steps):
    h = c = np.zeros(cell.H.shape[0])
    outputs = np.zeros((len(steps), len(h)))
    for t, x in enumerate(steps):
        i, g, f, o = np.split(cell.b.value + x @ cell.W.value + h @ cell.H.value, 4)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = outputs[t] = np.tanh(c) / (1 + np.exp(-o))
    return outputs


@pytest.fixture(scope="module", params=[False, True], ids=["forwards", "backwards"])
def tagger(request):
    cell = C.layers.LSTM(4)
    model = C.layers.Recurrence(cell, go_backwards=request.param)(C.sequence.input_variable(3))
    model.eval(ragged([9] * 7, 3))
    return cell, model, -1 if request.param else 1


@given(lengths=LENGTHS)
def test_a_sequence_does_not_depend_on_its_minibatch(tagger, lengths):
    cell, model, direction = tagger
    data = ragged(lengths, 3)
    assert_sequences_close(model.eval(data), [numpy_lstm(cell, s[::direction])[::direction] for s in data])


@given(lengths=LENGTHS.filter(any), slot_count=st.integers(1, 6))
def test_slot_count_run_every_row_once_and_after_its_predecessor(lengths, slot_count):
    lengths = np.array(lengths)
    starts, sequence = lengths.cumsum() - lengths, np.arange(len(lengths)).repeat(lengths)
    step = np.arange(lengths.sum()) - starts[sequence]
    steps = max(lengths.max(), -(-lengths.sum() // slot_count))
    order = compute_row_order(starts, lengths, sequence, step, steps)
    assert sorted(order) == list(range(lengths.sum()))
    time = np.argsort(order) % steps
    assert (np.diff(time)[step[1:] > 0] > 0).all()


@pytest.mark.parametrize("go_backwards", [False, True])
def test_lstm_gradients_match_finite_differences(go_backwards):
    with C.default_options(dtype=np.float64):
        x = C.sequence.input_variable(3)
        start = C.parameter(5, init=C.normal(1))
        lstm = C.layers.Recurrence(C.layers.LSTM(5), go_backwards, initial_state=start)
        model = C.layers.Sequential([C.layers.Dense(2), lstm, C.layers.Dense(2, C.tanh)])(x)
    assert_parameter_gradients_match_differences(model, {x: ragged([4, 1, 7, 0, 3, 5], 3)})


def test_a_handwritten_loop_with_two_delays_and_a_value_for_each_sequence():
    with C.default_options(dtype=np.float64):
        x = C.sequence.input_variable(3)
        weights, gain = C.parameter((3, 3), init=C.normal(0.5)), C.parameter(3, init=C.normal(1))
    context = C.sequence.last(x) * gain
    state = C.placeholder()
    recent, older = C.sequence.past_value(state, context), C.sequence.past_value(state, 0.5, time_step=3)
    model = C.tanh(x + recent @ weights + older * gain * C.sequence.broadcast_as(context, x))
    model.replace_placeholders({state: model.output})
    data = ragged([5, 2, 8, 4], 3)

    expected = []
    for steps in data:
        own, states = steps[-1] * gain.value, []
        for t, step in enumerate(steps):
            before = states[-1] if t else own
            states.append(np.tanh(step + before @ weights.value + (states[-3] if t > 2 else 0.5) * gain.value * own))
        expected.append(np.array(states))
    assert_sequences_close(model.eval(data), expected)
    assert_parameter_gradients_match_differences(model, {x: data})


@pytest.mark.parametrize("time_step", [1, 3])
def test_start_flags_continue_each_sequence_from_its_own_last_step(time_step):
    x = C.sequence.input_variable(2)
    state = C.placeholder()
    model = C.tanh(x + C.sequence.past_value(state, 0.3, time_step))
    model.replace_placeholders({state: model.output})
    whole = ragged([7, 6, 4], 2)
    expected = model.eval(whole)

    model.eval([whole[0][:5], whole[1][:2], whole[1][:3]])
    rest = model.eval(({x: [whole[0][5:], whole[1][2:], whole[2]]}, [False, False, True]))

    assert_sequences_close(rest, [expected[0][5:], expected[1][2:], expected[2]])


def test_new_sequence_axes_and_unpacking():
    x = C.sequence.input_variable(())
    picked = C.sequence.where(C.relu(x))
    assert_sequences_close(picked.eval([[0, 1, 2], [-1], [0.5, 0.5, 0.5]]), [[1, 2, 2], [], [0, 2]])
    assert_allclose(C.sequence.unpack(picked, -1, True).eval([[0, 1, 2], [1]]), [[1, 2, 2], [0, -1, -1]])
