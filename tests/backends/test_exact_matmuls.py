"""Which matmuls the GPU back end protects from TF32's rounding."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cntk_layers as C
from cntk_layers.layers import LSTM, Dense, Embedding, Recurrence
from tests.support import BACKENDS, ragged, use_backend

SIZE = 40


def make_table():
    return C.parameter((SIZE, 16), init=C.normal(1))


def make_greedy_feedback(x):
    table, project = make_table(), Dense(SIZE)
    start = C.constant(np.eye(SIZE, dtype=np.float32)[0])
    return Recurrence(lambda token, item: C.hardmax(project(token @ table) + item), initial_state=start)(x)


#: Each model, with its numbers of exact matmuls and of all matmuls.
CASES = {
    "embedding_of_dense_rows": (lambda x: Dense(8)(Embedding(16, name="words")(x)), 1, 2),
    "index_arithmetic": (lambda x: x @ np.arange(2 * SIZE, dtype=np.float32).reshape(SIZE, 2), 1, 1),
    "delayed_hardmax": (lambda x: C.sequence.past_value(C.hardmax(x)) @ make_table(), 1, 1),
    "comparison": (lambda x: C.equal(x, C.reduce_max(x)) @ make_table(), 1, 1),
    "greedy_feedback": (make_greedy_feedback, 8, 16),
    "masked_activations": (lambda x: (C.greater(x, 0) * x) @ make_table(), 0, 1),
    "frozen_weights": (lambda x: Dense(8)(x).clone("freeze", {x: x}), 0, 1),
    "lstm": (lambda x: Recurrence(LSTM(8))(x), 0, 9),
}


@pytest.mark.parametrize("name", CASES)
def test_lookups_and_index_arithmetic_alone_get_full_precision(name):
    make_model, exact_count, total_count = CASES[name]
    with use_backend(BACKENDS["gpu"]), jax.default_matmul_precision("default"):
        parameters, apply = make_model(C.sequence.input_variable(SIZE)).to_jax()
        module = jax.jit(apply).lower(parameters, apply.pack(ragged([3, 2], SIZE))).as_text()
    matmuls = re.findall(r"dot_general.*", module)
    assert (sum("HIGHEST" in matmul for matmul in matmuls), len(matmuls)) == (exact_count, total_count)


def test_dense_one_hot_rows_select_exact_values_at_the_default_precision():
    ids, x = np.arange(4097, 4097 + 64), C.input_variable(8192)
    embedding, numbers = Embedding(64)(x), np.arange(8192, dtype=np.float32)[:, None].repeat(64, 1)
    rows = np.float32(ids[:, None] == np.arange(8192))
    with use_backend(BACKENDS["gpu"]), jax.default_matmul_precision("default"):
        assert_array_equal(embedding.eval(rows), embedding.E.value[ids])
        assert_array_equal((x @ numbers).eval(rows), numbers[ids])
