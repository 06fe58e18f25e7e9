import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.compiler.ir.graph import Loop
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options, set_mixed_precision
from tests.support import assert_parameter_gradients_match_differences, assert_sequences_close, ragged


def loop_of(model):
    (loop,) = (
        item
        for item in Program(model.outputs, training=True, options=get_compile_options()).instructions
        if isinstance(item, Loop)
    )
    return loop


def test_only_the_state_product_of_an_lstm_stays_in_its_loop():
    model = C.layers.Recurrence(C.layers.LSTM(4))(C.sequence.input_variable(3))
    names = [step.op.name for step in loop_of(model).body]
    assert (names.count("Times"), names.count("Split"), names.count("Slice")) == (1, 1, 0)


def test_the_input_part_of_a_spliced_product_leaves_the_loop():
    with C.default_options(dtype=np.float64):
        x, dense = C.sequence.input_variable(3), C.layers.Dense(4, C.tanh, init_bias=0.1)
        model = C.layers.Recurrence(lambda h, x: dense(C.splice(h, x)))(x)
    data = ragged([4, 2, 6], 3)

    expected = []
    for steps in data:
        states = [np.zeros(4)]
        for step in steps:
            states.append(np.tanh(np.concatenate([states[-1], step]) @ dense.W.value + 0.1))
        expected.append(states[1:])
    assert_sequences_close(model.eval(data), expected)
    assert_parameter_gradients_match_differences(model, {x: data})
    assert [step.inputs[1].shape for step in loop_of(model).body if step.op.name == "Times"] == [(4, 4)]


def test_a_delayed_sparse_sequence_keeps_its_start_symbol_and_its_carry():
    table = np.arange(12, dtype=np.float32).reshape(6, 2)
    words = C.sequence.input_variable(6, is_sparse=True)
    model = C.times(C.sequence.past_value(words, C.constant(np.eye(6, dtype=np.float32)[5])), table)

    assert_sequences_close(model.eval(C.Value.one_hot([[1, 2], [3]], 6)), [table[[5, 1]], table[[5]]])
    continued = model.eval(({words: C.Value.one_hot([[0, 4], [4]], 6)}, [False, True]))
    assert_sequences_close(continued, [table[[2, 0]], table[[5]]])


@pytest.fixture
def mixed_precision():
    yield set_mixed_precision
    set_mixed_precision(False)


def test_mixed_precision_is_close_but_not_equal_and_keeps_float32_outside(mixed_precision):
    x = C.sequence.input_variable(8)
    model = C.layers.Dense(3)(C.layers.Recurrence(C.layers.LSTM(8))(x))
    feeds = {x: ragged([5, 3], 8)}
    exact = model.grad(feeds, model.parameters)

    mixed_precision(True)
    rounded = model.grad(feeds, model.parameters)

    for parameter, gradient in rounded.items():
        assert gradient.dtype == np.float32
        assert_allclose(gradient, exact[parameter], atol=0.03 * np.abs(exact[parameter]).max())
    assert any((rounded[parameter] != exact[parameter]).any() for parameter in exact)
