import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C


def test_an_assignment_takes_effect_after_the_pass():
    weights = C.parameter(init=np.array([1, 2], np.float32))
    model = C.assign(weights, weights * 3) + weights
    assert model.eval().tolist() == [4, 8]
    assert model.grad({}, [weights]).tolist() == [4, 4]
    assert weights.value.tolist() == [9, 18]


def test_a_batch_statistic_can_be_assigned():
    x, mean = C.input_variable(2), C.constant(0, 2)
    C.assign(mean, C.reduce_mean(x, C.Axis.default_batch_axis())).eval([[1, 2], [3, 6]])
    assert mean.value.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("ref", "value"),
    [(C.parameter(2), C.input_variable(2)), (C.parameter(2), C.constant(0, 3)), (C.parameter(2) + 1, C.constant(0, 2))],
)
def test_impossible_assignments_raise(ref, value):
    with pytest.raises(ValueError):
        C.assign(ref, value)


def test_cast_computes_at_the_new_precision_and_passes_gradients_back():
    x = C.input_variable(1, needs_gradient=True)
    model = (C.cast(x, np.float64) + 1e-12) * 3
    gradient, value = model.grad([[1]], [x], [model.output])
    assert (gradient.dtype, gradient.item(), value.dtype) == (np.float32, 3, np.float64)
    assert_allclose(value - 3, 3e-12, rtol=1e-3)


def test_a_fill_of_a_loops_state_does_not_depend_on_the_loop():
    x = C.sequence.input_variable(1)
    state = C.placeholder(1, x.dynamic_axes)
    length = C.sequence.broadcast_as(C.sequence.reduce_sum(C.ones_like(state)), x)
    total = C.sequence.past_value(state) + x / length
    total.replace_placeholders({state: total.output})
    assert total.eval([[[2], [4]]])[0].tolist() == [[1], [3]]


def test_a_proxy_has_a_type_but_no_value():
    proxy = C.custom_proxy_op("special", (4,), np.float32, C.input_variable(3), name="stand_in")
    assert (proxy.shape, proxy.name) == ((4,), "stand_in")
    with pytest.raises(RuntimeError, match="'special' cannot be computed"):
        proxy.eval([[1, 2, 3]])


def test_assign_is_deferred_until_backward_when_state_is_retained():
    total = C.parameter(init=np.float32([10]))
    increment = C.input_variable(1, dynamic_axes=[], needs_gradient=True)
    update = C.assign(total, total + increment)
    state, _ = update.forward({increment: np.float32([5])}, [update.output], {update.output})
    total_before_backward = total.value.item()
    update.backward(state, {update.output: np.float32([1])}, {total})
    assert (total_before_backward, total.value.item()) == (10, 15)
