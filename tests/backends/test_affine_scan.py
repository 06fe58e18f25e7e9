"""Elementwise affine recurrences, which the GPU back end runs as associative scans."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.layers import GRU, Dense, Dropout, Recurrence, RecurrenceFrom
from tests.support import BACKENDS, compute_values_and_gradients, mark_slow_except, ragged, use_backend


def make_parameter():
    return C.parameter(3, init=C.normal(0.5, seed=1))


def make_min_gru(x):
    gate, candidate = Dense(3, C.sigmoid), Dense(3)
    return Recurrence(lambda h, item: h + gate(item) * (candidate(item) - h), initial_state=make_parameter())(x)


def make_rotation(x):
    """A diagonal state-space model with complex eigenvalues, whose two states are coupled."""
    cosine, sine = make_parameter(), make_parameter()
    return Recurrence(lambda re, im, item: (cosine * re - sine * im + item, sine * re + cosine * im))(x)


def make_jax_op_smoothing(x):
    smooth = C.jax_op(lambda h, item: jnp.where(item > 0, h / 2, h) + jnp.sin(item))
    return Recurrence(lambda h, item: smooth(h, item), initial_state=C.constant(0, 3))(x)


AFFINE_MODELS = {
    "running_sum": lambda x: Recurrence(C.plus)(x),
    "min_gru": make_min_gru,
    "backward_smoothing": lambda x: RecurrenceFrom(lambda h, item: 0.9 * h + item, True)(C.sequence.first(x), x),
    "rotation": make_rotation,
    "jax_op": make_jax_op_smoothing,
}
OTHER_MODELS = {
    "gru": lambda x: Recurrence(GRU(3))(x),
    "maximum": lambda x: Recurrence(C.element_max)(x),
    "square": lambda x: Recurrence(lambda h, item: h * h + item)(x),
    "division_by_state": lambda x: Recurrence(lambda h, item: item / h, initial_state=1)(x),
    "mixed_elements": lambda x: Recurrence(lambda h, item: C.reduce_sum(h) + item, initial_state=C.constant(0, 3))(x),
    "permuted_elements": lambda x: Recurrence(lambda h, item: h[::-1] + item, initial_state=C.constant(0, 3))(x),
    "state_as_condition": lambda x: Recurrence(lambda h, item: C.element_select(h, h, item) + item)(x),
    "stopped_gradient": lambda x: Recurrence(lambda h, item: C.stop_gradient(h) + item)(x),
}


def has_sequential_loop(model, training=False):
    """A loop with a static trip count is a `scan` primitive. An associative scan has no loop."""
    with use_backend(BACKENDS["gpu"]):
        parameters, apply = model.to_jax(training)
    batch = apply.pack(ragged([4, 2], 3))
    return "scan[" in str(jax.make_jaxpr(apply)(parameters, batch, key=jax.random.key(0)))


@pytest.mark.parametrize("name", AFFINE_MODELS | OTHER_MODELS)
def test_only_affine_recurrences_become_scans(name):
    model = (AFFINE_MODELS | OTHER_MODELS)[name](C.sequence.input_variable(3))
    assert has_sequential_loop(model) == (name in OTHER_MODELS)


def test_dropout_on_the_state_is_affine():
    dropout = Dropout(0.5)
    assert not has_sequential_loop(Recurrence(lambda h, item: dropout(h) + item)(C.sequence.input_variable(3)), True)


@pytest.fixture(scope="module", params=mark_slow_except(AFFINE_MODELS, "min_gru"))
def affine_model(request):
    model = C.sin(AFFINE_MODELS[request.param](C.sequence.input_variable(3, needs_gradient=True)))
    # The first minibatch sets capacities that hold all later ones.
    for name in ("xla", "gpu"):
        compute_values_and_gradients(model, ragged([9] * 4 + [8], 3), BACKENDS[name])
    return model


@settings(max_examples=8)
@given(lengths=st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any))
def test_values_and_gradients_match_the_sequential_loop(affine_model, lengths):
    actual, expected = (
        compute_values_and_gradients(affine_model, ragged(lengths, 3), BACKENDS[name]) for name in ("gpu", "xla")
    )
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("go_backwards", [False, True])
def test_nan_stays_in_its_own_sequence(go_backwards):
    x = C.sequence.input_variable(1, needs_gradient=True)
    model = Recurrence(lambda h, item: h * item + 1, go_backwards)(x)
    with use_backend(BACKENDS["gpu"]):
        gradients, values = model.grad([[2, 2], [np.nan] * 3, [2, 2]], [x], [model.output])
    order = slice(None, None, -1 if go_backwards else 1)
    for index in (0, 2):
        assert (values[index].ravel()[order].tolist(), gradients[index].ravel()[order].tolist()) == ([1, 3], [0, 1])


def test_a_zero_state_survives_coefficients_whose_product_overflows():
    data = np.zeros((300, 1), np.float32)
    data[-2] = 1
    with use_backend(BACKENDS["gpu"]):
        (states,) = Recurrence(lambda h, item: 10 * h + item)(C.sequence.input_variable(1)).eval([data])
    assert states.ravel().tolist() == [0] * 298 + [1, 10]


def test_a_scan_continues_sequences_from_the_previous_minibatch():
    x = C.sequence.input_variable(())
    model = Recurrence(C.plus)(x)
    with use_backend(BACKENDS["gpu"]):
        model.eval({x: [[1, 2], [5]]})
        sums = model.eval(({x: [[4], [1, 1]]}, [False, True]))
    assert [each.ravel().tolist() for each in sums] == [[7], [1, 2]]
