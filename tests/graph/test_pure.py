"""Models as pure functions under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from cntk_layers.layers import Dense
from tests.support import assert_sequences_close, ragged


def test_jit_grad_and_vmap_match_the_graph():
    x = C.input_variable(3, needs_gradient=True)
    model, data = C.reduce_sum(Dense(2, C.tanh, name="d")(x)), ragged([4], 3)[0]
    params, apply = model.to_jax()
    expected, value = model.grad(data, [model.d.W, x], [model])
    assert_allclose(jax.jit(apply)(params, data), value, rtol=1e-5)
    each, by_data = jax.jit(jax.vmap(jax.grad(lambda p, x: apply(p, x).sum(), (0, 1)), (None, 0)))(params, data)
    assert_allclose(each["d/W"].sum(0), expected[model.d.W], rtol=1e-5)
    assert_allclose(by_data, expected[x], rtol=1e-5)
    with pytest.raises(ValueError, match="at 'd/b', got none"):
        apply({"d/W": params["d/W"]}, data)


def test_traced_sequences_of_ids():
    model = C.layers.Recurrence(C.plus)(C.layers.Embedding(2)(C.sequence.input_variable(5, is_sparse=True)))
    params, apply = model.to_jax()
    ids, jitted = [np.array([4, 0, 1]), np.array([2])], jax.jit(apply)
    assert_sequences_close(jitted(params, ids), [model.E.value[item].cumsum(0) for item in ids])
    assert np.isnan(jitted(params, [ids[0], np.array([5])])[1]).all()


def test_optax_trains_on_ragged_batches_with_few_compilations():
    x, y = C.sequence.input_variable(2), C.input_variable(1)
    total = Dense(1)(C.layers.Fold(C.plus)(x))
    params, apply = C.combine(C.squared_error(total, y), x).to_jax()
    optimizer, traces, rng = optax.sgd(0.05), [], np.random.default_rng(0)

    @jax.jit
    def step(params, state, batch):
        traces.append(1)
        gradients, echo = jax.grad(lambda p: ((out := apply(p, batch))[0].mean(), out[1]), has_aux=True)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, echo

    state = optimizer.init(params)
    for seed in range(150):
        data = ragged(rng.integers(1, 6, 8), 2, seed)
        params, state, echo = step(params, state, apply.pack(data, [[item[:, 0].sum()] for item in data]))
    assert_sequences_close(echo.unpack(), data)
    apply.store(params)
    assert_allclose(total.W.value, [[1], [0]], atol=1e-3)
    assert len(traces) <= 3


def test_training_mode_takes_a_key_and_returns_its_state():
    model = C.dropout(C.layers.BatchNormalization(name="bn")(C.input_variable(16)), 0.5)
    params, apply = model.to_jax(training=True)
    data = ragged([4], 16)[0]
    first, state = apply.with_state(params, apply.state, data, key=jax.random.key(1))
    assert_array_equal(apply(params, data, key=jax.random.key(1)), first)
    assert (apply(params, data, key=jax.random.key(2)) != first).any()
    assert_allclose(state["bn/aggregate_mean"], data.mean(0), atol=1e-6)
    assert not model.bn.aggregate_mean.value.any()
    with pytest.raises(ValueError, match="pass key="):
        apply(params, data)


def test_traced_ctc_labels_need_packing():
    labels = C.sequence.input_variable((), sequence_axis=C.Axis("labels"))
    params, apply = C.ctc_loss(C.sequence.input_variable(3), labels).to_jax()
    with pytest.raises(ValueError, match="apply.pack"):
        jax.jit(apply)(params, [np.zeros((4, 3), np.float32)], [np.float32([1, 2])])


def test_lengths_that_depend_on_values_need_packing():
    x = C.sequence.input_variable(1)
    params, apply = (C.sequence.gather(x, C.greater(x, 0)) * C.parameter(1, 2)).to_jax()
    data = [np.float32([[1], [-1], [3]])]
    assert_array_equal(jax.jit(apply)(params, apply.pack(data)).unpack(), [[[2], [6]]])
    assert_array_equal(jax.jit(lambda p: apply(p, data))(params), [[[2], [6]]])
    with pytest.raises(ValueError, match="apply.pack"):
        jax.jit(apply)(params, data)
    with pytest.raises(ValueError, match="depend on parameters"):
        C.sequence.gather(x, C.greater(x, C.parameter(1))).to_jax()[1].pack(data)


def test_a_failed_check_gives_nan():
    params, apply = C.gather(C.constant([1.0, 2.0]), C.input_variable(())).to_jax()
    assert apply(params, jnp.array([1.0])) == 2 and jnp.isnan(apply(params, jnp.array([2.0])))


def test_rebuilt_graph_retraces_jax_op():
    settings = {"temperature": 1.0}
    scale = C.jax_op(lambda v: v / settings["temperature"])
    assert scale(C.input_variable(1)).eval([[8]]) == 8
    settings["temperature"] = 4.0
    assert scale(C.input_variable(1)).eval([[8]]) == 2
