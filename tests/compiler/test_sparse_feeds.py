import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.compiler.batching.sparse_feeds import SparseCapacity, pack_sparse
from cntk_layers.values import SparseRows


def bags(counts, dim, seed=0):
    rng = np.random.default_rng(seed)
    dense = np.zeros((len(counts), dim), np.float32)
    for row, count in zip(dense, counts, strict=True):
        row[rng.choice(dim, count, replace=False)] = rng.uniform(0.5, 1, count)
    return dense


@pytest.mark.parametrize("most", [1, 3, 20])
def test_sparse_feeds_train_and_evaluate_like_dense_ones(most):
    table = np.random.default_rng(1).standard_normal((40, 3)).astype(np.float32)
    x, weights = C.input_variable(40, is_sparse=True), C.parameter(init=table)
    product = C.times(x, weights)
    loss = C.reduce_sum(product * product) + C.reduce_sum(C.exp(x))
    trainer = C.Trainer(product, (loss, None), C.sgd([weights], C.learning_parameter_schedule_per_sample(0.01)))

    for seed, counts in enumerate([[1, most, 0, 1, 1], [0, 1, most]]):
        data = bags(counts, 40, seed)
        trainer.train_minibatch(scipy.sparse.csr_matrix(data))
        expected = ((data @ table) ** 2).sum() + np.exp(data).sum()
        assert_allclose(trainer.previous_minibatch_loss_average, expected / len(data), rtol=1e-5)
        table = table - 0.02 * data.T @ data @ table
        assert_allclose(weights.value, table, atol=1e-5)
    assert_allclose(product.eval(scipy.sparse.csr_matrix(data)), data @ table, atol=1e-5)


def test_one_full_row_does_not_pad_the_others():
    rows = SparseRows.from_scipy([scipy.sparse.csr_matrix(bags([1000] + [1] * 999, 2000))])
    assert pack_sparse(rows, 1000, np.float32, SparseCapacity()).sparse.values.size < 2 * 1999


def test_one_full_row_does_not_enlarge_later_minibatches():
    capacity, pair_counts = SparseCapacity(), []
    for first_count in (5, 3000, 5, 20, 5):
        rows = SparseRows.from_scipy([scipy.sparse.csr_matrix(bags([first_count, 5, 5], 4000))])
        pair_counts.append(pack_sparse(rows, 3, np.float32, capacity).shape[-1])
    assert pair_counts == [8, 4096, 8, 32, 32]
