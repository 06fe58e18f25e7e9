import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C


@pytest.mark.parametrize("words", [50, 200_003])
def test_each_row_learns_from_all_of_its_uses_at_once(words):
    x, table = C.input_variable(words, is_sparse=True), C.parameter((words, 1), init=0)
    rng = np.random.default_rng(0)
    ids = rng.choice([0, words - 1, *rng.integers(0, words, 300)], 500)
    # Clipping shows whether a row's gradient was summed before the update.
    learner = C.sgd([table], C.learning_parameter_schedule_per_sample(1), gradient_clipping_threshold_per_sample=0.005)
    looked_up = C.times(x, table)
    C.Trainer(looked_up, looked_up, learner).train_minibatch({x: C.Value.one_hot(ids[:, None].tolist(), words)})
    assert_allclose(table.value[:, 0], -np.minimum(np.bincount(ids, minlength=words), 2.5), rtol=1e-6)


def test_a_table_too_large_for_the_cache_changes_only_in_the_rows_used():
    start = np.random.default_rng(0).standard_normal((300_000, 17), np.float32)
    x, table = C.input_variable(len(start), is_sparse=True), C.parameter(init=start)
    learner = C.sgd([table], C.learning_parameter_schedule_per_sample(0.1))
    words = [0, len(start) - 1, 7, 7, *range(5, len(start), 331)]
    C.Trainer(None, C.reduce_sum(C.square(x @ table)), learner).train_minibatch({x: C.Value.one_hot(words, len(start))})
    expected = start.copy()
    np.subtract.at(expected, words, 0.2 * start[words])
    assert_allclose(table.value, expected, atol=1e-6)
