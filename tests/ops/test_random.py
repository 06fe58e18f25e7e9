import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import cntk_layers as C
from tests.ops.checks import evaluate


def test_draws_follow_their_distributions():
    x, data = C.sequence.input_variable(50), [np.zeros((n, 50), np.float32) for n in (70, 30)]
    draws = {
        stats.uniform(2, 3): C.random.uniform_like(x, 2, 5, seed=1),
        stats.norm(1, 2): C.random.normal_like(x, 1, 2, seed=2),
        stats.gumbel_r(1, 2): C.random.gumbel((100, 50), loc=1, scale=2, seed=3),
        None: C.random.bernoulli((100, 50), mean=0.2, seed=4),
    }
    values = {key: np.concatenate(value).ravel() for key, value in evaluate(draws, {x: data}).items()}
    bits = values.pop(None)
    assert set(bits) == {0, 1} and stats.binomtest(int(bits.sum()), 5000, 0.2).pvalue > 1e-3
    for distribution, value in values.items():
        assert stats.kstest(value, distribution.cdf).pvalue > 1e-3


def test_a_seed_fixes_the_stream_and_every_call_moves_along_it():
    first, duplicate, unseeded = (C.random.normal(4, np.float64, **seed) for seed in ({"seed": 5}, {"seed": 5}, {}))
    draws = [first.eval(), first.eval()]
    assert draws[0].dtype == np.float64
    assert_array_equal([duplicate.eval(), duplicate.eval()], draws)
    assert len({*draws[0], *draws[1], *unseeded.eval()}) == 12


def test_dropout_scales_what_it_keeps_and_masks_every_element_independently():
    x, data = C.input_variable(500, needs_gradient=True), np.ones((400, 500), np.float32)
    model = C.dropout(x, 0.3, seed=1)
    (gradient, value), (_, later) = (model.grad(data, [x], [model.output]) for _ in range(2))
    assert_allclose(np.unique(value), [0, 1 / 0.7], rtol=1e-6)
    assert_allclose(gradient, value, rtol=1e-6)
    dropped = value == 0
    assert abs(dropped.mean() - 0.3) < 0.005
    for other in (np.roll(dropped, 1, 0), np.roll(dropped, 1, 1), later == 0):
        assert abs(np.corrcoef(dropped.ravel(), other.ravel())[0, 1]) < 0.01
    assert_allclose([dropped.mean(0).std(), dropped.mean(1).std()], np.sqrt(0.21 / np.array([400, 500])), rtol=0.15)
    assert_array_equal(model.eval(data), data)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: C.dropout(C.input_variable(1), 1), ValueError),
        (lambda: C.random.uniform(2, low=1, high=1), RuntimeError),
        (lambda: C.random.normal(2, scale=-1), RuntimeError),
        (lambda: C.random.bernoulli(2, mean=2), RuntimeError),
        (lambda: C.random.gumbel((C.FreeDimension, 2)), ValueError),
    ],
)
def test_impossible_distributions_raise(build, error):
    with pytest.raises(error):
        build()
