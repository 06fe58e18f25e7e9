import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_matrix

import cntk_layers as C
from tests.ops.checks import normal, weighted_total

FIRST = np.array([[0, 2, 0, 0], [1, 0, -1, 3], [0, 0, 0, 0]], np.float32)
SECOND = np.eye(4, dtype=np.float32)[[1, 3, 0]]


def _model(is_sparse):
    a, b = (C.input_variable(4, is_sparse=is_sparse, name=name) for name in "ab")
    vector, matrix, wide = (C.parameter(init=normal(*shape, dtype=np.float32)) for shape in [(4,), (4, 4), (8, 2)])
    stacked = C.splice(a, b, axis=C.Axis.new_leading_axis())
    outputs = [
        a @ matrix,
        C.times_transpose(a, matrix),
        C.times_transpose(matrix, a),
        C.times_transpose(a, stacked),
        C.times(matrix[:, :2], stacked),
        C.times(a, vector),
        C.times(stacked, C.reshape(wide, (2, 4, 2))),
        C.splice(a, b) @ wide,
        C.splice(a, vector),
        C.reshape(stacked, (4, 2)),
        C.squeeze(C.expand_dims(a, -2)),
        a * matrix,
        vector[0] * a * b,
        C.element_select(C.reduce_max(a), a, b),
        C.element_select(a, b, vector),
        C.stop_gradient(a) + C.ones_like(b),
        C.cross_entropy_with_softmax(vector, a),
        C.cross_entropy_with_softmax(matrix[:2], stacked),
        C.cross_entropy_with_softmax(matrix[:2], stacked, axis=0),
        C.classification_error(vector, a),
        C.argmax(a) + C.reduce_sum(a) + C.tanh(a),
        C.splice(C.argmax(b), C.argmax(b * -1), C.argmax(b * 0), C.reduce_sum(stacked), C.reduce_sum(stacked, 0)),
    ]
    return C.combine(outputs), weighted_total(outputs), [vector, matrix, wide]


def test_sparse_operands_give_the_values_and_gradients_of_dense_ones():
    results = []
    for is_sparse, convert in ((False, np.asarray), (True, csr_matrix)):
        model, total, parameters = _model(is_sparse)
        gradients, values = total.grad({"a": convert(FIRST), "b": convert(SECOND)}, parameters, model.outputs)
        results.append([*(values[output] for output in model.outputs), *(gradients[p] for p in parameters)])
    for index, (expected, actual) in enumerate(zip(*results, strict=True)):
        assert_allclose(actual, expected, atol=1e-5, strict=True, err_msg=f"result {index}")


def test_operands_too_large_to_be_dense_stay_sparse():
    """Dense, these 4096 vectors would take 16 terabytes."""
    size, ids = 10**9, np.arange(4096, dtype=np.float32)
    index = C.input_variable(())
    vectors, others = C.one_hot(index, size), C.one_hot(C.floor(index / 2) * 2, size)
    chosen = C.element_select(C.less(index, 3), vectors * 5, C.stop_gradient(vectors))
    overlaps = C.times_transpose(C.splice(chosen, vectors), C.reshape(C.splice(others, others), (1, -1)))
    expected = np.stack([(ids % 2 == 0) * np.where(ids < 3, 6, 2), ids, np.where(ids < 3, 5, 1)], 1)
    assert_allclose(C.splice(overlaps, C.argmax(vectors), C.reduce_sum(chosen)).eval(ids), expected)


def test_outputs_that_are_declared_sparse_come_as_csr_matrices():
    index, x = C.input_variable(()), C.input_variable(2)
    assert C.one_hot(index, 3, sparse_output=True).eval([2, 0]).toarray().tolist() == [[0, 0, 1], [1, 0, 0]]
    assert_allclose(C.eye_like(x).eval(np.ones((3, 2), np.float32)).toarray(), np.eye(3, 2))


@pytest.mark.parametrize(
    "sum_steps",
    [
        pytest.param(lambda steps, mask: C.times(mask, steps), id="times"),  # CNTK 2.7 computes this case.
        pytest.param(lambda steps, mask: C.reduce_sum(steps, axis=0), id="reduce_sum"),
    ],
)
def test_unpacked_sparse_sequence_can_be_reduced_over_its_steps(sum_steps):
    words = C.sequence.input_variable(5, is_sparse=True)
    word_counts = sum_steps(*C.sequence.unpack(words, 0).outputs)
    actual = word_counts.eval({words: C.Value.one_hot([[1, 2, 2], [4, 0]], 5)})
    np.testing.assert_array_equal(actual.reshape(2, 5), [[0, 1, 2, 0, 0], [1, 0, 0, 0, 1]])
