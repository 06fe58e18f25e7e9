"""The kernel that applies a learner's rule to a stored gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from tests.learners.cases import OPTIONS, RULES
from tests.support import BACKENDS, use_backend

# A scalar, less than a row, whole rows, and enough for several threads with a remainder.
SHAPES = [(), (5,), (2, 64), (301, 299)]


def compute_parameter_change(create_learner, backend_name):
    """The change of parameters of each shape, and of an embedding, in three training steps."""
    rng, x, token = np.random.default_rng(0), C.input_variable(()), C.input_variable(9, is_sparse=True)
    parameters = [C.parameter(shape, rng.standard_normal(shape, "f")) for shape in [*SHAPES, (9, 3)]]
    terms = [*(parameter * x for parameter in parameters[:-1]), token @ parameters[-1]]
    loss = sum(C.reduce_sum(C.sin(term)) for term in terms)
    initial_values = np.concatenate([parameter.value for parameter in parameters], axis=None)
    with use_backend(BACKENDS[backend_name]):
        trainer = C.Trainer(None, loss, create_learner(parameters))
        for tokens in [1, 4], [4, 4], [0, 8]:
            trainer.train_minibatch({x: rng.random(2, np.float32), token: C.Value.one_hot(tokens, 9)})
    return np.concatenate([parameter.value for parameter in parameters], axis=None) - initial_values


@pytest.mark.parametrize(
    "rule, options, kernel_count",
    [
        ("adam", "mean", 5),
        pytest.param("sgd", "plain", 4, marks=pytest.mark.slow),
        pytest.param("adagrad", "plain", 0, marks=pytest.mark.slow),
        pytest.param("adam", "sized", 0, marks=pytest.mark.slow),
    ],
)
def test_kernel_update_matches_xla(rule, options, kernel_count, traced_kernels):
    def create_learner(parameters):
        return RULES[rule](parameters, **OPTIONS[options]())

    actual = compute_parameter_change(create_learner, "cpu")
    assert traced_kernels.count("ElementwiseUpdate") == kernel_count
    assert_allclose(actual, compute_parameter_change(create_learner, "xla"), atol=1e-4 * np.abs(actual).max())
