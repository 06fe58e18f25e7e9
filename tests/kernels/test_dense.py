"""The matmul kernels, and the updates that are fused into them, against NumPy and XLA."""

import logging

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.dense import multiply_rows
from tests.kernels.support import AVX2, AVX512
from tests.learners.cases import OPTIONS, RULES
from tests.support import BACKENDS, use_backend

TARGETS = st.sampled_from([CpuTarget(8, 16, core_count=1), AVX2, AVX512])
SIZES = st.integers(1, 400)


@given(target=TARGETS, row_count=SIZES, depth=SIZES, column_count=SIZES, valid_fraction=st.floats(0, 1))
@example(AVX2, 700, 333, 2500, 0.99)
@example(CpuTarget(8, 16, core_count=3), 900, 40, 24, 0.001)
@example(CpuTarget(16, 32, core_count=2), 3, 1030, 1100, 1)
def test_matmul_and_its_gradients_read_only_valid_rows(target, row_count, depth, column_count, valid_fraction):
    rng, valid_count = np.random.default_rng(0), max(int(valid_fraction * row_count), 1)
    shapes = (row_count, depth), (depth, column_count), (row_count, column_count)
    x, weight, cotangent = (rng.standard_normal(shape, np.float32) for shape in shapes)
    x[valid_count:], cotangent[valid_count:] = np.nan, np.nan

    @jax.jit
    def compute_vjp(x, weight, cotangent):
        result, vjp_function = jax.vjp(lambda *operands: multiply_rows(target, valid_count, *operands), x, weight)
        return result, *vjp_function(cotangent)

    result, x_cotangent, weight_gradient = map(np.asarray, compute_vjp(x, weight, cotangent))
    assert_allclose(result[:valid_count], x[:valid_count] @ weight, atol=1e-3)
    assert_allclose(x_cotangent[:valid_count], cotangent[:valid_count] @ weight.T, atol=1e-3)
    assert_allclose(weight_gradient, x[:valid_count].T @ cotangent[:valid_count], atol=1e-3)
    assert (result[valid_count:] == result[0]).all() and not x_cotangent[valid_count:].any()


def compute_weight_change(create_learner, backend_name, shares_weights=False):
    """The change of the weights in three training steps."""
    rng, x = np.random.default_rng(0), C.input_variable(70)
    first, second = (C.parameter(init=rng.standard_normal((70, size), "f") / 9) for size in (70, 203))
    hidden = C.tanh(x @ first)
    loss = C.reduce_mean(C.sin((hidden @ first if shares_weights else hidden) @ second))
    initial_weights = np.concatenate([first.value, second.value], axis=None)
    with use_backend(BACKENDS[backend_name]):
        trainer = C.Trainer(None, loss, create_learner([first, second]))
        for sample_count in (300, 281, 300):
            trainer.train_minibatch({x: rng.standard_normal((sample_count, 70), np.float32)})
    return np.concatenate([first.value, second.value], axis=None) - initial_weights


CASES = [(rule, "mean" if index % 2 else "plain") for index, rule in enumerate(RULES)] + [("adam", "sized")]


@pytest.mark.parametrize("rule, options", CASES)
def test_fused_update_matches_update_from_dense_gradient(rule, options, traced_kernels, caplog):
    def create_learner(parameters):
        return RULES[rule](parameters, **OPTIONS[options]())

    with caplog.at_level(logging.INFO, "cntk_layers"):
        actual = compute_weight_change(create_learner, "cpu")
    needs_dense_gradient = rule in ("adagrad", "rmsprop") or options == "sized"
    assert traced_kernels.count("FusedUpdate") == (0 if needs_dense_gradient else 2)
    assert ("the update of a weight of shape (70, 203) uses XLA" in caplog.text) == needs_dense_gradient
    assert_array_equal(compute_weight_change(create_learner, "cpu"), actual)
    assert_allclose(actual, compute_weight_change(create_learner, "xla"), atol=1e-3 * np.abs(actual).max())


def test_shared_weight_gets_the_gradients_of_both_uses():
    actual, expected = (
        compute_weight_change(lambda parameters: C.sgd(parameters, 5), name, shares_weights=True)
        for name in ("cpu", "xla")
    )
    assert_allclose(actual, expected, atol=1e-5)
