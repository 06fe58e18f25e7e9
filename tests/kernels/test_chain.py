"""The kernels of a CRF's forward algorithm against XLA's loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.backends.cpu.backend import CpuBackend
from tests.formats.onnx_runtime import randomize_parameters
from tests.formats.test_exchange import save_and_load
from tests.kernels.support import AVX2, AVX512
from tests.support import BACKENDS, compute_values_and_gradients, ragged, use_backend

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", [AVX2, AVX512])
def test_values_and_gradients_match_xla(target, traced_kernels):
    """At the larger scales, some and then most columns are computed from logarithms."""
    tags = ["O", *(f"{prefix}-{index}" for prefix in "BI" for index in range(17))]
    emissions = C.sequence.input_variable(len(tags), needs_gradient=True)
    path = C.layers.CRF(len(tags), C.layers.list_forbidden_transitions(tags))(emissions)
    model = C.sin(3 * C.layers.crf_marginals(save_and_load(path)))
    for scale in 1, 25, 100:
        for parameter in randomize_parameters(model).parameters:
            parameter.value *= scale
        feeds = {model.arguments[0]: [scale * x for x in ragged([9, 0, 1, 4, 2, 3, 7, 1, 1, 2, 5], len(tags))]}
        expected = compute_values_and_gradients(model, feeds, BACKENDS["xla"])
        actual = compute_values_and_gradients(model, feeds, CpuBackend(target=target))
        assert_allclose(actual, expected, rtol=1e-4, atol=2e-4, equal_nan=False)
    assert traced_kernels.count("ChainBackward") == 2


@pytest.mark.parametrize("difference", [None, "initial_state", "axis", "continuable"])
def test_only_the_same_recursion_is_replaced(difference, traced_kernels):
    transitions = C.parameter(init=np.float32([[0, 1, 2], [-1, 3, 0], [1, 1, -2]]))

    def send_message(message, emission):
        scores = message + emission
        paths = C.reshape(scores - C.reduce_log_sum_exp(scores), (3, 1)) + transitions
        return C.reshape(C.reduce_log_sum_exp(paths, axis=int(difference == "axis")), 3)

    x = C.sequence.input_variable(3)
    initial_state = C.constant([1, 2, 3]) if difference == "initial_state" else 0
    recurrence = C.layers.Recurrence(send_message, initial_state=initial_state)
    model, results = recurrence(x if difference == "continuable" else x + C.sequence.future_value(x)), []
    for backend in BACKENDS["xla"], BACKENDS["cpu"]:
        with use_backend(backend):
            results.append(model.eval(ragged([4], 3)))
    assert_allclose(*results, atol=1e-5)
    assert ("ChainForward" in traced_kernels) == (difference is None)
