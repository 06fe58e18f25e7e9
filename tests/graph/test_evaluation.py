"""`eval`, `grad`, `forward` and `backward`, and devices."""

import gc
import logging
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from tests.support import assert_sequences_close, ragged

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_results_take_cntks_forms():
    x, s, z = C.input_variable(3), C.sequence.input_variable(3), C.sequence.input_variable(3, is_sparse=True)
    model = C.combine(x + 1, s + 1, C.constant(A) + 1, C.alias(z))
    batch, sequences, static, sparse = model(A, [A, A], [[2, 2], [0, 1]])
    assert_array_equal(batch, A + 1, strict=True)
    assert_array_equal(static, A + 1, strict=True)
    assert isinstance(sequences, list) and [matrix.indices.tolist() for matrix in sparse] == [[2, 2], [0, 1]]
    batch[:] = 0
    values = model.eval({x: A, s: [A, A], z: [[2, 2], [0, 1]]}, as_numpy=False, device=C.cpu())
    assert [value.shape for value in values.values()] == [(2, 3), (2, 2, 3), (2, 3), (2, 2, 3)]
    assert_array_equal(model.eval({x: A}, outputs=[model.outputs[0]]), A + 1)


def test_first_data_fixes_an_inferred_input():
    model = C.layers.Dense(2, init=1)(C.input_variable(C.InferredDimension))
    assert_array_equal(model.eval(A), [[3, 3], [12, 12]])
    assert model.W.shape == (3, 2)


def test_grad_chooses_targets_and_roots():
    x, y, w, unused = C.input_variable(3, needs_gradient=True), C.input_variable(3), C.parameter(3, 2), C.parameter(1)
    product = x * y * w
    model, feed = C.combine(product, unused + 1), {x: A, y: A}
    gradients, value = model.grad(feed, [x, w, unused], [product], grad_root=product.output)
    assert_array_equal(value, 2 * A * A)
    assert_array_equal(gradients[x], 2 * A)
    assert_array_equal(gradients[w], (A * A).sum(0))
    assert_array_equal(gradients[unused], [0])
    with pytest.raises(ValueError, match="needs_gradient"):
        product.grad(feed, [y])
    with pytest.raises(ValueError, match="not an input or a parameter"):
        product.grad(feed, [unused])


def test_backward_takes_gradients_of_ragged_outputs():
    x, w = C.sequence.input_variable(2, needs_gradient=True), C.parameter(2, 3)
    totals, last = C.layers.Recurrence(C.plus)(x * w), C.sequence.last(x)
    model, data, weights = C.combine(totals, last), ragged([3, 1, 2], 2), ragged([3, 1, 2], 2, seed=1)
    state, outputs = model.forward(data, keep_for_backward=set(model.outputs))
    assert_sequences_close(outputs[totals.output], [3 * item.cumsum(0) for item in data])
    model.forward(ragged([2, 2, 2], 2), keep_for_backward=set(model.outputs))
    found = model.backward(state, {totals.output: weights}, {x, w})
    later = [item[::-1].cumsum(0)[::-1] for item in weights]
    assert_sequences_close(found[x], [3 * item for item in later])
    assert_allclose(found[w], (np.concatenate(later) * np.concatenate(data)).sum(0), rtol=1e-5)
    assert model.backward(state, {last: np.ones((3, 2))}, [x])[x][0].tolist() == [[0, 0], [0, 0], [1, 1]]
    with pytest.raises(ValueError, match="shape and lengths"):
        model.backward(state, {totals.output: weights[::-1]}, [x])
    with pytest.raises(ValueError, match="keep_for_backward"):
        model.backward(model.forward(data)[0], {}, [x])


def test_equal_graphs_share_code_but_not_values(caplog):
    x = C.input_variable(3)

    def run(weight, offset):
        return (C.times(x, C.parameter((3, 1), weight)) + offset).eval(A).ravel().tolist()

    assert run(1, 0.25) == [3.25, 12.25]
    with caplog.at_level(logging.INFO, "cntk_layers"):
        assert run(2, 0.25) == [6.25, 24.25]
        assert not caplog.records
        assert run(2, 0.5) == [6.5, 24.5]
        assert caplog.records


def test_shared_code_tells_apart_which_inputs_need_gradients():
    for differentiated_index in (0, 1):
        inputs = [C.input_variable(3, needs_gradient=index == differentiated_index) for index in (0, 1)]
        assert_array_equal(
            (inputs[0] - inputs[1]).grad(dict.fromkeys(inputs, A)), np.full((2, 3), 1 - 2 * differentiated_index)
        )


def test_shared_code_does_not_keep_a_model_alive():
    model = C.layers.Dense(7)(C.input_variable(3))
    model.eval(A)
    weights = weakref.ref(model.W)
    del model
    gc.collect()
    assert weights() is None


def test_devices():
    assert C.all_devices()[-1] == C.cpu() and C.cpu().type() == C.DeviceKind.CPU == 0
    assert C.try_set_default_device(C.use_default_device())
    with pytest.raises(ValueError, match="no GPU 99"):
        C.gpu(99)
    with pytest.raises(ValueError, match="at least one"):
        C.set_excluded_devices(C.all_devices())
    with pytest.raises(TypeError, match="cpu"):
        (C.constant(1) + 1).eval(device="cuda")
