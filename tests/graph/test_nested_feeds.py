"""Data for nested inputs, and nested results."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import cntk as C
from cntk import sequence as S
from tests.sequences.nested_cases import assert_nested_close

IDS = [[[2, 0], [], [1]], [], [[1]]]
VECTORS = [[np.eye(3)[word] for word in sentence] for sentence in IDS]


def map_words(function, sentences):
    return [[function(word) for word in sentence] for sentence in sentences]


@pytest.mark.parametrize(
    "data",
    [
        IDS,
        map_words(np.array, IDS),
        map_words(lambda word: [[token] for token in word], IDS),
        VECTORS,
        map_words(np.ndarray.tolist, VECTORS),
        map_words(scipy.sparse.csr_matrix, VECTORS),
        map_words(lambda word: scipy.sparse.csr_matrix(word) if len(word) else [], VECTORS),
    ],
)
def test_a_sparse_input_takes_ids_vectors_and_matrices(data):
    value = C.Value.create(S.input_variable(3, is_sparse=True, nested=True), data)
    assert value.is_sparse
    assert_nested_close(map_words(lambda word: word.toarray(), value.as_sequences()), VECTORS)


def test_a_value_pads_every_sequence_axis():
    x = S.input_variable(1, nested=True)
    value = (x + 1).eval(IDS, as_numpy=False)
    assert (len(value), value.shape) == (3, (3, 3, 2, 1))
    assert value.mask.tolist() == [[[2, 1], [0, 0], [2, 0]], [[0, 0]] * 3, [[2, 0], [0, 0], [0, 0]]]
    assert value.asarray()[0, :, :, 0].tolist() == [[3, 1], [0, 0], [2, 0]]
    assert map_words(lambda word: word.ravel().tolist(), C.asarray(value)) == [[[3, 1], [], [2]], [], [[2]]]
    assert_nested_close((x + 1).eval(value), jax.tree.map(lambda word: word + 1, value.as_sequences()))


def test_an_array_has_an_axis_for_each_dynamic_axis():
    array = np.arange(24.0).reshape(2, 3, 2, 2)
    assert_array_equal(C.Value.create(S.input_variable(2, nested=True), array).asarray(), array)


@pytest.mark.parametrize(
    ("is_sparse", "data", "message"),
    [
        (True, [[1, 2], [0]], "lists of lists of samples of shape \\(3,\\), or token ids for each item, got fewer"),
        (True, [[[[1, 2]], [[0, 1]]]], "got samples of shape \\(2,\\)"),
        (True, [[[[1, 2], [0]]]], "lists of lists of samples.* got samples of different shapes"),
        (True, [[[3]]], "ids are integers from 0 to 2, got 3"),
        (True, [["the", "cat"]], "expected numbers"),
        (True, [[["t", "h"]]], "expected numbers"),
        (True, C.Value.one_hot([[1, 2]], 3), "it has 2 sequence axes, but the Value has 1"),
        (False, [np.ones((2, 3))], "got samples of shape \\(\\)"),
        (False, [[np.ones((2, 3)), np.ones((2, 4))]], "got samples of different shapes"),
        (False, 5, "got a value of type int"),
        (False, [], "the minibatch is empty"),
    ],
)
def test_bad_data_names_the_input(is_sparse, data, message):
    x = S.input_variable(3, is_sparse=is_sparse, nested=True, name="characters")
    with pytest.raises(ValueError, match=f"cannot feed Input\\('characters'.*{message}"):
        (x + 1).eval(data)


@pytest.mark.parametrize("data", [IDS, VECTORS, "value"])
def test_a_flat_input_refuses_nested_data(data):
    data = C.Value.create(S.input_variable(3, nested=True), VECTORS) if data == "value" else data
    with pytest.raises(ValueError, match=r"cannot feed Input\('words'.*nested"):
        (S.input_variable(3, is_sparse=True, name="words") + 1).eval(data)


def test_untyped_nested_lists_are_refused_with_a_hint():
    with pytest.raises(ValueError, match="feed nested lists of ids directly"):
        C.Value.one_hot(IDS, 3)
    with pytest.raises(ValueError, match="pair the data with its type"):
        C.io.MinibatchSourceFromData({"characters": IDS})


def test_the_last_step_of_a_sparse_input_is_sparse():
    lasts = S.last(S.input_variable(3, is_sparse=True, nested=True)).eval(IDS)
    assert [each.toarray().tolist() for each in lasts] == [[[1, 0, 0], [0, 0, 0], [0, 1, 0]], [], [[0, 1, 0]]]


def test_backward_takes_a_nested_gradient():
    x = S.input_variable((), needs_gradient=True, nested=True)
    y = x * x
    state, _ = y.forward(IDS, keep_for_backward=[y.output])
    gradient = y.backward(state, [[[1, 1], [], [10]], [], [[100]]], [x])[x]
    assert map_words(np.ndarray.tolist, gradient) == [[[4, 0], [], [20]], [], [[200]]]
    with pytest.raises(ValueError, match="must have the shape and lengths"):
        y.backward(state, [[[1, 1], [10], []], [], [[100]]], [x])


def test_to_jax_gives_nested_lists():
    x = S.input_variable(3, nested=True)
    parameters, apply = (x * C.parameter(3, 2)).to_jax()
    expected = jax.tree.map(lambda word: 2 * word, VECTORS)
    assert_nested_close(jax.jit(apply)(parameters, VECTORS), expected)
    assert_nested_close(jax.jit(apply)(parameters, apply.pack(VECTORS)).unpack(), expected)
