"""Every form of data that an input takes, and `Value` and `NDArrayView`."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import cntk_layers as C
from cntk_layers.values.feeds import bind_feeds

A = np.arange(6, dtype=np.float32).reshape(2, 3)
CSR = scipy.sparse.csr_matrix(A)
EYE = np.eye(3)
X, S = C.input_variable(3, name="x"), C.sequence.input_variable(3)
SPARSE_X, SPARSE_S = C.input_variable(3, is_sparse=True), C.sequence.input_variable(3, is_sparse=True)


@pytest.mark.parametrize(
    ("variable", "data", "rows", "lengths"),
    [
        (X, A, A, None),
        (X, A.astype(int).tolist(), A, None),
        (X, A[0], A[:1], None),
        (X, A[:, None], A, None),
        (X, [A[:1], A[1:]], A, None),
        (X, iter(A), A, None),
        (X, CSR, A, None),
        (X, C.Value(A), A, None),
        (X, C.NDArrayView.from_dense(A), A, None),
        (S, A, A, [2]),
        (S, list(A), A, [1, 1]),
        (S, [A, A[0]], A[[0, 1, 0]], [2, 1]),
        (S, [[], A], A, [0, 2]),
        (S, np.stack([A, A]), A[[0, 1, 0, 1]], [2, 2]),
        (S, (A, A), A[[0, 1, 0, 1]], [2, 2]),
        (C.sequence.input_variable(1), [[1, 2], [3]], [[1], [2], [3]], [2, 1]),
        (C.sequence.input_variable(()), [[1, 2], [3]], [1, 2, 3], [2, 1]),
        (C.input_variable(()), [[1], [2]], [1, 2], None),
        (C.input_variable((C.FreeDimension, 3)), A, [A], None),
        (SPARSE_X, A, A, None),
        (SPARSE_X, [CSR[0], CSR[1]], A, None),
        (SPARSE_X, np.array([2, 0]), EYE[[2, 0]], None),
        (SPARSE_X, [[2], [0]], EYE[[2, 0]], None),
        (SPARSE_S, [[2, 0], [1]], EYE[[2, 0, 1]], [2, 1]),
        (SPARSE_S, CSR.tocoo(), A, [2]),
        (SPARSE_S, C.Value.one_hot([[C.Value.ONE_HOT_SKIP, 1]], 3), [[0, 0, 0], [0, 1, 0]], [2]),
        (C.input_variable((2, 3), is_sparse=True), C.Value.one_hot([[2, 0]], 3), [EYE[[2, 0]]], None),
    ],
)
def test_accepted_forms(variable, data, rows, lengths):
    value = bind_feeds(data, [variable])[variable]
    assert_array_equal(value.dense_rows(), np.array(rows, np.float32), strict=True)
    assert (None if value.lengths is None else value.lengths.tolist()) == lengths


@pytest.mark.parametrize(
    ("variable", "data", "message"),
    [
        (X, A.T, r"ends in shape \(3,\), got shape \(3, 2\)"),
        (X, np.ones((4, 3, 1)), "reshape it"),
        (X, np.ones(5), "Value.one_hot"),
        (X, [A, A[:1]], "sequence.input_variable"),
        (X, A[None], "sequence.input_variable"),
        (X, [], "empty"),
        (X, 3, "ends in shape"),
        (X, "abc", "could not convert"),
        (X, C.constant(A), "is not data"),
        (X, {"y": A}, "no data was given for Input.'x'"),
        (X, {C.input_variable(3, name="x"): A}, "its own inputs"),
        (S, [A, A.T], "different shapes"),
        (S, [A, None], "None"),
        (S, [A, CSR], "mix sparse"),
        (S, ([A], [True, False]), "1 sequences but 2 start flags"),
        (SPARSE_X, [1, 3], "from 0 to 2, got 3"),
        (C.input_variable((C.FreeDimension, 3)), [A, A[:1]], "one size in each minibatch"),
    ],
)
def test_refused_forms_name_the_fix(variable, data, message):
    with pytest.raises(ValueError, match=message):
        bind_feeds(data, [variable])


def test_keys_and_start_flags():
    for key in (X, "x", C.combine(X)):
        assert_array_equal(bind_feeds({key: A, "surplus": 1}, [X])[X].rows, A)
    for feed in (({S: [A, A]}, [False, True]), {S: ([A, A], [0, 1])}):
        assert bind_feeds(feed, [S])[S].mask.tolist() == [[1, 1], [2, 1]]
    with pytest.raises(ValueError, match="feed a dict"):
        bind_feeds(A, [X, S])


def test_fed_arrays_are_copied():
    data = A.copy()
    values = [bind_feeds(data, [X])[X], bind_feeds([data], [S])[S], C.Value(data)]
    data[:] = -1
    for value in values:
        assert_array_equal(value.rows, A)


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=4))
def test_sparse_and_dense_values_show_the_same_sequences(ids):
    sparse, dense = C.Value.one_hot(ids, 3), C.Value.create(S, [EYE[item] for item in ids])
    assert sparse.shape == dense.shape == (len(ids), max(map(len, ids)), 3) and len(sparse) == len(ids)
    assert_array_equal(sparse.data.to_ndarray(), dense.asarray())
    for item, matrix, array in zip(ids, sparse.as_sequences(), C.asarray(dense), strict=True):
        assert_array_equal(matrix.toarray(), EYE[item])
        assert_array_equal(array, EYE[item])


def test_array_views():
    data = A.copy()
    borrowed, copied = C.NDArrayView.from_dense(data, borrow=True), C.NDArrayView.from_dense(data)
    borrowed.slice_view([1, 1], [2], read_only=False).copy_from([8, 9])
    assert data[1].tolist() == [3, 8, 9] and copied.asarray()[1].tolist() == [3, 4, 5]
    with pytest.raises(RuntimeError, match="read-only"):
        borrowed.slice_view([0, 0], [3]).copy_from([0, 0, 0])
    with pytest.raises(ValueError, match="no part"):
        borrowed.slice_view([1, 2], [1, 2])
    sparse = C.NDArrayView.from_csr(CSR)
    assert_array_equal(sparse.slice_view([1, 1], [1, 2]).asarray().toarray(), [[4, 5]])
    assert_array_equal(C.NDArrayView.from_csr(CSR, shape=(1, 2, 3)).asarray(), [A])


def test_start_flags_split_matrix_into_one_step_sequences():
    frames = C.sequence.input_variable(4)
    batch = np.arange(12, dtype=np.float32).reshape(3, 4)
    result = C.sequence.reduce_sum(frames).eval({frames: (batch, [True] * 3)})
    np.testing.assert_array_equal(result, batch)


def test_value_for_input_without_dynamic_axes_has_no_batch_axis():
    mask = C.input_variable((2, 3), dynamic_axes=[])
    assert C.Value.create(mask, np.ones((2, 3), np.float32)).asarray().shape == (2, 3)


def test_value_from_list_of_samples_has_sequence_axis_of_length_one():
    rows = np.eye(4, dtype=np.float32)[:3]
    dense = C.Value.create(C.input_variable(4), list(rows))
    sparse = C.Value.create(C.input_variable(4, is_sparse=True), [scipy.sparse.csr_matrix(row) for row in rows])
    assert (dense.shape, sparse.shape) == ((3, 1, 4), (3, 1, 4))


def test_value_from_one_sequence_keeps_rank_of_array():
    trajectory = np.zeros((7, 2), np.float32)
    assert C.Value.create(C.sequence.input_variable(2), trajectory).shape == (7, 2)


def test_device_of_a_deep_cloned_value_is_callable():
    """In CNTK 2.7 `deep_clone` returns the SWIG base class, where `device` is a method."""
    assert C.Value(np.float32([[1, 2]])).deep_clone().device() == C.cpu()


@pytest.mark.parametrize(
    ("variable", "data", "start_flags", "shape"),
    [
        (X, A[0], None, (3,)),
        (X, A.T, None, (3, 2)),
        (X, A[:, None], None, (2, 1, 3)),
        (X, A, [True, False], (2, 1, 3)),
        (X, [A, A[:1]], None, (2, 2, 3)),
        (SPARSE_S, CSR, None, (2, 3)),
        (C.input_variable(3, dynamic_axes=[]), A[0].tolist(), None, (3,)),
    ],
)
def test_created_value_has_cntks_shape(variable, data, start_flags, shape):
    assert C.Value.create(variable, data, start_flags).shape == shape


def test_members_of_a_deep_clone_work_as_properties_and_as_methods():
    clone = C.Value(A).deep_clone(True)
    assert (clone.shape, clone.is_sparse, clone.device) == ((2, 3), False, C.cpu())
    assert (clone.shape().dimensions(), clone.is_read_only(), clone.data().shape().rank()) == ((2, 3), True, 2)
    assert_array_equal((X + 0).eval(clone), A)
