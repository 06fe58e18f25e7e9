"""Ops on an unpacked sequence, whose free axis the compiler may pad beyond the longest length."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import cntk_layers as C
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options
from tests.support import ragged

ROW = np.array([1, -2, 3], np.float32)

#: An op on a sample of shape (steps, 3), and the same in NumPy.
TOLERANT = [
    (lambda u: C.reduce_sum(C.exp(u), 0), lambda a: np.exp(a).sum(0, keepdims=True)),
    (lambda u: C.reduce_prod(C.reduce_mean(u, 1)), lambda a: a.mean(1).prod()),
    (lambda u: C.reduce_min(C.splice(u, u[:, 0] / 2)), lambda a: min(a.min(), a[:, 0].min() / 2)),
    (lambda u: C.argmax(u), np.argmax),
    (lambda u: C.reduce_max(C.log_softmax(C.swapaxes(u))), lambda a: special.log_softmax(a, 0).max()),
    (lambda u: C.reduce_sum(C.hardmax(u) + C.ones_like(u)), lambda a: a.size + 1),
    (lambda u: C.reduce_l2(C.reshape(C.expand_dims(u, -1), (-1, 3))), np.linalg.norm),
    (lambda u: C.softmax(C.squeeze(C.times_transpose(u, ROW))) @ u, lambda a: special.softmax(a @ ROW) @ a),
]
EXACT = [
    (C.reduce_mean, np.mean),
    (lambda u: C.argmax(C.swapaxes(u)), lambda a: a.T.argmax()),
    (lambda u: C.reduce_sum(u[-1]), lambda a: a[-1].sum()),
    (lambda u: C.reduce_sum(C.splice(u, u, axis=0)), lambda a: 2 * a.sum()),
    (lambda u: C.reduce_sum(C.reshape(u, -1)), np.sum),
    (lambda u: C.reduce_sum(C.pad(u, [(0, 1), (0, 0)], constant_value=1)), lambda a: a.sum() + 3),
]


@pytest.mark.parametrize(("cases", "may_be_padded"), [(TOLERANT, True), (EXACT, False)])
def test_results_are_those_of_the_exact_size(cases, may_be_padded):
    x = C.sequence.input_variable(3)
    outputs = [op(C.sequence.unpack(x, 0, no_mask_output=True)).output for op, _ in cases]
    assert [bool(Program([output], False, options=get_compile_options()).padded_variables) for output in outputs] == [
        may_be_padded
    ] * len(cases)
    model = C.combine(outputs)
    for length in (6, 2):
        (data,) = ragged([length], 3)
        results = model.eval({x: [data]})
        for index, (output, (_, expected)) in enumerate(zip(outputs, cases, strict=True)):
            assert_allclose(results[output][0], expected(data), rtol=1e-5, atol=1e-6, err_msg=f"case {index}")
