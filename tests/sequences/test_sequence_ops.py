import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

import cntk as C
from tests.support import assert_sequences_close, ragged

S = C.sequence


def shifted(x, steps):
    return np.concatenate([np.full((steps, 2), 7), x])[: len(x)]


#: An op on a sequence of pairs, and the same for one sequence in NumPy.
PAIRS = [
    (lambda x: S.past_value(x, 7, 2), lambda x: shifted(x, 2)),
    (lambda x: S.future_value(x, 7), lambda x: shifted(x[::-1], 1)[::-1]),
    (lambda x: S.slice(x, 1, -1), lambda x: x[1:-1]),
    (lambda x: S.slice(x, -3, 2), lambda x: x[-3:2]),
    (lambda x: S.gather(x, C.greater(x[0], 0)), lambda x: x[x[:, 0] > 0]),
    (lambda x: S.scatter(S.gather(x, C.less(x[1], 0)), C.less(x[1], 0)), lambda x: x * (x[:, 1:] < 0)),
    (S.softmax, lambda x: softmax(x, 0) if len(x) else x),
    (lambda x: x * S.reduce_sum(x) + S.positions(x), lambda x: x * x.sum(0) + np.c_[: len(x)]),
    (lambda x: C.to_sequence_like(S.unpack(x, 0, True) + 1, x), lambda x: x + 1),
]


@pytest.fixture(scope="module")
def all_ops():
    x = S.input_variable(2)
    model = C.combine([op(x) for op, _ in PAIRS])
    model.eval([np.abs(own) * [1, -1] for own in ragged([7, 6, 6, 5], 2)])
    return model


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.integers(0, 9))
def test_a_result_never_depends_on_other_sequences(all_ops, lengths, seed):
    data = ragged(lengths, 2, seed)
    values = all_ops.eval(data)
    for output, (_, expected) in zip(all_ops.outputs, PAIRS, strict=True):
        assert_sequences_close(values[output], [expected(own) for own in data])


def test_empty_sequences_leave_gradients_finite():
    x, scale = S.input_variable(2), C.parameter(2, init=1)
    model = S.reduce_sum(S.softmax(x * scale) * x)
    data = ragged([0, 3, 0, 2, 0], 2)
    assert_allclose(model.grad(data, [scale]), model.grad([data[1], data[3]], [scale]), rtol=1e-5)


def test_one_selecting_layer_can_be_applied_twice():
    above_the_first = C.Function(lambda x: S.gather(x, C.greater(x, S.first(x))))
    model = above_the_first(above_the_first(S.input_variable(())))
    assert_sequences_close(model.eval([[1, 3, 0, 2, 5], [0, 1, 2, 3]]), [[5], [2, 3]])


def test_a_continued_sequence_has_no_first_step():
    x = S.input_variable(())
    model = S.is_first(x) * 10 + S.positions(x)
    model.eval({x: ([[0, 0], [0]], [True, True])})
    assert_sequences_close(model.eval({x: ([[0, 0], [0, 0]], [False, True])}), [[2, 3], [10, 1]])


def test_sparse_steps_are_never_made_dense():
    size = 2**30
    x = S.input_variable(size, is_sparse=True)
    model = S.last(S.slice(S.past_value(x, time_step=2), -2, 0))
    assert model.eval(C.Value.one_hot([[5, size - 1, 6, 7], [8]], size)).indices.tolist() == [size - 1]
    continued = model.eval({x: (C.Value.one_hot([[1], [2, 3]], size), [False, False])})
    assert continued.indices.tolist() == [6, 8]


def test_the_sum_of_sparse_steps_counts_them():
    counts = S.reduce_sum(S.input_variable(3, is_sparse=True))
    assert_allclose(counts.eval(C.Value.one_hot([[0, 2, 2], [1]], 3)), [[1, 0, 2], [0, 1, 0]])


def test_a_free_axis_becomes_a_sequence():
    x, lengths = C.input_variable((C.FreeDimension, 1)), C.input_variable(())
    data = np.arange(6, dtype=np.float32).reshape(2, 3, 1)
    assert_sequences_close(C.to_sequence(x).eval(data), data)
    cut = C.to_sequence(x, lengths)
    assert_sequences_close(cut.eval({x: data, lengths: [0, 2]}), [data[0, :0], data[1, :2]])
    with pytest.raises(ValueError, match="4 steps"):
        cut.eval({x: data, lengths: [4, 2]})


@pytest.mark.parametrize(
    ("op", "data", "error", "message"),
    [
        (S.last, [[1], []], RuntimeError, "sequence 1 of the minibatch is empty"),
        (lambda x: S.slice(x, 1, 2), [[1], [1, 2]], RuntimeError, "sequence 0 of the minibatch is empty"),
        (S.first, ([[1], [2]], [True, False]), RuntimeError, "sequence 1 continues"),
        (S.where, [[np.nan]], RuntimeError, "not finite"),
        (S.where, [[1e12]], RuntimeError, "how often each step repeats"),
        (lambda x: S.scatter(x, x), [[1, 0]], ValueError, "room for 1"),
        (lambda x: S.gather(x, x, (0, 1)), [[1, 1]], RuntimeError, "exactly one step"),
        (lambda x: S.past_value(x, x, 3), [[1, 2]], ValueError, "needs 1 or at least 3"),
    ],
)
def test_impossible_lengths_are_named(op, data, error, message):
    x = S.input_variable(())
    with pytest.raises(error, match=message):
        op(x).eval({x: data})


@pytest.mark.parametrize(
    ("op", "error"),
    [(S.past_value, RuntimeError), (S.is_last, RuntimeError), (S.first, RuntimeError), (S.reduce_max, ValueError)],
)
def test_a_missing_sequence_axis_names_the_fix(op, error):
    with pytest.raises(error, match="sequence.input_variable"):
        op(C.input_variable(2))


def test_gather_takes_a_sequence_of_other_lengths_than_its_condition(tmp_path):
    x, condition = S.input_variable((), name="x"), S.input_variable((), sequence_axis=C.Axis("flags"), name="flags")
    model, flags = S.gather(x, condition), [[1, 1, 0], [0, 1, 0]]
    model.save(tmp_path / "gather.model")
    for function in (model, C.load_model(tmp_path / "gather.model")):
        selected = function.eval({"x": [[1, 2], [3, 4, 5, 6]], "flags": flags})
        assert [steps.tolist() for steps in selected] == [[1, 2], [4]]
    with pytest.raises(ValueError, match="past the end of sequence 1, of 1 steps"):
        model.eval({x: [[1, 2], [3]], condition: flags})
